import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import nbkit
from nbkit import SAMPLES, Corpus, DataError, DataWarning, check
from nbkit.analysis.tokens import stats
from nbkit.formats.tokenizer import Tokenizer
from tests.analysis.tokens.test_contamination import TOKENIZER, prose
from tests.mixture import formats
from tests.mixture.formats import EOS, source_folder

ITEM = "A ferry takes 40 cars across the bay on each trip. How many trips does it need for 280 cars?"


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(stats, "CHUNK", 333)
    monkeypatch.setattr(stats, "_MARGINS_PER_CHUNK", 0)


def noise(rng, size):
    return rng.integers(100, 60_000, size).tolist()


def numbers(found, kind, sources):
    """(source, the document's number in it) for each row of a kind. `sources` has each one's documents."""
    rows = found[found["kind"] == kind]
    ends = {name: np.cumsum([len(each) + 1 for each in documents]) for name, documents in sources.items()}
    return [
        (name, ends[name].searchsorted(at, "right"))
        for name, at in zip(rows.source, rows.offset, strict=True)
    ]


def plainly_loops(ids):
    for period in range(1, 65):
        length = period
        for place in range(period, len(ids)):
            length = length + 1 if ids[place] == ids[place - period] else period
            if length >= max(256, 16 * period):
                return True
    return False


@pytest.mark.parametrize("seed", range(4))
def test_duplicates_are_those_of_a_plain_set_across_formats_and_widths(tmp_path, small_chunks, seed):
    rng = np.random.default_rng(seed)
    pool = [rng.integers(100, 103, size).tolist() for size in [*rng.integers(2, 6, 40), 700, 700, 1500]]
    writers = {
        "a": formats.raw,
        "b": formats.llmc,
        "c": lambda *given: formats.megatron(*given, dtype="<i4"),
        "d": lambda *given: formats.datatrove(*given, dtype="<u4"),
    }
    sources = {name: [pool[each] for each in rng.integers(len(pool), size=50)] for name in writers}
    seen, wanted = [], []
    for name, documents in sources.items():
        writers[name](source_folder(tmp_path, name), documents)
        for number, document in enumerate(documents):
            wanted += [(name, number)] * (document in seen)
            seen.append(document)
    found = check(tmp_path, eos_id=EOS)
    assert numbers(found, "duplicate", sources) == wanted and len(found) == len(wanted) > 100
    assert found.attrs["documents"] == dict.fromkeys(sources, 50)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("write", [formats.raw, formats.llmc])
def test_loops_are_those_of_a_plain_search(tmp_path, small_chunks, write, seed):
    rng, documents = np.random.default_rng(seed), []
    for period in rng.choice([1, 2, 3, 6, 13, 16, 17, 40, 64, 65], 30).tolist():
        size = max(256, 16 * period) + rng.choice([-100, -1, 0, 1, 500])
        loop = (noise(rng, period) * size)[:size]
        documents.append([*noise(rng, rng.choice([0, 1, 90])), *loop, *noise(rng, rng.choice([0, 5]))])
    documents += [[101, 102, 103]] * 200  # copies, which are no loop
    write(source_folder(tmp_path, "a"), documents)
    wanted = [("a", number) for number, each in enumerate(documents) if plainly_loops(each)]
    assert numbers(check(tmp_path, eos_id=EOS), "repetition", {"a": documents}) == wanted
    assert 5 < len(wanted) < 28


@pytest.mark.parametrize("write", [formats.raw, formats.llmc])
def test_a_run_of_eos_has_one_place_and_cleaning_takes_only_it(tmp_path, small_chunks, write):
    rng = np.random.default_rng(0)
    first, second = noise(rng, 50), noise(rng, 50)
    write(source_folder(tmp_path / "data", "a"), [first, *[[]] * 2000, second])
    corpus = Corpus(tmp_path / "data", eos_id=EOS)
    found = check(corpus)
    assert found["kind"].tolist() == ["repetition"] and f"<id {EOS}>" in found["detail"][0]
    nbkit.clean(corpus, found, tmp_path / "clean")
    left = Corpus(tmp_path / "clean", eos_id=EOS)
    assert sorted(left.read("a", 0, left.sizes["a"])) == sorted([*first, *second, EOS, EOS])


