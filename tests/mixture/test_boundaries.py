import gzip
import json
import shutil

import numpy as np
import pytest
import tokenizers

from nbkit import Corpus, DataError, DataWarning, MixtureLoader, tokenize
from nbkit.mixture import source as source_module
from tests.mixture import formats
from tests.mixture.formats import EOS, random_documents
from tests.prompts.helpers import TOKENIZER, jsonl, reference


def served_documents(source, **options):
    """Those of the one window that holds a whole source. Its last token is only a target."""
    size = Corpus(paths={"a": source}, **options).sizes["a"]
    loader = MixtureLoader("train", {source: 1}, size - 1, 1, stream=False, device="cpu", **options)
    [inp], [tgt], [doc] = loader.next()
    documents = [inp[doc == number].tolist() for number in doc.unique()]
    documents[-1].append(int(tgt[-1]))
    return documents


@pytest.mark.parametrize("case", ["one stray EOS", "EOS after each turn", "empty documents"])
def test_an_index_wins_where_eos_disagrees_with_it(tmp_path, case):
    documents = random_documents(1)
    if case == "one stray EOS":
        documents[3].insert(1, EOS)
    elif case == "EOS after each turn":
        documents = [[*each, EOS, 100, 101, EOS] for each in documents]
    else:
        documents = [[], *documents[:5], [], *documents[5:], []]
    formats.indexed(tmp_path / "0", documents)
    assert served_documents(tmp_path, eos_id=EOS) == [each for each in documents if each]


@pytest.mark.parametrize("strays", [0, 1])
@pytest.mark.parametrize("side", ["after", "before"])
def test_an_indexs_documents_are_served_on_whichever_side_eos_lies(tmp_path, side, strays):
    documents = [[*each, EOS] if side == "after" else [EOS, *each] for each in random_documents(1)]
    documents[3][2:2] = [EOS] * strays
    formats.indexed(tmp_path / "0", documents)
    assert served_documents(tmp_path, eos_id=EOS) == documents
    assert Corpus(paths={"a": tmp_path}, eos_id=EOS).source("a").delimiter == ("index" if strays else side)


def test_documents_cannot_be_packed_by_an_eos_id_that_never_occurs(tmp_path):
    formats.raw(tmp_path, random_documents(1))
    options = {"eos_id": 9999, "packing": "documents", "device": "cpu"}
    with pytest.warns(DataWarning, match="occurs nowhere"):
        with pytest.raises(DataError, match=r'no documents to keep whole.*delimiter="after"'):
            MixtureLoader("train", {tmp_path: 1}, 8, 2, **options)
        assert MixtureLoader("train", {tmp_path: 1}, 8, 2, **options, delimiter="after").next().step == 0


def test_an_eos_id_that_neither_the_tokens_nor_their_metadata_bear_out_is_refused():
    with pytest.raises(DataError, match=r"50256 occurs nowhere.*meta.json says that it is 0.*delimiter="):
        MixtureLoader("train", "stable", 8, 2, eos_id=50256)
    with pytest.warns(DataWarning, match="taken as one document"):
        loader = MixtureLoader("train", "stable", 8, 2, eos_id=50256, delimiter="after", device="cpu")
    assert not loader.next().doc.any()


def test_a_folder_that_is_given_by_its_bare_name_is_answered_with_its_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "web").mkdir()
    with pytest.raises(DataError, match=r"as a path, write './web'"):
        MixtureLoader("train", {"web": 1}, 8, 2)


def test_a_source_that_is_mostly_shards_under_a_row_long_is_refused(tmp_path):
    for number, length in enumerate([149, *[9] * 15]):
        np.save(tmp_path / f"{number}.npy", np.array([100 + number] * length + [EOS], "<u2"))
    with pytest.raises(DataError, match=r"50% of its tokens .* strict=False"):
        MixtureLoader("train", {tmp_path: 1}, 10, 2, eos_id=EOS)
    with pytest.warns(DataWarning, match="Skipped 15 shards"):
        loader = MixtureLoader("train", {tmp_path: 1}, 10, 2, eos_id=EOS, strict=False, device="cpu")
    assert loader.next().inp.unique().tolist() == [100]


def test_eos_ends_the_documents_of_a_shard_that_starts_and_ends_inside_one(tmp_path):
    np.save(tmp_path / "0.npy", np.array([100, 101, EOS, 102, 103, EOS, 104, 105], "<u2"))
    assert served_documents(tmp_path, eos_id=EOS) == [[100, 101, EOS], [102, 103, EOS], [104, 105]]
    documents = served_documents(tmp_path, eos_id=EOS, delimiter="before")
    assert documents == [[100, 101], [EOS, 102, 103], [EOS, 104, 105]]


def chat(number):
    turns = {"user": f"Where is key {number}?", "assistant": f"Under mat {number}."}
    return [{"role": role, "content": content} for role, content in turns.items()]


