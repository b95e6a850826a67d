"""Each benchmark item beside its match. It needs no kernel, so a saved notebook shows it too."""

from typing import Any

import pandas as pd

from nbkit.analysis.tokens.contamination import best_matches, describe_matches, place_of
from nbkit.analysis.tokens.matcher import shared_stretches
from nbkit.core.errors import check_int, counted
from nbkit.plots.style import GREY, ORANGE, escape

_MOST_CHARACTERS = 3000
_MOST_AS_TEXT = 5
# Inline, since there may be no panel on the page, and so none of nbkit's CSS.
_BOX = "max-width:1100px;max-height:520px;overflow-y:auto"
_PAIR = "display:flex;gap:24px"
_SIDE = "flex:1;min-width:0;white-space:pre-wrap;overflow-wrap:anywhere;line-height:1.45"
_ITEM = f"border-top:1px solid {GREY}66;padding:6px 8px 8px 0"
_MARK = f"background:{ORANGE}44;color:inherit"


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
