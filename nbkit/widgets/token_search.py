"""TokenExplorer's Search tab: counts by source, and hits in context, from a scan in the background."""

import itertools
import re
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import ipywidgets as w
import pandas as pd

from nbkit.analysis.tokens.contamination import describe_place
from nbkit.core.errors import counted, warn
from nbkit.core.quantities import format_count
from nbkit.formats.tokenizer import Tokenizer
from nbkit.mixture.corpus import Corpus
from nbkit.mixture.search import Hits
from nbkit.mixture.shards import Shard
from nbkit.plots.style import escape
from nbkit.plots.tokens import visible
from nbkit.widgets.browser import Clickable, button
from nbkit.widgets.jobs import Job
from nbkit.widgets.panel import Section, error_html, note, table

_SHOWN_HITS = 60
_CONTEXT_TOKENS = 24
_QUICK_SECONDS = 0.3  # a search that ends sooner never shows its progress
_REDRAW_SECONDS = 0.5
_IDS = re.compile(r"\s*(<id \d{1,9}>\s*)+")
_BARE_IDS = re.compile(r"[\s,]*(\d{1,9}\b[\s,]*)+")
_HINT = "Type a text in the Search box and press Enter, or click a token in any table."
_WITH_HITS = "The first are shown. Click a source for its own, or a token to search for it."
_WITHOUT_HITS = "Case matters, and part of a word is seldom found."

_Piece = tuple[list[int], str]  # some tokens, and their text


def as_query(ids: Iterable[int]) -> str:
    """What to type in the search box for exactly these tokens."""
    return "".join(f"<id {token}>" for token in ids)


class ScanBar(w.HBox):
    """The progress of a scan in the background, and a button that stops it. Hidden while there is none."""

    def __init__(self) -> None:
        self.job: Job | None = None
        self.stop, self._bar = button("Stop"), w.FloatProgress(max=1, layout={"width": "160px"})
        self.stop.on_click(lambda _: self.job and self.job.stop())
        super().__init__([self._bar, self.stop], layout={"display": "none", "flex": "none"})

    def show(self, share: float | None) -> None:
        self._bar.value, self.layout.display = share or 0, "none" if share is None else None

    def end(self) -> None:
        if self.job:
            self.job.end()
        self.job = None

    def close(self) -> None:
        if getattr(self, "job", None):
            self.end()
        super().close()


class _Hit(NamedTuple):
    source: str
    shard: Shard
    offset: int
    length: int