def test_a_chat_is_one_document_with_no_doubled_eos_even_among_texts_and_once_moved(tmp_path):
    own = reference()
    rows = [{"text": f"Note {number}."} for number in range(50)] + [{"messages": chat(1)}]
    turns = "{% for m in messages %}{{ m.content }}{{ eos_token }}\n{% endfor %}"
    (template := tmp_path / "turns.jinja").write_text(turns)
    options = {"tokenizer": TOKENIZER, "val_fraction": 0, "chat_template": template}
    tokenize({"a": jsonl(tmp_path / "a.jsonl", rows)}, tmp_path, **options)
    expected = [[*own.encode(row["text"]), own.eos_token_id] for row in rows[:-1]]
    expected.append(own.encode(own.apply_chat_template(chat(1), chat_template=turns, tokenize=False)))
    assert expected[-1].count(own.eos_token_id) > 1
    moved = shutil.move(tmp_path / "tok/train/a", tmp_path / "moved")
    assert served_documents(moved, eos_id=own.eos_token_id) == expected
    assert formats.read_megatron(moved / "00000") == expected
    (moved / "00000.idx").unlink()
    with pytest.raises(DataError, match="needs a Megatron or datatrove index"):
        served_documents(moved, eos_id=own.eos_token_id)


def test_chats_with_no_eos_inside_are_told_apart_by_eos(tmp_path):
    (template := tmp_path / "plain.jinja").write_text("{% for m in messages %}{{ m.content }}\n{% endfor %}")
    chats = jsonl(tmp_path / "a.jsonl", [{"messages": chat(number)} for number in range(5)])
    tokenize({"a": chats}, tmp_path, tokenizer=TOKENIZER, val_fraction=0, chat_template=template)
    source = Corpus(tmp_path).source("a")
    assert (source.delimiter, len(source.edges(source.shards[0]))) == ("after", 6)


def test_a_large_vocabularys_index_says_int32(tmp_path):
    definition = json.loads((TOKENIZER / "tokenizer.json").read_text())
    definition["model"]["vocab"]["?"] = 70_000
    wide = tokenizers.Tokenizer.from_str(json.dumps(definition))
    tokenize({"a": jsonl(tmp_path / "a.jsonl", [{"text": "?"}])}, tmp_path, tokenizer=wide, val_fraction=0)
    assert formats.read_megatron(tmp_path / "tok/train/a/00000") == [[70_000, Corpus(tmp_path).eos_id]]


@pytest.mark.parametrize("name", formats.EVERY_FORMAT)
def test_the_edges_of_any_stretch_are_those_of_the_documents_written(tmp_path, monkeypatch, name):
    monkeypatch.setattr(source_module, "_CHUNK_TOKENS", 50)
    documents = random_documents(2)
    tokens = formats.EVERY_FORMAT[name](tmp_path, documents)
    marks = (tokens.size - sum(map(len, documents))) // len(documents)
    edges = np.cumsum([0, *(len(each) + marks for each in documents)]).tolist()
    source = Corpus(paths={"a": tmp_path}, eos_id=EOS).source("a")
    [shard] = source.shards
    assert source.edges(shard).tolist() == edges
    rng = np.random.default_rng(0)
    for _ in range(60):
        start, stop = sorted(
            rng.choice([0, 1, *edges[1:4], *rng.integers(0, edges[-1], 4), edges[-1]], 2).tolist()
        )
        wanted = [edge for edge in edges if start <= edge <= stop]
        assert source.edges(shard, start, stop).tolist() == wanted
        assert source.edges(shard, start, stop, tokens[start:stop]).tolist() == wanted


def test_olmos_list_keeps_the_turns_of_a_chat_together(tmp_path):
    chats = [[*each, EOS, 100, 101, EOS] for each in random_documents(1, count=1500)]
    formats.olmo(tmp_path, [each[:-1] for each in chats])
    assert served_documents(tmp_path, eos_id=EOS) == chats


def test_chats_with_masks_come_from_the_index_however_few_have_two_turns(tmp_path):
    chats = [[*each, EOS] for each in random_documents(1)]
    chats[3].insert(1, EOS)
    formats.indexed(tmp_path / "0", chats)
    np.ones(sum(map(len, chats)), bool).tofile(tmp_path / "0.loss_mask")
    source = Corpus(paths={"a": tmp_path}, eos_id=EOS).source("a")
    assert np.diff(source.edges(source.shards[0])).tolist() == list(map(len, chats))


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (gzip.compress(b"0,3\n3,900\n"), "run from 0 to 900"),
        (gzip.compress(b"0,3\n"), "run from 0 to 3"),
        (gzip.compress(b"name,size\n"), "not a list of each document's start"),
        (gzip.compress(b"0,3\n3,6\n")[:-9], "not a list of each document's start"),
        (b"0,3\n3,6\n", "not a list of each document's start"),
    ],
    ids=["too long", "too short", "another table", "cut", "not compressed"],
)
def test_a_list_that_is_not_of_its_shard_is_refused(tmp_path, content, problem):
    formats.olmo(tmp_path, [[100, 101], [102, 103]])
    (tmp_path / "token_ids_part_0.csv.gz").write_bytes(content)
    with pytest.raises(DataError, match=rf"token_ids_part_0\.csv\.gz: .*{problem}"):
        served_documents(tmp_path, eos_id=EOS, delimiter="index")
