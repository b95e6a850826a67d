import contextlib
import hashlib
import json
import os
import shutil
import struct
import subprocess
import sys
import warnings
from functools import partial

import numpy as np
import pytest

from nbkit import Corpus, DataError, DataWarning, MixtureLoader
from tests.mixture import formats
from tests.mixture.formats import EOS, random_documents, source_folder, write_corpus

NARROW = {name: getattr(formats, name) for name in ("raw", "numpy", "llmc", "megatron", "datatrove")}
WIDE = {name: partial(write, dtype="<i4" if name == "megatron" else "<u4") for name, write in NARROW.items()}
WIDE["olmo"] = partial(formats.raw, dtype="<u4", name="0.npy")
NO_EOD = partial(formats.megatron, eod=False)


def load(mixture, data_dir=None, T=16, **options):
    options = {"eos_id": EOS, "stream": False, "device": "cpu"} | options
    return MixtureLoader("train", mixture, T, 64, data_dir=data_dir, **options)


def test_every_format_in_one_mixture_gives_its_tokens_and_its_documents(tmp_path):
    writers = NARROW | {"no_eod": NO_EOD} | {f"wide_{name}": write for name, write in WIDE.items()}
    tokens, numbers = {}, {}
    for seed, (name, write) in enumerate(writers.items()):
        documents = random_documents(seed, top=150_000 if "wide" in name else 60_000)
        tokens[name] = write(source_folder(tmp_path, name), documents)
        numbers[name] = np.repeat(
            range(len(documents)), [len(each) + (name != "no_eod") for each in documents]
        )
    loader = load(dict.fromkeys(writers, 1), tmp_path, sampling="exact")
    for step in range(8):
        inp, tgt, doc = loader.batch(step)
        for row, (name, _, start) in enumerate(loader.locate(step).itertuples(index=False)):
            assert inp[row].tolist() == tokens[name][start : start + 16].tolist()
            assert tgt[row].tolist() == tokens[name][start + 1 : start + 17].tolist()
            assert doc[row].tolist() == (numbers[name][start : start + 16] - numbers[name][start]).tolist()


def test_a_folders_own_shards_come_before_those_of_its_subfolders(tmp_path):
    names = ["C.bin", "b.bin", "z.bin", "a/zz.bin", "a/z/0.bin", "a-b/0.bin"]
    folder = source_folder(tmp_path, "web")
    for name in [*names, ".hidden/0.bin", "._b.bin"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        np.array([500, 501, EOS], "<u2").tofile(folder / name)
    with contextlib.suppress(OSError):  # Windows lets few users make links
        (folder / "loop").symlink_to(folder)
    shards = Corpus(tmp_path, eos_id=EOS, dtype="uint16").shards("web")
    assert [shard.path for shard in shards] == [str(folder / name) for name in names]


def test_real_shards_match_their_published_values(real_data):
    expected = json.loads((real_data / "shards/expected.json").read_text())
    corpus = Corpus(real_data / "shards", eos_id=50256)
    assert corpus.sizes == {name: facts["tokens"] for name, facts in expected.items()}
    for name, facts in expected.items():
        tokens = corpus.read(name, 0, facts["tokens"])
        assert hashlib.sha256(tokens.astype("<i8")).hexdigest() == facts["sha256_int64"]
        source = corpus.source(name)
        assert source.delimiter == facts["delimiter"].split()[0]
        assert len(source.edges(source.shards[0])) - 1 == facts["documents"]


def test_a_raw_shard_that_starts_with_eos_is_read_so(tmp_path):
    formats.joined([[100, 101], [102], [103, 104]], "<u2", before=True).tofile(tmp_path / "0.bin")
    assert load({tmp_path: 1}, T=7).next().doc[0].tolist() == [0, 0, 0, 1, 1, 2, 2]
    assert load({tmp_path: 1}, T=7, delimiter="after").next().doc[0].tolist() == [0, 1, 1, 1, 2, 2, 3]


def test_a_wrong_eos_or_width_is_named(tmp_path):
    formats.raw(tmp_path, random_documents(0), "<u4")
    with pytest.warns(DataWarning, match="EOS id 9 occurs nowhere"):
        load({tmp_path: 1}, eos_id=9, dtype="uint32")
    with pytest.raises(DataError, match=r"declared as uint16, but .* holds uint32"):
        load({tmp_path: 1}, dtype="uint16", delimiter="after")
    with pytest.raises(DataError, match="eos_id is required"):
        load({tmp_path: 1}, eos_id=None)


def test_sources_may_be_paths_globs_and_prefixes_with_awkward_names(tmp_path):
    folder = source_folder(tmp_path, "naïve [v2] set")
    tokens = formats.megatron(folder, random_documents(0))
    for source in (
        folder,
        folder / "0.bin",
        folder / "0",
        folder / "0.idx",
        folder / "*",
        folder.parent / "**/*.bin",
    ):
        assert load({source: 1}, T=tokens.size - 1).next().tgt[0].tolist() == tokens[1:].tolist()
    named = {"phases": [{"weights": {"web": 1}}], "paths": {"web": f"{tmp_path}/tok/{{split}}/*"}}
    assert load(named).describe() == {"web": 1}
    assert load({folder.name: 1}, tmp_path).describe() == {folder.name: 1}


def test_read_runs_across_shards(tmp_path):
    corpus = Corpus(write_corpus(tmp_path, {"a": [30, 0, 50]}))
    whole = np.concatenate([np.fromfile(path, "<u2") for path in sorted(tmp_path.glob("tok/train/a/*"))])
    for start, stop in [(0, 80), (29, 31), (30, 30), (35, 40)]:
        assert corpus.read("a", start, stop).tolist() == whole[start:stop].tolist()
    with pytest.raises(ValueError, match="outside 'a'"):
        corpus.read("a", 0, 81)


@pytest.mark.parametrize("name", NARROW)
@pytest.mark.parametrize("cut", [1, 2])
def test_a_shard_cut_short_is_named(tmp_path, name, cut):
    NARROW[name](tmp_path, random_documents(0))
    shard = next(path for path in tmp_path.iterdir() if path.suffix in (".bin", ".npy", ".ds"))
    os.truncate(shard, shard.stat().st_size - (cut if name != "raw" else 2 * cut - 1))
    with pytest.raises(DataError, match=f"{shard.name}: .*(bytes|cut short)"):
        load({tmp_path: 1})


def test_files_that_are_not_tokens_are_refused(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}], object))
    (tmp_path / "eval.bin").write_bytes(struct.pack("<i", 20240522).ljust(2048, b"\0"))
    formats.megatron(tmp_path, random_documents(0))
    with open(tmp_path / "0.idx", "r+b") as index:
        index.seek(18)
        index.write(struct.pack("<Q", 2**60))
    for name, message in {
        "objects.npy": "not an array of numbers",
        "eval.bin": "evaluation",
        "0.bin": "header claims",
    }.items():
        with pytest.raises(DataError, match=message):
            load({tmp_path / name: 1})


