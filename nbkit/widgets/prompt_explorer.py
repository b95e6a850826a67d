"""Which length limit, what does it cut, and which prompts are worth keeping?"""

import inspect
import json
import os
from pathlib import Path
from typing import Any

import ipywidgets as w
import numpy as np
import pandas as pd
import traitlets
from matplotlib.figure import Figure

from nbkit.analysis.prompts import UNUSABLE, Survey, limit_costs
from nbkit.core.errors import DataError, check_choice, check_int, counted
from nbkit.core.files import SAMPLES
from nbkit.formats.fields import Field
from nbkit.formats.tokenizer import Tokenizer
from nbkit.plots.prompts import limit_span, plot_limit
from nbkit.plots.style import escape, sendable
from nbkit.prompts.dataset import OVERLONG, RLJSONLDataset, choose_overlong, refusal
from nbkit.prompts.index import Paths, Rows
from nbkit.prompts.render import SIDES, Renderer
from nbkit.prompts.save import LAYOUTS
from nbkit.widgets.browser import Browser, Saver, button, checkbox, counter, dropdown
from nbkit.widgets.chart import Chart
from nbkit.widgets.notebook import in_terms_of_settings
from nbkit.widgets.panel import Panel, Section, View, module, note, row, tabs

_VIEWS = ("longest first", "cut", "with a problem", "in file order")
_DEFAULT = "by default"  # the dataset's overlong=None, which a menu cannot hold
_LARGEST_LIMIT = 1 << 24
_PAGE, _PREVIEW = 50, 80  # rows sent to the browser at a time, and characters of each
_KEPT_END, _REMOVED_END = 120, 40  # tokens drawn at each end of a long stretch
_MOST_IN_A_BOX = 12  # tokens, where bytes never come to a character
_TEXT_END = 25_000  # characters shown at each end of a long text
_KEY = '<span class="special">special</span> <span class="cut">removed</span>'


