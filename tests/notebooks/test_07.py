import json

import numpy as np
import torch

from nbkit import SAMPLES, load_tasks
from tests.notebooks.reader import run_notebook, text_of
from tests.puzzles.plain import write_json

NO_TOY = "assert 'toy solver' not in viewer._summary()\n"


class Code(str):
    """A setting that is written into the cell as it is."""

    def __repr__(self):
        return str(self)


def test_a_submission_comes_first_and_by_name(real_data, tmp_path):
    puzzles = real_data / "arc1/tasks/evaluation"
    tasks = load_tasks(puzzles)
    for name, tests in {"mine/submission.json": slice(1), "theirs/submission.json": slice(None)}.items():
        answers = {
            id: [{"attempt_1": pair.output.tolist()} for pair in task.test[tests]]
            for id, task in tasks.items()
        }
        write_json(tmp_path / name, answers)
    single = sum(len(task.test) == 1 for task in tasks.values()) / len(tasks)
    check = NO_TOY + f"assert [each.solved for each in viewer.scores.values()] == [{single}, 1] != [1, 1]\n"
    check += "assert '<b>mine</b>' in viewer._summary() and '<b>theirs</b>' in viewer._summary()"
    run_notebook(
        "07",
        tmp_path,
        check,
        PUZZLES=puzzles,
        SUBMISSION="mine/submission.json",
        BASELINE="theirs/submission.json",
    )


def test_trms_saved_predictions_over_its_arrays(real_data, tmp_path):
    puzzles = real_data / "puzzle_arrays/trm"
    inputs, labels, ids, starts = (
        np.load(puzzles / f"test/all__{name}.npy").astype(np.int64)
        for name in ("inputs", "labels", "puzzle_identifiers", "puzzle_indices")
    )
    saved = {"inputs": inputs, "preds": labels, "puzzle_identifiers": ids.repeat(np.diff(starts))}
    for rank in range(2):
        own = {name: torch.tensor(rows[rank::2]) for name, rows in saved.items()}
        torch.save(own, tmp_path / f"step_9_all_preds.{rank}")
    check = NO_TOY + "assert list(viewer.votes.table().answer_votes) == [4] * 14"
    run_notebook("07", tmp_path, check, PUZZLES=puzzles, SUBMISSION="step_9_all_preds.*")


def test_a_sequence_model_on_tasks_with_no_answers(tmp_path):
    task = json.loads(min((SAMPLES / "puzzles/evaluation").iterdir()).read_text())
    task["test"] = [{"input": pair["input"]} for pair in task["test"]]
    (tmp_path / "my_challenges.json").write_text(json.dumps({"secret": task}))
    check = (
        NO_TOY + "assert viewer.votes.ranked['secret', 0][0][0].tolist() == " + str(task["test"][0]["input"])
    )
    check += "\nassert viewer.votes.table().answer_votes.isna().all()"
    model = {"PREDICT": Code("lambda batch: batch['inputs']"), "OUTPUT_MODE": "sequence"}
    text = text_of(run_notebook("07", tmp_path, check, PUZZLES="my_challenges.json", **model))
    assert "answer unknown" in text and "no votes" not in text


def test_arc_prizes_folder_beside_the_toy_solver_with_the_loaders_options(real_data, tmp_path):
    tasks = real_data / "arc1/tasks"
    (tmp_path / "answers").mkdir()
    for name, task in load_tasks(tasks / "evaluation").items():
        answers = [{"attempt_1": {"answer": pair.output.tolist()}} for pair in task.test]
        (tmp_path / f"answers/{name}.json").write_text(json.dumps(answers))
    options = {"held_out": str(tasks / "evaluation"), "drop_leaks": True, "device": "auto"}
    check = """
assert viewer.scores["baseline"].solved == 1 and list(viewer.votes.table().votes) == [2] * 14
"""
    run_notebook(
        "07", tmp_path, check, PUZZLES=tasks / "training", BASELINE="answers", AUGMENT=1, OPTIONS=options
    )
