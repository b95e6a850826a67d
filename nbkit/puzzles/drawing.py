"""Grids as pictures. A sheet is columns of tiles; it is drawn here as SVG, and in `plots` as a Figure."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nbkit.figures import escape
from nbkit.puzzles.grids import BLACK, Box

ARC = (
    *("#000000", "#0074D9", "#FF4136", "#2ECC40", "#FFDC00"),
    *("#AAAAAA", "#F012BE", "#FF851B", "#7FDBFF", "#870C25"),
)
# Okabe and Ito's eight colours, with grey and white.
COLOUR_BLIND = (
    *("#000000", "#0072B2", "#D55E00", "#009E73", "#F0E442"),
    *("#808080", "#CC79A7", "#E69F00", "#56B4E9", "#FFFFFF"),
)
PADDING, MARKER, LOSS = "#E4DFD2", "#A8946A", "#7B2FF7"
KEY = (
    f'<span style="color:{PADDING}">■</span> padding &emsp; <span style="color:{LOSS}">▢</span> loss mask '
    f'&emsp; <span style="color:{MARKER}">■</span> edge marker (in one-hot grids it is padding)'
)
_MAZE = (PADDING, "#263238", "#FAFAFA", "#009E73", "#D55E00", "#56B4E9")
_MAZE_NAMES = ("padding", "wall", "open", "start", "goal", "path")
_DIGIT_CELL = 12  # pixels: the least that a digit can be read in


class Style(NamedTuple):
    kind: str = "arc"
    digits: bool = False
    colour_blind: bool = False

    @property
    def palette(self) -> Sequence[str]:
        """A colour for each token. Tokens past its end go round again."""
        if self.kind == "sudoku":
            return (PADDING, "#FFFFFF", *["#CFE0F5"] * 9)
        return (
            _MAZE if self.kind == "maze" else (PADDING, MARKER, *(COLOUR_BLIND if self.colour_blind else ARC))
        )

    def name(self, token: int) -> str:
        if self.kind == "maze":
            return _MAZE_NAMES[token]
        if self.kind == "sudoku":
            return str(token - 1) if token >= 2 else "blank"
        return str(token - BLACK if self.kind == "arc" else token)


class Tile(NamedTuple):
    tokens: np.ndarray
    caption: str = ""
    size: int = 150  # pixels for the longer side, at most
    dots: np.ndarray | None = None  # cells to mark
    frame: Box | None = None  # the loss mask
    faded: bool = False


class Column(NamedTuple):
    title: str
    tiles: Sequence[Tile]


Sheet = Sequence[Column]


class Drawing:
    """What both renderers draw of a tile. Positions are in cells, and widths in pixels."""

    def __init__(self, tile: Tile, style: Style) -> None:
        self.tile, self.style = tile, style
        self.height, self.width = tile.tokens.shape
        least = _DIGIT_CELL if style.digits and style.kind != "maze" else 1
        self.cell = max(least, min(tile.size // max(self.height, self.width, 1), 28))
        self.fills = np.maximum(tile.tokens, 0).astype(int) % len(style.palette)
        self.lettered = self.cell >= _DIGIT_CELL and (style.kind == "sudoku" or least > 1)

    def lines(self) -> Iterator[tuple[str, float, list[tuple[float, float, float, float]]]]:
        """Colour, width and segments (x, y, x, y)."""

        def lattice(xs: Sequence[float], ys: Sequence[float]) -> list[tuple[float, float, float, float]]:
            return [(xs[0], y, xs[-1], y) for y in ys] + [(x, ys[0], x, ys[-1]) for x in xs]

        if self.cell >= 5 and self.style.kind != "maze":
            grey = "#80808070" if self.cell >= 8 else "#80808040"
            yield grey, 1, lattice(range(self.width + 1), range(self.height + 1))
        if self.style.kind == "sudoku":
            yield "#333333", 2 if self.lettered else 1, lattice(range(0, 10, 3), range(0, 10, 3))
        if (box := self.tile.frame) and box.height:
            out = 1 / self.cell  # so that the frame hides no cell
            xs, ys = (box.left - out, box.left + box.width + out), (box.top - out, box.top + box.height + out)
            yield LOSS, 2, lattice(xs, ys)

    def letters(self) -> Iterator[tuple[float, float, str, str]]:
        """x, y, text and colour."""
        for y, x in np.argwhere(self.tile.tokens >= BLACK) if self.lettered else ():
            red, green, blue = bytes.fromhex(self.style.palette[self.fills[y, x]][1:])
            ink = "#000000" if 0.3 * red + 0.6 * green + 0.1 * blue > 125 else "#FFFFFF"
            yield x + 0.5, y + 0.5, self.style.name(self.tile.tokens[y, x]), ink

    def dots(self) -> Iterator[tuple[float, float, float]]:
        """x, y and radius. A dot keeps to the corner of a cell that has a digit."""
        at, radius = (0.2, 0.13) if self.lettered else (0.5, 0.24)
        for y, x in () if self.tile.dots is None else np.argwhere(self.tile.dots):
            yield x + at, y + at, radius


def svg(tile: Tile, style: Style) -> str:
    drawing = Drawing(tile, style)
    if not tile.tokens.size:
        return ""
    # One path for each colour, made of its runs of cells.
    starts = np.diff(drawing.fills, axis=1, prepend=-1) != 0
    lengths = np.diff(np.flatnonzero(starts), append=starts.size).tolist()
    runs: dict[int, list[str]] = {}
    for (y, x), fill, length in zip(
        np.argwhere(starts).tolist(), drawing.fills[starts].tolist(), lengths, strict=True
    ):
        runs.setdefault(fill, []).append(f"M{x} {y}h{length}v1h-{length}z")
    parts = [f'<path fill="{style.palette[fill]}" d="{"".join(path)}"/>' for fill, path in runs.items()]
    for colour, width, segments in drawing.lines():
        path = "".join("M{} {}L{} {}".format(*segment) for segment in segments)
        parts.append(f'<path stroke="{colour}" stroke-width="{width / drawing.cell:.4f}" d="{path}"/>')
    parts += [
        f'<text x="{x}" y="{y + 0.26}" fill="{ink}">{text}</text>' for x, y, text, ink in drawing.letters()
    ]
    parts.append('<g fill="#fff" stroke="#000" stroke-width=".08" shape-rendering="auto">')
    parts += [f'<circle cx="{x}" cy="{y}" r="{radius}"/>' for x, y, radius in drawing.dots()]
    return (
        f'<svg viewBox="0 0 {drawing.width} {drawing.height}" width="{drawing.width * drawing.cell}" '
        f'height="{drawing.height * drawing.cell}" opacity="{0.35 if tile.faded else 1}" overflow="visible" '
        'shape-rendering="crispEdges" stroke-linecap="square" font-size=".72" text-anchor="middle" '
        f'style="display:block;outline:1px solid #8888">{"".join(parts)}</g></svg>'
    )


def heights(sheet: Sheet, style: Style) -> list[int]:
    """The pixels that each row of tiles needs, so that the columns line up."""
    depth = max((len(column.tiles) for column in sheet), default=0)
    rows = [
        [Drawing(column.tiles[at], style) for column in sheet if at < len(column.tiles)]
        for at in range(depth)
    ]
    return [max(each.height * each.cell for each in row) for row in rows]


def sheet_html(sheet: Sheet, style: Style) -> str:
    rows, columns = heights(sheet, style), []
    for column in sheet:
        tiles = (
            f'<div class="nbkit-muted" style="font-size:11px;margin-top:4px">'
            f"{escape(tile.caption)}&nbsp;</div>"
            f'<div style="min-height:{height}px">{svg(tile, style)}</div>'
            for tile, height in zip(column.tiles, [*rows[: len(column.tiles) - 1], 0], strict=True)
        )
        columns.append(f"<div><b>{escape(column.title)}</b>&nbsp;{''.join(tiles)}</div>")
    return f'<div style="display:flex;flex-wrap:wrap;gap:12px 16px;padding:3px">{"".join(columns)}</div>'
