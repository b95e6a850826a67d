"""Where in the loader's stream the inspector's item is."""

from dataclasses import replace

import ipywidgets as w

from nbkit.analysis.puzzles.catalog import Pick
from nbkit.core.errors import counted
from nbkit.puzzles.sampler import Sampler
from nbkit.widgets.puzzle_parts import button, counter


class BatchPlace:
    """The boxes for a batch and a row. They are empty while the item on show is one picked by hand."""

    def __init__(self) -> None:
        self.step, self.row = counter("batch", most=10**9), counter("row")
        self.go, self.text = button("Go"), w.HTML()
        self.pick: Pick | None = None  # what the loader puts at `step` and `row`
        self._in_batch, self._about = False, ""
        self._selection: object = None

    @property
    def is_padding(self) -> bool:
        return self._in_batch and self.pick is None

    def fit(self, sampler: Sampler) -> Sampler:
        """Take a sampler's batches. One that has none is made to give all its tasks at once."""
        reason = ""
        if not (all(sampler.lengths) and sampler.positions) or (
            sampler.batch_size % sampler.ranks and not sampler.evaluating
        ):
            fewest = min(len(each.arrays.groups) - 1 for each in sampler.split.sets)
            reason = (
                "" if sampler.evaluating else f", as these tasks cannot give one of {sampler.batch_size:,}"
            )
            sampler = replace(sampler, batch_size=fewest, rank=0, ranks=1)
        self.row.max = sampler.rows - 1
        self._about = f"A batch has {counted(sampler.rows, 'row')}{reason}."
        self._in_batch = False
        return sampler

    def arrive(self, pick: Pick | None, selection: object) -> None:
        """The boxes lead to `pick`, or to padding, for as long as the inspector's `selection` stays."""
        self.pick, self._selection, self._in_batch = pick, selection, True

    def follow(self, selection: object) -> None:
        if self._in_batch and selection == self._selection:
            place = f"<b>Row {self.row.value:,} of batch {self.step.value:,}.</b>"
        else:
            self.pick, self._in_batch, self.step.value, self.row.value = None, False, 0, 0
            place = "Picked by hand, from no batch."
        self.text.value = f"{place} {self._about}"
        for box in (self.step, self.row):
            (box.remove_class if self._in_batch else box.add_class)("nbkit-unset")
