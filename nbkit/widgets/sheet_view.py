"""The one view of a sheet of grids."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import traitlets

from nbkit.plots.grids import (
    GAP,
    LARGEST_CELL,
    LETTER,
    MARGIN,
    RULED_CELL,
    Block,
    Sheet,
    Style,
    Tile,
    key_of,
    svg,
)
from nbkit.plots.style import sendable
from nbkit.widgets.panel import View, script


class SheetView(View):
    """Grids that fill the width, answer the pointer, and are enlarged by a click. `cards` are chosen by one.

    `steps` adds up the arrow keys, so that none is lost when several reach a busy kernel as one message.
    """

    _esm = script("sheet")
    _scene: Any = traitlets.Dict({"blocks": [], "key": []}).tag(sync=True)
    cards = traitlets.Bool(False).tag(sync=True)
    chosen = traitlets.Int(1).tag(sync=True)
    steps = traitlets.Int(0).tag(sync=True)

    def show(self, sheet: Sheet, style: Style, title: str = "") -> None:
        """`title` heads an enlarged grid, which hides the rest of the panel."""
        extras = {"key": key_of(sheet, style), "least": style.least_cell, "title": sendable(title)}
        self._scene = _scene(sheet.blocks, style) | extras

    def show_cards(self, cards: Sequence[Block], style: Style, first: int, chosen: int) -> None:
        """The cards are numbered from `first`."""
        extras = {"key": [], "least": 1, "first": first}
        with self.hold_sync():
            self._scene = _scene(cards, style._replace(digits=False)) | extras
            self.chosen = chosen


def _scene(blocks: Sequence[Block], style: Style) -> dict[str, Any]:
    pixels = {"margin": MARGIN, "gap": GAP, "letter": LETTER, "largest": LARGEST_CELL, "ruled": RULED_CELL}
    return {"blocks": [_block(block, style) for block in blocks], **pixels}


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
