"""Pictures of a plan, and of how well an estimate agrees with trained models."""

from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from nbkit.analysis.weights.law_form import spreads
from nbkit.analysis.weights.runs import as_list
from nbkit.core.quantities import format_count
from nbkit.mixture.spec import Mixture
from nbkit.plots.style import BLUE, GREEN, GREY, RED, add_marks, label, literal, new_figure

_MOST_BARS = 24


def plot_plan(
    mixture: Mixture,
    plan: pd.DataFrame,
    colours: Mapping[str, str],
    max_epochs: float,
    changes: pd.DataFrame,
) -> Figure:
    """A timeline of the phases, over each source's share, its epochs, and each target's change.

    `changes` has a row a target: a `change`, its `margin`, and a `sign` of -1 if higher is better.
    """
    largest = plan["weight"].nlargest(_MOST_BARS).index
    shown = plan[plan.index.isin(largest)]
    figure = new_figure(2.2 + 0.2 * len(shown))
    grid = figure.add_gridspec(2, height_ratios=[1.3, 0.9 + 0.2 * len(shown)])
    top, bottom = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    _draw_timeline(top.subplots(), mixture, colours)

    moved = changes.reindex(shown.index)
    has_moved = moved["change"].any()
    has_epochs = shown["epochs"].notna().any()
    panels = list(bottom.subplots(1, 1 + sum([has_epochs, has_moved]), sharey=True, squeeze=False)[0])
    paint = [colours[name] for name in shown.index]

    share = panels[0]
    _draw_bars(share, shown["weight"], paint, "{:.2%} of the run")
    share.set_yticks(range(len(shown)), [literal(name) for name in shown.index])
    share.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    share.set_ylim(len(shown) - 0.4, -0.6)
    title = "Share of the run"
    if len(shown) < len(plan):
        title += f" (top {len(shown)} of {len(plan)})"
    label(share, title)

    if has_epochs:
        epochs = panels[1]
        _draw_bars(epochs, shown["epochs"], paint, "{:,.2f} epochs")
        epochs.axvline(max_epochs, color=RED, linestyle="--", linewidth=1)
        label(epochs, f"Epochs (cap {max_epochs:g})")

    if has_moved:
        losses = panels[-1]
        change, margin = moved["change"], moved["margin"]
        tones = np.select([change.abs() <= margin, change * moved["sign"] < 0], [GREY, GREEN], RED)
        _draw_bars(losses, change, tones.tolist(), "{:+.3f} against pinned")
        losses.hlines(range(len(moved)), change - margin, change + margin, color="black", linewidth=1)
        losses.axvline(0, color=GREY, linewidth=1)
        label(losses, "Estimate, less pinned")
    return figure


def _draw_bars(axes: Axes, values: pd.Series, paint: list[str], reading: str) -> None:
    rows = range(len(values))
    axes.barh(rows, values, color=paint)
    tips = [f"{name}: {reading.format(value)}" for name, value in values.items()]
    add_marks(axes, values, rows, tips, shape="bar")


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
    signs = np.where(losses.columns.isin(as_list(maximise)), -1, 1)
    rates = signs / spreads(losses.to_numpy(float)) if len(set(signs)) > 1 else 1
    measured, what = (losses * rates).mean(axis=1), "mean loss" if (signs > 0).all() else "mean"
    for axes, (name, estimate) in zip(panels, estimates.items(), strict=True):
        in_order = estimate if estimate.index.equals(losses.index) else estimate.loc[losses.index]
        estimated = (in_order[losses.columns] * rates).mean(axis=1)
        axes.scatter(estimated, measured, s=18, color=BLUE, alpha=0.8, linewidths=0)
        tips = [
            f"run {run}: estimated {guess:.3f}, measured {truth:.3f}"
            for run, guess, truth in zip(losses.index, estimated, measured, strict=True)
        ]
        add_marks(axes, estimated, measured, tips, title=str(name))
        title = f"{literal(name)}: Spearman {estimated.corr(measured, method='spearman'):.2f}"
        label(axes, title, f"estimated {what}", f"measured {what}" if axes is panels[0] else "")
    return figure
