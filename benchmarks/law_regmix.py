"""The mixing law on RegMix's public runs: its ranking, its intervals and its time. See `mixing_law`."""

import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from nbkit import DataWarning, fit_law
from nbkit.analysis.weights.runs import read_runs

PILE_CC = "metric/the_pile_pile_cc_val_loss"
RELEASE = "d4eb8df"  # the last whose law had no intervals
DRAWS = 10
TIMED_FIT = """
import sys, timeit, time, pandas as pd, nbkit
tables = [pd.read_csv(file) for file in sys.argv[1:]]
print(min(timeit.repeat(lambda: nbkit.fit_law(*tables), timer=time.process_time, number=1, repeat=3)))
"""


def files(folder, split):
    return folder / f"{split}_mixture_1m.csv", folder / f"{split}_pile_loss_1m.csv"


def linear(x, y, new):
    return new @ np.linalg.lstsq(x, y)[0]  # the weights sum to 1, so they span the intercept


def exponential(x, y, new):
    """c + exp(t.w), by least squares."""

    def fit(column):
        floor = 0.7 * column.min()
        found = least_squares(
            lambda q: q[0] + np.exp(x @ q[1:]) - column,
            np.append(floor, np.linalg.lstsq(x, np.log(column - floor))[0]),
            lambda q: np.column_stack([np.ones(len(x)), np.exp(x @ q[1:])[:, None] * x]),
            max_nfev=50,
        ).x
        return found[0] + np.exp(new @ found[1:])

    return np.transpose([fit(column) for column in y.T])


def with_roots(x, y, new):
    return exponential(np.hstack([x, np.sqrt(x)]), y, np.hstack([new, np.sqrt(new)]))


def spearman(label, guesses, truth):
    guesses = pd.DataFrame(guesses, truth.index, truth.columns)
    return {
        f"{label} Pile-CC": guesses[PILE_CC].corr(truth[PILE_CC], method="spearman"),
        f"{label} mean": guesses.mean(axis=1).corr(truth.mean(axis=1), method="spearman"),
    }


def ranking(folder):
    """Every form is fitted on the training runs alone, and is chosen by the cross-validated columns."""
    weights, losses = read_runs(*files(folder, "train"))
    new_weights, new_losses = read_runs(*files(folder, "test"))
    x, y, new = weights.to_numpy(), losses.to_numpy(), new_weights.to_numpy()
    forms = {"linear": linear, "c + exp(t.w)": exponential, "with sqrt(w) terms": with_roots}
    rows = {}
    for name, form in forms.items():
        guesses = np.empty_like(y)
        for fold in range(5):
            out = np.arange(len(x)) % 5 == fold
            guesses[out] = form(x[~out], y[~out], x[out])
        rows[name] = spearman("CV", guesses, losses) | spearman("held-out", form(x, y, new), new_losses)
    law = fit_law(weights, losses)
    ours = spearman("CV", law.held_out, losses) | spearman("held-out", law.predict(new_weights), new_losses)
    print(f"Spearman correlation: {len(x)} training runs, {len(new)} held out")
    print(pd.DataFrame(rows | {"fit_law": ours}).T.round(4).to_string())
    return {"Spearman stays at 0.99": min(ours["held-out Pile-CC"], ours["held-out mean"]) >= 0.99}


def intervals(folder):
    weights, losses = read_runs(*files(folder, "train"))
    new_weights, new_losses = read_runs(*files(folder, "test"))
    rows = []
    for seed, runs in enumerate([*[48] * DRAWS, len(weights)]):
        drawn = weights.sample(runs, random_state=seed).index
        with warnings.catch_warnings(action="ignore", category=DataWarning):  # 48 runs are few
            law = fit_law(weights.loc[drawn], losses.loc[drawn])
            low, high = law.interval(new_weights)
            ranks = spearman("Spearman,", law.predict(new_weights), new_losses)
        held = (low <= new_losses) & (new_losses <= high)
        rows.append(
            {"runs": runs, "held": held.mean(axis=None), "width": (high - low).mean(axis=None)} | ranks
        )
    table = pd.DataFrame(rows)
    print(f"The share of held-out losses in the 90% intervals, with {DRAWS} draws of 48 runs")
    print(table.round(3).to_string(index=False))
    means = table.groupby("runs").mean()
    print(means.round(3).to_string())
    print(f"{table['held'].between(0.85, 0.95).sum()} of the {len(table)} fits hold 85-95%")
    return {"90% intervals hold 85-95%, as a mean over the draws": means["held"].between(0.85, 0.95).all()}


def fit_time(folder):
    def seconds(tree):
        command = [sys.executable, "-c", TIMED_FIT, *files(folder.resolve(), "train")]
        return float(subprocess.check_output(command, cwd=tree))  # the working folder's nbkit comes first

    root = Path(__file__).parents[1]
    with tempfile.TemporaryDirectory() as release:
        archive = subprocess.check_output(["git", "archive", RELEASE, "nbkit"], cwd=root)
        subprocess.run(["tar", "-x", "-C", release], input=archive, check=True)
        theirs, ours = seconds(release), seconds(root)
    print(f"CPU seconds to fit 512 runs: {ours:.2f}, against {theirs:.2f} in {RELEASE}")
    return {"a fit takes at most twice the release's time": ours <= 2 * theirs}
