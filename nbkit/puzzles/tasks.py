"""ARC tasks from JSON, in the shapes that public sets use."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nbkit.core.errors import DataError, check_choice, check_int, counted, some, warn
from nbkit.core.files import StrPath
from nbkit.core.names import fold, fold_keys
from nbkit.core.progress import Progress
from nbkit.formats.text import read_json
from nbkit.puzzles.grids import COLOURS, SIDE
from nbkit.puzzles.layouts import solutions_of, task_files

ANY_SIZE = 1000  # for work that needs no canvas
_SHAPES = 'Expected {"train": [{"input": grid, "output": grid}, ...], "test": [...]}.'


class Pair(NamedTuple):
    """Two uint8 grids of colours 0 to 9. A test pair whose answer is not known has the output None."""

    input: np.ndarray
    output: np.ndarray | None


class Task(NamedTuple):
    """An ARC task. Each pair has an `input` and an `output`, which are uint8 grids of colours 0 to 9.

    Attributes:
        train: The demo pairs.
        test: The test pairs. One whose answer is not known has the output None.
    """

    train: list[Pair]
    test: list[Pair]


Tasks = Mapping[str, Task]
PathOrTasks = StrPath | Tasks


class _Entry(NamedTuple):
    """A task as a file has it."""

    name: str
    raw: Any
    answers: Any = None  # if another file holds them
    is_held_out: bool = False


def load_tasks(path: StrPath, *, max_size: int = SIDE, on_bad_task: str = "error") -> dict[str, Task]:
    """Read ARC tasks from JSON, and return them by id.

    Args:
        path: A task, a list of pairs, a Kaggle challenges file, arckit's file of splits, or a folder or
            glob of these. Kaggle's solutions file is read too if it lies beside the challenges. A bare
            list of pairs is a task with demos only.
        max_size: The longest side that a grid may have.
        on_bad_task: "error" stops at the first broken task or file. "skip" leaves it out, with a warning.
    """
    check_int("max_size", max_size)
    check_choice("on_bad_task", on_bad_task, ("error", "skip"))
    skipped: list[DataError] = []

    def reject(error: DataError) -> None:
        if on_bad_task == "error":
            raise error from None
        skipped.append(error)

    tasks = merge((entry.name, task) for entry, task in _read_tasks(path, max_size, reject))
    if not tasks:
        raise skipped[0]
    if skipped:
        warn(f"Skipped {counted(len(skipped), 'bad task')}. The first is {skipped[0]}")
    return tasks


def as_tasks(given: PathOrTasks, max_size: int = SIDE) -> Tasks:
    if not isinstance(given, Mapping):
        return load_tasks(given, max_size=max_size)
    if _is_pairs(fields_of(given).get("train")):
        raise DataError('This is one task, with no id. Give {"its id": task}.')
    return {str(name): _task(task, f"task {name}", max_size) for name, task in given.items()}


def read_splits(
    path: StrPath, max_size: int, reject: Callable[[DataError], None] | None = None
) -> tuple[dict[str, Task], dict[str, Task]]:
    """The tasks under a path: those to train on, and those that their own file holds out."""
    found = _read_tasks(path, max_size, reject or _refuse)
    training = merge((entry.name, task) for entry, task in found if not entry.is_held_out)
    return training, merge((entry.name, task) for entry, task in found if entry.is_held_out)


def _refuse(error: DataError) -> None:
    raise error from None


def _read_tasks(
    path: StrPath, max_size: int, reject: Callable[[DataError], None]
) -> list[tuple[_Entry, Task]]:
    """The good tasks under a path. Each bad file or task goes to `reject`."""
    files = task_files(path)
    good = []
    with Progress("reading tasks", " files", len(files)) as bar:
        for file in files:
            bar.update()
            try:
                entries = _entries(file)
            except DataError as error:
                reject(error)
                continue
            is_description = file.name == "metadata.json" and len(files) > 1  # as RE-ARC has
            if not entries and not is_description:
                hint = "Give the challenges file beside it." if "solutions" in file.name else _SHAPES
                reject(DataError(f"this holds no ARC tasks. {hint}", place=file))
            for entry in entries:
                try:
                    good.append(
                        (entry, _task(entry.raw, f"{file}, task {entry.name}", max_size, entry.answers))
                    )
                except DataError as error:
                    reject(error)
    return good


def merge(named: Iterable[tuple[str, Task]]) -> dict[str, Task]:
    """Collect tasks by name. Of two with one name, a copy is dropped and another task is renamed."""
    tasks: dict[str, Task] = {}
    copies, renamed = [], []
    for name, task in named:
        if name not in tasks:
            tasks[name] = task
            continue
        copy = fuller(tasks[name], task)
        if copy:
            copies.append(name)
            tasks[name] = copy
        else:
            candidates = (f"{name}~{number}" for number in itertools.count(2))
            new_name = next(each for each in candidates if each not in tasks)
            tasks[new_name] = task
            renamed.append(new_name)
    if copies:
        warn(f"Kept one copy of {counted(len(copies), 'task')} given more than once: {some(copies)}.")
    if renamed:
        warn(f"Renamed {counted(len(renamed), 'task')} with the id of a different task: {some(renamed)}.")
    return tasks


def grids_of(task: Task) -> Iterator[np.ndarray]:
    return (grid for pair in task.train + task.test for grid in pair if grid is not None)


def parse_grid(raw: Any, where: str, max_size: int = SIDE) -> np.ndarray:
    if isinstance(raw, np.ndarray):
        raw = raw.tolist()
    if not isinstance(raw, list) or not all(isinstance(row, list) for row in raw):
        raise DataError("not a grid. Write a list of rows, each a list of colours.", place=where)
    widths = sorted(set(map(len, raw)))
    if len(widths) > 1:
        raise DataError(
            f"the grid is ragged, with rows of {some(widths)} cells. Make them equal.", place=where
        )
    if not any(widths):
        raise DataError("the grid is empty. It needs at least one cell.", place=where)
    if max(len(raw), widths[0]) > max_size:
        raise DataError(
            f"the grid is {len(raw)}×{widths[0]}, past the limit of {max_size} a side. "
            "Remove it, or raise the limit: max_size, img_size or --img-size.",
            place=where,
        )
    cells = list(itertools.chain.from_iterable(raw))
    if not set(map(type, cells)) <= {int, float} or not set(cells) <= set(range(COLOURS)):
        bad = next(cell for cell in cells if type(cell) not in (int, float) or cell not in range(COLOURS))
        raise DataError(f"{repr(bad)[:20]} is not a colour. Use whole numbers from 0 to 9.", place=where)
    return np.array(cells, np.uint8).reshape(len(raw), -1)


def _entries(file: Path) -> list[_Entry]:
    raw = read_json(file)
    if isinstance(raw, list) and raw and all(map(_is_task, raw)):
        return [_Entry(f"{file.stem}-{number}", task) for number, task in enumerate(raw, 1)]
    if isinstance(raw, list) or _is_task(raw):
        return [_Entry(file.stem, raw)]
    if not _is_tasks_by_id(raw):
        return _entries_by_split(raw)
    solutions = solutions_of(file)
    answers = read_json(solutions) if solutions and solutions.exists() else {}
    if not isinstance(answers, dict):
        raise DataError("expected each task's id with a list of its test outputs.", place=solutions)
    missing = [name for name in raw if name not in answers]
    if answers and missing:
        warn(f"{solutions} has no answers for {counted(len(missing), 'task')}: {some(missing)}.")
    return [_Entry(name, task, answers.get(name)) for name, task in raw.items()]


def _entries_by_split(raw: Any) -> list[_Entry]:
    """arckit's {split: {id: task}}. Beside a training split, every other is held out."""
    splits = {split: tasks for split, tasks in fields_of(raw).items() if _is_tasks_by_id(tasks)}
    training = [split for split in splits if "train" in split] or list(splits)
    return [
        _Entry(name, task, is_held_out=split not in training)
        for split, tasks in splits.items()
        for name, task in tasks.items()
    ]


