"""Rounding that carries over from phase to phase, and what `set_weights` costs."""

from collections import Counter

import numpy as np
import pytest
import torch

from nbkit import MixtureLoader
from nbkit.mixture import reader, sampler
from nbkit.mixture.sampler import Schedule, Shares
from tests.mixture.formats import write_corpus

T = 8


@pytest.mark.parametrize("seed", range(8))
def test_shares_hold_at_every_row_of_many_short_phases(seed):
    rng = np.random.default_rng(seed)
    labels = sorted(f"s{number}" for number in range([2, 5, 11, 60][seed % 4]))
    usual = rng.dirichlet(np.full(len(labels), 0.5))
    plan, counts, due, row = Schedule(exact=True), np.zeros(len(labels)), np.zeros(len(labels)), 0
    for _ in range(400):
        weights = usual * rng.uniform(0.9, 1.1, len(labels))
        if seed >= 4:  # sources come and go
            weights = rng.permutation(weights) * (rng.random(len(labels)) < 0.6)
            weights[rng.integers(len(labels))] += 0.1
        weights /= weights.sum()
        plan.add(
            {
                row: Shares(
                    {label: share for label, share in zip(labels, weights.tolist(), strict=True) if share}
                )
            }
        )
        span, _ = plan.at(row)
        rows = np.arange(row, row + rng.integers(1, 9))
        for source, earlier in zip(*span.tree(labels).walk(rows - span.row), strict=True):
            assert weights[source] and span.before.drawn.get(labels[source], 0) + earlier == counts[source]
            counts[source] += 1
            due += weights
            assert np.abs(counts - due).max() < 4
        row += len(rows)
    owed = plan.tally(row).owed
    assert [owed.get(label, 0) for label in labels] == pytest.approx(due - counts, abs=1e-6)


@pytest.mark.parametrize("by_phases", [True, False])
def test_a_small_source_gets_its_rows_when_the_weights_change_at_every_step(tmp_path, by_phases):
    write_corpus(tmp_path, {"big": [9000], "rare": [900], "small": [900]})
    steps = [{"big": 0.93 - step / 1e4, "rare": 0.02, "small": 0.05 + step / 1e4} for step in range(150)]
    mixture = {"phases": [{"tokens": 4 * T, "weights": each} for each in steps]} if by_phases else steps[0]
    loader = MixtureLoader("train", mixture, T, 4, data_dir=tmp_path, sampling="exact", prefetch=0)
    seen, due = [], Counter()
    for weights in steps:
        if not by_phases:
            loader.set_weights(weights)
        seen += loader.locate(loader.step).itertuples(index=False)
        loader.next()
        due.update({name: 4 * weight for name, weight in weights.items()})
    assert Counter(row.source for row in seen) == pytest.approx(due, abs=2)
    assert len(set(seen)) == len(seen)


def test_set_weights_redoes_no_earlier_work(tmp_path, monkeypatch):
    calls = Counter()

    def count(module, name):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: calls.update([name]) or real(*args))

    count(sampler, "Tree")
    count(reader, "map_file")
    write_corpus(tmp_path, {"a": [900], "b": [900]})
    loader = MixtureLoader("train", {"a": 1, "b": 1}, T, 4, data_dir=tmp_path, sampling="exact", prefetch=0)
    for step in range(100):
        loader.set_weights({"a": 100, "b": 101 + step})
        loader.next()
    assert calls["map_file"] == 2 and 100 <= calls["Tree"] <= 200


@pytest.mark.parametrize("sampling", ["exact", "random"])
def test_set_weights_ramps_from_the_weights_in_force(tmp_path, sampling):
    write_corpus(tmp_path, {"a": [500], "b": [500]})
    decay = {"ramp": 8 * 4 * 10, "weights": {"b": 1}}

    def make(mixture):
        return MixtureLoader("train", mixture, 8, 4, data_dir=tmp_path, sampling=sampling, device="cpu")

    planned, by_hand = make({"phases": [{"tokens": 8 * 4 * 3, "weights": {"a": 1}}, decay]}), make({"a": 1})
    by_hand.seek(3)
    by_hand.set_weights({"phases": [decay]})
    resumed = make({"a": 1})
    resumed.load_state_dict(by_hand.state_dict())
    for step in range(3, 16):
        assert by_hand.locate(step).equals(planned.locate(step))
        assert resumed.locate(step).equals(planned.locate(step))


def test_a_seek_past_the_last_row_is_refused(tmp_path):
    write_corpus(tmp_path, {"a": [500]})
    with pytest.raises(ValueError, match="past the last row"):
        MixtureLoader("train", {"a": 1}, 8, 4, data_dir=tmp_path).seek(10**30)


def test_weights_may_be_the_tensors_that_a_learnt_mixture_gives():
    with MixtureLoader("train", "stable", 8, 2) as loader:
        loader.set_weights(
            dict(zip(["english", "math"], torch.tensor([1.0, 3.0], requires_grad=True), strict=True))
        )
        assert loader.describe() == {"english": 0.25, "math": 0.75}
