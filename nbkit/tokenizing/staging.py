"""Work in progress: a few files' tokens as one part, and a source's parts as train and val shards.

A part is its tokens, then a hash and a length for each document, then a JSON footer and the footer's length.
It is written whole or not at all, so a part that exists never has to be made again.
Its loss mask, if it has one, is a file beside it that is finished first.
"""

import contextlib
import hashlib
import itertools
import json
import math
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from nbkit.core.errors import DataError
from nbkit.core.files import replace_folder, stamp, write_text, writing
from nbkit.formats.tokenizer import Tokenizer
from nbkit.mixture.shards import MASK_ENDING, MASK_FORMAT, META_FORMAT, SOURCE_META, write_index
from nbkit.tokenizing.answers import Span
from nbkit.tokenizing.inputs import Input, Rendered
from nbkit.tokenizing.notes import Notes

SPLITS = ("train", "val")
SHARD_TOKENS = 1 << 28
_BATCH_CHARS = 1 << 20
_GROUP_BYTES = 32 << 20  # the most work that an interruption loses, unless one file is larger
_FEW_TOKENS = 1000  # too few to miss in train
_PART_FORMAT = 2  # in a part's name, so that one of another format is made again
_DOCUMENT = np.dtype([("hash", "<f8"), ("tokens", "<i8")])


class Part(NamedTuple):
    documents: np.ndarray  # each one's hash and length
    notes: dict[str, tuple[int, str]]
    needs_index: bool  # EOS lies inside a chat, and so cannot tell where the documents end


