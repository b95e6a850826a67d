"""Where a text, or a sequence of ids, occurs in the shards.

A text becomes a few patterns, one for each way that its neighbours can make the tokenizer spell it. A scan
compares a chunk with each pattern's rarest places, and checks the others only where those fit. Last, it
drops the hits that begin or end inside a word.
"""

import functools
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nbkit.formats.tokenizer import Tokenizer
from nbkit.mixture.shards import Shard
from nbkit.mixture.source import Source

Pattern = tuple[tuple[int, ...], ...]  # the ids that may stand at each place

_CHUNK_TOKENS = 1 << 20  # stays in the processor's last cache; smaller chunks were slower
_PROBE_TOKENS = 1 << 14  # tell which place of a pattern is the rarest
_MOST_PROBED_PLACES = 16
_MOST_COMPARED_IDS = 6  # past this, a table is faster than a comparison for each
_COMMON = 0.002  # of the tokens
_LEADS = ("", " ", "\n", "\t", "(", '"', ".")  # what tokenizers join to the front of a word
# A letter or a digit, but not of Thai to Burmese, Khmer, or CJK, where no space shows that a word has ended.
_LETTER = re.compile(r"[^\W_\u0e00-\u109f\u1780-\u17ff\u2e80-\ud7ff\uf900-\U0003ffff]")


class Hits(NamedTuple):
    """What one chunk holds."""

    source: str
    shard: Shard
    scanned: int  # tokens
    offsets: np.ndarray
    lengths: np.ndarray


