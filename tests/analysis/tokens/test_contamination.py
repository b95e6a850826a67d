import csv
import gzip
import json
import random
import re
import textwrap
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.search import found_in, plant, read_rows
from nbkit import (
    SAMPLES,
    Corpus,
    DataError,
    DataWarning,
    MixtureLoader,
    RLJSONLDataset,
    contamination,
    tokenize,
)
from nbkit.analysis.tokens import contamination as module
from nbkit.analysis.tokens import stats
from nbkit.analysis.tokens.faults import Hashes, RunIndex
from nbkit.formats.tokenizer import Tokenizer
from nbkit.widgets import show_matches
from tests.mixture import formats

TOKENIZER = Tokenizer(SAMPLES / "tok/tokenizer")


def prose(seed, words=30):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 7))) for _ in range(words))


def among(texts, benchmark, **options):
    return contamination([{"text": text} for text in texts], benchmark, **options)


def plain_matches(documents, items, least=0.5):
    """(item, document, share) by the documented rule, for items with no boilerplate."""

    def runs(text):
        words = re.findall(r"\w+|\S", text.lower())
        return [tuple(words[at : at + 8]) for at in range(len(words) - 7)]

    found = []
    for item, own in enumerate(map(runs, items)):
        for number, document in enumerate(map(runs, documents)):
            groups, last = [], -100
            for place, run in enumerate(document):
                if run in own:
                    if place - last > 50:
                        groups.append(set())
                    groups[-1].update(range(own.index(run), own.index(run) + 8))
                    last = place
            found += [(item, number, len(group) / (len(own) + 7)) for group in groups]
    return sorted(each for each in found if each[2] >= least)


def damaged_copies(seed):
    rng = random.Random(seed)
    items = [prose(f"{seed} {number}", rng.randint(10, 40)) for number in range(12)]
    documents = []
    for _ in range(60):
        words = []
        for item in rng.choices(items, k=rng.randint(1, 3)):
            words += prose(rng.random(), rng.choice([0, 3, 70])).split()
            words += [word if rng.random() < 0.93 else "77" for word in item.split()]
        documents.append(textwrap.fill(" ".join(words), rng.randint(20, 80)).capitalize())
    return documents, items


def as_shards(folder, documents, write=formats.raw, **options):
    write(formats.source_folder(folder, "web"), TOKENIZER.encode(documents), **options)
    delimiter = "index" if options.get("eod") is False else None
    return Corpus(folder, eos_id=formats.EOS, delimiter=delimiter, dtype=options.get("dtype"))


@pytest.mark.filterwarnings("ignore:.*occurs nowhere")
@pytest.mark.parametrize(
    "write, options",
    [
        *((write, {}) for write in (formats.raw, formats.numpy, formats.llmc, formats.litgpt)),
        *((write, {"dtype": "<u4"}) for write in (formats.raw, formats.datatrove)),
        (formats.megatron, {"dtype": "<i4", "eod": False}),
    ],
)
def test_shards_give_what_a_plain_search_does(tmp_path, monkeypatch, write, options):
    monkeypatch.setattr(stats, "CHUNK", 700)
    monkeypatch.setattr(stats, "_MARGINS_PER_CHUNK", 0)
    documents, items = damaged_copies(write.__name__)
    corpus = as_shards(tmp_path, documents, write, **options)
    found = contamination(corpus, items, tokenizer=TOKENIZER, min_share=0.3)
    ends = np.cumsum([len(ids) + options.get("eod", True) for ids in TOKENIZER.encode(documents)])
    numbers = ends.searchsorted(found["offset"], side="right")
    wanted = plain_matches(documents, items, 0.3)
    assert len(wanted) > 60 and sorted(zip(found["item"], numbers, found["share"], strict=True)) == wanted


@pytest.mark.parametrize("seed", range(3))
def test_prompts_give_what_a_plain_search_does(monkeypatch, seed):
    monkeypatch.setattr(module, "CHUNK", 900)
    documents, items = damaged_copies(seed)
    found = contamination(
        [{"prompt": each} for each in documents], [{"q": each} for each in items], field="q"
    )
    assert sorted(zip(found["item"], found["row"], found["share"], strict=True)) == plain_matches(
        documents, items
    )
    assert found["item_text"].tolist() == [items[item] for item in found["item"]]


