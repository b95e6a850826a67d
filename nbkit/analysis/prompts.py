"""What is in the prompts that would harm a run in silence, and what does a length limit cost?"""

import functools
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from nbkit.analysis.tokens.contamination import contamination
from nbkit.core.errors import DataError, Finding, counted, gathered_warnings, some
from nbkit.formats.chat import SYSTEM_ROLES, Chat, text_of
from nbkit.formats.fields import ANSWER_FIELDS, EmptyField, Field, check_field, truth_of, unread_notice
from nbkit.formats.records import BadRow
from nbkit.formats.text import fold
from nbkit.prompts.dataset import is_cut
from nbkit.prompts.index import Paths, Row, Rows
from nbkit.prompts.render import Prompt, Renderer, read_prompt
from nbkit.prompts.sampler import Shuffle

UNUSABLE = ("bad line", "empty prompt")
_USUAL_ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool", "function", "ipython")
_USUAL_MARKERS = re.compile(r"<\|\w{1,40}\|>|\[/?INST\]|<(?:start|end)_of_turn>")  # with no tokenizer to ask
# How GSM8K and MATH mark the result of a worked solution.
_RESULT = re.compile(r"#### ?([^#]+)$|\\boxed ?\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}")
_NUMBER = re.compile(r"[-+]?(0|[1-9]\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d+)?")
_MOST_SHOWN = 60  # characters of an answer


class _Entry(NamedTuple):
    place: str
    text: str
    problem: str
    detail: str
    tokens: int = 0
    identity: int = 0  # equal for prompts that differ only in their white space
    frame: int = 0  # equal for chats that differ only in what their turns say, and 0 for plain text
    has_answer: bool = False
    answer: str = ""