@pytest.mark.parametrize("seed", range(3))
def test_validation_text_is_found_whole_quoted_or_in_part(tmp_path, small_chunks, seed):
    rng = np.random.default_rng(seed)
    licence = noise(rng, 200)
    val = [noise(rng, size) for size in (1, 3, 12, 40, 900, 900, 900, 30_000)] + [licence]
    leaks = [
        *val[:3],
        [*noise(rng, 500), *val[3], *noise(rng, 500)],
        val[4][300:500],
        [*noise(rng, 900), *val[5][:600]],
        [*noise(rng, 9000), *val[7][:3000]],
    ]
    sound = [[*licence, *noise(rng, 20)] for _ in range(11)]
    sound += [[*noise(rng, 900), *val[6][:100]], [*val[1], *noise(rng, 9)], noise(rng, 2)]
    sources = {"leaky": leaks, "sound": sound}
    for name, documents in sources.items():
        formats.raw(source_folder(tmp_path, name), documents)
    formats.raw(source_folder(tmp_path, "other", "val"), val)
    found = check(tmp_path, eos_id=EOS)
    assert numbers(found, "validation", sources) == [("leaky", number) for number in range(len(leaks))]
    assert found["detail"][2] == "a copy of the val document in other, 0.bin, token 6"
    assert check(tmp_path, eos_id=EOS, split="val").empty


def test_a_val_file_beside_loose_shards_is_compared_with_them(tmp_path):
    documents = formats.random_documents(0)
    formats.raw(tmp_path, documents, name="train.bin")
    formats.raw(tmp_path, documents[:3], name="val.bin")
    for data in (tmp_path, [tmp_path / "train.bin", tmp_path / "val.bin"]):
        assert check(data, eos_id=EOS)["kind"].tolist() == ["validation"] * 3


def test_no_shard_is_compared_with_itself():
    assert check(SAMPLES / "tok/val/math").empty
    with pytest.raises(DataError, match="in two sources"):
        check([SAMPLES / "tok/train/math", SAMPLES / "tok/train/math/00000.bin"])


def test_each_broken_shard_is_named_and_the_rest_are_still_checked(tmp_path):
    formats.write_corpus(tmp_path, {"sound": [2000], "endless": [300]})
    (tmp_path / "tok/meta.json").write_text(json.dumps({"eos_id": EOS, "vocab_size": 60_000}))
    np.arange(100, 900, dtype="<u2").tofile(source_folder(tmp_path, "endless") / "1.bin")
    formats.raw(source_folder(tmp_path, "stray"), [[500, 65_000]])
    formats.raw(source_folder(tmp_path, "strays"), [list(range(60_000, 60_300))])
    formats.megatron(source_folder(tmp_path, "cut"), formats.random_documents(0))
    os.truncate(tmp_path / "tok/train/cut/0.bin", 100)
    source_folder(tmp_path, "empty")
    found = check(tmp_path)
    places = [(each.kind, os.path.relpath(each.file, tmp_path / "tok/train")) for each in found.itertuples()]
    wanted = [
        ("format", "cut/0"),
        ("vocabulary", "stray/0"),
        ("vocabulary", "strays/0"),
        ("eos", "endless/1"),
    ]
    assert places == [(kind, os.path.normpath(f"{name}.bin")) for kind, name in wanted]
    assert found["offset"].isna().all() and "1 of 3 ids" in found["detail"][1]


def test_a_shard_of_another_tokenizer_is_named(tmp_path):
    texts = [prose(number) for number in range(200)]
    other = Tokenizer.train(texts, 600)
    formats.raw(source_folder(tmp_path, "a"), TOKENIZER.encode(texts[:100]))
    formats.raw(source_folder(tmp_path, "a"), other.encode(texts[100:]), name="1.bin")
    [row] = check(tmp_path, eos_id=EOS, tokenizer=TOKENIZER).itertuples()
    assert row.kind == "tokenizer" and row.file.endswith("1.bin")


def test_every_copy_of_a_benchmarks_item_leads_to_its_row_and_can_be_cleaned(tmp_path):
    texts = [*map(prose, range(20)), *[f"Help! {ITEM.upper()} Thanks."] * 150, prose(99) + " buy now," * 200]
    (tmp_path / "web.jsonl").write_text("\n".join(json.dumps({"text": each}) for each in texts))
    nbkit.tokenize({"web": tmp_path / "web.jsonl"}, tmp_path / "data", tokenizer=TOKENIZER, val_fraction=0)
    against = {"sums": [prose(500), ITEM]}
    found = check(tmp_path / "data", against=against)
    rows = Corpus(tmp_path / "data").documents(found).groupby("kind")["row"].agg(list).to_dict()
    assert rows == {"contamination": [*range(20, 170)], "duplicate": [*range(21, 170)], "repetition": [170]}
    assert found.attrs["benchmarks"] == {"sums": {"items": 2, "found": [1]}}
    nbkit.clean(tmp_path / "data", found, tmp_path / "clean")
    assert check(tmp_path / "clean", against=against).empty


def test_a_sample_takes_no_part_of_a_document_for_a_copy(tmp_path):
    rng = np.random.default_rng(0)
    shared = noise(rng, 999)
    documents = [[*shared[:500], 100 + number, *shared[500:]] for number in range(64)]
    formats.megatron(source_folder(tmp_path, "a"), documents)
    found = check(tmp_path, eos_id=EOS, delimiter="index", sample=1600)
    assert found.empty and found.attrs["read"] == {"a": 1600}


