"""The three loaders over the samples, behind one signature, for the tests that hold for all of them."""

import itertools

import torch

import nbkit
from nbkit import SAMPLES


def mixture(rank=0, ranks=1, **options):
    options = {"device": "cpu"} | options
    return nbkit.MixtureLoader("train", "stable", 32, 8 // ranks, rank=rank, world_size=ranks, **options)


def puzzles(rank=0, ranks=1, **options):
    options = {"prefetch": 2, "global_batch_size": 16, "max_demos": 1} | options
    return nbkit.PuzzleDataset([SAMPLES / "puzzles/arrays"], rank=rank, num_replicas=ranks, **options)


def prompts(rank=0, ranks=1, **options):
    dataset = nbkit.RLJSONLDataset(SAMPLES / "prompts/plain.jsonl", SAMPLES / "tok/tokenizer", 512)
    options = {"device": "cpu", "pad_to": 512} | options
    return nbkit.PromptLoader(dataset, 120 // ranks, rank=rank, world_size=ranks, **options)


LOADERS = [mixture, puzzles, prompts]
EPOCH = 5  # batches, for the two that have epochs


def endless(loader):
    return itertools.chain.from_iterable(itertools.repeat(loader))


def take(batches, count):
    return [tensors(batch) for batch in itertools.islice(batches, count)]


def tensors(batch):
    return [part for part in (batch.values() if isinstance(batch, dict) else batch) if torch.is_tensor(part)]


def assert_same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)
