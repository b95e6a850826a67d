"""Prompts by number, each with the record that it came from."""

import copy
import hashlib
import operator
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import Dataset, get_worker_info

from nbkit.core.errors import DataError, check_choice, check_int, some, warn
from nbkit.core.files import StrPath
from nbkit.formats.fields import Field, Location, content_of, name_of
from nbkit.formats.records import BadRow, Record
from nbkit.prompts.index import Paths, Row, Rows
from nbkit.prompts.render import Prompt, Renderer
from nbkit.prompts.save import save
from nbkit.prompts.screen import Screen
from nbkit.prompts.truncate import SIDES, truncate
from nbkit.runtime.loader import check_fingerprint
from nbkit.runtime.prefetch import Prefetcher

OVERLONG = ("truncate", "drop", "error")
_WARNINGS = {  # by the kind of a prompt's note
    "truncated": "were truncated to max_seq_length={limit}",
    "special_text": "spell out a special token such as {note}, which becomes the real one",
    "first_turn": 'are lists of turns, and only the first turn is used (end field= with ".0" to say so)',
    "ignored": "have {note}, which the chat template never reads",
}


@dataclass(slots=True)  # not a tuple, in which a Prefetcher would look for tensors
class Chunk:
    indices: np.ndarray
    prompts: list[Prompt]


