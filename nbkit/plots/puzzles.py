"""Figures of grids, and of a set's sizes and colours."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PatchCollection
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Rectangle
from matplotlib.ticker import MaxNLocator, PercentFormatter

from nbkit.core.errors import counted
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
    dots,
    key_of,
    letters,
    lines,
)
from nbkit.plots.style import (
    BLUE,
    DPI,
    GREEN,
    GREY,
    RED,
    WIDTH,
    add_marks,
    label,
    literal,
    new_figure,
    unthemed,
)
from nbkit.puzzles.grids import BLACK

_LINE, _LETTER = 18, 5.5  # pixels
_POINT = 72 / DPI
_WIDTH = int(WIDTH * DPI)


class _Fit(NamedTuple):
    """A tile's pixels: of one cell, and of its slot in a row."""

    cell: int
    width: int
    height: int


def plot_sheet(sheet: Sheet, style: Style, title: str = "") -> Figure:
    """Laid out in whole pixels, as in the widgets, so that every cell of a grid is the same size."""
    figure = new_figure(1)
    figure.set_layout_engine("none")
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set_axis_off()
    axes.text(MARGIN, _LINE, literal(title, 130), fontsize=9)
    right, top = _WIDTH, _LINE + MARGIN
    for line in _wrap(sheet, style):
        depth = max(len(block.rows) for block in line)
        heights = [max(_row_height(block, at, style) for block in line) for at in range(depth)]
        left, bottom = 0, top
        for block in line:
            bottom = max(bottom, _draw_block(axes, block, style, left, top, heights))
            left += _block_width(block, style)
        right, top = max(right, left), bottom + MARGIN
    left = MARGIN
    for symbol, colour, text in key_of(sheet, style):
        axes.text(left, top + _LINE - 6, symbol, color=colour, fontsize=10)
        axes.text(left + _LINE, top + _LINE - 6, text, fontsize=8)
        left += 2 * _LINE + int(_LETTER * len(text))
    axes.set(xlim=(0, right), ylim=(top + _LINE, 0), aspect="auto")
    figure.set_size_inches(right / DPI, (top + _LINE) / DPI)
    return figure


