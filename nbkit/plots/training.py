"""Pictures of a training run."""

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from nbkit.plots.style import add_marks, label, literal, new_figure, source_colours

_MOST_NAMED = 16  # in the legend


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
