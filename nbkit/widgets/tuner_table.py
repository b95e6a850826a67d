"""The tuner's table: a row a source, with its slider and what the run asks of it.

The browser moves the weights by itself and reports each move. The kernel answers with the numbers.
Once the hand is off, the browser asks for the curves of the rows in sight.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import ipywidgets as w
import numpy as np
import pandas as pd
import traitlets

from nbkit.analysis.weights.budget import effective_tokens
from nbkit.analysis.weights.draft import MEAN, Draft, Estimates
from nbkit.analysis.weights.predictor import LEVEL
from nbkit.core.quantities import format_count, format_percent, parse_number
from nbkit.mixture.spec import Phase
from nbkit.plots.style import sendable
from nbkit.widgets.panel import View, module

Column = dict[str, Any]

_INTERVAL = f"{LEVEL:.0%} interval"
_HINTS = {
    "share": "Of the whole run, over all phases",
    "size": "Tokens in one epoch of the source, with any padding",
    "drawn": "Tokens that the run draws",
    "trained": "Of those drawn, the tokens that are in the loss: neither padding nor masked",
    "effective": "Fresh tokens that would teach as much as those drawn",
    "epochs": "Tokens drawn over size",
    "est. loss": "Estimated loss. The last row is the mean of the targets chosen in the Targets tab",
    "estimate": "In each target's own units. The last row is the mean of those chosen in the Targets tab",
    "vs pinned": "The change in the estimate since Pin, or since opening. Green is better, and red worse",
    _INTERVAL: "How a run of these weights would differ from a run of the pinned ones. The line is at 0",
}


class _OffPage(w.Widget):
    """A control for code to read and set. It costs no messages, since it has no twin in the browser."""

    def open(self) -> None:
        """Not until somebody puts it on a page, which takes its `model_id`."""

    @property
    def model_id(self) -> str:
        super().open()
        return super().model_id


class _Slider(_OffPage, w.FloatSlider): ...


class _Box(_OffPage, w.Text): ...


class _Lock(_OffPage, w.Checkbox): ...


class SourceTable(View):
    """Sets `edit` to what the hand, or code, asks for. Its owner applies that, and then calls `follow`."""

    _esm = module("tuner")
    _sources = traitlets.Dict().tag(sync=True)
    _shown = traitlets.Dict().tag(sync=True)
    edit = traitlets.Callable()
    is_dragging = False

    def __init__(self, draft: Draft, colours: Mapping[str, str], estimates: Estimates | None) -> None:
        sources = {
            "names": list(map(sendable, draft.names)),
            "colours": [colours[name] for name in draft.names],
            "natural": draft.natural.tolist(),
        }
        super().__init__(_sources=sources, layout={"width": "100%", "margin": "0"})
        self._draft, self._estimates = draft, estimates
        self._request: str | None = None  # the id of the browser's request, until it is answered
        self.sliders = {name: _Slider(max=100, step=None) for name in draft.names}
        self.boxes = {name: _Box(continuous_update=False) for name in draft.names}
        self.locks = {name: _Lock() for name in draft.names}
        self._set_per_cent, set_fraction = partial(self._set_weight, 100), partial(self._set_weight, 1)
        for source, name in enumerate(draft.names):
            self.sliders[name].observe(partial(self._on_control, self._set_per_cent, source), "value")
            self.boxes[name].observe(partial(self._on_control, set_fraction, source), "value")
            self.locks[name].observe(partial(self._on_control, draft.lock, source), "value")
        self.on_msg(self._on_request)

    def follow(self, comparison: pd.DataFrame) -> None:
        """Targets that are sources have their losses in the sources' rows, and the others beside them."""
        draft, estimates = self._draft, self._estimates
        columns, others, other_columns, mean = _plan_columns(draft), [], [], None
        if estimates:
            sources, targets = set(draft.names), estimates.predictor.targets
            others = [name for name in targets if name not in sources]
            if others:
                other_columns = _loss_columns(others, estimates, comparison)
            if len(others) < len(targets):
                columns += _loss_columns(draft.names, estimates, comparison)
            mean = _describe_mean(estimates)
        phases = [
            {
                "title": sendable(_title(phase)),
                "ramp": (phase.ramp or 0) / (phase.tokens or 1),
                "share": (phase.tokens or 1) / (draft.budget or 1),
                "weights": draft.weights_of(phase).tolist(),
            }
            for phase in draft.phases
        ]
        self._shown = {
            "version": self._shown.get("version", 0) + 1,
            "answers": self._request,
            "phases": phases,
            "current": draft.current,
            "fallback": draft.fallback.tolist(),
            "locked": draft.locked.tolist(),
            "over": draft.over_cap.tolist() if draft.has_epochs else None,
            "caps": draft.caps().round(6).tolist(),
            "mean": mean,
            "columns": columns,
            "targets": {"names": list(map(sendable, others)), "columns": other_columns},
        }
        self._request = None

    def follow_controls(self) -> None:
        """Within an action of the panel, which takes no notice of the edits that this sets off."""
        draft = self._draft
        for name, weight, locked in zip(draft.names, draft.weights, draft.locked, strict=True):
            self.sliders[name].value = round(float(weight) * 100, 12)
            self.sliders[name].disabled = self.locks[name].value = bool(locked)
            self.boxes[name].value = format_percent(weight)

    def _on_control(self, action: Callable[[int, Any], None], source: int, change: Any) -> None:
        self.is_dragging, self.edit = False, partial(action, source, change.new)

    def _on_request(self, _: object, request: dict[str, Any], buffers: object) -> None:
        if not request:  # the browser's nudge to the socket
            return
        if request["action"] == "curves":
            curves = [[each, self._estimates and self._estimates.curve(each)] for each in request["values"]]
            self.send({"version": self._shown["version"], "curves": curves})
            return
        actions: dict[str, Callable[..., object]] = {
            "move": self._draft.set_weight,
            "release": self._draft.set_weight,
            "type": self._set_per_cent,
            "lock": self._draft.lock,
            "phase": partial(setattr, self._draft, "current"),
            "undo": self._draft.undo,
            "redo": self._draft.redo,
        }
        self._request, self.is_dragging = request["id"], request["action"] == "move"
        self.edit = partial(actions[request["action"]], *request["values"])

    def _set_weight(self, whole: int, source: int, typed: str | float) -> None:
        """`whole` is 100 where the number is in per cent, as on the page, and 1 for a box that code sets."""
        where, number = f"Weight of {self._draft.names[source]}", str(typed).strip()
        weight = parse_number(number, where) / (1 if number.endswith("%") else whole)
        if not 0 <= weight <= 1:
            raise ValueError(f"{where}: {typed!r} is out of range. Write one like 30% or {0.3 * whole:g}.")
        self._draft.set_weight(source, weight)


