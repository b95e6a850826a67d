"""Reading a training run: any trainer's loss curve, its spikes, and the documents of one of its steps."""

import copy
import itertools
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from nbkit.analysis.tokens.faults import find_loops
from nbkit.core.errors import DataError, check_int, near_match, some
from nbkit.core.files import StrPath, is_held_out, local_path
from nbkit.core.quantities import parse_number
from nbkit.formats.records import Records
from nbkit.formats.text import fold, read_json
from nbkit.mixture.shards import Shard
from nbkit.mixture.source import Source

if TYPE_CHECKING:
    from nbkit.mixture.loader import MixtureLoader

# The trainer's own count comes first: a tracker's "Step" often counts the calls to log.
_STEP_NAMES = ("global_step", "step", "_step", "steps", "current_steps", "iteration", "iter", "iter_num")
_SPIKE_DEVIATIONS = 6
_LEVEL_POINTS, _NOISE_POINTS = 10, 101
_CONTEXT_TOKENS = 1024  # a loop is known by its length, and a row may hold only a little of one


def read_losses(losses: Any, column: str | None = None) -> pd.Series:
    """The training loss by step. One that was logged as NaN is inf, and a step logged twice has its last."""
    where = os.fspath(losses) if isinstance(losses, str | os.PathLike) else "losses"
    table = _read_file(losses) if isinstance(losses, str | os.PathLike) else _as_table(losses)
    table = table.rename(columns=lambda name: str(name).strip())
    steps = [name for wanted in _STEP_NAMES for name in table if _metric(name) == wanted]
    if not steps:
        raise DataError(f"no column is called step, among {some(table, 12)}. Rename it so.", place=where)
    tags = [name for name in table if fold(name) in ("tag", "key", "metric")]
    if tags and "value" in table:  # a row for each metric, as MLflow and tbparse have them
        table = table.pivot_table("value", steps[0], tags[0], aggfunc="last").reset_index()
    name = _loss_column([name for name in table if name not in steps], column, where)
    logged = table[table[name].notna() & (table[name] != "")]
    if logged.empty:
        raise DataError(f"{name!r} has no values. Give the loss's name as `column`.", place=where)
    numbers = _numbers(logged[steps[0]], f"{where}, column {steps[0]!r}", are_whole=True)
    values = _numbers(logged[name], f"{where}, column {name!r}", are_whole=False)
    if not np.isfinite(numbers).all() or (numbers < 0).any() or (numbers % 1).any():
        raise DataError(f"{steps[0]!r} must give a whole step for every loss. Mend it.", place=where)
    curve = pd.Series(np.where(np.isfinite(values), values, np.inf), numbers.astype(np.int64), name=name)
    return curve[~curve.index.duplicated(keep="last")].sort_index()


def first_step_of(steps: pd.Index) -> int:
    """0 for a trainer that logs at 0, or at 49, 99 and so on. 1 if it logs at 1, or at 50, 100 and so on."""
    first, interval = int(steps[0]), int(np.gcd.reduce(np.diff(steps), initial=0))
    if first == 0 or (interval > 1 and first % interval == interval - 1):
        return 0
    if first == 1 or len(steps) == 1 or steps[1] == 2 * first:
        return 1
    raise DataError(
        f"The curve begins at step {first:,}, so it does not show how the trainer counts. Pass first_step=1 "
        "for transformers' Trainer, or first_step=0 for Lightning and for most loops of your own."
    )


