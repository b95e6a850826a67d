import json
import shutil

import numpy as np
import pytest
import tokenizers

from nbkit import Corpus, DataError, DataWarning, MixtureLoader, tokenize
from nbkit.analysis.tokens.stats import source_stats
from nbkit.mixture.corpus import get_source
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
    with pytest.warns(DataWarning, match="come from the index"):
        assert served_documents(tmp_path, eos_id=EOS) == [each for each in documents if each]
    corpus = Corpus(paths={"a": tmp_path}, eos_id=EOS, delimiter="index")
    assert source_stats(corpus, "a").documents == 40


def test_eos_is_kept_where_it_nearly_always_agrees_with_the_index(tmp_path):
    documents = [[*each, EOS] for each in random_documents(1)]
    documents[3].insert(1, EOS)
    formats.indexed(tmp_path / "0", documents)
    assert len(served_documents(tmp_path, eos_id=EOS)) == 41


def test_shards_that_start_and_end_inside_documents_get_a_warning(tmp_path):
    np.save(tmp_path / "0.npy", np.array([100, 101, EOS, 102, 103, EOS, 104, 105], "<u2"))
    with pytest.warns(DataWarning, match="a guess that EOS ends each document"):
        Corpus(paths={"a": tmp_path}, eos_id=EOS)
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


def test_texts_and_chats_with_no_eos_inside_are_still_told_apart_by_eos(tmp_path):
    own = reference()
    (template := tmp_path / "plain.jinja").write_text("{% for m in messages %}{{ m.content }}\n{% endfor %}")
    sources = {
        "chats": jsonl(tmp_path / "a.jsonl", [{"messages": chat(number)} for number in range(5)]),
        "texts": jsonl(tmp_path / "b.jsonl", [{"text": f"One.{own.eos_token}Two.{own.eos_token}"}]),
    }
    with pytest.warns(DataWarning, match="spell out a special token"):
        tokenize(sources, tmp_path, tokenizer=TOKENIZER, val_fraction=0, chat_template=template)
    corpus = Corpus(tmp_path)
    assert [get_source(corpus, name).delimiter for name in sources] == ["after", "after"]
    assert [source_stats(corpus, name).documents for name in sources] == [5, 3]


def test_a_large_vocabularys_index_says_int32(tmp_path):
    definition = json.loads((TOKENIZER / "tokenizer.json").read_text())
    definition["model"]["vocab"]["?"] = 70_000
    wide = tokenizers.Tokenizer.from_str(json.dumps(definition))
    tokenize({"a": jsonl(tmp_path / "a.jsonl", [{"text": "?"}])}, tmp_path, tokenizer=wide, val_fraction=0)
    assert formats.read_megatron(tmp_path / "tok/train/a/00000") == [[70_000, Corpus(tmp_path).eos_id]]
