"""Which length limit, what does it cut, and which prompts are worth keeping?"""

import inspect
from pathlib import Path
from typing import Any

import ipywidgets as w
import numpy as np
import pandas as pd
import traitlets
from matplotlib.figure import Figure

from nbkit.analysis.prompts.audit import UNUSABLE, Survey
from nbkit.analysis.prompts.cuts import limit_costs
from nbkit.core.errors import DataError, check_choice, check_int, counted
from nbkit.core.files import SAMPLES
from nbkit.formats.fields import Field
from nbkit.plots.prompts import limit_span, plot_limit
from nbkit.prompts.dataset import OVERLONG, RLJSONLDataset, choose_overlong
from nbkit.prompts.index import Paths, Rows
from nbkit.prompts.render import Renderer
from nbkit.prompts.save import LAYOUTS
from nbkit.prompts.screen import MOST_DROPPED
from nbkit.prompts.truncate import SIDES
from nbkit.widgets.browser import Browser, Saver, button, checkbox, counter, dropdown
from nbkit.widgets.chart import Chart
from nbkit.widgets.notebook import in_terms_of_settings
from nbkit.widgets.panel import Panel, Section, note, row
from nbkit.widgets.prompt_view import PAGE, PromptList, PromptPane

_VIEWS = ("longest first", "cut", "with a problem", "in file order")
_DEFAULT = "by default"  # the dataset's overlong=None, which a menu cannot hold
_LARGEST_LIMIT = 1 << 24


