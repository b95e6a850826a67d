"""ThroughputLab: will my accelerator wait for data?"""

import re
import threading
from collections.abc import Sequence
from typing import Any

import ipywidgets as w
from matplotlib.figure import Figure

from nbkit.device import accelerators
from nbkit.figures import new_figure
from nbkit.files import StrPath
from nbkit.throughput.measure import Throughput, measure_throughput, name_setting
from nbkit.throughput.plots import plot_throughput
from nbkit.throughput.workloads import STEP_KINDS, Source, Workload
from nbkit.widgets.panel import FigureView, Panel, note, row

_STEP_NAMES = ("waits on a device", "does torch work", "is Python-bound")


class ThroughputLab(Panel):
    """Controls for `measure_throughput`, whose `source`, `path` and `options` these are."""

    def __init__(self, source: Source = "mixture", path: StrPath | None = None, **options: Any) -> None:
        super().__init__()
        self.result: Throughput | None = None
        self._source, self._path, self._options = source, path, options
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None
        with self._reporting():
            self._build(Workload(source, path, **options).settings)

    def wait(self) -> None:
        """Block until the sweep that Run started has ended."""
        while self._thread and self._thread.is_alive():
            self._thread.join(0.1)

    def figure(self) -> Figure:
        if self.result is not None and self.timeline.value:
            return plot_throughput(self.result, self.timeline.value)
        figure = new_figure(0.5)
        figure.text(0.5, 0.4, "Press Run to measure.", ha="center")
        return figure

    def close(self) -> None:
        self._stop.set()
        super().close()

    def _build(self, settings: set[str]) -> None:
        def text(description: str, value: str, width: int, used: bool = True) -> w.Text:
            return w.Text(value, description=description, disabled=not used, layout={"width": f"{width}px"})

        self.depths = text("Depths", "0 1 2 4", 190)
        self.batch_sizes = text("Batch sizes", "64", 210, "batch_size" in settings)
        self.lengths = text(
            "Lengths", "512" if self._source == "prompts" else "2048", 200, "length" in settings
        )
        self.devices = text("Devices", " ".join(accelerators()) or "cpu", 190)
        narrow = {"width": "150px"}
        self.step_ms = w.FloatText(10, description="Step, ms", layout=narrow)
        kinds = list(zip(_STEP_NAMES, STEP_KINDS, strict=True))
        self.step_kind = w.Dropdown(options=kinds, description="The step", layout={"width": "250px"})
        self.steps = w.IntText(50, description="Steps", layout=narrow)
        self.repeats = w.IntText(3, description="Repeats", layout=narrow)
        self.run = w.Button(description="Run", button_style="primary", layout={"width": "80px"})
        self.stop = w.Button(description="Stop", disabled=True, layout={"width": "80px"})
        self.timeline = w.Dropdown(description="Timeline of", layout={"width": "340px"})
        self._progress, self._verdict, self._view = w.IntProgress(), w.HTML(), FigureView()
        self._results = w.VBox([self._view, self.timeline], layout={"display": "none"})
        sweep = self.depths, self.batch_sizes, self.lengths, self.devices
        step = self.step_ms, self.step_kind, self.steps, self.repeats
        self._show(
            row(*sweep), row(*step), row(self.run, self.stop, self._progress), self._verdict, self._results
        )
        # The sweep has a thread of its own, or the kernel could not hear Stop.
        self.run.on_click(lambda _: self._start())
        self.stop.on_click(lambda _: self._stop.set())
        self._on(self.timeline, lambda: self._view.show(self.figure()))
        self._on([*sweep, *step], self._mark_stale)

    def _start(self) -> None:
        if not self.run.disabled:
            self._stop.clear()
            self.run.disabled, self.stop.disabled = True, False
            self._thread = threading.Thread(target=self._measure, name="nbkit-sweep", daemon=True)
            self._thread.start()

    def _measure(self) -> None:
        self.result, self._verdict.value, self._results.layout.display = None, "", "none"
        with self._reporting():
            result = self.result = measure_throughput(
                self._source,
                self._path,
                depths=_numbers(self.depths),
                batch_sizes=_numbers(self.batch_sizes),
                lengths=_numbers(self.lengths),
                devices=_words(self.devices),
                step_ms=self.step_ms.value,
                step_kind=self.step_kind.value,
                steps=self.steps.value,
                repeats=self.repeats.value,
                progress=self._advance,
                stop=self._stop,
                **self._options,
            )
            stopped = note(f"Stopped after {len(result.runs)} of {self._progress.max} runs.", "warning")
            self._verdict.value = stopped * self._stop.is_set() + note(result.verdict()) * (
                not result.runs.empty
            )
            keys = list(result.summary().index)
            self.timeline.options = [(f"{name_setting(*key[:3])}, depth {key[3]}", key) for key in keys]
            if keys:
                self.timeline.value = keys[-1]
                self._view.show(self.figure())
                self._results.layout.display = None
        self.run.disabled, self.stop.disabled = False, True

    def _advance(self, done: int, total: int) -> None:
        self._progress.max, self._progress.value, self._progress.description = (
            total,
            done,
            f"{done} of {total}",
        )

    def _mark_stale(self) -> None:
        if self.result is not None:
            self._verdict.value = note("The settings have changed. Press Run to measure them.", "warning")
            self._results.layout.display = "none"


def _words(box: w.Text) -> list[str]:
    return re.findall(r"[^\s,;]+", box.value)


def _numbers(box: w.Text) -> Sequence[int]:
    if not all(word.isdecimal() and (word == "0" or word[0] != "0") for word in _words(box)):
        raise ValueError(f"{box.description}: {box.value!r} is not a list of whole numbers, such as 1 2 4.")
    return [int(word) for word in _words(box)]
