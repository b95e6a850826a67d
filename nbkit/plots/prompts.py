"""Prompt lengths against a limit."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, PercentFormatter, StrMethodFormatter

from nbkit.analysis.prompts import limit_costs
from nbkit.core.errors import counted
from nbkit.plots.style import BLUE, GREEN, ORANGE, RED, add_marks, add_rule, label, new_figure

_BARS = 60
_MOST_LINEAR = 8  # medians: on a wider linear scale, most prompts would share a few pixels


def limit_span(lengths: np.ndarray, limit: int) -> range:
    """The limits that a plot has room for: from under the shortest prompt to well past the longest."""
    longest = int(lengths.max())
    low = min(max(1, int(lengths.min()) // 2), limit)
    high = max(min(1 << longest.bit_length(), 3 * longest // 2 + 1), limit)
    return range(low, math.ceil(1.03 * high) + 1)


def plot_limit(lengths: np.ndarray, drops: np.ndarray, limit: int, batch_size: int) -> Figure:
    """The lengths, and what each limit would cost. Only the rule depends on `limit`, within its span."""
    figure = new_figure(2.5)
    left, right = figure.subplots(1, 2, sharex=True, width_ratios=[3, 2])
    span = limit_span(lengths, limit)
    is_wide = span.stop > _MOST_LINEAR * np.median(lengths)
    if is_wide:
        edges = np.unique(np.geomspace(span.start, span.stop, _BARS).round().astype(int))
        left.set_xscale("log", base=2)
        left.xaxis.set_major_locator(LogLocator(2, numticks=6))
        left.xaxis.set_minor_locator(NullLocator())
    else:
        step = math.ceil(len(span) / _BARS)
        edges = np.arange(span.start, span.stop + step, step)
        left.xaxis.set_major_locator(MaxNLocator(7, integer=True, steps=[1, 2, 5]))
    left.set_xlim(span.start - 0.5, span.stop)
    left.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))

    _histogram(left, lengths, edges)
    label(left, "How long are the prompts?", "tokens, on a log scale" if is_wide else "tokens", "prompts")
    _costs(right, lengths, drops, edges, batch_size)
    label(right, "What does each limit cost?", "limit")
    add_rule(left, limit, "limit", readings=_readings(lengths), shaded=True)
    add_rule(right, limit, "limit")
    figure.legend(loc="outside lower right", ncols=4, fontsize=8, frameon=False, borderpad=0)
    return figure


def _histogram(axes: Axes, lengths: np.ndarray, edges: np.ndarray) -> None:
    counts, _ = np.histogram(lengths, edges - 0.5)
    axes.stairs(counts, edges - 0.5, fill=True, color=BLUE)
    axes.set_yscale("symlog", linthresh=1, linscale=0.4)  # the tail is the point, and it is thin
    axes.set_ylim(0, 10 * int(counts.max()))  # with room for the rule's reading
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.yaxis.set_minor_locator(NullLocator())
    tips = []
    for first, last, count in zip(edges[:-1], edges[1:] - 1, counts, strict=True):
        size = counted(last, "token") if first == last else f"{first:,} to {last:,} tokens"
        tips.append(f"{counted(int(count), 'prompt')} of {size}")
    add_marks(axes, (edges[:-1] + edges[1:] - 1) / 2, counts, tips, shape="column")


def _costs(axes: Axes, lengths: np.ndarray, drops: np.ndarray, limits: np.ndarray, batch_size: int) -> None:
    costs = limit_costs(lengths, drops, limits, batch_size)
    curves = [
        ("prompts too long", costs["cut"] / len(lengths), RED, "-"),
        ("tokens lost", costs["lost"] / lengths.sum(), ORANGE, "-"),
        ("padding, to a batch's longest", costs["padding"], GREEN, "-"),
        ("padding, to the limit", costs["padding_to_limit"], GREEN, ":"),
    ]
    for name, shares, colour, style in curves:
        axes.plot(shares, color=colour, linestyle=style, label=name)
        tips = [f"{share:.1%} at a limit of {limit:,}" for limit, share in shares.items()]
        add_marks(axes, limits, shares, tips, shape="line", title=name, colour=colour)
    axes.set_ylim(-0.02, 1.15)
    axes.set_yticks([0, 0.25, 0.5, 0.75, 1])
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _readings(lengths: np.ndarray) -> list[tuple[float, str]]:
    """The count changes only at a prompt's length, so these are exact at every limit."""
    limits = np.union1d(0, lengths)
    over = len(lengths) - np.searchsorted(np.sort(lengths), limits, side="right")
    return [
        (limit, f"{counted(count, 'prompt')} too long ({count / len(lengths):.1%})")
        for limit, count in zip(limits.tolist(), over.tolist(), strict=True)
    ]
