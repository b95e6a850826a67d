"""Which length limit, and what does it cut?"""

import functools
import inspect
from typing import Any

import ipywidgets as w
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from nbkit.analysis.prompts.audit import UNUSABLE, Survey
from nbkit.analysis.prompts.length_costs import limit_costs
from nbkit.core.errors import DataError, check_choice, check_int, counted, warn
from nbkit.core.files import SAMPLES
from nbkit.plots.prompts import FATES, limit_span, plot_limit
from nbkit.prompts.dataset import RLJSONLDataset
from nbkit.prompts.render import Renderer
from nbkit.prompts.sources import Paths, find_sources
from nbkit.prompts.truncate import SIDES
from nbkit.widgets.chart import Chart
from nbkit.widgets.panel import Panel, Section, close_tree, note, row
from nbkit.widgets.prompt_browser import PromptList, PromptPane
from nbkit.widgets.prompt_notes import chat_offer_html, costs_html
from nbkit.widgets.prompt_saver import PromptSaver

_VIEWS = ("longest first", "cut", "with a problem", "in file order")
_LARGEST_LIMIT = 1 << 24


class PromptExplorer(Panel):
    """The lengths of prompts against a limit, each prompt as the model gets it, and the files' faults.

    Args:
        paths: A file, a folder, a glob, a list of those, a list of dicts or a datasets.Dataset.
        tokenizer: A hub name, a folder, a tokenizer.json, or a transformers or tokenizers object.
        max_seq_length: The limit to start at. None is the 95th percentile of the lengths.
        batch_size: Prompts in a batch, for working out the padding.
        truncation_side: The part of an overlong prompt that is cut: "right", "left" or "middle".
        sample: The most rows to read. Of more than that, a random sample is read.
        **options: Any other argument of RLJSONLDataset, such as field, as_chat or overlong.
    """

    def __init__(
        self,
        paths: Paths = SAMPLES / "prompts/chat.jsonl",
        tokenizer: Any = SAMPLES / "tok/tokenizer",
        max_seq_length: int | None = None,
        *,
        batch_size: int = 32,
        truncation_side: str = "right",
        sample: int = 20_000,
        **options: Any,
    ) -> None:
        super().__init__()
        self.limit = w.BoundedIntText(1, min=1, max=_LARGEST_LIMIT, description="max_seq_length")
        self.batch_size = w.BoundedIntText(32, min=1, max=1 << 20, description="batch_size")
        self.overlong = w.Dropdown(options=list(FATES), description="overlong")
        self.truncation_side = w.Dropdown(options=SIDES, description="truncation_side")
        self.search = w.Text(placeholder="text in any turn", description="Search", continuous_update=False)
        self.show = w.Dropdown(options=_VIEWS, description="Show")
        self.position = w.BoundedIntText(1, min=1, description="Prompt")
        self._try_chat = w.Checkbox(description="Try as_chat", indent=False)
        widths = {
            self.limit: 200,
            self.batch_size: 150,
            self.overlong: 170,
            self.truncation_side: 200,
            self.search: 260,
            self.show: 210,
            self.position: 140,
            self._try_chat: 110,
        }
        for control, width in widths.items():
            control.layout.width = f"{width}px"
        self._summary, self._offer, self._verdict = w.HTML(), w.HTML(layout={"flex": "1 1 0"}), w.HTML()
        self._kinds = w.HBox(layout={"flex_flow": "row wrap"})
        self._chart, self._list, self._pane = Chart(), PromptList(), PromptPane()
        self._saver, self._options = PromptSaver(), options
        self._span = range(0)  # the limits that the chart has room for
        with self._opening():
            self.batch_size.value = check_int("batch_size", batch_size)
            self.truncation_side.value = check_choice("truncation_side", truncation_side, SIDES)
            self.overlong.value = check_choice("overlong", options.get("overlong", "truncate"), FATES)
            self._read(paths, tokenizer, check_int("sample", sample), options)
            usual = int(np.percentile(self._lengths, 95, method="higher"))
            limit = usual if max_seq_length is None else check_int("max_seq_length", max_seq_length)
            self.limit.max = max(limit, _LARGEST_LIMIT)
            self.limit.value = limit
            self._lay_out()
            self._draw_all()

    @property
    def costs(self) -> dict[str, float]:
        """At this limit: prompts `cut`, tokens `lost`, and the shares `padding` and `padding_to_limit`."""
        drop = self.overlong.value != "truncate"
        costs = limit_costs(self._lengths, [self.limit.value], self.batch_size.value, drop=drop)
        return costs.to_dict("records")[0]

    @property
    def matches(self) -> pd.DataFrame:
        """The rows that `search` and `show` select: place, text, tokens, problem and detail."""
        view = self.show.value
        if view == "with a problem":
            found = self._survey.table.query("problem != ''")
        elif view in _VIEWS:
            found = self._survey.usable
        else:
            found = self._survey.table[self._survey.table["problem"] == view]
        if self.search.value:
            found = found[found["text"].str.contains(self.search.value, case=False, regex=False)]
        if view == "cut":
            found = found[found["tokens"] > self.limit.value].sort_values("tokens", kind="stable")
        elif view == "longest first":
            found = found.sort_values("tokens", ascending=False, kind="stable")
        return found[["place", "text", "tokens", "problem", "detail"]]

    @property
    def problems(self) -> pd.DataFrame:
        """Every row that is unusable, repeated or suspect: place, problem and detail."""
        rows = self._survey.table
        return rows.loc[rows["problem"] != "", ["place", "problem", "detail"]]

    @property
    def text(self) -> str:
        """The prompt on show, as the model gets it."""
        return self._pane.text

    def figure(self) -> Figure:
        """The lengths against this limit, and what each limit would cost."""
        return plot_limit(self._lengths, self.limit.value, self.batch_size.value, self.overlong.value)

    @property
    def _survey(self) -> Survey:
        return self._as_chats if self._as_chats and self._try_chat.value else self._as_given

    @property
    def _lengths(self) -> np.ndarray:
        return self._survey.usable["tokens"].to_numpy()

    def _read(self, paths: Paths, tokenizer: Any, sample: int, options: dict[str, Any]) -> None:
        for name in options:
            check_choice("an option", name, [*_keywords(RLJSONLDataset), "sample"])
        self._on_bad_line = check_choice(
            "on_bad_line", options.get("on_bad_line", "error"), ("error", "skip")
        )
        rendering = {name: value for name, value in options.items() if name in _keywords(Renderer)}
        renderer, sources = Renderer(tokenizer, **rendering), find_sources(paths)
        self._as_given = Survey(sources, renderer, renderer.field, sample)
        rows, usable = self._as_given.table, self._as_given.usable
        if usable.empty:
            raise DataError(
                f"No row is usable. The first is {rows['place'].iloc[0]}: {rows['detail'].iloc[0]}"
            )
        if self._as_given.notice:
            warn(self._as_given.notice)

        self._as_chats: Survey | None = None
        if renderer.template.source and not usable["is_chat"].all():
            rendering["as_chat"] = True
            chatting = Renderer(renderer.tokenizer, **rendering)
            try:
                survey = Survey(sources, chatting, chatting.field, sample)
            except ImportError as error:
                warn(f"The prompts are plain text, and an instruct model expects as_chat=True. {error}")
            else:
                self._as_chats = None if survey.usable.empty else survey

    def _lay_out(self) -> None:
        read, total = len(self._survey.table), len(self._survey.rows)
        advice = "Raise the option `sample` for more, or run `nbkit check` on them all."
        sampled = note(f"This is a random {read:,} of the {total:,} rows. {advice}") if read < total else ""
        browser = w.HBox([self._list, self._pane.view]).add_class("nbkit-prompt-browser")
        offer = row(self._offer, self._try_chat)
        offer.layout.display = None if self._as_chats else "none"
        self._show(
            w.HTML(sampled),
            offer,
            row(self.limit, self.batch_size, self.overlong, self.truncation_side),
            Section(self._summary, self._chart),
            row(self._verdict, self._kinds),
            row(self.search, self.show, self.position),
            Section(browser),
            self._saver.view,
        )
        self._on(self.limit, self._follow_limit)
        self._on(self._chart, self._follow_rule)
        self._on(self._list, self._follow_list, "position")
        self._on([self.batch_size, self.overlong, self._try_chat], self._draw_all)
        self._on([self.search, self.show], self._draw_first)
        self._on([self.position, self.truncation_side], self._draw_prompt)
        self._on(self._saver.button, self._save)

    def _save(self) -> None:
        renderer = self._survey.renderer
        assert renderer
        options = self._options | {
            "tokenizer": renderer.tokenizer,
            "as_chat": renderer.as_chat,
            "max_seq_length": self.limit.value,
            "overlong": self.overlong.value,
            "truncation_side": self.truncation_side.value,
        }
        self._saver.report(is_saved=False)
        save = functools.partial(self._saver.save, survey=self._survey, options=options)
        self._saver.report(is_saved=bool(self._write(self._saver.path.value, save)))

    def _follow_rule(self) -> None:
        self.limit.value = self._chart.value
        self._draw_costs()

    def _follow_limit(self) -> None:
        self._chart.value = self.limit.value
        self._draw_costs()
        if self.limit.value not in self._span:
            self._draw_chart()

    def _follow_list(self) -> None:
        self.position.value = self._list.position
        self._draw_prompt()

    def _open_kind(self, problem: str) -> None:
        self.search.value, self.show.value = "", problem
        self._draw_first()

    def _draw_all(self) -> None:
        self.truncation_side.disabled = self.overlong.value != "truncate"
        self._draw_problems()
        self._draw_costs()
        self._draw_chart()

    def _draw_chart(self) -> None:
        self._span = limit_span(self._lengths, self.limit.value)
        self._chart.show(self.figure())

    def _draw_costs(self) -> None:
        limit = self.limit.value
        self._summary.value = costs_html(self.costs, self._lengths, limit, self.overlong.value)
        if self._as_chats:
            self._offer.value = chat_offer_html(self._as_given, self._as_chats, limit, self._try_chat.value)
        self._draw_prompt()

    def _draw_problems(self) -> None:
        """A button for each kind of problem, which lists its rows."""
        counts = self.problems["problem"].value_counts()
        view = self.show.value
        self.show.options = [*_VIEWS, *counts.index]
        self.show.value = view if view in self.show.options else _VIEWS[0]
        for button in self._kinds.children:
            close_tree(button)
        buttons = []
        for problem, count in counts.items():
            button = w.Button(description=f"{problem}: {count:,}", tooltip="List these rows")
            self._on(button, functools.partial(self._open_kind, problem))
            buttons.append(button.add_class("nbkit-problem-kind"))
        self._kinds.children = buttons

        unusable = counts[counts.index.isin(UNUSABLE)].sum()
        verdict = f"<b>{counted(counts.sum(), 'row')}</b> with a problem."
        if unusable and self._on_bad_line == "skip":
            verdict += f" The dataset will skip {unusable:,}."
        elif unusable:
            verdict += f' {unusable:,} will stop the dataset, unless on_bad_line="skip".'
        clean = note("No duplicates, empty prompts, bad lines or special-token text.", "good")
        self._verdict.value = verdict if len(counts) else clean

    def _draw_first(self) -> None:
        self.position.value = 1
        self._draw_prompt()

    def _draw_prompt(self) -> None:
        matches, limit = self.matches, self.limit.value
        self.position.max = max(1, len(matches))
        self._list.show(matches, self.position.value, limit, self._survey.usual_opening)
        if matches.empty:
            self._pane.clear()
            return
        number = matches.index[self.position.value - 1]
        self._pane.show(self._survey, number, limit, self.truncation_side.value, self.overlong.value)


def _keywords(kind: type) -> list[str]:
    parameters = inspect.signature(kind).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
