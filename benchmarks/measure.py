"""What the benchmarks share: timing by turns, peak private memory, and a fresh process. Linux only."""

import multiprocessing
import os
import platform
import statistics
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Self


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next(
        (line.partition(":")[2].strip() for line in lines if "model name" in line), platform.machine()
    )
    return f"{model}, {len(os.sched_getaffinity(0))} cores, Python {platform.python_version()}"


def private_megabytes() -> float:
    """Anonymous resident memory. Mapped files are the page cache's, and are given back under pressure."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) * 1024 / 1e6


class Measured:
    """`with Measured() as run:` gives `run.seconds`, and `run.megabytes`: the peak above the start."""

    def __enter__(self) -> Self:
        self._base = self._peak = private_megabytes()
        self._stop = threading.Event()
        self._watcher = threading.Thread(target=self._watch)
        self._watcher.start()
        self._start = time.perf_counter()
        return self

    def __exit__(self, *exception: object) -> None:
        self.seconds = time.perf_counter() - self._start
        self._stop.set()
        self._watcher.join()
        self.megabytes = max(self._peak, private_megabytes()) - self._base

    def _watch(self) -> None:
        while not self._stop.wait(0.01):
            self._peak = max(self._peak, private_megabytes())


def in_fresh_process(function: Callable[..., Any], *args: Any) -> Any:
    """So that memory freed by earlier work cannot hide what this call needs."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def seconds_per_call(call: Callable[[], object], budget: float = 0.3) -> float:
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < budget:
        call()
        calls += 1
    return elapsed / calls


def by_turns(
    calls: Mapping[str, Callable[[], object]], rounds: int = 5, budget: float = 0.5
) -> dict[str, float]:
    """Median seconds a call, after a round to warm up. Taking turns spreads the machine's noise over all."""
    times = [
        {name: seconds_per_call(call, budget) for name, call in calls.items()} for _ in range(rounds + 1)
    ]
    return {name: statistics.median(turn[name] for turn in times[1:]) for name in calls}
