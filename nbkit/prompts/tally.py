"""Counting what can only be known once a prompt has been read."""

from collections.abc import Sequence

import numpy as np

from nbkit.core.errors import warn
from nbkit.prompts.render import Prompt
from nbkit.prompts.rows import Rows

_READ, _CUT, _SPECIAL, _SEVERAL = 1, 2, 4, 8


class Tally:
    """A byte a row, so that a prompt counts once however often it is read. Each kind warns once."""

    def __init__(self, rows: Rows, limit: int) -> None:
        self._rows = rows
        self._limit = limit
        self._marks = np.zeros(len(rows), np.uint8)
        self._warned: set[int] = set()

    def counts(self) -> dict[str, int]:
        return {
            "read": self._count(_READ),
            "truncated": self._count(_CUT),
            "special_text": self._count(_SPECIAL),
        }

    def add(self, rows: np.ndarray, prompts: Sequence[Prompt]) -> None:
        self._marks[rows] = [
            _READ
            | (_CUT if prompt.cut else 0)
            | (_SPECIAL if prompt.special else 0)
            | (_SEVERAL if prompt.first_of_several else 0)
            for prompt in prompts
        ]
        for mark in (_CUT, _SPECIAL, _SEVERAL):
            if mark in self._warned:
                continue
            marked = np.flatnonzero(self._marks[rows] & mark)
            if marked.size:
                self._warned.add(mark)
                first = marked[rows[marked].argmin()]
                self._warn(mark, self._rows.place(rows[first]), prompts[first].special)

    def _count(self, mark: int) -> int:
        return int(np.count_nonzero(self._marks & mark))

    def _warn(self, mark: int, place: str, special: str) -> None:
        what = {
            _CUT: f"were truncated to max_seq_length={self._limit}",
            _SPECIAL: f"spell out a special token such as {special}, which may pass for the real one",
            _SEVERAL: 'are lists of turns, and only the first turn is used (end field with ".0" to say so)',
        }[mark]
        read = self._count(_READ)
        among = f"{read:,} prompts" if read == len(self._rows) else f"the {read:,} prompts read so far"
        warn(f"{self._count(mark):,} of {among} {what}. One is at {place}. See dataset.counts.")
