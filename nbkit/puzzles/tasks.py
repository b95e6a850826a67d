"""ARC tasks from JSON, in the shapes that public sets use."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nbkit.errors import DataError, check_choice, check_int, some, warn
from nbkit.files import StrPath, matching
from nbkit.progress import Progress
from nbkit.puzzles.grids import COLOURS, SIDE
from nbkit.text import read_json

ANY_SIZE = 1000  # for work that needs no canvas
_SHAPES = 'Expected {"train": [{"input": grid, "output": grid}, ...], "test": [...]}.'


class Pair(NamedTuple):
    """Two uint8 grids of colours 0 to 9. A test pair whose answer is not known has the output None."""

    input: np.ndarray
    output: np.ndarray | None


class Task(NamedTuple):
    train: list[Pair]
    test: list[Pair]


Tasks = Mapping[str, Task]
TaskSource = StrPath | Tasks


def load_tasks(path: StrPath, *, max_size: int = SIDE, on_bad_task: str = "error") -> dict[str, Task]:
    """Read a task, a list of pairs, a Kaggle challenges file, or a folder or glob of these.

    Kaggle's solutions file is read too if it lies beside the challenges. A bare list of pairs is a task
    with demos only. `on_bad_task="skip"` leaves out what is broken, with a warning.
    """
    check_int("max_size", max_size)
    check_choice("on_bad_task", on_bad_task, ("error", "skip"))
    skipped: list[DataError] = []

    def reject(error: DataError) -> None:
        if on_bad_task == "error":
            raise error from None
        skipped.append(error)

    tasks = read_tasks(path, max_size, reject)
    if not tasks:
        raise skipped[0]
    if skipped:
        warn(f"Skipped {len(skipped):,} bad task(s). The first is {skipped[0]}")
    return tasks


def as_tasks(source: TaskSource, max_size: int = SIDE) -> Tasks:
    if not isinstance(source, Mapping):
        return load_tasks(source, max_size=max_size)
    return {name: _task(task, f"task {name}", max_size) for name, task in source.items()}


def read_tasks(path: StrPath, max_size: int, reject: Callable[[DataError], None]) -> dict[str, Task]:
    """The good tasks under a path. Each bad file or task goes to `reject`."""
    files, good = task_files(path), []
    with Progress("reading tasks", " files", len(files)) as bar:
        for file in files:
            bar.update()
            try:
                entries = _entries(file)
            except DataError as error:
                reject(error)
                continue
            for name, (raw, answers) in entries.items():
                try:
                    good.append((name, _task(raw, f"{file}, task {name}", max_size, answers)))
                except DataError as error:
                    reject(error)
    return merge(good)


def task_files(path: StrPath) -> list[Path]:
    files = []
    for match in matching(path):
        if not match.is_dir():
            files.append(match)
            continue
        for file in sorted(match.rglob("*.[jJ][sS][oO][nN]")):
            hidden = any(part.startswith(".") for part in file.relative_to(match).parts)
            if not hidden and file.name != "sample_submission.json":
                files.append(file)
    answers = {_solutions_of(file) for file in files}
    if not files:
        raise DataError(f"{path}: there are no .json files here. Give ARC tasks, or a folder of arrays.")
    return [file for file in files if file not in answers]


def merge(named: Iterable[tuple[str, Task]]) -> dict[str, Task]:
    """Collect tasks by name. Of two with one name, a copy is dropped and another task is renamed."""
    tasks: dict[str, Task] = {}
    copies, renamed = [], []
    for name, task in named:
        if name not in tasks:
            tasks[name] = task
        elif _agree(tasks[name], task):
            copies.append(name)
            tasks[name] = max(tasks[name], task, key=lambda each: len(list(grids_of(each))))
        else:
            renamed.append(next(new for n in itertools.count(2) if (new := f"{name}~{n}") not in tasks))
            tasks[renamed[-1]] = task
    if copies:
        warn(f"{len(copies):,} task(s) occur more than once, and one copy of each is kept: {some(copies)}.")
    if renamed:
        warn(f"{len(renamed):,} task(s) have the id of a different task, and are now {some(renamed)}.")
    return tasks


def grids_of(task: Task) -> Iterator[np.ndarray]:
    return (grid for pair in task.train + task.test for grid in pair if grid is not None)


def parse_grid(raw: Any, where: str, max_size: int = SIDE) -> np.ndarray:
    if isinstance(raw, np.ndarray):
        raw = raw.tolist()
    if not isinstance(raw, list) or not all(isinstance(row, list) for row in raw):
        raise DataError(f"{where}: not a grid. Write a list of rows, each a list of colours.")
    widths = sorted(set(map(len, raw)))
    if len(widths) > 1:
        raise DataError(f"{where}: the grid is ragged, with rows of {some(widths)} cells. Make them equal.")
    if not any(widths):
        raise DataError(f"{where}: the grid is empty. It needs at least one cell.")
    if max(len(raw), widths[0]) > max_size:
        raise DataError(
            f"{where}: the grid is {len(raw)}×{widths[0]}, past the limit of {max_size} a side. "
            "Remove it, or raise the limit: max_size, img_size or --img-size."
        )
    cells = list(itertools.chain.from_iterable(raw))
    if not set(map(type, cells)) <= {int, float} or not set(cells) <= set(range(COLOURS)):
        bad = next(cell for cell in cells if type(cell) not in (int, float) or cell not in range(COLOURS))
        raise DataError(f"{where}: {repr(bad)[:20]} is not a colour. Use whole numbers from 0 to 9.")
    return np.array(cells, np.uint8).reshape(len(raw), -1)


def _entries(file: Path) -> dict[str, tuple[Any, Any]]:
    """Each task of a file as written, and its answers if another file holds them."""
    raw = read_json(file)
    if isinstance(raw, list) and raw and all(map(_is_task, raw)):
        return {f"{file.stem}-{number}": (task, None) for number, task in enumerate(raw, 1)}
    if isinstance(raw, list) or _is_task(raw):
        return {file.stem: (raw, None)}
    if not isinstance(raw, dict) or not any(_is_task(task) or _is_pairs(task) for task in raw.values()):
        hint = "Give the challenges file beside it." if "solutions" in file.name else _SHAPES
        raise DataError(f"{file}: this holds no ARC tasks. {hint}")
    solutions = _solutions_of(file)
    answers = read_json(solutions) if solutions and solutions.exists() else {}
    if not isinstance(answers, dict):
        raise DataError(f"{solutions}: expected each task's id with a list of its test outputs.")
    if answers and (missing := [name for name in raw if name not in answers]):
        warn(f"{solutions} has no answers for {len(missing):,} task(s): {some(missing)}.")
    return {name: (task, answers.get(name)) for name, task in raw.items()}


def _solutions_of(file: Path) -> Path | None:
    before, found, after = file.name.rpartition("challenges")
    return file.with_name(f"{before}solutions{after}") if found else None


def fields_of(raw: Any, where: str = "") -> dict[str, Any]:
    """An object's fields, whatever the case of their keys and the spaces around them."""
    if isinstance(raw, Task | Pair):
        return raw._asdict()
    if not isinstance(raw, Mapping):
        return {}
    fields = {str(key).strip().lower(): value for key, value in raw.items()}
    if where and len(fields) < len(raw):
        raise DataError(f"{where}: two of the keys {some(raw)} differ only in case or spaces. Keep one.")
    return fields