@pytest.mark.parametrize("length", [1, 2, 3, 7, 8, 13, 64])
def test_the_index_finds_every_occurrence_of_runs_of_any_length(length):
    tokens = np.random.default_rng(length).integers(0, 2, 300)
    hashes, starts = Hashes(tokens), np.array([5, 5, 90, 300 - length])
    runs, places = RunIndex(hashes.between(starts, starts + length)).find(hashes.runs(length))
    windows = [tokens[at : at + length].tolist() for at in range(301 - length)]
    wanted = [
        (run, at) for run in range(4) for at, each in enumerate(windows) if each == windows[starts[run]]
    ]
    assert sorted(zip(runs, places, strict=True)) == wanted


def test_runs_must_lie_together_and_numbers_and_letters_in_order():
    words = prose(0, 40).split()
    fifths = [" ".join(words[at : at + 8]) for at in range(0, 40, 8)]
    assert among(fifths, [" ".join(words)]).empty
    assert among([f" {prose(1, 60)} ".join(fifths)], [" ".join(words)]).empty
    assert among([f" {prose(1, 20)} ".join(fifths)], [" ".join(words)])["share"].tolist() == [1]
    assert among(["What is 21 + 43?", "It came form there"], ["What is 12 + 34?", "It came from there"]).empty


@pytest.mark.parametrize("count", [3, 40])
def test_what_the_items_share_does_not_count(count):
    instruction, questions = prose("rules", 80), [prose(number, 20) for number in range(count)]
    data = [instruction, f"{instruction} {prose('other')}", questions[1], f"{instruction} {questions[2]}"]
    found = among(data, [f"{instruction} {each}" for each in questions])
    assert found[["item", "row", "share"]].values.tolist() == [[1, 2, 1], [2, 3, 1]]


def test_items_of_a_template_short_ones_and_equal_ones():
    sums = [f"{prose('sum', 12)} {number}" for number in range(20)]
    items = [*sums, "Who wrote Moby Dick?", "Yes.", sums[4], "请问世界上最高的山峰是哪一座"]
    data = [
        sums[4],
        f"{prose('sum', 12)} 99",
        "so who wrote\nMoby Dick? Yes.",
        "Who wrote Moby?",
        f"好{items[-1]}吗",
    ]
    with pytest.warns(DataWarning, match=r"Not looked for: 1 item \(21\)"):
        found = among(data, items)
    assert found[["item", "row"]].values.tolist() == [[4, 0], [20, 2], [22, 0], [23, 4]]
    assert found.attrs["items"] == 23


def test_an_item_that_occurs_often_keeps_its_best_matches(tmp_path):
    item = prose(0)
    corpus = as_shards(tmp_path, [item[:-30]] * 5 + [item, "0 " * 5000])
    found = contamination(corpus, [item], tokenizer=TOKENIZER, limit=2)
    assert len(found) == 2 and found["share"][0] == 1 > found["share"][1]
    assert found["offset"][1] == 0 and found["text"][0] == item
    everything = contamination(corpus, [item, "0 " * 40], tokenizer=TOKENIZER)
    assert everything["item"].tolist() == [0] * 6 + [1]


@pytest.mark.parametrize("name", ["b.jsonl", "b.jsonl.gz", "b.csv", "b.parquet", "chats.json"])
def test_a_benchmark_in_any_format_against_a_selection_of_prompts(tmp_path, name):
    rows, path = [{"question": prose(number)} for number in range(3)], tmp_path / name
    if name.endswith("parquet"):
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif name.endswith("csv"):
        with open(path, "w", newline="") as file:
            csv.writer(file).writerows([["question"], *(row.values() for row in rows)])
    elif name.startswith("chats"):
        roles = ("system", "user", "assistant")
        texts = [(prose(f"s{n}", 60), row["question"], prose(f"a{n}", 60)) for n, row in enumerate(rows)]
        chats = [[{"role": r, "content": t} for r, t in zip(roles, each, strict=True)] for each in texts]
        path.write_text(json.dumps([{"messages": chat} for chat in chats]))
    else:
        lines = "\n\n".join(map(json.dumps, rows)).encode()
        path.write_bytes(gzip.compress(lines) if name.endswith("gz") else lines)
    prompts = tmp_path / "train.jsonl"
    prompts.write_text("".join(json.dumps({"ask": prose(seed)}) + "\n\n" for seed in (7, 8, 2, 1)))
    dataset = RLJSONLDataset(prompts, TOKENIZER, 16, field="ask").select([2, 0])
    wanted = {"item": [2], "share": [1], "prompt": [0], "file": [str(prompts)], "row": [2]}
    assert contamination(dataset, path)[list(wanted)].to_dict("list") == wanted
    assert contamination(prompts, path, data_field="ask")["row"].tolist() == [3, 2]


