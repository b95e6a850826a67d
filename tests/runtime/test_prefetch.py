import itertools
import threading
from collections import namedtuple

import pytest
import torch

from nbkit import Prefetcher

depths = pytest.mark.parametrize("depth", [0, 1, 3])


@depths
def test_order_is_kept_and_a_list_can_be_gone_over_again(depth):
    with Prefetcher(range(500), depth, "cpu") as numbers:
        assert list(numbers) == list(numbers) == list(range(500))


def test_tensors_move_and_everything_else_is_kept():
    Pair = namedtuple("Pair", "x label")
    original = {"pair": Pair(torch.ones(2), "cat"), "more": [torch.ones(1), 3]}
    [batch] = Prefetcher([original], device="meta")
    assert batch["pair"].x.is_meta and batch["more"][0].is_meta and not original["pair"].x.is_meta
    assert (batch["pair"].label, batch["more"][1]) == ("cat", 3)


@depths
def test_an_error_follows_the_batches_before_it_and_is_never_a_quiet_end(depth):
    numbers = Prefetcher((1 // (2 - n) for n in range(5)), depth, "cpu")
    assert [next(numbers), next(numbers)] == [0, 1]
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            next(numbers)


def test_it_runs_no_further_ahead_than_its_depth():
    made, full = [], threading.Event()

    def source():
        for number in itertools.count():
            made.append(number)
            if number == 3:
                full.set()
            yield number

    with Prefetcher(source(), 3, "cpu") as numbers:
        next(numbers)
        assert full.wait(60)
    assert made == [0, 1, 2, 3]


def test_close_returns_though_the_source_is_stuck(monkeypatch):
    monkeypatch.setattr("nbkit.runtime.prefetch._JOIN_SECONDS", 0.01)
    release = threading.Event()
    stuck = Prefetcher(iter(release.wait, None), 1, "cpu")
    stuck.close()
    with pytest.raises(ValueError, match="closed"):
        next(stuck)
    release.set()
    stuck._producer._thread.join()
