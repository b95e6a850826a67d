"""What is drawn of grids. A sheet is blocks, a block is rows of tiles, and a tile is one grid.

The widgets' view shows a sheet through `svg`, and `plot_sheet` makes a Figure of it.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from nbkit.puzzles.grids import BLACK, EDGE, PAD, Box

ARC = (
    *("#000000", "#0074D9", "#FF4136", "#2ECC40", "#FFDC00"),
    *("#AAAAAA", "#F012BE", "#FF851B", "#7FDBFF", "#870C25"),
)
_ARC_NAMES = ("black", "blue", "red", "green", "yellow", "grey", "magenta", "orange", "sky blue", "maroon")
# Okabe and Ito's eight colours, with grey and white.
COLOUR_BLIND = (
    *("#000000", "#0072B2", "#D55E00", "#009E73", "#F0E442"),
    *("#808080", "#CC79A7", "#E69F00", "#56B4E9", "#FFFFFF"),
)
# What is no colour of a puzzle's is translucent, so that it suits a light page and a dark one.
PADDING, MARKER, LOSS = "#A8946A55", "#A8946A", "#9B5CFF"
_SUDOKU = (PADDING, "#80808012", *["#3B7DD838"] * 9)
_MAZE = (PADDING, "#263238", "#CFD8DC", "#009E73", "#D55E00", "#3B7DD8")
_MAZE_NAMES = ("padding", "wall", "open", "start", "goal", "path")

# In pixels. The view is sent these, and fits a sheet to its own width by the same rule as `plot_sheet`.
MARGIN, GAP = 7, 6  # around a block, and after a tile
LETTER = 6  # of a caption
LARGEST_CELL, DIGIT_CELL, RULED_CELL = 56, 10, 5

Tone = Literal["plain", "good", "bad", "dropped"]
Segment = tuple[float, float, float, float]


class Style(NamedTuple):
    kind: str = "arc"
    digits: bool = False
    colour_blind: bool = False

    @property
    def palette(self) -> Sequence[str]:
        """A colour for each token. Tokens past its end go round again."""
        arc = (PADDING, MARKER, *(COLOUR_BLIND if self.colour_blind else ARC))
        return {"sudoku": _SUDOKU, "maze": _MAZE}.get(self.kind, arc)

    @property
    def lettered(self) -> bool:
        return self.kind == "sudoku" or (self.digits and self.kind != "maze")

    @property
    def least_cell(self) -> int:
        return DIGIT_CELL if self.lettered else 1

    def name(self, token: int) -> str:
        if token == PAD:
            return "padding"
        if self.kind == "maze":
            return _MAZE_NAMES[token]
        if self.kind == "sudoku":
            return str(token - 1) if token > 1 else "blank"
        if self.kind == "arc":
            return "edge marker" if token == EDGE else str(token - BLACK)
        return str(token)

    def describe(self, token: int) -> str:
        """What a hovered cell holds."""
        if self.kind == "arc" and token >= BLACK:
            colour = token - BLACK
            return f"colour {colour}" if self.colour_blind else f"colour {colour} ({_ARC_NAMES[colour]})"
        return f"token {token}" if self.kind == "other" else self.name(token)


class Tile(NamedTuple):
    tokens: np.ndarray
    caption: str = ""
    share: float = 1 / 4  # of the sheet's width
    dots: np.ndarray | None = None  # cells to mark
    frame: Box | None = None  # the loss mask
    places: np.ndarray | None = None  # a number a cell, equal where cells correspond; by default, by position
    tone: Tone = "plain"

    def fills(self, style: Style) -> np.ndarray:
        return np.maximum(self.tokens, 0).astype(int) % len(style.palette)


class Row(NamedTuple):
    tiles: Sequence[Tile]
    label: str = ""


class Block(NamedTuple):
    """Grids that belong together. They are never parted, and a hovered cell is marked in them all."""

    title: str
    rows: Sequence[Row]
    tone: Tone = "plain"
    anchor: int | None = None  # the tile that the others are enlarged beside; without one, they go in twos
    snug: bool = False  # its tiles close up, rather than line up with those of other blocks

    @property
    def tiles(self) -> list[Tile]:
        return [tile for row in self.rows for tile in row.tiles]

    @property
    def share(self) -> float:
        return max(sum(tile.share for tile in row.tiles) for row in self.rows)


class Sheet(NamedTuple):
    blocks: Sequence[Block] = ()
    dot: str = ""  # what a dot means


class KeyEntry(NamedTuple):
    symbol: str
    colour: str
    text: str


def key_of(sheet: Sheet, style: Style) -> list[KeyEntry]:
    """What the sheet holds that does not explain itself."""
    tiles = [tile for block in sheet.blocks for tile in block.tiles]
    present = {token for tile in tiles for token in np.unique(tile.tokens).tolist()}
    named = {"arc": (PAD, EDGE), "sudoku": (PAD, 1), "maze": range(len(_MAZE))}.get(style.kind, (PAD,))
    key = [KeyEntry("■", style.palette[token], style.name(token)) for token in named if token in present]
    if style.kind == "sudoku" and tiles:
        key.append(KeyEntry("■", _SUDOKU[-1], "filled"))
    if any(tile.frame for tile in tiles):
        key.append(KeyEntry("□", LOSS, "loss mask"))
    if any(tile.dots is not None and tile.dots.any() for tile in tiles):
        key.append(KeyEntry("○", "#808080", sheet.dot))
    return key


class Lines(NamedTuple):
    colour: str
    width: int  # in pixels. Every position is in cells
    segments: list[Segment]
    fine: bool = False  # left out below RULED_CELL, where they would hide the cells


def lines(tile: Tile, style: Style) -> Iterator[Lines]:
    height, width = tile.tokens.shape
    if style.kind != "maze":
        yield Lines("#80808055", 1, _lattice(range(width + 1), range(height + 1)), fine=True)
    if style.kind == "sudoku":
        yield Lines("#808080", 2, _lattice(range(0, 10, 3), range(0, 10, 3)))
    else:
        yield Lines("#80808099", 1, _lattice((0, width), (0, height)))
    if tile.frame and tile.frame.height:
        top, left, height, width = tile.frame
        out = 0.15  # so that the frame hides no cell
        yield Lines(LOSS, 2, _lattice((left - out, left + width + out), (top - out, top + height + out)))


def letters(tile: Tile, style: Style) -> Iterator[tuple[float, float, str, str | None]]:
    """x, the baseline's y, text and colour, which is None for the page's own ink."""
    if not style.lettered:
        return
    inks = [_ink_on(fill) for fill in style.palette]
    fills = tile.fills(style)
    for y, x in np.argwhere(tile.tokens >= BLACK).tolist():
        yield x + 0.5, y + 0.76, style.name(tile.tokens[y, x]), inks[fills[y, x]]


def dots(tile: Tile, style: Style) -> list[tuple[float, float, float]]:
    """x, y and radius. A dot keeps to the corner of a cell that has a digit."""
    at, radius = (0.2, 0.13) if style.lettered else (0.5, 0.26)
    marked = [] if tile.dots is None else np.argwhere(tile.dots).tolist()
    return [(x + at, y + at, radius) for y, x in marked]


def svg(tile: Tile, style: Style) -> str:
    """A picture that can take any size. It holds none of the user's text."""
    if not tile.tokens.size:
        return ""
    # One path for each colour, made of its runs of cells.
    fills = tile.fills(style)
    starts = np.diff(fills, axis=1, prepend=-1) != 0
    lengths = np.diff(np.flatnonzero(starts), append=starts.size).tolist()
    runs: dict[int, list[str]] = {}
    for (y, x), fill, length in zip(
        np.argwhere(starts).tolist(), fills[starts].tolist(), lengths, strict=True
    ):
        runs.setdefault(fill, []).append(f"M{x} {y}h{length}v1h-{length}z")
    parts = [f'<path fill="{style.palette[fill]}" d="{"".join(path)}"/>' for fill, path in runs.items()]
    for colour, width, segments, fine in lines(tile, style):
        path = "".join("M{} {}L{} {}".format(*segment) for segment in segments)
        kind = "nbkit-fine" if fine else "nbkit-bold"
        parts.append(f'<path class="{kind}" stroke="{colour}" stroke-width="{width}" d="{path}"/>')
    for middle, baseline, text, ink in letters(tile, style):
        parts.append(f'<text x="{middle}" y="{baseline}" fill="{ink or "currentColor"}">{text}</text>')
    parts += [f'<circle cx="{x}" cy="{y}" r="{radius}"/>' for x, y, radius in dots(tile, style)]
    height, width = tile.tokens.shape
    return f'<svg viewBox="0 0 {width} {height}" font-size=".72">{"".join(parts)}</svg>'


def _lattice(xs: Sequence[float], ys: Sequence[float]) -> list[Segment]:
    return [(xs[0], y, xs[-1], y) for y in ys] + [(x, ys[0], x, ys[-1]) for x in xs]


def _ink_on(fill: str) -> str | None:
    red, green, blue, *translucent = bytes.fromhex(fill[1:])
    if translucent:
        return None
    return "#000000" if 0.3 * red + 0.6 * green + 0.1 * blue > 125 else "#FFFFFF"
