"""Counting what can only be known once a prompt has been read."""

import numpy as np

from nbkit.errors import warn
from nbkit.prompts.source import Chunk, PromptSource

_READ, _CUT, _SPECIAL, _SEVERAL = 1, 2, 4, 8


class Tally:
    """A byte a row, so that a prompt counts once however often it is read. Each kind warns once."""

    def __init__(self, source: PromptSource) -> None:
        self._source, self._marks, self._warned = source, np.zeros(len(source), np.uint8), 0

    def counts(self) -> dict[str, int]:
        return {
            "read": self._count(_READ),
            "truncated": self._count(_CUT),
            "special_text": self._count(_SPECIAL),
            "dropped": self._source.refused("overlong")[0],
            "bad_lines": self._source.refused("bad")[0],
        }

    def add(self, chunk: Chunk) -> Chunk:
        prompts = chunk.prompts
        marks = [
            _READ | _CUT * p.cut | _SPECIAL * bool(p.special) | _SEVERAL * p.first_of_several for p in prompts
        ]
        self._marks[chunk.rows] = marks
        for mark in (_CUT, _SPECIAL, _SEVERAL):
            if not self._warned & mark and (found := np.flatnonzero(self._marks[chunk.rows] & mark)).size:
                self._warned |= mark
                first = found[chunk.rows[found].argmin()]
                self._warn(mark, self._source.rows.place(chunk.rows[first]), prompts[first].special)
        return chunk

    def _count(self, mark: int) -> int:
        return int(np.count_nonzero(self._marks & mark))

    def _warn(self, mark: int, place: str, special: str) -> None:
        what = {
            _CUT: f"were truncated to max_seq_length={self._source.limit}",
            _SPECIAL: f"spell out a special token such as {special}, which may pass for the real one",
            _SEVERAL: 'are lists of turns, and only the first turn is used (end field with ".0" to say so)',
        }[mark]
        read = self._count(_READ)
        among = f"{read:,} prompts" if read == len(self._source) else f"the {read:,} prompts read so far"
        warn(f"{self._count(mark):,} of {among} {what}. One is at {place}. See dataset.counts.")
