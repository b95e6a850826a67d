"""MixtureTuner: what will my run be fed, what gets repeated, and what would other weights do?"""

import math
import os
from collections.abc import Callable, Mapping
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

import ipywidgets as w
import numpy as np
import pandas as pd
import traitlets
from matplotlib.figure import Figure

from nbkit.analysis.weights.budget import SizesLike, check_budget, check_positive, read_sizes, temperature
from nbkit.analysis.weights.draft import MEAN, NO_COMPARISON, Draft, Estimates
from nbkit.analysis.weights.export import TRAINERS, export_mixture
from nbkit.analysis.weights.law import MixingLaw
from nbkit.analysis.weights.predictor import Targets
from nbkit.analysis.weights.proxy import CountProxy
from nbkit.analysis.weights.runs import counterparts
from nbkit.core.errors import check_choice, check_int, counted, gathered_warnings, some, warn
from nbkit.core.files import SAMPLES, StrPath, local_path
from nbkit.core.quantities import parse_count
from nbkit.mixture.corpus import Corpus
from nbkit.mixture.spec import CHOICES, MIXTURES, Mixture, MixtureLike, is_path, load_mixture, save_mixture
from nbkit.plots.style import escape, source_colours
from nbkit.plots.weights import draw_effects, plot_plan
from nbkit.widgets.browser import Saver, button, dropdown, text_box
from nbkit.widgets.chart import Chart
from nbkit.widgets.panel import Default, Panel, Section, View, module, note, row, tabs
from nbkit.widgets.tuner_batch import BatchView
from nbkit.widgets.tuner_table import SourceTable

_T, _B = Default(256), Default(16)
_DEFAULTS = {"T": int(_T), "global_batch": int(_B), "seed": 0, "sampling": "exact"}
_OF_SHARDS = ("eos_id", "dtype", "delimiter")
_OF_DATA = ("data_dir", *_OF_SHARDS)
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
    "Load": "Open a mixture file",
}
_TARGETS_HINT = "Optimise, the curves and the mean are about the targets chosen here, or all if none is."


