"""The ids that `tokenizers` gives, as flat arrays, in bounded memory and by the faster of two engines.

fastokens is some 30 times as fast, but is slow to load and refuses some vocabularies. So it takes over only
once there is enough text to pay for loading it, and only if a first sample gets the same ids from both. A
later sample that differs is an error, as the ids that were given before it can no longer be trusted.

Both run a batch on a pool of threads, for which a process that was forked later would wait for ever. Such a
process gives `tokenizers` one text at a time.
"""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import tokenizers

from nbkit.core.errors import DataError

_LOADING_COST = 60  # for each token of the vocabulary, in characters that `tokenizers` encodes in that time
_EXACT_CHARS, _FAST_CHARS = 1 << 18, 1 << 21  # at a time, as they need about 170 and 15 bytes for each
_PIECE_CHARS = 1 << 16
_WORD_END = re.compile(r"(?<=\w)(?=\W)")
_FIRST_SAMPLES, _SAMPLE_EVERY, _SAMPLE_CHARS = 32, 1 << 20, 500
_ONCE_A_SPACE = "\u180e"  # the regex library of fastokens still takes it for one
_DIGITS_THEN_WORDS = (
    '[{"type":"Digits","individual_digits":true},'
    '{"type":"ByteLevel","add_prefix_space":false,"trim_offsets":true,"use_regex":true}]'
)
_IMPORTED_IN = os.getpid()

T = TypeVar("T")


class Encoded(NamedTuple):
    """The ids of text i are `ids[edges[i] : edges[i + 1]]`."""

    ids: np.ndarray  # uint32
    edges: np.ndarray  # int64

    @classmethod
    def of(cls, lists: Sequence[Sequence[int]]) -> Self:
        edges = np.cumsum([0, *map(len, lists)])
        return cls(np.fromiter(itertools.chain.from_iterable(lists), np.uint32, edges[-1]), edges)

    @classmethod
    def joined(cls, parts: Sequence["Encoded"]) -> "Encoded":
        if len(parts) < 2:
            return parts[0] if parts else cls.of([])
        lengths = np.concatenate([[0], *(np.diff(part.edges) for part in parts)])
        return cls(np.concatenate([part.ids for part in parts]), lengths.cumsum())

    def lists(self) -> list[list[int]]:
        return [self.ids[start:stop].tolist() for start, stop in itertools.pairwise(self.edges.tolist())]


