"""One background thread that keeps the next few batches ready."""

import atexit
import contextlib
import functools
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar, copy_context
from queue import Empty, SimpleQueue
from typing import Any, Self

import torch

from nbkit.core.errors import check_int
from nbkit.runtime.device import CPU, Compact, Device, adopt_device, deliver, resolve_device, stage

_POLL_SECONDS = 0.05  # Windows and Jupyter deliver an interrupt only between waits
_JOIN_SECONDS = 2.0  # an iterable that is stuck must not make `close` hang
_CLOSED = "this prefetcher is closed"

_Entry = tuple[Any, Callable[[], None] | None]  # a staged batch, and its `on_taken`

# The throughput lab sets this to a list, to learn when each batch was begun and finished.
making_times: ContextVar[list[tuple[float, float]] | None] = ContextVar("making_times", default=None)

_running: set["_Producer"] = set()


class Prefetcher:
    """Iterate over `iterable` up to `depth` batches ahead, with every tensor moved to `device`.

    Batches may be tensors, or tuples, lists and dicts of them. The iterable's exception is raised to
    the consumer, after the batches that came before it. `depth=0` uses no thread. The thread ends on
    `close()`, or when the prefetcher is dropped. Iterating again after the end starts `iterable` again.

    Example:
        with nbkit.Prefetcher(my_batches(), depth=4) as batches:
            for batch in batches:
                train(batch)
    """

    def __init__(self, iterable: Iterable[Any], depth: int = 4, device: Device = "auto") -> None:
        self.depth = check_int("depth", depth, least=0)
        self.device = resolve_device(device)
        self._iterable: Iterable[Any] | None = iterable
        self._start(iterable)

    def __iter__(self) -> Self:
        if self._ended and self._iterable is not None:
            self._finalizer()
            self._start(self._iterable)
        return self

    def __next__(self) -> Any:
        return self.next_on(self.device)

    def close(self) -> None:
        self._iterable = None
        self._producer.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self, iterable: Iterable[Any]) -> None:
        self._ended = False
        self._producer = _Producer(iter(iterable), self.depth, self.device)
        self._finalizer = weakref.finalize(self, self._producer.stop)
        _stop_threads_at_exit()
        self._producer.start()

    def next_on(self, device: torch.device) -> Any:
        """The next batch, on a `device` that need not be the prefetcher's own."""
        if self._iterable is None:
            raise ValueError(_CLOSED)
        producer = self._producer
        if not producer.wait():
            if producer.error is not None:
                raise producer.error
            self._ended = True
            raise StopIteration
        entry = producer.ready[0]
        batch, on_taken = entry
        if on_taken is not None:
            on_taken()
        if device != CPU or self.device != CPU:
            batch = deliver(batch, device)
        try:
            producer.take()
            return batch
        except BaseException:  # an interrupt, just before or just after the batch left the queue
            producer.put_back(entry)
            raise


class _Producer:
    """The queue and its thread. It never refers to the Prefetcher, which can therefore be collected.

    SimpleQueue is the only lock here because a finalizer may safely use it at any moment.
    """

    def __init__(self, batches: Iterator[Any], depth: int, device: torch.device) -> None:
        self.ready: deque[_Entry] = deque()
        self.error: BaseException | None = None
        self._batches, self._depth, self._device = batches, depth, device
        self._done = self._stopped = False
        self._pid = os.getpid()
        self._times = making_times.get()
        self._arrived: SimpleQueue[None] = SimpleQueue()
        self._taken: SimpleQueue[None] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        if self._depth:
            context = copy_context()  # so that its warnings go where its maker's do
            context.run(making_times.set, None)
            work = [self._fill, adopt_device(self._device)]
            self._thread = threading.Thread(target=context.run, args=work, name="nbkit-prefetch", daemon=True)
            _running.add(self)
            self._thread.start()

    def wait(self) -> bool:
        """Block until a batch is ready. False if none will come."""
        while not self.ready and not self._done:
            if not self._depth:
                self._make()
            elif self._pid != os.getpid():
                raise RuntimeError("a Prefetcher's thread does not survive a fork; make it in the child")
            else:
                _ring(self._taken)  # in case an interrupt cut `take` short
                with contextlib.suppress(Empty):
                    self._arrived.get(timeout=_POLL_SECONDS)
        return bool(self.ready)

    def take(self) -> None:
        self.ready.popleft()
        _ring(self._taken)

    def put_back(self, entry: _Entry) -> None:
        if not self.ready or self.ready[0] is not entry:
            self.ready.appendleft(entry)

    def stop(self) -> None:
        if self._stopped:  # a generator may close us again at exit, when this module's names are gone
            return
        self.error, self._done = ValueError(_CLOSED), True  # a consumer must not take this for the end
        _ring(self._taken)
        thread = self._thread
        if thread and thread.is_alive() and thread is not threading.current_thread():
            thread.join(_JOIN_SECONDS)
        _running.discard(self)
        self._batches = iter(())
        self.ready.clear()
        self._stopped = True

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
            batch = next(self._batches)
            on_taken = batch.on_taken if isinstance(batch, Compact) else None
            staged = stage(batch, self._device)
            if self._times is not None:
                self._times.append((began, time.perf_counter()))
            self.ready.append((staged, on_taken))
        except StopIteration:
            self._done = True
        except BaseException as error:  # kept, since a generator that has raised then only says it has ended
            self.error, self._done = error, True


@functools.cache
def _stop_threads_at_exit() -> None:
    """Call this after making a `weakref.finalize`, so that the threads end before any finalizer runs.

    At exit `weakref` walks over its finalizers, and gives up on them all if a thread adds one meanwhile.
    """

    @atexit.register  # the last to be registered is the first to run
    def stop_threads() -> None:
        for producer in list(_running):
            producer.stop()


def _ring(bell: SimpleQueue[None]) -> None:
    if bell.empty():
        bell.put(None)
