import subprocess
import sys
from pathlib import Path

import pytest
import torch

from nbkit import SAMPLES, score
from tests.notebooks.reader import run_notebook

SCRIPT = Path(__file__).parents[1] / "examples/train_puzzles.py"


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_killed_run_resumes_to_the_same_weights_and_solves_held_out_tasks(tmp_path):
    def command(name):
        return [sys.executable, SCRIPT, tmp_path / name, "--steps=700"]

    with subprocess.Popen(command("broken"), stdout=subprocess.PIPE, text=True) as job:
        try:
            assert job.stdout.readline().startswith("step 100: loss")
        finally:
            job.kill()
    assert not (tmp_path / "broken/submission.json").exists()
    assert subprocess.check_output(command("broken"), text=True).startswith("resuming after step")
    subprocess.check_output(command("unbroken"))
    resumed, unbroken = (torch.load(tmp_path / name / "checkpoint.pt") for name in ("broken", "unbroken"))
    torch.testing.assert_close(resumed["model"], unbroken["model"], rtol=0, atol=0)

    puzzles, submission = SAMPLES / "puzzles", tmp_path / "broken/submission.json"
    solved = score(submission, puzzles).solved
    assert solved >= 3 / 22
    check = f"assert viewer.scores['run'].solved == {solved}"
    run_notebook("07", tmp_path, check, PUZZLES=puzzles, SUBMISSION=submission)
