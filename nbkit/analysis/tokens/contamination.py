"""Which of a benchmark's items occur in shards or prompts?"""

import heapq
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from nbkit.analysis.tokens.items import FEWEST_WORDS, GAP, Items
from nbkit.analysis.tokens.runs import Speller, character_speller, code_points
from nbkit.analysis.tokens.stats import document_marks
from nbkit.analysis.tokens.texts import Text, field_of, is_prose, read_texts, rereadable
from nbkit.core.errors import DataError, check_int, counted, some, warn
from nbkit.core.files import local_path
from nbkit.core.progress import Progress
from nbkit.formats.fields import Field
from nbkit.formats.tokenizer import Tokenizer
from nbkit.mixture.corpus import Corpus, get_source, shards_by_source, tokenizer_of
from nbkit.mixture.shards import ENDINGS, at_path_or_prefix
from nbkit.prompts.dataset import RLJSONLDataset

_CHUNK = 1 << 16  # tokens or characters; the matcher's arrays then stay in the processor's cache
_MARGINS_PER_CHUNK = 16  # at least, so that long items do not have most tokens read twice
_CONTEXT_TOKENS, _CONTEXT_CHARACTERS = 24, 120  # on each side of a match
_OPENING = 60  # characters of an item, in a line about it
_TYPES = {"item": int, "share": float, "offset": int, "prompt": int, "row": int}


class _InShard(NamedTuple):
    source: str
    file: str
    offset: int
    context: np.ndarray  # the match's tokens, and a few on each side


_Found = tuple[int, float, Any]  # the item, as Items numbers them, its share, and an _InShard or a Text


def contamination(
    data: Any,
    benchmark: Any,
    *,
    field: Field = None,
    data_field: Field = None,
    tokenizer: Any = None,
    min_share: float = 0.5,
    limit: int | None = 100,
) -> pd.DataFrame:
    """The places where a benchmark's items occur in the data, a row a match. All the data is read.

    An item matches where `min_share` of its words lie in runs of 8 that occur close together in one
    document. Case, white space and the way words are split into tokens do not matter, and what many items
    have in common, such as an instruction, does not count. An item of 4 to 7 words must occur whole.

    Args:
        data: A data folder, whose train split is read, a `Corpus`, or the paths or globs of shards. Or
            prompts: an `RLJSONLDataset`, or anything that it takes as `paths`. None is `$NBKIT_DATA`, or
            else nbkit's samples.
        benchmark: Anything that `RLJSONLDataset` takes as `paths`, such a dataset, or a list of texts.
        field: Where a benchmark's row has its text, as for `RLJSONLDataset`. A chat is its user turns.
        data_field: The same for prompts. None takes a dataset's own, or else `field` if the rows have
            it, or else one of the usual names.
        tokenizer: The one that made the shards, if `tok/meta.json` does not say. Prompts need none.
        min_share: The least share of an item that counts as a match.
        limit: The most matches to keep of one item, which are its best. None keeps them all.

    Returns:
        `item` (the benchmark's row, from 0), `share`, the place, `item_text`, and `text`, which is the
        match with a little context. The place is `source`, `file` and `offset` for shards, and `prompt`
        (its number), `file` and `row` for prompts. `attrs["items"]` is how many items were looked for.
    """
    if isinstance(min_share, bool) or not isinstance(min_share, int | float) or not 0 < min_share <= 1:
        raise ValueError(f"min_share must be above 0 and at most 1, not {min_share!r}")
    limit = None if limit is None else check_int("limit", limit)
    data, benchmark = rereadable(data), rereadable(benchmark)
    corpus, known = _open_shards(data, tokenizer)
    texts = list(read_texts(benchmark, field, asked_only=True))
    if corpus is not None and known is not None:
        encoded = known.encode([each.text for each in texts])
        items = Items([np.array(ids, np.int64) for ids in encoded], Speller.of(known))
        found = _search_shards(corpus, items, min_share)
        columns = ["source", "file", "offset"]
    else:
        items = Items([code_points(each.text) for each in texts], character_speller())
        data_field = field_of(data, data_field, field)
        found = _search_prompts(read_texts(data, data_field), items, min_share)
        columns = ["prompt", "file", "row"]
    _report_short([texts[number].number for number in items.too_short], len(texts))

    best, counts = _keep_best(found, limit)
    rows = []
    for item, share, place in best:
        *where, text = _decode(place, known) if known else _locate(place, data)
        rows += [(texts[copy].number, share, *where, texts[copy].text, text) for copy in items.copies[item]]
    many = sorted(texts[items.copies[item][0]].number for item in counts if limit and counts[item] > limit)
    if many:
        warn(f"Only the best {limit:,} matches are listed of item {some(many)}. For all, pass limit=None.")
    table = pd.DataFrame(rows, columns=["item", "share", *columns, "item_text", "text"])
    table = table.astype({name: _TYPES.get(name, str) for name in table.columns})
    table = table.sort_values("item", kind="stable", ignore_index=True)
    table.attrs["items"] = len(texts) - len(items.too_short)
    return table