class PromptExplorer(Panel):
    """The lengths of prompts against a limit, each prompt as the model gets it, and the files' faults.

        PromptExplorer("train.jsonl", "Qwen/Qwen3-0.6B", 512, as_chat=True, against="test.jsonl")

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
        self._browser = Browser("row", per_page=PAGE, search=["text"], controls=[self.show])
        self.search, self.position = self._browser.search, self._browser.index
        self._layout, self._cleans = dropdown("layout", LAYOUTS), checkbox("Leave out rows with a problem")
        self._cleans.value = True
        self._saver = Saver(self, "Save", "cleaned.jsonl", self._save, self._layout, self._cleans)
        self._summary, self._verdict, self._to_save = w.HTML(), w.HTML(), w.HTML()
        self._chart, self._list, self._pane = Chart(), PromptList(), PromptPane()
        self._options, self._against = options, (against, against_field)
        self._by_hand: dict[int, bool] = {}  # whether the reader wants a row saved
        self._span = range(0)  # the limits that the chart has room for
        with self._opening():
            self.batch_size.value = check_int("batch_size", batch_size)
            self.overlong.value = choose_overlong(options.get("overlong"), truncation_side) or _DEFAULT
            self.truncation_side.value = truncation_side or "right"
            self._read(paths, tokenizer, check_int("sample", sample))
            usual = int(np.percentile(self._prompts["tokens"], 95, method="higher"))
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
        costs = limit_costs(*self._lengths_and_drops(), [self.limit.value], self.batch_size.value)
        return costs.to_dict("records")[0]

    @property
    def matches(self) -> pd.DataFrame:
        """The rows that `search` and `show` select: place, text, tokens, problem and detail."""
        return self._browser.found[["place", "text", "tokens", "problem", "detail"]]

    @property
    def problems(self) -> pd.DataFrame:
        """Every row that is unusable, repeated or suspect: place, problem and detail."""
        return self._survey.table.query("problem != ''")[["place", "problem", "detail"]]

    @property
    def text(self) -> str:
        """The prompt on show, as the model gets it."""
        return self._pane.text

    def figure(self) -> Figure:
        """The lengths against this limit, and what each limit would cost."""
        return plot_limit(*self._lengths_and_drops(), self.limit.value, self.batch_size.value)

    def _read(self, paths: Paths, tokenizer: Any, sample: int) -> None:
        for name in self._options:
            check_choice("an option", name, _keywords(RLJSONLDataset))
        rendering = {name: value for name, value in self._options.items() if name in _keywords(Renderer)}
        self._renderer = Renderer(tokenizer, **rendering)
        self._survey = self._surveyed(Rows(paths), sample)
        self._prompts = self._survey.usable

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
        lacks_template = self._renderer.template.source and (self._prompts["frame"] == 0).any()
        advice = "An instruct model expects its chat template. Plain prompts get it with as_chat=True."
        self._show(
            w.HTML(_note(advice, "info") if lacks_template else ""),
            row(self.limit, self.batch_size, self.overlong, self.truncation_side),
            Section(self._summary, self._chart),
            self._verdict,
            w.HBox([self._browser, self._toggle]).add_class("nbkit-row"),
            Section(w.HBox([self._list, self._pane.view]).add_class("nbkit-prompt-browser")),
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
        self._draw_costs()
        if limit_span(self._prompts["tokens"].to_numpy(), self.limit.value) != self._span:
            self._draw_chart()

    def _follow_side(self) -> None:
        if self.overlong.value == _DEFAULT:  # as for the dataset, to choose a side is to choose truncation
            self.overlong.value = "truncate"
            self._draw_all()
        self._draw_prompt()

    def _toggle_row(self) -> None:
        index = int(self._browser.found.index[self.position.value - 1])
        self._by_hand[index] = not self._is_saved[index]
        self._draw_rows()

    def _fates(self, table: pd.DataFrame) -> pd.Series:
        """What the dataset does with each of these rows if it is too long."""
        fates = {"truncate": "cut", "drop": "dropped", "error": "refused"}
        if self.overlong.value == _DEFAULT:
            return table["has_answer"].map({True: "dropped", False: "cut"})
        return pd.Series(fates[self.overlong.value], table.index)

    def _lengths_and_drops(self) -> tuple[np.ndarray, np.ndarray]:
        prompts = self._prompts
        return prompts["tokens"].to_numpy(), (self._fates(prompts) != "cut").to_numpy()

    def _why_left_out(self, table: pd.DataFrame) -> pd.Series:
        """For each row, why Save would not write it, or ""."""
        why = table["problem"].where(self._cleans.value | table["problem"].isin(UNUSABLE), "")
        for index, is_wanted in self._by_hand.items():
            why[index] = "" if is_wanted else "by hand"
        is_dropped = (table["tokens"] > self.limit.value) & (self._fates(table) == "dropped")
        return why.mask(is_dropped & (why == ""), "too long")

    def _save(self, path: Path) -> str:
        survey = self._surveyed(self._survey.rows, None) if self._survey.is_sample else self._survey
        why = self._why_left_out(survey.table)
        if (why != "").all():
            raise DataError(f"Nothing was saved, as all is left out{_reasons(why)}.")
        settings: dict[str, Any] = self._options | {
            "overlong": "error" if self.overlong.value == "error" else "truncate",  # the dropped are gone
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

    def _draw_all(self) -> None:
        self.truncation_side.disabled = self.overlong.value in ("drop", "error")
        self._draw_costs()
        self._draw_chart()

    def _draw_chart(self) -> None:
        self._span = limit_span(self._prompts["tokens"].to_numpy(), self.limit.value)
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
        limit, costs, prompts = self.limit.value, self.costs, self._prompts
        over = prompts[prompts["tokens"] > limit]
        fates = self._fates(over)
        to_cut = over[fates == "cut"]
        fates[to_cut.index[self._survey.cannot_fit(to_cut, limit)]] = "refused"
        counts = fates.value_counts()
        outcome = "".join(f", {count:,} {fate}" for fate, count in counts.items())
        self._summary.value = (
            f"<b>{len(over):,}</b> of {counted(len(prompts), 'prompt')} {'is' if len(over) == 1 else 'are'} "
            f"too long ({len(over) / len(prompts):.1%}{outcome}), and "
            f"<b>{counted(costs['lost'], 'token')}</b> lost ({costs['lost'] / prompts['tokens'].sum():.1%}). "
            f"Padding is <b>{costs['padding']:.0%}</b> of a batch, or {costs['padding_to_limit']:.0%} with "
            f"pad_to={limit}."
        )
        if refusal := self._refusal(counts, len(prompts)):
            self._summary.value += _note(f"The dataset will refuse this: {refusal}", "error")
        self._draw_rows()

    def _refusal(self, fates: pd.Series, total: int) -> str:
        if "refused" in fates or fates.get("dropped") == total:
            return "with these settings, prompts cannot be made to fit. Raise the limit."
        if self.overlong.value == _DEFAULT and fates.get("dropped", 0) > MOST_DROPPED * total:
            return 'over a tenth of the prompts would be dropped. Raise the limit, or set overlong="drop".'
        return ""

    def _rows_in(self, view: str) -> pd.DataFrame:
        table, prompts = self._survey.table, self._prompts
        if view == "longest first":
            return prompts.sort_values("tokens", ascending=False, kind="stable")
        if view == "cut":
            return prompts[prompts["tokens"] > self.limit.value].sort_values("tokens", kind="stable")
        if view == "in file order":
            return prompts
        return table[table["problem"] != "" if view == "with a problem" else table["problem"] == view]

    def _draw_rows(self, stay: bool = True) -> None:
        table = self._survey.table
        why = self._why_left_out(table)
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
        limit, entry = self.limit.value, self._browser.current
        self._list.show(self._browser, limit, self._is_saved)
        self._toggle.disabled = True
        if entry is None:
            self._pane.clear()
            return
        index = self._browser.found.index[self.position.value - 1]
        fate = self._fates(self._browser.found.loc[[index]]).item()
        is_dropped = bool(entry.tokens > limit) and fate == "dropped"
        self._toggle.disabled = is_dropped or entry.problem in UNUSABLE
        self._toggle.description = "Leave out" if self._is_saved[index] else "Keep"
        self._pane.show(self._survey, self._renderer, index, limit, self.truncation_side.value, fate)


def _reasons(why: pd.Series) -> str:
    return ": " + ", ".join(f"{reason} {count:,}" for reason, count in why[why != ""].value_counts().items())


def _note(text: str, level: str) -> str:
    return note(in_terms_of_settings(text), level)


def _keywords(kind: type) -> list[str]:
    parameters = inspect.signature(kind).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
