"""Token shards: finding them, and telling their format by magic number, sidecar, declared width or bytes.

Every format is one run of integers, perhaps behind a header, so all are read in place.
"""

import contextlib
import itertools
import os
import re
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from nbkit.core.errors import DataError, some
from nbkit.core.files import StrPath, matching, reading, stamp, walk
from nbkit.core.maps import map_npy
from nbkit.mixture.sidecars import (
    MASK_ENDING,
    MEGATRON_DTYPES,
    OLMO_INDEX_ENDING,
    integer_at,
    megatron_shape,
    read_origins,
)

ENDINGS = (".bin", ".npy", ".ds")
LITGPT_HEADER = struct.Struct("<7sQBQ")  # magic, version, Megatron's dtype code, tokens
LLMC_HEADER = struct.Struct("<iiI")  # magic, version, tokens; then zeros

_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLMC_EVALUATION = 20240522
_OLMO_TOKENS = re.compile(r"token_ids|input_ids")
_OLMO_MASK = re.compile(r"labels?_mask")
_PACKED_SHARD = re.compile(r"(.*\.(?:bin|npy|ds|mds))\.(?:zstd?|gz|xz|bz2|lz4|br)|.*\.mds", re.IGNORECASE)
_SIGNATURES = {
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it.",
    b"\x1f\x8b\x08\x00": "compressed with gzip. Unpack it.",
    b"\x1f\x8b\x08\x08": "compressed with gzip. Unpack it.",
    b"\xfd7zXZ\0": "compressed with xz. Unpack it.",
    b"PK\x03\x04": "a zip archive, as torch.save and np.savez write. Save the tokens with np.save.",
    b"PAR1\x15": "a Parquet file. Save its tokens with np.save, or give its text to `nbkit tokenize`.",
    b"\x89HDF\r\n": "an HDF5 file. Save its tokens with np.save.",
}
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_PIECE_BYTES = 4096
_PIECES = 3  # of a sample: a file's start, middle and end
_MOST_IDS = 1 << 24  # far past any vocabulary


class Seal:
    """What a file was when it was first opened. One that was only touched, or copied again, is the same."""

    def __init__(self, file: BinaryIO, pieces: int) -> None:
        self._pieces = pieces
        self._stamp, self._checksum = stamp(file.fileno()), zlib.crc32(_sample(file, pieces))

    def check(self, file: BinaryIO) -> None:
        now = stamp(file.fileno())
        if now == self._stamp:
            return
        resized = now.size != self._stamp.size
        if resized or zlib.crc32(_sample(file, self._pieces)) != self._checksum:
            raise DataError(
                f"{'its size' if resized else 'it'} has changed since it was opened. "
                "Put it back, or open the data again.",
                place=file.name,
            )
        self._stamp = now


@dataclass(frozen=True)
class Shard:
    """A file of tokens. Whatever is read of it, or of its mask or index, is as it was when it was opened."""

    path: str
    format: str  # raw, llm.c, megatron, numpy, datatrove or lit-gpt
    dtype: np.dtype
    tokens: int
    offset: int = 0  # bytes of header
    index_path: str | None = None  # a sidecar that says where documents start
    mask_path: str | None = None  # a byte a token, with no header: 1 where that token is trained on
    seals: dict[str, Seal] = field(default_factory=dict, compare=False, repr=False)  # by path

    @property
    def mask(self) -> "Shard | None":
        """Its loss mask, as a shard of bytes."""
        if self.mask_path is None:
            return None
        return Shard(self.mask_path, "raw", np.dtype(np.uint8), self.tokens, seals=self.seals)

    @contextlib.contextmanager
    def open(self, path: str | None = None) -> Iterator[BinaryIO]:
        """The shard's file, or else the sidecar at `path`."""
        path = path or self.path
        with reading(path) as file:
            if path in self.seals:
                self.seals[path].check(file)
                file.seek(0)
            yield file

    def read(self, start: int, stop: int) -> np.ndarray:
        tokens = np.empty(stop - start, self.dtype)
        with self.open() as file:
            file.seek(self.offset + start * self.dtype.itemsize)
            if file.readinto(tokens.data) != tokens.nbytes:  # type: ignore[attr-defined]
                raise DataError(f"it ends before token {stop:,}. Open the data again.", place=self.path)
        return tokens if self.dtype.isnative else tokens.astype(self.dtype.newbyteorder("="))

    def origins(self, offsets: ArrayLike) -> tuple[list[str | None], list[int | None]]:
        """The input file and the row that the token at each offset came from. None where that is unknown."""
        recorded = read_origins(self.path, self.tokens)
        if recorded is None:
            return [None] * np.size(offsets), [None] * np.size(offsets)
        files, records = recorded
        found = records[records["start"].searchsorted(np.atleast_1d(offsets), side="right") - 1]
        return [files[number] for number in found["file"].tolist()], found["row"].tolist()


