"""A list of rows beside the one that is open, token by token and as it was written."""

import json

import ipywidgets as w
import pandas as pd
import traitlets

from nbkit.analysis.prompts.audit import UNUSABLE, Survey
from nbkit.analysis.prompts.stretches import Piece, Stretch, pieces, stretches
from nbkit.core.errors import counted
from nbkit.plots.style import escape, sendable
from nbkit.widgets.panel import View, note, script, tabs

_PAGE = 50  # rows sent to the browser at a time
_PREVIEW = 80  # characters of each
_KEPT_END, _REMOVED_END = 120, 40  # tokens drawn at each end of a long stretch
_TEXT_END = 25_000  # characters shown at each end of a long text


class PromptList(View):
    """The page of a table's rows that holds `position`, which counts from 1 and follows clicks and keys."""

    _esm = script("prompt_list")
    _page = traitlets.Dict({"rows": [], "first": 1, "size": _PAGE, "total": 0}).tag(sync=True)
    position = traitlets.Int(1).tag(sync=True)

    def show(self, rows: pd.DataFrame, position: int, limit: int, usual_opening: str) -> None:
        start = (position - 1) // _PAGE * _PAGE
        page = [
            {
                "place": sendable(row.place),
                "tokens": "" if row.problem in UNUSABLE else counted(row.tokens, "token"),
                "isOver": row.tokens > limit,
                "problem": row.problem,
                "text": sendable(_preview(row.text, usual_opening)),
            }
            for row in rows.iloc[start : start + _PAGE].itertuples()
        ]
        with self.hold_sync():
            self._page = {"rows": page, "first": start + 1, "size": _PAGE, "total": len(rows)}
            self.position = position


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

    def show(self, survey: Survey, row: int, limit: int, side: str, overlong: str) -> None:
        found, renderer = survey.table.loc[row], survey.renderer
        assert renderer is not None
        self.text = ""
        if found.problem in UNUSABLE:
            problem = note(f"{found.place}, {found.problem}: {found.detail}", "error")
            self.tokens.value = self.record.value = _page(problem, _text_html(survey.written(row)))
            return
        prompt = survey.prompt(row, limit)
        record = json.dumps(prompt.record, indent=2, ensure_ascii=False, default=str)
        self.record.value = _page(_text_html(record))
        notes = note(f"{found.problem}: {found.detail}", "warning") if found.problem else ""
        if prompt.cut:
            notes += note("This row is so long that only its two ends are tokenised.", "warning")

        length = len(prompt.ids)
        parts = (
            stretches(prompt, limit, side, renderer) if overlong == "truncate" or length <= limit else None
        )
        if parts is None:
            fate = "dropped whole" if overlong == "drop" else "refused"
            parts = [Stretch(pieces(prompt.ids, renderer.tokenizer), False)]
            if overlong == "truncate":
                cause = "its special tokens, headers and tools alone are too long"
                notes += note(f"This prompt cannot be cut to fit: {cause}.", "error")
        else:
            ids = [token for part in parts if part.is_kept for piece in part.pieces for token in piece.ids]
            self.text = renderer.tokenizer.decode(ids)
            fate = f"cut to {len(ids):,}" if length > limit else f"{limit - length:,} under the limit"
        boxes = "".join(_stretch_html(part, renderer.tokenizer.special_tokens) for part in parts)
        self.tokens.value = _page(
            f'<div class="nbkit-prompt-head"><span><b>{escape(found.place)}</b>: {counted(length, "token")}, '
            f'{fate}</span><span class="nbkit-prompt-key"><span class="special">special</span> '
            f'<span class="cut">removed</span></span></div>',
            notes,
            f'<div class="nbkit-text nbkit-tokens">{boxes}</div>',
        )


def _preview(text: str, usual_opening: str) -> str:
    """With a long opening left in, every row would read the same."""
    if len(usual_opening) > _PREVIEW // 5 and text.startswith(usual_opening):
        text = "… " + text.removeprefix(usual_opening)
    return text[:_PREVIEW]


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
