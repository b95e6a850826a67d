"""What every widget is built on: `Panel`, the pieces that it is laid out with, and `View`."""

import base64
import contextlib
import copy
import re
import threading
import traceback
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets as w
import traitlets
from IPython.core.getipython import get_ipython
from matplotlib.figure import Figure

from nbkit.core.errors import Finding, gathered_warnings
from nbkit.plots.style import escape, to_png
from nbkit.widgets.notebook import in_terms_of_settings, is_ours, wants_plain_messages

_STATIC = Path(__file__).parent / "static"
_STYLES = "".join(path.read_text("utf-8") for path in sorted(_STATIC.glob("*.css")))
_IMPORT = re.compile(r'(?<=from ")\./(\w+\.js)(?=")')

_acting: ContextVar["Panel | None"] = ContextVar("acting", default=None)  # whose action this thread is in
_panels_by_cell: dict[str, tuple[str, list["Panel"]]] = {}  # with the run of the cell that made them
_changes_by_place: dict[tuple[str, str], dict[str, tuple[Any, Any]]] = {}  # as asked for, and as left


class Default(int):
    """An argument's default, told from the same number passed, so that a file's setting can win over it."""


class Panel(w.VBox):
    """A box of controls and views.

    In live Lab a callback's exception goes to a closed console and the chart goes stale. So a panel opens
    inside `_opening()` and acts through `_on`, which show errors and DataWarnings in the panel.
    """

    def __init__(self) -> None:
        self.error: Exception | None = None  # of the latest action
        self._standing = w.HTML()  # what opening had to say, which no action outdates
        self._told: list[str] = []
        self._body = w.VBox()
        self._whole = Section(self._body)
        self._section = self._whole  # where the latest action was, and its messages are
        self._turn = threading.RLock()  # the kernel may hear two controls on two threads at once
        self._leave_changes: Callable[[], None] = lambda: None
        style = w.HTML(f"<style>{_STYLES}</style>", layout={"display": "none"})
        super().__init__([style, self._standing, self._whole], layout={"max_width": "1100px"})
        self.add_class("nbkit")
        self._cell = _take_over_cell(self)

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

    def _on(
        self, controls: w.Widget | Iterable[w.Widget], action: Callable[[], object], trait: str = "value"
    ) -> None:
        """Run `action` when the user changes or clicks a control, but not when another action sets it."""

        def react(event: Any) -> None:
            if _acting.get() is not self:
                with self._reporting(event if isinstance(event, w.Button) else event["owner"]):
                    action()

        for control in [controls] if isinstance(controls, w.Widget) else controls:
            if isinstance(control, w.Button):
                control.on_click(react)
            else:
                control.observe(react, "selected_index" if isinstance(control, w.Tab) else trait)

    def _keep(self, about: object, **items: w.Widget | tuple[Any, ...]) -> None:
        """Give `items` what the reader had changed them to when this cell last ran, and so on next time.

        `about` names the data, and must be the same. An item is a control, or (object, attribute). If it
        opens with another value than last time, its argument has changed, and wins. Where the value depends
        on more than one argument, a third element gives the one that counts.
        """
        places = {name: item if isinstance(item, tuple) else (item, "value") for name, item in items.items()}
        opened = {name: copy.deepcopy(getattr(place[0], place[1])) for name, place in places.items()}
        asked = {name: repr(place[2:]) if place[2:] else opened[name] for name, place in places.items()}
        key, kept = (self._cell, f"{type(self).__name__} {about!r}"), []
        for name, (was_asked, left) in _changes_by_place.pop(key, {}).items():
            if name in asked and asked[name] == was_asked and opened[name] != left:
                with contextlib.suppress(ValueError, traitlets.TraitError):  # it may no longer be possible
                    setattr(places[name][0], places[name][1], left)
                    kept.append(name.replace("_", " "))
        if kept:
            self._standing.value += note(f"Kept as you left it before this rerun: {', '.join(kept)}.")

        def leave_changes() -> None:
            left = {name: getattr(place[0], place[1]) for name, place in places.items()}
            _changes_by_place[key] = {
                name: (asked[name], left[name]) for name in left if left[name] != opened[name]
            }

        self._leave_changes = leave_changes

    @contextlib.contextmanager
    def _opening(self) -> Iterator[None]:
        with self._reporting() as texts:
            yield
        if self.error is not None and wants_plain_messages():
            raise self.error
        self._told = texts
        self._standing.value += _warnings_html(texts)
        self._whole.messages.value = error_html(self.error)

    @contextlib.contextmanager
    def _reporting(self, control: w.Widget | None = None) -> Iterator[list[str]]:
        """One action. Its messages go under the nearest Section around `control`, in place of the last's."""
        with self._turn, gathered_warnings() as texts:
            self.error, token = None, _acting.set(self)
            try:
                yield texts
            except Exception as error:
                self.error = error
            finally:
                _acting.reset(token)
            html = error_html(self.error) + _warnings_html(text for text in texts if text not in self._told)
            around = _path_to(control, self) if html else []
            section = next((each for each in around if isinstance(each, Section)), self._whole)
            if section is not self._section:
                self._section.messages.value = ""
            self._section, section.messages.value = section, html

    def _repr_mimebundle_(self, **kwargs: Any) -> dict[str, Any]:
        """With a picture, for readers who have no kernel."""
        bundle = super()._repr_mimebundle_(**kwargs)
        bundle["text/plain"] = f"{type(self).__name__}: {self.error or 'run this cell to use the controls'}"
        if self.error is None:
            bundle["image/png"] = base64.b64encode(to_png(self.figure())).decode()
        return bundle


