"""Parting training tasks from held-out ones, and keeping held-out answers out of training."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from nbkit.core.errors import counted, some, warn
from nbkit.core.files import held_out_notice
from nbkit.puzzles.layouts import halves, task_files
from nbkit.puzzles.matching import leaks, share_a_pair
from nbkit.puzzles.tasks import PathOrTasks, Task, Tasks, as_tasks, fuller, merge, read_splits

_Named = list[tuple[str, Task]]


def divide(path: PathOrTasks) -> tuple[Sequence[PathOrTasks], Sequence[PathOrTasks]]:
    """What to train on and what to hold out."""
    both = None if isinstance(path, Mapping) else halves(path)
    return both or ([path], [])


def gather(
    paths: Sequence[PathOrTasks], held_out_paths: Sequence[PathOrTasks], side: int, drop_leaks: bool
) -> tuple[dict[str, Task], dict[str, Task]]:
    """All the tasks, and those of them that are held out."""
    training, held_out = _read(paths, held_out_paths, side)
    if drop_leaks and not held_out:
        raise ValueError("drop_leaks needs held-out tasks: name them with held_out or --held-out")
    others = _without_held_out(training, held_out)
    tasks = merge([*held_out.items(), *others])
    found = leaks(((name, task) for name, task in tasks.items() if name not in held_out), held_out)
    leaking = {name for name, _ in found}
    if found and drop_leaks:
        left_out = counted(len(leaking), "training task that gives", "training tasks that give")
        warn(f"Left out {left_out} away a held-out test: {describe_leaks(found)}.")
        tasks = {name: task for name, task in tasks.items() if name not in leaking}
    elif found:
        tasks_give = counted(len(leaking), "training task gives", "training tasks give")
        warn(
            f"{tasks_give} away a held-out test: {describe_leaks(found)}. "
            "To train without such tasks, give the loader drop_leaks=True, or build with --drop-leaks."
        )
    _check_demos(held_out)
    return tasks, held_out


def describe_leaks(found: Iterable[tuple[str, str]]) -> str:
    return some(f"{name} (of {owner})" for name, owner in found)


def _read(
    paths: Sequence[PathOrTasks], held_out_paths: Sequence[PathOrTasks], side: int
) -> tuple[_Named, dict[str, Task]]:
    trained: list[PathOrTasks] = []
    tested = list(held_out_paths)
    for training_half, evaluation_half in map(divide, paths):
        trained += training_half
        tested += evaluation_half
    held_out = [item for path in tested for item in as_tasks(path, side).items()]
    training: _Named = []
    for path in trained:
        if isinstance(path, Mapping):
            training += as_tasks(path, side).items()
            continue
        own_training, own_held_out = read_splits(path, side)
        training += own_training.items()
        held_out += own_held_out.items()
        _notice_held_out_files(task_files(path), tested)
    return training, merge(held_out)


def _notice_held_out_files(files: list[Path], held_out_paths: Sequence[PathOrTasks]) -> None:
    if not held_out_notice(files):
        return
    on_disk = [path for path in held_out_paths if not isinstance(path, Mapping)]
    held_out = {file.resolve() for path in on_disk for file in task_files(path)}
    notice = held_out_notice([file for file in files if file.resolve() not in held_out])
    if notice:
        warn(notice)


def _without_held_out(training: _Named, held_out: dict[str, Task]) -> _Named:
    """A task with a held-out task's id and one of its pairs is that task, and may lend it answers.

    ARC-AGI-2 trains on most of ARC-AGI-1's evaluation tasks, with their pairs in another order.
    """
    others, same = [], []
    for name, task in training:
        own_id = name if name in held_out else re.sub(r"~\d+$", "", name)  # as it was before `merge`
        namesake = held_out.get(own_id)
        copy = fuller(namesake, task) if namesake else None
        if namesake and (copy or share_a_pair(task, namesake)):
            held_out[own_id] = copy or namesake
            same.append(own_id)
        else:
            others.append((name, task))
    if same:
        names = list(dict.fromkeys(same))
        tasks_are = counted(len(names), "held-out task is", "held-out tasks are")
        warn(f"{tasks_are} among the training tasks too. Only the held-out copy is kept: {some(names)}.")
    return others


def _check_demos(held_out: Tasks) -> None:
    """Held-out tasks' demos are trained on too."""
    demos = ((name, Task(task.train, [])) for name, task in held_out.items())
    found = leaks(demos, held_out)
    if found:
        warn(
            "Demos are trained on, and those of these held-out tasks give away another's test: "
            f"{describe_leaks(found)}. Hold out only one of each two."
        )
