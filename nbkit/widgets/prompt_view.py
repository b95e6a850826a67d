"""A list of prompts, and the one that is open: token by token, and as it was written."""

import json
import os

import ipywidgets as w
import pandas as pd
import traitlets

from nbkit.analysis.prompts.audit import UNUSABLE, Survey
from nbkit.analysis.prompts.cuts import stretches
from nbkit.core.errors import counted
from nbkit.formats.tokenizer import Tokenizer
from nbkit.plots.style import escape, sendable
from nbkit.prompts.render import Renderer
from nbkit.prompts.truncate import truncate
from nbkit.widgets.browser import Browser
from nbkit.widgets.panel import View, module, note, tabs

PAGE = 50  # rows sent to the browser at a time
_PREVIEW = 80  # characters of each
_KEPT_END, _REMOVED_END = 120, 40  # tokens drawn at each end of a long stretch
_MOST_IN_A_BOX = 12  # tokens, where bytes never come to a character
_TEXT_END = 25_000  # characters shown at each end of a long text


class PromptList(View):
    """A Browser's page. `position` counts from 1, and follows clicks and keys."""

    _esm = module("prompt_list")
    _page = traitlets.Dict({"rows": [], "first": 1, "size": PAGE, "total": 0}).tag(sync=True)
    position = traitlets.Int(1).tag(sync=True)

    def show(self, browser: Browser, limit: int, is_kept: pd.Series) -> None:
        # With a long opening left in, such as a system prompt, every row would read the same.
        shared = os.path.commonprefix(browser.on_page["text"].tolist()).rfind(" ") + 1  # noqa: RUF071, as text
        start = shared if shared > _PREVIEW // 5 and len(browser.on_page) > 1 else 0
        rows = [
            {
                "place": sendable(row.place),
                "tokens": "" if row.problem in UNUSABLE else counted(row.tokens, "token"),
                "isOver": row.tokens > limit,
                "isKept": bool(is_kept[row.Index]),
                "problem": row.problem,
                "text": sendable(("… " if start else "") + row.text[start : start + _PREVIEW]),
            }
            for row in browser.on_page.itertuples()
        ]
        self._page = {"rows": rows, "first": browser.first, "size": PAGE, "total": len(browser.found)}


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
        prompt = renderer.read(survey.rows[index])
        renderer.encode([prompt])
        self.record.value = _page(
            _text_html(json.dumps(prompt.record, indent=2, ensure_ascii=False, default=str))
        )
        notes = note(f"{entry.problem}: {entry.detail}", "warning") if entry.problem else ""
        whole, length = prompt.ids.tolist(), len(prompt.ids)
        if length <= limit:
            kept, fate = whole, f"{limit - length:,} under the limit"
        elif fate != "cut":
            kept = []
        elif cut := truncate(prompt, limit, side, renderer):
            kept, fate = cut.ids.tolist(), f"cut to {len(cut.ids):,}"
        else:
            kept, fate = [], "refused, as its headers and tools alone are too long"
        self.text = renderer.tokenizer.decode(kept)
        boxes = "".join(_stretch_html(*each, renderer.tokenizer) for each in stretches(whole, kept))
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


def _stretch_html(ids: list[int], is_kept: bool, tokenizer: Tokenizer) -> str:
    """Every cut lies at an end of a stretch, so a long one has its middle folded away."""
    end, kind = (_KEPT_END, "") if is_kept else (_REMOVED_END, "cut")
    if len(ids) <= 3 * end:
        return _boxes(ids, kind, tokenizer)
    summary = f"<summary>{len(ids) - 2 * end:,} more tokens {'kept' if is_kept else 'removed'}</summary>"
    middle = _both_ends(tokenizer.decode(ids[end:-end]))
    folded = f'<details>{summary}<span class="{kind}">{middle}</span></details>'
    return _boxes(ids[:end], kind, tokenizer) + folded + _boxes(ids[-end:], kind, tokenizer)


def _boxes(ids: list[int], kind: str, tokenizer: Tokenizer) -> str:
    """A box for each token, or for the few that make up a character between them."""
    boxes, group = [], []
    for number, token in enumerate(ids, 1):
        group.append(token)
        text = tokenizer.piece(token) if len(group) == 1 else tokenizer.decode(group)
        if tokenizer.decode(group).endswith("\ufffd") and len(group) < _MOST_IN_A_BOX and number < len(ids):
            continue
        shown = kind or ("special" if token in tokenizer.special_tokens else "")
        boxes.append(f'<span class="{shown}" title="ids {group}">{escape(text)}</span>'.replace("\n", "↵\n"))
        group = []
    return "".join(boxes)


def _text_html(text: str) -> str:
    return f'<div class="nbkit-text">{_both_ends(text)}</div>'


def _both_ends(text: str) -> str:
    hidden = len(text) - 2 * _TEXT_END
    if hidden <= 0:
        return escape(text)
    head, tail = escape(text[:_TEXT_END]), escape(text[-_TEXT_END:])
    return f"{head}<i> … {counted(hidden, 'more character')} … </i>{tail}"
