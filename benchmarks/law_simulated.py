"""`calibrate` from RegMix's runs to made-up larger models, beside simpler methods. See `mixing_law`."""

import warnings

import numpy as np
import pandas as pd

from benchmarks.law_regmix import files
from nbkit import DataWarning, fit_law
from nbkit.analysis.weights.runs import read_runs

GIVEN, RUNS, DRAWS = 8, 64, 5


def calibration_scores(law, weights, losses):
    """How well the first 8 runs predict the others. Spearman is of the mean loss, and the error of each."""
    truth = losses.iloc[GIVEN:]
    with warnings.catch_warnings(action="ignore", category=DataWarning):  # some lie outside the runs
        small = law.predict(weights)
        larger = law.calibrate(weights.iloc[:GIVEN], losses.iloc[:GIVEN])
        ours, (low, high) = larger.predict(weights.iloc[GIVEN:]), larger.interval(weights.iloc[GIVEN:])
    level = losses.iloc[:GIVEN].mean()
    moves = small - small.iloc[:GIVEN].mean()
    shared, squares = (moves * (losses - level)).iloc[:GIVEN].sum(), (moves**2).iloc[:GIVEN].sum()
    slopes = (shared + 0.3 * shared.mean()) / (squares + 0.3 * squares.mean())  # shrunk to a common one
    guesses = {
        "offsets": (level + moves).iloc[GIVEN:],
        "slopes and offsets": (level + slopes * moves).iloc[GIVEN:],
        "calibrate": ours,
    }
    rows = {
        name: {
            "Spearman": guess.mean(axis=1).corr(truth.mean(axis=1), method="spearman"),
            "RMS error": ((guess - truth) ** 2).mean(axis=None) ** 0.5,
        }
        for name, guess in guesses.items()
    }
    rows["calibrate"]["held at 90%"] = ((low <= truth) & (truth <= high)).mean(axis=None)
    return pd.DataFrame(rows).T


def rescaled(x, small, rng):
    """The small models' real losses."""
    return small


def power_law(x, small, rng):
    """Another form of law, in which the target's own source counts most, and others stand in at random."""
    transfer = np.exp(rng.normal(-5, 1.5, x.shape[1]))
    transfer[_own_source(x, small)] = 1
    return (np.exp(rng.normal(-8, 1)) + x @ transfer) ** -rng.uniform(0.05, 0.25)


def cliff(x, small, rng):
    """A steep cliff in the target's own source, and gains from the others that the small law never saw."""
    return -np.log(x[:, _own_source(x, small)] + np.exp(rng.normal(-8, 1))) - x @ rng.lognormal(
        size=x.shape[1]
    )


def _own_source(x, small):
    return np.nanargmin(np.corrcoef(small, np.sqrt(x).T)[0, 1:])


def larger_losses(shape, weights, small, rng):
    """Each target takes the `shape`, about a quarter of its spread, a new level, and noise with outliers."""
    shapes = np.transpose([shape(weights.to_numpy(), column, rng) for column in small.to_numpy().T])
    spreads = 0.25 * small.std().to_numpy() * rng.lognormal(0, 0.6, small.shape[1])
    levels = rng.normal(2, 0.4, small.shape[1])
    noise = 0.015 * rng.standard_t(4, small.shape) + 0.008 * rng.normal(size=(len(small), 1))
    losses = levels + spreads * (shapes - shapes.mean(axis=0)) / shapes.std(axis=0) + noise
    return pd.DataFrame(losses, small.index, small.columns)


def calibration(folder):
    law = fit_law(*files(folder, "train"))
    weights, small = read_runs(*files(folder, "test"))
    tables = {}
    for shape in (rescaled, power_law, cliff):
        scores = []
        for seed in range(DRAWS):
            losses = larger_losses(shape, weights, small, np.random.default_rng(seed))
            drawn = weights.sample(RUNS, random_state=seed).index
            scores.append(calibration_scores(law, weights.loc[drawn], losses.loc[drawn]))
        tables[shape.__name__] = sum(scores) / DRAWS
    table = pd.concat(tables)
    print(f"From {GIVEN} runs of a made-up larger model to {RUNS - GIVEN} others: the mean of {DRAWS} draws")
    print(table.round(3).to_string(na_rep=""))
    ours, rival = (table.xs(name, level=1) for name in ("calibrate", "slopes and offsets"))
    return {"calibrate errs less than slopes and offsets": (ours["RMS error"] < rival["RMS error"]).all()}
