"""One row of a batch as text, with its documents' edges, its cuts and what is not trained on."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from nbkit.analysis.tokens.stats import document_edges
from nbkit.mixture.batch import TokenBatch
from nbkit.mixture.corpus import Corpus, get_source
from nbkit.plots.style import escape

EDGE = '<span class="nbkit-eos">¶</span>'
CUT = '<span class="nbkit-cut" title="The rest of this document is in another row">✂</span>'
_MOST_DOCUMENTS = 8  # in a row that is shortened

Decode = Callable[[list[int]], str]


class Part(NamedTuple):
    """What a row holds of one document."""

    ids: np.ndarray
    trained: np.ndarray
    lacks_start: bool
    lacks_end: bool


def parts_of(batch: TokenBatch, row: int, pieces: pd.DataFrame, corpus: Corpus) -> Iterator[Part]:
    """`pieces` are the row's lines of `locate`. The EOS that only marks an edge is left out."""
    ids = batch.inp[row].numpy()
    trained = np.roll(batch.loss_mask[row].numpy(), 1)  # the mask is of targets, which lie one token on
    first = 0
    for source, file, offset, tokens in pieces[["source", "file", "offset", "tokens"]].to_numpy():
        shard = next(shard for shard in corpus.shards(source) if shard.path == file)
        edges = document_edges(corpus, source, shard, offset, offset + tokens) - offset + first
        mark = 0 if get_source(corpus, source).delimiter == "before" else -1
        for start, stop in itertools.pairwise(np.union1d(edges, [first, first + tokens]).tolist()):
            # Nothing predicts the first token. Dimming it in every document would only be noise.
            trained[start] = trained[start + 1] if stop > start + 1 else True
            columns = np.arange(start, stop)
            if (start if mark == 0 else stop) in edges and ids[columns[mark]] == corpus.eos_id:
                columns = np.delete(columns, mark)
            yield Part(ids[columns], trained[columns], start not in edges, stop not in edges)
        first += tokens


def row_html(parts: list[Part], most: int, decode: Decode) -> str:
    """About `most` tokens. A longer row shows the start of each document, so that its cuts stay in sight."""
    kept, room = parts, most
    if sum(len(part.ids) for part in parts) > most:
        kept = parts[:_MOST_DOCUMENTS]
        room = most // len(kept)
    texts = []
    for part in kept:
        text = _dimmed(part.ids[:room], part.trained[:room], decode) + (" …" if len(part.ids) > room else "")
        texts.append((CUT if part.lacks_start else "") + text + (CUT if part.lacks_end else ""))
    return EDGE.join(texts + (["…"] if len(kept) < len(parts) else []))


def _dimmed(ids: np.ndarray, trained: np.ndarray, decode: Decode) -> str:
    html = ""
    for run in np.split(np.arange(len(ids)), np.flatnonzero(np.diff(trained)) + 1):
        text = escape(decode(ids[run].tolist())).replace("\n", "↵")
        html += text if trained[run].all() else f'<span class="nbkit-untrained">{text}</span>'
    return html