def _title(phase: Phase) -> str:
    title = f"{phase.name} · {format_count(phase.tokens)}" if phase.tokens else phase.name
    return f"{title} · ramp {format_count(phase.ramp)}" if phase.ramp else title


def _describe_mean(estimates: Estimates) -> dict[str, Any]:
    chosen, total = estimates.chosen, len(estimates.predictor.targets)
    return {
        "title": sendable(chosen[0]) if len(chosen) == 1 else f"mean of {len(chosen)} targets",
        "footing": "mean" if len(chosen) == total else f"mean of {len(chosen)}",
        "sign": estimates.sign,
        "scale": estimates.scale(),
    }


def _plan_columns(draft: Draft) -> list[Column]:
    drawn, sizes, columns = draft.drawn, draft.sizes, []
    if len(draft.phases) > 1:  # with one phase, the share is the weight
        columns.append(_column("share", np.append(draft.shares, 1), format_percent))
    if draft.has_epochs:
        counts = {"size": sizes, "drawn": drawn}
        if draft.masked:
            counts["trained"] = draft.trained
        counts["effective"] = effective_tokens(drawn, sizes)
        columns += [
            _column(title, np.append(each, each.sum()), format_count) for title, each in counts.items()
        ]
        epochs = np.append(drawn / sizes, draft.budget / sizes.sum())
        columns.append(_column("epochs", epochs, _epochs, np.where(draft.over_cap, "bad", "").tolist()))
    return columns


def _loss_columns(names: Sequence[str], estimates: Estimates, comparison: pd.DataFrame) -> list[Column]:
    """A name with no estimate has empty cells."""
    rows, empty = dict(zip(comparison.index, comparison.to_numpy(), strict=True)), np.full(5, np.nan)
    now, _, change, margin, signs = np.transpose([rows.get(name, empty) for name in (*names, MEAN)])
    if estimates.in_unlike_units:  # their mean has a direction, but no level that means anything
        now[-1] = np.nan
    is_noise, harm = (np.abs(change) <= margin) & (margin > 0), (change * signs).round(3)
    tones = np.select([is_noise, harm > 0, harm < 0], ["noise", "bad", "good"], "").tolist()
    estimate = _column(
        "estimate" if estimates.law and estimates.law.maximise else "est. loss", now, "{:.3f}".format
    )
    for at in np.flatnonzero(signs < 0):
        estimate["texts"][at] = f"↑ {estimate['texts'][at]}"
    columns = [estimate, _column("vs pinned", change.round(3), _change, tones)]
    if estimates.law:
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
