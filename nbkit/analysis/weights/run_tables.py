"""Tables of training runs, with a row a run: their weights and their results, among any other columns."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from nbkit.analysis.weights.mixed_scales import check_one_scale
from nbkit.analysis.weights.name_patterns import Names, as_list, matching
from nbkit.analysis.weights.run_columns import is_accuracy, is_loss, is_setting, is_training_loss
from nbkit.analysis.weights.run_names import name_columns, pair_rows, run_names, without_summaries
from nbkit.analysis.weights.source_columns import source_columns, sum_to_a_whole
from nbkit.core.errors import DataError, counted, some, warn
from nbkit.core.names import spellings
from nbkit.formats.tables import Spreadsheet, SpreadsheetLike, read_spreadsheet

_HEADER_WORDS = ("run", "name", "loss", "bpb", "ppl", "perplexity")


class _Table:
    """A sheet's columns by name. Only those that are chosen have to be free of bad cells."""

    def __init__(self, sheet: Spreadsheet, runs: pd.Index) -> None:
        self.sheet, self.runs = sheet, runs
        naming = name_columns(sheet)
        self.columns = [name for column, name in enumerate(sheet.header) if column not in naming]
        self.numeric = [name for name in self.columns if not sheet.is_text(sheet.header.index(name))]
        if not self.numeric:
            raise DataError(f"there is no column of numbers, only {some(sheet.header)}.", place=sheet.where)

    def numbers(self, names: Sequence[str]) -> pd.DataFrame:
        return pd.DataFrame({name: self.sheet.numbers(self._at(name)) for name in names}, self.runs)

    def rough_numbers(self, names: Sequence[str]) -> pd.DataFrame:
        return pd.DataFrame({name: self.sheet.rough_numbers(self._at(name)) for name in names}, self.runs)

    def choose(self, patterns: Names, argument: str, avoiding: Sequence[str] = ()) -> list[str]:
        """A name chooses any column. A pattern chooses among those of numbers, less `avoiding`."""
        wanted = as_list(patterns)
        named = [name for pattern in wanted for name in spellings(pattern, self.sheet.header)]
        among = [name for name in self.numeric if name not in avoiding]
        return matching(wanted, list(dict.fromkeys(among + named)), f"column for {argument}")

    def labels(self, used: Sequence[str]) -> dict[str, list[str]]:
        """Every column but the `used`, as text."""
        rest = [(column, name) for column, name in enumerate(self.sheet.header) if name not in used]
        return {name: self.sheet.texts(column) for column, name in rest}

    def _at(self, name: str) -> int:
        return self.sheet.header.index(name)


def read_weights(weights: SpreadsheetLike) -> pd.DataFrame:
    """A table of mixtures alone, each scaled to sum to 1."""
    sheet = _read_sheet(weights, "weights")
    table = _Table(sheet, run_names(sheet))
    texts = [name for name in table.columns if name not in table.numeric]
    if texts:
        warn(f"{sheet.where}: left out {counted(len(texts), 'column')} of text: {some(texts)}")
    return _normalised(table.numbers(table.numeric))


