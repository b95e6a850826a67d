"""Where documents start: at EOS tokens, or where a Megatron or datatrove index says."""

import bisect

import numpy as np

from nbkit.errors import DataError
from nbkit.mixture.shards import MEGATRON_HEADER, Shard

DELIMITERS = ("after", "before", "index")

_PROBE_TOKENS = 1 << 15  # read at a time until an EOS turns up, so most sources cost one small read
_MOST_PROBE_TOKENS = 1 << 20


def find_delimiter(
    shards: list[Shard], eos_id: int, given: str | None, recorded: str | None
) -> tuple[str, str | None]:
    """How a source marks its documents, and any doubt about that. `recorded` is meta.json's word."""
    bare = [shard.path for shard in shards if not shard.index_path]
    if given == "index":
        if bare:
            raise DataError(f"{bare[0]}: delimiter='index' needs a Megatron or datatrove index beside it.")
        return given, None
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
    first, last = shards[0], shards[-1]
    opens, closes = first.read(0, 1)[0] == eos_id, last.read(last.tokens - 1, last.tokens)[0] == eos_id
    if first.format == "llm.c":
        return "after" if closes and not opens else "before", None
    if not recorded and opens and not closes and _occurs(eos_id, shards, skip=1):
        return (
            "before",
            "EOS comes first and not last, so it is taken to start each document. Pass delimiter.",
        )
    return recorded or "after", None


def _occurs(token: int, shards: list[Shard], skip: int = 0) -> bool:
    left = _MOST_PROBE_TOKENS
    for shard in shards:
        for start in range(skip, shard.tokens, _PROBE_TOKENS):
            piece = shard.read(start, min(start + _PROBE_TOKENS, shard.tokens))
            if token in piece:
                return True
            if (left := left - piece.size) <= 0:
                return False
    return False


def indexed_starts(shard: Shard, index: np.ndarray, start: int, stop: int) -> np.ndarray:
    """The documents that start strictly between two tokens, counted from `start`. `index` is its bytes."""
    # bisect, since np.searchsorted would first copy an unaligned array, and Megatron's always are.
    try:
        if shard.format == "datatrove":
            ends = index.view("<i8")
            found = ends[bisect.bisect_right(ends, start) : bisect.bisect_left(ends, stop)]
        else:
            *_, sequences, marks = MEGATRON_HEADER.unpack_from(index.data)
            at, width = MEGATRON_HEADER.size + 4 * sequences, shard.dtype.itemsize
            offsets = index[at : at + 8 * sequences].view("<i8")
            firsts = index[at + 8 * sequences :][: 8 * marks].view("<i8")[:-1]
            low = bisect.bisect_right(firsts, start * width, key=offsets.__getitem__)
            high = bisect.bisect_left(firsts, stop * width, key=offsets.__getitem__)
            found = offsets[firsts[low:high]] // width
        if found.size and (found[0] <= start or found[-1] >= stop or (np.diff(found) < 0).any()):
            raise IndexError
    except IndexError:
        raise DataError(
            f"{shard.index_path}: its documents are out of order or range. Write it again."
        ) from None
    return np.unique(found) - start  # an empty document starts where the next does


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
    starts[:count, 0], starts[:count, -1] = True, False  # a window's last token is only ever a target
    words = starts.ravel().view(np.uint64)
    [busy] = (words != 0).nonzero()
    [found] = words[busy].view(bool).nonzero()
    edges = 8 * busy[found >> 3] + (found & 7)
    rows = edges // width
    edges -= rows
    firsts = rows.searchsorted(np.arange(count + 1))
    runs = np.empty((edges.size, 2), np.int64)
    runs[:, 0] = np.arange(edges.size) - firsts[rows]
    runs[:-1, 1], runs[-1, 1] = edges[1:] - edges[:-1], count * (width - 1) - edges[-1]
    return runs, firsts
