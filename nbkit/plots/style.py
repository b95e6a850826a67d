"""What every plot shares: the canvas, colours, users' text, and saving. No pyplot: it keeps figures.

A plot may also declare, in its data's units, `Marks` to hover over or click and a `Rule` to drag. A saved
figure ignores them, and the `Chart` widget turns them into pixels.
"""

import contextlib
import html
import io
import itertools
import re
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from nbkit.core.errors import check_choice
from nbkit.core.files import StrPath, writing

_DRAWING = threading.Lock()  # matplotlib's settings are the process's, and a sweep draws from its thread

DPI = 100
WIDTH = 9.0  # inches: fits a notebook beside Lab's file browser on a laptop
BLUE, ORANGE, GREEN, RED, GREY = "#3b7dd8", "#e8892b", "#3d9e57", "#d6453d", "#8c8c8c"

# Mid-tones, so that each shows on a white figure and in either of Lab's themes.
_PALETTE = (
    *(BLUE, ORANGE, GREEN, RED, "#8e63ce", "#20b2b8", "#e06bb5", "#9c6b45"),
    *("#b5b01e", "#7f8c9a", "#86c5f0", "#f2c14e", "#8fd18b", "#f59c94", "#c3a6ec", "#176f6b"),
)
_LUMA = np.array([0.3, 0.59, 0.11])  # how much red, green and blue count to the eye
RULE_ID = "nbkit-still-rule"

Shape = Literal["line", "dot", "column", "bar", "cell"]


class _Figure(Figure):
    def _repr_png_(self) -> bytes:  # without pyplot, nothing else tells a notebook how to show a figure
        return to_png(self)


def new_figure(height: float, width: float = WIDTH) -> Figure:
    """Black on white. On a page, pure black and white become the theme's ink and paper: see `unthemed`."""
    return _Figure(figsize=(width, height), dpi=DPI, layout="constrained", facecolor="white")


def unthemed(colour: str) -> str:
    """For data that really is black or white, and must stay so in a dark theme."""
    return {"#000000": "#010101", "#ffffff": "#fefefe"}.get(to_hex(colour), colour)


def label(axes: Axes, title: str = "", x: str = "", y: str = "") -> None:
    """Title and axis labels in the house style."""
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.set_xlabel(x, fontsize=9)
    axes.set_ylabel(y, fontsize=9)
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)


def literal(text: object, most: int = 40) -> str:
    """Users' text for a plot: never mathematics or a control character, and with "…" where it is cut."""
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))
    if len(shown) > most:
        shown = f"{shown[: most // 2]}…{shown[most // 2 + 1 - most :]}"
    # A legend hides a label that starts with an underscore.
    return ("\u200b" if shown.startswith("_") else "") + shown.replace("$", r"\$")


def escape(text: object) -> str:
    """Users' text for HTML. Keep it out of a widget's description, which Lab typesets as mathematics."""
    return html.escape(sendable(text))


def sendable(text: object) -> str:
    """Half a surrogate pair, as from a file name that is not UTF-8, would fail the kernel's message."""
    return str(text).encode(errors="backslashreplace").decode()


def source_colours(names: Iterable[str]) -> dict[str, str]:
    """A distinct colour a name. Pass all of a corpus's sources, so that each keeps its colour everywhere."""
    ordered = sorted(set(names))
    colours = list(_PALETTE)
    if len(ordered) > len(colours):
        colours += _further_colours(len(ordered) - len(colours))
    return dict(zip(ordered, colours, strict=False))


def _further_colours(count: int) -> list[str]:
    """Mid-tones, each as far as it can be from the palette and from those before it."""
    cube = np.array(list(itertools.product(np.linspace(0.1, 0.9, 16), repeat=3)))
    brightness = cube @ _LUMA
    candidates = cube[(brightness > 0.33) & (brightness < 0.75)]

    def distance_from(colour: np.ndarray) -> np.ndarray:
        return np.square(candidates - colour) @ _LUMA

    nearest = np.min([distance_from(np.array(to_rgb(colour))) for colour in _PALETTE], axis=0)
    colours = []
    for _ in range(count):
        farthest = candidates[nearest.argmax()]
        nearest = np.minimum(nearest, distance_from(farthest))
        colours.append(to_hex(tuple(farthest)))
    return colours


def to_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with _drawing():
        figure.savefig(buffer, format="png", dpi=figure.dpi, metadata={"Software": None})
    return buffer.getvalue()


def to_themed_svg(figure: Figure) -> str:
    """An <svg> element whose black and white follow the page's `--nbkit-ink` and `--nbkit-paper`."""
    buffer = io.StringIO()
    with _drawing(), rc_context({"svg.fonttype": "none"}):
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    svg = buffer.getvalue()
    svg = re.sub(r"<style.*?</style>", "", svg[svg.index("<svg") :], count=1)  # it would style the whole page

    def theme(style: re.Match[str]) -> str:
        return style[0].replace("#000000", "var(--nbkit-ink)").replace("#ffffff", "var(--nbkit-paper)")

    return re.sub(r'<[^<>]* style="[^"]*"', theme, svg)


def save_figure(figure: Figure, path: StrPath) -> None:
    """Write a PNG, SVG or PDF, as the path's ending says."""
    ending = check_choice("the file's ending", Path(path).suffix.lower(), (".png", ".svg", ".pdf"))
    with writing(path) as file, _drawing():
        figure.savefig(file, format=ending[1:], dpi=2 * figure.dpi)


@contextlib.contextmanager
def _drawing() -> Iterator[None]:
    # A character that the font lacks shows as a box, which says so better than a warning a glyph.
    with _DRAWING, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


class Marks(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    tips: Sequence[str]
    shape: Shape
    title: str
    key: str | Sequence[str] | None
    colour: str | None


class Rule(NamedTuple):
    value: int
    name: str
    readings: Sequence[tuple[float, str]]
    shaded: bool


def add_marks(
    axes: Axes,
    x: ArrayLike,
    y: ArrayLike,
    tips: Sequence[str],
    *,
    shape: Shape = "dot",
    title: str = "",
    key: str | Sequence[str] | None = None,
    colour: str | None = None,
) -> None:
    """Give each point a tip, shown under `title`. Both are plain text, so users' names need no escaping.

    The pointer picks the nearest: along a "line", by x alone for a "column", by y alone for a "bar", and
    within half a unit for a heat map's "cell". A click selects `key`, which is one for all or one a point.
    """
    marks = Marks(np.asarray(x, float), np.asarray(y, float), tips, shape, title, key, colour)
    vars(axes).setdefault("nbkit_marks", []).append(marks)


def add_rule(
    axes: Axes, value: int, name: str, *, readings: Sequence[tuple[float, str]] = (), shaded: bool = False
) -> None:
    """A vertical line at a whole number. All the rules of one figure move together.

    `readings` are rising values, each with the text to show from there on, so that a drag needs no kernel.
    `shaded` tints what lies to the right.
    """
    axes.axvline(value, color="black", linestyle="--", linewidth=1, gid=RULE_ID)
    vars(axes)["nbkit_rule"] = Rule(value, name, readings, shaded)


def marks_of(axes: Axes) -> list[Marks]:
    return vars(axes).get("nbkit_marks", [])


def rule_of(axes: Axes) -> Rule | None:
    return vars(axes).get("nbkit_rule")
