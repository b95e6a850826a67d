"""TokenExplorer: what is in each source, and how do they differ?"""

from functools import cached_property, partial
from typing import Any

import ipywidgets as w
import pandas as pd
from matplotlib.figure import Figure

from nbkit.analysis.tokens.audit import check_shards, find_leaks
from nbkit.analysis.tokens.cuts import Cuts
from nbkit.analysis.tokens.distributions import (
    blend,
    by_likeness,
    distinctive,
    divergence,
    frequencies,
    length_shares,
    summarise,
)
from nbkit.analysis.tokens.stats import SAMPLE_TOKENS, SourceStats
from nbkit.core.errors import Finding, check_choice, check_int, warn
from nbkit.core.files import StrPath
from nbkit.core.quantities import parse_count
from nbkit.formats.tokenizer import Tokenizer
from nbkit.mixture.corpus import Corpus, open_for_mixture, validation_split
from nbkit.mixture.spec import MIXTURES, Mixture, MixtureLike, load_mixture, normalise
from nbkit.plots.style import source_colours
from nbkit.plots.tokens import MIX, plot_distributions, plot_divergence
from nbkit.widgets.chart import Chart
from nbkit.widgets.panel import Panel, note, row, tabs
from nbkit.widgets.token_search import Clickable, SearchPage
from nbkit.widgets.token_tables import (
    COLUMNS,
    checks_html,
    contrast_html,
    source_html,
    status_html,
    summary_html,
)

_SHOWN_TOKENS = 12
_TOKENS_TAB, _SOURCES_TAB, _DIVERGENCE_TAB, _CHECKS_TAB, _SEARCH_TAB = range(5)


