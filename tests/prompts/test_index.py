import gzip
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from nbkit import DataError, PromptLoader, RLJSONLDataset
from nbkit.formats.records import Records
from tests.prompts.helpers import TOKENIZER, numbered, read_jsonl, reference, text_of


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NBKIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/prompts"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").mkdir()
    return numbered(tmp_path / "data/a.jsonl", 30)


def opened(path):
    return RLJSONLDataset(path, reference(), 9)


def records(dataset):
    [batch] = PromptLoader(dataset, len(dataset), shuffle=False, prefetch=0)
    return batch["records"]


def test_the_index_is_made_once_and_outside_the_datas_folder(path, cache, monkeypatch):
    opened(path)
    monkeypatch.setattr(Records, "blocks", None)
    assert records(opened(path)) == read_jsonl(path)
    assert list(path.parent.iterdir()) == [path]
    assert len(list(cache.iterdir())) == 1


def test_a_changed_file_is_indexed_again_even_with_its_old_size_and_time(path, cache):
    before, old = path.stat(), RLJSONLDataset(path, TOKENIZER, 9)
    assert text_of(old[0]) == "row 0"
    path.write_bytes(b"".join(reversed(path.read_bytes().splitlines(keepends=True))))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert text_of(RLJSONLDataset(path, TOKENIZER, 9)[0]) == "row 29"
    with pytest.raises(DataError, match="changed while it was being read"):
        old.record(0)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_run_survives_a_touched_file_and_a_cleared_cache(path, cache, pack):
    path.write_bytes(pack(path.read_bytes()))
    dataset = opened(path)
    os.utime(path, (0, 0))
    assert dataset.record(3)["n"] == 3
    shutil.rmtree(cache)
    assert dataset.record(4)["n"] == 4


def test_it_needs_no_cache_that_can_be_written(path, monkeypatch):
    monkeypatch.setenv("NBKIT_CACHE", str(path / "below a file"))
    assert records(opened(path)) == read_jsonl(path)


def test_several_fill_one_cache_at_once(path, cache):
    path.write_bytes(gzip.compress(numbered(path, 5000).read_bytes()))
    with ThreadPoolExecutor(4) as pool:
        assert [dataset.record(-1)["n"] for dataset in pool.map(opened, [path] * 4)] == [4999] * 4
    assert sorted(file.suffix for file in cache.iterdir()) == [".jsonl", ".npy"]
