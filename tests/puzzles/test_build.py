import errno
import json
import subprocess
import sys

import numpy as np
import pytest

from nbkit import SAMPLES, DataError, DataWarning, PuzzleDataset, build_puzzles, cli
from nbkit.puzzles import build
from tests.puzzles import plain

EVALUATION = SAMPLES / "puzzles/evaluation"


@pytest.fixture
def tasks(tmp_path):
    rng = np.random.default_rng(0)
    sets = [{f"{prefix}{n}": plain.random_task(rng, 1 + n, 1 + n % 2) for n in range(4)} for prefix in "te"]
    sets[0]["t0"]["train"][0]["input"] = rng.integers(0, 10, (30, 29)).tolist()
    for name, each in zip(("training", "evaluation"), sets, strict=True):
        plain.write_json(tmp_path / f"{name}.json", each)
    return sets


def run(tmp_path, *flags):
    paths = [
        tmp_path / "training.json",
        "--held-out",
        tmp_path / "evaluation.json",
        "--out",
        tmp_path / "out",
    ]
    assert cli.main(["build-puzzles", *map(str, paths), *flags]) == 0
    return tmp_path / "out"


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_every_row_is_what_its_name_says_in_the_layout_that_trm_reads(tmp_path, tasks):
    out, (training, evaluation) = run(tmp_path, "--augment", "20"), tasks
    names = json.loads((out / "identifiers.json").read_text())
    assert names[0] == "<blank>" and len(set(names)) == 8 * 21 + 1
    assert json.loads((out / "test_puzzles.json").read_text()) == evaluation
    sources = {
        "train": {n: t["train"] + t["test"] for n, t in training.items()}
        | {n: t["train"] for n, t in evaluation.items()},
        "test": {name: task["test"] for name, task in evaluation.items()},
    }
    for split, pairs_of in sources.items():
        groups, corners = plain.read_arrays(out, split), set()
        for identifier, rows in (puzzle for group in groups for puzzle in group):
            name, turn, digits = [*names[identifier].split("|||"), "t0", "0123456789"][:3]
            places = [plain.locate(tokens)[1:] for tokens, _ in rows]
            for pair, row, place in zip(pairs_of[name], rows, places, strict=True):
                for grid, tokens in zip(pair.values(), row, strict=True):
                    changed = plain.TURNS[int(turn[1])](np.array(list(digits), int)[np.array(grid)])
                    assert np.array_equal(tokens, plain.encode(changed, *place))
            assert (0, 0) in places and digits[0] == "0"
            corners.update(places)
        assert len(corners) > 50 if split == "train" else corners == {(0, 0)}
        puzzles = 21 * len(pairs_of)
        assert np.load(out / split / "all__puzzle_identifiers.npy").shape == (puzzles,)
        assert json.loads((out / split / "dataset.json").read_text()) == {
            "pad_id": 0,
            "ignore_label_id": 0,
            "blank_identifier_id": 0,
            "vocab_size": 12,
            "seq_len": 900,
            "num_puzzle_identifiers": len(names),
            "total_groups": len(pairs_of),
            "total_puzzles": puzzles,
            "mean_puzzle_examples": sum(map(len, pairs_of.values())) / len(pairs_of),
            "sets": ["all"],
            "nbkit_format": 1,
        }


@pytest.mark.parametrize("layout", ["trm", "topas"])
def test_a_build_gives_the_batches_that_its_json_does(tmp_path, tasks, layout):
    out = run(tmp_path, "--augment", "4", "--layout", layout)
    for options in [{"global_batch_size": 4, "epochs_per_iter": 3}, {"split": "test", "test_set_mode": True}]:
        held_out, shift = tmp_path / "evaluation.json", layout == "trm"
        drawn = PuzzleDataset(
            tmp_path / "training.json", held_out=held_out, augment=4, shift=shift, **options
        )
        built = PuzzleDataset(out, **options)
        plain.assert_same(
            *(sorted(each, key=lambda batch: batch.task_id.tolist()) for each in (built, drawn))
        )


def test_the_topas_layout_needs_no_join_and_no_search_for_the_grid(tmp_path, tasks):
    out = run(tmp_path, "--augment", "2", "--layout", "topas")
    for split in ("train", "test"):
        labels = np.load(out / split / f"{split}__labels.npy")
        assert (labels[:, 0] >= 2).all()
        assert len(np.load(out / split / f"{split}__puzzle_identifiers.npy")) == len(labels)
    alone = [plain.collate([puzzle]) for group in plain.read_arrays(out, "test") for puzzle in group]
    assert len(alone) == 6 * 3 and not any(batch[4].all() for batch in alone)
    plain.assert_same(PuzzleDataset(out, "test", test_set_mode=True), alone)


def test_tests_with_no_answer(tmp_path):
    task = {"train": [{"input": [[1]], "output": [[2]]}], "test": [{"input": [[3]]}]}
    with pytest.warns(DataWarning, match="1 test pair"):
        build_puzzles([], tmp_path, held_out={"a": task})
    assert not np.load(tmp_path / "test/all__labels.npy").any()
    assert json.loads((tmp_path / "test_puzzles.json").read_text())["a"]["test"][0]["output"] == [[0]]


def test_a_full_disk_or_a_kill_leaves_the_old_build_whole(tmp_path, monkeypatch):
    out = tmp_path / "out"
    build_puzzles([], out, held_out=EVALUATION)
    before = contents(out)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(build, "_write_text", full)
        build_puzzles(EVALUATION, out, augment=1)
    assert contents(out) == before and list(tmp_path.iterdir()) == [out]
    script = "import os, sys; from nbkit.puzzles import build; build._identifiers = lambda _: os._exit(9); "
    script += "build.build_puzzles(*sys.argv[1:], augment=1)"
    assert subprocess.run([sys.executable, "-c", script, EVALUATION, out]).returncode == 9
    assert contents(out) == before
    build_puzzles(EVALUATION, out, augment=1)
    assert PuzzleDataset(out, global_batch_size=1).metadata["total_puzzles"] == 44
    assert not (out / "test").exists()


def test_only_a_build_is_ever_replaced(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(DataError, match=r"notes\.txt, which a build would delete"):
        build_puzzles(EVALUATION, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_files_that_are_only_named_like_a_build_are_kept(tmp_path):
    out = tmp_path / "arrays"
    build_puzzles(EVALUATION, out)
    (out / "my_dataset.json").write_text("{}")
    with pytest.raises(DataError, match=r"holds my_dataset\.json, which a build would delete"):
        build_puzzles(EVALUATION, out)

    (out / "my_dataset.json").unlink()
    as_trm_writes = json.loads((out / "train/dataset.json").read_text())
    del as_trm_writes["nbkit_format"]
    (out / "train/dataset.json").write_text(json.dumps(as_trm_writes))
    before = contents(out)
    with pytest.raises(DataError, match="which a build would delete"):
        build_puzzles(EVALUATION, out, augment=1)
    assert contents(out) == before
