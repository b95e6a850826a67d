"""Prompt lengths against a limit."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, PercentFormatter, StrMethodFormatter

from nbkit.figures import BLUE, GREEN, GREY, ORANGE, RED, label, new_figure
from nbkit.prompts.stats import limit_costs


def plot_limit(lengths: np.ndarray, limit: int, batch_size: int) -> Figure:
    """The lengths, and what each limit would cost."""
    figure = new_figure(3.2)
    left, right = figure.subplots(1, 2, sharex=True)
    low, high = min(lengths.min(), limit), max(lengths.max(), limit) + 1
    wide = high > 30 * np.median(lengths)  # a few giants would squeeze all the rest into one bar
    step = -(-(high - low) // 60)
    edges = np.unique(np.geomspace(low, high, 60).round()) if wide else np.arange(low, high + step, step)
    for layer, colour, name in [(lengths, RED, "cut"), (lengths[lengths <= limit], BLUE, "whole")]:
        left.stairs(np.histogram(layer, edges)[0], edges - 0.5, fill=True, color=colour, label=name)
    left.set_yscale("symlog", linthresh=1)  # the tail is the point, and it is thin
    left.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    label(left, "How long are the prompts?", "tokens", "prompts")

    costs = limit_costs(lengths, np.union1d(edges, limit).astype(int), batch_size)
    right.plot(costs["cut"] / len(lengths), color=RED, label="prompts cut")
    right.plot(costs["lost"] / lengths.sum(), color=ORANGE, label="tokens lost")
    right.plot(costs["padding"], color=GREEN, label="padding, to a batch's longest")
    right.plot(costs["padding_to_limit"], color=GREEN, linestyle=":", label="padding, to the limit")
    right.yaxis.set_major_formatter(PercentFormatter(1))
    label(right, "What does each limit cost?", "max_seq_length")
    if wide:
        right.set_xscale("log")
        right.xaxis.set_minor_formatter(NullFormatter())
    right.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    for axes in (left, right):
        axes.axvline(limit, color=GREY, linestyle="--", linewidth=1)
    figure.legend(loc="outside lower center", ncols=6, fontsize=8, frameon=False)
    return figure
