"""What does the model really see for this task?"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import ipywidgets as w
import pandas as pd
from matplotlib.figure import Figure

from nbkit.analysis.puzzles.audit import BETWEEN, LEAK, REPEAT, Audit, audit, puzzle_kind
from nbkit.analysis.puzzles.catalog import CHANGES, Catalog, Pick, Puzzle
from nbkit.core.errors import DataError, counted
from nbkit.core.files import SAMPLES, StrPath, find_files
from nbkit.plots import puzzles as plots
from nbkit.plots.grids import Sheet, Style, plot_sheet
from nbkit.plots.style import escape
from nbkit.puzzles.arrays import array_folder
from nbkit.puzzles.loader import PuzzleDataset, Sampler
from nbkit.puzzles.split import PuzzlePaths, Split, listed
from nbkit.widgets.browser import Browser, button, checkbox, counter, dropdown
from nbkit.widgets.chart import Chart
from nbkit.widgets.panel import findings_html, note, row, tabs
from nbkit.widgets.sheet_view import PuzzlePanel, SheetView, loader_options, short_names

_MOST_PAIRS = 12
_TABS = ("Task", "Model's view", "Dataset", "Audit")
_TASK, _MODEL, _DATASET, _AUDIT = range(4)


class _Preview(PuzzleDataset):
    """A notebook's settings serve any kind and number of puzzles, as the inspector fits them to the data."""

    def _check(self, sampler: Sampler) -> None:
        pass


