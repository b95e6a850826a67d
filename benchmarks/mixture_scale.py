"""A trillion tokens in 5,000 sparse shards and 300 sources, with 256 descriptors; and token statistics.

python -m benchmarks.mixture_scale
"""

import os
import resource
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.corpora import write_corpus, write_meta
from benchmarks.measure import Measured, by_turns, in_fresh_process, machine
from nbkit import Corpus, MixtureLoader
from nbkit.analysis.tokens.stats import source_stats

SHARDS, SOURCES, TOKENS = 5000, 300, 10**12


def write_sparse(folder: Path) -> None:
    for shard in range(SHARDS):
        path = folder / f"tok/train/source{shard % SOURCES}/{shard}.bin"
        path.parent.mkdir(parents=True, exist_ok=True)
        np.arange(1000, -1, -1, dtype=np.uint16).tofile(path)
        os.truncate(path, 2 * TOKENS // SHARDS)
    write_meta(folder)


def open_and_seek(folder: Path, sampling: str) -> str:
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    weights = {f"source{number}": 1 / (number + 1) for number in range(SOURCES)}
    with Measured() as reading:
        with Measured() as opening:
            loader = MixtureLoader(
                "train", weights, 2048, 64, data_dir=folder, sampling=sampling, device="cpu"
            )
            loader.next()
        for _ in range(300):
            loader.next()
        with Measured() as saving:
            loader.state_dict()
    near, far = by_turns(
        {"near": lambda: loader.batch(1), "far": lambda: loader.batch(10**9)}, budget=0.2
    ).values()
    return (
        f"{sampling}: first batch after {opening.seconds:.2f} s; {reading.megabytes:.0f} MB private; "
        f"first state_dict {saving.seconds:.2f} s; step 10^9 costs {far / near:.2f} times step 1"
    )


def statistics(folder: Path) -> str:
    corpus = Corpus(folder)
    with Measured() as run:
        tokens = sum(source_stats(corpus, name, size).sampled for name, size in corpus.sizes.items())
    millions = tokens / 1e6
    return f"statistics of {millions:.0f}M tokens: {millions / run.seconds:.0f}M/s, {run.megabytes:.0f} MB"


if __name__ == "__main__":
    print(machine())
    with tempfile.TemporaryDirectory() as name:
        os.environ["NBKIT_CACHE"] = os.path.join(name, "cache")
        write_sparse(Path(name, "sparse"))
        for sampling in ("random", "exact"):
            print(in_fresh_process(open_and_seek, Path(name, "sparse"), sampling))
        for tokens in (5_000_000, 50_000_000):
            print(in_fresh_process(statistics, write_corpus(Path(name, str(tokens)), 1, tokens)))
