import gzip
import json

import numpy as np
import pandas as pd
import pytest

from nbkit import DataError, DataWarning, PuzzleDataset, load_tasks
from tests.puzzles.plain import random_task, write_json

TASK = random_task(np.random.default_rng(0), tests=2, most=5)
OTHER = random_task(np.random.default_rng(1), most=5)
QUESTIONS = {"train": TASK["train"], "test": [{"input": pair["input"]} for pair in TASK["test"]]}


def as_json(task):
    return {
        role: [
            {key: grid.tolist() for key, grid in pair._asdict().items() if grid is not None} for pair in pairs
        ]
        for role, pairs in task._asdict().items()
    }


def loaded(path, **options):
    return {name: as_json(task) for name, task in load_tasks(path, **options).items()}


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ({"test": TASK["test"], "name": "x", "train": TASK["train"]}, {"t": TASK}),
        (QUESTIONS, {"t": QUESTIONS}),
        (TASK["train"], {"t": {"train": TASK["train"], "test": []}}),
        ({"a": TASK, "train": OTHER}, {"a": TASK, "train": OTHER}),
        ([TASK, OTHER], {"t-1": TASK, "t-2": OTHER}),
        (
            {" Train": [{"Input": [[1.0]], "OUTPUT ": [[2]]}]},
            {"t": {"train": [{"input": [[1]], "output": [[2]]}], "test": []}},
        ),
    ],
)
def test_the_usual_shapes(tmp_path, written, expected):
    assert loaded(write_json(tmp_path / "t.json", written)) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "T.JSON").write_text(json.dumps(TASK, indent=1), encoding, newline="\r\n")
    assert loaded(tmp_path) == {"T": TASK}


def test_kaggles_files_and_nested_folders(tmp_path):
    folder = tmp_path / "my [sets] é"
    challenges = write_json(folder / "arc-agi_evaluation_challenges.json", {"a": QUESTIONS})
    solutions = write_json(
        folder / "arc-agi_evaluation_solutions.json", {"a": [p["output"] for p in TASK["test"]]}
    )
    write_json(folder / "sample_submission.json", {"a": []})
    write_json(folder / "corpus/Copy/Copy1.json", OTHER)
    write_json(folder / "corpus/.ipynb_checkpoints/Copy1-checkpoint.json", OTHER)
    assert loaded(challenges) == {"a": TASK}
    assert loaded(folder) == {"a": TASK, "Copy1": OTHER}
    assert loaded(folder / "corpus/*/*.json") == {"Copy1": OTHER}
    with pytest.raises(DataError, match="Give the challenges file"):
        load_tasks(solutions)
    write_json(solutions, {"a": [[[1]]]})
    with pytest.raises(DataError, match=r"task a: .* must list 2"):
        load_tasks(challenges)


def test_two_tasks_with_one_id_lose_nothing(tmp_path):
    for folder, task in zip("abc", [QUESTIONS, TASK, OTHER], strict=True):
        write_json(tmp_path / folder / "t.json", task)
    with pytest.warns(DataWarning, match="different task: t~2"):
        assert loaded(tmp_path) == {"t": TASK, "t~2": OTHER}


@pytest.mark.parametrize(
    ("grid", "cause"),
    [
        ([[1, 2], [3]], "ragged"),
        ([], "empty"),
        ([[]], "empty"),
        ([[0]] * 31, "31×1"),
        ([[10]], "10 is not a colour"),
        ([[-1]], "-1 is not"),
        ([[1.5]], "1.5 is not"),
        ([[True]], "True is not"),
        ([["1"]], "'1' is not"),
        ([[[1]]], "is not a colour"),
        ([1, 2], "not a grid"),
    ],
)
def test_a_bad_grid_names_its_task_and_pair(tmp_path, grid, cause):
    bad = {"train": [TASK["train"][0], {"input": [[1]], "output": grid}]}
    path = write_json(tmp_path / "set.json", {"good": TASK, "bad": bad})
    with pytest.raises(DataError, match=rf"set\.json, task bad, train pair 1, output: .*{cause}"):
        load_tasks(path)
    with pytest.warns(DataWarning, match="Skipped 1"):
        assert loaded(path, on_bad_task="skip") == {"good": TASK}


