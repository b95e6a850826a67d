"""Seeded token corpora for the benchmarks."""

import json
import os
from pathlib import Path

import numpy as np

from nbkit import MIXTURES

WEIGHTS = MIXTURES["stable"]
VOCAB_SIZE = 32_000


def write_meta(folder: Path) -> None:
    meta = {"eos_id": 0, "dtype": "uint16", "delimiter": "after", "vocab_size": VOCAB_SIZE}
    (folder / "tok/meta.json").write_text(json.dumps(meta))


def write_corpus(folder: Path, shards: int = 4, tokens: int = 2_000_000) -> Path:
    """The eleven sources of "stable", with Zipf-like ids and documents of about 700 tokens."""
    rng = np.random.default_rng(0)
    for source in WEIGHTS:
        (folder / "tok/train" / source).mkdir(parents=True)
        for shard in range(shards):
            ids = (VOCAB_SIZE ** rng.random(tokens)).astype(np.uint16)
            ids[rng.integers(0, tokens, tokens // 700)] = ids[-1] = 0
            ids.tofile(folder / "tok/train" / source / f"{shard:03}.bin")
    write_meta(folder)
    return folder


def preload(folder: Path) -> None:
    """Bring the files into the page cache. Some virtual machines drop idle pages within seconds."""
    for path in filter(Path.is_file, folder.rglob("*")):
        path.read_bytes()


def evict(folder: Path) -> None:
    """Drop the files from the page cache. It needs no privileges, but they must not be mapped."""
    os.sync()
    for path in folder.rglob("*"):
        if path.is_file():
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
