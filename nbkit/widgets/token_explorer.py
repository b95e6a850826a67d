"""TokenExplorer: what is in each source, how do they differ, and what should be taken out?"""

import contextlib
import itertools
import re
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import ipywidgets as w
import pandas as pd
from matplotlib.figure import Figure

from nbkit.analysis.tokens.check import Checker, summarise
from nbkit.analysis.tokens.places import describe_place, spell
from nbkit.analysis.tokens.stats import SAMPLE_TOKENS, Distributions
from nbkit.core.errors import DataError, check_choice, check_int, counted, warn
from nbkit.core.files import StrPath, local_path
from nbkit.core.quantities import format_count, format_percent, parse_count
from nbkit.formats.fields import Field
from nbkit.formats.tokenizer import Tokenizer
from nbkit.mixture.corpus import Corpus
from nbkit.mixture.search import Hits
from nbkit.mixture.shards import Shard
from nbkit.mixture.spec import MIXTURES, Mixture, MixtureLike, load_mixture, normalise
from nbkit.plots.style import GREY, escape, source_colours
from nbkit.plots.tokens import MIX, piece, plot_distributions, plot_divergence, visible
from nbkit.widgets.browser import Clickable, button
from nbkit.widgets.chart import Chart
from nbkit.widgets.jobs import Job
from nbkit.widgets.panel import Default, Panel, Section, findings_html, note, row, table, tabs
from nbkit.widgets.review import Review

_T = Default(256)
_SHOWN_TOKENS, _SHOWN_OF_A_PAIR = 12, 10
_TOKENS_TAB, _SOURCES_TAB, _DIVERGENCE_TAB, _CHECKS_TAB, _SEARCH_TAB = range(5)
_COLUMNS = {
    "tokens": ("Tokens", format_count),
    "sampled": ("Read", format_count),
    "entropy": ("Entropy, bits", "{:.1f}".format),
    "coverage": ("Vocabulary used", format_percent),
    "mean_document": ("Mean document", "{:,.0f}".format),
    "over_T": ("In documents over T", "{:.0%}".format),
    "cut_by_windows": ("Cut by windows", "{:.1%}".format),
    "cut_by_packing": ("Cut by packing", "{:.1%}".format),
}
_TABLES = '<div class="nbkit-token-tables">{}</div>'
_CUTS_NOTE = (
    '<div class="nbkit-muted">The last two are shares of the documents that fit a row of T: those that plain '
    'windows cut, and those that <code>packing="documents"</code> does. A dash means that too few fit.</div>'
)

_SHOWN_HITS = 60
_CONTEXT_TOKENS = 24
_REDRAW_SECONDS = 0.5
_IDS = re.compile(r"\s*(<id \d{1,9}>\s*)+")
_HINT = "Type a text in the Search box and press Enter, or click a token in any table."


