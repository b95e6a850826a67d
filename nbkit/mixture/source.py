"""A source: its shards, what identifies them, and where its documents begin and end."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nbkit.core.errors import DataError, counted, some
from nbkit.core.files import content_digest
from nbkit.core.maps import map_file
from nbkit.mixture.shards import Shard
from nbkit.mixture.sidecars import (
    OLMO_INDEX_ENDING,
    SOURCE_META,
    Index,
    megatron_index,
    olmo_index,
    read_meta,
    unfinished_mark,
)

_CHUNK_TOKENS = 1 << 20  # stays in the processor's cache
_PROBE_TOKENS = 1 << 15  # read at a time until an EOS turns up, so most sources cost one small read
_PROBE_DOCUMENTS = 1000
_MOST_INDEXES = 1024  # that a source keeps mapped. Linux allows a process 65,530 maps


@dataclass
class Source:
    """Shards that are drawn from as one. No document runs from one shard into the next."""

    name: str
    label: str  # seeds the source's order: its name or, if that is a path and so may move, a digest
    shards: list[Shard]
    delimiter: str  # EOS comes "after" or "before" each document, or only the shards' "index" tells
    eos_id: int

    def __post_init__(self) -> None:
        self._indexes: dict[str, Index] = {}

    @cached_property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards)

    @cached_property
    def masked(self) -> bool:
        return any(shard.mask_path for shard in self.shards if shard.tokens)

    @cached_property
    def indexed(self) -> bool:
        return all(shard.index_path for shard in self.shards if shard.tokens)

    @cached_property
    def is_divided(self) -> bool:
        """Whether anything tells its documents apart, by a sample. One long text has no EOS."""
        return self.delimiter == "index" or holds_eos(self.shards, self.eos_id)

    @cached_property
    def digest(self) -> str:
        return content_digest([shard.path for shard in self.shards])

    @cached_property
    def mask_digest(self) -> str | None:
        masks = [shard.mask_path for shard in self.shards if shard.mask_path]
        return content_digest(masks) if masks else None

    def edges(
        self, shard: Shard, start: int = 0, stop: int | None = None, tokens: np.ndarray | None = None
    ) -> np.ndarray:
        """The places from `start` to `stop`, both included, at which a document begins or ends.

        They ascend, and the shard's two ends are among them, so `np.diff(source.edges(shard))` is the
        length of every document. `tokens` is `shard.read(start, stop)`, if the caller has it.
        """
        stop = shard.tokens if stop is None else min(stop, shard.tokens)
        low, high = max(start, 1), min(stop + 1, shard.tokens)  # the places inside the shard
        found = [np.zeros(int(start == 0), np.int64)]
        if low < high and self.delimiter == "index":
            starts = self._index(shard).between(low - 1, high)
            found += [starts[:1], starts[1:][starts[1:] != starts[:-1]]]
        elif low < high:
            shift = int(self.delimiter == "after")  # from an EOS to the edge that it marks
            first = low - shift
            while first < high - shift:
                if tokens is not None and start <= first < stop:
                    piece = tokens[first - start : high - shift - start]
                else:
                    limit = start if tokens is not None and first < start else first + _CHUNK_TOKENS
                    piece = shard.read(first, min(limit, high - shift))
                found.append(np.flatnonzero(piece == self.eos_id) + (first + shift))
                first += piece.size
        if start <= stop == shard.tokens > 0:
            found.append(np.array([stop]))
        return np.concatenate(found)

    def spans(self, shard: Shard, offsets: np.ndarray) -> np.ndarray:
        """The start and the stop of the document that holds each offset. Only what is near them is read.

        A run of EOS, such as padding or a hole in a file, counts as one document.
        """
        wanted, numbers = np.unique(offsets, return_inverse=True)
        spans, done, reach = np.empty((len(wanted), 2), np.int64), 0, _PROBE_TOKENS
        while done < len(wanted):
            offset = int(wanted[done])
            last = int(wanted[wanted.searchsorted(offset + 4 * _CHUNK_TOKENS) - 1])  # neighbours share a scan
            edges = self.edges(shard, max(offset - reach, 0), last + reach)
            if self.delimiter != "index":
                is_run = np.diff(edges, prepend=edges[:1] - 1) * np.diff(edges, append=edges[-1:] + 1) == 1
                edges = edges[~is_run | (edges == 0) | (edges == shard.tokens)]
            if not edges.size or not edges[0] <= offset < edges[-1]:
                reach *= 4
                continue
            held = slice(done, int(wanted.searchsorted(edges[-1])))
            nexts = edges.searchsorted(wanted[held], side="right")
            spans[held] = np.column_stack([edges[nexts - 1], edges[nexts]])
            done, reach = held.stop, _PROBE_TOKENS
        return spans[numbers]

    def release(self) -> None:
        """Let go of the indexes. They are mapped again when next needed."""
        self._indexes = {}

    def _index(self, shard: Shard) -> Index:
        index = self._indexes.get(shard.path)
        if index is None:
            if len(self._indexes) >= _MOST_INDEXES:
                self.release()
            index = self._indexes[shard.path] = load_index(shard)
        return index

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_indexes": {}}


def load_index(shard: Shard, most: int | None = None) -> Index:
    """OLMo's has to be parsed, so `most` can stop that after so many documents. The others are mapped."""
    path = str(shard.index_path)
    with shard.open(path) as file:
        if path.endswith(OLMO_INDEX_ENDING):
            return olmo_index(file, shard.tokens, most)
        content = map_file(file)
    return megatron_index(path, content) if shard.format == "megatron" else Index(path, content.view("<i8"))


