"""Noticing that a framework has wrapped a loader in a way that loses batches, or loses its place.

A dataset is never told what iterates over it, but as an iteration begins the wrappers are on the call
stack. They are known by the names of their modules, so nothing here imports them.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import default_collate

from nbkit.core.errors import warn
from nbkit.runtime.ranks import group_size

IsLoader = Callable[[Any], bool]

_UNWRAP = (
    "Under accelerate, loop over the loader itself and pass it to register_for_checkpointing. "
    "Under transformers' Trainer, call nbkit.feed_trainer(trainer, loader) in place of train_dataset."
)
_LIGHTNING = ("lightning.pytorch.loops.", "pytorch_lightning.loops.")


class CallerCheck:
    """Raises for what always loses data, and warns once of what is sound only if the user meant it."""

    def __init__(self, world_size: int, detected: bool) -> None:
        self._world_size, self._detected = world_size, detected
        self._said: set[str] = set()

    def run(self, is_loader: IsLoader) -> None:
        problems = [
            *_under_accelerate(self._world_size),
            *_under_lightning(is_loader),
            *_under_dataloader(is_loader),
        ]
        if self._detected and self._world_size == 1 and group_size() > 1:
            problems.append(
                f"This loader was made before the process group, so all {group_size()} ranks draw the same "
                "batches. Make it after the Accelerator or the TrainingArguments, or in Lightning's "
                "train_dataloader. If that is what you want, pass it a rank of 0 and a world of 1."
            )
        for problem in problems:
            if problem not in self._said:
                warn(problem)
                self._said.add(problem)


def _under_dataloader(is_loader: IsLoader) -> Iterator[str]:
    for wrapper in _callers("torch.utils.data.dataloader", "torchdata.stateful_dataloader"):
        if is_loader(getattr(wrapper, "dataset", None)) and wrapper.collate_fn is default_collate:
            yield (
                f"A DataLoader with batch_size={wrapper.batch_size} stacks this loader's batches, which "
                "are whole already, along a new axis. Pass batch_size=None, or use no DataLoader."
            )


def _under_accelerate(world_size: int) -> Iterator[str]:
    for wrapper in _callers("accelerate.data_loader"):
        kind = type(wrapper).__name__
        if kind not in ("DataLoaderDispatcher", "DataLoaderShard"):
            continue
        shards = kind == "DataLoaderDispatcher" or type(wrapper.dataset).__name__ == "IterableDatasetShard"
        if shards and world_size > 1:
            raise ValueError(
                f"accelerate is sharing out a stream that is shared among {world_size} ranks already, so "
                f"only 1 batch in {world_size} would be trained on. {_UNWRAP}"
            )
        if not wrapper.use_stateful_dataloader:
            yield (
                "A DataLoader that accelerate prepared fetches ahead, so a resume from this loader's "
                f"state would skip batches. {_UNWRAP}"
            )


def _under_lightning(is_loader: IsLoader) -> Iterator[str]:
    fetchers = [caller for caller in _callers(*_LIGHTNING) if hasattr(caller, "combined_loader")]
    loops = [caller for caller in _callers(*_LIGHTNING) if hasattr(caller, "trainer")]
    if not fetchers or not loops or not loops[0].trainer.training:  # evaluation is never resumed
        return
    combined = fetchers[0].combined_loader
    for given, limit in zip(combined.flattened, combined.limits, strict=True):
        if not is_loader(given) and not is_loader(getattr(given, "dataset", None)):
            continue
        if not hasattr(given, "state_dict"):
            yield (
                "Lightning cannot save a plain DataLoader's place, so a resume would start the stream "
                "again. Return the loader itself from train_dataloader."
            )
        elif limit == math.inf:
            yield (
                "Lightning fetches ahead from a loader with no length, so a resume would skip a batch. "
                "Give a mixture `steps`, or give Lightning limit_train_batches."
            )


def _callers(*modules: str) -> list[Any]:
    """The objects of these modules whose methods are running, the innermost first."""
    callers = []
    frame = inspect.currentframe()
    while frame is not None:  # a list of frames would hold this one, a cycle that keeps the loader alive
        if frame.f_globals.get("__name__", "").startswith(modules) and "self" in frame.f_locals:
            callers.append(frame.f_locals["self"])
        frame = frame.f_back
    return callers
