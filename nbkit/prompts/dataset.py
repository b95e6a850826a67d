"""Prompts by number, each with the record that it came from."""

import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import Dataset, get_worker_info

from nbkit.errors import DataError, check_choice, check_int
from nbkit.files import StrPath
from nbkit.prompts.padding import Padding
from nbkit.prompts.render import Renderer
from nbkit.prompts.rows import Paths
from nbkit.prompts.source import Chunk, PromptSource
from nbkit.prompts.tally import Tally
from nbkit.prompts.truncate import SIDES


class RLJSONLDataset(Dataset[dict[str, torch.Tensor]]):
    """`ds[i]` is a prompt's input_ids and attention_mask, int64 [max_seq_length].

    Read in order, it tokenises `chunk_size` rows at a time, and the next chunk in the background. Read
    in any other order, it tokenises only the rows asked for. Memory is a few chunks and a byte a row.
    docs/prompts.md describes the arguments.
    """

    _number: int | None  # of the chunk at hand
    _chunk: Chunk | None
    _stream: Iterator[Chunk] | None  # the chunks after it
    _pid: int

    def __init__(
        self,
        paths: Paths,
        tokenizer: Any,
        max_seq_length: int,
        *,
        field: str | None = None,
        padding_side: str = "left",
        overlong: str = "truncate",
        truncation_side: str = "right",
        on_bad_line: str = "error",
        as_chat: bool = False,
        system_prompt: str | None = None,
        chat_template: StrPath | None = None,
        template_options: Mapping[str, Any] | None = None,
        chunk_size: int = 512,  # larger chunks keep enough objects alive to set off full garbage collections
    ) -> None:
        limit = check_int("max_seq_length", max_seq_length)
        check_int("chunk_size", chunk_size)
        check_choice("padding_side", padding_side, ("left", "right"))
        check_choice("overlong", overlong, ("truncate", "drop", "error"))
        check_choice("truncation_side", truncation_side, SIDES)
        check_choice("on_bad_line", on_bad_line, ("error", "skip"))
        renderer = Renderer(
            tokenizer,
            field=field,
            as_chat=as_chat,
            system_prompt=system_prompt,
            chat_template=chat_template,
            template_options=template_options,
        )
        pads = (renderer.tokenizer.pad_id, renderer.tokenizer.eos_id, 0)  # the mask hides any id
        self._padding = Padding(next(pad for pad in pads if pad is not None), padding_side)
        self._source = PromptSource(paths, renderer, limit, overlong, truncation_side, on_bad_line)
        self._tally = Tally(self._source)
        self._chunk_size = self._source.rows.in_chunk(chunk_size)
        self._closed, self._expected = False, 0
        self._forget()

    @property
    def max_seq_length(self) -> int:
        return self._source.limit

    @property
    def pad_token_id(self) -> int:
        """What to pass to `generate`."""
        return self._padding.pad_id

    @property
    def paths(self) -> list[Path]:
        return [Path(file.name) for file in self._source.rows.files]

    @property
    def counts(self) -> dict[str, int]:
        """`dropped` and `bad_lines`; and of the prompts `read` so far, `truncated` and `special_text`."""
        return self._tally.counts()

    def record(self, index: int) -> dict[str, Any]:
        """The row as written, ground truth included."""
        return self._source.record(self._row(index))

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, torch.Tensor]]:
        """A DataLoader asks for a whole batch through this."""
        rows = [self._row(index) for index in indices]
        found = [self._from_chunk(row) for row in rows]
        if missing := [row for row, ids in zip(rows, found, strict=True) if ids is None]:
            chunk = self._tally.add(self._source.chunk(np.array(missing)))
            fresh = (prompt.ids for prompt in chunk.prompts)
            found = [ids or next(fresh) for ids in found]
        ids, mask = self._padding.on_cpu(*self._padding.pack(found), self.max_seq_length)  # type: ignore[arg-type]
        return [
            {"input_ids": torch.from_numpy(row), "attention_mask": torch.from_numpy(seen)}
            for row, seen in zip(ids, mask, strict=True)
        ]

    def close(self) -> None:
        self._closed = True
        self._forget()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_number": None, "_chunk": None, "_stream": None}

    def _row(self, index: int) -> int:
        if self._closed:
            raise ValueError("this dataset is closed")
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"there is no prompt {index}: the dataset has {len(self):,}")
        return operator.index(index) % len(self)

    def _from_chunk(self, row: int) -> Sequence[int] | None:
        """The row's ids, if it is in the chunk at hand or is being read in order."""
        if self._pid != os.getpid() or (self._chunk and self._source.rows.file_of(row).changed()):
            self._forget()
        number, offset = divmod(row, self._chunk_size)
        in_order, self._expected = row == self._expected, row + 1
        if number != self._number and ((in_order and not offset) or len(self) <= self._chunk_size):
            self._load(number)
        return self._chunk.prompts[offset].ids if self._chunk and number == self._number else None

    def _load(self, number: int) -> None:
        stream = self._stream if self._number == number - 1 else None
        self._forget()  # an interrupt below must not leave a dead stream behind
        size, total = self._chunk_size, len(self)
        plan = (np.arange(start, min(start + size, total)) for start in range(number * size, total, size))
        stream = stream or self._source.chunks(plan, background=total > size and not get_worker_info())
        try:
            chunk = next(stream)
        except DataError:  # a bad row must fail alone, so this chunk is read a row at a time
            self._number = number
            return
        self._number, self._chunk = number, chunk
        self._stream = stream if (number + 1) * size < total else None
        self._tally.add(chunk)

    def _forget(self) -> None:
        """Drop the chunk at hand, and with the stream its threads."""
        self._number = self._chunk = self._stream = None
        self._pid = os.getpid()
