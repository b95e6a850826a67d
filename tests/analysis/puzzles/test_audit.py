import json
import shutil

import numpy as np
import pytest

from nbkit import SAMPLES, build_puzzles, load_tasks, overlap
from nbkit.analysis.puzzles.audit import check_puzzles, puzzle_kind
from tests.puzzles import plain

PUZZLES = SAMPLES / "puzzles"


def disguised(pairs, symmetry, colours):
    return [
        {key: plain.TURNS[symmetry](colours[np.array(grid)]).tolist() for key, grid in pair.items()}
        for pair in pairs
    ]


def texts(paths, level):
    return "\n".join(f"{each.where}: {each.text}" for each in check_puzzles(paths) if each.level == level)


@pytest.mark.parametrize("symmetry", range(8))
def test_overlap_sees_through_order_symmetry_and_colours(symmetry):
    rng = np.random.default_rng(symmetry)
    task, other = plain.random_task(rng), plain.random_task(rng)
    pairs = disguised(task["train"] + task["test"], symmetry, rng.permutation(10))
    near = json.loads(json.dumps(pairs[0]))
    near["input"][0][0] = (near["input"][0][0] + 1) % 10
    theirs = {
        "copy": {"train": pairs[:0:-1], "test": pairs[:1]},
        "no answer": {"train": pairs[:3], "test": [{"input": pairs[3]["input"]}]},
        "part": {"train": pairs[:1] + other["train"][1:], "test": other["test"]},
        "one cell off": {"train": [near]},
    }
    found = overlap({"mine": task}, theirs)
    assert list(found) == ["left", "right", "kind"]
    assert found.values.tolist() == [
        ["mine", "copy", "task"],
        ["mine", "no answer", "task"],
        ["mine", "part", "pair"],
    ]
    assert overlap({"a": task, "b": theirs["copy"], "c": other}).values.tolist() == [["a", "b", "task"]]


def test_arrays_are_compared_as_their_tasks():
    found = overlap(PUZZLES / "arrays", PUZZLES / "evaluation")
    assert len(found) == 22 and (found.left == found.right).all() and set(found.kind) == {"task"}


@pytest.mark.parametrize("name", ["", "arrays", "training", "training/crop-1.json", "sudoku", "maze"])
def test_the_samples_are_puzzles_and_are_sound(name):
    assert puzzle_kind(PUZZLES / name) == "puzzles"
    assert {each.level for each in check_puzzles([PUZZLES / name])} == {"info"}


def test_a_topas_build_is_sound(tmp_path):
    build_puzzles(PUZZLES, tmp_path, augment=1, layout="topas")
    assert not texts([tmp_path], "warning") + texts([tmp_path], "error")


def test_broken_puzzles_look_like_puzzles_and_prompts_do_not(tmp_path):
    prompts = plain.write_json(
        tmp_path / "prompts.json", [{"input": "a", "output": "b", "test": ["assert 1"]}]
    )
    assert not any(
        map(puzzle_kind, [prompts, tmp_path, tmp_path / "none", SAMPLES / "prompts", SAMPLES / "tok"])
    )
    (tmp_path / "cut.json").write_text('{"train": [{"input": [[1, ', "utf-16")
    assert puzzle_kind(tmp_path / "cut.json") == "puzzles"


def test_every_bad_task_and_every_leak_is_listed(tmp_path):
    task = plain.random_task(np.random.default_rng(0))
    bad = {name: [{"input": [[colour]], "output": [[1]]}] for name, colour in [("x", 10), ("y", 11)]}
    paths = [
        plain.write_json(tmp_path / "a.json", bad | {"a": task}),
        plain.write_json(tmp_path / "b.json", {"train": task["train"], "test": task["train"][:1]}),
    ]
    assert "task x, train pair 0" in texts(paths, "error") and "task y" in texts(paths, "error")
    assert "a and b share 3 pairs" in texts(paths, "warning")
    assert "a test pair is also a demo: b" in texts(paths, "warning")


