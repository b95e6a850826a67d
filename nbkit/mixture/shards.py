"""Token shard formats, recognised by magic number, then sidecar, then declared width, then a guess.

Every format is one run of little-endian integers, perhaps behind a header, so all are read in place.
"""

import math
import os
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from nbkit.errors import DataError
from nbkit.files import StrPath, matching, reading
from nbkit.npy import read_header

ENDINGS = (".bin", ".npy", ".ds")
MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents + 1

_U16, _U32 = np.dtype("<u2"), np.dtype("<u4")
_HEAD_BYTES = 4096
_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES: dict[tuple[int, int], np.dtype] = {(20240520, 1): _U16, (20240801, 7): _U32}
_LLMC_EVALUATION = 20240522
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class Shard(NamedTuple):
    path: str
    format: str  # raw, llm.c, megatron, numpy or datatrove
    dtype: np.dtype
    tokens: int
    offset: int = 0  # bytes of header
    index_path: str | None = None  # a sidecar that says where documents start
    looks_wide: bool = False  # no header or sidecar gave the width, and the bytes look like uint32

    def read(self, start: int, stop: int) -> np.ndarray:
        tokens = np.empty(stop - start, self.dtype)
        with reading(self.path) as file:
            file.seek(self.offset + start * self.dtype.itemsize)
            if file.readinto(tokens.data) != tokens.nbytes:  # type: ignore[attr-defined]
                raise DataError(f"{self.path}: it has shrunk since it was opened. Open the data again.")
        return tokens


def find_shards(pattern: StrPath) -> list[str]:
    """The shards in a folder, at a path or Megatron prefix, or matched by a glob."""
    found = matching(pattern) or matching(f"{pattern}.bin")
    if len(found) == 1 and found[0] == Path(pattern).expanduser() and found[0].is_file():
        # A file named outright may have any ending, but an index stands for its data.
        return [str(found[0].with_suffix(".bin") if found[0].suffix == ".idx" else found[0])]
    files: list[str] = []
    for path in found:
        files += _walk(path) if path.is_dir() else [str(path)]
    return list(dict.fromkeys(file for file in files if file.lower().endswith(ENDINGS)))


def open_shard(path: str, declared: np.dtype | None = None) -> Shard:
    """Read a shard's header and check it against the file's size. `declared` is for formats with no width."""
    with reading(path) as file:
        size = os.fstat(file.fileno()).st_size
        head = file.read(_HEAD_BYTES)
        magic, version, count = struct.unpack("<3i", head[:12].ljust(12, b"\0"))
        if head.startswith(b"\x93NUMPY"):
            shard = _numpy(path, file)
        elif magic == _LLMC_EVALUATION:
            raise DataError(
                f"{path}: an llm.c evaluation file, not a token shard. Move it out of the source."
            )
        elif (magic, version) in _LLMC_DTYPES:
            shard = Shard(path, "llm.c", _LLMC_DTYPES[magic, version], count % 2**32, _LLMC_HEADER_BYTES)
        elif any(magic == known for known, _ in _LLMC_DTYPES):
            raise DataError(f"{path}: version {version} of llm.c's format is not known. Write it again.")
        elif head.startswith((b"version https://git-lfs", b"PK\x03\x04\0\0\x08\x08", b"\x1f\x8b\x08\x08")):
            raise DataError(
                f"{path}: a Git LFS pointer or an archive, not tokens. Fetch or unpack the shard."
            )
        elif path.endswith(".bin") and os.path.exists(path[:-4] + ".idx"):
            shard = _megatron(path, path[:-4] + ".idx")
        else:
            shard = _headerless(path, file, head, size, declared)
    expected = shard.offset + shard.tokens * shard.dtype.itemsize
    if size != expected:
        witness = "index" if shard.index_path else "header"
        raise DataError(
            f"{path}: {size:,} bytes, but its {witness} says {shard.tokens:,} "
            f"tokens of {shard.dtype.name}, which is {expected:,}. Copy or write it again."
        )
    return shard


def _walk(folder: Path) -> Iterable[str]:
    def refuse(error: OSError) -> None:
        raise DataError(f"{error.filename}: cannot be listed ({error.strerror}). Check its permissions.")

    for parent, folders, files in os.walk(folder, onerror=refuse):
        # Hidden names are drafts, checkpoints and the Finder's `._` files.
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (os.path.join(parent, name) for name in sorted(files) if not name.startswith("."))


