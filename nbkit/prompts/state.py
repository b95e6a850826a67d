"""A schedule as plain JSON. It takes at most 2.7 bits a prompt, however many changes made it."""

import base64
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from nbkit.core.errors import DataError
from nbkit.prompts.sampler import Sampler
from nbkit.prompts.schedule import Schedule, count
from nbkit.prompts.weighted import WeightedSchedule
from nbkit.prompts.weights import Groups

STATE_FORMAT = 2  # format 1 has no schedule, and is still written by a loader that needs none


def schedule_state(schedule: Schedule) -> dict[str, Any]:
    if isinstance(schedule, WeightedSchedule):
        pending, weights, due = schedule.pending, schedule.weights.tolist(), schedule.due.tolist()
    else:  # in the epoch's own order, what was drawn is one run, which compresses to nearly nothing
        pending, weights, due = schedule.pending[schedule.order(schedule.epoch)], None, None
    return {
        "epoch": schedule.epoch,
        "step": schedule.step,
        "left": schedule.left,
        "included": _packed(schedule.included),
        "pending": _packed(pending),
        "weights": weights,
        "due": due,
    }


def load_schedule(state: Mapping[str, Any], sampler: Sampler, groups: Groups) -> Schedule:
    try:
        schedule = _read(state["schedule"], sampler, groups)
        start = schedule.epoch, schedule.step
        is_reached = start <= (state["epoch"], state["position"]) or start == (state["epoch"] + 1, 0)
        if _is_sound(schedule) and is_reached:
            return schedule
    except (KeyError, TypeError, ValueError, zlib.error):
        pass
    raise DataError("This state's record of excluded prompts and weights is damaged. Use an earlier one.")


def _read(saved: Mapping[str, Any], sampler: Sampler, groups: Groups) -> Schedule:
    included, pending = (_unpacked(saved[name], sampler.total) for name in ("included", "pending"))
    common = sampler, saved["epoch"], saved["step"], saved["left"], included, pending
    if saved["weights"] is not None:
        weights, due = np.array([saved["weights"], saved["due"]], float).reshape(2, len(groups.names))
        return WeightedSchedule(*common, groups.of_row, weights, due)
    schedule = Schedule(*common)
    pending[schedule.order(schedule.epoch)] = pending.copy()
    return schedule


def _is_sound(schedule: Schedule) -> bool:
    numbers = schedule.epoch, schedule.step, schedule.left
    if not all(type(number) is int and number >= 0 for number in numbers) or not schedule.total:
        return False
    if schedule.left > schedule.sampler.total or (schedule.pending & ~schedule.included).any():
        return False
    if not isinstance(schedule, WeightedSchedule):
        return schedule.left == count(schedule.pending)
    weights, due = schedule.weights, schedule.due
    in_range = np.isfinite(weights) & (weights >= 0) & (due >= 0) & (due <= 1)
    return bool(in_range.all() and weights[schedule.group_sizes > 0].any())


def _packed(flags: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(np.packbits(flags).tobytes())).decode()


def _unpacked(text: str, total: int) -> np.ndarray:
    size = (total + 7) // 8
    stream = zlib.decompressobj()
    data = stream.decompress(base64.b64decode(text), size + 1)
    if len(data) != size or not stream.eof:
        raise ValueError("it has not a bit for each prompt")
    return np.unpackbits(np.frombuffer(data, np.uint8), count=total).astype(bool)
