"""What the first release stored must open in every later one. Add fixtures; never remake these."""

import json
from pathlib import Path

import pytest

from nbkit import Corpus, MixtureLoader
from nbkit.tokenizer import Tokenizer

V1 = Path(__file__).parents[1] / "fixtures/v1/mixture"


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
