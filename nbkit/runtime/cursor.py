"""Where a loader stands in its stream: iteration, DataLoader workers and saved state, for all three.

A loader supplies `batches(epoch, positions)`, a pure function. Everything here follows from that: to
resume, or to recover from an error, ask for the positions again.
"""

import itertools
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.utils.data import get_worker_info

from nbkit.core.errors import check_int, warn
from nbkit.runtime.device import CPU, Compact, Device, resolve_device
from nbkit.runtime.frameworks import check_wrappers
from nbkit.runtime.prefetch import Prefetcher
from nbkit.runtime.ranks import SharedEpochs
from nbkit.runtime.state import check_fingerprint, check_state

Batches = Callable[[int, range], Iterable[Compact]]
Length = int | Callable[[int], int] | None


@dataclass
class _Place:
    epoch: int = 0
    position: int = 0


@dataclass
class _HeadStart:
    """A prefetcher that has run on from one epoch into the next, and waits for that to begin."""

    prefetcher: Prefetcher
    place: _Place
    pid: int  # its thread does not survive a fork


class Cursor:
    """Each `iter()` is the next epoch, unless a loaded state or an interrupt left one unfinished.

    `length` is the positions in an epoch, or a function that gives them for each; None is one epoch
    without end. A position is a step of the whole job, unless ranks take turns at them, which
    `turn=(rank, world_size)` says. `batches` and `length` must not refer to the loader: the prefetch
    thread holds them, and would keep a dropped loader alive.
    `world_size` is how many ranks share the stream, and `detected` that the user did not say so.
    """

    def __init__(
        self,
        batches: Batches,
        length: Length,
        *,
        prefetch: int,
        device: Device,
        turn: tuple[int, int] = (0, 1),
        world_size: int = 1,
        detected: bool = False,
    ) -> None:
        self.batches, self.length, self.turn = batches, length, turn
        self.prefetch = check_int("prefetch", prefetch, least=0)
        self.device = resolve_device(device)
        self.closed = False
        self.place = _Place()
        self._passes: weakref.WeakSet[Pass] = weakref.WeakSet()
        self.head_start: _HeadStart | None = None
        self.epochs = SharedEpochs()
        self._world_size = world_size

    def __iter__(self) -> "Pass":
        self.check_caller()
        iteration = Pass(self)
        self._passes.add(iteration)
        return iteration

    def check_open(self) -> None:
        if self.closed:
            raise ValueError("this loader is closed")

    def check_caller(self) -> None:
        """For the start of an iteration: whether it is set up so as to see the whole stream, once."""
        self.check_open()
        check_wrappers(self, self._world_size)

    def _belongs_to(self, loader: Any) -> bool:
        return any(value is self for value in getattr(loader, "__dict__", {}).values())

    def check_no_workers(self, method: str, remedy: str) -> None:
        self.check_open()
        if self.used_by_workers:
            raise ValueError(f"{method} cannot reach a DataLoader's workers. {remedy}, or use no workers.")

    def replace(self, batches: Batches, length: Length, *, at: tuple[int, int] | None = None) -> None:
        """Go on with other batches, from here or from `at`. An iteration that is anywhere else ends."""
        self.discard_prefetched()
        self.batches, self.length = batches, length
        if at is not None:
            self.seek(*at)
        elif self.place.position >= _end_of(length, self.place.epoch):
            self.claim(self.place)  # a resumed epoch that has nothing left must not cost an iteration
        for iteration in list(self._passes):
            iteration.end_unless_at(self.place)

    def discard_prefetched(self) -> None:
        for iteration in list(self._passes):
            iteration.stop()
        if self.head_start is not None:
            self.head_start.prefetcher.close()
            self.head_start = None

    def close(self) -> None:
        self.closed = True
        self.discard_prefetched()
        self.epochs.close()

    def seek(self, epoch: int, position: int = 0) -> None:
        """Make the next batch the one at this place."""
        self.check_open()
        # A worker may have finished its share of an epoch that the others have not.
        if position >= _end_of(self.length, epoch) and not get_worker_info():
            epoch, position = epoch + 1, 0
        if self.length is None:
            self.discard_prefetched()
            self.place.position = position
        else:
            self.place = _Place(epoch, position)
        self.epochs.set_next_epoch(epoch)

    def next_place(self) -> _Place:
        """Where a new iteration starts. It stays the same until that is claimed."""
        worker, unbegun = get_worker_info(), self.epochs.next_epoch()
        if unbegun > self.place.epoch:
            if self.length is not None:
                self.place = _Place(unbegun)
            elif worker and worker.id == 0 and self.used_by_workers:
                warn(
                    "A DataLoader's workers cannot know how many batches its last iteration consumed, so "
                    "this one repeats or skips some. Keep one iterator, or use StatefulDataLoader."
                )
        return self.place

    def claim(self, place: _Place) -> None:
        """Make a new iteration start at the epoch after this one."""
        if place is self.place:
            self.epochs.set_next_epoch(place.epoch + 1, begun=True)

    def release(self, place: _Place) -> None:
        """Make a new iteration go on from this place."""
        if place is self.place:
            self.epochs.set_next_epoch(place.epoch)

    @property
    def used_by_workers(self) -> bool:
        return self.epochs.begun_by_workers

    def state(self, loader: str, fingerprint: Mapping[str, Any], *, format: int = 1) -> dict[str, Any]:
        """`fingerprint` maps a readable name to the plain JSON value that must not have changed.

        Each kind of loader numbers its own formats, from 1.
        """
        epoch, position = self.place.epoch, self.place.position
        if self.used_by_workers and not get_worker_info():
            warn(
                "DataLoader workers drew the batches, so this state does not know how many were consumed "
                "and is exact only between epochs. Use StatefulDataLoader's state, or no workers."
            )
            if self.length is not None:
                epoch, position = self.epochs.next_epoch(), 0
        head = {"format": format, "loader": loader, "epoch": epoch, "position": position}
        return head | {"fingerprint": dict(fingerprint)}

    def load(
        self, state: Mapping[str, Any], loader: str, fingerprint: Mapping[str, Any], *, newest: int = 1
    ) -> None:
        check_state(state, loader, newest=newest)
        check_fingerprint(state["fingerprint"], fingerprint)
        self.seek(state["epoch"], state["position"])

    def __getstate__(self) -> dict[str, Any]:
        check_wrappers(self, self._world_size)  # a spawned worker will see neither the wrappers nor the group
        return vars(self) | {"_passes": None, "head_start": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _passes=weakref.WeakSet())


