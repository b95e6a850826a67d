"""The usable rows of several files, read and tokenised a chunk at a time."""

import copy
import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nbkit.core.errors import DataError, some, warn
from nbkit.core.progress import Progress
from nbkit.formats.fields import Field
from nbkit.formats.records import BadRow, Block, parse
from nbkit.prompts.batch import Padding
from nbkit.prompts.index import IndexedFile, Rejection, RowFilter
from nbkit.prompts.render import Prompt, Renderer, read_prompt
from nbkit.prompts.review import review
from nbkit.prompts.rows import Rows
from nbkit.prompts.sources import Paths, Source, find_sources
from nbkit.prompts.tally import Tally
from nbkit.prompts.truncate import clip, truncate
from nbkit.runtime.prefetch import Prefetcher

_CHECKED_BYTES = 64 << 20  # up to here, a bad line is found on opening and not hours into a run
_CLIPPED_BYTES = 1 << 20  # a shorter row is never too long to tokenise whole


@dataclass(slots=True)
class Chunk:
    rows: np.ndarray
    prompts: list[Prompt]


def parse_prompt(
    line: bytes, unit: str, field: Field, renderer: Renderer | None, limit: int = 0, render: bool = True
) -> Prompt:
    """A row's prompt, ready to be tokenised. With no renderer it is only found and checked."""
    prompt = read_prompt(parse(line, unit), field, unit)
    if renderer is None:
        return prompt
    renderer.prepare(prompt)
    if len(line) > _CLIPPED_BYTES:
        clip(prompt, limit)
    if render:
        prompt.text = renderer.render(prompt.content)
    return prompt


