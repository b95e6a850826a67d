"""Where did my model go wrong?"""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import ipywidgets as w
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from nbkit.analysis.puzzles.answers import evaluated
from nbkit.analysis.puzzles.audit import short_names
from nbkit.analysis.puzzles.predictions import Predictions, is_submission
from nbkit.analysis.puzzles.score import Score, outcomes, totals, wrong_cells
from nbkit.analysis.puzzles.submissions import Attempts, Submission, read_attempts, write_submission
from nbkit.analysis.puzzles.votes import Votes, leaders, vote
from nbkit.core.errors import counted
from nbkit.core.files import StrPath
from nbkit.plots import sheets
from nbkit.plots.grids import Block, Sheet
from nbkit.plots.puzzles import plot_sheet
from nbkit.plots.style import escape, save_figure
from nbkit.puzzles.collection import PuzzlePaths
from nbkit.puzzles.grids import BLACK
from nbkit.puzzles.loader import PuzzleDataset
from nbkit.widgets.panel import note, row, table
from nbkit.widgets.puzzle_parts import PuzzlePanel, checkbox, dropdown
from nbkit.widgets.sheet_view import SheetView

Run = Submission | Votes | Predictions

_PAGE = sheets.CARDS_ACROSS
_TOTALS = (
    "Per task<br><small>mean share of a task's tests: ARC Prize, TRM</small>",
    "Per output<br><small>right tests over all tests: Kaggle</small>",
    "Solved<br><small>tasks with every test right: HRM, arckit</small>",
)


