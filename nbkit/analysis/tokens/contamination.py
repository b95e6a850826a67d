"""Which of a benchmark's items occur in shards or prompts?"""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from nbkit.analysis.tokens.matcher import FEWEST_WORDS, Items, character_speller, code_points, token_speller
from nbkit.analysis.tokens.stats import CHUNK, Chunk, spans
from nbkit.core.errors import DataError, check_int, counted, some, warn
from nbkit.core.files import without_held_out
from nbkit.core.progress import Progress
from nbkit.formats.chat import SYSTEM_ROLES, text_of
from nbkit.formats.fields import Field, check_field, content_of
from nbkit.formats.records import Records, is_named_as_rows
from nbkit.formats.tokenizer import Tokenizer
from nbkit.mixture.corpus import Corpus, corpus_arguments
from nbkit.mixture.shards import ENDINGS
from nbkit.prompts.dataset import RLJSONLDataset
from nbkit.prompts.index import find_sources

MIN_SHARE = 0.5
NO_TOKENIZER = "no tok/meta.json names the tokenizer, so text cannot be compared. Pass tokenizer=."

_CONTEXT_TOKENS, _CONTEXT_CHARACTERS = 24, 120  # on each side of a match
_OPENING = 60  # characters of an item, in a line about it
_TYPES = {"item": int, "share": float, "offset": int, "prompt": int, "row": "Int64"}


def contamination(
    data: Any,
    benchmark: Any,
    *,
    field: Field = None,
    data_field: Field = None,
    tokenizer: Any = None,
    min_share: float = MIN_SHARE,
    limit: int | None = None,
) -> pd.DataFrame:
    """The places where a benchmark's items occur in the data, a row a match. All the data is read.

        found = contamination("data", "gsm8k/test.jsonl", field="question")

    An item matches where `min_share` of its words lie in runs of 8 that occur close together in one
    document. Case, white space and the way words are split into tokens do not matter, and what many items
    have in common, such as an instruction, does not count. An item of 4 to 7 words must occur whole.

    Args:
        data: A data folder, whose train split is read, a `Corpus`, or the paths or globs of shards. Or
            prompts: an `RLJSONLDataset`, anything that it takes as `paths`, or a list of texts. Every turn
            of a chat is searched, before any truncation. None is `$NBKIT_DATA`, or else nbkit's samples.
        benchmark: Prompts, in any of those forms. A row with no usable text is an error. A list of strings
            is paths if each has a data file's ending, or a slash and no space.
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
    data = _as_rows(data)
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


class Benchmark:
    """A benchmark's items, to be found among a `tokenizer`'s ids or, with none, among characters."""

    def __init__(
        self, rows: Any, field: Field, tokenizer: Tokenizer | None, share: float = MIN_SHARE
    ) -> None:
        self.texts = read_items(rows, field)
        if not self.texts:
            raise DataError("The benchmark has no rows. Check its path.")
        if tokenizer is None:
            self._items = Items([code_points(text) for text in self.texts], character_speller())
        else:
            encoded = [np.array(ids, np.int64) for ids in tokenizer.encode(self.texts)]
            self._items = Items(encoded, token_speller(tokenizer))
        self._share = share
        self.margin = self._items.margin
        short = self._items.too_short
        self.count = len(self.texts) - len(short)
        problem = f"under {FEWEST_WORDS} words, and would be found anywhere by chance"
        if not self.count:
            raise DataError(f"Every item of the benchmark is {problem}. Name a field= with more text.")
        if short:
            warn(f"Not looked for: {counted(len(short), 'item')} ({some(short)}), being {problem}.")

    def find(self, chunk: Chunk) -> Iterator[tuple[int, float, int, int]]:
        """The item, share, start and stop of each match that starts in the chunk."""
        matches = self._items.match(chunk.tokens, chunk.edges, self._share)
        for item, share, start, stop in zip(*(each.tolist() for each in matches), strict=True):
            if chunk.start <= start < chunk.stop:
                yield from ((copy, share, start, stop) for copy in self._items.copies[item])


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
        for batch in _batches(prompts):
            joined = "".join(each.text for each in batch)
            edges = np.cumsum([0, *(len(each.text) for each in batch)])
            chunk = Chunk(0, code_points(joined), edges, 0, len(joined))
            for item, share, start, stop in benchmark.find(chunk):
                *place, _ = batch[edges.searchsorted(start, side="right") - 1]
                yield item, share, *place, joined[_context(chunk, start, stop, _CONTEXT_CHARACTERS)]
            progress.update(len(batch))


def _batches(prompts: Iterable[_Prompt]) -> Iterator[list[_Prompt]]:
    batch, size = [], 0
    for prompt in prompts:
        batch.append(prompt)
        size += len(prompt.text)
        if size >= CHUNK:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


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


def place_of(row: Any) -> str:
    """Where a row of `contamination`'s table, or of `Corpus.documents`, lies."""
    if hasattr(row, "offset"):
        return describe_place(row.source, row.file, row.offset, row.origin, row.row)
    return f"{os.path.basename(row.file)}, row {row.row:,}"


def describe_place(source: str, file: str, offset: int, origin: Any = None, row: Any = None) -> str:
    """A place in a shard, and the input that its document was made from."""
    place = f"{source}, {os.path.basename(file)}, token {offset:,}"
    return f"{place} (from {origin}, row {row:,})" if pd.notna(origin) else place


def _as_rows(source: Any) -> Any:
    """Texts as rows. Strings in a list are texts, unless all are spelt as paths, like "a.jsonl" or "a/b"."""
    is_one_pass = isinstance(source, Iterator) and not hasattr(source, "state_dict")  # a loader has no end
    if is_one_pass or getattr(source, "ndim", None) == 1:
        source = list(source)
    if not isinstance(source, list | tuple) or not any(isinstance(each, str) for each in source):
        return source
    if any(isinstance(each, os.PathLike) for each in source) or all(_is_path(str(each)) for each in source):
        return source
    if all(os.path.exists(str(each)) for each in source):
        raise DataError(f"{source[0]!r} may be a text or a path. Give a path as a Path, or a text as a row.")
    return [{"text": text} for text in source]


def _is_path(name: str) -> bool:
    is_folder = " " not in name and ("/" in name or os.sep in name)
    return is_folder or is_named_as_rows(Path(name)) or name.endswith((*ENDINGS, ".idx"))


def read_items(benchmark: Any, field: Field) -> list[str]:
    return [each.text for each in _read(_as_rows(benchmark), field, is_benchmark=True)]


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