class Survey:
    """Every row, bad ones too, as the dataset would read it. Without a renderer there are no token counts.

    `table` has an entry for each row, or for a random `most` of them, under its index in `rows`. `problem`
    is "" or the kind of problem, and `detail` says more. `text` is what every turn says, or an unusable row
    as it was written. It is kept only if `most` is given, since that of all the rows may come to gigabytes.
    """

    def __init__(self, rows: Rows, renderer: Renderer | None, field: Field, most: int | None) -> None:
        self.rows, self.renderer, self._field = rows, renderer, check_field(field)
        self.notice: str | None = None  # of the first prompt's fields that are not read
        # Not a template's own tags: an assistant's turn rightly holds those, as in <think> or <tool_call>.
        self._special = renderer.tokenizer.markers() if renderer else _USUAL_MARKERS
        self._least: dict[int, int] = {}  # the lowest limit that fits, by frame
        self.is_sample = most is not None and most < len(rows)
        chosen = np.arange(len(rows))
        if self.is_sample:
            chosen = np.sort(np.random.default_rng(0).choice(len(rows), most, replace=False))
        part, entries = rows.select(chosen), list[_Entry]()
        for indices in part.chunks("Reading prompts"):
            outcomes = [(row, self._read(row)) for row in part.read(indices)]
            prompts = [prompt for _, prompt in outcomes if isinstance(prompt, Prompt)]
            if prompts:
                self.notice = self.notice or unread_notice(prompts[0].record, prompts[0].used)
            if renderer:
                renderer.encode(prompts, len(part))
            described = (self._describe(*outcome) for outcome in outcomes)
            entries += described if most else (entry._replace(text="") for entry in described)
        self.table = pd.DataFrame(entries, index=pd.Index(chosen, name="row"))
        self._mark_repeats()

    @property
    def usable(self) -> pd.DataFrame:
        return self.table[~self.table["problem"].isin(UNUSABLE)]

    def mark_benchmark(self, benchmark: Any, field: Field) -> None:
        """Mark the prompts that hold one of its items."""
        rows = self.usable.index.to_numpy()
        prompts = map(self._read, self.rows.select(rows).each("Reading prompts"))
        texts = [{"text": _text(prompt)} for prompt in prompts if isinstance(prompt, Prompt)]
        found = contamination(texts, benchmark, field=field).sort_values("share")
        details = {
            rows[match.prompt]: f"it holds {match.share:.0%} of item {match.item}: {match.item_text:.300}"
            for match in found.itertuples()
        }
        self._mark("in the benchmark", details)

    def lengths_and_drops(self, overlong: str | None) -> tuple[np.ndarray, np.ndarray]:
        """Each usable prompt's tokens, and whether it is lost whole if it is too long."""
        prompts = self.usable
        cuts = np.where(prompts["has_answer"], is_cut(True, overlong), is_cut(False, overlong))
        return prompts["tokens"].to_numpy(), ~cuts

    def fates(self, limit: int, overlong: str | None) -> pd.Series:
        """What the dataset does with each prompt that is too long: it is "cut", "dropped" or "refused"."""
        assert self.renderer
        lengths, drops = self.lengths_and_drops(overlong)
        frames = self.usable["frame"][lengths > limit]
        for index, frame in frames.drop_duplicates().items():
            if frame not in self._least:
                self._least[frame] = self.renderer.least_limit(self.renderer.read(self.rows[index]))
        if_cut = np.where(frames.map(self._least) > limit, "refused", "cut")
        if_not = "refused" if overlong == "error" else "dropped"
        return pd.Series(np.where(drops[lengths > limit], if_not, if_cut), frames.index)

    def _mark(self, problem: str, details: dict[int, str]) -> None:
        """Give rows a problem, in place of any that they had."""
        self.table.loc[list(details), "problem"] = problem
        self.table.loc[list(details), "detail"] = list(details.values())

    def _read(self, row: Row) -> Prompt | BadRow:
        try:
            return self.renderer.read(row) if self.renderer else read_prompt(row, self._field)
        except BadRow as fault:
            if not fault.can_skip:  # it is about the settings, not about the row
                raise fault.at(row.place) from None
            return fault

    def _describe(self, row: Row, prompt: Prompt | BadRow) -> _Entry:
        place = row.place if len(self.rows.files) > 1 else f"{row.file.unit} {row.number}"
        if isinstance(prompt, BadRow):
            problem = "empty prompt" if isinstance(prompt, EmptyField) else "bad line"
            return _Entry(place, row.data.decode(errors="backslashreplace"), problem, str(prompt))
        content, text = prompt.content, _text(prompt)
        entry = _Entry(place, text, *self._problem(prompt, text), len(prompt.ids), *_identity(content))
        return entry._replace(has_answer=prompt.has_answer, answer=_answer(prompt))

    def _problem(self, prompt: Prompt, text: str) -> tuple[str, str]:
        """The kind of problem that a usable prompt has, and the detail."""
        marker = self._special.search(text)
        if special := prompt.special_text or (marker and marker[0]):
            return "special token", f"its text spells out {special}, which becomes the real one."
        turns = prompt.content.messages if isinstance(prompt.content, Chat) else []
        if roles := [turn["role"] for turn in turns if turn["role"] not in _USUAL_ROLES]:
            return "unknown role", f"a message is from {roles[0]!r}, which the model may not know."
        if prompt.answer and not _answer(prompt):
            return "empty answer", "its last turn is the assistant's, and says nothing."
        return "", ""

    def _mark_repeats(self) -> None:
        """Of a prompt's copies, the first that has an answer stands. If answers differ, any may be wrong."""
        usable = self.usable
        copies = defaultdict(list)  # not groupby: pandas makes a range of two hashes, which then overflows
        for copy in usable[usable["identity"].duplicated(keep=False)].itertuples():
            copies[copy.identity].append(copy)
        duplicates, conflicts = {}, {}
        for group in copies.values():
            places = {copy.answer: copy.place for copy in reversed(group) if copy.answer}
            standing = max(group, key=lambda copy: (bool(copy.answer), copy.has_answer))
            for copy in group:
                if len(places) > 1 and copy.answer:
                    other = next(answer for answer in places if answer != copy.answer)
                    conflicts[copy.Index] = (
                        f"its answer is {copy.answer}, but {places[other]} has this prompt with {other}."
                    )
                elif copy is not standing:
                    duplicates[copy.Index] = f"the same prompt as {standing.place}."
        self._mark("duplicate", duplicates)
        self._mark("conflicting answers", conflicts)


def _text(prompt: Prompt) -> str:
    content = prompt.content
    return content if isinstance(content, str) else "\n".join(map(text_of, content.messages))


def _identity(content: str | Chat) -> tuple[int, int]:
    """An entry's `identity` and its `frame`."""
    if isinstance(content, str):
        return hash(_squeezed(content)), 0
    headers = [sorted((turn | {"content": ""}).items()) for turn in content.messages]
    frame = hash(repr((headers, content.tools, sorted(content.options.items()))))
    return hash((frame, *(_squeezed(text_of(turn)) for turn in content.messages))), frame


