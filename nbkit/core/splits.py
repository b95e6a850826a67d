"""Noticing held-out files among training files, by the words that people name splits with."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from nbkit.core.errors import some
from nbkit.core.files import StrPath

_HELD_OUT = {"test", "val", "valid", "validation", "dev", "eval", "evaluation", "heldout", "holdout"}
_TRAINING = {"train", "training"}


def held_out_notice(files: Sequence[StrPath]) -> str | None:
    """What to say if a folder or a glob gave both held-out data files and others. None, if all is well."""
    if len(files) < 2:
        return None
    shared = os.path.commonpath([os.path.abspath(file) for file in files])
    names = [Path(os.path.relpath(file, shared)) for file in files]
    words = [set(re.findall(r"[a-z]+", name.as_posix().lower())) for name in names]
    # A word that all of them have, as in dev_train.bin and dev_val.bin, names the data set and no split.
    common = set.intersection(*words)
    own_words = [each - common for each in words]
    is_held_out = [bool(each & _HELD_OUT) and not each & _TRAINING for each in own_words]
    held_out = [name for name, held in zip(names, is_held_out, strict=True) if held]
    others = [name for name, held in zip(names, is_held_out, strict=True) if not held]
    if not held_out or not others:
        return None
    return (
        f"{shared} has files that are named as held out, and they are read with the rest: {some(held_out)}. "
        f"To leave them out, give {_advice(Path(shared), others, held_out)}."
    )


def _advice(shared: Path, others: list[Path], held_out: list[Path]) -> str:
    if len(others) == 1:
        return str(shared / others[0])
    for pattern in ("*train*", "*train*/*"):
        is_exact = all(name.match(pattern) for name in others)
        if is_exact and not any(name.match(pattern) for name in held_out):
            depth = len(others[0].parts) - len(Path(pattern).parts)
            return f"the glob {shared / '**' / pattern if depth else shared / pattern}"
    return "a folder or a glob that has only the others"
