from nbkit import SAMPLES
from tests.notebooks.reader import message_of, run_notebook


def test_a_readers_own_run_opens_on_its_spike(tmp_path):
    rows = "".join(f"{step},{9 if step == 30 else 3}\n" for step in range(1, 60))
    (tmp_path / "run.csv").write_text("Step,my-run - train/loss\n" + rows)
    options = {"T": 32, "B": 2, "data_dir": str(SAMPLES)}
    check = "assert viewer.step.value == 30 and set(viewer.rows['batch']) == {58, 59}"
    run_notebook("09", tmp_path, check, LOSSES="run.csv", MIXTURE="stable", OPTIONS=options, ACCUMULATION=2)


def test_a_curve_with_no_mixture_is_one_message(tmp_path):
    assert "MIXTURE" in message_of("09", tmp_path, LOSSES="run.csv")
