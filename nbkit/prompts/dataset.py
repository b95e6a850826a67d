"""Prompts by number, each with the record that it came from.

Every row is checked on opening, so that none stops a run hours in and no later step has to skip one. That
is what lets every rank agree on the batches without a word.
"""

import contextlib
import copy
import hashlib
import json
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import Dataset

from nbkit.core.errors import DataError, check_choice, check_int, some, warn
from nbkit.core.files import StrPath, cache_path, write_text
from nbkit.formats.chat import Chat
from nbkit.formats.fields import FIELDS, Field, plain_prompt
from nbkit.formats.records import BadRow, Record
from nbkit.formats.text import fold
from nbkit.prompts.index import Paths, Rows
from nbkit.prompts.render import SIDES, Prompt, Renderer
from nbkit.prompts.save import save
from nbkit.runtime.loader import differences

OVERLONG = ("truncate", "drop", "error")
_MOST_DROPPED = 0.1  # of the rows, unless `overlong` was chosen
_CACHED_BYTES = 4 << 20  # less is quicker to check again than a tokenizer is to identify
_WARNINGS = {  # by the attribute of a prompt that calls for one
    "truncated": "were truncated to max_seq_length={limit}",
    "special_text": "spell out a special token such as {value}, which becomes the real one",
    "first_turn": 'are lists of turns, and only the first turn is used (end field= with ".0" to say so)',
}
_TO_GO_ON = {  # with the state of a release that had other defaults, by the first thing that differs
    "the data": " If its run drew on held-out files such as test.jsonl, give paths= as a sorted list of all.",
    "overlong": " It had overlong={overlong!r} and truncation_side={truncation_side!r}.",
    "the number of prompts": ' If it kept chats that are now skipped, set on_bad_line="keep" to go on.',
}


@dataclass(slots=True)  # not a tuple, in which a Prefetcher would look for tensors
class Chunk:
    indices: np.ndarray
    prompts: list[Prompt]