class TokenExplorer(Panel):
    """Token statistics of each source in `data_dir`, and of `mixture`.

    Args:
        mixture: A preset's name, a dict or a file, as `MixtureLoader` takes. Its phases come first among
            the mixes to choose from.
        data_dir: The folder that holds `tok`. None is `$NBKIT_DATA`, or else nbkit's samples.
        split: The folder in `tok` to look at. It is compared with "val", if there is one.
        T: The row length that documents are measured against, at first.
        sample: The most tokens to read from each source, as a number or as text such as "20M".
        tokenizer: A hub name, a folder or a tokenizer object. It turns ids into text, and ids past its
            vocabulary are reported. None uses what `tok/meta.json` says.
        **data: `eos_id`, `dtype` and `delimiter`, as `Corpus` takes them.

    Attributes:
        source, mix, T, search, tabs: The controls. Setting one's value is the same as using it.
        corpus: The `Corpus` that it opened.
        findings: The signs of broken data that the Checks tab lists.
    """

    def __init__(
        self,
        mixture: MixtureLike | None = None,
        data_dir: StrPath | None = None,
        *,
        split: str = "train",
        T: int = 256,
        sample: int | str = SAMPLE_TOKENS,
        tokenizer: Any = None,
        **data: Any,
    ) -> None:
        super().__init__()
        self.findings: list[Finding] = []
        self._drawn_reach = (0.0, 0.0)  # the values of T that the curves on show have room for
        with self._opening():
            T = check_int("T", T)
            given = None if mixture is None else load_mixture(mixture)
            corpus = self.corpus = open_for_mixture(given, data_dir, split, **data)
            sample = parse_count(sample, "sample")
            self._measure(corpus, tokenizer, sample)
            val = validation_split(corpus)
            if val is not None:
                self.findings += find_leaks(corpus, val, sample)
            self._colours = source_colours(corpus.sizes)
            self._mixes = _mixes_on_offer(given, corpus.sizes)
            self._search_page = SearchPage(corpus, self._tokenizer, self._colours)
            self._build(T, compared_val=val is not None)
            self._refresh()

    @property
    def summary(self) -> pd.DataFrame:
        """A row a source, and last one for the mix."""
        return pd.DataFrame.from_dict(
            {name: self._summarise(name) for name in self._blends()}, orient="index"
        )

    @property
    def top_tokens(self) -> pd.DataFrame:
        """The chosen source's commonest tokens, by id: `token` and `share`."""
        own = blend(self._shares, self._blends()[self.source.value])
        return self._with_text(own[own > 0].nlargest(_SHOWN_TOKENS).to_frame("share"))

    @property
    def distinctive_tokens(self) -> pd.DataFrame:
        """Those that set it apart: `token`, `share`, and `elsewhere`, the mean share in the other sources."""
        return self.contrast(self.source.value)

    @property
    def divergence(self) -> pd.DataFrame:
        """Jensen-Shannon divergence between each two sources, in bits."""
        return self._by_likeness.loc[list(self._stats), list(self._stats)]

    @property
    def hits(self) -> pd.Series:
        """How often each source has what is in the search box. It waits for the scan to end."""
        return pd.Series(self._search_page.final_counts(), name="hits")

    def contrast(self, source: str, other: str | None = None) -> pd.DataFrame:
        """The tokens that set `source` apart from `other`, or from the rest, as in `distinctive_tokens`."""
        blends = self._blends()
        own = blends[check_choice("the source", source, blends)]
        if other is None:
            others = [name for name in self._stats if name != source] or [source]
            rest = dict.fromkeys(others, 1 / len(others))
        else:
            rest = blends[check_choice("the other source", other, blends)]
        return self._with_text(
            distinctive(blend(self._shares, own), blend(self._shares, rest), _SHOWN_TOKENS)
        )

    def figure(self) -> Figure:
        """The curves, or the heat map if its tab is open."""
        if self.tabs.selected_index == _DIVERGENCE_TAB:
            return plot_divergence(self._by_likeness)
        return self._plot_curves(self.source.value)

    @cached_property
    def _by_likeness(self) -> pd.DataFrame:
        return by_likeness(divergence(self._shares))

    def _measure(self, corpus: Corpus, tokenizer: Any, sample: int) -> None:
        named = None if tokenizer is None else Tokenizer(tokenizer)
        self._tokenizer = named
        if named is None and corpus.tokenizer is not None:
            self._tokenizer = Tokenizer(corpus.tokenizer)
            corpus.vocab_size = corpus.vocab_size or self._tokenizer.vocab_size
        if self._tokenizer is None:
            warn("No tokenizer is known, so tokens show as ids. Pass tokenizer= to see text.")
        self._stats: dict[str, SourceStats] = {}
        for name, stats, faults in check_shards(corpus, sample, named):
            self._stats[name] = stats
            self.findings += faults
        self._vocab_size = corpus.vocab_size
        self._shares = frequencies(self._stats)
        self._cuts = Cuts(corpus, list(self._stats), sample)

    def _blends(self) -> dict[str, dict[str, float]]:
        return {name: {name: 1.0} for name in self._stats} | {MIX: self._mixes[self.mix.value]}

    def _summarise(self, name: str) -> dict[str, float]:
        weights, T = self._blends()[name], check_int("T", self.T.value)
        facts = summarise(self._stats, self._shares, weights, T, self._vocab_size)
        return facts | self._cuts.shares(weights, T)

    def _piece(self, token: int) -> str:
        return self._tokenizer.piece(token) if self._tokenizer else f"<id {token}>"

    def _with_text(self, frame: pd.DataFrame) -> pd.DataFrame:
        frame.insert(0, "token", [self._piece(token) for token in frame.index])
        return frame.rename_axis("id")

    def _plot_curves(self, chosen: str | None) -> Figure:
        blends, T = self._blends(), check_int("T", self.T.value)
        shares = {name: blend(self._shares, weights) for name, weights in blends.items()}
        lengths = {name: length_shares(self._stats, weights) for name, weights in blends.items()}
        return plot_distributions(shares, lengths, self._colours, self._piece, chosen, T)

    def _build(self, T: int, compared_val: bool) -> None:
        self.source = w.Dropdown(options=[MIX, *self._stats], description="Source", layout={"width": "260px"})
        self.mix = w.Dropdown(options=list(self._mixes), description="Mix", layout={"width": "220px"})
        self.T = w.IntText(T, description="T", step=64, layout={"width": "120px"})
        self.search = w.Text(description="Search", placeholder="text, then Enter", continuous_update=False)
        self.search.layout = {"flex": "1 1 200px", "max_width": "400px"}
        self._curves, self._tokens, self._table = Chart(), Clickable(), w.HTML()
        self._contrast = Clickable().add_class("nbkit-pair")
        orders = [("Name", ""), *((title, key) for key, (title, _) in COLUMNS.items())]
        self._order = w.Dropdown(options=orders, description="Sort by")
        pages = {
            "Tokens": w.VBox([self._curves, self._tokens]),
            "Sources": w.VBox([self._order, self._table]),
            "Divergence": self._build_divergence(),
            f"Checks ({len(self.findings)})": w.HTML(checks_html(self.findings, compared_val)),
            "Search": self._search_page,
        }
        self.tabs = tabs(pages).add_class("nbkit-token-tabs")
        status = w.HTML(status_html(self._stats.values(), self.findings))
        self._show(row(self.source, self.mix, self.T, self.search), status, self.tabs)
        self._on([self.source, self.T, self.tabs, self._order, *self._pair], self._refresh)
        self._on(self.mix, self._change_mix)
        self._on(self._curves, self._follow_curve, "selected")
        self._on(self._curves, self._follow_rule)
        self._on(self._heat, self._follow_square, "selected")
        self._on(self.search, self._search)
        self._on(self._search_page.by_source, self._search_page.choose_source, "clicked")
        for view in (self._tokens, self._contrast, self._search_page.lines):
            self._on(view, partial(self._follow_token, view), "clicked")

    def _build_divergence(self) -> w.Widget:
        if len(self._stats) == 1:
            self._heat, self._pair = Chart(), []
            return w.HTML(note("There is only one source, so nothing to compare it with."))
        self._heat = Chart()
        narrow = {"width": "48%"}
        self._pair = [w.Dropdown(options=list(self._stats), index=at, layout=narrow) for at in (0, 1)]
        beside = w.VBox([w.HBox(self._pair), self._contrast], layout={"flex": "0 0 330px"})
        return w.HBox([self._heat, beside])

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
            control.value = self._by_likeness.index[int(place)]
        self._refresh()

    def _follow_token(self, view: Clickable) -> None:
        self.search.value = view.clicked["choice"]
        self._search()

    def _search(self) -> None:
        if self.search.value:
            self.tabs.selected_index = _SEARCH_TAB
        self._search_page.look_for(self.search.value)

    def _refresh(self) -> None:
        T = check_int("T", self.T.value)
        if self.tabs.selected_index == _TOKENS_TAB:
            self._show_source(self.source.value, T)
        elif self.tabs.selected_index == _SOURCES_TAB:
            self._table.value = summary_html(
                self.summary, self._order.value, self.source.value, self._colours
            )
        elif self.tabs.selected_index == _DIVERGENCE_TAB and self._pair:
            self._show_pair(*(control.value for control in self._pair))

    def _show_source(self, name: str, T: int) -> None:
        shortest, longest = self._drawn_reach
        if not shortest <= T <= longest:
            figure = self._plot_curves(None)  # the view marks the chosen curve itself
            self._curves.show(figure)
            self._drawn_reach = figure.axes[1].get_xlim()
        self._curves.selected, self._curves.value = name, T
        tokens = self.top_tokens, self.distinctive_tokens
        self._tokens.value = source_html(name, self._summarise(name), T, *tokens, self._colours)

    def _show_pair(self, first: str, second: str) -> None:
        table = self._by_likeness
        if self._heat.selected is None:  # no control changes the picture
            self._heat.show(plot_divergence(table))
        self._heat.selected = f"{table.index.get_loc(first)},{table.index.get_loc(second)}"
        tokens = {first: self.contrast(first, second), second: self.contrast(second, first)}
        self._contrast.value = contrast_html(tokens, table.loc[first, second], self._colours)


def _mixes_on_offer(given: Mixture | None, sizes: dict[str, int]) -> dict[str, dict[str, float]]:
    """The given mixture's phases, two plain mixes, and the presets whose sources are all there."""
    mixes = {}
    if given is not None:
        for number, phase in enumerate(given.over(sizes).phases, 1):
            mixes[f"{number}. {phase.name}"] = phase.weights
    mixes["natural"] = normalise(sizes)
    mixes["uniform"] = normalise(dict.fromkeys(sizes, 1))
    presets = {name: weights for name, weights in MIXTURES.items() if sizes.keys() >= weights.keys()}
    return mixes | presets
