"""Long work in a thread of its own, so that the kernel stays free to hear Stop."""

import functools
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from IPython.core.getipython import get_ipython

_QUIET_SECONDS = 0.5  # longer than the gap between the cells of Run All
_JOIN_SECONDS = 5  # work that is stuck in the user's code must not hang the notebook too
_running: set["Job"] = set()


class Job:
    """Calls `work(job)`, which should return soon after `job.stopped` is set. An interrupt sets it too.

    With `when_idle`, it begins once the notebook has no more cells to run, or someone waits for it.
    """

    def __init__(self, work: Callable[["Job"], None], name: str, when_idle: bool = False) -> None:
        self.stopped = threading.Event()
        self.cells_ran = False  # whether the work has had to share the kernel with a later cell
        self._work, self._go = work, threading.Event()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        _running.add(self)
        _watch_kernel()
        self._thread.start()
        if when_idle:
            _when_idle(self._go.set)
        else:
            self._go.set()

    def stop(self) -> None:
        self.stopped.set()
        self._go.set()

    def end(self) -> None:
        """Stop, and let the thread finish."""
        self.stop()
        self._thread.join(_JOIN_SECONDS)

    def wait(self) -> None:
        self._go.set()
        try:
            while self._thread.is_alive():
                time.sleep(0.02)  # an interrupt inside `join` would mark the thread as ended
        except KeyboardInterrupt:
            self.end()
            raise

    def _run(self) -> None:
        self._go.wait()
        self.cells_ran = False
        try:
            self._work(self)
        finally:
            _running.discard(self)


def _when_idle(action: Callable[[], object]) -> None:
    """Call `action` in the kernel's main thread once no cell has run for a moment. With no kernel, now."""
    kernel = getattr(get_ipython(), "kernel", None)
    if kernel is None:
        action()
        return

    def check(cells_before: int | None) -> None:
        if kernel.shell.execution_count == cells_before:
            action()
        else:
            kernel.io_loop.call_later(_QUIET_SECONDS, check, kernel.shell.execution_count)

    kernel.io_loop.add_callback(check, None)


@functools.cache
def _watch_kernel() -> None:
    """Tell the jobs of cells and interrupts. Left alone, the kernel ignores an interrupt between cells."""
    shell = get_ipython()
    if shell is None or not hasattr(shell, "kernel"):
        return

    def stop_all(*_: Any) -> None:
        for job in list(_running):
            job.stop()

    def before_cell(_: Any) -> None:
        for job in list(_running):
            job.cells_ran = True

    def after_cell(result: Any) -> None:
        if result is not None and isinstance(result.error_in_exec, KeyboardInterrupt):
            stop_all()

    def between_cells() -> None:
        if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
            signal.signal(signal.SIGINT, stop_all)

    shell.events.register("pre_run_cell", before_cell)
    shell.events.register("post_run_cell", after_cell)
    _when_idle(between_cells)
