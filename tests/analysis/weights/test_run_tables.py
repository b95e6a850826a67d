import numpy as np
import pandas as pd
import pytest

from nbkit import DataError, DataWarning, temperature
from tests.analysis.weights.made_up_runs import read_runs

WEIGHTS = pd.DataFrame({"web": [0.2, 0.5, 0.9, 0.6, 0.0], "code": [0.8, 0.5, 0.1, 0.4, 1.0]})
LOSSES = pd.DataFrame({"web_loss": [3.1, 2.9, 2.7, 2.8, 4.0], "code_loss": [1.1, 1.3, 1.9, 1.4, 1.0]})


def assert_clean(weights, losses, runs=slice(None)):
    assert (list(weights), list(losses)) == (list(WEIGHTS), list(LOSSES))
    np.testing.assert_allclose(weights, WEIGHTS.iloc[runs])
    np.testing.assert_allclose(losses, LOSSES.iloc[runs])


@pytest.mark.parametrize("read", [str, pd.read_csv, lambda path: pd.read_csv(path, index_col=0)])
@pytest.mark.parametrize("name", [None, "index", "Run ID", "attempt"])
def test_the_index_column_matches_rows_and_is_no_source(tmp_path, read, name):
    WEIGHTS.set_axis(range(1, 6)).to_csv(tmp_path / "w.csv", index_label=name)
    LOSSES.set_axis(range(1, 6)).iloc[[3, 0, 4, 2, 1]].to_csv(tmp_path / "l.csv", index_label=name)
    assert_clean(*read_runs(read(tmp_path / "w.csv"), read(tmp_path / "l.csv")))


def test_frames_match_by_label_where_they_can_and_else_by_position():
    assert_clean(*read_runs(WEIGHTS, LOSSES[::-1]))
    assert_clean(*read_runs(WEIGHTS[1:], LOSSES[1:].reset_index(drop=True)), slice(1, None))


def test_one_table_in_per_cent_with_names(tmp_path):
    runs = (WEIGHTS * 100).join(LOSSES).set_axis(list("abcde"))
    runs.to_csv(tmp_path / "runs.csv", index_label="model", sep=";", decimal=",")
    assert_clean(*read_runs(tmp_path / "runs.csv", None))


def test_runs_that_failed_or_have_no_partner_are_counted():
    with pytest.warns(DataWarning, match="1 run with no web_loss: 4"):
        assert_clean(*read_runs(WEIGHTS, LOSSES.replace(4.0, np.nan)), slice(4))
    with pytest.warns(DataWarning, match="1 run found only in weights: a"):
        named = [table.assign(run=list("abcde")) for table in (WEIGHTS, LOSSES)]
        assert_clean(*read_runs(named[0], named[1][1:]), slice(1, None))


def test_a_spreadsheets_summary_row_is_no_run(tmp_path):
    runs = WEIGHTS.join(LOSSES)
    runs.loc["Average"] = runs.mean()
    runs.to_csv(tmp_path / "runs.csv", index_label="run")
    assert_clean(*read_runs(tmp_path / "runs.csv", None))


def test_settings_beside_the_weights_are_left_out_but_a_fixed_source_stays():
    with pytest.warns(DataWarning, match="3 columns: seed, lr, Total"):
        assert_clean(*read_runs(WEIGHTS.assign(seed=1, lr=3e-4, Total=WEIGHTS.sum(axis=1)), LOSSES))
    weights, _ = read_runs((0.9 * WEIGHTS).assign(fixed=0.1), LOSSES)
    np.testing.assert_allclose(weights["fixed"], 0.1)


def test_counts_of_tokens_are_weights_if_the_budget_is_one():
    with pytest.warns(DataWarning, match="Left out 2 columns: seed, Runtime"):
        assert_clean(
            *read_runs((WEIGHTS * 2e9).assign(seed=[1, 7, 1, 7, 1], Runtime=[60, 75, 91, 60, 80]), LOSSES)
        )
    counts = WEIGHTS.mul([1e9, 2e9, 4e9, 1e9, 3e9], axis=0)
    with pytest.raises(DataError, match=r"web, code, no columns sum to.*`sources`"):
        read_runs(counts, LOSSES)
    assert_clean(*read_runs(counts, LOSSES, sources=["web", "code"]))


