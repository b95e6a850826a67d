"""Reading the documents that were found.

`Review` lists them, keeps any that are fine, and writes a copy of the data without the rest. `show_matches`
puts a benchmark's items beside theirs, and needs no kernel, so a saved notebook shows it too.
"""

import json
from pathlib import Path
from typing import Any

import ipywidgets as w
import numpy as np
import pandas as pd

from nbkit.analysis.tokens.check import DOCUMENT_KINDS, worst_first
from nbkit.analysis.tokens.contamination import best_matches, describe_matches, shared_stretches
from nbkit.analysis.tokens.places import excerpts, place_of
from nbkit.core.errors import DataError, check_int, counted, warn
from nbkit.core.files import stamp, write_text
from nbkit.core.order import derive_key
from nbkit.core.quantities import format_percent
from nbkit.formats.text import read_json
from nbkit.formats.tokenizer import Tokenizer
from nbkit.mixture.corpus import Corpus
from nbkit.plots.style import GREY, ORANGE, escape
from nbkit.tokenizing.clean import clean
from nbkit.widgets.browser import Browser, Clickable, Saver, button
from nbkit.widgets.panel import Panel, note, table

PER_PAGE = 3
_COLUMNS = ["kind", "source", "file", "offset", "detail"]
_CHOICES, _CHOICES_FORMAT = ".review.json", 1

Document = tuple[str, int]  # its shard, and its first token there

_MOST_CHARACTERS = 3000
_MOST_AS_TEXT = 5
# Inline, since there may be no panel on the page, and so none of nbkit's CSS.
_BOX = "max-width:1100px;max-height:520px;overflow-y:auto"
_PAIR = "display:flex;gap:24px"
_SIDE = "flex:1;min-width:0;white-space:pre-wrap;overflow-wrap:anywhere;line-height:1.45"
_ITEM = f"border-top:1px solid {GREY}66;padding:6px 8px 8px 0"
_MARK = f"background:{ORANGE}44;color:inherit"