def as_it_ran(losses: Any, loader: "MixtureLoader", accumulation: int | None) -> tuple["MixtureLoader", int]:
    """A loader with the run's stream, and its accumulation. A checkpoint of `feed_trainer` records both."""
    accumulation = None if accumulation is None else check_int("accumulation", accumulation)
    path = _log_at(losses) if isinstance(losses, str | os.PathLike) else None
    saved = read_json(path) if path and path.suffix == ".json" else None
    state = saved.get("stateful_callbacks", {}).get("nbkit") if isinstance(saved, dict) else None
    if state is None:
        return loader, accumulation or 1
    loader = copy.deepcopy(loader)  # the caller's must not move
    loader.load_state_dict(state, allow_changes=False)
    batches, steps = state["position"], saved["global_step"]  # type: ignore[index]
    accumulation = accumulation or batches // steps
    if batches != accumulation * steps:
        raise DataError(
            f"the run read {batches:,} batches in {steps:,} steps, not {accumulation} in each. Check "
            "`accumulation`. If that changed in mid-run, give a checkpoint from before the change.",
            place=path,
        )
    return loader, accumulation


def find_spikes(losses: pd.Series) -> list[int]:
    """The steps at which the loss leaves its level, upwards or downwards, by six times its noise.

    The noise is the median change between neighbours. A jump is measured from the median of the ten points
    before it or, where the loss is falling, of those around it. A dip, which looping text makes since it is
    easy to predict, must lie below the points on both sides. Of several in a row only the first is given.
    """
    finite = losses[np.isfinite(losses)]
    before = finite.rolling(_LEVEL_POINTS, min_periods=1).median().shift(1)
    after = finite[::-1].rolling(_LEVEL_POINTS, min_periods=1).median().shift(1)[::-1]
    around = finite.rolling(_LEVEL_POINTS + 1, center=True).median()
    noise = finite.diff().abs().rolling(_NOISE_POINTS, center=True, min_periods=1).median()
    margin = _SPIKE_DEVIATIONS * np.maximum(noise, before.abs() / 1000)  # a rounded loss seems to have none
    is_off = (finite > np.fmin(before, around) + margin) | (finite < np.minimum(before, after) - margin)
    is_off = is_off.reindex(losses.index, fill_value=True)
    return losses.index[is_off & ~is_off.shift(1, fill_value=False)].tolist()


def parts_of_batches(loader: "MixtureLoader", batches: range) -> pd.DataFrame:
    """A line for what each row holds of each document, over all ranks.

    It has the `batch` and `row`; `source`, `file`, `offset` and `tokens`; the `loops` in it, as (start, stop)
    from its offset; and how many of its tokens are `looping`.
    """
    parts = []
    for batch in batches:
        pieces = loader.locate(batch, pieces=True, all_ranks=True)
        for source, shard, numbers, _ in loader.corpus.by_shard(pieces):
            for piece in pieces.iloc[numbers].itertuples():
                for start, stop, loops in _parts(source, shard, piece.offset, piece.offset + piece.tokens):
                    place = (source.name, shard.path, start, stop - start)
                    parts.append((piece.Index, batch, piece.row, *place, loops, int(np.diff(loops).sum())))
    columns = ["piece", "batch", "row", "source", "file", "offset", "tokens", "loops", "looping"]
    table = pd.DataFrame(parts, columns=columns).sort_values(["batch", "piece", "offset"], ignore_index=True)
    return table.drop(columns="piece")


def _parts(source: Source, shard: Shard, start: int, stop: int) -> Iterator[tuple[int, int, list]]:
    """A stretch of a shard, cut at its documents' edges: each part's start, stop and loops."""
    low, high = max(start - _CONTEXT_TOKENS, 0), min(stop + _CONTEXT_TOKENS, shard.tokens)
    tokens = shard.read(low, high)
    edges = source.edges(shard, low, high, tokens)
    loops = [(low + first, low + last) for first, last, _ in find_loops(tokens, edges - low)]
    cuts = [edge for edge in edges.tolist() if start < edge < stop]
    cuts = [cut for cut in cuts if not any(a < cut < b for a, b in loops)]  # a run of EOS is one loop
    for first, last in itertools.pairwise([start, *cuts, stop]):
        clipped = [(max(a, first) - first, min(b, last) - first) for a, b in loops]
        yield first, last, [(a, b) for a, b in clipped if a < b]


