"""A model's outputs, from memory or from the files that it saved, as canvases of tokens."""

import math
import os
import pickle
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from nbkit.core.errors import DataError, some
from nbkit.core.files import StrPath, matching, reading
from nbkit.puzzles.grids import VOCABULARY, from_channels, square

Predictions = StrPath | Mapping[str, Any] | Iterable[Mapping[str, Any]]

# Our names, then those that TRM, HRM and a PuzzleBatch have for the same things.
_KEYS = {
    "inputs": ("inputs", "test_in"),
    "predictions": ("predictions", "preds", "logits"),
    "puzzle_id": ("puzzle_id", "puzzle_identifiers", "task_id"),
}
_HALTS = "q_halt_logits"
_ZIP, _PICKLE = b"PK", b"\x80"  # how files begin: torch.save and np.savez both write a zip
_HOW_TO_SAVE = "Save a dict of tensors with torch.save, or arrays of numbers with np.savez."
_ROWS_AT_ONCE = 1024  # a file's logits may not fit in memory as floats


class Rows(NamedTuple):
    inputs: np.ndarray  # canvases [B, side, side]
    outputs: np.ndarray
    ids: np.ndarray
    confidences: np.ndarray


def is_submission(run: object) -> bool:
    """As against predictions to vote on. A file is told by content, since TRM's end in the rank's number."""
    if not isinstance(run, str | os.PathLike):
        return isinstance(run, Mapping) and not any(key in run for key in _KEYS["inputs"])
    files = [path for path in matching(run) if not path.is_dir()]
    return not any(_first_bytes(file).startswith((_ZIP, _PICKLE)) for file in files)


def read_predictions(predictions: Predictions, length: int) -> Iterator[Rows]:
    """The rows of a batch, of many, or of the files that a glob names. A canvas has `length` cells."""
    if not isinstance(predictions, str | os.PathLike):
        yield from _read_batches(predictions, length)
        return
    paths = matching(predictions)
    if not paths:
        raise DataError("no file matches this. Check the path.", place=predictions)
    for path in paths:
        try:
            yield from _read_batches(_load(path), length)
        except DataError as error:
            raise DataError(error.problem, place=path) from None


def _first_bytes(path: Path) -> bytes:
    with reading(path) as file:
        return file.read(len(_ZIP))


def _load(path: Path) -> Any:
    """Tensors and arrays only: a pickle of anything else could run code."""
    if _first_bytes(path) != _ZIP:
        raise DataError(f"this is not a file of predictions that can be read safely. {_HOW_TO_SAVE}")
    try:
        with zipfile.ZipFile(path) as archive:
            is_npz = all(name.endswith(".npy") for name in archive.namelist())
        if is_npz:
            with np.load(path, allow_pickle=False) as arrays:
                return dict(arrays)
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # a damaged archive fails in many ways
        if isinstance(error, pickle.UnpicklingError) or "allow_pickle" in str(error):
            raise DataError(f"this holds Python objects, which could run code. {_HOW_TO_SAVE}") from None
        raise DataError(
            f"this is damaged, or is some other zip ({str(error)[:80]}). {_HOW_TO_SAVE}"
        ) from None


def _read_batches(batches: Any, length: int) -> Iterator[Rows]:
    is_several = isinstance(batches, Iterable) and not isinstance(batches, Mapping)
    for batch in batches if is_several else [batches]:
        inputs, outputs, ids = (_field(batch, keys) for keys in _KEYS.values())
        ids = _numpy(ids).ravel()
        halts = _numpy(batch[_HALTS]).ravel() if _HALTS in batch else np.zeros(ids.size)
        rows = {inputs.shape[:1], outputs.shape[:1], ids.shape, halts.shape}
        if len(rows) > 1 or ids.dtype.kind not in "iu":
            raise DataError(
                "A batch of predictions needs one whole-number id, input and prediction for each row. "
                f"This one has {ids.size:,} ids of type {ids.dtype}, inputs of shape {tuple(inputs.shape)} "
                f"and predictions of shape {tuple(outputs.shape)}."
            )
        confidences = np.tanh(halts / 2.0)  # ranks as the sigmoid does, and cannot overflow
        one_hot = inputs.ndim == 4
        for start in range(0, len(ids), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            asked, answered = (_canvases(_numpy(grids[part]), length, one_hot) for grids in (inputs, outputs))
            yield Rows(asked, answered, ids[part].astype(np.int64), confidences[part])


def _field(batch: object, keys: tuple[str, ...]) -> torch.Tensor | np.ndarray:
    """What a batch holds under the first of `keys` that it has."""
    if isinstance(batch, Mapping):
        for key in keys:
            if key in batch:
                return batch[key] if isinstance(batch[key], torch.Tensor) else np.asarray(batch[key])
    has = f"has {some(batch)}" if isinstance(batch, Mapping) else f"is a {type(batch).__name__}"
    raise DataError(f"A batch of predictions must be a mapping with {some(_KEYS)}. This one {has}.")


def _numpy(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        return (value.float() if value.is_floating_point() else value).numpy()  # NumPy has no bfloat16
    return np.asarray(value)


def _canvases(grids: np.ndarray, length: int, one_hot: bool) -> np.ndarray:
    """A shape that could count tokens or channels counts what the inputs do: channels if `one_hot`."""
    shape, canvas = grids.shape[1:], (math.isqrt(length),) * 2
    if shape == (length,):
        return square(grids)
    if shape == (length, VOCABULARY):
        return square(grids.argmax(axis=2))
    if shape == (VOCABULARY, length):
        return square(grids.argmax(axis=1))
    if shape == canvas:
        return from_channels(grids) if one_hot else grids
    if shape[1:] == canvas:
        classes = grids.argmax(axis=1)
        return classes if shape[0] == VOCABULARY and not one_hot else from_channels(classes)
    raise DataError(
        f"Grids of shape {grids.shape} cannot be read. Give tokens [B, {length}], logits "
        f"[B, {length}, {VOCABULARY}], or one-hot grids or their logits [B, 11, H, W]."
    )