class Review(w.VBox):
    """A part of `panel`. A document goes unless it is kept, whatever kinds it is listed under.

    A button writes the copy. With `out` there is none: the choices are saved in that folder as they are
    made, and `copy` writes there.

    Attributes:
        added: The places that the reader added, as tuples.
        kept: The documents that the reader wants to stay.
        is_sample: Whether only some of the data was checked, so that no copy can be called clean.
    """

    def __init__(
        self, panel: Panel, corpus: Corpus, tokenizer: Tokenizer | None, out: Path | None = None
    ) -> None:
        self._corpus, self._tokenizer, self._out = corpus, tokenizer, out
        self._found, self._checked = pd.DataFrame(columns=_COLUMNS), 0  # and among how many documents
        self._written: tuple[Path, set[Document]] | None = None
        self.added: list[tuple] = []
        self.kept: set[Document] = set()
        self.is_sample = False
        self._searches: list[list[Any]] = []  # saved in place of their hits, which a new shard would move
        splits = filter(None, [corpus, corpus.validation()] if out else [])
        shards = (shard for split in splits for name in split.sources for shard in split.shards(name))
        self._stamps = {shard.path: list(stamp(shard.path)[:2]) for shard in shards}
        if out and (out / _CHOICES).exists():
            self._read_choices(out / _CHOICES)

        name = f"{corpus.data_dir.name}_clean" if corpus.data_dir else "clean"
        self.saver = Saver(panel, "Write the clean copy", name, self._write, folder=True)
        self.saver.layout.display = "none" if out else None
        hint = w.HTML(note("These go, unless you keep them. After a change, Run All.") if out else "")
        self.keep_all = button("Keep all", "Keep every document that the filters let through")
        self.keep_none = button("Keep none", "Take out every document that the filters let through")
        search = ["source", "detail"]
        self.browser = Browser("finding", per_page=PER_PAGE, search=search, kind="kind", select=False)
        self.counts, self.page = w.HTML().add_class("nbkit-kinds"), Clickable()
        heading = w.HBox([self.counts, w.VBox([hint, self.saver])]).add_class("nbkit-review")
        filters = w.HBox([self.browser, self.keep_all, self.keep_none]).add_class("nbkit-row")
        super().__init__([heading, filters, self.page])
        panel._on(self.browser, self._draw_page)
        panel._on(self.page, self._toggle, "clicked")
        panel._on(self.keep_all, lambda: self.keep(self.browser.found, True))
        panel._on(self.keep_none, lambda: self.keep(self.browser.found, False))
        self.refresh()

    @property
    def places(self) -> pd.DataFrame:
        """Those of the documents that would be taken out."""
        return self._rows.loc[~self._rows["kept"], _COLUMNS].reset_index(drop=True)

    @property
    def going(self) -> set[Document]:
        return set(_documents_of(self._rows)) - self.kept

    def show(self, found: pd.DataFrame) -> None:
        """Review what `check` found, in place of what it found before."""
        self._found = worst_first(found[found["kind"].isin(DOCUMENT_KINDS)])
        self._checked = sum(found.attrs["documents"].values())
        self.is_sample = sum(found.attrs["read"].values()) < sum(self._corpus.sizes.values())
        self.refresh()

    def add(self, places: pd.DataFrame, kind: str) -> None:
        """Take out the documents of any table with `source`, `file` and `offset` too, and turn to them."""
        rows = self._located(places.assign(kind=kind, detail=""))
        self.added = list(dict.fromkeys([*self.added, *rows[_COLUMNS].itertuples(index=False, name=None)]))
        self.refresh()
        self.keep(rows, False)
        if len(rows):
            self.browser.clear()
            self.browser.kind.value = kind
            self._draw_page()

    def add_hits(self, query: Any, kind: str, source: str | None) -> None:
        """Take out the documents in which `Corpus.find` finds a query: those of one source, or of all."""
        if [query, kind, source] not in self._searches:
            self._searches.append([query, kind, source])
        self.add(self._hits(query, kind, source), kind)

    def keep(self, places: pd.DataFrame, is_kept: bool) -> None:
        documents = set(_documents_of(self._located(places)))
        self.kept = self.kept | documents if is_kept else self.kept - documents
        self._draw(stay=True)
        if self._out:
            choices = {"shards": self._stamps, "kept": sorted(self.kept), "searches": self._searches}
            write_text(self._out / _CHOICES, json.dumps({"format": _CHOICES_FORMAT, **choices}))

    def refresh(self) -> None:
        """After a change to `added` or `kept`."""
        parts = [self._found, pd.DataFrame(self.added, columns=_COLUMNS)]
        self._rows = self._located(pd.concat([each.astype(object) for each in parts], ignore_index=True))
        self._draw(stay=False)

    def copy(self) -> Path:
        """It is named after what it holds, so the same choices find it again, and others leave it alone."""
        if self._out is None:
            raise ValueError("There is no folder for the clean copy. Open the explorer with out=.")
        if self._corpus.data_dir and not self.going:
            return self._corpus.data_dir
        folder = self._out / f"{derive_key(repr([self._stamps, sorted(self.going)])):016x}"
        if not folder.exists():
            clean(self._corpus, self.places, folder)
        return folder

    def _write(self, folder: Path) -> str:
        going = self.going
        if self.is_sample:
            raise ValueError("Only a sample is checked. Press “Check all the data” first.")
        if not going:
            raise ValueError("Every document is kept, so a copy would be the same.")
        if self._written != (folder, going) or not folder.exists():  # or else this is a double click
            clean(self._corpus, self.places, folder)
        self._written = folder, going
        return f"Wrote the data folder {folder}, without {counted(len(going), 'document')}."

    def _read_choices(self, path: Path) -> None:
        saved = read_json(path)
        if not isinstance(saved, dict) or saved.get("format") != _CHOICES_FORMAT:
            raise DataError(f"not of format {_CHOICES_FORMAT}. Upgrade nbkit, or delete it.", place=path)
        unchanged = {file for file, was in saved["shards"].items() if self._stamps.get(file) == was}
        self.kept = {(file, start) for file, start in saved["kept"] if file in unchanged}
        if lost := len(saved["kept"]) - len(self.kept):
            warn(f"The shards of {counted(lost, 'document')} that you kept have changed. Keep them again.")
        self._searches = saved["searches"]
        hits = (self._hits(*search)[_COLUMNS] for search in self._searches)
        self.added = [row for each in hits for row in each.itertuples(index=False, name=None)]

    def _hits(self, query: Any, kind: str, source: str | None) -> pd.DataFrame:
        found = self._corpus.find(query, None, tokenizer=self._tokenizer).assign(kind=kind, detail="")
        return found[found["source"] == source] if source else found

    def _located(self, places: pd.DataFrame) -> pd.DataFrame:
        """With the `start` of each place's document, and that only once under a kind."""
        starts = np.zeros(len(places), np.int64)
        for source, shard, rows, offsets in self._corpus.by_shard(places):
            starts[rows] = source.spans(shard, offsets)[:, 0]
        located = places.reindex(columns=_COLUMNS).assign(start=starts)
        return located.drop_duplicates(["kind", "file", "start"], ignore_index=True)

    def _toggle(self) -> None:
        row = self._rows.loc[[int(self.page.clicked["choice"])]]
        self.keep(row, not row["kept"].item())

    def _draw(self, stay: bool) -> None:
        rows, lines = self._rows, []
        rows["kept"] = np.array([each in self.kept for each in _documents_of(rows)], bool)
        in_all = ("In all", rows.drop_duplicates(["file", "start"]))
        for kind, each in [*rows.groupby("kind", sort=False), in_all]:
            # Added places are of all the data, and the count of documents may be of a sample.
            is_known = self._checked and (kind in DOCUMENT_KINDS or not (self.is_sample and self.added))
            share = format_percent(len(each) / self._checked) if is_known else "–"
            lines.append([escape(kind), f"{len(each):,}", share, f"{each['kept'].sum():,}"])
        self.counts.value = table(["Kind", "Documents", "Share", "Kept"], lines)
        self.layout.display = None if len(rows) else "none"
        self.saver.clear()
        self.browser.show(rows, stay)
        self._draw_page()

    def _draw_page(self) -> None:
        html = ""
        for each in excerpts(self.browser.on_page, self._corpus, self._tokenizer).itertuples():
            place = f"{place_of(each)}; {counted(each.tokens, 'token')}"
            heading = f"<b>{escape(each.kind)}</b> {escape(each.detail)}"
            heading += f'<div class="nbkit-muted">{escape(place)}</div>'
            text = f'<span class="nbkit-muted">{escape(each.before)}</span>{escape(each.after)}'
            html += document_html(heading, text, "Keep", each.Index, each.kept)
        self.page.value = html