class SearchPage(Section):
    def __init__(self, corpus: Corpus, tokenizer: Tokenizer | None, colours: Mapping[str, str]) -> None:
        self._corpus, self._sizes, self._tokenizer, self._colours = corpus, corpus.sizes, tokenizer, colours
        self._query: Any = None  # a text, or ids
        self._only: str | None = None  # the source whose hits are shown
        self._drawing = threading.Lock()  # the scan's thread and the reader both cause drawing
        self.scan, self.status = ScanBar(), w.HTML(layout={"flex": "1"})
        self.take_out = button(
            "Take these out…", "Add the documents that have these hits to those under Checks"
        )
        self.by_source = Clickable().add_class("nbkit-counts")
        self.lines = Clickable().add_class("nbkit-hits")
        super().__init__(
            w.HBox([self.scan, self.status, self.take_out]), w.HBox([self.by_source, self.lines])
        )
        self._clear()

    def look_for(self, typed: str) -> None:
        """Start a search, in place of any other. `<id 262>` stands for a token, and so may a bare number."""
        self._clear()
        if not typed:
            return
        is_ids = _IDS.fullmatch(typed) or (self._tokenizer is None and _BARE_IDS.fullmatch(typed))
        ids = [int(number) for number in re.findall(r"\d+", typed)] if is_ids else None
        self._query = ids or typed
        found = self._corpus.search(self._query, self._tokenizer)
        self.name = (
            visible("".join(text for _, text in self._pieces(ids))) if ids and self._tokenizer else typed
        )
        ended = threading.Event()
        self.scan.job = Job(lambda job: self._scan(found, job, ended), "nbkit-search")
        ended.wait(_QUICK_SECONDS)

    def choose_source(self) -> None:
        """Show the hits of the source that was clicked, or of all if it was clicked again."""
        choice = list(self._sizes)[int(self.by_source.clicked["choice"])]
        self._only = None if choice == self._only else choice
        self._draw()

    def final_counts(self) -> dict[str, int]:
        if self.scan.job:
            self.scan.job.wait()
            if self._scanned != self._sizes:
                warn("The search stopped before the end of the data, so these counts are too low.")
        return self._counts

    def places(self) -> pd.DataFrame:
        """Every hit, or those of the chosen source. The scan keeps only a few, so the data is read again."""
        found = self._corpus.find(self._query, None, tokenizer=self._tokenizer)
        return found[found["source"] == self._only] if self._only else found

    def _clear(self) -> None:
        self.scan.end()
        self._counts = dict.fromkeys(self._sizes, 0)
        self._scanned = dict.fromkeys(self._sizes, 0)
        self._hits: dict[str, list[_Hit]] = {name: [] for name in self._sizes}
        self._only = None
        self._drawn: list[_Hit] = []
        self.status.value, self.by_source.value, self.lines.value = note(_HINT), "", ""
        self.take_out.layout.display = "none"

    def _scan(self, chunks: Iterable[Hits], job: Job, ended: threading.Event) -> None:
        """The scan's thread."""
        redraw_at = time.monotonic() + _QUICK_SECONDS
        self.status.value = f"Searching for {_quoted(self.name)}"
        try:
            for found in chunks:
                self._counts[found.source] += len(found.offsets)
                self._scanned[found.source] += found.scanned
                hits = self._hits[found.source]
                room = _SHOWN_HITS - len(hits)
                places = zip(found.offsets[:room].tolist(), found.lengths[:room].tolist(), strict=True)
                hits += [_Hit(found.source, found.shard, *place) for place in places]
                if job.stopped.is_set():
                    break
                if time.monotonic() > redraw_at:
                    self.scan.show(sum(self._scanned.values()) / sum(self._sizes.values()))
                    self._report("Searching")
                    redraw_at = time.monotonic() + _REDRAW_SECONDS
            self._report("Stopped")
        except Exception as error:
            self.status.value = error_html(error)
        finally:
            self.scan.show(None)
            ended.set()

    def _report(self, unfinished: str) -> None:
        scanned, total, hits = (sum(each.values()) for each in (self._scanned, self._sizes, self._counts))
        self._draw()
        status = f"<b>{counted(hits, 'hit')}</b> for {_quoted(self.name)} in "
        if scanned < total:
            status = f"{unfinished}: {status}the first {format_count(scanned)} of "
        status += f"{format_count(total)} tokens."
        is_missed = scanned == total and isinstance(self._query, str)
        advice = _WITH_HITS if hits else _WITHOUT_HITS if is_missed else ""
        self.status.value = f'{status} <span class="nbkit-muted">{advice}</span>'
        self.take_out.layout.display = None if hits else "none"

    def _draw(self) -> None:
        with self._drawing:
            lists = [hits for name, hits in self._hits.items() if self._only in (None, name)]
            by_turns = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*lists)))
            shown = list(itertools.islice(by_turns, _SHOWN_HITS))
            if shown:
                self.by_source.value = self._counts_html()
            if shown != self._drawn:
                self._drawn = shown
                self.lines.value = f'<div class="nbkit-scrolling">{"".join(map(self._hit_html, shown))}</div>'

    def _counts_html(self) -> str:
        """The bars are rates, so that a large source does not win by its size."""
        rates = {name: 1e6 * count / max(self._scanned[name], 1) for name, count in self._counts.items()}
        numbers = {name: number for number, name in enumerate(rates)}
        rows = []
        for name in sorted(rates, key=lambda name: -self._counts[name]):
            bar = f"--bar:{rates[name] / max(rates.values()):.0%};--colour:{self._colours[name]}66"
            label = f"<b>{escape(name)}</b>" if name == self._only else escape(name)
            cell = f'<span data-choice="{numbers[name]}" tabindex="0" style="{bar}" title="{escape(name)}">'
            rate = f"{rates[name]:,.0f}" if rates[name] >= 100 else f"{rates[name]:.2g}"
            figures = [f"{self._counts[name]:,}", rate] if self._scanned[name] else ["–", "–"]
            rows.append([f"{cell}{label}</span>", *figures])
        return f'<div class="nbkit-scrolling">{table(["Source", "Hits", "Per 1M"], rows)}</div>'

    def _hit_html(self, hit: _Hit) -> str:
        first, stop = max(hit.offset - _CONTEXT_TOKENS, 0), hit.offset + hit.length
        ids = hit.shard.read(first, min(stop + _CONTEXT_TOKENS, hit.shard.tokens)).tolist()
        parts = ids[: hit.offset - first], ids[hit.offset - first : stop - first], ids[stop - first :]
        pieces = [list(self._pieces(part)) for part in parts]
        # The context may begin or end inside a character.
        pieces[0], pieces[2] = _from_whole(pieces[0]), _from_whole(pieces[2][::-1])[::-1]
        before, match, after = map(_pieces_html, pieces)
        [origin], [row] = hit.shard.origins([hit.offset])
        place = escape(describe_place(hit.source, hit.shard.path, hit.offset, origin, row))
        return (
            f'<div class="nbkit-hit" title="{place}">'
            f'<span class="nbkit-swatch" style="background:{self._colours[hit.source]}"></span>'
            f'<div class="nbkit-hit-before"><div>{before}</div></div>'
            f'<div class="nbkit-hit-after"><mark>{match}</mark>{after}</div></div>'
        )

    def _pieces(self, ids: list[int]) -> Iterator[_Piece]:
        """Each token with its text. Those that make up one character come together."""
        tokenizer, start = self._tokenizer, 0
        while start < len(ids):
            group = ids[start : start + 1]
            if tokenizer is None:
                yield group, f"{group[0]} "
            else:
                longer = (ids[start : start + size] for size in range(1, 5))
                group = next((each for each in longer if "\ufffd" not in tokenizer.decode(each)), group)
                yield group, tokenizer.decode(group) if len(group) > 1 else tokenizer.piece(group[0])
            start += len(group)


def _from_whole(pieces: list[_Piece]) -> list[_Piece]:
    return list(itertools.dropwhile(lambda piece: "\\x" in piece[1], pieces))


def _pieces_html(pieces: list[_Piece]) -> str:
    html = ""
    for group, text in pieces:
        on_one_line = re.sub(r"[^\S ]", " ", text.replace("\n", "↵"))
        html += f'<span data-choice="{escape(as_query(group))}">{escape(on_one_line)}</span>'
    return html


def _quoted(name: str) -> str:
    return f'<span class="nbkit-text">“{escape(name if len(name) <= 40 else name[:39] + "…")}”</span>'
