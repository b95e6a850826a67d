import json
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from nbkit import (
    SAMPLES,
    DataError,
    DataWarning,
    PuzzleDataset,
    build_puzzles,
    cli,
    load_tasks,
    overlap,
    score,
)
from nbkit.puzzles import leaks
from tests.puzzles import plain
from tests.puzzles.plain import write_json

RNG = np.random.default_rng(0)


def new_task(side=6):
    grids = RNG.integers(0, 10, (4, 2, side, side)).tolist()
    pairs = [{"input": question, "output": answer} for question, answer in grids]
    return {"train": pairs[:3], "test": pairs[3:]}


HELD, CLEAN, OTHER = new_task(), new_task(), new_task()
REORDERED = {"train": HELD["train"][::-1], "test": HELD["test"]}
ONE_BATCH = {"global_batch_size": 1, "output_mode": "sequence", "pairs": "last"}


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
    with pytest.warns(DataWarning, match="1 training task is held out too"):
        assert targets({"held": copy, "clean": CLEAN}, held_out={"held": held}) == SAFE


def test_so_it_is_when_two_training_sets_have_the_id(tmp_path):
    write_json(tmp_path / "a/held.json", OTHER)
    write_json(tmp_path / "b/held.json", REORDERED)
    with pytest.warns(DataWarning, match="Renamed"), pytest.warns(DataWarning, match="held out too"):
        found = targets(tmp_path, held_out={"held": HELD})
    assert found == {"held": SAFE["held"], "held~2": OTHER["test"][0]["output"]}


@pytest.mark.parametrize("held", [HELD, without_answers(HELD)], ids=["answers", "none"])
@pytest.mark.parametrize("symmetry", range(8))
def test_a_task_with_a_disguised_test_is_never_drawn(held, symmetry):
    leak = OTHER | {"train": [disguised(HELD["test"][0], symmetry), *OTHER["train"]]}
    training = {"leak": leak, "clean": CLEAN}
    with pytest.warns(DataWarning, match=r"Training leaves out 1 task.*leak \(of held\)"):
        assert targets(training, held_out={"held": held}) == SAFE
    assert set(targets(training, held_out={"held": held}, drop_leaks=False)) == {"leak", "clean", "held"}


@pytest.mark.filterwarnings("ignore:Training leaves out 1 task")
@pytest.mark.parametrize(("drop_leaks", "ids"), [(None, {2, 3}), (False, {1, 2, 3}), (True, {1, 2})])
def test_the_other_ids_stay_unless_the_leak_is_removed_outright(tmp_path, drop_leaks, ids):
    paths, options = {"a": REORDERED, "clean": CLEAN}, {"held_out": {"held": HELD}, "drop_leaks": drop_leaks}
    build_puzzles(paths, tmp_path, **options)
    assert {each for [(each, _)] in plain.read_arrays(tmp_path, "train")} == ids
    assert {batch["puzzle_id"].item() for batch in PuzzleDataset(paths, **ONE_BATCH, **options)} == ids
    assert [batch.task_id.item() for batch in PuzzleDataset(paths, "test", 0, 1, **options)] == [max(ids)]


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


@pytest.mark.parametrize("at", [0, 3])
def test_a_held_out_demo_that_is_anothers_test_is_left_out_alone(at):
    other = OTHER | {"train": [*OTHER["train"][:at], *HELD["test"], *OTHER["train"][at:]]}
    with pytest.warns(DataWarning, match=r"other \(of held\)"):
        dataset = PuzzleDataset(
            [], held_out={"held": HELD, "other": other}, epochs_per_iter=32, output_mode="sequence"
        )
    assert outputs_of(dataset) == {str(pair["output"]) for pair in HELD["train"] + OTHER["train"]}


def outputs_of(dataset):
    return {str(plain.locate(row.numpy())[0].tolist()) for batch in dataset for row in batch["labels"]}


def test_drop_leaks_with_nothing_held_out_and_nothing_but_leaks_are_refused(tmp_path):
    with pytest.raises(ValueError, match="drop_leaks needs"):
        targets({"clean": CLEAN}, drop_leaks=True)
    with pytest.raises(DataError, match=r"Nothing is left.*drop_leaks=False"):
        targets({"a": REORDERED}, held_out={"held": {"train": [], "test": HELD["test"]}})


