"""The map of which source helps which target."""

import itertools
import re
from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure

from nbkit.analysis.weights.predictor import Effects, Predictor, source_effects
from nbkit.plots.style import GREEN, GREY, RED, WIDTH, add_marks, label, literal, new_figure

_MOST_SHOWN = 40  # sources, and targets
_MOST_WRITTEN = 18  # sources whose squares have room for a number
_MOST_UPRIGHT = 8  # sources, and letters in a name
_LONG_NAME = 20


def plot_effects(predictor: Predictor, weights: Mapping[str, float] | None = None) -> Figure:
    """Which source helps which target: how each estimate changes when one source is given more weight.

    `predictor` is a `MixingLaw` or a `CountProxy`. `weights` is the mixture to start from, as {source:
    weight}. It is by default the mean of a law's runs, or for the count proxy in proportion to size.

    Each source rises by a quarter of its range in the law's runs, or by 25 points for the count proxy, and
    the others make room in proportion. A square is grey if a law's runs leave its sign in doubt.

        plot_effects(law, law.best())
    """
    start = predictor.model.prior if weights is None else predictor.mixtures(weights).to_numpy()[0]
    return draw_effects(source_effects(predictor, start))


def draw_effects(effects: Effects) -> Figure:
    # Each target has its own units, so a shade compares sources for one target only.
    largest = effects.change.abs().max(axis=1).replace(0, 1)
    harm = effects.change.mul(effects.signs / largest, axis=0)
    harm = harm.where(effects.change.abs() > effects.margin, 0).iloc[:_MOST_SHOWN]
    harm = harm.loc[:, harm.columns.isin(harm.abs().max().nlargest(_MOST_SHOWN).index)]
    targets, sources = harm.shape
    is_written = sources <= _MOST_WRITTEN

    names = _short(harm.columns)
    is_slanted = sources > _MOST_UPRIGHT or max(map(len, names)) > _MOST_UPRIGHT
    height = (1.75 if is_slanted else 1.0) + targets * (0.25 if targets <= _MOST_WRITTEN else 0.15)
    figure = new_figure(height, min(WIDTH, 4.5 + 0.6 * sources))
    axes = figure.subplots()
    axes.imshow(harm.map(_colour).to_numpy().tolist(), aspect="auto", interpolation="none")
    title = "What more of a source does to each target"
    if harm.shape != effects.change.shape:
        title += f" ({sources} of {effects.change.shape[1]} sources, {targets} of {len(largest)} targets)"
    doubt = ", and grey in doubt" if effects.margin.any(axis=None) else ""
    label(axes, title, f"source: green is better, red worse{doubt}", "target")
    slant = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"} if is_slanted else {}
    axes.set_xticks(range(sources), names, minor=False, **slant)
    axes.set_yticks(range(targets), _short(harm.index))
    axes.tick_params(length=0, labelsize=8 if is_written else 6.5)
    axes.spines[:].set_visible(False)
    axes.hlines(np.arange(1, targets) - 0.5, -0.5, sources - 0.5, color="white", linewidth=1)
    axes.vlines(np.arange(1, sources) - 0.5, -0.5, targets - 0.5, color="white", linewidth=1)

    rows, columns = np.indices(harm.shape).reshape(2, -1)
    tips = []
    for row, column in zip(rows, columns, strict=True):
        target, source, shade = harm.index[row], harm.columns[column], harm.iat[row, column]
        tips.append(_tip(effects, target, source, shade))
        if is_written and shade:
            number = _brief(effects.change.at[target, source])
            axes.text(column, row, number, ha="center", va="center", fontsize=7.5, in_layout=False)
    add_marks(axes, columns, rows, tips, shape="cell")
    return figure


def _colour(harm: float) -> tuple[float, float, float, float]:
    """Translucent, so that it suits either theme."""
    if not harm:
        return to_rgba(GREY, 0.12)
    return to_rgba(RED if harm > 0 else GREEN, 0.15 + 0.7 * abs(harm))


def _tip(effects: Effects, target: str, source: str, harm: float) -> str:
    before, after = effects.steps[source]
    change, margin = effects.change.at[target, source], effects.margin.at[target, source]
    reading = f"{change:+.3f} ± {margin:.3f}" if margin else f"{change:+.3f}"
    verdict = "worse" if harm > 0 else "better" if harm < 0 else "in doubt" if margin else "no change"
    return f"{source} from {before:.1%} to {after:.1%}\n{target}: {reading}, {verdict}"


def _brief(change: float) -> str:
    if abs(change) >= 10:
        return f"{change:+.0f}"
    return f"{change:+.3f}".replace("0.", ".") if abs(change) < 0.01 else f"{change:+.2f}"


def _short(names: pd.Index) -> list[str]:
    """Without the whole words that long names all begin or end with, as in the tuner's table."""
    words = [re.split(r"(?<=[_/. -])|(?=[_/. -])", name) for name in names]
    if len(names) > 1 and max(map(len, names)) > _LONG_NAME:
        first = _alike([each[:-1] for each in words])
        last = _alike([each[:first:-1] for each in words])
        words = [each[first : len(each) - last] for each in words]
    return [literal("".join(each), 24) for each in words]


def _alike(lists: list[list[str]]) -> int:
    """How many of their first words all the lists share."""
    return len(list(itertools.takewhile(lambda words: len(set(words)) == 1, zip(*lists, strict=False))))
