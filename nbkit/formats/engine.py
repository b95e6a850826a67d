"""The ids that `tokenizers` gives, as flat arrays, in bounded memory and by the faster of two engines.

fastokens is some 30 times as fast, but is slow to load and refuses some vocabularies. So it takes over only
once there is enough text to pay for loading it, and only while samples get the same ids from both.
"""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import tokenizers

from nbkit.core.errors import warn

_LOADING_COST = 60  # for each token of the vocabulary, in characters that `tokenizers` encodes in that time
_EXACT_CHARS, _FAST_CHARS = 1 << 18, 1 << 22  # at a time, as they need about 170 and 15 bytes for each
_PIECE_CHARS = 1 << 16
_WORD_END = re.compile(r"(?<=\w)(?=\W)")
_FIRST_SAMPLES, _SAMPLE_EVERY, _SAMPLE_CHARS = 32, 1 << 20, 500
_ONCE_A_SPACE = "\u180e"  # the regex library of fastokens still takes it for one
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
            return self._encode(texts)
        pieces = [list(self._pieces(text)) for text in texts]
        ids, edges = self._encode(list(itertools.chain.from_iterable(pieces)))
        return Encoded(ids, edges[np.cumsum([0, *map(len, pieces)])])

    def _encode(self, texts: Sequence[str]) -> Encoded:
        if texts and max(self._seen, self.expected) >= self._payback and not _is_forked():
            fast = self._fast
            if fast and self._agrees(fast, texts):
                return Encoded.joined([self._quickly(fast, batch) for batch in batched(texts, _FAST_CHARS)])
        return Encoded.joined([self._exactly(batch) for batch in batched(texts, _EXACT_CHARS)])

    def _exactly(self, texts: list[str]) -> Encoded:
        if _is_forked():
            return Encoded.of([self._backend.encode(text, add_special_tokens=False).ids for text in texts])
        return Encoded.of(
            [each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        )

    def _quickly(self, fast: Any, texts: list[str]) -> Encoded:
        """By fastokens, but for the few texts that it cannot encode, which are found by halving."""
        if not any(_ONCE_A_SPACE in text for text in texts):
            with contextlib.suppress(ValueError):  # as for a byte that the vocabulary lacks
                as_text = self._backend.encode_special_tokens
                ids, edges = fast.encode_batch_flat(texts, split_special_tokens=as_text)
                return Encoded(np.frombuffer(ids, "<u4"), np.frombuffer(edges, "<i8"))
        if len(texts) == 1:
            return self._exactly(texts)
        half = len(texts) // 2
        return Encoded.joined([self._quickly(fast, texts[:half]), self._quickly(fast, texts[half:])])

    @cached_property
    def _fast(self) -> Any:
        import fastokens

        try:
            return fastokens.Tokenizer.from_json_str(self._backend.to_str())
        except Exception:  # it lacks a stage, or a stage is written in Python and cannot be serialised
            return None

    def _agrees(self, fast: Any, texts: Sequence[str]) -> bool:
        """Compare the engines on a sample of the texts, if one is due. Give up fastokens if they differ."""
        earlier = self._samples
        due = min(_FIRST_SAMPLES + self._seen // _SAMPLE_EVERY - earlier, len(texts))
        if due <= 0:
            return True
        self._samples += due
        sample = [texts[len(texts) * number // due][:_SAMPLE_CHARS] for number in range(due)]
        if self._quickly(fast, sample).lists() == self._exactly(sample).lists():
            return True
        self._fast = None
        if earlier:
            warn(
                "fastokens gave a text other ids than tokenizers does, so the rest is left to tokenizers, "
                f"which is slower. They agreed on the {earlier:,} texts that were compared before it."
            )
        return False

    def _pieces(self, text: str) -> Iterator[str]:
        """A long text, cut at the ends of words where that changes none of the ids around the cut."""

        def is_clean(cut: int) -> bool:
            left, right = text[cut - 200 : cut], text[cut : cut + 200]
            ids, edges = self._exactly([left, right, left + right])
            return np.array_equal(ids[: edges[2]], ids[edges[2] :])

        start = 0
        for least in range(_PIECE_CHARS, len(text) - _PIECE_CHARS, _PIECE_CHARS):
            ends = itertools.islice(_WORD_END.finditer(text, least, least + _PIECE_CHARS // 2), 16)
            cut = next(filter(is_clean, (end.start() for end in ends)), None)
            if cut:
                yield text[start:cut]
                start = cut
        yield text[start:]


def with_offsets(backend: tokenizers.Tokenizer, texts: Iterable[str]) -> Iterator[tokenizers.Encoding]:
    """Each text's encoding by `tokenizers`, which alone can say where a token lies."""
    for batch in batched(texts, _EXACT_CHARS):
        yield from map(backend.encode, batch) if _is_forked() else backend.encode_batch(batch)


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


def _is_forked() -> bool:
    """A batch runs on a pool of threads, and after a fork would wait for ever for the parent's."""
    return os.getpid() != _IMPORTED_IN
