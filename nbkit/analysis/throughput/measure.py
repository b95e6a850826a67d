"""Time a training loop over a loader, against the same loop on one cached batch.

Time spent waiting for a batch is only part of the cost: a prefetch thread also takes the GIL, a core and
the cache from the step. Comparing whole loops counts all of it.
"""

import dataclasses
import itertools
import math
import numbers
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from nbkit.analysis.throughput.result import Throughput
from nbkit.analysis.throughput.workloads import STEP_KINDS, LoaderLike, Workload, make_step
from nbkit.core.errors import check_choice, check_int, warn
from nbkit.core.files import StrPath
from nbkit.runtime.device import Device, resolve_device, synchronize

_WARM_UP_STEPS = 5


def measure_throughput(
    source: LoaderLike = "mixture",
    path: StrPath | None = None,
    *,
    depths: Sequence[int] = (0, 1, 2, 4),
    batch_sizes: Sequence[int] = (64,),
    lengths: Sequence[int] = (2048,),
    devices: Sequence[Device] = ("auto",),
    step_ms: float = 10,
    step_kind: str = "wait",
    steps: int = 50,
    repeats: int = 3,
    progress: Callable[[int, int], object] = lambda done, total: None,
    stop: threading.Event | None = None,
    max_seconds: float = math.inf,
    **options: Any,
) -> Throughput:
    """Time a training loop over a loader, with every combination of the settings.

    Args:
        source: "mixture", "puzzles" or "prompts"; any iterable; or a function that makes one from any of
            `batch_size`, `length`, `depth` and `device`. Unless it takes `depth`, it is put behind a
            Prefetcher.
        path: The data of a loader given by name. None is the samples.
        depths: The prefetch depths to try. 0 is no prefetch.
        batch_sizes: The batch sizes to try, if the loader takes one.
        lengths: The sequence lengths to try, if the loader takes one.
        devices: The devices to try. "auto" is the accelerator if there is one, and else the CPU.
        step_ms: The length of the training step, in milliseconds. 0 measures speed alone.
        step_kind: What the step does: "wait" (as for a device), "torch" work or "python" work.
        steps: How many steps are timed in each run.
        repeats: How many runs each combination gets.
        progress: Called with the runs done and their total, before each run and at the end.
        stop: Setting this event, from any thread, returns the runs finished so far.
        max_seconds: So does the passing of this much time, with a warning.
        **options: Further arguments of a loader given by name, such as `mixture` or `tokenizer`.
    """
    sweep = Sweep(
        Workload(source, path, **options),
        depths=depths,
        batch_sizes=batch_sizes,
        lengths=lengths,
        devices=devices,
        step_ms=step_ms,
        step_kind=step_kind,
        steps=steps,
        repeats=repeats,
    )
    stop = stop or threading.Event()
    deadline = time.perf_counter() + max_seconds
    total = len(sweep.settings)
    progress(0, total)
    for result in sweep.results(lambda: stop.is_set() or time.perf_counter() > deadline):
        progress(len(result.runs), total)
    done = len(sweep.result.runs)
    if done < total and not stop.is_set():
        warn(f"Only {done} of {total} runs fitted in max_seconds={max_seconds:g}.")
    return sweep.result


