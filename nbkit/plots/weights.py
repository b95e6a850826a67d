"""Pictures of weights: a plan, which source helps which target, and estimates against real runs."""

from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from nbkit.analysis.weights.law import overall
from nbkit.analysis.weights.predictor import Predictor
from nbkit.core.quantities import format_count
from nbkit.mixture.spec import Mixture
from nbkit.plots.style import BLUE, GREEN, GREY, RED, WIDTH, add_marks, label, literal, new_figure

_MOST_BARS = 24
_MOST_MAPPED = 40  # sources, and targets
_MOST_WRITTEN = 18  # sources whose squares have room for a number
_MOST_UPRIGHT = 8  # sources, and letters in a name


def plot_plan(
    mixture: Mixture, plan: pd.DataFrame, colours: Mapping[str, str], max_epochs: float, changes: pd.DataFrame
) -> Figure:
    """A timeline of the phases, over each source's share, its epochs, and the change in its own loss."""
    shown = plan[plan.index.isin(plan["weight"].nlargest(_MOST_BARS).index)].join(changes)
    figure, rows = new_figure(2.2 + 0.2 * len(shown)), range(len(shown))
    top, bottom = np.ravel(figure.subfigures(2, height_ratios=[1.3, 0.9 + 0.2 * len(shown)]))  # type: ignore[arg-type]
    _draw_timeline(top.subplots(), mixture, colours)
    among = f" (top {len(shown)} of {len(plan)})" if len(shown) < len(plan) else ""
    titles = {"weight": f"Share of the run{among}", "epochs": f"Epochs (cap {max_epochs:g})"}
    titles = {
        key: title
        for key, title in (titles | {"change": "Estimate, less pinned"}).items()
        if shown[key].any()
    }
    panels = bottom.subplot_mosaic([list(titles)], sharey=True)
    for key, axes in panels.items():
        paint = _tones(shown) if key == "change" else [colours[name] for name in shown.index]
        axes.barh(rows, shown[key], color=paint, xerr=shown["margin"] if key == "change" else None)
        add_marks(
            axes, shown[key], rows, [f"{name}: {each:.3g}" for name, each in shown[key].items()], shape="bar"
        )
        label(axes, titles[key])
    if "epochs" in panels:
        panels["epochs"].axvline(max_epochs, color=RED, linestyle="--", linewidth=1)
    panels["weight"].set_yticks(rows, list(map(literal, shown.index)))
    panels["weight"].set_ylim(len(shown) - 0.4, -0.6)
    panels["weight"].xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return figure


def _tones(changes: pd.DataFrame) -> np.ndarray:
    """Green for the better, red for the worse, and grey within the margin."""
    is_unclear = changes["change"].abs() <= changes["margin"]
    return np.select([is_unclear, changes["change"] * changes["sign"] < 0], [GREY, GREEN], RED)


def _draw_timeline(axes: Axes, mixture: Mixture, colours: Mapping[str, str]) -> None:
    """The phases from left to right, each a stack of its sources."""
    weights = pd.DataFrame([phase.weights for phase in mixture.phases]).fillna(0)
    paint = [colours[name] for name in weights.columns]
    start, titles = 0.0, []
    for number, phase in enumerate(mixture.phases):
        length, ramp = phase.tokens or 0, phase.ramp or 0
        corners = weights.iloc[[number - 1 if ramp else number, number, number]]
        places = [start, start + ramp, start + (max(length, ramp) or 1)]
        axes.stackplot(places, corners.to_numpy().T, colors=paint, linewidth=0)
        axes.axvline(start, color="white", linewidth=2)
        titles.append(f"{literal(phase.name, 20)} {format_count(length) if length else ''}")
        start += length
    label(axes, " → ".join(titles))
    axes.set(xlim=(0, start or 1), ylim=(1, 0), yticks=[])
    if not start:  # there is no budget
        axes.set_xticks([])
    axes.xaxis.set_major_formatter(lambda tokens, _: format_count(tokens))


def plot_effects(predictor: Predictor, weights: Mapping[str, float] | None = None) -> Figure:
    """Which source helps which target: how each estimate changes when one source is given more weight.

    `predictor` is a `MixingLaw` or a `CountProxy`. `weights` is the mixture to start from, as {source:
    weight}. It is by default the mean of a law's runs, or for the count proxy in proportion to size.

    Each source rises by a quarter of its range in the law's runs, or by 25 points for the count proxy, and
    the others make room in proportion. A square is grey if a law's runs leave its sign in doubt.

        plot_effects(law, law.best())
    """
    start = predictor._prior if weights is None else predictor._rows(weights).to_numpy()[0]
    return draw_effects(predictor._effects(start))


