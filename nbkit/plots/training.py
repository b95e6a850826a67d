"""Pictures of a training run."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from nbkit.core.errors import counted
from nbkit.plots.style import BLUE, RED, add_marks, label, literal, new_figure, source_colours

_MOST_NAMED = 16  # in the legend
_MOST_STRETCHES = 900  # of a long curve: about one a pixel


def plot_losses(losses: pd.DataFrame) -> Figure:
    """Training loss against the step, with a curve for each source.

    `losses` has a row a step and a column a source, and NaN where a step did not train on that source.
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
        add_marks(
            axes, points.index, points, tips, shape="column", title=title, key=list(map(str, points.index))
        )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    label(axes, f"{literal(losses.name, 60)}, with {counted(len(spikes), 'spike')}", "step")
    return figure