@pytest.mark.filterwarnings("ignore:.*collide")
@pytest.mark.parametrize("layout", ["trm", "topas"])
def test_a_leak_in_arrays_is_never_drawn_wherever_the_tests_are(tmp_path, layout):
    training, held_out = {"clean": CLEAN, "copy": REORDERED}, {"held": HELD}
    build_puzzles(training, tmp_path / "both", held_out=held_out, drop_leaks=False, layout=layout)
    build_puzzles(training, tmp_path / "training", layout=layout)
    build_puzzles([], tmp_path / "tests", held_out=held_out, layout=layout)
    for paths, options in [
        ([tmp_path / "both"], {}),
        ([tmp_path / "training"], {"held_out": held_out}),
        ([training, tmp_path / "tests"], {}),
        ([tmp_path / "training", tmp_path / "tests"], {}),
    ]:
        with pytest.warns(DataWarning, match=r"copy \(of held\)"):
            assert targets(*paths, **options) == SAFE
        assert set(targets(*paths, **options, drop_leaks=False)) == {"clean", "copy", "held"}


@pytest.mark.parametrize("layout", ["trm", "hrm", "topas"])
def test_the_leak_in_real_arrays(real_data, layout):
    folder = real_data / "puzzle_arrays" / layout
    with pytest.warns(DataWarning, match="Training leaves out 1 task"):
        dataset = PuzzleDataset(folder, epochs_per_iter=200, output_mode="sequence")
    drawn = {each for batch in dataset for each in batch["puzzle_id"].tolist()}
    names = json.loads((real_data / "puzzle_arrays/trm/identifiers.json").read_text())
    assert len(drawn) == 140
    assert layout == "hrm" or {names[each][:8] for each in set(range(1, 145)) - drawn} == {"40853293"}


@pytest.mark.filterwarnings("ignore:Training leaves out 1 task")
@pytest.mark.parametrize("as_arrays", [False, True])
def test_a_state_from_a_stream_with_the_leak_names_the_argument_that_goes_on(tmp_path, as_arrays):
    paths, options = {"a": REORDERED, "clean": CLEAN}, {"held_out": {"held": HELD}}
    if as_arrays:
        build_puzzles(paths, tmp_path, drop_leaks=False, **options)
        paths, options = tmp_path, {}
    leaking = PuzzleDataset(paths, drop_leaks=False, **ONE_BATCH, **options)
    next(iter(leaking))
    with pytest.raises(DataError, match=r"saved with other data.*drop_leaks=False"):
        PuzzleDataset(paths, **ONE_BATCH, **options).load_state_dict(leaking.state_dict())


STORED = json.loads((Path(__file__).parents[1] / "fixtures/v2/puzzle_leaking_states.json").read_text())


@pytest.mark.filterwarnings("ignore::nbkit.DataWarning")
@pytest.mark.parametrize("run", STORED["runs"], ids=lambda run: f"{run['release']} {run['path']}")
def test_every_leaking_run_of_a_release_goes_on_with_the_arguments_that_the_error_names(tmp_path, run):
    """Each release's own code saved these states, and the batches that followed them."""
    for name, task in STORED["files"].items():
        write_json(tmp_path / name, task)
    given = load_tasks(tmp_path / run["path"]) if run["loaded"] else tmp_path / run["path"]
    options = {
        "global_batch_size": 1,
        "epochs_per_iter": 2,
        "img_size": 3,
        "augment": 2,
        "output_mode": "sequence",
    }
    with pytest.raises(DataError, match=f'drop_leaks=False.*leaks_as_in=.*"{run["release"]}"'):
        PuzzleDataset(given, **options).load_state_dict(run["state"])
    older = {"leaks_as_in": run["release"], "drop_leaks": run["path"] == "demo" or None}  # as that run had it
    dataset = PuzzleDataset(given, **options, **{"drop_leaks": False} if run["path"] == "leak" else older)
    dataset.load_state_dict(run["state"])
    assert [[batch["puzzle_id"].item(), *batch["labels"][0].tolist()] for batch in dataset] == run["rest"]


@pytest.mark.filterwarnings("ignore:Training leaves out 1 task")
@pytest.mark.parametrize("flags", [[], ["--drop-leaks"], ["--no-drop-leaks"]])
def test_the_command_builds_no_leak_unless_told_to(tmp_path, flags):
    training = write_json(tmp_path / "a.json", {"clean": CLEAN, "copy": REORDERED})
    paths = [training, "--held-out", write_json(tmp_path / "held.json", HELD), "--out", tmp_path / "out"]
    assert cli.main(["build-puzzles", *map(str, paths), *flags]) == 0
    assert (targets(tmp_path / "out", drop_leaks=False) == SAFE) == (flags != ["--no-drop-leaks"])


