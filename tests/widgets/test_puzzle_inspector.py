import itertools
import shutil

import numpy as np
import pytest

from nbkit import SAMPLES, Pair, PuzzleDataset, Task, Variant, load_tasks
from nbkit.plots.grids import MARKER, key_of
from nbkit.widgets import PuzzleInspector
from tests.puzzles.plain import random_task

PUZZLES = SAMPLES / "puzzles"
TASKS = load_tasks(PUZZLES / "training")


def tiles(inspector):
    return {
        block.title: [tile.tokens.tolist() for tile in block.tiles] for block in inspector._sheet().blocks
    }


def disguised(task, symmetry):
    variant = Variant("", symmetry, (0, 2, 3, 4, 5, 6, 7, 8, 9, 1))
    return Task(*([Pair(*map(variant.apply, pair)) for pair in pairs] for pairs in task))


def corresponding(tile, other):
    """The tokens of `other` at the cells that hovering over each of `tile`'s would mark."""
    token_at = dict(zip(other.places.flat, other.tokens.flat, strict=True))
    return np.vectorize(token_at.get)(tile.places)


def test_search_filters_and_pages():
    inspector = PuzzleInspector(TASKS)
    inspector.page.value = 2
    inspector._gallery.chosen = 16
    assert inspector.index.value == 16 and inspector._heading.value.startswith(sorted(TASKS)[15])
    inspector._view.steps -= 4
    assert (inspector.page.value, inspector.index.value, inspector._gallery.chosen) == (1, 12, 12)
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
    assert f"{(before != after).sum()} changed" in str(inspector._view._scene)


@pytest.mark.parametrize(
    "options",
    [{"global_batch_size": 16, "num_replicas": 2, "rank": 1}, {"split": "test", "test_set_mode": True}],
)
def test_the_models_view_is_the_loaders_batch(options):
    dataset = PuzzleDataset(PUZZLES, augment=2, **options)
    inspector = PuzzleInspector(dataset)
    inspector.tabs.selected_index = 1
    batches = [*dataset, *dataset]
    for step in np.linspace(1, len(batches) - 1, 6, dtype=int).tolist():
        batch = batches[step]
        inspector.row.value = row = len(batch.task_id) - 1
        inspector.step.value = step
        [test] = [block for block in inspector._sheet().blocks if block.title == "test"]
        classes = batch.test_out[row].argmax(0).numpy()
        assert np.array_equal(test.tiles[3].tokens, np.where(classes < 10, classes + 2, 0))
        assert test.tiles[3].frame.cut(batch.content_mask[row]).sum() == batch.content_mask[row].sum()
        assert f"id {batch.task_id[row]}:" in inspector._heading.value


@pytest.mark.parametrize(("path", "augment"), [(PUZZLES, 2), (PUZZLES / "arrays", 0)])
def test_the_models_view_has_the_pairs_that_the_loader_draws(path, augment):
    options = {"global_batch_size": 32, "rank": 1, "num_replicas": 2, "max_demos": 2, "pairs": "random"}
    dataset, inspector = (make(path, augment=augment, **options) for make in (PuzzleDataset, PuzzleInspector))
    inspector.tabs.selected_index, targets = 1, set()
    for (step, batch), row in itertools.product(enumerate([*dataset, *dataset]), (1, 15)):
        inspector.step.value, inspector.row.value = step, row
        blocks = inspector._sheet().blocks
        fed = [*batch.train_out[row], batch.test_out[row]]
        stored = inspector._catalog.puzzle(inspector.index.value - 1, inspector.variant.value).pairs
        for block, classes in zip(blocks, (grid.argmax(0).numpy() for grid in fed), strict=False):
            tokens = np.where(classes < 10, classes + 2, 0)
            assert np.array_equal(block.tiles[-1].tokens, tokens)
            if "padded" not in block.title:
                named = stored[int(block.title.split()[-1])][1]
                assert np.array_equal(named * (named >= 2), tokens)
        assert sum("pair" in block.title for block in blocks) == len(stored)
        targets.add(blocks[2].title)
    assert len(targets) >= 3


def test_any_pair_can_be_picked_as_a_random_target():
    inspector = PuzzleInspector({"a": random_task(np.random.default_rng(0), demos=4)}, pairs="random")
    assert list(tiles(inspector)) == [f"pair {at}" for at in range(5)]
    inspector.tabs.selected_index = 1
    for target in range(5):
        inspector.pair.value = f"pair {target}"
        *demos, test, spare = tiles(inspector)
        assert test == f"test: pair {target}" and spare.endswith(": not drawn")
        others = [title[-1] for title in demos] + [spare.split(":")[0][-1]]
        assert sorted([target, *map(int, others)]) == list(range(5))