class PromptReader:
    """All that a dataset and its loaders share: the rows, how they become ids, and the counts.

    Rows are numbered once, when the files are opened, so no later step ever has to skip one. That is what
    lets every rank agree on the batches without a word. To skip bad lines every row is parsed then, and
    to drop or refuse overlong prompts it is tokenised then, and its ids are stored.
    """

    def __init__(
        self,
        paths: Paths,
        renderer: Renderer,
        limit: int,
        *,
        overlong: str,
        truncation_side: str,
        padding_side: str,
        on_bad_line: str,
        chunk_size: int,
    ) -> None:
        self.renderer = renderer
        self.limit = limit
        self.overlong = overlong
        self.truncation_side = truncation_side
        pad_ids = (renderer.tokenizer.pad_id, renderer.tokenizer.eos_id, 0)  # the mask hides any id
        self.padding = Padding(next(pad for pad in pad_ids if pad is not None), padding_side)
        self._skips_bad_lines = on_bad_line == "skip"
        self._stores_ids = overlong != "truncate"

        sources = find_sources(paths)
        row_filter = self._row_filter(sources)
        self.rows = Rows([IndexedFile(source, row_filter) for source in sources])
        self._report_rejections()
        # A wrong field, a missing template or a half-written last line shows now, at any size.
        self._prepare(np.array([0]) if row_filter else self.rows.ends())
        review(self.rows, renderer)
        self.tally = Tally(self.rows, limit)
        self.chunk_size = self.rows.chunk_size(chunk_size)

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

    def counts(self) -> dict[str, int]:
        dropped, _ = self._rejected("overlong")
        bad_lines, _ = self._rejected("bad")
        return self.tally.counts() | {"dropped": dropped, "bad_lines": bad_lines}

    def select(self, rows: np.ndarray) -> "PromptReader":
        selected = copy.copy(self)
        selected.rows = self.rows.select(rows)
        selected.tally = Tally(selected.rows, self.limit)
        return selected

    def records(self, rows: np.ndarray) -> Iterator[dict[str, Any]]:
        for file, number, data in self.rows.read(rows):
            try:
                yield parse(data.partition(b"\n")[0], file.footer.unit)
            except BadRow as fault:
                raise fault.at(file.place(number)) from None

    def in_order(self, purpose: str) -> Iterator[np.ndarray]:
        """Every row's number, a chunk at a time, with a progress bar."""
        with Progress(purpose, " rows", len(self)) as progress:
            for start in range(0, len(self), self.chunk_size):
                rows = np.arange(start, min(start + self.chunk_size, len(self)))
                yield rows
                progress.update(len(rows))

    def all_records(self, purpose: str) -> Iterator[dict[str, Any]]:
        for rows in self.in_order(purpose):
            yield from self.records(rows)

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
        renderer, field, limit = self.renderer, self.renderer.field, self.limit
        prompts = []
        for file, number, data in self.rows.read(rows):
            line, _, stored_ids = data.partition(b"\n")
            try:
                prompt = parse_prompt(line, file.footer.unit, field, renderer, limit, render=not stored_ids)
            except BadRow as fault:
                raise fault.at(file.place(number)) from None
            if stored_ids:
                prompt.ids = np.frombuffer(stored_ids, "<i4").tolist()
            prompts.append(prompt)
        return Chunk(rows, prompts)

    def _encode(self, chunk: Chunk) -> Chunk:
        if self._stores_ids:
            return chunk
        self.renderer.encode(chunk.prompts)
        for row, prompt in zip(chunk.rows.tolist(), chunk.prompts, strict=True):
            if not prompt.ids:
                raise DataError(
                    "the tokenizer makes no tokens of it. Remove the row.", place=self.rows.place(row)
                )
            if len(prompt.ids) > self.limit:
                ids = truncate(prompt, self.limit, self.truncation_side, self.renderer)
                if not ids:
                    raise DataError(
                        f"its special tokens, headers and tools alone take more than "
                        f'max_seq_length={self.limit}. Raise that, or set overlong="drop".',
                        place=self.rows.place(row),
                    )
                prompt.ids, prompt.cut = ids, True
        return chunk

    def _row_filter(self, sources: list[Source]) -> RowFilter | None:
        if self._skips_bad_lines or self._stores_ids:
            encoding = (self.limit, self.renderer.tokenizer.checksum) if self._stores_ids else False
            settings = (self._skips_bad_lines, self.rendering(), encoding)
            return RowFilter(self._filter_block, settings, stores=self._stores_ids)
        files = [source for source in sources if isinstance(source, Path)]
        if sum(path.stat().st_size for path in files) <= _CHECKED_BYTES:
            return RowFilter(self._check_block, [self.renderer.field])
        return None

    def _check_block(self, file: IndexedFile, block: Block) -> None:
        for number, line in zip(block.numbers.tolist(), block.rows(), strict=True):
            try:
                read_prompt(parse(line, block.unit), self.renderer.field, block.unit)
            except BadRow as fault:
                raise fault.at(f"{file.name}, {block.unit} {number}") from None

    def _filter_block(self, file: IndexedFile, block: Block) -> list[Rejection | bytes]:
        renderer = self.renderer
        found: list[Prompt | Rejection] = []
        for number, line in zip(block.numbers.tolist(), block.rows(), strict=True):
            try:
                found.append(parse_prompt(line, block.unit, renderer.field, renderer, self.limit))
            except BadRow as fault:
                if not self._skips_bad_lines:
                    raise fault.at(f"{file.name}, {block.unit} {number}") from None
                found.append(Rejection("bad", str(fault)))
        if not self._stores_ids:
            return [b"" if isinstance(each, Prompt) else each for each in found]
        renderer.encode([each for each in found if isinstance(each, Prompt)])
        return [self._ids_to_store(each) if isinstance(each, Prompt) else each for each in found]

    def _ids_to_store(self, prompt: Prompt) -> Rejection | bytes:
        if not prompt.ids:
            return Rejection("bad", "the tokenizer makes no tokens of it.")
        if prompt.cut:  # only its two ends were tokenised
            return Rejection("overlong", f"it has over {len(prompt.ids):,} tokens.")
        if len(prompt.ids) > self.limit:
            return Rejection("overlong", f"it has {len(prompt.ids):,} tokens.")
        return np.array(prompt.ids, "<i4").tobytes()

    def _rejected(self, kind: str) -> tuple[int, str]:
        """How many rows were left out as "bad" or "overlong", and the first one's place and cause."""
        count, first = 0, ""
        for file in self.rows.files:
            rejected = file.footer.rejected.get(kind)
            if rejected:
                count += rejected.rows
                first = first or f"{file.place(rejected.first_number)}: {rejected.first_cause}"
        return count, first

    def _report_rejections(self) -> None:
        bad, first_bad = self._rejected("bad")
        long, first_long = self._rejected("overlong")
        kept = len(self)
        total = kept + bad + long
        too_long = f"longer than max_seq_length={self.limit}"
        if long and (self.overlong == "error" or not kept):
            otherwise = ', or set overlong to "truncate" or "drop"' if kept else ""
            raise DataError(
                f"{long:,} of {total:,} prompts are {too_long}. The first is {first_long} "
                f"Raise the limit{otherwise}."
            )
        if bad and not kept:
            raise DataError(f"No row is usable. {first_bad}")
        if not kept:
            raise DataError("has no rows.", place=self.rows.files[0].name)
        empty = [file.name for file in self.rows.files if not len(file) and not file.footer.rejected]
        if empty:
            warn(f"Files with no rows: {len(empty):,} ({some(empty)}).")
        if bad:
            warn(f"Skipped {bad:,} of {total:,} rows as bad. The first is {first_bad}")
        if long:
            warn(f"Dropped {long:,} of {total:,} prompts as {too_long}. The first is {first_long}")
