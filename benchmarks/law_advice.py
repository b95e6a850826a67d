"""The mixing law's `best` and `calibrate`, on real runs of tiny transformers. See `mixing_law`."""

import warnings

import numpy as np
import pandas as pd

from benchmarks.law_simulated import calibration_scores
from benchmarks.trained_runs import LARGER, SOURCES, pool, trained
from nbkit import DataWarning, fit_law

POOL, LARGER_POOL = 60, 24
RUN_COUNTS = [9, 12, 15, 20, 30] * 4
NEW_SEEDS, TURNS = (
    range(11, 23),
    3,
)  # an answer is trained with every third seed, and uniform weights with all
MUCH_WORSE = 0.1


def best(folder):
    trials = pd.concat([_trials(folder, sources) for sources in SOURCES], ignore_index=True)
    checks = ["judged", "trained"]
    print("Mean loss of `best` less that of uniform weights: judged by a law of the whole pool, and trained")
    print(f"with {len(NEW_SEEDS) // TURNS} new seeds")
    print(trials.groupby("sources")[checks].agg(["median", "max"]).round(3).to_string())
    summary = trials[checks].agg(["count", "median", "max"])
    print(summary.round(3).to_string())
    print(f"Trained, {(trials['trained'] < 0).sum()} of {len(trials)} answers beat uniform weights")
    claims = {f"best is never worse than uniform by {MUCH_WORSE}": summary.loc["max"].max() < MUCH_WORSE}
    for check in checks:
        claims[f"best beats uniform at the median ({check})"] = summary.loc["median", check] < 0
    return claims


def _trials(folder, sources):
    """Laws of a few of the pool's runs, and how each one's answer fares."""
    weights, losses = pool(folder, sources, POOL)
    answers = []
    with warnings.catch_warnings(action="ignore", category=DataWarning):  # few runs are the point
        for seed, runs in enumerate(RUN_COUNTS):
            drawn = weights.sample(runs, random_state=seed).index
            answers.append(fit_law(weights.loc[drawn], losses.loc[drawn]).best())
    mixtures = pd.DataFrame([*answers, dict.fromkeys(weights, 1 / sources)]).round(3)
    uniform = len(answers)

    def against_uniform(losses):
        means = losses.mean(axis=1)
        return means.drop(uniform) - means[uniform]

    # A run's noise is as large as the gains. Uniform's enters every figure, so it gets the most seeds.
    by_seed = []
    for seed in NEW_SEEDS:
        turn = mixtures.loc[[*range(seed % TURNS, uniform, TURNS), uniform]]
        by_seed.append(against_uniform(trained(folder, turn, seed=seed)))
    judged = against_uniform(fit_law(weights, losses).predict(mixtures))
    return pd.DataFrame(
        {"sources": sources, "judged": judged, "trained": pd.concat(by_seed, axis=1).mean(axis=1)}
    )


def calibration(folder, draws=10):
    law = fit_law(*pool(folder, 6, POOL))
    weights, losses = pool(folder, 6, LARGER_POOL, LARGER, seed=1)
    orders = [np.random.default_rng(seed).permutation(LARGER_POOL) for seed in range(draws)]
    scores = pd.concat([calibration_scores(law, weights.iloc[order], losses.iloc[order]) for order in orders])
    means = scores.groupby(level=0, sort=False).mean()
    print(f"From 8 runs of a larger model to its {LARGER_POOL - 8} others: the mean of {draws} draws")
    print(means.round(3).to_string(na_rep=""))
    ours = means.loc["calibrate"]
    return {
        "calibrate ranks our larger models at 0.85": ours["Spearman"] >= 0.85,
        "calibrate has an RMS error under 0.1 on them": ours["RMS error"] < 0.1,
    }
