import json

import numpy as np
import pytest
from numpy.lib import format as npy

from nbkit import DataError, PuzzleDataset
from tests.puzzles.plain import assert_same, random_groups, write_arrays, write_json


@pytest.fixture
def folder(tmp_path):
    return write_arrays(tmp_path, random_groups(np.random.default_rng(0), 3, pairs=(2, 3)))


def read(folder):
    return list(PuzzleDataset(folder, test_set_mode=True))


def edit(folder, field, change):
    path = folder / f"train/train__{field}.npy"
    np.save(path, change(np.load(path)))


@pytest.mark.parametrize("change", [np.asfortranarray, lambda array: array.astype(">i8"), np.uint16])
def test_any_integers_in_any_order(folder, change):
    clean = read(folder)
    for field in ("inputs", "labels", "puzzle_identifiers", "puzzle_indices", "group_indices"):
        edit(folder, field, change)
    assert_same(read(folder), clean)


def test_a_declared_ignore_label_passes_through(tmp_path):
    pair = np.full(81, 3), np.full(81, -100)
    write_arrays(tmp_path, [[(0, [pair])]], seq_len=81, vocab_size=11, ignore_label_id=-100)
    [batch] = PuzzleDataset(tmp_path, global_batch_size=1, output_mode="sequence")
    assert batch["labels"].unique().tolist() == [-100]


@pytest.mark.parametrize(
    ("field", "change", "cause"),
    [
        ("inputs", lambda array: array.astype(object), "not an array of numbers"),
        ("inputs", np.float32, "holds float32"),
        ("inputs", lambda array: array + 1, "example 0: token 12"),
        ("labels", lambda array: array.astype(int) - 256, "token -2"),
        ("labels", lambda array: array[1:], "its shape"),
        ("puzzle_indices", lambda array: array[:-1], "must rise"),
        ("puzzle_indices", lambda array: np.insert(array, 1, 0), "index 1 is 0"),
        ("group_indices", lambda array: array + 1, "index 0 is 1"),
        ("puzzle_identifiers", lambda array: array[1:], "for each of the"),
        ("puzzle_identifiers", np.negative, "ids from -"),
    ],
)
def test_a_damaged_array_is_named(folder, field, change, cause):
    edit(folder, field, change)
    with pytest.raises(DataError, match=f"train__{field}.*{cause}"):
        read(folder)


def test_a_header_that_claims_too_much(folder):
    path = folder / "train/train__group_indices.npy"
    with open(path, "wb") as file:
        npy.write_array_header_1_0(file, {"descr": "<i8", "fortran_order": False, "shape": (2**60,)})
    with pytest.raises(DataError, match=r"group_indices.npy: damaged"):
        read(folder)
    path.write_bytes(b"\x93NUMPY\x02\x00\xff\xff\xff\xff")
    with pytest.raises(DataError, match="damaged"):
        read(folder)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"nbkit_format": 2}, "format 2.*Upgrade"),
        ({"seq_len": "900"}, "seq_len"),
        ({"sets": ["../train"]}, "sets must be"),
        ({"sets": ["all"]}, r"all__inputs\.npy: cannot be read"),
    ],
)
def test_bad_metadata(folder, change, cause):
    path = folder / "train/dataset.json"
    write_json(path, json.loads(path.read_text()) | change)
    with pytest.raises(DataError, match=cause):
        read(folder)
