"""Looking through prompt files for what would harm a run in silence."""

import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from nbkit.errors import DataError, Finding, some
from nbkit.fields import Chat, EmptyField
from nbkit.progress import Progress
from nbkit.prompts.index import IndexedFile
from nbkit.prompts.render import SYSTEM_ROLES, Prompt, Renderer, read_prompt
from nbkit.prompts.rows import Paths, Rows, find_files
from nbkit.prompts.truncate import clip
from nbkit.records import BadRow, parse

UNUSABLE = ("bad line", "empty prompt")
_COLUMNS = ["row", "place", "text", "tokens", "identity", "problem", "detail"]
_USUAL_ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool", "function", "ipython")
_USUAL_MARKERS = re.compile(r"<\|\w{1,40}\|>|\[/?INST\]|<(?:start|end)_of_turn>")  # with no tokenizer to ask


class Survey:
    """Every row, bad ones too, as the dataset would read it. Without a renderer there are no token counts.

    `table` has a row for each of at most `most` rows, drawn at random. `problem` is "", one of UNUSABLE,
    "special token", "unknown role", "tools ignored" or "duplicate", and `detail` says more.
    """

    def __init__(self, paths: Paths, renderer: Renderer | None, field: str | None, most: int | None) -> None:
        self._renderer, self._field = renderer, field
        self.rows = Rows([IndexedFile(path) for path in find_files(paths)])
        total = len(self.rows)
        if not total:
            raise DataError(f"{self.rows.files[0].name}: has no rows.")
        chosen = np.arange(total)
        if most is not None and most < total:
            chosen = np.sort(np.random.default_rng(0).choice(total, most, replace=False))
        size, tables = self.rows.in_chunk(4096), []
        with Progress("Reading prompts", " rows", len(chosen)) as progress:
            for start in range(0, len(chosen), size):
                table = pd.DataFrame(self._examine(chosen[start : start + size]), columns=_COLUMNS)
                tables.append(table.drop(columns="text") if most is None else table)  # gigabytes, maybe
                progress.update(len(table))
        self.table = _mark_duplicates(pd.concat(tables, ignore_index=True)).set_index("row")

    @property
    def usable(self) -> pd.DataFrame:
        return self.table[~self.table["problem"].isin(UNUSABLE)]

    def prompt(self, row: int) -> Prompt:
        [(file, _, data)] = self.rows.read(np.array([row]))
        prompt = self._read(data, file)
        if self._renderer:
            self._renderer.encode([prompt])
        return prompt

    def _read(self, data: bytes, file: IndexedFile) -> Prompt:
        record = parse(data.partition(b"\n")[0], file.footer.unit)
        if self._renderer is None:
            prompt = read_prompt(record, self._field)
            prompt.special = "".join(_USUAL_MARKERS.findall(prompt.user_text)[:1])
            return prompt
        prompt = self._renderer.read(record)
        clip(prompt, 0)
        prompt.text = self._renderer.render(prompt.content)
        return prompt

    def _examine(self, rows: np.ndarray) -> Iterator[tuple[Any, ...]]:
        found: list[tuple[int, str, Prompt | BadRow]] = []
        for row, (file, number, data) in zip(rows.tolist(), self.rows.read(rows), strict=True):
            place = f"{file.footer.unit} {number}" if len(self.rows.files) == 1 else file.place(number)
            try:
                found.append((row, place, self._read(data, file)))
            except BadRow as fault:
                found.append((row, place, fault))
        if self._renderer:
            self._renderer.encode([prompt for _, _, prompt in found if isinstance(prompt, Prompt)])
        for row, place, prompt in found:
            if isinstance(prompt, BadRow):
                yield row, place, "", 0, 0, UNUSABLE[isinstance(prompt, EmptyField)], str(prompt)
            else:
                identity = hash(" ".join(str(prompt.content).split()))
                yield row, place, prompt.user_text, len(prompt.ids), identity, *self._problem(prompt)

    def _problem(self, prompt: Prompt) -> tuple[str, str]:
        if prompt.special:
            return (
                "special token",
                f"its text spells out {prompt.special}, which may pass for the real one.",
            )
        if isinstance(chat := prompt.content, Chat):
            if odd := [message["role"] for message in chat.messages if message["role"] not in _USUAL_ROLES]:
                return "unknown role", f"a message is from {odd[0]!r}, which a template may leave out."
            if chat.tools and self._renderer and "tools" not in str(self._renderer.template.source):
                return (
                    "tools ignored",
                    "it has tools, but this chat template does not show them to the model.",
                )
        return "", ""


def _mark_duplicates(table: pd.DataFrame) -> pd.DataFrame:
    again = table["identity"].duplicated() & (table["problem"] == "")
    # Not an index of the hashes: pandas makes a range of any two integers, which then overflows.
    firsts = dict(zip(table["identity"][::-1], table["place"][::-1], strict=True))
    table.loc[again, "problem"] = "duplicate"
    table.loc[again, "detail"] = [f"the same prompt as {firsts[each]}." for each in table["identity"][again]]
    return table.drop(columns="identity")


def check_prompts(paths: Paths, *, tokenizer: Any = None, field: str | None = None) -> list[Finding]:
    """Reads every row. A tokenizer adds lengths, its own special tokens, and its chat template's refusals."""
    where = str(paths) if isinstance(paths, str | os.PathLike) else some(paths := list(paths), 2)
    try:
        survey = Survey(paths, None if tokenizer is None else Renderer(tokenizer, field=field), field, None)
    except DataError as error:
        return [Finding("error", where, str(error))]
    table, tokens = survey.table, survey.usable["tokens"]
    summary = f"{len(tokens):,} usable prompts in {len(table):,} rows."
    if tokenizer is not None and len(tokens):
        median, most = np.percentile(tokens, [50, 99], method="higher")
        summary += f" Tokens: median {median:,}, 99th percentile {most:,}, longest {tokens.max():,}."
    findings = [Finding("info", where, summary)]
    for problem, rows in table[table["problem"] != ""].groupby("problem"):
        first = rows.iloc[0]
        text = (
            f"{problem}, in {len(rows):,} of {len(table):,} rows. The first is {first.place}: {first.detail}"
        )
        findings.append(Finding("error" if problem in UNUSABLE else "warning", where, text))
    return findings
