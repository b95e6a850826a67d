"""Prompts by number, each with the record that it came from."""

import copy
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import Dataset, get_worker_info

from nbkit.core.errors import DataError, check_choice, check_int
from nbkit.core.files import StrPath
from nbkit.prompts.batch import concatenate
from nbkit.prompts.reader import Chunk, PromptReader
from nbkit.prompts.render import Renderer
from nbkit.prompts.rows import row_numbers
from nbkit.prompts.saving import save
from nbkit.prompts.sources import Paths
from nbkit.prompts.truncate import SIDES


class RLJSONLDataset(Dataset[dict[str, torch.Tensor]]):
    """`ds[i]` is a prompt's input_ids and attention_mask, int64 [max_seq_length].

    Read in order, it tokenises `chunk_size` rows at a time, and the next chunk in the background. Read
    in any other order, it tokenises only the rows asked for. Memory is a few chunks and a byte a row.

    Args:
        paths: A file, a folder, a glob, or a list of those. A file is JSONL, a JSON array, CSV, TSV,
            Parquet or Arrow, and text may be compressed with gzip or zstd. Or the rows themselves, as a
            list of dicts or a datasets.Dataset.
        tokenizer: A hub name, a folder, a tokenizer.json, or a transformers or tokenizers object.
        max_seq_length: The most tokens in a prompt, and the length that `ds[i]` is padded to.
        field: The key that holds the prompt, or a path such as "turns.0". None takes the first of text,
            prompt, messages, conversations, question and problem that a row has. A list of keys joins
            their texts with line breaks, and leaves out an empty one.
        padding_side: "left" or "right". Right padding changes what a model generates.
        overlong: What to do about a longer prompt: "truncate", "drop" or "error". The last two tokenise
            every prompt when a file is first opened, and cache the ids.
        truncation_side: The part that is cut: "right", "left" or "middle". A text keeps its BOS and EOS,
            and a chat its headers, tools and generation prompt.
        on_bad_line: What to do about a row with no usable prompt: "error" or "skip".
        as_chat: Render plain text as a user's turn, for an instruct model.
        system_prompt: Given to chats that have no system turn. It implies `as_chat`.
        chat_template: Jinja text or a file, in place of the tokenizer's template.
        template_options: Passed to the template, such as {"enable_thinking": False}.
        chunk_size: Rows tokenised at a time, or fewer if they come to over 8 MiB.
    """

    _chunk_number: int | None
    _chunk: Chunk | None  # the one at hand
    _later_chunks: Iterator[Chunk] | None
    _pid: int

    def __init__(
        self,
        paths: Paths,
        tokenizer: Any,
        max_seq_length: int,
        *,
        field: str | Sequence[str] | None = None,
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
        self._reader = PromptReader(
            paths,
            renderer,
            limit,
            overlong=overlong,
            truncation_side=truncation_side,
            padding_side=padding_side,
            on_bad_line=on_bad_line,
            chunk_size=chunk_size,
        )
        self._closed = False
        self._next_in_order = 0
        self._forget()

    @property
    def max_seq_length(self) -> int:
        """The most tokens in a prompt."""
        return self._reader.limit

    @property
    def pad_token_id(self) -> int:
        """The tokenizer's pad token, or else its EOS. Pass it to `generate`."""
        return self._reader.padding.pad_id

    @property
    def paths(self) -> list[Path]:
        """The files, in the order of their rows. Rows in memory go by <list> or <Dataset>."""
        return [Path(file.name) for file in self._reader.rows.files]

    @property
    def counts(self) -> dict[str, int]:
        """`dropped` and `bad_lines`; and of the prompts `read` so far, `truncated` and `special_text`."""
        return self._reader.counts()

    def record(self, index: int) -> dict[str, Any]:
        """The row of prompt number `index` as it was written, ground truth included."""
        [record] = self._reader.records(np.array([self._row(index)]))
        return record

    def origin(self, index: int) -> tuple[Path, int]:
        """The file of prompt number `index`, and its row there, from 0.

        Rows that were dropped, skipped or not selected count. Blank lines and a header do not.
        """
        file, ordinal = self._reader.rows.origin(self._row(index))
        return Path(file.name), ordinal

    def select(self, indices: Iterable[int] | Callable[[dict[str, Any]], object]) -> Self:
        """A dataset of some of these prompts, numbered from 0, with the same settings. Nothing is copied.

        `indices` are the prompts' numbers in the order wanted, a bool for each prompt, or a function that
        says of a record whether to keep it.
        """
        self._check_open()
        if callable(indices):
            records = self._reader.all_records("Selecting prompts")
            rows = np.flatnonzero([bool(indices(record)) for record in records])
        else:
            rows = row_numbers(indices, len(self), from_end=True)
        if not rows.size:
            raise ValueError(f"this selects none of the {len(self):,} prompts, and a dataset needs one")
        selected = copy.copy(self)  # which leaves the chunks behind
        selected._reader = self._reader.select(rows)
        selected._next_in_order = 0
        return selected

    def save(self, path: StrPath, layout: str = "trl") -> None:
        """Write the prompts as the model gets them, for a trainer that has a loader of its own.

        Each has its system prompt and is cut to fit. Its answer and its other fields lie beside it.

        Args:
            path: A .jsonl or a .parquet file. It is replaced whole or not at all.
            layout: "trl" has the columns `prompt` and the row's others. "verl" has `prompt`, `data_source`,
                `reward_model` and `extra_info`.
        """
        self._check_open()
        save(self._reader, path, layout)

    def __len__(self) -> int:
        return len(self._reader)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, torch.Tensor]]:
        """A DataLoader asks for a whole batch through this."""
        reader = self._reader
        rows = [self._row(index) for index in indices]
        prompts = [self._from_chunk(row) for row in rows]
        missing = [row for row, ids in zip(rows, prompts, strict=True) if not ids]
        if missing:
            chunk = reader.chunk(np.array(missing))
            reader.tally.add(chunk.rows, chunk.prompts)
            fresh = (prompt.ids for prompt in chunk.prompts)
            prompts = [ids or next(fresh) for ids in prompts]
        tokens, lengths = concatenate(prompts)
        ids, mask = reader.padding.on_cpu(tokens, lengths, reader.limit)
        return [
            {"input_ids": torch.from_numpy(row), "attention_mask": torch.from_numpy(seen)}
            for row, seen in zip(ids, mask, strict=True)
        ]

    def close(self) -> None:
        """End the background threads. The dataset cannot be read afterwards."""
        self._closed = True
        self._forget()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_chunk_number": None, "_chunk": None, "_later_chunks": None}

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("this dataset is closed")

    def _row(self, index: int) -> int:
        self._check_open()
        number, total = operator.index(index), len(self)
        if not -total <= number < total:
            raise IndexError(f"there is no prompt {index}: the dataset has {total:,}")
        return number % total

    def _from_chunk(self, row: int) -> Sequence[int]:
        """The row's ids if it is in the chunk at hand or is being read in order, and else none."""
        reader = self._reader
        forked = self._pid != os.getpid()
        if forked or (self._chunk and reader.rows.file_of(row).changed()):
            self._forget()
        number, offset = divmod(row, reader.chunk_size)
        begins_chunk_in_order = row == self._next_in_order and offset == 0
        self._next_in_order = row + 1
        if number != self._chunk_number and (begins_chunk_in_order or len(self) <= reader.chunk_size):
            self._load(number)
        if self._chunk and number == self._chunk_number:
            return self._chunk.prompts[offset].ids
        return ()

    def _load(self, number: int) -> None:
        size, total = self._reader.chunk_size, len(self)
        chunks = self._later_chunks if self._chunk_number == number - 1 else None
        self._forget()  # an interrupt below must not leave a dead generator behind
        if chunks is None:
            starts = range(number * size, total, size)
            plan = (np.arange(start, min(start + size, total)) for start in starts)
            chunks = self._reader.chunks(plan, background=total > size and not get_worker_info())
        try:
            chunk = next(chunks)
        except DataError:  # a bad row must fail alone, so this chunk is read a row at a time
            self._chunk_number = number
            return
        self._chunk_number, self._chunk = number, chunk
        is_last = (number + 1) * size >= total
        self._later_chunks = None if is_last else chunks
        self._reader.tally.add(chunk.rows, chunk.prompts)

    def _forget(self) -> None:
        """Drop the chunk at hand, and the later ones with their threads."""
        self._chunk_number = self._chunk = self._later_chunks = None
        self._pid = os.getpid()


def reader_of(dataset: RLJSONLDataset) -> PromptReader:
    """For the rest of nbkit. As an attribute of the dataset it would be public for ever."""
    return dataset._reader