class RLJSONLDataset(Dataset[dict[str, torch.Tensor]]):
    """`ds[i]` is a prompt's input_ids and attention_mask, int64 [max_seq_length].

        dataset = RLJSONLDataset("train.jsonl", "Qwen/Qwen3-0.6B", 512, as_chat=True)
        dataset[0]["input_ids"], dataset.record(0)["answer"]

    Read in order, it tokenises `chunk_size` rows at a time, and the next chunk in the background. Read
    in any other order, it tokenises only the rows asked for.

    Args:
        paths: A file, a folder, a glob, or a list of those. A file is JSONL, a JSON array, CSV, TSV,
            Parquet or Arrow, and text may be compressed with gzip or zstd. Of a folder or a glob, files
            such as test.jsonl are left out. Or the rows themselves, as a list of dicts or a datasets.Dataset.
        tokenizer: A hub name, a folder, a tokenizer.json, or a transformers or tokenizers object.
        max_seq_length: The most tokens in a prompt, and the length that `ds[i]` is padded to.
        field: The key that holds the prompt, or a path such as "turns.0". None takes the first of text,
            prompt, messages, conversations, question, problem and instruction that a row has. A list of
            keys joins their texts with line breaks, and leaves out an empty one.
        padding_side: "left" or "right". Right padding changes what a model generates.
        overlong: What to do about a longer prompt: "truncate", "drop" or "error". None drops it if it has
            an answer and truncates it if not, and is an error if that drops over a tenth of the rows.
        truncation_side: The part that is cut: "right", "left" or "middle". Giving one chooses truncation,
            and None is the right. A text keeps its BOS and EOS, and a chat its headers, tools and
            generation prompt.
        on_bad_line: What to do about a row with no usable prompt: "error" or "skip".
        as_chat: Render plain text as a user's turn, for an instruct model.
        system_prompt: Given to chats that have no system turn. It implies `as_chat`.
        chat_template: Jinja text or a file, in place of the tokenizer's template.
        template_options: Passed to the template, such as {"enable_thinking": False}.
        chunk_size: Rows tokenised at a time, or fewer if they come to over 8 MiB.

    Attributes:
        pad_token_id: The tokenizer's pad token, or else its EOS. Pass it to `generate`.
        paths: The files, in the order of their rows. Rows in memory go by <list> or <Dataset>.
    """

    def __init__(
        self,
        paths: Paths | Rows,
        tokenizer: Any,
        max_seq_length: int,
        *,
        field: Field = None,
        padding_side: str = "left",
        overlong: str | None = None,
        truncation_side: str | None = None,
        on_bad_line: str = "error",
        as_chat: bool = False,
        system_prompt: str | None = None,
        chat_template: StrPath | None = None,
        template_options: Mapping[str, Any] | None = None,
        chunk_size: int = 512,  # larger chunks keep enough objects alive to set off full garbage collections
    ) -> None:
        self._limit = check_int("max_seq_length", max_seq_length)
        self._padding_side = check_choice("padding_side", padding_side, ("left", "right"))
        self._overlong = choose_overlong(overlong, truncation_side)
        self._side = truncation_side or "right"
        check_choice("on_bad_line", on_bad_line, ("error", "skip"))
        check_int("chunk_size", chunk_size)
        self._renderer = Renderer(
            tokenizer,
            field=field,
            as_chat=as_chat,
            system_prompt=system_prompt,
            chat_template=chat_template,
            template_options=template_options,
        )
        rows = paths if isinstance(paths, Rows) else Rows(paths)
        self._chunk_size = rows.chunk_size(chunk_size)
        screen = Screen(rows, self._renderer, self._limit, self._overlong, on_bad_line)
        self._left_out = {"dropped": len(screen.long), "bad_lines": len(screen.bad)}
        if screen.long or screen.bad:
            rows = rows.select(np.delete(np.arange(len(rows)), screen.long + screen.bad))
        self._selection: np.ndarray | None = None  # what `select` chose among the rows that were kept
        self._closed = False
        self._begin(rows)

    @property
    def max_seq_length(self) -> int:
        return self._limit

    @property
    def pad_token_id(self) -> int:
        tokenizer = self._renderer.tokenizer
        return next(pad for pad in (tokenizer.pad_id, tokenizer.eos_id, 0) if pad is not None)

    @property
    def paths(self) -> list[Path]:
        return [Path(file.name) for file in self._rows.files]

    @property
    def counts(self) -> dict[str, int]:
        """`dropped` and `bad_lines`; and of the prompts `read` so far, `truncated` and `special_text`."""
        return {kind: self._count(kind) for kind in ("read", "truncated", "special_text")} | self._left_out

    def record(self, index: int) -> Record:
        """The row of prompt number `index` as it was written, ground truth included."""
        return self._record(self._rows[self._checked(index)])

    def origin(self, index: int) -> tuple[Path, int]:
        """The file of prompt number `index`, and its row there, from 0.

        Rows that were dropped, skipped or not selected count. Blank lines and a header do not.
        """
        row = self._rows[self._checked(index)]
        return Path(row.file.name), row.ordinal

    def select(self, indices: Iterable[int] | Callable[[Record], object]) -> Self:
        """A dataset of some of these prompts, numbered from 0, with the same settings. Nothing is copied.

            hard = dataset.select(lambda record: record["level"] > 2)

        `indices` are the prompts' numbers in the order wanted, a bool for each prompt, or a function that
        says of a record whether to keep it.
        """
        self._check_open()
        if callable(indices):
            records = map(self._record, self._rows.each("Selecting prompts"))
            indices = [bool(indices(record)) for record in records]
        chosen = prompt_numbers(indices, len(self), selecting=True)
        if not chosen.size:
            raise ValueError(f"this selects none of the {len(self):,} prompts, and a dataset needs one")
        selected = copy.copy(self)
        selected._selection = chosen if self._selection is None else self._selection[chosen]
        selected._begin(self._rows.select(chosen))
        return selected

    def save(self, path: StrPath, layout: str = "trl") -> None:
        """Write the prompts as the model gets them, for a trainer that has a loader of its own.

            dataset.save("train.parquet", layout="verl")

        Each has its system prompt and is cut to fit. Its answer, its other fields and its `index` in this
        dataset lie beside it.

        Args:
            path: A .jsonl or a .parquet file. It is replaced whole or not at all.
            layout: "trl" has the columns `prompt`, `index` and the row's others. "verl" has `prompt`,
                `data_source`, `reward_model` and `extra_info`.
        """
        self._check_open()
        save(self, path, layout)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, torch.Tensor]]:
        """A DataLoader asks for a whole batch through this."""
        wanted = [self._checked(index) for index in indices]
        found = {index: prompt for index in wanted if (prompt := self._in_order(index))}
        missing = [index for index in wanted if index not in found]
        if missing:
            chunk = self._chunk(np.array(missing))
            self._tally(chunk)
            found |= zip(missing, chunk.prompts, strict=True)
        return [self._padded(found[index].ids) for index in wanted]

    def close(self) -> None:
        """End the background threads. The dataset cannot be read afterwards."""
        self._closed = True
        self._ahead = _ReadAhead()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_ahead": _ReadAhead()}

    def _begin(self, rows: Rows) -> None:
        self._rows, self._ahead = rows, _ReadAhead()
        # A flag for each prompt and kind of note, so that a prompt counts once however often it is read.
        self._flags: dict[str, np.ndarray] = defaultdict(partial(np.zeros, len(rows), bool))

    def _has_every_row(self) -> bool:
        """Whether it is as it was opened, though perhaps through a selection."""
        kept = sum(map(len, self._rows.files)) - sum(self._left_out.values())
        return self._selection is None or np.array_equal(self._selection, np.arange(kept))

    def _chunk(self, indices: np.ndarray) -> Chunk:
        return self._encode(self._render(indices))

    def _chunks(self, plan: Iterable[np.ndarray], background: bool) -> Iterator[Chunk]:
        """In the background, one thread parses and renders a chunk while another waits for the tokenizer."""
        with (
            Prefetcher(map(self._render, plan), int(background), "cpu") as rendered,
            Prefetcher(map(self._encode, rendered), int(background), "cpu") as encoded,
        ):
            yield from encoded

    def _render(self, indices: np.ndarray) -> Chunk:
        prompts = []
        for row in self._rows.read(indices):
            try:
                prompt = self._renderer.read(row, self._limit)
                prompt.text = self._renderer.render(prompt.content)
            except BadRow as fault:
                raise fault.at(row.place) from None
            prompts.append(prompt)
        return Chunk(indices, prompts)

    def _encode(self, chunk: Chunk) -> Chunk:
        self._renderer.encode(chunk.prompts, len(self))
        for at, prompt in enumerate(chunk.prompts):
            if not 0 < len(prompt.ids) <= self._limit:
                chunk.prompts[at] = self._fitted(prompt, chunk.indices[at])
        return chunk

    def _fitted(self, prompt: Prompt, index: int) -> Prompt:
        if not len(prompt.ids):
            raise DataError(
                "the tokenizer makes no tokens of it. Remove the row.", place=self._rows[index].place
            )
        cut = truncate(prompt, self._limit, self._side, self._renderer)
        if cut is None:
            raise DataError(
                f"its special tokens, headers and tools alone take more than max_seq_length={self._limit}. "
                'Raise that, or set overlong="drop".',
                place=self._rows[index].place,
            )
        cut.prompt.notes["truncated"] = ""
        return cut.prompt

    def _padded(self, ids: np.ndarray) -> dict[str, torch.Tensor]:
        padded, mask = np.full(self._limit, self.pad_token_id, np.int64), np.zeros(self._limit, np.int64)
        span = slice(-len(ids), None) if self._padding_side == "left" else slice(len(ids))
        padded[span], mask[span] = ids, 1
        return {"input_ids": torch.from_numpy(padded), "attention_mask": torch.from_numpy(mask)}

    def _in_order(self, index: int) -> Prompt | None:
        """The prompt, if it is the next of a reading in order. One begins at the start of a chunk."""
        ahead, self._ahead = self._ahead, _ReadAhead(index + 1)  # so an error leaves no dead generator
        if (index, os.getpid()) != (ahead.index, ahead.pid):
            return None
        if ahead.prompts is None and index % self._chunk_size == 0:
            # Of a copy, or the threads would keep alive the dataset whose end stops them.
            ahead.prompts = copy.copy(self)._prompts_from(index)
        if ahead.prompts is None or self._rows.files[self._rows.owners(index)].has_changed():
            return None
        try:
            prompt = next(ahead.prompts)
        except DataError:  # a bad row must fail alone, so this chunk is read a row at a time
            return None
        self._ahead.prompts = ahead.prompts if index + 1 < len(self) else None
        return prompt

    def _prompts_from(self, start: int) -> Iterator[Prompt]:
        size, total = self._chunk_size, len(self)
        plan = (np.arange(first, min(first + size, total)) for first in range(start, total, size))
        for chunk in self._chunks(plan, background=total > size and not get_worker_info()):
            self._tally(chunk)
            yield from chunk.prompts

    def _tally(self, chunk: Chunk) -> None:
        """Count the chunk as read, and warn of each kind of note the first time that one is met."""
        self._flags["read"][chunk.indices] = True
        firsts: dict[str, tuple[int, str]] = {}
        for index, prompt in zip(chunk.indices.tolist(), chunk.prompts, strict=True):
            for kind, note in prompt.notes.items():
                if kind not in self._flags:
                    firsts[kind] = index, note
                self._flags[kind][index] = True
        for kind, (index, note) in firsts.items():
            read, what = self._count("read"), _WARNINGS[kind].format(limit=self._limit, note=note)
            among = f"{read:,} prompts" if read == len(self) else f"the {read:,} prompts read so far"
            warn(f"{self._count(kind):,} of {among} {what}. One is at {self._rows[index].place}.")

    def _count(self, kind: str) -> int:
        return int(np.count_nonzero(self._flags.get(kind, False)))

    def _fingerprint(self) -> dict[str, Any]:
        """All that decides the prompts. Saved states hold these keys and recipes, so they must not change."""
        # Where the default drops nothing, it gives what truncation gives.
        overlong = self._overlong or (None if self._left_out["dropped"] else "truncate")
        selection = self._selection
        return self._renderer.settings() | {
            "the data": _digest("".join(file.digest for file in self._rows.files).encode()),
            "the number of prompts": len(self),
            "the selection": None if selection is None else _digest(selection.astype("<i8").tobytes()),
            "the tokenizer": self._renderer.tokenizer.fingerprint,
            "max_seq_length": self._limit,
            "overlong": overlong,
            "truncation_side": self._side,
            "padding_side": self._padding_side,
        }

    def _check_fingerprint(self, fingerprint: Mapping[str, Any]) -> None:
        """Refuse a loader's state if it was of other prompts, and say which argument gives those."""
        now = self._fingerprint()
        saved = {name: fingerprint.get(name) for name in now}
        if saved["field"] is None and now["field"] == self._usual_field():
            saved["field"] = now["field"]  # naming it only settles that the fields beside it are not needed
        if saved["the data"] != now["the data"] and self._rows.held_out:
            raise DataError(
                f"This state is of other data. If its run drew on {some(self._rows.held_out)} too, then it "
                "trained on held-out data. To go on all the same, give paths= as a sorted list of every file."
            )
        if self._overlong is None and saved["overlong"] in OVERLONG and saved["overlong"] != now["overlong"]:
            side = saved["truncation_side"]
            and_side = "" if side == self._side else f' and truncation_side="{side}"'
            raise DataError(
                "This state's run treated overlong prompts in another way than this dataset does. To go on "
                f'with it, give the dataset overlong="{saved["overlong"]}"{and_side}.'
            )
        check_fingerprint(saved, now)

    def _usual_field(self) -> str | None:
        row, used = self._rows[0], list[Location]()
        try:
            content_of(row.record(), None, row.file.unit, used)
        except BadRow:
            return None
        return name_of(used[0])

    def _record(self, row: Row) -> Record:
        try:
            return row.record()
        except BadRow as fault:
            raise fault.at(row.place) from None

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("this dataset is closed")

    def _checked(self, index: int) -> int:
        self._check_open()
        number, total = operator.index(index), len(self)
        if not -total <= number < total:
            raise IndexError(f"there is no prompt {index}: the dataset has {total:,}")
        return number % total


