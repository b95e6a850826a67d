import numpy as np
import pandas as pd
import pytest

from nbkit import DataError, DataWarning
from nbkit.mixture.tables import read_runs, read_sizes

WEIGHTS = pd.DataFrame({"web": [0.2, 0.5, 0.9, 0.6, 0.0], "code": [0.8, 0.5, 0.1, 0.4, 1.0]})
LOSSES = pd.DataFrame({"web_loss": [3.1, 2.9, 2.7, 2.8, 4.0], "code_loss": [1.1, 1.3, 1.9, 1.4, 1.0]})


@pytest.mark.parametrize(
    "text",
    [
        "source,tokens\nweb,1.4T\ncode,300B\n",
        "web,1.4T\ncode,300B\n",
        "Sizes\n TOKENS ;Size (GB); Dataset \n1,4T;5000;web\n300B;900;code\n",
        "notes,Source,Tokens (billions)\nold,web,1400\nnew,code,300\n",
        "source,tokens (T)\nweb,1.4\ncode,0.3\nTotal,1.7\n",
        "source,tokens\nTOTAL,1.7T\nweb,1.4T\ncode,300B\n",
        'name,token_count\nweb,"1,400,000,000,000"\ncode,3e11\n',
    ],
)
def test_size_tables(tmp_path, text):
    (tmp_path / "sizes.csv").write_text(text)
    assert read_sizes(tmp_path / "sizes.csv") == {"web": 14 * 10**11, "code": 3 * 10**11}


def test_a_total_under_another_name_is_pointed_out(tmp_path):
    (tmp_path / "sizes.csv").write_text("source,tokens\nweb,7B\ncode,2B\nmath,1B\nGesamt,10B\n")
    with pytest.warns(DataWarning, match="line 5: 'Gesamt' is the sum of the other rows"):
        assert len(read_sizes(tmp_path / "sizes.csv")) == 4


def test_sizes_in_memory():
    series = pd.Series({"web": "2K", "code": 5})
    for sizes in (dict(series), series, series.to_frame("tokens"), series.rename("size").reset_index()):
        assert read_sizes(sizes) == {"web": 2000, "code": 5}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("source,tokens\nweb,1.4\n", "line 2: expected a name and a whole number"),
        ("source,tokens\nweb,5\ncode,\n", "line 3: expected a name and a whole number"),
        ("source,tokens\nweb,-5\n", "line 2: expected a name and a whole number"),
        ("source;tokens\nweb;12.000\n", "thousands or decimals"),
        ("source,tokens\nweb,5\nweb,6\n", "'web' appears more than once"),
        ("source,train tokens,val tokens\nweb,5,6\n", "one named `tokens`"),
        ("source,size (GB)\nweb,5\n", "one named `tokens`"),
        ("source,tokens\nweb,0\n", "no source has any tokens"),
    ],
)
def test_bad_size_tables(tmp_path, text, message):
    (tmp_path / "sizes.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        read_sizes(tmp_path / "sizes.csv")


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
    assert_clean(*read_runs(WEIGHTS[2:], LOSSES[2:].reset_index(drop=True)), slice(2, None))


def test_one_table_in_per_cent_with_names(tmp_path):
    runs = (WEIGHTS * 100).join(LOSSES).set_axis(list("abcde"))
    runs.to_csv(tmp_path / "runs.csv", index_label="model", sep=";", decimal=",")
    assert_clean(*read_runs(tmp_path / "runs.csv", None))


def test_runs_that_failed_or_have_no_partner_are_counted():
    with pytest.warns(DataWarning, match="1 run.* empty loss: 4"):
        assert_clean(*read_runs(WEIGHTS, LOSSES.replace(4.0, np.nan)), slice(4))
    with pytest.warns(DataWarning, match="1 run.* only weights or only losses: a"):
        named = [table.assign(run=list("abcde")) for table in (WEIGHTS, LOSSES)]
        assert_clean(*read_runs(named[0], named[1][1:]), slice(1, None))


def test_a_spreadsheets_summary_row_is_no_run(tmp_path):
    runs = WEIGHTS.join(LOSSES)
    runs.loc["Average"] = runs.mean()
    runs.to_csv(tmp_path / "runs.csv", index_label="run")
    with pytest.warns(DataWarning, match="line 7: left out the row 'Average'"):
        assert_clean(*read_runs(tmp_path / "runs.csv", None))


def test_settings_beside_the_weights_are_left_out_but_a_fixed_source_stays():
    with pytest.warns(DataWarning, match="never change: seed, lr, Total"):
        assert_clean(*read_runs(WEIGHTS.assign(seed=1, lr=3e-4, Total=WEIGHTS.sum(axis=1)), LOSSES))
    weights, _ = read_runs((0.9 * WEIGHTS).assign(fixed=0.1), LOSSES)
    np.testing.assert_allclose(weights["fixed"], 0.1)


def test_a_column_that_is_no_weight_is_noticed():
    with pytest.warns(DataWarning, match="Check that every column is a source: web, code, seed"):
        read_runs(WEIGHTS.assign(seed=[1, 7, 1, 7, 1]), LOSSES)


@pytest.mark.parametrize(
    ("weights", "losses", "message"),
    [
        (WEIGHTS, LOSSES[:4], "5 rows of weights but 4"),
        (WEIGHTS - 0.1, LOSSES, "run 4 are negative"),
        (WEIGHTS, None, "`loss` in their names"),
        (WEIGHTS.assign(run=list("abcde")), LOSSES.assign(run=list("vwxyz")), "Name them alike"),
        (WEIGHTS.assign(run=list("abcde")), LOSSES.assign(run=list("aacde")), "More than one row is run a"),
    ],
)
def test_bad_runs(weights, losses, message):
    with pytest.raises(DataError, match=message):
        read_runs(weights, losses)