def test_what_cannot_be_compared_is_named(tmp_path):
    as_shards(tmp_path, [prose(0)])
    with pytest.raises(DataError, match="eos_id is required"):
        contamination(tmp_path, [prose(0)])
    with pytest.raises(DataError, match="Pass tokenizer="):
        contamination(Corpus(tmp_path, eos_id=formats.EOS), [prose(0)])
    with pytest.raises(DataError, match="record 1: no field 'qestion'"):
        contamination(None, [{"question": prose(0)}], field="qestion")
    with pytest.raises(DataError, match="Every item"):
        contamination(None, [{"question": "A"}])
    with pytest.raises(ValueError, match="min_share"):
        contamination(None, [prose(0)], min_share=50)
    with pytest.warns(DataWarning, match="1 of 2 rows have no usable text.*record 1"):
        assert contamination([{"text": ""}, {"text": prose(0)}], [prose(0)])["prompt"].tolist() == [1]


def test_shards_may_be_a_folder_or_a_file(tmp_path):
    path = formats.source_folder(tmp_path, "web") / "0.bin"
    np.array([*TOKENIZER.encode([prose(0)])[0], TOKENIZER.eos_id], "<u2").tofile(path)
    for data in (tmp_path, path.parent, str(path)):
        assert contamination(data, [prose(0)], tokenizer=TOKENIZER)["file"].tolist() == [str(path)]


def test_the_display_marks_what_is_shared_and_keeps_text_as_text():
    start, end = f"<b>{prose(0, 12)}", prose(1, 12)
    found = among([f"<script> {start} 6 {end}"], [f"{start} 5 {end}", prose(2)])
    html = show_matches(found)._repr_html_()
    assert re.findall(r"<mark[^>]*>(.*?)</mark>", html) == [f"&lt;b&gt;{prose(0, 12)}", end] * 2
    assert "<script>" not in html and "1 of the benchmark's 2 items" in repr(show_matches(found))
    assert "none of" in show_matches(found[:0])._repr_html_()


@pytest.mark.parametrize("tokenizer", [None, pytest.param(TOKENIZER, marks=pytest.mark.slow)])
def test_planted_gsm8k_questions_are_found_and_few_others(real_data, tmp_path, tokenizer):
    test = real_data / "prompts/gsm8k_test.jsonl"
    planted, chosen = plant(read_rows(real_data / "prompts/gsm8k_train.jsonl"), read_rows(test), seed=1)
    found = found_in(planted, test, tmp_path / "planted", tokenizer)
    assert len(found.intersection(chosen)) >= 95 and len(found.difference(chosen)) < 0.02 * 1219


def test_a_loader_is_refused_and_not_read_without_end():
    with MixtureLoader("train", {"math": 1}, 8, 2, steps=3) as loader:
        for arguments in [(loader, [prose(0)]), ([{"text": prose(0)}], loader)]:
            with pytest.raises(ValueError, match="MixtureLoader"):
                contamination(*arguments)
        assert loader.step == 0


@pytest.mark.parametrize("holder", [list, tuple, iter, np.array, pd.Series])
@pytest.mark.parametrize(
    "text", ["小明有十七个苹果他给了小红三个", "see what is in the file called notes.txt"]
)
def test_texts_may_come_in_any_holder_and_script(holder, text):
    assert among([text], holder([text]))["share"].tolist() == [1]


def test_plain_text_is_refused(tmp_path):
    (tmp_path / "items.txt").write_text(prose(0))
    with pytest.raises(DataError, match=r"items\.txt"):
        among([prose(0)], tmp_path / "items.txt")


def test_shards_may_be_named_as_a_mixture_names_them():
    [shard, *_] = Corpus(split="val").shards("english")
    item = TOKENIZER.decode(max(np.split(shard.read(0, 400), 10), key=np.min).tolist())
    val = SAMPLES / "tok/val"
    for data in (val, f"{val}/eng*/*.bin", [shard.path, val / "math"], shard.path.removesuffix(".bin")):
        assert shard.path in set(contamination(data, [item])["file"])
    with pytest.raises(DataError, match="typo"):
        contamination([shard.path, val / "typo"], [item])


