"""Where a loader stands in its stream: iteration, DataLoader workers and saved state, for all three.

A loader supplies `batches(epoch, positions)`, a pure function. Everything here follows from that: to
resume, or to recover from an error, ask for the positions again.
"""

import os
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.utils.data import get_worker_info

from nbkit.device import CPU, Compact, Device, resolve_device
from nbkit.errors import DataError, check_int, some, warn
from nbkit.prefetch import Prefetcher

STATE_FORMAT = 1
_MAX_WORKERS = 256
_BY_WORKERS = _MAX_WORKERS  # the last slot of the shared table: whether workers began the latest epoch


@dataclass
class _Place:
    epoch: int = 0
    position: int = 0


class Cursor:
    """Each `iter()` is the next epoch, unless a loaded state or an interrupt left one unfinished.

    `length` is the positions in an epoch; None is one epoch without end. A position is a step of the
    whole job, unless ranks take turns at them, which `turn=(rank, world_size)` says. `batches` must
    not refer to the loader: the prefetch thread holds it, and would keep a dropped loader alive.
    """

    def __init__(
        self,
        batches: Callable[[int, range], Iterable[Compact]],
        length: int | None,
        *,
        prefetch: int,
        device: Device,
        turn: tuple[int, int] = (0, 1),
    ) -> None:
        self.batches, self.length, self.turn = batches, length, turn
        self.prefetch = check_int("prefetch", prefetch, least=0)
        self.device = resolve_device(device)
        self.closed = False
        self.place = _Place()
        self._passes: weakref.WeakSet[Pass] = weakref.WeakSet()
        # A DataLoader's workers get a new copy of the loader each epoch. Only shared memory can tell
        # them that the last epoch happened: for each worker, the first epoch that it has not begun.
        self._shared = torch.zeros(_MAX_WORKERS + 1, dtype=torch.int64, device=CPU).share_memory_()
        self._pid = os.getpid()

    def __iter__(self) -> "Pass":
        self.check_open()
        iteration = Pass(self)
        self._passes.add(iteration)
        return iteration

    def check_open(self) -> None:
        if self.closed:
            raise ValueError("this loader is closed")

    def discard_prefetched(self) -> None:
        for iteration in list(self._passes):
            iteration.stop()

    def close(self) -> None:
        self.closed = True
        self.discard_prefetched()
        self._shared = self._shared.clone()  # gives back the descriptor

    def seek(self, epoch: int, position: int = 0) -> None:
        """Make the next batch the one at this place."""
        self.check_open()
        # A worker may have finished its share of an epoch that the others have not.
        if self.length is not None and position >= self.length and not get_worker_info():
            epoch, position = epoch + 1, 0
        if self.length is None:
            self.discard_prefetched()
            self.place.position = position
        else:
            self.place = _Place(epoch, position)
        self.mark_unbegun(epoch)

    def begin(self) -> _Place:
        """Claim the place where a new iteration starts."""
        worker = get_worker_info()
        if worker and worker.num_workers > _MAX_WORKERS:
            raise ValueError(f"a loader can be split over {_MAX_WORKERS} workers at most")
        unbegun = int(self._table()[worker.id if worker else 0])
        if unbegun > self.place.epoch:
            if self.length is not None:
                self.place = _Place(unbegun)
            elif worker and worker.id == 0 and self.used_by_workers:
                warn(
                    "A DataLoader's workers cannot know how many batches its last iteration consumed, so "
                    "this one repeats or skips some. Keep one iterator, or use StatefulDataLoader."
                )
        self.mark_unbegun(self.place.epoch + 1)
        return self.place

    def mark_unbegun(self, epoch: int) -> None:
        table, worker = self._table(), get_worker_info()
        if worker is None:
            table[:_BY_WORKERS], table[_BY_WORKERS] = epoch, False
            return
        table[worker.id] = epoch
        if worker.id == 0:  # also stands in for the workers that a later DataLoader may add
            table[worker.num_workers : _BY_WORKERS], table[_BY_WORKERS] = epoch, epoch > self.place.epoch

    @property
    def used_by_workers(self) -> bool:
        return bool(self._shared[_BY_WORKERS])

    def state(self, loader: str, fingerprint: Mapping[str, Any]) -> dict[str, Any]:
        """`fingerprint` maps a readable name to the plain JSON value that must not have changed."""
        epoch, position = self.place.epoch, self.place.position
        if self.used_by_workers and not get_worker_info():
            warn(
                "DataLoader workers drew the batches, so this state does not know how many were consumed "
                "and is exact only between epochs. Use StatefulDataLoader's state, or no workers."
            )
            if self.length is not None:
                epoch, position = int(self._shared[0]), 0
        head = {"format": STATE_FORMAT, "loader": loader, "epoch": epoch, "position": position}
        return head | {"fingerprint": dict(fingerprint)}

    def load(self, state: Mapping[str, Any], loader: str, fingerprint: Mapping[str, Any]) -> None:
        check_state(state, loader)
        saved = state["fingerprint"]
        changes = [
            f"{name} was {saved.get(name, 'absent')} and is now {fingerprint.get(name, 'absent')}"
            for name in dict.fromkeys([*fingerprint, *saved])
            if saved.get(name) != fingerprint.get(name)
        ]
        if changes:
            raise DataError(
                f"This state was saved with other data or settings: {some(changes)}. "
                "Make the loader as it was made then, or start without the state."
            )
        self.seek(state["epoch"], state["position"])

    def _table(self) -> torch.Tensor:
        if self._pid != os.getpid() and not get_worker_info():  # a copy in another process goes its own way
            self._shared, self._pid = self._shared.clone().share_memory_(), os.getpid()
        return self._shared

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_passes"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _passes=weakref.WeakSet())
        self._shared.share_memory_()