class Sweep:
    """Every combination of `measure_throughput`'s settings, checked. `result` has the runs made so far."""

    def __init__(
        self,
        workload: Workload,
        *,
        depths: Sequence[int],
        batch_sizes: Sequence[int],
        lengths: Sequence[int],
        devices: Sequence[Device],
        step_ms: float,
        step_kind: str,
        steps: int,
        repeats: int,
    ) -> None:
        axes: dict[str, Sequence[Any]] = {
            "repeat": range(check_int("repeats", repeats)),  # outermost, so drift falls on all settings alike
            "device": [resolve_device(device) for device in devices],
            "batch_size": [check_int("a batch size", size) for size in batch_sizes],
            "length": [check_int("a length", length) for length in lengths],
            "depth": [check_int("a depth", depth, least=0) for depth in depths],
        }
        for name, given in axes.items():
            if not given:
                raise ValueError(f"give at least one {name.replace('_', ' ')}")
            is_unused = name in {"batch_size", "length"} - workload.settings
            axes[name] = [0] if is_unused else list(dict.fromkeys(given))
        self.settings = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
        self.result = Throughput(
            pd.DataFrame(),
            pd.DataFrame(),
            check_step_ms(step_ms),
            step_kind=check_choice("the kind of step", step_kind, STEP_KINDS),
            depths=tuple(axes["depth"]),
        )
        self._workload, self._devices, self._steps = workload, axes["device"], check_int("steps", steps)

    def results(self, should_stop: Callable[[], bool]) -> Iterator[Throughput]:
        """After each run, all that is known so far. No loader is open while the caller looks at it."""
        kind, seconds = self.result.step_kind, self.result.step_ms / 1000
        step_on = {device: make_step(kind, seconds, device) for device in self._devices}
        runs, timelines = [], []
        for setting in self.settings:
            device = setting["device"]
            try:
                run, timeline = _run(self._workload, setting, step_on[device], self._steps, should_stop)
            except _Stopped:
                return
            named = setting | {"device": str(device)}
            runs.append(named | run)
            timelines.append(timeline.assign(**named))
            batches = pd.concat(timelines, ignore_index=True)
            self.result = dataclasses.replace(self.result, runs=pd.DataFrame(runs), batches=batches)
            yield self.result


def check_step_ms(step_ms: float) -> float:
    if not isinstance(step_ms, numbers.Real) or not 0 <= float(step_ms) <= 60_000:
        raise ValueError(f"step_ms must be between 0 and 60,000, not {step_ms!r}")
    return step_ms


class _Stopped(Exception):
    pass


def _run(
    workload: Workload,
    setting: dict[str, Any],
    step: Callable[[], None],
    steps: int,
    should_stop: Callable[[], bool],
) -> tuple[dict[str, float], pd.DataFrame]:
    device: torch.device = setting["device"]

    def loop(batches: Iterator[Any], work: Callable[[], None], untimed: int, timed: int) -> np.ndarray:
        """For each timed step: when it asked for its batch, got it, and was done."""
        times = []
        for _ in range(untimed + timed):
            if should_stop():
                raise _Stopped
            asked = time.perf_counter()
            _held = next(batches)  # as a real loop holds its batch through the step
            synchronize(device)
            got = time.perf_counter()
            work()
            times.append((asked, got, time.perf_counter()))
        return np.array(times)[untimed:]

    if should_stop():  # opening a loader can be slow
        raise _Stopped
    made: list[tuple[float, float]] = []
    drain = _WARM_UP_STEPS + setting["depth"]  # what is queued already would flatter the speed
    with workload.open(made, **setting) as batches:
        cached = itertools.repeat(next(batches))
        ideal_before = loop(cached, step, _WARM_UP_STEPS, steps // 2)
        free = loop(batches, lambda: None, drain, 2 * steps)
        fed = loop(batches, step, _WARM_UP_STEPS, steps)
    ideal_after = loop(cached, step, 1, steps - steps // 2)  # so that the machine's drift cancels
    timeline = pd.DataFrame(fed - fed[0, 0], columns=["asked", "got", "done"])
    first = 1 + drain + len(free) + _WARM_UP_STEPS  # batches drawn before the timed ones
    if len(made) >= first + steps:
        timeline[["begun", "made"]] = np.array(made[first : first + steps]) - fed[0, 0]
    else:  # the loader prefetches by itself, out of sight
        timeline[["begun", "made"]] = np.nan
    ideal = np.concatenate([ideal_before, ideal_after])
    ideal_seconds, fed_seconds = np.ptp(ideal, axis=1).sum(), np.ptp(fed, axis=1).sum()
    return {"speed": len(free) / np.ptp(free), "stall": 1 - ideal_seconds / fed_seconds}, timeline
