"""Which of a benchmark's items occur in shards or prompts?

Both sides are read as words, each a hash. The items' runs of 8 words go into an index, in which every run of
the data is looked up. Hits on one item that lie close together are a match, if they cover enough of it.
"""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from nbkit.analysis.tokens.faults import Hashes, RunIndex
from nbkit.analysis.tokens.places import place_of
from nbkit.analysis.tokens.stats import CHUNK, Chunk, spans
from nbkit.core.errors import DataError, Progress, check_int, counted, some, warn
from nbkit.core.files import without_held_out
from nbkit.core.order import random_bits, ranges
from nbkit.formats.chat import SYSTEM_ROLES, text_of
from nbkit.formats.engine import batched
from nbkit.formats.fields import Field, check_field, content_of
from nbkit.formats.records import Records
from nbkit.formats.tokenizer import Tokenizer
from nbkit.mixture.corpus import Corpus, corpus_arguments
from nbkit.prompts.dataset import RLJSONLDataset
from nbkit.prompts.index import find_sources
from nbkit.runtime.loader import Loader

_SHARE = 0.5
NO_TOKENIZER = "no tok/meta.json names the tokenizer, so text cannot be compared. Pass tokenizer=."

_CONTEXT_TOKENS, _CONTEXT_CHARACTERS = 24, 120  # on each side of a match
_OPENING = 60  # characters of an item, in a line about it
_TYPES = {"item": int, "share": float, "offset": int, "prompt": int, "row": "Int64"}

_RUN = 8  # words
_FEWEST_WORDS = 4  # a shorter item occurs anywhere by chance
_GAP = 50  # the most words from the start of one run of a match to the start of the next

_MOST_REPEATS = 10  # of a run in the benchmark, before it counts as boilerplate
_FIRST_UNSPACED = 0x0E00  # from Thai on, most scripts put no space between words
_CHARACTERS = 0x20000  # the later planes are all but unused
# For a token: its sum, and factors for its first and last character, which are 0 unless that is a letter.
_ENTRY = np.dtype([("sum", np.uint32), ("head", np.uint16), ("tail", np.uint16)])
_NO_EDGES = np.empty(0, np.int64)


def contamination(
    data: Any,
    benchmark: Any,
    *,
    field: Field = None,
    data_field: Field = None,
    tokenizer: Any = None,
    min_share: float = _SHARE,
    limit: int | None = None,
) -> pd.DataFrame:
    """The places where a benchmark's items occur in the data, a row a match. All the data is read.

        found = contamination("data", "gsm8k/test.jsonl", field="question")

    An item matches where `min_share` of its words lie in runs of 8 that occur close together in one
    document. Case, white space and the way words are split into tokens do not matter, and what many items
    have in common, such as an instruction, does not count. An item of 4 to 7 words must occur whole.

    Args:
        data: A data folder, whose train split is read, a `Corpus`, or the paths or globs of shards. Or
            prompts: an `RLJSONLDataset`, or anything that it takes as `paths`. Every turn of a chat is
            searched, before any truncation. None is `$NBKIT_DATA`, or else nbkit's samples.
        benchmark: Prompts in any of those forms, or a list of texts. So give several files as `Path`s.
            A row with no usable text is an error.
        field: Where a benchmark's row has its text, as for `RLJSONLDataset`. A chat is its user turns.
        data_field: The same for prompts. None takes a dataset's own, or else `field` if the rows have
            it, or else one of the usual names.
        tokenizer: The one that made the shards, if `tok/meta.json` does not say. Prompts need none.
        min_share: The least share of an item that counts as a match.
        limit: The most matches to list of one item, which are its best. None lists them all.

    Returns:
        `item` (the benchmark's row, from 0), `share`, the place, `item_text`, and `text`, which is the
        match with a little context. For shards the place is `source`, `file` and `offset`, with the `origin`
        and `row` that the document was made from. For prompts it is `prompt` (its number), `file` and `row`.
        `attrs["items"]` is how many items were looked for.
    """
    if isinstance(min_share, bool) or not isinstance(min_share, int | float) or not 0 < min_share <= 1:
        raise ValueError(f"min_share must be above 0 and at most 1, not {min_share!r}")
    limit = None if limit is None else check_int("limit", limit)
    arguments = corpus_arguments(data, tokenizer)
    if isinstance(data, Corpus) or arguments is not None:
        corpus = data if arguments is None else Corpus(**arguments)
        for name in (arguments or {}).get("sources", ()):
            corpus.source(name)  # which refuses a path with no tokens
        known = corpus.load_tokenizer(tokenizer)
        if known is None:
            raise DataError(NO_TOKENIZER, place=corpus.data_dir)
        items = Benchmark(benchmark, field, known, min_share)
        columns, matches = ["source", "file", "offset", "origin", "row"], _in_shards(corpus, known, items)
    else:
        items = Benchmark(benchmark, field, None, min_share)
        prompts = _read(data, data_field or likely_field(data, field))
        columns, matches = ["prompt", "file", "row"], _in_prompts(prompts, items)
    table = pd.DataFrame(matches, columns=["item", "share", *columns, "text"])
    table = table.astype({name: kind for name, kind in _TYPES.items() if name in table})
    table = table.sort_values(["item", "share"], ascending=[True, False], kind="stable")
    table.insert(len(table.columns) - 1, "item_text", [items.texts[item] for item in table["item"]])
    table = (table.groupby("item").head(limit) if limit else table).reset_index(drop=True)
    table.attrs["items"] = items.count
    return table