def fields_of(raw: Any, where: str = "") -> dict[str, Any]:
    """An object's fields under their folded keys. Without `where` this only probes, so keys may clash."""
    if isinstance(raw, Task | Pair):
        return raw._asdict()
    if not isinstance(raw, Mapping):
        return {}
    if where:
        return fold_keys(raw, where)
    return {fold(key): value for key, value in raw.items()}


def _is_task(raw: Any) -> bool:
    return any(isinstance(fields_of(raw).get(role), list) for role in Task._fields)


def _is_pairs(raw: Any) -> bool:
    return isinstance(raw, list) and bool(raw) and "input" in fields_of(raw[0])


def _is_tasks_by_id(raw: Any) -> bool:
    return isinstance(raw, dict) and any(_is_task(task) or _is_pairs(task) for task in raw.values())


def _task(raw: Any, where: str, max_size: int, answers: Any = None) -> Task:
    fields = {"train": raw} if isinstance(raw, list) else fields_of(raw, where)
    if "train" not in fields or not (fields["train"] or fields.get("test")):
        raise DataError(f'there are no "train" pairs. {_SHAPES}', place=where)
    task = Task([], [])
    for role, pairs in zip(Task._fields, task, strict=True):
        written = fields.get(role, [])
        if not isinstance(written, list):
            raise DataError(f"{role!r} is not a list of pairs. {_SHAPES}", place=where)
        given = answers if role == "test" else None
        if given is not None and (not isinstance(given, list) or len(given) != len(written)):
            raise DataError(
                f"the solutions file must list {counted(len(written), 'test output')} for it.", place=where
            )
        for index, raw_pair in enumerate(written):
            place = f"{where}, {role} pair {index}"
            pair = fields_of(raw_pair, place)
            output = pair.get("output") if given is None else given[index]
            if "input" not in pair or (output is None and role == "train"):
                raise DataError(f'a pair needs an "input" and an "output". {_SHAPES}', place=place)
            question = parse_grid(pair["input"], f"{place}, input", max_size)
            answer = None if output is None else parse_grid(output, f"{place}, output", max_size)
            pairs.append(Pair(question, answer))
    return task


def fuller(a: Task, b: Task) -> Task | None:
    """Of two copies of a task, the one with more answers. None, if they differ in anything else."""
    if (len(a.train), len(a.test)) != (len(b.train), len(b.test)):
        return None
    grids = zip(itertools.chain(*a.train, *a.test), itertools.chain(*b.train, *b.test), strict=True)
    if not all(x is None or y is None or np.array_equal(x, y) for x, y in grids):
        return None
    return max(a, b, key=lambda task: len(list(grids_of(task))))
