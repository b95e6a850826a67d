"""MixtureTuner: what will my run be fed, what gets repeated, and what would other weights do?"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import ipywidgets as w
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from nbkit.analysis.weights.budget import SizesLike, read_sizes, temperature
from nbkit.analysis.weights.draft import Draft
from nbkit.analysis.weights.estimates import Comparison, Estimates
from nbkit.analysis.weights.export import TRAINERS, export_mixture
from nbkit.analysis.weights.law import MixingLaw
from nbkit.analysis.weights.predictor import find_names, in_terms_of
from nbkit.analysis.weights.proxy import CountProxy
from nbkit.core.errors import gathered_warnings, some
from nbkit.core.files import StrPath
from nbkit.mixture.corpus import Corpus, open_for_mixture
from nbkit.mixture.spec import MIXTURES, Mixture, MixtureLike, load_mixture, save_mixture
from nbkit.plots.effects import draw_effects
from nbkit.plots.style import source_colours
from nbkit.plots.weights import plot_plan
from nbkit.widgets.chart import Chart
from nbkit.widgets.panel import Panel, Section, row, tabs
from nbkit.widgets.tuner import html
from nbkit.widgets.tuner.batch import BatchView
from nbkit.widgets.tuner.controls import BudgetBar, Changes, CopyBox, text_box
from nbkit.widgets.tuner.table import SourceTable

_BUTTONS = {
    "Natural": "Weights in proportion to size",
    "Temperature": "Weights in proportion to size ** (1 / τ)",
    "UniMax": "The most even weights within the epoch cap",
    "Reset": "Back to the mixture as it was opened",
    "Undo": "Take back the last change (Ctrl+Z)",
    "Redo": "Make that change again (Ctrl+Shift+Z)",
    "Pin": "Compare estimates with the present weights from now on",
    "Optimise": "The best cautious estimate on the targets, within the locks and the epoch cap",
    "Add phase": "Split off the last fifth of this phase",
    "Remove phase": "Give this phase's tokens to its neighbour",
    "Save": "Write the file that MixtureLoader takes",
    "Load": "Open a mixture file",
}
_TARGETS_HINT = "Optimise, the curves and the mean are about the targets chosen here, or all if none is."


class MixtureTuner(Panel):
    """Tune a mixture's weights and phases, and see its epochs, estimated losses and batches follow.

    `mixture` is where to start: a preset's name, {source: weight}, a mapping with `phases`, or a mixture
    file. The default is "stable" if all its sources are there, else weights in proportion to size.

    The sources are the shards in `data_dir`. To plan without shards, pass `sizes` in its place: each
    source's tokens, as {source: size}, a DataFrame or a CSV file.

    `tokens` is the run's budget, such as "300B". `max_epochs` is the cap on repeats that UniMax and Optimise
    keep to. Losses come from `law`, made by `fit_law`, or else from a `CountProxy` of the shards. Given
    neither `data_dir` nor `sizes`, a law of other sources than the default folder's opens on its own
    sources, at the mean mixture of its runs, and with no epochs.

    `tokenizer` turns the batch into text, and is by default the one that the data folder names. The sequence
    length `T`, the global batch size `B`, `seed`, `sampling`, `packing` and `data` (`eos_id`, `dtype`,
    `delimiter`) are passed to the `MixtureLoader` whose batch is shown.
    """

    def __init__(
        self,
        mixture: MixtureLike | None = None,
        data_dir: StrPath | None = None,
        *,
        tokens: int | str | None = None,
        max_epochs: float = 4,
        sizes: SizesLike | None = None,
        law: MixingLaw | None = None,
        tokenizer: Any = None,
        T: int = 256,
        B: int = 16,
        seed: int = 0,
        sampling: str = "exact",
        packing: str = "windows",
        **data: Any,
    ) -> None:
        super().__init__()
        self._shape = {"T": T, "B": B, "seed": seed}
        self._corpus: Corpus | None = None
        self._batch: BatchView | None = None
        self._comparison: Comparison | None = None
        with self._opening():
            written = None if mixture is None else load_mixture(mixture)
            if sizes is not None and (data_dir is not None or data):
                raise ValueError(f"sizes stands in for the shards, so leave out {some(data) or 'data_dir'}.")
            if sizes is None:
                sizes = self._corpus = open_for_mixture(written, data_dir, **data)
            self._sizes = read_sizes(sizes)
            if law and self._corpus and data_dir is None and _is_of_other_data(law, self._corpus, written):
                self._corpus, self._sizes = None, {}
                written = written or load_mixture(law.weights.mean().to_dict())
                held = dict.fromkeys(law.sources, math.nan)
            else:
                fits = self._sizes.keys() >= MIXTURES["stable"].keys()
                written = written or load_mixture("stable" if fits else self._sizes)
                held = dict(self._sizes)
            if law:
                written = in_terms_of(written, list(held))
            self._draft = Draft(written, held, tokens, max_epochs)
            self._colours = source_colours(held)
            predictor = CountProxy(self._corpus, self._draft.budget) if self._corpus and not law else law
            self._estimates = Estimates(self._draft, predictor) if predictor else None
            if self._corpus:
                settings = {"data_dir": data_dir, "sampling": sampling, **self._shape, **data}
                self._batch = BatchView(self._corpus, tokenizer, self._colours, packing, **settings)
            self._build()
            self._wire()
            self._refresh()

    @property
    def weights(self) -> dict[str, float]:
        """The weights of the phase on show, by source."""
        return dict(zip(self._draft.names, self._draft.current.weights.tolist(), strict=True))

    @property
    def mixture(self) -> dict[str, Any]:
        """Every phase, as `MixtureLoader` and `plan` take it, and as Save writes it."""
        return self._draft.mixture().to_dict()

    @property
    def sizes(self) -> dict[str, int]:
        """The tokens that each source holds. It is empty for a law that was given no sizes."""
        return dict(self._sizes)

    @property
    def plan(self) -> pd.DataFrame:
        """By source: its `weight` over the whole run, the `tokens` drawn, `epochs` and `effective_tokens`."""
        return self._draft.plan()

    @property
    def losses(self) -> pd.DataFrame:
        """By target: the `estimate`, the `pinned` estimate, and the `change`."""
        return self._changes()[["estimate", "pinned", "change"]]

    def figure(self) -> Figure:
        """The phases, and each source's share, epochs and change in loss, as a matplotlib figure."""
        mixture = self._draft.mixture(with_missing=False)
        return plot_plan(mixture, self.plan, self._colours, self._draft.max_epochs, self._changes())

    def _changes(self) -> pd.DataFrame:
        table = pd.DataFrame(columns=["estimate", "pinned", "margin", "sign"], dtype=float)
        if self._estimates and self._comparison:
            by_target = np.transpose(self._comparison)[:-1]
            table = pd.DataFrame(by_target, self._estimates.predictor.targets, table.columns)
        return table.assign(change=table["estimate"] - table["pinned"])

    def _build(self) -> None:
        self.buttons = button = {
            name: w.Button(description=name, tooltip=tip, layout={"width": "auto"})
            for name, tip in _BUTTONS.items()
        }
        self._bar = bar = BudgetBar(self._draft, button)
        self.budget, self.max_epochs = bar.budget, bar.max_epochs
        self.phase, self.phase_name, self.phase_tokens = bar.phase, bar.name, bar.length
        self.phase_ramp = bar.ramp
        self._table = SourceTable(self._draft, self._colours, self._estimates)
        self.sliders, self.boxes, self.locks = self._table.sliders, self._table.boxes, self._table.locks
        self.preset = w.Dropdown(options=["Preset…", *MIXTURES], layout={"width": "110px"})
        if all(preset.keys().isdisjoint(self._draft.names) for preset in MIXTURES.values()):
            self.preset.layout.display = "none"  # every choice would be refused
        self.temperature = text_box("τ", 70, "2")
        targets = self._estimates.predictor.targets if self._estimates else ()
        self.targets = w.SelectMultiple(options=targets, rows=8, layout={"width": "420px"})
        self.path = w.Text("mixture.yaml", description="File", layout={"width": "360px"})
        self.trainer = w.Dropdown(options=[(name, key) for key, name in TRAINERS.items()])
        self._remarks, self._basis, self._saved = w.HTML(), w.HTML(), w.HTML()
        self._export, self._map = CopyBox(), Chart()

        pages = {}
        if self._batch:
            self.step, self.packing, pages["Batch"] = self._batch.step, self._batch.packing, self._batch
        if self._estimates:
            pages["Targets"] = w.VBox([w.HTML(_TARGETS_HINT), self.targets])
            pages["Map"] = self._map
        pages["Save and load"] = w.VBox([row(self.path, button["Save"], button["Load"]), self._saved])
        pages["Export"] = w.VBox([row(self.trainer), self._export])
        self.tabs = tabs(pages)
        button["Pin"].disabled = button["Optimise"].disabled = self._estimates is None
        button["Optimise"].button_style = "primary"
        by_size = [self.preset, button["Natural"], button["Temperature"], self.temperature, button["UniMax"]]
        recipes = [*by_size, button["Optimise"]] if self._sizes else [button["Optimise"]]
        self._show(
            bar,
            row(*recipes, button["Pin"], button["Undo"], button["Redo"], button["Reset"]),
            Section(self._table),
            self._remarks,
            self._basis,
            self.tabs,
        )

    def _wire(self) -> None:
        button, draft = self.buttons, self._draft
        changes: Changes = {
            self.preset: lambda: draft.set_shares(MIXTURES[self.preset.value]),
            button["Natural"]: lambda: self._apply_temperature(1),
            button["Temperature"]: lambda: self._apply_temperature(self.temperature.value),
            self.temperature: lambda: self._apply_temperature(self.temperature.value),
            button["UniMax"]: lambda: draft.set_shares(dict.fromkeys(draft.names, 1), capped=True),
            button["Reset"]: draft.reset,
            button["Undo"]: draft.undo,
            button["Redo"]: draft.redo,
        }
        if estimates := self._estimates:
            changes[button["Optimise"]], changes[button["Pin"]] = estimates.optimise, estimates.pin
            changes[self.targets] = lambda: estimates.choose(self.targets.value)
        for control, change in (changes | self._bar.changes).items():
            self._on(control, partial(self._apply, change))
        self._on(self._table, self._edit_in_table, "edit")
        self._on(button["Load"], self._load)
        self._on(button["Save"], self._save)
        self._on([self.tabs, self.trainer, *(self._batch.controls if self._batch else ())], self._draw_tab)

    def _apply(self, change: Callable[[], object]) -> None:
        try:
            change()
        finally:  # after a refusal too, so that every control again shows what is in force
            self._draft.end_step()
            self._refresh()

    def _edit_in_table(self) -> None:
        edit = self._table.edit
        if edit.is_final:
            self._apply(edit.change)
            return
        try:
            edit.change()
        finally:  # the batch, the export and the other controls wait for the end of the drag
            self._show_numbers()

    def _refresh(self) -> None:
        self._show_numbers()
        self._table.follow_controls()
        self._bar.follow()
        self.buttons["Undo"].disabled = not self._draft.can_undo
        self.buttons["Redo"].disabled = not self._draft.can_redo
        self._basis.value = html.basis(self._estimates)
        self.preset.index, self._saved.value = 0, ""
        self._draw_tab()

    def _show_numbers(self) -> None:
        with gathered_warnings() as doubts:  # they are about the weights, and stand for as long as those do
            self._comparison = self._estimates.compare() if self._estimates else None
        self._table.follow(self._comparison)
        self._remarks.value = html.remarks(self._draft, doubts)

    def _draw_tab(self) -> None:
        title = self.tabs.titles[self.tabs.selected_index]
        if title == "Batch" and self._batch:
            self._batch.draw(self._draft)
        elif title == "Map" and self._estimates:
            self._map.layout.display = None if self._comparison else "none"  # the remarks say why
            if self._comparison:
                self._map.show(draw_effects(self._estimates.effects()))
        elif title == "Export":
            self._export.text = ""  # should this export be refused, the last one must not stand
            mixture = self._draft.mixture(with_missing=False)
            self._export.text = export_mixture(mixture, self.trainer.value, self._corpus, **self._shape)

    def _apply_temperature(self, tau: float) -> None:
        self._draft.set_shares(temperature(self._sizes, tau))

    def _save(self) -> None:
        save = partial(save_mixture, self._draft.mixture())
        advice = ", which MixtureLoader takes as its mixture."
        if self._batch:
            advice += f" For the batches shown here, one rank also needs {self._batch.arguments()}."
        self._saved.value = self._write(self.path.value, save, advice)

    def _load(self) -> None:
        self._saved.value, path = "", self.path.value.strip()
        if not path:
            raise ValueError("Give the name of the file to load.")
        mixture = load_mixture(path)
        if self._corpus and not mixture.paths.items() <= self._draft.paths.items():
            raise ValueError("This mixture has shards at other paths. Open it with MixtureTuner(path).")
        has_length = any(phase.tokens for phase in mixture.phases)
        self._apply(partial(self._draft.open, mixture, None if has_length else self._draft.budget))
        self._saved.value = html.loaded(path, self._draft)


def _is_of_other_data(law: MixingLaw, corpus: Corpus, mixture: Mixture | None) -> bool:
    """Whether the corpus lacks some of the law's sources, and the mixture needs none but the law's."""
    if mixture and (mixture.paths or None in find_names(mixture.sources, law.sources)):
        return False
    return None in find_names(law.sources, list(corpus.sizes))
