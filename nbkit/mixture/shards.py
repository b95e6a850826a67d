"""Token shard formats, recognised by magic number, then sidecar, then declared width, then a guess.

Every format is one run of integers, perhaps behind a header, so all are read in place.
"""

import math
import os
import re
import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from nbkit.core.errors import DataError, some, warn
from nbkit.core.files import StrPath, matching, reading, walk
from nbkit.core.splits import held_out_notice
from nbkit.formats.npy import read_header
from nbkit.mixture.masks import check_mask, mask_beside
from nbkit.mixture.raw import LOSS_MASK, guess_dtype, read_sample, what_else

ENDINGS = (".bin", ".npy", ".ds")
MEGATRON_MAGIC = b"MMIDIDX\0\0"
MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents + 1

_U16, _U32 = np.dtype("<u2"), np.dtype("<u4")
_HEAD_BYTES = 4096
_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES: dict[tuple[int, int], np.dtype] = {(20240520, 1): _U16, (20240801, 7): _U32}
_LLMC_EVALUATION = 20240522
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LITGPT_HEADER = struct.Struct("<7sQBQ")  # magic, version, Megatron's dtype code, tokens
_PACKED_SHARD = re.compile(r"(.*\.(?:bin|npy|ds|mds))\.(?:zstd?|gz|xz|bz2|lz4|br)|.*\.mds", re.IGNORECASE)
_MOST_IDS = 1 << 24  # far past any vocabulary


class Shard(NamedTuple):
    path: str
    format: str  # raw, llm.c, megatron, numpy, datatrove or lit-gpt
    dtype: np.dtype
    tokens: int
    offset: int = 0  # bytes of header
    index_path: str | None = None  # a sidecar that says where documents start
    looks_wide: bool = False  # no header or sidecar gave the width, and the bytes look wider than uint16
    mask_path: str | None = None  # a byte a token, with no header: 1 where that token is trained on

    def read(self, start: int, stop: int) -> np.ndarray:
        tokens = np.empty(stop - start, self.dtype)
        with reading(self.path) as file:
            file.seek(self.offset + start * self.dtype.itemsize)
            if file.readinto(tokens.data) != tokens.nbytes:  # type: ignore[attr-defined]
                raise DataError("it has shrunk since it was opened. Open the data again.", place=self.path)
        return tokens if self.dtype.isnative else tokens.astype(self.dtype.newbyteorder("="))


def at_path_or_prefix(pattern: StrPath) -> list[Path]:
    """What a path or a glob matches. Megatron names a shard without its ending."""
    return matching(pattern) or matching(f"{pattern}.bin")


def find_shards(pattern: StrPath) -> list[str]:
    """The shards in a folder, at a path or Megatron prefix, or in a glob. Warns of doubtful files."""
    found = at_path_or_prefix(pattern)
    if len(found) == 1 and found[0] == Path(pattern).expanduser() and found[0].is_file():
        # A file named outright may have any ending, but an index stands for its data.
        return [str(found[0].with_suffix(".bin") if found[0].suffix == ".idx" else found[0])]
    files: list[str] = []
    for path in found:
        files += map(str, sorted(walk(path), key=_files_before_folders))
    files = list(dict.fromkeys(files))
    candidates = [file for file in files if file.lower().endswith(ENDINGS)]
    masks = {file for file in candidates if LOSS_MASK.search(os.path.basename(file))}
    shards = [file for file in candidates if file not in masks]
    unpaired = masks.difference(map(mask_beside, shards)) if masks else None
    if unpaired:
        names = some(sorted(map(os.path.basename, unpaired)))
        warn(f"{pattern} has loss masks that are left out, as no token_ids file is named like them: {names}")
    _check_packed(files, shards)
    notice = held_out_notice(shards)
    if notice:
        warn(notice)
    return shards


