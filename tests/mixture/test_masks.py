import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from nbkit import Corpus, DataError

STORED = Path(__file__).parents[1] / "fixtures/v2/loss_masks"  # never remake it
TOKENS = np.array([700, 800, 900, 0] * 50, "<u4")
MASK = np.array([0, 0, 1, 1] * 50, bool)


@pytest.fixture
def olmo(tmp_path):
    for part in range(2):
        TOKENS.tofile(tmp_path / f"token_ids_part_000{part}.npy")
        MASK.tofile(tmp_path / f"labels_mask_part_000{part}.npy")
    return tmp_path


def shards(path):
    return Corpus(eos_id=0, dtype="uint32", paths={"a": path}).shards("a")


@pytest.mark.parametrize("pattern", ["", "*.npy", "token_ids_*.npy"])
def test_olmos_masks_are_found_however_the_tokens_are_named(olmo, pattern):
    assert [shard.mask_path for shard in shards(olmo / pattern)] == sorted(map(str, olmo.glob("labels*")))


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (MASK[1:].tofile, "labels_mask_part_0001.npy: .* 199 for the 200 tokens of token_ids_part_0001.npy"),
        (lambda path: np.save(path, MASK), "labels_mask_part_0001.npy: a loss mask has no header"),
        (Path.unlink, r"none beside 1 shard \(token_ids_part_0001.npy\)"),
    ],
)
def test_a_damaged_or_lost_mask_is_refused_by_name(olmo, damage, problem):
    damage(olmo / "labels_mask_part_0001.npy")
    with pytest.raises(DataError, match=problem):
        shards(olmo)


def test_a_mask_with_no_shard_is_named(olmo):
    (olmo / "token_ids_part_0001.npy").unlink()
    with pytest.raises(DataError, match=r"like these loss masks: labels_mask_part_0001\.npy"):
        shards(olmo)


def test_masks_of_format_1_open():
    [shard] = Corpus(STORED).shards("sums")
    trained = shard.read(0, shard.tokens)[np.fromfile(shard.mask_path, bool)]
    assert trained.tolist() == [223, 18, 0, 352, 0, 367, 0]  # " 0", " 2" and " 4", each with EOS


def test_a_later_format_and_the_loss_of_every_mask_are_refused(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "data") / "tok/train/sums"
    (folder / "00000.loss_mask").unlink()
    with pytest.raises(DataError, match=r"none beside 1 shard \(00000.bin\)"):
        Corpus(tmp_path / "data")
    (folder / "nbkit.json").write_text(json.dumps({"format": 1, "mask_format": 2}))
    with pytest.raises(DataError, match=r"mask_format 2.*Upgrade nbkit"):
        Corpus(tmp_path / "data")
