"""Which length limit, and what does it cut?"""

import itertools
import json
from collections.abc import Iterator
from typing import Any

import ipywidgets as w
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from nbkit.errors import DataError, check_choice, check_int, warn
from nbkit.figures import escape
from nbkit.files import SAMPLES
from nbkit.prompts.audit import Survey
from nbkit.prompts.plots import plot_limit
from nbkit.prompts.render import Prompt, Renderer
from nbkit.prompts.rows import Paths
from nbkit.prompts.stats import limit_costs, survivors
from nbkit.prompts.truncate import SIDES, truncate
from nbkit.tokenizer import Tokenizer
from nbkit.widgets.panel import FigureView, Panel, note, row, table, tabs

_MOST_PROBLEMS = 20  # listed of each kind
_MOST_IN_A_RUN = 2000  # tokens drawn of one kept or cut stretch
_STYLE = """<style>
.nbkit-tokens { max-height: 22em; overflow-y: auto; line-height: 1.7 !important; }
.nbkit-tokens span:nth-child(odd) { background: #3b7dd833; }
.nbkit-tokens span:nth-child(even) { background: #8c8c8c1f; }
.nbkit .nbkit-tokens .special { background: #8e63ce66; font-weight: bold; }
.nbkit .nbkit-tokens .cut { background: #d6453d40; text-decoration: line-through #d6453d; }
.nbkit-tokens span { box-shadow: 1px 0 0 var(--jp-layout-color0) inset; }
</style>"""