def _check_packed(files: list[str], shards: list[str]) -> None:
    """Name the shards that cannot be read in place, unless they lie unpacked beside themselves."""
    unpacked = set(shards)
    matches = filter(None, map(_PACKED_SHARD.fullmatch, files))
    packed = [match[0] for match in matches if match[1] not in unpacked]
    problem = (
        "Compressed and MDS shards cannot be read in place. Unpack them, or save the tokens with np.save"
    )
    if packed and not shards:
        raise DataError(f"{problem}: {some(packed)}")
    if packed:
        warn(f"{problem}. These are left out: {some(packed)}")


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
                "an llm.c evaluation file, not a token shard. Move it out of the source.", place=path
            )
        elif (magic, version) in _LLMC_DTYPES:
            shard = Shard(path, "llm.c", _LLMC_DTYPES[magic, version], count % 2**32, _LLMC_HEADER_BYTES)
        elif any(magic == known for known, _ in _LLMC_DTYPES):
            raise DataError(f"version {version} of llm.c's format is not known. Write it again.", place=path)
        elif head.startswith(b"LITPKDS"):
            shard = _litgpt(path, head)
        elif path.endswith(".bin") and os.path.exists(path[:-4] + ".idx"):
            shard = _megatron(path, path[:-4] + ".idx")
        else:
            shard = _headerless(path, file, size, declared)
    expected = shard.offset + shard.tokens * shard.dtype.itemsize
    if size != expected:
        witness = "index" if shard.index_path else "header"
        raise DataError(
            f"{size:,} bytes, but its {witness} says {shard.tokens:,} "
            f"tokens of {shard.dtype.name}, which is {expected:,}. Copy or write it again.",
            place=path,
        )
    mask_path = mask_beside(path)
    if mask_path:
        check_mask(mask_path, path, shard.tokens)
    return shard._replace(mask_path=mask_path)


def check_ids(shards: list[Shard], eos_id: int, vocab_size: int | None) -> None:
    """Refuse a raw file if many of its ids lie past the vocabulary. A few are left for the audit to report.

    Where the vocabulary is not known, the files in which EOS recurs show the others how far it goes.
    """
    highest, witnessed = {}, []
    for shard in shards:
        if shard.format == "raw":
            ids = _sample_ids(shard)
            highest[shard] = int(ids.max(initial=0))
            if np.count_nonzero(ids == eos_id) > 1:
                witnessed.append(highest[shard])
    if vocab_size:
        limit, known = vocab_size, f"the vocabulary of {vocab_size:,}"
    elif witnessed and max(witnessed) < _MOST_IDS:
        limit = max(witnessed) * 11 // 10 + 256  # a sample misses the rarest ids
        known = f"those of the source's other files, which reach {max(witnessed):,}"
    else:
        limit, known = _MOST_IDS, "any vocabulary"
    for shard in (shard for shard, top in highest.items() if top >= limit):
        ids = _sample_ids(shard)
        stray = np.count_nonzero(ids >= limit)
        if stray > max(ids.size / 10, 16):
            raise DataError(
                f"read as {shard.dtype.name}, {stray / ids.size:.0%} of its sampled ids lie past {known}. "
                "Check dtype and the tokenizer, or move it out of the source if it does not hold tokens.",
                place=shard.path,
            )


def doubt_width(shard: Shard, is_declared: bool) -> str | None:
    """What to say if a shard's width was guessed, or is declared narrower than its bytes look."""
    if not shard.looks_wide:
        return None
    guessed = guess_dtype(_sample_ids(shard).tobytes()) if is_declared else shard.dtype
    if not is_declared:
        return f"no width is declared, and the tokens look like {guessed.name}, so are read so. Pass dtype."
    if shard.dtype.itemsize < guessed.itemsize:
        return (
            f"read as {shard.dtype.name}, as declared, but the tokens look like {guessed.name}. Check dtype."
        )
    return None


def _sample_ids(shard: Shard) -> np.ndarray:
    """Unsigned, so that a negative id is a very large one."""
    with reading(shard.path) as file:
        return np.frombuffer(read_sample(file), f"<u{shard.dtype.itemsize}")


def _files_before_folders(path: Path) -> tuple[tuple[str, ...], str]:
    """The order of a source's shards is part of the stream, so this must not change."""
    return path.parent.parts, path.name


def _numpy(path: str, file: BinaryIO) -> Shard:
    shape, fortran_order, dtype = read_header(file, path)
    if dtype.kind not in "iu" or (fortran_order and len(shape) > 1):
        held = f"{dtype} in Fortran order" if fortran_order else dtype
        raise DataError(
            f"holds {held}, not integers in C order. Save the tokens as uint16 or uint32.",
            place=path,
        )
    return Shard(path, "numpy", dtype, math.prod(shape), file.tell())


