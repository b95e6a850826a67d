"""The matcher: which of many runs of words occur in a stream of tokens?

`Speller` reads tokens as words, `Hashes` hashes every run of them with a few whole-array operations, and
`RunIndex` picks out the runs that are wanted. The cost is the same for a hundred runs and for a million.
`Items` puts the three together to find a benchmark's items.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nbkit.core.order import random_bits, ranges
from nbkit.formats.tokenizer import Tokenizer

RUN = 8  # words
FEWEST_WORDS = 4  # a shorter item occurs anywhere by chance
GAP = 50  # the most words from the start of one run of a match to the start of the next
BASE = 0x9E3779B97F4A7C1B  # any large odd number
INVERSE = pow(BASE, -1, 2**64)

_MOST_REPEATS = 10  # of a run in the benchmark, before it counts as boilerplate
_FLAGS_PER_RUN, _MOST_FLAG_BITS = 32, 27
_FIRST_UNSPACED = 0x0E00  # from Thai on, most scripts put no space between words
_CHARACTERS = 0x20000  # the later planes are all but unused
# For a token: its sum, and factors for its first and last character, which are 0 unless that is a letter.
_ENTRY = np.dtype([("sum", np.uint32), ("head", np.uint16), ("tail", np.uint16)])
_NO_EDGES = np.empty(0, np.int64)


class Hashes:
    """The hash of any stretch of `values`: a, b, c gives a * BASE + b * BASE**2 + c * BASE**3, modulo 2**64.

    `sums[n]` is the hash of the first n values. A stretch is a difference of two sums, divided by the power
    of BASE at which it starts.
    """

    def __init__(self, values: np.ndarray) -> None:
        powers, self._inverses = _powers(len(values).bit_length())
        self.sums = np.empty(len(values) + 1, np.uint64)
        self.sums[0] = 0
        np.multiply(values, powers[1 : len(self.sums)], out=self.sums[1:], dtype=np.uint64, casting="unsafe")
        self.sums.cumsum(out=self.sums)

    def between(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return (self.sums.take(stops) - self.sums.take(starts)) * self._inverses.take(starts)

    def runs(self, length: int) -> np.ndarray:
        """Of the run of `length` values that starts at each place."""
        hashes = self.sums[length:] - self.sums[:-length]
        hashes *= self._inverses[: len(hashes)]
        return hashes


@functools.lru_cache(maxsize=4)
def _powers(bits: int) -> list[np.ndarray]:
    """The first 2**bits powers of BASE, and of its inverse."""
    factors = (np.insert(np.full((1 << bits) - 1, base, np.uint64), 0, 1) for base in (BASE, INVERSE))
    return [each.cumprod() for each in factors]


class RunIndex:
    """The hashes of the runs to look for. A table of flags turns away most others before any is looked up."""

    def __init__(self, hashes: np.ndarray) -> None:
        self._order = hashes.argsort()
        self._sorted = hashes[self._order]
        bits = min((len(hashes) * _FLAGS_PER_RUN + 1024).bit_length(), _MOST_FLAG_BITS)
        self._shift = 64 - bits
        self._flags = np.zeros(1 << bits, bool)
        self._flags[hashes >> self._shift] = True

    def find(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each occurrence of a run among `hashes`: the run's number, and its place there."""
        places = np.flatnonzero(self._flags.take((hashes >> self._shift).view(np.int64), mode="clip"))
        firsts = self._sorted.searchsorted(hashes[places])
        is_there = self._sorted.take(firsts, mode="clip") == hashes[places]
        places, firsts = places[is_there], firsts[is_there]
        counts = self._sorted.searchsorted(hashes[places], side="right") - firsts
        return self._order[ranges(firsts, counts)], places.repeat(counts)


class Words(NamedTuple):
    hashes: np.ndarray  # uint32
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
        as_left = ((random_bits(2, characters).astype(np.uint16) | 1) * is_letter)[numbers]
        as_right = ((random_bits(3, characters).astype(np.uint16) | 1) * is_letter)[numbers]
        alone[1:] += np.multiply(as_left[:-1], as_right[1:], dtype=np.uint32)
        self._table = np.empty(len(folded), _ENTRY)
        self._table["sum"] = np.add.reduceat(alone, firsts, dtype=np.uint32)
        self._table["head"], self._table["tail"] = as_right[firsts], as_left[firsts + lengths - 2]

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
        return Words(np.diff(totals.take(starts, mode="clip"), append=totals[-1:]), starts)


@functools.lru_cache(maxsize=1)
def token_speller(tokenizer: Tokenizer) -> Speller:
    return Speller([tokenizer.piece(token) for token in range(tokenizer.vocab_size)])


@functools.cache
def character_speller() -> Speller:
    """For text that has no tokens: it reads `code_points`."""
    return Speller([chr(code) for code in range(_CHARACTERS)])


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


class Matches(NamedTuple):
    items: np.ndarray
    shares: np.ndarray
    starts: np.ndarray  # in tokens
    stops: np.ndarray