def place_of(match: Any) -> str:
    """Where a row of `contamination`'s table was found, in words."""
    if hasattr(match, "source"):
        return f"{match.source}, {os.path.basename(match.file)}, token {match.offset:,}"
    return f"{os.path.basename(match.file)}, row {match.row:,}"


def describe_match(match: Any) -> str:
    opening = " ".join(match.item_text[:200].split())
    opening = opening if len(opening) <= _OPENING else opening[:_OPENING] + "..."
    return f"{match.share:.0%} of item {match.item} is in {place_of(match)}: {opening!r}"


def best_matches(matches: pd.DataFrame) -> pd.DataFrame:
    """Each item's best match, the highest shares first, with `places`: how many it has."""
    counted_matches = matches.assign(places=matches.groupby("item")["item"].transform("size"))
    return counted_matches.sort_values("share", ascending=False, kind="stable").drop_duplicates("item")


def _open_shards(data: Any, tokenizer: Any) -> tuple[Corpus, Tokenizer] | tuple[None, None]:
    """Nothing, if the data is prompts."""
    paths = _paths_in(data)
    if data is None or isinstance(data, Corpus):
        corpus = data or Corpus()
    elif len(paths) == 1 and ((paths[0] / "tok").is_dir() or paths[0].name == "tok"):
        corpus = Corpus(paths[0], eos_id=_eos_id(paths[0], tokenizer))
    elif len(paths) == 1 and paths[0].parent.name == "tok" and paths[0].is_dir():
        corpus = Corpus(paths[0].parents[1], paths[0].name, eos_id=_eos_id(paths[0].parents[1], tokenizer))
    elif any(map(_holds_shards, paths)):
        corpus = Corpus(sources=map(str, paths), eos_id=_eos_id(paths[0], tokenizer))
    else:
        return None, None
    known = tokenizer_of(corpus, tokenizer)
    if known is None:
        raise _no_tokenizer(corpus.data_dir)
    empty = [path for path in paths if len(paths) > 1 and str(path) not in corpus.sizes]
    if empty or not corpus.sizes:
        raise DataError(
            "there are no tokens to search. Check the path.", place=some(empty) or corpus.data_dir or data
        )
    return corpus, known


def _paths_in(data: Any) -> list[Path]:
    given = data if isinstance(data, list | tuple) else [data]
    if is_prose(data) or not all(isinstance(each, str | os.PathLike) for each in given):
        return []
    return [Path(os.path.abspath(local_path(each))) for each in given]


def _holds_shards(pattern: Path) -> bool:
    found = at_path_or_prefix(pattern)
    return any(each.suffix in (*ENDINGS, ".idx") for path in found for each in (path, *path.glob("*")))


def _eos_id(path: Path, tokenizer: Any) -> int | None:
    """The tokenizer's, unless a meta.json describes the shards."""
    folders = [path / "tok", *(each for each in (path, *path.parents) if each.name == "tok")]
    if any((folder / "meta.json").is_file() for folder in folders):
        return None
    if tokenizer is None:
        raise _no_tokenizer(path)
    return Tokenizer(tokenizer).eos_id


def _no_tokenizer(place: object) -> DataError:
    return DataError(
        "no tok/meta.json names the tokenizer that made these shards, so they cannot be compared with text. "
        "Pass tokenizer= (on the command line, --tokenizer).",
        place=place,
    )


