"""Real runs of tiny transformers on real text, kept in a folder so that each is trained once."""

import hashlib
import os
import sysconfig
from pathlib import Path

import pandas as pd

import nbkit

SOURCES = {
    3: ["gsm8k", "shakespeare", "asyncio"],
    4: ["gsm8k", "shakespeare", "c_headers", "package_readmes"],
    6: ["gsm8k", "shakespeare", "asyncio", "python", "c_headers", "package_readmes"],
}
SMALL = {"tokens": "40K"}
LARGER = {"tokens": "160K", "width": 96, "layers": 2, "B": 16}


def shards(folder: Path) -> Path:
    data_dir = folder / "data"
    if data_dir.exists():
        return data_dir
    real, paths = Path(os.environ["NBKIT_REAL_DATA"]), sysconfig.get_paths()
    files = {
        "asyncio": Path(paths["stdlib"]) / "asyncio/*.py",
        "python": Path(paths["stdlib"]) / "[a-d]*.py",
        "c_headers": Path(paths["include"]) / "**/*.h",
        "package_readmes": Path(paths["purelib"]) / "[a-m]*.dist-info/METADATA",
    }
    unfinished = folder / "unfinished"
    nbkit.tokenize(files, unfinished, vocab_size=4096, val_fraction=0.1)
    plays, maths = real / "text/shakespeare.txt", real / "prompts/gsm8k_test.jsonl"
    nbkit.tokenize({"shakespeare": plays}, unfinished, separator="\n\n", val_fraction=0.1)
    nbkit.tokenize({"gsm8k": maths}, unfinished, field=["question", "answer"], val_fraction=0.1)
    return unfinished.rename(data_dir)


def trained(folder: Path, weights: pd.DataFrame, model: dict = SMALL, seed: int = 0) -> pd.DataFrame:
    """The losses of a model trained on each row of weights."""
    key = hashlib.sha256(f"{weights.round(6).to_csv()}{model}{seed}".encode()).hexdigest()[:16]
    file = folder / f"{key}.csv"
    if not file.exists():
        nbkit.run_trials(weights, data_dir=shards(folder), seed=seed, device="cpu", **model).to_csv(file)
    return pd.read_csv(file, index_col=0)


def pool(folder: Path, sources: int, runs: int, model: dict = SMALL, seed: int = 0):
    """The weights and losses of `runs` mixtures, which `seed` chooses."""
    weights = nbkit.sample_mixtures(SOURCES[sources], runs, seed=100 * seed + sources)
    return weights, trained(folder, weights, model)
