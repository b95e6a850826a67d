"""ARC tasks from JSON: where they lie, the shapes that public sets use, and which are held out."""

import contextlib
import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nbkit.core.errors import DataError, Progress, check_choice, check_int, counted, some, warn
from nbkit.core.files import StrPath, find_files, held_out_among, is_visible, local_path
from nbkit.formats.records import PACKED, RECORD_FILE, Records
from nbkit.formats.text import fold, fold_keys, read_json
from nbkit.puzzles.grids import COLOURS, SIDE

ANY_SIZE = 1000  # for work that needs no canvas
_SHAPES = 'Expected {"train": [{"input": grid, "output": grid}, ...], "test": [...]}.'
_ENDING = re.compile(rf"\.\w+{PACKED}$", re.IGNORECASE)
_ROWS_FILE = re.compile(rf".*\.(jsonl|ndjson|parquet){PACKED}", re.IGNORECASE)


class Pair(NamedTuple):
    """Two uint8 grids of colours 0 to 9. A test pair whose answer is not known has the output None."""

    input: np.ndarray
    output: np.ndarray | None


class Task(NamedTuple):
    """An ARC task: its demo pairs in `train`, and the pairs to be solved in `test`."""

    train: list[Pair]
    test: list[Pair]


TRAINING, HELD_OUT, LEFT_OUT = range(3)  # what a task is for, by where it lies


class LoadedTasks(dict[str, Task]):
    """Tasks by id, which remember what each is for."""

    roles: Mapping[str, int]


Tasks = Mapping[str, Task]
PathOrTasks = StrPath | Tasks


def load_tasks(path: StrPath, *, max_size: int = SIDE, on_bad_task: str = "error") -> dict[str, Task]:
    """Read ARC tasks, and return them by id. A loader splits the result as it would the path.

        tasks = load_tasks("arc/training")
        tasks["007bbfb7"].train[0].input

    Args:
        path: A task, a list of tasks, a task a line, a Kaggle challenges file, arckit's file of splits, or
            a folder or glob of these. Kaggle's solutions file is read too if it lies beside the challenges.
            A bare list of pairs is a task with demos only.
        max_size: The longest side that a grid may have.
        on_bad_task: "error" stops at the first broken task or file. "skip" leaves it out, with a warning.
    """
    check_int("max_size", max_size)
    skipping = check_choice("on_bad_task", on_bad_task, ("error", "skip")) == "skip"
    skipped: list[DataError] = []
    found = _read(_files(path, whole=True), max_size, skipped if skipping else None)
    if not found:
        raise skipped[0]
    if skipped:
        warn(f"Skipped {counted(len(skipped), 'bad task')}. The first is {skipped[0]}")
    tasks = LoadedTasks(merge((name, task) for name, task, _ in found))
    guarded = defaultdict(list)
    for name, task, role in found:
        if role != TRAINING:
            guarded[own_id(name)].append((task, role))
    tasks.roles = {
        name: role for name in tasks for copy, role in guarded[own_id(name)] if fuller(tasks[name], copy)
    }
    return tasks


def divide(
    given: PathOrTasks, max_size: int, skipped: list[DataError] | None = None, as_in: str | None = None
) -> list[dict[str, Task]]:
    """The tasks of each role. A bad one is an error, or goes to `skipped`. `as_in` is an earlier release."""
    if not isinstance(given, Mapping):
        found = _read(_files(given, as_in=as_in), max_size, skipped)
    elif _is_pairs(fields_of(given).get("train")):
        raise DataError('This is one task, with no id. Give {"its id": task}.')
    else:
        roles = given.roles if isinstance(given, LoadedTasks) and not as_in else {}
        found = [(str(key), _task(given[key], f"task {key}", max_size), roles.get(key, 0)) for key in given]
    return [merge((name, task) for name, task, role in found if role == each) for each in range(3)]


def as_tasks(given: PathOrTasks, max_size: int) -> Tasks:
    """All the tasks, whatever they are for."""
    if isinstance(given, Mapping):
        return divide(dict(given), max_size)[TRAINING]
    return load_tasks(given, max_size=max_size)


