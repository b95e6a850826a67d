import json

import numpy as np

from tests.notebooks.reader import message_of, run_notebook, text_of
from tests.puzzles.plain import write_json


def test_hundreds_of_matches_with_a_second_set(real_data, tmp_path):
    evaluation = real_data / "arc1/kaggle/arc-agi_evaluation_challenges.json"
    tasks = list(json.loads(evaluation.read_text()).values())

    def turned(pair):
        return {role: np.rot90(grid).tolist() for role, grid in pair.items()}

    copies = {
        f"copy-{at}": {"train": list(map(turned, task["train"]))} for at, task in enumerate(tasks[:300])
    }
    check = """
assert len(inspector.matches) == 400 and "planted" not in dir()
assert "300 matches between sets" in audit._audit.summary.value
assert audit._audit.browser.page.max == 75
audit._audit.browser.search.value = "copy-299"
assert audit._audit.sheet().blocks[-1].rows[1].label == "copy-299 in second.json"
"""
    second = write_json(tmp_path / "second.json", copies)
    text = text_of(run_notebook("03", tmp_path, check, PUZZLES=evaluation, AGAINST=second))
    losing = sum(len(task["train"]) + len(task["test"]) - 1 > 3 for task in tasks)
    assert f"with 3 slots: {losing} of 400" in text


def test_random_pairs_from_trms_arrays(real_data, tmp_path):
    check = """
titles = [block.title for block in view._sheet().blocks]
assert titles[0].startswith("demo 0: pair") and titles[3].startswith("test: pair")
assert dataset.pairs == "random"
"""
    run_notebook("03", tmp_path, check, PUZZLES=real_data / "puzzle_arrays/trm", PAIRS="random")


def test_a_few_boards_of_sudoku(real_data, tmp_path):
    check = 'assert "Row 3 of batch 5.</b> A batch has 64 rows" in view._place.value'
    outputs = run_notebook("03", tmp_path, check, PUZZLES=real_data / "puzzle_arrays/sudoku")
    assert "'inputs': (64, 81)" in text_of(outputs)


def test_options_reach_every_cell_and_training_gets_the_batch_on_show(real_data, tmp_path):
    tasks = real_data / "arc1/tasks"
    options = {"held_out": str(tasks / "evaluation"), "seed": 7, "device": "auto"}
    check = """
assert len(inspector.matches) == total == 35
for row, identifier in enumerate(batch.task_id.tolist()):
    view.step.value, view.row.value = 0, row
    assert f"id {identifier}:" in view._heading.value
"""
    run_notebook("03", tmp_path, check, PUZZLES=tasks / "training", OPTIONS=options)


def test_a_message_names_the_setting(tmp_path):
    assert "BATCH_SIZE must be a whole number" in message_of("03", tmp_path, BATCH_SIZE=0)
