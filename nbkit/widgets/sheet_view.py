"""The one view of a sheet of grids, and the panel that the inspector and the prediction viewer share."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import ipywidgets as w
import numpy as np
import traitlets

from nbkit.core.errors import near_match
from nbkit.core.files import StrPath
from nbkit.plots.grids import PIXELS, Block, Sheet, Style, Tile, key_of, svg
from nbkit.plots.style import save_figure, sendable
from nbkit.puzzles.arrays import array_folder
from nbkit.puzzles.loader import PuzzleDataset
from nbkit.puzzles.split import PuzzlePaths, listed
from nbkit.widgets.browser import Browser, Saver, checkbox
from nbkit.widgets.panel import Panel, View, module


class SheetView(View):
    """Grids that fill the width, answer the pointer, and are enlarged by a click. `cards` are chosen by one.

    `steps` adds up the arrow keys, so that none is lost when several reach a busy kernel as one message.
    """

    _esm = module("sheet")
    _scene: Any = traitlets.Dict({"blocks": [], "key": []}).tag(sync=True)
    cards = traitlets.Bool(False).tag(sync=True)
    chosen = traitlets.Int(1).tag(sync=True)
    steps = traitlets.Int(0).tag(sync=True)

    def __init__(self, browser: Browser, cards: bool = False) -> None:
        super().__init__(cards=cards)
        self.observe(lambda change: browser.step(change["new"] - change["old"]), "steps")
        if cards:
            traitlets.link((browser.index, "value"), (self, "chosen"))

    def show(self, sheet: Sheet, style: Style, title: str = "", first: int = 1) -> None:
        """`title` heads an enlarged grid, which hides the rest of the panel. Cards count from `first`."""
        style = style._replace(digits=False) if self.cards else style
        self._scene = PIXELS | {
            "blocks": [_block(block, style) for block in sheet.blocks],
            "key": key_of(sheet, style),
            "least": 1 if self.cards else style.least_cell,
            "title": sendable(title),
            "first": first,
        }


class PuzzlePanel(Panel):
    """A panel that goes through the cards of a `Browser`, and draws a sheet for the chosen one."""

    def __init__(self, browser: Browser) -> None:
        super().__init__()
        self._browser, self.search, self.index = browser, browser.search, browser.index
        self.digits, self.colour_blind = checkbox("digits"), checkbox("colour-blind palette")
        self._keep("puzzles", digits=self.digits, colour_blind_palette=self.colour_blind)
        self._gallery, self._view = SheetView(browser, cards=True), SheetView(browser)
        self._heading, self._kind = w.HTML(), "arc"

    def save(self, path: StrPath) -> None:
        """Write what is on show to `path`, as a PNG, SVG or PDF by its ending."""
        save_figure(self.figure(), path)

    def _saver(self, description: str, name: str, save: Callable[[Path], None]) -> Saver:
        """With its messages beside the button, which is often at the foot of the window."""
        return Saver(self, description, name, save).add_class("nbkit-one-line")

    @property
    def _style(self) -> Style:
        return Style(self._kind, self.digits.value, self.colour_blind.value)


def loader_options(puzzles: PuzzleDataset | PuzzlePaths, options: Mapping[str, Any]) -> dict[str, Any]:
    """A notebook's settings serve any data, so `augment` is passed on only where there is JSON."""
    if isinstance(puzzles, PuzzleDataset):
        if options:
            raise ValueError(f"a PuzzleDataset has its settings already; leave out {', '.join(options)}")
        return {}
    known = inspect.signature(PuzzleDataset).parameters
    for name in options.keys() - known.keys():
        raise ValueError(f"PuzzleDataset has no argument {name!r}{near_match(name, known)}")
    has_json = options.get("held_out") or not all(map(array_folder, listed(puzzles)))
    return {name: value for name, value in options.items() if has_json or name != "augment"}


def short_names(paths: Sequence[StrPath]) -> list[str]:
    """The last part of each path, or where that is the same, the last that tells it from the others."""
    parts = [Path(os.path.abspath(path)).parts[::-1] for path in paths]
    for names in zip(*parts, strict=False):
        if len(set(names)) == len(names):
            return list(names)
    return [os.fspath(path) for path in paths]


def _block(block: Block, style: Style) -> dict[str, Any]:
    rows = [
        {"label": sendable(row.label), "tiles": [_tile(tile, style) for tile in row.tiles]}
        for row in block.rows
    ]
    return block._asdict() | {"title": sendable(block.title), "rows": rows, "share": block.share}


def _tile(tile: Tile, style: Style) -> dict[str, Any]:
    height, width = tile.tokens.shape
    return {
        "svg": svg(tile, style),
        "caption": sendable(tile.caption),
        "tone": tile.tone,
        "share": tile.share,
        "height": height,
        "width": width,
        "tokens": tile.tokens.ravel().tolist(),
        "names": {str(token): style.describe(token) for token in np.unique(tile.tokens).tolist()},
        "places": None if tile.places is None else tile.places.ravel().tolist(),
    }
