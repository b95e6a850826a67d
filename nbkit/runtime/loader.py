"""What the three loaders share: ranks, prefetching, epochs, saved state, the order of settings, and closing.

A subclass opens a `Stream`, whose batches are a pure function of their epoch and position. All the rest
follows from that: to resume, to change the weights or to recover from an error, ask for the positions again.
"""

import itertools
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from nbkit.core.errors import DataError, check_int, some
from nbkit.runtime.device import CPU, Compact, Device, resolve_device
from nbkit.runtime.frameworks import check_wrappers, lightning_callers
from nbkit.runtime.prefetch import Prefetcher

ENDLESS = sys.maxsize
_MAX_WORKERS = 256

Settings = Mapping[str, Any]


class Stream(ABC):
    """One rank's batches, by epoch and position.

    The prefetch thread holds it, so it must not refer to its loader, or a dropped loader would live on.
    """

    settings: Settings  # as they turned out, with the defaults that depend on the data filled in
    has_epochs = True  # or else it is one epoch, and each loop goes on where the last one stopped
    turn = (0, 1)  # a position is a step of every rank, unless they take turns: then (rank, world_size)

    @abstractmethod
    def length(self, epoch: int) -> int:
        """How many positions the epoch has, or ENDLESS."""

    @abstractmethod
    def batches(self, epoch: int, positions: range) -> Iterable[Compact]:
        """The batch at each of these positions."""

    @abstractmethod
    def fingerprint(self) -> dict[str, Any]:
        """All that decides the batches, as plain JSON under names that an error can show."""

    def state(self, position: int) -> dict[str, Any]:
        """What a state holds beside its place and fingerprint. Each kind of loader numbers its formats."""
        return {"format": 1}

    def resumed(self, state: Mapping[str, Any]) -> Self:
        """The stream that goes on from `state`. If there is none, this raises and changes nothing."""
        check_fingerprint(state["fingerprint"], self.fingerprint())
        return self

    def close(self) -> None:  # noqa: B027
        """Let go of files and memory."""


@dataclass
class Place:
    epoch: int = 0
    position: int = 0
    begun: bool = False  # so that a new loop starts the epoch after it


S = TypeVar("S", bound=Stream)


