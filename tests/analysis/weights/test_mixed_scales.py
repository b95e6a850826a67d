import numpy as np
import pandas as pd
import pytest

from nbkit import DataWarning
from nbkit.analysis.weights.loss_levels import separate_levels
from nbkit.analysis.weights.run_tables import read_runs

SOURCES = ["web", "code", "math"]
RUNS = 24
IS_LARGE = np.arange(RUNS) % 3 == 0


def runs(seed=0, count=RUNS):
    rng = np.random.default_rng(seed)
    weights = pd.DataFrame(rng.dirichlet([1, 1, 1], count), columns=SOURCES)
    return weights, (3 - 0.4 * np.log(weights + 0.01) + rng.normal(0, 0.02, weights.shape)).add_suffix(
        "_loss"
    )


def read(weights, losses):
    return read_runs(weights.join(losses), None, sources=SOURCES, targets="*_loss")


@pytest.mark.parametrize(
    ("column", "small", "large", "told"),
    [
        ("model", "small", "large", "small .16 runs., large .8 runs."),
        ("Model size", "1M", "60M", "1M .16 runs., 60M .8 runs."),
        ("n_params", 1e6, 6e7, "1M .16 runs., 60M .8 runs."),
        ("config.model.n_layer", 2, 8, "2 .16 runs., 8 .8 runs."),
        ("tokens (B)", 1, 25, "1 .16 runs., 25 .8 runs."),
        ("trainer/global_step", 1000, 4000, "1K .16 runs., 4K .8 runs."),
        ("name", "pile-1m-{}", "pile-1.3b-{}", "1M .16 runs., 1.3B .8 runs."),
        ("group", "olmo_30M_3B", "olmo_30M_6B", "30M 3B .16 runs., 30M 6B .8 runs."),
    ],
)
def test_a_column_tells_of_several_scales(column, small, large, told):
    weights, losses = runs()
    cells = [str(large if is_large else small).format(run) for run, is_large in enumerate(IS_LARGE)]
    with pytest.warns(DataWarning, match=f"several model sizes.*has {told}.*Filter.*`calibrate`"):
        read(weights.assign(**{column: cells}), losses)
    with pytest.warns(DataWarning, match="several model sizes"):
        read_runs(weights, losses.assign(**{column: cells}), targets="*_loss")
    assert len(read(weights.assign(**{column: cells})[IS_LARGE], losses)[0]) == 8


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("model", "olmo-30M"),
        ("model", [f"model-{run}" for run in range(RUNS)]),
        ("model", range(RUNS)),
        ("name", [f"60M-web{run}B" for run in range(RUNS)]),
        ("notes", ["try 1B next", "or 7B"] + [""] * (RUNS - 2)),
        ("_step", 1000 - np.arange(RUNS) % 3),
        ("batch_size", 32 + 32 * IS_LARGE),
        ("tokens/s", np.where(IS_LARGE, "90K", "40K")),
        ("seed", np.arange(RUNS) % 2),
    ],
)
def test_other_columns_raise_no_alarm(column, cells):
    weights, losses = runs()
    assert len(read(weights.assign(**{column: cells}), losses)[0]) == RUNS


def test_the_losses_alone_tell_although_their_ranges_overlap():
    weights, losses = runs()
    losses[IS_LARGE] *= 0.92
    assert losses.mean(axis=1)[IS_LARGE].max() > losses.mean(axis=1)[~IS_LARGE].min()
    with pytest.warns(DataWarning, match=r"2 separate levels.* 8 runs \(0, 3, 6 and 5 more\).*`calibrate`"):
        read(weights, losses)
    with pytest.warns(
        DataWarning, match=r"the column 'variant' has a \(16 runs\), b \(8 runs\), and the losses"
    ):
        read(weights.assign(variant=np.where(IS_LARGE, "b", "a")), losses)


def test_stacked_tables_are_told_by_row():
    weights, losses = runs(count=6)
    with pytest.warns(DataWarning, match=r"6 runs \(row 7, row 8"):
        read_runs(pd.concat([weights, weights]), pd.concat([losses, 0.7 * losses]))


def test_three_sizes_with_the_same_mixtures_and_an_accuracy():
    weights, losses = (table.to_numpy() for table in runs(count=10))
    sizes = np.repeat([0, 1, 2], 10)
    results = np.tile(losses, (3, 1)) * np.array([1, 0.75, 0.5])[sizes, None]
    results[:, 0] = 1 - results[:, 0] / 6
    levels = separate_levels(np.tile(weights, (3, 1)), results)
    assert len(set(levels)) == len(set(zip(levels, sizes, strict=True))) == 3


@pytest.mark.parametrize("seed", range(10))
def test_cliffs_repeats_and_one_stray_run_are_not_levels(seed):
    x, y = (table.to_numpy().copy() for table in runs(seed))
    assert separate_levels(np.tile(x[:8], (3, 1)), np.tile(y[:8], (3, 1))) is None
    assert separate_levels(x, y + 3 * (np.arange(RUNS) == 5)[:, None]) is None
    x[IS_LARGE, 0], y[IS_LARGE, 0] = 0, y[IS_LARGE, 0] + 4
    x /= x.sum(axis=1, keepdims=True)
    assert separate_levels(x, y) is None
    assert separate_levels(x, y[:, :1]) is None


@pytest.mark.slow
def test_real_runs_of_one_size_raise_no_alarm(real_data):
    tables = [read_runs(real_data / "trials/three_sources.csv", None)]
    for split in ("train", "test"):
        files = [real_data / f"regmix/{split}_{kind}_1m.csv" for kind in ("mixture", "pile_loss")]
        tables.append(read_runs(*files))
    for weights, losses in tables:
        x, y = weights.to_numpy(), losses.to_numpy()
        assert all(separate_levels(x[:count], y[:count]) is None for count in (8, 12, 24, 48))
        assert all(separate_levels(x, target[:, None]) is None for target in y.T)
        is_large = np.arange(len(x)) % 3 == 0
        levels = separate_levels(x, np.where(is_large[:, None], 0.6 * y, y))
        np.testing.assert_array_equal(levels == levels[0], is_large)
