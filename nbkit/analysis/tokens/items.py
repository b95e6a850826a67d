"""A benchmark's items as runs of words, and the places where enough of one item's runs lie together."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nbkit.analysis.tokens.runs import RunIndex, Speller, character_speller, code_points, run_hashes
from nbkit.core.order import ranges

RUN = 8  # words
FEWEST_WORDS = 4  # a shorter item occurs anywhere by chance
GAP = 50  # the most words from the start of one run of a match to the start of the next
_MOST_REPEATS = 10  # of a run in the benchmark, before it counts as boilerplate


class Matches(NamedTuple):
    items: np.ndarray
    shares: np.ndarray
    starts: np.ndarray  # in tokens
    stops: np.ndarray


class Items:
    """Equal items are looked for once: `copies[i]` has the numbers of those that item `i` stands for.

    An item's own words are those outside boilerplate, and only they count towards its share. One with
    fewer of them than a run is looked for whole, as one run. `too_short` lists those that are not looked for.
    """

    def __init__(self, items: Sequence[np.ndarray], speller: Speller) -> None:
        self._speller = speller
        self.most_tokens = max(map(len, items))
        self.too_short: list[int] = []
        by_words: dict[bytes, list[int]] = {}
        for number, tokens in enumerate(items):
            hashes = speller.words(tokens).hashes
            if len(hashes) < FEWEST_WORDS:
                self.too_short.append(number)
            else:
                by_words.setdefault(hashes.tobytes(), []).append(number)
        self.copies = list(by_words.values())
        words = np.frombuffer(b"".join(by_words), np.uint64)
        sizes = np.array([len(each) // words.itemsize for each in by_words], np.int64)
        firsts = sizes.cumsum() - sizes
        self._item_of_word = np.arange(len(sizes)).repeat(sizes)

        starts = ranges(firsts, np.maximum(sizes - RUN + 1, 0))
        hashes = run_hashes(words, [RUN])[RUN][starts]
        is_boilerplate = _boilerplate(hashes, self._item_of_word[starts], len(sizes))
        is_own = np.ones(len(words), bool)
        is_own[starts[is_boilerplate, None] + np.arange(RUN)] = False
        is_whole = np.bincount(self._item_of_word[is_own], minlength=len(sizes)) < RUN
        is_own |= is_whole[self._item_of_word]
        self._own_before = np.append(0, is_own.cumsum())
        self._own_words = self._own_before[firsts + sizes] - self._own_before[firsts]

        kept = ~is_boilerplate & ~is_whole[self._item_of_word[starts]]
        wholes = zip(firsts[is_whole].tolist(), sizes[is_whole].tolist(), strict=True)
        whole_hashes = [run_hashes(words[first : first + size], [size])[size] for first, size in wholes]
        self._run_starts = np.append(starts[kept], firsts[is_whole])
        self._run_lengths = np.append(np.full(kept.sum(), RUN), sizes[is_whole])
        self._index = RunIndex(np.concatenate([hashes[kept], *whole_hashes]))

        # Each length costs a pass over the data, so other lengths are tried only where an item's opening is.
        is_odd = is_whole & (sizes != RUN)
        openings = run_hashes(words, [FEWEST_WORDS])[FEWEST_WORDS][firsts[is_odd]]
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
        runs, places, ends, documents, items = (
            each[order] for each in (runs, places, ends, documents, items)
        )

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
        hashes = run_hashes(words, [FEWEST_WORDS, RUN])
        runs, places = self._index.find(hashes[RUN])
        if not self._odd_lengths.size:
            return runs, places
        opened, openings = self._openings.find(hashes[FEWEST_WORDS])
        lengths = self._odd_lengths[opened]
        is_near = np.zeros(len(words), bool)
        is_near.put(ranges(openings, lengths), True, mode="clip")
        near = np.flatnonzero(is_near)
        odd_runs, firsts = self._index.find(*run_hashes(words[near], set(lengths.tolist())).values())
        reach = self._run_lengths[odd_runs] - 1
        is_unbroken = near[firsts + reach] == near[firsts] + reach
        return np.append(runs, odd_runs[is_unbroken]), np.append(places, near[firsts[is_unbroken]])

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
    own_runs, other_runs = (run_hashes(each.hashes, [length])[length] for each in (own, others))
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