def _fit(tile: Tile, block: Block, style: Style) -> _Fit:
    slot = int((int(block.share * _WIDTH) - 2 * MARGIN) * tile.share / block.share)
    height, width = tile.tokens.shape
    cell = int(np.clip((slot - GAP) // max(height, width, 1), style.least_cell, LARGEST_CELL))
    return _Fit(cell, max(slot, width * cell + GAP), height * cell)


def _block_width(block: Block, style: Style) -> int:
    return 2 * MARGIN + max(sum(_fit(tile, block, style).width for tile in row.tiles) for row in block.rows)


def _row_height(block: Block, at: int, style: Style) -> int:
    tiles = block.rows[at].tiles if at < len(block.rows) else ()
    return max((_fit(tile, block, style).height for tile in tiles), default=0)


def _wrap(sheet: Sheet, style: Style) -> list[list[Block]]:
    wrapped: list[list[Block]] = []
    room = 0
    for block in sheet.blocks:
        width = _block_width(block, style)
        if width > room:
            wrapped.append([])
            room = _WIDTH
        wrapped[-1].append(block)
        room -= width
    return wrapped


def _draw_block(axes: Axes, block: Block, style: Style, left: int, top: int, heights: list[int]) -> int:
    """Returns where the block ends."""
    width, y = _block_width(block, style), top
    if block.title:
        y += _LINE
        axes.text(left + MARGIN, y - 2, literal(block.title, width // 7), fontsize=8.5, fontweight="bold")
    if block.snug:
        heights = [_row_height(block, at, style) for at in range(len(block.rows))]
    for row, height in zip(block.rows, heights, strict=False):
        x = left + MARGIN
        if row.label:
            y += _LINE
            axes.text(x, y - 2, literal(row.label, width // 7), fontsize=8.5)
        y += _LINE
        for tile in row.tiles:
            fit = _fit(tile, block, style)
            colour = {"good": GREEN, "bad": RED}.get(tile.tone, "#555555")
            axes.text(x, y - 5, literal(tile.caption, int(fit.width / _LETTER)), fontsize=7, color=colour)
            if tile.tokens.size:
                _draw_tile(axes, tile, style, fit.cell, x, y)
            needed = max(tile.tokens.shape[1] * fit.cell, len(tile.caption) * LETTER) + 2 * GAP
            x += min(fit.width, needed) if block.snug else fit.width
        y += height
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
            axes.add_collection(
                LineCollection(ends, colors=colour, lw=thickness * _POINT, capstyle="projecting")
            )
    for x, y, text, ink in letters(tile, style):
        size = 0.72 * cell * _POINT
        axes.text(left + x * cell, top + y * cell, text, color=ink or "black", fontsize=size, ha="center")
    marks = [Circle((left + x * cell, top + y * cell), radius * cell) for x, y, radius in dots(tile, style)]
    axes.add_collection(PatchCollection(marks, facecolor="white", edgecolor="black", lw=0.08 * cell * _POINT))


def plot_dataset(pairs: pd.DataFrame, tasks: pd.DataFrame, style: Style) -> Figure:
    """From a Catalog's two tables."""
    arc = style.kind == "arc"
    figure = new_figure(5.4 if arc else 2.8)
    axes = figure.subplot_mosaic("iod;ccn" if arc else "c")
    lowest = BLACK if arc else 1
    tokens = [column for column in pairs if isinstance(column, int) and column >= lowest]
    counts = pairs[tokens].sum()
    shares = counts / counts.sum()
    colours = [unthemed(style.palette[token % len(style.palette)]) for token in counts.index]
    bars = axes["c"].bar(list(map(style.name, counts.index)), shares, color=colours, edgecolor=GREY, lw=0.6)
    axes["c"].bar_label(bars, [f"{share:.1%}" for share in shares], fontsize=7)
    tips = [
        f"{style.describe(token)}: {counted(n, 'cell')}, {shares[token]:.1%}" for token, n in counts.items()
    ]
    add_marks(axes["c"], range(len(shares)), shares, tips, shape="column")
    axes["c"].yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes["c"].margins(y=0.1)
    label(
        axes["c"],
        f"Cells by {'colour' if arc else 'token'}, in {counted(len(pairs), 'pair')}",
        y="share of cells",
    )
    if not arc:
        return figure
    longest = tasks.side.max()
    for role in ("input", "output"):
        sizes = pairs[pairs[f"{role}_width"] > 0].value_counts([f"{role}_width", f"{role}_height"])
        widths, tall = np.reshape(list(sizes.index), (-1, 2)).T
        axes[role[0]].scatter(widths, tall, 4 + 110 * sizes / sizes.max(), BLUE, alpha=0.6, linewidths=0)
        tips = [f"{height}×{width}: {counted(count, 'grid')}" for (width, height), count in sizes.items()]
        add_marks(axes[role[0]], widths, tall, tips)
        axes[role[0]].set(xlim=(0, longest + 1), ylim=(0, longest + 1))
        label(axes[role[0]], f"{role.title()} sizes", "width (a larger dot is more grids)", "height")
    for key, column, title in [("d", "demos", "Demos a task"), ("n", "colours", "Colours a task")]:
        frequency = tasks[column].value_counts()
        axes[key].bar(frequency.index, frequency, color=BLUE)
        tips = [f"{counted(n, 'task')} with {counted(value, column[:-1])}" for value, n in frequency.items()]
        add_marks(axes[key], frequency.index, frequency, tips, shape="column")
        label(axes[key], title, column, "tasks")
    for key in "iodn":
        for axis in (axes[key].xaxis, axes[key].yaxis):
            axis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return figure
