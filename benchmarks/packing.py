"""packing="documents": its speed, the documents it cuts, and a seek in a trillion tokens.

python -m benchmarks.packing
"""

import os
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.corpora import VOCAB_SIZE, preload, write_meta
from benchmarks.measure import Measured, by_turns, in_fresh_process, machine
from benchmarks.mixture_scale import SOURCES, write_sparse
from nbkit import MixtureLoader
from nbkit.mixture.packing import share_cut

B, T = 64, 2048
TOKENS = 60_000_000  # so many that no plan is still held when its block comes round again
LENGTHS = {"GSM8K-like": (143, 0.35), "web-like": (600, 1.0)}  # a log-normal's median and sigma


def write_source(folder: Path, median: int, sigma: float) -> np.ndarray:
    rng = np.random.default_rng(0)
    lengths = np.ceil(rng.lognormal(np.log(median), sigma, TOKENS // median)).astype(np.int64)
    lengths = lengths[lengths.cumsum() <= TOKENS]
    ids = rng.integers(1, VOCAB_SIZE, lengths.sum(), np.uint16)
    ids[lengths.cumsum() - 1] = 0
    (folder / "tok/train/text").mkdir(parents=True)
    ids.tofile(folder / "tok/train/text/0.bin")
    write_meta(folder)
    return lengths


def speeds(folder: Path) -> str:
    settings: dict[str, dict] = {
        "windows": {},
        "documents": {"packing": "documents"},
        "documents with no thread": {"packing": "documents", "prefetch": 0},
        "each of 8 ranks": {"packing": "documents", "rank": 0, "world_size": 8},
        "each of 64 ranks": {"packing": "documents", "rank": 0, "world_size": 64},
    }
    loaders = {
        name: MixtureLoader(
            "train", {"text": 1}, T, B, data_dir=folder, sampling="exact", device="cpu", **more
        )
        for name, more in settings.items()
    }
    preload(folder)
    seconds = by_turns({name: loader.next for name, loader in loaders.items()}, rounds=3)
    for loader in loaders.values():
        loader.close()
    return ", ".join(f"{name} {B * T / each / 1e6:.0f}M/s" for name, each in seconds.items())


def seek(folder: Path) -> str:
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    weights = {f"source{number}": 1 / (number + 1) for number in range(SOURCES)}
    loader = MixtureLoader(
        "train", weights, T, B, data_dir=folder, sampling="exact", packing="documents", device="cpu"
    )
    waits = []
    with Measured() as reading:
        for step in (10**9, 3, 10**6, 7_654_321):
            start = time.perf_counter()
            loader.seek(step)
            loader.next()
            waits.append(time.perf_counter() - start)
            for _ in range(24):  # so that the next seek finds the thread in full stride
                loader.next()
    return f"a trillion tokens: slowest seek {max(waits):.3f} s; {reading.megabytes:.0f} MB private"


if __name__ == "__main__":
    print(machine())
    with tempfile.TemporaryDirectory() as name:
        os.environ["NBKIT_CACHE"] = os.path.join(name, "cache")
        for kind, shape in LENGTHS.items():
            cut = share_cut(write_source(Path(name, kind), *shape), T)
            print(
                f"{kind}: windows cut {cut['windows']:.2%} of those that fit, packing {cut['documents']:.2%}"
            )
            print(f"{kind}: {speeds(Path(name, kind))}")
        write_sparse(Path(name, "sparse"))
        print(in_fresh_process(seek, Path(name, "sparse")))