def _numpy(path: str, file: BinaryIO) -> Shard:
    shape, fortran_order, dtype = read_header(file, path)
    if dtype.kind not in "iu" or dtype.byteorder == ">" or (fortran_order and len(shape) > 1):
        raise DataError(
            f"{path}: holds {dtype}{' in Fortran order' * fortran_order}, not little-endian integers in "
            "C order. Save the tokens as uint16 or uint32."
        )
    return Shard(path, "numpy", dtype, math.prod(shape), file.tell())


def _megatron(path: str, index: str) -> Shard:
    with reading(index) as file:
        header = file.read(MEGATRON_HEADER.size).ljust(MEGATRON_HEADER.size, b"\xff")
        magic, version, code, sequences, documents = MEGATRON_HEADER.unpack(header)
        if magic != b"MMIDIDX\0\0" or version != 1:
            raise DataError(f"{index}: not a Megatron index of version 1. Write it again, or move it away.")
        if code not in _MEGATRON_DTYPES:
            raise DataError(f"{index}: dtype code {code} is not an integer type, so these are not tokens.")
        size, expected = file.seek(0, 2), MEGATRON_HEADER.size + 12 * sequences + 8 * documents
        if size not in (expected, expected + sequences):  # multimodal sets add a byte a sequence
            raise DataError(
                f"{index}: {size:,} bytes, but its header claims {sequences:,} sequences and {documents:,} "
                f"document marks, which is {expected:,}. Copy or write it again."
            )
        dtype, tokens = np.dtype(_MEGATRON_DTYPES[code]), 0
        if sequences:
            length = _integer_at(file, MEGATRON_HEADER.size + 4 * sequences - 4, 4)
            tokens = (
                _integer_at(file, MEGATRON_HEADER.size + 12 * sequences - 8, 8) // dtype.itemsize + length
            )
    return Shard(path, "megatron", dtype, tokens, index_path=index)


def _headerless(path: str, file: BinaryIO, head: bytes, size: int, declared: np.dtype | None) -> Shard:
    is_datatrove = path.endswith(".ds")
    recorded = _datatrove_dtype(path + ".metadata") if is_datatrove else None
    if recorded is None and declared is None:  # a guess deserves more evidence than a check
        for start in (size // 2, max(size - _HEAD_BYTES, 0)):
            file.seek(start - start % 4)
            head = head[: len(head) - len(head) % 4] + file.read(_HEAD_BYTES)
    looks_wide = recorded is None and _looks_wide(head)
    dtype = next(known for known in (recorded, declared, _U32 if looks_wide else _U16) if known is not None)
    if size % dtype.itemsize:
        raise DataError(
            f"{path}: {size:,} bytes is not a whole number of {dtype.name} tokens. "
            "The file was cut short, or has another width: copy it again, or pass dtype."
        )
    if is_datatrove and os.path.exists(index := path + ".index"):
        with reading(index) as ends:
            if (index_size := ends.seek(0, 2)) % 8:
                raise DataError(f"{index}: not a whole number of 8-byte document ends. Copy it again.")
            tokens = _integer_at(ends, index_size - 8, 8) if index_size else 0
        return Shard(path, "datatrove", dtype, tokens, index_path=index, looks_wide=looks_wide)
    return Shard(
        path, "datatrove" if is_datatrove else "raw", dtype, size // dtype.itemsize, 0, None, looks_wide
    )


def _datatrove_dtype(metadata: str) -> np.dtype | None:
    if not os.path.exists(metadata):
        return None
    with reading(metadata) as file:
        _, bar, width = file.readline(_HEAD_BYTES).strip().rpartition(b"|")
    if bar and width not in (b"2", b"4"):
        raise DataError(f"{metadata}, line 1: a token must have 2 or 4 bytes, not {width[:20]!r}. Mend it.")
    return np.dtype(f"<u{int(width)}") if bar else None


def _looks_wide(sample: bytes) -> bool:
    """uint32 ids, read as uint16, have a tiny value in every second place."""
    halves = np.frombuffer(sample, _U16, len(sample) // 4 * 2)
    low, high = (int(halves[first::2].max(initial=0)) for first in (0, 1))
    return high < 32 and low > 8 * high


def _integer_at(file: BinaryIO, position: int, width: int) -> int:
    file.seek(position)
    return int.from_bytes(file.read(width), "little")