def _take_over_cell(panel: Panel) -> str:
    """Close the panels of the running cell's last run, or each rerun would leave one in the kernel.

    Returns the cell's id, which is empty outside Lab.
    """
    kernel = getattr(get_ipython(), "kernel", None)
    request = kernel.get_parent() if kernel else {}
    cell = request.get("metadata", {}).get("cellId", "")
    if cell:
        run, panels = _panels_by_cell.get(cell, ("", []))
        while panels and run != request["header"]["msg_id"]:
            panels[-1]._leave_changes()
            panels.pop().close()
        _panels_by_cell[cell] = request["header"]["msg_id"], [*panels, panel]
    return cell


class Section(w.VBox):
    """Some controls, over a line for their errors and warnings. Below them, it moves nothing in use."""

    def __init__(self, *children: w.Widget) -> None:
        self.messages = w.HTML().add_class("nbkit-messages")
        super().__init__([*children, self.messages])

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Show this block's error and warnings here, apart from those of the action that it is part of."""
        failure = None
        with gathered_warnings() as texts:
            try:
                yield
            except Exception as error:
                failure = error
        self.messages.value = error_html(failure) + _warnings_html(texts)


def row(*children: w.Widget) -> Section:
    """Controls side by side, which wrap rather than clip."""
    return Section(w.HBox(children).add_class("nbkit-row"))


def tabs(pages: Mapping[str, w.Widget]) -> w.Tab:
    return w.Tab(list(pages.values()), titles=list(pages))


def close_tree(widget: w.Widget) -> None:
    """Close a widget, its children, and the layout and style widgets that each of them owns."""
    for part in (*getattr(widget, "children", ()), getattr(widget, "layout", 0), getattr(widget, "style", 0)):
        if isinstance(part, w.Widget):
            close_tree(part)
    widget.close()


def _path_to(wanted: w.Widget | None, root: w.Widget) -> list[w.Widget]:
    """The widgets from `wanted` up to `root`. Empty, if it is not among them."""
    if root is wanted:
        return [root]
    for child in getattr(root, "children", ()):
        if below := _path_to(wanted, child):
            return [*below, root]
    return []


def note(text: object, level: str = "info") -> str:
    """`level` is "info", "good", "warning" or "error"."""
    return f'<div class="nbkit-note nbkit-{level}">{escape(text)}</div>'


def findings_html(findings: Iterable[Finding]) -> str:
    return "".join(note(f"{finding.where}: {finding.text}", finding.level) for finding in findings)


def error_html(error: Exception | None) -> str:
    """An error that nbkit raised is its message. Any other needs its traceback to be understood."""
    if error is None:
        return ""
    text = in_terms_of_settings(error) if is_ours(error) else "".join(traceback.format_exception(error))
    return note(text, "error")


def _warnings_html(texts: Iterable[str]) -> str:
    return "".join(note(in_terms_of_settings(text), "warning") for text in dict.fromkeys(texts))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table of cells that are HTML already."""
    body = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return "<table><tr>" + "".join(f"<th>{cell}</th>" for cell in header) + f"</tr>{body}</table>"


class View(anywidget.AnyWidget):
    """What the browser draws itself. A subclass sets `_esm = module(name)`, and declares its traits."""

    _css = _STYLES
    _id = traitlets.Unicode().tag(sync=True)  # by which `caughtUp`, in common.js, finds the model

    def __init__(self, **traits: Any) -> None:
        name = uuid.uuid4().hex
        super().__init__(model_id=name, _id=name, **traits)


def module(name: str) -> str:
    """static/`name`.js, for a View. It should put users' text on the page only as text nodes."""
    imports = f'import view from "./{name}.js"; import {{ caughtUp }} from "./common.js";'
    return _linked(imports + "export default caughtUp(view);")


def _linked(source: str) -> str:
    """anywidget loads a module from memory, where it has no neighbours, so imports become data URLs."""

    def url(found: re.Match[str]) -> str:
        imported = _linked((_STATIC / found[1]).read_text("utf-8"))
        return "data:text/javascript;base64," + base64.b64encode(imported.encode()).decode()

    return _IMPORT.sub(url, source)
