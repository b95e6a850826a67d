"""The wrong ways that need only torch. test_trainers.py has those that need a trainer."""

import gc
import pickle
import threading

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

import nbkit
from tests.loaders import LOADERS, mixture, prompts


@pytest.mark.parametrize("make", LOADERS)
def test_a_dataloader_that_would_stack_batches_is_refused(make):
    with make() as loader, pytest.raises(ValueError, match="batch_size=1 would stack"):
        iter(DataLoader(loader))


def test_a_collator_or_a_dataset_of_rows_may_have_a_batch_size():
    class Rows(IterableDataset):
        def __iter__(self):
            return (row for batch in loader for row in batch.inp)

    with mixture() as loader:
        assert next(iter(DataLoader(loader, collate_fn=lambda batches: batches[0]))).inp.shape == (8, 32)
        assert next(iter(DataLoader(Rows(), batch_size=3))).shape == (3, 32)


def start_a_group(monkeypatch):
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)


DETECTING = [
    lambda: nbkit.MixtureLoader("train", "stable", 32, 8, device="cpu"),
    lambda: nbkit.PuzzleDataset([nbkit.SAMPLES / "puzzles/arrays"]),
    lambda: nbkit.PromptLoader(prompts().dataset, 8, device="cpu"),
]


@pytest.mark.parametrize("make", DETECTING, ids=["mixture", "puzzles", "prompts"])
@pytest.mark.parametrize("use", [iter, pickle.dumps], ids=["here", "in a spawned worker"])
def test_a_loader_made_before_the_process_group_is_refused(make, use, monkeypatch):
    with make() as loader:
        next(iter(loader))
        start_a_group(monkeypatch)
        with pytest.raises(ValueError, match="all 2 ranks would draw the same batches"):
            use(loader)


@pytest.mark.parametrize("make", DETECTING, ids=["mixture", "puzzles", "prompts"])
def test_under_torchrun_a_loader_knows_its_rank_before_the_process_group(make, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="after init_process_group"):
        make()
    monkeypatch.setenv("RANK", "1")
    with make() as loader:
        assert (loader.rank, loader.world_size) == (1, 2)


@pytest.mark.parametrize("make", LOADERS)
def test_a_rank_that_was_given_is_believed(make, monkeypatch):
    with make(rank=0, ranks=1) as loader:
        start_a_group(monkeypatch)
        assert next(iter(loader)) is not None


@pytest.mark.parametrize("make", LOADERS)
def test_looking_at_its_callers_does_not_keep_a_dropped_loader_alive(make):
    def use():
        loader = make()
        next(iter(loader))

    before = set(threading.enumerate())
    gc.disable()
    try:
        use()
        assert set(threading.enumerate()) <= before
    finally:
        gc.enable()
