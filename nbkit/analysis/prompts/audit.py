"""Looking through prompt files for what would harm a run in silence."""

import os
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from nbkit.analysis.prompts.duplicates import ground_truth, identity, mark_repeats
from nbkit.core.errors import DataError, Finding, counted, gathered_warnings, some
from nbkit.core.progress import Progress
from nbkit.formats.chat import SYSTEM_ROLES, Chat, text_of
from nbkit.formats.fields import EmptyField, Field, check_field
from nbkit.formats.records import BadRow
from nbkit.prompts.dataset import RLJSONLDataset, reader_of
from nbkit.prompts.index import IndexedFile
from nbkit.prompts.reader import parse_prompt
from nbkit.prompts.render import Prompt, Renderer
from nbkit.prompts.review import check_options, passed_over_notice
from nbkit.prompts.rows import Rows
from nbkit.prompts.sources import Paths, find_sources

UNUSABLE = ("bad line", "empty prompt")
_USUAL_ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool", "function", "ipython")
_USUAL_MARKERS = re.compile(r"<\|\w{1,40}\|>|\[/?INST\]|<(?:start|end)_of_turn>")  # with no tokenizer to ask


class _Row(NamedTuple):
    row: int
    place: str
    text: str
    problem: str
    detail: str
    tokens: int = 0
    is_chat: bool = False
    identity: int = 0
    truth: str = ""


class Survey:
    """Every row, bad ones too, as the dataset would read it. Without a renderer there are no token counts.

    `table` has a row for each of at most `most` rows, drawn at random. `problem` is "", one of UNUSABLE,
    "special token", "unknown role", "tools ignored", "duplicate" or "conflicting answers", and `detail`
    says more. `text` is what every turn says, or an unusable row as it was written. `notice` names the
    fields that the prompts pass over, if there are any.
    """

    def __init__(self, paths: Paths, renderer: Renderer | None, field: Field, most: int | None) -> None:
        self.renderer, self._field = renderer, check_field(field)
        # Not a template's own tags: an assistant's turn rightly holds those, as in <think> or <tool_call>.
        self._special = renderer.tokenizer.markers() if renderer else _USUAL_MARKERS
        self.sources = find_sources(paths)
        self.rows = Rows([IndexedFile(source) for source in self.sources])
        total = len(self.rows)
        if not total:
            raise DataError("has no rows.", place=self.rows.files[0].name)
        if renderer:
            check_options(self.rows, renderer)
        self.notice = passed_over_notice(self.rows, self._field, renderer, apart_from="tools")
        chosen = np.arange(total)
        if most is not None and most < total:
            chosen = np.sort(np.random.default_rng(0).choice(total, most, replace=False))
        size = self.rows.chunk_size(4096)
        tables = []
        with Progress("Reading prompts", " rows", len(chosen)) as progress:
            for start in range(0, len(chosen), size):
                table = pd.DataFrame(self._examine(chosen[start : start + size]), columns=_Row._fields)
                tables.append(table.drop(columns="text") if most is None else table)  # gigabytes, maybe
                progress.update(len(table))
        self.table = pd.concat(tables).set_index("row")
        mark_repeats(self.table, among=~self.table["problem"].isin(UNUSABLE))

    @property
    def usable(self) -> pd.DataFrame:
        return self.table[~self.table["problem"].isin(UNUSABLE)]

    @cached_property
    def usual_opening(self) -> str:
        """What most prompts begin with, such as a system prompt or an instruction, in whole words."""
        texts = sorted(set(self.usable["text"]))
        if len(texts) < 2:
            return ""
        quarter = len(texts) // 4
        shared = os.path.commonprefix([texts[quarter], texts[-1 - quarter]])  # noqa: RUF071, as text
        return shared[: max(shared.rfind(" "), shared.rfind("\n")) + 1]

    def written(self, row: int) -> str:
        [(_, _, data)] = self.rows.read(np.array([row]))
        return _as_written(data)

    def prompt(self, row: int, limit: int) -> Prompt:
        """A usable row, as a dataset with that limit has it before truncation."""
        [(file, _, data)] = self.rows.read(np.array([row]))
        prompt = self._parse(data, file, limit)
        if self.renderer:
            self.renderer.encode([prompt])
        return prompt

    def _parse(self, data: bytes, file: IndexedFile, limit: int = 0) -> Prompt:
        line, _, _ = data.partition(b"\n")
        prompt = parse_prompt(line, file.footer.unit, self._field, self.renderer, limit)
        if self.renderer is None:
            marker = _USUAL_MARKERS.search(prompt.user_text)
            prompt.special = marker[0] if marker else ""
        return prompt

    def _examine(self, rows: np.ndarray) -> list[_Row]:
        found: list[tuple[int, str, Prompt]] = []
        examined: dict[int, _Row] = {}
        for row, (file, number, data) in zip(rows.tolist(), self.rows.read(rows), strict=True):
            place = f"{file.footer.unit} {number}" if len(self.rows.files) == 1 else file.place(number)
            try:
                found.append((row, place, self._parse(data, file)))
            except BadRow as fault:
                problem = "empty prompt" if isinstance(fault, EmptyField) else "bad line"
                examined[row] = _Row(row, place, _as_written(data), problem, str(fault))
        if self.renderer:
            self.renderer.encode([prompt for _, _, prompt in found])
        for row, place, prompt in found:
            examined[row] = self._describe(row, place, prompt)
        return [examined[row] for row in rows.tolist()]

    def _describe(self, row: int, place: str, prompt: Prompt) -> _Row:
        content = prompt.content
        text = content if isinstance(content, str) else "\n".join(map(text_of, content.messages))
        if self.renderer and not prompt.ids:
            return _Row(row, place, text, "bad line", "the tokenizer makes no tokens of it.")
        problem, detail = self._problem(prompt)
        is_chat, truth = isinstance(content, Chat), ground_truth(prompt.record)
        return _Row(row, place, text, problem, detail, len(prompt.ids), is_chat, identity(content), truth)

    def _problem(self, prompt: Prompt) -> tuple[str, str]:
        """The kind of problem that a usable prompt has, and the detail."""
        if prompt.special:
            return "special token", f"its text spells out {prompt.special}, which may pass for the real one."
        chat = prompt.content
        if not isinstance(chat, Chat):
            return "", ""
        answers = (text_of(message) for message in chat.messages if message["role"] == "assistant")
        marker = self._special.search("\n".join(answers))
        if marker:
            detail = f"an assistant's turn spells out {marker[0]}, which may pass for the real one."
            return "special token", detail
        odd_roles = [message["role"] for message in chat.messages if message["role"] not in _USUAL_ROLES]
        if odd_roles:
            return "unknown role", f"a message is from {odd_roles[0]!r}, which a template may leave out."
        if self.renderer and "tools" in self.renderer.template.ignored(chat):
            return "tools ignored", "it has tools, but this chat template does not show them to the model."
        return "", ""


