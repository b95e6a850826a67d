"""TokenExplorer's Search tab: counts by source, and hits in context, from a scan in the background."""

import itertools
import re
import threading
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import ipywidgets as w
import traitlets

from nbkit.core.errors import counted, warn
from nbkit.core.quantities import format_count
from nbkit.formats.tokenizer import Tokenizer
from nbkit.mixture.corpus import Corpus, Pattern, patterns_of, scan, shards_by_source
from nbkit.mixture.shards import Shard
from nbkit.plots.style import escape
from nbkit.plots.tokens import visible
from nbkit.widgets.panel import Job, View, error_html, note, script, table
from nbkit.widgets.token_tables import Colours, as_query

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


class Clickable(View):
    """HTML in which a click on an element with `data-choice` sets `clicked["choice"]`."""

    _esm = script("clickable")
    value = traitlets.Unicode().tag(sync=True)
    clicked = traitlets.Dict().tag(sync=True)


class _Hit(NamedTuple):
    source: str
    shard: Shard
    offset: int
    length: int


class SearchPage(w.VBox):
    def __init__(self, corpus: Corpus, tokenizer: Tokenizer | None, colours: Colours) -> None:
        self._sources, self._sizes = shards_by_source(corpus), corpus.sizes
        self._tokenizer, self._colours = tokenizer, colours
        self._job: Job | None = None
        self._only: str | None = None  # the source whose hits are shown
        self._if_none = ""  # what to advise if nothing is found
        self._drawing = threading.Lock()  # the scan's thread and the reader both cause drawing
        self.status = w.HTML(note(_HINT))
        self._progress = w.FloatProgress(max=1, layout={"width": "160px"})
        self.stop = w.Button(description="Stop", layout={"width": "70px"})
        self.stop.on_click(lambda _: self._job and self._job.stop())
        self._running = w.HBox([self._progress, self.stop], layout={"display": "none", "flex": "none"})
        self.by_source = Clickable().add_class("nbkit-counts")
        self.lines = Clickable().add_class("nbkit-hits")
        super().__init__([w.HBox([self._running, self.status]), w.HBox([self.by_source, self.lines])])
        self._clear()

    def look_for(self, typed: str) -> None:
        """Start a search, in place of any other. `<id 262>` stands for a token, and so may a bare number."""
        self._clear()
        if not typed:
            return
        is_ids = _IDS.fullmatch(typed) or (self._tokenizer is None and _BARE_IDS.fullmatch(typed))
        ids = [int(number) for number in re.findall(r"\d+", typed)] if is_ids else None
        patterns = patterns_of(ids or typed, self._tokenizer)
        self._if_none = "" if ids else _WITHOUT_HITS
        name = visible("".join(text for _, text in self._pieces(ids))) if ids and self._tokenizer else typed
        ended = threading.Event()
        self._job = Job(lambda job: self._scan(patterns, name, job, ended), "nbkit-search")
        ended.wait(_QUICK_SECONDS)

    def choose_source(self) -> None:
        """Show the hits of the source that was clicked, or of all if it was clicked again."""
        choice = list(self._sizes)[int(self.by_source.clicked["choice"])]
        self._only = None if choice == self._only else choice
        self._draw()

    def final_counts(self) -> dict[str, int]:
        if self._job:
            self._job.wait()
            if self._scanned != self._sizes:
                warn("The search stopped before the end of the data, so these counts are too low.")
        return self._counts

    def close(self) -> None:
        if getattr(self, "_job", None):
            self._clear()
        super().close()

    def _clear(self) -> None:
        if self._job:
            self._job.end()
        self._job = None
        self._counts = dict.fromkeys(self._sizes, 0)
        self._scanned = dict.fromkeys(self._sizes, 0)
        self._hits: dict[str, list[_Hit]] = {name: [] for name in self._sizes}
        self._only = None
        self._drawn: list[_Hit] = []
        self.status.value, self.by_source.value, self.lines.value = note(_HINT), "", ""

    def _scan(self, patterns: Sequence[Pattern], name: str, job: Job, ended: threading.Event) -> None:
        """The scan's thread."""
        redraw_at = time.monotonic() + _QUICK_SECONDS
        self.status.value = f"Searching for {_quoted(name)}"
        try:
            for found in scan(self._sources, patterns):
                self._counts[found.source] += len(found.offsets)
                self._scanned[found.source] += found.scanned
                hits = self._hits[found.source]
                places = itertools.islice(
                    zip(found.offsets, found.lengths, strict=True), _SHOWN_HITS - len(hits)
                )
                hits += [_Hit(found.source, found.shard, int(at), int(length)) for at, length in places]
                if job.stopped.is_set():
                    break
                if time.monotonic() > redraw_at:
                    self._running.layout.display = None
                    self._report(name, "Searching")
                    redraw_at = time.monotonic() + _REDRAW_SECONDS
            self._report(name, "Stopped")
        except Exception as error:
            self.status.value = error_html(error)
        finally:
            self._running.layout.display = "none"
            ended.set()

    def _report(self, name: str, unfinished: str) -> None:
        scanned, total, hits = (
            sum(self._scanned.values()),
            sum(self._sizes.values()),
            sum(self._counts.values()),
        )
        self._draw()
        self._progress.value = scanned / total
        status = f"<b>{counted(hits, 'hit')}</b> for {_quoted(name)} in "
        if scanned < total:
            status = f"{unfinished}: {status}the first {format_count(scanned)} of "
        status += f"{format_count(total)} tokens."
        advice = _WITH_HITS if hits else self._if_none if scanned == total else ""
        self.status.value = f'{status} <span class="nbkit-muted">{advice}</span>'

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
        place = escape(f"{hit.source}: {hit.shard.path}, token {hit.offset:,}")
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