class PuzzleInspector(PuzzlePanel):
    """Browse puzzles, see each as the model gets it, and audit them.

        inspector = PuzzleInspector("arc", augment=1000, max_demos=2)
        inspector.search.value = "007bbfb7"

    Its controls are attributes. `split`, `search`, `size`, `colours`, `demos` and `change` filter the tasks.
    `page`, `index`, `variant` and `pair` select, and `step` and `row` go to a place in the loader's stream.
    `tabs`, `undo`, `compare`, `sequence`, `digits` and `colour_blind` say what to draw.

    Args:
        puzzles: A `PuzzleDataset`, or the paths or tasks to make one from. By default, the samples.
        against: Evaluation sets, as paths or tasks, which the audit compares the puzzles with.
        **options: Arguments of the `PuzzleDataset` to make. `augment` applies to JSON only.
    """

    def __init__(
        self, puzzles: PuzzleDataset | PuzzlePaths | None = None, *, against: PuzzlePaths = (), **options: Any
    ) -> None:
        super().__init__(Browser("task", per_page=2 * plots.CARDS_ACROSS, search=["name"]))
        self.split, self.change = dropdown("split"), dropdown("output shape", ["any", *CHANGES])
        self.size, self.colours, self.demos = (
            w.IntRangeSlider(description=name, layout={"width": "290px"})
            for name in ("side", "colours", "demos")
        )
        self.page, self.variant, self.pair = self._browser.page, counter("variant"), dropdown("pair")
        self.undo, self.compare = checkbox("undo augmentation"), checkbox("mark changed cells")
        self.sequence = checkbox("as token sequences")
        self.step, self.row = counter("batch", most=10**9), counter("row")
        # Only a bar, since the first tabs share most of their controls: see `_parts`.
        self.tabs = tabs({title: w.Box() for title in _TABS}).add_class("nbkit-tab-bar")
        self._place, self._more, self._plot = w.HTML(), w.HTML(), Chart()
        # While `step` and `row` are followed: the selection that they led to, and its item (padding: None).
        self._arrival: tuple[object, Pick | None] | None = None
        self._catalog: Catalog
        self._puzzle: Puzzle | None = None
        with self._opening():
            puzzles = SAMPLES / "puzzles" if puzzles is None else puzzles
            self._options = loader_options(puzzles, options)
            self._dataset = (
                puzzles if isinstance(puzzles, PuzzleDataset) else _Preview(puzzles, **self._options)
            )
            split = self._dataset.sampler.split
            self._kind, is_arc = split.kind, split.kind == "arc"
            self._ranges = {"side": self.size, "colours": self.colours, "demos": self.demos} if is_arc else {}
            self.sequence.value = self._dataset.output_mode == "sequence" or not is_arc
            self.split.options, self.split.value = split.collections[0].splits, split.name
            self._audit = _AuditTab(self._dataset, against)
            self._lay_out()
            self._load_split()

    @property
    def matches(self) -> list[str]:
        """The ids of the tasks that pass the search and the filters. `index` counts along them, from 1."""
        return list(self._browser.found["name"])

    def loader(self) -> PuzzleDataset:
        """The loader whose batches the model's view shows: the one that was given, or else a new one."""
        if not isinstance(self._dataset, _Preview):
            return self._dataset
        sampler = self._catalog.sampler
        shown: dict[str, Any] = {"split": sampler.split.name, "epochs_per_iter": sampler.repeats}
        shown |= {"pairs": sampler.pairs, "output_mode": "sequence" if self.sequence.value else "v3"}
        return PuzzleDataset(self._dataset.dataset_paths, **self._options | shown)

    def figure(self) -> Figure:
        """The open tab as a matplotlib figure."""
        if self.tabs.selected_index == _DATASET:
            return plots.plot_dataset(self._catalog.pairs, self._catalog.tasks, self._style)
        if self.tabs.selected_index == _AUDIT:
            return plot_sheet(self._audit.sheet(), self._style, self._audit.headline()[0])
        return plot_sheet(self._sheet(), self._style, self._describe())

    def _lay_out(self) -> None:
        def for_arc(*controls: w.Widget) -> tuple[w.Widget, ...]:
            return controls if self._kind == "arc" else ()

        go, drawing = button("Go"), (self.undo, self.compare, self.sequence, self.digits, self.colour_blind)
        self._on(self.split, self._load_split)
        self._on([self.change, *self._ranges.values()], self._filter)
        self._on(self._browser, self._select)
        self._on([self.step, self.row, go], self._jump)
        self._on([self.variant, self.pair, self.tabs, self._audit.browser, *drawing], self._draw)

        top, filters = row(self.split), row(*for_arc(self.change))
        cards = w.VBox([row(*self._ranges.values()), self._gallery])
        selection = row(self.variant, self.pair, *for_arc(self.digits, self.colour_blind))
        task_options = row(*for_arc(self.undo), self.compare)
        jump = row(self.step, self.row, go, *for_arc(self.sequence), self._place)
        sheet = w.VBox([self._heading, self._view, self._more])
        browsing: list[w.Widget] = [top, filters, self._browser, cards, selection, sheet]
        self._parts: list[list[w.Widget]] = [
            [*browsing, task_options],
            [*browsing, jump],
            [top, self._plot],
            [self._audit],
        ]
        body = (cards, selection, task_options, jump, sheet, self._plot, self._audit)
        saver = self._saver("Save figure", "puzzle.png", self.save)
        self._show(self.tabs, row(top, filters, self._browser), *body, saver)

    def _load_split(self) -> None:
        """A small set is gone through until it fills a batch."""
        sampler, name = self._dataset.sampler, self.split.value
        try:
            if name != (opened := sampler.split).name:
                split = Split(opened.collections, name, opened.demos, opened.drop_leaks)
                sampler = replace(sampler, split=split, test_set_mode=None)
            sampler = replace(sampler, repeats=max(sampler.repeats, sampler.least_repeats))
            sampler.check()
            self._catalog = Catalog(sampler)
        except ValueError:
            if hasattr(self, "_catalog"):
                self.split.value = self._catalog.sampler.split.name
            raise
        self._arrival, self.row.max = None, self._catalog.sampler.rows - 1
        self._clear_filters()
        self._select()

    def _clear_filters(self) -> None:
        self.change.value = "any"
        for column, slider in self._ranges.items():
            slider.max = max(1, int(self._catalog.tasks[column].max()))
            slider.value = 0, slider.max
        self._browser.clear()
        self._browser.show(self._catalog.tasks)

    def _filter(self) -> None:
        tasks = self._catalog.tasks
        for column, slider in self._ranges.items():
            tasks = tasks[tasks[column].between(*slider.value)]
        if self._ranges and self.change.value != "any":
            tasks = tasks[tasks.change == self.change.value]
        self._browser.show(tasks)
        self._select()

    def _select(self) -> None:
        if self.pair.options:
            self.pair.index = 0
        self._draw()

    def _jump(self) -> None:
        pick = self._catalog.locate(self.step.value, self.row.value)
        if pick:
            self._clear_filters()
            self.index.value = pick.task + 1
            self._offer_variants_and_pairs(pick.variant)
            self.pair.index = 1 + pick.target
        self._arrival = self._selection, pick
        self._draw()

    def _offer_variants_and_pairs(self, variant: int) -> None:
        titles, self._puzzle = ["all"], None
        if self._selection:
            task = self._selection[0]
            self.variant.max, self.variant.value = self._catalog.count_variants(task) - 1, variant
            self._puzzle = self._catalog.puzzle(task, self.variant.value)
            titles += plots.titles(self._puzzle, self._dataset.max_demos)
        if titles != list(self.pair.options):
            with self.pair.hold_sync():
                self.pair.options, self.pair.value = titles, "all"

    @property
    def _selection(self) -> tuple[int, int, int | None] | None:
        """The task, its variant, and the pair if one is chosen."""
        found, pair = self._browser.found, self.pair.index - 1 if self.pair.index else None
        return (int(found.index[self.index.value - 1]), self.variant.value, pair) if len(found) else None

    @property
    def _shows_padding(self) -> bool:
        return self._arrival is not None and self._arrival[1] is None and self.tabs.selected_index == _MODEL

    @property
    def _most_pairs(self) -> int:
        return max(_MOST_PAIRS, self._dataset.max_demos + 1)

    def _draw(self) -> None:
        tab = self.tabs.selected_index
        for part in (part for parts in self._parts for part in parts):
            part.layout.display = None if part in self._parts[tab] else "none"
        self._offer_variants_and_pairs(self.variant.value)
        self._say_place()
        if tab == _DATASET:
            self._plot.show(self.figure())
        elif tab == _AUDIT:
            self._audit.draw(self._style)
        else:
            self._draw_task()

    def _say_place(self) -> None:
        """The boxes for a batch and a row are empty while the item on show is one picked by hand."""
        place = f"<b>Row {self.row.value:,} of batch {self.step.value:,}.</b>"
        if not self._arrival or self._arrival[0] != self._selection:
            self._arrival, self.step.value, self.row.value = None, 0, 0
            place = "Picked by hand, from no batch."
        sampler = self._catalog.sampler
        is_small = not sampler.evaluating and sampler.repeats > self._dataset.epochs_per_iter
        reason = f", which these tasks fill with epochs_per_iter={sampler.repeats}" if is_small else ""
        self._place.value = f"{place} A batch has {counted(sampler.rows, 'row')}{reason}."
        for box in (self.step, self.row):
            (box.remove_class if self._arrival else box.add_class)("nbkit-unset")

    def _draw_task(self) -> None:
        tasks = self._browser.on_page
        pairs = [plots.grids(self._catalog.first_pair(task), self._kind) for task in tasks.index]
        cards = list(map(plots.card, tasks["name"], pairs))
        self._gallery.show(Sheet(cards), self._style, first=self._browser.first)
        roles = self._puzzle.note if self._puzzle else ""
        self._heading.value = f'{escape(self._describe())}<div class="nbkit-muted">{escape(roles)}</div>'
        sheet = self._sheet()
        self._view.show(sheet, self._style, self._describe())
        hidden = len(self.pair.options[1 + self._most_pairs :]) if len(sheet.blocks) > 1 else 0
        self._more.value = note(f"The Task tab's pair menu has {hidden:,} more.") if hidden else ""

    def _sheet(self) -> Sheet:
        if not self._puzzle or not self._selection or self._shows_padding:
            return Sheet()
        if self.tabs.selected_index == _MODEL:
            pick = (self._arrival and self._arrival[1]) or self._catalog.pick(*self._selection)
            fed, mask = self._catalog.fed(pick, not self.sequence.value)
            return plots.model_sheet(self._puzzle, pick, fed, mask, self._kind, self._most_pairs)
        titled = zip(self.pair.options[1:], self._puzzle.pairs, strict=True)
        chosen = [(title, each) for title, each in titled if self.pair.value in ("all", title)]
        undo = self._puzzle.variant if self.undo.value else None
        pairs = [(title, plots.grids(each, self._kind, undo)) for title, each in chosen[: self._most_pairs]]
        return plots.task_sheet(pairs, self.compare.value)

    def _describe(self) -> str:
        if not self._puzzle or not self._selection:
            return "No task matches the search and the filters."
        if self._shows_padding:
            return "Padding, id 0: this row is past the last test, and has no cell in the loss."
        name, number = self._catalog.tasks.name.iloc[self._selection[0]], self.variant.value
        text = f"{name}, variant {number:,} (the last is {self.variant.max:,}), id {self._puzzle.id}"
        return f"{text}: {plots.origin(self._puzzle.variant)}" if self._kind == "arc" else text


