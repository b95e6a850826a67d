"""Where documents start: at EOS tokens, or where a Megatron or datatrove index says."""

import os
from pathlib import Path

import numpy as np

from nbkit.core.errors import DataError
from nbkit.mixture.index import DocumentIndex
from nbkit.mixture.meta import SOURCE_META, read_meta
from nbkit.mixture.shards import Shard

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