class Staging:
    """One input's folder under tok/.work. `parts` gives the files that go into each part.

    Parts are named after `key`, so that one made from other files or settings is never used.
    """

    def __init__(self, given: Input, tok: Path, key: str) -> None:
        self.input, self.key = given, key
        self._tok = tok
        self._folder = tok / ".work" / given.name
        sizes = np.array([stamp(file).size for file in given.files])
        group_bytes = min(_GROUP_BYTES, 1 + sizes.sum() // 64)  # so that a small input is shared out too
        groups = (sizes.cumsum() - sizes) // group_bytes
        self.parts: dict[Path, list[Path]] = {}
        for file, group in zip(given.files, groups, strict=True):
            self.parts.setdefault(self._folder / f"{key}-{group}.{_PART_FORMAT}.part", []).append(file)

    def assemble(self, dtype: np.dtype, val_fraction: float) -> tuple[dict[str, int], list[str]]:
        """Make shards of the parts. Returns the sizes, and the warnings that the user should see."""
        missing = [part for part in self.parts if not part.exists()]
        if missing:
            raise DataError(
                f"{missing[0]} is missing. All ranks must share the folder and see the same files."
            )
        documents, notes, delimiter = 0, self.input.notes, "after"
        for part in map(read_part, self.parts):
            documents += len(part.documents)
            if part.needs_index:
                delimiter = "index"
            for message, (count, first) in part.notes.items():
                notes.add(message, first, count)
        if not documents:
            problem = f"{self.input.origin} holds no text. {' '.join(notes.lines())}"
            raise DataError(problem, place=self.input.name)
        sizes = {"documents": documents, **self._write_splits(dtype, val_fraction, delimiter)}
        return sizes, notes.lines() + _doubt_val(sizes, val_fraction)

    def publish(self) -> None:
        """Move the assembled shards to where the loader looks for them."""
        for split in SPLITS:
            new, home = self._folder / "new" / split, self._tok / split / self.input.name
            home.parent.mkdir(exist_ok=True)
            if new.exists():
                replace_folder(new, home)
            elif home.exists():  # the split is empty, so its old shards go with the work
                home.rename(new)

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        with contextlib.suppress(OSError):  # it may hold another input's work
            self._folder.parent.rmdir()

    def _write_splits(self, dtype: np.dtype, val_fraction: float, delimiter: str) -> dict[str, int]:
        """Write new/train and new/val, and return their sizes in tokens."""
        parts, masked = list(self.parts), self.input.reader.finds_answers
        meta = {"format": META_FORMAT, "delimiter": delimiter}
        if masked:
            meta["mask_format"] = MASK_FORMAT
        shutil.rmtree(self._folder / "new", ignore_errors=True)
        threshold = _val_threshold(parts, val_fraction)
        sizes = {}
        for name, split in {"train": _Split(threshold, 1), "val": _Split(0, threshold)}.items():
            folder = self._folder / "new" / name
            counts = np.array([split.lengths(part).sum() for part in parts])
            total = sizes[name] = int(counts.sum())
            if not total:
                continue
            # Shards of about equal size, so that the last is never a scrap too short for a window.
            shard_count = math.ceil(total / SHARD_TOKENS)
            numbers = (counts.cumsum() - counts) * shard_count // total
            for number in np.unique(numbers[counts > 0]):
                chosen = list(itertools.compress(parts, (numbers == number) & (counts > 0)))
                _write_shard(folder / f"{number:05}.bin", chosen, split, dtype, masked)
            write_text(folder / SOURCE_META, json.dumps(meta) + "\n")
        return sizes


def split_hash(text: str) -> float:
    """Uniform in [0, 1). Low hashes go to val, so equal documents never land on both sides."""
    digest = hashlib.blake2b(text.encode(), digest_size=6).digest()
    return int.from_bytes(digest, "little") / 2**48


def write_part(
    path: Path, texts: Iterable[Rendered], tokenizer: Tokenizer, dtype: np.dtype, notes: Notes, masked: bool
) -> None:
    tables, needs_index = [], False
    eos_id = cast(int, tokenizer.eos_id)  # a folder's tokenizer always has one
    eos_text = tokenizer.decode([eos_id])
    mask_writer = writing(path.with_suffix(MASK_ENDING)) if masked else contextlib.nullcontext()
    with writing(path) as file, mask_writer as mask_file:
        for batch in _batches(texts):
            documents, rows = [], []
            for (text, is_chat, answers), (ids, offsets) in _encoded(batch, tokenizer, masked):
                closed_by_template = is_chat and text.rstrip().endswith(eos_text) and eos_id in ids
                if not closed_by_template:
                    ids.append(eos_id)
                if is_chat and ids.index(eos_id) < len(ids) - 1:
                    needs_index = True
                if mask_file:
                    mask_file.write(_overlapping(offsets, answers).tobytes())
                    if not closed_by_template:  # EOS ends a completion, but a chat's turn has ended already
                        mask_file.write(b"\0" if is_chat else b"\1")
                documents.append(ids)
                rows.append((split_hash(text), len(ids)))
            file.write(np.fromiter(itertools.chain.from_iterable(documents), dtype).tobytes())
            tables.append(np.array(rows, _DOCUMENT))
        table = np.concatenate(tables)
        footer = json.dumps([file.tell(), len(table), notes.found, needs_index]).encode()
        file.writelines([table.tobytes(), footer, len(footer).to_bytes(8, "little")])


def _encoded(
    batch: list[Rendered], tokenizer: Tokenizer, with_offsets: bool
) -> Iterator[tuple[Rendered, tuple[list[int], list[Span]]]]:
    texts = [document.text for document in batch]
    if with_offsets:
        return zip(batch, tokenizer.encode_with_offsets(texts), strict=True)
    return zip(batch, ((ids, []) for ids in tokenizer.encode(texts)), strict=True)


def _overlapping(offsets: list[Span], answers: list[Span]) -> np.ndarray:
    """Whether each token has any character of an answer."""
    starts, stops = np.array(offsets, np.int64).reshape(-1, 2).T
    mask = np.zeros(len(offsets), bool)
    for start, stop in answers:
        mask |= np.maximum(starts, start) < np.minimum(stops, stop)
    return mask


def read_part(path: Path) -> Part:
    with open(path, "rb") as file:
        footer_end = file.seek(-8, 2)
        footer_size = int.from_bytes(file.read(), "little")
        file.seek(footer_end - footer_size)
        table_offset, documents, notes, needs_index = json.loads(file.read(footer_size))
    return Part(np.fromfile(path, _DOCUMENT, documents, offset=table_offset), notes, needs_index)


class _Split(NamedTuple):
    """The documents whose hash is at least `low` and below `high`. Parts are read anew, to save memory."""

    low: float
    high: float

    def lengths(self, part: Path) -> np.ndarray:
        """The tokens in each of them."""
        table = read_part(part).documents
        return table["tokens"][self._holds(table)]

    def runs(self, part: Path) -> list[list[int]]:
        """Where, in tokens, each run of them starts and stops."""
        table = read_part(part).documents
        changes = np.flatnonzero(np.diff(self._holds(table), prepend=False, append=False))
        document_edges = np.append(0, table["tokens"].cumsum())
        return document_edges[changes].reshape(-1, 2).tolist()

    def _holds(self, table: np.ndarray) -> np.ndarray:
        return (self.low <= table["hash"]) & (table["hash"] < self.high)


def _write_shard(path: Path, parts: list[Path], split: _Split, dtype: np.dtype, masked: bool) -> None:
    def copy_split(target: Path, ending: str, width: int) -> None:
        with writing(target) as file:
            for part in parts:
                content = np.memmap(part.with_suffix(ending), np.uint8, "r")
                for start, stop in split.runs(part):
                    file.write(content[start * width : stop * width].data)

    copy_split(path, ".part", dtype.itemsize)
    if masked:
        copy_split(path.with_suffix(MASK_ENDING), MASK_ENDING, 1)
    lengths = np.concatenate([split.lengths(part) for part in parts])
    write_index(path.with_suffix(".idx"), lengths, dtype)


def _val_threshold(parts: list[Path], val_fraction: float) -> float:
    """The hash below which a document goes to val.

    However few the documents, val gets the one with the lowest hash and train the one with the highest.
    """
    if not val_fraction:
        return 0
    lowest, highest = 1.0, 0.0
    for part in parts:
        table = read_part(part).documents
        lowest = table["hash"].min(initial=lowest)
        highest = table["hash"].max(initial=highest)
    return min(max(val_fraction, math.nextafter(lowest, 1)), highest)


def _doubt_val(sizes: dict[str, int], val_fraction: float) -> list[str]:
    if val_fraction and not sizes["val"]:
        return ["There is only one distinct document, so val is empty. Split it with a separator."]
    share = sizes["val"] / (sizes["train"] + sizes["val"])
    if sizes["val"] > _FEW_TOKENS and share > 2 * val_fraction + 0.1:
        return [
            f"Val got {share:.0%} of the tokens, as the {sizes['documents']:,} documents are few or uneven. "
            "Split them with a separator."
        ]
    return []


def _batches(texts: Iterable[Rendered]) -> Iterator[list[Rendered]]:
    batch, size = [], 0
    for document in texts:
        batch.append(document)
        size += len(document.text)
        if size >= _BATCH_CHARS:
            yield batch
            batch, size = [], 0
    yield batch
