"""Token shard formats, recognised by magic number, then sidecar, then declared width, then a guess.

Every format is one run of integers, perhaps behind a header, so all are read in place.
"""

import ctypes
import itertools
import math
import mmap
import os
import re
import struct
import sys
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from nbkit.core.errors import DataError, check_choice, check_int, counted, some, warn
from nbkit.core.files import MAX_SETTINGS_BYTES, StrPath, held_out_notice, matching, reading, walk, writing
from nbkit.formats.npy import read_header
from nbkit.formats.text import read_json

# tok/meta.json and a source's nbkit.json: what shards cannot say about themselves.


META_FORMAT = 1
SOURCE_META = "nbkit.json"  # beside the shards that `tokenize` writes, so that it moves with them


def token_dtype(dtype: Any) -> np.dtype:
    try:
        if np.dtype(dtype).kind in "iu":
            return np.dtype(dtype).newbyteorder("<")
    except (TypeError, ValueError, SyntaxError):
        pass
    raise ValueError(f"dtype must be an integer type, such as 'uint16' or 'uint32', not {dtype!r}")


def read_meta(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    meta = read_json(path, MAX_SETTINGS_BYTES)
    if not isinstance(meta, dict):
        raise DataError('expected an object, such as {"eos_id": 50256, "dtype": "uint16"}.', place=path)
    if meta.get("format", META_FORMAT) != META_FORMAT:
        raise DataError(f"format {meta['format']!r} is not format {META_FORMAT}. Upgrade nbkit.", place=path)
    meta = {key: value for key, value in meta.items() if value is not None}
    try:
        check_int("eos_id", meta.get("eos_id", 0), least=0)
        check_int("vocab_size", meta.get("vocab_size", 1))
        check_choice("delimiter", str(meta.get("delimiter", "after")), ("after", "before", "index"))
        token_dtype(meta.get("dtype", "uint16"))
        if not isinstance(meta.get("tokenizer", ""), str):
            raise ValueError("tokenizer must be a folder or a hub name")
    except ValueError as error:
        raise DataError(error, place=path) from None
    return meta


# Whether a file with no header holds tokens, and how wide they are, judged by a sample of its bytes.


LOSS_MASK = re.compile(r"labels?_mask")  # OLMo's name for the flags that lie beside its tokens

_PIECE_BYTES = 4096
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


def read_sample(file: BinaryIO) -> bytes:
    """A file's start, middle and end, cut so that tokens of any width stay whole."""
    size = file.seek(0, 2)
    size -= size % 8
    starts, length = [0], size
    if size > 3 * _PIECE_BYTES:
        starts, length = [0, size // 16 * 8, size - _PIECE_BYTES], _PIECE_BYTES
    pieces = []
    for start in starts:
        file.seek(start)
        pieces.append(file.read(length))
    return b"".join(pieces)


def guess_dtype(sample: bytes) -> np.dtype:
    """Ids read at half their width have a tiny value in every second place."""
    if not _alternates(np.frombuffer(sample, "<u2"), tiny=32):  # no vocabulary reaches 32 << 16
        return np.dtype("<u2")
    return np.dtype("<i8" if _alternates(np.frombuffer(sample, "<u4"), tiny=1) else "<u4")


def _alternates(halves: np.ndarray, tiny: int) -> bool:
    low, high = halves[::2], halves[1::2]
    highest = int(high.max(initial=0))
    if highest < tiny:
        return int(low.max(initial=0)) > 8 * highest
    # A few stray ids must not hide the pattern. Adding 1 makes the upper half of a negative id tiny too.
    large_highs = np.count_nonzero(high + 1 > tiny)
    return bool(10 * large_highs < np.count_nonzero(low >= tiny))


def what_else(file: BinaryIO, sample: bytes, declared: np.dtype | None) -> str | None:
    """What the file is and what to do about it, if its bytes cannot be tokens."""
    for signature, verdict in _SIGNATURES.items():
        if sample.startswith(signature):
            return verdict
    if _starts_with_offsets(file, sample):
        return "samples behind a table of offsets, as in LitData and MDS. Save their tokens with np.save."
    if LOSS_MASK.search(os.path.basename(file.name)):
        return "a loss mask, by its name. Give the file of token ids."
    if declared is not None and declared.itemsize == 1:
        return None  # any bytes may be a byte-level model's tokens
    if not sample.lstrip(b"\0\1") and b"\1\1" in sample:
        return "a mask, since every byte is 0 or 1. Move it out of the source."
    if _is_text(sample):
        return "text. Make shards of it with `nbkit tokenize`."
    if declared is None and _is_noise(sample):
        return "as even as compressed data or floats. If these are tokens after all, pass dtype."
    return None


def _starts_with_offsets(file: BinaryIO, sample: bytes) -> bool:
    """A count, and then one more offset than that, which ascend to the file's size."""
    if not sample:
        return False
    count, *offsets = np.frombuffer(sample[:32], "<u4").tolist()
    size, table_end = file.seek(0, 2), 4 * (count + 2)
    if not table_end <= offsets[0] <= size or any(a > b for a, b in itertools.pairwise(offsets[: count + 1])):
        return False
    file.seek(table_end - 4)
    return int.from_bytes(file.read(4), "little") == size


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


# Loss masks: beside a shard, a file with no header and a byte a token, 1 where the token is trained on.


MASK_FORMAT = 1  # `mask_format` in a source's nbkit.json
MASK_ENDING = ".loss_mask"  # no release takes a file with this ending for a shard

_OLMO_TOKENS = re.compile(r"token_ids|input_ids")
_OLMO_MASKS = ("labels_mask", "label_mask")


def mask_beside(shard_path: str) -> str | None:
    """`00000.loss_mask` for `00000.bin`, and `labels_mask_part_0.npy` for `token_ids_part_0.npy`."""
    folder, name = os.path.split(shard_path)
    names = [os.path.splitext(name)[0] + MASK_ENDING]
    if _OLMO_TOKENS.search(name):
        names += [_OLMO_TOKENS.sub(word, name, count=1) for word in _OLMO_MASKS]
    paths = (os.path.join(folder, name) for name in names)
    return next(filter(os.path.lexists, paths), None)  # a broken link is an error, not an absent mask


def check_mask(path: str, shard_path: str, tokens: int) -> None:
    with reading(path) as file:
        size, sample = file.seek(0, 2), read_sample(file)
    if sample.lstrip(b"\0\1"):
        raise DataError(
            "a loss mask has no header and only the bytes 0 and 1, but this has others. "
            "Write it with `mask.astype(bool).tofile(path)`.",
            place=path,
        )
    if size != tokens:
        raise DataError(
            f"a loss mask has a byte for each token, but this has {size:,} for the {tokens:,} tokens of "
            f"{os.path.basename(shard_path)}. Check dtype, or copy both files again.",
            place=path,
        )


def check_all_or_none(masks: dict[str, str | None]) -> None:
    """`masks` maps each shard of a source to its mask. A lost one would have the prompts trained on."""
    folders = sorted({os.path.dirname(shard) for shard in masks})
    recorded = [_records_masks(Path(folder, SOURCE_META)) for folder in folders]
    bare = [shard for shard, mask in masks.items() if not mask]
    if bare and (any(recorded) or len(bare) < len(masks)):
        raise DataError(
            f"this source has loss masks, but there is none beside {counted(len(bare), 'shard')} "
            f"({some(map(os.path.basename, bare))}). Copy the masks too, or tokenise the source again.",
            place=bare[0],
        )


def _records_masks(path: Path) -> bool:
    version = read_meta(path).get("mask_format")
    if version not in (None, MASK_FORMAT):
        raise DataError(f"mask_format {version!r} is not format {MASK_FORMAT}. Upgrade nbkit.", place=path)
    return version is not None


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


# The sidecars that say where a shard's documents start: Megatron's .idx and datatrove's .ds.index.


# By bytes a token. Megatron has no uint32, but its int32 holds every id in the same bytes.
_MEGATRON_CODES = {1: 1, 2: 8, 4: 4, 8: 5}


class DocumentIndex:
    """A shard's index, searched in place, so that its size costs neither time nor memory.

    The searches are `bisect` over memoryviews. np.searchsorted would first copy an unaligned array, and
    Megatron's always are.
    """

    def __init__(self, shard: Shard) -> None:
        self.path = str(shard.index_path)
        content = map_file(self.path).data
        self._firsts: memoryview | None = None  # the sequence that each document starts with
        if shard.format == "datatrove":
            self._offsets, self._width = content.cast("q"), 1
            return
        *_, sequences, marks = MEGATRON_HEADER.unpack_from(content)
        tables = content[MEGATRON_HEADER.size + 4 * sequences :]
        self._offsets, self._width = tables[: 8 * sequences].cast("q"), shard.dtype.itemsize
        self._firsts = tables[8 * sequences : 8 * (sequences + marks)].cast("q")

    def starts(self, start: int, stop: int) -> list[int]:
        """The documents that start strictly between two tokens, counted from `start`.

        An empty document starts where the next does, so a place may come twice.
        """
        offsets, firsts, width = self._offsets, self._firsts, self._width
        low = bisect_right(offsets, start * width)
        high = bisect_left(offsets, stop * width, low)
        numbers: Sequence[int] = range(low, high)
        if firsts is not None:
            numbers = firsts[bisect_left(firsts, low) : bisect_left(firsts, high)]
        try:
            found = [offsets[number] // width - start for number in numbers]
        except IndexError:
            raise self._damaged() from None
        if found and (found[0] <= 0 or found[-1] >= stop - start or found != sorted(found)):
            raise self._damaged()
        return found

    def _damaged(self) -> DataError:
        return DataError("its documents are out of order or range. Write it again.", place=self.path)


def write_index(path: Path, lengths: np.ndarray, dtype: np.dtype) -> None:
    """A Megatron index for documents of these lengths, each one sequence."""
    count = len(lengths)
    offsets = (lengths.cumsum() - lengths) * dtype.itemsize
    with writing(path) as file:
        file.write(MEGATRON_HEADER.pack(MEGATRON_MAGIC, 1, _MEGATRON_CODES[dtype.itemsize], count, count + 1))
        file.write(lengths.astype("<i4").data)
        file.write(offsets.astype("<i8").data)
        file.write(np.arange(count + 1, dtype="<i8").data)


# Where documents start: at EOS tokens, or where a Megatron or datatrove index says.


DELIMITERS = ("after", "before", "index")

_PROBE_TOKENS = 1 << 15  # read at a time until an EOS turns up, so most sources cost one small read
_MOST_PROBE_TOKENS = 1 << 20


def find_delimiter(
    shards: list[Shard], eos_id: int, given: str | None, recorded: str | None
) -> tuple[str, str | None]:
    """How a source marks its documents, and any doubt about that. `recorded` is meta.json's word."""
    bare = [shard.path for shard in shards if not shard.index_path]
    written = _written_delimiters(shards)
    if (given or recorded) == "index" or (not given and "index" in written):
        if bare:
            raise DataError("delimiter='index' needs a Megatron or datatrove index beside it.", place=bare[0])
        return "index", None
    if not _occurs(eos_id, shards):
        absent = f"the EOS id {eos_id} occurs nowhere in a sample of the tokens"
        if bare or given:
            return given or "after", f"{absent}, so each row will be one document. Check eos_id."
        return (
            "index",
            f"{absent}, so documents come from the index. Check eos_id, or pass delimiter='index'.",
        )
    if given:
        return given, None
    if written == {"after"}:
        return "after", None
    if not bare and not _agrees_with_index(eos_id, shards):
        return (
            "index",
            f"the EOS id {eos_id} does not lie where the index ends documents, so they come from the index. "
            "Check eos_id, or pass delimiter='index'.",
        )
    return _side_of_eos(shards, eos_id, recorded)


def _written_delimiters(shards: list[Shard]) -> set[str | None]:
    """What `tokenize` noted beside the shards. None stands for those that it did not write."""
    folders = {os.path.dirname(shard.path) for shard in shards}
    return {read_meta(Path(folder, SOURCE_META)).get("delimiter") for folder in folders}


def _side_of_eos(shards: list[Shard], eos_id: int, recorded: str | None) -> tuple[str, str | None]:
    def ends_with_eos(shard: Shard) -> bool:
        return bool(shard.read(shard.tokens - 1, shard.tokens)[0] == eos_id)

    opens, closes = shards[0].read(0, 1)[0] == eos_id, ends_with_eos(shards[-1])
    if shards[0].format == "llm.c":
        return "after" if closes and not opens else "before", None
    if recorded or closes:
        return recorded or "after", None
    if opens and _occurs(eos_id, shards, skip=1):
        return (
            "before",
            "EOS comes first and not last, so it is taken to start each document. Pass delimiter.",
        )
    if ends_with_eos(shards[0]):
        return "after", None
    return (
        "after",
        "the tokens do not end with EOS, so it is a guess that EOS ends each document. "
        "Pass delimiter='after', or 'before' if it starts each.",
    )


def _agrees_with_index(eos_id: int, shards: list[Shard]) -> bool:
    """Whether EOS, on one side or the other, gives nine in ten of the index's boundaries and few besides."""
    from_index = from_eos = after = before = 0
    for shard in {shards[0], shards[len(shards) // 2], shards[-1]}:
        index = DocumentIndex(shard)
        for start in range(0, shard.tokens, max(shard.tokens // 4, _PROBE_TOKENS)):
            stop = min(start + _PROBE_TOKENS, shard.tokens)
            is_eos = shard.read(start, stop) == eos_id
            starts = np.unique(np.array(index.starts(start, stop), np.int64))
            from_index += starts.size
            from_eos += int(is_eos[1:-1].sum())
            after += int(is_eos[starts - 1].sum())
            before += int(is_eos[starts].sum())
    return max(after, before) >= 0.9 * max(from_index, from_eos)


def _occurs(token: int, shards: list[Shard], skip: int = 0) -> bool:
    left = _MOST_PROBE_TOKENS
    for shard in shards:
        for start in range(skip, shard.tokens, _PROBE_TOKENS):
            piece = shard.read(start, min(start + _PROBE_TOKENS, shard.tokens))
            if token in piece:
                return True
            left -= piece.size
            if left <= 0:
                return False
    return False


def opening_flags(
    tokens: np.ndarray, first: int, delimiter: str, eos_id: int, index: DocumentIndex | None
) -> np.ndarray:
    """Which of a shard's tokens from `first` on open a document. The first of them always does."""
    opens = np.zeros(tokens.size, bool)
    if index is not None:
        opens[index.starts(first, first + tokens.size)] = True
    elif delimiter == "before":
        np.equal(tokens, eos_id, out=opens)
    else:
        np.equal(tokens[:-1], eos_id, out=opens[1:])
    opens[0] = True
    return opens


def blank_flags(rows: int, width: int) -> np.ndarray:
    """An array for `document_runs` to read eight flags at a time. The rows past `rows` are filler."""
    flags = np.empty((-(-rows // 8) * 8, width), bool)
    flags[rows:] = False
    return flags


def document_runs(starts: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Run-length code the document ids of `count` windows, whose flags are true at each first token.

    Returns [n, 2] of (id, length), and the number of each row's first run, with n at the end.
    """
    width = starts.shape[1]
    starts[:count, 0] = True
    starts[:count, -1] = False  # a window's last token is only ever a target
    # Few flags are set, so look first for the 8-byte words that hold any.
    words = starts.ravel().view(np.uint64)
    [busy] = (words != 0).nonzero()
    [found] = words[busy].view(bool).nonzero()
    edges = 8 * busy[found >> 3] + (found & 7)
    rows = edges // width
    edges -= rows  # as places in the inputs, whose rows are one token shorter
    firsts = rows.searchsorted(np.arange(count + 1))
    runs = np.empty((edges.size, 2), np.int64)
    runs[:, 0] = np.arange(edges.size) - firsts[rows]
    runs[:-1, 1] = edges[1:] - edges[:-1]
    runs[-1, 1] = count * (width - 1) - edges[-1]
    return runs, firsts


# Memory maps that hold no file descriptor, and many windows copied out of them in one call.


if sys.platform != "win32":
    import resource

    _libc = ctypes.PyDLL(None, use_errno=True)  # PyDLL keeps the GIL, which is slow to win back
    _libc.mmap.restype = ctypes.c_ssize_t
    _libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    _libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    _libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

_SLICES = (1, 8, 64, 512)  # in tokens. More sizes would take more calls, and fewer would take more slices.


def map_file(path: str) -> np.ndarray:
    """A file's bytes, for random access. Python's own mmap keeps a descriptor, and there are often 256."""
    with reading(path) as file:
        size = os.fstat(file.fileno()).st_size
        if size == 0:
            return np.empty(0, np.uint8)
        if sys.platform == "win32":
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    _libc.madvise(address, size, mmap.MADV_RANDOM)  # or each miss would read far more than a window
    array = _memory(address, size, "|u1")
    weakref.finalize(array, _libc.munmap, address, size).atexit = False  # threads may outlive atexit
    return array


def mask_of(shard: Shard) -> Shard:
    """A shard's loss mask, to be read like a shard of bytes."""
    return Shard(str(shard.mask_path), "raw", np.dtype(np.uint8), shard.tokens)


def common_dtype(shards: Iterable[Shard]) -> np.dtype:
    """One that holds the tokens of every shard."""
    widest = np.result_type(*{shard.dtype for shard in shards})
    return widest if widest.kind != "f" else np.dtype(np.int64)


def _memory(address: int, count: int, typestr: str) -> np.ndarray:
    """Read-only items of any size, one starting at every byte from `address` on."""
    interface = {
        "version": 3,
        "data": (address, True),
        "shape": (count,),
        "strides": (1,),
        "typestr": typestr,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _windows(addresses: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """All the maps as one array of overlapping windows of `size` bytes, and the addresses as places in it.

    One indexing operation then copies any number of windows, and never touches the gaps between maps.
    """
    low, high = int(addresses.min()), int(addresses.max())
    return _memory(low, high - low + 1, f"|V{size}"), addresses - low


def _copy_rows(addresses: np.ndarray, length: int, dtype: np.dtype) -> np.ndarray:
    """A row of `length` items from each address."""
    try:
        windows, places = _windows(addresses, length * dtype.itemsize)
    except ValueError:  # NumPy refuses a view of more than 2**63 bytes, which only very long rows come to
        return _copy_pieces(addresses, np.full(addresses.size, length), dtype).reshape(-1, length)
    return windows[places].view(dtype).reshape(-1, length)


def _copy_pieces(addresses: np.ndarray, lengths: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Pieces of memory, laid end to end. Their lengths are in items of `dtype`.

    NumPy copies many things at once only if they are of one size. So each piece is covered with slices of
    the largest size that fits in it, of which the last may overlap the one before.
    """
    joined = np.empty(lengths.sum(), dtype)
    width, firsts = dtype.itemsize, lengths.cumsum() - lengths
    for size, larger in itertools.pairwise([*_SLICES, sys.maxsize]):
        [pieces] = ((size <= lengths) & (lengths < larger)).nonzero()
        if not pieces.size:
            continue
        counts = -(-lengths[pieces] // size)
        pieces = pieces.repeat(counts)  # one for each slice
        earlier = np.arange(pieces.size) - (counts.cumsum() - counts).repeat(counts)
        within = np.minimum(earlier * size, lengths[pieces] - size)
        source, places = _windows(addresses[pieces] + within * width, size * width)
        target = np.ndarray(joined.size - size + 1, source.dtype, joined, strides=(width,))
        target[firsts[pieces] + within] = source[places]
    return joined


def _request(addresses: np.ndarray, size: int) -> None:
    """Have the disk read all these windows at once. Page faults would ask for them one after another."""
    for address in addresses.tolist():
        into_page = address % mmap.PAGESIZE
        _libc.madvise(address - into_page, into_page + size, mmap.MADV_WILLNEED)


class MappedShards:
    """Shards, mapped when first read. The maps last as long as this object.

    `check` is given the number of each shard that has just been mapped, and raises if it may not be read.
    """

    def __init__(
        self, shards: Sequence[Shard], length: int, check: Callable[[int], None] | None = None
    ) -> None:
        self.shards, self.length, self._check = shards, length, check
        self._dtypes = sorted({shard.dtype for shard in shards}, key=str)
        self.dtype = common_dtype(shards)
        self._kinds = np.array([self._dtypes.index(shard.dtype) for shard in shards])
        self._widths = np.array([shard.dtype.itemsize for shard in shards])
        self._starts = np.zeros(len(shards), np.int64)  # the address of each first token, 0 until mapped
        self._disk_reads = -1
        self._maps: dict[str, np.ndarray] = {}

    def __len__(self) -> int:
        return len(self._maps)

    def open(self, shards: np.ndarray) -> None:
        """Map and check those of these shards that are not mapped yet."""
        for number in np.unique(shards[self._starts[shards] == 0]).tolist():
            self._map(number)

    def gather(self, shards: np.ndarray, offsets: np.ndarray, size: int) -> Iterator[np.ndarray]:
        """A row of `length` tokens from each (shard, offset), `size` rows at a time."""
        addresses = self._addresses(shards, offsets)
        for first in range(0, len(shards), size):
            part = slice(first, first + size)
            if self._missing_cache():
                _request(addresses[part], self.length * self.dtype.itemsize)
            if self._dtypes == [self.dtype]:
                yield _copy_rows(addresses[part], self.length, self.dtype)
                continue
            rows = np.empty((len(shards[part]), self.length), self.dtype)
            for dtype, chosen in self._by_dtype(shards[part]):
                rows[chosen] = _copy_rows(addresses[part][chosen], self.length, dtype)
            yield rows

    def join(self, shards: np.ndarray, offsets: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """A piece of each length from each (shard, offset), laid end to end."""
        addresses = self._addresses(shards, offsets)
        if self._dtypes == [self.dtype]:
            return _copy_pieces(addresses, lengths, self.dtype)
        tokens = np.empty(lengths.sum(), self.dtype)
        for dtype, chosen in self._by_dtype(shards):
            tokens[chosen.repeat(lengths)] = _copy_pieces(addresses[chosen], lengths[chosen], dtype)
        return tokens

    def _by_dtype(self, shards: np.ndarray) -> list[tuple[np.dtype, np.ndarray]]:
        kinds = self._kinds[shards]
        return [(self._dtypes[kind], kinds == kind) for kind in np.unique(kinds).tolist()]

    def _addresses(self, shards: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        self.open(shards)
        return self._starts[shards] + offsets * self._widths[shards]

    def _missing_cache(self) -> bool:
        """Whether this process has had to go to the disk since the last call."""
        if sys.platform == "win32":
            return False
        usage = resource.getrusage(resource.RUSAGE_SELF)
        before, self._disk_reads = self._disk_reads, usage.ru_majflt + usage.ru_inblock
        return self._disk_reads > before

    def _map(self, number: int) -> None:
        shard = self.shards[number]
        data = map_file(shard.path)
        if data.size != shard.offset + shard.tokens * shard.dtype.itemsize:
            raise DataError(
                "its size has changed since it was opened. Make the loader again.", place=shard.path
            )
        if self._check:
            self._check(number)
        # Kept only now, so that a refused file can be put back. If two threads map a file at once, both must
        # keep the same map, since addresses point into it.
        data = self._maps.setdefault(shard.path, data)
        self._starts[number] = data.ctypes.data + shard.offset