def read_runs(
    weights: SpreadsheetLike,
    losses: SpreadsheetLike | None,
    *,
    sources: Names | None = None,
    targets: Names | None = None,
    maximise: Names = (),
    known_sources: Sequence[str] = (),
    known_targets: Sequence[str] = (),
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Weights that sum to 1 and the targets' values, with the same runs in the same order.

    `sources`, `targets` and `maximise` are names or patterns, as `fit_law` takes them. `known_sources` and
    `known_targets` are a law's own. They are looked for first, and the table need not have them all.
    """
    mixes, results = _read_tables(weights, losses)
    maximise = as_list(maximise)
    sources = None if sources is None else as_list(sources)
    targets = (_present(known_targets, results) or None) if targets is None else as_list(targets)
    if sources == [] or targets == []:
        raise ValueError("sources and targets must each name a column. Give None to have them found.")

    target_names = [] if targets is None else results.choose(targets, "`targets`")
    if mixes is results:
        named_sources = _present([*(sources or ()), *known_sources], mixes)
        target_names = target_names or _targets_beside_weights(results, maximise, named_sources)
        other_losses = [name for name in results.numeric if is_loss(name) and name not in named_sources]
        source_names, passed_over = _sources(mixes, sources, known_sources, target_names + other_losses)
        both = [name for name in source_names if name in target_names]
        if both:
            raise DataError(f"{some(both)} cannot be both a source and a target. Choose them apart.")
    else:
        source_names, passed_over = _sources(mixes, sources, known_sources, [])
        target_names = target_names or _targets_alone(results, maximise, source_names)
    run_weights, run_losses = mixes.numbers(source_names), results.numbers(target_names)

    used = source_names + target_names
    no_weights = "no weights, such as settings, totals and values that never change"
    _tell_left_out(passed_over, no_weights, "sources", source_names)
    if targets is None:
        unused = [name for name in results.columns if name not in used + passed_over]
        _tell_left_out(unused, "no losses", "targets", target_names)
    if not known_targets:
        _check_directions(target_names, maximise, were_chosen=targets is not None)

    kept = _complete(run_weights, run_losses)
    run_weights, run_losses = _normalised(run_weights[kept]), run_losses[kept]
    labels = pd.DataFrame(mixes.labels(used) | results.labels(used), mixes.runs)
    check_one_scale(run_weights, run_losses, labels[kept])
    return run_weights, run_losses


def _read_sheet(table: SpreadsheetLike, name: str) -> Spreadsheet:
    sheet = read_spreadsheet(table, name, _HEADER_WORDS)
    if not any(sheet.header):
        raise DataError("found no header over rows of numbers. Name each column.", place=sheet.where)
    return without_summaries(sheet)


def _read_tables(weights: SpreadsheetLike, losses: SpreadsheetLike | None) -> tuple[_Table, _Table]:
    """The table that has the weights and the one that has the results, which may be the same."""
    sheet = _read_sheet(weights, "weights")
    if losses is None:
        table = _Table(sheet, run_names(sheet))
        return table, table
    runs, left, right = pair_rows(sheet, _read_sheet(losses, "losses"))
    return _Table(left, runs), _Table(right, runs)


def _present(names: Sequence[str], table: _Table) -> list[str]:
    return list(dict.fromkeys(found for name in names for found in spellings(name, table.columns)))


def _targets_beside_weights(table: _Table, maximise: Names, sources: Sequence[str]) -> list[str]:
    """Those that are named as losses, and those to be maximised."""
    losses = table.rough_numbers([name for name in table.numeric if is_loss(name) and name not in sources])
    # An export has settings such as `loss_scale`, and empty columns for what other runs logged.
    changing = [name for name in losses if losses[name].nunique() > 1]
    found = table.choose(maximise, "`maximise`", avoiding=sources) + changing or list(losses)
    if not found or set(found) >= set(table.numeric):
        raise DataError(
            "One table of runs needs columns of weights, and columns with `loss` in their names. "
            f"This one has {some(table.numeric, 10)}. Choose the results with `targets`, or with `maximise` "
            "if higher is better, or pass them as a second table."
        )
    return [name for name in table.sheet.header if name in found]


def _targets_alone(table: _Table, maximise: Names, sources: Sequence[str]) -> list[str]:
    """In a table of results, every column of numbers that is not empty or named as a setting."""
    raised, numbers = table.choose(maximise, "`maximise`"), table.rough_numbers(table.numeric)
    filled = [name for name in numbers if numbers[name].notna().any()]
    # A loss may bear the name of its source, such as `proof_steps`.
    settings = [name for name in filled if is_setting(name) and name not in [*raised, *sources]]
    return [name for name in filled if name not in settings] or filled or table.numeric


def _sources(
    table: _Table, patterns: Names | None, known: Sequence[str], results: Sequence[str]
) -> tuple[list[str], list[str]]:
    """The sources, and the other columns that the user should hear of."""
    if patterns is not None:
        return table.choose(patterns, "`sources`", avoiding=results), []
    numbers = table.rough_numbers([name for name in table.numeric if name not in results])
    numbers = numbers[numbers.notna().any(axis=1)]
    expected = [name for name in _present(known, table) if name in numbers]
    found = source_columns(numbers)
    if expected and sum_to_a_whole(numbers[expected]):
        return expected, [name for name in found if name not in expected]
    sources = [name for name in numbers if name in found or name in expected]
    if not sources:
        raise DataError(f"No run has a weight in {some(table.columns)}. Give a column for each source.")
    return sources, [name for name in table.columns if name not in sources and name not in results]


def _tell_left_out(names: Sequence[str], holding: str, kind: str, chosen: Sequence[str]) -> None:
    if names:
        columns = counted(len(names), "column that holds", "columns that hold")
        warn(
            f"Left out {columns} {holding}: {some(names, 20)}. "
            f"The {kind} are {some(chosen, 20)}. Choose others with `sources`, `targets` and `maximise`."
        )


def _check_directions(targets: Sequence[str], maximise: Names, were_chosen: bool) -> None:
    """Warn of targets that it would do harm to minimise."""
    raised = matching(maximise, targets, "target")
    accuracies = [name for name in targets if is_accuracy(name) and name not in raised]
    if accuracies:
        warn(f"Lower is taken to be better for {some(accuracies)}. If higher is better, give `maximise`.")
    training = [name for name in targets if is_training_loss(name)]
    if training and not were_chosen:
        warn(
            f"{some(training)} seems to be a training loss, which is lowest on the easiest mixture and not "
            "on the best. Choose losses on held-out text with `targets`."
        )


def _complete(weights: pd.DataFrame, losses: pd.DataFrame) -> np.ndarray:
    """Which runs have weights, and a value for every target."""
    empty = losses.isna()
    if empty.all().any():
        raise DataError(
            f"No run has a value for {some(empty.columns[empty.all()])}. Fill in the column, or remove it."
        )
    failed = empty.any(axis=1).to_numpy()
    if failed.any():
        could_stay = (failed & ~empty.all(axis=1)).any()
        remedy = ". To keep a run that lacks only some, leave those out of `targets`." if could_stay else ""
        warn(f"Left out {counted(failed.sum(), 'run')} with an empty loss: {_gaps(empty)}{remedy}")
    # An empty weight means 0 only if the run's others make up the whole without it.
    gaps, totals = weights.isna(), weights.sum(axis=1)
    are_shares = sum_to_a_whole(pd.DataFrame([totals.median()]))
    is_short = are_shares & (totals < 0.95 * totals.median())
    unmixed = (gaps.all(axis=1) | (gaps.any(axis=1) & is_short)).to_numpy() & ~failed
    if unmixed.any():
        warn(f"Left out {counted(unmixed.sum(), 'run')} with weights missing: {_gaps(gaps[unmixed])}")
    if (failed | unmixed).all():
        raise DataError("No run has weights and a value for every target. Choose fewer with `targets`.")
    return ~(failed | unmixed)


def _normalised(weights: pd.DataFrame) -> pd.DataFrame:
    empty = weights.isna()
    if empty.any(axis=None):
        warn(f"Took {counted(empty.sum().sum(), 'empty weight')} as 0: {_gaps(empty)}")
    weights = weights.fillna(0)
    totals = weights.sum(axis=1)
    bad = (weights < 0).any(axis=1) | (totals == 0)
    if bad.any():
        raise DataError(f"The weights of run {some(weights.index[bad])} are negative or all zero. Mend them.")
    if totals.max() > 1.1 * totals.min():  # more than rounding explains
        warn(
            f"The runs' weights sum to between {totals.min():.4g} and {totals.max():.4g}, and each was "
            "scaled to 1. If they count tokens, the runs are of several budgets: filter them to one. "
            f"Check that every column is a source: {some(weights.columns, 20)}"
        )
    return weights.div(totals, axis=0)


def _gaps(empty: pd.DataFrame) -> str:
    """The runs and the columns that have empty cells, for messages."""
    runs, columns = empty.index[empty.any(axis=1)], empty.columns[empty.any()]
    return f"{some(runs, 10)} (in {some(columns)})"
