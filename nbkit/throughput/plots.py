"""Pictures of a throughput sweep."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from nbkit.figures import BLUE, GREEN, GREY, RED, label, new_figure, source_colours
from nbkit.throughput.measure import SETTING, Throughput, name_setting

_TIMELINE_STEPS = 12


def plot_throughput(result: Throughput, shown: tuple) -> Figure:
    """Speed, stall and wait by depth, over the timeline of one (device, batch size, length, depth)."""
    figure = new_figure(5.2)
    grid = figure.add_gridspec(2, height_ratios=[3, 2.2])
    top, bottom = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    speed, stall, wait = top.subplots(1, 3)
    summary = result.summary()
    depths = sorted(summary.index.unique("depth"))
    groups = {name_setting(*key): rows for key, rows in summary.groupby(level=SETTING, sort=False)}
    colours = source_colours(groups)
    for name, rows in groups.items():
        rows = rows.droplevel(SETTING).sort_index()
        places, style = (
            [depths.index(depth) for depth in rows.index],
            {"color": colours[name], "markersize": 4},
        )
        for axes, column in ((speed, "speed"), (stall, "stall")):
            axes.plot(places, rows[column], "o-", label=name if axes is speed else None, **style)
            axes.fill_between(
                places, rows[f"{column}_low"], rows[f"{column}_high"], color=colours[name], alpha=0.15, lw=0
            )
        wait.plot(places, rows["wait_ms"], "o-", places, rows["wait_ms_p99"], "^:", **style)
    if result.step_ms:
        speed.axhline(1000 / result.step_ms, color=GREY, linestyle="--", label="what the step needs")
    label(speed, "Speed with no step", "prefetch depth", "batches a second")
    label(stall, "Time stalled", "prefetch depth")
    label(wait, "Wait for a batch", "prefetch depth", "ms: ● median, ▲ 99th percentile")
    stall.yaxis.set_major_formatter(PercentFormatter(1))
    stall.axhline(0, color=GREY, linewidth=0.5)
    for axes in (speed, wait):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_minor_formatter(NullFormatter())
    for axes in (speed, stall, wait):
        axes.set_xticks(range(len(depths)), map(str, depths))
    top.legend(loc="outside upper left", ncols=5, fontsize=8, frameon=False)
    batches = result.batches.set_index([*SETTING, "depth"]).sort_index(kind="stable").loc[[shown]]
    title = f"Timeline: {name_setting(*shown[:3])}, depth {shown[3]}"
    _draw_timeline(bottom, batches[batches["repeat"] == 0], title)
    return figure


def _draw_timeline(figure: SubFigure, batches: pd.DataFrame, title: str) -> None:
    producer, queue, consumer = figure.subplots(3, sharex=True)
    times = 1000 * batches[["asked", "got", "done", "begun", "made"]]

    def bars(axes: Axes, start: str, stop: str, colour: str, name: str) -> None:
        spans = np.column_stack([times[start], times[stop] - times[start]])
        axes.broken_barh(spans.tolist(), (0, 1), color=colour, linewidth=0.5, label=name)

    bars(consumer, "got", "done", GREEN, "step")
    bars(consumer, "asked", "got", RED, "waiting")
    if times["made"].isna().any():
        producer.text(
            0.5, 0.5, "not seen: the source prefetches by itself", ha="center", transform=producer.transAxes
        )
    else:
        bars(producer, "begun", "made", BLUE, "making a batch")
        changes = pd.concat([pd.Series(1, times["made"]), pd.Series(-1, times["got"])]).sort_index().cumsum()
        queue.fill_between(changes.index, changes, step="post", color=GREY, alpha=0.6, linewidth=0)
    label(producer, title, y="producer")
    label(queue, y="queue")
    label(consumer, x="ms", y="consumer")
    for axes in (producer, queue, consumer):
        axes.yaxis.label.set(rotation=0, ha="right", va="center")
        axes.yaxis.set_major_locator(MaxNLocator(2, integer=True))
    producer.set_yticks([])
    # Batches made for steps after the last timed one are not known, so stop well before it.
    consumer.set(yticks=[], xlim=(0, times["done"].iloc[min(_TIMELINE_STEPS, len(times) // 2)]))
    figure.legend(loc="upper right", ncols=3, fontsize=8, frameon=False, borderaxespad=0)
