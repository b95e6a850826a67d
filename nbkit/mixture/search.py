"""Where a text, or a sequence of ids, occurs in the shards.

A text becomes a few patterns, one for each way that its neighbours can make the tokenizer spell it. A scan
compares a chunk with each pattern's rarest places, and checks the others only where those fit.
"""

import functools
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nbkit.core.errors import check_int
from nbkit.core.progress import Progress
from nbkit.formats.tokenizer import Tokenizer
from nbkit.mixture.shards import Shard

if TYPE_CHECKING:
    import pandas as pd

Pattern = tuple[tuple[int, ...], ...]  # the ids that may stand at each place
Sources = Mapping[str, Sequence[Shard]]

_CHUNK_TOKENS = 1 << 20  # stays in the processor's last cache; smaller chunks were slower
_PROBE_TOKENS = 1 << 14  # tell which place of a pattern is the rarest
_MOST_PROBED_PLACES = 16
_MOST_COMPARED_IDS = 6  # past this, a table is faster than a comparison for each
_COMMON = 0.002  # of the tokens
_LEADS = ("", " ", "\n", "\t", "(", '"', ".")  # what tokenizers join to the front of a word


class Hits(NamedTuple):
    """What one chunk holds."""

    source: str
    shard: Shard
    scanned: int  # tokens
    offsets: np.ndarray
    lengths: np.ndarray


def patterns_of(query: str | ArrayLike, tokenizer: Tokenizer | None) -> list[Pattern]:
    if isinstance(query, str):
        if tokenizer is None:
            raise ValueError("No tokenizer is known for these shards. Pass tokenizer=, or search for ids.")
        return _spellings(query, tokenizer)
    ids = np.atleast_1d(query)
    if ids.ndim != 1 or not ids.size or ids.dtype.kind not in "iu" or ids.min() < 0:
        raise ValueError(f"Search for a text, or for one or more token ids, not {repr(query)[:60]}.")
    return [tuple((token,) for token in ids.tolist())]


def scan(sources: Sources, patterns: Sequence[Pattern]) -> Iterator[Hits]:
    """Every chunk's hits, in order. They may overlap, and never run from one shard into the next."""
    overlap = max(map(len, patterns)) - 1
    for source, shards in sources.items():
        probe = shards[0].read(0, min(shards[0].tokens, _PROBE_TOKENS))
        anchors = [_rarest_places(pattern, probe) for pattern in patterns]
        for shard in shards:
            for start in range(0, shard.tokens, _CHUNK_TOKENS):
                size = min(_CHUNK_TOKENS, shard.tokens - start)
                tokens = shard.read(start, min(start + size + overlap, shard.tokens))
                found = [_starts(tokens, size, *each) for each in zip(patterns, anchors, strict=True)]
                offsets = np.concatenate(found)
                lengths = np.repeat([len(pattern) for pattern in patterns], [len(each) for each in found])
                order = offsets.argsort(kind="stable")
                once = order[np.diff(offsets[order], prepend=-1) > 0]  # two spellings may fit one place
                yield Hits(source, shard, size, start + offsets[once], lengths[once])


def find(sources: Sources, patterns: Sequence[Pattern], limit: int | None) -> "pd.DataFrame":
    import pandas as pd  # a training job imports this module, and must not pay for pandas

    total = sum(shard.tokens for shards in sources.values() for shard in shards)
    room = total if limit is None else check_int("limit", limit)
    found = []
    with Progress("Searching", " tokens", total) as progress:
        for hits in scan(sources, patterns):
            kept = hits.offsets[:room]
            if kept.size:
                found.append((hits.source, hits.shard.path, kept))
            room -= kept.size
            progress.update(hits.scanned)
            if not room:
                break
    chunks = pd.DataFrame([place for *place, _ in found], columns=["source", "file"], dtype=str)
    offsets = [kept for *_, kept in found]
    table = chunks.take(chunks.index.repeat([len(kept) for kept in offsets])).reset_index(drop=True)
    return table.assign(offset=np.concatenate([np.empty(0, np.int64), *offsets]))


def _spellings(text: str, tokenizer: Tokenizer) -> list[Pattern]:
    text = text.strip(" ") or text  # a space belongs to the token that follows it
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise ValueError(f"{text[:60]!a} has half of a character (a lone surrogate). Mend it.")
    leads = _LEADS if text.strip() else [""]
    spellings = set()
    for lead, ids in zip(leads, tokenizer.encode([lead + text for lead in leads]), strict=True):
        of_lead = 0
        while of_lead < len(ids) and tokenizer.decode(ids[: of_lead + 1]) in (lead, ""):
            of_lead += 1
        spellings.add(tuple(ids[of_lead:]))
    if () in spellings:
        raise ValueError(f"There is nothing to search for: the tokenizer makes no tokens of {text[:60]!r}.")
    # Spellings that differ only in their first token, as most do, are scanned for as one.
    firsts_by_rest: dict[Pattern, set[int]] = {}
    for pattern in sorted(_with_open_ends(ids, tokenizer) for ids in spellings):
        firsts_by_rest.setdefault(pattern[1:], set()).update(pattern[0])
    return [(tuple(sorted(firsts)), *rest) for rest, firsts in firsts_by_rest.items()]


def _with_open_ends(ids: Sequence[int], tokenizer: Tokenizer) -> Pattern:
    """The first and the last token may take in their neighbours, as `?"` does, but not more of a word."""

    def holding(token: int, is_first: bool, is_last: bool) -> tuple[int, ...]:
        piece = tokenizer.piece(token)
        if "\\x" in piece:  # part of a character, whose other parts must stay where they are
            return (token,)
        before = r"(?<![^\W_])" if piece[:1].isalnum() else ""
        after = r"(?![^\W_])" if piece[-1:].isalnum() else ""
        rule = re.compile((before if is_first else r"\A") + re.escape(piece) + (after if is_last else r"\Z"))
        others = [other for other in tokenizer.containing(token) if rule.search(tokenizer.piece(other))]
        return tuple(sorted({token, *others}))

    if len(ids) == 1:
        return (holding(ids[0], True, True),)
    return holding(ids[0], True, False), *((token,) for token in ids[1:-1]), holding(ids[-1], False, True)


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
