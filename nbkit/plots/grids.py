"""Drawing grids. A sheet is blocks, a block is rows of tiles, and a tile is one grid.

The widgets show a sheet through `svg`, and `plot_sheet` makes a Figure of it.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PatchCollection
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Rectangle

from nbkit.plots.style import DPI, GREEN, GREY, RED, WIDTH, literal, new_figure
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
PIXELS = {"margin": MARGIN, "gap": GAP, "letter": LETTER, "largest": LARGEST_CELL, "ruled": RULED_CELL}
_LINE, _WIDTH = 18, int(WIDTH * DPI)  # of a figure's text, and of the figure
_POINT = 72 / DPI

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


def key_of(sheet: Sheet, style: Style) -> list[tuple[str, str, str]]:
    """What the sheet holds that does not explain itself: a symbol, its colour and its meaning."""
    tiles = [tile for block in sheet.blocks for tile in block.tiles]
    present = {token for tile in tiles for token in np.unique(tile.tokens).tolist()}
    named = {"arc": (PAD, EDGE), "sudoku": (PAD, 1), "maze": range(len(_MAZE))}.get(style.kind, (PAD,))
    key = [("■", style.palette[token], style.name(token)) for token in named if token in present]
    if style.kind == "sudoku" and tiles:
        key.append(("■", _SUDOKU[-1], "filled"))
    if any(tile.frame for tile in tiles):
        key.append(("□", LOSS, "loss mask"))
    if any(tile.dots is not None and tile.dots.any() for tile in tiles):
        key.append(("○", "#808080", sheet.dot))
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
    for (y, x), length in zip(np.argwhere(starts).tolist(), lengths, strict=True):
        runs.setdefault(fills.item(y, x), []).append(f"M{x} {y}h{length}v1h-{length}z")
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


def plot_sheet(sheet: Sheet, style: Style, title: str = "") -> Figure:
    """Blocks flow left to right and wrap, in whole pixels, so that every cell of a grid is the same size."""
    figure = new_figure(1)
    figure.set_layout_engine("none")
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set_axis_off()
    axes.text(MARGIN, _LINE, literal(title, 130), fontsize=9)
    left, right, top, bottom = 0, _WIDTH, _LINE + MARGIN, _LINE
    for block in sheet.blocks:
        width = 2 * MARGIN + max(sum(_fit(tile, block, style)[1] for tile in row.tiles) for row in block.rows)
        if left and left + width > _WIDTH:
            left, top = 0, bottom + MARGIN
        bottom = max(bottom, _draw_block(axes, block, style, left, top, width))
        left += width
        right = max(right, left)
    left, bottom = MARGIN, bottom + MARGIN + _LINE
    for symbol, colour, text in key_of(sheet, style):
        axes.text(left, bottom - 6, symbol, color=colour, fontsize=10)
        axes.text(left + _LINE, bottom - 6, text, fontsize=8)
        left += 2 * _LINE + LETTER * len(text)
    axes.set(xlim=(0, right), ylim=(bottom, 0), aspect="auto")
    figure.set_size_inches(right / DPI, bottom / DPI)
    return figure


def _fit(tile: Tile, block: Block, style: Style) -> tuple[int, int]:
    """The pixels of one of a tile's cells, and of its slot in a row."""
    slot = int((int(block.share * _WIDTH) - 2 * MARGIN) * tile.share / block.share)
    cell = int(np.clip((slot - GAP) // max(*tile.tokens.shape, 1), style.least_cell, LARGEST_CELL))
    return cell, max(slot, tile.tokens.shape[1] * cell + GAP)


def _draw_block(axes: Axes, block: Block, style: Style, left: int, top: int, width: int) -> int:
    """Returns where the block ends."""
    y = top + _LINE if block.title else top
    axes.text(left + MARGIN, y - 2, literal(block.title, width // 7), fontsize=8.5, fontweight="bold")
    for row in block.rows:
        x, y = left + MARGIN, y + (2 * _LINE if row.label else _LINE)
        axes.text(x, y - _LINE - 2, literal(row.label, width // 7), fontsize=8.5)
        heights = []
        for tile in row.tiles:
            cell, slot = _fit(tile, block, style)
            colour = {"good": GREEN, "bad": RED}.get(tile.tone, "#555555")
            axes.text(x, y - 5, literal(tile.caption, int(1.1 * slot / LETTER)), fontsize=7, color=colour)
            if tile.tokens.size:
                _draw_tile(axes, tile, style, cell, x, y)
            needed = max(tile.tokens.shape[1] * cell, len(tile.caption) * LETTER) + 2 * GAP
            x += min(slot, needed) if block.snug else slot
            heights.append(len(tile.tokens) * cell)
        y += max(heights)
    if block.tone == "dropped":
        axes.add_patch(Rectangle((left + 2, top), width - 4, y + GAP - top, fill=False, color=GREY, ls="--"))
    return y + GAP


def _draw_tile(axes: Axes, tile: Tile, style: Style, cell: int, left: int, top: int) -> None:
    height, width = tile.tokens.shape
    pixels = to_rgba_array(style.palette)[tile.fills(style)]
    # Enlarged here too, because some PDF and SVG viewers smooth a small image.
    extent = (left, left + width * cell, top + height * cell, top)
    axes.imshow(pixels.repeat(cell, 0).repeat(cell, 1), extent=extent, interpolation="none")
    for colour, thickness, segments, fine in lines(tile, style):
        if cell >= RULED_CELL or not fine:
            ends = list(np.reshape(segments, (-1, 2, 2)) * cell + (left, top))
            ruled = LineCollection(ends, colors=colour, lw=thickness * _POINT, capstyle="projecting")
            axes.add_collection(ruled)
    for x, y, text, ink in letters(tile, style):
        size = 0.72 * cell * _POINT
        axes.text(left + x * cell, top + y * cell, text, color=ink or "black", fontsize=size, ha="center")
    marks = [Circle((left + x * cell, top + y * cell), radius * cell) for x, y, radius in dots(tile, style)]
    axes.add_collection(PatchCollection(marks, facecolor="white", edgecolor="black", lw=0.08 * cell * _POINT))


def _lattice(xs: Sequence[float], ys: Sequence[float]) -> list[Segment]:
    return [(xs[0], y, xs[-1], y) for y in ys] + [(x, ys[0], x, ys[-1]) for x in xs]


def _ink_on(fill: str) -> str | None:
    red, green, blue, *translucent = bytes.fromhex(fill[1:])
    if translucent:
        return None
    return "#000000" if 0.3 * red + 0.6 * green + 0.1 * blue > 125 else "#FFFFFF"
