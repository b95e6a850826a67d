import json

import numpy as np
import pytest
import torch

from nbkit import SAMPLES, DataError, DataWarning, PuzzleDataset, load_tasks, score, vote
from tests.puzzles import plain

PUZZLES = SAMPLES / "puzzles"
ONE, TWO = {"input": [[1]], "output": [[1, 1]]}, {"input": [[2, 0]], "output": [[2], [3]]}
TASKS = {"a": {"train": [ONE], "test": [ONE, TWO]}, "b": {"train": [ONE], "test": [TWO]}}


def attempts(first, second=None):
    return {"attempt_1": first, "attempt_2": second or [[9]]}


RIGHT = {"a": [attempts([[1, 1]]), attempts([[9]], [[2], [3]])], "b": [attempts(np.array([[2], [3]]))]}


@pytest.mark.parametrize(
    ("submission", "expected"),
    [
        (RIGHT | {"a": [attempts([[1, 1]]), attempts([[2], [4]])]}, (0.75, 2 / 3, 0.5)),
        (RIGHT | {"a": [attempts([[1, 1, 1]]), attempts([[2, 3]])]}, (0.5, 1 / 3, 0.5)),
        (RIGHT | {"a": [attempts([[1]])]}, (0.5, 1 / 3, 0.5)),
        ({"a": RIGHT["a"]}, (0.5, 2 / 3, 0.5)),
        ({"b": [attempts([[9]]) | {"attempt_3": [[2], [3]]}]}, (0, 0, 0)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*tests are missing")
def test_the_three_totals_each_on_their_own(submission, expected):
    assert score(RIGHT, TASKS) == (1, 1, 1)
    result = score(submission, TASKS)
    assert (result.per_task, result.per_output, result.solved) == pytest.approx(expected)


def test_what_cannot_be_scored_is_said():
    with pytest.warns(DataWarning, match="1 attempt is not a grid"):
        assert score(RIGHT | {"b": [attempts([[2], []])]}, TASKS).solved == 0.5
    with pytest.warns(DataWarning, match="2 entries: c, b test 1"):
        assert score(RIGHT | {"b": RIGHT["b"] * 2, "c": []}, TASKS).solved == 1
    with pytest.warns(DataWarning, match="2 of 3 tests are missing.*: a test 1, b test 0"):
        partial = score({"a": RIGHT["a"][:1]}, TASKS)
    assert partial.per_task == 0.25 and str(partial).endswith("2 of 3 tests are missing, and count as wrong.")
    assert str(score(RIGHT, TASKS)) == "Score(per_task=1.0, per_output=1.0, solved=1.0)"
    with pytest.raises(DataError, match="task b: this is not a list of attempts"):
        score({"b": [[[2], [3]]]}, TASKS)
    with pytest.raises(DataError, match="the keys are attempt1"):
        score({"b": [{"attempt1": [[2]]}]}, TASKS)
    with pytest.raises(DataError, match="no test outputs"):
        score({"a": [attempts([[1]])]}, {"a": {"train": [ONE], "test": [{"input": [[1]]}]}})


def test_a_folder_with_both_sets_is_scored_on_its_evaluation_tasks():
    tasks = load_tasks(PUZZLES / "evaluation")
    submission = {name: [{"attempt_1": pair.output} for pair in task.test] for name, task in tasks.items()}
    assert score(submission, PUZZLES) == (1, 1, 1)


@pytest.mark.filterwarnings("ignore:.*19 of 419 tests are missing")
def test_only_first_tests_right_on_arc_agi_1(real_data):
    path = real_data / "arc1/kaggle/arc-agi_evaluation_challenges.json"
    submission = {name: [{"attempt_1": task.test[0].output}] for name, task in load_tasks(path).items()}
    assert score(submission, path) == pytest.approx((0.97625, 400 / 419, 0.9525))


def labels_as_predictions(dataset):
    return ({"predictions": batch["labels"], **batch} for batch in dataset)


def test_a_perfect_model_in_each_form_scores_1_and_writes_a_valid_submission(tmp_path):
    options = {"split": "test", "test_set_mode": True, "augment": 3}
    grids, tokens = (
        PuzzleDataset(PUZZLES, **options),
        PuzzleDataset(PUZZLES, output_mode="sequence", **options),
    )
    logits = (
        {
            "inputs": b["inputs"],
            "logits": torch.eye(12).bfloat16()[b["labels"]],
            "puzzle_identifiers": b["puzzle_id"],
        }
        for b in tokens
    )
    one_hot = ({"inputs": b.test_in, "predictions": b.test_out, "puzzle_id": b.task_id} for b in grids)
    for predictions in (labels_as_predictions(tokens), logits, one_hot):
        votes = vote(predictions, grids)
        assert set(votes.table().answer_votes) == {4}
        votes.save(tmp_path / "submission.json")
        assert score(tmp_path / "submission.json", PUZZLES / "evaluation") == (1, 1, 1)
    written = json.loads((tmp_path / "submission.json").read_text())
    assert {tuple(test) for tests in written.values() for test in tests} == {("attempt_1", "attempt_2")}


def test_votes_ties_shifts_and_strays():
    dataset = PuzzleDataset(TASKS, "test", test_set_mode=True, augment=9)
    guesses = [[[7, 8]], [[5]], [[7, 8]], [[2], [3]], [[6]]]
    ids = [2, 4, 6, 8, 10]  # variants of "b"
    drawn = [(dataset.variant(each), grid) for each, grid in zip(ids, guesses, strict=True)]
    batch = {
        "inputs": [plain.encode(variant.apply(TWO["input"]), 4, 2) for variant, _ in drawn]
        + [plain.encode([[4]])] * 2,
        "preds": [plain.encode(variant.apply(grid), 4, 2) for variant, grid in drawn]
        + [plain.encode([[4]])] * 2,
        "puzzle_id": [*ids, 0, 2],
        "q_halt_logits": [0, -1, 0, 1, 3, 0, 0],
    }
    with pytest.warns(DataWarning, match="1 of 6 predictions answer no"), pytest.warns(match="6 of the 30"):
        votes = vote(batch, dataset)
    ranked = [(grid.tolist(), count) for grid, count in votes.ranked["b", 0]]
    assert ranked == [([[7, 8]], 2), ([[6]], 1), ([[2], [3]], 1), ([[5]], 1)]
    assert votes.table().values.tolist()[-1] == ["b", 0, 5, 2, 1, 3]
    with pytest.warns(DataWarning, match="2 test.* no prediction"):
        assert votes.submission()["b"] == [attempts([[7, 8]], [[6]])]
    with pytest.raises(DataError, match="must be a mapping with inputs"):
        vote({"preds": batch["preds"]}, dataset)


@pytest.mark.parametrize("layout", ["trm", "hrm"])
def test_real_arrays_vote_for_their_source_answers(real_data, layout):
    folder = real_data / "puzzle_arrays" / layout
    votes = vote(
        labels_as_predictions(PuzzleDataset(folder, "test", test_set_mode=True, output_mode="sequence")),
        folder,
    )
    assert list(votes.table().answer_votes) == [4] * 14
    assert score(votes.submission(), real_data / "arc1/tasks/evaluation") == (1, 1, 1)
