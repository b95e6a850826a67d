"""What every widget shares: errors shown in place, a picture for readers with no kernel, and safe HTML."""

import base64
import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import ipywidgets as w
from IPython.core.getipython import get_ipython
from matplotlib.figure import Figure

from nbkit.errors import Finding, gathered_warnings
from nbkit.figures import escape, to_png

# Colours come from Lab's variables, or are translucent, so both themes work.
_STYLE = """<style>
.nbkit .widget-html-content { line-height: 1.45; min-width: 0; color: var(--jp-ui-font-color1); }
.nbkit .widget-inline-hbox .widget-label { width: auto; margin-left: 4px; }
[data-jp-theme-light=false] .nbkit .widget-dropdown > select {
  appearance: auto; background-image: none; padding-right: 0; }
.nbkit table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
.nbkit th, .nbkit td { padding: 2px 14px 2px 0; text-align: left; vertical-align: top; }
.nbkit th { border-bottom: 1px solid var(--jp-border-color1); }
.nbkit-note { padding: 3px 8px; margin: 2px 0; overflow-wrap: anywhere; white-space: pre-wrap; }
.nbkit-info { border-left: 3px solid #3b7dd8; background: #3b7dd81a; }
.nbkit-warning { border-left: 3px solid #e8892b; background: #e8892b22; }
.nbkit-error { border-left: 3px solid #d6453d; background: #d6453d22; }
.nbkit-muted { color: var(--jp-ui-font-color2); }
.nbkit-text { font-family: var(--jp-code-font-family); white-space: pre-wrap; overflow-wrap: anywhere; }
</style>"""
_PANELS_BY_CELL: dict[str, tuple[str, list["Panel"]]] = {}


class Panel(w.VBox):
    """A box of controls and views under a line of messages.

    In live Lab a callback's exception goes to a closed console and the chart goes stale. So all work
    runs inside `_reporting()`, which shows errors and DataWarnings in the panel.
    """

    def __init__(self) -> None:
        self.error: Exception | None = None  # of the latest action, for notebooks to assert on
        self._messages = w.HTML()
        self._body = w.VBox()
        self._busy = False
        self._standing: list[str] | None = None  # warnings from opening the data, which no action outdates
        self._may_replace: Path | None = None
        style = w.HTML(_STYLE, layout={"display": "none"})
        super().__init__([style, self._messages, self._body], layout={"max_width": "940px"})
        self.add_class("nbkit")
        _replace_earlier_panels(self)

    def __getattr__(self, name: str) -> Any:
        """A panel that could not open has none of its controls or results, and should say why."""
        state = vars(self)
        if state.get("error") and not state["_body"].children:
            raise AttributeError(f"{type(self).__name__} has no {name!r}, as it did not open: {self.error}")
        return super().__getattribute__(name)

    def figure(self) -> Figure:
        """What the panel shows now, as one figure."""
        raise NotImplementedError

    def close(self) -> None:
        """Close the controls too: the kernel keeps every widget, and all it refers to, until then."""
        for child in getattr(self, "children", ()):
            close_tree(child)
        super().close()

    def _show(self, *children: w.Widget) -> None:
        self._body.children = children

    def _on(self, controls: w.Widget | Iterable[w.Widget], action: Callable[[], object]) -> None:
        """Run `action` when the user changes or clicks a control, but not when another action sets it."""

        def react(_: object) -> None:
            if not self._busy:
                with self._reporting():
                    action()

        for control in [controls] if isinstance(controls, w.Widget) else controls:
            if isinstance(control, w.Button):
                control.on_click(react)
            else:
                control.observe(react, "selected_index" if isinstance(control, w.Tab) else "value")

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        self.error, self._busy = None, True
        with gathered_warnings() as texts:
            try:
                yield
            except Exception as error:
                self.error = error
            finally:
                self._busy = False
        self._standing = texts if self._standing is None else self._standing
        notes = [note(text, "warning") for text in dict.fromkeys(self._standing + texts)]
        if self.error is not None:
            expected = isinstance(self.error, ValueError | OSError | ImportError)
            notes.insert(0, note(self.error if expected else repr(self.error), "error"))
        self._messages.value = "".join(notes)

    def _write(self, typed: str, save: Callable[[Path], None], advice: str = "") -> str:
        """Save to a typed path, and say so in HTML. Replacing someone's file takes a second click."""
        path = Path(typed.strip()).expanduser().resolve()
        confirmed, self._may_replace = path == self._may_replace, path
        if path.is_dir():
            raise ValueError(f"{path} is a folder. Give a file's name.")
        if path.exists() and not confirmed:
            return note(f"{path} exists. Click again to replace it.", "warning")
        save(path)
        return note(f"Saved {path}{advice}")

    def _repr_mimebundle_(self, **kwargs: Any) -> dict[str, Any]:
        bundle = super()._repr_mimebundle_(**kwargs)
        bundle["text/plain"] = f"{type(self).__name__}: {self.error or 'run this cell to use the controls'}"
        if self.error is None:
            bundle["image/png"] = base64.b64encode(to_png(self.figure())).decode()
        return bundle


class FigureView(w.Image):
    """Shows one figure at a time, shrunk to fit a narrow window."""

    def __init__(self) -> None:
        super().__init__(format="png", layout={"max_width": "100%", "align_self": "flex-start"})

    def show(self, figure: Figure) -> None:
        self.value = to_png(figure)


def _replace_earlier_panels(panel: Panel) -> None:
    """Close the panels that this cell made when it last ran, or each rerun would leave one in the kernel."""
    kernel = getattr(get_ipython(), "kernel", None)
    request = kernel.get_parent() if kernel else {}
    if cell := request.get("metadata", {}).get("cellId"):
        run, panels = _PANELS_BY_CELL.get(cell, (None, []))
        if run != request["header"]["msg_id"]:
            while panels:
                panels.pop().close()
        _PANELS_BY_CELL[cell] = request["header"]["msg_id"], [*panels, panel]


def close_tree(widget: w.Widget) -> None:
    """Close a widget, its children, and the layout and style widgets that each of them owns."""
    for part in (*getattr(widget, "children", ()), getattr(widget, "layout", 0), getattr(widget, "style", 0)):
        if isinstance(part, w.Widget):
            close_tree(part)
    widget.close()


def note(text: object, level: str = "info") -> str:
    return f'<div class="nbkit-note nbkit-{level}">{escape(text)}</div>'


def findings_html(findings: Iterable[Finding]) -> str:
    return "".join(note(f"{finding.where}: {finding.text}", finding.level) for finding in findings)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table of cells that are HTML already."""
    body = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return "<table><tr>" + "".join(f"<th>{cell}</th>" for cell in header) + f"</tr>{body}</table>"


def row(*children: w.Widget) -> w.HBox:
    """Controls side by side, which wrap rather than clip."""
    return w.HBox(children, layout={"flex_flow": "row wrap", "align_items": "center"})


def tabs(pages: Mapping[str, w.Widget]) -> w.Tab:
    return w.Tab(list(pages.values()), titles=list(pages))
