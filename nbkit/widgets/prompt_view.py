"""A list of prompts, and the one that is open: token by token, and as it was written."""

import json
import os

import ipywidgets as w
import pandas as pd
import traitlets

from nbkit.analysis.prompts.audit import UNUSABLE, Survey
from nbkit.analysis.prompts.cuts import Piece, Stretch, pieces, stretches
from nbkit.core.errors import counted
from nbkit.plots.style import escape, sendable
from nbkit.prompts.render import Renderer
from nbkit.widgets.browser import Browser
from nbkit.widgets.panel import View, module, note, tabs

PAGE = 50  # rows sent to the browser at a time
_PREVIEW = 80  # characters of each
_KEPT_END, _REMOVED_END = 120, 40  # tokens drawn at each end of a long stretch
_TEXT_END = 25_000  # characters shown at each end of a long text


class PromptList(View):
    """A Browser's page. `position` counts from 1, and follows clicks and keys."""

    _esm = module("prompt_list")
    _page = traitlets.Dict({"rows": [], "first": 1, "size": PAGE, "total": 0}).tag(sync=True)
    position = traitlets.Int(1).tag(sync=True)

    def show(self, browser: Browser, limit: int, is_kept: pd.Series) -> None:
        opening = _usual_opening(browser.on_page["text"])
        rows = [
            {
                "place": sendable(row.place),
                "tokens": "" if row.problem in UNUSABLE else counted(row.tokens, "token"),
                "isOver": row.tokens > limit,
                "isKept": bool(is_kept[row.Index]),
                "problem": row.problem,
                "text": sendable(_preview(row.text, opening)),
            }
            for row in browser.on_page.itertuples()
        ]
        self._page = {"rows": rows, "first": browser.first, "size": PAGE, "total": len(browser.found)}


def _usual_opening(texts: pd.Series) -> str:
    """What most of them begin with, such as a system prompt or an instruction, in whole words."""
    ordered = sorted(set(texts))
    if len(ordered) < 2:
        return ""
    quarter = len(ordered) // 4
    shared = os.path.commonprefix([ordered[quarter], ordered[-1 - quarter]])  # noqa: RUF071, as text
    return shared[: max(shared.rfind(" "), shared.rfind("\n")) + 1]


def _preview(text: str, opening: str) -> str:
    """With a long opening left in, every row would read the same."""
    if len(opening) > _PREVIEW // 5 and text.startswith(opening):
        text = "… " + text.removeprefix(opening)
    return text[:_PREVIEW]


class PromptPane:
    """One row of a survey. `text` is what the model gets of it."""

    def __init__(self) -> None:
        self.tokens, self.record = w.HTML(), w.HTML()
        self.view = tabs({"As the model gets it": self.tokens, "Record": self.record})
        self.view.add_class("nbkit-prompt-pane")
        self.text = ""

    def clear(self) -> None:
        self.text = ""
        self.tokens.value = self.record.value = note("No prompt matches.")

    def show(self, survey: Survey, renderer: Renderer, index: int, limit: int, side: str, fate: str) -> None:
        """`fate` is what becomes of it if it is too long: "cut", "dropped" or "refused"."""
        entry, self.text = survey.table.loc[index], ""
        if entry.problem in UNUSABLE:
            problem = note(f"{entry.place}, {entry.problem}: {entry.detail}", "error")
            self.tokens.value = self.record.value = _page(problem, _text_html(entry.text))
            return
        prompt = renderer.read(survey.rows[index], limit)
        prompt = renderer.with_content(prompt, prompt.content)
        self.record.value = _page(
            _text_html(json.dumps(prompt.record, indent=2, ensure_ascii=False, default=str))
        )
        notes = note(f"{entry.problem}: {entry.detail}", "warning") if entry.problem else ""
        if "truncated" in prompt.notes:
            notes += note("This row is so long that only its two ends are tokenised.", "warning")

        length = len(prompt.ids)
        parts = stretches(prompt, limit, side, renderer) if fate == "cut" or length <= limit else None
        if parts is None:
            parts = [Stretch(pieces(prompt.ids.tolist(), renderer.tokenizer), False)]
            fate = "refused, as its headers and tools alone are too long" if fate == "cut" else fate
        else:
            ids = [token for part in parts if part.is_kept for piece in part.pieces for token in piece.ids]
            self.text = renderer.tokenizer.decode(ids)
            fate = f"cut to {len(ids):,}" if length > limit else f"{limit - length:,} under the limit"
        boxes = "".join(_stretch_html(part, renderer.tokenizer.special_tokens) for part in parts)
        self.tokens.value = _page(
            f'<div class="nbkit-prompt-head"><span><b>{escape(entry.place)}</b>: {counted(length, "token")}, '
            f'{fate}</span><span class="nbkit-prompt-key"><span class="special">special</span> '
            f'<span class="cut">removed</span></span></div>',
            notes,
            f'<div class="nbkit-text nbkit-tokens">{boxes}</div>',
        )


def _page(*parts: str) -> str:
    """It scrolls by itself, so that each row opens at its top."""
    return f'<div class="nbkit-prompt-page">{"".join(parts)}</div>'


def _stretch_html(stretch: Stretch, special: dict[int, str]) -> str:
    """Every cut lies at an end of a stretch, so a long one has its middle folded away."""

    def box(piece: Piece) -> str:
        is_special = any(token in special for token in piece.ids)
        kind = ("special" if is_special else "") if stretch.is_kept else "cut"
        title = f"ids {list(piece.ids)}" if piece.ids else "the rest of the token before the cut"
        text = escape(piece.text).replace("\n", "↵\n")
        return f'<span class="{kind}" title="{title}">{text}</span>'

    end = _KEPT_END if stretch.is_kept else _REMOVED_END
    if len(stretch.pieces) <= 3 * end:
        return "".join(map(box, stretch.pieces))
    head, middle, tail = stretch.pieces[:end], stretch.pieces[end:-end], stretch.pieces[-end:]
    count = sum(len(piece.ids) for piece in middle)
    fate, kind = ("kept", "") if stretch.is_kept else ("removed", "cut")
    text = _both_ends("".join(piece.text for piece in middle))
    summary = f"<summary>{count:,} more tokens {fate}</summary>"
    folded = f'<details>{summary}<span class="{kind}">{text}</span></details>'
    return "".join([*map(box, head), folded, *map(box, tail)])


def _text_html(text: str) -> str:
    return f'<div class="nbkit-text">{_both_ends(text)}</div>'


def _both_ends(text: str) -> str:
    hidden = len(text) - 2 * _TEXT_END
    if hidden <= 0:
        return escape(text)
    head, tail = escape(text[:_TEXT_END]), escape(text[-_TEXT_END:])
    return f"{head}<i> … {counted(hidden, 'more character')} … </i>{tail}"
