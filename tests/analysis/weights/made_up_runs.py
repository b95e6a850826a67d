"""Runs whose true losses are known. They follow a power law, which is not the form that is fitted."""

import warnings

import numpy as np
import pandas as pd

from nbkit import fit_law

SOURCES = ["web", "code", "math"]
TRANSFER = [[1, 0.05, 0.1], [0.02, 1, 0.2], [0.02, 0.1, 1]]


def truth(weights, transfer=TRANSFER, cliff=0.01):
    useful = weights[SOURCES].to_numpy() @ transfer + cliff
    return pd.DataFrame(1 + 2 * useful**-0.15, weights.index, SOURCES)


def mixtures(n, seed=0, alpha=(1, 1, 1)):
    return pd.DataFrame(np.random.default_rng(seed).dirichlet(alpha, n), columns=SOURCES)


def noisy(losses, deviation=0.02, seed=0):
    return losses + np.random.default_rng([seed, len(losses)]).normal(0, deviation, losses.shape)


def share_held(law, weights, losses, level=0.9):
    low, high = law.interval(weights, level)
    return ((low <= losses) & (losses <= high)).mean(axis=None)


def read_runs(*tables, **choices):
    """The runs as `fit_law` reads them. Tables this small make poor laws, which is beside the point."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Too few runs|The law ranks")
        law = fit_law(*tables, **choices)
    return law.weights, law.losses