def _log_at(given: StrPath) -> Path:
    """A folder stands for Lightning's log in it, or for that of the Trainer's last checkpoint."""
    path = local_path(given)
    checkpoints = path.glob("checkpoint-*/trainer_state.json")
    logs = [*path.glob("metrics.csv"), *path.glob("trainer_state.json"), *checkpoints]
    return max(logs, key=lambda log: (len(str(log)), log), default=path)


def _read_file(given: StrPath) -> pd.DataFrame:
    path = _log_at(given)
    if path.is_dir():
        raise DataError("it has no trainer_state.json or metrics.csv. Give the log's own path.", place=path)
    if path.suffix.lower() == ".json":
        content = read_json(path)
        rows = content.get("log_history", content) if isinstance(content, dict) else content
    else:
        try:
            rows = [row.value for row in Records(path).read()]
        except DataError as error:  # there is no such switch here
            raise DataError(error.problem.partition(" To leave out")[0], place=error.place) from None
    if not rows:
        raise DataError("no loss has been logged in it. Check the path.", place=path)
    return _as_table(rows)


def _as_table(losses: Any) -> pd.DataFrame:
    """In a DataFrame, NaN is a step that logged something else. Anywhere else it is a loss that blew up."""
    if isinstance(losses, list) and losses and all(isinstance(row, Mapping) for row in losses):
        rows = [{key: np.inf if value != value else value for key, value in row.items()} for row in losses]
        return pd.DataFrame(rows)
    if isinstance(losses, pd.DataFrame):
        has_steps = any(_metric(str(name)) in _STEP_NAMES for name in losses)
        is_by_step = losses.shape[1] == 1 or not losses.index.equals(pd.RangeIndex(len(losses)))
        return losses.reset_index(names="step") if is_by_step and not has_steps else losses
    if isinstance(losses, Mapping) and any(map(np.ndim, losses.values())):  # by column
        return _as_table(pd.DataFrame({key: pd.Series(column) for key, column in losses.items()}))
    if isinstance(losses, list | tuple | Mapping | np.ndarray | pd.Series) and len(losses):
        return pd.Series(losses).fillna(np.inf).rename_axis("step").reset_index(name="loss")
    raise ValueError("`losses` must be a table with a step and a loss, or the path of one, and not be empty.")


def _metric(name: str) -> str:
    """Less the run and the section that a tracker puts before it, as in "run-7 - train/loss"."""
    return re.split(r" - |/", fold(name))[-1]


def _loss_column(names: list[str], chosen: str | None, where: str) -> str:
    if chosen is not None:
        if chosen not in names:
            known = f"{near_match(chosen, names)}, only {some(names, 12)}"
            raise DataError(f"there is no {chosen!r}{known}. Check `column`.", place=where)
        return chosen
    # W&B adds a band to each curve, and Lightning an average over each epoch.
    curves = [name for name in names if not name.endswith(("__MIN", "__MAX", "_epoch"))]
    curves = [name for name in curves if not is_held_out(name.rpartition(" - ")[2])]
    found = (
        [name for name in curves if _metric(name) == "loss"]
        or [name for name in curves if "loss" in fold(name.rpartition(" - ")[2])]
        or [name for name in curves if fold(name) == "value"]  # TensorBoard's export
    )
    if len(found) != 1:
        listed = some(map(repr, found or names), 12)
        raise DataError(f"which is the training loss? Give one of these as `column`: {listed}.", place=where)
    return found[0]


def _numbers(cells: pd.Series, where: str, are_whole: bool) -> np.ndarray:
    """As a spreadsheet may have saved them: a comma marks a step's thousands, and a loss's decimals."""

    def number(cell: Any) -> float:
        try:
            return float(cell)
        except (TypeError, ValueError):
            return parse_number(cell, where, decimal="," if "," in str(cell) and not are_whole else ".")

    return np.array([number(cell) for cell in cells], float)
