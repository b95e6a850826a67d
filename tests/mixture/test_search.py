import re

import numpy as np
import pytest
import tokenizers

from nbkit import SAMPLES, Corpus
from nbkit.mixture import search
from tests.mixture import formats
from tests.mixture.formats import EOS, source_folder

WRITERS = [
    *((write, {}) for write in (formats.raw, formats.numpy, formats.llmc, formats.megatron)),
    *((write, {"dtype": "<u4"}) for write in (formats.raw, formats.llmc, formats.datatrove)),
    (formats.datatrove, {}),
    (formats.litgpt, {}),
    (formats.megatron, {"dtype": "<i4"}),
    (formats.numpy, {"dtype": ">i8"}),
]


def plain_find(tokens, ids):
    return [at for at in range(len(tokens)) if tokens[at : at + len(ids)] == ids]


@pytest.mark.parametrize("write, options", WRITERS)
def test_ids_are_found_as_a_plain_loop_finds_them(tmp_path, monkeypatch, write, options):
    monkeypatch.setattr(search, "_CHUNK_TOKENS", 13)
    documents = formats.random_documents(0, top=102)  # of two ids, so that hits overlap
    documents[3] += [70_000 if options else 60_000, 100]
    tokens = write(source_folder(tmp_path, "a"), documents, **options).tolist()
    corpus = Corpus(tmp_path, eos_id=EOS, dtype="uint32" if options else None)
    queries = [[100], [100, 100], [100, 101, 100], [101, EOS, 100], tokens[:30], tokens[-3:], [*tokens, 100]]
    for ids in [*queries, [70_000, 100], [60_000, 100], [65_536 + 100], [2**40]]:
        assert corpus.find(ids, limit=None)["offset"].tolist() == plain_find(tokens, ids)


def test_hits_name_their_files_stop_at_the_limit_and_never_span_two(tmp_path):
    for source, name in (("b", "0.bin"), ("a", "0.bin"), ("a", "1.bin")):
        np.array([101, EOS, 100, 101, 100], "<u2").tofile(source_folder(tmp_path, source) / name)
    corpus = Corpus(tmp_path, eos_id=EOS, delimiter="after")
    files = [shard.path for source in "ab" for shard in corpus.shards(source)]
    found = corpus.find(np.array([100, 101]))
    assert found.to_dict("list") == {"source": ["a", "a", "b"], "file": files, "offset": [2, 2, 2]}
    assert corpus.find(100, limit=3)["offset"].tolist() == [2, 4, 2]
    assert corpus.find([5]).dtypes.equals(found.dtypes)


def of_the_samples():
    return tokenizers.Tokenizer.from_file(str(SAMPLES / "tok/tokenizer/tokenizer.json"))


def train_joining_punctuation(text):
    """As in Llama 3 and Qwen, a mark joins the word after it, and takes in the line breaks that follow."""
    split, model = tokenizers.pre_tokenizers, tokenizers.Tokenizer(tokenizers.models.BPE())
    rule = tokenizers.Regex(r"[^\n\w]?\w+| ?[^\s\w]+\n*|\s+")
    bytes_ = split.ByteLevel(add_prefix_space=False, use_regex=False)
    model.pre_tokenizer = split.Sequence([split.Split(rule, "isolated"), bytes_])
    model.decoder = tokenizers.decoders.ByteLevel()
    model.train_from_iterator([text], tokenizers.trainers.BpeTrainer(special_tokens=["</s>"]))
    return model


def train_sentencepiece(text):
    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    first = {"prepend_scheme": "first"}
    splits = [tokenizers.pre_tokenizers.Metaspace(**first), tokenizers.pre_tokenizers.Punctuation()]
    splits.append(tokenizers.pre_tokenizers.Split("\n", "isolated"))
    model.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(splits)
    model.decoder = tokenizers.decoders.Metaspace(**first)
    model.train_from_iterator([text], tokenizers.trainers.BpeTrainer(special_tokens=["</s>"]))
    return model


@pytest.mark.parametrize("make", [train_joining_punctuation, train_sentencepiece, None])
def test_a_text_is_found_whatever_stands_beside_it(tmp_path, make):
    sides = [
        (before, after) for before in (" ", "\n", ' "', "x(", "x[") for after in (" ", "\n\n", '" ', ") ")
    ]
    text = "who goes 日本 there?" + "".join(f"\nso{a}who goes 日本 there?{b}whoever 42" for a, b in sides)
    tokenizer = make(text) if make else of_the_samples()
    encoded = tokenizer.encode(text, add_special_tokens=False)
    ids, spans = encoded.ids, encoded.offsets
    np.array([*ids, 0], "<u2").tofile(source_folder(tmp_path, "a") / "0.bin")
    corpus = Corpus(tmp_path, eos_id=0)
    for query in ("who goes 日本 there?", "there?", "goes", "42", "日本"):
        starts = [match.start() for match in re.finditer(re.escape(query), text)]
        wanted = [next(at for at, (_, stop) in enumerate(spans) if stop > start) for start in starts]
        for typed in (query, f" {query} "):
            assert corpus.find(typed, tokenizer=tokenizer)["offset"].tolist() == wanted


@pytest.mark.parametrize("name", ["openai-community/gpt2", "t5-small", "bert-base-uncased", None])
def test_a_text_is_found_as_whole_words(tmp_path, monkeypatch, from_hub, name):
    monkeypatch.setattr(search, "_CHUNK_TOKENS", 7)
    text = "so;'tis so,'tis 100 or 100000, 2100 or 31415100; x'tisane (100) x100 100, retold told toldst"
    tokenizer = from_hub(tokenizers.Tokenizer, name) if name else of_the_samples()
    encoded = tokenizer.encode(text, add_special_tokens=False)
    ids, spans = encoded.ids, encoded.offsets
    np.array([*ids, 0], "<u2").tofile(source_folder(tmp_path, "a") / "0.bin")
    for query in ("'tis", "100", "told"):
        before = r"\b" if query[0].isalnum() else ""
        starts = [match.start() for match in re.finditer(rf"{before}{query}\b", text)]
        wanted = [next(at for at, (_, stop) in enumerate(spans) if stop > start) for start in starts]
        assert Corpus(tmp_path, eos_id=0).find(query, tokenizer=tokenizer)["offset"].tolist() == wanted


def test_a_wrong_query_is_refused(tmp_path):
    formats.raw(source_folder(tmp_path, "a"), [[100]])
    with pytest.raises(ValueError, match="Pass tokenizer="):
        Corpus(tmp_path, eos_id=EOS).find("text")
    for query in ([], [1.5], [-1], [[1, 2]], None, ["a"], "", "\ud800"):
        with pytest.raises(ValueError, match=r"[Ss]earch for|half of a character"):
            Corpus().find(query)
    with pytest.raises(ValueError, match="limit must be"):
        Corpus().find("the", limit=0)


def test_real_shards_of_every_format(real_data):
    corpus = Corpus(real_data / "shards", eos_id=50256)
    assert len(corpus.sizes) > 5
    for source in corpus.sizes:
        ids = corpus.read(source, 1, 4).tolist()
        found = corpus.find(ids, limit=None).query("source == @source")
        for shard in corpus.shards(source):
            offsets = found["offset"][found["file"] == shard.path].tolist()
            assert offsets == plain_find(shard.read(0, shard.tokens).tolist(), ids)