class _Speller:
    """Reads tokens as words and marks, without regard to case, white space or how a word was split.

    A word's hash is a sum over its letters and its pairs of neighbouring letters, so each token brings a
    sum that is known beforehand, and only the pair across two tokens is left to add.
    """

    def __init__(self, pieces: Sequence[str]) -> None:
        # A space after each piece keeps pairs inside it. The extra piece stands for any higher id.
        folded = [piece.casefold() + " " for piece in (*pieces, "\N{REPLACEMENT CHARACTER}")]
        codes = _code_points("".join(folded))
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

    def words(self, tokens: np.ndarray, edges: np.ndarray = _NO_EDGES) -> tuple[np.ndarray, np.ndarray]:
        """Each word's hash, and its first token. `edges` are where a document begins, and so a word."""
        entries = self._table.take(tokens, mode="clip")
        sums, pairs = entries["sum"].copy(), entries["head"].astype(np.uint32)
        pairs[1:] *= entries["tail"][:-1]
        pairs[:1] = pairs[edges[edges < len(tokens)]] = 0
        starts = np.flatnonzero((pairs == 0) & (sums != 0))
        sums += pairs
        totals = np.zeros(len(tokens) + 1, np.uint32)
        sums.cumsum(out=totals[1:], dtype=np.uint32)
        return np.diff(totals.take(starts, mode="clip"), append=totals[-1:]), starts


@functools.lru_cache(maxsize=2)
def _speller(tokenizer: Tokenizer | None) -> _Speller:
    """With no tokenizer, it reads `_code_points`."""
    if tokenizer is None:
        return _Speller([chr(code) for code in range(_CHARACTERS)])
    return _Speller([tokenizer.piece(token) for token in range(tokenizer.vocab_size)])


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