class MixtureTuner(Panel):
    """Tune a mixture's weights and phases, and see its epochs, estimated losses and batches follow.

    Save writes a file that holds all that decides those batches, for `MixtureLoader("train", file)`.
    An argument that is passed wins over the settings in a file that is opened.

    Args:
        mixture: Where to start: a preset's name, {source: weight}, a mapping with `phases`, or a mixture
            file. None is "stable" if all its sources are there, else weights in proportion to size.
        data_dir: The folder of shards. None is the file's, or `$NBKIT_DATA`, or else nbkit's samples.
        tokens: The run's budget, such as "300B". As in a loader, the last phase takes what the others
            leave. None is the phases' own length, or else one pass over the sources; with a law, no budget.
        max_epochs: The cap on repeats that UniMax and Optimise keep to.
        sizes: To plan with no shards: each source's tokens, as {source: size}, a DataFrame or a CSV file.
        law: What `fit_law` made, to estimate losses with in place of a `CountProxy`. If it is of other
            sources than the default folder's, and no data is named, the tuner shows the law's own sources.
        targets: The losses that matter: names, patterns, or {name: importance}. None is all alike.
        path: The file that Save writes. If it exists and there is no `mixture`, the tuner opens on it.
        tokenizer: Turns the batch into text. None is the one that the data folder names.
        strict: False leaves out the mixture's sources that are missing, where None refuses them.
        T, B, seed, sampling, packing: As `MixtureLoader` takes them, but `B` is the rows over all ranks.
        **data: The loader's `overlong`, `eos_id`, `dtype` and `delimiter`.

    Example:
        MixtureTuner({"web": 3, "code": 1}, "data", tokens="20B", T=2048, B=512)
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
        targets: Targets = None,
        path: StrPath | None = None,
        tokenizer: Any = None,
        strict: bool | None = None,
        T: int | None = _T,
        B: int | None = _B,
        seed: int | None = None,
        sampling: str | None = None,
        packing: str | None = None,
        **data: Any,
    ) -> None:
        super().__init__()
        self._comparison = NO_COMPARISON
        with self._opening():
            if sizes is not None and data_dir is not None:
                raise ValueError("`sizes` stands in for the shards, so leave out `data_dir`.")
            is_resumed = mixture is None and path is not None and local_path(path).is_file()
            start = path if is_resumed else mixture
            written = None if start is None else load_mixture(start)
            data.update(data_dir=data_dir, T=T, B=B, seed=seed, sampling=sampling, packing=packing)
            settings = {"sampling": "exact", **(written.settings if written else {}), **_as_settings(data)}
            self._corpus, held = _find_sources(written, settings, sizes, law)
            saved = written.settings if written and is_resumed else {}
            self._outdated = [name for name in saved if str(settings[name]) != str(saved[name])]
            self._draft = draft = Draft(held, self._corpus, settings, max_epochs)
            written = self._starting_mixture(written, law, strict, is_resumed)
            has_no_length = tokens is None and not any(phase.tokens for phase in written.phases)
            draft.open(written, sum(self.sizes.values()) if has_no_length and not law else tokens)
            predictor = law or (self._corpus and CountProxy(self._corpus, draft.budget))
            self._estimates = Estimates(draft, predictor, targets) if predictor else None
            self._colours = source_colours(held)
            self._batch = self._corpus and BatchView(self._corpus, tokenizer, self._colours, draft.masked)
            self._build(os.fspath(path or "mixture.yaml"))
            self._wire()
            self._keep(
                draft.names,
                budget=(draft, "budget", tokens),
                weights=(draft, "schedule", mixture),
                locks=(draft, "locks"),
                epoch_cap=(draft, "max_epochs"),
                loader_settings=(draft, "settings"),
                packing=(self, "_packing", packing),
                targets=(self.targets, "value", targets),
                file=self.path,
            )
            self._apply(self._choose_targets)

    @property
    def weights(self) -> dict[str, float]:
        """The weights of the phase on show, by source."""
        return dict(zip(self._draft.names, self._draft.weights.tolist(), strict=True))

    @property
    def mixture(self) -> dict[str, Any]:
        """What Save writes: the phases and the loader's settings, for `MixtureLoader` and `plan`."""
        return self._draft.mixture.to_dict()

    @property
    def sizes(self) -> dict[str, int]:
        """The tokens in one epoch of each source, with any padding. It is empty for a law with no sizes."""
        sizes = zip(self._draft.names, self._draft.sizes.tolist(), strict=True)
        return {name: int(size) for name, size in sizes if not math.isnan(size)}

    @property
    def plan(self) -> pd.DataFrame:
        """By source: its `weight` over the whole run, the `tokens` drawn, `epochs` and `effective_tokens`.

        Where there are loss masks, it has `trained_tokens` too.
        """
        return self._draft.plan()

    @property
    def over_cap(self) -> list[str]:
        """The sources that the run repeats more often than the epoch cap allows, the most repeated first."""
        return list(self.plan["epochs"][self._draft.over_cap].sort_values(ascending=False).index)

    @property
    def losses(self) -> pd.DataFrame:
        """By target: the `estimate`, the `pinned` estimate, and the `change`."""
        return self._comparison.drop(index=MEAN, columns=["margin", "sign"], errors="ignore")

    def figure(self) -> Figure:
        """The phases, and each source's share, epochs and change in loss, as a matplotlib figure."""
        draft = self._draft
        return plot_plan(draft.mixture, self.plan, self._colours, draft.max_epochs, self._comparison)

    @property
    def _packing(self) -> str | None:
        return self._draft.settings.get("packing")

    @_packing.setter
    def _packing(self, packing: str | None) -> None:
        others = {name: value for name, value in self._draft.settings.items() if name != "packing"}
        self._draft.settings = others | {"packing": packing} if packing else others

    def _starting_mixture(
        self, written: Mixture | None, law: MixingLaw | None, strict: bool | None, is_resumed: bool
    ) -> Mixture:
        names = self._draft.names
        if written:
            written = written.renamed(counterparts(written.sources, names) if law else {}).spelt_as(names)
            if not is_resumed or all(set(names) & set(phase.weights) for phase in written.phases):
                return written.over(names, strict=False if is_resumed else strict)
            warn(f"The file at `path` is for other sources ({some(written.sources)}), so this starts afresh.")
        if law and not self.sizes:
            return load_mixture(law.weights.mean().to_dict())
        return load_mixture("stable" if set(names) >= MIXTURES["stable"].keys() else self.sizes)

    def _build(self, path: str) -> None:
        self.buttons = buttons = {name: button(name, tip) for name, tip in _BUTTONS.items()}
        buttons["Pin"].disabled = buttons["Optimise"].disabled = self._estimates is None
        buttons["Optimise"].button_style = "primary"
        self.budget, self.max_epochs = text_box("Budget", 146), text_box("Epoch cap", 116)
        self.budget.placeholder = "none"
        self.phase, self.phase_name = dropdown("Phase"), text_box("", 75)
        self.phase_tokens, self.phase_ramp = text_box("Length", 142), text_box("Ramp", 107)
        self.phase_ramp.tooltip = "The tokens over which this phase moves from the weights of the one before"
        self.preset = w.Dropdown(options=["Preset…", *MIXTURES], layout={"width": "110px"})
        if all(preset.keys().isdisjoint(self._draft.names) for preset in MIXTURES.values()):
            self.preset.layout.display = "none"  # every choice would be refused
        self.temperature = text_box("τ", 70, "2")
        self._table = SourceTable(self._draft, self._colours, self._estimates)
        self.sliders, self.boxes, self.locks = self._table.sliders, self._table.boxes, self._table.locks
        self._remarks, self._basis = w.HTML(), w.HTML()
        phases = [self.phase, self.phase_name, self.phase_tokens, self.phase_ramp]
        recipes = self.preset, buttons["Natural"], buttons["Temperature"], self.temperature, buttons["UniMax"]
        history = [buttons[name] for name in ("Optimise", "Pin", "Undo", "Redo", "Reset")]
        self._show(
            row(self.budget, self.max_epochs, *phases, buttons["Add phase"], buttons["Remove phase"]),
            row(*(recipes if self.sizes else ()), *history),
            Section(self._table),
            self._remarks,
            self._basis,
            self._build_tabs(path),
        )

    def _build_tabs(self, path: str) -> w.Tab:
        self.targets = w.SelectMultiple(rows=8, layout={"width": "420px"})
        self.trainer = w.Dropdown(options=[(name, key) for key, name in TRAINERS.items()])
        self._saver = Saver(self, "Save", path, self._save, self.buttons["Load"])
        self.path = self._saver.path
        self.buttons |= {"Save": self._saver.button, "Replace": self._saver.replace}
        self._export, self._map, pages = CopyBox(), Chart(), {}
        if self._batch:
            self.step, self.packing = self._batch.step, self._batch.packing
            pages["Batch"] = Section(self._batch)
        if self._estimates:
            self.targets.options = self._estimates.predictor.targets
            self.targets.value = self._estimates.picked
            pages["Targets"], pages["Map"] = Section(w.HTML(_TARGETS_HINT), self.targets), Section(self._map)
        pages["Save and load"], pages["Export"] = Section(self._saver), Section(self.trainer, self._export)
        self.tabs = tabs(pages)
        return self.tabs

    def _wire(self) -> None:
        buttons, draft, cap, ramp = self.buttons, self._draft, self.max_epochs, self.phase_ramp
        changes: dict[w.Widget, Callable[[], object]] = {
            self.budget: lambda: setattr(draft, "budget", check_budget(self.budget.value, "Budget")),
            self.max_epochs: lambda: setattr(draft, "max_epochs", check_positive("Epoch cap", cap.value)),
            self.phase: lambda: setattr(draft, "current", self.phase.index),
            self.phase_name: lambda: draft.edit(name=self.phase_name.value.strip() or draft.phase.name),
            self.phase_tokens: lambda: draft.edit(tokens=check_budget(self.phase_tokens.value, "Length")),
            self.phase_ramp: lambda: draft.edit(ramp=parse_count(ramp.value.strip() or 0, "Ramp") or None),
            buttons["Add phase"]: draft.add_phase,
            buttons["Remove phase"]: draft.remove_phase,
            self.preset: lambda: draft.set_shares(self.preset.value),
            buttons["Natural"]: lambda: draft.set_shares(self.sizes),
            buttons["Temperature"]: self._apply_temperature,
            self.temperature: self._apply_temperature,
            buttons["UniMax"]: lambda: draft.set_shares(dict.fromkeys(draft.names, 1), capped=True),
            buttons["Reset"]: draft.reset,
            buttons["Undo"]: draft.undo,
            buttons["Redo"]: draft.redo,
        }
        if estimates := self._estimates:
            changes[buttons["Optimise"]], changes[buttons["Pin"]] = estimates.optimise, estimates.pin
            changes[self.targets] = self._choose_targets
        for control, change in changes.items():
            self._on(control, partial(self._apply, change))
        self._on(self._table, self._edit_in_table, "edit")
        self._on(buttons["Load"], self._load)
        self._on([self.tabs, self.trainer], self._draw_tab)
        if self._batch:
            self._on(self.packing, partial(self._apply, self._set_packing))
            self._on([self.step, self._batch.whole, self._batch.rows], self._draw_tab)

    def _apply(self, change: Callable[[], object]) -> None:
        try:
            change()
        finally:  # after a refusal too, so that every control again shows what is in force
            self._draft.end_step()
            self._refresh()

    def _set_packing(self) -> None:
        """The default is not saved by name, since "windows" would cut chats that are added later."""
        self._packing = self.packing.value if self.packing.index else None

    def _choose_targets(self) -> None:
        if self._estimates:
            self._estimates.choose(self.targets.value)

    def _apply_temperature(self) -> None:
        self._draft.set_shares(temperature(self.sizes, self.temperature.value))

    def _edit_in_table(self) -> None:
        if not self._table.is_dragging:
            self._apply(self._table.edit)
            return
        try:
            self._table.edit()
        finally:  # the tabs and the other controls wait for the end of the drag
            self._show_numbers()

    def _refresh(self) -> None:
        draft = self._draft
        self._show_numbers()
        self._table.follow_controls()
        self.budget.value, self.max_epochs.value = _exactly(draft.budget), f"{draft.max_epochs:.12g}"
        self.max_epochs.layout.display = None if draft.has_epochs else "none"
        if len(self.phase.options) != len(draft.phases):
            self.phase.options = range(1, len(draft.phases) + 1)
        self.phase.index, self.phase_name.value = draft.current, draft.phase.name
        self.phase_tokens.value = _exactly(draft.phase.tokens)
        self.phase_ramp.value, self.phase_ramp.disabled = _exactly(draft.phase.ramp) or "0", not draft.current
        self.buttons["Undo"].disabled, self.buttons["Redo"].disabled = len(draft.done) < 2, not draft.undone
        if self._batch:
            self.packing.value = self._packing or self.packing.options[0][1]
        self.preset.index = 0
        self._basis.value = f'<span class="nbkit-muted">{escape(_basis(self._estimates))}</span>'
        self._saver.clear()
        self._draw_tab()

    def _show_numbers(self) -> None:
        with gathered_warnings() as remarks:  # they are about the weights, and stand for as long as those do
            self._comparison = self._estimates.compare() if self._estimates else NO_COMPARISON
        self._table.follow(self._comparison)
        if self._draft.over_cap.any():
            remarks.insert(0, _past_the_cap(self._draft))
        if self._outdated:
            remarks.append(f"The saved file has another {some(self._outdated)}. Save to train on this.")
        self._remarks.value = "".join(note(text, "warning") for text in remarks)

    def _draw_tab(self) -> None:
        """A tab's trouble stays in that tab, where it cannot hide what another control has to say."""
        title = self.tabs.titles[self.tabs.selected_index]
        with self.tabs.children[self.tabs.selected_index].reporting():
            if title == "Batch" and self._batch:
                self._batch.draw(self._draft.mixture)
            elif title == "Map" and self._estimates:
                self._map.layout.display = None if len(self._comparison) else "none"  # the remarks say why
                if len(self._comparison):
                    self._map.show(draw_effects(self._estimates.effects()))
            elif title == "Export":
                self._export.text = ""  # should this export be refused, the last one must not stand
                self._export.text = export_mixture(self._draft.mixture, self.trainer.value, self._corpus)

    def _save(self, path: Path) -> str | None:
        if self._batch:  # a file that the loader would refuse is not written
            self._batch.loader_for(self._draft.mixture)
        save_mixture(self._draft.mixture, path)
        self._outdated = []
        self._show_numbers()
        use = f'Saved. MixtureLoader("train", {str(path)!r}) gives the batches shown here, on any ranks.'
        return use if self._batch else None

    def _load(self) -> None:
        """The file's phases and settings, over the data that is open."""
        self._saver.clear()
        mixture, draft = load_mixture(self.path.value.strip() or "mixture.yaml"), self._draft
        theirs, ours = (each.moved(os.path.abspath) for each in (mixture, draft.mixture))
        if self._corpus and any(ours.paths.get(name) != each for name, each in theirs.paths.items()):
            raise ValueError("This mixture has shards at other paths. Give it as the `mixture` to open on.")
        names = {os.path.abspath(name): name for name in draft.names if is_path(name)}
        tokens = None if any(phase.tokens for phase in mixture.phases) else draft.budget or None
        draft.open(mixture.renamed(names)._replace(paths=mixture.paths | draft.paths), tokens)
        if mixture.settings and self._corpus:
            of_run = {name: each for name, each in mixture.settings.items() if name not in _OF_DATA}
            of_data = {name: each for name, each in draft.settings.items() if name in _OF_DATA}
            draft.settings = _DEFAULTS | of_run | of_data
        elif mixture.settings:
            draft.settings = dict(mixture.settings)
        self._apply(lambda: None)
        self._saver.done.value = note(f"Loaded {counted(len(draft.phases), 'phase')}.", "good")
        if (folder := mixture.settings.get("data_dir")) not in (None, draft.settings.get("data_dir")):
            warn(f"It was saved for the data in {folder}, and is shown on this tuner's.")