def test_grids_with_equal_colour_counts_are_each_keyed_a_few_times(monkeypatch):
    def pair():
        return {
            role: RNG.permutation(np.arange(36) % 3).reshape(6, 6).tolist() for role in ("input", "output")
        }

    training, held_out = (
        {f"{at}{n}": {"train": [pair()], "test": [pair()]} for n in range(50)} for at in "ab"
    )
    forms = Mock(wraps=leaks._forms)
    monkeypatch.setattr(leaks, "_forms", forms)
    assert len(PuzzleDataset(training, held_out=held_out, **ONE_BATCH)) == 100
    assert 50 < forms.call_count <= 2 * 200


def test_the_root_of_a_clone_is_its_data_folder(tmp_path):
    write_json(tmp_path / "data/training/clean.json", CLEAN)
    write_json(tmp_path / "data/evaluation/held.json", HELD)
    write_json(tmp_path / "apps/package.json", {"name": "viewer"})
    build_puzzles(tmp_path, tmp_path / "data/built")
    assert targets(tmp_path) == targets(tmp_path / "data/built") == targets(load_tasks(tmp_path)) == SAFE
    assert set(load_tasks(tmp_path)) == {"clean", "held"}
    assert overlap(tmp_path, {"mine": REORDERED}).values.tolist() == [["held", "mine", "task"]]


def test_a_file_of_splits_holds_out_all_but_training(tmp_path):
    path = write_json(tmp_path / "arc.json", {"train": {"clean": CLEAN}, "eval": {"held": HELD}})
    assert targets(path) == targets(tmp_path) == targets(load_tasks(path)) == SAFE
    assert set(load_tasks(path)) == {"clean", "held"}


@pytest.mark.parametrize("name", ["val/held.json", "test.jsonl", "dev_set.json"])
def test_files_named_for_evaluation_are_left_out_unless_named_directly(tmp_path, name):
    clean, held = (
        write_json(tmp_path / "train/clean.json", CLEAN),
        write_json(tmp_path / name, {"held": HELD}),
    )
    alone = PuzzleDataset(clean, augment=3, **ONE_BATCH).state_dict()
    for given in (tmp_path, tmp_path / "**/*.json*", load_tasks(tmp_path)):
        with pytest.warns(DataWarning, match=r"Left out, as their files are named for evaluation.*: held"):
            assert PuzzleDataset(given, augment=3, **ONE_BATCH).state_dict() == alone
        with pytest.raises(DataError, match=r"no test split.*`held_out`"):
            PuzzleDataset(given, "test")
    assert targets(tmp_path, held_out=held) == SAFE
    assert targets(clean, held)["held"] == targets(tmp_path, held)["held"] == HELD["test"][0]["output"]
    assert score({"held": [{"attempt_1": HELD["test"][0]["output"]}]}, tmp_path) == (1, 1, 1)


@pytest.mark.filterwarnings("ignore:Left out", "ignore:Renamed")
@pytest.mark.parametrize("held", [HELD, HELD["train"]], ids=["task", "bare list"])
def test_a_namesake_in_val_is_left_out_and_its_test_is_guarded(tmp_path, held):
    write_json(tmp_path / "train/a.json", CLEAN)
    write_json(tmp_path / "val/a.json", held)
    assert targets(tmp_path) == targets(load_tasks(tmp_path)) == {"a": SAFE["clean"]}
    if held is HELD:
        write_json(tmp_path / "train/copy.json", REORDERED)
        with pytest.warns(DataWarning, match=r"copy \(of a\)"):
            assert list(targets(tmp_path)) == ["a"]


def test_re_arcs_metadata_is_no_task(tmp_path):
    write_json(tmp_path / "tasks/clean.json", CLEAN["train"])
    metadata = write_json(tmp_path / "metadata.json", {"clean": {"runtime": 1.5, "difficulties": [0.1, 0.4]}})
    assert list(targets(tmp_path)) == ["clean"]
    with pytest.raises(DataError, match="holds no ARC tasks"):
        load_tasks(metadata)


def test_arc_agi_1s_leaks(real_data):
    with pytest.warns(DataWarning, match=r"40853293 \(of 070dd51e\), caa06a1f \(of 50a16a69\)\. "):
        metadata = PuzzleDataset(real_data / "arc1/kaggle").metadata
    assert (metadata["total_groups"], metadata["num_puzzle_identifiers"]) == (798, 801)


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
