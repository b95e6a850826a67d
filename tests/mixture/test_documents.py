import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from nbkit import SAMPLES, Corpus, DataError, MixtureLoader
from nbkit.mixture import source as source_module
from tests.mixture import formats
from tests.mixture.formats import EOS, random_documents

STORED = Path(__file__).parents[1] / "fixtures/v3/origins"  # never remake it


@pytest.mark.parametrize("name", formats.EVERY_FORMAT)
def test_every_offset_leads_to_its_document(tmp_path, monkeypatch, name):
    monkeypatch.setattr(source_module, "_PROBE_TOKENS", 4)
    documents = random_documents(3)
    tokens = formats.EVERY_FORMAT[name](tmp_path, documents)
    lengths = np.array([len(each) + (name != "megatron with no EOS") for each in documents])
    corpus = Corpus(paths={"a": tmp_path}, eos_id=EOS)
    for count in (3, tokens.size):
        offsets = np.random.default_rng(0).permutation(tokens.size)[:count]
        found = corpus.documents({"file": corpus.shards("a")[0].path, "offset": offsets})
        assert found["start"].tolist() == (lengths.cumsum() - lengths).repeat(lengths)[offsets].tolist()
        assert found["tokens"].tolist() == lengths.repeat(lengths)[offsets].tolist()
        assert found[["text", "origin", "row"]].isna().all(axis=None)


def test_a_loaders_rows_lead_to_whole_texts(monkeypatch):
    corpus = Corpus()
    with MixtureLoader("train", {"math": 1, "english": 1}, 32, 6, device="cpu") as loader:
        places = loader.locate(5)
    monkeypatch.chdir(SAMPLES)
    relative = places.assign(file=[Path(file).relative_to(SAMPLES) for file in places["file"]])
    tokenizer = corpus.load_tokenizer()
    for place in corpus.documents(relative).itertuples():
        [shard] = [each for each in corpus.shards(place.source) if each.path == str(SAMPLES / place.file)]
        tokens = shard.read(place.start, place.start + place.tokens).tolist()
        assert tokens.index(corpus.eos_id) == len(tokens) - 1 and 0 <= place.offset - place.start < len(
            tokens
        )
        assert place.text == tokenizer.decode(tokens[:-1])
    short = corpus.documents(places, most_tokens=3)["text"]
    assert all(len(tokenizer.encode([text])[0]) <= 3 for text in short)


def test_the_table_keeps_its_rows_and_index_and_those_with_no_offset_get_nothing():
    corpus = Corpus()
    places = pd.concat([corpus.find("the", 2), corpus.validation().find("the", 1)]).astype(
        {"offset": "Int64"}
    )
    places.iloc[1, places.columns.get_loc("offset")] = pd.NA
    found = corpus.documents(places)
    assert found[places.columns].equals(places) and found["text"].notna().tolist() == [True, False, True]
    assert corpus.documents(places[:0]).dtypes.equals(found.dtypes)


def test_origins_of_format_1_open():
    corpus = Corpus(STORED)
    found = corpus.documents({"file": corpus.shards("notes")[0].path, "offset": [0, 2, 3, 8]})
    assert found["origin"].tolist() == ["/in/a.jsonl", "/in/a.jsonl", "/in/a.jsonl", "/in/b ü.txt"]
    assert found["row"].tolist() == [0, 0, 2, 5_000_000_000]


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        (b'"format": 1', b'"format": 2', "Upgrade nbkit"),
        (b'"tokens": 9', b'"tokens": 8', "of another shard"),
        (b"}\n", b"}\n\0", "damaged"),
    ],
)
def test_origins_that_cannot_be_trusted_are_refused(tmp_path, old, new, problem):
    path = shutil.copytree(STORED, tmp_path / "data") / "tok/train/notes/00000.origins"
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(DataError, match=rf"00000\.origins: .*{problem}"):
        Corpus(tmp_path / "data").documents({"file": path.with_suffix(".bin"), "offset": [0]})