class RLJSONLDataset(Dataset[dict[str, torch.Tensor]]):
    """`ds[i]` is a prompt's input_ids and attention_mask, int64 [max_seq_length].

        dataset = RLJSONLDataset("train.jsonl", "Qwen/Qwen3-0.6B", 512, as_chat=True)
        dataset[0]["input_ids"], dataset.record(0)["answer"]

    Read in order, it tokenises `chunk_size` rows at a time, and in any other order only those asked for.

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
        on_bad_line: What to do about a row with no usable prompt: "error" or "skip". "keep" skips too, but
            keeps a chat whose last question is empty, or whose tools or options the template never reads.
        as_chat: Render plain text as a user's turn, for an instruct model.
        system_prompt: Given to chats that have no system turn. It implies `as_chat`.
        chat_template: Jinja text or a file, in place of the tokenizer's template.
        template_options: Passed to the template, such as {"enable_thinking": False}. With
            "continue_final_message", every closing assistant turn is a prefill (True) or an answer (False).
        chunk_size: Rows tokenised at a time, or fewer if they come to over 8 MiB.
    """

    _at_hand: dict[int, Prompt]  # the chunk that is being read in order
    _next_index: int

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
        self._on_bad_line = check_choice("on_bad_line", on_bad_line, ("error", "skip", "keep"))
        self._renderer = Renderer(
            tokenizer,
            field=field,
            as_chat=as_chat,
            system_prompt=system_prompt,
            chat_template=chat_template,
            template_options=template_options,
            on_bad_line=on_bad_line,
        )
        self._rows = paths if isinstance(paths, Rows) else Rows(paths)
        self._chunk_size = self._rows.chunk_size(check_int("chunk_size", chunk_size))
        self._selection: np.ndarray | None = None  # what `select` chose among the rows that were kept
        bad, long = self._left_out()
        self._counts = {"dropped": len(long), "bad_lines": len(bad)}
        kept = np.delete(np.arange(len(self)), bad + long) if bad or long else None
        self._begin(self._rows if kept is None else self._rows.select(kept))

    @property
    def max_seq_length(self) -> int:
        """The most tokens in a prompt."""
        return self._limit

    @property
    def pad_token_id(self) -> int:
        """The tokenizer's pad token, or else its EOS. Pass it to `generate`."""
        tokenizer = self._renderer.tokenizer
        return next(pad for pad in (tokenizer.pad_id, tokenizer.eos_id, 0) if pad is not None)

    @property
    def paths(self) -> list[Path]:
        """The files, in the order of their rows. Rows in memory go by <list> or <Dataset>."""
        return [Path(file.name) for file in self._rows.files]

    @property
    def counts(self) -> dict[str, int]:
        """`dropped` and `bad_lines`; and of the prompts `read` so far, `truncated` and `special_text`."""
        so_far = {kind: int(self._flags[kind].sum()) for kind in ("read", "truncated", "special_text")}
        return so_far | self._counts

    def record(self, index: int) -> Record:
        """The row of prompt number `index` as it was written, ground truth included."""
        return self._rows[self._checked(index)].record()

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
        if callable(indices):
            indices = [bool(indices(row.record())) for row in self._rows.each("Selecting prompts")]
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
        save(self, path, layout)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, torch.Tensor]]:
        """A DataLoader asks for a whole batch through this."""
        wanted = [self._checked(index) for index in indices]
        start = wanted[0]
        if start == self._next_index and start not in self._at_hand and start % self._chunk_size == 0:
            self._at_hand = self._prompts(range(start, min(start + self._chunk_size, len(self))))
        self._next_index = wanted[-1] + 1
        others = self._prompts([index for index in wanted if index not in self._at_hand])
        rows = [(others.get(index) or self._at_hand[index]).ids for index in wanted]
        padded = zip(*self._padded(rows, self._limit), strict=True)
        return [{"input_ids": ids, "attention_mask": mask} for ids, mask in padded]

    def close(self) -> None:
        """Let go of the chunk at hand. A dataset holds no file or thread open."""
        self._at_hand = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _left_out(self) -> tuple[list[int], list[int]]:
        """The rows that are bad and those that are too long, which a warning counts or an error refuses."""
        rows, renderer, path = self._rows, self._renderer, None
        if rows.size >= _CACHED_BYTES and rows.selection is None:
            data = [(file.name, file.stamp, file.digest) for file in rows.files]
            policy = self._limit, self._overlong, self._on_bad_line
            path = cache_path("screens", [], data, renderer.settings(), renderer.tokenizer.checksum, policy)
        if path and path.exists():
            bad, long = json.loads(path.read_bytes())
        else:
            bad, long = self._screen()
            with contextlib.suppress(OSError):  # it is only a cache
                if path:
                    write_text(path, json.dumps([bad, long]))
        if long:
            share = f"{len(long):,} of {len(rows):,} prompts"
            why = f"longer than max_seq_length={self._limit}. The first is {self._fault(long[0])}"
            if remedy := refusal(len(long), len(rows) - len(bad), self._overlong):
                raise DataError(f"{share} are {why} {remedy}")
            warn(f"Dropped {share} as {why}")
        if bad:
            warn(f"Skipped {len(bad):,} of {len(rows):,} rows as bad. The first is {self._fault(bad[0])}")
        return bad, long

    def _screen(self) -> tuple[list[int], list[int]]:
        """Read every row, and tokenise only those whose length could leave them out."""
        rows, renderer, has_chats = self._rows, self._renderer, self._renderer.as_chat
        room, bad, long = self._limit - renderer.frame_size, list[int](), list[int]()
        for indices in rows.chunks("Checking prompts"):
            doubtful = {}
            for index, row in zip(indices.tolist(), rows.read(indices), strict=True):
                try:
                    text = not has_chats and plain_prompt(row.record(), renderer.field)
                    if text and _most_tokens(text) <= room:
                        continue
                    prompt = renderer.read(row)
                except BadRow as fault:
                    if self._on_bad_line == "error" or not fault.can_skip:
                        raise fault.at(row.place) from None
                    bad.append(index)
                    continue
                has_chats = has_chats or isinstance(prompt.content, Chat)
                if _most_tokens(prompt.text) <= room:
                    continue
                if not is_cut(prompt.has_answer, self._overlong):
                    doubtful[index] = prompt
                elif isinstance(prompt.content, Chat) and prompt.content.tools:  # these cannot be cut
                    self._encode(Chunk(np.array([index]), [prompt]))
            renderer.encode(list(doubtful.values()), len(doubtful) * len(rows) // len(indices))
            long += [index for index, prompt in doubtful.items() if len(prompt.ids) > self._limit]
        if len(bad) == len(rows):
            raise DataError(f"No row is usable. {self._fault(0)}")
        if renderer.chat_arguments and not has_chats:
            raise ValueError(
                f"{renderer.chat_arguments} would have no effect, as no prompt is a chat. "
                "Set as_chat=True to render plain text as a user's turn."
            )
        return bad, long

    def _fault(self, index: int) -> str:
        """Where a row that is left out lies, and why it is."""
        row = self._rows[index]
        try:
            prompt = self._renderer.read(row)
        except BadRow as fault:
            return f"{row.place}: {fault}"
        self._renderer.encode([prompt])
        return f"{row.place}: it has {len(prompt.ids):,} tokens."

    def _begin(self, rows: Rows) -> None:
        self._rows, self._next_index, self._at_hand = rows, 0, {}
        # A flag for each prompt, so that it counts once however often it is read.
        self._flags = {kind: np.zeros(len(rows), bool) for kind in ("read", *_WARNINGS)}
        self._warned: set[str] = set()

    def _has_every_row(self) -> bool:
        """Whether it is as it was opened, though perhaps through a selection."""
        kept = sum(file.count for file in self._rows.files) - sum(self._counts.values())
        return self._selection is None or np.array_equal(self._selection, np.arange(kept))

    def _prompts(self, indices: Sequence[int]) -> dict[int, Prompt]:
        if not indices:
            return {}
        chunk = self._encode(self._render(np.array(indices)))
        self._tally(chunk)
        return dict(zip(indices, chunk.prompts, strict=True))

    def _render(self, indices: np.ndarray) -> Chunk:
        return Chunk(indices, list(map(self._renderer.read, self._rows.read(indices))))

    def _encode(self, chunk: Chunk) -> Chunk:
        self._renderer.encode(chunk.prompts, len(self))
        for at, prompt in enumerate(chunk.prompts):
            if not 0 < len(prompt.ids) <= self._limit:
                cut = self._renderer.truncate(prompt, self._limit, self._side) if len(prompt.ids) else None
                if cut is None:
                    raise DataError(
                        "it has no tokens, or its special tokens, headers and tools alone take more than "
                        f'max_seq_length={self._limit}. Raise that, or set overlong="drop".',
                        place=self._rows[chunk.indices[at]].place,
                    )
                chunk.prompts[at] = cut
        return chunk

    def _padded(self, rows: Sequence[np.ndarray], width: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The ids and the mask. That comes from the lengths, as the pad token may also end a turn."""
        ids, mask = np.empty((2, len(rows), width), np.int64)
        ids.fill(self.pad_token_id)
        mask.fill(0)
        for number, row in enumerate(rows):
            span = slice(-len(row), None) if self._padding_side == "left" else slice(len(row))
            ids[number, span], mask[number, span] = row, 1
        return torch.from_numpy(ids), torch.from_numpy(mask)

    def _tally(self, chunk: Chunk) -> None:
        """Count the chunk as read, and give each warning the first time that it is called for."""
        self._flags["read"][chunk.indices] = True
        for kind, warning in _WARNINGS.items():
            values = list(map(operator.attrgetter(kind), chunk.prompts))
            if not any(values):
                continue
            marked = chunk.indices[list(map(bool, values))]
            self._flags[kind][marked] = True
            if kind not in self._warned:
                self._warned.add(kind)
                count, read = self._flags[kind].sum(), self._flags["read"].sum()
                among = f"{read:,} prompts" if read == len(self) else f"the {read:,} prompts read so far"
                what = warning.format(limit=self._limit, value=next(filter(None, values)))
                warn(f"{count:,} of {among} {what}. One is at {self._rows[marked[0]].place}.")

    def _fingerprint(self) -> dict[str, Any]:
        """All that decides the prompts. Saved states hold these keys and recipes, so they must not change."""
        # Where the default drops nothing, it gives what truncation gives.
        overlong = self._overlong or (None if self._counts["dropped"] else "truncate")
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
        keys = set(map(fold, self.record(0)))
        if saved["field"] is None and [fold(now["field"])] == [name for name in FIELDS if name in keys][:1]:
            saved["field"] = now["field"]  # it is the one that was read, named to settle that it is enough
        if changes := differences(saved, now):
            remedies = [remedy.format_map(saved) for name, remedy in _TO_GO_ON.items() if name in changes]
            raise DataError(
                f"This state was saved with other data or settings: {some(changes.values())}. Make the "
                f"dataset as it was made then, or start without the state.{''.join(remedies[:1])}"
            )

    def _checked(self, index: int) -> int:
        number, total = operator.index(index), len(self)
        if not -total <= number < total:
            raise IndexError(f"there is no prompt {index}: the dataset has {total:,}")
        return number % total


def choose_overlong(overlong: str | None, truncation_side: str | None) -> str | None:
    """What the two arguments come to: to give a side is to choose truncation."""
    if truncation_side is not None:
        check_choice("truncation_side", truncation_side, SIDES)
    if overlong is not None:
        return check_choice("overlong", overlong, OVERLONG)
    return None if truncation_side is None else "truncate"


def is_cut(has_answer: bool, overlong: str | None) -> bool:
    """Whether a prompt that is too long is truncated. A cut question no longer leads to its answer."""
    return overlong == "truncate" or (overlong is None and not has_answer)


def refusal(long: int, total: int, overlong: str | None) -> str:
    """If `long` of `total` prompts cannot be left out, what to do about it."""
    if overlong is None and long > _MOST_DROPPED * total:
        return (
            "They have answers, which a cut prompt would no longer lead to. Raise the limit, or set "
            'overlong="drop" to leave them out, or overlong="truncate" to cut them.'
        )
    is_refused = long and (overlong == "error" or long == total)
    return "Raise the limit, or choose another overlong=." if is_refused else ""


def prompt_numbers(indices: Any, total: int, *, selecting: bool = False) -> np.ndarray:
    """The prompts that a user names: numbers in a list, a set, an array or a tensor, or a bool for each.

    A column, as `nonzero` gives, counts as a list. In `selecting`, a negative number counts from the end.
    """
    given = indices.tolist() if hasattr(indices, "tolist") else indices  # a tensor may be on any device
    items = (sorted(given) if isinstance(given, set) else given) if isinstance(given, Iterable) else [given]
    values = np.array([item.tolist() if hasattr(item, "tolist") else item for item in items])
    if values.size and (values.dtype.kind not in "bi" or values.size != max(values.shape)):
        raise ValueError(f"indices must be whole numbers, or a bool for each prompt, not {indices!r:.80}")
    values = values.ravel()
    if values.dtype == bool:
        if len(values) != total:
            raise ValueError(
                f"a mask needs a bool for each of the dataset's {total:,} prompts, and this has "
                f'{len(values):,} values. With a mask over a batch, give batch["index"][mask].'
            )
        return np.flatnonzero(values)
    # A batch's indices repeat, so a few to exclude may well be zeros and ones.
    if len(values) > 2 and (selecting or len(values) >= total > 2) and np.isin(values, (0, 1)).all():
        raise ValueError(
            f"these {len(values):,} zeros and ones would name only the first two prompts. If they are a "
            "mask, make them bools, as with .astype(bool)."
        )
    outside = values[(values < (-total if selecting else 0)) | (values >= total)]
    if outside.size:
        raise IndexError(f"there is no prompt {outside[0]}: the dataset has {total:,}")
    return values.astype(np.int64) % total


def _most_tokens(text: str) -> int:
    """A token takes a byte or more, but for one that some tokenizers put first.

    A tokenizer may first normalise a character beyond ASCII. At worst, NFKC makes 33 bytes of 3.
    """
    return 1 + len(text) + (0 if text.isascii() else 16 * (len(text.encode()) - len(text)))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
