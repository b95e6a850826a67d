"""The page that `nbkit check --html` writes. It has no script, and asks for no other file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from nbkit.analysis.tokens.check import DOCUMENT_KINDS, Checker, excerpts, worst_first
from nbkit.analysis.tokens.contamination import place_of
from nbkit.analysis.tokens.stats import SAMPLE_TOKENS, Distributions
from nbkit.core.errors import Finding
from nbkit.core.files import write_text
from nbkit.core.quantities import format_count, format_percent
from nbkit.plots.style import sendable, source_colours, to_themed_svg
from nbkit.plots.tokens import plot_distributions, plot_divergence

_EXAMPLES = 5  # of each kind


def write_report(
    path: str,
    title: str,
    verdict: str,
    findings: Sequence[Finding],
    checked: Sequence[tuple[Checker, pd.DataFrame]],
) -> None:
    jinja = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    jinja.filters |= {"short": format_count, "percent": format_percent, "place": place_of}
    page = jinja.from_string(Path(__file__).with_suffix(".html").read_text("utf-8"))
    splits = [_split(checker, found) for checker, found in checked if checker.corpus.sizes]
    write_text(path, sendable(page.render(title=title, verdict=verdict, findings=findings, splits=splits)))


def _split(checker: Checker, found: pd.DataFrame) -> dict[str, Any]:
    corpus, tokenizer = checker.corpus, checker.tokenizer
    measured = Distributions(corpus, min(SAMPLE_TOKENS, max(*found.attrs["read"].values(), 1)))
    charts = [plot_distributions(measured, {name: {name: 1.0} for name in corpus.sizes}, tokenizer)]
    charts += [plot_divergence(measured.divergence)] if len(corpus.sizes) > 1 else []
    examples = {}
    for kind, rows in worst_first(found[found["kind"].isin(DOCUMENT_KINDS)]).groupby("kind", sort=False):
        shown = excerpts(rows.drop_duplicates("detail")[:_EXAMPLES], corpus, tokenizer)
        examples[kind] = len(rows), list(shown.itertuples())
    return {
        "name": corpus.split,
        "sizes": corpus.sizes,
        "colours": source_colours(corpus.sizes),
        "read": found.attrs["read"],
        "documents": found.attrs["documents"],
        "counts": found.groupby(["source", "kind"]).size().to_dict(),
        "kinds": DOCUMENT_KINDS,
        "charts": [to_themed_svg(chart) for chart in charts],
        "examples": examples,
    }
