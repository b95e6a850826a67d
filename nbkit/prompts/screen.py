"""Which rows a dataset leaves out, as bad or as too long.

This is settled on opening, so that no later step has to skip a row. That is what lets every rank agree on
the batches without a word.
"""

import contextlib
import gzip
import hashlib
import json
import zlib
from typing import Any

import numpy as np

from nbkit.core.errors import DataError, warn
from nbkit.core.files import cache_path, writing
from nbkit.formats.chat import Chat
from nbkit.formats.records import BadRow
from nbkit.prompts.index import Row, Rows
from nbkit.prompts.render import Prompt, Renderer, read_prompt

MOST_DROPPED = 0.1  # of the rows, unless `overlong` was chosen
_CACHED_BYTES = 4 << 20  # less is quicker to screen again than a tokenizer is to identify
_CHECKED_BYTES = 64 << 20  # up to here every row is parsed, so a bad one shows now and not hours into a run


class Screen:
    """`bad` and `long` are the indices of the rows to leave out. What cannot be left out is an error."""

    def __init__(
        self, rows: Rows, renderer: Renderer, limit: int, overlong: str | None, on_bad_line: str
    ) -> None:
        self._rows, self._renderer, self._limit, self._overlong = rows, renderer, limit, overlong
        self._skips = on_bad_line == "skip"
        # A token takes at least a byte, but for one that some tokenizers put before a text.
        self._room = limit - len(renderer.before) - len(renderer.after) - 1
        self._found: dict[str, Any] = {
            "bad": [],
            "long": [],
            "first bad": "",
            "first long": "",
            "chats": False,
        }
        if rows.size < _CACHED_BYTES:
            self._go_over_rows()
        else:
            self._recall_or_go_over_rows()
        self.bad, self.long = self._found["bad"], self._found["long"]
        self._report()

    def _recall_or_go_over_rows(self) -> None:
        rows, renderer = self._rows, self._renderer
        data = [(file.name, file.stamp, file.digest) for file in rows.files]
        selection = rows.selection is not None and hashlib.sha256(rows.selection.tobytes()).hexdigest()
        settings = renderer.settings(), renderer.tokenizer.checksum, self._limit, self._overlong, self._skips
        path = cache_path("screens", [], 1, data, selection, settings)
        try:
            self._found = json.loads(gzip.decompress(path.read_bytes()))  # gzip has a checksum
        except (OSError, EOFError, zlib.error):
            self._go_over_rows()
            with contextlib.suppress(OSError), writing(path) as file:  # indexing has warned of the cache
                file.write(gzip.compress(json.dumps(self._found).encode(), 1))

    def _go_over_rows(self) -> None:
        rows, renderer = self._rows, self._renderer
        checks_all = self._skips or renderer.chat_arguments or rows.size <= _CHECKED_BYTES
        if not checks_all:  # a wrong field or a half-written last line shows now, at any size
            starts = np.cumsum([0, *filter(None, rows.sizes())])
            ends = np.union1d(starts[:-1], starts[1:] - 1)
            self._judge(list(zip(ends.tolist(), rows.read(ends), strict=True)))
            self._found["long"].clear()
            if self._overlong == "truncate":
                return
        for indices in rows.chunks("Checking prompts"):
            chunk = zip(indices.tolist(), rows.read(indices), strict=True)
            self._judge([(index, row) for index, row in chunk if checks_all or self._may_be_long(row)])

    def _may_be_long(self, row: Row) -> bool:
        """Only a list can be a chat, to which a template may add any amount."""
        return len(row.data) > self._room or b"[" in row.data or self._renderer.as_chat

    def _judge(self, chunk: list[tuple[int, Row]]) -> None:
        renderer, to_measure = self._renderer, []
        for index, row in chunk:
            try:
                prompt = read_prompt(row.record(), renderer.field, row.file.unit)
                if not renderer.as_chat and self._surely_fits(prompt.content):
                    continue
                if self._needs_measuring(renderer.prepare(prompt, row, self._limit)):
                    to_measure.append((index, row, prompt))
            except BadRow as fault:
                if not (self._skips and fault.can_skip):
                    raise fault.at(row.place) from None
                self._leave_out("bad", index, f"{row.place}: {fault}")
        renderer.encode([prompt for _, _, prompt in to_measure])
        for index, row, prompt in to_measure:
            if len(prompt.ids) > self._limit or "truncated" in prompt.notes:
                over = "over " if "truncated" in prompt.notes else ""  # only its two ends were tokenised
                self._leave_out("long", index, f"{row.place}: it has {over}{len(prompt.ids):,} tokens.")

    def _needs_measuring(self, prompt: Prompt) -> bool:
        """Whether its fate hangs on its tokens. This renders it if so, or to hear a template's refusal."""
        content = prompt.content
        may_go = prompt.has_answer if self._overlong is None else self._overlong != "truncate"
        is_first_chat = isinstance(content, Chat) and not self._found["chats"]  # there may be no template
        self._found["chats"] |= is_first_chat
        if may_go or self._skips or is_first_chat:
            prompt.text = self._renderer.render(content)
        return may_go and not self._surely_fits(prompt.text)

    def _surely_fits(self, text: str | Chat) -> bool:
        return isinstance(text, str) and len(text) <= self._room and text.isascii()

    def _leave_out(self, kind: str, index: int, why: str) -> None:
        if not self._found[kind]:
            self._found[f"first {kind}"] = why
        self._found[kind].append(index)

    def _report(self) -> None:
        bad, long, total = len(self.bad), len(self.long), len(self._rows)
        first_bad, first_long = self._found["first bad"], self._found["first long"]
        too_long = f"longer than max_seq_length={self._limit}"
        if bad == total:
            raise DataError(f"No row is usable. {first_bad}")
        if self._renderer.chat_arguments and not self._found["chats"]:
            raise ValueError(
                f"{self._renderer.chat_arguments} would have no effect, as no prompt is a chat. "
                "Set as_chat=True to render plain text as a user's turn."
            )
        if self._overlong is None and long > MOST_DROPPED * (total - bad):
            raise DataError(
                f"{long:,} of {total:,} prompts are {too_long} and have an answer, which a cut prompt would "
                f'no longer lead to. The first is {first_long} Raise the limit, or set overlong="drop" to '
                'leave them out, or overlong="truncate" to cut them.'
            )
        if long and (self._overlong == "error" or bad + long == total):
            otherwise = ', or set overlong="truncate" or "drop"' if bad + long < total else ""
            raise DataError(
                f"{long:,} of {total:,} prompts are {too_long}. The first is {first_long} "
                f"Raise the limit{otherwise}."
            )
        if bad:
            warn(f"Skipped {bad:,} of {total:,} rows as bad. The first is {first_bad}")
        if long:
            warn(f"Dropped {long:,} of {total:,} prompts as {too_long}. The first is {first_long}")
