"""One grid at a time: its tokens, its symmetries and colourings, and finding it on a canvas."""

import math
import re
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

PAD, EDGE, BLACK = 0, 1, 2  # ARC's tokens: colour c is BLACK + c
COLOURS = 10
VOCABULARY = BLACK + COLOURS
SIDE = 30

# TRM's and HRM's t0 to t7, as: transpose, then reverse the rows, then reverse the columns.
SYMMETRIES = np.array(
    [(0, 0, 0), (1, 1, 0), (0, 1, 1), (1, 0, 1), (0, 0, 1), (0, 1, 0), (1, 0, 0), (1, 1, 1)], bool
)
SYMMETRY_NAMES = (
    *("not turned", "turned 90° anticlockwise", "turned 180°", "turned 90° clockwise"),
    *("flipped left to right", "flipped top to bottom", "transposed", "flipped on the other diagonal"),
)
_INVERSES = (0, 3, 2, 1, 4, 5, 6, 7)
_SAME_COLOURS = tuple(range(COLOURS))
_VARIANT_NAME = re.compile(r"(.*)(\|\|\||_)t([0-7])\2([0-9]{10})", re.DOTALL)


def turn(grids: np.ndarray, symmetry: int) -> np.ndarray:
    """A view of one grid, or of a stack of them, under a symmetry."""
    transpose, rows, columns = SYMMETRIES[symmetry].tolist()
    grids = grids.swapaxes(-1, -2) if transpose else grids
    return grids[..., :: -1 if rows else 1, :: -1 if columns else 1]


class Variant(NamedTuple):
    """A task under a symmetry and a recolouring.

    Attributes:
        task: The task's id.
        symmetry: 0 to 7, as TRM and HRM number them: none, 90° anticlockwise, 180°, 90° clockwise,
            a flip left to right, a flip top to bottom, the transpose, a flip on the other diagonal.
        colours: Colour c becomes `colours[c]`.
    """

    task: str
    symmetry: int = 0
    colours: tuple[int, ...] = _SAME_COLOURS

    @classmethod
    def parse(cls, name: str) -> Self:
        """Read `name`, an entry of TRM's or HRM's identifiers.json. Any other text is a task as written."""
        match = _VARIANT_NAME.fullmatch(name)
        if not match or len(set(match[4])) < COLOURS:
            return cls(name)
        return cls(match[1], int(match[3]), tuple(map(int, match[4])))

    @property
    def name(self) -> str:
        """The entry for this variant in TRM's identifiers.json."""
        if self == Variant(self.task):
            return self.task
        return f"{self.task}|||t{self.symmetry}|||{''.join(map(str, self.colours))}"

    def apply(self, grid: ArrayLike) -> np.ndarray:
        """Turn and recolour `grid`, rows of colours 0 to 9 as the task has them."""
        turned = turn(np.asarray(grid), self.symmetry)
        return np.array(self.colours, np.uint8)[turned]

    def undo(self, grid: ArrayLike) -> np.ndarray:
        """The inverse of `apply`: take `grid`, in this variant's colours, back to the task as written."""
        turned_back = turn(np.asarray(grid), _INVERSES[self.symmetry])
        original_colours = np.argsort(self.colours).astype(np.uint8)
        return original_colours[turned_back]


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    def cut(self, canvas: np.ndarray) -> np.ndarray:
        return canvas[self.top : self.top + self.height, self.left : self.left + self.width]


def square(tokens: np.ndarray) -> np.ndarray:
    """Rows of tokens as square canvases."""
    side = math.isqrt(tokens.shape[-1])
    if side * side != tokens.shape[-1]:
        raise ValueError(f"{tokens.shape[-1]:,} tokens do not make a square grid")
    return tokens.reshape(*tokens.shape[:-1], side, side)


def from_channels(channels: np.ndarray) -> np.ndarray:
    """Tokens, from the number of each cell's channel in a one-hot grid."""
    return np.where((channels >= 0) & (channels < COLOURS), channels + BLACK, PAD)


def box_of(mask: np.ndarray) -> Box:
    """The smallest box around the true cells."""
    rows, columns = (np.flatnonzero(mask.any(axis)).tolist() for axis in (1, 0))
    if not rows:
        return Box(0, 0, 0, 0)
    return Box(rows[0], columns[0], rows[-1] + 1 - rows[0], columns[-1] + 1 - columns[0])


def cropped(canvas: np.ndarray) -> np.ndarray:
    """An ARC canvas's tokens without the padding and markers."""
    return box_of(canvas >= BLACK).cut(canvas)


def decode(canvas: np.ndarray, top: int, left: int) -> np.ndarray:
    """The colours of the largest rectangle with no padding or edge marker that starts at a corner.

    A model's output may be ragged. From the top left, this is the crop that TRM's evaluator makes.
    """
    coloured = (canvas >= BLACK) & (canvas < VOCABULARY)
    row_widths = np.logical_and.accumulate(coloured[top:, left:], axis=1).sum(axis=1)
    widths = np.minimum.accumulate(row_widths)  # of the rectangle that ends at each row
    areas = widths * np.arange(1, len(widths) + 1)
    last = int(np.argmax(areas))
    width = int(widths[last])
    box = Box(top, left, last + 1 if width else 0, width)
    return (box.cut(canvas) - BLACK).astype(np.uint8)
