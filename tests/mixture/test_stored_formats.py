"""What the first release stored must open in every later one. Add fixtures; never remake these."""

import json
from pathlib import Path

import pytest

from nbkit import Corpus, MixtureLoader
from nbkit.formats.tokenizer import Tokenizer

V1 = Path(__file__).parents[1] / "fixtures/v1/mixture"
V2 = Path(__file__).parents[1] / "fixtures/v2/mixture_states.json"  # over the shards in V1


def test_shards_and_their_metadata():
    corpus = Corpus(V1)
    text = Tokenizer(corpus.tokenizer).decode(corpus.read("code", 0, corpus.sizes["code"]))
    assert [each.strip() for each in text.split("<|endoftext|>")[:-1]] == [
        f"x = {n} * {n}" for n in range(12)
    ]


@pytest.mark.parametrize("sampling", ["random", "exact"])
def test_a_mixture_file_and_a_state_give_the_batches_that_they_gave(sampling):
    saved = json.loads((V1 / "states.json").read_text())[sampling]
    with MixtureLoader("train", V1 / "mixture.yaml", 4, 3, seed=5, data_dir=V1, sampling=sampling) as loader:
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