class TokenExplorer(Panel):
    """What each source holds and what is wrong with it, with a search and a button that cleans the data.

        explorer = TokenExplorer("mixture.yaml", against="gsm8k/test.jsonl")

    Args:
        mixture: A preset's name, a dict or a file, as `MixtureLoader` takes. Its phases come first among
            the mixes to choose from, and a file's settings serve for the arguments that are not given.
        data_dir: The folder that holds `tok`. None is `$NBKIT_DATA`, or else nbkit's samples.
        split: The folder in `tok` to look at. It is compared with "val", if there is one.
        T: The row length that documents are measured against, at first.
        sample: The most tokens to read from each source on opening, as a number or as text such as "20M".
        tokenizer: A hub name, a folder or a tokenizer object. None uses what `tok/meta.json` says.
        against: A benchmark whose items to look for, as `check` takes it.
        field: Where the benchmark's rows have their text.
        out: A folder for `cleaned` to write in, in place of the button. What you keep and add is saved
            there too, and so outlasts the kernel. The explorer then opens on its Checks tab.
        **data: `eos_id`, `dtype` and `delimiter`, as `Corpus` takes them.

    Attributes:
        source, mix, T, search, tabs: The controls. Setting one's value is the same as using it.
        corpus: The `Corpus` that it opened.
        found, findings: The table that `check` gave, and a line for each source and kind in it.
        review: The Checks tab's list. Its `places` are those that the button would take out.
    """

    def __init__(
        self,
        mixture: MixtureLike | None = None,
        data_dir: StrPath | None = None,
        *,
        split: str = "train",
        T: int | None = _T,
        sample: int | str = SAMPLE_TOKENS,
        tokenizer: Any = None,
        against: Any = None,
        field: Field = None,
        out: StrPath | None = None,
        **data: Any,
    ) -> None:
        super().__init__()
        self._drawn_reach = (0.0, 0.0)  # the values of T that the curves on show have room for
        with self._opening():
            given = None if mixture is None else load_mixture(mixture)
            saved: Mapping[str, Any] = given.settings if given else {}
            T = check_int("T", saved.get("T", int(_T)) if T is None or isinstance(T, Default) else T)
            self.corpus = Corpus.for_mixture(given, data_dir, split, **data)
            self._mixes = _mixes_on_offer(given, self.corpus.sizes)
            self._checker = Checker(self.corpus, against=against, field=field, tokenizer=tokenizer)
            self._tokenizer = self._checker.tokenizer
            if self._tokenizer is None:
                warn("No tokenizer is known, so tokens show as ids. Pass tokenizer= to see text.")
            sample = parse_count(sample, "sample")
            self._measured = Distributions(self.corpus, sample, self._checker.vocab_size)
            self._colours = source_colours(self.corpus.sizes)
            self.review = Review(self, self.corpus, self._tokenizer, local_path(out) if out else None)
            self._build(T)
            about = self.corpus.data_dir, split, [each.digest for each in self.corpus.sources.values()]
            chosen = {"kept_documents": (self.review, "kept"), "added_hits": (self.review, "added")}
            self._keep(about, source=self.source, mix=self.mix, T=self.T, **({} if out else chosen))
            self._show_found(self._checker.run(sample))
            self.tabs.selected_index = _CHECKS_TAB if out else _TOKENS_TAB
            self._refresh()

    @property
    def summary(self) -> pd.DataFrame:
        """A row a source, and last one for the mix."""
        T = check_int("T", self.T.value)
        rows = {name: self._measured.summary(weights, T) for name, weights in self._blends().items()}
        return pd.DataFrame.from_dict(rows, orient="index")

    @property
    def top_tokens(self) -> pd.DataFrame:
        """The chosen source's commonest tokens, by id: `token` and `share`."""
        own = self._measured.frequencies(self._blends()[self.source.value])
        return self._with_text(own[own > 0].nlargest(_SHOWN_TOKENS).to_frame("share"))

    @property
    def distinctive_tokens(self) -> pd.DataFrame:
        """Those that set it apart: `token`, `share`, and `elsewhere`, the mean share in the other sources."""
        return self.contrast(self.source.value)

    @property
    def divergence(self) -> pd.DataFrame:
        """Jensen-Shannon divergence between each two sources, in bits."""
        return self._measured.divergence.loc[list(self.corpus.sizes), list(self.corpus.sizes)]

    @property
    def hits(self) -> pd.Series:
        """How often each source has what is in the search box. It waits for the scan to end."""
        return self._search_page.final_counts()

    def contrast(self, source: str, other: str | None = None) -> pd.DataFrame:
        """The tokens that set `source` apart from `other`, or from the rest, as in `distinctive_tokens`."""
        blends = self._blends()
        own = blends[check_choice("the source", source, blends)]
        if other is None:
            rest = normalise({name: 1 for name in self.corpus.sizes if name != source} or own)
        else:
            rest = blends[check_choice("the other source", other, blends)]
        return self._with_text(self._measured.distinctive(own, rest, _SHOWN_TOKENS))

    def cleaned(self) -> Path:
        """A data folder in `out`, without the documents that the Checks tab lists and you have not kept.

        All the data is checked first, if only a sample was. Each set of choices gets a folder of its own,
        written once, so a mixture file or a run that names an earlier one keeps its data. If no
        document goes, it is the data's own folder.
        """
        if self.review.is_sample:
            self._scan.end()
            self._show_found(self._checker.run())
        for broken in self.found[self.found["kind"] == "format"].itertuples():
            raise DataError(broken.detail, place=broken.file)  # what cannot be read cannot be called clean
        return self.review.copy()

    def figure(self) -> Figure:
        """The curves, or the heat map if its tab is open."""
        if self.tabs.selected_index == _DIVERGENCE_TAB:
            return plot_divergence(self._measured.divergence)
        return self._plot_curves(self.source.value)

    def _blends(self) -> dict[str, dict[str, float]]:
        return {name: {name: 1.0} for name in self.corpus.sizes} | {MIX: self._mixes[self.mix.value]}

    def _with_text(self, frame: pd.DataFrame) -> pd.DataFrame:
        frame.insert(0, "token", [piece(self._tokenizer, token) for token in frame.index])
        return frame.rename_axis("id")

    def _plot_curves(self, chosen: str | None) -> Figure:
        T = check_int("T", self.T.value)
        return plot_distributions(self._measured, self._blends(), self._tokenizer, T, chosen)

    def _build(self, T: int) -> None:
        names = list(self.corpus.sizes)
        self.source = w.Dropdown(options=[MIX, *names], description="Source", layout={"width": "260px"})
        self.mix = w.Dropdown(options=list(self._mixes), description="Mix", layout={"width": "220px"})
        self.T = w.IntText(T, description="T", step=64, layout={"width": "120px"})
        self.search = w.Text(description="Search", placeholder="text, then Enter", continuous_update=False)
        self.search.layout = {"flex": "1 1 200px", "max_width": "400px"}
        self._curves, self._tokens, self._table = Chart(), Clickable(), w.HTML()
        orders = [("Name", ""), *((title, key) for key, (title, _) in _COLUMNS.items())]
        self._order = w.Dropdown(options=orders, description="Sort by")
        self._heat, self._contrast = Chart(), Clickable().add_class("nbkit-pair")
        self._pair = [w.Dropdown(options=names, value=names[at], layout={"width": "48%"}) for at in (0, -1)]
        beside = w.VBox([w.HBox(self._pair), self._contrast], layout={"flex": "0 0 330px"})
        self._status, self._sought = w.HTML(), w.HTML(layout={"flex": "1"})
        self._scan = Scan(sum(self.corpus.sizes.values()))
        self.check_all = button("Check all the data")
        self._search_page = page = SearchPage(self.corpus, self._tokenizer, self._colours)
        pages = {
            "Tokens": w.VBox([self._curves, self._tokens]),
            "Sources": w.VBox([self._order, self._table]),
            "Divergence": w.HBox([self._heat, beside]),
            "Checks": w.VBox([w.HBox([self._sought, self._scan, self.check_all]), self.review]),
            "Search": page,
        }
        self.tabs = tabs(pages).add_class("nbkit-token-tabs")
        self._show(row(self.source, self.mix, self.T, self.search), self._status, self.tabs)
        self._on([self.source, self.T, self.tabs, self._order, *self._pair], self._refresh)
        self._on(self.mix, self._change_mix)
        self._on(self._curves, self._follow_curve, "selected")
        self._on(self._curves, self._follow_rule)
        self._on(self._heat, self._follow_square, "selected")
        self._on(self.check_all, lambda: self._scan.start(self._check_all))
        self._on(self.search, self._search)
        self._on(page.by_source, page.choose_source, "clicked")
        self._on(page.take_out, self._review_hits)
        for view in (self._tokens, self._contrast):
            self._on(view, partial(self._follow_token, view), "clicked")

    def _change_mix(self) -> None:
        self._drawn_reach = (0, 0)  # so that the curves are drawn again when next in sight
        self._refresh()

    def _follow_curve(self) -> None:
        self.source.value = self._curves.selected
        self._refresh()

    def _follow_rule(self) -> None:
        self.T.value = self._curves.value
        self._refresh()

    def _follow_square(self) -> None:
        for control, place in zip(self._pair, str(self._heat.selected).split(","), strict=True):
            control.value = self._measured.divergence.index[int(place)]
        self._refresh()

    def _follow_token(self, view: Clickable) -> None:
        self.search.value = view.clicked["choice"]
        self._search()

    def _search(self) -> None:
        if self.search.value:
            self.tabs.selected_index = _SEARCH_TAB
        self._search_page.look_for(self.search.value)

    def _review_hits(self) -> None:
        page = self._search_page
        self.review.add_hits(page.query, f"has “{page.name}”", page.only)
        self.tabs.selected_index = _CHECKS_TAB

    def _check_all(self, advance: Any) -> None:
        found = self._checker.run(advance=advance)
        with self._reporting(self.check_all):  # so that no click is heard meanwhile
            self._show_found(found)

    def _show_found(self, found: pd.DataFrame) -> None:
        self.found, self.findings = found, summarise(found, self.corpus)
        self.review.show(found)
        total, sampled = self._scan.total, sum(each.sampled for each in self._measured.stats.values())
        counts = ", ".join(f"{kind} ({count:,})" for kind, count in found["kind"].value_counts().items())
        where = "in this sample" if self.review.is_sample else "in all the data"
        level = "warning" if counts else "info" if self.review.is_sample else "good"
        status = f"Checks found {where}: {counts or 'nothing'}."
        if sampled < total:
            status += f" The statistics are of {format_count(sampled)} of {format_count(total)} tokens."
        self._status.value = note(status, level)
        sought = "duplicates, loops, broken shards" + ", validation text" * bool(self._checker.validation)
        for name, each in found.attrs["benchmarks"].items():
            sought += f", {counted(each['items'], 'item')} of {name}"
        self._sought.value = f'<span class="nbkit-muted">Looked for {escape(sought)}.</span>'
        self._sought.value += findings_html(summarise(found[found["offset"].isna()], self.corpus))
        self.check_all.layout.display = None if self.review.is_sample else "none"

    def _refresh(self) -> None:
        T = check_int("T", self.T.value)
        if self.tabs.selected_index == _TOKENS_TAB:
            self._show_source(self.source.value, T)
        elif self.tabs.selected_index == _SOURCES_TAB:
            self._show_summary()
        elif self.tabs.selected_index == _DIVERGENCE_TAB:
            self._show_pair(*(control.value for control in self._pair))

    def _show_source(self, name: str, T: int) -> None:
        shortest, longest = self._drawn_reach
        if not shortest <= T <= longest:
            figure = self._plot_curves(None)  # the view marks the chosen curve itself
            self._curves.show(figure)
            self._drawn_reach = figure.axes[1].get_xlim()
        self._curves.selected, self._curves.value = name, T
        facts = self._measured.summary(self._blends()[name], T)
        line = f"{format_count(facts['tokens'])} tokens, {facts['entropy']:.1f} bits of entropy"
        if pd.notna(facts["over_T"]):
            line += f", {facts['over_T']:.1%} in documents longer than {T:,}"
        packing = '<code>packing="documents"</code>'
        if pd.isna(facts["cut_by_windows"]):
            line += f".<br>Too few documents fit a row to say what {packing} would save."
        else:
            windows, documents = (f"<b>{facts[f'cut_by_{each}']:.1%}</b>" for each in ("windows", "packing"))
            line += f".<br>Of the documents that fit a row, plain windows cut {windows}"
            line += f", and {packing} cuts {documents}."
        colour = self._colours.get(name, GREY)
        tables = _tokens_html("Commonest", self.top_tokens, colour)
        tables += _tokens_html("Most distinctive", self.distinctive_tokens, colour)
        self._tokens.value = f"<b>{self._named(name)}</b>: {line}{_TABLES.format(tables)}"

    def _show_summary(self) -> None:
        summary, order, rows = self.summary, self._order.value, []
        sources = summary.drop(MIX).sort_values(order, ascending=False) if order else summary.drop(MIX)
        for name in [MIX, *sources.index]:
            values, named = summary.loc[name].dropna(), self._named(name)
            cells = [show(values[key]) if key in values else "–" for key, (_, show) in _COLUMNS.items()]
            rows.append([f"<b>{named}</b>" if name == self.source.value else named, *cells])
        header = ["Source", *(title for title, _ in _COLUMNS.values())]
        self._table.value = f'<div class="nbkit-scrolling">{table(header, rows)}</div>{_CUTS_NOTE}'

    def _show_pair(self, first: str, second: str) -> None:
        bits = self._measured.divergence
        if self._heat.selected is None:  # no control changes the picture
            self._heat.show(plot_divergence(bits))
        self._heat.selected = f"{bits.index.get_loc(first)},{bits.index.get_loc(second)}"
        tables = ""
        for name, other in ((first, second), (second, first)):
            tokens = self.contrast(name, other).head(_SHOWN_OF_A_PAIR).rename(columns={"elsewhere": "other"})
            tables += _tokens_html(self._named(name), tokens, self._colours[name])
        apart = f"{bits.loc[first, second]:.2f} bits apart. These tell them apart:{_TABLES.format(tables)}"
        self._contrast.value = apart if first != second else "Choose two different sources."

    def _named(self, name: str) -> str:
        colour = self._colours.get(name, "var(--nbkit-ink)")
        return f'<span class="nbkit-swatch" style="background:{colour}"></span>{escape(name)}'


