import json

import numpy as np
import pandas as pd
import pytest

from nbkit import DataError
from nbkit.analysis.run import find_spikes, first_step_of, read_losses

CURVE = {10: 3.125, 20: 2.5, 30: 2.25}
HISTORY = [
    *({"epoch": 0.1, "grad_norm": 1.0, "loss": loss, "step": step} for step, loss in CURVE.items()),
    {"eval_loss": 9.0, "step": 30},
    {"step": 30, "train_loss": 2.6},
]


def lines(header, row):
    return "\n".join([header, *(row.format(step=step, loss=loss) for step, loss in CURVE.items())]) + "\n"


FILES = {
    "trainer_state.json": json.dumps({"global_step": 30, "log_history": HISTORY}),
    "log.jsonl": "".join(json.dumps(row) + "\n" for row in HISTORY),
    "log.json": json.dumps(
        [{"iter": step, "train/loss": loss, "val/loss": 9} for step, loss in CURVE.items()]
    ),
    "wandb.csv": lines(
        '"train/global_step","test-1 - _step","test-1 - train/loss","test-1 - train/loss__MIN"',
        '"{step}","7","{loss}","0"',
    ),
    "tensorboard.csv": lines("Wall time,Step,Value", "1.7e9,{step},{loss}"),
    "lightning.csv": lines(
        "epoch,step,train_loss_epoch,train_loss_step,val_loss", "0,{step},,{loss},\n0,{step},8,,9"
    ),
    "excel.csv": "\ufeff" + lines(" Step ;Loss", "{step};{loss}").replace(".", ",").replace("\n", "\r\n"),
    "mlflow.csv": lines("metric,step,value", "loss,{step},{loss}\nlr,{step},0.1\neval_loss,{step},9"),
    "resumed.csv": lines("step,loss\n10,8\n20,8", "{step},{loss}"),
}


@pytest.mark.parametrize("name", FILES)
def test_each_trainers_file_gives_the_same_curve(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name].encode())
    assert read_losses(tmp_path / name).to_dict() == CURVE


def test_a_checkpoint_and_tables_in_memory_do_too(tmp_path):
    (tmp_path / "trainer_state.json").write_text(FILES["trainer_state.json"])
    columns = {"step": list(CURVE), "loss": list(CURVE.values())}
    by_index = pd.DataFrame(columns).set_index("step")
    for losses in (tmp_path, HISTORY, pd.DataFrame(HISTORY), CURVE, pd.Series(CURVE), columns, by_index):
        assert read_losses(losses).to_dict() == CURVE
    assert read_losses([3.0, 2.0]).to_dict() == {0: 3, 1: 2}


def test_a_runs_folder_stands_for_its_last_log(tmp_path):
    with pytest.raises(DataError, match="Give the log's own path"):
        read_losses(tmp_path)
    (tmp_path / "metrics.csv").write_text(FILES["lightning.csv"])
    assert read_losses(tmp_path).to_dict() == CURVE
    (tmp_path / "metrics.csv").unlink()
    for step in (5, 30):
        (tmp_path / f"checkpoint-{step}").mkdir()
        log = json.dumps({"log_history": HISTORY[:1] if step == 5 else HISTORY})
        (tmp_path / f"checkpoint-{step}/trainer_state.json").write_text(log)
    assert read_losses(tmp_path).to_dict() == CURVE


def test_the_rows_of_a_table_are_not_taken_for_its_steps():
    with pytest.raises(DataError, match="no column is called step"):
        read_losses(pd.DataFrame({"update": [10, 20], "loss": [3, 2]}))


def test_a_loss_that_blew_up_is_a_spike(tmp_path):
    (tmp_path / "a.csv").write_text("step,loss\n1,3\n2,\n3,NaN\n4,nan\n")
    (tmp_path / "a.jsonl").write_text('{"step": 1, "loss": 3}\n{"step": 2}\n{"step": 3, "loss": NaN}\n')
    for name in ("a.csv", "a.jsonl"):
        assert find_spikes(read_losses(tmp_path / name)) == [3]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("step,a - loss,b - loss\n1,2,3\n", "`column`: 'a - loss', 'b - loss'"),
        ("step,val_loss\n1,2\n", "`column`: 'val_loss'"),
        ("epoch,loss\n1,2\n", "no column is called step"),
        ("step,loss\n0.5,2\n", "a whole step"),
        ("step,loss\n1,high\n", "column 'loss': 'high'"),
        ("step,loss\n1,\n", "has no values"),
        ("step,loss\n", "no loss has been logged"),
    ],
)
def test_a_table_that_leaves_a_doubt_is_refused(tmp_path, text, problem):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(DataError, match=rf"a\.csv.*{problem}"):
        read_losses(tmp_path / "a.csv")


def test_a_comma_is_a_steps_thousands_and_a_losses_decimals(tmp_path):
    (tmp_path / "a.csv").write_text('step,loss\n"1,000","2,125"\n')
    assert read_losses(tmp_path / "a.csv").to_dict() == {1000: 2.125}


def test_a_column_can_be_chosen():
    table = pd.DataFrame({"step": [1], "a - loss": [2], "b - loss": [3]})
    assert read_losses(table, "b - loss").tolist() == [3]
    with pytest.raises(DataError, match="did you mean 'b - loss'"):
        read_losses(table, "b loss")


@pytest.mark.parametrize(
    ("steps", "first"),
    [([0, 1, 2], 0), ([0, 10], 0), ([49, 99], 0), ([1, 2], 1), ([1, 10, 20], 1), ([500], 1), ([10, 20], 1)],
)
def test_the_first_step_is_read_off_the_curve(steps, first):
    assert first_step_of(pd.Index(steps)) == first


@pytest.mark.parametrize("steps", [[4, 5, 6], [510, 520]])
def test_a_resumed_runs_curve_does_not_show_its_first_step(steps):
    with pytest.raises(DataError, match="first_step=1"):
        first_step_of(pd.Index(steps))


@pytest.mark.parametrize("noise", [0, 0.01, 0.1])
def test_jumps_dips_and_a_divergence_are_marked_and_a_healthy_curve_is_not(noise):
    steps = np.arange(1, 5001)
    healthy = pd.Series(2 + 9 / steps**0.4 + np.random.default_rng(0).normal(0, noise, steps.size), steps)
    assert find_spikes(healthy) == find_spikes(healthy.round(2)) == []
    spoilt = healthy.copy()
    spoilt.loc[700] += 1.2
    spoilt.loc[1500:1503] += 2
    spoilt.loc[2500] -= 1.2
    spoilt.loc[4000:] += 3
    assert find_spikes(spoilt) == [700, 1500, 2500, 4000]
