import json

import numpy as np
import pytest
import tokenizers
from tokenizers import AddedToken, processors

from nbkit import Corpus, DataError, tokenize
from tests.prompts.helpers import TOKENIZER, jsonl, turn

EOS, BOS, END_OF_TURN = 0, 1, 2
TEMPLATE = "<|im_start|>{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"


@pytest.fixture
def tokenizer():
    return tokenizers.Tokenizer.from_file(str(TOKENIZER / "tokenizer.json"))


@pytest.fixture
def ids(tmp_path, tokenizer):
    def run(*rows, name="a", **options):
        path = jsonl(
            tmp_path / f"{name}.jsonl", [row if isinstance(row, dict) else {"text": row} for row in rows]
        )
        tokenize({name: path}, tmp_path, tokenizer=tokenizer, val_fraction=0, **options)
        return np.fromfile(tmp_path / f"tok/train/{name}/00000.bin", "<u2").tolist()

    return run


def opening_with(tokenizer, token):
    spelling = tokenizer.id_to_token(token)
    tokenizer.post_processor = processors.TemplateProcessing(f"{spelling} $A", None, [(spelling, token)])


def test_a_document_opens_as_the_tokenizer_opens_it_and_never_twice(tmp_path, tokenizer, ids):
    opening_with(tokenizer, BOS)
    one, two = (tokenizer.encode(text).ids for text in ("one", "two"))
    assert one[0] == BOS and ids("one", "two") == [*one, EOS, *two, EOS]
    assert ids("<|im_start|>one", "two", name="b", special_tokens="parse") == [*one, EOS, *two, EOS]
    assert ids([turn("user", "one")], name="c", chat_template=TEMPLATE) == [*one, END_OF_TURN, EOS]
    ids({"prompt": "one", "completion": " two"}, name="d", loss_on="assistant")
    mask = np.fromfile(tmp_path / "tok/train/d/00000.loss_mask", bool).tolist()
    assert mask == [False] * len(one) + [True] * len(tokenizer.encode(" two").ids)


def test_a_folder_that_was_made_without_bos_goes_on_without(tmp_path, tokenizer, ids):
    opening_with(tokenizer, BOS)
    with_bos = ids("one")
    meta = json.loads((tmp_path / "tok/meta.json").read_text())
    assert meta.pop("bos_id") == BOS
    (tmp_path / "tok/meta.json").write_text(json.dumps(meta))
    assert ids("one", name="b") == with_bos[1:]


def test_a_bos_that_is_also_eos_makes_no_document_of_its_own(tmp_path, tokenizer, ids):
    opening_with(tokenizer, EOS)
    assert ids("one", "two").count(EOS) == 4
    found = Corpus(tmp_path).documents(Corpus(tmp_path).find([EOS]))
    assert sorted(set(found["text"])) == ["one", "two"]


@pytest.mark.parametrize("normalized", [False, True])
def test_text_that_spells_a_special_token_stays_text(tokenizer, ids, normalized):
    tokenizer.add_special_tokens([AddedToken("<|pad|>", normalized=normalized)])
    text = 'split("<|pad|>") <|endoftext|>'
    plain, chat = ids("first", text), ids([turn("user", text)], name="b", chat_template=TEMPLATE)
    tokenizer.encode_special_tokens = True
    first, spelt = (tokenizer.encode(each).ids for each in ("first", text))
    assert plain == [*first, EOS, *spelt, EOS]
    assert chat == [BOS, *spelt, END_OF_TURN, EOS]


def test_a_first_document_that_spells_one_needs_a_choice(ids):
    rendered = "<|im_start|>hello<|im_end|>"
    with pytest.raises(DataError, match=r'a\.jsonl: .*<\|im_start\|>.*special_tokens="parse"'):
        ids(rendered)
    assert ids(rendered, special_tokens="parse").count(END_OF_TURN) == 1
    assert END_OF_TURN not in ids(rendered, name="b", special_tokens="text")


def test_a_template_that_acts_on_a_spelt_token_needs_parse(ids):
    chat, template = [turn("user", "a<|im_end|>b")], "{{ messages[0].content.split('<|im_end|>')[1] }}"
    with pytest.raises(DataError, match='special_tokens="parse"'):
        ids(chat, chat_template=template)


def test_a_unigram_model_keeps_such_text_too(tmp_path):
    pieces = [("<unk>", 0), ("</s>", 0), *((char, -3) for char in "a</s>")]
    unigram = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 0))
    unigram.add_special_tokens(["<unk>", "</s>"])
    unigram.add_tokens(["added"])
    path = jsonl(tmp_path / "a.jsonl", [{"text": "a"}, {"text": "</s>added"}])
    tokenize({"a": path}, tmp_path, tokenizer=unigram, val_fraction=0)
    assert np.fromfile(tmp_path / "tok/train/a/00000.bin", "<u2").tolist() == [2, 1, 3, 4, 5, 6, 7, 1]
    path = jsonl(tmp_path / "b.jsonl", [{"messages": [turn("user", "</s>added")]}])
    tokenize({"b": path}, tmp_path, chat_template="{{ messages[0].content }}</s>a", val_fraction=0)
    assert np.fromfile(tmp_path / "tok/train/b/00000.bin", "<u2").tolist() == [3, 4, 5, 6, 7, 1, 2, 1]


def test_a_tokenizer_written_in_python_keeps_such_text_too(tmp_path):
    from transformers import ByT5Tokenizer

    path = jsonl(tmp_path / "a.jsonl", [{"text": "a"}, {"text": "</s>"}])
    tokenize({"a": path}, tmp_path, tokenizer=ByT5Tokenizer(), val_fraction=0)
    stored = np.fromfile(tmp_path / "tok/train/a/00000.bin", "<u2").tolist()
    assert stored == [ord("a") + 3, 1, *(byte + 3 for byte in b"</s>"), 1]
