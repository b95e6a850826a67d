"""What a law says of its own doubt, and how that makes `best` careful."""

import warnings

import numpy as np
import pandas as pd
import pytest

from nbkit import DataWarning, fit_law
from tests.analysis.weights.made_up_runs import SOURCES, mixtures, noisy, share_held, truth

UNIFORM = pd.DataFrame(1 / 3, [0], SOURCES)
ignore_advice = pytest.mark.filterwarnings("ignore::nbkit.DataWarning")


def law_of(weights, deviation=0.02, seed=0):
    return fit_law(weights, noisy(truth(weights), deviation, seed))


@ignore_advice
@pytest.mark.parametrize("runs", [12, 60])
def test_intervals_hold_about_their_share_of_new_runs(runs):
    laws, new = [law_of(mixtures(runs, seed), seed=seed) for seed in range(8)], mixtures(300, seed=99)
    for level, slack in [(0.5, 0.08), (0.9, 0.05)]:
        held = np.mean([share_held(law, new, noisy(truth(new)), level) for law in laws])
        assert held == pytest.approx(level, abs=slack)


def test_with_many_runs_an_interval_is_as_wide_as_the_noise():
    low, high = law_of(mixtures(300), deviation=0.05).interval(UNIFORM)
    np.testing.assert_allclose(high - low, 2 * 1.645 * 0.05, rtol=0.15)


@ignore_advice
def test_an_interval_is_the_same_alone_as_among_others():
    law, new = law_of(mixtures(12)), mixtures(5, seed=1)
    alone = pd.concat(law.interval(new[row : row + 1])[1] for row in range(len(new)))
    np.testing.assert_allclose(alone, law.interval(new)[1], rtol=1e-9)


def test_intervals_widen_away_from_the_runs():
    law = law_of(mixtures(30, alpha=(10, 10, 10)))
    with pytest.warns(DataWarning, match="outside the runs"):
        low, high = law.interval(pd.DataFrame([[0.3, 0.3, 0.4], [0.5, 0.5, 0]], ["near", "far"], SOURCES))
    width = (high - low)["math"]
    assert width["far"] > 2 * width["near"]


@pytest.mark.parametrize("level", [0, 1, 90, float("nan"), "high"])
def test_a_level_is_a_probability(level):
    with pytest.raises(ValueError, match="level"):
        law_of(mixtures(12)).interval(UNIFORM, level)


@ignore_advice
def test_the_interval_of_a_change_holds_the_difference_of_two_runs():
    law, new = law_of(mixtures(100)), mixtures(200, seed=1, alpha=(2, 2, 2))
    starts = law.weights.mean().to_frame().T.loc[[0] * len(new)]
    real = pd.DataFrame(noisy(truth(starts), seed=2).to_numpy() - noisy(truth(new), seed=1))
    for targets in (["web"], SOURCES):
        gains, margins = np.transpose([law.gain(row, targets) for row in new.to_dict("records")])
        assert (abs(real[targets].mean(axis=1) - gains) <= margins).mean() == pytest.approx(0.9, abs=0.07)


@ignore_advice
def test_from_few_noisy_runs_best_is_safe_and_mostly_gains():
    importance, gains = {"web": 0.7, "code": 0.2, "math": 0.1}, []
    for seed in range(12):
        best = law_of(mixtures(9, seed, alpha=(3, 3, 3)), 0.05, seed).best(importance)
        gains.append((truth(UNIFORM) - truth(pd.DataFrame([best]))).iloc[0] @ pd.Series(importance))
    assert min(gains) > -0.03
    assert np.median(gains) > 0.02


def test_gain_says_whether_the_best_is_clearly_better():
    law = law_of(mixtures(40))
    best = law.best("math")
    gain, margin = law.gain(best, "math")
    before, after = truth(pd.DataFrame([law.weights.mean().to_dict(), best]))["math"]
    assert margin < gain == pytest.approx(before - after, abs=margin)
    gain, margin = law.gain(law.best())
    assert gain < margin  # the runs' mean is all but the optimum


@pytest.mark.parametrize("seed", range(5))
def test_best_claims_no_gain_from_runs_that_are_only_noise(seed):
    with warnings.catch_warnings(action="ignore"):
        law = fit_law(mixtures(15, seed), noisy(0 * mixtures(15) + 3, seed=seed))
    gain, margin = law.gain(law.best())
    assert gain < margin


@ignore_advice
def test_three_real_sources(real_data):
    """Without `code` these models train to a mean loss of 5.43, and with uniform weights to 4.76."""
    law = fit_law(real_data / "trials/three_sources.csv")
    best = law.best()
    nearest = (law.weights - pd.Series(best)).abs().sum(axis=1).idxmin()
    assert law.weights.loc[nearest].to_dict() == pytest.approx(best, abs=0.1)
    assert law.losses.loc[nearest].mean() < 4.76
    assert best["code"] >= law.weights["code"].min() > 0.05
    low, high = (side.mean(axis=None) for side in law.interval(dict.fromkeys(best, 1)))
    assert low < 4.76 < high


@ignore_advice
def test_intervals_from_48_of_regmix(real_data):
    weights, losses, new_weights, new_losses = (
        pd.read_csv(real_data / f"regmix/{split}_{kind}_1m.csv", index_col=0).reset_index(drop=True)
        for split in ("train", "test")
        for kind in ("mixture", "pile_loss")
    )
    assert 0.85 < share_held(fit_law(weights[:48], losses[:48]), new_weights, new_losses) < 0.95
