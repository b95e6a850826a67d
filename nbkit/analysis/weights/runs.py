"""Tables of training runs, as trackers export them: a row a run, and weights and results among any columns.

The weights are the columns that sum to a whole in each run, whatever they are called. The results are known
by their names, or by having a table of their own, whose rows are matched to the weights' by the run's name.
"""

import contextlib
import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import lsq_linear

from nbkit.core.errors import DataError, counted, near_match, some, warn
from nbkit.core.names import fold, spellings
from nbkit.core.quantities import parse_number
from nbkit.formats.tables import SUMMARY, UNNAMED, Table, TableLike, read_table

Names = str | Iterable[str]
Runs = TableLike | Sequence[TableLike]  # a table, or a list of one or two
Where = Mapping[str, Any] | None

# What trainers and trackers call their columns. These match `_words`, as in eval_val_loss.
_LOSS = re.compile(r"(.*_)?([a-z]*loss(es)?|bpb|bpc|nll|ppl|perplexity|cross_entropy|bits_per_byte)\d*(_.*)?")
_SCORE = re.compile(
    r"(.*_)?(acc|accuracy|f1|em|exact_match|pass(_at)?_?\d+|[a-z]*bleu|rouge\w*|win_?rate|score|reward"
    r"|auc|top_?\d|recall|elo)(_.*)?"
)
_SCALE = re.compile(
    r"(base_)?model(_(name(_or_path)?|size(_[mb])?|type|id|scale|dim))?|size|scale|arch(itecture)?"
    r"|(\w+_)?param(eter)?s?(_(count|[mb]))?"
    r"|(n_|num_)?(hidden_)?layers?|depth|width|d_model|n_embd|hidden_(size|dim)|(token_)?budget|compute"
    r"|((n|num|total|train|training|trained|seen|max|global)_)*(tokens|steps?|iters|flops)(_(seen|[mb]))?"
)
_SETTING = re.compile(
    r"(\w+_)?(lr|seed|steps?|epochs?|time|timestamp|runtime|duration|date|seconds?|secs?|minutes|hours|flos)"
    r"(_(s|sec|min|h))?|learning_?rate|weight_?decay|(\w+_)?batch_?size|wall_?(time|clock)\w*|elapsed\w*"
    r"|throughput|tokens_s|mfu|grad_norm|dropout|(n_|num_)?gpus|seq_len(gth)?|vocab_size"
)
_TIMING = re.compile(r".*_(runtime|per_second|preparation_time)")  # the Trainer logs these beside its losses
_ROW_NUMBERS = ("", "no", "index", "idx", "number")
_RUN_ID = re.compile(r"run|(run_?)?id")
_RUN_NAME = re.compile(r"((run|trial|experiment|mix|mixture|job)_?)?(index|idx|id|name|number)?|no")

_ROUNDING = 0.02  # how far from their whole a typical run's weights may sum
_HIGHEST_LOSS = 14  # in nats: a blind guess among a million tokens. Above it lie percentages
_SAME_SCALE = 1.05  # a ratio: runs stop a few steps apart


