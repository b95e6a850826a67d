"""Write the samples again: `python -m data_samples.generate [FOLDER]`. Seeded, and needs no network."""

import argparse
from pathlib import Path

from data_samples.generate import prompts, puzzles, shards

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).resolve().parents[1])
root = parser.parse_args().folder
for part in (shards, prompts, puzzles):
    part.write(root)
print(f"Wrote the samples to {root}")