class Pass:
    """One iteration. Not a generator, because an interrupt would end a generator for good."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._prefetcher: Prefetcher | None = None
        self._queued_from: int | None = None  # the position that the prefetcher is known to give next
        worker = get_worker_info()
        index, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        rank, ranks = cursor.turn
        self._offset, self._stride = rank + index * ranks, ranks * workers
        self._is_stale = False
        # A worker is a prefetcher already, and a forked one must not touch the accelerator.
        self._depth, self._device = (0, CPU) if worker else (cursor.prefetch, cursor.device)
        # Workers must all claim the epoch, even one never asked for a batch. Elsewhere an iterator
        # that is made and dropped, as StatefulDataLoader does, must not use one up.
        self._place: _Place | None = None
        if worker:
            self._place = cursor.next_place()
            cursor.claim(self._place)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self.next_on(self._device)

    def next_on(self, device: torch.device) -> Any:
        cursor = self._cursor
        cursor.check_open()
        place = self._place = self._place or cursor.next_place()
        if self._is_stale:
            raise StopIteration
        position, end = place.position, _end_of(cursor.length, place.epoch)
        if position + self._offset >= end:
            if self._queued_from is None:  # a share with nothing in it uses up the epoch too
                cursor.claim(place)
            place.position = self._queued_from = max(position, end)
            raise StopIteration
        try:
            if self._prefetcher is None or self._queued_from != position:
                self.stop()
                cursor.claim(place)
                self._prefetcher = self._prefetch_from(place)
            batch = self._prefetcher.next_on(device)
            place.position = self._queued_from = position + self._stride
            if place.position + self._offset >= end:
                self._end_epoch(place, self._prefetcher)
            return batch
        except BaseException as error:
            # However far that got, the caller has no batch. The next call asks for this position again.
            place.position, self._queued_from = position, None
            cursor.release(place)
            if isinstance(error, Exception):  # an interrupt must not wait for the thread
                self.stop()
            raise

    def stop(self) -> None:
        if self._prefetcher is not None:
            self._prefetcher.close()
            self._prefetcher = None

    def end_unless_at(self, place: _Place) -> None:
        if self._place is not None and self._place is not place:
            self._is_stale = True

    def _prefetch_from(self, place: _Place) -> Prefetcher:
        cursor = self._cursor
        head_start, cursor.head_start = cursor.head_start, None
        if head_start is not None and (head_start.place, head_start.pid) == (place, os.getpid()):
            return head_start.prefetcher
        start = _Place(place.epoch, place.position)
        batches = _epochs(cursor.batches, cursor.length, start, self._offset, self._stride)
        return Prefetcher(batches, self._depth, self._device)

    def _end_epoch(self, place: _Place, prefetcher: Prefetcher) -> None:
        if self._depth:
            self._prefetcher = None
            self._cursor.head_start = _HeadStart(prefetcher, _Place(place.epoch + 1), os.getpid())
        else:
            self.stop()


def _end_of(length: Length, epoch: int) -> int:
    if length is None:
        return sys.maxsize
    return length(epoch) if callable(length) else length


def _epochs(batches: Batches, length: Length, start: _Place, offset: int, stride: int) -> Iterator[Compact]:
    """The rest of one epoch and then all that follow, so that the queue stays full from one to the next."""
    for epoch in itertools.count(start.epoch):
        first = start.position if epoch == start.epoch else 0
        yield from batches(epoch, range(first + offset, _end_of(length, epoch), stride))
