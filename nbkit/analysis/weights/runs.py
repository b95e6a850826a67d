"""Tables of training runs, as trackers export them: a row a run, and weights and results among any columns.

The weights are the columns that sum to a whole in each run, whatever they are called. The results are known
by being named as losses, or by having a table of their own, whose rows are matched to the weights' by run.
"""

import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import lsq_linear

from nbkit.core.errors import DataError, counted, near_match, some, warn
from nbkit.core.quantities import parse_number
from nbkit.formats.tables import SUMMARY, UNNAMED, Table, TableLike, read_table
from nbkit.formats.text import fold, spellings

Names = str | Iterable[str]
Runs = TableLike | Sequence[TableLike]  # a table, or a list of one or two
Where = Mapping[str, Any] | None

# These match `_words`, as in eval_val_loss.
_LOSS = re.compile(r"(.*_)?([a-z]*loss(es)?|bpb|bpc|nll|ppl|perplexity|cross_entropy|bits_per_byte)\d*(_.*)?")
_SCORE = re.compile(
    r"(.*_)?(acc|accuracy|f1|em|exact_match|pass(_at)?_?\d+|[a-z]*bleu|rouge\w*|win_?rate|score|reward)(_.*)?"
)
_SETTING = re.compile(r"(.*_)?(seed|lr|learning_rate|dropout|epoch|(run)?time(stamp)?|per_second)(_s)?")
_SCALE = re.compile(
    r"(base_)?model(_(name(_or_path)?|size(_[mb])?|type|id|scale|dim))?|size|scale|arch(itecture)?"
    r"|(\w+_)?param(eter)?s?(_(count|[mb]))?"
    r"|(n_|num_)?(hidden_)?layers?|depth|width|d_model|n_embd|hidden_(size|dim)|(token_)?budget|compute"
    r"|((n|num|total|train|training|trained|seen|max|global)_)*(tokens|steps?|iters|flops)(_(seen|[mb]))?"
)
_LABEL = re.compile(r"(.*_)?(id|idx|index|number)|run|(run_)?name|trial|experiment|mix(ture)?|job|")
_IDS = ("run", "run_id", "id")

_ROUNDING = 0.02  # how far from their whole a typical run's weights may sum
_HIGHEST_LOSS = 14  # in nats: a blind guess among a million tokens
_TRADED = 0.3  # what one source gains the others lose, so their sum varies by less than this of it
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
    given += [] if losses is None else [losses]
    if len(given) not in (1, 2):
        raise ValueError("weights must be one table of runs, or two: their weights, and their results.")
    where = where or {}
    runs, mixes, results = _match_rows(list(map(_read, given, ("weights", "losses"))), where)
    if targets is None:
        targets = _present(known_targets, results) or None
    target_names = [] if targets is None else _choose(results, targets, "targets")
    taken = target_names if mixes is results else []
    if sources is None:
        source_names = _find_sources(mixes, taken, known_sources)
    else:
        source_names = _choose(mixes, sources, "sources", [*taken, *filter(_is_loss, mixes.cells)])
    if both := [name for name in source_names if name in taken]:
        raise DataError(f"{some(both)} cannot be both a source and a target. Choose them apart.")
    target_names = target_names or _find_targets(results, as_list(maximise), source_names, mixes is results)

    x, y = mixes.numbers(source_names).set_axis(runs), results.numbers(target_names).set_axis(runs)
    kept, used = np.flatnonzero(_complete(x, y)), [*source_names, *target_names]
    for table in (mixes, results):
        _check_one_scale(table.take(kept), used, where)
    totals = x.iloc[kept].sum(axis=1)
    if sources is None and totals.max() > 1.1 * totals.min() > 0:  # more than rounding explains
        raise DataError(
            f"The weights, taken to be {some(x, 20)}, sum to {totals.min():.4g} to {totals.max():.4g}. "
            "Name their columns with `sources`. If they count tokens, keep to one budget with `where`."
        )
    unused = [] if targets is not None else _data_columns(results) + list(filter(_is_loss, results.cells))
    unused += [] if sources is not None else [name for name in _data_columns(mixes) if not _is_loss(name)]
    left_out = [name for name in dict.fromkeys(unused) if name not in (*used, *where)]
    if left_out and not known_sources:
        warn(
            f"The sources are {some(source_names, 20)}, and the targets {some(target_names, 20)}. Left out "
            f"{counted(len(left_out), 'column')}: {some(left_out, 20)}. "
            "Choose others with `sources` and `targets`."
        )
    return normalised(x.iloc[kept]), y.iloc[kept]