def without_problems(dataset: RLJSONLDataset, survey: Survey) -> RLJSONLDataset:
    """Less the rows that a survey of the same files marks. One of a sample is made again, of every row."""
    reader = reader_of(dataset)
    if len(survey.table) < len(survey.rows):
        survey = Survey(survey.sources, survey.renderer, reader.renderer.field, most=None)
    is_sound = (survey.table["problem"] == "").to_numpy()
    file_starts = np.cumsum([0, *map(len, survey.rows.files)])  # a survey leaves out no row
    kept = [
        is_sound[file_starts[reader.rows.owners(rows)] + reader.rows.ordinals(rows)]
        for rows in reader.in_order("Leaving out problems")
    ]
    return dataset.select(np.concatenate(kept))


def _as_written(data: bytes) -> str:
    return data.partition(b"\n")[0].decode(errors="backslashreplace")


def _name(paths: Paths) -> str:
    if isinstance(paths, str | os.PathLike):
        return str(paths)
    is_listing = isinstance(next(iter(paths), None), str | os.PathLike)
    return some(paths, 2) if is_listing else "the prompts"


def check_prompts(paths: Paths, *, tokenizer: Any = None, field: Field = None) -> list[Finding]:
    """Read every row of `paths`, and report each kind of problem with its count and its first place.

    `field` is where the prompt is, as for RLJSONLDataset. A `tokenizer` adds lengths, its own special
    tokens, and the rows that its chat template refuses.
    """
    if isinstance(paths, Iterator):
        paths = list(paths)
    where = _name(paths)
    try:
        renderer = None if tokenizer is None else Renderer(tokenizer, field=field)
        with gathered_warnings() as notices:
            survey = Survey(paths, renderer, field, most=None)
    except DataError as error:
        return [Finding("error", where, str(error))]
    table, tokens = survey.table, survey.usable["tokens"]
    summary = f"{counted(len(tokens), 'usable prompt')} in {counted(len(table), 'row')}."
    if tokenizer is not None and len(tokens):
        median, most = np.percentile(tokens, [50, 99], method="higher")
        summary += f" Tokens: median {median:,}, 99th percentile {most:,}, longest {tokens.max():,}."
    findings = [Finding("info", where, summary)]
    findings += [Finding("warning", where, notice) for notice in notices]
    if survey.notice:
        findings.append(Finding("warning", where, survey.notice))
    for problem, rows in table[table["problem"] != ""].groupby("problem"):
        first = rows.iloc[0]
        text = (
            f"{problem}, in {len(rows):,} of {len(table):,} rows. The first is {first.place}: {first.detail}"
        )
        findings.append(Finding("error" if problem in UNUSABLE else "warning", where, text))
    return findings
