"""Will the accelerator wait for data? Time a loop over a loader, against the same loop on one cached batch.

Time spent waiting for a batch is only part of the cost: a prefetch thread also takes the GIL, a core and
the cache from the step. Comparing whole loops counts all of it.
"""

import contextlib
import inspect
import itertools
import math
import numbers
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from nbkit.core.errors import (
    DataError,
    Finding,
    Level,
    check_choice,
    check_int,
    counted,
    gathered_warnings,
    some,
    warn,
)
from nbkit.core.files import SAMPLES, StrPath
from nbkit.mixture.corpus import Corpus
from nbkit.mixture.loader import MixtureLoader
from nbkit.mixture.spec import load_mixture
from nbkit.prompts.dataset import RLJSONLDataset
from nbkit.prompts.loader import PromptLoader
from nbkit.puzzles.loader import PuzzleDataset
from nbkit.runtime.device import Device, resolve_device, synchronize
from nbkit.runtime.prefetch import Prefetcher, making_times

LOADERS = ("mixture", "puzzles", "prompts")
STEP_KINDS = {"wait": "waits on a device", "torch": "does torch work", "python": "is Python-bound"}
SETTING = ["device", "batch_size", "length"]
NOTICEABLE = 0.05  # a share of the time
_NEGLIGIBLE = 0.02
_WARM_UP_STEPS = 5

LoaderLike = str | Iterable[Any] | Callable[..., Iterable[Any]]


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
) -> "Throughput":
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

    Example:
        print(nbkit.measure_throughput("mixture", "data", step_ms=250, batch_sizes=[32, 64]).verdict())
    """
    workload = Workload(source, path, **options)
    sweep = Sweep(workload, depths, batch_sizes, lengths, devices, step_ms, step_kind, steps, repeats)
    stop = stop or threading.Event()
    deadline = time.perf_counter() + max_seconds
    total = len(sweep.settings)
    progress(0, total)
    with gathered_warnings() as said:  # each run opens the data anew, and would say the same again
        for result in sweep.results(lambda: stop.is_set() or time.perf_counter() > deadline):
            progress(len(result.runs), total)
    for text in dict.fromkeys(said):
        warn(text)
    done = len(sweep.result.runs)
    if done < total and not stop.is_set():
        warn(f"Only {done} of {total} runs fitted in max_seconds={max_seconds:g}.")
    return sweep.result


@dataclass(frozen=True)
class Throughput:
    """What measure_throughput found.

    Args:
        runs: A row for each setting, depth and repeat, with its `speed` in batches a second, the
            share of the time that it lost, `stall`, and how long a step really took alone, `step_ms`.
        batches: A row for each timed step of those runs. In seconds, it says when the batch was `begun`
            and `made`, when the loop `asked` for it and `got` it, and when the step was `done`.
        step_ms: The length of the training step, in milliseconds.
        step_kind: What the step did.
        depths: The depths that were asked for. A sweep that was stopped may not have reached them all.
    """

    runs: pd.DataFrame
    batches: pd.DataFrame
    step_ms: float
    _: KW_ONLY
    step_kind: str = "wait"
    depths: tuple[int, ...] = ()

    def summary(self) -> pd.DataFrame:
        """By setting and depth: batches a second with no step, the stalled share, and a batch's wait."""
        if self.runs.empty:
            return pd.DataFrame()
        keys = [*SETTING, "depth"]
        runs = self.runs.groupby(keys, sort=False).agg(
            speed=("speed", "median"),
            speed_low=("speed", "min"),
            speed_high=("speed", "max"),
            stall=("stall", "median"),
            stall_low=("stall", "min"),
            stall_high=("stall", "max"),
        )
        waits = self.batches.eval("wait = 1000 * (got - asked)").groupby(keys)["wait"]
        return runs.assign(wait_ms=waits.median(), wait_ms_p99=waits.quantile(0.99))

    def verdict(self) -> str:
        """A line a setting: the share of time stalled, and the smallest depth that is enough."""
        if self.runs.empty:
            return "Stopped before any run had finished."
        return "\n".join(f"{verdict.where}: {verdict.text}" for verdict in verdicts(self))


def verdicts(result: Throughput) -> list[Finding]:
    """One for each setting that has had a run."""
    found = []
    if not result.runs.empty:
        for setting, runs in result.runs.groupby(SETTING, sort=False):
            level, text = _judge(result, runs)
            found.append(Finding(level, name_setting(*setting), text))
    return found


def name_setting(device: str, batch_size: int, length: int) -> str:
    """0 stands for a size that the loader does not take."""
    shape = "×".join(str(size) for size in (batch_size, length) if size)
    if length:
        return f"{shape} on {device}"
    if batch_size:
        return f"batches of {shape} on {device}"
    return device