class CopyBox(View):
    """Text, with a button that copies it."""

    _esm = module("copy_box")
    text = traitlets.Unicode().tag(sync=True)


def _as_settings(arguments: dict[str, Any]) -> dict[str, Any]:
    """Those that were passed, checked, and as a mixture file holds them."""
    passed = {name: value for name, value in arguments.items() if not isinstance(value, Default | None)}
    for name, value in passed.items():
        check_choice("an option", name, sorted({"T", "B", "seed", *CHOICES, *_OF_DATA}))
        if name in CHOICES:
            check_choice(name, value, CHOICES[name])
        elif name in ("T", "B", "seed"):
            check_int(name, value, least=0 if name == "seed" else 1)
    return {"global_batch" if name == "B" else name: value for name, value in passed.items()}


def _find_sources(
    mixture: Mixture | None, settings: dict[str, Any], sizes: SizesLike | None, law: MixingLaw | None
) -> tuple[Corpus | None, Mapping[str, float]]:
    """The shards, if there are any, and each source's tokens. With shards, `settings` are completed."""
    if sizes is not None:
        return None, read_sizes(sizes)
    of_shards = {name: settings[name] for name in _OF_SHARDS if name in settings}
    corpus = Corpus.for_mixture(mixture, settings.get("data_dir"), **of_shards)
    if law and "data_dir" not in settings and _is_of_other_data(law, corpus, mixture):
        return None, dict.fromkeys(law.sources, math.nan)
    # The samples are saved only if named, so that a file cannot start a long run on them by accident.
    if corpus.data_dir and ("data_dir" in settings or corpus.data_dir != SAMPLES):
        settings["data_dir"] = str(corpus.data_dir)
    settings.update(_DEFAULTS | settings)
    return corpus, corpus.sizes


