"""Where ARC JSON lies in a folder, and which of it is for training."""

import os
from pathlib import Path

from nbkit.core.errors import DataError, some, warn
from nbkit.core.files import StrPath, is_visible, local_path, matching, walk
from nbkit.formats.records import RECORD_FILE


def task_files(path: StrPath) -> list[Path]:
    matches = matching(path)
    if not matches:
        raise DataError("no file or folder matches this. Check the path.", place=path)
    found = [file for match in matches for file in walk(_data_folder(match), _may_hold_tasks)]
    unread = {file for file in found if file.suffix.lower() != ".json"} - set(matches)
    files = [file for file in found if file not in unread]
    if not files:
        raise DataError("there are no .json files here. Give ARC tasks, or a folder of arrays.", place=path)
    if unread:
        names = sorted(file.name for file in unread)
        warn(f"{path}: only .json files are read as tasks, so these are passed over: {some(names)}.")
    answers = {solutions_of(file) for file in files}
    return [file for file in files if file not in answers]


def solutions_of(file: Path) -> Path | None:
    before, found, after = file.name.rpartition("challenges")
    return file.with_name(f"{before}solutions{after}") if found else None


def halves(path: StrPath) -> tuple[list[Path], list[Path]] | None:
    """The training and the evaluation tasks of ARC's own folder, a clone's root or Kaggle's folder."""
    return _halves(_data_folder(local_path(path)))


def _data_folder(path: Path) -> Path:
    is_clone = _halves(path / "data") and not _halves(path)
    return path / "data" if is_clone else path


def _halves(folder: Path) -> tuple[list[Path], list[Path]] | None:
    """Each is the folder of its name, as in ARC, and the challenges files that bear it, as on Kaggle."""
    if not os.path.isdir(folder):
        return None
    training, evaluation = (
        sorted([*folder.glob(name), *folder.glob(f"*{name}*challenges.json")])
        for name in ("training", "evaluation")
    )
    return (training, evaluation) if training and evaluation else None


def _may_hold_tasks(entry: Path) -> bool:
    if not is_visible(entry):
        return False
    if not os.path.isdir(entry):
        return bool(RECORD_FILE.fullmatch(entry.name)) and entry.name != "sample_submission.json"
    is_build = any(entry.glob("*/*__inputs.npy"))  # its JSON describes the arrays
    return not is_build
