"""Pictures of a throughput sweep."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import LogLocator, MaxNLocator, PercentFormatter, StrMethodFormatter

from nbkit.analysis.throughput import NOTICEABLE, SETTING, Throughput, name_setting
from nbkit.plots.style import BLUE, GREEN, GREY, RED, add_marks, label, new_figure, source_colours

_TIMELINE_STEPS = 12


def name_run(key: tuple) -> str:
    """For a (device, batch size, length, depth). It is also what a click on that dot selects."""
    return f"{name_setting(*key[:3])}, depth {key[3]}"


def plot_throughput(result: Throughput, shown: tuple) -> Figure:
    """Stall, speed and wait by depth, over the timeline of one (device, batch size, length, depth)."""
    figure = new_figure(4)
    grid = figure.add_gridspec(2, height_ratios=[2.4, 1.6])
    _draw_by_depth(figure.add_subfigure(grid[0]), result)
    batches = result.batches.set_index([*SETTING, "depth"]).sort_index(kind="stable").loc[[shown]]
    first_run = batches[batches["repeat"] == 0]
    _draw_timeline(figure.add_subfigure(grid[1]), first_run, f"Timeline: {name_run(shown)}")
    return figure


def _draw_by_depth(figure: SubFigure, result: Throughput) -> None:
    stall, speed, wait = figure.subplots(1, 3)
    summary = result.summary()
    summary[["stall", "stall_low", "stall_high"]] = summary.filter(like="stall").clip(lower=0)
    depths = sorted({*result.depths, *summary.index.unique("depth")})
    groups = {name_setting(*key): rows for key, rows in summary.groupby(level=SETTING, sort=False)}
    colours = source_colours(groups)
    for name, unsorted in groups.items():
        rows = unsorted.sort_index()
        places = [depths.index(depth) for depth in rows.index.get_level_values("depth")]
        style = {"color": colours[name], "markersize": 4}
        for axes, column in ((stall, "stall"), (speed, "speed")):
            axes.plot(places, rows[column], "o-", label=name if axes is stall else None, **style)
            low, high = rows[f"{column}_low"], rows[f"{column}_high"]
            axes.fill_between(places, low, high, color=colours[name], alpha=0.15, linewidth=0)
        wait.plot(places, rows["wait_ms"], "o-", places, rows["wait_ms_p99"], "^:", **style)
        keys = list(map(name_run, rows.index))
        tips = [f"{key}\n{_describe(each)}" for key, (_, each) in zip(keys, rows.iterrows(), strict=True)]
        for axes, column in ((stall, "stall"), (speed, "speed"), (wait, "wait_ms"), (wait, "wait_ms_p99")):
            add_marks(axes, places, rows[column], tips, key=keys)
    stall.axhspan(0, NOTICEABLE, color=GREEN, alpha=0.15, linewidth=0, label="little enough")
    if result.step_ms:
        speed.axhline(
            1000 / result.step_ms,
            color=GREY,
            linestyle="--",
            label=f"what a step of {result.step_ms:g} ms needs",
        )
    label(stall, "Time stalled", "prefetch depth")
    label(speed, "Speed with no step", "prefetch depth", "batches a second")
    label(wait, "Wait for a batch", "prefetch depth", "ms: ● median, ▲ 99%")
    highest = max(summary["stall_high"].max(), 2 * NOTICEABLE)
    stall.set_ylim(-0.04 * highest, 1.08 * highest)
    stall.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    stall.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    for axes in (speed, wait):
        _log_scale(axes)
    for axes in (stall, speed, wait):
        axes.set_xticks(range(len(depths)), map(str, depths))
        axes.set_xlim(-0.3, len(depths) - 0.7)
    figure.legend(loc="outside upper left", ncols=5, fontsize=8, frameon=False, borderaxespad=0)


def _describe(row: pd.Series) -> str:
    return (
        f"stalled {row['stall']:.1%} of the time\n{row['speed']:,.0f} batches a second with no step\n"
        f"waits {row['wait_ms']:.2f} ms, and {row['wait_ms_p99']:.2f} at the 99th percentile"
    )


def _log_scale(axes: Axes) -> None:
    """With a few plain numbers, however wide or narrow the range."""
    low, high = axes.dataLim.intervaly
    low, high = max(low, 1e-4) / 1.6, max(high, 1e-4) * 1.6
    axes.set(yscale="log", ylim=(low, high))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    axes.minorticks_off()


def _draw_timeline(figure: SubFigure, batches: pd.DataFrame, title: str) -> None:
    producer, queue, consumer = figure.subplots(3, sharex=True)
    times = 1000 * batches[["asked", "got", "done", "begun", "made"]]
    # Batches made for steps after the last timed one are not known, so stop well before it.
    end = times["done"].iloc[min(_TIMELINE_STEPS, len(times) // 2)]

    def bars(axes: Axes, start: str, stop: str, colour: str, name: str) -> None:
        seen = times[(times[stop] >= 0) & (times[start] <= end)]
        lengths = seen[stop] - seen[start]
        spans = np.column_stack([seen[start], lengths])
        axes.broken_barh(spans.tolist(), (0, 1), color=colour, linewidth=0.5, label=name)
        tips = [f"{length:,.2f} ms" for length in lengths]
        add_marks(axes, seen[start] + lengths / 2, np.full(len(seen), 0.5), tips, shape="column", title=name)

    bars(consumer, "got", "done", GREEN, "step")
    bars(consumer, "asked", "got", RED, "waiting")
    if times["made"].isna().any():
        producer.text(
            0.5, 0.5, "not seen: the source prefetches by itself", ha="center", transform=producer.transAxes
        )
    else:
        bars(producer, "begun", "made", BLUE, "making a batch")
        changes = pd.concat([pd.Series(1, times["made"]), pd.Series(-1, times["got"])])
        queued = changes.sort_index().cumsum()
        queue.fill_between(queued.index, queued, step="post", color=GREY, alpha=0.6, linewidth=0)
    label(producer, title, y="producer")
    label(queue, y="queue")
    label(consumer, x="ms", y="consumer")
    for axes in (producer, queue, consumer):
        axes.yaxis.label.set(rotation=0, ha="right", va="center")
    producer.set_yticks([])
    queue.set_yticks(sorted({0, batches.index[0][-1]}))  # empty, and as full as the depth allows
    consumer.set(yticks=[], xlim=(0, end))
    figure.legend(loc="upper right", ncols=3, fontsize=8, frameon=False, borderaxespad=0)