def read_runs(
    weights: Runs,
    losses: TableLike | None = None,
    *,
    sources: Names | None = None,
    targets: Names | None = None,
    maximise: Names = (),
    where: Where = None,
    known_sources: Sequence[str] = (),
    known_targets: Sequence[str] = (),
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Weights that sum to 1 and the targets' values, with the same runs in the same order.

    The arguments are `fit_law`'s. A law's own `known_sources` and `known_targets` are looked for first.
    """
    given = list(weights) if isinstance(weights, list | tuple) else [weights]
    if losses is not None:
        given.append(losses)
    if len(given) not in (1, 2):
        raise ValueError("weights must be one table of runs, or two: their weights, and their results.")
    where = where or {}
    runs, mixes, results = _chosen_runs(list(map(_read, given, ("weights", "losses"))), where)
    if targets is None:
        targets = _present(known_targets, results) or None
    timings = [name for name in results.cells if _TIMING.fullmatch(_words(name))]
    chosen = [] if targets is None else _choose(results, targets, "targets", avoiding=timings)
    taken = chosen if mixes is results else []
    if sources is None:
        source_names = _find_sources(mixes, taken, known_sources)
    else:
        source_names = _choose(mixes, sources, "sources", avoiding=[*taken, *filter(_is_loss, mixes.cells)])
    target_names = chosen or _find_targets(results, as_list(maximise), source_names, mixes is results)
    if both := [name for name in source_names if name in taken]:
        raise DataError(f"{some(both)} cannot be both a source and a target. Choose them apart.")

    x, y = mixes.numbers(source_names).set_axis(runs), results.numbers(target_names).set_axis(runs)
    kept = np.flatnonzero(_complete(x, y))
    x, y = x.iloc[kept], y.iloc[kept]
    used = [*source_names, *target_names]
    for table in (mixes, results):
        _check_one_scale(table.take(kept), used, where)
    totals = x.sum(axis=1)
    if sources is None and totals.max() > 1.1 * totals.min() > 0:  # more than rounding explains
        raise DataError(
            f"The weights, taken to be {some(x, 20)}, sum to {totals.min():.4g} to {totals.max():.4g}. "
            "Name their columns with `sources`. If they count tokens, keep to one budget with `where`."
        )
    unused = [] if targets is not None else _data_columns(results) + list(filter(_is_loss, results.cells))
    if sources is None:
        unused += [name for name in _data_columns(mixes) if not _is_loss(name)]
    left_out = [name for name in dict.fromkeys(unused) if name not in used and name not in where]
    if left_out and not known_sources:
        warn(
            f"The sources are {some(source_names, 20)}, and the targets {some(target_names, 20)}. Left out "
            f"{counted(len(left_out), 'column')}: {some(left_out, 20)}. "
            "Choose others with `sources` and `targets`."
        )
    return normalised(x), y


def read_weights(weights: TableLike, known_sources: Sequence[str] = ()) -> pd.DataFrame:
    """A table of mixtures alone, each scaled to sum to 1."""
    table = _read(weights, "weights")
    naming = [name for name in _naming_columns(table) if name not in known_sources]
    names = [name for name in table.numeric if name not in naming]
    if not names:
        raise DataError(f"there is no column of weights, only {some(table.cells)}.", place=table.where)
    return normalised(table.numbers(names).set_axis(_run_names(table, naming)))


def normalised(weights: pd.DataFrame) -> pd.DataFrame:
    """An empty weight is 0."""
    totals = weights.sum(axis=1)
    bad = (weights < 0).any(axis=1) | (totals == 0)
    if bad.any():
        raise DataError(f"The weights of run {some(weights.index[bad])} are negative or all zero. Mend them.")
    return weights.fillna(0) / totals.to_numpy()[:, None]


def check_directions(losses: pd.DataFrame) -> None:
    """Refuse targets for which higher may be better. It is for callers who were not told."""
    others = [name for name in losses if not _is_loss(name)]
    is_share = (losses <= 1).all() | ((losses <= 100).all() & (losses.median() > _HIGHEST_LOSS))
    scores = [name for name in others if _SCORE.fullmatch(_words(name)) or is_share[name]]
    if scores:
        raise DataError(
            f"{some(scores, 10)} may be better higher. Name the targets that are with `maximise`, "
            "or give maximise=[] if lower is better for all."
        )


def as_list(names: Any) -> list[str]:
    """One name or several. A DataFrame's columns may be named by numbers."""
    is_several = isinstance(names, Iterable) and not isinstance(names, str)
    return list(map(str, names)) if is_several else [str(names)]


def matching(patterns: Names, names: Sequence[str], kind: str) -> list[str]:
    """The `names` that patterns such as "eval/*" choose. One that chooses no `kind` is an error."""
    found: list[str] = []
    for pattern in as_list(patterns):
        # A name comes first, since one such as "loss [nats]" would not match itself as a pattern.
        matches = spellings(pattern, names) or [name for name in names if _fits(name, pattern)]
        if not matches:
            hint = near_match(pattern, names)
            raise DataError(f"There is no {kind} {pattern!r}{hint}, only {some(names, 40)}.")
        found += matches
    return list(dict.fromkeys(found))


def _fits(text: str, pattern: str) -> bool:
    return fold(text) == fold(pattern) or fnmatchcase(fold(text), fold(pattern))


def _read(table: TableLike, name: str) -> Table:
    """Less its closing rows, such as a spreadsheet's Average."""
    read = read_table(table, name)
    if all(map(UNNAMED.fullmatch, read.cells)):
        raise DataError("found no header over rows of numbers. Name each column.", place=read.where)
    names, count = _run_names(read, _naming_columns(read)), len(read.places)
    while count > 1 and SUMMARY.fullmatch(str(names[count - 1])):
        count -= 1
    return read.take(range(count))


def _chosen_runs(tables: list[Table], where: Mapping[str, Any]) -> tuple[pd.Index, Table, Table]:
    """The runs that `where` chooses, and their tables of weights and of results, which may be one."""
    if not isinstance(where, Mapping):
        raise ValueError(f'where must give a value for each column, as in {{"model": "30M"}}, not {where!r}')
    matching(list(where), [name for table in tables for name in table.cells], "`where` column")
    masks = [_rows_where(table, where) for table in tables]
    names = list(map(_run_names, tables, _keys(tables[0], tables[-1])))

    is_unnamed = any(isinstance(each, pd.RangeIndex) for each in names)
    if names[0].equals(names[-1]) or (is_unnamed and set(names[0]) != set(names[-1])):
        if len(names[0]) != len(names[-1]):
            raise DataError(
                f"There are {len(names[0])} rows of weights but {len(names[-1])} of losses. "
                "Give each run one row in both, or name the runs in a `run` column of both."
            )
        rows = [np.flatnonzero(masks[0] & masks[-1])] * len(tables)
    else:
        rows = _join(tables, names, masks, where)
    chosen = [table.take(each) for table, each in zip(tables, rows, strict=True)]
    return names[0][rows[0]], chosen[0], chosen[-1]


def _join(
    tables: list[Table], names: Sequence[pd.Index], masks: list[np.ndarray], where: Mapping[str, Any]
) -> list[np.ndarray]:
    """Each table's rows for the runs that both have."""
    rows = [pd.Series(np.flatnonzero(mask), each[mask]) for each, mask in zip(names, masks, strict=True)]
    for table, own in zip(tables, rows, strict=True):
        if own.index.has_duplicates:
            _check_one_scale(table.take(own), [], where)
            raise DataError(
                f"More than one row is run {some(own.index[own.index.duplicated()].unique())} in "
                f"{table.where}. Give each run its own name, or choose rows with `where`."
            )
    both = rows[0].index[rows[0].index.isin(rows[1].index)]
    if both.empty:
        left, right = (some(own.index, 3) for own in rows)
        raise DataError(f"The weights are of runs {left}, but the losses of {right}. Name them alike.")
    for table, own, others in zip(tables, rows, reversed(names), strict=True):
        if len(alone := own.index[~own.index.isin(others)]):
            warn(f"Left out {counted(len(alone), 'run')} found only in {table.where}: {some(alone, 10)}")
    return [own.loc[both].to_numpy() for own in rows]


def _rows_where(table: Table, where: Mapping[str, Any]) -> np.ndarray:
    """Whether each row has one of the wanted values in every such column that the table has."""
    mask = np.ones(len(table.places), bool)
    for key, wanted in where.items():
        for name in spellings(str(key), table.cells):
            texts, fits = table.texts(name), np.zeros_like(mask)
            for value in as_list(wanted):
                fits |= [_fits(text, value) for text in texts]
                if name in table.numeric:
                    with contextlib.suppress(DataError):
                        slack = _SAME_SCALE - 1 if _is_scale(name) else 1e-9
                        fits |= np.isclose(table.numeric[name], parse_number(value, name), slack, 0)
            if not (mask & fits).any():
                present = _tally(pd.Series(texts)[mask])
                raise DataError(f"`where` leaves no run with {wanted!r} for {name!r}, which has {present}.")
            mask &= fits
    return mask


def _check_one_scale(table: Table, used: Sequence[str], where: Mapping[str, Any]) -> None:
    """One law for models of two sizes would take the gap between them for an effect of the weights."""
    settled = set(map(fold, [*used, *where]))
    parts = {_last_words(name) for name in used}
    for name in filter(_is_scale, table.cells):
        if _last_words(name) == "tokens" and parts.intersection(map(_words, re.split(r"[/.]", name))):
            continue  # one source's count, such as seen/web/tokens
        texts = pd.Series([text for text in table.texts(name) if text], dtype=object)
        sizes = table.numeric.get(name)
        # Each run's model may have a name or a number of its own.
        is_numbered = _last_words(name) in ("model", "model_id") and texts.str.isdigit().all()
        is_name = texts.is_unique and (sizes is None or is_numbered)
        differ = texts.nunique() > 1 if sizes is None else sizes.max() > _SAME_SCALE * sizes.min()
        if differ and not is_name and fold(name) not in settled:
            raise DataError(
                f"The runs are of several model sizes or lengths: {name!r} has {_tally(texts)}. "
                f"Choose one, as with where={ {**where, name: texts.value_counts().index[0]}!r}, "
                "or list several values there to pool them."
            )


def _tally(values: pd.Series) -> str:
    counts = values.value_counts().items()
    return some((f"{value or 'nothing'} ({counted(count, 'run')})" for value, count in counts), 10)


def _naming_columns(table: Table) -> list[str]:
    """Those that name or number the runs, with the row numbers that pandas wrote last."""
    names = [
        name
        for name in table.cells
        if UNNAMED.fullmatch(name) or (_RUN_NAME.fullmatch(_words(name)) and _could_name(table, name))
    ]
    first = next(iter(table.cells))
    if not names and len(table.places) > 3 and _could_name(table, first):
        values = table.numeric.get(first)
        return [first] if values is None or (np.diff(np.sort(values)) == 1).all() else []
    return sorted(names, key=lambda name: (bool(UNNAMED.fullmatch(name)), _words(name) in _ROW_NUMBERS))


def _could_name(table: Table, name: str) -> bool:
    """`id` and `no` are also languages. Their weights are fractions, or bring every run to the same total."""
    if name not in table.numeric:
        return True
    own = table.numeric[name].fillna(0)
    others = [other for other in table.numeric if other != name and not _is_result(other)]
    rest = table.numeric[others].sum(axis=1)
    evens_out = 100 * (own + rest).std() < rest.std()
    return any(table.texts(name)) and not (own % 1 > 0).any() and not evens_out


def _run_names(table: Table, columns: Sequence[str]) -> pd.Index:
    """From the first of the columns. A RangeIndex stands for runs that have no names."""
    if not columns:
        return pd.RangeIndex(len(table.places))
    wholes = [(text, re.fullmatch(r"([0-9]{1,18})(\.0)?", text)) for text in table.texts(columns[0])]
    return pd.Index([int(whole[1]) if whole else text for text, whole in wholes])


def _keys(weights: Table, losses: Table) -> list[list[str]]:
    """Each table's columns that tell its runs, in the surest way that both have.

    That is by ids, or else by names, and last by row numbers, which each may have given afresh.
    """
    both = [_naming_columns(weights), _naming_columns(losses)]
    ids = [[name for name in each if _RUN_ID.fullmatch(_words(name))] for each in both]
    named = [name for name in both[0] if name not in weights.numeric]
    names = [named, [name for name in both[1] if name not in losses.numeric]]
    shared = []  # under any header, text that differs in every row and is mostly in both tables
    for name in weights.cells:
        if name in losses.cells and name not in weights.numeric:
            own = _run_names(weights, [name])
            if own.is_unique and own.isin(_run_names(losses, [name])).mean() > 0.5:
                shared.append(name)
    return next(filter(all, [ids, [shared, shared], names]), both)


def _data_columns(table: Table) -> list[str]:
    naming = _naming_columns(table)
    return [name for name in table.numeric if name not in naming and table.numeric[name].notna().any()]


def _present(names: Sequence[str], table: Table) -> list[str]:
    return list(dict.fromkeys(found for name in names for found in spellings(name, table.cells)))


def _choose(table: Table, patterns: Names, argument: str, avoiding: Sequence[str] = ()) -> list[str]:
    """A name chooses any column. A pattern chooses among those of numbers, less `avoiding`."""
    wanted = as_list(patterns)
    if not wanted:
        raise ValueError(f"{argument} must name a column. Give None to have them found.")
    among = [name for name in _data_columns(table) if name not in avoiding]
    return matching(wanted, list(dict.fromkeys(among + _present(wanted, table))), f"`{argument}` column")


def _find_targets(table: Table, maximise: list[str], sources: list[str], has_weights: bool) -> list[str]:
    """Beside the weights, those named as losses. In a table of results, all but the settings."""
    others = [name for name in _data_columns(table) if not has_weights or name not in sources]
    raised = _choose(table, maximise, "maximise", sources if has_weights else ()) if maximise else []
    if has_weights:  # an export has settings such as `loss_scale`
        found = [name for name in others if _is_loss(name) and table.numeric[name].nunique() > 1]
        found = found or [name for name in table.cells if _is_loss(name) and not any(table.texts(name))]
    else:  # a loss may bear the name of its source, such as `proof_steps`
        found = [name for name in others if name in sources or not _is_setting(name)]
        found += _present(sources, table)
    # A training loss is lowest on the easiest mixture, and not on the best.
    found = [name for name in found if not (_is_loss(name) and re.match(r"train(ing)?_", _words(name)))]
    if not found and not raised:
        raise DataError(
            f"No column is named as a validation loss, among {some(others or table.cells, 40)}. "
            "Name the results with `targets`, and those for which higher is better with `maximise`."
        )
    return [name for name in table.cells if name in found + raised]


def _find_sources(table: Table, targets: Sequence[str], known: Sequence[str]) -> list[str]:
    """The columns that sum to 1 or to 100. If none do, those that may be counts of tokens."""
    numbers = table.numeric.dropna(axis=1, how="all").dropna(how="all").fillna(0)
    numbers = numbers[[name for name in numbers if name not in targets and not SUMMARY.fullmatch(name)]]
    expected = [name for name in _present(known, table) if name in numbers]
    if expected and _sums_to_a_whole(numbers[expected].sum(axis=1).median()):
        return expected
    # A name decides only where the sums cannot: rounding hides a learning rate, and counts need no whole.
    naming = _naming_columns(table)
    is_other = np.array([name in naming or _is_setting(name) or _is_result(name) for name in numbers], bool)
    is_fixed = ((numbers.nunique() == 1) & numbers.any()).to_numpy(bool)
    for whole in (1, 100):
        chosen = _parts_of_one(numbers.to_numpy(float) / whole, is_fixed, is_other)
        if chosen.any():
            return list(numbers.columns[chosen])
    likely = numbers.loc[:, ~is_other & ~is_fixed]
    is_negligible = likely.any() & (likely.abs().max() < 1e-4 * likely.sum(axis=1).median())
    if not likely.any(axis=None):
        raise DataError(
            f"No columns of {some(table.cells, 40)} hold weights that vary. Name them with `sources`."
        )
    return list(likely.columns[~is_negligible])


def _parts_of_one(shares: np.ndarray, is_fixed: np.ndarray, is_other: np.ndarray) -> np.ndarray:
    """Which columns of [runs, columns] sum to 1, or none. From a guess, add or drop one while that helps."""

    def miss(chosen: np.ndarray) -> float:
        """The mean distance of the sums from 1. The worst tenth of the runs may have typos."""
        misses = np.sort(np.abs(shares @ chosen - 1))
        return max(float(misses[: len(misses) - len(misses) // 10].mean()), 1e-9)

    def improved(chosen: np.ndarray) -> np.ndarray:
        while miss(nearest := min(chosen ^ flips, key=miss)) < miss(chosen):
            chosen = nearest
        return chosen

    typical = np.median(shares, axis=0)
    possible = (typical >= 0) & (typical <= 1) & ~(is_fixed & (typical == 1))
    varying, fitted = possible & ~is_fixed, np.zeros_like(possible)
    if varying.sum() < 2:
        return fitted
    flips = np.eye(len(possible), dtype=bool)[possible]
    # Least squares points at the answer, unless the runs are too few. Then the names are a better guess.
    fitted[varying] = lsq_linear(shares[:, varying], np.ones(len(shares)), (0, 1), "bvls").x > 0.5
    best = min(improved(varying & ~is_other), improved(fitted), key=miss)
    if shares[:, best & varying].any(axis=0).sum() < 2 or miss(best) > _ROUNDING:
        return np.zeros_like(possible)
    # A column that makes no clear difference is a small source, unless it is named or fixed as settings are.
    chosen = best.copy()
    for column, alone in zip(np.flatnonzero(possible), flips, strict=True):
        with_it, without_it = miss(best | alone), miss(best & ~alone)
        if is_other[column]:
            chosen[column] = 2 * with_it < without_it
        elif not is_fixed[column]:
            chosen[column] = with_it < 2 * without_it
    return chosen


def _sums_to_a_whole(total: float) -> bool:
    return any(abs(total / whole - 1) <= _ROUNDING for whole in (1, 100))


def _complete(weights: pd.DataFrame, losses: pd.DataFrame) -> np.ndarray:
    """Which runs have every target, and their weights. An empty weight is 0 if the others make the whole."""
    if losses.isna().all().any():
        empty = some(losses.columns[losses.isna().all()])
        raise DataError(f"No run has a value for {empty}. Fill in the column, or leave it out of `targets`.")
    totals = weights.sum(axis=1).to_numpy()
    is_short = (totals == 0) | (_sums_to_a_whole(np.median(totals)) & (totals < 0.95 * np.median(totals)))
    gaps = np.hstack([weights.isna().to_numpy() & is_short[:, None], losses.isna()])
    lacking = gaps.any(axis=1)
    columns = some(weights.columns.append(losses.columns)[gaps.any(axis=0)])
    if lacking.all():
        raise DataError(f"Every run has an empty cell, in {columns}. Choose fewer results with `targets`.")
    if len(runs := weights.index[lacking]):
        warn(f"Left out {counted(len(runs), 'run')} with no {columns}: {some(runs, 10)}")
    return ~lacking


def _is_loss(name: str) -> bool:
    return bool(_LOSS.fullmatch(_words(name)))


def _is_result(name: str) -> bool:
    return _is_loss(name) or bool(_SCORE.fullmatch(_words(name)))


def _is_scale(name: str) -> bool:
    """The model, its size, or how long it was trained."""
    return bool(_SCALE.fullmatch(_last_words(name)))


def _is_setting(name: str) -> bool:
    """Something about the run that is neither a weight nor a result, such as its seed or its run time."""
    is_named_so = _is_scale(name) or any(map(_SETTING.fullmatch, (_words(name), _last_words(name))))
    return is_named_so and not _is_result(name)


def _last_words(name: str) -> str:
    return _words(re.split(r"[/.]", name)[-1])


def _words(name: str) -> str:
    """`eval/ValLoss (nats)` gives `eval_val_loss_nats`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return "_".join(re.findall(r"[^\W_]+", spaced.lower()))
