"""TokenExplorer: what is in each source, and how do they differ?"""

from typing import Any

import ipywidgets as w
import pandas as pd
from matplotlib.figure import Figure

from nbkit.errors import Finding, check_int, warn
from nbkit.figures import escape, source_colours
from nbkit.files import StrPath
from nbkit.mixture.audit import find_faults, find_leaks
from nbkit.mixture.corpus import open_for_mixture
from nbkit.mixture.distributions import blend, distinctive, divergence, frequencies, length_shares, summarise
from nbkit.mixture.schedule import MIXTURES, MixtureLike, load_mixture, normalise
from nbkit.mixture.stats import SAMPLE_TOKENS, source_stats
from nbkit.mixture.token_plots import plot_distributions, plot_divergence
from nbkit.progress import Progress
from nbkit.quantities import format_count, parse_count
from nbkit.tokenizer import Tokenizer
from nbkit.widgets.panel import FigureView, Panel, findings_html, note, row, table, tabs

_MIX = "(the mix)"
_SHOWN_TOKENS = 12
_COLUMNS = {
    "tokens": ("Tokens", format_count),
    "sampled": ("Read", format_count),
    "entropy": ("Entropy, bits", "{:.1f}".format),
    "coverage": ("Vocabulary used", "{:.0%}".format),
    "mean_document": ("Mean document", format_count),
    "over_T": ("In documents over T", "{:.0%}".format),
}


