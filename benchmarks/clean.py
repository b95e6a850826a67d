"""How fast `clean` writes on one core from cached shards, beside a plain copy of them. Both sync the disk.

python -m benchmarks.clean
"""

import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.corpora import VOCAB_SIZE, preload, write_meta
from benchmarks.measure import Measured, in_fresh_process, machine
from nbkit import clean
from nbkit.core.files import writing
from nbkit.mixture.sidecars import write_index, write_origins

SHARD_DOCUMENTS = 100_000  # of about 500 tokens


def write_shards(folder: Path, count: int) -> pd.DataFrame:
    """With indexes and origins, as `tokenize` writes them. Returns the place of every document."""
    rng, source = np.random.default_rng(0), folder / "tok/train/web"
    source.mkdir(parents=True)
    lengths = rng.geometric(1 / 500, SHARD_DOCUMENTS) + 1
    tokens = rng.integers(1, VOCAB_SIZE, lengths.sum(), np.uint16)
    tokens[lengths.cumsum() - 1] = 0
    paths = [source / f"{number:05}.bin" for number in range(count)]
    for path in paths:
        tokens.tofile(path)
        write_index(path.with_suffix(".idx"), lengths, tokens.dtype)
        write_origins(path, ["web.jsonl"], np.zeros_like(lengths), np.arange(len(lengths)), lengths)
    write_meta(folder)
    starts = lengths.cumsum() - lengths
    return pd.concat(pd.DataFrame({"file": str(path), "offset": starts, "kind": "chosen"}) for path in paths)


def measure(data: Path, places: pd.DataFrame, share: float) -> str:
    shards = sorted(data.rglob("*.bin"))
    millions = sum(path.stat().st_size for path in shards) / 2e6
    preload(data)
    with Measured() as copying:
        for path in shards:
            with open(path, "rb") as old, writing(data.parent / "out" / path.name) as new:
                shutil.copyfileobj(old, new)
    shutil.rmtree(data.parent / "out")
    began = time.process_time()
    with Measured() as run:
        clean(data, places, data.parent / "out")
    busy = time.process_time() - began
    shutil.rmtree(data.parent / "out")
    return (
        f"{millions:.0f}M tokens, less {share:.0%} of their documents: {millions / run.seconds:.0f}M/s "
        f"({millions / busy:.0f}M a CPU-second), {run.megabytes:.0f} MB; "
        f"a plain copy {millions / copying.seconds:.0f}M/s"
    )


if __name__ == "__main__":
    print(machine())
    for count in (2, 20):
        with tempfile.TemporaryDirectory() as name:
            every = write_shards(Path(name, "data"), count)
            for share in (0.01, 0.3):
                chosen = every.sample(frac=share, random_state=0)
                print(in_fresh_process(measure, Path(name, "data"), chosen, share))
