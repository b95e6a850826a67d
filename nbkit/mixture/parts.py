"""Work in progress: a few files' tokens as one part, and a source's parts as train and val shards.

A part is its tokens, then a lot and a length for each document, then a JSON footer and the footer's length.
It is written whole or not at all, so a part that exists never has to be made again.
"""

import hashlib
import itertools
import json
import math
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from nbkit.files import writing
from nbkit.mixture.inputs import Notes
from nbkit.tokenizer import Tokenizer

SPLITS = ("train", "val")
SHARD_TOKENS = 1 << 28
_BATCH_CHARS = 1 << 20
_DOCUMENT = np.dtype([("lot", "<f8"), ("tokens", "<i8")])


def lot_of(text: str) -> float:
    """Uniform in [0, 1). Low lots go to val, so equal documents never land on both sides."""
    return (int.from_bytes(hashlib.blake2b(text.encode(), digest_size=6).digest(), "little")) / 2**48


def write_part(path: Path, texts: Iterable[str], tokenizer: Tokenizer, dtype: np.dtype, notes: Notes) -> None:
    tables = []
    with writing(path) as file:
        for batch in _batches(texts):
            documents = [[*ids, tokenizer.eos_id] for ids in tokenizer.encode(batch)]
            file.write(np.fromiter(itertools.chain.from_iterable(documents), dtype).tobytes())
            tables.append(
                np.array(list(zip(map(lot_of, batch), map(len, documents), strict=True)), _DOCUMENT)
            )
        footer = json.dumps([file.tell(), sum(map(len, tables)), notes.found]).encode()
        file.writelines([*(table.tobytes() for table in tables), footer, len(footer).to_bytes(8, "little")])


def read_part(path: Path) -> tuple[np.ndarray, dict[str, tuple[int, str]]]:
    """Its documents' lots and lengths, and its notes."""
    with open(path, "rb") as file:
        end = file.seek(-8, 2)
        file.seek(end - (size := int.from_bytes(file.read(), "little")))
        table, documents, notes = json.loads(file.read(size))
    return np.fromfile(path, _DOCUMENT, documents, offset=table), notes


def write_shards(parts: list[Path], folder: Path, dtype: np.dtype, val_fraction: float) -> dict[str, int]:
    """Write `folder`/train and `folder`/val, and return their sizes in tokens."""
    shutil.rmtree(folder, ignore_errors=True)
    lots = (read_part(part)[0]["lot"] for part in parts)
    ranges = np.array([(each.min(initial=1), each.max(initial=0)) for each in lots])
    # However few the documents, val gets the one with the lowest lot and train the one with the highest.
    line = (
        min(max(val_fraction, math.nextafter(ranges.min(0)[0], 1)), ranges.max(0)[1]) if val_fraction else 0
    )
    sizes = {}
    for split in SPLITS:
        counts = np.array([sum(stop - start for start, stop in _runs(part, split, line)) for part in parts])
        total = sizes[split] = int(counts.sum())
        # Shards of about equal size, so that the last is never a scrap too short for a window.
        numbers = (counts.cumsum() - counts) * math.ceil(total / SHARD_TOKENS) // max(total, 1)
        for number in np.unique(numbers[counts > 0]):
            with writing(folder / split / f"{number:05}.bin") as file:
                for part in itertools.compress(parts, (numbers == number) & (counts > 0)):
                    tokens = np.memmap(part, np.uint8, "r")
                    file.writelines(
                        tokens[start * dtype.itemsize : stop * dtype.itemsize].data
                        for start, stop in _runs(part, split, line)
                    )
    return sizes


def _runs(part: Path, split: str, line: float) -> list[list[int]]:
    """Where, in tokens, each run of the split's documents starts and stops."""
    documents = read_part(part)[0]
    inside = (documents["lot"] < line) == (split == "val")
    edges = np.flatnonzero(np.diff(inside, prepend=False, append=False))
    return np.append(0, documents["tokens"].cumsum())[edges].reshape(-1, 2).tolist()


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        if (size := size + len(text)) >= _BATCH_CHARS:
            yield batch
            batch, size = [], 0
    yield batch
