import itertools
import shutil

import numpy as np
import pytest

from nbkit import SAMPLES, PuzzleDataset, load_tasks
from nbkit.puzzles.drawing import MARKER
from nbkit.widgets import PuzzleInspector
from tests.puzzles.plain import random_task

PUZZLES = SAMPLES / "puzzles"
TASKS = load_tasks(PUZZLES / "training")


def tiles(inspector):
    return {column.title: [tile.tokens.tolist() for tile in column.tiles] for column in inspector._sheet()}


def test_search_filters_and_pages():
    inspector = PuzzleInspector(TASKS)
    inspector.page.value = 2
    inspector._gallery.buttons[3].click()
    assert inspector.index.value == 16 and inspector._heading.value.startswith(sorted(TASKS)[15])
    inspector.change.value = "smaller"
    assert inspector.matches == [f"crop-{n}" for n in range(1, 7)]
    inspector.change.value, inspector.size.value, inspector.colours.value = "any", (0, 9), (4, 4)
    inspector.demos.value, inspector.search.value = (3, 3), " R"
    grids = {name: [grid for pair in task.train + task.test for grid in pair] for name, task in TASKS.items()}
    expected = [
        name
        for name, each in grids.items()
        if "r" in name and len(each) == 8 and max(max(grid.shape) for grid in each) <= 9
        if len({colour for grid in each for colour in grid.flat}) == 4
    ]
    assert inspector.matches == expected != []
    inspector.search.value = "("
    for inspector.tabs.selected_index in range(4):
        assert inspector.matches == [] and inspector.error is None and inspector.figure()


@pytest.mark.parametrize("path", [PUZZLES, PUZZLES / "arrays"])
def test_a_variant_can_be_undone(path):
    inspector = PuzzleInspector(path, augment=9)
    written = tiles(inspector)
    inspector.variant.value = 1
    assert tiles(inspector) != written
    inspector.undo.value = True
    assert tiles(inspector) == written
    inspector.pair.value, inspector.compare.value = "demo 1", True
    before, after = TASKS["connect-1"].train[1]
    assert f"{(before != after).sum()} changed" in inspector._task_view.value


@pytest.mark.parametrize(
    "options",
    [{"global_batch_size": 16, "num_replicas": 2, "rank": 1}, {"split": "test", "test_set_mode": True}],
)
def test_the_models_view_is_the_loaders_batch(options):
    dataset = PuzzleDataset(PUZZLES, augment=2, **options)
    inspector = PuzzleInspector(dataset)
    inspector.tabs.selected_index = 1
    for step, batch in enumerate(itertools.islice([*dataset, *dataset], 1, 30), 1):
        inspector.row.value = row = len(batch.task_id) - 1
        inspector.step.value = step
        [test] = [column for column in inspector._sheet() if column.title == "test"]
        classes = batch.test_out[row].argmax(0).numpy()
        assert np.array_equal(test.tiles[3].tokens, np.where(classes < 10, classes + 2, 0))
        assert test.tiles[3].frame.cut(batch.content_mask[row]).sum() == batch.content_mask[row].sum()
        assert f"id {batch.task_id[row]}:" in inspector._heading.value


def test_padded_and_dropped_demos_are_marked_and_names_stay_text(tmp_path):
    rng = np.random.default_rng(0)
    name = r"<script>$\x$"
    inspector = PuzzleInspector({name: random_task(rng, demos=4), "few": random_task(rng, demos=2)})
    inspector.tabs.selected_index = 1
    assert list(tiles(inspector)) == ["demo 0", "demo 1", "demo 2", "test", "demo 3: dropped"]
    assert "<script>" not in inspector._heading.value + inspector._gallery.pictures[0].value
    for ending, start in [("png", b"\x89PNG"), ("svg", b"<?xml"), ("pdf", b"%PDF")]:
        inspector.save(tmp_path / f"view.{ending}")
        assert (tmp_path / f"view.{ending}").read_bytes().startswith(start)
    inspector.index.value = 2
    assert list(tiles(inspector)) == ["demo 0", "demo 1", "slot 2: padded", "test"]
    assert MARKER not in inspector._model_view.value
    inspector.sequence.value = True
    assert f'fill="{MARKER}"' in inspector._model_view.value


@pytest.mark.parametrize("name", ["sudoku", "maze", "training/crop-1.json"])
def test_every_tab_of_every_kind(name):
    inspector = PuzzleInspector(PUZZLES / name)
    for inspector.tabs.selected_index in range(4):
        inspector.change.value = "same"
        inspector.step.value += 1
        assert inspector.error is None and inspector.figure()


def test_it_says_where_the_loaders_roles_are_not_the_files():
    task = TASKS["fill-2"]
    inspector = PuzzleInspector({"a": task._replace(test=task.test[:1] * 3), "b": task}, held_out={"c": task})
    for inspector.index.value, said in [(1, "Of its 3 tests"), (3, "Its test is held out")]:
        assert said in inspector._heading.value
    inspector.split.value = "test"
    assert "held out" not in inspector._heading.value


def test_the_audit_draws_matches_side_by_side():
    inspector = PuzzleInspector(PUZZLES / "training", against={"<b>": TASKS["fill-2"]})
    inspector.tabs.selected_index = 3
    assert "fill-2 and &lt;b&gt; are the same task" in inspector._audit_view.value
    assert inspector._audit_view.value.count("<svg") == 12


def test_mistakes_show_in_the_panel(tmp_path):
    assert "no .json files" in PuzzleInspector(tmp_path)._messages.value
    shutil.copytree(PUZZLES / "sudoku", tmp_path / "sudoku")
    assert "holds folders of arrays" in PuzzleInspector(tmp_path)._messages.value
    inspector = PuzzleInspector({"pairs": random_task(np.random.default_rng(0))["train"]})
    inspector.split.value = "test"
    assert "has test pairs" in inspector._messages.value and inspector.split.value == "train"


def test_a_notebook_can_show_the_figure_of_a_task():
    assert PuzzleInspector().figure()._repr_png_().startswith(b"\x89PNG")
