"""Refusing a framework that would lose a loader's batches or its place, or train on them wrongly.

A dataset is never told what iterates over it, but as a loop begins the wrappers are on the call stack.
They are known by the names of their modules, so none need be imported.
"""

import importlib.util
import inspect
import math
from typing import Any

from packaging.version import Version
from torch.utils.data import default_collate

_UNWRAP = (
    "Under accelerate, loop over the loader itself and pass it to register_for_checkpointing. "
    "Under transformers' Trainer, call nbkit.feed_trainer(trainer, loader) in place of train_dataset."
)


def check_wrappers(loader: object, world_size: int) -> None:
    _check_accelerate(world_size)
    _check_lightning(loader)
    _check_dataloader(loader)


def check_transformers(least: str, fault: str) -> None:
    """Refuse a release of transformers that would train wrongly. Its chat templates serve all the same."""
    if importlib.util.find_spec("transformers"):
        import transformers

        if Version(transformers.__version__).release < Version(least).release:
            raise ValueError(
                f"transformers {transformers.__version__} {fault}. Run `pip install 'transformers>={least}'`."
            )


def _check_accelerate(world_size: int) -> None:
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
            raise ValueError(
                "A DataLoader that accelerate prepared fetches ahead, so a resume from this loader's "
                f"state would skip batches. {_UNWRAP}"
            )


def _check_lightning(loader: object) -> None:
    callers = lightning_callers()
    fetchers = [caller for caller in callers if hasattr(caller, "combined_loader")]
    loops = [caller for caller in callers if hasattr(caller, "trainer")]
    if not fetchers or not loops or not loops[0].trainer.training:  # evaluation is never resumed
        return
    combined = fetchers[0].combined_loader
    for given, limit in zip(combined.flattened, combined.limits, strict=True):
        if given is not loader and getattr(given, "dataset", None) is not loader:
            continue
        if not hasattr(given, "state_dict"):
            raise ValueError(
                "Lightning cannot save a plain DataLoader's place, so a resume would start the stream "
                "again. Return the loader itself from train_dataloader."
            )
        if limit == math.inf:
            raise ValueError(
                "Lightning fetches ahead from a loader with no length, so a resume would skip a batch. "
                "Give a mixture `steps`, or give Lightning limit_train_batches."
            )


def _check_dataloader(loader: object) -> None:
    for wrapper in _callers("torch.utils.data.dataloader", "torchdata.stateful_dataloader"):
        if getattr(wrapper, "dataset", None) is loader and wrapper.collate_fn is default_collate:
            raise ValueError(
                f"A DataLoader with batch_size={wrapper.batch_size} would stack this loader's batches, which "
                "are whole already, along a new axis. Pass batch_size=None, or use no DataLoader."
            )


def lightning_callers() -> list[Any]:
    return _callers("lightning.pytorch.loops.", "pytorch_lightning.loops.")


def _callers(*modules: str) -> list[Any]:
    """The objects of these modules whose methods are running, the innermost first."""
    callers = []
    frame = inspect.currentframe()
    while frame is not None:  # a list of frames would hold this one, a cycle that keeps the loader alive
        if frame.f_globals.get("__name__", "").startswith(modules) and "self" in frame.f_locals:
            callers.append(frame.f_locals["self"])
        frame = frame.f_back
    return callers
