"""The tuner's view of one batch, which it asks a real MixtureLoader for."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets as w
import numpy as np

from nbkit.errors import DataWarning, check_int, warn
from nbkit.figures import escape
from nbkit.mixture.corpus import Corpus
from nbkit.mixture.draft import Draft
from nbkit.mixture.loader import MixtureLoader
from nbkit.quantities import parse_count
from nbkit.tokenizer import Tokenizer
from nbkit.widgets import tuner_html
from nbkit.widgets.panel import row
from nbkit.widgets.tuner_parts import text_box

_ROWS = 4
_PREVIEW_TOKENS = 128


class BatchView(w.VBox):
    def __init__(self, corpus: Corpus, tokenizer: Any, colours: Mapping[str, str], **settings: Any) -> None:
        self._corpus, self._colours, self._settings = corpus, colours, settings
        self._loader: MixtureLoader | None = None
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
        self.text = w.HTML()
        self.controls = [self.step, self.rows, self.whole]
        super().__init__([row(*self.controls), self.text])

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
        if self._loader is None:
            fixed: dict[str, Any] = {"stream": False, "rank": 0, "world_size": 1, "device": "cpu"}
            self._loader = MixtureLoader("train", mixture, **fixed, **self._settings)
        else:
            # At step 0 this gives what a new loader would, without opening every shard again.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "set_weights replaces", DataWarning)
                self._loader.set_weights(mixture)
        return self._loader

    def _html(self, loader: MixtureLoader, step: int, draft: Draft) -> str:
        batch, places = loader.batch(step), loader.locate(step).to_numpy()
        seen = step * loader.B * loader.T
        ends = np.cumsum([float(stage.tokens) for stage in draft.stages[:-1]])
        phase = draft.stages[int(np.searchsorted(ends, seen + loader.T / 2, side="right"))].name
        when = f"in “{escape(phase)}”" + ", past the end of the run" * (seen >= draft.budget)
        shown = loader.T if self.whole.value else min(loader.T, _PREVIEW_TOKENS)
        parts = [
            f'<div class="nbkit-muted">{loader.B} rows of {loader.T:,} tokens, after {seen:,} tokens, '
            f'{when}. <span class="nbkit-eos">¶</span> divides documents.</div>',
            tuner_html.strip([(source, 1) for source in places[:, 0]], self._colours),
        ]
        for number in range(self.rows.value, min(self.rows.value + _ROWS, loader.B)):
            source, file, offset = places[number]
            ids, doc = batch.inp[number, :shown].numpy(), batch.doc[number, :shown].numpy()
            documents = np.split(ids, np.flatnonzero(np.diff(doc)) + 1)
            texts = [self._decode(each[each != self._corpus.eos_id].tolist()) for each in documents]
            text = '<span class="nbkit-eos">¶</span>'.join(escape(each).replace("\n", "↵") for each in texts)
            colour, short_path = self._colours[source], file.replace("\\", "/").rpartition("/")[2]
            parts.append(
                f'<div style="border-left:4px solid {colour};background:{colour}1c;padding:2px 8px;'
                f'margin-top:4px;font-size:12px"><b>{escape(source)}</b> <span class="nbkit-muted">'
                f'row {number} · {escape(short_path)} · token {offset:,}</span><div class="nbkit-text">{text}'
                f"{' …' * (shown < loader.T)}</div></div>"
            )
        return "".join(parts)