def test_wide_grids_load_on_a_larger_canvas(tmp_path):
    path = write_json(tmp_path / "line.json", [{"input": [[1] * 33], "output": [[2] * 33]}] * 2)
    assert load_tasks(path, max_size=33)["line"].train[0].input.shape == (1, 33)
    [batch] = PuzzleDataset(path, global_batch_size=1, img_size=33, augment=5)
    assert batch.content_mask.shape == (1, 33, 33) and batch.content_mask.sum() == 33


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"train": [', "not valid JSON"),
        ("[" * 10**5, "nested"),
        ("{}", "no ARC tasks"),
        ("[]", 'no "train" pairs'),
    ],
    ids=range(4),
)
def test_files_that_hold_no_task(tmp_path, text, cause):
    with pytest.raises(DataError, match=r"no \.json files"):
        load_tasks(tmp_path)
    (tmp_path / "t.json").write_text(text)
    with pytest.raises(DataError, match=cause):
        load_tasks(tmp_path, on_bad_task="skip")


@pytest.mark.parametrize(
    ("path", "counts"),
    [
        ("kaggle/arc-agi_training_challenges.json", (400, 1302, 416)),
        ("kaggle/arc-agi_evaluation_challenges.json", (400, 1363, 419)),
        ("tasks/training", (24, 91, 33)),
        ("tasks/evaluation", (12, 40, 14)),
    ],
)
def test_arc_agi_1(real_data, path, counts):
    tasks = load_tasks(real_data / "arc1" / path).values()
    answered = sum(pair.output is not None for task in tasks for pair in task.test)
    assert (len(tasks), sum(len(task.train) for task in tasks), answered) == counts


def test_a_folder_is_read_in_the_order_of_its_paths(tmp_path):
    task = {"train": [{"input": [[1]], "output": [[2]]}]}
    for name in ["a-b.json", "a/z.JSON", "B.json", ".old/c.json", "sample_submission.json", "c/d.json"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_json(tmp_path / name, task)
    (tmp_path / "loop").symlink_to(tmp_path)
    assert list(load_tasks(tmp_path)) == ["B", "z", "a-b", "d"]


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize("name", ["t.jsonl", "t.json", "t.jsonl.gz"])
@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([TASK | {"id": "x"}, {"task_id": 0} | OTHER], {"x": TASK, "0": OTHER}),
        ([TASK, OTHER], {"t-1": TASK, "t-2": OTHER}),
        ([{"x": TASK}, {"y": OTHER}], {"x": TASK, "y": OTHER}),
        (TASK["train"], {"t": {"train": TASK["train"], "test": []}}),
    ],
)
def test_a_task_or_a_pair_a_line(tmp_path, name, rows, expected):
    text = lines(*rows).encode()
    (tmp_path / name).write_bytes(gzip.compress(text) if name.endswith("gz") else text)
    assert loaded(tmp_path / name) == loaded(tmp_path) == expected


def test_a_broken_line_is_named(tmp_path):
    (tmp_path / "t.jsonl").write_text(lines(TASK) + '{"train": [\n' + lines(OTHER))
    with pytest.raises(DataError, match=r"t\.jsonl, line 2.*Mend it\.$"):
        load_tasks(tmp_path)
    with pytest.warns(DataWarning, match="Skipped 1 bad task.*line 2"):
        assert list(loaded(tmp_path, on_bad_task="skip").values()) == [TASK, OTHER]


def test_a_folders_files_of_every_kind_are_read(tmp_path):
    write_json(tmp_path / "t.json", TASK)
    (tmp_path / "packed.json.gz").write_bytes(gzip.compress(json.dumps(OTHER).encode()))
    (tmp_path / "README.md").write_text("Tasks.")
    pd.DataFrame([OTHER | {"id": "x"}]).to_parquet(tmp_path / "more.parquet")
    assert loaded(tmp_path) == {"t": TASK, "packed": OTHER, "x": OTHER}
