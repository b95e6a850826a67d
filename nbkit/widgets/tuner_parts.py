"""The tuner's groups of controls. Each says what its controls change, and follows the draft afterwards."""

import time
from collections.abc import Callable, Mapping
from functools import partial

import ipywidgets as w

from nbkit.mixture.budget import check_budget, check_positive
from nbkit.mixture.draft import Draft
from nbkit.quantities import format_count, parse_count, parse_number
from nbkit.widgets import tuner_html
from nbkit.widgets.panel import close_tree, row, table

Changes = dict[w.Widget, Callable[[], object]]
_PAGE = 16
# Seconds for the numbers to be sent and painted, before a score of other updates compete with them.
_HEAD_START = 0.025


def text_box(description: str, width: int, value: str = "") -> w.Text:
    return w.Text(value, description=description, continuous_update=False, layout={"width": f"{width}px"})


class BudgetBar(w.VBox):
    """The budget, the epoch cap and the phases, over their timeline."""

    def __init__(self, draft: Draft, colours: Mapping[str, str], buttons: Mapping[str, w.Button]) -> None:
        self._draft, self._colours, self._timeline = draft, colours, w.HTML().add_class("nbkit-timeline")
        self.budget, self.max_epochs = text_box("Budget", 150), text_box("Epoch cap", 130)
        self.phase = w.Dropdown(description="Phase", layout={"width": "100px"})
        self.name, self.length = text_box("", 100), text_box("Length", 140)
        self.changes: Changes = {
            self.budget: lambda: draft.set_budget(check_budget(self.budget.value, "Budget")),
            self.max_epochs: self._set_cap,
            self.phase: self._choose,
            self.name: self._edit,
            self.length: self._edit,
            buttons["Add phase"]: draft.add_phase,
            buttons["Remove phase"]: draft.remove_phase,
        }
        super().__init__([row(*self.changes), self._timeline])

    def follow(self) -> None:
        draft = self._draft
        self._timeline.value = tuner_html.timeline(draft, self._colours)
        self.budget.value, self.max_epochs.value = _exactly(draft.budget), f"{draft.max_epochs:g}"
        self.phase.options = range(1, len(draft.stages) + 1)
        self.phase.index = draft.stages.index(draft.current)
        self.name.value, self.length.value = draft.current.name, _exactly(draft.current.tokens)

    def _set_cap(self) -> None:
        self._draft.max_epochs = check_positive("Epoch cap", self.max_epochs.value)

    def _choose(self) -> None:
        self._draft.current = self._draft.stages[self.phase.index]

    def _edit(self) -> None:
        stage = self._draft.current
        stage.tokens = check_budget(self.length.value, "Length")
        stage.name = self.name.value.strip() or stage.name


class SourceRows(w.VBox):
    """A page of sources at a time, so that a move costs the same messages for 300 of them as for 16."""

    def __init__(self, draft: Draft, colours: Mapping[str, str]) -> None:
        self._draft, self._colours = draft, colours
        self.search = w.Text(placeholder="Find a source", layout={"width": "180px"})
        self._page = w.Dropdown(layout={"width": "150px"})
        self.changes: Changes = {self.search: self._filter, self._page: self._turn}
        self.sliders, self.boxes, self.locks = {}, {}, {}
        cell = w.Layout(width="auto", height=f"{tuner_html.ROW}px", margin="0", align_items="center")
        for index, name in enumerate(draft.names):
            # Per cent in halves are exact floats. The browser sends back any value that it had to round,
            # which would count as a move of that slider.
            self.sliders[name] = w.FloatSlider(max=100, step=0.5, readout=False, layout=cell)
            self.boxes[name] = w.Text(continuous_update=False, layout=cell)
            self.locks[name] = w.Checkbox(indent=False, tooltip="Lock this weight", layout=cell)
            self.changes[self.sliders[name]] = partial(self._slide, index, name)
            self.changes[self.boxes[name]] = partial(self._type, index, name)
            self.changes[self.locks[name]] = partial(self._lock, index, name)

        longest = min(max(6, *map(len, draft.names)), tuner_html.NAME_CHARS)
        self._labels = w.HTML(layout={"flex": f"0 0 {30 + 7.5 * longest}px", "margin": "0"})
        self._grid = w.GridBox(layout={"grid_template_columns": "1fr 68px 24px", "grid_gap": "0 6px"})
        heading = '<table><tr><th>weight</th><th style="text-align:right">lock</th></tr></table>'
        controls = w.VBox([w.HTML(heading, layout={"margin": "0"}), self._grid], layout={"flex": "1 0 190px"})
        self._numbers = w.HTML(layout={"margin": "0"}).add_class("nbkit-numbers")
        pager = row(self.search, self._page)
        pager.layout.display = None if len(draft.names) > _PAGE else "none"
        super().__init__([pager, w.HBox([self._labels, controls, self._numbers]).add_class("nbkit-grid")])
        self._filter()

    def follow(self, losses: tuner_html.Losses) -> None:
        draft = self._draft
        self._numbers.layout.flex = "1 0 460px" if losses else "1 0 330px"
        self._numbers.value = tuner_html.numbers(draft, self._page.value, losses)
        time.sleep(_HEAD_START)
        for i in self._page.value:
            name, weight = draft.names[i], float(draft.current.weights[i])
            self.sliders[name].value = round(weight * 200) / 2
            self.sliders[name].disabled = self.locks[name].value = bool(draft.locked[i])
            self.boxes[name].value = tuner_html.percent(weight)

    def close(self) -> None:
        for control in self.changes:  # those of other pages are nobody's children
            close_tree(control)
        super().close()

    def _filter(self) -> None:
        wanted = self.search.value.strip().lower()
        found = tuple(i for i, name in enumerate(self._draft.names) if wanted in name.lower())
        self._page.options = [
            (f"{start + 1}–{min(start + _PAGE, len(found))} of {len(found)}", found[start : start + _PAGE])
            for start in range(0, len(found), _PAGE)
        ] or [("no match", ())]
        self._page.index = 0
        self._turn()

    def _turn(self) -> None:
        names = [self._draft.names[i] for i in self._page.value]
        self._grid.children = [
            kind[name] for name in names for kind in (self.sliders, self.boxes, self.locks)
        ]
        labels = [[tuner_html.chip(name, self._colours[name])] for name in names]
        self._labels.value = table(["source"], [*labels, [f"<b>all {len(self._draft.names)}</b>"]])

    def _slide(self, index: int, name: str) -> None:
        self._draft.set_weight(index, self.sliders[name].value / 100)

    def _type(self, index: int, name: str) -> None:
        typed = self.boxes[name].value
        if not 0 <= (weight := parse_number(typed, f"Weight of {name}")) <= 1:
            raise ValueError(
                f"Weight of {name}: {typed!r} is not between 0 and 1. Write one like 30% or 0.3."
            )
        self._draft.set_weight(index, weight)

    def _lock(self, index: int, name: str) -> None:
        self._draft.locked[index] = self.locks[name].value


def _exactly(tokens: int) -> str:
    """300B where that loses nothing, else every digit."""
    short = format_count(tokens)
    return short if parse_count(short, "tokens") == tokens else str(tokens)
