"""Pictures of a plan, and of how well an estimate agrees with trained models."""

import itertools
from collections.abc import Mapping

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from nbkit.figures import BLUE, GREEN, GREY, RED, label, literal, new_figure
from nbkit.mixture.schedule import Mixture
from nbkit.quantities import format_count

_MOST_BARS = 24


def plot_plan(
    mixture: Mixture,
    table: pd.DataFrame,
    colours: Mapping[str, str],
    max_epochs: float,
    change: pd.Series | None = None,
) -> Figure:
    """A timeline of the phases, over each source's share, its epochs, and each target's `change` in loss."""
    shown = table[table.index.isin(table["weight"].nlargest(_MOST_BARS).index)]
    figure = new_figure(2.2 + 0.2 * len(shown))
    grid = figure.add_gridspec(2, height_ratios=[1.3, 0.9 + 0.2 * len(shown)])
    top, bottom = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    timeline = top.subplots()
    starts = list(itertools.accumulate((float(phase.tokens or 0) for phase in mixture.phases), initial=0.0))
    for phase, start in zip(mixture.phases, starts, strict=False):
        weights = pd.Series(phase.weights)
        paint = [colours[name] for name in weights.index]
        timeline.bar(start, weights, phase.tokens or 0, 1 - weights.cumsum(), align="edge", color=paint)
        timeline.axvline(start, color="white", linewidth=2)
    names = " → ".join(
        f"{literal(each.name, 20)} {format_count(each.tokens or 0)}" for each in mixture.phases
    )
    label(timeline, names)
    timeline.set(xlim=(0, starts[-1]), ylim=(0, 1), yticks=[])
    timeline.xaxis.set_major_formatter(lambda tokens, _: format_count(tokens))

    moved = None if change is None or not change.any() else change.reindex(shown.index)
    share, epochs, *rest = bottom.subplots(1, 2 if moved is None or moved.isna().all() else 3, sharey=True)
    rows, paint = range(len(shown)), [colours[name] for name in shown.index]
    share.barh(rows, shown["weight"], color=paint, tick_label=[literal(name, 28) for name in shown.index])
    share.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    share.set_ylim(len(shown) - 0.4, -0.6)
    label(share, "Share of the run" + (f" (top {len(shown)} of {len(table)})" * (len(shown) < len(table))))
    epochs.barh(rows, shown["epochs"], color=paint)
    epochs.axvline(max_epochs, color=RED, linestyle="--", linewidth=1)
    label(epochs, f"Epochs (cap {max_epochs:g})")
    if rest and moved is not None:
        rest[0].barh(rows, moved, color=[GREEN if value < 0 else RED for value in moved])
        rest[0].axvline(0, color=GREY, linewidth=1)
        label(rest[0], "Estimated loss, less pinned")
    return figure


def plot_agreement(losses: pd.DataFrame, estimates: Mapping[str, pd.DataFrame]) -> Figure:
    """A panel for each named estimate: its mean over the columns of `losses` against theirs, a dot a run."""
    figure, measured = new_figure(3.2, min(9, 4.5 * len(estimates))), losses.mean(axis=1)
    panels = figure.subplots(1, len(estimates), sharey=True, squeeze=False)[0]
    for axes, (name, table) in zip(panels, estimates.items(), strict=True):
        estimated = table.loc[losses.index, losses.columns].mean(axis=1)
        axes.scatter(estimated, measured, s=18, color=BLUE, alpha=0.8, linewidths=0)
        title = f"{literal(name)}: Spearman {estimated.corr(measured, method='spearman'):.2f}"
        label(axes, title, "estimated mean loss", "measured mean loss" if axes is panels[0] else "")
    return figure