class Query:
    """A text, which needs a tokenizer, or token ids."""

    def __init__(self, query: str | ArrayLike, tokenizer: Tokenizer | None) -> None:
        self._whole_start = self._whole_end = False
        if not isinstance(query, str):
            ids = np.atleast_1d(query)
            if ids.ndim != 1 or not ids.size or ids.dtype.kind not in "iu" or ids.min() < 0:
                raise ValueError(f"Search for a text, or for one or more token ids, not {repr(query)[:60]}.")
            self._patterns: list[Pattern] = [tuple((token,) for token in ids.tolist())]
            return
        if tokenizer is None:
            raise ValueError("No tokenizer is known for these shards. Pass tokenizer=, or search for ids.")
        text = query.strip(" ") or query  # a space belongs to the token that follows it
        if re.search("[\ud800-\udfff]", text):
            raise ValueError(f"{text[:60]!a} has half of a character (a lone surrogate). Mend it.")
        self._vocabulary = _vocabulary(tokenizer)
        self._patterns = self._vocabulary.spellings(text)
        self._whole_start, self._whole_end = bool(_LETTER.match(text[0])), bool(_LETTER.match(text[-1]))

    def scan(self, sources: Iterable[Source]) -> Iterator[Hits]:
        """Every chunk's hits, in order. They may overlap, and never run from one shard into the next."""
        longest = max(map(len, self._patterns))
        for source in sources:
            probed = next(shard for shard in source.shards if shard.tokens)
            probe = probed.read(0, min(probed.tokens, _PROBE_TOKENS))
            anchors = [_rarest_places(pattern, probe) for pattern in self._patterns]
            for shard in source.shards:
                for start in range(0, shard.tokens, _CHUNK_TOKENS):
                    first, stop = max(start - 1, 0), min(start + _CHUNK_TOKENS, shard.tokens)
                    tokens = shard.read(first, min(stop + longest, shard.tokens))
                    offsets, lengths = self._match(tokens, start - first, stop - first, anchors)
                    yield Hits(source.name, shard, stop - start, first + offsets, lengths)

    def _match(
        self, tokens: np.ndarray, low: int, high: int, anchors: list[list[int]]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The offset and the length of each hit that begins from `low` up to `high`."""
        searches = zip(self._patterns, anchors, strict=True)
        found = [_starts(tokens[low:], high - low, pattern, places) for pattern, places in searches]
        offsets = low + np.concatenate(found)
        lengths = np.repeat([len(pattern) for pattern in self._patterns], [len(each) for each in found])
        whole = np.ones(len(offsets), bool)
        if self._whole_start:
            whole &= ~self._vocabulary.inside_word(tokens, offsets)
        if self._whole_end:
            whole &= ~self._vocabulary.inside_word(tokens, offsets + lengths)
        order = np.flatnonzero(whole)[offsets[whole].argsort(kind="stable")]
        once = order[np.diff(offsets[order], prepend=-1) > 0]  # two spellings may fit one place
        return offsets[once], lengths[once]


class _Vocabulary:
    """What a search needs to know of each token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._pieces = [tokenizer.piece(token) for token in range(tokenizer.vocab_size)]
        # WordPiece marks a token that goes on with a word, where the others mark one that does not.
        mark = "##" if "##s" in self._pieces else ""
        words = [re.sub(r"\\x..", "?", piece) for piece in self._pieces] + [""]  # the last is for stray ids
        self._ends_in_letter = np.array([bool(_LETTER.match(word[-1:])) for word in words])
        rests = [word[len(mark) :] if word.startswith(mark) else "" for word in words]
        self._goes_on = np.array([bool(_LETTER.match(rest)) for rest in rests])

    def inside_word(self, tokens: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Whether each place, which is the gap before that token, has a letter on both sides."""
        before, after = tokens.take(places - 1, mode="clip"), tokens.take(places, mode="clip")
        joined = self._ends_in_letter.take(before, mode="clip") & self._goes_on.take(after, mode="clip")
        return joined & (places > 0) & (places < len(tokens))

    def spellings(self, text: str) -> list[Pattern]:
        decode, leads = self._tokenizer.decode, _LEADS if text.strip() else [""]
        patterns = set()
        for lead, ids in zip(leads, self._tokenizer.encode([lead + text for lead in leads]), strict=True):
            of_lead = 0
            while of_lead < len(ids) and decode(ids[: of_lead + 1]) in (lead, ""):
                of_lead += 1
            if of_lead == len(ids):
                raise ValueError(f"There is nothing to search for: {text[:60]!r} makes no tokens.")
            joined = "" if decode(ids[:of_lead]) == lead else lead
            patterns.add(self._with_open_ends(ids[of_lead:], joined))
        # Spellings that differ only in their first token, as most do, are scanned for as one.
        firsts_by_rest: dict[Pattern, set[int]] = {}
        for pattern in sorted(patterns):
            firsts_by_rest.setdefault(pattern[1:], set()).update(pattern[0])
        return [(tuple(sorted(firsts)), *rest) for rest, firsts in firsts_by_rest.items()]

    def _with_open_ends(self, ids: Sequence[int], lead: str) -> Pattern:
        """The first and the last token may take in their neighbours, as `,'` and `?"` do."""
        head = self._pieces[ids[0]]
        head = head.lstrip(" ").removeprefix(lead) or head  # the part that is of the text
        if len(ids) == 1:
            return (self._holding(ids[0], head, True, True),)
        last = self._holding(ids[-1], self._pieces[ids[-1]], False, True)
        return self._holding(ids[0], head, True, False), *((token,) for token in ids[1:-1]), last

    @functools.lru_cache(maxsize=32)  # noqa: B019 - it scans the vocabulary, and spellings share their ends
    def _holding(self, token: int, text: str, is_first: bool, is_last: bool) -> tuple[int, ...]:
        """The tokens that have `text`, with anything but more of a word at the ends that are open."""
        if "\\x" in text:  # part of a character, whose other parts must stay where they are
            return (token,)
        before = f"(?<!{_LETTER.pattern})" if _LETTER.match(text[:1]) else ""
        after = f"(?!{_LETTER.pattern})" if _LETTER.match(text[-1:]) else ""
        rule = re.compile((before if is_first else r"\A") + re.escape(text) + (after if is_last else r"\Z"))
        holders = {other for other, piece in enumerate(self._pieces) if text in piece and rule.search(piece)}
        return tuple(sorted(holders.difference(self._tokenizer.special_tokens) | {token}))


_vocabulary = functools.lru_cache(maxsize=2)(_Vocabulary)


def _rarest_places(pattern: Pattern, probe: np.ndarray) -> list[int]:
    """The places to compare everywhere: one, or two if it would let many tokens through."""
    places = range(min(len(pattern), _MOST_PROBED_PLACES))
    narrow = [place for place in places if len(pattern[place]) <= _MOST_COMPARED_IDS]
    shares = {place: _is_among(probe, pattern[place]).mean() for place in narrow or places}
    ranked = sorted(shares, key=shares.__getitem__)
    return ranked[: 2 if narrow and shares[ranked[0]] > _COMMON else 1]


def _starts(tokens: np.ndarray, size: int, pattern: Pattern, anchors: list[int]) -> np.ndarray:
    """The places below `size` at which the pattern begins."""
    count = max(min(size, len(tokens) - len(pattern) + 1), 0)
    fits = (_is_among(tokens[place : place + count], pattern[place]) for place in anchors)
    starts = np.flatnonzero(functools.reduce(operator.iand, fits))
    for place, ids in enumerate(pattern):
        if not starts.size:
            break
        if place not in anchors:
            starts = starts[_is_among(tokens[starts + place], ids)]
    return starts


def _is_among(tokens: np.ndarray, ids: Sequence[int]) -> np.ndarray:
    if len(ids) > _MOST_COMPARED_IDS:
        table = np.zeros(max(ids) + 2, bool)  # the last entry answers for every higher id
        table[list(ids)] = True
        return table.take(tokens, mode="clip")
    found = tokens == ids[0]
    for token in ids[1:]:
        found |= tokens == token
    return found