@pytest.mark.parametrize(
    ("file", "place", "value", "level", "text"),
    [
        ("train/all__labels", (300, 899), 12, "error", "example 300: token 12"),
        ("train/all__inputs", (7, 899), 5, "error", "no rectangle: 7"),
        ("train/all__puzzle_indices", 5, 0, "error", "index 5 is 0"),
        ("train/all__puzzle_identifiers", 9, 1, "warning", "1 ids collide"),
        ("train/all__puzzle_identifiers", 9, 500, "error", "id 500 is past"),
        ("test/all__labels", 0, plain.encode([[1]], 3, 3), "warning", "TRM's evaluator"),
    ],
)
def test_faults_in_arrays(tmp_path, file, place, value, level, text):
    folder = shutil.copytree(PUZZLES / "arrays", tmp_path / "arrays")
    array = np.load(folder / f"{file}.npy")
    array[place] = value
    np.save(folder / f"{file}.npy", array)
    assert text in texts([folder], level)


def test_real_arrays(real_data):
    folders = [real_data / "puzzle_arrays" / name for name in ("trm", "hrm", "topas", "sudoku", "maze")]
    findings = check_puzzles(folders)
    info = "\n".join(each.text for each in findings)
    assert info.count("arc arrays: 36 groups, 144 puzzles, 656 examples") == 3
    assert info.count("arc arrays: 12 groups, 48 puzzles, 56 examples") == 3
    assert all(f"both have {count} tasks" in info for count in (24, 12))
    assert "error" not in {each.level for each in findings}
    warnings = texts(folders[:1], "warning")
    assert warnings.count("a leak") == 1 and "a leak: 40853293 gives away a test of 070dd51e" in warnings


def test_what_arc_agi_1s_two_sets_share(real_data):
    sets = (
        load_tasks(real_data / f"arc1/kaggle/arc-agi_{name}_challenges.json")
        for name in ("training", "evaluation")
    )
    assert overlap(*sets).values.tolist() == [
        ["40853293", "070dd51e", "task"],
        ["caa06a1f", "50a16a69", "pair"],
    ]


@pytest.mark.parametrize("layout", ["trm", "topas"])
def test_a_leak_in_arrays_is_called_one_and_a_held_out_tasks_demos_are_none(tmp_path, layout):
    held, other, leaky = (plain.random_task(np.random.default_rng(seed)) for seed in range(3))
    leaky["train"] += disguised(held["test"], 3, np.arange(10)[::-1])
    other["train"] += held["train"][:1]
    options = {"held_out": {"held": held}, "augment": 2, "layout": layout, "drop_leaks": False}
    build_puzzles({"other": other, "leaky": leaky}, tmp_path, **options)
    assert [each.text for each in check_puzzles([tmp_path]) if each.level != "info"] == [
        "a leak: leaky gives away a test of held. They share 1 pair",
        "other and held share 1 pair",
    ]


def test_a_folder_of_splits_is_one_set_of_puzzles_and_a_mixed_folder_is_not(tmp_path):
    task = plain.random_task(np.random.default_rng(0))
    for name in ("arc/train/a.jsonl", "arc/val/b.json", "mixed/a.jsonl"):
        plain.write_json(tmp_path / name, task)
    plain.write_json(tmp_path / "mixed/prompts.jsonl", {"prompt": "Hello"})
    assert [puzzle_kind(tmp_path / name) for name in ("arc", "mixed", "")] == ["puzzles", None, None]


def test_a_leak_is_found_in_either_order_and_with_no_answer(tmp_path):
    held, leaky = (plain.random_task(np.random.default_rng(seed), most=20) for seed in (5, 6))
    leaky["train"] += held["test"]
    held["test"] = [{"input": held["test"][0]["input"]}]
    split = plain.write_json(
        tmp_path / "set.json", {"train": {"x": [held["train"][0]]}, "eval": {"held": held}}
    )
    other = plain.write_json(tmp_path / "leaky.json", leaky)
    for paths in ([split, other], [other, split]):
        assert texts(paths, "warning").count("a leak: leaky gives away a test of held") == 1