def at_path_or_prefix(pattern: StrPath) -> list[Path]:
    """What a path or a glob matches. Megatron names a shard without its ending."""
    return matching(pattern) or matching(f"{pattern}.bin")


def find_shards(pattern: StrPath) -> list[str]:
    """The shards in a folder, at a path or Megatron prefix, or in a glob."""
    found = at_path_or_prefix(pattern)
    if found == [Path(pattern).expanduser()] and found[0].is_file():
        # A file named outright may have any ending, but an index stands for its data.
        return [str(found[0].with_suffix(".bin") if found[0].suffix == ".idx" else found[0])]
    # A folder's files come before its folders'. The order is part of the stream, so it must not change.
    walks = (sorted(walk(path), key=lambda file: (file.parts[:-1], file.name)) for path in found)
    files = list(dict.fromkeys(map(str, itertools.chain.from_iterable(walks))))
    arrays = [file for file in files if file.lower().endswith(ENDINGS)]
    masks = {file for file in arrays if _OLMO_MASK.search(os.path.basename(file))}
    shards = [file for file in arrays if file not in masks]
    if masks and (unpaired := sorted(masks.difference(map(_mask_beside, shards)))):
        raise DataError(
            f"no token_ids file is named like these loss masks: {some(map(os.path.basename, unpaired))}. "
            "Copy or rename their tokens, or move them away.",
            place=unpaired[0],
        )
    unpacked = set(shards)
    matches = filter(None, map(_PACKED_SHARD.fullmatch, files))
    if packed := [match[0] for match in matches if match[1] not in unpacked]:
        raise DataError(
            f"Compressed and MDS shards cannot be read in place: {some(packed)}. "
            "Unpack them, save their tokens with np.save, or give a glob that leaves them out."
        )
    return shards


