"""Places in shards as people read them: where they are, and the text there."""

import itertools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from nbkit.formats.tokenizer import Tokenizer
from nbkit.mixture.corpus import Corpus

_SHOWN_BEFORE, _SHOWN_AFTER = 60, 400  # tokens


def place_of(row: Any) -> str:
    """Where a row of `contamination`'s table, or of `Corpus.documents`, lies."""
    if hasattr(row, "offset"):
        return describe_place(row.source, row.file, row.offset, row.origin, row.row)
    return f"{os.path.basename(row.file)}, row {row.row:,}"


def describe_place(source: str, file: str, offset: int, origin: Any = None, row: Any = None) -> str:
    """A place in a shard, and the input that its document was made from."""
    place = f"{source}, {os.path.basename(file)}, token {offset:,}"
    return f"{place} (from {origin}, row {row:,})" if pd.notna(origin) else place


def excerpts(places: pd.DataFrame, corpus: Corpus, tokenizer: Tokenizer | None) -> pd.DataFrame:
    """The places with their documents, and the text `before` and `after` each."""
    documents = corpus.documents(places, most_tokens=0).assign(before="", after="")
    for _, shard, rows, offsets in corpus.by_shard(places):
        for row, offset in zip(rows.tolist(), offsets.tolist(), strict=True):
            start, size = map(int, documents[["start", "tokens"]].iloc[row])
            first, last = max(offset - _SHOWN_BEFORE, start), min(offset + _SHOWN_AFTER, start + size)
            before, after = spell(shard.read(first, last), [offset - first], tokenizer)
            documents.iloc[row, -2] = f"…{before}" if first > start else before
            documents.iloc[row, -1] = f"{after}…" if last < start + size else after
    return documents


def spell(ids: np.ndarray, cuts: Sequence[int], tokenizer: Tokenizer | None) -> list[str]:
    """The text of some tokens, in pieces. It is decoded whole, since a cut may lie inside a character."""

    def text_to(stop: int) -> str:
        text = tokenizer.decode(ids[:stop]) if tokenizer else "".join(f"<id {each}>" for each in ids[:stop])
        return text.strip("\N{REPLACEMENT CHARACTER}")

    whole, ends = text_to(len(ids)), [len(text_to(cut)) for cut in cuts]
    return [whole[start:stop] for start, stop in itertools.pairwise([0, *ends, len(whole)])]