def check_state(state: Any, loader: str) -> None:
    """Refuse what is not a state of this kind of loader, in a format that this release knows."""
    if not isinstance(state, Mapping) or "format" not in state:
        raise DataError("This is not a loader state. Pass what state_dict() returned.")
    if state["format"] != STATE_FORMAT:
        raise DataError(f"This state has format {state['format']!r}, not {STATE_FORMAT}. Upgrade nbkit.")
    if state.get("loader") != loader:
        raise DataError(f"This is the state of a {state.get('loader')} loader, not of a {loader} loader.")
    counts = [state.get("epoch"), state.get("position")]
    whole = all(type(count) is int and 0 <= count < 2**62 for count in counts)
    if not whole or not isinstance(state.get("fingerprint"), Mapping):
        raise DataError("This state's epoch, position or fingerprint is damaged. Use an earlier one.")


class Pass:
    """One iteration. Not a generator, because an interrupt would end a generator for good."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._stream: Prefetcher | None = None
        self._failed = False
        worker = get_worker_info()
        index, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        rank, ranks = cursor.turn
        self._offset, self._stride = rank + index * ranks, ranks * workers
        self._end = sys.maxsize if cursor.length is None else cursor.length
        # A worker is a prefetcher already, and a forked one must not touch the accelerator.
        self._depth, self._device = (0, CPU) if worker else (cursor.prefetch, cursor.device)
        # Workers must all claim the epoch, even one never asked for a batch. Elsewhere an iterator
        # that is made and dropped, as StatefulDataLoader does, must not use one up.
        self._place = cursor.begin() if worker else None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self.next_on(self._device)

    def next_on(self, device: torch.device) -> Any:
        cursor = self._cursor
        cursor.check_open()
        place = self._place = self._place or cursor.begin()
        if place.position + self._offset >= self._end:
            self.stop()
            place.position = max(place.position, self._end)
            raise StopIteration
        try:
            batch = self.start(place)._next_on(device)
        except BaseException as error:
            # After an interrupt the thread is still good, and stopping it would mean waiting for it.
            if isinstance(error, Exception) or not self._depth:
                self.stop()
            if place is cursor.place:
                self._failed = True
                cursor.mark_unbegun(place.epoch)
            raise
        place.position += self._stride
        if self._failed and place is cursor.place:
            self._failed = False
            cursor.mark_unbegun(place.epoch + 1)
        return batch

    def start(self, place: _Place) -> Prefetcher:
        if self._stream is None:
            positions = range(place.position + self._offset, self._end, self._stride)
            self._stream = Prefetcher(self._cursor.batches(place.epoch, positions), self._depth, self._device)
        return self._stream

    def stop(self) -> None:
        if self._stream is not None:
            self._stream.close()
            self._stream = None
