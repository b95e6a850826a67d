"""MixtureTuner: what will my run be fed, what gets repeated, and what would other weights do?"""

from collections.abc import Callable
from functools import partial
from typing import Any

import ipywidgets as w
import pandas as pd
from matplotlib.figure import Figure

from nbkit.errors import some
from nbkit.figures import source_colours
from nbkit.files import StrPath
from nbkit.mixture.budget import temperature
from nbkit.mixture.corpus import Corpus, open_for_mixture
from nbkit.mixture.draft import Draft
from nbkit.mixture.export import TRAINERS, export_mixture
from nbkit.mixture.law import MixingLaw
from nbkit.mixture.optimise import Predictor
from nbkit.mixture.proxy import CountProxy
from nbkit.mixture.schedule import MIXTURES, MixtureLike, load_mixture, save_mixture
from nbkit.mixture.tables import SizesLike, read_sizes
from nbkit.mixture.weight_plots import plot_plan
from nbkit.widgets import tuner_html
from nbkit.widgets.panel import Panel, row, tabs
from nbkit.widgets.tuner_batch import BatchView
from nbkit.widgets.tuner_parts import BudgetBar, Changes, SourceRows, text_box

_BUTTONS = {
    "Natural": "Weights in proportion to size",
    "Temperature": "Weights in proportion to size ** (1 / τ)",
    "UniMax": "The most even weights within the epoch cap",
    "Reset": "Back to the mixture as it was opened",
    "Pin": "Compare estimates with the present weights from now on",
    "Optimise": "The lowest estimated loss on the targets, within the locks and the epoch cap",
    "Add phase": "Split off the last fifth of this phase",
    "Remove phase": "Give this phase's tokens to its neighbour",
    "Save": "Write the file that MixtureLoader takes",
    "Load": "Open a mixture file",
}
_TARGETS_HINT = "Optimise lowers the mean estimated loss of the targets chosen here, or of all if none is."


