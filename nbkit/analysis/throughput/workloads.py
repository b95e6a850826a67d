"""The two sides of a measured loop: a loader made to order, and a stand-in for a training step."""

import contextlib
import inspect
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch

from nbkit.core.errors import DataError, check_choice
from nbkit.core.files import SAMPLES, StrPath
from nbkit.mixture.corpus import Corpus
from nbkit.mixture.loader import MixtureLoader
from nbkit.prompts.dataset import RLJSONLDataset
from nbkit.prompts.loader import PromptLoader
from nbkit.puzzles.loader import PuzzleDataset
from nbkit.runtime.device import Device, synchronize
from nbkit.runtime.prefetch import Prefetcher, making_times

LOADERS = ("mixture", "puzzles", "prompts")
STEP_KINDS = {"wait": "waits on a device", "torch": "does torch work", "python": "is Python-bound"}

LoaderLike = str | Iterable[Any] | Callable[..., Iterable[Any]]


class Workload:
    """Opens a loader with each setting of a sweep. `settings` are those that it has any use for."""

    def __init__(self, source: LoaderLike, path: StrPath | None = None, **options: Any) -> None:
        self._make: Callable[..., Iterable[Any]]
        self._shared = not isinstance(source, str) and isinstance(source, Iterable)
        if isinstance(source, str):
            make: dict[str, Any] = {"mixture": _mixture, "puzzles": _puzzles, "prompts": _prompts}
            self._make = partial(make[check_choice("the loader", source, LOADERS)], path, options)
        elif path is not None or options:
            raise ValueError("a path and options are for 'mixture', 'puzzles' or 'prompts'")
        elif isinstance(source, Iterable):
            self._make = lambda: source
        elif callable(source):
            self._make = source
        else:
            raise ValueError(f"the source must be an iterable, a function or a loader's name, not {source!r}")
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


def make_step(kind: str, seconds: float, device: torch.device) -> Callable[[], None]:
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
    if options.get("mixture") is None:  # natural weights
        taken = inspect.signature(Corpus).parameters
        corpus = Corpus(**{name: value for name, value in options.items() if name in taken})
        options["mixture"] = corpus.sizes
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
        raise ValueError("prompts need a tokenizer: a hub name, a folder or a tokenizer.json")
    dataset = RLJSONLDataset(path, max_seq_length=length, **options)
    return PromptLoader(dataset, batch_size, prefetch=depth, device=device)
