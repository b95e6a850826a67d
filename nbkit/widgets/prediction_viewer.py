"""Where did my model go wrong?"""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import ipywidgets as w
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from nbkit.analysis.puzzles.score import Run, Score, Submission, evaluated, read_submission
from nbkit.analysis.puzzles.votes import Predictions, Votes, is_submission, vote
from nbkit.core.errors import counted
from nbkit.core.files import StrPath
from nbkit.plots import puzzles as plots
from nbkit.plots.grids import Block, Sheet, plot_sheet
from nbkit.plots.style import escape
from nbkit.puzzles.grids import BLACK
from nbkit.puzzles.loader import PuzzleDataset
from nbkit.puzzles.split import PuzzlePaths
from nbkit.widgets.browser import Browser, checkbox, dropdown
from nbkit.widgets.panel import note, row, table
from nbkit.widgets.sheet_view import PuzzlePanel, SheetView, loader_options, short_names

_TOTALS = (
    "Per task<br><small>mean share of a task's tests: Kaggle, ARC Prize, TRM</small>",
    "Per output<br><small>right tests over all tests</small>",
    "Solved<br><small>tasks with every test right: HRM, arckit</small>",
)


class PredictionViewer(PuzzlePanel):
    """Look through a run's answers, alone or beside another run's.

        viewer = PredictionViewer("new/submission.json", "arc", baseline="old/submission.json")
        viewer.only.value = "lost"

    Its controls are the attributes `only`, `order`, `search`, `index`, `digits` and `colour_blind`. `scores`
    has the `Score` of "run" and of "baseline", and `votes` the run's `Votes`, unless it is a submission.

    Args:
        run: A submission or its path, what `vote` returns, or the predictions or function that `vote` takes.
        puzzles: The tasks, or the loader or path that the model was fed from. `Votes` bring their own.
        baseline: A second run, in any of the same forms. A function's is, by default, itself with no voting.
        names: What to call the run and the baseline. By default, a path has its file's or folder's name.
        **options: Arguments of the `PuzzleDataset` that predictions need, if `puzzles` is a path.
    """

    def __init__(
        self,
        run: Submission | Votes | Predictions,
        puzzles: PuzzleDataset | PuzzlePaths | None = None,
        *,
        baseline: Submission | Votes | Predictions | None = None,
        names: Sequence[str | None] = (),
        **options: Any,
    ) -> None:
        compared = ["gained", "lost"] if baseline is not None or callable(run) else []
        self.only = dropdown("show", ["all", "wrong", "right", *compared])
        self.order = dropdown("sort by", ["near miss", "task"])
        controls = [self.only, self.order]
        super().__init__(Browser("test", per_page=plots.CARDS_ACROSS, search=["task"], controls=controls))
        self._demos, self._with_demos = SheetView(self._browser), checkbox("demos")
        self._heading.layout.flex = "1 1 40%"
        self.scores: dict[str, Score] = {}
        self.votes: Votes | None = None
        with self._opening():
            runs = {"run": run} if baseline is None else {"run": run, "baseline": baseline}
            self._names = _name_runs(runs, names)
            self._read(runs, puzzles, loader_options(() if puzzles is None else puzzles, options))
            self._on(controls, self._filter)
            self._on([self._browser, self.digits, self.colour_blind, self._with_demos], self._draw)
            self._filter()
            self._show(
                w.HTML(self._summary()),
                self._browser,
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
        return list(zip(self._browser.found.task, self._browser.found.test, strict=True))

    def answer_places(self) -> pd.DataFrame:
        """How many tests had their true answer at each place in the run's votes."""
        tests = self._tests
        if not self.votes:
            places = pd.Series(np.where(tests.right, "one of the two attempts", "neither attempt"))
        else:
            ranks = {1: "first", 2: "second", 3: "third or lower"}
            places = tests.answer_rank.clip(upper=3).map(ranks).fillna("no votes")
        places = places.where(tests.wrong_cells.notna(), "answer unknown").rename("the true answer's place")
        return places.value_counts().to_frame("tests")

    def figure(self) -> Figure:
        """The test on show as a matplotlib figure."""
        return plot_sheet(self._sheet(), self._style, self._describe())

    def write_submission(self, path: StrPath) -> None:
        """Write the run to `path` in Kaggle's format, with two attempts at every test."""
        self._runs["run"].save(path)

    def _read(self, runs: dict[str, Any], puzzles: Any, options: dict[str, Any]) -> None:
        voted = [run for run in runs.values() if isinstance(run, Votes)]
        unvoted = [
            role for role, run in runs.items() if not isinstance(run, Votes) and not is_submission(run)
        ]
        if puzzles is None and (unvoted or not voted):
            raise ValueError("pass the tasks too: PredictionViewer(run, puzzles)")
        held_out, is_model = options.get("held_out", ()), callable(runs["run"])
        self._tasks = tasks = voted[0].tasks if puzzles is None else evaluated(puzzles, held_out)
        if unvoted and not isinstance(puzzles, PuzzleDataset):
            options["split"] = "test"
            if not any(map(callable, runs.values())):
                options["output_mode"] = "sequence"  # which takes a canvas of any size
            puzzles = PuzzleDataset(puzzles, **options)
        runs |= {role: vote(runs[role], puzzles) for role in unvoted}
        self._runs: dict[str, Run] = {
            role: run if isinstance(run, Votes) else read_submission(run, tasks) for role, run in runs.items()
        }
        self._tests = self._runs["run"].outcomes(tasks)
        if isinstance(runs["run"], Votes):
            self.votes = runs["run"]
            self._tests = self._tests.merge(self.votes.table(), how="left")
            if is_model and len(runs) == 1:
                self._runs["baseline"] = Run(
                    {test: [grid, None] for test, grid in self.votes.as_written.items()}
                )
                self._names["baseline"] = "no voting"
        self._tests["was_right"] = self._runs.get("baseline", self._runs["run"]).outcomes(tasks).right
        if self._tests.wrong_cells.notna().all():
            self.scores = {role: run.score(tasks) for role, run in self._runs.items()}

    def _summary(self) -> str:
        if not self.scores:
            unknown = f"{self._tests.wrong_cells.isna().sum():,} of {counted(len(self._tests), 'test')}"
            return note(
                f"{' and '.join(self._names.values())}: answer unknown for {unknown}, "
                "so there are no totals. Put the solutions file beside the challenges to get them."
            )
        corner = f"{counted(len(self._tasks), 'task')}<br><small>{counted(len(self._tests), 'test')}</small>"
        rows = []
        for role, score in self.scores.items():
            lacks = note(score.incomplete, "warning") if score.incomplete else ""
            rows.append([f"<b>{escape(self._names[role])}</b>{lacks}", *(f"{total:.1%}" for total in score)])
        return table([corner, *_TOTALS], rows)

    def _filter(self) -> None:
        tests = self._tests
        right, was, known = tests.right, tests.was_right, tests.wrong_cells.notna()
        wanted = {"wrong": known & ~right, "right": right, "gained": right & ~was, "lost": was & ~right}
        tests = tests[wanted[self.only.value]] if self.only.value in wanted else tests
        keys = ["right", "wrong_cells"] if self.order.value == "near miss" else []
        self._browser.show(tests.sort_values([*keys, "task", "test"]))
        self._draw()

    def _draw(self) -> None:
        cards = [self._card(test) for test in self._browser.on_page.itertuples()]
        self._gallery.show(Sheet(cards), self._style, first=self._browser.first)
        self._heading.value = escape(self._describe())
        self._view.show(self._sheet(), self._style, self._describe())
        test = self._browser.current
        demos = self._tasks[test.task].train if self._with_demos.value and test is not None else []
        pairs = [(f"demo {at}", [np.asarray(grid) + BLACK for grid in pair]) for at, pair in enumerate(demos)]
        self._demos.show(plots.task_sheet(pairs, compare=False), self._style)

    def _card(self, test: Any) -> Block:
        """The input beside the better attempt."""
        tests = self._tasks[test.task].test
        question, answer = tests[test.test]
        pair = [grid + BLACK for grid in (question, test.nearest) if grid is not None]
        title = f"{test.task}, test {test.test}" if len(tests) > 1 else test.task
        if answer is None:
            return plots.card(title, pair)
        return plots.card(f"✓ {title}", pair, "good") if test.right else plots.card(f"✗ {title}", pair, "bad")

    def _sheet(self) -> Sheet:
        if (test := self._browser.current) is None:
            return Sheet()
        key = test.task, test.test
        runs = [(self._names[role], run.attempts.get(key, [None, None])) for role, run in self._runs.items()]
        ranked = self.votes.ranked.get(key, []) if self.votes else []
        return plots.prediction_sheet(self._tasks[test.task].test[test.test], runs, ranked)

    def _describe(self) -> str:
        if (test := self._browser.current) is None:
            return "No test matches."
        if np.isnan(test.wrong_cells):
            return f"{test.task}, test {test.test}: answer unknown."
        wrong = f"{counted(test.wrong_cells, 'cell')} wrong"
        if np.isinf(test.wrong_cells):
            wrong = "no attempt was made" if test.nearest is None else "no attempt has the right shape"
        text = f"{test.task}, test {test.test}: {'right' if test.right else wrong}."
        if self.votes and test.answer_votes > 0:
            share = f"{test.answer_votes:,.0f} of {counted(test.votes, 'vote')}"
            return f"{text} The true answer came #{test.answer_rank:.0f}, with {share}."
        return f"{text} The true answer got none of {counted(test.votes, 'vote')}." if self.votes else text


def _name_runs(runs: Mapping[str, object], given: Sequence[str | None]) -> dict[str, str]:
    if isinstance(given, str) or len(given) > 2:
        raise ValueError(
            f'names is one for the run and one for the baseline, as ("new", "old"), not {given!r}'
        )
    paths = {role: run for role, run in runs.items() if isinstance(run, str | os.PathLike)}
    names = {role: role for role in runs} | dict(zip(paths, short_names(list(paths.values())), strict=True))
    return names | {role: name for role, name in zip(runs, given, strict=False) if name}