class Items:
    """A benchmark's items as runs of words. An item matches where enough of its runs lie close together.

    Equal items are looked for once: `copies[i]` has the numbers of those that item `i` stands for.
    An item's own words are those outside boilerplate, and only they count towards its share. One with
    fewer of them than a run is looked for whole, as one run. `too_short` lists those that are not looked for.
    """

    def __init__(self, items: Sequence[np.ndarray], speller: Speller) -> None:
        self._speller = speller
        self.margin = 2 * max(map(len, items)) + 4 * GAP  # tokens: room for any match
        self.too_short: list[int] = []
        by_words: dict[bytes, list[int]] = {}
        for number, tokens in enumerate(items):
            spelt = speller.words(tokens).hashes
            if len(spelt) < FEWEST_WORDS:
                self.too_short.append(number)
            else:
                by_words.setdefault(spelt.tobytes(), []).append(number)
        self.copies = list(by_words.values())
        words = np.frombuffer(b"".join(by_words), np.uint32)
        sizes = np.array([len(each) // words.itemsize for each in by_words], np.int64)
        firsts = sizes.cumsum() - sizes
        self._item_of_word = np.arange(len(sizes)).repeat(sizes)

        hashes = Hashes(words)
        starts = ranges(firsts, np.maximum(sizes - RUN + 1, 0))
        is_boilerplate = _boilerplate(hashes.runs(RUN)[starts], self._item_of_word[starts], len(sizes))
        is_own = np.ones(len(words), bool)
        is_own[starts[is_boilerplate, None] + np.arange(RUN)] = False
        is_whole = np.bincount(self._item_of_word[is_own], minlength=len(sizes)) < RUN
        is_own |= is_whole[self._item_of_word]
        self._own_before = np.append(0, is_own.cumsum())
        self._own_words = self._own_before[firsts + sizes] - self._own_before[firsts]

        starts = starts[~is_boilerplate & ~is_whole[self._item_of_word[starts]]]
        self._run_starts = np.append(starts, firsts[is_whole])
        self._run_lengths = np.append(np.full(len(starts), RUN), sizes[is_whole])
        self._index = RunIndex(hashes.between(self._run_starts, self._run_starts + self._run_lengths))

        # Each length would cost a pass over the data, so others are tried only where an item's opening is.
        is_odd = is_whole & (sizes != RUN)
        openings = hashes.runs(FEWEST_WORDS)[firsts[is_odd]]
        openings, lengths = np.unique([openings, sizes[is_odd].astype(np.uint64)], axis=1)
        self._openings, self._odd_lengths = RunIndex(openings), lengths.astype(np.int64)

    def match(self, tokens: np.ndarray, edges: np.ndarray, least_share: float) -> Matches:
        """The matches in `tokens`, whose documents begin at `edges`."""
        words = self._speller.words(tokens, edges)
        runs, places = self._find_runs(words.hashes)
        ends = places + self._run_lengths[runs]
        documents = edges.searchsorted(words.starts[places], side="right")
        is_inside = documents == edges.searchsorted(words.starts[ends - 1], side="right")
        items = self._item_of_word[self._run_starts[runs]]
        order = np.flatnonzero(is_inside)
        order = order[(items[order] * len(tokens) + places[order]).argsort()]
        runs, places, ends, documents, items = np.array([runs, places, ends, documents, items])[:, order]

        opens = np.ones(len(runs), bool)
        opens[1:] = (np.diff(items) != 0) | (np.diff(documents) != 0) | (np.diff(places) > GAP)
        firsts = np.flatnonzero(opens)
        shares = self._words_covered(runs, opens.cumsum() - 1) / self._own_words[items[firsts]]
        kept = shares >= least_share
        starts = words.starts[places[firsts][kept]]
        stops = np.append(words.starts, len(tokens))[np.maximum.reduceat(ends, firsts)[kept]]
        return Matches(items[firsts][kept], shares[kept], starts, stops)

    def _find_runs(self, words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each occurrence of a run: its number, and its first word."""
        hashes = Hashes(words)
        runs, places = self._index.find(hashes.runs(RUN))
        if not self._odd_lengths.size:
            return runs, places
        opened, starts = self._openings.find(hashes.runs(FEWEST_WORDS))
        stops = starts + self._odd_lengths[opened]
        starts, stops = starts[stops <= len(words)], stops[stops <= len(words)]
        odd_runs, found = self._index.find(hashes.between(starts, stops))
        return np.append(runs, odd_runs), np.append(places, starts[found])

    def _words_covered(self, runs: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """How many own words each group's runs cover. `groups` rises, and a group is of one item."""
        order = (groups * len(self._item_of_word) + self._run_starts[runs]).argsort()
        starts = self._run_starts[runs[order]]
        stops = starts + self._run_lengths[runs[order]]
        follows = np.flatnonzero(groups[1:] == groups[:-1]) + 1
        starts[follows] = np.maximum(starts[follows], stops[follows - 1])  # so that no word counts twice
        return np.bincount(groups, self._own_before[stops] - self._own_before[starts])


def shared_stretches(text: str, other: str) -> list[tuple[int, int]]:
    """The characters of `text` that lie in runs which `other` has too, from start to stop."""
    own, others = (character_speller().words(code_points(each)) for each in (text, other))
    length = max(min(RUN, len(own.hashes), len(others.hashes)), 1)
    own_runs, other_runs = (Hashes(each.hashes).runs(length) for each in (own, others))
    _, places = RunIndex(np.unique(other_runs)).find(own_runs)
    is_shared = np.zeros(len(own.hashes) + 2, bool)  # with a word that is not, at each end
    is_shared[places[:, None] + np.arange(1, length + 1)] = True
    changes = np.flatnonzero(is_shared[1:] != is_shared[:-1])
    bounds = np.append(own.starts, len(text))[changes].reshape(-1, 2).tolist()
    return [(start, start + len(text[start:stop].rstrip())) for start, stop in bounds]


def _boilerplate(hashes: np.ndarray, items: np.ndarray, count: int) -> np.ndarray:
    """Whether each run recurs many times in the benchmark or, in a small one, in most of its items."""
    _, kinds, repeats = np.unique(hashes, return_inverse=True, return_counts=True)
    holders = np.bincount(np.unique(kinds * count + items) // max(count, 1))
    return ((repeats > _MOST_REPEATS) | (holders > max(2, count / 2)))[kinds]