class TokenExplorer(Panel):
    """Token statistics of each source in `data_dir`, and of `mixture`.

    Up to `sample` tokens of each source are read. `data` is `eos_id`, `dtype` or `delimiter`.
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
        with self._reporting():
            given = None if mixture is None else load_mixture(mixture)
            corpus = open_for_mixture(given, data_dir, split, **data)
            if (tokenizer := corpus.tokenizer if tokenizer is None else tokenizer) is None:
                warn("No tokenizer is known, so tokens show as ids. Pass tokenizer= to see text.")
            self._tokenizer = None if tokenizer is None else Tokenizer(tokenizer)
            corpus.vocab_size = corpus.vocab_size or (self._tokenizer.vocab_size if self._tokenizer else None)
            sample, sizes, self._vocab_size = parse_count(sample, "sample"), corpus.sizes, corpus.vocab_size
            names = Progress("reading", "source", iterable=sizes)
            self._stats = {name: source_stats(corpus, name, sample) for name in names}
            self._shares = frequencies(self._stats)
            self._colours = source_colours(sizes) | {_MIX: "#222222"}
            self.findings = [each for item in self._stats.items() for each in find_faults(corpus, *item)]
            if val := corpus._validation():
                self.findings += find_leaks(corpus, val, sample)
            phases = enumerate(given.over(sizes).phases, 1) if given else ()
            self._mixes = {f"{number}. {phase.name}": phase.weights for number, phase in phases}
            self._mixes |= {"natural": normalise(sizes), "uniform": normalise(dict.fromkeys(sizes, 1))}
            self._mixes |= {name: each for name, each in MIXTURES.items() if sizes.keys() >= each.keys()}
            self._build(T, compared_val=val is not None)
            self._refresh()

    @property
    def summary(self) -> pd.DataFrame:
        """A row a source, and last one for the mix."""
        T = check_int("T", self.T.value)
        rows = {
            name: summarise(self._stats, self._shares, weights, T, self._vocab_size)
            for name, weights in self._blends().items()
        }
        return pd.DataFrame.from_dict(rows, orient="index")

    @property
    def top_tokens(self) -> pd.DataFrame:
        """The chosen source's commonest tokens, by id: `token` and `share`."""
        own = blend(self._shares, self._blends()[self.source.value])
        return self._with_text(own[own > 0].nlargest(_SHOWN_TOKENS).to_frame("share"))

    @property
    def distinctive_tokens(self) -> pd.DataFrame:
        """Those that set it apart: `token`, `share`, and `elsewhere`, the mean share in the other sources."""
        others = [name for name in self._stats if name != self.source.value] or list(self._stats)
        own, rest = self._blends()[self.source.value], dict.fromkeys(others, 1 / len(others))
        return self._with_text(
            distinctive(blend(self._shares, own), blend(self._shares, rest), _SHOWN_TOKENS)
        )

    @property
    def divergence(self) -> pd.DataFrame:
        """Jensen-Shannon divergence between each two sources, in bits."""
        return divergence(self._shares)

    def figure(self) -> Figure:
        """The curves, or the heat map if its tab is open."""
        if self.tabs.selected_index == 2:
            return plot_divergence(self.divergence)
        shares = {name: blend(self._shares, weights) for name, weights in self._blends().items()}
        lengths = {name: length_shares(self._stats, weights) for name, weights in self._blends().items()}
        return plot_distributions(shares, lengths, self._colours, self.source.value, self.T.value)

    def _blends(self) -> dict[str, dict[str, float]]:
        return {name: {name: 1.0} for name in self._stats} | {_MIX: self._mixes[self.mix.value]}

    def _with_text(self, frame: pd.DataFrame) -> pd.DataFrame:
        piece = self._tokenizer.piece if self._tokenizer else "<id {}>".format
        frame.insert(0, "token", [piece(token) for token in frame.index])
        return frame.rename_axis("id")

    def _build(self, T: int, compared_val: bool) -> None:
        self.source = w.Dropdown(options=[_MIX, *self._stats], description="Source")
        self.mix = w.Dropdown(options=list(self._mixes), description="Mix", layout={"width": "220px"})
        self.T = w.IntText(check_int("T", T), description="T", step=64, layout={"width": "120px"})
        self._curves, self._heat, self._tokens, self._table = FigureView(), FigureView(), w.HTML(), w.HTML()
        checked = "ids past the vocabulary, a missing EOS, long runs of one token"
        checked += (
            ", and validation text in train." if compared_val else ". There is no val split to compare."
        )
        pages = {
            "Tokens": w.VBox([self._curves, self._tokens]),
            "Sources": self._table,
            "Divergence": self._heat,
            f"Checks ({len(self.findings)})": w.HTML(
                findings_html(self.findings) + note(f"Looked for {checked}")
            ),
        }
        self.tabs = tabs(pages)
        read, total = (
            sum(getattr(each, key) for each in self._stats.values()) for key in ("sampled", "tokens")
        )
        status = note(f"Sampled: {format_count(read)} of {format_count(total)} tokens were read.") * (
            read < total
        )
        if faults := sum(finding.level != "info" for finding in self.findings):
            status += note(f"{faults} sign(s) of broken data: see Checks.", "warning")
        self._show(row(self.source, self.mix, self.T), w.HTML(status), self.tabs)
        self._on([self.source, self.mix, self.T, self.tabs], self._refresh)

    def _refresh(self) -> None:
        check_int("T", self.T.value)
        if self.tabs.selected_index == 0:
            self._curves.show(self.figure())
            both = _token_table("Commonest", self.top_tokens) + _token_table(
                "Most distinctive", self.distinctive_tokens
            )
            self._tokens.value = f'<div style="display:flex; gap:48px; align-items:start">{both}</div>'
        elif self.tabs.selected_index == 1:
            self._table.value = self._summary_table()
        elif self.tabs.selected_index == 2 and not self._heat.value:  # no control changes it
            self._heat.show(self.figure())

    def _summary_table(self) -> str:
        rows = [
            [f'<span style="color:{self._colours[name]};text-shadow:0 0 2px #888">■</span> {escape(name)}']
            + ["–" if pd.isna(values[key]) else show(values[key]) for key, (_, show) in _COLUMNS.items()]
            for name, values in self.summary.iterrows()
        ]
        return table(["Source", *(title for title, _ in _COLUMNS.values())], rows)


def _token_table(title: str, frame: pd.DataFrame) -> str:
    rows = [
        [
            f'<span class="nbkit-text">{escape(repr(token)[1:-1].replace(" ", "␣"))}</span>',
            *map("{:.2%}".format, shares),
        ]
        for token, *shares in frame.itertuples(index=False)
    ]
    return table([title, *frame.columns[1:].str.title()], rows)
