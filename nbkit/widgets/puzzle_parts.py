"""Controls that the two puzzle widgets share."""

from collections.abc import Callable, Sequence

import ipywidgets as w

from nbkit.core.files import StrPath
from nbkit.plots.grids import Style
from nbkit.widgets.panel import Panel, Section
from nbkit.widgets.sheet_view import SheetView


def checkbox(description: str) -> w.Checkbox:
    return w.Checkbox(description=description, indent=False, layout={"width": "auto", "margin": "2px 8px"})


def dropdown(description: str, options: Sequence[object] = ()) -> w.Dropdown:
    return w.Dropdown(description=description, options=options, layout={"width": "max-content"})


def counter(description: str, least: int = 0, most: int = 0) -> w.BoundedIntText:
    width = f"calc({len(description)}ch + 80px)"
    return w.BoundedIntText(
        least, min=least, max=max(least, most), description=description, layout={"width": width}
    )


def button(description: str, tooltip: str = "") -> w.Button:
    return w.Button(description=description, tooltip=tooltip, layout={"width": "auto", "min_width": "36px"})


def stepper(number: w.BoundedIntText, *views: SheetView) -> list[w.Widget]:
    """`number` between two buttons that step it, as do the arrow keys in `views`."""

    def step(by: int) -> None:
        number.value += by

    back, forward = button("◀", "previous"), button("▶", "next")
    back.on_click(lambda _: step(-1))
    forward.on_click(lambda _: step(1))
    for view in views:
        view.observe(lambda change: step(change["new"] - change["old"]), "steps")
    return [back, number, forward]


class PuzzlePanel(Panel):
    """A panel that steps through a list, draws sheets of grids, and saves to a typed path."""

    def __init__(self, *more_views: SheetView) -> None:
        super().__init__()
        self.index = counter("", 1)
        self.digits, self.colour_blind = checkbox("digits"), checkbox("colour-blind palette")
        self._kind = "arc"
        self._gallery, self._view, self._heading = SheetView(cards=True), SheetView(), w.HTML()
        self._gallery.observe(lambda change: setattr(self.index, "value", change["new"]), "chosen")
        self._stepper = stepper(self.index, self._gallery, self._view, *more_views)

    @property
    def _style(self) -> Style:
        return Style(self._kind, self.digits.value, self.colour_blind.value)

    def _saver(self, description: str, example: str, save: Callable[[StrPath], None]) -> Section:
        path, go, done = w.Text(example, layout={"width": "200px"}), button(description), w.HTML()

        def act() -> None:
            done.value = ""
            done.value = self._write(path.value, save)

        self._on(go, act)
        # Messages go beside the button: it is the panel's last, and often at the foot of the window.
        return Section(w.HBox([path, go]), done).add_class("nbkit-saver")
