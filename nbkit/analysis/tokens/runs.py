"""The matcher: which of many runs of words occur in a stream of tokens?

Every run in the stream is hashed with a few whole-array operations, and a table of flags turns away all but
a few of the hashes before any is looked up. The cost is the same for a hundred runs and for a million.
"""

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple, Self

import numpy as np

from nbkit.core.order import random_bits, ranges
from nbkit.formats.tokenizer import Tokenizer

_FIRST_UNSPACED = 0x0E00  # from Thai on, most scripts put no space between words
_CHARACTERS = 0x20000  # the later planes are all but unused
# For a token: its sum, and factors for its first and last character, which are 0 unless that is a letter.
_ENTRY = np.dtype([("sum", np.uint32), ("head", np.uint16), ("tail", np.uint16)])
_NO_EDGES = np.empty(0, np.int64)
_FLAGS_PER_RUN, _MOST_FLAG_BITS = 32, 27


class Words(NamedTuple):
    hashes: np.ndarray  # uint64
    starts: np.ndarray  # each word's first token


class Speller:
    """Reads tokens as words and marks, without regard to case, white space or how a word was split.

    A word's hash is a sum over its letters and its pairs of neighbouring letters, so each token brings a
    sum that is known beforehand, and only the pair across two tokens is left to add.
    """

    def __init__(self, pieces: Sequence[str]) -> None:
        # A space after each piece keeps pairs inside it. The extra piece stands for any higher id.
        folded = [piece.casefold() + " " for piece in (*pieces, "\N{REPLACEMENT CHARACTER}")]
        codes = code_points("".join(folded))
        lengths = np.fromiter(map(len, folded), np.int64)
        firsts = lengths.cumsum() - lengths
        characters, numbers = np.unique(codes, return_inverse=True)
        is_space = np.array([chr(code).isspace() for code in characters.tolist()])
        is_letter = np.array([chr(code).isalnum() and code < _FIRST_UNSPACED for code in characters.tolist()])
        if not any(piece.startswith(" ") for piece in pieces):  # as in WordPiece: spaces leave no trace
            is_letter[:] = False
        alone = (random_bits(1, characters).astype(np.uint32) * ~is_space)[numbers]
        as_left, as_right = (
            (random_bits(key, characters).astype(np.uint16) | 1) * is_letter for key in (2, 3)
        )
        as_left, as_right = as_left[numbers], as_right[numbers]
        alone[1:] += np.multiply(as_left[:-1], as_right[1:], dtype=np.uint32)
        self._table = np.empty(len(folded), _ENTRY)
        self._table["sum"] = np.add.reduceat(alone, firsts, dtype=np.uint32)
        self._table["head"], self._table["tail"] = as_right[firsts], as_left[firsts + lengths - 2]

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self:
        return cls([tokenizer.piece(token) for token in range(tokenizer.vocab_size)])

    def words(self, tokens: np.ndarray, edges: np.ndarray = _NO_EDGES) -> Words:
        """`edges` are the places at which a document begins, and so a word."""
        entries = self._table.take(tokens, mode="clip")
        sums, pairs = entries["sum"].copy(), entries["head"].astype(np.uint32)
        pairs[1:] *= entries["tail"][:-1]
        pairs[:1] = pairs[edges[edges < len(tokens)]] = 0
        starts = np.flatnonzero((pairs == 0) & (sums != 0))
        sums += pairs
        totals = np.zeros(len(tokens) + 1, np.uint32)
        sums.cumsum(out=totals[1:], dtype=np.uint32)
        hashes = np.diff(totals.take(starts, mode="clip"), append=totals[-1:]).astype(np.uint64)
        hashes *= _multiplier(1)  # the index looks first at the highest bits
        return Words(hashes, starts)


@functools.cache
def character_speller() -> Speller:
    """For text that has no tokens: it reads `code_points`."""
    return Speller([chr(code) for code in range(_CHARACTERS)])


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


def run_hashes(words: np.ndarray, lengths: Collection[int]) -> dict[int, np.ndarray]:
    """For each length, a hash of the run that starts at each word. Long runs are made of two shorter ones."""
    by_length = {1: words}
    needed = {1 << power for power in range(1, max(lengths, default=1).bit_length())}
    for length in sorted(needed.union(lengths) - {1}):
        half = 1 << (length - 1).bit_length() - 1  # the two overlap, unless the length is a power of two
        count = max(len(words) - length + 1, 0)
        hashes = by_length[half][:count] * _multiplier(length)
        hashes += by_length[half][length - half :][:count]
        by_length[length] = hashes
    return {length: by_length[length] for length in lengths}


@functools.cache
def _multiplier(length: int) -> np.uint64:
    return random_bits(4, length)[0] | np.uint64(1)


class RunIndex:
    """The runs to look for, by their `run_hashes`."""

    def __init__(self, hashes: np.ndarray) -> None:
        self._order = hashes.argsort()
        self._sorted = hashes[self._order]
        bits = min((len(hashes) * _FLAGS_PER_RUN + 1024).bit_length(), _MOST_FLAG_BITS)
        self._shift = 64 - bits
        self._flags = np.zeros(1 << bits, bool)
        self._flags[hashes >> self._shift] = True

    def find(self, *by_length: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each occurrence of a run among a stream's `run_hashes`: its number, and its first word."""
        runs, places = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        for hashes in by_length:
            likely = np.flatnonzero(self._flags.take((hashes >> self._shift).view(np.int64), mode="clip"))
            firsts = self._sorted.searchsorted(hashes[likely])
            is_there = self._sorted.take(firsts, mode="clip") == hashes[likely]
            likely, firsts = likely[is_there], firsts[is_there]
            counts = self._sorted.searchsorted(hashes[likely], side="right") - firsts
            runs.append(self._order[ranges(firsts, counts)])
            places.append(likely.repeat(counts))
        return np.concatenate(runs), np.concatenate(places)