def _is_task(raw: Any) -> bool:
    return any(isinstance(fields_of(raw).get(role), list) for role in Task._fields)


def _is_pairs(raw: Any) -> bool:
    return isinstance(raw, list) and bool(raw) and "input" in fields_of(raw[0])


def _task(raw: Any, where: str, max_size: int, answers: Any = None) -> Task:
    fields = {"train": raw} if isinstance(raw, list) else fields_of(raw, where)
    if "train" not in fields or not (fields["train"] or fields.get("test")):
        raise DataError(f'{where}: there are no "train" pairs. {_SHAPES}')
    task = Task([], [])
    for role, pairs in zip(Task._fields, task, strict=True):
        written = fields.get(role, [])
        if not isinstance(written, list):
            raise DataError(f"{where}: {role!r} is not a list of pairs. {_SHAPES}")
        given = answers if role == "test" else None
        if given is not None and (not isinstance(given, list) or len(given) != len(written)):
            raise DataError(f"{where}: the solutions file must list {len(written)} test output(s) for it.")
        for index, raw_pair in enumerate(written):
            place = f"{where}, {role} pair {index}"
            pair = fields_of(raw_pair, place)
            output = pair.get("output") if given is None else given[index]
            if "input" not in pair or (output is None and role == "train"):
                raise DataError(f'{place}: a pair needs an "input" and an "output". {_SHAPES}')
            question = parse_grid(pair["input"], f"{place}, input", max_size)
            answer = None if output is None else parse_grid(output, f"{place}, output", max_size)
            pairs.append(Pair(question, answer))
    return task


def _agree(a: Task, b: Task) -> bool:
    """Whether two tasks are the same, but for answers that only one of them has."""
    if (len(a.train), len(a.test)) != (len(b.train), len(b.test)):
        return False
    grids = zip(itertools.chain(*a.train, *a.test), itertools.chain(*b.train, *b.test), strict=True)
    return all(x is None or y is None or np.array_equal(x, y) for x, y in grids)