class PredictionViewer(PuzzlePanel):
    """Look through a run's answers, alone or beside another run's.

    Args:
        run: A submission or its path, what `vote` returns, or the predictions that `vote` takes.
        puzzles: The tasks, or the loader or path that the model was fed from. `Votes` bring their own.
        baseline: A second run, in any of the same forms, to compare `run` with.
        names: What to call the run and the baseline. By default, one given as a path has its file's name.
    """

    def __init__(
        self,
        run: Run,
        puzzles: PuzzleDataset | PuzzlePaths | None = None,
        *,
        baseline: Run | None = None,
        names: Sequence[str | None] = (),
    ) -> None:
        self._demos = SheetView()
        super().__init__(self._demos)
        self.scores: dict[str, Score] = {}
        shown = ["all", "wrong", "right"]
        if baseline is not None:
            shown += ["gained", "lost"]
        self.only, self.order = dropdown("show", shown), dropdown("sort by", ["near miss", "task"])
        self.search = w.Text(placeholder="search ids", layout={"width": "150px"})
        self._count, self._with_demos = w.HTML(), checkbox("demos")
        self._found = pd.DataFrame(columns=["task", "test"])
        self._heading.layout.flex = "1 1 40%"
        with self._opening():
            runs = {"run": run} if baseline is None else {"run": run, "baseline": baseline}
            self._names = _name_runs(runs, names)
            self._read(runs, puzzles)
            self._on([self.only, self.order, self.search], self._filter)
            self._on([self.index, self.digits, self.colour_blind, self._with_demos], self._draw)
            self._filter()
            self._show(
                w.HTML(self._summary()),
                row(self.only, self.order, self.search, *self._stepper, self._count),
                self._gallery,
                row(self._heading, self._with_demos, self.digits, self.colour_blind),
                self._view,
                self._demos,
                self._saver("Save figure", "prediction.png", self.save),
                self._saver("Write submission", "submission.json", self.write_submission),
            )

    @property
    def matches(self) -> list[tuple[str, int]]:
        """The (task, test) pairs on show, in order. `index` counts along them, from 1."""
        return list(zip(self._found.task, self._found.test, strict=True))

    def figure(self) -> Figure:
        """The test on show as a matplotlib figure."""
        return plot_sheet(self._sheet(), self._style, self._describe())

    def save(self, path: StrPath) -> None:
        """Write the test on show to `path`, as a PNG, SVG or PDF by its ending."""
        save_figure(self.figure(), path)

    def write_submission(self, path: StrPath) -> None:
        """Write the run to `path` in Kaggle's format, with two attempts at every test."""
        write_submission(self._attempts["run"], path)

    def _read(self, runs: Mapping[str, Any], puzzles: PuzzleDataset | PuzzlePaths | None) -> None:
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
            unknown = f"{self._tests.wrong_cells.isna().sum():,} of {counted(len(self._tests), 'test')}"
            return note(
                f"{' and '.join(self._names.values())}: answer unknown for {unknown}, "
                "so there are no totals. Put the solutions file beside the challenges to get them."
            )
        corner = f"{counted(len(self._tasks), 'task')}<br><small>{counted(len(self._tests), 'test')}</small>"
        rows = [
            [f"<b>{escape(self._names[role])}</b>", *(f"{total:.1%}" for total in score)]
            for role, score in self.scores.items()
        ]
        return table([corner, *_TOTALS], rows)

    def _filter(self) -> None:
        tests = self._tests
        right, was, known = tests.right, tests.was_right, tests.wrong_cells.notna()
        wanted = {"wrong": known & ~right, "right": right, "gained": right & ~was, "lost": was & ~right}
        named = tests.task.str.contains(self.search.value.strip(), case=False, regex=False)
        keys = ["right", "wrong_cells"] if self.order.value == "near miss" else []
        self._found = tests[named & wanted.get(self.only.value, True)].sort_values([*keys, "task", "test"])
        self.index.max, self.index.value = max(1, len(self._found)), 1
        self._count.value = f"of {counted(len(self._found), 'test')}"
        self._draw()

    def _draw(self) -> None:
        first = (self.index.value - 1) // _PAGE * _PAGE
        cards = [self._card(test) for test in self._found[first : first + _PAGE].itertuples()]
        self._gallery.show_cards(cards, self._style, first + 1, self.index.value)
        self._heading.value = escape(self._describe())
        self._view.show(self._sheet(), self._style, self._describe())
        demos = self._tasks[self._test.task].train if self._with_demos.value and len(self._found) else []
        pairs = [
            (f"demo {at}", [grid + BLACK for grid in pair if grid is not None])
            for at, pair in enumerate(demos)
        ]
        self._demos.show(sheets.task_sheet(pairs, compare=False), self._style)

    def _card(self, test: Any) -> Block:
        """The input beside the better attempt."""
        tests = self._tasks[test.task].test
        question, answer = tests[test.test]
        made = [grid for grid in self._attempts["run"][test.task, test.test] if grid is not None]
        if answer is not None:
            made.sort(key=lambda grid: wrong_cells(grid, answer))
        pair = [question + BLACK, made[0] + BLACK if made else np.zeros((0, 0), int)]
        title = f"{test.task}, test {test.test}" if len(tests) > 1 else test.task
        if answer is None:
            return sheets.card(title, pair)
        if test.right:
            return sheets.card(f"✓ {title}", pair, "good")
        return sheets.card(f"✗ {title}", pair, "bad")

    @property
    def _test(self) -> pd.Series:
        return self._found.iloc[self.index.value - 1]

    def _sheet(self) -> Sheet:
        if not len(self._found):
            return Sheet()
        name, index = self._test.task, self._test.test
        runs = [(self._names[role], attempts[name, index]) for role, attempts in self._attempts.items()]
        ranked = self._votes.ranked.get((name, index), []) if self._votes else []
        return sheets.prediction_sheet(self._tasks[name].test[index], runs, ranked)

    def _describe(self) -> str:
        if not len(self._found):
            return "No test matches."
        test = self._test
        if np.isnan(test.wrong_cells):
            return f"{test.task}, test {test.test}: answer unknown."
        wrong = f"{counted(test.wrong_cells, 'cell')} wrong"
        if np.isinf(test.wrong_cells):
            tried = any(grid is not None for grid in self._attempts["run"][test.task, test.test])
            wrong = "no attempt has the right shape" if tried else "no attempt was made"
        text = f"{test.task}, test {test.test}: {'right' if test.right else wrong}."
        if self._votes and test.answer_votes > 0:
            share = f"{test.answer_votes:,.0f} of {counted(test.votes, 'vote')}"
            return f"{text} The true answer came #{test.answer_rank:.0f}, with {share}."
        return f"{text} The true answer got none of {counted(test.votes, 'vote')}." if self._votes else text


def _name_runs(runs: Mapping[str, Run], given: Sequence[str | None]) -> dict[str, str]:
    if isinstance(given, str) or len(given) > 2:
        raise ValueError(
            f'names is one for the run and one for the baseline, as ("new", "old"), not {given!r}'
        )
    paths = {role: os.fspath(run) for role, run in runs.items() if isinstance(run, str | os.PathLike)}
    short = short_names(list(paths.values()))
    names = {role: short[paths[role]] if role in paths else role for role in runs}
    return names | {role: name for role, name in zip(runs, given, strict=False) if name}