def _answer(prompt: Prompt) -> str:
    """In short, and equal for answers that a reward function would take for the same. "" if it has none."""
    unread = {fold(key): value for key, value in prompt.record.items() if (key,) not in prompt.used}
    closing = [text_of(turn) or turn.get("tool_calls") or "" for turn in prompt.answer]
    given = truth_of(unread), closing, *map(unread.get, ANSWER_FIELDS)
    text = next(filter(None, map(_plain, given)), "")
    if len(text) <= _MOST_SHOWN:
        return text
    return f"…{text[-_MOST_SHOWN:]} (checksum {zlib.crc32(ascii(text).encode()):08x})"


def _plain(value: Any) -> str:
    """A worked solution comes to its result, and 18, 18.0 and "18" to one spelling."""
    if isinstance(value, list):
        return ", ".join(filter(None, map(_plain, value)))
    if isinstance(value, dict):  # a message is what it says
        return _plain(value.get("content")) or _plain(
            [f"{key}: {_plain(value[key])}" for key in sorted(value)]
        )
    text = "" if value is None else _squeezed(str(value))
    if results := _RESULT.findall(text):
        text = "".join(results[-1]).strip()
    if _NUMBER.fullmatch(text):
        text = f"{Decimal(text.replace(',', '')):f}"
        return text.rstrip("0").rstrip(".") if "." in text else text
    return text


def _squeezed(text: str) -> str:
    return " ".join(text.split())


def check_prompts(paths: Paths, *, tokenizer: Any = None, field: Field = None) -> list[Finding]:
    """Read every row of `paths` as one set, and report each kind of problem with its count and first place.

        for finding in check_prompts("prompts/", tokenizer="Qwen/Qwen3-0.6B"):
            print(finding.level, finding.text)

    `field` is where the prompt is, as for RLJSONLDataset. A `tokenizer` adds lengths, its own special
    tokens, and the rows that its chat template refuses.
    """
    names = paths if isinstance(paths, list) else [paths]
    where = some(names, 2) if all(isinstance(each, str | os.PathLike) for each in names) else "the prompts"
    try:
        renderer = None if tokenizer is None else Renderer(tokenizer, field=field)
        with gathered_warnings() as warnings:
            survey = Survey(Rows(paths), renderer, field, most=None)
    except DataError as error:
        return [Finding("error", where, str(error))]
    table, tokens = survey.table, survey.usable["tokens"]
    summary = f"{counted(len(tokens), 'usable prompt')} in {counted(len(table), 'row')}."
    if tokenizer is not None and len(tokens):
        median, most = np.percentile(tokens, [50, 99], method="higher")
        summary += f" Tokens: median {median:,}, 99th percentile {most:,}, longest {tokens.max():,}."
    findings = [Finding("info", where, " ".join(filter(None, [summary, survey.notice])))]
    findings += [Finding("warning", where, text) for text in warnings]
    for problem, rows in table[table["problem"] != ""].groupby("problem"):
        first = rows.iloc[0]
        text = (
            f"{problem}, in {len(rows):,} of {len(table):,} rows. The first is {first.place}: {first.detail}"
        )
        findings.append(Finding("error" if problem in UNUSABLE else "warning", where, text))
    return findings


def limit_costs(
    lengths: np.ndarray, drops: np.ndarray, limits: Iterable[int], batch_size: int
) -> pd.DataFrame:
    """By limit: how many prompts are too long (`cut`), the tokens `lost`, and the share that is padding.

    `drops` says of each prompt whether it is lost whole if it is too long. `padding` is for batches padded
    to their longest prompt, in PromptLoader's order for seed 0. `padding_to_limit` is for `pad_to=limit`.
    """
    order = functools.cache(lambda count: Shuffle((count,), batch_size, seed=0).at(0, np.arange(count)))
    rows = {}
    for limit in limits:
        kept = np.minimum(lengths, limit)[(lengths <= limit) | ~drops]
        padding = to_limit = 0.0
        if len(kept):
            starts = np.arange(0, len(kept), batch_size)
            slots = np.maximum.reduceat(kept[order(len(kept))], starts) @ np.diff(starts, append=len(kept))
            padding, to_limit = 1 - kept.sum() / slots, 1 - kept.mean() / limit
        rows[limit] = int((lengths > limit).sum()), int(lengths.sum() - kept.sum()), padding, to_limit
    columns = ["cut", "lost", "padding", "padding_to_limit"]
    return pd.DataFrame.from_dict(rows, orient="index", columns=columns).rename_axis("limit")
