import itertools
import json
import math
from collections import Counter

import numpy as np
import pytest

from nbkit import Corpus, CountProxy, DataWarning, plan, temperature


def write(folder, splits):
    """Three sources that favour different parts of a vocabulary of 50."""
    rng, tokens = np.random.default_rng(0), {}
    for (split, size), (number, name) in itertools.product(splits.items(), enumerate("abc")):
        ids = (rng.geometric(0.15, size * (number + 1)) + 12 * number) % 50
        ids[39::40] = 0
        (folder / "tok" / split / name).mkdir(parents=True)
        ids.astype("<u2").tofile(folder / "tok" / split / name / "0.bin")
        tokens[split, name] = ids.tolist()
    (folder / "tok/meta.json").write_text(json.dumps({"eos_id": 0, "dtype": "uint16", "vocab_size": 50}))
    return tokens


def test_it_equals_a_plain_bigram_model(tmp_path):
    tokens, weights = write(tmp_path, {"train": 2000, "val": 400}), {"a": 0.7, "b": 0.3}
    pairs, singles = Counter(), Counter()
    for name, worth in plan(weights, Corpus(tmp_path), 9000)["effective_tokens"].items():
        for pair in itertools.pairwise(text := tokens["train", name]):
            pairs[pair] += worth / (len(text) - 1)
            singles[pair[0]] += worth / (len(text) - 1)

    def surprise(first, second):
        unigram = (singles[second] + 1) / (singles.total() + 50)
        return -math.log((pairs[first, second] + 500 * unigram) / (singles[first] + 500))

    expected = {n: np.mean([surprise(*pair) for pair in itertools.pairwise(tokens["val", n])]) for n in "abc"}
    assert dict(CountProxy(tmp_path, 9000).predict(weights).iloc[0]) == pytest.approx(expected)


def test_without_a_val_split_part_of_train_is_held_out(tmp_path):
    write(tmp_path, {"train": 2000})
    with pytest.warns(DataWarning, match="no val split: a, b, c$"):
        proxy = CountProxy(tmp_path, 5000)
    assert [proxy.predict({name: 1}).iloc[0].idxmin() for name in "abc"] == list("abc")


def test_a_source_at_a_path_is_never_scored_on_its_training_files(tmp_path):
    write(tmp_path, {"train": 2000, "val": 400})
    paths = {"split": tmp_path / "tok/{split}/a", "whole": tmp_path / "tok/train/b"}
    with pytest.warns(DataWarning, match="no val split: whole$"):
        assert CountProxy(Corpus(paths=paths, sources=paths), 5000).targets == ["split", "whole"]


def test_a_budget_far_past_the_data_does_not_wreck_the_estimate():
    once, often = (CountProxy(None, tokens).predict(temperature(Corpus())) for tokens in ("1M", "300B"))
    np.testing.assert_allclose(often, once, atol=0.05)


def test_the_budget_can_be_set():
    proxy, weights = CountProxy(None, "1M"), temperature(Corpus())
    proxy.tokens = 50_000
    np.testing.assert_array_equal(proxy.predict(weights), CountProxy(None, 50_000).predict(weights))


def test_best_favours_its_target_up_to_the_cap():
    best = CountProxy(None, "1M").best("code_go", max_epochs=3)
    epochs = plan(best, Corpus(), "1M")["epochs"]
    assert epochs["code_go"] == pytest.approx(3)
    assert epochs.max() <= 3 + 1e-6