def document_html(heading: str, text: str, label: str, choice: int, is_ticked: bool) -> str:
    """A document with a check box, for a `Clickable`. `heading` and `text` are HTML already."""
    box = f'data-choice="{choice}" role="checkbox" aria-checked="{str(is_ticked).lower()}" tabindex="0"'
    return (
        f'<div class="nbkit-document{" nbkit-kept" if is_ticked else ""}">'
        f'<span class="nbkit-keep" {box}>{label}</span>{heading}<div class="nbkit-text">{text}</div></div>'
    )


def _documents_of(rows: pd.DataFrame) -> list[Document]:
    return list(zip(rows["file"].tolist(), rows["start"].tolist(), strict=True))


class _Shown:
    def __init__(self, html: str, text: str) -> None:
        self._html, self._text = html, text

    def _repr_html_(self) -> str:
        return self._html

    def __repr__(self) -> str:
        return self._text


def show_matches(matches: pd.DataFrame, most: int = 50) -> object:
    """As a cell's last line, shows each item beside its best match, with the words that they share marked.

        show_matches(contamination("data", "gsm8k/test.jsonl"))

    Args:
        matches: What `contamination` returned, or some of its rows.
        most: How many items to show. Those with the highest shares come first.
    """
    best = best_matches(matches)
    shown, total = best.head(check_int("most", most)), matches.attrs.get("items")
    summary = f"Found in the data: {len(best):,}" if len(best) else "Found in the data: none"
    summary += f" of the benchmark's {counted(total, 'item') if total else 'items'}."
    if len(shown) < len(best):
        summary += f" These are the {len(shown):,} with the highest shares."
    html = f'<p><b>{summary}</b></p><div style="{_BOX}">{"".join(map(_pair_html, shown.itertuples()))}</div>'
    # These classes keep Lab from typesetting what lies between two dollar signs.
    html = f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'
    return _Shown(html, "\n".join([summary, *describe_matches(matches, _MOST_AS_TEXT)]))


def _pair_html(match: Any) -> str:
    among = f", in the best of {match.places:,} places" if match.places > 1 else ""
    titles = (
        f"<b>Item {match.item}</b>: {match.share:.0%} matched{among}",
        f"<b>In the data</b>: {escape(place_of(match))}",
    )
    texts = _marked(match.item_text, match.text), _marked(match.text, match.item_text)
    rows = ("".join(f'<div style="{_SIDE}">{side}</div>' for side in pair) for pair in (titles, texts))
    return f'<div style="{_ITEM}">' + "".join(f'<div style="{_PAIR}">{row}</div>' for row in rows) + "</div>"


def _marked(text: str, other: str) -> str:
    shown, html, at = text[:_MOST_CHARACTERS], "", 0
    for start, stop in shared_stretches(shown, other):
        html += f'{escape(shown[at:start])}<mark style="{_MARK}">{escape(shown[start:stop])}</mark>'
        at = stop
    return html + escape(shown[at:]) + ("…" if shown != text else "")
