"""The files that lie beside shards and say what tokens cannot: metadata, indexes and origins."""

import gzip
import itertools
import json
import os
import struct
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nbkit.core.errors import DataError, check_choice, check_int
from nbkit.core.files import MAX_SETTINGS_BYTES, StrPath, reading, write_text, writing
from nbkit.formats.text import read_json

META_FORMAT = 1
MASK_FORMAT = 1
ORIGINS_FORMAT = 1
SOURCE_META = "nbkit.json"  # beside the shards that nbkit writes, so that it moves with them
# No release takes a file with one of these endings for a shard.
MASK_ENDING = ".loss_mask"
ORIGINS_ENDING = ".origins"
OLMO_INDEX_ENDING = ".csv.gz"
DELIMITERS = ("after", "before", "index")

MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_MEGATRON_CODES = {1: 1, 2: 8, 4: 4, 8: 5}  # by width. It has no uint32, but int32 has the same bytes
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents + 1
_ORIGIN = np.dtype([("start", "<i8"), ("file", "<i4"), ("row", "<i8")])


def token_dtype(dtype: Any) -> np.dtype:
    try:
        if np.dtype(dtype).kind in "iu":
            return np.dtype(dtype).newbyteorder("<")
    except (TypeError, ValueError, SyntaxError):
        pass
    raise ValueError(f"dtype must be an integer type, such as 'uint16' or 'uint32', not {dtype!r}")


def read_meta(path: Path) -> dict[str, Any]:
    """tok/meta.json, or a source's nbkit.json. One that does not exist says nothing."""
    if not path.exists():
        return {}
    meta = read_json(path, MAX_SETTINGS_BYTES)
    if not isinstance(meta, dict):
        raise DataError('expected an object, such as {"eos_id": 50256, "dtype": "uint16"}.', place=path)
    meta = {key: value for key, value in meta.items() if value is not None}
    for key, known in (("format", META_FORMAT), ("mask_format", MASK_FORMAT)):
        if meta.get(key, known) != known:
            raise DataError(f"{key} {meta[key]!r} is not format {known}. Upgrade nbkit.", place=path)
    try:
        check_int("eos_id", meta.get("eos_id", 0), least=0)
        check_int("vocab_size", meta.get("vocab_size", 1))
        check_choice("delimiter", str(meta.get("delimiter", "after")), DELIMITERS)
        token_dtype(meta.get("dtype", "uint16"))
        if not isinstance(meta.get("tokenizer", ""), str):
            raise ValueError("tokenizer must be a folder or a hub name")
    except ValueError as error:
        raise DataError(error, place=path) from None
    return meta


def write_source_meta(folder: Path, delimiter: str, masked: bool) -> None:
    meta = {"format": META_FORMAT, "delimiter": delimiter} | ({"mask_format": MASK_FORMAT} if masked else {})
    write_text(folder / SOURCE_META, json.dumps(meta) + "\n")


def unfinished_mark(tok: Path, name: str) -> Path:
    """A file that exists while a source's splits are being replaced, and so may be of different runs."""
    return tok / ".sources" / f"{name}.unfinished"


class Index(NamedTuple):
    """Where a shard's documents start. It is searched in place, so its size costs neither time nor memory."""

    path: str
    offsets: np.ndarray  # ascending, of each sequence
    unit: int = 1  # of the offsets in a token: Megatron counts bytes
    firsts: np.ndarray | None = None  # the sequence that each document starts with, if not every one

    def between(self, start: int, stop: int) -> np.ndarray:
        """The documents that start strictly between two tokens. An empty one starts where the next does."""
        # np.searchsorted would first copy an unaligned array, and Megatron's always are.
        low = bisect_right(self.offsets, start * self.unit)
        high = bisect_left(self.offsets, stop * self.unit, low)
        numbers: slice | np.ndarray = slice(low, high)
        if self.firsts is not None:
            numbers = self.firsts[bisect_left(self.firsts, low) : bisect_left(self.firsts, high)]
        try:
            starts = self.offsets[numbers] // self.unit
        except IndexError:
            raise self._damaged() from None
        if starts.size and (starts[0] <= start or starts[-1] >= stop or (starts[1:] < starts[:-1]).any()):
            raise self._damaged()
        return starts

    def _damaged(self) -> DataError:
        return DataError("its documents are out of order or range. Write it again.", place=self.path)


def megatron_shape(file: BinaryIO) -> tuple[np.dtype, int]:
    """The type and the number of the tokens that an .idx describes."""
    header = file.read(_MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size, b"\xff")
    magic, version, code, sequences, marks = _MEGATRON_HEADER.unpack(header)
    if magic != _MEGATRON_MAGIC or version != 1:
        raise DataError("not a Megatron index of version 1. Write it again, or move it.", place=file.name)
    if code not in MEGATRON_DTYPES:
        raise DataError(f"dtype code {code} is not an integer type, so not of tokens.", place=file.name)
    size, expected = file.seek(0, 2), _MEGATRON_HEADER.size + 12 * sequences + 8 * marks
    if size not in (expected, expected + sequences):  # multimodal sets add a byte a sequence
        raise DataError(
            f"{size:,} bytes, but its header claims {sequences:,} sequences and {marks:,} "
            f"document marks, which is {expected:,}. Copy or write it again.",
            place=file.name,
        )
    dtype = np.dtype(MEGATRON_DTYPES[code])
    if not sequences:
        return dtype, 0
    last_length = integer_at(file, _MEGATRON_HEADER.size + 4 * sequences - 4, 4)
    last_offset = integer_at(file, _MEGATRON_HEADER.size + 12 * sequences - 8, 8)
    return dtype, last_offset // dtype.itemsize + last_length