def open_source(
    name: str, label: str, shards: list[Shard], eos_id: int, given: str | None, recorded: str | None
) -> Source:
    """Check that shards are a whole source, and choose its delimiter if none is `given`.

    `recorded` is the delimiter in tok/meta.json, which speaks for a whole folder and so counts for least.
    """
    source = Source(name, label, shards, "index", eos_id)
    shards = [shard for shard in shards if shard.tokens]
    folders = [Path(folder) for folder in sorted({os.path.dirname(shard.path) for shard in shards})]
    for folder in folders:
        check_finished(folder)
    metas = [read_meta(folder / SOURCE_META) for folder in folders]
    bare = [shard.path for shard in shards if not shard.mask_path]
    if bare and (source.masked or any("mask_format" in meta for meta in metas)):
        raise DataError(  # or the prompts would be trained on
            f"this source has loss masks, but there is none beside {counted(len(bare), 'shard')} "
            f"({some(map(os.path.basename, bare))}). Copy the masks too, or tokenise the source again.",
            place=bare[0],
        )
    written = {meta.get("delimiter") for meta in metas}
    source.delimiter = given or _detect_delimiter(source, shards, written, recorded)
    if source.delimiter == "index" and not source.indexed:
        raise DataError(
            "its documents come from an index, so it needs a Megatron or datatrove index beside it, or "
            "OLMo's .csv.gz. Copy that too, or check `delimiter`.",
            place=next(shard.path for shard in shards if not shard.index_path),
        )
    return source


def check_finished(folder: Path) -> None:
    """Refuse tok/<split>/<source> if its splits may be of two runs, and so share documents."""
    if unfinished_mark(folder.parent.parent, folder.name).exists():
        raise DataError(
            "`nbkit tokenize` is replacing this source, or was stopped while it did. "
            "Wait for it, or run the same command again.",
            place=folder,
        )


def _detect_delimiter(source: Source, shards: list[Shard], written: set[Any], recorded: str | None) -> str:
    """An index is slower to consult than the tokens, so it is used only where they cannot tell."""
    eos_id = source.eos_id
    if "index" in (recorded, *written) or (source.masked and source.indexed):  # any turn may end in EOS
        return "index"
    if not holds_eos(shards, eos_id):
        return "index" if source.indexed else "after"
    if written in ({"after"}, {"before"}):
        return str(*written)
    if source.indexed:
        tried = {shards[0], shards[len(shards) // 2], shards[-1]}
        agreeing = set.intersection(*(_sides_that_agree(shard, eos_id) for shard in tried))
        return min(agreeing, default="index")
    opens = shards[0].read(0, 1)[0] == eos_id
    closes = shards[-1].read(shards[-1].tokens - 1, shards[-1].tokens)[0] == eos_id
    if shards[0].format == "llm.c":
        return "after" if closes and not opens else "before"
    return recorded or ("before" if opens and not closes and holds_eos(shards, eos_id, skip=1) else "after")


def holds_eos(shards: list[Shard], eos_id: int, skip: int = 0, most: int = _CHUNK_TOKENS) -> bool:
    """Whether it is among about the first `most` tokens, less the first `skip` of each shard."""
    for shard in shards:
        for start in range(skip, shard.tokens, _PROBE_TOKENS):
            piece = shard.read(start, min(start + _PROBE_TOKENS, shard.tokens))
            if eos_id in piece:
                return True
            most -= piece.size
            if most <= 0:
                return False
    return False


def _sides_that_agree(shard: Shard, eos_id: int) -> set[str]:
    """The delimiters by which EOS divides a shard's first documents just as its index does."""
    index = load_index(shard, _PROBE_DOCUMENTS)
    end = int(index.offsets[-1]) if index.path.endswith(OLMO_INDEX_ENDING) else shard.tokens
    stop = min(end, 4 * _PROBE_TOKENS)
    starts = np.unique(index.between(0, stop))
    [eos] = (shard.read(0, stop) == eos_id).nonzero()
    sides = {"after": eos[eos < stop - 1] + 1, "before": eos[eos > 0]}
    return {side for side, edges in sides.items() if np.array_equal(edges, starts)}
