"""Whole chats: their padding, their first batch and their speed, and what a full pass costs beside training.

python -m benchmarks.chats [--gsm8k gsm8k_train.jsonl --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct]
"""

import argparse
import itertools
import json
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

import nbkit
from benchmarks.corpora import VOCAB_SIZE, WEIGHTS, preload, write_corpus, write_meta
from benchmarks.measure import Measured, by_turns, in_fresh_process, machine
from nbkit.mixture.packing import epoch_of
from nbkit.mixture.sidecars import write_index

B, T = 64, 2048
CHATS, SHARDS = 1_000_000, 10


def write_chats(folder: Path) -> Path:
    """About as long as GSM8K's, and the second half of each is trained on."""
    rng, source = np.random.default_rng(0), folder / "tok/train/chats"
    source.mkdir(parents=True)
    for shard in range(SHARDS):
        lengths = np.ceil(rng.lognormal(np.log(205), 0.3, CHATS // SHARDS)).astype(np.int64)
        ids = rng.integers(1, VOCAB_SIZE, lengths.sum(), np.uint16)
        ids[lengths.cumsum() - 1] = 0
        ids.tofile(source / f"{shard}.bin")
        write_index(source / f"{shard}.idx", lengths, ids.dtype)
        halves = np.column_stack([lengths // 2, lengths - lengths // 2]).ravel()
        np.tile([False, True], len(lengths)).repeat(halves).tofile(source / f"{shard}.loss_mask")
    write_meta(folder)
    return folder


def first_batch(folder: Path) -> str:
    import nbkit.mixture.loader  # torch's import is not counted

    with Measured() as run:
        nbkit.MixtureLoader("train", {"chats": 1}, T, B, data_dir=folder, device="cpu").next()
    return f"{CHATS:,} chats: first batch after {run.seconds:.2f} s; {run.megabytes:.0f} MB private"


def passes(loader: nbkit.MixtureLoader) -> Iterator:
    return itertools.chain.from_iterable(itertools.repeat(loader.eval_batches()))


def speeds(name: str, folder: Path, weights: dict[str, float]) -> str:
    preload(folder)
    with nbkit.MixtureLoader("train", weights, T, B, data_dir=folder, stream=False, device="cpu") as loader:
        training, full_pass = by_turns({"train": loader.next, "pass": partial(next, passes(loader))}).values()
    rate = B * T / training / 1e6
    return f"{name}: {rate:.0f}M tokens a second; a full pass costs {full_pass / training:.2f} times as much"


def padding(folder: Path, gsm8k: Path, tokenizer: str) -> str:
    with (folder / "gsm8k.jsonl").open("w") as file:
        for row in map(json.loads, gsm8k.read_bytes().splitlines()):
            turns = {"user": row["question"], "assistant": row["answer"]}
            print(json.dumps({"messages": [{"role": k, "content": v} for k, v in turns.items()]}), file=file)
    options: dict = {"tokenizer": tokenizer, "loss_on": "assistant", "val_fraction": 0}
    nbkit.tokenize({"gsm8k": folder / "gsm8k.jsonl"}, folder / "gsm8k", **options)
    source = nbkit.Corpus(folder / "gsm8k").source("gsm8k")
    epochs = {length: epoch_of(source, length) for length in (512, 1024, 2048, 4096)}
    shares = (
        f"{1 - each.tokens / each.rows / length:.1%} at T = {length}" for length, each in epochs.items()
    )
    return f"GSM8K's chats are padded by {', '.join(shares)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, help="a JSONL file of questions and answers, for the padding")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(machine())
    with tempfile.TemporaryDirectory() as name:
        if args.gsm8k:
            print(padding(Path(name), args.gsm8k, args.tokenizer))
        chats = write_chats(Path(name, "chats"))
        print(in_fresh_process(first_batch, chats))
        print(speeds("Whole chats", chats, {"chats": 1}))
        print(speeds("Windows", write_corpus(Path(name, "text")), WEIGHTS))


if __name__ == "__main__":
    main()
