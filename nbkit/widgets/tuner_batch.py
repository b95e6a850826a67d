"""The tuner's Batch tab: the rows that a real MixtureLoader gives, as text."""

import itertools
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import ipywidgets as w
import numpy as np
import pandas as pd

from nbkit.core.errors import counted, some, warn
from nbkit.core.quantities import parse_count
from nbkit.mixture.batch import TokenBatch
from nbkit.mixture.corpus import Corpus
from nbkit.mixture.loader import MixtureLoader
from nbkit.mixture.spec import Mixture
from nbkit.plots.style import escape
from nbkit.widgets.browser import Browser, checkbox, dropdown, text_box

EDGE = '<span class="nbkit-eos">¶</span>'
CUT = '<span class="nbkit-cut" title="The rest of this document is in another row">✂</span>'
# The first of each is the loader's default.
_PACKINGS = [("Windows", "windows"), ("Whole documents", "documents")]
# A menu shows a value of None as no choice.
_PACKINGS_OF_CHATS = [("Windows, but whole chats", ""), _PACKINGS[1], ("Windows, cutting chats", "windows")]
_ROWS = 4  # on a page
_PREVIEW_TOKENS, _PREVIEW_DOCUMENTS = 128, 8  # of a row that is shortened


class _Part(NamedTuple):
    """What a row holds of one document."""

    ids: np.ndarray
    trained: np.ndarray
    lacks_start: bool
    lacks_end: bool
    origin: str | None  # the input file and its row, if nbkit made the shard
    row: int | None


