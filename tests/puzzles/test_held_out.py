import numpy as np
import pytest

from nbkit import SAMPLES, DataError, DataWarning, PuzzleDataset, build_puzzles, cli, load_tasks, overlap
from tests.puzzles import plain
from tests.puzzles.plain import write_json

RNG = np.random.default_rng(0)


def new_task(side=6):
    grids = RNG.integers(0, 10, (4, 2, side, side)).tolist()
    pairs = [{"input": question, "output": answer} for question, answer in grids]
    return {"train": pairs[:3], "test": pairs[3:]}


HELD, CLEAN, OTHER = new_task(), new_task(), new_task()
REORDERED = {"train": HELD["train"][::-1], "test": HELD["test"]}
ONE_BATCH = {"global_batch_size": 1, "output_mode": "sequence"}


def without_answers(task):
    return task | {"test": [{"input": pair["input"]} for pair in task["test"]]}


def disguised(pair, symmetry=3):
    colours = np.random.default_rng(symmetry).permutation(10)
    return {key: plain.TURNS[symmetry](colours[np.array(grid)]).tolist() for key, grid in pair.items()}


def targets(*paths, **options):
    """Each task of the train split, and the output that it is trained to give."""
    dataset = PuzzleDataset(list(paths), **ONE_BATCH, **options)
    return {
        dataset.variant(batch["puzzle_id"][0]).task: plain.locate(batch["labels"][0].numpy())[0].tolist()
        for batch in dataset
    }


SAFE = {"clean": CLEAN["test"][0]["output"], "held": HELD["train"][-1]["output"]}


@pytest.mark.parametrize("held", [HELD, without_answers(HELD)], ids=["answers", "none"])
@pytest.mark.parametrize("copy", [HELD, REORDERED, {"train": HELD["test"], "test": OTHER["test"]}])
def test_a_task_with_a_held_out_id_and_pair_is_that_task(held, copy):
    with pytest.warns(DataWarning, match="1 held-out task is among the training tasks too.*: held"):
        assert targets({"held": copy, "clean": CLEAN}, held_out={"held": held}) == SAFE


def test_so_it_is_when_two_training_sets_have_the_id(tmp_path):
    write_json(tmp_path / "a/held.json", OTHER)
    write_json(tmp_path / "b/held.json", REORDERED)
    with pytest.warns(DataWarning, match="Renamed"), pytest.warns(DataWarning, match="held-out copy"):
        found = targets(tmp_path, held_out={"held": HELD})
    assert found == {"held": SAFE["held"], "held~2": OTHER["test"][0]["output"]}


@pytest.mark.parametrize("held", [HELD, without_answers(HELD)], ids=["answers", "none"])
@pytest.mark.parametrize("symmetry", range(8))
def test_a_disguised_test_is_named_and_can_be_left_out(held, symmetry):
    leak = OTHER | {"train": [disguised(HELD["test"][0], symmetry), *OTHER["train"]]}
    training = {"leak": leak, "clean": CLEAN}
    with pytest.warns(DataWarning, match=r"gives away a held-out test: leak \(of held\).*drop_leaks"):
        assert set(targets(training, held_out={"held": held})) == {"leak", "clean", "held"}
    with pytest.warns(DataWarning, match="Left out 1 training task"):
        assert targets(training, held_out={"held": held}, drop_leaks=True) == SAFE


def test_what_gives_no_answer_away_is_no_leak():
    small = new_task(side=3)
    training = {
        "demo": OTHER | {"train": HELD["train"][:1]},
        "other answer": CLEAN | {"test": [HELD["test"][0] | {"output": [[1]]}]},
        "small input": {"train": small["test"]},
    }
    own_demo = CLEAN | {"train": [disguised(OTHER["train"][0])], "test": OTHER["train"][:1]}
    held_out = {"held": HELD, "small": without_answers(small), "own demo": own_demo}
    assert len(targets(training, held_out=held_out, drop_leaks=True)) == 6
    with pytest.warns(DataWarning, match=r"copy \(of small\)"):
        targets({"copy": small}, held_out=held_out)


def test_a_held_out_demo_that_is_anothers_test():
    with pytest.warns(DataWarning, match=r"Demos are trained on.*other \(of held\)"):
        targets(held_out={"held": HELD, "other": OTHER | {"train": HELD["test"]}})


def test_drop_leaks_with_nothing_to_do_is_refused():
    for path in ({"clean": CLEAN}, SAMPLES / "puzzles/arrays"):
        with pytest.raises(ValueError, match="drop_leaks needs"):
            targets(path, drop_leaks=True)