class _ReadAhead:
    """The index that a reading in order comes to next. Dropping it ends the threads of its prompts."""

    def __init__(self, index: int = 0) -> None:
        self.index, self.pid = index, os.getpid()
        self.prompts: Iterator[Prompt] | None = None


def choose_overlong(overlong: str | None, truncation_side: str | None) -> str | None:
    """What the two arguments come to: to give a side is to choose truncation."""
    if truncation_side is not None:
        check_choice("truncation_side", truncation_side, SIDES)
    if overlong is not None:
        return check_choice("overlong", overlong, OVERLONG)
    return None if truncation_side is None else "truncate"


def prompt_numbers(indices: Any, total: int, *, selecting: bool = False) -> np.ndarray:
    """The prompts that a user names: numbers in a list, a set, an array or a tensor, or a bool for each.

    A column, as `nonzero` gives, counts as a list. In `selecting`, a negative number counts from the end.
    """
    given = indices.tolist() if hasattr(indices, "tolist") else indices  # a tensor may be on any device
    if isinstance(given, str) or not isinstance(given, Iterable):
        given = [given]
    items = [item.tolist() if hasattr(item, "tolist") else item for item in given]
    values = np.array(sorted(items) if isinstance(given, Set) else items, object)
    kinds = set(map(type, values.flat))
    if sum(size > 1 for size in values.shape) > 1 or not (kinds <= {int} or kinds == {bool}):
        raise ValueError(f"indices must be whole numbers, or a bool for each prompt, not {indices!r:.80}")
    values = values.ravel()
    if bool in kinds:
        if len(values) != total:
            raise ValueError(
                f"a mask needs a bool for each of the dataset's {total:,} prompts, and this has "
                f'{len(values):,} values. With a mask over a batch, give batch["index"][mask].'
            )
        return np.flatnonzero(values)
    # A batch's indices repeat, so a few to exclude may well be zeros and ones.
    if len(values) > 2 and (selecting or len(values) >= total > 2) and set(values) <= {0, 1}:
        raise ValueError(
            f"these {len(values):,} zeros and ones would name only the first two prompts. If they are a "
            "mask, make them bools, as with .astype(bool)."
        )
    outside = values[(values < (-total if selecting else 0)) | (values >= total)]
    if outside.size:
        raise IndexError(f"there is no prompt {outside[0]}: the dataset has {total:,}")
    return values.astype(np.int64) % total


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