def test_wrong_arguments_are_named(tmp_path):
    with pytest.raises(DataError, match="nowhere: is no data folder"):
        check(tmp_path / "nowhere")
    with pytest.raises(ValueError, match="eos_id to Corpus"):
        check(Corpus(), eos_id=3)
    formats.raw(source_folder(tmp_path, "a"), [[100, 101]])
    with pytest.raises(DataError, match="tokenizer="):
        check(tmp_path, eos_id=EOS, against=[ITEM])
    with pytest.warns(DataWarning, match="occurs nowhere"):
        assert check(tmp_path, eos_id=9)["kind"].tolist() == ["eos"]


def test_the_samples_are_sound():
    assert check(SAMPLES).empty


@pytest.mark.slow
def test_real_code_and_prose_come_back_nearly_empty(real_data, tmp_path):
    files = sorted(Path(pd.__file__).parent.glob("core/**/*.py"))
    code = [json.dumps({"text": text}) for file in files if (text := file.read_text("utf-8")).strip()]
    (tmp_path / "code.jsonl").write_text("\n".join(code))
    sources = {"code": tmp_path / "code.jsonl", "sums": real_data / "prompts/gsm8k_train.jsonl"}
    nbkit.tokenize(sources, tmp_path / "data", tokenizer=TOKENIZER)
    found = check(tmp_path / "data")  # pandas does copy some long docstrings from file to file
    assert set(found["source"]) <= {"code"} and len(found) < 0.03 * len(code)


@pytest.mark.slow
def test_two_ranks_find_what_one_does(tmp_path):
    rng = np.random.default_rng(0)
    val, licence = [noise(rng, 300) for _ in range(3)], noise(rng, 200)
    formats.raw(source_folder(tmp_path, "a", "val"), [*val, licence])
    for shard in range(3):
        boilerplate = [[*licence, *noise(rng, 9)] for _ in range(4)]
        documents = [*boilerplate, [101, 102], val[shard][:250], [200 + shard] * 300]
        formats.raw(source_folder(tmp_path, "a"), documents, name=f"{shard}.bin")
    job = f"""import sys, nbkit, torch.distributed as dist
store = {(tmp_path / "store").as_uri()!r}
dist.init_process_group("gloo", init_method=store, rank=int(sys.argv[1]), world_size=2)
print(nbkit.check({str(tmp_path)!r}, eos_id={EOS}, distributed=True).to_json())
dist.destroy_process_group()"""
    options = {"stdout": subprocess.PIPE, "text": True, "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}}
    ranks = [subprocess.Popen([sys.executable, "-c", job, rank], **options) for rank in "01"]
    alone = check(tmp_path, eos_id=EOS)
    assert alone["kind"].value_counts().to_dict() == {"repetition": 3, "validation": 3, "duplicate": 2}
    assert [rank.communicate(timeout=300)[0].splitlines()[-1] for rank in ranks] == [alone.to_json()] * 2


@pytest.mark.parametrize("others", ["copies", "loops", "leaks"])
def test_documents_that_go_do_not_make_a_leak_boilerplate(tmp_path, small_chunks, others):
    rng = np.random.default_rng(0)
    quoted, *val = [noise(rng, size) for size in (100, 400, 400, 400)]
    quoting = [[*noise(rng, 30), *quoted] for _ in range(9)]
    going = {
        "copies": quoting[:1] * 500,
        "loops": [[*quoted[:45], *[200 + each] * 300] for each in range(30)],
        "leaks": [[*quoted, *each] for each in val],
    }[others]
    sources = {"a": going, "b": quoting}
    for name, documents in sources.items():
        formats.raw(source_folder(tmp_path / "data", name), documents)
    formats.raw(source_folder(tmp_path / "data", "a", "val"), [quoted, *val])
    found = check(tmp_path / "data", eos_id=EOS)
    assert numbers(found, "validation", sources)[-9:] == [("b", number) for number in range(9)]


def test_a_val_split_too_short_for_any_run_is_compared_whole(tmp_path):
    formats.raw(source_folder(tmp_path, "a"), [list(range(100, 400)), [101, 102]])
    formats.raw(source_folder(tmp_path, "a", "val"), [[101, 102]])
    assert check(tmp_path, eos_id=EOS)["offset"].tolist() == [301]


def test_a_val_document_of_25_tokens_is_found_wherever_it_is_quoted(tmp_path, small_chunks):
    rng = np.random.default_rng(0)
    val = [noise(rng, size) for size in rng.integers(25, 70, 200)]
    quoting = [[*noise(rng, rng.integers(1, 99)), *each, *noise(rng, rng.integers(3))] for each in val]
    formats.raw(source_folder(tmp_path, "a"), quoting)
    formats.raw(source_folder(tmp_path, "a", "val"), val)
    assert check(tmp_path, eos_id=EOS)["kind"].tolist() == ["validation"] * 200
