"""Figures of grids, and of a set's sizes and colours."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PatchCollection
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from matplotlib.ticker import MaxNLocator, PercentFormatter

from nbkit.figures import BLUE, DPI, GREY, WIDTH, label, literal, new_figure
from nbkit.puzzles.drawing import Drawing, Sheet, Style, heights
from nbkit.puzzles.grids import BLACK

_LINE, _GAP, _LETTER = 18, 16, 6  # pixels
_POINT = 72 / DPI


def plot_sheet(sheet: Sheet, style: Style, title: str = "", below: Sheet = ()) -> Figure:
    """Laid out in whole pixels, as in the widgets, so that every cell of a grid is the same size."""
    rows = heights([*sheet, *below], style)
    band = _LINE + sum(rows) + _LINE * len(rows) + _GAP
    placed, x, y, right = [], _GAP, _GAP + _LINE * bool(title), int(WIDTH * DPI)
    for number, column in enumerate([*sheet, *below]):
        drawings = [Drawing(tile, style) for tile in column.tiles]
        texts = [len(literal(column.title)) + 3, *(len(tile.caption) for tile in column.tiles)]
        width = max([_LETTER * max(texts), *(each.width * each.cell for each in drawings)])
        if x > _GAP and (x + width > right or number == len(sheet)):
            x, y = _GAP, y + band
        placed.append((x, y, column.title, drawings))
        x, right = x + width + _GAP, max(right, width + 2 * _GAP)
    figure = new_figure((y + band) / DPI, right / DPI)
    figure.set_layout_engine("none")
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set_axis_off()
    axes.text(_GAP, _GAP, literal(title, 130), fontsize=9, va="center")
    for x, top, heading, drawings in placed:
        axes.text(x, top + _LINE - 4, literal(heading), fontsize=8.5, fontweight="bold")
        for at, drawing in enumerate(drawings):
            corner = top + _LINE * (at + 2) + sum(rows[:at])
            axes.text(x, corner - 5, drawing.tile.caption, fontsize=7.5, color="#555555")
            if drawing.tile.tokens.size:
                _draw(axes, drawing, x, corner)
    axes.set(xlim=(0, right), ylim=(y + band, 0), aspect="auto")
    return figure


def _draw(axes: Axes, drawing: Drawing, left: int, top: int) -> None:
    cell, corner = drawing.cell, np.array([left, top])
    extent = (left, left + drawing.width * cell, top + drawing.height * cell, top)
    pixels = to_rgba_array(drawing.style.palette, 0.35 if drawing.tile.faded else 1)[drawing.fills]
    # Enlarged here too, because some PDF and SVG viewers smooth a small image.
    axes.imshow(pixels.repeat(cell, 0).repeat(cell, 1), extent=extent, interpolation="none")
    for colour, width, segments in drawing.lines():
        ends = list(np.reshape(segments, (-1, 2, 2)) * cell + corner)
        axes.add_collection(
            LineCollection(ends, colors=colour, linewidths=width * _POINT, capstyle="projecting")
        )
    for x, y, text, ink in drawing.letters():
        at = (left + x * cell, top + (y + 0.26) * cell)
        axes.text(*at, text, color=ink, fontsize=0.72 * cell * _POINT, ha="center")
    dots = [Circle((left + x * cell, top + y * cell), radius * cell) for x, y, radius in drawing.dots()]
    axes.add_collection(PatchCollection(dots, facecolor="white", edgecolor="black", lw=0.08 * cell * _POINT))


def plot_dataset(pairs: pd.DataFrame, tasks: pd.DataFrame, style: Style) -> Figure:
    """From a Catalog's two tables."""
    arc = style.kind == "arc"
    figure = new_figure(5.4 if arc else 2.8)
    axes = figure.subplot_mosaic("iod;ccn" if arc else "c")
    counts = pairs[
        [token for token in pairs if isinstance(token, int) and token >= (BLACK if arc else 1)]
    ].sum()
    shares = counts / counts.sum()
    colours = [style.palette[token % len(style.palette)] for token in counts.index]
    bars = axes["c"].bar(list(map(style.name, counts.index)), shares, color=colours, edgecolor=GREY, lw=0.6)
    axes["c"].bar_label(bars, [f"{share:.1%}" for share in shares], fontsize=7)
    axes["c"].yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes["c"].margins(y=0.1)
    label(axes["c"], f"Cells by {'colour' if arc else 'token'}, in {len(pairs):,} pairs", y="share of cells")
    if not arc:
        return figure
    longest = tasks.side.max()
    for role in ("input", "output"):
        sizes = pairs[pairs[f"{role}_width"] > 0].value_counts([f"{role}_width", f"{role}_height"])
        widths, tall = np.reshape(list(sizes.index), (-1, 2)).T
        axes[role[0]].scatter(widths, tall, 4 + 110 * sizes / sizes.max(), BLUE, alpha=0.6, linewidths=0)
        axes[role[0]].set(xlim=(0, longest + 1), ylim=(0, longest + 1))
        label(axes[role[0]], f"{role.title()} sizes", "width (a larger dot is more grids)", "height")
    for key, column, title in [("d", "demos", "Demos a task"), ("n", "colours", "Colours a task")]:
        frequency = tasks[column].value_counts()
        axes[key].bar(frequency.index, frequency, color=BLUE)
        label(axes[key], title, column, "tasks")
    for key in "iodn":
        for axis in (axes[key].xaxis, axes[key].yaxis):
            axis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return figure
