import _thread
import gc
import json
import os
import pickle
import threading
import traceback

import psutil
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import nbkit
from tests.loaders import EPOCH, LOADERS, assert_same, endless, mixture, prompts, puzzles, take

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:This DataLoader will create")
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")


@pytest.fixture(params=LOADERS)
def make(request):
    return request.param


@pytest.fixture
def unbroken(make):
    with make(prefetch=0) as loader:
        return take(endless(loader), 3 * EPOCH)


def resources():
    gc.collect()
    process = psutil.Process()
    return threading.active_count(), process.num_fds() if os.name == "posix" else 0


def refused_by_a_worker(wrapped, kind, message):
    with pytest.raises(kind, match=message) as caught:
        take(wrapped, 1)
    traceback.clear_frames(caught.tb)  # left to the collector, the iterator would wait 5 s for its worker


def before_each_batch(loader, action):
    batches = loader._stream.batches

    def watched(epoch, positions):
        for position, batch in zip(positions, batches(epoch, positions), strict=False):
            action(position)
            yield batch

    loader._stream.batches = watched


@pytest.mark.skipif(torch.xpu.is_available(), reason="there is an XPU")
def test_a_missing_xpu_is_an_immediate_error(make):
    with pytest.raises(ValueError, match="XPU build of torch"):
        make(device="xpu")