def _litgpt(path: str, head: bytes) -> Shard:
    _, version, code, tokens = _LITGPT_HEADER.unpack_from(head.ljust(_LITGPT_HEADER.size, b"\0"))
    if version != 1 or code not in _MEGATRON_DTYPES:
        raise DataError("not version 1 of lit-gpt's format, with integer tokens. Write it again.", place=path)
    return Shard(path, "lit-gpt", np.dtype(_MEGATRON_DTYPES[code]), tokens, _LITGPT_HEADER.size)


def _megatron(path: str, index: str) -> Shard:
    with reading(index) as file:
        header = file.read(MEGATRON_HEADER.size).ljust(MEGATRON_HEADER.size, b"\xff")
        magic, version, code, sequences, documents = MEGATRON_HEADER.unpack(header)
        if magic != MEGATRON_MAGIC or version != 1:
            raise DataError(
                "not a Megatron index of version 1. Write it again, or move it away.", place=index
            )
        if code not in _MEGATRON_DTYPES:
            raise DataError(
                f"dtype code {code} is not an integer type, so these are not tokens.", place=index
            )
        size, expected = file.seek(0, 2), MEGATRON_HEADER.size + 12 * sequences + 8 * documents
        if size not in (expected, expected + sequences):  # multimodal sets add a byte a sequence
            raise DataError(
                f"{size:,} bytes, but its header claims {sequences:,} sequences and {documents:,} "
                f"document marks, which is {expected:,}. Copy or write it again.",
                place=index,
            )
        dtype, tokens = np.dtype(_MEGATRON_DTYPES[code]), 0
        if sequences:
            last_length = _integer_at(file, MEGATRON_HEADER.size + 4 * sequences - 4, 4)
            last_offset = _integer_at(file, MEGATRON_HEADER.size + 12 * sequences - 8, 8)
            tokens = last_offset // dtype.itemsize + last_length
    return Shard(path, "megatron", dtype, tokens, index_path=index)


def _headerless(path: str, file: BinaryIO, size: int, declared: np.dtype | None) -> Shard:
    is_datatrove = path.endswith(".ds")
    recorded = _datatrove_dtype(path + ".metadata") if is_datatrove else None
    dtype = declared if recorded is None else recorded
    sample = read_sample(file)
    verdict = what_else(file, sample, dtype)
    if verdict:
        raise DataError(f"not raw tokens: it is {verdict}", place=path)
    guessed = guess_dtype(sample)
    looks_wide = recorded is None and guessed.itemsize > 2
    if dtype is None:
        dtype = guessed
    if size % dtype.itemsize:
        raise DataError(
            f"{size:,} bytes is not a whole number of {dtype.name} tokens. "
            "The file was cut short, or has another width: copy it again, or pass dtype.",
            place=path,
        )
    index = path + ".index"
    if is_datatrove and os.path.exists(index):
        with reading(index) as ends:
            index_size = ends.seek(0, 2)
            if index_size % 8:
                raise DataError("not a whole number of 8-byte document ends. Copy it again.", place=index)
            tokens = _integer_at(ends, index_size - 8, 8) if index_size else 0
        return Shard(path, "datatrove", dtype, tokens, index_path=index, looks_wide=looks_wide)
    format_name = "datatrove" if is_datatrove else "raw"
    return Shard(path, format_name, dtype, size // dtype.itemsize, looks_wide=looks_wide)


def _datatrove_dtype(metadata: str) -> np.dtype | None:
    if not os.path.exists(metadata):
        return None
    with reading(metadata) as file:
        _, bar, width = file.readline(_HEAD_BYTES).strip().rpartition(b"|")
    if bar and width not in (b"2", b"4"):
        raise DataError(
            f"a token must have 2 or 4 bytes, not {width[:20]!r}. Mend it.", place=f"{metadata}, line 1"
        )
    return np.dtype(f"<u{int(width)}") if bar else None


def _integer_at(file: BinaryIO, position: int, width: int) -> int:
    file.seek(position)
    return int.from_bytes(file.read(width), "little")