def test_test_batches_end_in_padding():
    dataset = PuzzleDataset(PUZZLES, "test", test_batch_size=10, rank=1, num_replicas=2, augment=1)
    inspector = PuzzleInspector(dataset)
    inspector.tabs.selected_index = 1
    ids = [batch.task_id.tolist() for batch in dataset]
    for step, row in itertools.product(range(len(ids)), (1, 9)):
        inspector.step.value, inspector.row.value = step, row
        assert f"id {ids[step][row]}:" in inspector._heading.value
    assert "Padding" in inspector._heading.value and not tiles(inspector)
    inspector.index.value = 2
    assert "test" in tiles(inspector)


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("evaluation", {"augment": 3}),
        ("evaluation", {"augment": 3, "output_mode": "sequence", "seed": 1}),
        ("", {"split": "test", "augment": 2}),
        ("arrays", {"augment": 9, "global_batch_size": 100}),
    ],
)
def test_its_loader_gives_the_batches_on_show_even_from_a_small_set(path, options):
    inspector = PuzzleInspector(PUZZLES / path, **options)
    inspector.tabs.selected_index = 1
    batch = next(iter(inspector.loader()))
    is_tokens = isinstance(batch, dict)
    ids, answers = (batch["puzzle_id"], batch["labels"]) if is_tokens else (batch.task_id, batch.test_out)
    for inspector.row.value in (1, 30, 63):
        answer = answers[inspector.row.value]
        tokens = answer.view(30, 30) if is_tokens else (answer.argmax(0) + 2) % 12
        [test] = [block for block in inspector._sheet().blocks if block.title.startswith("test")]
        assert np.array_equal(test.tiles[-1].tokens, tokens)
        assert f"id {ids[inspector.row.value]}:" in inspector._heading.value


def test_a_leak_in_arrays_is_marked_and_counted(real_data):
    inspector = PuzzleInspector(real_data / "puzzle_arrays/trm")
    inspector.search.value = "40853293"
    assert "never draws it, as it gives away a test of 070dd51e" in inspector._heading.value
    inspector.tabs.selected_index = 3
    assert ">1 leak, " in inspector._audit.summary.value


def test_padded_and_dropped_demos_are_marked_and_names_stay_text(tmp_path):
    rng = np.random.default_rng(0)
    name = r"<script>$\x$"
    inspector = PuzzleInspector({name: random_task(rng, demos=4), "few": random_task(rng, demos=2)})
    inspector.tabs.selected_index = 1
    assert list(tiles(inspector)) == ["demo 0", "demo 1", "demo 2", "test", "demo 3: dropped"]
    assert inspector._sheet().blocks[-1].tone == "dropped"
    assert "<script>" not in inspector._heading.value
    for ending, start in [("png", b"\x89PNG"), ("svg", b"<?xml"), ("pdf", b"%PDF")]:
        inspector.save(tmp_path / f"view.{ending}")
        assert (tmp_path / f"view.{ending}").read_bytes().startswith(start)
    inspector.index.value = 2
    assert list(tiles(inspector)) == ["demo 0", "demo 1", "slot 2: padded", "test"]
    assert f'fill="{MARKER}"' not in str(inspector._view._scene)
    inspector.sequence.value = True
    assert f'fill="{MARKER}"' in str(inspector._view._scene)


@pytest.mark.parametrize("name", ["sudoku", "maze", "training/crop-1.json"])
def test_every_tab_of_every_kind(name):
    inspector = PuzzleInspector(PUZZLES / name)
    inspector.change.value, inspector.step.value = "same", 1
    assert inspector.error is None
    for inspector.tabs.selected_index in range(4):
        assert inspector.error is None and inspector.figure()


def test_it_says_where_the_loaders_roles_are_not_the_files():
    task = TASKS["fill-2"]
    inspector = PuzzleInspector(
        {"a": task._replace(test=task.test[:1] * 3), "b": task}, held_out={"c": TASKS["crop-1"]}
    )
    for inspector.index.value, said in [(1, False), (3, True)]:
        assert ("Its test is held out" in inspector._heading.value) == said
    inspector.split.value = "test"
    assert "held out" not in inspector._heading.value


def test_it_says_which_batch_it_shows_and_forgets_one_that_is_left():
    inspector = PuzzleInspector(dict(itertools.islice(TASKS.items(), 36)))
    inspector.step.value, inspector.row.value = 5, 3
    inspector.tabs.selected_index, inspector.sequence.value = 1, True
    assert "Row 3 of batch 5" in inspector._place.value
    assert "64 rows, which these tasks fill with epochs_per_iter=2" in inspector._place.value
    inspector.index.value = inspector.index.value % 36 + 1
    assert "from no batch" in inspector._place.value and inspector.step.value == inspector.row.value == 0