class _AuditTab(w.VBox):
    """The count of matches and any faults, then every match. It audits when it is first drawn."""

    def __init__(self, dataset: PuzzleDataset, against: PuzzlePaths) -> None:
        self._dataset, self._against = dataset, listed(against)
        for path in self._against:
            if not isinstance(path, Mapping) and not _holds_puzzles(path):
                raise DataError("there are no puzzles here. `against` takes ARC JSON or arrays.", place=path)
        self.browser = Browser("match", "matches", per_page=4, search=["text"], kind="kind", select=False)
        self.summary, self.view, self._about = w.HTML(), SheetView(self.browser), w.HTML()
        super().__init__([self.summary, self.browser, self.view, self._about])

    def draw(self, style: Style) -> None:
        findings, _, shared = self._audit
        faults = [finding for finding in findings if finding.level != "info"]
        self.summary.value = note(*self.headline()) + findings_html(faults)
        self._about.value = findings_html(finding for finding in findings if finding.level == "info")
        self.browser.layout.display = None if shared else "none"
        self.view.show(self.sheet(), style)

    def sheet(self) -> Sheet:
        shared = [self._audit.shared[at] for at in self.browser.on_page.index]
        return Sheet(
            [plots.match_block(each, short_names(each.sets[: len(set(each.sets))]) * 2) for each in shared]
        )

    def headline(self) -> tuple[str, str]:
        """Its text and its level."""
        findings, sets, shared = self._audit
        if shared:
            counts = Counter(each.kind for each in shared)
            plurals = {LEAK: "leaks", BETWEEN: "matches between sets", REPEAT: "repeats inside a set"}
            text = ", ".join(counted(count, kind, plurals[kind]) for kind, count in counts.items())
            return f"{text}.", "warning"
        if not sets:
            return "There are no ARC tasks here to compare.", "info"
        text = f"No task or pair is shared or repeated in {counted(len(sets), 'set')}"
        # What could not be read was not compared, so finding nothing is then no clean bill.
        is_flawed = any(finding.level == "error" for finding in findings)
        return (f"{text}, in what could be read.", "info") if is_flawed else (f"{text}.", "good")

    @cached_property
    def _audit(self) -> Audit:
        dataset = self._dataset
        result = audit(dataset.dataset_paths, dataset.img_size, [*dataset.held_out, *self._against])
        extents = {"task": "whole task", "pair": "in part"}
        rows = [(f"{each.kind}, {extents[each.match.kind]}", each.text) for each in result.shared]
        self.browser.show(pd.DataFrame(rows, columns=["kind", "text"]))
        return result


def _holds_puzzles(path: StrPath) -> bool:
    return bool(array_folder(path)) or "puzzles" in map(puzzle_kind, find_files(path))
