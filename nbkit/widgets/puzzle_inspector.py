"""What does the model really see for this task?"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import ipywidgets as w
import numpy as np
from matplotlib.figure import Figure

from nbkit.analysis.puzzles.audit import looks_like_puzzles
from nbkit.analysis.puzzles.catalog import CHANGES, Catalog
from nbkit.core.errors import DataError, counted
from nbkit.core.files import SAMPLES, StrPath
from nbkit.plots import sheets
from nbkit.plots.grids import Sheet
from nbkit.plots.puzzles import plot_dataset, plot_sheet
from nbkit.plots.style import escape, save_figure
from nbkit.puzzles.collection import PuzzlePaths, array_folder, listed
from nbkit.puzzles.coverage import warn_of_unseen_pairs
from nbkit.puzzles.loader import PuzzleDataset, sampler_of
from nbkit.puzzles.split import Split
from nbkit.widgets.audit_pages import AuditPages
from nbkit.widgets.batch_place import BatchPlace
from nbkit.widgets.chart import Chart
from nbkit.widgets.panel import note, row, tabs
from nbkit.widgets.puzzle_parts import PuzzlePanel, checkbox, counter, dropdown

_PAGE = 2 * sheets.CARDS_ACROSS
_MOST_PAIRS = 12
_TABS = ("Task", "Model's view", "Dataset", "Audit")
_TASK, _MODEL, _DATASET, _AUDIT = range(4)


class PuzzleInspector(PuzzlePanel):
    """Browse puzzles, see each as the model gets it, and audit them.

    Args:
        puzzles: A `PuzzleDataset`, or the paths or tasks to make one from. By default, the samples.
        against: Other paths or tasks, which the audit compares the puzzles with.
        **options: Arguments of the `PuzzleDataset` to make. `augment` applies to JSON only.
    """

    def __init__(
        self, puzzles: PuzzleDataset | PuzzlePaths | None = None, *, against: PuzzlePaths = (), **options: Any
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
        self._place = BatchPlace()
        self.step, self.row = self._place.step, self._place.row
        self._count, self._more, self._plot = w.HTML(), w.HTML(), Chart()
        # Only a bar, since the first tabs share most of their controls: see `_parts`.
        self.tabs = tabs({title: w.Box() for title in _TABS}).add_class("nbkit-tab-bar")
        self._found, self._against = np.zeros(0, int), listed(against)
        self._catalog: Catalog
        with self._opening():
            self._open(SAMPLES / "puzzles" if puzzles is None else puzzles, options)
            self._lay_out()
            self._load_split()

    @property
    def matches(self) -> list[str]:
        """The ids of the tasks that pass the search and the filters. `index` counts along them, from 1."""
        return list(self._catalog.tasks.name.iloc[self._found]) if len(self._found) else []

    def figure(self) -> Figure:
        """The open tab as a matplotlib figure."""
        if self.tabs.selected_index == _DATASET:
            return plot_dataset(self._catalog.pairs, self._catalog.tasks, self._style)
        if self.tabs.selected_index == _AUDIT:
            return plot_sheet(self._audit.sheet(), self._style, self._audit.title)
        return plot_sheet(self._sheet(), self._style, self._describe())

    def save(self, path: StrPath) -> None:
        """Write the open tab to `path`, as a PNG, SVG or PDF by its ending."""
        save_figure(self.figure(), path)

    def _open(self, puzzles: PuzzleDataset | PuzzlePaths, options: dict[str, Any]) -> None:
        for path in self._against:
            if not isinstance(path, Mapping) and not array_folder(path) and not looks_like_puzzles(path):
                raise DataError(
                    "there are no puzzles here to compare with. Give ARC JSON or a folder of arrays.",
                    place=path,
                )
        if isinstance(puzzles, PuzzleDataset):
            if options:
                raise ValueError(f"a PuzzleDataset has its settings already; leave out {', '.join(options)}")
            self._dataset, options = puzzles, vars(puzzles)
        else:
            paths = listed(puzzles)
            if all(map(array_folder, paths)) and not options.get("held_out"):
                options.pop("augment", None)
            # These two modes take any kind and number of puzzles. The view picks its own.
            lenient: dict[str, Any] = {"test_set_mode": True, "output_mode": "sequence"}
            self._dataset = PuzzleDataset(paths, **options | lenient)
        split = sampler_of(self._dataset).split
        self._kind, self._in_order = split.kind, options.get("test_set_mode", split.name != "train")
        sliders = {"side": self.size, "colours": self.colours, "demos": self.demos}
        self._ranges = sliders if split.kind == "arc" else {}
        self.sequence.disabled = self.undo.disabled = split.kind != "arc"
        self.sequence.value = options.get("output_mode") == "sequence" or split.kind != "arc"
        self.split.options, self.split.value = split.collections[0].splits, split.name
        self._audit = AuditPages(
            [*self._dataset.dataset_paths, *self._dataset.held_out, *self._against], self._dataset.img_size
        )

    def _lay_out(self) -> None:
        self._on(self.split, self._load_split)
        self._on([self.search, self.change, *self._ranges.values()], self._filter)
        self._on(self.page, self._turn_page)
        self._on(self.index, self._select)
        self._on([self.step, self.row, self._place.go], self._jump)
        self._on([self.variant, self.pair, self.undo, self.compare, self.tabs], self._draw)
        self._on([self.sequence, self.digits, self.colour_blind, *self._audit.controls], self._draw)

        def for_arc(*controls: w.Widget) -> tuple[w.Widget, ...]:
            return controls if self._kind == "arc" else ()

        filters = w.HBox([self.search, *for_arc(self.change), self.page, self._count])
        filters.layout.align_items = "center"
        task_options = row(*for_arc(self.undo), self.compare)
        browser = w.VBox([row(*self._ranges.values()), self._gallery])
        selection = row(*self._stepper, self.variant, self.pair, *for_arc(self.digits, self.colour_blind))
        jump = row(self.step, self.row, self._place.go, *for_arc(self.sequence), self._place.text)
        top, sheet = row(self.split, filters), w.VBox([self._heading, self._view, self._more])
        self._parts = {
            _TASK: [top, filters, browser, selection, task_options, sheet],
            _MODEL: [top, filters, browser, selection, jump, sheet],
            _DATASET: [top, self._plot],
            _AUDIT: [self._audit],
        }
        saver = self._saver("Save figure", "puzzle.png", self.save)
        self._show(
            self.tabs, top, browser, selection, task_options, jump, sheet, self._plot, self._audit, saver
        )

    def _load_split(self) -> None:
        sampler, name = sampler_of(self._dataset), self.split.value
        split = sampler.split
        try:
            split = split if name == split.name else Split(split.collections, name, split.demos)
        except DataError:
            self.split.value = self._catalog.sampler.split.name
            raise
        in_order = self._in_order if name == self._dataset.split else name != "train"
        pairs = "last" if split.holds_tests else sampler.pairs
        sampler = replace(
            sampler, split=split, evaluating=in_order, pairs=pairs, one_hot=not self.sequence.value
        )
        warn_of_unseen_pairs(sampler)
        self._catalog = Catalog(self._place.fit(sampler))
        self._clear_filters()
        self._filter()

    def _clear_filters(self) -> None:
        self.search.value, self.change.value = "", "any"
        for column, slider in self._ranges.items():
            slider.max = max(1, int(self._catalog.tasks[column].max()))
            slider.value = 0, slider.max

    def _filter(self) -> None:
        self._find()
        self.index.value = 1
        self._select()

    def _find(self) -> None:
        tasks = self._catalog.tasks
        keep = tasks.name.str.contains(self.search.value.strip(), case=False, regex=False)
        for column, slider in self._ranges.items():
            keep &= tasks[column].between(*slider.value)
        if self._ranges and self.change.value != "any":
            keep &= tasks.change == self.change.value
        self._found = np.flatnonzero(keep)
        self.index.max, self.page.max = max(1, len(self._found)), max(1, -(-len(self._found) // _PAGE))
        self._count.value = f"of {self.page.max:,} ({len(self._found):,} of {counted(len(tasks), 'task')})"

    def _turn_page(self) -> None:
        self.index.value = (self.page.value - 1) * _PAGE + 1
        self._select()

    def _select(self) -> None:
        self._follow_index()
        if self.pair.options:
            self.pair.index = 0
        self._draw()

    def _jump(self) -> None:
        pick = self._catalog.locate(self.step.value, self.row.value)
        if pick:
            self._clear_filters()
            self._find()
            self.index.value = pick.task + 1
            self._follow_index()
            self.variant.value = pick.variant
            self._list_pairs()
            self.pair.index = 1 + pick.target
        self._place.arrive(pick, self._selection)
        self._draw()

    def _follow_index(self) -> None:
        self.page.value = (self.index.value - 1) // _PAGE + 1
        if len(self._found):
            self.variant.max = self._catalog.count_variants(self._task) - 1

    def _list_pairs(self) -> None:
        examples = self._catalog.examples(self._task, self.variant.value) if len(self._found) else []
        titles = ("all", *sheets.titles(examples))
        if titles != tuple(self.pair.options):
            with self.pair.hold_sync():
                self.pair.options, self.pair.value = titles, "all"

    @property
    def _task(self) -> int:
        return int(self._found[self.index.value - 1])

    @property
    def _selection(self) -> tuple[int, int, int | None] | None:
        """The task, its variant, and the pair if one is chosen."""
        pair = self.pair.index - 1 if self.pair.index else None
        return (self._task, self.variant.value, pair) if len(self._found) else None

    @property
    def _shows_padding(self) -> bool:
        return self._place.is_padding and self.tabs.selected_index == _MODEL

    @property
    def _most_pairs(self) -> int:
        return max(_MOST_PAIRS, self._dataset.max_demos + 1)

    def _draw(self) -> None:
        tab = self.tabs.selected_index
        for parts in self._parts.values():
            for part in parts:
                part.layout.display = None if part in self._parts[tab] else "none"
        self._list_pairs()
        self._place.follow(self._selection)
        if tab == _DATASET:
            self._plot.show(self.figure())
        elif tab == _AUDIT:
            self._audit.draw(self._style)
        else:
            self._draw_task()

    def _draw_task(self) -> None:
        first = (self.page.value - 1) * _PAGE
        tasks = self._found[first : first + _PAGE]
        pairs = [sheets.grids(pair, self._kind) for pair in self._catalog.first_pairs(tasks)]
        cards = list(map(sheets.card, self._catalog.tasks.name.iloc[tasks], pairs))
        self._gallery.show_cards(cards, self._style, first + 1, self.index.value)
        roles = self._catalog.explain_roles(self._task) if len(self._found) else ""
        self._heading.value = f'{escape(self._describe())}<div class="nbkit-muted">{roles}</div>'
        sheet = self._sheet()
        self._view.show(sheet, self._style, self._describe())
        hidden = len(self.pair.options[1 + self._most_pairs :]) if len(sheet.blocks) > 1 else 0
        self._more.value = note(f"The Task tab's pair menu has {hidden:,} more.") if hidden else ""

    def _sheet(self) -> Sheet:
        if not self._selection or self._shows_padding:
            return Sheet()
        examples = self._catalog.examples(self._task, self.variant.value)
        variant = self._catalog.variant(self._task, self.variant.value)
        if self.tabs.selected_index == _MODEL:
            pick = self._place.pick or self._catalog.pick(*self._selection)
            item = self._catalog.item(pick, not self.sequence.value)
            return sheets.model_sheet(examples, pick, item, self._kind, variant, self._most_pairs)
        undo = variant if self.undo.value else None
        titled = zip(sheets.titles(examples), examples, strict=True)
        pairs = [
            (title, sheets.grids(each, self._kind, undo))
            for title, each in titled
            if self.pair.value in ("all", title)
        ]
        return sheets.task_sheet(pairs[: self._most_pairs], self.compare.value)

    def _describe(self) -> str:
        if not len(self._found):
            return "No task matches the search and the filters."
        if self._shows_padding:
            return "Padding, id 0: this row is past the last test, and has no cell in the loss."
        name, number = self._catalog.tasks.name.iloc[self._task], self.variant.value
        identifier = self._catalog.identifier(self._task, number)
        text = f"{name}, variant {number:,} (the last is {self.variant.max:,}), id {identifier}"
        origin = sheets.origin(self._catalog.variant(self._task, number))
        return f"{text}: {origin}" if self._kind == "arc" else text
