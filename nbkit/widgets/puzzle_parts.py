"""Controls that the two puzzle widgets share."""

from collections.abc import Callable, Sequence

import ipywidgets as w
import numpy as np

from nbkit.figures import escape
from nbkit.files import StrPath
from nbkit.puzzles.drawing import Sheet, Style, Tile, sheet_html, svg
from nbkit.widgets.panel import Panel, row

_STYLE = """<style>
.nbkit-card { position: relative; border: 2px solid transparent; border-radius: 4px; overflow: hidden; }
.nbkit-card:hover { border-color: var(--jp-border-color1); }
.nbkit-card.nbkit-chosen { border-color: var(--jp-brand-color1); }
.nbkit-card button { position: absolute; inset: 0; width: 100%; height: 100%; margin: 0; opacity: 0; }
.nbkit-name { font-size: 11px; overflow: hidden; text-overflow: ellipsis; white-space: nowrap; }
</style>"""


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


class Gallery(w.Box):
    """A page of pictures to click. A clear button lies over each, as HTML cannot report a click."""

    def __init__(self, size: int) -> None:
        self.pictures = [w.HTML() for _ in range(size)]
        self.buttons = [w.Button() for _ in range(size)]
        self._cards = [
            w.VBox(pair).add_class("nbkit-card") for pair in zip(self.pictures, self.buttons, strict=True)
        ]
        layout = {"display": "grid", "grid_template_columns": "repeat(auto-fill, minmax(138px, 1fr))"}
        super().__init__([w.HTML(_STYLE, layout={"display": "none"}), *self._cards], layout=layout)

    def show(self, cards: Sequence[tuple[str, Sequence[np.ndarray]]], chosen: int, style: Style) -> None:
        """Each card is a name and some grids of tokens."""
        for at, card in enumerate(self._cards):
            card.layout.display = None if at < len(cards) else "none"
            (card.add_class if at == chosen else card.remove_class)("nbkit-chosen")
        for (name, grids), picture in zip(cards, self.pictures, strict=False):
            drawn = (svg(Tile(grid, size=60), style._replace(digits=False)) for grid in grids)
            picture.value = (
                f'<div class="nbkit-name">{escape(name)}</div>'
                f'<div style="display:flex;gap:5px;height:62px;padding:1px">{"".join(drawn)}</div>'
            )


class PuzzlePanel(Panel):
    """A panel that steps through a list, draws sheets of grids, and saves to a typed path."""

    def __init__(self) -> None:
        super().__init__()
        self.index = counter("", 1)
        self.digits, self.colour_blind = checkbox("digits"), checkbox("colour-blind palette")
        self._kind = "arc"

    @property
    def _style(self) -> Style:
        return Style(self._kind, self.digits.value, self.colour_blind.value)

    def _html(self, sheet: Sheet) -> str:
        return sheet_html(sheet, self._style)

    def _stepper(self, moved: Callable[[], None]) -> list[w.Widget]:
        def step(by: int) -> None:
            self.index.value += by
            moved()

        back, forward = button("◀", "previous"), button("▶", "next")
        self._on(back, lambda: step(-1))
        self._on(forward, lambda: step(1))
        self._on(self.index, moved)
        return [back, self.index, forward]

    def _saver(self, description: str, example: str, save: Callable[[StrPath], None]) -> w.HBox:
        path, go, done = w.Text(example, layout={"width": "200px"}), button(description), w.HTML()

        def act() -> None:
            done.value = ""
            done.value = self._write(path.value, save)

        self._on(go, act)
        return row(path, go, done)