class Engine:
    """Encodes as `backend` does, with nothing added around a text."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._payback = _LOADING_COST * backend.get_vocab_size(with_added_tokens=False)
        self._seen = self._samples = 0
        self.expected = 0  # characters in all, if the caller knows

    def encode(self, texts: Sequence[str]) -> Encoded:
        sizes = list(map(len, texts))
        self._seen += sum(sizes)
        if max(sizes, default=0) < 2 * _PIECE_CHARS:
            return Encoded.joined(list(map(self._encode, batched(texts, _FAST_CHARS))))
        spans = [list(itertools.pairwise([0, *self._cuts(text), len(text)])) for text in texts]
        pieces = (text[start:stop] for text, own in zip(texts, spans, strict=True) for start, stop in own)
        ids, edges = Encoded.joined(list(map(self._encode, batched(pieces, _FAST_CHARS))))
        return Encoded(ids, edges[np.cumsum([0, *map(len, spans)])])

    def _encode(self, texts: list[str]) -> Encoded:
        pays = max(self._seen, self.expected) >= self._payback
        if pays and may_be_fast() and _first_user() == os.getpid() and self._fast and self._agrees(texts):
            return self._quickly(texts)
        return Encoded.joined([self._exactly(batch) for batch in batched(texts, _EXACT_CHARS)])

    def _exactly(self, texts: list[str]) -> Encoded:
        if os.getpid() == _IMPORTED_IN:
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        else:
            encodings = [self._backend.encode(text, add_special_tokens=False) for text in texts]
        return Encoded.of([each.ids for each in encodings])

    def _quickly(self, texts: list[str]) -> Encoded:
        """By fastokens, but for the few texts that it cannot encode, which are found by halving."""
        if not any(_ONCE_A_SPACE in text for text in texts):
            with contextlib.suppress(ValueError):  # as for a byte that the vocabulary lacks
                as_text = self._backend.encode_special_tokens
                ids, edges = self._fast.encode_batch_flat(texts, split_special_tokens=as_text)
                return Encoded(np.frombuffer(ids, "<u4"), np.frombuffer(edges, "<i8"))
        if len(texts) == 1:
            return self._exactly(texts)
        half = len(texts) // 2
        return Encoded.joined([self._quickly(texts[:half]), self._quickly(texts[half:])])

    @cached_property
    def _fast(self) -> Any:
        import fastokens

        try:
            return fastokens.Tokenizer.from_json_str(_with_one_split(self._backend.to_str()))
        except Exception:  # it lacks a stage, or a stage is written in Python and cannot be serialised
            return None

    def _agrees(self, texts: Sequence[str]) -> bool:
        """Compare the engines on a sample of the texts, if one is due."""
        due = min(_FIRST_SAMPLES + self._seen // _SAMPLE_EVERY - self._samples, len(texts))
        if due <= 0:
            return True
        sample = [texts[len(texts) * number // due][:_SAMPLE_CHARS] for number in range(due)]
        if not self._samples:  # they differ where added tokens overlap, which a sample would seldom show
            sample += [token.content for token in self._backend.get_added_tokens_decoder().values()]
        if self._quickly(sample).lists() == self._exactly(sample).lists():
            self._samples += due
            return True
        if self._samples:
            raise DataError(
                "fastokens gave a text other ids than tokenizers does, so its earlier ids may be wrong too. "
                "Run this again with NBKIT_NO_FASTOKENS=1 in the environment."
            )
        self._fast = None
        return False

    def _cuts(self, text: str) -> Iterator[int]:
        """Where to cut a long text: at the ends of words, where that changes none of the ids around."""

        def is_clean(cut: int) -> bool:
            left, right = text[cut - 200 : cut], text[cut : cut + 200]
            ids, edges = self._exactly([left, right, left + right])
            return np.array_equal(ids[: edges[2]], ids[edges[2] :])

        for least in range(_PIECE_CHARS, len(text) - _PIECE_CHARS, _PIECE_CHARS):
            ends = itertools.islice(_WORD_END.finditer(text, least, least + _PIECE_CHARS // 2), 16)
            yield from itertools.islice(filter(is_clean, (end.start() for end in ends)), 1)


def may_be_fast() -> bool:
    return not os.environ.get("NBKIT_NO_FASTOKENS")


def _with_one_split(definition: str) -> str:
    """The same tokenizer, with any splits at digits and then at GPT-2's words made by a single pattern.

    SmolLM's and StarCoder's have those two, which cost fastokens four times as much as one.
    """
    if _DIGITS_THEN_WORDS not in definition:
        return definition
    # The digits are listed, since the two libraries follow different versions of Unicode.
    everything = "".join(map(chr, itertools.chain(range(0xD800), range(0xE000, 0x20000))))
    runs = tokenizers.pre_tokenizers.Digits(False).pre_tokenize_str(everything)[1::2]
    digits = "".join(f"{run[0]}-{run[-1]}" for run, _ in runs)
    words = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+|[{digits}]| ?[^\s\p{{L}}{digits}]+|\s+(?![^\s{digits}])|\s+"
    split = {"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": False}
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    return definition.replace(_DIGITS_THEN_WORDS, json.dumps([split, as_bytes]), 1)


def batched(items: Iterable[T], most: int, size: Callable[[Any], int] = len) -> Iterator[list[T]]:
    """Lists of the items, each closed once its sizes come to `most`."""
    batch, total = [], 0
    for item in items:
        batch.append(item)
        total += size(item)
        if total >= most:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


@cache
def _first_user() -> int:
    """The process that has fastokens' threads."""
    return os.getpid()
