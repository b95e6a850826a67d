"""Pictures of token data: what is in each source, and the losses of a run on it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, PercentFormatter

from nbkit.analysis.tokens.stats import Distributions, Weights
from nbkit.core.errors import counted
from nbkit.core.quantities import format_count, format_percent
from nbkit.formats.tokenizer import Tokenizer
from nbkit.plots.style import (
    BLUE,
    RED,
    add_marks,
    add_rule,
    label,
    literal,
    new_figure,
    source_colours,
)

MIX = "(the mix)"

_MOST_NAMED = 16  # in a legend
_MOST_TICKS = 32
_POINTS = 120  # along a curve
_MOST_STRETCHES = 900  # of a long curve: about one a pixel


def visible(token: str) -> str:
    """A token with its spaces and control characters in sight."""
    if re.fullmatch(r"<id \d+>", token):  # stands for a token whose text is not known
        return token
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in token).replace(" ", "␣")


def piece(tokenizer: Tokenizer | None, token: int) -> str:
    return tokenizer.piece(token) if tokenizer else f"<id {token}>"


def plot_distributions(
    measured: Distributions,
    blends: Mapping[str, Weights],
    tokenizer: Tokenizer | None,
    T: int | None = None,
    chosen: str | None = None,
) -> Figure:
    """Rank against frequency, and document lengths, with a curve for each of `blends`.

    A rule at `T` reads off the one named MIX. The `chosen` curve stands out, and a click selects a name.
    """
    shares = {name: measured.frequencies(weights) for name, weights in blends.items()}
    lengths = {name: measured.length_shares(weights) for name, weights in blends.items()}
    colours = source_colours(measured.stats)
    figure = new_figure(2.9)
    ranks_axes, lengths_axes = figure.subplots(1, 2)
    seen = np.concatenate([each.index for each in lengths.values()])
    shortest = max(seen.min(initial=min((T or 32) / 2, 16)), 1)
    longest = 1.5 * seen.max(initial=max(T or 0, 4096))
    grid = np.unique(np.geomspace(shortest, longest, _POINTS).round().astype(int))
    is_crowded = len(shares) > _MOST_NAMED
    for name in sorted(shares, key=lambda name: name == chosen):
        style = {"color": colours.get(name, "black"), "linewidth": 1, "alpha": 0.3 if is_crowded else 0.75}
        if name in (chosen, MIX):
            style |= {"linewidth": 3 if name == chosen else 1.3, "alpha": 1}
        is_named = not is_crowded or name in (chosen, MIX)
        legend = literal(name, 22) if is_named else None
        marks = {"title": name, "key": name, "colour": colours.get(name)}
        _curve(ranks_axes, *_by_rank(shares[name], tokenizer), style | {"label": legend}, marks)
        if len(lengths[name]):
            _curve(lengths_axes, *_by_length(lengths[name], grid), style, marks)
    if T:
        add_rule(lengths_axes, T, "T", readings=_readings(lengths[MIX]))
    ranks_axes.set(xscale="log", yscale="log")
    lengths_axes.set(xscale="log", xlim=(shortest, longest), ylim=(0, 1.32), yticks=np.linspace(0, 1, 5))
    for axes in (ranks_axes, lengths_axes):
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: format_count(value)))
        axes.minorticks_off()
    ranks_axes.yaxis.set_major_locator(LogLocator(numticks=8))
    ranks_axes.yaxis.set_major_formatter(FuncFormatter(lambda share, _: format_percent(share)))
    lengths_axes.yaxis.set_major_formatter(PercentFormatter(1))
    label(ranks_axes, "Token frequency by rank", "rank", "share of tokens")
    label(lengths_axes, "Document lengths", "document length", "tokens in documents this short")
    figure.legend(loc="outside right upper", fontsize=8, frameon=False, labelspacing=0.25, handlelength=1.2)
    return figure


def plot_divergence(table: pd.DataFrame) -> Figure:
    """A click on a square selects its row and column, as "3,5"."""
    count = len(table)
    figure = new_figure(4.6, 5.4)
    axes = figure.subplots()
    image = axes.imshow(table, cmap="viridis", vmin=0, vmax=1, interpolation="none")
    label(axes, "Divergence between sources")
    if count <= _MOST_TICKS:
        names = [literal(name, 18) for name in table.index]
        axes.set_xticks(range(count), names, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(count), names)
        axes.tick_params(labelsize=8 if count <= 20 else 6.5)
    else:
        axes.set(xlabel=f"{count} sources, with alike ones side by side", xticks=[], yticks=[])
    values, names = table.to_numpy(), list(table.index)
    rows, columns = np.nonzero(~np.eye(count, dtype=bool))
    squares = list(zip(rows, columns, strict=True))
    tips = [f"{names[row]} and {names[column]}\n{values[row, column]:.2f} bits" for row, column in squares]
    add_marks(axes, columns, rows, tips, shape="cell", key=[f"{row},{column}" for row, column in squares])
    bar = figure.colorbar(image, shrink=0.7)
    bar.set_label("Jensen-Shannon, bits: 0 the same, 1 disjoint", fontsize=8)
    bar.ax.tick_params(labelsize=8)
    return figure


def _curve(axes: Axes, x: Any, y: Any, tips: list[str], style: dict[str, Any], marks: dict[str, Any]) -> None:
    axes.plot(x, y, **style)
    add_marks(axes, x, y, tips, shape="line", **marks)


def _by_rank(shares: pd.Series, tokenizer: Tokenizer | None) -> tuple[np.ndarray, np.ndarray, list[str]]:
    ranked = shares[shares > 0].sort_values(ascending=False, kind="stable")
    ranks = np.unique(np.geomspace(1, max(ranked.size, 1), _POINTS).round().astype(int))[: ranked.size]
    points = ranked.iloc[ranks - 1]
    tips = [
        f"{visible(piece(tokenizer, token))}\n{format_percent(share)} of its tokens, rank {rank:,}"
        for rank, token, share in zip(ranks, points.index, points, strict=True)
    ]
    return ranks, points.to_numpy(), tips


def _by_length(lengths: pd.Series, grid: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[str]]:
    totals = np.concatenate([[0], lengths.cumsum()])
    within = totals[lengths.index.searchsorted(grid, side="right")]
    tips = [
        f"{share:.1%} of its tokens are in documents of up to {length:,}"
        for length, share in zip(grid, within, strict=True)
    ]
    return grid, within, tips


def _readings(lengths: pd.Series) -> list[tuple[float, str]]:
    if lengths.empty:
        return [(0, "no whole document was seen")]
    longer = pd.concat([pd.Series({0: 1.0}), (1 - lengths.cumsum()).clip(lower=0)])
    texts = longer.map("{:.1%} of the mix is in\nlonger documents".format)
    return list(texts.drop_duplicates().items())


def plot_losses(losses: pd.DataFrame) -> Figure:
    """Training loss against the step, with a curve for each source.

    `losses` has a row a step and a column a source, and NaN where a step did not train on that source.

        plot_losses(pd.DataFrame({"web": [4.1, 3.6, 3.3], "code": [3.9, None, 2.8]}))
    """
    figure = new_figure(3.2)
    axes = figure.subplots()
    colours = source_colours(map(str, losses.columns))
    for source, column in losses.items():
        name, curve = str(source), column.dropna()
        axes.plot(curve.index, curve, ".-", color=colours[name], linewidth=1, ms=3, label=literal(name, 22))
        tips = [f"step {step:,}: loss {loss:.3f}" for step, loss in curve.items()]
        add_marks(axes, curve.index, curve, tips, title=name, colour=colours[name])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    label(axes, "Training loss by source", "step", "loss")
    if 0 < len(colours) <= _MOST_NAMED:
        figure.legend(loc="outside right upper", fontsize=8, frameon=False)
    return figure


def plot_run(losses: pd.Series, spikes: Sequence[int]) -> Figure:
    """One loss against the step, with its spikes marked. A click selects a step."""
    figure = new_figure(1.9)
    axes = figure.subplots()
    finite = losses[np.isfinite(losses)]
    heights = losses.clip(upper=finite.max() if len(finite) else 0)  # a loss that is NaN stands at the top
    # A long run keeps the highest and the lowest point of each stretch, which is all that a screen can show.
    stretches = heights.groupby(np.arange(len(heights)) * _MOST_STRETCHES // len(heights))
    marked = heights[list(spikes[:_MOST_STRETCHES])]
    shown = heights[sorted({*stretches.idxmin(), *stretches.idxmax()})]
    axes.plot(shown.index, shown, color=BLUE, linewidth=1, marker="." if len(shown) < 50 else "")
    axes.plot(marked.index, marked, "o", color=RED, markersize=5)
    # Points near a spike give way to it, so that the pointer need not be exact.
    reach = (heights.index[-1] - heights.index[0]) / 150
    ordinary = shown[[bool((abs(marked.index - step) > reach).all()) for step in shown.index]]
    for points, title in ((ordinary, ""), (marked, "Spike")):
        tips = [f"step {step:,}: loss {losses[step]:.4g}".replace("inf", "NaN") for step in points.index]
        keys = list(map(str, points.index))
        add_marks(axes, points.index, points, tips, shape="column", title=title, key=keys)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    label(axes, f"{literal(losses.name, 60)}, with {counted(len(spikes), 'spike')}", "step")
    return figure