class BatchView(w.VBox):
    def __init__(self, corpus: Corpus, tokenizer: Any, colours: Mapping[str, str], masked: list[str]) -> None:
        self._corpus, self._colours, self._masked = corpus, colours, masked
        self._tokenizer = corpus.load_tokenizer(tokenizer)
        if self._tokenizer is None:
            warn("No tokenizer is known, so the batch shows token ids. Set `tokenizer` to see text.")
        self.step, self.whole, self._text = text_box("Step", 150, "0"), checkbox("Whole rows"), w.HTML()
        self.packing = dropdown("Packing", _PACKINGS_OF_CHATS if masked else _PACKINGS)
        controls = [self.step, self.packing, self.whole]
        self.rows = Browser("row", per_page=_ROWS, select=False, controls=controls)
        self._loader: MixtureLoader | None = None  # while it lives, the next one shares its plans of chats
        super().__init__([self.rows, self._text])

    def loader_for(self, mixture: Mixture) -> MixtureLoader:
        """Given nothing but what Save writes, so its batches are the training job's."""
        alone: dict[str, Any] = {"stream": False, "rank": 0, "world_size": 1, "device": "cpu"}
        self._loader = MixtureLoader("train", mixture, data_dir=self._corpus, **alone)
        return self._loader

    def draw(self, mixture: Mixture) -> None:
        page = ""
        try:
            page = self._html(mixture, parse_count(self.step.value, "Step"))
        finally:  # after an error, the last batch must not stand
            self._text.value = page

    def _html(self, mixture: Mixture, step: int) -> str:
        loader = self.loader_for(mixture)
        batch, pieces = loader.batch(step), loader.locate(step, pieces=True)
        self.rows.show(pd.DataFrame(index=range(loader.B)), stay=True)
        key = f"{EDGE} divides documents, and {CUT} marks a cut."
        if self._masked:
            key += " Dim text is not trained on."
        strip = "".join(
            f'<i title="{escape(name)}" style="background:{self._colours[name]}"></i>'
            for name in pieces.groupby("row")["source"].first()
        )
        shape = f"{loader.B} rows of {loader.T:,} tokens, seed {loader.seed}"
        rows = (self._row_html(batch, row, pieces[pieces["row"] == row]) for row in self.rows.on_page.index)
        return (
            f'<div class="nbkit-muted">{shape}, after {step * loader.B * loader.T:,} tokens. '
            f'{key}</div><div class="nbkit-strip">{strip}</div>{"".join(rows)}'
        )

    def _row_html(self, batch: TokenBatch, row: int, pieces: pd.DataFrame) -> str:
        parts, T = list(self._parts(batch, row, pieces)), batch.inp.shape[1]
        source, file, offset = pieces[["source", "file", "offset"]].iloc[0]
        cut = sum(part.lacks_start or part.lacks_end for part in parts)
        facts = [f"{counted(len(parts), 'document')}, {cut or 'none'} cut"]
        if source in self._masked:
            facts.append(f"{batch.loss_mask[row].float().mean():.0%} trained on")
        if padding := T - pieces["tokens"].sum():
            facts.append(f"{padding / T:.0%} padding")
        facts += [
            *_origins(parts[:_PREVIEW_DOCUMENTS]),
            escape(f"{os.path.basename(file)}, token {offset:,}"),
        ]
        text = self._text_html(parts, T if self.whole.value else _PREVIEW_TOKENS)
        return (
            f'<div class="nbkit-batch-row" style="--colour:{self._colours[source]}">'
            f'{row}. <b>{escape(source)}</b> <span class="nbkit-muted">{" · ".join(facts)}</span>'
            f'<div class="nbkit-text">{text}</div></div>'
        )

    def _parts(self, batch: TokenBatch, row: int, pieces: pd.DataFrame) -> Iterator[_Part]:
        """`pieces` are the row's lines of `locate`. The EOS that only marks an edge is left out."""
        ids, first = batch.inp[row].numpy(), 0
        trained = np.roll(batch.loss_mask[row].numpy(), 1)  # the mask is of targets, which lie one token on
        for name, file, offset, tokens in pieces[["source", "file", "offset", "tokens"]].to_numpy():
            source = self._corpus.source(name)
            shard = next(shard for shard in source.shards if shard.path == file)
            edges = source.edges(shard, offset, offset + tokens)
            places = np.union1d(edges, [offset, offset + tokens])
            mark = 0 if source.delimiter == "before" else -1
            spans = itertools.pairwise(places.tolist())
            for (start, stop), origin, number in zip(spans, *shard.origins(places[:-1]), strict=True):
                columns = np.arange(start, stop) - offset + first
                # Nothing predicts the first token. Dimming it in every document would only be noise.
                trained[columns[0]] = trained[columns[1]] if len(columns) > 1 else True
                if (start, stop)[mark] in edges and ids[columns[mark]] == source.eos_id:
                    columns = np.delete(columns, mark)
                cuts = start not in edges, stop not in edges
                yield _Part(ids[columns], trained[columns], *cuts, origin, number)
            first += tokens

    def _text_html(self, parts: list[_Part], most: int) -> str:
        """About `most` tokens. A longer row keeps the start of each stretch, trained on or not."""
        is_long = sum(len(part.ids) for part in parts) > most
        kept = parts[:_PREVIEW_DOCUMENTS] if is_long else parts
        runs = [np.split(np.arange(len(ids)), np.flatnonzero(np.diff(mask)) + 1) for ids, mask, *_ in kept]
        room = max(most // sum(map(len, runs)), 8) if is_long else most
        texts = []
        for part, stretches in zip(kept, runs, strict=True):
            html = CUT if part.lacks_start else ""
            for run in stretches:
                ids = part.ids[run[:room]].tolist()
                text = self._tokenizer.decode(ids) if self._tokenizer else " ".join(map(str, ids))
                text = escape(text).replace("\n", "↵") + (" … " if len(run) > room else "")
                html += text if part.trained[run].all() else f'<span class="nbkit-untrained">{text}</span>'
            texts.append(html + (CUT if part.lacks_end else ""))
        return EDGE.join(texts + (["…"] if len(kept) < len(parts) else []))


def _origins(parts: list[_Part]) -> Iterator[str]:
    """Each input file of the row, with its rows there."""
    rows: dict[str, list[int | None]] = {}
    for part in parts:
        if part.origin is not None:
            rows.setdefault(part.origin, []).append(part.row)
    for origin, numbers in rows.items():
        place = f"{os.path.basename(origin)}, {'rows' if numbers[1:] else 'row'} {some(numbers, 4)}"
        yield f'<span title="{escape(origin)}">{escape(place)}</span>'
