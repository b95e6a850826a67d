from collections import Counter

import numpy as np
import pytest

from nbkit import Corpus, DataWarning, MixtureLoader, plan, temperature, unimax


def phases(*pairs):
    return {"phases": [{"tokens": tokens, "weights": weights} for tokens, weights in pairs]}


@pytest.mark.parametrize(("epochs", "worth"), [(0.5, 0.5), (2, 1.97), (4, 3.73), (16, 10.58), (40, 15.17)])
def test_repeated_data_is_worth_the_published_amount(epochs, worth):
    row = plan({"web": 1}, {"web": "1B"}, epochs * 1e9).loc["web"]
    assert row["epochs"] == epochs
    assert row["effective_tokens"] / 1e9 == pytest.approx(worth, abs=0.005)


@pytest.mark.parametrize(("tokens", "drawn"), [(None, [80, 40]), (40, [30, 10]), ("1K", [520, 480])])
def test_the_budget_cuts_phases_short_or_lets_the_last_run_on(tokens, drawn):
    table = plan(phases((80, {"a": 3, "b": 1}), (40, {"a": 1, "b": 1})), {"a": 100, "b": 10}, tokens)
    assert list(table) == ["weight", "tokens", "epochs", "effective_tokens"]
    assert table["tokens"].tolist() == drawn
    assert table["weight"].tolist() == pytest.approx(np.divide(drawn, sum(drawn)))


def test_a_missing_source_is_named_and_the_rest_fill_in():
    with pytest.warns(DataWarning, match="'mth' \\(did you mean 'math'"):
        table = plan({"web": 1, "mth": 1}, {"web": 10, "math": 10}, 30)
    assert table["tokens"].to_dict() == {"web": 30}


def test_the_plan_is_what_the_exact_loader_delivers():
    T, B, steps = 64, 32, 50
    mixture = phases((70_000, "stable"), (None, {"math": 0.9, "synth_tools": 0.0996, "code_c": 0.0004}))
    with MixtureLoader("train", mixture, T, B, sampling="exact", stream=False) as loader:
        rows = Counter(source for step in range(steps) for source in loader.locate(step)["source"])
    table = plan(mixture, Corpus(), steps * B * T)
    assert set(rows) <= set(table.index)
    for source, tokens in table["tokens"].items():
        assert abs(rows[source] * T - tokens) <= 2 * T, source


def test_temperature():
    assert temperature({"a": 900, "b": 100}) == pytest.approx({"a": 0.9, "b": 0.1})
    assert temperature({"a": 900, "b": 100}, 2) == pytest.approx({"a": 0.75, "b": 0.25})
    assert temperature({"a": "9T", "b": 100}, 0.001) == {"a": 1, "b": 0}


@pytest.mark.parametrize("seed", range(20))
def test_unimax_equals_the_papers_loop(seed):
    rng = np.random.default_rng(seed)
    sizes = {f"s{i}": int(size) for i, size in enumerate(10 ** rng.uniform(2, 9, rng.integers(1, 30)))}
    budget = left = int(rng.uniform(0.01, 3) * sum(sizes.values()))
    expected = {}
    for done, name in enumerate(sorted(sizes, key=sizes.get)):
        taken = min(left / (len(sizes) - done), 3 * sizes[name])
        expected[name], left = taken / budget, left - taken
    assert unimax(sizes, budget, 3) == pytest.approx(expected)


def test_impossible_requests():
    with pytest.raises(ValueError, match=r"only 40\.0%.*Raise the cap"):
        unimax({"a": 100, "b": 100}, 1000, 2)
    with pytest.raises(ValueError, match="max_epochs must be above 0"):
        unimax({"a": 100}, 10, 0)
    with pytest.raises(ValueError, match="tokens must be above 0"):
        plan({"a": 1}, {"a": 100}, 0)
