"""What nbkit asks of the notebook's kernel: plain messages, and no widget left over from an earlier run."""

import traceback
import warnings
from types import TracebackType
from typing import Any

import ipywidgets as w
from IPython.core.getipython import get_ipython
from IPython.display import display

from nbkit.core.errors import DataError, DataWarning
from nbkit.plots.style import ORANGE, escape

_EXPECTED = (ValueError, OSError, ImportError, TypeError)
_WARNING_STYLE = f"border-left:3px solid {ORANGE};padding:3px 8px"  # there may be no panel, so no CSS
_show_other_warning = warnings.showwarning
_widgets_by_cell: dict[str, tuple[str, list[w.Widget]]] = {}


def plain_messages() -> None:
    """In this notebook, show nbkit's errors with no traceback, and its warnings as notes.

    A widget that cannot open then raises its error too, so that Run All stops at the one message.
    """
    shell = get_ipython()
    if shell is not None:
        shell.set_custom_exc(_EXPECTED, _show_error)
        warnings.showwarning = _show_warning


def wants_plain_messages() -> bool:
    return getattr(get_ipython(), "custom_exceptions", None) is _EXPECTED


def close_on_rerun(widget: w.Widget) -> None:
    """Close the widgets that this cell made when it last ran, or each rerun would leave one in the kernel."""
    kernel = getattr(get_ipython(), "kernel", None)
    request = kernel.get_parent() if kernel else {}
    cell = request.get("metadata", {}).get("cellId")
    if cell:
        run, widgets = _widgets_by_cell.get(cell, (None, []))
        if run != request["header"]["msg_id"]:
            while widgets:
                widgets.pop().close()
        _widgets_by_cell[cell] = request["header"]["msg_id"], [*widgets, widget]


def is_ours(error: BaseException) -> bool:
    """Whether nbkit raised it on purpose, in which case its message says all that there is to say."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    module = frames[-1].f_globals.get("__name__", "") if frames else ""
    if isinstance(error, TypeError):  # Python's own words serve for a misspelt key among a setting's options
        return "unexpected keyword argument" in str(error) and module.startswith(("nbkit.", "__main__"))
    return isinstance(error, DataError | OSError) or (
        isinstance(error, _EXPECTED) and module.startswith("nbkit.")
    )


def _show_error(shell: Any, kind: type, error: Exception, trace: TracebackType, **_: Any) -> None:
    if is_ours(error):  # IPython shows what this hook returns in place of the traceback
        vars(error)["_render_traceback_"] = lambda: [f"{kind.__name__}: {error}"]
    shell.showtraceback((kind, error, trace))


def _show_warning(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
    if not issubclass(category, DataWarning):
        _show_other_warning(message, category, *where, **more)
        return
    html = f'<div style="{_WARNING_STYLE}">{escape(message)}</div>'
    display({"text/html": html, "text/plain": f"Warning: {message}"}, raw=True)
