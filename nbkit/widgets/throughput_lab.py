"""ThroughputLab: will my accelerator wait for data?"""

import re
import threading
import time
import traceback
from collections.abc import Sequence
from typing import Any

import ipywidgets as w
from matplotlib.figure import Figure

from nbkit.analysis.throughput import (
    STEP_KINDS,
    LoaderLike,
    Sweep,
    Throughput,
    Workload,
    check_step_ms,
    name_step,
    verdicts,
)
from nbkit.core.errors import check_choice, check_int, counted, gathered_warnings
from nbkit.core.files import StrPath
from nbkit.plots.style import new_figure
from nbkit.plots.throughput import name_run, plot_throughput
from nbkit.runtime.device import accelerators
from nbkit.widgets.chart import Chart
from nbkit.widgets.jobs import Job
from nbkit.widgets.panel import Panel, error_html, findings_html, note, row

_STALE = "The settings have changed since this sweep began. What follows is for the earlier ones."


class ThroughputLab(Panel):
    """Controls for `measure_throughput`. From Run on, `result` holds the Throughput of the runs so far.

    Args:
        source: "mixture", "puzzles" or "prompts"; any iterable; or a function that makes one from any of
            `batch_size`, `length`, `depth` and `device`.
        path: The data of a loader given by name. None is the samples.
        depths, batch_sizes, step_ms, step_kind, repeats: What those controls hold at first.
        lengths: The lengths at first. None is 512 for prompts, and else 2048.
        steps: The steps a run at first. None is 50, or as few as 8 where the step is long.
        start: Begin a sweep with no click, once the notebook has run its other cells or `wait` is called.
        **options: Further arguments of a loader given by name, such as `mixture` or `tokenizer`.

    Example:
        ThroughputLab("mixture", "data", step_ms=250, start=True)
    """

    def __init__(
        self,
        source: LoaderLike = "mixture",
        path: StrPath | None = None,
        *,
        depths: Sequence[int] = (0, 1, 2, 4),
        batch_sizes: Sequence[int] = (64,),
        lengths: Sequence[int] | None = None,
        step_ms: float = 10,
        step_kind: str = "wait",
        steps: int | None = None,
        repeats: int = 3,
        start: bool = False,
        **options: Any,
    ) -> None:
        self._job: Job | None = None
        super().__init__()
        self.result: Throughput | None = None
        self._is_named = isinstance(source, str)
        self._swept_values: list[object] | None = None  # of the controls, when the latest sweep began
        self._drawing = threading.RLock()  # the sweep's thread and the reader both cause drawing
        with self._opening():
            self._workload = Workload(source, path, **options)
            if lengths is None:
                lengths = [512 if self._is_named and source == "prompts" else 2048]
            self._build_lists(depths, batch_sizes, lengths)
            self._build_step(check_step_ms(step_ms), step_kind, steps, repeats)
            names = "depths", "batch_sizes", "lengths", "devices", "step_ms", "step_kind", "steps", "repeats"
            self._keep(self._is_named and (source, path), **{name: getattr(self, name) for name in names})
            sweep = self._plan()
            if start and self._is_named:  # a wrong path should stop the notebook at this cell
                with self._workload.open([], **sweep.settings[0]) as batches:
                    next(batches)
            self._build()
        if start and self.error is None:
            self._start(sweep, when_idle=True)

    def wait(self) -> None:
        """Block until the sweep has ended. An interrupt ends it."""
        if self._job:
            self._job.wait()

    def figure(self) -> Figure:
        """Stall, speed and wait by depth, over the chosen timeline."""
        with self._drawing:
            if self.result is not None and self.timeline.value:
                return plot_throughput(self.result, self.timeline.value)
        figure = new_figure(0.5)
        figure.text(0.5, 0.4, "The lab's results appear here as they are measured.", ha="center")
        return figure

    def close(self) -> None:
        """Stop the sweep, if one is running, and close the widget."""
        if self._job:
            self._job.end()
        super().close()

    def _build_lists(self, depths: Sequence[int], batch_sizes: Sequence[int], lengths: Sequence[int]) -> None:
        def box(description: str, values: Sequence[object], width: int, used: bool = True) -> w.Text:
            text = " ".join(map(str, values))
            return w.Text(text, description=description, disabled=not used, layout={"width": f"{width}px"})

        self.depths = box("Depths", depths, 190)
        self.batch_sizes = box("Batch sizes", batch_sizes, 210, "batch_size" in self._workload.settings)
        self.lengths = box("Lengths", lengths, 200, "length" in self._workload.settings)
        self.devices = box("Devices", accelerators() or ["cpu"], 190)

    def _build_step(self, step_ms: float, kind: str, steps: int | None, repeats: int) -> None:
        if steps is None:
            steps = max(round(2000 / max(step_ms, 40)), 8)
        narrow = {"width": "150px"}
        self.step_ms = w.FloatText(step_ms, description="Step, ms", layout=narrow)
        self.step_kind = w.Dropdown(
            options=[(name, each) for each, name in STEP_KINDS.items()],
            value=check_choice("the kind of step", kind, STEP_KINDS),
            description="The step",
            layout={"width": "250px"},
        )
        self.steps = w.IntText(check_int("steps", steps), description="Steps", layout=narrow)
        self.repeats = w.IntText(check_int("repeats", repeats), description="Repeats", layout=narrow)

    def _build(self) -> None:
        self.run = w.Button(description="Run", button_style="primary", layout={"width": "80px"})
        self.stop = w.Button(description="Stop", disabled=True, layout={"width": "80px"})
        self.timeline = w.Dropdown(description="Timeline of", layout={"width": "340px"})
        self._progress, self._status = w.IntProgress(layout={"width": "200px"}), w.Label()
        self._stale, self._report, self._chart = w.HTML(), w.HTML(), Chart()
        self._plots = w.VBox([self._chart, self.timeline], layout={"display": "none"})
        lists = self.depths, self.batch_sizes, self.lengths, self.devices
        step = self.step_ms, self.step_kind, self.steps, self.repeats
        self._controls = [*lists, *step]
        buttons = row(self.run, self.stop, self._progress, self._status)
        self._outcome = w.VBox([self._report, self._plots])
        self._show(row(*lists), row(*step), buttons, self._stale, self._outcome)
        self._on(self._controls, self._mark_stale)
        # Not through `_on`, whose state is the reader's: these also happen in or beside the sweep's thread.
        self.run.on_click(lambda _: self._run())
        self.stop.on_click(lambda _: self._stop())
        self.timeline.observe(lambda _: self._draw(), "value")
        self._chart.observe(lambda change: setattr(self.timeline, "label", change.new), "selected")

    def _plan(self) -> Sweep:
        return Sweep(
            self._workload,
            depths=_numbers(self.depths),
            batch_sizes=_numbers(self.batch_sizes),
            lengths=_numbers(self.lengths),
            devices=_words(self.devices),
            step_ms=self.step_ms.value,
            step_kind=self.step_kind.value,
            steps=self.steps.value,
            repeats=self.repeats.value,
        )

    def _run(self) -> None:
        if not self.run.disabled:
            with self._reporting(self.run):
                sweep = self._plan()
            if self.error is None:
                self._start(sweep)

    def _stop(self) -> None:
        if self._job and not self.stop.disabled:
            self.stop.disabled, self._status.value = True, "Stopping…"  # a slow batch must come in first
            self._job.stop()

    def _start(self, sweep: Sweep, when_idle: bool = False) -> None:
        self._swept_values = self._values()
        self._mark_stale()
        self.result = None
        self._report.value = ""
        self._plots.layout.display = "none"
        self.timeline.options = []
        self._progress.value, self._progress.max = 0, len(sweep.settings)
        self._status.value = "Starts when the other cells have run" if when_idle else ""
        self.run.disabled, self.stop.disabled = True, False
        self._job = Job(lambda job: self._measure(sweep, job), "nbkit-sweep", when_idle)

    def _measure(self, sweep: Sweep, job: Job) -> None:
        """The sweep's thread. It draws between runs, where that cannot slow one."""
        total, failure = len(sweep.settings), None
        began = time.monotonic()
        self._status.value = f"Run 1 of {total}"
        with gathered_warnings() as warnings:
            try:
                for result in sweep.results(job.stopped.is_set):
                    self._take(result)
                    self._report.value = _report_html(result, warnings)
                    self._advance(len(result.runs), total, time.monotonic() - began)
            except Exception as error:
                failure = error
        result = sweep.result
        if job.cells_ran and not result.runs.empty:
            warnings.append("Other cells ran during this sweep, and may have slowed it.")
        self._report.value = self._failure_html(failure) + _report_html(result, warnings)
        made = f"{len(result.runs)} of {counted(total, 'run')}"
        self._status.value = f"{made} made" if len(result.runs) == total else f"Stopped after {made}"
        self.error = failure
        if failure is None:
            self.result = result  # with no runs, if Stop came first
        self.run.disabled, self.stop.disabled = False, True

    def _advance(self, done: int, total: int, seconds: float) -> None:
        self._progress.value = done
        if done < total and not self.stop.disabled:
            left = _duration(seconds / done * (total - done))
            self._status.value = f"Run {done + 1} of {total}, about {left} left"

    def _failure_html(self, error: Exception | None) -> str:
        if isinstance(error, OSError) and not self._is_named:  # the user's code, so they need the line
            return note("".join(traceback.format_exception(error)), "error")
        return error_html(error)

    def _take(self, result: Throughput) -> None:
        """Draw a fuller result. The timeline moves on to the newest setting, unless the reader chose one."""
        with self._drawing:
            chosen, known = self.timeline.value, self.timeline.options
            keys = list(result.summary().index)
            self.result = None  # so that changing the list draws nothing
            self.timeline.options = [(name_run(key), key) for key in keys]
            self.timeline.value = chosen if known and chosen != known[-1][1] else keys[-1]
            self.result = result
            self._draw()

    def _draw(self) -> None:
        with self._drawing:
            if self.result is not None and self.timeline.value:
                self._chart.show(self.figure())
                self._chart.selected = self.timeline.label
                self._plots.layout.display = None

    def _values(self) -> list[object]:
        return [control.value for control in self._controls]

    def _mark_stale(self) -> None:
        is_stale = self._swept_values is not None and self._swept_values != self._values()
        self._stale.value = note(_STALE, "warning") if is_stale else ""
        if is_stale:
            self._outcome.add_class("nbkit-stale")
        else:
            self._outcome.remove_class("nbkit-stale")


def _report_html(result: Throughput, warnings: list[str]) -> str:
    html = "".join(note(text, "warning") for text in dict.fromkeys(warnings))
    if result.runs.empty:
        return html
    heading = f'<div class="nbkit-muted">{name_step(result)}:</div>'
    return f'{html}{heading}<div class="nbkit-verdicts">{findings_html(verdicts(result))}</div>'


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"


def _words(box: w.Text) -> list[str]:
    return re.findall(r"[^\s,;]+", box.value)


def _numbers(box: w.Text) -> Sequence[int]:
    if not all(word.isdecimal() and (word == "0" or word[0] != "0") for word in _words(box)):
        raise ValueError(f"{box.description}: {box.value!r} is not a list of whole numbers, such as 1 2 4.")
    return [int(word) for word in _words(box)]