def megatron_index(path: str, content: np.ndarray) -> Index:
    """Its tables are each sequence's length, each sequence's offset, and each document's first sequence."""
    _, _, code, sequences, marks = _MEGATRON_HEADER.unpack_from(content.data)
    tables = content[_MEGATRON_HEADER.size + 4 * sequences :][: 8 * (sequences + marks)].view("<i8")
    return Index(path, tables[:sequences], np.dtype(MEGATRON_DTYPES[code]).itemsize, tables[sequences:])


def write_index(path: Path, lengths: np.ndarray, dtype: np.dtype, firsts: np.ndarray | None = None) -> None:
    """A Megatron index for sequences of these lengths. Each is a document, unless `firsts` groups them."""
    firsts = np.arange(len(lengths) + 1) if firsts is None else firsts
    offsets = (lengths.cumsum(dtype=np.int64) - lengths) * dtype.itemsize
    code = _MEGATRON_CODES[dtype.itemsize]
    with writing(path) as file:
        file.write(_MEGATRON_HEADER.pack(_MEGATRON_MAGIC, 1, code, len(lengths), len(firsts)))
        for table, kind in ((lengths, "<i4"), (offsets, "<i8"), (firsts, "<i8")):
            file.write(np.ascontiguousarray(table, kind).data)


def olmo_index(file: BinaryIO, tokens: int, most: int | None = None) -> Index:
    """A .csv.gz has a line a document, which begins with its start and its end. `most` lines are read."""
    dialect: dict[str, Any] = {"delimiter": ",", "quotechar": '"', "comments": None}
    try:
        with gzip.open(file, "rt", encoding="utf-8-sig", errors="replace") as text:
            lines = itertools.chain(["0,0"], itertools.islice(text, most))  # NumPy warns of an empty file
            spans = np.loadtxt(lines, np.int64, usecols=(0, 1), **dialect)
    except (ValueError, OSError, EOFError, zlib.error) as error:
        problem = f"not a list of each document's start and end ({str(error)[:80]})"
        raise DataError(f"{problem}. Copy it again, or move it away.", place=file.name) from None
    edges = np.unique(spans)
    if edges[0] < 0 or edges[-1] > tokens or (edges[-1] < tokens and most is None):
        raise DataError(
            f"its documents run from {edges[0]:,} to {edges[-1]:,}, but its shard has {tokens:,} tokens. "
            "Check `dtype`, or copy both files again.",
            place=file.name,
        )
    return Index(file.name, edges)


def integer_at(file: BinaryIO, position: int, width: int) -> int:
    file.seek(position)
    return int.from_bytes(file.read(width), "little")


def origins_path(shard_path: StrPath) -> str:
    return os.path.splitext(shard_path)[0] + ORIGINS_ENDING


def write_origins(
    shard_path: Path, files: Sequence[str], file_numbers: ArrayLike, rows: ArrayLike, lengths: np.ndarray
) -> None:
    """Record the file and the row that each document came from: a line of JSON, then a record for each."""
    records = np.empty(len(lengths), _ORIGIN)
    used, records["file"] = np.unique(file_numbers, return_inverse=True)
    records["start"], records["row"] = lengths.cumsum(dtype=np.int64) - lengths, rows
    header = {"format": ORIGINS_FORMAT, "tokens": int(lengths.sum()), "files": [files[n] for n in used]}
    with writing(origins_path(shard_path)) as file:
        file.writelines([json.dumps(header).encode(), b"\n", records.view(np.uint8).data])


def read_origins(shard_path: str, tokens: int) -> tuple[list[str], np.ndarray] | None:
    """The input files, and each document's `start`, `file` number and `row`. None if none are recorded."""
    path = origins_path(shard_path)
    if not os.path.exists(path):
        return None
    with reading(path) as file:
        line = file.readline()
    try:
        header = json.loads(line)
        if header["format"] != ORIGINS_FORMAT:
            raise DataError(f"format {header['format']!r} is not format {ORIGINS_FORMAT}. Upgrade nbkit.")
        files, records = list(map(str, header["files"])), np.memmap(path, _ORIGIN, "r", len(line))
        known = (records["file"] >= 0) & (records["file"] < len(files))
        if header["tokens"] != tokens or records["start"][0] != 0 or not known.all():
            raise ValueError
    except DataError as error:
        raise DataError(error, place=path) from None
    except (ValueError, LookupError, TypeError):
        raise DataError("damaged, or of another shard. Copy it again, or delete it.", place=path) from None
    return files, records
