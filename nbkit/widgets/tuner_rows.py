"""The tuner's sliders, a page at a time: a move then costs the same messages for 300 sources as for 16."""

from collections.abc import Mapping

import ipywidgets as w

from nbkit.mixture.draft import Draft
from nbkit.widgets import tuner_html
from nbkit.widgets.panel import close_tree, row, table
from nbkit.widgets.tuner_html import ROW

_PAGE = 16
_STEP = 0.005


class SourceRows(w.VBox):
    def __init__(self, names: list[str], colours: Mapping[str, str]) -> None:
        self._names, self._colours = names, colours
        cell = w.Layout(width="auto", height=f"{ROW}px", margin="0", align_items="center")
        plain = {"layout": cell, "style": w.SliderStyle()}
        self.sliders = {n: w.FloatSlider(max=1, step=_STEP, readout=False, **plain) for n in names}
        plain = {"layout": cell, "style": w.widget_string.TextStyle()}
        self.boxes = {name: w.Text(continuous_update=False, **plain) for name in names}
        plain = {"layout": cell, "style": w.widget_bool.CheckboxStyle()}
        self.locks = {name: w.Checkbox(indent=False, tooltip="Lock this weight", **plain) for name in names}
        self.search = w.Text(placeholder="Find a source", layout={"width": "180px"})
        self.page = w.Dropdown(layout={"width": "150px"})
        self.numbers = w.HTML(layout={"flex": "1 0 300px", "margin": "0"}).add_class("nbkit-numbers")
        self.shown: list[int] = []
        self._labels = w.HTML(layout={"flex": "0 1 150px", "min_width": "90px", "margin": "0"})
        self._grid = w.GridBox(layout={"grid_template_columns": "1fr 68px 24px", "grid_gap": "0 6px"})
        heading = '<table><tr><th>weight</th><th style="text-align:right">lock</th></tr></table>'
        controls = w.VBox([w.HTML(heading, layout={"margin": "0"}), self._grid], layout={"flex": "0 1 270px"})
        columns = w.HBox([self._labels, controls, self.numbers]).add_class("nbkit-grid")
        self._pager = row(self.search, self.page)
        self._pager.layout.display = None if len(names) > _PAGE else "none"
        super().__init__([self._pager, columns])
        self.filter()

    def filter(self) -> None:
        found = [i for i, name in enumerate(self._names) if self.search.value.strip().lower() in name.lower()]
        pages = {start: tuple(found[start : start + _PAGE]) for start in range(0, len(found), _PAGE)}
        options = [
            (f"{start + 1}–{start + len(page)} of {len(found)}", page) for start, page in pages.items()
        ]
        self.page.options = options or [("no match", ())]
        self.page.index = 0
        self.turn()

    def turn(self) -> None:
        self.shown = list(self.page.value)
        names = [self._names[i] for i in self.shown]
        self._grid.children = [
            each[name] for name in names for each in (self.sliders, self.boxes, self.locks)
        ]
        labels = [[tuner_html.chip(name, self._colours[name])] for name in names]
        self._labels.value = table(["source"], [*labels, [f"<b>all {len(self._names)}</b>"]])

    def follow(self, draft: Draft) -> None:
        """Set the page's controls. One that would look the same is left alone, which saves its message."""
        for i in self.shown:
            name, weight = self._names[i], float(draft.current.weights[i])
            slider = self.sliders[name]
            if abs(slider.value - weight) > _STEP / 2:
                slider.value = weight
            slider.disabled = self.locks[name].value = bool(draft.locked[i])
            self.boxes[name].value = tuner_html.percent(weight)

    def close(self) -> None:
        for controls in (self.sliders, self.boxes, self.locks):  # those of other pages are nobody's children
            for control in controls.values():
                close_tree(control)
        super().close()