class Loader(IterableDataset[Any], Generic[S]):
    """Each loop is the next epoch, unless a loaded state or an interrupt left one unfinished.

    A setting comes from the first of these that has it: `arguments`, `file`, a loaded state, `DEFAULTS`.
    None is no choice.
    """

    KIND: ClassVar[str]  # its name in a state
    NEWEST_FORMAT: ClassVar[int]
    DEFAULTS: ClassVar[Settings] = {}

    def __init__(
        self,
        arguments: Settings,
        file: Settings | None = None,
        *,
        rank: int | None,
        world_size: int | None,
        prefetch: int,
        device: Device,
    ) -> None:
        self.rank, self.world_size = resolve_rank(rank, world_size)
        self.prefetch = check_int("prefetch", prefetch, least=0)
        self.device = resolve_device(device)
        self._detected_ranks = rank is None and world_size is None
        self._chosen = _chosen(file or {}) | _chosen(arguments)
        self._stream = self._open(dict.fromkeys(arguments) | dict(self.DEFAULTS) | self._chosen)
        self._place = Place()
        self._epochs = SharedEpochs()
        self._prefetcher: Prefetcher | None = None
        # The epoch and position that the prefetcher gives next, and the process that has its thread.
        self._queued: tuple[int, int, int] | None = None
        self._closed = False

    def _open(self, settings: Settings) -> S:
        """The stream of these settings."""
        raise NotImplementedError

    def _saved_settings(self, state: Mapping[str, Any]) -> Settings:
        """The settings that a state was saved under, for those that have a default."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        self._check_open()
        try:
            self._check_setup()
        except ValueError as error:
            if not lightning_callers():
                raise
            return _raising(error)  # Lightning hides an error from `iter` behind one of its own
        return _Loop(self)

    def state_dict(self) -> dict[str, Any]:
        """Where the stream stands, as plain JSON to save with a checkpoint. One rank's serves for all."""
        if self._epochs.begun_by_workers and not get_worker_info():
            raise ValueError(
                "A DataLoader's workers drew the batches, so this loader cannot know how many were trained "
                "on. Save the state of torchdata's StatefulDataLoader, or use the loader with no DataLoader."
            )
        place, stream = self._place, self._stream
        head = {"loader": self.KIND, "epoch": place.epoch, "position": place.position}
        return head | {"fingerprint": stream.fingerprint()} | stream.state(place.position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`, which `state_dict` returned, with no replay.

        A setting that you did not choose is taken from the state. The data and the other settings must be
        as they were, but the same global batch may be shared among another number of ranks.
        """
        self._follow(self._stream_for(state).resumed(state))
        self._seek(state["epoch"], state["position"])

    def close(self) -> None:
        """Stop prefetching and let go of the files. A `with` block does this at its end."""
        self._closed = True
        self._stop_prefetching()
        self._epochs.close()
        self._stream.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        self._check_setup()  # a spawned worker will see neither the wrappers nor the process group
        return vars(self) | {"_prefetcher": None, "_queued": None}

    def _stream_for(self, state: Mapping[str, Any]) -> S:
        """This stream, or a new one if the state has other values for settings that were not chosen."""
        self._check_open()
        _check_state(state, self.KIND, self.NEWEST_FORMAT)
        current = dict(self._stream.settings)
        settings = current | {k: v for k, v in self._saved_settings(state).items() if k not in self._chosen}
        return self._stream if settings == current else self._open(settings)

    def _follow(self, stream: S) -> None:
        """Take the very next batch from this stream."""
        self._stop_prefetching()
        self._stream = stream
        if stream.has_epochs and self._place.position >= stream.length(self._place.epoch):
            self._begin(self._place)  # an epoch that has nothing left must not cost a loop

    def _seek(self, epoch: int, position: int) -> None:
        if not self._stream.has_epochs:  # a loop that is running goes there too
            self._place.position, self._place.begun = position, False
        # A worker may have finished its share of an epoch that the others have not.
        elif position >= self._stream.length(epoch) and not get_worker_info():
            self._place = Place(epoch + 1)
        else:
            self._place = Place(epoch, position)
        self._epochs.set_next_epoch(self._place.epoch)

    def _next_place(self) -> Place:
        """Where a new loop starts. It stays the same until that is begun."""
        worker, unbegun = get_worker_info(), self._epochs.next_epoch()
        if unbegun > self._place.epoch:
            if self._stream.has_epochs:
                self._place = Place(unbegun)
            elif self._epochs.begun_by_workers and not (worker and worker.id):
                raise ValueError(
                    "A DataLoader's workers cannot know how many batches its last loop took, so another "
                    "would repeat or skip some. Keep one iterator, or use the loader with no DataLoader."
                )
        return self._place

    def _begin(self, place: Place) -> None:
        if place is self._place:
            self._epochs.set_next_epoch(place.epoch + 1, begun=True)
        place.begun = True

    def _take(self, place: Place, device: torch.device | None = None) -> Any:
        """The batch at a place, which then moves on. It arrives on `device`, or else on the loader's."""
        self._check_open()
        stream, worker = self._stream, get_worker_info()
        offset, stride = stream.turn
        if worker:
            offset, stride = offset + worker.id * stride, stride * worker.num_workers
        epoch, position, end = place.epoch, place.position, stream.length(place.epoch)
        try:
            if not place.begun:
                self._begin(place)
            if position + offset < end:
                if self._prefetcher is None or self._queued != (epoch, position, os.getpid()):
                    self._stop_prefetching()
                    # A worker is a prefetcher already, and a forked one must not touch the accelerator.
                    depth, target = (0, CPU) if worker else (self.prefetch, self.device)
                    self._prefetcher = Prefetcher(
                        _from(stream, epoch, position, offset, stride), depth, target
                    )
                batch = self._prefetcher.next_on(device or self._prefetcher.device)
                place.position += stride
                following = (epoch, place.position) if place.position + offset < end else (epoch + 1, 0)
                self._queued = (*following, os.getpid())
                return batch
        except BaseException as error:
            # However far that got, the caller has no batch. The next call or loop asks for it again.
            place.position, place.begun, self._queued = position, False, None
            if place is self._place:
                self._epochs.set_next_epoch(epoch)
            if isinstance(error, Exception):  # an interrupt must not wait for the thread
                self._stop_prefetching()
            raise
        place.position = max(position, end)
        raise StopIteration

    def _stop_prefetching(self) -> None:
        if self._prefetcher is not None:
            self._prefetcher.close()
            self._prefetcher = None

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("this loader is closed")

    def _check_no_workers(self, method: str, remedy: str) -> None:
        self._check_open()
        if self._epochs.begun_by_workers:
            raise ValueError(f"{method} cannot reach a DataLoader's workers. {remedy}, or use no workers.")

    def _check_setup(self) -> None:
        """Refuse to be run in a way that would lose or double batches."""
        check_wrappers(self, self.world_size)
        if self._detected_ranks and self.world_size == 1 and group_size() > 1:
            raise ValueError(
                f"This loader was made before the process group, so all {group_size()} ranks would draw the "
                "same batches. Make it after the Accelerator or the TrainingArguments, or in Lightning's "
                "train_dataloader. If that is what you want, pass it a rank of 0 and a world of 1."
            )


class _Loop:
    """One iteration. Not a generator, because an interrupt would end a generator for good."""

    def __init__(self, loader: Loader[Any]) -> None:
        self._loader, self._stream = loader, loader._stream
        # Workers must all begin the epoch, even one that is never asked for a batch. Elsewhere an iterator
        # that is made and dropped, as StatefulDataLoader does, must not use one up.
        self._place: Place | None = None
        if get_worker_info():
            self._place = loader._next_place()
            loader._begin(self._place)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        loader = self._loader
        self._place = self._place or loader._next_place()
        if self._place is loader._place:
            self._stream = loader._stream
        elif self._stream is not loader._stream:  # the loader has gone on elsewhere, with other batches
            raise StopIteration
        return loader._take(self._place)


def _from(stream: Stream, epoch: int, position: int, offset: int, stride: int) -> Iterator[Compact]:
    """The rest of one epoch and then all that follow, so that the queue stays full from one to the next."""
    for each in itertools.count(epoch) if stream.has_epochs else [epoch]:
        first = position if each == epoch else 0
        yield from stream.batches(each, range(first + offset, stream.length(each), stride))


def _raising(error: Exception) -> Iterator[Any]:
    yield from ()
    raise error


def _chosen(settings: Settings) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _check_state(state: Any, kind: str, newest: int) -> None:
    if not isinstance(state, Mapping) or "format" not in state:
        raise DataError("This is not a loader state. Pass what state_dict() returned.")
    if state.get("loader") != kind:
        raise DataError(f"This is the state of a {state.get('loader')} loader, not of a {kind} loader.")
    if state["format"] not in range(1, newest + 1):
        raise DataError(f"This state has format {state['format']!r}, not {newest}. Upgrade nbkit.")
    counts = [state.get("epoch"), state.get("position")]
    whole = all(type(count) is int and 0 <= count < 2**62 for count in counts)
    if not whole or not isinstance(state.get("fingerprint"), Mapping):
        raise DataError("This state's epoch, position or fingerprint is damaged. Use an earlier one.")


def differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """The names under which two fingerprints differ, each with the change in words."""
    return {
        name: f"{name} was {then.get(name, 'absent')} and is now {now.get(name, 'absent')}"
        for name in {**now, **then}
        if then.get(name) != now.get(name)
    }


def check_fingerprint(saved: Mapping[str, Any], fingerprint: Mapping[str, Any]) -> None:
    changes = differences(saved, fingerprint).values()
    if changes:
        raise DataError(
            f"This state was saved with other data or settings: {some(changes)}. "
            "Make the loader as it was made then, or start without the state."
        )


def group_size() -> int:
    """How many processes torch.distributed knows of. It is 1 until that is initialised."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def resolve_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Fill in what is None from torch.distributed, or else from torchrun, or as the only process."""
    if dist.is_available() and dist.is_initialized():
        world_size = dist.get_world_size() if world_size is None else world_size
        if rank is None and world_size == dist.get_world_size():
            rank = dist.get_rank()
    elif rank is None and world_size is None and os.environ.get("WORLD_SIZE", "1") != "1":
        if "RANK" not in os.environ:
            raise ValueError(
                "WORLD_SIZE is set but torch.distributed is not initialised, so every process would draw the "
                "same batches. Make the loader after init_process_group, or pass its rank."
            )
        rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    world_size = check_int("the number of ranks", 1 if world_size is None else world_size)
    if rank is None and world_size > 1:
        raise ValueError(f"with {world_size} ranks, pass rank too, or they would all draw the same batches")
    rank = check_int("rank", 0 if rank is None else rank, least=0)
    if rank >= world_size:
        raise ValueError(f"rank {rank} is outside a world of {world_size}: ranks run 0 to {world_size - 1}")
    return rank, world_size


class SharedEpochs:
    """For each worker, the first epoch that it has not begun. The main process counts as worker 0.

    Workers get a new copy of the loader each epoch, so only shared memory can tell them that one has passed.
    """

    def __init__(self) -> None:
        # The last slot says whether workers began the latest epoch.
        self._slots = torch.zeros(_MAX_WORKERS + 1, dtype=torch.int64, device=CPU)
        self._pid = os.getpid()
        self._why_unshared: str | None = None
        self._share()

    @property
    def begun_by_workers(self) -> bool:
        return bool(self._own_slots()[-1])

    def next_epoch(self) -> int:
        worker = get_worker_info()
        if worker and worker.num_workers > _MAX_WORKERS:
            raise ValueError(f"a loader can be split over {_MAX_WORKERS} workers at most")
        return int(self._own_slots()[worker.id if worker else 0])

    def set_next_epoch(self, epoch: int, begun: bool = False) -> None:
        """`begun` says that the caller has just begun the epoch before it."""
        slots, worker = self._own_slots(), get_worker_info()
        if worker is None:
            slots[:-1], slots[-1] = epoch, False
            return
        slots[worker.id] = epoch
        if worker.id == 0:  # also stands in for the workers that a later DataLoader may add
            slots[worker.num_workers : -1], slots[-1] = epoch, begun

    def close(self) -> None:
        self._slots = self._slots.clone()  # gives back the descriptor

    def _own_slots(self) -> torch.Tensor:
        if get_worker_info():
            if self._why_unshared:
                raise RuntimeError(
                    f"A DataLoader's workers need shared memory, and there was none: {self._why_unshared}. "
                    "Make /dev/shm writable, or use num_workers=0."
                )
        elif self._pid != os.getpid():  # a copy in another process goes its own way
            self._slots, self._pid = self._slots.clone(), os.getpid()
            self._share()
        return self._slots

    def _share(self) -> None:
        """This cannot wait until there are workers, as a fork gives no notice. But only they need it."""
        try:
            self._slots.share_memory_()
        except (RuntimeError, OSError) as error:
            self._why_unshared = str(error)
        else:
            self._why_unshared = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._share()
