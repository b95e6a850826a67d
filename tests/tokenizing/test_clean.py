import errno
import gzip
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from filelock import FileLock

from nbkit import SAMPLES, Corpus, DataError, DataWarning, check, clean, cli, tokenize
from nbkit.tokenizing import clean as module
from tests.mixture import formats
from tests.mixture.formats import EOS, random_documents, source_folder, write_corpus

TOKENIZER = SAMPLES / "tok/tokenizer"


def contents(folder):
    files = (path for path in sorted(Path(folder).rglob("*")) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def at(file, *offsets):
    return pd.DataFrame({"file": str(file), "offset": offsets})


def first_shard(data, source="a", split="train"):
    return data / "tok" / split / source / "0.bin"


@pytest.mark.parametrize("name", formats.EVERY_FORMAT)
def test_the_copy_is_what_writing_only_the_other_documents_gives(tmp_path, monkeypatch, name):
    monkeypatch.setattr(module, "_CHUNK_TOKENS", 37)
    write = formats.EVERY_FORMAT[name]
    for seed, share in enumerate([0.05, 0.5, 0.9]):
        rng, documents, data = np.random.default_rng(seed), random_documents(seed), tmp_path / f"data{seed}"
        tokens = write(source_folder(data, "a"), documents)
        marks = (tokens.size - sum(map(len, documents))) // len(documents)
        owners = np.repeat(range(len(documents)), [len(each) + marks for each in documents])
        [shard] = Corpus(data, eos_id=EOS).shards("a")
        mask = rng.random(tokens.size) < 0.5
        mask.tofile(Path(shard.path).with_suffix(".loss_mask"))
        going = [*np.flatnonzero(rng.random(len(documents)) < share), [0, 39, 20][seed]]
        offsets = [rng.choice(np.flatnonzero(owners == number)) for number in rng.permutation(going * 2)]
        before = contents(data)

        removed = clean(data, at(shard.path, *offsets), tmp_path / f"out{seed}", eos_id=EOS)

        expected = source_folder(tmp_path / f"expected{seed}", "a")
        write(expected, [each for number, each in enumerate(documents) if number not in going])
        mask[~np.isin(owners, going)].tofile((expected / Path(shard.path).name).with_suffix(".loss_mask"))
        wanted, found = contents(expected), contents(tmp_path / f"out{seed}/tok/train/a")
        assert set(found) == {*wanted, "nbkit.json"}
        for file, content in wanted.items():
            if file.endswith(".csv.gz"):  # an id numbers its document, and stays as it was
                old, new = (gzip.decompress(each).splitlines() for each in (content, found[file]))
                assert [line.split(b",")[:2] for line in old] == [line.split(b",")[:2] for line in new]
                kept = [f'"#{n}, é",a.gz,{n}'.encode() for n in range(len(documents)) if n not in going]
                assert [line.split(b",", 2)[2] for line in new] == kept
            elif file.endswith(".metadata"):
                assert found[file].splitlines()[:2] == content.splitlines()
            else:
                assert found[file] == content, file
        assert removed["offset"].tolist() == [owners.searchsorted(number) for number in sorted(set(going))]
        assert Corpus(tmp_path / f"out{seed}").sizes == {"a": tokens.size - removed["tokens"].sum()}
        assert contents(data) == before


def test_real_shards_of_every_format_lose_their_documents(tmp_path, real_data):
    corpus = Corpus(real_data / "shards", eos_id=50256)
    places = pd.concat(
        at(source.shards[0].path, 0, 4000, source.tokens - 1) for source in corpus.sources.values()
    )
    clean(corpus, places, tmp_path / "out")
    for name, source in Corpus(tmp_path / "out").sources.items():
        old = corpus.source(name)
        assert (source.delimiter, source.shards[0].format) == (old.delimiter, old.shards[0].format)
        edges = old.edges(old.shards[0])
        documents = np.split(corpus.read(name, 0, old.tokens), edges[1:-1])
        del documents[-1], documents[edges.searchsorted(4000, "right") - 1], documents[0]
        assert np.array_equal(source.shards[0].read(0, source.tokens), np.concatenate(documents))
        assert np.diff(source.edges(source.shards[0])).tolist() == list(map(len, documents))


def test_origins_the_tokenizer_and_val_come_along_and_the_list_says_what_went_and_why(tmp_path):
    texts = [f"Note {number} is {'spam' if number % 7 == 3 else 'fine'}." for number in range(200)]
    (file := tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    tokenize({"a": file}, tmp_path / "data", tokenizer=TOKENIZER, val_fraction=0.3)
    train, val = Corpus(tmp_path / "data"), Corpus(tmp_path / "data", "val")
    spam = pd.concat([train.find("spam"), val.find("spam")]).assign(kind="spam")
    again = spam[:1].assign(kind="ugly", detail="by eye")
    of_a_shard = spam[:1].assign(kind="eos", offset=pd.NA)
    removed = clean(tmp_path / "data", pd.concat([again, spam, of_a_shard]), tmp_path / "out")

    listed = [json.loads(line) for line in (tmp_path / "out/removed.jsonl").read_text().splitlines()]
    assert sorted(each["row"] for each in listed) == sorted(removed["row"]) == list(range(3, 200, 7))
    assert [each["kind"] for each in listed] == ["ugly"] + ["spam"] * (len(listed) - 1)
    assert (listed[0]["detail"], listed[0]["origin"]) == ("by eye", str(file))
    copies = [Corpus(tmp_path / "out", split) for split in ("train", "val")]
    left = pd.concat(copy.documents(copy.find("Note", None)) for copy in copies).sort_values("row")
    assert list(zip(left["row"], left["text"], strict=True)) == [
        each for each in enumerate(texts) if "fine" in each[1]
    ]
    assert not any(name.startswith("tok/.") for name in contents(tmp_path / "out"))


def test_untouched_shards_are_linked_or_else_copied(tmp_path, monkeypatch):
    data = write_corpus(write_corpus(tmp_path / "data", {"a": [300], "b": [300]}), {"a": [50]}, "test")
    clean(data, at(first_shard(data), 9), tmp_path / "linked")
    assert first_shard(tmp_path / "linked", "b").samefile(first_shard(data, "b"))
    assert first_shard(tmp_path / "linked", split="test").samefile(first_shard(data, split="test"))
    assert not (tmp_path / "linked/tok/meta.json").samefile(data / "tok/meta.json")

    def refuse(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", refuse)
    clean(data, at(first_shard(data), 9), tmp_path / "copied")
    assert contents(tmp_path / "copied") == contents(tmp_path / "linked")


def test_sources_from_elsewhere_make_a_data_folder(tmp_path):
    for name in ("train", "val"):
        formats.joined([[100], [101, 102], [103]], "<u4", before=True).tofile(tmp_path / f"{name}.tokens")
    settings = {"eos_id": EOS, "dtype": "uint32", "delimiter": "before"}
    corpus = Corpus(paths={"my web": tmp_path / "{split}.tokens"}, **settings)
    clean(corpus, corpus.find([101]), tmp_path / "out")
    copy = Corpus(tmp_path / "out")
    assert copy.read("my web", 0, copy.sizes["my web"]).tolist() == [EOS, 100, EOS, 103]
    assert (copy.source("my web").delimiter, copy.validation().sizes) == ("before", {"my web": 7})


def test_the_held_out_files_beside_loose_shards_become_splits(tmp_path):
    (tmp_path / "web").mkdir()
    for name in (splits := ("train", "val", "test")):
        formats.indexed(tmp_path / "web" / name, [[100, EOS], [101, EOS]])
    with pytest.warns(DataWarning, match="Left out"):
        clean(tmp_path / "web", at(tmp_path / "web/train.bin", 0), tmp_path / "out", eos_id=EOS)
    copies = [formats.read_megatron(tmp_path / "out/tok" / name / "web" / name) for name in splits]
    assert copies == [[[101, EOS]], *[[[100, EOS], [101, EOS]]] * 2]
    assert Corpus(tmp_path / "out").validation().sizes == {"web": 4}


def test_a_run_of_eos_goes_whole_and_so_does_a_source_with_nothing_left(tmp_path):
    data = write_corpus(tmp_path / "data", {"a": [9], "b": [1]})
    np.array([100, EOS, *[EOS] * 100_000, 101, EOS], "<u2").tofile(first_shard(data))
    clean(data, pd.concat([at(first_shard(data), 70_000), at(first_shard(data, "b"), 0)]), tmp_path / "out")
    assert np.fromfile(first_shard(tmp_path / "out"), "<u2").tolist() == [100, EOS, 101, EOS]
    assert Corpus(tmp_path / "out").folders == ["a"]


@pytest.mark.parametrize("inner", ["", "tok", "tok/train"])
def test_no_places_give_a_whole_copy(tmp_path, inner):
    data = write_corpus(tmp_path / "data", {"a": [300]})
    assert clean(data / inner, Corpus(data).find([1]), tmp_path / "out").empty
    assert first_shard(tmp_path / "out").read_bytes() == first_shard(data).read_bytes()


def test_what_would_lose_data_is_refused_and_leaves_nothing(tmp_path):
    data = write_corpus(tmp_path / "data", {"a": [300]})
    np.arange(100, 400, dtype="<u2").tofile(endless := data / "tok/train/a/1.bin")
    before, good = contents(tmp_path), at(first_shard(data), 9)
    for places, out, problem in [
        (good, data, "exists already"),
        (good, data / "tok/train/new", "among the shards"),
        (at(first_shard(data), 300), tmp_path / "out", "offset 300 lies outside"),
        (at(tmp_path / "other.bin", 0), tmp_path / "out", r"other\.bin: not a shard of"),
        (at(endless, 5), tmp_path / "out", r"1\.bin: it has no EOS"),
        (None, tmp_path / "out", "columns file and offset"),
        (good[["file"]], tmp_path / "out", "columns file and offset"),
    ]:
        with pytest.raises(ValueError, match=problem):
            clean(data, places, out)
    with pytest.raises(DataError, match="two sources read it"):
        clean(data, good, tmp_path / "out", paths={"again": first_shard(data)})
    assert contents(tmp_path) == before and os.listdir(tmp_path) == ["data"]
    (tmp_path / ".out.partial").mkdir()
    with FileLock(tmp_path / ".out.partial/lock"), pytest.raises(DataError, match="another process"):
        clean(data, good, tmp_path / "out")


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files, and SIGKILL")
def test_a_full_disk_or_a_kill_leaves_no_copy_and_the_next_try_works(tmp_path):
    data = write_corpus(tmp_path / "data", {"a": [300, 30_000]})
    places = pd.concat([at(first_shard(data), 9), at(data / "tok/train/a/1.bin", 9)])
    program = f"""
import os, resource, signal, sys, nbkit
job = lambda: nbkit.clean("data", {places.to_dict("list")}, "out")
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (9000, -1))
try:
    job()
except nbkit.DataError as error:
    print(error, os.listdir(), flush=True)
resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
sys.addaudithook(lambda name, args: name == "os.rename" and "1.bin" in str(args) and signal.raise_signal(9))
job()
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert "nothing was changed" in done.stdout and done.stdout.endswith("['data']\n"), done.stderr
    assert done.returncode == -signal.SIGKILL and not (tmp_path / "out").exists()
    assert len(clean(data, places, tmp_path / "out")) == 2
    assert sorted(os.listdir(tmp_path)) == ["data", "out"] and len(contents(tmp_path / "out/tok/train")) == 3


ITEM = "A baker sold 48 loaves on Monday and half as many on Tuesday. How many loaves did she sell in all?"


@pytest.fixture
def spoilt(tmp_path, monkeypatch):
    """The texts that should be left of `data`, whose two sources have each kind of fault."""
    monkeypatch.chdir(tmp_path)
    good = [f"Note {number}, which is about nothing but the number {number * 37}." for number in range(60)]
    texts = {
        "a": [*good[:30], good[3], "Buy" + " it now," * 200],
        "b": [*good[30:], good[4], f"Help! {ITEM}"],
    }
    for name, each in {**texts, "bench": [ITEM]}.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in each))
    tokenize({name: f"{name}.jsonl" for name in texts}, "data", tokenizer=TOKENIZER, val_fraction=0)
    return good


def test_the_command_takes_out_what_check_finds(spoilt, capsys):
    assert cli.main(["clean", "data", "--out", "all", "--against", "bench.jsonl"]) == 0
    assert "without 4 documents" in capsys.readouterr().out
    copy = Corpus("all")
    texts = "".join(
        copy.load_tokenizer().decode(copy.read(name, 0, size)) for name, size in copy.sizes.items()
    )
    assert texts.split("<|endoftext|>")[:-1] == spoilt and check("all", against="bench.jsonl").empty

    assert cli.main(["clean", "data", "--out", "some", "--drop", "duplicate"]) == 0
    assert "left in: train/a: repetition" in capsys.readouterr().out
    assert check("some")["kind"].tolist() == ["repetition"]
    for more, problem in [
        (["--out", "all"], "exists already"),
        (["--out", "new", "--drop", "contamination"], "--against"),
        (["--out", "new", "--drop", "duplicate", "--against", "bench.jsonl"], "would stay"),
    ]:
        assert cli.main(["clean", "data", *more]) == 1 and problem in capsys.readouterr().err


@pytest.mark.slow
def test_two_ranks_write_what_one_does(spoilt, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    words = ["clean", "data", "--against", "bench.jsonl", "--out"]
    launch = ["torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
    said = subprocess.check_output([sys.executable, "-m", *launch, "-m", "nbkit", *words, "two"], text=True)
    assert cli.main([*words, "one"]) == 0
    assert contents("two") == contents("one") and said.count("Wrote") == 1