class PromptExplorer(Panel):
    """The lengths of prompts against a limit, each prompt as the model gets it, and the files' faults.

    `options` are RLJSONLDataset's: field, as_chat, system_prompt, chat_template and template_options.
    Of more than `sample` rows, that many are read. `max_seq_length=None` starts at the 95th percentile.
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
        self.limit = w.IntSlider(description="max_seq_length", min=1, continuous_update=False)
        self.batch_size = w.BoundedIntText(32, min=1, max=1 << 20, description="batch_size")
        self.truncation_side = w.Dropdown(options=SIDES, description="truncation_side")
        self.search = w.Text(placeholder="text in a prompt", description="Search", continuous_update=False)
        self.show = w.Dropdown(
            options=["longest first", "cut", "with a problem", "in file order"], description="Show"
        )
        self.position = w.BoundedIntText(1, min=1, description="Prompt")
        widths = {
            self.limit: 470,
            self.batch_size: 160,
            self.truncation_side: 200,
            self.position: 130,
            self.show: 190,
        }
        for control, width in widths.items():
            control.layout.width = f"{width}px"
        self._summary, self._tokens, self._record, self._problems, self._found = (w.HTML() for _ in range(5))
        self._chart = FigureView()
        self.text = ""  # of the prompt on show, as the model gets it
        with self._reporting():
            self.batch_size.value = check_int("batch_size", batch_size)
            self.truncation_side.value = check_choice("truncation_side", truncation_side, SIDES)
            self._read(paths, Renderer(tokenizer, **options), check_int("sample", sample))
            usual = int(np.percentile(self._lengths, 95, method="higher"))
            limit = usual if max_seq_length is None else check_int("max_seq_length", max_seq_length)
            self.limit.max = max(limit, 1 << int(self._lengths.max()).bit_length())
            self.limit.value = limit
            self._lay_out()
            self._draw_costs()

    @property
    def costs(self) -> dict[str, float]:
        """At this limit: prompts `cut`, tokens `lost`, and the shares `padding` and `padding_to_limit`."""
        return limit_costs(self._lengths, [self.limit.value], self.batch_size.value).to_dict("records")[0]

    @property
    def matches(self) -> pd.DataFrame:
        """The prompts that `search` and `show` select: place, text, tokens, problem and detail."""
        found = self._usable
        if self.search.value:
            found = found[found["text"].str.contains(self.search.value, case=False, regex=False)]
        if self.show.value == "with a problem":
            return found[found["problem"] != ""]
        if self.show.value == "cut":
            return found[found["tokens"] > self.limit.value].sort_values("tokens", kind="stable")
        by_length = self.show.value == "longest first"
        return found.sort_values("tokens", ascending=False, kind="stable") if by_length else found

    @property
    def problems(self) -> pd.DataFrame:
        """Duplicates, empty prompts, bad lines and special-token text: place, problem and detail."""
        rows = self._survey.table
        return rows.loc[rows["problem"] != "", ["place", "problem", "detail"]]

    def figure(self) -> Figure:
        return plot_limit(self._lengths, self.limit.value, self.batch_size.value)

    def _read(self, paths: Paths, renderer: Renderer, sample: int) -> None:
        self._renderer, self._survey = renderer, Survey(paths, renderer, renderer.field, sample)
        self._usable, rows = self._survey.usable, self._survey.table
        if self._usable.empty:
            raise DataError(
                f"No row is usable. The first is {rows['place'].iloc[0]}: {rows['detail'].iloc[0]}"
            )
        self._lengths = self._usable["tokens"].to_numpy()

    def _sample_note(self) -> str:
        read, total = len(self._survey.table), len(self._survey.rows)
        advice = "Raise sample= for more, or run `nbkit check` on them all."
        return note(f"This is a random {read:,} of the {total:,} rows. {advice}") if read < total else ""

    def _lay_out(self) -> None:
        problems = self.problems
        self._problems.value = _problems_html(problems)
        finder = row(self.search, self.show, self.position, self._found)
        pages = {"As the model gets it": self._tokens, "Record": self._record}
        self._show(
            w.HTML(_STYLE + self._sample_note()),
            row(self.limit, self.batch_size, self.truncation_side),
            self._summary,
            self._chart,
            finder,
            tabs(pages | {f"Problems ({len(problems):,})": self._problems}),
        )
        self._on([self.limit, self.batch_size], self._draw_costs)
        self._on([self.search, self.show], self._draw_first)
        self._on([self.position, self.truncation_side], self._draw_prompt)

    def _draw_costs(self) -> None:
        costs, lengths = self.costs, self._lengths
        self._summary.value = (
            f"<b>{costs['cut']:,}</b> of {len(lengths):,} prompts are cut "
            f"({costs['cut'] / len(lengths):.1%}), "
            f"and <b>{costs['lost']:,}</b> tokens lost ({costs['lost'] / lengths.sum():.1%}). "
            f"Padding is <b>{costs['padding']:.0%}</b> of a batch, or {costs['padding_to_limit']:.0%} with "
            f"pad_to={self.limit.value}."
        )
        self._draw_prompt()
        self._chart.show(self.figure())

    def _draw_first(self) -> None:
        self.position.value = 1
        self._draw_prompt()

    def _draw_prompt(self) -> None:
        matches = self.matches
        self.position.max = max(1, len(matches))
        self._found.value = f"of {len(matches):,}"
        self._tokens.value = self._record.value = note("No prompt matches.")
        if matches.empty:
            self.text = ""
            return
        found = matches.iloc[self.position.value - 1]
        prompt = self._survey.prompt(found.name)
        problem = note(f"{found.problem}: {found.detail}", "warning") if found.problem else ""
        self._tokens.value = problem + self._prompt_html(prompt, found.place)
        record = json.dumps(prompt.record, indent=2, ensure_ascii=False, default=str)
        shown = record if len(record) <= 50_000 else f"{record[:50_000]}… and {len(record) - 50_000:,} more"
        self._record.value = f'<div class="nbkit-text nbkit-tokens">{escape(shown)}</div>'

    def _prompt_html(self, prompt: Prompt, place: str) -> str:
        ids, limit, tokenizer = prompt.ids, self.limit.value, self._renderer.tokenizer
        fitted = (
            ids if len(ids) <= limit else truncate(prompt, limit, self.truncation_side.value, self._renderer)
        )
        if not fitted:
            warn(
                "This prompt cannot be cut to fit: its special tokens, headers and tools alone are too long."
            )
        fitted, spans = fitted or [], list[str]()
        self.text = tokenizer.decode(fitted)
        for kept, run in itertools.groupby(
            zip(survivors(ids, fitted), ids, strict=True), lambda pair: pair[0]
        ):
            tokens = [token for _, token in run]
            spans += _spans(tokens[:_MOST_IN_A_RUN], kept, tokenizer)
            if len(tokens) > _MOST_IN_A_RUN:
                spans.append(f"<i> … and {len(tokens) - _MOST_IN_A_RUN:,} more tokens </i>")
        fate = f"cut to {len(fitted):,}" if len(ids) > limit else f"{limit - len(ids):,} under the limit"
        return (
            f'<div class="nbkit-muted">{escape(place)}: {len(ids):,} tokens, {fate}. '
            "Special tokens are purple, and the cut part is struck out.</div>"
            f'<div class="nbkit-text nbkit-tokens">{"".join(spans)}</div>'
        )


def _spans(tokens: list[int], kept: bool, tokenizer: Tokenizer) -> Iterator[str]:
    """A box a token, or one for the few that make up a character between them."""
    group: list[int] = []
    for number, token in enumerate(tokens, 1):
        group.append(token)
        text = tokenizer.decode(group)
        if text.endswith("\ufffd") and len(group) < 12 and number < len(tokens):
            continue
        if len(group) == 1 or "\ufffd" in text:
            text = "".join(map(tokenizer.piece, group))
        kind = ("special" if token in tokenizer.special_tokens else "") if kept else "cut"
        yield f'<span class="{kind}" title="ids {group}">' + escape(text).replace("\n", "↵\n") + "</span>"
        group = []


def _problems_html(problems: pd.DataFrame) -> str:
    if problems.empty:
        return note("No duplicates, empty prompts, bad lines or special-token text.")
    rows = []
    for problem, found in problems.groupby("problem"):
        rows += [
            [problem, escape(each.place), escape(each.detail)] for each in found[:_MOST_PROBLEMS].itertuples()
        ]
        if len(found) > _MOST_PROBLEMS:
            rows.append([problem, f"and {len(found) - _MOST_PROBLEMS:,} more", ""])
    return f'<div class="nbkit-tokens">{table(["Problem", "Where", "What"], rows)}</div>'