def merge(named: Iterable[tuple[str, Task]]) -> dict[str, Task]:
    """Collect tasks by name. Of two with one name, a copy is dropped and another task is renamed."""
    tasks: dict[str, Task] = {}
    namesakes: Counter[str] = Counter()
    renamed = []
    for name, task in named:
        copy = fuller(tasks[name], task) if name in tasks else task
        free = name
        while not copy and free in tasks:
            namesakes[name] += 1
            free = f"{name}~{namesakes[name] + 1}"
        tasks[free] = copy or task
        if free != name:
            renamed.append(free)
    if renamed:
        warn(f"Renamed {counted(len(renamed), 'task')} with the id of a different task: {some(renamed)}.")
    return tasks


def own_id(name: str) -> str:
    """As it was before `merge`."""
    return re.sub(r"~\d+$", "", name)


def fuller(a: Task, b: Task) -> Task | None:
    """Of two copies of a task, the one with more answers. None, if they differ in anything else."""
    if (len(a.train), len(a.test)) != (len(b.train), len(b.test)):
        return None
    grids = zip(itertools.chain(*a.train, *a.test), itertools.chain(*b.train, *b.test), strict=True)
    if not all(x is None or y is None or np.array_equal(x, y) for x, y in grids):
        return None
    return max(a, b, key=lambda task: len(answered(task)))


def answered(task: Task) -> list[Pair]:
    return [pair for pair in task.train + task.test if pair.output is not None]


def without_stand_ins(task: Task) -> Task:
    """TRM's builder writes one black cell for an answer that it lacks, and so does test_puzzles.json.

    A few tasks do have that answer, and then a demo's output is a single cell too.
    """
    if not task.train or any(np.asarray(demo.output).size == 1 for demo in task.train):
        return task
    is_black_cell = [np.asarray(test.output).tolist() == [[0]] for test in task.test]
    return Task(task.train, [Pair(test.input, None) for test in task.test]) if all(is_black_cell) else task


def halves(path: StrPath, within: Iterable[str] = ("", "data")) -> tuple[list[Path], list[Path]] | None:
    """The training and the evaluation tasks of ARC's own folder, a clone's root or Kaggle's folder."""
    for folder in filter(os.path.isdir, map(local_path(path).joinpath, within)):
        training, evaluation = (
            sorted([*folder.glob(name), *folder.glob(f"*{name}*challenges.json")], key=Path.as_posix)
            for name in ("training", "evaluation")
        )
        if training and evaluation:
            return training, evaluation
    return None


def _files(path: StrPath, whole: bool = False, as_in: str | None = None) -> dict[Path, int]:
    """A path's files of tasks, each with its role.

    Unless `whole`, ARC's halves are read alone, as Kaggle's test file beside them copies training tasks.
    """

    def may_hold_tasks(entry: Path) -> bool:
        if os.path.isdir(entry):  # a build's JSON describes it
            return is_visible(entry) and not any(entry.glob("*/*__inputs.npy"))
        is_data = entry.suffix.lower() == ".json" if as_in else RECORD_FILE.fullmatch(entry.name)
        return is_visible(entry) and bool(is_data) and entry.name != "sample_submission.json"

    def below(*parts: StrPath) -> list[Path]:
        files = [file for part in parts for file in find_files(part, may_hold_tasks)]
        answers = set(map(_solutions_of, files))
        return [file for file in files if file not in answers]

    if both := halves(path, [""]) if as_in == "0.1" else halves(path):
        training, evaluation = both
        files = below(training[0].parent) if whole else below(*training, *evaluation)
        roles = dict.fromkeys(below(*evaluation), HELD_OUT)
    else:
        files = below(path)
        roles = dict.fromkeys([] if as_in else held_out_among(files), LEFT_OUT)
    if not files:
        raise DataError("there are no .json files here. Give the path of ARC tasks or arrays.", place=path)
    return dict.fromkeys(files, TRAINING) | roles


def _solutions_of(file: Path) -> Path | None:
    before, found, after = file.name.rpartition("challenges")
    return file.with_name(f"{before}solutions{after}") if found else None


def _read(
    files: dict[Path, int], max_size: int, skipped: list[DataError] | None
) -> list[tuple[str, Task, int]]:
    @contextlib.contextmanager
    def skipping() -> Iterator[None]:
        try:
            yield
        except DataError as error:
            if skipped is None:
                raise
            skipped.append(error)

    found = []
    with Progress("reading tasks", " files", len(files)) as bar:
        for file, role in files.items():
            with skipping():
                entries, answers = _entries(file, skipped), _answers(file)
                is_description = file.name == "metadata.json" and len(files) > 1  # as RE-ARC has
                if not entries and not is_description:
                    hint = "Give the challenges file beside it." if "solutions" in file.name else _SHAPES
                    raise DataError(f"this holds no ARC tasks. {hint}", place=file)
                for name, raw, is_held_out in entries:
                    with skipping():
                        task = _task(raw, f"{file}, task {name}", max_size, answers.get(name))
                        found.append((name, task, HELD_OUT if is_held_out else role))
            bar.update()
    return found