@pytest.mark.parametrize("seed", range(5))
def test_short_items_are_found_wherever_they_occur_whole(seed):
    rng = random.Random(seed)
    items = sorted({" ".join(rng.choices("abc", k=rng.randint(4, 7))) for _ in range(8)})
    documents = [" ".join(rng.choices("abc", k=rng.randint(1, 40))) for _ in range(300)]
    found = among(documents, items, limit=None)
    plain = {(i, d) for i, item in enumerate(items) for d, text in enumerate(documents) if item in text}
    assert plain and set(zip(found["item"], found["prompt"], strict=True)) == plain


def test_a_short_item_is_not_pieced_together_from_the_openings_of_others():
    items = ["a b c d e", "f g h i j", "d e f g"]
    assert set(among(["a b c d e x x f g h i j"], items)["item"]) == {0, 1}


@pytest.mark.parametrize("benchmark", [None, {"question": ["a b c d e"]}])
def test_a_benchmark_of_another_kind_is_refused(benchmark):
    with pytest.raises(ValueError, match="Give a file"):
        among([prose(0)], benchmark)


def test_a_tokenizer_that_cannot_have_made_the_shards_is_refused(tmp_path):
    (tmp_path / "tok").mkdir()
    (tmp_path / "tok/train").symlink_to(SAMPLES / "tok/val")
    (tmp_path / "tok/meta.json").write_text(json.dumps({"eos_id": TOKENIZER.eos_id, "vocab_size": 60000}))
    with pytest.raises(DataError, match="60,000"):
        contamination(tmp_path, [prose(0)], tokenizer=SAMPLES / "tok/tokenizer")


def test_a_bad_row_of_a_benchmark_is_an_error(tmp_path):
    (tmp_path / "b.jsonl").write_text(json.dumps({"text": prose(0)}) + '\n{"text": \n')
    for benchmark, place in [(tmp_path / "b.jsonl", "line 2"), (pd.Series([None, prose(0)]), "record 1")]:
        with pytest.raises(DataError, match=place):
            among([prose(0)], benchmark)


def test_every_copy_in_the_prompts_is_listed():
    prompts = RLJSONLDataset([{"text": prose(1)}] + [{"text": prose(0)}] * 250, TOKENIZER, 512)
    assert contamination(prompts, [prose(0)])["prompt"].tolist() == list(range(1, 251))


def test_texts_are_not_taken_for_paths_nor_paths_for_texts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "b.jsonl").write_text(json.dumps({"text": prose(0)}))
    assert among([prose(0)], ["x=1;y=2;z=3", prose(0)])["item"].tolist() == [1]
    assert len(contamination(["b.jsonl"], [Path("b.jsonl")])) == 1
    with pytest.raises(DataError, match=r"Path\('b.jsonl'\)"):
        among([prose(0)], ["data/gsm8k/typo.jsonl", "b.jsonl"])
    with pytest.raises(DataError, match="Check the path"):
        contamination([prose(0)], [prose(0)])


def test_a_benchmarks_folder_keeps_its_test_file(tmp_path):
    for number, name in enumerate(("test", "train")):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"text": prose(number)}))
    assert among([prose(0)], tmp_path)["item"].tolist() == [0]


def test_a_match_in_shards_shows_where_its_document_came_from(tmp_path):
    (tmp_path / "web.jsonl").write_text("\n".join(json.dumps({"text": prose(each)}) for each in range(3)))
    tokenize({"web": tmp_path / "web.jsonl"}, tmp_path / "data", tokenizer=TOKENIZER, val_fraction=0)
    assert "web.jsonl, row 2)" in show_matches(contamination(tmp_path / "data", [prose(2)]))._repr_html_()


@pytest.mark.parametrize("path", ["benchmarks/gsm8k_tset.jsonl", "benchmarks/*.jsonl", "~/benchmarks/a.csv"])
def test_a_list_of_paths_is_never_looked_for_as_texts(path):
    with pytest.raises(DataError, match="For a file, write Path"):
        contamination([{"text": "Some prompt of several words."}], [path])
