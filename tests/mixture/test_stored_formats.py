"""What a release stored must open in every later one. Add fixtures; never remake these."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

from nbkit import Corpus, MixtureLoader
from nbkit.core.order import random_below
from nbkit.formats.tokenizer import Tokenizer
from tests.mixture.test_chats import write_chats

V1 = Path(__file__).parents[1] / "fixtures/v1/mixture"
V2 = Path(__file__).parents[1] / "fixtures/v2/mixture_states.json"  # over the shards in V1
V3 = Path(__file__).parents[1] / "fixtures/v3/mixture"


def test_shards_and_their_metadata():
    corpus = Corpus(V1)
    text = Tokenizer(corpus.tokenizer).decode(corpus.read("code", 0, corpus.sizes["code"]))
    assert [each.strip() for each in text.split("<|endoftext|>")[:-1]] == [
        f"x = {n} * {n}" for n in range(12)
    ]


@pytest.mark.parametrize("sampling", ["random", "exact"])
def test_a_mixture_file_and_a_state_give_the_batches_that_they_gave(sampling):
    saved = json.loads((V1 / "states.json").read_text())[sampling]
    with MixtureLoader("train", V1 / "mixture.yaml", 4, 3, seed=5, data_dir=V1) as loader:
        assert loader.describe() == {"prose": 0.75, "code": 0.25}
        loader.load_state_dict(saved["state"])
        assert [loader.next().inp.tolist() for _ in range(3)] == saved["next"]
        assert loader.fixed_batches(1)["code"][0].inp.tolist() == saved["fixed"]


@pytest.mark.parametrize("kind", ["format 1", "format 1, saved again", "format 2"])
def test_a_state_among_short_phases_gives_the_batches_that_it_gave_however_often_it_is_saved(kind):
    stored = json.loads(V2.read_text())
    state = stored[kind]["state"]
    for wanted in stored[kind]["next"]:
        with MixtureLoader(
            "train", V1 / "mixture.yaml", 4, 3, seed=5, data_dir=V1, sampling="exact"
        ) as loader:
            loader.load_state_dict(state)
            assert loader.next().inp.tolist() == wanted
            state = json.loads(json.dumps(loader.state_dict()))
        assert state["format"] == 2


def next_four(loader):
    batches = (loader.next("cpu") for _ in range(4))
    return [[batch.inp.tolist(), batch.loss_mask.int().tolist()] for batch in batches]


@pytest.mark.filterwarnings("ignore:Some chats")
@pytest.mark.parametrize("kind", ["defaults", "exact", "documents"])
def test_a_format_2_state_of_masked_sources_goes_on_in_its_own_rows_unasked(kind):
    stored = json.loads(V2.with_name("masked_mixture_states.json").read_text())[kind]
    with MixtureLoader("train", {"chat": 3, "web": 1}, 16, 3, data_dir=V3 / "data") as loader:
        loader.load_state_dict(stored["state"])
        assert next_four(loader) == stored["next"]


@pytest.mark.filterwarnings("ignore:Some chats")
def test_a_format_2_mixture_file_and_a_format_3_state():
    stored = json.loads((V3 / "state.json").read_text())
    with MixtureLoader("train", V3 / "mixture.yaml") as loader:
        loader.load_state_dict(stored["state"])
        assert stored["state"]["format"] == 3 and next_four(loader) == stored["next"]


def test_the_stream_of_chats_that_are_planned_in_lots_is_pinned(tmp_path):
    write_chats(tmp_path, "chat", (2 + random_below(0, np.arange(5000), 29)).tolist())
    loader = MixtureLoader("train", {"chat": 1}, 32, 64, data_dir=tmp_path)
    rows = (loader.batch(step).inp.numpy().astype("<i8") for step in (0, 10**9))
    assert [hashlib.sha256(each).hexdigest()[:16] for each in rows] == [
        "129c3fce64826d14",
        "7f53a15e0bbf3790",
    ]