def _is_of_other_data(law: MixingLaw, corpus: Corpus, mixture: Mixture | None) -> bool:
    """Whether the corpus lacks some of the law's sources, and the mixture needs none but the law's."""
    if mixture and (mixture.paths or set(mixture.sources) - set(counterparts(mixture.sources, law.sources))):
        return False
    return len(counterparts(law.sources, corpus.sizes)) < len(law.sources)


def _exactly(tokens: int | None) -> str:
    """2M or 1.9778M: with a letter, and with every digit that it needs to be read back."""
    for letter, unit in {"T": 10**12, "B": 10**9, "M": 10**6, "K": 10**3}.items():
        if tokens and tokens >= unit:
            return f"{Decimal(tokens) / unit}{letter}"
    return str(tokens or "")


def _past_the_cap(draft: Draft) -> str:
    epochs = draft.drawn / draft.sizes
    over = sorted(np.flatnonzero(draft.over_cap), key=lambda at: -epochs[at])
    listed = some((f"{draft.names[at]} at {epochs[at]:,.1f}" for at in over), 3)
    return f"Past the cap of {draft.max_epochs:g} epochs: {listed}."


def _basis(estimates: Estimates | None) -> str:
    """Where the estimates come from, and how to read them."""
    if estimates is None:
        return "From sizes alone there is no loss to estimate or batch to show. A mixing law gives estimates."
    if not (law := estimates.law):
        return "Losses are estimates from bigram counts: a guide to direction, not your model's loss."
    texts = [f"Estimates are from a law, at the scale of its {len(law.weights)} runs."]
    texts.append(f"Higher is better for {some(law.maximise, 3)} (↑)." if law.maximise else "Lower is better.")
    if estimates.by_importance:
        texts.append("In the mean, each target counts by its importance.")
    elif estimates.in_unlike_units:
        texts.append("In the mean, each target counts by its spread over the runs.")
    return " ".join([*texts, "Grey is within the noise, and a dotted curve is outside the runs."])
