"""The columns of numbers in the tuner's table, as the browser takes them."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from nbkit.analysis.weights.budget import effective_tokens
from nbkit.analysis.weights.draft import Draft
from nbkit.analysis.weights.estimates import Comparison, Estimates
from nbkit.analysis.weights.predictor import LEVEL
from nbkit.core.quantities import format_count, format_percent

Column = dict[str, Any]

_INTERVAL = f"{LEVEL:.0%} interval"
_HINTS = {
    "share": "Of the whole run, over all phases",
    "size": "Tokens that the source holds",
    "drawn": "Tokens that the run draws",
    "effective": "Fresh tokens that would teach as much as those drawn",
    "epochs": "Tokens drawn over tokens held",
    "est. loss": "Estimated loss. The last row is the mean of the targets chosen in the Targets tab",
    "estimate": "In each target's own units. The last row is the mean of those chosen in the Targets tab",
    "vs pinned": "The change in the estimate since Pin, or since opening. Green is better, and red worse",
    _INTERVAL: "How a run of these weights would differ from a run of the pinned ones. The line is at 0",
}


def plan_columns(draft: Draft) -> list[Column]:
    drawn, sizes, columns = draft.drawn, draft.sizes, []
    if len(draft.phases) > 1:  # with one phase, the share is the weight
        columns.append(_column("share", np.append(drawn / draft.budget, 1), format_percent))
    if draft.has_sizes:
        counts = {"size": sizes, "drawn": drawn, "effective": effective_tokens(drawn, sizes)}
        columns += [
            _column(title, np.append(each, each.sum()), format_count) for title, each in counts.items()
        ]
        epochs = np.append(drawn / sizes, draft.budget / sizes.sum())
        columns.append(_column("epochs", epochs, _epochs, np.where(draft.over_cap, "bad", "").tolist()))
    return columns


def loss_columns(names: Sequence[str], estimates: Estimates, comparison: Comparison | None) -> list[Column]:
    """A name with no estimate has empty cells."""
    places = {name: place for place, name in enumerate(estimates.predictor.targets)}
    # A column for each target, one for their mean, and one for the names that are no target.
    numbers = np.full((len(Comparison._fields), len(places) + 2), np.nan)
    if comparison:
        numbers[:, :-1] = comparison
    now, pinned, margin, signs = numbers[:, [*(places.get(name, -1) for name in names), -2]]
    change = now - pinned
    if estimates.in_unlike_units:  # their mean has a direction, but no level that means anything
        now[-1] = np.nan
    is_noise, harm = (np.abs(change) <= margin) & (margin > 0), (change * signs).round(3)
    tones = np.select([is_noise, harm > 0, harm < 0], ["noise", "bad", "good"], "").tolist()
    columns = [
        _column("est. loss" if (estimates.model.signs > 0).all() else "estimate", now, "{:.3f}".format),
        _column("vs pinned", change.round(3), _change, tones),
    ]
    if estimates.model.has_intervals:
        margin = np.where(margin > 0, margin, np.nan)
        interval = _column(_INTERVAL, margin, "±{:.3f}".format, tones)
        columns.append(interval | {"spans": _spans(change, margin, estimates.in_unlike_units)})
    return columns


def _column(
    title: str, numbers: np.ndarray, write: Callable[[float], str], tones: Iterable[str] = ()
) -> Column:
    """The last number is for the row of totals. The rows are sorted by `values`."""
    return {
        "title": title,
        "hint": _HINTS[title],
        "values": np.nan_to_num(numbers[:-1]).tolist(),
        "texts": ["" if math.isnan(number) else write(number) for number in numbers.tolist()],
        "tones": list(tones),
    }


def _spans(change: np.ndarray, margin: np.ndarray, in_unlike_units: bool) -> list[list[float] | None]:
    """Each interval's ends, from -1 to 1. The rows share a scale if they share units."""
    reach = np.nan_to_num(np.abs(change) + margin)
    ends = np.column_stack([change - margin, change + margin])
    ends /= np.maximum(reach[:, None] if in_unlike_units else reach.max(), 1e-12)
    return [None if math.isnan(low) else [low, high] for low, high in ends.round(2).tolist()]


def _epochs(epochs: float) -> str:
    return f"{epochs:.2f}" if 0.01 <= epochs < 100 else format_count(epochs)


def _change(change: float) -> str:
    return f"{change:+.3f}" if change else "·"