class MixtureTuner(Panel):
    """Tune `mixture` over the shards in `data_dir`, or over a table of `sizes` alone.

    `tokens` is the run's budget. Losses come from `law` if one is given, else from the count proxy. `T`,
    the global batch `B`, `seed`, `sampling` and `data` (`eos_id`, `dtype`, `delimiter`) are the loader's.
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
        **data: Any,
    ) -> None:
        super().__init__()
        self._shape = {"T": T, "B": B}
        self._corpus: Corpus | None = None
        self._predictor: Predictor | None = law
        self._batch: BatchView | None = None
        self._pinned: dict[str, float] = {}
        with self._reporting():
            written = None if mixture is None else load_mixture(mixture)
            if sizes is None:
                sizes = self._corpus = open_for_mixture(written, data_dir, **data)
            elif data_dir is not None or data:
                raise ValueError(f"sizes stands in for the shards, so leave out {some(data) or 'data_dir'}.")
            self._sizes = read_sizes(sizes)
            if written is None:
                fits = self._sizes.keys() >= MIXTURES["stable"].keys()
                written = load_mixture("stable" if fits else self._sizes)
            self._draft = Draft(written, self._sizes, tokens, max_epochs)
            self._colours = source_colours(self._sizes)
            if self._corpus:
                self._predictor = law or CountProxy(self._corpus, self._draft.budget)
                settings = {"data_dir": data_dir, "seed": seed, "sampling": sampling, **self._shape, **data}
                self._batch = BatchView(self._corpus, tokenizer, self._colours, **settings)
            self._build()
            self._wire()
            self._refresh()

    @property
    def weights(self) -> dict[str, float]:
        """Those of the phase on show."""
        return dict(zip(self._draft.names, self._draft.current.weights.tolist(), strict=True))

    @property
    def mixture(self) -> dict[str, Any]:
        """Every phase, as `MixtureLoader` and `plan` take it, and as Save writes it."""
        return self._draft.mixture().to_dict()

    @property
    def plan(self) -> pd.DataFrame:
        return self._draft.plan()

    @property
    def losses(self) -> pd.DataFrame:
        """By target: the `estimate`, the `pinned` estimate, and the `change`."""
        table = pd.DataFrame.from_dict(self._losses, "index", float, ["estimate", "pinned"])
        return table.assign(change=table["estimate"] - table["pinned"])

    def figure(self) -> Figure:
        mixture = self._draft.mixture(with_missing=False)
        return plot_plan(mixture, self.plan, self._colours, self._draft.max_epochs, self.losses["change"])

    def _build(self) -> None:
        self.buttons = button = {
            name: w.Button(description=name, tooltip=tip, layout={"width": "auto"})
            for name, tip in _BUTTONS.items()
        }
        self._bar = bar = BudgetBar(self._draft, self._colours, button)
        self.budget, self.max_epochs = bar.budget, bar.max_epochs
        self.phase, self.phase_name, self.phase_tokens = bar.phase, bar.name, bar.length
        self._rows = SourceRows(self._draft, self._colours)
        self.sliders, self.boxes, self.locks = self._rows.sliders, self._rows.boxes, self._rows.locks
        self.preset = w.Dropdown(options=["Preset…", *MIXTURES], layout={"width": "110px"})
        self.temperature = text_box("τ", 70, "2")
        self.targets = w.SelectMultiple(options=self._predictor.targets if self._predictor else (), rows=8)
        self.path = w.Text("mixture.yaml", description="File", layout={"width": "360px"})
        self.trainer = w.Dropdown(options=[(name, key) for key, name in TRAINERS.items()])
        self._remarks, self._saved, self._export = w.HTML(), w.HTML(), w.HTML()

        pages = {}
        if self._batch:
            self.step, pages["Batch"] = self._batch.step, self._batch
        if self._predictor:
            pages["Targets"] = w.VBox([w.HTML(_TARGETS_HINT), self.targets])
        pages["Save and load"] = w.VBox([row(self.path, button["Save"], button["Load"]), self._saved])
        pages["Export"] = w.VBox([self.trainer, self._export])
        self.tabs = tabs(pages)
        button["Pin"].disabled = button["Optimise"].disabled = self._predictor is None
        button["Optimise"].button_style = "primary"
        recipes = (self.preset, button["Natural"], button["Temperature"], self.temperature, button["UniMax"])
        self._show(
            w.HTML(tuner_html.STYLE, layout={"display": "none"}),
            bar,
            row(*recipes, button["Optimise"], button["Pin"], button["Reset"]),
            self._rows,
            w.HTML(tuner_html.basis(self._predictor)),
            self._remarks,
            self._messages,  # not on top, where a message would move the slider under the mouse
            self.tabs,
        )
        self.children: Any = [child for child in self.children if child is not self._messages]

    def _wire(self) -> None:
        button, draft = self.buttons, self._draft
        changes: Changes = {
            self.preset: lambda: draft.set_shares(MIXTURES[self.preset.value]),
            button["Natural"]: lambda: draft.set_shares(self._sizes),
            button["Temperature"]: self._apply_temperature,
            self.temperature: self._apply_temperature,
            button["UniMax"]: lambda: draft.set_shares(dict.fromkeys(draft.names, 1), capped=True),
            button["Optimise"]: self._optimise,
            button["Pin"]: self._pinned.clear,  # the next estimate takes its place
            button["Reset"]: draft.reset,
            button["Load"]: self._load,
        }
        for control, change in (changes | self._bar.changes | self._rows.changes).items():
            self._on(control, partial(self._apply, change))
        self._on(button["Save"], self._save)
        self._on([self.tabs, self.trainer, *(self._batch.controls if self._batch else ())], self._draw_tab)

    def _apply(self, change: Callable[[], object]) -> None:
        try:
            change()
        finally:  # after a refusal too, so that every control again shows what is in force
            self._refresh()

    def _refresh(self) -> None:
        now = self._draft.estimate(self._predictor) if self._predictor else {}
        self._losses = {name: (loss, self._pinned.setdefault(name, loss)) for name, loss in now.items()}
        self._rows.follow(self._losses)
        self._bar.follow()
        self._remarks.value = tuner_html.remarks(self._draft, self._losses)
        self.preset.index, self._saved.value = 0, ""
        self._draw_tab()

    def _draw_tab(self) -> None:
        title = self.tabs.titles[self.tabs.selected_index]
        if title == "Batch" and self._batch:
            self._batch.draw(self._draft)
        elif title == "Export":
            self._export.value = ""  # should this export be refused, the last one must not stand
            mixture = self._draft.mixture(with_missing=False)
            text = export_mixture(mixture, self.trainer.value, self._corpus, **self._shape)
            self._export.value = tuner_html.code(text)

    def _apply_temperature(self) -> None:
        self._draft.set_shares(temperature(self._sizes, self.temperature.value))

    def _optimise(self) -> None:
        if self._predictor:
            self._draft.optimise(self._predictor, self.targets.value or None)

    def _save(self) -> None:
        save = partial(save_mixture, self._draft.mixture())
        self._saved.value = self._write(self.path.value, save, ", which MixtureLoader takes as its mixture.")

    def _load(self) -> None:
        mixture = load_mixture(self.path.value.strip())
        if self._corpus and not mixture.paths.items() <= self._draft.paths.items():
            raise ValueError("This mixture has shards at other paths. Open it with MixtureTuner(path).")
        has_length = any(phase.tokens for phase in mixture.phases)
        self._draft.open(mixture, None if has_length else self._draft.budget)