@pytest.mark.parametrize("bad", [{"rank": 2, "ranks": 2}, {"rank": -1}, {"prefetch": -1}, {"device": "gpu"}])
def test_bad_arguments_fail_at_construction(make, bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        make(**bad)


def test_prefetching_changes_nothing_and_held_batches_are_never_overwritten(make):
    with make(prefetch=0) as plain, make(prefetch=3) as ahead:
        copies = [
            [part.clone() for part in take([batch], 1)[0]]
            for batch, _ in zip(endless(plain), range(12), strict=False)
        ]
        assert_same(take(endless(ahead), 12), copies)


def test_the_threads_error_reaches_the_caller_and_nothing_is_skipped(make, unbroken):
    failures = [OSError("the disk went away")]

    def fail_once(position):
        if position == 2 and failures:
            raise failures.pop()

    with make() as loader:
        before_each_batch(loader, fail_once)
        batches = iter(loader)
        got = take(batches, 2)
        with pytest.raises(OSError, match="went away"):
            next(batches)
        assert_same(got + take(batches, 2), unbroken[:4])


@pytest.mark.parametrize("afresh", [False, True])
def test_an_interrupt_returns_while_the_batch_is_still_being_made(make, unbroken, afresh):
    go_on, waiting = threading.Event(), threading.Event()

    def stall(position):
        if position == 2 and not go_on.is_set():
            waiting.wait(60)
            threading.Timer(0.1, _thread.interrupt_main).start()
            assert go_on.wait(60)

    with make() as loader:
        before_each_batch(loader, stall)
        batches = iter(loader)
        got = take(batches, 2)
        with pytest.raises(KeyboardInterrupt):
            waiting.set()
            next(batches)
        go_on.set()
        assert_same(got + take(loader if afresh else batches, 2), unbroken[:4])


def test_nothing_is_left_after_close_or_after_fifty_reruns(make):
    with make() as warm:
        take(warm, 1)
    before = resources()
    with make() as loader:
        batches = iter(loader)
        next(batches)
        assert resources()[0] > before[0]
    assert resources() == before
    for use in (lambda: next(batches), lambda: iter(loader)):
        with pytest.raises(ValueError, match="closed"):
            use()
    for _ in range(50):
        batches = iter(make())
        next(batches)
    batches = None
    assert resources() == before


@pytest.mark.parametrize("consumed", [0, 2, EPOCH, EPOCH + 1])
@pytest.mark.parametrize("ranks", [1, 4])
def test_a_saved_state_resumes_the_same_global_stream(make, unbroken, consumed, ranks):
    with make(rank=1, ranks=2) as first:
        take(endless(first), consumed)
        state = json.loads(json.dumps(first.state_dict()))
    shares = []
    for rank in range(ranks):
        with make(rank=rank, ranks=ranks) as resumed:
            resumed.load_state_dict(state)
            shares.append(take(endless(resumed), 7))
    joined = [[torch.cat(parts) for parts in zip(*step, strict=True)] for step in zip(*shares, strict=True)]
    assert_same(joined, unbroken[consumed : consumed + 7])


def test_a_state_holds_what_was_consumed_though_the_queue_is_full(make, unbroken):
    full = threading.Event()
    with make(prefetch=3) as loader:
        before_each_batch(loader, lambda position: position == 3 and full.set())
        batches = iter(loader)
        next(batches)
        assert full.wait(60)
        state = loader.state_dict()
        take(batches, 2)
        loader.load_state_dict(state)
        assert_same(take(endless(loader), 6), unbroken[1:7])


def test_a_state_from_other_settings_says_what_changed(make):
    with make(seed=1) as saved, make(seed=2) as other:
        state = saved.state_dict()
        with pytest.raises(nbkit.DataError, match="seed was 1 and is now 2"):
            other.load_state_dict(state)
        for damage, message in [
            ({"format": 99}, "Upgrade"),
            ({"position": -1}, "damaged"),
            ({"loader": "x"}, "x"),
        ]:
            with pytest.raises(nbkit.DataError, match=message):
                saved.load_state_dict(state | damage)


def test_a_setting_that_was_not_chosen_comes_from_the_state(make):
    with make(seed=5) as saved, make() as resumed:
        take(saved, 2)
        resumed.load_state_dict(saved.state_dict())
        with make(seed=5) as unbroken:
            assert_same(take(endless(resumed), 7), take(endless(unbroken), 9)[2:])


def test_a_refused_state_leaves_the_loader_as_it_was(make, unbroken):
    with make(seed=5) as saved, make() as loader:
        state = saved.state_dict()
        state["fingerprint"]["a later setting"] = 1
        with pytest.raises(nbkit.DataError, match="a later setting"):
            loader.load_state_dict(state)
        assert_same(take(endless(loader), 7), unbroken[:7])


def test_a_pickled_loader_goes_on_as_the_original_would(make):
    with make() as loader:
        take(endless(loader), 2)
        blob = pickle.dumps(loader)
        with pickle.loads(blob) as copy:
            assert_same(take(endless(copy), 7), take(endless(loader), 7))


@pytest.mark.parametrize(
    ("workers", "method"),
    [
        (0, None),
        pytest.param(1, "fork", marks=forks),
        pytest.param(2, "fork", marks=forks),
        pytest.param(2, "spawn", marks=pytest.mark.slow),
    ],
)
def test_a_dataloader_gives_the_same_stream_epoch_after_epoch(make, unbroken, workers, method):
    with make() as loader:
        wrapped = DataLoader(loader, batch_size=None, num_workers=workers, multiprocessing_context=method)
        assert_same(take(endless(wrapped), EPOCH + 2), unbroken[: EPOCH + 2])


@pytest.mark.parametrize("make", [puzzles, prompts])
def test_epochs_advance_whoever_draws_them(make, unbroken):
    with make() as loader:
        kept = DataLoader(loader, batch_size=None, num_workers=1, persistent_workers=True)
        got = take(kept, 99) + take(DataLoader(loader, batch_size=None, num_workers=2), 99) + take(kept, 99)
        assert_same(got, unbroken)
        with pytest.raises(ValueError, match="StatefulDataLoader"):
            loader.state_dict()


@forks
def test_restarting_workers_on_an_endless_stream_is_refused():
    with mixture() as loader:
        wrapped = DataLoader(loader, batch_size=None, num_workers=1, multiprocessing_context="fork")
        take(wrapped, 1)
        refused_by_a_worker(wrapped, ValueError, "repeat or skip")


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("consumed", [3, 4, EPOCH, EPOCH + 1, "an epoch to its end"])
def test_a_stateful_dataloader_resumes(make, unbroken, workers, consumed):
    with make() as first, make() as second:
        wrapped = StatefulDataLoader(first, batch_size=None, num_workers=workers)
        if isinstance(consumed, int):
            take(endless(wrapped), consumed)
        else:
            consumed = len(take(wrapped, EPOCH + 1))
        resumed = StatefulDataLoader(second, batch_size=None, num_workers=workers)
        resumed.load_state_dict(wrapped.state_dict())
        assert_same(take(endless(resumed), 7), unbroken[consumed : consumed + 7])


@forks
def test_only_workers_need_shared_memory(make, unbroken, monkeypatch):
    def refuse(tensor):
        raise RuntimeError("unable to open shared memory object: Read-only file system (30)")

    monkeypatch.setattr(torch.Tensor, "share_memory_", refuse)
    with make() as loader, pickle.loads(pickle.dumps(loader)) as copy:
        assert_same(take(endless(copy), EPOCH + 2), unbroken[: EPOCH + 2])
        wrapped = DataLoader(loader, batch_size=None, num_workers=1, multiprocessing_context="fork")
        refused_by_a_worker(wrapped, RuntimeError, r"Read-only file system.*num_workers=0")
