"""How well the mixing law ranks RegMix's runs, beside simpler forms.

    python -m benchmarks.mixing_law [FOLDER]

FOLDER holds RegMix's four `*_1m.csv` files; the default is `$NBKIT_REAL_DATA/regmix`. Every form is fitted on
the training runs alone. The form to keep is chosen by the cross-validated columns.
"""

import argparse
import os
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from nbkit import fit_law
from nbkit.mixture.tables import read_runs

PILE_CC = "metric/the_pile_pile_cc_val_loss"
FLOORS = {"held-out Pile-CC": 0.99, "held-out mean": 0.98}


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


def spearman(stage, guesses, truth):
    guesses = pd.DataFrame(guesses, truth.index, truth.columns)
    return {
        f"{stage} Pile-CC": guesses[PILE_CC].corr(truth[PILE_CC], method="spearman"),
        f"{stage} mean": guesses.mean(axis=1).corr(truth.mean(axis=1), method="spearman"),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", nargs="?", default=Path(os.environ.get("NBKIT_REAL_DATA", "")) / "regmix")
    folder = Path(parser.parse_args().folder)
    (weights, losses), (new_weights, new_losses) = (
        read_runs(folder / f"{split}_mixture_1m.csv", folder / f"{split}_pile_loss_1m.csv")
        for split in ("train", "test")
    )
    x, y, new = weights.to_numpy(), losses.to_numpy(), new_weights.to_numpy()
    rows = {}
    for name, form in {
        "linear": linear,
        "c + exp(t.w)": exponential,
        "with sqrt(w) terms": with_roots,
    }.items():
        guesses = np.empty_like(y)
        for fold in range(5):
            out = np.arange(len(x)) % 5 == fold
            guesses[out] = form(x[~out], y[~out], x[out])
        rows[name] = spearman("CV", guesses, losses) | spearman("held-out", form(x, y, new), new_losses)
    start = time.perf_counter()
    law = fit_law(weights, losses)
    seconds = time.perf_counter() - start
    rows["fit_law"] = spearman("CV", law.held_out, losses)
    rows["fit_law"] |= spearman("held-out", law.predict(new_weights), new_losses)
    print(f"Spearman correlation: {len(x)} training runs, {len(new)} held out")
    print(pd.DataFrame(rows).T.to_string(float_format="{:.4f}".format))
    print(f"fit_law took {seconds:.1f} s, cross-validation included")
    return int(any(rows["fit_law"][name] < floor for name, floor in FLOORS.items()))


if __name__ == "__main__":
    sys.exit(main())