def _answers(file: Path) -> dict[str, Any]:
    solutions = _solutions_of(file)
    answers = read_json(solutions) if solutions and solutions.exists() else {}
    if not isinstance(answers, dict):
        raise DataError("expected each task's id with a list of its test outputs.", place=solutions)
    return answers


def _entries(file: Path, skipped: list[DataError] | None) -> list[tuple[str, Any, bool]]:
    """Each task's id and JSON, and whether the file holds it out."""
    stem, by_row = _ENDING.sub("", file.name), bool(_ROWS_FILE.fullmatch(file.name))
    try:
        raw: Any = None if by_row else read_json(file)
    except DataError as error:
        if "Extra data" not in error.problem:
            raise
        by_row = True  # `datasets` calls such a file .json too
    if by_row:
        records = Records(file, "skip")  # its own error would advise an argument that no one here takes
        raw = [row.value for row in records.read()]
        if skipped is not None:
            skipped += [DataError(records.first_skipped)] * records.skipped
        elif records.skipped:
            raise DataError(records.first_skipped)
    if isinstance(raw, list) and any(map(_is_task, raw)):
        ids = [_id_of(task) if by_row else None for task in raw]  # saved states pin the names of a list's
        return [(name or f"{stem}-{at + 1}", raw[at], False) for at, name in enumerate(ids)]
    if by_row and raw and all(map(_is_tasks_by_id, raw)):
        return [(name, task, False) for row in raw for name, task in row.items()]
    if isinstance(raw, list) or _is_task(raw):
        return [(stem, raw, False)]
    if _is_tasks_by_id(raw):
        return [(name, task, False) for name, task in raw.items()]
    # arckit's {split: {id: task}}. Beside a training split, every other is held out.
    splits = {split: tasks for split, tasks in fields_of(raw).items() if _is_tasks_by_id(tasks)}
    training = [split for split in splits if "train" in split] or list(splits)
    return [(name, task, split not in training) for split in splits for name, task in splits[split].items()]


def _id_of(task: Any) -> str | None:
    ids = map(fields_of(task).get, ("id", "task_id", "name"))
    return next((str(each) for each in ids if each is not None), None)


def fields_of(raw: Any, where: str = "") -> dict[str, Any]:
    """An object's fields under their folded keys. Without `where` this only probes, so keys may clash."""
    if isinstance(raw, Task | Pair):
        return raw._asdict()
    if not isinstance(raw, Mapping):
        return {}
    return fold_keys(raw, where) if where else {fold(key): value for key, value in raw.items()}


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
            raise DataError(f"the solutions file must list {len(written)} outputs for it.", place=where)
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


def parse_grid(raw: Any, where: str, max_size: int = SIDE) -> np.ndarray:
    if isinstance(raw, np.ndarray):
        raw = raw.tolist()
    if not isinstance(raw, list) or not all(isinstance(row, list) for row in raw):
        raise DataError("not a grid. Write a list of rows, each a list of colours.", place=where)
    widths = sorted(set(map(len, raw)))
    if len(widths) != 1 or not widths[0]:
        raise DataError("the grid is ragged or empty. Give it rows of one length.", place=where)
    if max(len(raw), widths[0]) > max_size:
        raise DataError(
            f"the grid is {len(raw)}×{widths[0]}, past the limit of {max_size} a side. "
            "Remove it, or raise the limit: img_size, or max_size for load_tasks.",
            place=where,
        )
    cells = list(itertools.chain.from_iterable(raw))
    if not set(map(type, cells)) <= {int, float} or not set(cells) <= set(range(COLOURS)):
        bad = next(cell for cell in cells if type(cell) not in (int, float) or cell not in range(COLOURS))
        raise DataError(f"{repr(bad)[:20]} is not a colour. Use whole numbers from 0 to 9.", place=where)
    return np.array(cells, np.uint8).reshape(len(raw), -1)
