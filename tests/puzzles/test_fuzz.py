"""Damaged files give a result or a DataError. NBKIT_FUZZ sets the number of rounds, for a long run."""

import contextlib
import copy
import json
import os
import random
import shutil
from pathlib import Path

import pytest

from nbkit import DataError, PuzzleDataset, load_tasks, score
from nbkit.analysis.puzzles.audit import check_puzzles, puzzle_kind

pytestmark = [pytest.mark.filterwarnings("ignore::nbkit.DataWarning"), pytest.mark.timeout(3000)]

FIXTURES = Path(__file__).parents[1] / "fixtures/v1"
ROUNDS = int(os.environ.get("NBKIT_FUZZ", 100))
ODD = [
    None,
    True,
    -1,
    0,
    1,
    10,
    2**70,
    1.5,
    float("nan"),
    "",
    "x",
    "\ud83d",
    "own",
    [],
    [[]],
    [[1]],
    [None],
    {},
    {"input": 1},
]


def damage_value(rng, value):
    if not isinstance(value, list | dict) or not value or rng.random() < 0.1:
        return copy.deepcopy(rng.choice(ODD))
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.15:
        del value[key]
    else:
        value[key] = damage_value(rng, value[key])
    return value


@contextlib.contextmanager
def damaged(rng, path):
    clean = path.read_bytes()
    data = bytearray(clean)
    if path.suffix == ".json" and rng.random() < 0.8:
        data = json.dumps(damage_value(rng, json.loads(clean))).encode()
    elif rng.random() < 0.1:
        del data[rng.randrange(len(data)) :]
    else:
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(rng.choice([0, max(0, len(data) - 40)]), len(data))
            data[at] = rng.choice([0, 1, 2, 5, 255, *b"9-(,'O", rng.randrange(256)])
    path.write_bytes(data)
    yield
    path.write_bytes(clean)


def attempt(action, *arguments, **options):
    try:
        action(*arguments, **options)
    except DataError:
        return False
    return True


def iterate(path, split, **options):
    with PuzzleDataset(
        path, split, global_batch_size=1, test_set_mode=split == "test", img_size=4, **options
    ) as dataset:
        for batch in dataset:
            dataset.variant(batch.task_id[0])


def test_json(tmp_path):
    rng, path = random.Random(0), Path(shutil.copy(FIXTURES / "puzzle_tasks.json", tmp_path))
    tasks, submission = load_tasks(path), tmp_path / "submission.json"
    submission.write_text(json.dumps({name: [{"attempt_1": [[1]], "attempt_2": [[2, 3]]}] for name in tasks}))
    results = set()
    for _ in range(ROUNDS):
        with damaged(rng, path):
            results.add(attempt(iterate, path, rng.choice(["train", "test"]), augment=1))
            assert puzzle_kind(path) in ("puzzles", None)
            assert any(each.level == "error" for each in check_puzzles([path])) != attempt(load_tasks, path)
        with damaged(rng, submission):
            attempt(score, submission, tasks)
    assert results == {True, False}


def test_arrays(tmp_path):
    rng, folder = random.Random(0), shutil.copytree(FIXTURES / "puzzle_arrays", tmp_path / "arrays")
    files, results = sorted(folder.rglob("*.*")), set()
    for _ in range(ROUNDS):
        with damaged(rng, rng.choice(files)):
            results.add(attempt(iterate, folder, rng.choice(["train", "test"])))
            assert check_puzzles([folder])
    assert results == {True, False}
