import json

import pytest

from nbkit import SAMPLES, PuzzleDataset, score
from nbkit.widgets import PredictionViewer
from tests.puzzles.plain import write_json

PAIR = {"input": [[1, 1, 1]], "output": [[2, 2, 2]]}
TASKS = {name: {"train": [PAIR], "test": [PAIR]} for name in ("<i>", "far", "near", "right", "shape")}


def submission(**grids):
    return {name: [{"attempt_1": [[0]], "attempt_2": grid}] for name, grid in grids.items()}


RUN = submission(far=[[0, 0, 2]], near=[[2, 0, 2]], right=[[2, 2, 2]], shape=[[2, 2]])


def names(viewer):
    return [name for name, _ in viewer.matches]


def test_near_misses_come_first_and_two_runs_compare(tmp_path):
    baseline = write_json(tmp_path / "old.json", submission(far=[[2, 2, 2]], shape=[[2, 2, 2]]))
    viewer = PredictionViewer(RUN, TASKS, baseline=baseline)
    assert viewer.scores == {"run": pytest.approx((0.2,) * 3), "baseline": pytest.approx((0.4,) * 3)}
    assert names(viewer) == ["near", "far", "<i>", "shape", "right"]
    assert str(viewer._view._scene).count("<circle") == 1
    assert viewer._gallery._scene["blocks"][0]["rows"][0]["tiles"][1]["tokens"] == [4, 2, 4]  # attempt 2
    viewer._gallery.chosen = 3
    assert "&lt;i&gt;, test 0: no attempt was made" in viewer._heading.value
    assert (
        "1 of 5 tests are missing" in viewer._summary()
        and "Kaggle" in viewer._summary().split("Per output")[0]
    )
    viewer.index.value += 1
    assert "shape, test 0: no attempt has the right shape" in viewer._heading.value
    for viewer.only.value, expected in [("gained", ["right"]), ("lost", ["far", "shape"])]:
        assert names(viewer) == expected
    viewer.search.value = "nothing"
    assert viewer.matches == [] and viewer.error is None and viewer.figure()


def test_runs_are_named_by_their_files_or_as_asked(tmp_path):
    (tmp_path / "old").mkdir()
    new, old = write_json(tmp_path / "run.json", RUN), write_json(tmp_path / "old/run.json", RUN)
    assert "<b>run.json</b>" in PredictionViewer(new, TASKS)._summary()
    assert "<b>old</b>" in PredictionViewer(new, TASKS, baseline=old)._summary()
    viewer = PredictionViewer(new, TASKS, baseline=old, names=("<mine>", "other"))
    assert "&lt;mine&gt;" in viewer._summary() and list(viewer.scores) == ["run", "baseline"]
    assert viewer._sheet().blocks[0].tiles[-1].caption.endswith("other")
    assert "names is one for the run" in str(PredictionViewer(new, TASKS, names="mine").error)


def test_token_predictions_are_voted_and_written(tmp_path):
    arrays = SAMPLES / "puzzles/arrays"
    dataset = PuzzleDataset(arrays, "test", test_set_mode=True, output_mode="sequence")
    copies = [{"predictions": batch["inputs"], **batch} for batch in dataset]
    viewer = PredictionViewer(
        [{"predictions": batch["labels"], **batch} for batch in dataset], arrays, baseline=copies
    )
    assert viewer.scores == {"run": (1, 1, 1), "baseline": (0, 0, 0)}
    assert "came #1, with 2 of 2 votes" in viewer._heading.value
    viewer.write_submission(tmp_path / "submission.json")
    assert score(tmp_path / "submission.json", SAMPLES / "puzzles/evaluation") == (1, 1, 1)


def test_tasks_with_no_answers_can_still_be_seen_and_submitted(tmp_path):
    viewer = PredictionViewer(submission(a=[[5]]), {"a": {"train": [PAIR], "test": [{"input": [[1]]}]}})
    assert viewer.error is None and viewer.scores == {} and viewer.figure()
    assert "answer unknown" in viewer._heading.value and "answer unknown" in viewer._summary()
    viewer.write_submission(tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text()) == submission(a=[[5]])


def test_replacing_a_file_takes_another_button(tmp_path):
    mine = write_json(tmp_path / "mine.json", {"precious": []})
    viewer = PredictionViewer(RUN, TASKS)
    saver = viewer._body.children[-1]
    saver.path.value = str(mine)
    for _ in range(2):
        saver.button.click()
    assert "precious" in mine.read_text()
    saver.replace.click()
    assert json.loads(mine.read_text()).keys() == TASKS.keys()


def test_mistakes_show_in_the_panel(tmp_path):
    assert "cannot be read" in PredictionViewer(tmp_path / "none.json", TASKS)._section.messages.value
    assert "no argument 'dropleaks'" in str(PredictionViewer(RUN, TASKS, dropleaks=True).error)
    assert "pass the tasks" in PredictionViewer(RUN)._section.messages.value
    assert "Only ARC tasks are" in str(
        PredictionViewer(lambda batch: batch, SAMPLES / "puzzles/sudoku").error
    )


def test_a_model_is_compared_with_itself_unvoted():
    viewer = PredictionViewer(lambda batch: batch.test_out, SAMPLES / "puzzles/arrays", augment=7)
    assert viewer.scores == {"run": (1, 1, 1), "baseline": (1, 1, 1)} and "no voting" in viewer._summary()
    assert viewer.answer_places().tests.to_dict() == {"first": len(viewer.matches)}


def test_a_viewer_that_could_not_open_has_no_scores():
    viewer = PredictionViewer({})
    assert viewer.scores == {} and viewer.votes is None