def read_weights(weights: TableLike, known_sources: Sequence[str] = ()) -> pd.DataFrame:
    """A table of mixtures alone, each scaled to sum to 1."""
    table = _read(weights, "weights")
    totals = table.numeric.sum(axis=1)
    if len(totals) > 1 and totals.nunique() == 1:  # then none numbers the rows, and `id` is a language
        known_sources = list(table.numeric)
    labels = [name for name in _labels(table) if name not in known_sources]
    names = [name for name in table.numeric if name not in labels]
    if not names:
        raise DataError(f"there is no column of weights, only {some(table.cells)}.", place=table.where)
    return normalised(table.numbers(names).set_axis(_run_names(table, labels)))


def normalised(weights: pd.DataFrame) -> pd.DataFrame:
    """An empty weight is 0."""
    totals = weights.sum(axis=1)
    bad = (weights < 0).any(axis=1) | (totals == 0)
    if bad.any():
        raise DataError(f"The weights of run {some(weights.index[bad])} are negative or all zero. Mend them.")
    return weights.fillna(0) / totals.to_numpy()[:, None]


def check_directions(losses: pd.DataFrame) -> None:
    """Refuse targets for which higher may be better: by their names, or as shares or percentages."""
    fits_a_loss = (losses.max() > 1) & (losses.median() < _HIGHEST_LOSS)
    plain = [name for name in losses if fits_a_loss[name] and not _SCORE.fullmatch(_words(name))]
    if unknown := [name for name in losses if not _is_loss(name) and name not in plain]:
        raise DataError(
            f"{some(unknown, 10)} may be better higher. Name the targets that are with `maximise`, or give "
            "maximise=[] if lower is better for all. If some are no results, choose the rest with `targets`."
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


def counterparts(names: Collection[str], known: Collection[str]) -> dict[str, str]:
    """The one of `known` that each name stands for, if any.

    Case and a column's prefix may differ, as between `Web` and `weights.web`, if no other could be meant.
    """

    def are_alike(pair: tuple[str, str]) -> bool:
        short, long = sorted(map(fold, pair), key=len)
        return long == short or long.endswith((f".{short}", f"/{short}"))

    ours, theirs = set(names) - set(known), set(known) - set(names)
    pairs = list(filter(are_alike, itertools.product(ours, theirs)))
    counts = Counter(itertools.chain(*pairs))
    same = {name: name for name in names if name not in ours}
    return same | {name: other for name, other in pairs if counts[name] == counts[other] == 1}


def _fits(text: str, pattern: str) -> bool:
    return fold(text) == fold(pattern) or fnmatchcase(fold(text), fold(pattern))


def _read(table: TableLike, name: str) -> Table:
    """Less its closing rows, such as a spreadsheet's Average."""
    read = read_table(table, name)
    if all(map(UNNAMED.fullmatch, read.cells)):
        raise DataError("found no header over rows of numbers. Name each column.", place=read.where)
    count = len(read.places)
    while count > 1 and any(SUMMARY.fullmatch(str(read.cells[each][count - 1])) for each in _labels(read)):
        count -= 1
    return read.take(range(count))


def _labels(table: Table) -> list[str]:
    """The columns that tell the runs apart, the surest first: ids, names, and the numbers of the rows."""
    first, numeric = next(iter(table.cells)), table.numeric
    labels = [
        name
        for name in table.cells
        if UNNAMED.fullmatch(name)
        or (
            _LABEL.fullmatch(_words(name))
            and any(table.texts(name))
            and not np.any(numeric.get(name, 0) % 1 > 0)
        )
    ]
    if not labels and len(set(table.texts(first))) > 3:
        return [first] if first not in numeric or (np.diff(np.sort(numeric[first])) == 1).all() else []
    return sorted(
        labels, key=lambda name: (_words(name) not in _IDS, name in numeric, bool(UNNAMED.match(name)))
    )


def _run_names(table: Table, labels: Sequence[str]) -> pd.Index:
    """From the first of the columns. A RangeIndex stands for runs that have no names."""
    if not labels:
        return pd.RangeIndex(len(table.places))
    wholes = [(text, re.fullmatch(r"([0-9]{1,18})(\.0)?", text)) for text in table.texts(labels[0])]
    return pd.Index([int(whole[1]) if whole else text for text, whole in wholes])


def _match_rows(tables: list[Table], where: Mapping[str, Any]) -> tuple[pd.Index, Table, Table]:
    """The runs that `where` chooses, and their tables of weights and of results, which may be one."""
    if not isinstance(where, Mapping):
        raise ValueError(f'where must give a value for each column, as in {{"model": "30M"}}, not {where!r}')
    matching(list(where), [name for table in tables for name in table.cells], "`where` column")
    rows = [np.flatnonzero(_rows_where(table, where)) for table in tables]
    names = list(map(_run_names, tables, _keys(list(map(Table.take, tables, rows)))))
    is_unnamed = any(isinstance(each, pd.RangeIndex) for each in names)
    if names[0].equals(names[-1]) or (is_unnamed and set(names[0]) != set(names[-1])):
        if len(names[0]) != len(names[-1]):
            raise DataError(
                f"There are {len(names[0])} rows of weights but {len(names[-1])} of losses. "
                "Give each run one row in both, or name the runs in a `run` column of both."
            )
        rows = [np.intersect1d(rows[0], rows[-1])] * len(tables)
    else:
        by_run = [pd.Series(own, each[own]) for own, each in zip(rows, names, strict=True)]
        if not names[0].isin(names[1]).any():
            left, right = (some(each, 3) for each in names)
            raise DataError(f"The weights are of runs {left}, but the losses of {right}. Name them alike.")
        for table, own in zip(tables, by_run, strict=True):
            if own.index.has_duplicates:
                _check_one_scale(table.take(own), [], where)
                raise DataError(
                    f"More than one row is run {some(own.index[own.index.duplicated()].unique())} in "
                    f"{table.where}. Give each run its own name, or choose rows with `where`."
                )
        for table, own, others in zip(tables, by_run, reversed(names), strict=True):
            if len(alone := own.index[~own.index.isin(others)]):
                warn(f"Left out {counted(len(alone), 'run')} found only in {table.where}: {some(alone, 10)}")
        rows = list(pd.concat(by_run, axis=1, join="inner").to_numpy().T)
    chosen = list(map(Table.take, tables, rows))
    return names[0][rows[0]], chosen[0], chosen[-1]


def _keys(tables: list[Table]) -> list[list[str]]:
    """Each table's columns that tell its runs, in the surest way that both have.

    That is by ids, by what both hold under one header, by names, and last by row numbers, which each table
    may have given afresh.
    """
    labels = list(map(_labels, tables))
    ids = [[name for name in each if _words(name) in _IDS] for each in labels]
    names = [
        [name for name in each if name not in table.numeric]
        for table, each in zip(tables, labels, strict=True)
    ]
    shared = []
    for name in tables[0].cells if tables[1:] else ():
        if name in tables[1].cells and not UNNAMED.fullmatch(name) and _words(name) not in ("index", "idx"):
            ours, theirs = (_run_names(table, [name]) for table in tables)
            shared += [name] if ours.is_unique and ours.isin(theirs).mean() > 0.5 else []
    return next(filter(all, [ids, [shared, shared], names]), labels)


def _rows_where(table: Table, where: Mapping[str, Any]) -> np.ndarray:
    """Whether each row has one of the wanted values in every such column that the table has."""
    mask = np.ones(len(table.places), bool)
    for key, wanted in where.items():
        for name in spellings(str(key), table.cells):
            texts, fits = table.texts(name), np.zeros_like(mask)
            for value in as_list(wanted):
                fits |= [_fits(text, value) for text in texts]
                with contextlib.suppress(DataError, KeyError):  # either may be no number
                    slack = _SAME_SCALE - 1 if _is_scale(name) else 1e-9
                    fits |= np.isclose(table.numeric[name], parse_number(value, name), slack, 0)
            if not (mask & fits).any():
                present = _tally(pd.Series(texts)[mask])
                raise DataError(f"`where` leaves no run with {wanted!r} for {name!r}, which has {present}.")
            mask &= fits
    return mask


def _check_one_scale(table: Table, used: Sequence[str], where: Mapping[str, Any]) -> None:
    """One law for models of two sizes would take the gap between them for an effect of the weights."""
    settled = {*map(fold, where), *map(fold, used), *map(_last_words, used)}
    for name in filter(_is_scale, table.cells):
        texts, sizes = pd.Series(filter(None, table.texts(name)), dtype=object), table.numeric.get(name)
        is_name = texts.is_unique and (sizes is None or _last_words(name) in ("model", "model_id"))
        is_of_a_source = _last_words(name) == "tokens" and settled & set(re.split(r"[/.]", fold(name)))
        differ = texts.nunique() > 1 if sizes is None else sizes.max() > _SAME_SCALE * sizes.min()
        if differ and not (is_name or is_of_a_source or fold(name) in settled):
            raise DataError(
                f"The runs are of several model sizes or lengths: {name!r} has {_tally(texts)}. "
                f"Choose one, as with where={ {**where, name: texts.value_counts().index[0]}!r}, "
                "or list several values there to pool them."
            )


def _tally(values: pd.Series) -> str:
    counts = values.value_counts().items()
    return some((f"{value or 'nothing'} ({counted(count, 'run')})" for value, count in counts), 10)


def _complete(weights: pd.DataFrame, losses: pd.DataFrame) -> np.ndarray:
    """Which runs have every target, and their weights. An empty weight is 0 if the others make the whole."""
    if losses.isna().all().any():
        empty = some(losses.columns[losses.isna().all()])
        raise DataError(f"No run has a value for {empty}. Fill in the column, or leave it out of `targets`.")
    totals = weights.sum(axis=1).to_numpy()
    gaps = np.hstack(
        [weights.isna().to_numpy() & (totals <= 0.95 * np.median(totals))[:, None], losses.isna()]
    )
    lacking = gaps.any(axis=1)
    columns = some(weights.columns.append(losses.columns)[gaps.any(axis=0)])
    if lacking.all():
        raise DataError(f"Every run has an empty cell, in {columns}. Choose fewer results with `targets`.")
    if len(runs := weights.index[lacking]):
        warn(f"Left out {counted(len(runs), 'run')} with no {columns}: {some(runs, 10)}")
    return ~lacking


def _data_columns(table: Table) -> list[str]:
    labels = _labels(table)
    return [name for name in table.numeric.dropna(axis=1, how="all") if name not in labels]


def _present(names: Sequence[str], table: Table) -> list[str]:
    return list(dict.fromkeys(found for name in names for found in spellings(name, table.cells)))


def _choose(table: Table, patterns: Names, argument: str, avoiding: Sequence[str] = ()) -> list[str]:
    """A name chooses any column. A pattern chooses among those of numbers, less settings and `avoiding`."""
    wanted = as_list(patterns)
    if not wanted:
        raise ValueError(f"{argument} must name a column. Give None to have them found.")
    if argument != "sources":  # the Trainer logs eval/runtime beside eval/loss
        avoiding = [*avoiding, *filter(_is_setting, table.cells)]
    among = [name for name in _data_columns(table) if name not in avoiding]
    return matching(wanted, list(dict.fromkeys(among + _present(wanted, table))), f"`{argument}` column")


def _find_targets(table: Table, maximise: list[str], sources: list[str], has_weights: bool) -> list[str]:
    """Beside the weights, those named as losses. In a table of results, all but the settings."""
    others = [name for name in _data_columns(table) if not has_weights or name not in sources]
    raised = _choose(table, maximise, "maximise", sources if has_weights else ()) if maximise else []
    if has_weights:  # an export has settings such as `loss_scale`
        found = [name for name in others if _is_loss(name) and table.numeric[name].nunique() > 1]
        found = found or [name for name in table.cells if _is_loss(name) and not any(table.texts(name))]
    else:
        found = [name for name in others if not _is_setting(name)] + _present(sources, table)
    # A training loss is lowest on the easiest mixture, and not on the best.
    found = [name for name in found if not (_is_loss(name) and re.match(r"train(ing)?_", _words(name)))]
    if not found and not raised:
        raise DataError(
            f"No column is named as a validation loss, among {some(others or table.cells, 40)}. "
            "Name the results with `targets`, and those for which higher is better with `maximise`."
        )
    return [name for name in table.cells if name in found + raised]


def _find_sources(table: Table, targets: Sequence[str], known: Sequence[str]) -> list[str]:
    """The columns that sum to 1 or to 100 in each run, or else to one budget of tokens."""
    numbers = table.numeric.dropna(axis=1, how="all").dropna(how="all").fillna(0)
    numbers = numbers[[name for name in numbers if name not in targets and not SUMMARY.fullmatch(name)]]
    plain = [name for name in _data_columns(table) if not _is_loss(name) and not _is_setting(name)]
    is_plain, is_fixed = numbers.columns.isin(plain), numbers.nunique() == 1
    for shares in (numbers, numbers / 100):
        expected = shares.filter(_present(known, table))
        if abs(expected.sum(axis=1).median() - 1) <= _ROUNDING:
            return list(expected)
        # The sums cannot tell a learning rate from a source within the rounding, so there the name decides.
        shares = shares.loc[:, shares.median().between(0, 1) & (is_plain | (shares.max() > _ROUNDING / 10))]
        if found := _parts_of_one(shares, plain):
            if rivals := _parts_of_one(shares.drop(columns=found).filter(plain), plain):
                raise DataError(
                    f"{some(found)} sum to a whole, and so do {some(rivals)}. Choose with `sources`."
                )
            return found
    is_large = numbers.max() > 1e-4 * numbers.loc[:, is_plain].sum(axis=1).median()
    for counts in (numbers.loc[:, is_large & ~is_fixed & is_plain], numbers.loc[:, is_large & ~is_fixed]):
        if counts.sum(axis=1).std() < _TRADED * counts.std().max():
            return list(counts)
    raise DataError(
        f"Of {some(numbers, 40) or some(table.cells)}, no columns sum to 1, to 100 or to one budget in each "
        "run. Name those of the weights with `sources`, or keep to one budget with `where`."
    )


def _parts_of_one(shares: pd.DataFrame, plain: list[str]) -> list[str]:
    """The columns that sum to 1, or none. Of a few guesses, the first that sums about as well as any wins."""
    fixed = [name for name in shares if shares[name].nunique() == 1 and shares[name].any()]
    varying = shares.drop(columns=fixed)
    if not varying.size:
        return []
    fitted = lsq_linear(varying.to_numpy(), np.ones(len(varying)), (0, 1), "bvls").x > 0.5
    # Least squares needs as many runs as columns. With fewer, the weights may still stand side by side.
    sums = np.pad(varying[:50].cumsum(axis=1), [(0, 0), (1, 0)])
    spans = sum(np.abs(run - run[:, None] - 1) for run in sums)
    start, stop = np.unravel_index(np.argmin(spans), np.shape(spans))
    guesses = [list(varying.filter(plain)), list(varying.columns[fitted]), list(varying.columns[start:stop])]
    guesses += [guess + more for more in [*([name] for name in fixed), fixed] for guess in guesses[:2]]
    misses = [(shares[guess].sum(axis=1) - 1).abs().median() for guess in guesses]
    for guess, miss in zip(guesses, misses, strict=True):
        if miss <= min(2 * min(misses) + 1e-9, _ROUNDING) and miss < _TRADED * shares[guess].std().max():
            return [name for name in shares if name in guess]
    return []


def _is_loss(name: str) -> bool:
    return bool(_LOSS.fullmatch(_words(name)))


def _is_scale(name: str) -> bool:
    """The model, its size, or how long it was trained."""
    return bool(_SCALE.fullmatch(_last_words(name)))


def _is_setting(name: str) -> bool:
    return (_is_scale(name) or bool(_SETTING.fullmatch(_words(name)))) and not _is_loss(name)


def _last_words(name: str) -> str:
    return _words(re.split(r"[/.]", name)[-1])


def _words(name: str) -> str:
    """`eval/ValLoss (nats)` gives `eval_val_loss_nats`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return "_".join(re.findall(r"[^\W_]+", spaced.lower()))
