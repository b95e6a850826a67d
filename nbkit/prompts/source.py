"""The usable rows of several files, read and tokenised a chunk at a time."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbkit.errors import DataError, some, warn
from nbkit.prefetch import Prefetcher
from nbkit.prompts.index import IndexedFile, Refusal, Screen
from nbkit.prompts.render import Prompt, Renderer, read_prompt
from nbkit.prompts.rows import Paths, Rows, find_files
from nbkit.prompts.truncate import clip, truncate
from nbkit.records import BadRow, Block, parse

_CHECKED_BYTES = 64 << 20  # up to here, a bad line is found on opening and not hours into a run


@dataclass(slots=True)
class Chunk:
    rows: np.ndarray
    prompts: list[Prompt]


class PromptSource:
    """Rows are numbered once, when the files are opened, so no later step ever has to skip one.

    That is what lets every rank agree on the batches without a word. To skip bad lines every row is
    parsed then, and to drop or refuse overlong prompts it is tokenised then, and its ids are stored.
    """

    def __init__(
        self, paths: Paths, renderer: Renderer, limit: int, overlong: str, side: str, on_bad_line: str
    ) -> None:
        self.renderer, self.limit, self.overlong, self.side = renderer, limit, overlong, side
        self._skips, self._stores = on_bad_line == "skip", overlong != "truncate"
        found = find_files(paths)
        screen = None
        if self._skips or self._stores:
            encoding = self._stores and (limit, renderer.tokenizer.checksum)
            screen = Screen(self._judge, (self._skips, self.rendering(), encoding), self._stores)
        elif sum(path.stat().st_size for path in found) <= _CHECKED_BYTES:
            screen = Screen(self._check, [renderer.field])
        self.rows = Rows([IndexedFile(path, screen) for path in found])
        self._report_refusals()
        # A wrong field, a missing template or a half-written last line shows now, at any size.
        self._prepare(np.array([0]) if screen else self.rows.ends())

    def __len__(self) -> int:
        return len(self.rows)

    def rendering(self) -> dict[str, Any]:
        """The settings that turn a record into text, as plain JSON."""
        renderer, template = self.renderer, self.renderer.template
        recipe = [
            template.source,
            sorted(template.options.items()),
            renderer.tokenizer.named_tokens.get("bos_token"),
        ]
        return {
            "field": renderer.field,
            "as_chat": renderer.as_chat,
            "system_prompt": renderer.system_prompt,
            "the chat template": hashlib.sha256(repr(recipe).encode()).hexdigest()[:16],
        }

    def record(self, row: int) -> dict[str, Any]:
        [(file, number, data)] = self.rows.read(np.array([row]))
        try:
            return parse(data.partition(b"\n")[0], file.footer.unit)
        except BadRow as fault:
            raise fault.at(file.place(number)) from None

    def chunk(self, rows: np.ndarray) -> Chunk:
        return self._encode(self._prepare(rows))

    def chunks(self, plan: Iterable[np.ndarray], background: bool) -> Iterator[Chunk]:
        """In the background, one thread parses and renders a chunk while another waits for the tokenizer."""
        with (
            Prefetcher(map(self._prepare, plan), int(background), "cpu") as prepared,
            Prefetcher(map(self._encode, prepared), int(background), "cpu") as encoded,
        ):
            yield from encoded

    def _prepare(self, rows: np.ndarray) -> Chunk:
        prompts = []
        for file, number, data in self.rows.read(rows):
            line, _, stored = data.partition(b"\n")
            try:
                prompts.append(self._prompt(line, file.footer.unit, render=not stored))
            except BadRow as fault:
                raise fault.at(file.place(number)) from None
            if stored:
                prompts[-1].ids = np.frombuffer(stored, "<i4").tolist()
        return Chunk(rows, prompts)

    def _encode(self, chunk: Chunk) -> Chunk:
        if self._stores:
            return chunk
        self.renderer.encode(chunk.prompts)
        for row, prompt in zip(chunk.rows.tolist(), chunk.prompts, strict=True):
            if not prompt.ids:
                raise DataError(
                    f"{self.rows.place(row)}: the tokenizer makes no tokens of it. Remove the row."
                )
            if len(prompt.ids) > self.limit:
                if not (ids := truncate(prompt, self.limit, self.side, self.renderer)):
                    raise DataError(
                        f"{self.rows.place(row)}: its special tokens, headers and tools alone take more than "
                        f'max_seq_length={self.limit}. Raise that, or set overlong="drop".'
                    )
                prompt.ids, prompt.cut = ids, True
        return chunk

    def _prompt(self, line: bytes, unit: str, render: bool) -> Prompt:
        prompt = self.renderer.read(parse(line, unit))
        if len(line) > 1 << 20:
            clip(prompt, self.limit)
        if render:
            prompt.text = self.renderer.render(prompt.content)
        return prompt

    def _check(self, file: IndexedFile, block: Block) -> None:
        for number, line in zip(block.numbers.tolist(), block.rows(), strict=True):
            try:
                read_prompt(parse(line, block.unit), self.renderer.field)
            except BadRow as fault:
                raise fault.at(f"{file.name}, {block.unit} {number}") from None

    def _judge(self, file: IndexedFile, block: Block) -> list[Refusal | bytes]:
        found: list[Prompt | Refusal] = []
        for number, line in zip(block.numbers.tolist(), block.rows(), strict=True):
            try:
                found.append(self._prompt(line, block.unit, render=True))
            except BadRow as fault:
                if not self._skips:
                    raise fault.at(f"{file.name}, {block.unit} {number}") from None
                found.append(Refusal("bad", str(fault)))
        if not self._stores:
            return [b"" if isinstance(each, Prompt) else each for each in found]
        self.renderer.encode([each for each in found if isinstance(each, Prompt)])
        return [self._measure(each) if isinstance(each, Prompt) else each for each in found]

    def _measure(self, prompt: Prompt) -> Refusal | bytes:
        if not prompt.ids:
            return Refusal("bad", "the tokenizer makes no tokens of it.")
        if prompt.cut or len(prompt.ids) > self.limit:
            return Refusal("overlong", f"it has {'over ' * prompt.cut}{len(prompt.ids):,} tokens.")
        return np.array(prompt.ids, "<i4").tobytes()

    def refused(self, kind: str) -> tuple[int, str]:
        """How many rows were left out as "bad" or "overlong", and the first of them."""
        found = [
            (file, *file.footer.refused[kind]) for file in self.rows.files if kind in file.footer.refused
        ]
        firsts = (f"{file.place(number)}: {cause}" for file, _, number, cause in found)
        return sum(count for _, count, _, _ in found), next(firsts, "")

    def _report_refusals(self) -> None:
        (bad, first_bad), (long, first_long) = self.refused("bad"), self.refused("overlong")
        total, too_long = len(self) + bad + long, f"longer than max_seq_length={self.limit}"
        if long and (self.overlong == "error" or not len(self)):
            otherwise = ', or set overlong to "truncate" or "drop"' * bool(len(self))
            raise DataError(
                f"{long:,} of {total:,} prompts are {too_long}. The first is {first_long} "
                f"Raise the limit{otherwise}."
            )
        if not len(self):
            raise DataError(
                f"No row is usable. {first_bad}" if bad else f"{self.rows.files[0].name}: has no rows."
            )
        if empty := [file.name for file in self.rows.files if not len(file) and not file.footer.refused]:
            warn(f"Files with no rows: {len(empty):,} ({some(empty)}).")
        if bad:
            warn(f"Skipped {bad:,} of {total:,} rows as bad. The first is {first_bad}")
        if long:
            warn(f"Dropped {long:,} of {total:,} prompts as {too_long}. The first is {first_long}")
