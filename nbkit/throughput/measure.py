"""Time a training loop over a loader, against the same loop on one cached batch.

Time spent waiting for a batch is only part of the cost: a prefetch thread also takes the GIL, a core and
the cache from the step. Comparing whole loops counts all of it.
"""

import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from nbkit.device import Device, resolve_device, synchronize
from nbkit.errors import check_int
from nbkit.files import StrPath
from nbkit.throughput.workloads import Source, Workload, make_step

SETTING = ["device", "batch_size", "length"]

_WARM_UP_STEPS = 5
_NEGLIGIBLE = 0.02  # a share of the time
_NOTICEABLE = 0.05


@dataclass(frozen=True)
class Throughput:
    """`runs` has a row for each setting, depth and repeat, and `batches` one for each timed step of those."""

    runs: pd.DataFrame
    batches: pd.DataFrame
    step_ms: float

    def summary(self) -> pd.DataFrame:
        """By setting and depth: batches a second with no step, the stalled share, and a batch's wait."""
        if self.runs.empty:
            return pd.DataFrame()
        keys = [*SETTING, "depth"]
        runs = self.runs.groupby(keys, sort=False).agg(
            **{
                f"{column}{suffix}": (column, how)
                for column in ("speed", "stall")
                for suffix, how in (("", "median"), ("_low", "min"), ("_high", "max"))
            }
        )
        waits = self.batches.eval("wait = 1000 * (got - asked)").groupby(keys)["wait"]
        return runs.assign(wait_ms=waits.median(), wait_ms_p99=waits.quantile(0.99))

    def verdict(self) -> str:
        """A line a setting: the share of time stalled, and the smallest depth that is enough."""
        if self.runs.empty:
            return "Stopped before any run had finished."
        groups = self.summary().groupby(level=SETTING, sort=False)
        return "\n".join(
            f"{name_setting(*key)}: {self._judge(rows.droplevel(SETTING))}" for key, rows in groups
        )

    def _judge(self, rows: pd.DataFrame) -> str:
        fastest = rows["speed"].max()
        if not self.step_ms:
            return f"up to {fastest:,.0f} batches a second. Give the step a length to learn about stalls."
        stalls = rows["stall"].sort_index()
        depth = stalls.index[stalls <= max(_NEGLIGIBLE, stalls.min() + _NEGLIGIBLE / 2)][0]
        stall, low, high = rows.loc[depth, ["stall", "stall_low", "stall_high"]].clip(lower=0)
        text = f"stalled {stall:.1%} of the time ({low:.1%} to {high:.1%} over the repeats)"
        if depth and 0 in stalls.index:
            text += f", against {max(stalls[0], 0):.1%} with no prefetch"
        if stall <= _NOTICEABLE:
            return f"depth {depth} is enough. The loop is {text}."
        if 1000 / fastest > self.step_ms:
            cause = f"A batch takes {1000 / fastest:.1f} ms, longer than the step, so no depth can hide it."
        elif high - low > stall:
            cause = "The repeats disagree, so the machine may be busy: measure again."
        else:
            cause = (
                "The loader is fast enough alone, but comes in bursts or competes with the step for the CPU."
            )
        return f"the step will wait. At best, with depth {depth}, the loop is {text}. {cause}"


def name_setting(device: str, batch_size: int, length: int) -> str:
    """0 stands for a size that the source does not take."""
    shape = "×".join(str(size) for size in (batch_size, length) if size)
    return f"{shape} on {device}" if length else f"batches of {shape} on {device}" if shape else device


def measure_throughput(
    source: Source = "mixture",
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
    **options: Any,
) -> Throughput:
    """Sweep every combination of the settings. Setting `stop` returns the runs finished so far.

    `source` is "mixture", "puzzles" or "prompts", with its `path` and loader `options`; any iterable; or a
    function that makes one from any of `batch_size`, `length`, `depth` and `device`. Unless it takes `depth`,
    it is put behind a Prefetcher. `step_kind` is "wait" (for a device), "torch" or "python".
    """
    workload, stop = Workload(source, path, **options), stop or threading.Event()
    check_int("steps", steps)
    if not 0 <= step_ms <= 60_000:
        raise ValueError(f"step_ms must be between 0 and 60,000, not {step_ms!r}")
    sweep: dict[str, Sequence[Any]] = {
        "repeat": range(check_int("repeats", repeats)),  # outermost, so drift falls on all settings alike
        "device": [resolve_device(device) for device in devices],
        "batch_size": [
            check_int("a batch size", size) * ("batch_size" in workload.settings) for size in batch_sizes
        ],
        "length": [check_int("a length", length) * ("length" in workload.settings) for length in lengths],
        "depth": [check_int("a depth", depth, least=0) for depth in depths],
    }
    if empty := [name for name, values in sweep.items() if not values]:
        raise ValueError(f"give at least one {empty[0].replace('_', ' ')}")
    combinations = list(itertools.product(*(dict.fromkeys(values) for values in sweep.values())))
    step_on = {device: make_step(step_kind, step_ms / 1000, device) for device in sweep["device"]}
    runs, batches = [], []
    for done, values in enumerate(combinations):
        progress(done, len(combinations))
        setting = dict(zip(sweep, values, strict=True))
        try:
            run, timeline = _run(workload, setting, step_on[setting["device"]], steps, stop)
        except _Stopped:
            break
        setting["device"] = str(setting["device"])
        runs.append(setting | run)
        batches.append(timeline.assign(**setting))
    progress(len(runs), len(combinations))
    return Throughput(
        pd.DataFrame(runs), pd.concat(batches, ignore_index=True) if runs else pd.DataFrame(), step_ms
    )


class _Stopped(Exception):
    pass


def _run(
    workload: Workload, setting: dict[str, Any], step: Callable[[], None], steps: int, stop: threading.Event
) -> tuple[dict[str, float], pd.DataFrame]:
    device: torch.device = setting["device"]

    def loop(batches: Iterator[Any], work: Callable[[], None], count: int) -> np.ndarray:
        times = []
        for _ in range(count):
            if stop.is_set():
                raise _Stopped
            asked = time.perf_counter()
            _held = next(batches)  # as a real loop holds its batch through the step
            synchronize(device)
            got = time.perf_counter()
            work()
            times.append((asked, got, time.perf_counter()))
        return np.array(times)

    made: list[tuple[float, float]] = []
    drain = _WARM_UP_STEPS + setting["depth"]  # what is queued already would flatter the speed
    with workload.open(made, **setting) as batches:
        cached = itertools.repeat(next(batches))
        ideal = loop(cached, step, _WARM_UP_STEPS + steps // 2)[_WARM_UP_STEPS:]  # half before and half after
        free = loop(batches, lambda: None, drain + 2 * steps)[drain:]
        fed = loop(batches, step, _WARM_UP_STEPS + steps)[_WARM_UP_STEPS:]
    ideal = np.concatenate([ideal, loop(cached, step, 1 + steps - steps // 2)[1:]])
    timeline = pd.DataFrame(fed - fed[0, 0], columns=["asked", "got", "done"])
    first = 1 + drain + 2 * steps + _WARM_UP_STEPS
    making = (
        np.array(made[first : first + steps]) if len(made) >= first + steps else np.full((steps, 2), np.nan)
    )
    timeline[["begun", "made"]] = making - fed[0, 0]
    return {
        "speed": len(free) / np.ptp(free),
        "stall": 1 - np.ptp(ideal, axis=1).sum() / np.ptp(fed, axis=1).sum(),
    }, timeline
