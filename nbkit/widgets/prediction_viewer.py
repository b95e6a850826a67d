"""Where did my model go wrong?"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import ipywidgets as w
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from nbkit.figures import escape, save_figure
from nbkit.files import StrPath
from nbkit.puzzles import sheets
from nbkit.puzzles.dataset import PuzzleDataset
from nbkit.puzzles.drawing import Sheet
from nbkit.puzzles.grids import BLACK
from nbkit.puzzles.plots import plot_sheet
from nbkit.puzzles.score import (
    Attempts,
    Score,
    Submission,
    evaluated,
    outcomes,
    read_attempts,
    totals,
    write_submission,
)
from nbkit.puzzles.sources import Sources
from nbkit.puzzles.votes import Predictions, Votes, is_submission, leaders, vote
from nbkit.widgets.panel import note, row, table
from nbkit.widgets.puzzle_parts import Gallery, PuzzlePanel, dropdown

Run = Submission | Votes | Predictions

_PAGE = 6
_TOTALS = (
    "Per task<br><small>mean share of a task's tests: ARC Prize, TRM</small>",
    "Per output<br><small>right tests over all tests: Kaggle</small>",
    "Solved<br><small>tasks with every test right: HRM, arckit</small>",
)


class PredictionViewer(PuzzlePanel):
    """Look through a run's answers, alone or beside a `baseline` run's.

    A run is a Kaggle submission or its file, what `vote` returns, or the predictions that `vote` takes.
    `puzzles` are the tasks, or the loader or path that the model was fed from; `Votes` bring their own.
    """

    def __init__(
        self, run: Run, puzzles: PuzzleDataset | Sources | None = None, *, baseline: Run | None = None
    ) -> None:
        super().__init__()
        self.scores: dict[str, Score] = {}
        shown = ["all", "wrong", "right", *["gained", "lost"] * (baseline is not None)]
        self.only, self.order = dropdown("show", shown), dropdown("sort by", ["near miss", "task"])
        self.search = w.Text(placeholder="search ids", layout={"width": "150px"})
        self._gallery, self._count, self._view = Gallery(_PAGE), w.HTML(), w.HTML()
        self._found = pd.DataFrame(columns=["task", "test"])
        with self._reporting():
            self._read({"run": run} | ({} if baseline is None else {"baseline": baseline}), puzzles)
            self._on([self.only, self.order, self.search], self._filter)
            self._on([self.digits, self.colour_blind], self._draw)
            for place, card in enumerate(self._gallery.buttons):
                self._on(card, partial(self._choose, place))
            self._filter()
            self._show(
                w.HTML(self._summary()),
                row(self.only, self.order, self.search, *self._stepper(self._draw), self._count),
                self._gallery,
                row(self.digits, self.colour_blind),
                self._view,
                row(
                    self._saver("Save figure", "prediction.png", self.save),
                    self._saver("Write submission", "submission.json", self.write_submission),
                ),
            )

    @property
    def matches(self) -> list[tuple[str, int]]:
        """The (task, test) pairs on show, in order. `index` counts along them, from 1."""
        return list(zip(self._found.task, self._found.test, strict=True))

    def figure(self) -> Figure:
        return plot_sheet(self._sheet(), self._style, self._describe(), below=self._votes_sheet())

    def save(self, path: StrPath) -> None:
        """Write the test on show as a PNG, SVG or PDF."""
        save_figure(self.figure(), path)

    def write_submission(self, path: StrPath) -> None:
        """Write the run in Kaggle's format, with two attempts at every test."""
        write_submission(self._attempts["run"], path)

    def _read(self, runs: Mapping[str, Any], puzzles: PuzzleDataset | Sources | None) -> None:
        voted = {name: run for name, run in runs.items() if isinstance(run, Votes)}
        if puzzles is None and not voted:
            raise ValueError("pass the tasks too: PredictionViewer(submission, tasks)")
        for name, run in runs.items():
            if name not in voted and not is_submission(run):
                if puzzles is None:
                    raise ValueError("pass the loader that the predictions came from, or vote on them first")
                voted[name] = vote(run, puzzles)
        self._tasks = next(iter(voted.values())).tasks if puzzles is None else evaluated(puzzles)
        tests = [(name, index) for name, task in self._tasks.items() for index in range(len(task.test))]
        self._votes = voted.get("run")
        self._attempts: dict[str, Attempts] = {}
        for name, run in runs.items():
            found = leaders(voted[name]) if name in voted else read_attempts(run, self._tasks)
            self._attempts[name] = {test: found.get(test, [None, None]) for test in tests}
        tables = {name: outcomes(attempts, self._tasks) for name, attempts in self._attempts.items()}
        self._tests = tables["run"].assign(was_right=tables.get("baseline", tables["run"]).right)
        if self._votes:
            self._tests = self._tests.merge(self._votes.table(), how="left")
        if self._tests.wrong_cells.notna().all():
            self.scores = {name: totals(each) for name, each in tables.items()}

    def _summary(self) -> str:
        if not self.scores:
            return note("Some tests have no answer, so there are no totals. Add the solutions file for them.")
        rows = [[f"<b>{name}</b>", *(f"{total:.1%}" for total in each)] for name, each in self.scores.items()]
        return table(
            [f"{len(self._tasks):,} tasks<br><small>{len(self._tests):,} tests</small>", *_TOTALS], rows
        )

    def _filter(self) -> None:
        tests = self._tests
        right, was, known = tests.right, tests.was_right, tests.wrong_cells.notna()
        wanted = {"wrong": known & ~right, "right": right, "gained": right & ~was, "lost": was & ~right}
        named = tests.task.str.contains(self.search.value.strip(), case=False, regex=False)
        keys = ["right", "wrong_cells"] if self.order.value == "near miss" else []
        self._found = tests[named & wanted.get(self.only.value, True)].sort_values([*keys, "task", "test"])
        self.index.max, self.index.value = max(1, len(self._found)), 1
        self._count.value = f"of {len(self._found):,} tests"
        self._draw()

    def _choose(self, place: int) -> None:
        self.index.value += place - (self.index.value - 1) % _PAGE
        self._draw()

    def _draw(self) -> None:
        page, place = divmod(self.index.value - 1, _PAGE)
        self._gallery.show(
            list(map(self._card, self._found[page * _PAGE :][:_PAGE].itertuples())), place, self._style
        )
        parts = [escape(self._describe()), self._html(self._sheet()), self._html(self._votes_sheet())]
        if len(self._found):
            demos = self._tasks[self._test.task].train[:_PAGE]
            pairs = [
                (f"demo {at}", [grid + BLACK for grid in pair if grid is not None])
                for at, pair in enumerate(demos)
            ]
            parts.append('<div class="nbkit-muted">A dot marks a wrong cell.</div>')
            parts.append(
                f"<details><summary>Demos</summary>{self._html(sheets.task_sheet(pairs, False))}</details>"
            )
        self._view.value = "".join(parts)

    def _card(self, test: Any) -> tuple[str, list[np.ndarray]]:
        grids = [self._tasks[test.task].test[test.test].input, self._attempts["run"][test.task, test.test][0]]
        mark = "✓ " if test.right else "" if np.isnan(test.wrong_cells) else "✗ "
        return mark + test.task, [grid + BLACK for grid in grids if grid is not None]

    @property
    def _test(self) -> pd.Series:
        return self._found.iloc[self.index.value - 1]

    def _sheet(self) -> Sheet:
        if not len(self._found):
            return []
        name, index = self._test.task, self._test.test
        labels = {"run": "attempt", "baseline": "baseline"}
        runs = [(labels[run], attempts[name, index]) for run, attempts in self._attempts.items()]
        return sheets.prediction_sheet(self._tasks[name].test[index], runs)

    def _votes_sheet(self) -> Sheet:
        if not len(self._found) or not self._votes:
            return []
        name, index = self._test.task, self._test.test
        return sheets.votes_sheet(
            self._votes.ranked.get((name, index), []), self._tasks[name].test[index].output
        )

    def _describe(self) -> str:
        if not len(self._found):
            return "No test matches."
        test = self._test
        if np.isnan(test.wrong_cells):
            return f"{test.task}, test {test.test}: the answer is not known."
        wrong = f"{test.wrong_cells:.0f} cell(s) wrong"
        if np.isinf(test.wrong_cells):
            tried = any(grid is not None for grid in self._attempts["run"][test.task, test.test])
            wrong = "no attempt has the right shape" if tried else "no attempt was made"
        text = f"{test.task}, test {test.test}: {'right' if test.right else wrong}."
        if self._votes and test.answer_votes > 0:
            share = f"{test.answer_votes:,.0f} of {test.votes:,.0f} votes"
            return f"{text} The true answer came #{test.answer_rank:.0f}, with {share}."
        return f"{text} The true answer got none of {test.votes:,} votes." if self._votes else text
