"""The tuner's controls around its table."""

from collections.abc import Callable, Mapping
from decimal import Decimal

import ipywidgets as w
import traitlets

from nbkit.analysis.weights.budget import check_budget, check_positive
from nbkit.analysis.weights.draft import Draft
from nbkit.core.quantities import parse_count
from nbkit.widgets.panel import View, row, script

Changes = dict[w.Widget, Callable[[], object]]
_UNITS = {"T": 10**12, "B": 10**9, "M": 10**6, "K": 10**3}


def text_box(description: str, width: int, value: str = "") -> w.Text:
    return w.Text(value, description=description, continuous_update=False, layout={"width": f"{width}px"})


class BudgetBar(w.VBox):
    """The budget, the epoch cap and the phases. `changes` says what each control does to the draft."""

    def __init__(self, draft: Draft, buttons: Mapping[str, w.Button]) -> None:
        self._draft = draft
        self.budget, self.max_epochs = text_box("Budget", 135), text_box("Epoch cap", 120)
        self.phase = w.Dropdown(description="Phase", layout={"width": "100px"})
        self.name, self.length = text_box("", 85), text_box("Length", 130)
        self.ramp = text_box("Ramp", 115)
        self.ramp.tooltip = "The tokens over which this phase moves from the weights of the one before"
        self.changes: Changes = {
            self.budget: lambda: draft.set_budget(check_budget(self.budget.value, "Budget")),
            self.max_epochs: self._set_cap,
            self.phase: lambda: draft.choose_phase(self.phase.index),
            self.name: lambda: draft.rename_phase(self.name.value.strip()),
            self.length: lambda: draft.set_length(check_budget(self.length.value, "Length")),
            self.ramp: lambda: draft.set_ramp(parse_count(self.ramp.value.strip() or 0, "Ramp")),
            buttons["Add phase"]: draft.add_phase,
            buttons["Remove phase"]: draft.remove_phase,
        }
        self.max_epochs.layout.display = None if draft.has_sizes else "none"
        super().__init__([row(*self.changes)])

    def follow(self) -> None:
        draft = self._draft
        self.budget.value, self.max_epochs.value = _exactly(draft.budget), f"{draft.max_epochs:.12g}"
        if len(self.phase.options) != len(draft.phases):
            self.phase.options = range(1, len(draft.phases) + 1)
        self.phase.index = draft.phases.index(draft.current)
        self.name.value, self.length.value = draft.current.name, _exactly(draft.current.tokens)
        self.ramp.value = _exactly(draft.current.ramp)
        self.ramp.disabled = draft.current is draft.phases[0]

    def _set_cap(self) -> None:
        self._draft.max_epochs = check_positive("Epoch cap", self.max_epochs.value)


class CopyBox(View):
    """Text, with a button that copies it."""

    _esm = script("copy_box")
    text = traitlets.Unicode().tag(sync=True)


def _exactly(tokens: int) -> str:
    """2M or 1.9778M: with a letter, and with every digit that it needs to be read back."""
    for letter, unit in _UNITS.items():
        if tokens >= unit:
            return f"{Decimal(tokens) / unit}{letter}"
    return str(tokens)