def name_step(result: Throughput) -> str:
    """'A step of 10 ms that waits on a device, 50 steps a run', for a result that has runs."""
    steps = counted(len(result.batches) // len(result.runs), "step")
    return f"A step of {result.step_ms:g} ms that {STEP_KINDS[result.step_kind]}, {steps} a run"


def _judge(result: Throughput, runs: pd.DataFrame) -> tuple[Level, str]:
    medians = runs.groupby("depth")[["speed", "stall"]].median()
    fastest, stalls = medians["speed"].max(), medians["stall"].clip(lower=0)
    if not result.step_ms:
        return "info", f"up to {fastest:,.0f} batches a second. Give the step a length to learn about stalls."

    good_enough = max(_NEGLIGIBLE, stalls.min() + _NEGLIGIBLE / 2)
    depth = stalls.index[stalls <= good_enough][0]
    repeats = runs.loc[runs["depth"] == depth, "stall"].clip(lower=0)
    stall, low, high = stalls[depth], repeats.min(), repeats.max()
    spread = f"{low:.1%} to {high:.1%} over the repeats" if len(repeats) > 1 else "in one run"
    stalled = f"stalled {stall:.1%} of the time ({spread})"
    if depth and 0 in stalls.index:
        stalled += f", against {stalls[0]:.1%} with no prefetch"
    batch_ms = 1000 / fastest
    # A busy machine stretches the step, and a longer step hides a slow loader.
    took = runs["step_ms"].median() if "step_ms" in runs else result.step_ms
    if stall <= NOTICEABLE and took > 1.25 * result.step_ms + 0.5:
        return "warning", (
            f"no verdict. A step took {took:.0f} ms and not {result.step_ms:g}, so the machine may be busy: "
            f"measure again. A batch takes {batch_ms:.1f} ms, and the loop is {stalled}."
        )
    if stall <= NOTICEABLE:
        return "good", f"depth {depth} is enough. The loop is {stalled}."

    undecided = f"no verdict. With depth {depth}, the loop is {stalled}."
    unmeasured = [each for each in result.depths if each not in stalls.index]
    if unmeasured:
        return "info", f"{undecided} Not measured: depth {some(unmeasured)}."
    waits = f"the step will wait. At best, with depth {depth}, the loop is {stalled}."
    if batch_ms > result.step_ms:
        cause = f"A batch takes {batch_ms:.1f} ms, longer than the step, so no depth can hide it."
        return "error", f"{waits} {cause}"
    if stalls.index.max() == 0:
        return "warning", f"{undecided} Prefetching was not tried."
    if high - low > stall:
        return "warning", f"{undecided} The repeats disagree, so the machine may be busy: measure again."
    cause = "The loader is fast enough alone, but comes in bursts or competes with the step for the CPU."
    return "error", f"{waits} {cause}"


@dataclass
class Sweep:
    """Every combination of `measure_throughput`'s settings, checked. `result` has the runs made so far."""

    workload: "Workload"
    depths: Sequence[int]
    batch_sizes: Sequence[int]
    lengths: Sequence[int]
    devices: Sequence[Device]
    step_ms: float
    step_kind: str
    steps: int
    repeats: int

    def __post_init__(self) -> None:
        axes: dict[str, Sequence[Any]] = {
            "repeat": range(check_int("repeats", self.repeats)),  # outermost, so drift falls on all alike
            "device": [resolve_device(device) for device in self.devices],
            "batch_size": [check_int("batch_sizes", size) for size in self.batch_sizes],
            "length": [check_int("lengths", length) for length in self.lengths],
            "depth": [check_int("depths", depth, least=0) for depth in self.depths],
        }
        for name, given in axes.items():
            if not given:
                raise ValueError(f"give at least one {name.replace('_', ' ')}")
            is_unused = name in {"batch_size", "length"} - self.workload.settings
            axes[name] = [0] if is_unused else list(dict.fromkeys(given))
        self.settings = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
        check_int("steps", self.steps)
        kind = check_choice("the kind of step", self.step_kind, STEP_KINDS)
        none, depths = pd.DataFrame(), tuple(axes["depth"])
        self.result = Throughput(none, none, check_step_ms(self.step_ms), step_kind=kind, depths=depths)

    def results(self, should_stop: Callable[[], bool]) -> Iterator[Throughput]:
        """After each run, all that is known so far. No loader is open while the caller looks at it."""
        devices = map(resolve_device, self.devices)
        step_on = {device: _make_step(self.step_kind, self.step_ms / 1000, device) for device in devices}
        runs, timelines = [], []
        for setting in self.settings:
            device = setting["device"]
            try:
                run, timeline = _run(self.workload, setting, step_on[device], self.steps, should_stop)
            except _Stopped:
                return
            named = setting | {"device": str(device)}
            runs.append(named | run)
            timelines.append(timeline.assign(**named))
            batches = pd.concat(timelines, ignore_index=True)
            self.result = replace(self.result, runs=pd.DataFrame(runs), batches=batches)
            yield self.result


def check_step_ms(step_ms: float) -> float:
    if not isinstance(step_ms, numbers.Real) or not 0 <= float(step_ms) <= 60_000:
        raise ValueError(f"step_ms must be between 0 and 60,000, not {step_ms!r}")
    return step_ms


class _Stopped(Exception):
    pass


def _run(
    workload: "Workload",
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
    speed, stall = len(free) / np.ptp(free), 1 - ideal_seconds / fed_seconds
    return {"speed": speed, "stall": stall, "step_ms": 1000 * ideal_seconds / len(ideal)}, timeline


class Workload:
    """Opens a loader with each setting of a sweep. `settings` are those that it has any use for."""

    def __init__(self, source: LoaderLike, path: StrPath | None = None, **options: Any) -> None:
        self._make: Callable[..., Iterable[Any]]
        self._shared = not isinstance(source, str) and isinstance(source, Iterable)
        if isinstance(source, str):
            make: dict[str, Any] = {"mixture": _mixture, "puzzles": _puzzles, "prompts": _prompts}
            self._make = partial(make[check_choice("source", source, LOADERS)], path, options)
        elif path is not None or options:
            raise ValueError("`path` and `options` are for 'mixture', 'puzzles' or 'prompts'")
        elif isinstance(source, Iterable):
            self._make = lambda: source
        elif callable(source):
            self._make = source
        else:
            raise ValueError(f"source must be an iterable, a function or a loader's name, not {source!r}")
        taken = inspect.signature(self._make).parameters
        self.settings = {"batch_size", "length", "depth", "device"} & taken.keys()

    @contextlib.contextmanager
    def open(self, times: list[tuple[float, float]], **setting: Any) -> Iterator[Iterator[Any]]:
        """Endless batches. `times` receives when each was begun and finished, if nbkit makes it."""
        iterable = self._make(**{name: setting[name] for name in self.settings})
        with contextlib.ExitStack() as stack:
            if hasattr(iterable, "close") and not self._shared:
                stack.callback(iterable.close)
            before = making_times.set(times)
            stack.callback(making_times.reset, before)
            batches = _endless(iterable)
            if "depth" not in self.settings:
                batches = stack.enter_context(Prefetcher(batches, setting["depth"], setting["device"]))
                making_times.set(None)  # a loader inside the iterable must not add its own
            yield batches


def _make_step(kind: str, seconds: float, device: torch.device) -> Callable[[], None]:
    """A step that takes about `seconds` when undisturbed.

    The busy kinds do a fixed amount of work, not a fixed time, so that what the loader steals shows.
    """
    if kind == "wait" or not seconds:
        return partial(time.sleep, seconds)
    matrix = torch.rand((256, 256) if device.type == "cpu" else (2048, 2048), device=device)

    def work(units: int) -> None:
        for _ in range(units):
            if kind == "torch":
                matrix @ matrix
            else:
                sum(number * number for number in range(200))
        synchronize(device)

    def timed(units: int) -> float:
        start = time.perf_counter()
        work(units)
        return time.perf_counter() - start

    units = 1
    while min(timed(units), timed(units)) < 0.01:
        units *= 2
    best_time = min(timed(units) for _ in range(3))
    return partial(work, max(1, round(units * seconds / best_time)))


def _endless(iterable: Iterable[Any]) -> Iterator[Any]:
    while True:
        empty = True
        for batch in iterable:
            empty = False
            yield batch
        if empty:
            raise DataError("The iterable ran out and does not start again. Pass a function that makes it.")


def _mixture(
    path: StrPath | None, options: dict[str, Any], batch_size: int, length: int, depth: int, device: Device
) -> Iterable[Any]:
    options = {"split": "train", "data_dir": path} | options
    mixture = None if options.get("mixture") is None else load_mixture(options["mixture"])
    of_shards: Any = {
        name: options.get(name) for name in ("data_dir", "split", "eos_id", "dtype", "delimiter")
    }
    # A loader that is handed its corpus does not stop after a first try of the samples.
    corpus = options["data_dir"] = Corpus.for_mixture(mixture, **of_shards)
    options["mixture"] = mixture or corpus.sizes  # in proportion to size
    return MixtureLoader(T=length, B=batch_size, prefetch=depth, device=device, **options)


def _puzzles(
    path: StrPath | None, options: dict[str, Any], batch_size: int, depth: int, device: Device
) -> Iterable[Any]:
    options = {"epochs_per_iter": max(batch_size, 100)} | options  # so that even one group fills a batch
    path = path or SAMPLES / "puzzles/arrays"
    return PuzzleDataset([path], global_batch_size=batch_size, prefetch=depth, device=device, **options)


def _prompts(
    path: StrPath | None, options: dict[str, Any], batch_size: int, length: int, depth: int, device: Device
) -> Iterable[Any]:
    if path is None:
        path = SAMPLES / "prompts/plain.jsonl"
        options = {"tokenizer": SAMPLES / "tok/tokenizer"} | options
    if "tokenizer" not in options:
        raise ValueError("Prompts need a `tokenizer`: a hub name, a folder or a tokenizer.json.")
    dataset = RLJSONLDataset(path, max_seq_length=length, **options)
    return PromptLoader(dataset, batch_size, prefetch=depth, device=device)
