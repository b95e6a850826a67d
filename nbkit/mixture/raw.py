"""Whether a file with no header holds tokens, and how wide they are, judged by a sample of its bytes."""

import itertools
import os
import re
from typing import BinaryIO

import numpy as np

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
