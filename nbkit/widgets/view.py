"""The base of the views that the browser draws itself, from the JavaScript and CSS in static/."""

from pathlib import Path

import anywidget

from nbkit.formats.text import read_text

_STATIC = Path(__file__).parent / "static"
STYLES = "".join(read_text(path) for path in sorted(_STATIC.glob("*.css")))


def script(*names: str) -> str:
    """One module of common.js and the named files. anywidget loads it from memory, where imports fail."""
    return "\n".join(read_text(_STATIC / f"{name}.js") for name in ("common", *names))


class View(anywidget.AnyWidget):
    """A subclass sets `_esm = script(...)`. Its script puts users' text on the page only as text nodes."""

    _css = STYLES
