"""Does the count proxy rank mixtures as trained transformers do, and does its optimum win?

    python -m benchmarks.count_proxy [DATA_DIR]

DATA_DIR has train and val shards of four or more sources. Without it, five are tokenised into a temporary
folder: Shakespeare and GSM8K from `$NBKIT_REAL_DATA`, and three kinds of text from this Python installation.
"""

import argparse
import os
import sys
import sysconfig
import tempfile
from pathlib import Path

import pandas as pd

import nbkit

FLOOR = 0.9
SEEDS = (1, 2, 3)


def tokenize_real_text(data_dir):
    real, paths = Path(os.environ["NBKIT_REAL_DATA"]), sysconfig.get_paths()
    files = {
        "python": Path(paths["stdlib"]) / "*.py",
        "c_headers": Path(paths["include"]) / "**/*.h",
        "package_readmes": Path(paths["purelib"]) / "*.dist-info/METADATA",
    }
    nbkit.tokenize(files, data_dir, vocab_size=4096, val_fraction=0.1)
    plays, maths = real / "text/shakespeare.txt", real / "prompts/gsm8k_train.jsonl"
    nbkit.tokenize({"shakespeare": plays}, data_dir, separator="\n\n", val_fraction=0.1)
    nbkit.tokenize({"gsm8k": maths}, data_dir, field=["question", "answer"], val_fraction=0.1)


def measure(data_dir, runs, tokens):
    sizes, proxy = nbkit.Corpus(data_dir).sizes, nbkit.CountProxy(data_dir, tokens)
    print(f"Tokens by source: {sizes}")
    weights = nbkit.sample_mixtures(sizes, runs)
    losses = nbkit.run_trials(weights, tokens, data_dir, B=16)
    mean, estimates = losses.mean(axis=1), proxy.predict(weights)[losses.columns]
    law, uniform = nbkit.fit_law(weights, losses), 1 / len(sizes)
    guesses = {
        "count proxy": estimates.mean(axis=1),
        "no fit: distance from uniform": ((weights - uniform) ** 2).sum(axis=1),
        "fitted law, cross-validated": law.held_out.mean(axis=1),
    }
    ranking = pd.Series({name: mean.corr(guess, method="spearman") for name, guess in guesses.items()})
    print(f"\nSpearman with the mean validation loss of {runs} models, {tokens} tokens each")
    print(ranking.round(3).to_string())
    print("\nThe proxy, source by source")
    print(estimates.corrwith(losses, method="spearman").round(3).to_string())

    rivals = {"natural": nbkit.temperature(sizes), "uniform": dict.fromkeys(sizes, uniform)}
    rivals |= {"proxy's best": proxy.best(), "law's best": law.best(sizes=sizes, tokens=tokens)}
    rivals = pd.DataFrame(rivals).T
    final = {
        f"seed {s}": nbkit.run_trials(rivals, tokens, data_dir, B=16, seed=s).mean(axis=1) for s in SEEDS
    }
    final = pd.DataFrame(final)
    print("\nWeights, and mean validation loss with new seeds")
    print(rivals.round(3).join(final.assign(mean=final.mean(axis=1)).round(4)).to_string())
    return ranking["count proxy"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data_dir", nargs="?")
    parser.add_argument("--runs", type=int, default=24)
    parser.add_argument("--tokens", default="500K", help="a run")
    args = parser.parse_args()
    if not args.data_dir and "NBKIT_REAL_DATA" not in os.environ:
        parser.error("give DATA_DIR, or set NBKIT_REAL_DATA")
    with tempfile.TemporaryDirectory() as scratch:
        if not args.data_dir:
            tokenize_real_text(scratch)
        return int(measure(args.data_dir or scratch, args.runs, args.tokens) < FLOOR)


if __name__ == "__main__":
    sys.exit(main())
