"""Documents to take out: read them, keep any that are fine, and write a copy of the data without the rest."""

from pathlib import Path

import ipywidgets as w
import numpy as np
import pandas as pd

from nbkit.analysis.tokens.check import DOCUMENT_KINDS, excerpts, worst_first
from nbkit.analysis.tokens.contamination import place_of
from nbkit.core.errors import counted
from nbkit.core.quantities import format_percent
from nbkit.formats.tokenizer import Tokenizer
from nbkit.mixture.corpus import Corpus
from nbkit.plots.style import escape
from nbkit.tokenizing.clean import clean
from nbkit.widgets.browser import Browser, Clickable, Saver, button
from nbkit.widgets.panel import Panel, table

_PER_PAGE = 3
_COLUMNS = ["kind", "source", "file", "offset", "detail"]

Document = tuple[str, int]  # its shard, and its first token there


def documents_html(places: pd.DataFrame, corpus: Corpus, tokenizer: Tokenizer | None) -> str:
    """Each place in its document. With a column `kept`, each has a button whose choice is its label."""
    html = ""
    for each in excerpts(places, corpus, tokenizer).itertuples():
        is_kept = getattr(each, "kept", False)
        choice = f'data-choice="{each.Index}" role="checkbox" aria-checked="{str(is_kept).lower()}"'
        keep = f'<span class="nbkit-keep" {choice} tabindex="0">Keep</span>' if "kept" in places else ""
        place = f"{place_of(each)}; {counted(each.tokens, 'token')}"
        html += (
            f'<div class="nbkit-document{" nbkit-kept" if is_kept else ""}">{keep}<b>{escape(each.kind)}</b> '
            f'{escape(each.detail)}<div class="nbkit-muted">{escape(place)}</div><div class="nbkit-text">'
            f'<span class="nbkit-muted">{escape(each.before)}</span>{escape(each.after)}</div></div>'
        )
    return html


class Review(w.VBox):
    """A part of `panel`. A document goes unless it is kept, whatever kinds it is listed under.

    Attributes:
        added: The places that the reader added, as tuples. Like `kept`, it is for `Panel._keep`.
        kept: The documents that the reader wants to stay.
        refusal: Why no clean copy can be written yet, if there is a reason.
    """

    def __init__(self, panel: Panel, corpus: Corpus, tokenizer: Tokenizer | None) -> None:
        self._corpus, self._tokenizer = corpus, tokenizer
        self._found, self._documents = pd.DataFrame(columns=_COLUMNS), 0
        self.added: list[tuple] = []
        self.kept: set[Document] = set()
        self.refusal = ""
        self._written: tuple[Path, set[Document]] | None = None
        self.keep_all = button("Keep all", "Keep every document that the filters let through")
        self.keep_none = button("Keep none", "Take out every document that the filters let through")
        search = ["source", "detail"]
        self.browser = Browser("finding", per_page=_PER_PAGE, search=search, kind="kind", select=False)
        self.counts, self.page = w.HTML().add_class("nbkit-kinds"), Clickable()
        name = f"{corpus.data_dir.name}_clean" if corpus.data_dir else "clean"
        self.saver = Saver(panel, "Write the clean copy", name, self._write, folder=True)
        filters = w.HBox([self.browser, self.keep_all, self.keep_none]).add_class("nbkit-row")
        super().__init__([w.HBox([self.counts, self.saver]).add_class("nbkit-review"), filters, self.page])
        panel._on(self.browser, self._draw_page)
        panel._on(self.page, self._follow_click, "clicked")
        panel._on(self.keep_all, lambda: self._keep(self.browser.found, True))
        panel._on(self.keep_none, lambda: self._keep(self.browser.found, False))
        self.refresh()

    @property
    def places(self) -> pd.DataFrame:
        """Those of the documents that would be taken out."""
        return self._rows.loc[~self._rows["kept"], _COLUMNS].reset_index(drop=True)

    def show(self, found: pd.DataFrame) -> None:
        """Review what `check` found, in place of what it found before."""
        self._found = worst_first(found[found["kind"].isin(DOCUMENT_KINDS)])
        self._documents = sum(found.attrs["documents"].values())
        self.refresh()

    def add(self, places: pd.DataFrame, kind: str, detail: str = "") -> None:
        """List the documents of any table with `source`, `file` and `offset` too, and turn to them."""
        rows = self._located(places.assign(kind=kind, detail=detail)[_COLUMNS])
        self.added = list(dict.fromkeys([*self.added, *rows[_COLUMNS].itertuples(index=False, name=None)]))
        self.refresh()
        if len(rows):
            self.browser.clear()
            self.browser.kind.value = kind
            self._draw_page()

    def refresh(self) -> None:
        """After a change to `added` or `kept`."""
        parts = [self._found, pd.DataFrame(self.added, columns=_COLUMNS)]
        self._rows = self._located(pd.concat([each.astype(object) for each in parts], ignore_index=True))
        self._draw(stay=False)

    def _located(self, places: pd.DataFrame) -> pd.DataFrame:
        """With the `start` of each place's document, and that only once under a kind."""
        starts = np.zeros(len(places), np.int64)
        for source, shard, rows, offsets in self._corpus.by_shard(places):
            starts[rows] = source.spans(shard, offsets)[:, 0]
        return places.assign(start=starts).drop_duplicates(["kind", "file", "start"], ignore_index=True)

    def _follow_click(self) -> None:
        row = self._rows.loc[[int(self.page.clicked["choice"])]]
        self._keep(row, not row["kept"].item())

    def _keep(self, rows: pd.DataFrame, is_kept: bool) -> None:
        documents = set(_documents_of(rows))
        self.kept = self.kept | documents if is_kept else self.kept - documents
        self._draw(stay=True)

    def _draw(self, stay: bool) -> None:
        rows = self._rows
        rows["kept"] = np.array([each in self.kept for each in _documents_of(rows)], bool)
        groups = [*rows.groupby("kind", sort=False), ("In all", rows.drop_duplicates(["file", "start"]))]
        lines = []
        for kind, each in groups:
            # Added places are of all the data, and the count of documents may be of a sample.
            is_known = self._documents and (kind in DOCUMENT_KINDS or not (self.refusal and self.added))
            share = format_percent(len(each) / self._documents) if is_known else "–"
            lines.append([escape(kind), f"{len(each):,}", share, f"{each['kept'].sum():,}"])
        self.counts.value = table(["Kind", "Documents", "Share", "Kept"], lines)
        self.layout.display = None if len(rows) else "none"
        self.saver.clear()
        self.browser.show(rows, stay)
        self._draw_page()

    def _draw_page(self) -> None:
        self.page.value = documents_html(self.browser.on_page, self._corpus, self._tokenizer)

    def _write(self, folder: Path) -> str:
        if self.refusal or self._rows["kept"].all():
            raise ValueError(self.refusal or "Every document is kept, so a copy would be the same.")
        gone = set(_documents_of(self._rows)) - self.kept
        if self._written != (folder, gone) or not folder.exists():  # or else this is a double click
            clean(self._corpus, self.places, folder)
        self._written = folder, gone
        wrote = f"Wrote {folder}, without {counted(len(gone), 'document')}."
        return f"{wrote} To use it, set data_dir={str(folder)!r}."


def _documents_of(rows: pd.DataFrame) -> list[Document]:
    return list(zip(rows["file"].tolist(), rows["start"].tolist(), strict=True))
