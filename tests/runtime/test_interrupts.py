"""An interrupt before each line of the runtime in turn, and the end of the interpreter."""

import itertools
import subprocess
import sys
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest

import nbkit.runtime
from nbkit import Prefetcher
from nbkit.runtime.device import Compact
from nbkit.runtime.loader import Loader, Stream

RUNTIME = str(Path(nbkit.runtime.__file__).parent)


def interrupted_next(batches, line):
    """next(batches), with an interrupt before the runtime's `line`th line, if it runs so many."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(RUNTIME):
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        return next(batches)
    finally:
        sys.settrace(before)


class Numbers(Stream):
    settings = MappingProxyType({})

    def length(self, epoch):
        return 3

    def batches(self, epoch, positions):
        return (Compact((np.array(3 * epoch + position),), int, int) for position in positions)

    def fingerprint(self):
        return {}


class Counter(Loader):
    KIND, NEWEST_FORMAT = "numbers", 1

    def __init__(self, depth):
        super().__init__({}, rank=0, world_size=1, prefetch=depth, device="cpu")

    def _open(self, settings):
        return Numbers()

    def _saved_settings(self, state):
        return {}


# Python reports an interrupt that lands in a finalizer, and goes on.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("depth", [0, 2])
@pytest.mark.parametrize("consumed", [0, 1, 2, 3])
def test_an_interrupt_at_any_line_loses_no_batch_and_leaves_the_state_in_step(depth, consumed):
    for line in itertools.count():
        loader, resumed = Counter(depth), Counter(depth)
        batches = iter(loader)
        got = list(itertools.islice(batches, consumed))
        if consumed == 3:
            batches = iter(loader)
        try:
            interrupted_next(batches, line)
            break
        except KeyboardInterrupt:
            resumed.load_state_dict(loader.state_dict())
        assert next(iter(resumed)) == consumed, line
        got += [*batches, *loader]
        assert got == list(range(9 if consumed == 3 else 6)), line
        loader.close()
    loader.close()
    assert line > 20


def test_an_interrupt_at_any_line_leaves_a_prefetchers_queue_whole():
    for line in itertools.count():
        with Prefetcher("aaab", 2, "cpu") as letters:  # equal batches must not be taken for one another
            next(letters)
            try:
                interrupted_next(letters, line)
                break
            except KeyboardInterrupt:
                assert list(letters) == list("aab"), line
    assert line > 10


def test_at_exit_the_threads_end_before_any_finalizer_runs():
    program = """
import itertools, threading, weakref
from nbkit import SAMPLES, Prefetcher, PromptLoader, RLJSONLDataset

class Thing: pass

def churn():
    while True:
        yield weakref.finalize(Thing(), int)

early, late = Thing(), Thing()
weakref.finalize(early, lambda: print("early", threading.active_count()))
dataset = RLJSONLDataset(SAMPLES / "prompts/plain.jsonl", SAMPLES / "tok/tokenizer", 512)
prompts = iter(PromptLoader(dataset, 4, device="cpu"))
next(prompts)
batches = Prefetcher(Prefetcher(churn(), 2, "cpu"), 10**9, "cpu")
next(batches)
weakref.finalize(late, lambda: print("late", threading.active_count()))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "late 1\nearly 1\n", "")
