"""MixtureTuner: what will my run be fed, what gets repeated, and what would other weights do?"""

import copy
from functools import partial
from pathlib import Path
from typing import Any

import ipywidgets as w
import pandas as pd
from matplotlib.figure import Figure

from nbkit.errors import DataError, some, warn
from nbkit.figures import source_colours
from nbkit.files import StrPath
from nbkit.mixture.budget import check_budget, check_positive, temperature
from nbkit.mixture.corpus import Corpus, _is_path
from nbkit.mixture.draft import Draft
from nbkit.mixture.export import TRAINERS, export_mixture
from nbkit.mixture.law import MixingLaw
from nbkit.mixture.optimise import Predictor
from nbkit.mixture.proxy import CountProxy
from nbkit.mixture.schedule import MIXTURES, MixtureLike, load_mixture, save_mixture
from nbkit.mixture.sheets import SizesLike, read_sizes
from nbkit.mixture.weight_plots import plot_plan
from nbkit.quantities import format_count, parse_count, parse_number
from nbkit.widgets import tuner_html
from nbkit.widgets.panel import Panel, note, row, tabs
from nbkit.widgets.tuner_batch import BatchView
from nbkit.widgets.tuner_rows import SourceRows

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
_PROXY_NOTE = (
    "Losses are estimates from bigram counts, in nats a token: a guide to direction, not your model's loss."
)
_LAW_NOTE = "Losses are estimates from a law fitted to {} runs, at those runs' model size and budget."
_SIZES_NOTE = "From sizes alone there is no loss to estimate or batch to show. Pass law= for estimates."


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
        self._may_replace: Path | None = None
        self._pinned: dict[str, float] = {}
        with self._reporting():
            written = None if mixture is None else load_mixture(mixture)
            if sizes is None:
                by_path = written.sources if written and any(map(_is_path, written.sources)) else None
                sizes = self._corpus = Corpus(
                    data_dir, **data, paths=written and written.paths, sources=by_path
                )
            elif data_dir is not None or data:
                raise ValueError(f"sizes stands in for the shards, so leave out {some(data) or 'data_dir'}.")
            self._sizes = read_sizes(sizes)
            if written is None:  # the first preset if this corpus is made for it, else natural weights
                fits = self._sizes.keys() >= MIXTURES["stable"].keys()
                written = load_mixture("stable" if fits else self._sizes)
            self._draft = Draft(written, self._sizes, None if tokens is None else check_budget(tokens))
            self._opened = copy.deepcopy(self._draft)
            self._cap = check_positive("max_epochs", max_epochs)
            self._colours = source_colours(self._sizes)
            if self._corpus:
                self._predictor = law or CountProxy(self._corpus, self._draft.budget)
                if (tokenizer := self._corpus.tokenizer if tokenizer is None else tokenizer) is None:
                    warn("No tokenizer is known, so the batch shows token ids. Pass tokenizer= to see text.")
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
        return plot_plan(mixture, self.plan, self._colours, self._cap, self.losses["change"])

    def _build(self) -> None:
        def text(description: str, width: int, value: str = "") -> w.Text:
            return w.Text(
                value, description=description, continuous_update=False, layout={"width": f"{width}px"}
            )

        self._rows = SourceRows(self._draft.names, self._colours)
        self.sliders, self.boxes, self.locks = self._rows.sliders, self._rows.boxes, self._rows.locks
        self.buttons = {
            name: w.Button(description=name, tooltip=tip, layout={"width": "auto"})
            for name, tip in _BUTTONS.items()
        }
        self.budget, self.max_epochs = text("Budget", 150), text("Epoch cap", 130, f"{self._cap:g}")
        self.temperature = text("τ", 70, "2")
        self.preset = w.Dropdown(options=[("Preset…", None), *zip(MIXTURES, MIXTURES, strict=True)])
        self.phase = w.Dropdown(description="Phase", layout={"width": "90px"})
        self.phase_name, self.phase_tokens = text("", 100), text("Length", 125)
        self.targets = w.SelectMultiple(options=self._predictor.targets if self._predictor else (), rows=8)
        self.path = text("File", 360, "mixture.yaml")
        self.trainer = w.Dropdown(
            options=[(name, key) for key, name in TRAINERS.items()], description="Trainer"
        )
        self.preset.layout.width, self.path.continuous_update = "110px", True
        self._timeline, self._remarks, self._saved, self._export = (w.HTML() for _ in range(4))

        button, pages = self.buttons, {}
        if self._batch:
            self.step, pages["Batch"] = self._batch.step, self._batch
        hint = w.HTML(
            "Optimise lowers the mean estimated loss of the targets chosen here, or of all if none is."
        )
        pages |= {"Targets": w.VBox([hint, self.targets])} if self._predictor else {}
        pages["Save and load"] = w.VBox([row(self.path, button["Save"], button["Load"]), self._saved])
        pages["Export"] = w.VBox([self.trainer, self._export])
        self.tabs = tabs(pages)
        button["Pin"].disabled = button["Optimise"].disabled = self._predictor is None
        button["Optimise"].button_style = "primary"
        phases = (self.phase, self.phase_name, self.phase_tokens, button["Add phase"], button["Remove phase"])
        recipes = (self.preset, button["Natural"], button["Temperature"], self.temperature, button["UniMax"])
        basis = _PROXY_NOTE if self._predictor else _SIZES_NOTE
        if isinstance(self._predictor, MixingLaw):
            basis = _LAW_NOTE.format(len(self._predictor.weights))
        self._show(
            w.HTML(tuner_html.STYLE, layout={"display": "none"}),
            row(self.budget, self.max_epochs, *phases),
            self._timeline,
            row(*recipes, button["Optimise"], button["Pin"], button["Reset"]),
            self._rows,
            w.HTML(f'<span class="nbkit-muted">{basis}</span>'),
            self._remarks,
            self._messages,  # not on top, where a message would move the slider under the mouse
            self.tabs,
        )
        self.children: Any = [child for child in self.children if child is not self._messages]

    def _wire(self) -> None:
        button = self.buttons
        changes = {
            self.budget: lambda: self._draft.set_budget(check_budget(self.budget.value, "Budget")),
            self.max_epochs: self._set_cap,
            self.phase: self._choose_phase,
            self.phase_name: self._edit_phase,
            self.phase_tokens: self._edit_phase,
            self.preset: lambda: self._draft.set_shares(MIXTURES[self.preset.value]),
            self.temperature: self._apply_temperature,
            button["Temperature"]: self._apply_temperature,
            button["Natural"]: lambda: self._draft.set_shares(self._sizes),
            button["UniMax"]: lambda: self._draft.set_shares(dict.fromkeys(self._draft.names, 1), self._cap),
            button["Reset"]: self._reset,
            button["Pin"]: self._pin,
            button["Optimise"]: self._optimise,
            button["Add phase"]: lambda: self._draft.add_phase(),
            button["Remove phase"]: lambda: self._draft.remove_phase(),
            button["Load"]: self._load,
            self._rows.search: self._rows.filter,
            self._rows.page: self._rows.turn,
        }
        for index, name in enumerate(self._draft.names):
            changes[self.sliders[name]] = partial(self._slide, index, self.sliders[name])
            changes[self.boxes[name]] = partial(self._type, index, name)
            changes[self.locks[name]] = partial(self._lock, index, self.locks[name])
        for control, change in changes.items():
            self._on(control, partial(self._apply, change))
        self._on(button["Save"], self._save)
        viewing = [self._batch.step, self._batch.rows, self._batch.whole] if self._batch else []
        self._on([self.tabs, self.trainer, *viewing], self._draw_tab)

    def _apply(self, change: Any) -> None:
        try:
            change()
        finally:  # after a refusal too, so that every control again shows what is in force
            self._refresh()

    def _refresh(self) -> None:
        draft, now = self._draft, self._estimate()
        self._pinned = self._pinned or now
        losses = self._losses = {name: (loss, self._pinned[name]) for name, loss in now.items()}
        self._rows.numbers.value = tuner_html.numbers(draft, self._rows.shown, self._cap, losses)
        self._timeline.value = tuner_html.timeline(draft, self._colours)
        self._remarks.value = tuner_html.remarks(draft, self._cap, losses)
        self._rows.follow(draft)
        self.budget.value, self.max_epochs.value = _exactly(draft.budget), f"{self._cap:g}"
        if len(self.phase.options) != len(draft.stages):
            self.phase.options = range(1, len(draft.stages) + 1)
        self.phase.value, self.preset.index = draft.stages.index(draft.current) + 1, 0
        self.phase_name.value, self.phase_tokens.value = draft.current.name, _exactly(draft.current.tokens)
        self._saved.value = ""
        self._draw_tab()

    def _draw_tab(self) -> None:
        title = self.tabs.titles[self.tabs.selected_index]
        view = {"Export": self._export, "Batch": self._batch and self._batch.text}.get(title)
        try:
            if title == "Export":
                mixture = self._draft.mixture(with_missing=False)
                text = export_mixture(mixture, self.trainer.value, self._corpus, **self._shape)
                self._export.value = tuner_html.code(text)
            elif title == "Batch" and self._batch:
                self._batch.draw(self._draft)
        except Exception:
            if view:
                view.value = ""  # better nothing than the last weights' answer
            raise

    def _estimate(self) -> dict[str, float]:
        if self._predictor is None:
            return {}
        if isinstance(self._predictor, CountProxy):
            self._predictor.tokens = self._draft.budget
        try:
            return dict(zip(self._predictor.targets, self._draft.estimate(self._predictor), strict=True))
        except DataError as error:  # the rest of the panel still holds
            warn(str(error))
            return {}

    def _slide(self, index: int, slider: w.FloatSlider) -> None:
        self._draft.set_weight(index, slider.value)

    def _type(self, index: int, name: str) -> None:
        typed = self.boxes[name].value
        if not 0 <= (weight := parse_number(typed, f"Weight of {name}")) <= 1:
            raise ValueError(
                f"Weight of {name}: {typed!r} is not between 0 and 1. Write one like 30% or 0.3."
            )
        self._draft.set_weight(index, weight)

    def _lock(self, index: int, lock: w.Checkbox) -> None:
        self._draft.locked[index] = lock.value

    def _set_cap(self) -> None:
        self._cap = check_positive("Epoch cap", self.max_epochs.value)

    def _choose_phase(self) -> None:
        self._draft.current = self._draft.stages[self.phase.index]

    def _edit_phase(self) -> None:
        stage = self._draft.current
        stage.tokens = check_budget(self.phase_tokens.value, "Length")
        stage.name = self.phase_name.value.strip() or stage.name

    def _apply_temperature(self) -> None:
        self._draft.set_shares(temperature(self._sizes, self.temperature.value))

    def _reset(self) -> None:
        self._draft = copy.deepcopy(self._opened)

    def _pin(self) -> None:
        self._pinned = {}  # the next estimate takes its place

    def _optimise(self) -> None:
        if self._predictor:
            self._draft.optimise(self._predictor, self.targets.value or None, self._cap)

    def _save(self) -> None:
        path = Path(self.path.value.strip()).expanduser().resolve()
        confirmed, self._may_replace = path == self._may_replace, path
        if path.is_dir():
            raise ValueError(f"{path} is a folder. Give a file's name, such as mixture.yaml.")
        if path.exists() and not confirmed:
            self._saved.value = note(f"{path} exists. Click Save again to replace it.", "warning")
            return
        save_mixture(self._draft.mixture(), path)
        self._saved.value = note(f"Saved. Give MixtureLoader this path as its mixture: {path}")

    def _load(self) -> None:
        mixture = load_mixture(self.path.value.strip())
        if self._corpus and not mixture.paths.items() <= self._draft.paths.items():
            raise ValueError("This mixture has shards at other paths. Open it with MixtureTuner(path).")
        keep_budget = len(mixture.phases) == 1 and not mixture.phases[0].tokens
        self._opened = Draft(mixture, self._sizes, self._draft.budget if keep_budget else None)
        self._reset()


def _exactly(tokens: int) -> str:
    """300B where that loses nothing, else every digit."""
    short = format_count(tokens)
    return short if parse_count(short, "tokens") == tokens else str(tokens)