@pytest.mark.parametrize("whole", [1, 100, 2e9])
@pytest.mark.parametrize("digits", [3, 12])
@pytest.mark.parametrize(("runs", "sources"), [(6, 3), (40, 4), (60, 17)])
def test_only_the_columns_that_sum_to_a_whole_are_sources(tmp_path, runs, sources, digits, whole):
    rng = np.random.default_rng(runs)
    shares = rng.dirichlet(np.ones(sources), runs).round(digits)
    weights = pd.DataFrame(shares * whole).add_prefix("mix.s")
    others = {
        "Runtime": rng.integers(3000, 4000, runs),
        "optim.lr": rng.choice([3e-4, 1e-3], runs),
        "seed": rng.integers(0, 2, runs),
        "_step": 1000,
    }
    others |= {"accuracy": rng.uniform(0.2, 0.6, runs), "dropout": 0.1, "tokens/s": rng.normal(9e4, 99, runs)}
    table = weights.assign(**others, **{"eval/loss": rng.uniform(2, 3, runs)})
    table.sample(frac=1, axis=1, random_state=0).to_csv(tmp_path / "export.csv", index_label="Name")
    with pytest.warns(DataWarning, match=f"Left out {len(others)} columns") as said:
        read, _ = read_runs(tmp_path / "export.csv", None)
    assert all(name in str(said[0].message) for name in others)
    assert sorted(read) == sorted(weights)
    np.testing.assert_allclose(read[weights.columns], shares / shares.sum(axis=1, keepdims=True))


def test_small_rare_and_oddly_named_sources_stay():
    rng = np.random.default_rng(0)
    weights = pd.DataFrame(rng.dirichlet([3, 3, 3], 30), columns=["web", "code", "proof_steps"]).round(2)
    weights = weights.assign(tiny=rng.uniform(0, 1e-4, 30), rare=0.0, unused=0.0)
    weights.iloc[7] = [0.5, 0, 0, 0, 0.5, 0]
    read, _ = read_runs(weights, pd.DataFrame({"loss": rng.uniform(2, 3, 30)}))
    assert list(read) == list(weights)


@pytest.mark.parametrize("cell", ["about 14 billion", "TBD", "?"])
@pytest.mark.parametrize("line", [2, 3, 4])
def test_one_bad_cell_is_named_by_its_line(tmp_path, line, cell):
    cells = ["5000000", "6000000", "7000000"]
    cells[line - 2] = cell
    path = tmp_path / "table.csv"
    path.write_text("source,tokens\nweb,{}\ncode,{}\nmath,{}\n".format(*cells))
    with pytest.raises(DataError, match=f"row {line}, column 'tokens'"):
        temperature(path)
    path.write_text("run,loss\na,{}\nb,{}\nc,{}\n".format(*cells))
    with pytest.raises(DataError, match=f"row {line}, column 'loss'"):
        read_runs(WEIGHTS[:3], path)


@pytest.mark.parametrize(
    ("weights", "losses", "message"),
    [
        (WEIGHTS, LOSSES[:4], "5 rows of weights but 4"),
        (WEIGHTS - 0.1, LOSSES, "run 4 are negative"),
        (WEIGHTS, None, "named as a validation loss"),
        (WEIGHTS.assign(run=list("abcde")), LOSSES.assign(run=list("vwxyz")), "Name them alike"),
        (WEIGHTS.assign(run=list("abcde")), LOSSES.assign(run=list("aacde")), "More than one row is run a"),
    ],
)
def test_bad_runs(weights, losses, message):
    with pytest.raises(DataError, match=message):
        read_runs(weights, losses)


def test_a_fixed_source_is_told_from_settings_and_scores():
    table = (0.9 * WEIGHTS).assign(beta=0.95, books=0.1, dropout=0, quiz=[0.3, 0.1, 0.4, 0.1, 0.5])
    with pytest.warns(DataWarning, match="3 columns: beta, dropout, quiz"):
        assert list(read_runs(table.join(LOSSES))[0]) == ["web", "code", "books"]


def test_two_sets_of_weights_are_refused_until_one_is_chosen():
    table = WEIGHTS.join((WEIGHTS**2).div((WEIGHTS**2).sum(axis=1), axis=0).add_prefix("decay."))
    with pytest.raises(DataError, match=r"sum to a whole, and so do.*`sources`"):
        read_runs(table, LOSSES)
    assert_clean(*read_runs(table, LOSSES, sources=["web", "code"]))