def test_a_shard_that_changes_after_opening_is_an_error(tmp_path):
    loader = load({"a": 1}, write_corpus(tmp_path, {"a": [500]}))
    os.truncate(tmp_path / "tok/train/a/0.bin", 100)
    with pytest.raises(DataError, match="size has changed"):
        loader.next()


@pytest.mark.parametrize("ending", [".bin", ".loss_mask", ".idx"])
def test_a_file_that_is_replaced_is_refused_and_one_that_is_touched_or_copied_is_not(tmp_path, ending):
    def write(folder, documents):
        folder.mkdir()
        formats.indexed(folder / "0", documents)
        (np.concatenate(documents) % 2 == 0).tofile(folder / "0.loss_mask")
        return folder / f"0{ending}"

    def contents():
        source.release()
        return shard.read(0, 9).tolist(), shard.mask.read(0, 9).tolist(), source.edges(shard).tolist()

    documents = random_documents(0, count=9000)
    path, other = write(tmp_path / "a", documents), write(tmp_path / "b", documents[::-1])
    source = Corpus(paths={"a": path.parent}, eos_id=EOS).source("a")
    [shard] = source.shards
    wanted, copy = contents(), shutil.copy(path, tmp_path / "copy")
    os.utime(path, (0, 0))
    assert contents() == wanted
    os.replace(other, path)
    with pytest.raises(DataError, match=rf"0\{ending}: it has changed since it was opened"):
        contents()
    os.replace(copy, path)
    assert contents() == wanted


def test_a_source_that_is_half_published_is_refused(tmp_path):
    write_corpus(tmp_path, {"a": [50], "b": [50]})
    (tmp_path / "tok/.sources").mkdir()
    (tmp_path / "tok/.sources/a.unfinished").touch()
    for options in ({"data_dir": tmp_path}, {"paths": {"web": tmp_path / "tok/train/a/*.bin"}}):
        with pytest.raises(DataError, match="run the same command again"):
            Corpus(**options)
    assert Corpus(tmp_path, sources=["b"]).sizes == {"b": 50}


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on descriptors")
@pytest.mark.slow
def test_five_thousand_shards_need_few_descriptors(tmp_path):
    write_corpus(tmp_path, {"a": [17] * 5000})
    program = """
import resource, sys, nbkit
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
loader = nbkit.MixtureLoader("train", {"a": 1}, 16, 5000, data_dir=sys.argv[1], sampling="exact")
assert len(loader.batch(0).inp.unique(dim=0)) == 5000 and loader.state_dict()
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)


def test_damaged_files_give_a_result_or_a_data_error(tmp_path):
    rng, outcomes = np.random.default_rng(0), set()
    writers = [*NARROW.values(), *WIDE.values(), NO_EOD, NO_EOD, NO_EOD]
    for turn in range(int(os.environ.get("NBKIT_FUZZ", 300))):
        folder = source_folder(tmp_path, str(turn % len(writers)))
        writers[turn % len(writers)](folder, random_documents(0, count=8))
        path = rng.choice(sorted(folder.iterdir()))
        content = bytearray(path.read_bytes())
        for _ in range(rng.integers(1, 4)):
            at, count = rng.integers(min(len(content), rng.choice([40, 400])) + 1), rng.integers(1, 9)
            content[at : at + count * (rng.random() < 0.9)] = rng.choice(
                [rng.bytes(count), b"\xff" * count, b""]
            )
        path.write_bytes(content)
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            try:
                with load({folder: 1}, T=8) as loader:
                    outcomes.add(loader.next().doc.shape)
                source = Corpus(paths={"a": folder}, eos_id=EOS).source("a")
                assert (np.diff(source.edges(source.shards[0])) > 0).all()
            except DataError:
                outcomes.add("refused")
    assert outcomes == {(64, 8), "refused"}