class PromptExplorer(Panel):
    """The lengths of prompts against a limit, each prompt as the model gets it, and the files' faults.

        PromptExplorer("train.jsonl", "Qwen/Qwen3-0.6B", 512, as_chat=True, against="test.jsonl")

    Its controls are `limit`, `batch_size`, `overlong`, `truncation_side`, `search`, `show` and `position`.
    `costs`, `matches`, `problems` and `text`, the open prompt as the model gets it, give what it shows.

    Args:
        paths: A file, a folder, a glob, a list of those, a list of dicts or a datasets.Dataset.
        tokenizer: A hub name, a folder, a tokenizer.json, or a transformers or tokenizers object.
        max_seq_length: The limit to start at. None is the 95th percentile of the lengths.
        batch_size: Prompts in a batch, for working out the padding.
        truncation_side: The part of an overlong prompt that is cut: "right", "left" or "middle". Giving one
            chooses truncation.
        sample: The most rows to show. Of more than that, a random sample is shown. Save reads them all.
        against: A benchmark, as `contamination` takes it. To hold one of its items is a problem.
        against_field: Where the benchmark's rows have their text.
        **options: Any other argument of RLJSONLDataset, such as field, as_chat or overlong.
    """

    def __init__(
        self,
        paths: Paths = SAMPLES / "prompts/chat.jsonl",
        tokenizer: Any = SAMPLES / "tok/tokenizer",
        max_seq_length: int | None = None,
        *,
        batch_size: int = 32,
        truncation_side: str | None = None,
        sample: int = 20_000,
        against: Any = None,
        against_field: Field = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.limit = counter("max_seq_length", 1, _LARGEST_LIMIT)
        self.batch_size = counter("batch_size", 1, 1 << 20)
        self.overlong = dropdown("overlong", [_DEFAULT, *OVERLONG])
        self.truncation_side, self.show = dropdown("truncation_side", SIDES), dropdown("Show", _VIEWS)
        self._toggle = button("Leave out", "of the saved file")
        self._browser = Browser("row", per_page=_PAGE, search=["text"], controls=[self.show])
        self.search, self.position = self._browser.search, self._browser.index
        self._layout, self._cleans = dropdown("layout", LAYOUTS), checkbox("Leave out rows with a problem")
        self._cleans.value = True
        self._saver = Saver(self, "Save", "cleaned.jsonl", self._save, self._layout, self._cleans)
        self._summary, self._verdict, self._to_save = w.HTML(), w.HTML(), w.HTML()
        self._chart, self._list, self._tokens, self._record = Chart(), _PromptList(), w.HTML(), w.HTML()
        self.text = ""
        self._options, self._against = options, (against, against_field)
        self._by_hand: dict[int, bool] = {}  # whether the reader wants a row saved
        self._span = range(0)  # the limits that the chart has room for
        with self._opening():
            self.batch_size.value = check_int("batch_size", batch_size)
            self.overlong.value = choose_overlong(options.get("overlong"), truncation_side) or _DEFAULT
            self.truncation_side.value = truncation_side or "right"
            for name in options:
                check_choice("an option", name, _keywords(RLJSONLDataset))
            rendering = {name: value for name, value in options.items() if name in _keywords(Renderer)}
            self._renderer = Renderer(tokenizer, **rendering)
            self._survey = self._surveyed(Rows(paths), check_int("sample", sample))
            self._lengths = self._survey.usable["tokens"].to_numpy()
            usual = int(np.percentile(self._lengths, 95, method="higher"))
            limit = usual if max_seq_length is None else check_int("max_seq_length", max_seq_length)
            self.limit.max, self.limit.value = max(limit, _LARGEST_LIMIT), limit
            self._keep(
                [file.digest for file in self._survey.rows.files],
                limit=self.limit,
                overlong=self.overlong,
                truncation_side=self.truncation_side,
                file_name=self._saver.path,
                rows_chosen_by_hand=(self, "_by_hand"),
            )
            self._lay_out()
            self._draw_problems()
            self._draw_all()

    @property
    def costs(self) -> dict[str, float]:
        """At this limit: prompts `cut`, tokens `lost`, and the shares `padding` and `padding_to_limit`."""
        costs = limit_costs(
            *self._survey.lengths_and_drops(self._policy), [self.limit.value], self.batch_size.value
        )
        return costs.to_dict("records")[0]

    @property
    def matches(self) -> pd.DataFrame:
        """The rows that `search` and `show` select: place, text, tokens, problem and detail."""
        return self._browser.found[["place", "text", "tokens", "problem", "detail"]]

    @property
    def problems(self) -> pd.DataFrame:
        """Every row that is unusable, repeated or suspect: place, problem and detail."""
        return self._survey.table.query("problem != ''")[["place", "problem", "detail"]]

    def figure(self) -> Figure:
        """The lengths against this limit, and what each limit would cost."""
        return plot_limit(
            *self._survey.lengths_and_drops(self._policy), self.limit.value, self.batch_size.value
        )

    @property
    def _policy(self) -> str | None:
        return None if self.overlong.value == _DEFAULT else self.overlong.value

    def _surveyed(self, rows: Rows, most: int | None) -> Survey:
        survey = Survey(rows, self._renderer, self._renderer.field, most)
        if survey.usable.empty:
            first = survey.table.iloc[0]
            raise DataError(f"No row is usable. The first is {first.place}: {first.detail}")
        if self._against[0] is not None:
            try:
                survey.mark_benchmark(*self._against)
            except DataError as error:  # `field` is the prompts' here
                problem = error.problem.replace("field=", "against_field=")
                raise DataError(problem, place=error.place) from None
        return survey

    def _lay_out(self) -> None:
        lacks_template = self._renderer.template.source and (self._survey.usable["frame"] == 0).any()
        advice = "An instruct model expects its chat template. Plain prompts get it with as_chat=True."
        pane = tabs({"As the model gets it": self._tokens, "Record": self._record}).add_class(
            "nbkit-prompt-pane"
        )
        self._show(
            w.HTML(_note(advice, "info") if lacks_template else ""),
            row(self.limit, self.batch_size, self.overlong, self.truncation_side),
            Section(self._summary, self._chart),
            self._verdict,
            w.HBox([self._browser, self._toggle]).add_class("nbkit-row"),
            Section(w.HBox([self._list, pane]).add_class("nbkit-prompt-browser")),
            self._to_save,
            self._saver,
        )
        traitlets.link((self.position, "value"), (self._list, "position"))
        self._on(self.limit, self._follow_limit)
        self._on(self._chart, self._follow_rule)
        self._on([self.batch_size, self.overlong], self._draw_all)
        self._on(self.truncation_side, self._follow_side)
        self._on(self.show, lambda: self._draw_rows(stay=False))
        self._on(self._cleans, self._draw_rows)
        self._on(self._browser, self._draw_prompt)
        self._on(self._toggle, self._toggle_row)

    def _follow_rule(self) -> None:
        self.limit.value = self._chart.value
        self._follow_limit()

    def _follow_limit(self) -> None:
        self._chart.value = self.limit.value
        self._draw_all(chart=limit_span(self._lengths, self.limit.value) != self._span)

    def _follow_side(self) -> None:
        if self.overlong.value == _DEFAULT:  # as for the dataset, to choose a side is to choose truncation
            self.overlong.value = "truncate"
            self._draw_all()
        self._draw_prompt()

    def _toggle_row(self) -> None:
        index = int(self._browser.found.index[self.position.value - 1])
        self._by_hand[index] = not self._is_saved[index]
        self._draw_rows()

    def _why_left_out(self, survey: Survey, fates: pd.Series) -> pd.Series:
        """For each row, why Save would not write it, or ""."""
        problems = survey.table["problem"]
        why = problems.where(self._cleans.value | problems.isin(UNUSABLE), "")
        for index, is_wanted in self._by_hand.items():
            why[index] = "" if is_wanted else "by hand"
        return why.mask(why.index.isin(fates.index[fates != "cut"]) & (why == ""), "too long")

    def _save(self, path: Path) -> str:
        survey = self._surveyed(self._survey.rows, None) if self._survey.is_sample else self._survey
        why = self._why_left_out(survey, survey.fates(self.limit.value, self._policy))
        if (why != "").all():
            raise DataError(f"Nothing was saved, as all is left out{_reasons(why)}.")
        # Of the long prompts, only those to be cut are left.
        settings: dict[str, Any] = self._options | {
            "overlong": "truncate",
            "truncation_side": self.truncation_side.value,
        }
        kept = survey.rows.select(np.flatnonzero(why == ""))
        dataset = RLJSONLDataset(kept, self._renderer.tokenizer, self.limit.value, **settings)
        dataset.save(path, self._layout.value)
        left_out = f" Left out{_reasons(why)}." if len(kept) < len(why) else ""
        return (
            f"Saved {len(kept):,} of {counted(len(why), 'row')} to {path}, in the {self._layout.value} "
            f"layout, for max_seq_length={self.limit.value}.{left_out}"
        )

    def _draw_all(self, chart: bool = True) -> None:
        self.truncation_side.disabled = self.overlong.value in ("drop", "error")
        self._draw_costs()
        if chart:
            self._span = limit_span(self._lengths, self.limit.value)
            self._chart.show(self.figure())

    def _draw_problems(self) -> None:
        survey, problems = self._survey, self.problems["problem"]
        kinds = [(f"{kind} ({count:,})", kind) for kind, count in problems.value_counts().items()]
        self.show.options = [*zip(_VIEWS, _VIEWS, strict=True), *kinds]
        where = f" in this sample, of {len(survey.table):,} rows" if survey.is_sample else ""
        if problems.empty:
            verdict = f"No duplicates, bad lines or other problems{where}."
        else:
            verdict = f"{counted(len(problems), 'row')} with a problem{where}{_reasons(problems)}."
        if problems.isin(UNUSABLE).any() and self._options.get("on_bad_line", "error") == "error":
            verdict += ' The dataset stops at a bad line or an empty prompt, unless on_bad_line="skip".'
        level = "good" if problems.empty else "warning"
        self._verdict.value = _note(f"{verdict} {survey.notice or ''}", level)

    def _draw_costs(self) -> None:
        limit, costs, total, tokens = self.limit.value, self.costs, len(self._lengths), self._lengths.sum()
        self._fates = self._survey.fates(limit, self._policy)
        long, counts = len(self._fates), self._fates.value_counts()
        outcome = "".join(f", {count:,} {fate}" for fate, count in counts.items())
        self._summary.value = (
            f"<b>{long:,}</b> of {counted(total, 'prompt')} {'is' if long == 1 else 'are'} too long "
            f"({long / total:.1%}{outcome}), and <b>{counted(costs['lost'], 'token')}</b> lost "
            f"({costs['lost'] / tokens:.1%}). Padding is <b>{costs['padding']:.0%}</b> of a batch, or "
            f"{costs['padding_to_limit']:.0%} with pad_to={limit}."
        )
        remedy = refusal(long - counts.get("cut", 0), total, self._policy)
        if "refused" in counts and self._policy != "error":
            remedy = "Their special tokens, headers and tools alone are too long. Raise the limit."
        if remedy:
            self._summary.value += _note(f"The dataset will refuse the long prompts. {remedy}", "error")
        self._draw_rows()

    def _rows_in(self, view: str) -> pd.DataFrame:
        table, prompts = self._survey.table, self._survey.usable
        if view == "longest first":
            return prompts.sort_values("tokens", ascending=False, kind="stable")
        if view == "cut":
            return prompts[prompts["tokens"] > self.limit.value].sort_values("tokens", kind="stable")
        if view == "in file order":
            return prompts
        return table[table["problem"] != "" if view == "with a problem" else table["problem"] == view]

    def _draw_rows(self, stay: bool = True) -> None:
        table = self._survey.table
        why = self._why_left_out(self._survey, self._fates)
        self._is_saved = why == ""
        self._browser.show(self._rows_in(self.show.value), stay)
        count = f"<b>{self._is_saved.sum():,}</b> of {counted(len(table), 'row')}"
        if self._survey.is_sample:
            count += f" in this sample, and reads all {len(self._survey.rows):,}"
        left_out = "" if self._is_saved.all() else f" It leaves out{_reasons(why)}."
        self._to_save.value = f"Save writes {count}.{left_out}"
        self._saver.clear()  # what was saved is no longer what is shown
        self._draw_prompt()

    def _draw_prompt(self) -> None:
        entry, self.text = self._browser.current, ""
        self._list.show(self._browser, self.limit.value, self._is_saved)
        self._toggle.disabled = True
        if entry is None:
            self._tokens.value = self._record.value = note("No prompt matches.")
        elif entry.problem in UNUSABLE:
            problem = note(f"{entry.place}, {entry.problem}: {in_terms_of_settings(entry.detail)}", "error")
            self._tokens.value = self._record.value = _page(problem, _text_html(entry.text))
        else:
            self._draw_usable(entry)

    def _draw_usable(self, entry: Any) -> None:
        renderer, limit, fate = self._renderer, self.limit.value, self._fates.get(entry.name)
        self._toggle.disabled = fate not in (None, "cut")
        self._toggle.description = "Leave out" if self._is_saved[entry.name] else "Keep"
        prompt = renderer.read(self._survey.rows[entry.name])
        renderer.encode([prompt])
        whole, kept = prompt.ids.tolist(), []
        if fate is None:
            kept, fate = whole, f"{limit - len(whole):,} under the limit"
        elif fate == "cut" and (cut := renderer.truncate(prompt, limit, self.truncation_side.value)):
            kept, fate = cut.ids.tolist(), f"cut to {len(cut.ids):,}"
        else:
            fate = f"{fate}, so the model never gets it"
        self.text = renderer.tokenizer.decode(kept)
        boxes = _cut_html(whole, kept or whole, renderer.tokenizer)
        head = f"<span><b>{escape(entry.place)}</b>: {counted(len(whole), 'token')}, {fate}</span>"
        self._tokens.value = _page(
            f'<div class="nbkit-prompt-head">{head}<span class="nbkit-prompt-key">{_KEY}</span></div>',
            note(f"{entry.problem}: {entry.detail}", "warning") if entry.problem else "",
            f'<div class="nbkit-text nbkit-tokens">{boxes}</div>',
        )
        self._record.value = _page(
            _text_html(json.dumps(prompt.record, indent=2, ensure_ascii=False, default=str))
        )


class _PromptList(View):
    """A Browser's page. `position` counts from 1, and follows clicks and keys."""

    _esm = module("prompt_list")
    _page = traitlets.Dict({"rows": [], "first": 1, "size": _PAGE, "total": 0}).tag(sync=True)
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
        self._page = {"rows": rows, "first": browser.first, "size": _PAGE, "total": len(browser.found)}


def _reasons(why: pd.Series) -> str:
    return ": " + ", ".join(f"{reason} {count:,}" for reason, count in why[why != ""].value_counts().items())


def _note(text: str, level: str) -> str:
    return note(in_terms_of_settings(text), level)


def _keywords(kind: type) -> list[str]:
    parameters = inspect.signature(kind).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]


def _page(*parts: str) -> str:
    """It scrolls by itself, so that each row opens at its top."""
    return f'<div class="nbkit-prompt-page">{"".join(parts)}</div>'


def _cut_html(whole: list[int], cut: list[int], tokenizer: Tokenizer) -> str:
    """The ids of `cut`, and struck out among them, those of `whole` between the ends that the two share."""
    start = len(os.path.commonprefix([whole, cut]))  # noqa: RUF071, of lists
    end = len(os.path.commonprefix([whole[start:][::-1], cut[start:][::-1]]))  # noqa: RUF071
    stretches = [(cut[:start], True), (whole[start : len(whole) - end], False), (cut[start:], True)]
    return "".join(_stretch_html(ids, is_kept, tokenizer) for ids, is_kept in stretches)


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