def _tokens_html(title: str, frame: pd.DataFrame, colour: str) -> str:
    """Each token over a bar of its share. `title` is HTML already."""
    rows = []
    for token_id, token, share, *others in frame.itertuples():
        text = escape(visible(token))
        bar = f"--bar:{share / frame['share'].max():.0%};--colour:{colour}44"
        action = f'data-choice="&lt;id {token_id}&gt;" tabindex="0"'
        tip = f"{text} (id {token_id}). Click to search for it."
        cell = f'<span class="nbkit-text" {action} style="{bar}" title="{tip}">{text}</span>'
        rows.append([cell, *map(format_percent, [share, *others])])
    none = ['<span class="nbkit-muted">None stands out.</span>']
    return table([title, *frame.columns[1:].str.title()], rows or [none])


def _mixes_on_offer(given: Mixture | None, sizes: dict[str, int]) -> dict[str, dict[str, float]]:
    """The given mixture's phases, two plain mixes, and the presets whose sources are all there."""
    phases = given.over(sizes, strict=None).phases if given else []
    mixes = {f"{number}. {phase.name}": phase.weights for number, phase in enumerate(phases, 1)}
    mixes |= {"natural": normalise(sizes), "uniform": normalise(dict.fromkeys(sizes, 1))}
    return mixes | {name: weights for name, weights in MIXTURES.items() if sizes.keys() >= weights.keys()}


