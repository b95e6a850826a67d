"""The controls that widgets share: `Browser` to filter, page and select, `Saver`, and some small ones."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

import ipywidgets as w
import pandas as pd
import traitlets

from nbkit.core.errors import counted
from nbkit.core.files import Stamp, local_path, stamp
from nbkit.plots.style import sendable
from nbkit.widgets.notebook import in_terms_of_settings
from nbkit.widgets.panel import Panel, Section, View, close_tree, module, note


def button(description: str, tooltip: str = "") -> w.Button:
    return w.Button(description=description, tooltip=tooltip, layout={"width": "auto", "min_width": "36px"})


def checkbox(description: str) -> w.Checkbox:
    return w.Checkbox(description=description, indent=False, layout={"width": "auto", "margin": "2px 8px"})


def dropdown(description: str, options: Sequence[object] = ()) -> w.Dropdown:
    return w.Dropdown(description=description, options=options, layout={"width": "max-content"})


def counter(description: str, least: int = 0, most: int = 0) -> w.BoundedIntText:
    layout = {"width": f"calc({len(description)}ch + 80px)"}
    return w.BoundedIntText(least, min=least, max=max(least, most), description=description, layout=layout)


def text_box(description: str, width: int, value: str = "") -> w.Text:
    """Its value changes on Enter, or when the focus leaves it."""
    return w.Text(value, description=description, continuous_update=False, layout={"width": f"{width}px"})


class Clickable(View):
    """HTML in which a click on an element with `data-choice` sets `clicked["choice"]`."""

    _esm = module("clickable")
    value = traitlets.Unicode().tag(sync=True)
    clicked = traitlets.Dict().tag(sync=True)


class Browser(Section):
    """A row of controls that filter a table, page through what is left, and select one row of it.

    It draws no rows. Its owner does that from `on_page` and `current`, whenever `value` changes.

    Args:
        noun, plural: What a row is called.
        per_page: The rows on a page.
        search: The columns that the search box looks in. With none, there is no box.
        kind: The column whose values the menu offers. With none, there is no menu.
        select: Whether the arrows step through rows. If not, they turn pages.
        controls: The owner's own controls, to stand first in the row.
    """

    value = traitlets.Tuple()  # the search, the kind and the index

    def __init__(
        self,
        noun: str,
        plural: str = "",
        *,
        per_page: int = 1,
        search: Sequence[str] = (),
        kind: str | None = None,
        select: bool = True,
        controls: Sequence[w.Widget] = (),
    ) -> None:
        self._nouns, self._per_page, self._select = (noun, plural), per_page, select
        self._search_in, self._kind_in = search, kind
        self._rows = self.found = pd.DataFrame()
        self.search = w.Text(placeholder="search", layout={"width": "150px"})
        self.kind = dropdown("", [("all", None)])
        self.index, self.page = counter("", 1), counter("page" if select else "", 1)
        self._row_count, self._page_count = w.HTML(), w.HTML()
        back, forward = button("◀", "previous"), button("▶", "next")
        parts = [*controls, *([self.search] if search else []), *([self.kind] if kind else []), back]
        if select:
            parts += [self.index, forward, self._row_count]
            parts += [self.page, self._page_count] if per_page > 1 else []
        else:
            parts += [self.page, forward, self._page_count, self._row_count]
        super().__init__(w.HBox(parts).add_class("nbkit-row"))
        back.on_click(lambda _: self.step(-1))
        forward.on_click(lambda _: self.step(1))
        for control in (self.search, self.kind):
            control.observe(lambda _: self._filter(), "value")
        self.index.observe(lambda _: self._follow_index(), "value")
        self.page.observe(lambda _: self._follow_page(), "value")

    @property
    def first(self) -> int:
        """The number of the page's first row. Like `index`, it counts along `found` from 1."""
        return (self.page.value - 1) * self._per_page + 1

    @property
    def on_page(self) -> pd.DataFrame:
        return self.found.iloc[self.first - 1 : self.first - 1 + self._per_page]

    @property
    def current(self) -> pd.Series | None:
        return self.found.iloc[self.index.value - 1] if len(self.found) else None

    def show(self, rows: pd.DataFrame, stay: bool = False) -> None:
        """Browse `rows`, from the first that passes the filters, or with `stay` from the present index."""
        self._rows, index, kind = rows, self.index.value if stay else 1, self.kind.value
        with self.hold_trait_notifications():
            if self._kind_in:
                counts = rows[self._kind_in].value_counts()
                kinds = [(sendable(f"{each} ({count:,})"), each) for each, count in counts.items()]
                with self.kind.hold_sync():
                    self.kind.options = [("all", None), *kinds]
                    self.kind.index = 1 + counts.index.get_loc(kind) if kind in counts.index else 0
            self._filter(index)

    def step(self, by: int) -> None:
        (self.index if self._select else self.page).value += by

    def clear(self) -> None:
        """Empty the search, and show every kind."""
        self.search.value, self.kind.index = "", 0

    def close(self) -> None:
        """The controls that are not on show too."""
        for name in ("search", "kind", "index", "page", "_row_count", "_page_count"):
            if hasattr(self, name):
                close_tree(getattr(self, name))
        super().close()

    def _filter(self, index: int = 1) -> None:
        found = self._rows
        if self._kind_in and self.kind.value is not None:
            found = found[found[self._kind_in] == self.kind.value]
        if self._search_in and (text := self.search.value.strip()):
            columns = (found[name].fillna("").astype(str) for name in self._search_in)
            found = found[sum(each.str.contains(text, case=False, regex=False) for each in columns) > 0]
        self.found, pages = found, max(1, -(-len(found) // self._per_page))
        with self.hold_trait_notifications():  # so that the owner draws once
            self.index.max, self.page.max, self.index.value = max(1, len(found)), pages, index
            self._follow_index()
        among = "" if len(found) == len(self._rows) else f", among {len(self._rows):,}"
        count = counted(len(found), *self._nouns) + among
        self._row_count.value = f"of {count}" if self._select else f"({count})"
        self._page_count.value = f"of {pages:,}" if self._select else f"of {counted(pages, 'page')}"

    def _follow_index(self) -> None:
        self.page.value = (self.index.value - 1) // self._per_page + 1
        self.value = self.search.value, self.kind.value, self.index.value

    def _follow_page(self) -> None:
        if not self.first <= self.index.value < self.first + self._per_page:
            self.index.value = self.first


class Saver(Section):
    """A path, and a button that saves to it.

    A file that exists is replaced only by a second button in another place, so never by a double click.

    Args:
        panel: Where errors are reported.
        description: The button's.
        name: The path at first.
        save: Writes to a path, and may return what to say in place of "Saved PATH".
        *controls: More controls, to stand between the path and the button.
        folder: Whether `save` makes a folder. It must then itself refuse one that is in use.
    """

    def __init__(
        self,
        panel: Panel,
        description: str,
        name: str,
        save: Callable[[Path], str | None],
        *controls: w.Widget,
        folder: bool = False,
    ) -> None:
        self._save, self._is_folder = save, folder
        self._asked_about: tuple[Path, Stamp] | None = None  # the file that Replace may replace
        self._saved: tuple[tuple[Path, Stamp] | None, str] = None, ""  # the last file written, and when
        self.path, self.button = w.Text(name, layout={"width": "260px"}), button(description)
        self.done, self.replace = w.HTML(), button("Replace")
        self.replace.button_style, self.replace.layout.flex = "warning", "none"
        super().__init__(
            w.HBox([self.path, *controls, self.button]).add_class("nbkit-row"),
            w.HBox([self.done, self.replace], layout={"align_items": "center"}),
        )
        self.clear()
        self.path.observe(lambda _: self.clear(), "value")
        panel._on(self.button, self._try)
        panel._on(self.replace, lambda: self._try(self._asked_about) if self._asked_about else None)

    def clear(self) -> None:
        """Take away what was said or asked."""
        self._asked_about, self.done.value, self.replace.layout.display = None, "", "none"

    def _try(self, may_replace: tuple[Path, Stamp] | None = None) -> None:
        self.clear()
        if not self.path.value.strip():
            raise ValueError(f"Give the {'folder' if self._is_folder else 'file'} a name.")
        path = local_path(self.path.value.strip()).resolve()
        if not self._is_folder and path.is_dir():
            raise ValueError(f"{path} is a folder. Give a file's name.")
        if not self._is_folder and path.exists() and (path, stamp(path)) != may_replace:
            self._ask(path)
            return
        self.done.value = note("Saving…")
        try:
            outcome = self._save(path)
        finally:
            self.done.value = ""
        self._saved = (path, stamp(path)), time.strftime("%X")
        self.done.value = note(in_terms_of_settings(outcome or f"Saved {path}"), "good")

    def _ask(self, path: Path) -> None:
        self._asked_about, (ours, when) = (path, stamp(path)), self._saved
        fact = f"You saved {path} at {when}." if ours == self._asked_about else f"{path} exists already."
        self.done.value = note(f"{fact} Replace it, or give another name.", "warning")
        self.replace.layout.display = None
