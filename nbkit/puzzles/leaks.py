"""Finding the same pair in two tasks, and so the training tasks that give away a held-out test.

Two pairs are the same if a symmetry and an exchange of colours turn one into the other. A pair's key is the
least of its eight forms, so equal keys are a match. Keys are the cost, and a search for leaks keys a
training pair only if its input has the colour counts of a held-out test's.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from nbkit.core.errors import Progress
from nbkit.puzzles.grids import BLACK, COLOURS, SYMMETRIES, VOCABULARY, turn
from nbkit.puzzles.tasks import Pair, Task, Tasks, answered, without_stand_ins

_CHANCE_CELLS = 25  # unrelated tasks do have inputs this small in common


class Match(NamedTuple):
    left: str
    right: str
    kind: str  # "task" or "pair"
    pairs: list[tuple[Pair, Pair]]


class HeldOutTests:
    """The tests that training must not see. One with no answer is known by its input alone."""

    def __init__(self, tasks: Iterable[tuple[str, Task]]) -> None:
        self._counts: set[bytes] = set()
        self._by_key: dict[bytes, list[tuple[str, Task, Pair]]] = defaultdict(list)
        for name, task in tasks:
            for test in without_stand_ins(task).test:
                self._counts.add(_colour_counts(test.input))
                self._by_key[_key(test)].append((name, task, test))

    def __bool__(self) -> bool:
        return bool(self._counts)

    def suspects(self, inputs: np.ndarray) -> list[bool]:
        """For canvases of tokens, whether each has the colour counts of a test's input."""
        counts = [(inputs == token).sum(axis=(1, 2), dtype=np.uint32) for token in range(BLACK, VOCABULARY)]
        ordered = np.sort(np.stack(counts, axis=1).astype(np.int64))
        return [row.tobytes() in self._counts for row in ordered]

    def given_away(self, pairs: list[Pair]) -> dict[int, str]:
        """Which of one task's training pairs answer a test, each with the name of the test's task."""
        found, keys = {}, set[bytes]()
        for at, pair in enumerate(pairs):
            if _colour_counts(pair.input) not in self._counts:
                continue
            like = (test for form in _with_and_without_answer(pair) for test in self._by_key.get(form, ()))
            for name, owner, test in like:
                keys = keys or set(_keyed(pairs))
                # A task's demos are meant to be trained on, even if one of them is its test in other colours.
                are_its_demos = len(pairs) == len(owner.train) and keys == set(_keyed(owner.train))
                may_be_chance = test.output is None and _is_plain(test.input)
                if not are_its_demos and not (may_be_chance and keys.isdisjoint(_keyed(answered(owner)))):
                    found[at] = name
                    break
        return found


def matches(a: Tasks, b: Tasks | None = None) -> list[Match]:
    """The tasks of `a` and `b` that share a pair. Without `b`, those of `a` that share one."""
    lefts = _all_keyed(a)
    rights = lefts if b is None else _all_keyed(b)
    holders = defaultdict(list)
    for name, keyed in rights.items():
        for key in keyed:
            holders[key].append(name)
    found = []
    for left, keyed in lefts.items():
        for right in dict.fromkeys(name for key in keyed for name in holders.get(key, ())):
            if b is None and right <= left:
                continue
            shared = [(pair, rights[right][key]) for key, pair in keyed.items() if key in rights[right]]
            # A test with no answer cannot be compared, so it stands for any one pair of the other task.
            mine, theirs = a[left], (b or a)[right]
            whole = (
                len(mine.train + mine.test) == len(theirs.train + theirs.test)
                and len(keyed) - len(shared) <= sum(test.output is None for test in theirs.test)
                and len(rights[right]) - len(shared) <= sum(test.output is None for test in mine.test)
            )
            found.append(Match(left, right, "task" if whole else "pair", shared))
    return found


def share_a_pair(task: Task, other: Task) -> bool:
    keys = {key for pair in answered(task) for key in _with_and_without_answer(pair)}
    return any(_key(pair) in keys for pair in other.train + other.test)


def upright(pair: Pair) -> int:
    """The symmetry that turns a pair as every pair that matches it is turned."""
    forms = _forms(pair)
    return forms.index(min(forms))


def _is_plain(grid: np.ndarray) -> bool:
    return grid.size <= _CHANCE_CELLS or grid.min() == grid.max()


def _colour_counts(grid: np.ndarray) -> bytes:
    """Sorted, so that no disguise changes them."""
    return np.sort(np.bincount(grid.ravel(), minlength=COLOURS).astype(np.int64)).tobytes()


def _all_keyed(tasks: Tasks) -> dict[str, dict[bytes, Pair]]:
    keyed = {}
    with Progress("comparing", " tasks", len(tasks)) as bar:
        for name, task in tasks.items():
            keyed[name] = _keyed(answered(task))
            bar.update()
    return keyed


def _keyed(pairs: list[Pair]) -> dict[bytes, Pair]:
    return {_key(pair): pair for pair in pairs}


def _with_and_without_answer(pair: Pair) -> tuple[bytes, bytes]:
    return _key(pair), _key(Pair(pair.input, None))


def _key(pair: Pair) -> bytes:
    return min(_forms(pair))


def _forms(pair: Pair) -> list[bytes]:
    """Under each symmetry, the shapes and the cells, with colours numbered as they appear."""
    forms = []
    for symmetry in range(len(SYMMETRIES)):
        turned = [turn(np.asarray(grid, np.uint8), symmetry) for grid in pair if grid is not None]
        cells = b"".join(grid.tobytes() for grid in turned)
        order = bytes(sorted((colour for colour in range(COLOURS) if colour in cells), key=cells.find))
        renumbered = cells.translate(bytes.maketrans(order, bytes(range(len(order)))))
        forms.append(repr([grid.shape for grid in turned]).encode() + renumbered)
    return forms