def draw_effects(effects: pd.DataFrame) -> Figure:
    """`effects` has a row for each source and target."""
    all_sources, all_targets = (effects.index.unique(level) for level in (0, 1))
    size = effects["change"].abs()
    # Each target has its own units, so a shade compares sources for one target only.
    shade = (size / size.groupby(level=1).transform("max")).where(size > effects["margin"], 0)
    strongest = shade.groupby(level=0).max().nlargest(_MOST_MAPPED).index
    sources, targets = all_sources[all_sources.isin(strongest)], all_targets[:_MOST_MAPPED]
    cells = effects.assign(shade=shade).swaplevel().loc[pd.MultiIndex.from_product([targets, sources])]
    width, height, names = len(sources), len(targets), list(map(literal, sources))
    is_written = width <= _MOST_WRITTEN
    is_slanted = max(width, *map(len, names)) > _MOST_UPRIGHT

    inches = (
        1 + is_slanted * 0.04 * max(map(len, names)) + height * (0.25 if height <= _MOST_WRITTEN else 0.15)
    )
    figure = new_figure(inches, min(WIDTH, 4.5 + 0.6 * width))
    axes = figure.subplots()
    paint = to_rgba_array(
        _tones(cells).tolist(), 0.14 + 0.7 * cells["shade"].to_numpy()
    )  # to suit either theme
    axes.imshow(paint.reshape(height, width, 4), aspect="auto", interpolation="none")
    title = "What more of a source does to each target"
    if len(cells) < len(effects):
        title += f" ({width} of {len(all_sources)} sources, {height} of {len(all_targets)} targets)"
    doubt = ", and grey in doubt" if effects["margin"].any() else ""
    label(axes, title, f"source: green is better, red worse{doubt}", "target")
    slant = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"} if is_slanted else {}
    axes.set_xticks(range(width), names, minor=False, **slant)
    axes.set_yticks(range(height), list(map(literal, targets)))
    axes.tick_params(length=0, labelsize=8 if is_written else 6.5)
    axes.spines[:].set_visible(False)
    axes.hlines(np.arange(1, height) - 0.5, -0.5, width - 0.5, color="white", linewidth=1)
    axes.vlines(np.arange(1, width) - 0.5, -0.5, height - 0.5, color="white", linewidth=1)

    (rows, columns), tips = np.indices((height, width)).reshape(2, -1), []
    for row, column, cell in zip(rows, columns, cells.itertuples(), strict=True):
        target, source = cell.Index
        reading = f"{cell.change:+.3f}" + (f" ± {cell.margin:.3f}" if cell.margin else "")
        verdict = "unclear" if not cell.shade else "worse" if cell.change * cell.sign > 0 else "better"
        tips.append(f"{source} from {cell.before:.1%} to {cell.after:.1%}\n{target}: {reading}, {verdict}")
        if is_written and cell.shade:
            axes.text(column, row, f"{cell.change:+.2f}", ha="center", va="center", size=7.5, in_layout=False)
    add_marks(axes, columns, rows, tips, shape="cell")
    return figure


def plot_agreement(
    losses: pd.DataFrame, estimates: Mapping[str, pd.DataFrame], *, maximise: Collection[str] = ()
) -> Figure:
    """Estimated against measured mean loss, with a panel for each estimate and a dot for each run.

    `losses` are the measured ones, with a row a run and a column a target. `estimates` maps each panel's
    title to a DataFrame that has those rows and columns, such as `law.held_out` or what `predict` returns.

    `maximise` names the targets for which higher is better, as `law.maximise` does. If there are losses too,
    the mean is of each target over its spread, with those ones negated.

        plot_agreement(law.losses, {"law": law.held_out, "proxy": proxy.predict(law.weights)})
    """
    figure = new_figure(3.2, min(9, 4.5 * len(estimates)))
    panels = figure.subplots(1, len(estimates), sharey=True, squeeze=False)[0]
    measured, what = overall(losses, losses, maximise), "mean" if len(maximise) else "mean loss"
    for axes, (name, estimate) in zip(panels, estimates.items(), strict=True):
        in_order = estimate if estimate.index.equals(losses.index) else estimate.loc[losses.index]
        estimated = overall(in_order, losses, maximise)
        axes.scatter(estimated, measured, s=18, color=BLUE, alpha=0.8, linewidths=0)
        tips = [
            f"run {run}: estimated {guess:.3f}, measured {truth:.3f}"
            for run, guess, truth in zip(losses.index, estimated, measured, strict=True)
        ]
        add_marks(axes, estimated, measured, tips, title=str(name))
        title = f"{literal(name)}: Spearman {estimated.corr(measured, method='spearman'):.2f}"
        label(axes, title, f"estimated {what}", f"measured {what}" if axes is panels[0] else "")
    return figure