def test_a_source_cell_is_linked_to_where_its_variant_puts_it():
    dataset = PuzzleDataset({"a": TASKS["connect-1"]}, augment=12, global_batch_size=1)
    inspector = PuzzleInspector(dataset)
    inspector.tabs.selected_index = 1
    for inspector.variant.value in range(13):
        colours = np.array(inspector._catalog.puzzle(0, inspector.variant.value).variant.colours)
        source, _, fed, _ = inspector._sheet().blocks[0].tiles
        assert np.array_equal(corresponding(source, fed) - 2, colours[source.tokens - 2])


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("training", ["padding", "loss mask"]),
        ("sudoku", ["blank", "filled", "loss mask"]),
        ("maze", ["wall", "open", "start", "goal", "path", "loss mask"]),
    ],
)
def test_each_kind_has_its_own_key(name, key):
    inspector = PuzzleInspector(PUZZLES / name)
    inspector.tabs.selected_index = 1
    assert [text for _, _, text in key_of(inspector._sheet(), inspector._style)] == key


def test_the_audit_counts_then_pages_through_every_match():
    rng = np.random.default_rng(0)
    grids = rng.integers(0, 10, (30, 2, 2, 4, 5), np.uint8)
    mine = {f"t{at}": Task([Pair(*demo)], [Pair(*test)]) for at, (demo, test) in enumerate(grids)}
    theirs = {f"<b>{at}": disguised(mine[f"t{at}"], at % 8) for at in range(1, 27)}
    inspector = PuzzleInspector(mine | {"twin": mine["t0"]}, against=theirs)
    inspector.tabs.selected_index = 3
    audit, seen = inspector._audit, []
    assert "26 leaks, 1 repeat inside a set" in audit.summary.value
    audit.browser.kind.value = "leak, whole task"
    for _ in range(audit.browser.page.max):
        seen += audit.sheet().blocks
        audit.view.steps += 1
    assert [[row.label for row in block.rows] for block in seen] == [
        [f"t{at} in set 1 (in memory)", f"<b>{at} in set 2 (in memory)"] for at in range(1, 27)
    ]
    for block in seen:
        left, right = (row.tiles[0] for row in block.rows)
        colours = left.tokens - 2
        assert np.array_equal(corresponding(left, right) - 2, np.where(colours, colours % 9 + 1, 0))
    audit.browser.search.value = "<b>17"
    assert [block["title"][:11] for block in audit.view._scene["blocks"]] == ["a leak: t17"]
    audit.browser.search.value, audit.browser.kind.value = "", "repeat inside a set, whole task"
    assert [block["title"] for block in audit.view._scene["blocks"]] == ["t0 and twin are the same task"]


def test_a_set_that_cannot_be_read_is_no_clean_audit(tmp_path):
    (tmp_path / "cut.json").write_text('{"train": [{"input": [[1, ')
    inspector = PuzzleInspector(TASKS, against=tmp_path / "cut.json")
    inspector.tabs.selected_index = 3
    assert (
        "nbkit-error" in inspector._audit.summary.value and "nbkit-good" not in inspector._audit.summary.value
    )


@pytest.mark.parametrize("name", ["none.json", "notes.json", ""])
def test_a_wrong_path_to_compare_with_is_said_on_opening(tmp_path, name):
    (tmp_path / "notes.json").write_text("{}")
    inspector = PuzzleInspector(TASKS, against=tmp_path / name)
    assert str(inspector.error).startswith(f"{tmp_path / name}: there are no puzzles here")


def test_mistakes_show_in_the_panel(tmp_path):
    assert "no .json files" in PuzzleInspector(tmp_path)._section.messages.value
    shutil.copytree(PUZZLES / "sudoku", tmp_path / "sudoku")
    assert "a folder of splits" in PuzzleInspector(tmp_path)._section.messages.value
    inspector = PuzzleInspector({"pairs": random_task(np.random.default_rng(0))["train"]})
    inspector.split.value = "test"
    assert "has test pairs" in inspector._section.messages.value and inspector.split.value == "train"


def test_a_notebook_can_show_the_figure_of_a_task():
    assert PuzzleInspector().figure()._repr_png_().startswith(b"\x89PNG")


def test_held_out_tasks_alone_keep_their_variants():
    inspector = PuzzleInspector([], held_out=PUZZLES / "evaluation", pairs="random", augment=5)
    assert inspector.variant.max == 5


def test_a_set_to_compare_with_may_lie_in_subfolders(tmp_path):
    shutil.copytree(PUZZLES / "evaluation", tmp_path / "corpus/concept")
    inspector = PuzzleInspector(PUZZLES / "evaluation", against=tmp_path)
    inspector.tabs.selected_index = 3
    assert "22 leaks" in inspector._audit.summary.value
