"""TokenExplorer's Search tab: counts by source, and hits in context, from a scan in the background."""

import contextlib
import functools
import itertools
import re
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import ipywidgets as w
import pandas as pd

from nbkit.analysis.tokens.check import spell
from nbkit.analysis.tokens.contamination import describe_place
from nbkit.core.errors import counted, warn
from nbkit.core.quantities import format_count
from nbkit.formats.tokenizer import Tokenizer
from nbkit.mixture.corpus import Corpus
from nbkit.mixture.search import Hits
from nbkit.mixture.shards import Shard
from nbkit.plots.style import escape
from nbkit.plots.tokens import piece, visible
from nbkit.widgets.browser import Clickable, button
from nbkit.widgets.jobs import Job
from nbkit.widgets.panel import Section, note, table

_SHOWN_HITS = 60
_CONTEXT_TOKENS = 24
_REDRAW_SECONDS = 0.5
_IDS = re.compile(r"\s*(<id \d{1,9}>\s*)+")
_HINT = "Type a text in the Search box and press Enter, or click a token in any table."

Advance = Callable[[int], None]


class Scan(Section):
    """A pass over `total` tokens in the background, with its progress, its errors and a button to stop it."""

    def __init__(self, total: int) -> None:
        self.total, self.read = total, 0
        self.job: Job | None = None
        self.stop, self._bar = button("Stop"), w.FloatProgress(max=total, layout={"width": "160px"})
        self.stop.on_click(lambda _: self.job and self.job.stop())
        self._running = w.HBox([self._bar, self.stop], layout={"display": "none"})
        super().__init__(self._running)

    def start(self, work: Callable[[Advance], object], redraw: Callable[[], object] = lambda: None) -> None:
        """`work` is given a function to tell of the tokens that it reads, which raises once it is stopped."""
        self.end()
        self.read, due = 0, time.monotonic() + _REDRAW_SECONDS

        def advance(job: Job, tokens: int) -> None:
            nonlocal due
            self.read += tokens
            if job.stopped.is_set():
                raise InterruptedError
            if time.monotonic() > due:
                self._bar.value, self._running.layout.display = self.read, None
                redraw()
                due = time.monotonic() + _REDRAW_SECONDS

        def run(job: Job) -> None:
            with self.reporting():
                with contextlib.suppress(InterruptedError):
                    work(functools.partial(advance, job))
                redraw()
            self._running.layout.display = "none"

        self.job = Job(run, "nbkit-scan")

    def end(self) -> None:
        if self.job:
            self.job.end()
        self.job = None

    def close(self) -> None:
        if getattr(self, "job", None):
            self.end()
        super().close()


