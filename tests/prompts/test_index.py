import gzip
import os
import random
import subprocess
import sys

import pytest

from nbkit import DataError, DataWarning, PromptLoader, RLJSONLDataset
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
    assert len(list(cache.iterdir())) == 1
    for read in (old.__getitem__, old.record):
        with pytest.raises(DataError, match="changed while it was being read"):
            read(0)


def test_a_run_survives_a_touched_file_and_a_cleared_cache(path, cache):
    dataset = RLJSONLDataset(path, TOKENIZER, 9)
    os.utime(path, (0, 0))
    assert dataset.record(3)["n"] == 3
    next(cache.iterdir()).unlink()
    assert dataset.record(4)["n"] == 4


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_damaged_index_is_made_again(path, cache, pack):
    expected, rng = read_jsonl(path), random.Random(0)
    path.write_bytes(pack(path.read_bytes()))
    dataset = opened(path)
    [home] = cache.iterdir()
    good = home.read_bytes()
    for turn in range(int(os.environ.get("NBKIT_FUZZ", 60))):
        damaged, at = bytearray(good), rng.randrange(len(good)) if turn else 0
        damaged[at : at + rng.choice([1, 1, 8, len(good)])] = rng.randbytes(rng.choice([0, 1, 1, 8]))
        home.write_bytes(damaged)
        assert records(opened(path) if turn % 2 else dataset) == expected


def test_a_cache_that_cannot_be_written_is_a_warning(path, monkeypatch):
    monkeypatch.setenv("NBKIT_CACHE", str(path / "below a file"))
    with pytest.warns(DataWarning, match="Set NBKIT_CACHE"):
        assert records(opened(path)) == read_jsonl(path)


FILL = """
import sys, pathlib, numpy
from nbkit.prompts.index import IndexedFile
print(flush=True), input()
for _ in range(20):
    file = IndexedFile(pathlib.Path(sys.argv[1]))
    file._open(rebuild=True)
    assert next(file.read(numpy.array([4999]))).data.startswith(b'{"text": "row 4999"')
"""


def test_two_processes_fill_one_cache(path, cache):
    path.write_bytes(gzip.compress(numbered(path, 5000).read_bytes()))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    runs = [
        subprocess.Popen([sys.executable, "-W", "error::UserWarning", "-c", FILL, path], **pipes)
        for _ in "ab"
    ]
    for run in runs:
        run.stdout.readline()
    for run in runs:
        run.stdin.write(b"\n")
    assert [(run.communicate()[0], run.returncode) for run in runs] == [(b"", 0)] * 2
    assert len(list(cache.iterdir())) == 1