def _report_short(numbers: list[int], total: int) -> None:
    problem = f"under {FEWEST_WORDS} words, and would be found anywhere by chance"
    if len(numbers) == total:
        raise DataError(f"Every item of the benchmark is {problem}. Name a field with more text.")
    if numbers:
        warn(f"Not looked for: {counted(len(numbers), 'item')} ({some(numbers)}), being {problem}.")


def _search_shards(corpus: Corpus, items: Items, min_share: float) -> Iterator[_Found]:
    """Chunks are read with margins, and a match belongs to the one that it starts in."""
    margin = 2 * items.most_tokens + 4 * GAP
    step = max(_CHUNK, _MARGINS_PER_CHUNK * margin)
    with Progress("Comparing", " tokens", sum(corpus.sizes.values())) as progress:
        for source, shards in shards_by_source(corpus).items():
            delimiter = get_source(corpus, source).delimiter
            for shard, start in ((each, start) for each in shards for start in range(0, each.tokens, step)):
                first, last = max(start - margin, 0), min(start + step + margin, shard.tokens)
                tokens = shard.read(first, last)
                edges = document_marks(delimiter, corpus.eos_id, shard, first, tokens) - first
                matches = items.match(tokens, edges, min_share)
                for item, share, begin, end in zip(*(each.tolist() for each in matches), strict=True):
                    if start <= first + begin < start + step:
                        low, high = _context(begin, end, edges, len(tokens), _CONTEXT_TOKENS)
                        high -= high > end and tokens[high - 1].item() == corpus.eos_id
                        yield (
                            item,
                            share,
                            _InShard(source, shard.path, first + begin, tokens[low:high].copy()),
                        )
                progress.update(min(step, shard.tokens - start))


def _search_prompts(prompts: Iterable[Text], items: Items, min_share: float) -> Iterator[_Found]:
    with Progress("Comparing", " rows") as progress:
        for batch in _batches(prompts):
            joined = "".join(each.text for each in batch)
            edges = np.cumsum([0, *(len(each.text) for each in batch)])
            matches = items.match(code_points(joined), edges, min_share)
            for item, share, begin, end in zip(*(each.tolist() for each in matches), strict=True):
                low, high = _context(begin, end, edges, len(joined), _CONTEXT_CHARACTERS)
                prompt = batch[edges.searchsorted(begin, side="right") - 1]
                yield item, share, prompt._replace(text=joined[low:high])
            progress.update(len(batch))


def _batches(prompts: Iterable[Text]) -> Iterator[list[Text]]:
    batch, size = [], 0
    for prompt in prompts:
        batch.append(prompt)
        size += len(prompt.text)
        if size >= _CHUNK:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _context(begin: int, end: int, edges: np.ndarray, size: int, reach: int) -> tuple[int, int]:
    """A match, widened within its document."""
    after = int(edges.searchsorted(begin, side="right"))
    opening = int(edges[after - 1]) if after else 0
    closing = int(edges[after]) if after < len(edges) else size
    return max(begin - reach, opening), min(end + reach, closing)


def _keep_best(found: Iterable[_Found], limit: int | None) -> tuple[list[_Found], Counter[int]]:
    """Each item's best matches, the earlier first among equals, and how many it had."""
    heaps: dict[int, list[tuple[float, int, Any]]] = defaultdict(list)
    counts: Counter[int] = Counter()
    for item, share, place in found:
        counts[item] += 1
        push = heapq.heappushpop if limit and counts[item] > limit else heapq.heappush
        push(heaps[item], (share, -counts[item], place))
    ranked = {item: sorted(heap, reverse=True) for item, heap in heaps.items()}
    return [(item, share, place) for item in ranked for share, _, place in ranked[item]], counts


def _decode(place: _InShard, tokenizer: Tokenizer) -> tuple[Any, ...]:
    return place.source, place.file, place.offset, tokenizer.decode(place.context.tolist())


def _locate(prompt: Text, data: Any) -> tuple[Any, ...]:
    row = data.origin(prompt.number)[1] if isinstance(data, RLJSONLDataset) else prompt.row
    return prompt.number, prompt.file, row, prompt.text
