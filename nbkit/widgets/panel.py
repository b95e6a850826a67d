"""What every widget shares: errors beside their controls, careful saving, and a picture for no kernel."""

import base64
import contextlib
import functools
import signal
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any

import anywidget
import ipywidgets as w
from IPython.core.getipython import get_ipython
from IPython.display import display
from matplotlib.figure import Figure

from nbkit.core.errors import DataError, DataWarning, Finding, gathered_warnings, warn
from nbkit.core.files import Stamp, stamp
from nbkit.formats.text import read_text
from nbkit.plots.style import ORANGE, escape, to_png

# What nbkit asks of the notebook's kernel: plain messages, and no widget left over from an earlier run.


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


# The pieces that panels are laid out with, and safe HTML.


class Section(w.VBox):
    """Some controls, over a line for their errors and warnings. Below them, it moves nothing in use."""

    def __init__(self, *children: w.Widget) -> None:
        self.messages = w.HTML().add_class("nbkit-messages")
        super().__init__([*children, self.messages])


def row(*children: w.Widget) -> Section:
    """Controls side by side, which wrap rather than clip."""
    return Section(w.HBox(children, layout={"flex_flow": "row wrap", "align_items": "center"}))


def tabs(pages: Mapping[str, w.Widget]) -> w.Tab:
    return w.Tab(list(pages.values()), titles=list(pages))


def path_to(wanted: w.Widget, root: w.Widget) -> list[w.Widget]:
    """The widgets from `wanted` up to `root`. Empty, if it is not among them."""
    if root is wanted:
        return [root]
    for child in getattr(root, "children", ()):
        below = path_to(wanted, child)
        if below:
            return [*below, root]
    return []


def close_tree(widget: w.Widget) -> None:
    """Close a widget, its children, and the layout and style widgets that each of them owns."""
    for part in (*getattr(widget, "children", ()), getattr(widget, "layout", 0), getattr(widget, "style", 0)):
        if isinstance(part, w.Widget):
            close_tree(part)
    widget.close()


def note(text: object, level: str = "info") -> str:
    """`level` is "info", "good", "warning" or "error"."""
    return f'<div class="nbkit-note nbkit-{level}">{escape(text)}</div>'


def findings_html(findings: Iterable[Finding]) -> str:
    return "".join(note(f"{finding.where}: {finding.text}", finding.level) for finding in findings)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table of cells that are HTML already."""
    body = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return "<table><tr>" + "".join(f"<th>{cell}</th>" for cell in header) + f"</tr>{body}</table>"


# The base of the views that the browser draws itself, from the JavaScript and CSS in static/.


_STATIC = Path(__file__).parent / "static"
STYLES = "".join(read_text(path) for path in sorted(_STATIC.glob("*.css")))


def script(*names: str) -> str:
    """One module of common.js and the named files. anywidget loads it from memory, where imports fail."""
    return "\n".join(read_text(_STATIC / f"{name}.js") for name in ("common", *names))


class View(anywidget.AnyWidget):
    """A subclass sets `_esm = script(...)`. Its script puts users' text on the page only as text nodes."""

    _css = STYLES


