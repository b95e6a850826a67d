"""TokenExplorer's tables and notes, as HTML."""

from collections.abc import Collection, Iterable, Mapping

import pandas as pd

from nbkit.analysis.tokens.stats import SourceStats
from nbkit.core.errors import Finding, counted
from nbkit.core.quantities import format_count, format_percent
from nbkit.plots.style import GREY, escape
from nbkit.plots.tokens import MIX, visible
from nbkit.widgets.panel import findings_html, note, table

COLUMNS = {
    "tokens": ("Tokens", format_count),
    "sampled": ("Read", format_count),
    "entropy": ("Entropy, bits", "{:.1f}".format),
    "coverage": ("Vocabulary used", format_percent),
    "mean_document": ("Mean document", "{:,.0f}".format),
    "over_T": ("In documents over T", "{:.0%}".format),
    "cut_by_windows": ("Cut by windows", "{:.1%}".format),
    "cut_by_packing": ("Cut by packing", "{:.1%}".format),
}

_SHOWN_OF_A_PAIR = 10
_CUTS_NOTE = (
    '<div class="nbkit-muted">The last two are shares of the documents that fit a row of T: those that the '
    'loader cuts by default, and with <code>packing="documents"</code>. A dash means that too few fit.</div>'
)

Colours = Mapping[str, str]


def source_html(
    name: str,
    facts: Mapping[str, float],
    T: int,
    top: pd.DataFrame,
    distinctive: pd.DataFrame,
    colours: Colours,
) -> str:
    """A line about one source, over its commonest and its most distinctive tokens."""
    line = f"{format_count(facts['tokens'])} tokens, {facts['entropy']:.1f} bits of entropy"
    if pd.notna(facts["over_T"]):
        line += f", {facts['over_T']:.1%} in documents longer than {T:,}"
    if pd.isna(facts["cut_by_windows"]):
        line += '.<br>Too few documents fit a row to say what <code>packing="documents"</code> would save.'
    else:
        line += (
            ".<br>Of the documents that fit a row, "
            f"the default windows cut <b>{facts['cut_by_windows']:.1%}</b>, "
            f'and <code>packing="documents"</code> cuts <b>{facts["cut_by_packing"]:.1%}</b>.'
        )
    colour = colours.get(name, GREY)
    tables = _tokens("Commonest", top, colour) + _tokens("Most distinctive", distinctive, colour)
    return f'<b>{_named(name, colours)}</b>: {line}<div class="nbkit-token-tables">{tables}</div>'


def contrast_html(tokens: Mapping[str, pd.DataFrame], bits: float, colours: Colours) -> str:
    """What each of two sources has more of than the other."""
    if len(tokens) == 1:
        return "Choose two different sources, or click a square."
    tables = ""
    for name, frame in tokens.items():
        shown = frame.head(_SHOWN_OF_A_PAIR).rename(columns={"elsewhere": "other"})
        tables += _tokens(_named(name, colours), shown, colours[name])
    return f'{bits:.2f} bits apart. These tell them apart:<div class="nbkit-token-tables">{tables}</div>'


def summary_html(summary: pd.DataFrame, order: str, chosen: str, colours: Colours) -> str:
    """The mix, then the sources: by name, or from the greatest in the column `order`."""
    sources = summary.drop(MIX)
    sources = sources.sort_values(order, ascending=False) if order else sources.sort_index()
    rows = []
    for name, values in summary.loc[[MIX, *sources.index]].iterrows():
        cells = ["–" if pd.isna(values[key]) else show(values[key]) for key, (_, show) in COLUMNS.items()]
        named = _named(name, colours)
        rows.append([f"<b>{named}</b>" if name == chosen else named, *cells])
    header = ["Source", *(title for title, _ in COLUMNS.values())]
    return f'<div class="nbkit-scrolling">{table(header, rows)}</div>{_CUTS_NOTE}'


def checks_html(findings: Iterable[Finding], compared_val: bool) -> str:
    checked = "Looked for ids past the vocabulary, a missing EOS, long runs of one token"
    checked += ", and validation text in train." if compared_val else ". There is no val split to compare."
    found = findings_html(findings) or note("Nothing was found.", "good")
    return f'<div class="nbkit-scrolling">{found}</div>{note(checked)}'


def status_html(sources: Collection[SourceStats], findings: Iterable[Finding]) -> str:
    read, total = sum(stats.sampled for stats in sources), sum(stats.tokens for stats in sources)
    faults = sum(finding.level != "info" for finding in findings)
    status = ""
    if read < total:
        status += note(f"Sampled: {format_count(read)} of {format_count(total)} tokens were read.")
    if faults:
        status += note(f"{counted(faults, 'sign')} of broken data: see Checks.", "warning")
    return status


def as_query(ids: Iterable[int]) -> str:
    """What to type in the search box for exactly these tokens."""
    return "".join(f"<id {token}>" for token in ids)


def _named(name: str, colours: Colours) -> str:
    colour = colours.get(name, "var(--nbkit-ink)")
    return f'<span class="nbkit-swatch" style="background:{colour}"></span>{escape(name)}'


def _tokens(title: str, frame: pd.DataFrame, colour: str) -> str:
    """Each token over a bar of its share. `title` is HTML already."""
    rows = []
    for token_id, token, share, *others in frame.itertuples():
        text = escape(visible(token))
        bar = f"--bar:{share / frame['share'].max():.0%};--colour:{colour}44"
        action = f'data-choice="{escape(as_query([token_id]))}" tabindex="0"'
        tip = f"{text} (id {token_id}). Click to search for it."
        cell = f'<span class="nbkit-text" {action} style="{bar}" title="{tip}">{text}</span>'
        rows.append([cell, *map(format_percent, [share, *others])])
    none = ['<span class="nbkit-muted">None stands out.</span>']
    return table([title, *frame.columns[1:].str.title()], rows or [none])
