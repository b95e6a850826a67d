"""What does the model really see for this task?"""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import ipywidgets as w
import numpy as np
from matplotlib.figure import Figure

from nbkit.errors import DataError, Finding
from nbkit.figures import escape, save_figure
from nbkit.files import SAMPLES, StrPath
from nbkit.puzzles import sheets
from nbkit.puzzles.audit import Match, audit, describe
from nbkit.puzzles.catalog import CHANGES, Catalog
from nbkit.puzzles.dataset import PuzzleDataset
from nbkit.puzzles.drawing import KEY, Sheet
from nbkit.puzzles.plots import plot_dataset, plot_sheet
from nbkit.puzzles.sources import JsonSource, Sources, array_folder, listed
from nbkit.puzzles.store import Store
from nbkit.widgets.panel import FigureView, findings_html, note, row, tabs
from nbkit.widgets.puzzle_parts import Gallery, PuzzlePanel, button, checkbox, counter, dropdown

_PAGE = 12
_MOST_PAIRS, _MOST_MATCHES = 12, 6
_TASK, _MODEL, _DATASET, _AUDIT = range(4)


class PuzzleInspector(PuzzlePanel):
    """Browse a `PuzzleDataset`, or the one that these paths and its `options` make; by default the samples.

    `augment` applies to JSON only. The audit also compares the puzzles with those in `against`.
    """

    def __init__(
        self, puzzles: PuzzleDataset | Sources | None = None, *, against: Sources = (), **options: Any
    ) -> None:
        super().__init__()
        self.split, self.change = dropdown("split"), dropdown("output shape", ["any", *CHANGES])
        self.search = w.Text(placeholder="search ids", layout={"width": "150px"})
        self.size, self.colours, self.demos = (
            w.IntRangeSlider(description=name, layout={"width": "290px"})
            for name in ("side", "colours", "demos")
        )
        self.page, self.variant, self.pair = counter("page", 1), counter("variant"), dropdown("pair")
        self.undo, self.compare = checkbox("undo augmentation"), checkbox("mark changed cells")
        self.sequence = checkbox("as token sequences")
        self.step, self.row = counter("batch", most=10**9), counter("row")
        self._rows, self._go = w.HTML(), button("Go")
        self._gallery, self._count, self._heading = Gallery(_PAGE), w.HTML(), w.HTML()
        self._task_view, self._model_view, self._audit_view = w.HTML(), w.HTML(), w.HTML()
        self._plot = FigureView()
        jump = row(w.HTML("Jump to the loader's"), self.step, self.row, self._rows, self._go, self.sequence)
        self.tabs = tabs(
            {
                "Task": w.VBox([row(self.undo, self.compare), self._task_view]),
                "Model's view": w.VBox([jump, self._model_view, w.HTML(KEY)]),
                "Dataset": w.VBox([self._plot]),
                "Audit": self._audit_view,
            }
        )
        self._found, self._against = np.zeros(0, int), listed(against)
        self._catalog: Catalog
        with self._reporting():
            self._open(SAMPLES / "puzzles" if puzzles is None else puzzles, options)
            self._lay_out()

    @property
    def matches(self) -> list[str]:
        """The ids of the tasks that pass the search and the filters. `index` counts along them, from 1."""
        return list(self._catalog.tasks.name.iloc[self._found]) if len(self._found) else []

    def figure(self) -> Figure:
        if self.tabs.selected_index == _DATASET:
            return plot_dataset(self._catalog.pairs, self._catalog.tasks, self._style)
        if self.tabs.selected_index == _AUDIT:
            found = self._audited[1][:_MOST_MATCHES]
            drawn = [column for match in found for column in sheets.match_sheet(match)]
            return plot_sheet(drawn, self._style, "Shared pairs" if drawn else "No task or pair is shared")
        return plot_sheet(self._sheet()[: self._most_pairs], self._style, self._describe())

    def save(self, path: StrPath) -> None:
        """Write the open tab as a PNG, SVG or PDF."""
        save_figure(self.figure(), path)

    def _open(self, puzzles: PuzzleDataset | Sources, options: dict[str, Any]) -> None:
        if isinstance(puzzles, PuzzleDataset):
            if options:
                raise ValueError(f"a PuzzleDataset has its settings already; leave out {', '.join(options)}")
            self._dataset, options = puzzles, vars(puzzles)
        else:
            paths = listed(puzzles)
            if all(map(array_folder, paths)):
                options.pop("augment", None)
            # These two modes take any kind and number of puzzles. The view picks its own.
            lenient: dict[str, Any] = {"test_set_mode": True, "output_mode": "sequence"}
            self._dataset = PuzzleDataset(paths, **options | lenient)
        store = self._dataset._store
        self._kind, self._in_order = store.kind, options.get("test_set_mode", store.split != "train")
        sliders = {"side": self.size, "colours": self.colours, "demos": self.demos}
        self._ranges = sliders if store.kind == "arc" else {}
        self.sequence.disabled = self.undo.disabled = store.kind != "arc"
        self.sequence.value = options.get("output_mode") == "sequence" or store.kind != "arc"
        self.split.options, self.split.value = store.sources[0].splits, store.split
        self._load_split()

    def _lay_out(self) -> None:
        self._on(self.split, self._load_split)
        self._on([self.search, self.change, *self._ranges.values()], self._filter)
        self._on(self.page, lambda: self._choose(0))
        for place, card in enumerate(self._gallery.buttons):
            self._on(card, partial(self._choose, place))
        self._on([self.step, self.row, self._go], self._jump)
        self._on([self.variant, self.pair, self.undo, self.compare, self.tabs], self._draw)
        self._on([self.sequence, self.digits, self.colour_blind], self._draw)
        arc = self._kind == "arc"
        looks = [self.digits, self.colour_blind] if arc else []
        self._show(
            row(self.split, self.search, *[self.change] * arc, self.page, self._count),
            row(*self._ranges.values()),
            self._gallery,
            row(*self._stepper(self._select), self.variant, self.pair, *looks),
            self._heading,
            self.tabs,
            self._saver("Save figure", "puzzle.png", self.save),
        )

    def _load_split(self) -> None:
        store, split, sampler = self._dataset._store, self.split.value, self._dataset._sampler
        try:
            store = store if split == store.split else Store(store.sources, split, store.demos)
        except DataError:
            self.split.value = self._catalog.sampler.store.split
            raise
        in_order = self._in_order if split == self._dataset.split else split != "train"
        sampler = replace(sampler, store=store, evaluating=in_order)
        if not all(sampler.lengths) or sampler.batch_size % sampler.ranks:
            fewest = min(len(each.table.groups) - 1 for each in store.sets)
            sampler = replace(sampler, batch_size=fewest, rank=0, ranks=1)
        self._catalog = Catalog(sampler)
        self.row.max = 0 if sampler.evaluating else sampler.batch_size // sampler.ranks - 1
        self._rows.value = f"of {self.row.max + 1:,}"
        self._clear_filters()
        self._filter()

    def _clear_filters(self) -> None:
        self.search.value, self.change.value = "", "any"
        for column, slider in self._ranges.items():
            slider.max = max(1, int(self._catalog.tasks[column].max()))
            slider.value = 0, slider.max

    def _filter(self, task: int | None = None) -> None:
        tasks = self._catalog.tasks
        keep = tasks.name.str.contains(self.search.value.strip(), case=False, regex=False)
        for column, slider in self._ranges.items():
            keep &= tasks[column].between(*slider.value)
        if self._ranges and self.change.value != "any":
            keep &= tasks.change == self.change.value
        self._found = np.flatnonzero(keep)
        self.index.max, self.page.max = max(1, len(self._found)), max(1, -(-len(self._found) // _PAGE))
        self._count.value = f"of {self.page.max:,} ({len(self._found):,} of {len(tasks):,} tasks)"
        self.index.value = 1 if task is None else task + 1
        self._select()

    def _choose(self, place: int) -> None:
        self.index.value = (self.page.value - 1) * _PAGE + place + 1
        self._select()

    def _select(self) -> None:
        self.page.value = (self.index.value - 1) // _PAGE + 1
        if len(self._found):
            self.variant.max = self._catalog.count_variants(self._task) - 1
        if self.pair.options:
            self.pair.index = 0
        self._draw()

    def _jump(self) -> None:
        task, variant, test = self._catalog.locate(self.step.value, self.row.value)
        self._clear_filters()
        self._filter(task)
        self.variant.value = variant
        self.pair.value = f"test {test}"
        self._draw()

    @property
    def _task(self) -> int:
        return int(self._found[self.index.value - 1])

    @property
    def _most_pairs(self) -> int:
        return max(_MOST_PAIRS, self._dataset.max_demos + 1)

    def _draw(self) -> None:
        first = (self.page.value - 1) * _PAGE
        tasks = self._found[first : first + _PAGE]
        pairs = [sheets.grids(pair, self._kind) for pair in self._catalog.first_pairs(tasks)]
        cards = zip(self._catalog.tasks.name.iloc[tasks], pairs, strict=True)
        self._gallery.show(list(cards), self.index.value - 1 - first, self._style)
        if len(self._found):
            titles = ("all", *sheets.titles(self._catalog.examples(self._task, self.variant.value)))
            if titles != tuple(self.pair.options):
                with self.pair.hold_sync():
                    self.pair.options, self.pair.value = titles, "all"
        self._heading.value = f'{escape(self._describe())}<div class="nbkit-muted">{self._roles()}</div>'
        tab = self.tabs.selected_index
        if tab == _DATASET:
            self._plot.show(self.figure())
        elif tab == _AUDIT:
            findings, found = self._audited
            drawn = (
                note(describe(each)) + self._html(sheets.match_sheet(each)) for each in found[:_MOST_MATCHES]
            )
            self._audit_view.value = findings_html(findings) + "".join(drawn)
        else:
            sheet = self._sheet()
            hidden = len(sheet[self._most_pairs :])
            more = note(f"{hidden:,} more pairs are in the Task tab's pair menu.") if hidden else ""
            view = self._model_view if tab == _MODEL else self._task_view
            view.value = self._html(sheet[: self._most_pairs]) + more

    def _sheet(self) -> Sheet:
        if not len(self._found):
            return []
        examples = self._catalog.examples(self._task, self.variant.value)
        variant = self._catalog.variant(self._task, self.variant.value)
        if self.tabs.selected_index == _MODEL:
            demos = [example for example in examples if example.role != "test"]
            test = max(self.pair.index - 1 - len(demos), 0)
            item = self._catalog.item(self._task, self.variant.value, test, not self.sequence.value)
            return sheets.model_sheet([*demos, examples[len(demos) + test]], item, self._kind, variant)
        undo = variant if self.undo.value else None
        titled = zip(sheets.titles(examples), examples, strict=True)
        pairs = [
            (title, sheets.grids(each, self._kind, undo))
            for title, each in titled
            if self.pair.value in ("all", title)
        ]
        return sheets.task_sheet(pairs, self.compare.value)

    def _describe(self) -> str:
        if not len(self._found):
            return "No task matches the search and the filters."
        name, number = self._catalog.tasks.name.iloc[self._task], self.variant.value
        identifier = self._catalog.identifier(self._task, number)
        text = f"{name}, variant {number:,} (the last is {self.variant.max:,}), id {identifier}"
        origin = sheets.origin(self._catalog.variant(self._task, number))
        return f"{text}: {origin}" if self._kind == "arc" else text

    def _roles(self) -> str:
        """Why the demos and tests on show may not be those of the task's file."""
        training = len(self._found) and self.split.value == "train"
        source = self._catalog.source(self._task) if training else None
        if not isinstance(source, JsonSource):
            return ""
        name = self._catalog.tasks.name.iloc[self._task]
        demos, tests = source.tasks[name]
        if name in source.held_out or all(test.output is None for test in tests):
            return (
                f"Its test is held out. Training has only its {len(demos)} demos, with the last as the test."
            )
        return f"Of its {len(tests)} tests, training uses all but the last as demos." * (len(tests) > 1)

    @cached_property
    def _audited(self) -> tuple[list[Finding], list[Match]]:
        paths = [*self._dataset.dataset_paths, *self._dataset.held_out, *self._against]
        return audit(paths, self._dataset.img_size)
