import json

import numpy as np

from nbkit import load_tasks
from tests.notebooks.reader import message_of, run_notebook, text_of
from tests.puzzles.plain import write_json


def test_a_few_boards_of_sudoku(real_data, tmp_path):
    check = 'assert "Row 3 of batch 5.</b> A batch has 64 rows" in view._place.value'
    outputs = run_notebook("03", tmp_path, check, PUZZLES=real_data / "puzzle_arrays/sudoku")
    assert "'inputs': (64, 81)" in text_of(outputs)


def test_settings_reach_every_cell_and_training_gets_the_batch_on_show(real_data, tmp_path):
    tasks = real_data / "arc1/tasks"
    demos = json.loads((tasks / "training/007bbfb7.json").read_text())["train"]
    turned = [{role: np.rot90(grid).tolist() for role, grid in pair.items()} for pair in demos]
    check = """
assert len(inspector.matches) == total == 35 and "planted" not in dir() and dataset.pairs == "random"
audit._audit.browser.search.value = "copy"
assert audit._audit.sheet().blocks[-1].rows[1].label == "copy in second.json"
for row in (0, 1, 40, 63):
    view.step.value, view.row.value = 0, row
    assert f"id {batch.task_id[row]}:" in view._heading.value
"""
    settings = {
        "PUZZLES": tasks / "training",
        "AGAINST": write_json(tmp_path / "second.json", {"copy": turned}),
    }
    options = {"held_out": str(tasks / "evaluation"), "seed": 7, "device": "auto"}
    text = text_of(run_notebook("03", tmp_path, check, PAIRS="random", OPTIONS=options, **settings))
    trained = [
        len(task.train + task.test)
        for name, task in load_tasks(tasks / "training").items()
        if name != "40853293"
    ]
    trained += [len(task.train) for task in load_tasks(tasks / "evaluation").values()]
    assert f"with 3 slots: {sum(pairs - 1 > 3 for pairs in trained)} of 35" in text


def test_a_message_names_the_setting(tmp_path):
    assert "BATCH_SIZE must be a whole number" in message_of("03", tmp_path, BATCH_SIZE=0)
