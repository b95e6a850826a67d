"""One background thread that keeps the next few batches ready."""

import contextlib
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from queue import Empty, SimpleQueue
from typing import Any, Self

import torch

from nbkit.device import CPU, Device, adopt_device, deliver, resolve_device, stage
from nbkit.errors import check_int

_POLL_SECONDS = 0.05  # Windows and Jupyter deliver an interrupt only between waits
_JOIN_SECONDS = 2.0  # a source that is stuck must not make `close` hang

# The throughput lab sets this to a list, to learn when each batch was begun and finished.
making_times: ContextVar[list[tuple[float, float]] | None] = ContextVar("making_times", default=None)


class Prefetcher:
    """Iterate over `iterable` up to `depth` batches ahead, with every tensor moved to `device`.

    Batches may be tensors, or tuples, lists and dicts of them. The iterable's exception is raised to
    the consumer, after the batches that came before it. `depth=0` uses no thread. The thread ends on
    `close()`, or when the prefetcher is dropped. Iterating again after the end starts `iterable` again.
    """

    def __init__(self, iterable: Iterable[Any], depth: int = 4, device: Device = "auto") -> None:
        self.depth = check_int("depth", depth, least=0)
        self.device = resolve_device(device)
        self._iterable: Iterable[Any] | None = iterable
        self._start(iterable)

    def __iter__(self) -> Self:
        if self._ended and self._iterable is not None:
            self._stop()
            self._start(self._iterable)
        return self

    def __next__(self) -> Any:
        return self._next_on(self.device)

    def close(self) -> None:
        self._iterable = None
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self, iterable: Iterable[Any]) -> None:
        self._ended = False
        self._worker = _Worker(iter(iterable), self.depth, self.device)
        self._stop = weakref.finalize(self, self._worker.stop)

    def _next_on(self, device: torch.device) -> Any:
        if self._iterable is None or not self._worker.wait():
            if self._iterable is None:
                raise ValueError("this prefetcher is closed")
            if self._worker.error is not None:
                raise self._worker.error
            self._ended = True
            raise StopIteration
        # The batch leaves the queue last, so an interrupt before then loses nothing.
        batch = self._worker.ready[0]
        if device != CPU or self.device != CPU:
            batch = deliver(batch, device)
        self._worker.take()
        return batch


class _Worker:
    """The queue and its thread. It never refers to the Prefetcher, which can therefore be collected.

    SimpleQueue is the only lock here because a finalizer may safely use it at any moment.
    """

    def __init__(self, source: Iterator[Any], depth: int, device: torch.device) -> None:
        self.ready: deque[Any] = deque()
        self.error: BaseException | None = None
        self._source, self._depth, self._device = source, depth, device
        self._done = False
        self._times = making_times.get()
        self._arrived: SimpleQueue[None] = SimpleQueue()
        self._taken: SimpleQueue[None] = SimpleQueue()
        self._thread = None
        if depth:
            self._thread = threading.Thread(
                target=self._fill, args=[adopt_device(device)], name="nbkit-prefetch", daemon=True
            )
            self._thread.start()

    def wait(self) -> bool:
        """Block until a batch is ready. False if none will come."""
        while not self.ready and not self._done:
            if self._thread is None:
                self._make()
            elif not self._thread.is_alive() and not self.ready and not self._done:
                raise RuntimeError("a Prefetcher's thread does not survive a fork; make it in the child")
            else:
                _ring(self._taken)  # in case an interrupt cut `take` short
                with contextlib.suppress(Empty):
                    self._arrived.get(timeout=_POLL_SECONDS)
        return bool(self.ready)

    def take(self) -> None:
        self.ready.popleft()
        _ring(self._taken)

    def stop(self) -> None:
        self._done = True
        _ring(self._taken)
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(_JOIN_SECONDS)
        self._source = iter(())
        self.ready.clear()

    def _fill(self, enter_device: Callable[[], None]) -> None:
        try:
            enter_device()
        except Exception as error:
            self.error, self._done = error, True
        while not self._done:
            if len(self.ready) < self._depth:
                self._make()
                _ring(self._arrived)
            else:
                self._taken.get()

    def _make(self) -> None:
        began = time.perf_counter()
        try:
            batch = stage(next(self._source), self._device)
        except StopIteration:
            self._done = True
        except BaseException as error:  # kept, since a generator that has raised then only says it has ended
            self.error, self._done = error, True
        else:
            if self._times is not None:
                self._times.append((began, time.perf_counter()))
            self.ready.append(batch)


def _ring(bell: SimpleQueue[None]) -> None:
    if bell.empty():
        bell.put(None)
