"""Pairing the rows of a table of weights with those of a table of losses."""

import io
from functools import partial

import numpy as np
import pandas as pd
import pytest

from nbkit import DataError, DataWarning, fit_law, plot_agreement
from tests.analysis.weights import made_up_runs

read_runs = partial(made_up_runs.read_runs, maximise=[])

IDS = ["k3x9a1bz", "0q7m2c4d", "81234567", "zz41k0pe", "5e3aa901", "m1b2n3v4"]
RATIOS = pd.DataFrame(
    np.random.default_rng(0).dirichlet([2, 2, 2], 6), IDS, ["dclm:science", "dclm:games", "wikipedia"]
)
METRICS = (2 - 0.1 * np.log(RATIOS.iloc[:, :2])).set_axis(
    ["arc_challenge:rc::olmes", "eval/downstream/mmlu_stem (BPB v2)"], axis=1
)


def olmix(table, path, key="run", **options):
    """As Olmix lays it out. Each file numbers its own rows, and a run that was retried keeps its name."""
    names = [f"swarm-a1b2c3d4-{IDS.index(run) // 2:04}" for run in table.index]
    lead = pd.DataFrame({key: table.index, "name": names, "index": range(len(table))})
    lead.join(table.reset_index(drop=True)).to_csv(path, **{"index": False} | options)
    return path


@pytest.mark.parametrize("read", [str, pd.read_csv])
@pytest.mark.parametrize("row_numbers", [False, True])
@pytest.mark.parametrize("key", ["run", "run_id"])
def test_olmix_files_are_matched_by_run(tmp_path, key, row_numbers, read):
    ratios = olmix(RATIOS, tmp_path / "ratios.csv", index=row_numbers)
    metrics = olmix(METRICS[::-1], tmp_path / "metrics.csv", key, index=row_numbers)
    weights, losses = read_runs(read(ratios), read(metrics))
    pd.testing.assert_frame_equal(weights.rename(index=str), RATIOS)
    pd.testing.assert_frame_equal(losses.rename(index=str), METRICS)


def test_runs_in_one_file_and_missing_values_are_named(tmp_path):
    gaps = METRICS.copy()
    gaps.iloc[3, 0] = np.nan
    files = olmix(RATIOS[1:], tmp_path / "ratios.csv"), olmix(gaps, tmp_path / "metrics.csv")
    with (
        pytest.warns(DataWarning, match=r"only in .*metrics.csv: k3x9a1bz"),
        pytest.warns(DataWarning, match=r"no arc_challenge:rc::olmes: zz41k0pe"),
    ):
        _, losses = read_runs(*files)
    np.testing.assert_allclose(losses, METRICS.iloc[[1, 2, 4, 5]])


def test_a_gap_in_a_column_that_is_not_chosen_costs_no_run():
    gaps = METRICS.assign(extra=[1.0, None, 2.0, None, 3.0, 4.0])
    assert len(read_runs(RATIOS, gaps, targets=list(METRICS))[1]) == 6


def test_missing_weights_are_named():
    weights = RATIOS.copy()
    weights.iloc[0], weights.iloc[1] = np.nan, [0.5, 0.5, np.nan]
    weights.iloc[5] = [0.3, np.nan, 0.3]
    with pytest.warns(DataWarning, match="2 runs with no .*: k3x9a1bz, m1b2n3v4"):
        np.testing.assert_allclose(read_runs(weights, METRICS)[1], METRICS[1:5])


def test_the_files_of_two_swarms_are_not_matched_by_their_row_numbers_or_names(tmp_path):
    ratios, metrics = olmix(RATIOS, tmp_path / "ratios.csv"), olmix(METRICS, tmp_path / "metrics.csv")
    with pytest.raises(DataError, match="Name them alike"):
        read_runs(ratios, pd.read_csv(metrics).assign(run=list("abcdef")))


@pytest.mark.parametrize(
    ("left", "right"), [("run", "run"), ("run", "Name"), ("mix_id", "mix_id"), ("job", "Name")]
)
def test_names_outrank_row_numbers_wherever_they_stand(left, right):
    def laid_out(table, header):
        return table.reset_index(drop=True).reset_index().assign(**{header: table.index})

    _, losses = read_runs(laid_out(RATIOS, left), laid_out(METRICS[::-1], right))
    np.testing.assert_allclose(losses, METRICS)


def test_names_under_any_shared_header_match_the_rows():
    tables = [
        table.assign(checkpoint=table.index).reset_index(drop=True) for table in (RATIOS, METRICS[::-1])
    ]
    np.testing.assert_allclose(read_runs(*tables)[1], METRICS)


@pytest.mark.filterwarnings("ignore::nbkit.DataWarning")
def test_a_name_may_repeat_in_one_table():
    table = RATIOS.join(METRICS.add_suffix(" loss")).set_axis(list("aabcde")).reset_index(names="Name")
    law = fit_law(table)
    figure = plot_agreement(law.losses, {"held out": law.held_out, "fitted": law.predict(law.weights)})
    figure.savefig(io.BytesIO())
    np.testing.assert_allclose(figure.axes[0].collections[0].get_offsets()[:, 1], METRICS.mean(axis=1))
