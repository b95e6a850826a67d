"""What every plot shares: the canvas, colours, users' text, and saving. No pyplot: it keeps figures."""

import colorsys
import contextlib
import html
import io
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from nbkit.errors import check_choice
from nbkit.files import StrPath, writing
from nbkit.order import derive_key

DPI = 100
WIDTH = 9.0  # inches: fits a notebook beside Lab's file browser on a laptop
BLUE, ORANGE, GREEN, RED, GREY = "#3b7dd8", "#e8892b", "#3d9e57", "#d6453d", "#8c8c8c"

# Mid-tones, so that each shows on a white figure and in either of Lab's themes.
_PALETTE = (
    *(BLUE, ORANGE, GREEN, RED, "#8e63ce", "#20b2b8", "#e06bb5", "#9c6b45"),
    *("#b5b01e", "#7f8c9a", "#86c5f0", "#f2c14e", "#8fd18b", "#f59c94", "#c3a6ec", "#176f6b"),
)


class _Figure(Figure):
    def _repr_png_(self) -> bytes:  # without pyplot, nothing else tells a notebook how to show a figure
        return to_png(self)


def new_figure(height: float, width: float = WIDTH) -> Figure:
    """An opaque figure, which stays legible on a dark page."""
    return _Figure(figsize=(width, height), dpi=DPI, layout="constrained", facecolor="white")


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
    return html.escape(str(text).encode(errors="backslashreplace").decode())


def source_colours(names: Iterable[str]) -> dict[str, str]:
    """A distinct colour a name. Pass all of a corpus's sources, so that each keeps its colour everywhere."""
    colours = {}
    for index, name in enumerate(sorted(set(names))):
        if index < len(_PALETTE):
            colours[name] = _PALETTE[index]
        else:
            hue, shade = divmod(derive_key(name) % 3600, 10)
            colours[name] = to_hex(colorsys.hls_to_rgb(hue / 360, 0.4 + shade * 0.03, 0.6))
    return colours


def to_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with _any_script():
        figure.savefig(buffer, format="png", dpi=figure.dpi, metadata={"Software": None})
    return buffer.getvalue()


def save_figure(figure: Figure, path: StrPath) -> None:
    """Write a PNG, SVG or PDF, as the path's ending says."""
    ending = check_choice("the file's ending", Path(path).suffix.lower(), (".png", ".svg", ".pdf"))
    with writing(path) as file, _any_script():
        figure.savefig(file, format=ending[1:], dpi=2 * figure.dpi)


@contextlib.contextmanager
def _any_script() -> Iterator[None]:
    # A character that the font lacks shows as a box, which says so better than a warning a glyph.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield
