"""The tuner's view of one batch, which it asks a real MixtureLoader for."""

from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets as w
import numpy as np
import pandas as pd

from nbkit.analysis.weights.draft import Draft
from nbkit.core.errors import check_choice, check_int, counted, gathered_warnings, warn
from nbkit.core.quantities import parse_count
from nbkit.formats.tokenizer import Tokenizer
from nbkit.mixture.batch import TokenBatch
from nbkit.mixture.corpus import Corpus
from nbkit.mixture.loader import MixtureLoader
from nbkit.mixture.spec import Phase
from nbkit.plots.style import escape
from nbkit.widgets.panel import row
from nbkit.widgets.tuner import html
from nbkit.widgets.tuner.controls import text_box
from nbkit.widgets.tuner.row_text import CUT, EDGE, parts_of, row_html

_ROWS = 4
_PREVIEW_TOKENS = 128
_PACKINGS = {"windows": "Windows", "documents": "Whole documents"}


class BatchView(w.VBox):
    def __init__(
        self, corpus: Corpus, tokenizer: Any, colours: Mapping[str, str], packing: str, **settings: Any
    ) -> None:
        self._corpus, self._colours, self._settings = corpus, colours, settings
        self._loader: MixtureLoader | None = None
        self._phases: list[Phase] = []  # those that the loader has
        self._decode: Callable[[Any], str] = lambda ids: " ".join(map(str, ids))
        if (tokenizer := corpus.tokenizer if tokenizer is None else tokenizer) is None:
            warn("No tokenizer is known, so the batch shows token ids. Pass tokenizer= to see text.")
        else:
            self._decode = Tokenizer(tokenizer).decode
        B = check_int("B", settings["B"])
        pages = [(f"{first}–{min(first + _ROWS, B) - 1}", first) for first in range(0, B, _ROWS)]
        self.step = text_box("Step", 170, "0")
        self.rows = w.Dropdown(options=pages, description="Rows", layout={"width": "150px"})
        self.whole = w.Checkbox(description="Whole rows", indent=False, layout={"width": "120px"})
        self.packing = w.Dropdown(
            options=[(title, key) for key, title in _PACKINGS.items()],
            value=check_choice("packing", packing, _PACKINGS),
            description="Packing",
            layout={"width": "220px"},
        )
        self.text = w.HTML()
        self.controls = [self.step, self.rows, self.packing, self.whole]
        super().__init__([row(*self.controls), self.text])

    def arguments(self) -> str:
        """What decides the batch beside the mixture and the data, as it would be typed for a loader."""
        settings = self._settings | {"packing": self.packing.value}
        return ", ".join(f"{name}={settings[name]!r}" for name in ("T", "B", "seed", "sampling", "packing"))

    def draw(self, draft: Draft) -> None:
        page = ""
        try:
            page = self._html(self._loader_for(draft), parse_count(self.step.value, "Step"), draft)
        finally:  # after an error, the last batch must not stand
            self.text.value = page

    def close(self) -> None:
        if self._loader:
            self._loader.close()
        super().close()

    def _loader_for(self, draft: Draft) -> MixtureLoader:
        mixture = draft.mixture(with_missing=False)
        if self._loader is not None and self._loader.packing != self.packing.value:
            self._loader.close()
            self._loader = None
        if self._loader is None:
            fixed: dict[str, Any] = {"stream": False, "rank": 0, "world_size": 1, "device": "cpu"}
            self._loader = MixtureLoader(
                "train", mixture, packing=self.packing.value, **fixed, **self._settings
            )
        else:
            if len(self._phases) > 1:
                # The loader warns when it drops phases. Drop them first, so that only that goes unsaid.
                with gathered_warnings():
                    self._loader.set_weights(self._phases[0].weights)
            # At step 0 this gives what a new loader would, without opening every shard again.
            self._loader.set_weights(mixture)
        self._phases = mixture.phases
        return self._loader

    def _html(self, loader: MixtureLoader, step: int, draft: Draft) -> str:
        batch, pieces = loader.batch(step), loader.locate(step, pieces=True)
        sources = [loader.sources[number] for number in batch.source.tolist()]
        seen = step * loader.B * loader.T
        ends = np.cumsum([float(phase.tokens) for phase in draft.phases[:-1]])
        index = int(np.searchsorted(ends, seen + loader.T / 2, side="right"))
        phase = draft.phases[index]
        when = f"in “{escape(phase.name)}”"
        if phase.ramp and seen - ends[index - 1] < phase.ramp:
            when += f", {max(seen - ends[index - 1], 0) / phase.ramp:.0%} along its ramp"
        if seen >= draft.budget:
            when += ", past the end of the run"
        key = f"{EDGE} divides documents, and {CUT} marks a cut."
        if any(map(self._has_mask, set(sources))):
            key += " Dim text is not trained on."
        parts = [
            f'<div class="nbkit-muted">{loader.B} rows of {loader.T:,} tokens, after {seen:,} tokens, '
            f"{when}. {key}</div>",
            html.strip(sources, self._colours),
        ]
        for number in range(self.rows.value, min(self.rows.value + _ROWS, loader.B)):
            parts.append(self._row_html(batch, number, pieces[pieces["row"] == number]))
        return "".join(parts)

    def _row_html(self, batch: TokenBatch, number: int, pieces: pd.DataFrame) -> str:
        parts = list(parts_of(batch, number, pieces, self._corpus))
        source, file, offset = pieces[["source", "file", "offset"]].iloc[0]
        short_path = file.replace("\\", "/").rpartition("/")[2]
        cut = sum(part.lacks_start or part.lacks_end for part in parts)
        facts = [f"{counted(len(parts), 'document')}, {cut or 'none'} cut"]
        if self._has_mask(source):
            facts.append(f"{batch.loss_mask[number].float().mean():.0%} trained on")
        facts += [f"row {number}", escape(short_path), f"token {offset:,}"]
        text = row_html(parts, batch.inp.shape[1] if self.whole.value else _PREVIEW_TOKENS, self._decode)
        return (
            f'<div class="nbkit-batch-row" style="--colour:{self._colours[source]}"><b>{escape(source)}</b> '
            f'<span class="nbkit-muted">{" · ".join(facts)}</span><div class="nbkit-text">{text}</div></div>'
        )

    def _has_mask(self, source: str) -> bool:
        return any(shard.mask_path for shard in self._corpus.shards(source))
