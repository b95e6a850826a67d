"""Pictures of what is in each source."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from nbkit.figures import GREY, label, literal, new_figure

_MOST_NAMED = 18  # in a legend
_MOST_TICKS = 40


def plot_distributions(
    shares: Mapping[str, pd.Series],
    lengths: Mapping[str, pd.Series],
    colours: Mapping[str, str],
    chosen: str,
    T: int,
) -> Figure:
    """Rank against frequency, and document lengths against T. The chosen curve stands out."""
    figure = new_figure(3.7)
    ranks_axes, lengths_axes = figure.subplots(1, 2)
    for name in sorted(shares, key=lambda name: name == chosen):
        style = {"color": colours[name], "linewidth": 1, "alpha": 0.7}
        style |= {"linewidth": 3, "alpha": 1} if name == chosen else {}
        ranked = -np.sort(-shares[name][shares[name] > 0].to_numpy())
        ranks = np.unique(np.geomspace(1, max(ranked.size, 1), 200).round().astype(int))[: ranked.size]
        named = len(shares) <= _MOST_NAMED or name == chosen
        ranks_axes.plot(ranks, ranked[ranks - 1], label=literal(name, 22) if named else None, **style)
        lengths_axes.step(lengths[name].index, lengths[name].cumsum(), where="post", **style)
    lengths_axes.axvline(T, color=GREY, linestyle="--")
    ranks_axes.set(xscale="log", yscale="log")
    lengths_axes.set(xscale="log", ylim=(0, 1.02))
    lengths_axes.yaxis.set_major_formatter(PercentFormatter(1))
    label(ranks_axes, "Token frequency by rank", "rank", "share of tokens")
    label(lengths_axes, f"Documents against T = {T:,}", "document length", "tokens in documents this short")
    figure.legend(loc="outside right upper", fontsize=8, frameon=False)
    return figure


def plot_divergence(table: pd.DataFrame) -> Figure:
    count = len(table)
    figure = new_figure(min(3 + 0.2 * count, 7.5), min(4.4 + 0.24 * count, 9))
    axes = figure.subplots()
    image = axes.imshow(table, cmap="viridis", vmin=0, vmax=1, interpolation="nearest")
    label(axes, "Divergence between sources")
    if count <= _MOST_TICKS:
        names = [literal(name, 22) for name in table.index]
        axes.set_xticks(range(count), names, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(count), names)
    else:
        axes.set(xlabel=f"{count} sources, in the table's order", xticks=[], yticks=[])
    if count <= 8:
        _write_values(axes, table.to_numpy())
    bar = figure.colorbar(image, shrink=0.8)
    bar.set_label("Jensen-Shannon, bits: 0 the same, 1 disjoint", fontsize=8)
    bar.ax.tick_params(labelsize=8)
    return figure


def _write_values(axes: Axes, values: np.ndarray) -> None:
    for (row, column), value in np.ndenumerate(values):
        colour = "black" if value > 0.6 else "white"
        axes.text(column, row, f"{value:.2f}", ha="center", va="center", fontsize=8, color=colour)
