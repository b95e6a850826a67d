"""What every widget shares: errors beside their controls, careful saving, and a picture for no kernel."""

import base64
import contextlib
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import ipywidgets as w
from matplotlib.figure import Figure

from nbkit.core.errors import gathered_warnings, warn
from nbkit.core.files import Stamp, stamp
from nbkit.plots.style import to_png
from nbkit.widgets.kernel import close_on_rerun, is_ours, wants_plain_messages
from nbkit.widgets.layout import Section, close_tree, note, path_to
from nbkit.widgets.view import STYLES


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
