"""Finding the same pair in two tasks: under any symmetry and exchange of colours, in any order and role.

A pair's key is the least of its eight forms, so equal keys are a match. Keys are the cost, and a search
for leaks makes them only for tasks with an input that has the colour counts of a held-out test's.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from nbkit.core.progress import Progress
from nbkit.puzzles.grids import COLOURS, SYMMETRIES, turn
from nbkit.puzzles.tasks import Pair, Task, Tasks

_CHANCE_CELLS = 25  # unrelated tasks do have inputs this small in common


class Match(NamedTuple):
    left: str
    right: str
    kind: str  # "task" or "pair"
    pairs: list[tuple[Pair, Pair]]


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
                and len(keyed) - len(shared) <= _unanswered(theirs)
                and len(rights[right]) - len(shared) <= _unanswered(mine)
            )
            found.append(Match(left, right, "task" if whole else "pair", shared))
    return found


def share_a_pair(a: Task, b: Task) -> bool:
    return any(_is_same(mine, theirs) for mine in _answered(a) for theirs in b.train + b.test)


def leaks(training: Iterable[tuple[str, Task]], held_out: Tasks) -> list[tuple[str, str]]:
    """Each training task that gives away the answer to a test, and the held-out task whose test it is."""
    tests = defaultdict(list)
    for name, task in held_out.items():
        for test in task.test:
            tests[_census(test.input)].append((name, test))
    found = []
    for name, task in training:
        for pair in _answered(task):
            for owner, test in tests.get(_census(pair.input), ()):
                if _is_same(pair, test) and _gives_away(task, held_out[owner], test):
                    found.append((name, owner))
    return list(dict.fromkeys(found))


def upright(pair: Pair) -> int:
    """The symmetry that turns a pair as every pair that matches it is turned."""
    forms = _forms(pair.input, np.asarray(pair.output))
    return forms.index(min(forms))


def _is_same(pair: Pair, other: Pair) -> bool:
    """Where the other's answer is not known, its input is all there is to go by."""
    if _census(pair.input) != _census(other.input):
        return False
    if other.output is None:
        return _key(pair.input) == _key(other.input)
    return _key(pair.input, np.asarray(pair.output)) == _key(other.input, other.output)


def _gives_away(task: Task, owner: Task, test: Pair) -> bool:
    """Whether it is a leak that `task` has a pair like `test`."""
    keys = _keyed(task).keys()
    # The demos are meant to be trained on, even if one of them is the test in other colours.
    if len(_answered(task)) == len(owner.train) and keys == _keyed(Task(owner.train, [])).keys():
        return False
    may_be_chance = test.output is None and _is_plain(test.input)
    return not may_be_chance or bool(keys & _keyed(owner).keys())


def _is_plain(grid: np.ndarray) -> bool:
    return grid.size <= _CHANCE_CELLS or grid.min() == grid.max()


def _answered(task: Task) -> list[Pair]:
    return [pair for pair in task.train + task.test if pair.output is not None]


def _unanswered(task: Task) -> int:
    return sum(pair.output is None for pair in task.test)


def _census(grid: np.ndarray) -> tuple[int, ...]:
    """The shorter side and the colours' counts, which no disguise changes."""
    counts = np.bincount(grid.ravel(), minlength=COLOURS)
    return min(grid.shape), *sorted(counts.tolist())


def _all_keyed(tasks: Tasks) -> dict[str, dict[bytes, Pair]]:
    keyed = {}
    with Progress("comparing", " tasks", len(tasks)) as bar:
        for name, task in tasks.items():
            keyed[name] = _keyed(task)
            bar.update()
    return keyed


def _keyed(task: Task) -> dict[bytes, Pair]:
    return {_key(pair.input, np.asarray(pair.output)): pair for pair in _answered(task)}


def _key(*grids: np.ndarray) -> bytes:
    return min(_forms(*grids))


def _forms(*grids: np.ndarray) -> list[bytes]:
    """Under each symmetry, the shapes and the cells, with colours numbered as they appear."""
    forms = []
    for symmetry in range(len(SYMMETRIES)):
        turned = [turn(np.asarray(grid, np.uint8), symmetry) for grid in grids]
        cells = b"".join(grid.tobytes() for grid in turned)
        order = bytes(sorted((colour for colour in range(COLOURS) if colour in cells), key=cells.find))
        renumbered = cells.translate(bytes.maketrans(order, bytes(range(len(order)))))
        forms.append(repr([grid.shape for grid in turned]).encode() + renumbered)
    return forms