def open_shard(path: str, declared: np.dtype | None, vocab_size: int | None, among: int = 1) -> Shard:
    """Read a shard's header and sidecars, and check them against its size.

    `declared` and `vocab_size` are for formats that say nothing of themselves. The fewer shards it is
    `among`, the more of it is sampled to tell whether it changes.
    """
    pieces = max(64 // among, _PIECES)
    with reading(path) as file:
        seals = {path: Seal(file, pieces)}
        size = file.seek(0, 2)
        index_path = _index_beside(path)
        if header := _read_header(file):
            format_name, dtype, tokens, offset = header
            index_path = index_path if format_name == "numpy" else None
        elif index_path and index_path.endswith(".idx"):
            with reading(index_path) as index:
                (dtype, tokens), format_name, offset = megatron_shape(index), "megatron", 0
                seals[index_path] = Seal(index, pieces)
        elif path.endswith(".ds"):
            dtype = _headerless_dtype(file, _datatrove_dtype(path) or declared, None)
            tokens = _datatrove_tokens(index_path) if index_path else size // dtype.itemsize
            format_name, offset = "datatrove", 0
        else:
            dtype = _headerless_dtype(file, declared, vocab_size)
            format_name, tokens, offset = "raw", size // dtype.itemsize, 0
    if size != offset + tokens * dtype.itemsize:
        raise DataError(
            f"{size:,} bytes, but its {'header' if header else 'index'} says {tokens:,} tokens of "
            f"{dtype.name}, which is {offset + tokens * dtype.itemsize:,}. Copy or write it again.",
            place=path,
        )
    mask_path = _mask_beside(path)
    for sidecar in [each for each in (index_path, mask_path) if each and each not in seals]:
        with reading(sidecar) as file:
            seals[sidecar] = Seal(file, pieces)
            if sidecar == mask_path:
                _check_mask(file, path, tokens)
    return Shard(path, format_name, dtype, tokens, offset, index_path, mask_path, seals)


def _read_header(file: BinaryIO) -> tuple[str, np.dtype, int, int] | None:
    """The format, dtype, tokens and bytes of header, of a file that starts with a magic number."""
    file.seek(0)
    head = file.read(LITGPT_HEADER.size).ljust(LITGPT_HEADER.size, b"\0")
    magic, version, tokens = LLMC_HEADER.unpack_from(head)
    if (magic, version) in _LLMC_DTYPES:
        return "llm.c", np.dtype(_LLMC_DTYPES[magic, version]), tokens, _LLMC_HEADER_BYTES
    if magic == _LLMC_EVALUATION:
        raise DataError("an llm.c evaluation file, not a shard. Move it out of the source.", place=file.name)
    if any(magic == known for known, _ in _LLMC_DTYPES):
        raise DataError(f"version {version} of llm.c's format is not known. Write it again.", place=file.name)
    if head.startswith(b"LITPKDS"):
        _, version, code, tokens = LITGPT_HEADER.unpack(head)
        if version != 1 or code not in MEGATRON_DTYPES:
            raise DataError("not integers in version 1 of lit-gpt's format. Write it again.", place=file.name)
        return "lit-gpt", np.dtype(MEGATRON_DTYPES[code]), tokens, LITGPT_HEADER.size
    if head.startswith(b"\x93NUMPY"):
        array = map_npy(file.name)
        if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
            held = f"holds {array.dtype}{'' if array.flags.c_contiguous else ' in Fortran order'}"
            raise DataError(f"{held}, not integers in C order. Save the tokens as uint32.", place=file.name)
        return "numpy", array.dtype, array.size, array.offset
    return None


def _index_beside(path: str) -> str | None:
    stem, ending = os.path.splitext(path)
    index = {".bin": stem + ".idx", ".ds": path + ".index", ".npy": stem + OLMO_INDEX_ENDING}.get(ending)
    return index if index and os.path.lexists(index) else None  # a broken link is an error, not an absence


def _mask_beside(path: str) -> str | None:
    """`00000.loss_mask` for `00000.bin`, and `labels_mask_part_0.npy` for `token_ids_part_0.npy`."""
    folder, name = os.path.split(path)
    names = [os.path.splitext(name)[0] + MASK_ENDING]
    if _OLMO_TOKENS.search(name):
        names += [_OLMO_TOKENS.sub(word, name, count=1) for word in ("labels_mask", "label_mask")]
    return next(filter(os.path.lexists, (os.path.join(folder, name) for name in names)), None)


def _check_mask(file: BinaryIO, shard_path: str, tokens: int) -> None:
    if _sample(file).lstrip(b"\0\1"):
        raise DataError(
            "a loss mask has no header and only the bytes 0 and 1, but this has others. "
            "Write it with `mask.astype(bool).tofile(path)`.",
            place=file.name,
        )
    if (size := file.seek(0, 2)) != tokens:
        raise DataError(
            f"a loss mask has a byte for each token, but this has {size:,} for the {tokens:,} tokens of "
            f"{os.path.basename(shard_path)}. Check `dtype`, or copy both files again.",
            place=file.name,
        )


def _datatrove_dtype(path: str) -> np.dtype | None:
    """Its .metadata starts with a line such as `gpt2|2`."""
    metadata = path + ".metadata"
    if not os.path.exists(metadata):
        return None
    with reading(metadata) as file:
        _, bar, width = file.readline(_PIECE_BYTES).strip().rpartition(b"|")
    if bar and width not in (b"2", b"4"):
        raise DataError(
            f"a token has 2 or 4 bytes, not {width[:20]!r}. Mend it.", place=f"{metadata}, line 1"
        )
    return np.dtype(f"<u{int(width)}") if bar else None


def _datatrove_tokens(index_path: str) -> int:
    with reading(index_path) as ends:
        size = ends.seek(0, 2)
        if size % 8:
            raise DataError("not a whole number of 8-byte document ends. Copy it again.", place=index_path)
        return integer_at(ends, size - 8, 8) if size else 0


def _headerless_dtype(file: BinaryIO, declared: np.dtype | None, vocab_size: int | None) -> np.dtype:
    """Any file can be read as integers, so a sample of it must first show that it holds tokens."""
    sample = _sample(file)
    sample = sample[: len(sample) // 8 * 8]
    if verdict := _what_else(file, sample, declared):
        raise DataError(f"not raw tokens: it is {verdict}", place=file.name)
    apparent = _apparent_dtype(sample)
    dtype = apparent if declared is None else declared
    ids = np.frombuffer(sample, f"<u{dtype.itemsize}")  # unsigned, so that a negative id is a very large one
    if 1 < dtype.itemsize < apparent.itemsize and np.count_nonzero(ids >= 32) > max(ids.size / 8, 32):
        raise DataError(
            f"declared as {dtype.name}, but nearly every second value is tiny, so it holds {apparent.name}. "
            f'Give dtype="{apparent.name}", or save the tokens with np.save, which records their type.',
            place=file.name,
        )
    if (size := file.seek(0, 2)) % dtype.itemsize:
        raise DataError(
            f"{size:,} bytes is not a whole number of {dtype.name} tokens. "
            "The file was cut short, or has another width: copy it again, or give `dtype`.",
            place=file.name,
        )
    stray = np.count_nonzero(ids >= (vocab_size or _MOST_IDS))
    if stray > max(ids.size / 10, 16):  # a few are left for `check` to find
        known = f"the vocabulary of {vocab_size:,}" if vocab_size else "any vocabulary"
        raise DataError(
            f"read as {dtype.name}, {stray / ids.size:.0%} of its sampled ids lie past {known}. "
            "Check `dtype` and the tokenizer, or move it out of the source if it does not hold tokens.",
            place=file.name,
        )
    return dtype


def _apparent_dtype(sample: bytes) -> np.dtype:
    """Ids read at half their width have a tiny value in every second place."""

    def alternates(halves: np.ndarray, tiny: int) -> bool:
        low, high = halves[::2], halves[1::2]
        highest = int(high.max(initial=0))
        if highest < tiny:
            return int(low.max(initial=0)) > 8 * highest
        # A few stray ids must not hide the pattern. Adding 1 makes the upper half of a negative id tiny too.
        return bool(10 * np.count_nonzero(high + 1 > tiny) < np.count_nonzero(low >= tiny))

    if not alternates(np.frombuffer(sample, "<u2"), tiny=32):  # no vocabulary reaches 32 << 16
        return np.dtype("<u2")
    return np.dtype("<i8" if alternates(np.frombuffer(sample, "<u4"), tiny=1) else "<u4")


def _what_else(file: BinaryIO, sample: bytes, declared: np.dtype | None) -> str | None:
    """What the file is and what to do about it, if its bytes cannot be tokens."""
    for signature, verdict in _SIGNATURES.items():
        if sample.startswith(signature):
            return verdict
    if sample and _starts_with_offsets(file, sample):
        return "samples behind a table of offsets, as in LitData and MDS. Save their tokens with np.save."
    if _OLMO_MASK.search(os.path.basename(file.name)):
        return "a loss mask, by its name. Give the file of token ids."
    if declared is not None and declared.itemsize == 1:
        return None  # any bytes may be a byte-level model's tokens
    if not sample.lstrip(b"\0\1") and b"\1\1" in sample:
        return "a mask, since every byte is 0 or 1. Move it out of the source."
    if _is_text(sample):
        return "text. Make shards of it with `nbkit tokenize`."
    if declared is None and _is_noise(sample):
        return "as even as compressed data or floats. If these are tokens after all, give `dtype`."
    return None


def _starts_with_offsets(file: BinaryIO, sample: bytes) -> bool:
    """A count, and then one more offset than that, which ascend to the file's size."""
    count, *offsets = np.frombuffer(sample[:32], "<u4").tolist()
    size, table_end = file.seek(0, 2), 4 * (count + 2)
    if not table_end <= offsets[0] <= size or any(a > b for a, b in itertools.pairwise(offsets[: count + 1])):
        return False
    return integer_at(file, table_end - 4, 4) == size


def _is_text(sample: bytes) -> bool:
    """Small ids are the common ones, and their upper bytes are control characters."""
    if len(sample) < 64 or _CONTROL_BYTE.search(sample) or len(set(sample)) < 12:
        return False
    return sample.decode(errors="replace").count("\ufffd") <= 12  # the sample's cuts may split characters


def _is_noise(sample: bytes) -> bool:
    """Language repeats its tokens, and seldom uses the last sixteenth of the ids."""
    ids = np.frombuffer(sample, "<u2")[::2]  # a float32 has its noise in the lower half
    if ids.size < 500 or np.count_nonzero(ids >= 0xF000) < ids.size / 32:
        return False
    return np.unique(ids).size > 0.9 * ids.size and int(ids.max()) > 0xFE00 and int(ids.min()) < 0x200


def _sample(file: BinaryIO, pieces: int = _PIECES) -> bytes:
    """Evenly spread pieces of a file, from its start to its end, which split no token of any width."""
    size = file.seek(0, 2)
    if size <= pieces * _PIECE_BYTES:
        file.seek(0)
        return file.read()
    found = []
    for number in range(pieces):
        file.seek((size - _PIECE_BYTES + 7) * number // (pieces - 1) // 8 * 8)
        found.append(file.read(_PIECE_BYTES))
    return b"".join(found)