@pytest.mark.filterwarnings("ignore:.*collide")
def test_arrays_beside_held_out_json(tmp_path):
    held_out = {"held": HELD}
    build_puzzles({"clean": CLEAN}, tmp_path, held_out=held_out, augment=2)
    PuzzleDataset(tmp_path, held_out=held_out, drop_leaks=True, **ONE_BATCH)
    build_puzzles({"clean": CLEAN, "copy": REORDERED}, tmp_path, augment=2)
    with pytest.warns(DataWarning, match=r"copy \(of held\)"):
        PuzzleDataset(tmp_path, held_out=held_out, **ONE_BATCH)
    with pytest.raises(DataError, match="build them again"):
        PuzzleDataset(tmp_path, held_out=held_out, drop_leaks=True, **ONE_BATCH)


@pytest.mark.filterwarnings("ignore:.*held-out")
def test_a_state_from_a_stream_with_the_leak_is_refused():
    def dataset(name, **options):
        return PuzzleDataset(
            {name: REORDERED, "clean": CLEAN}, held_out={"held": HELD}, **ONE_BATCH, **options
        )

    state = dataset("held~x").state_dict()
    for other in (dataset("held"), dataset("held~x", drop_leaks=True)):
        with pytest.raises(DataError, match="saved with other data"):
            other.load_state_dict(state)


@pytest.mark.filterwarnings("ignore:Left out 1 training task")
def test_the_builder_drops_leaks(tmp_path):
    training = write_json(tmp_path / "a.json", {"clean": CLEAN, "copy": REORDERED})
    held = write_json(tmp_path / "held.json", HELD)
    flags = [training, "--held-out", held, "--drop-leaks", "--out", tmp_path / "out"]
    assert cli.main(["build-puzzles", *map(str, flags)]) == 0
    assert targets(tmp_path / "out") == SAFE


def test_the_root_of_a_clone_is_its_data_folder(tmp_path):
    write_json(tmp_path / "data/training/clean.json", CLEAN)
    write_json(tmp_path / "data/evaluation/held.json", HELD)
    write_json(tmp_path / "apps/package.json", {"name": "viewer"})
    build_puzzles(tmp_path, tmp_path / "data/built")
    assert targets(tmp_path) == targets(tmp_path / "data/built") == SAFE
    assert set(load_tasks(tmp_path)) == {"clean", "held"}
    assert overlap(tmp_path, {"mine": REORDERED}).values.tolist() == [["held", "mine", "task"]]


def test_a_file_of_splits_holds_out_all_but_training(tmp_path):
    path = write_json(tmp_path / "arc.json", {"train": {"clean": CLEAN}, "eval": {"held": HELD}})
    assert targets(path) == targets(tmp_path) == SAFE
    assert set(load_tasks(path)) == {"clean", "held"}


def test_held_out_files_in_another_layout_are_named(tmp_path):
    write_json(tmp_path / "train/clean.json", CLEAN)
    write_json(tmp_path / "val/held.json", HELD)
    with pytest.warns(DataWarning, match="named as held out.*held.json"):
        assert targets(tmp_path)["held"] == HELD["test"][0]["output"]
    with pytest.warns(DataWarning, match="held-out copy"):
        assert targets(tmp_path, held_out=tmp_path / "val") == SAFE


def test_re_arcs_metadata_is_no_task(tmp_path):
    write_json(tmp_path / "tasks/clean.json", CLEAN["train"])
    metadata = write_json(tmp_path / "metadata.json", {"clean": {"runtime": 1.5, "difficulties": [0.1, 0.4]}})
    assert list(targets(tmp_path)) == ["clean"]
    with pytest.raises(DataError, match="holds no ARC tasks"):
        load_tasks(metadata)


def test_arc_agi_1s_leaks(real_data):
    with pytest.warns(DataWarning, match=r"40853293 \(of 070dd51e\), caa06a1f \(of 50a16a69\)\.$"):
        assert PuzzleDataset(real_data / "arc1/kaggle", drop_leaks=True).metadata["total_groups"] == 798


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dataset_paths": HELD}, "one task, with no id"),  # not two tasks, named train and test
        ({"dataset_paths": [HELD, CLEAN]}, "one task, with no id"),
        ({"dataset_paths": ""}, "'' is not a path"),
        ({"dataset_paths": None}, "no path was given"),
        ({"held_out": 0.1}, "0.1 is not a path"),
        ({"held_out": SAMPLES / "puzzles/arrays"}, "arrays: this holds arrays"),
    ],
)
def test_what_is_neither_a_path_nor_tasks_by_id_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        PuzzleDataset(**{"dataset_paths": {"clean": CLEAN}} | arguments, **ONE_BATCH)


def test_ids_may_be_numbers_and_none_holds_nothing_out():
    dataset = PuzzleDataset(dict(enumerate([CLEAN, OTHER])), held_out=None, **ONE_BATCH)
    assert [dataset.variant(each).task for each in (1, 2)] == ["0", "1"]