class SearchPage(Section):
    def __init__(self, corpus: Corpus, tokenizer: Tokenizer | None, colours: Mapping[str, str]) -> None:
        self._corpus, self._tokenizer, self._colours = corpus, tokenizer, colours
        self._query: Any = None  # a text, or ids
        self._only: str | None = None  # the source whose hits are shown
        self.scan, self.status = Scan(sum(corpus.sizes.values())), w.HTML(layout={"flex": "1"})
        self.take_out = button("Take these out…", "List the documents that have these hits under Checks")
        self.by_source, self.lines = Clickable().add_class("nbkit-counts"), w.HTML().add_class("nbkit-hits")
        results = w.HBox([self.by_source, self.lines])
        super().__init__(w.HBox([self.status, self.scan, self.take_out]), results)
        self.look_for("")

    def look_for(self, typed: str) -> None:
        """Start a search, in place of any other. `<id 262>` stands for a token."""
        self.scan.end()
        self._counts = pd.DataFrame(0, list(self._corpus.sizes), ["hits", "read"])
        self._shown: dict[str, list[str]] = {name: [] for name in self._corpus.sizes}
        self.status.value, self.by_source.value, self.lines.value = note(_HINT), "", ""
        self._only, self.take_out.layout.display = None, "none"
        self._query = self.name = typed
        if _IDS.fullmatch(typed):
            self._query = [int(number) for number in re.findall(r"\d+", typed)]
            self.name = "".join(visible(piece(self._tokenizer, token)) for token in self._query)
        if typed:
            chunks = self._corpus.search(self._query, self._tokenizer)
            self.status.value = "Searching…"
            self.scan.start(functools.partial(self._gather, chunks), self._draw)

    def choose_source(self) -> None:
        """Show the hits of the source that was clicked, or of all if it was clicked again."""
        choice = self._counts.index[int(self.by_source.clicked["choice"])]
        self._only = None if choice == self._only else choice
        self._draw()

    def final_counts(self) -> pd.Series:
        if self.scan.job:
            self.scan.job.wait()
            if self.scan.read < self.scan.total:
                warn("The search stopped before the end of the data, so these counts are too low.")
        return self._counts["hits"].copy()

    def places(self) -> pd.DataFrame:
        """Every hit, or those of the chosen source. The scan keeps only a few, so the data is read again."""
        found = self._corpus.find(self._query, None, tokenizer=self._tokenizer)
        return found[found["source"] == self._only] if self._only else found

    def _gather(self, chunks: Iterable[Hits], advance: Advance) -> None:
        for source, shard, read, offsets, lengths in chunks:
            self._counts.loc[source] += [len(offsets), read]
            room = _SHOWN_HITS - len(self._shown[source])
            for offset, length in zip(offsets[:room].tolist(), lengths[:room].tolist(), strict=True):
                self._shown[source].append(self._hit_html(source, shard, offset, length))
            advance(read)

    def _draw(self) -> None:
        hits, scan = self._counts["hits"].sum(), self.scan
        part = f"the first {format_count(scan.read)} of " if scan.read < scan.total else ""
        advice = "Click a source for its own." if hits else "Whole words are found, and case matters."
        self.status.value = (
            f'<b>{counted(hits, "hit")}</b> for <span class="nbkit-text">“{escape(self.name[:60])}”</span> '
            f'in {part}{format_count(scan.total)} tokens. <span class="nbkit-muted">{advice}</span>'
        )
        if hits:
            lists = [lines for name, lines in self._shown.items() if self._only in (None, name)]
            by_turns = [line for turn in itertools.zip_longest(*lists) for line in turn if line]
            self.lines.value = f'<div class="nbkit-scrolling">{"".join(by_turns[:_SHOWN_HITS])}</div>'
            self.by_source.value, self.take_out.layout.display = self._counts_html(), None

    def _counts_html(self) -> str:
        """The bars are rates, so that a large source does not win by its size."""
        rates, rows = 1e6 * self._counts["hits"] / self._counts["read"].clip(lower=1), []
        for name, hits in self._counts["hits"].sort_values(ascending=False, kind="stable").items():
            bar = f"--bar:{rates[name] / rates.max():.0%};--colour:{self._colours[name]}66"
            label = f"<b>{escape(name)}</b>" if name == self._only else escape(name)
            choice = f'data-choice="{rates.index.get_loc(name)}" tabindex="0" title="{escape(name)}"'
            rows.append([f'<span {choice} style="{bar}">{label}</span>', f"{hits:,}", f"{rates[name]:,.1f}"])
        return f'<div class="nbkit-scrolling">{table(["Source", "Hits", "Per 1M"], rows)}</div>'

    def _hit_html(self, source: str, shard: Shard, offset: int, length: int) -> str:
        first, last = max(offset - _CONTEXT_TOKENS, 0), min(offset + length + _CONTEXT_TOKENS, shard.tokens)
        texts = spell(shard.read(first, last), [offset - first, offset + length - first], self._tokenizer)
        before, match, after = (escape(re.sub(r"\s", " ", text.replace("\n", "↵"))) for text in texts)
        [origin], [row] = shard.origins([offset])
        place = describe_place(source, shard.path, offset, origin, row)
        return (
            f'<div class="nbkit-hit" title="{escape(place)}">'
            f'<span class="nbkit-swatch" style="background:{self._colours[source]}"></span>'
            f'<div class="nbkit-hit-before"><div>{before}</div></div>'
            f'<div class="nbkit-hit-after"><mark>{match}</mark>{after}</div></div>'
        )