class Panel(w.VBox):
    """A box of controls and views.

    In live Lab a callback's exception goes to a closed console and the chart goes stale. So a panel opens
    inside `_opening()` and acts inside `_reporting()`, which show errors and DataWarnings in the panel.
    """

    def __init__(self) -> None:
        self.error: Exception | None = None  # of the latest action
        self._standing = w.HTML()  # warnings from opening the data, which no action outdates
        self._told: list[str] = []
        self._body = w.VBox()
        self._whole = Section(self._body)
        self._section = self._whole  # where the latest action was, and its messages are
        self._busy = False
        self._turn = threading.RLock()  # the kernel may hear two controls on two threads at once
        self._asked: tuple[Path, Stamp] | None = None  # the file that the next click may replace
        style = w.HTML(f"<style>{STYLES}</style>", layout={"display": "none"})
        super().__init__([style, self._standing, self._whole], layout={"max_width": "1100px"})
        self.add_class("nbkit")
        close_on_rerun(self)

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
            with self._turn:
                if not self._busy:
                    with self._reporting(event if isinstance(event, w.Button) else event["owner"]):
                        action()

        for control in [controls] if isinstance(controls, w.Widget) else controls:
            if isinstance(control, w.Button):
                control.on_click(react)
            else:
                control.observe(react, "selected_index" if isinstance(control, w.Tab) else trait)

    @contextlib.contextmanager
    def _opening(self) -> Iterator[None]:
        with self._reporting() as texts:
            yield
        if self.error is not None and wants_plain_messages():
            raise self.error
        self._told = list(dict.fromkeys(texts))
        self._standing.value = "".join(note(text, "warning") for text in self._told)
        self._whole.messages.value = error_html(self.error)

    @contextlib.contextmanager
    def _reporting(self, control: w.Widget | None = None) -> Iterator[list[str]]:
        """Messages go under the nearest Section around `control`, in place of the last action's."""
        asked_before = self._asked
        self.error, self._busy = None, True
        with gathered_warnings() as texts:
            try:
                yield texts
            except Exception as error:
                self.error = error
            finally:
                self._busy = False
        if self._asked is asked_before:  # the user has gone on to something else
            self._asked = None
        notes = [note(text, "warning") for text in dict.fromkeys(texts) if text not in self._told]
        self._tell(control, error_html(self.error) + "".join(notes))

    def _tell(self, control: w.Widget | None, html: str) -> None:
        around = path_to(control, self) if html and control else []
        section = next((each for each in around if isinstance(each, Section)), self._whole)
        if section is not self._section:
            self._section.messages.value = ""
        self._section, section.messages.value = section, html

    def _write(self, typed: str, save: Callable[[Path], None], advice: str = "") -> str:
        """Save to a typed path, and say so in HTML. Replacing a file takes two clicks in a row, each time."""
        if not typed.strip():
            raise ValueError("Give the file a name.")
        path = Path(typed.strip()).expanduser().resolve()
        if path.is_dir():
            raise ValueError(f"{path} is a folder. Give a file's name.")
        if path.exists() and self._asked != (path, stamp(path)):
            self._asked = path, stamp(path)
            warn(f"{path} exists. Click again to replace it.")
            return ""
        save(path)
        return note(f"Saved {path}{advice}", "good")

    def _repr_mimebundle_(self, **kwargs: Any) -> dict[str, Any]:
        bundle = super()._repr_mimebundle_(**kwargs)
        bundle["text/plain"] = f"{type(self).__name__}: {self.error or 'run this cell to use the controls'}"
        if self.error is None:
            bundle["image/png"] = base64.b64encode(to_png(self.figure())).decode()
        return bundle


def error_html(error: Exception | None) -> str:
    """An error that nbkit raised is its message. Any other needs its traceback to be understood."""
    if error is None:
        return ""
    return note(error if is_ours(error) else "".join(traceback.format_exception(error)), "error")


# Long work in a thread of its own, so that the kernel stays free to hear Stop.


_QUIET_SECONDS = 0.5  # longer than the gap between the cells of Run All
_JOIN_SECONDS = 5  # work that is stuck in the user's code must not hang the notebook too
_running: set["Job"] = set()


class Job:
    """Calls `work(job)`, which should return soon after `job.stopped` is set. An interrupt sets it too.

    With `when_idle`, it begins once the notebook has no more cells to run, or someone waits for it.
    """

    def __init__(self, work: Callable[["Job"], None], name: str, when_idle: bool = False) -> None:
        self.stopped = threading.Event()
        self.cells_ran = False  # whether the work has had to share the kernel with a later cell
        self._work, self._go = work, threading.Event()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        _running.add(self)
        _watch_kernel()
        self._thread.start()
        if when_idle:
            _when_idle(self._go.set)
        else:
            self._go.set()

    def stop(self) -> None:
        self.stopped.set()
        self._go.set()

    def end(self) -> None:
        """Stop, and let the thread finish."""
        self.stop()
        self._thread.join(_JOIN_SECONDS)

    def wait(self) -> None:
        self._go.set()
        try:
            while self._thread.is_alive():
                time.sleep(0.02)  # an interrupt inside `join` would mark the thread as ended
        except KeyboardInterrupt:
            self.end()
            raise

    def _run(self) -> None:
        self._go.wait()
        self.cells_ran = False
        try:
            self._work(self)
        finally:
            _running.discard(self)


def _when_idle(action: Callable[[], object]) -> None:
    """Call `action` in the kernel's main thread once no cell has run for a moment. With no kernel, now."""
    kernel = getattr(get_ipython(), "kernel", None)
    if kernel is None:
        action()
        return

    def check(cells_before: int | None) -> None:
        if kernel.shell.execution_count == cells_before:
            action()
        else:
            kernel.io_loop.call_later(_QUIET_SECONDS, check, kernel.shell.execution_count)

    kernel.io_loop.add_callback(check, None)


@functools.cache
def _watch_kernel() -> None:
    """Tell the jobs of cells and interrupts. Left alone, the kernel ignores an interrupt between cells."""
    shell = get_ipython()
    if shell is None or not hasattr(shell, "kernel"):
        return

    def stop_all(*_: Any) -> None:
        for job in list(_running):
            job.stop()

    def before_cell(_: Any) -> None:
        for job in list(_running):
            job.cells_ran = True

    def after_cell(result: Any) -> None:
        if result is not None and isinstance(result.error_in_exec, KeyboardInterrupt):
            stop_all()

    def between_cells() -> None:
        if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
            signal.signal(signal.SIGINT, stop_all)

    shell.events.register("pre_run_cell", before_cell)
    shell.events.register("post_run_cell", after_cell)
    _when_idle(between_cells)