class Scan(Section):
    """A pass over `total` tokens in the background, with its progress, its errors and a button to stop it."""

    def __init__(self, total: int) -> None:
        self.total, self.read = total, 0
        self.job: Job | None = None
        self.stop, self._bar = button("Stop"), w.FloatProgress(max=total, layout={"width": "160px"})
        self.stop.on_click(lambda _: self.job and self.job.stop())
        self._running = w.HBox([self._bar, self.stop], layout={"display": "none"})
        super().__init__(self._running)

    def start(self, work: Callable[..., object], redraw: Callable[[], object] = lambda: None) -> None:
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
                    work(partial(advance, job))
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
        self.query: Any = None  # a text, or ids
        self.only: str | None = None  # the source whose hits are shown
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
        self.only, self.take_out.layout.display = None, "none"
        self.query = self.name = typed
        if _IDS.fullmatch(typed):
            self.query = [int(number) for number in re.findall(r"\d+", typed)]
            self.name = "".join(visible(piece(self._tokenizer, token)) for token in self.query)
        if typed:
            chunks = self._corpus.search(self.query, self._tokenizer)
            self.status.value = "Searching…"
            self.scan.start(partial(self._gather, chunks), self._draw)

    def choose_source(self) -> None:
        """Show the hits of the source that was clicked, or of all if it was clicked again."""
        choice = self._counts.index[int(self.by_source.clicked["choice"])]
        self.only = None if choice == self.only else choice
        self._draw()

    def final_counts(self) -> pd.Series:
        if self.scan.job:
            self.scan.job.wait()
            if self.scan.read < self.scan.total:
                warn("The search stopped before the end of the data, so these counts are too low.")
        return self._counts["hits"].copy()

    def _gather(self, chunks: Iterable[Hits], advance: Callable[[int], None]) -> None:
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
            lists = [lines for name, lines in self._shown.items() if self.only in (None, name)]
            by_turns = [line for turn in itertools.zip_longest(*lists) for line in turn if line]
            self.lines.value = f'<div class="nbkit-scrolling">{"".join(by_turns[:_SHOWN_HITS])}</div>'
            self.by_source.value, self.take_out.layout.display = self._counts_html(), None

    def _counts_html(self) -> str:
        """The bars are rates, so that a large source does not win by its size."""
        rates, rows = 1e6 * self._counts["hits"] / self._counts["read"].clip(lower=1), []
        for name, hits in self._counts["hits"].sort_values(ascending=False, kind="stable").items():
            bar = f"--bar:{rates[name] / rates.max():.0%};--colour:{self._colours[name]}66"
            label = f"<b>{escape(name)}</b>" if name == self.only else escape(name)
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