class Benchmark:
    """A benchmark's items as runs of words, to be found among a `tokenizer`'s ids or else among characters.

    An item's own words are those outside boilerplate, and only they count towards its share. One with
    fewer of them than a run is looked for whole, as one run. Equal items are looked for once.

    Attributes:
        texts: Every item.
        count: How many of them are long enough to be looked for.
        margin: The tokens that a chunk needs on each side, to hold any match.
    """

    def __init__(self, rows: Any, field: Field, tokenizer: Tokenizer | None, share: float = _SHARE) -> None:
        self.texts, self._share, self._speller = read_items(rows, field), share, _speller(tokenizer)
        items = tokenizer.encode(self.texts) if tokenizer else list(map(_code_points, self.texts))
        by_words, short = dict[bytes, list[int]](), list[int]()
        for number, tokens in enumerate(items):
            words, _ = self._speller.words(np.array(tokens, np.int64))
            (short if len(words) < _FEWEST_WORDS else by_words.setdefault(words.tobytes(), [])).append(number)
        self.count, self._copies = len(items) - len(short), list(by_words.values())
        problem = f"under {_FEWEST_WORDS} words, and would be found anywhere by chance"
        if not self.count:
            raise DataError(f"Every item of the benchmark is {problem}. Name a field= with more text.")
        if short:
            warn(f"Not looked for: {counted(len(short), 'item')} ({some(short)}), being {problem}.")
        self.margin = 2 * max(map(len, items)) + 4 * _GAP
        self._index_runs(list(by_words))

    def _index_runs(self, items: list[bytes]) -> None:
        words = np.frombuffer(b"".join(items), np.uint32)
        sizes = np.array([len(each) // words.itemsize for each in items], np.int64)
        firsts = sizes.cumsum() - sizes
        self._item_of_word = np.arange(len(sizes)).repeat(sizes)

        hashes = Hashes(words)
        starts = ranges(firsts, np.maximum(sizes - _RUN + 1, 0))
        is_boilerplate = _boilerplate(hashes.runs(_RUN)[starts], self._item_of_word[starts], len(sizes))
        is_own = np.ones(len(words), bool)
        is_own[starts[is_boilerplate, None] + np.arange(_RUN)] = False
        is_whole = np.bincount(self._item_of_word[is_own], minlength=len(sizes)) < _RUN
        is_own |= is_whole[self._item_of_word]
        self._own_before = np.append(0, is_own.cumsum())
        self._own_words = self._own_before[firsts + sizes] - self._own_before[firsts]

        starts = starts[~is_boilerplate & ~is_whole[self._item_of_word[starts]]]
        self._run_starts = np.append(starts, firsts[is_whole])
        self._run_lengths = np.append(np.full(len(starts), _RUN), sizes[is_whole])
        self._index = RunIndex(hashes.between(self._run_starts, self._run_starts + self._run_lengths))

        # Each length would cost a pass over the data, so others are tried only where an item's opening is.
        is_odd = is_whole & (sizes != _RUN)
        openings = hashes.runs(_FEWEST_WORDS)[firsts[is_odd]]
        openings, lengths = np.unique([openings, sizes[is_odd].astype(np.uint64)], axis=1)
        self._openings, self._odd_lengths = RunIndex(openings), lengths.astype(np.int64)

    def find(self, chunk: Chunk) -> Iterator[tuple[int, float, int, int]]:
        """The item, share, start and stop of each match that starts in the chunk."""
        tokens, edges = chunk.tokens, chunk.edges
        words, word_starts = self._speller.words(tokens, edges)
        runs, places = self._find_runs(words)
        ends = places + self._run_lengths[runs]
        documents = edges.searchsorted(word_starts[places], side="right")
        is_inside = documents == edges.searchsorted(word_starts[ends - 1], side="right")
        items = self._item_of_word[self._run_starts[runs]]
        order = np.flatnonzero(is_inside)
        order = order[(items[order] * len(tokens) + places[order]).argsort()]
        runs, places, ends, documents, items = np.array([runs, places, ends, documents, items])[:, order]

        opens = np.ones(len(runs), bool)
        opens[1:] = (np.diff(items) != 0) | (np.diff(documents) != 0) | (np.diff(places) > _GAP)
        firsts = np.flatnonzero(opens)
        shares = self._words_covered(runs, opens.cumsum() - 1) / self._own_words[items[firsts]]
        starts = word_starts[places[firsts]]
        stops = np.append(word_starts, len(tokens))[np.maximum.reduceat(ends, firsts)]
        for at in np.flatnonzero((shares >= self._share) & (chunk.start <= starts) & (starts < chunk.stop)):
            for item in self._copies[items[firsts[at]]]:
                yield item, float(shares[at]), int(starts[at]), int(stops[at])

    def _find_runs(self, words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each occurrence of a run: its number, and its first word."""
        hashes = Hashes(words)
        runs, places = self._index.find(hashes.runs(_RUN))
        if not self._odd_lengths.size:
            return runs, places
        opened, starts = self._openings.find(hashes.runs(_FEWEST_WORDS))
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
    (own, starts), (others, _) = (_speller(None).words(_code_points(each)) for each in (text, other))
    length = max(min(_RUN, len(own), len(others)), 1)
    _, places = RunIndex(np.unique(Hashes(others).runs(length))).find(Hashes(own).runs(length))
    is_shared = np.zeros(len(own) + 2, bool)  # with a word that is not, at each end
    is_shared[places[:, None] + np.arange(1, length + 1)] = True
    changes = np.flatnonzero(is_shared[1:] != is_shared[:-1])
    bounds = np.append(starts, len(text))[changes].reshape(-1, 2).tolist()
    return [(start, start + len(text[start:stop].rstrip())) for start, stop in bounds]


def _boilerplate(hashes: np.ndarray, items: np.ndarray, count: int) -> np.ndarray:
    """Whether each run recurs many times in the benchmark or, in a small one, in most of its items."""
    _, kinds, repeats = np.unique(hashes, return_inverse=True, return_counts=True)
    holders = np.bincount(np.unique(kinds * count + items) // max(count, 1))
    return ((repeats > _MOST_REPEATS) | (holders > max(2, count / 2)))[kinds]


def _in_shards(corpus: Corpus, tokenizer: Tokenizer, benchmark: Benchmark) -> Iterator[tuple[Any, ...]]:
    with Progress("Comparing", " tokens", sum(corpus.sizes.values())) as progress:
        for span in (span for name in corpus.sizes for span in spans(corpus.source(name))):
            for chunk in span.chunks(benchmark.margin):
                for item, share, start, stop in benchmark.find(chunk):
                    offset = chunk.first + start
                    [origin], [row] = span.shard.origins([offset])
                    ids = chunk.tokens[_context(chunk, start, stop, _CONTEXT_TOKENS)].tolist()
                    text = tokenizer.decode(ids[:-1] if ids[-1] == corpus.eos_id else ids)
                    yield item, share, span.source.name, span.shard.path, offset, origin, row, text
                progress.update(chunk.stop - chunk.start)


class _Prompt(NamedTuple):
    number: int  # among all the rows, from 0
    file: str
    row: int
    text: str


def _in_prompts(prompts: Iterable[_Prompt], benchmark: Benchmark) -> Iterator[tuple[Any, ...]]:
    """Prompts are laid end to end, so that a batch of them is searched as a chunk of a shard is."""
    with Progress("Comparing", " rows") as progress:
        for batch in batched(prompts, CHUNK, lambda each: len(each.text)):
            joined = "".join(each.text for each in batch)
            edges = np.cumsum([0, *(len(each.text) for each in batch)])
            chunk = Chunk(0, _code_points(joined), edges, 0, len(joined))
            for item, share, start, stop in benchmark.find(chunk):
                *place, _ = batch[edges.searchsorted(start, side="right") - 1]
                yield item, share, *place, joined[_context(chunk, start, stop, _CONTEXT_CHARACTERS)]
            progress.update(len(batch))


def _context(chunk: Chunk, start: int, stop: int, reach: int) -> slice:
    """A match, widened within its document."""
    opening = chunk.edges[chunk.edges <= start].max(initial=0)
    closing = chunk.edges[chunk.edges > start].min(initial=len(chunk.tokens))
    return slice(max(start - reach, opening), min(stop + reach, closing))


def best_matches(matches: pd.DataFrame) -> pd.DataFrame:
    """Each item's best match, the highest shares first, with `places`: how many it has."""
    counted_matches = matches.assign(places=matches.groupby("item")["item"].transform("size"))
    return counted_matches.sort_values("share", ascending=False, kind="stable").drop_duplicates("item")


def describe_matches(matches: pd.DataFrame, most: int) -> list[str]:
    """A line for each of the items with the highest shares."""
    best = best_matches(matches)[:most].itertuples()
    return [
        f"{each.share:.0%} of item {each.item} is in {place_of(each)}: {opening_of(each.item_text)}"
        for each in best
    ]


def opening_of(text: str) -> str:
    line = " ".join(text[: 4 * _OPENING].split())
    return repr(line if len(line) <= _OPENING else line[:_OPENING] + "...")


def read_items(benchmark: Any, field: Field) -> list[str]:
    """Strings in a list are the items themselves."""
    is_one_pass = isinstance(benchmark, Iterator) and not isinstance(benchmark, Loader)
    if is_one_pass or getattr(benchmark, "ndim", None) == 1:
        benchmark = list(benchmark)
    if isinstance(benchmark, list | tuple) and any(isinstance(each, str) for each in benchmark):
        texts = list(map(str, benchmark))
        # A glob or a mistyped path would be looked for as a text, and the data called clean.
        unspaced = texts if all(text.isascii() and len(text.split()) == 1 for text in texts) else []
        if path := next(filter(os.path.isfile, texts), None) or next(iter(unspaced), None):
            raise DataError(f"A string in a list is an item's text. For a file, write Path({path!r}).")
        benchmark = [{"text": text} for text in benchmark]
    items = [each.text for each in _read(benchmark, field, is_benchmark=True)]
    if not items:
        raise DataError("The benchmark has no rows. Check its path.")
    return items


def likely_field(rows: Any, field: Field) -> Field:
    """`field`, which was given for other data, if the first of these rows has it too."""
    if field and not isinstance(rows, RLJSONLDataset):
        with contextlib.suppress(DataError):
            next(_read(rows, field))
            return field
    return None


def _read(rows: Any, field: Field, is_benchmark: bool = False) -> Iterator[_Prompt]:
    """A bad row of a benchmark is an error. One of prompts, which no loader would deliver, is counted."""

    def text_in(record: dict[str, Any], unit: str) -> str:
        content = content_of(record, field, unit)
        if isinstance(content, str):
            return content
        if isinstance(content, list):  # the later turns follow answers that the model has yet to give
            return content[0] if is_benchmark else "\n".join(content)
        unasked = (*SYSTEM_ROLES, "assistant") if is_benchmark else ()
        return "\n".join(text_of(turn) for turn in content.messages if turn["role"] not in unasked)

    field = check_field(field)
    if isinstance(rows, RLJSONLDataset):
        field = field or rows._renderer.field
        for number, each in enumerate(rows._rows.each("Reading prompts")):
            text = text_in(each.record(), each.file.unit)
            yield _Prompt(number, each.file.name, each.ordinal, text)
        return
    if isinstance(rows, Loader):  # it has no end
        raise ValueError(f"A {type(rows).__name__} cannot be searched. Give its data.")
    before = 0
    for source in find_sources(rows, list if is_benchmark else without_held_out):
        records = Records(source, on_bad_line="skip")
        for block in records.blocks():
            good = records.read_block(block, functools.partial(text_in, unit=records.unit))
            if records.skipped and (is_benchmark or records.skipped == records.count):
                raise DataError(records.first_skipped)
            yield from (_Prompt(before + row, records.name, row, text) for row, _, text in good)
        before += records.count
        if records.skipped:
            share = f"{records.skipped:,} of {records.count:,} rows"
            warn(f"{share} have no usable text, so were not compared. The first is {records.first_skipped}")
