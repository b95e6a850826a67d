import numpy as np
import pandas as pd
import pytest

from nbkit import DataError, fit_law
from tests.analysis.weights.made_up_runs import read_runs

SOURCES = ["web", "code", "math"]
RUNS = 24
IS_LARGE = np.arange(RUNS) % 3 == 0


def runs():
    rng = np.random.default_rng(0)
    weights = pd.DataFrame(rng.dirichlet([1, 1, 1], RUNS), columns=SOURCES)
    return weights, (3 - 0.4 * np.log(weights + 0.01) + rng.normal(0, 0.02, weights.shape)).add_suffix(
        "_loss"
    )


def read(weights, losses, **choices):
    return read_runs(weights.join(losses), None, sources=SOURCES, targets="*_loss", **choices)


@pytest.mark.parametrize(
    ("column", "small", "large", "wanted"),
    [
        ("model", "small", "large", "Large"),
        ("model_name", "olmo-30M", "olmo-1B", "*-1b"),
        ("model_name_or_path", "gpt2", "gpt2-xl", "gpt2-xl"),
        ("Model size", "124M", "160M", 1.6e8),
        ("n_params", 1e6, 6.02e7, "60M"),
        ("config.model.n_layer", 2, 8, 8),
        ("tokens (B)", 1, 25, [25, 50]),
        ("trainer/global_step", 1000, 4000, "4K"),
    ],
)
def test_several_sizes_are_refused_until_one_is_chosen(column, small, large, wanted):
    weights, losses = runs()
    sizes = {column: np.where(IS_LARGE, large, small)}
    with pytest.raises(
        DataError, match=rf"several model sizes.*{small} \(16 runs\), {large} \(8 runs\).*where="
    ):
        read(weights.assign(**sizes), losses)
    with pytest.raises(DataError, match="several model sizes"):
        fit_law(weights, losses.assign(**sizes))
    np.testing.assert_allclose(
        read(weights.assign(**sizes), losses, where={column: wanted})[1], losses[IS_LARGE]
    )
    np.testing.assert_allclose(
        read_runs(weights, losses.assign(**sizes), where={column: wanted})[0], weights[IS_LARGE]
    )


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("model", "olmo-30M"),
        ("model", [f"model-{run}" for run in range(RUNS)]),
        ("name", [f"60M-web{run}B" for run in range(RUNS)]),
        ("notes", ["try 1B next", "or 7B"] + [""] * (RUNS - 2)),
        ("_step", 1000 - np.arange(RUNS) % 3),
        ("batch_size", 32 + 32 * IS_LARGE),
        ("tokens/s", np.where(IS_LARGE, "90K", "40K")),
        ("seen/web/tokens", runs()[0]["web"] * 1e9),
        ("seed", np.arange(RUNS) % 2),
    ],
)
def test_other_columns_raise_no_alarm(column, cells):
    weights, losses = runs()
    assert len(read(weights.assign(**{column: cells}), losses)[0]) == RUNS


def test_each_mixture_at_two_sizes_gives_a_law_and_its_calibration():
    weights, losses = (table.assign(run=[f"mix-{n}" for n in range(RUNS)]) for table in runs())
    larger = (0.7 * runs()[1]).assign(run=losses["run"], model="1B")[:8]
    both = pd.concat([losses.assign(model="30M"), larger[::-1]], ignore_index=True)
    with pytest.raises(DataError, match=r"where=\{'model': '30M'\}"):
        fit_law(weights, both)
    law = fit_law(weights, both, where={"model": "30M"})
    with pytest.raises(DataError, match="several model sizes"):
        law.calibrate(weights, both)
    moved = law.calibrate(weights, both, where={"model": "1B"})
    np.testing.assert_allclose(moved.losses, 0.7 * law.losses[:8])


def test_sizes_are_pooled_if_they_are_listed():
    weights, losses = runs()
    table = weights.assign(model=np.where(IS_LARGE, "a", "b"))
    assert len(read(table, losses, where={"model": ["a", "b"]})[0]) == RUNS


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"modl": "a"}, "did you mean 'model'"),
        ({"model": "c"}, r"which has a \(24 runs\)"),
        ("a", "a value for"),
    ],
)
def test_a_wrong_where_says_what_is_there(where, message):
    weights, losses = runs()
    with pytest.raises(ValueError, match=message):
        read(weights.assign(model="a"), losses, where=where)


def test_a_number_for_each_runs_model_is_no_size():
    weights, losses = runs()
    assert len(read(weights.assign(model=range(1, RUNS + 1)), losses)[0]) == RUNS
