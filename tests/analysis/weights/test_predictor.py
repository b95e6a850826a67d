"""The search and the names that the count proxy and the law share."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import rel_entr

from nbkit import Corpus, CountProxy, DataError, MixingLaw, sample_mixtures, temperature


@pytest.mark.parametrize(("tokens", "max_epochs", "pull"), [("500K", 1.5, 0.02), ("30M", 80, 0.3)])
def test_best_finds_what_a_general_solver_finds(tokens, max_epochs, pull):
    corpus = Corpus(sources=["english", "math", "code_c", "code_go", "code_python", "code_rust"])
    proxy, prior = CountProxy(corpus, tokens), np.array(list(temperature(corpus).values()))
    caps = max_epochs * np.array(list(corpus.sizes.values())) / proxy.tokens

    def total(weights):
        losses = proxy.predict(dict(zip(proxy.sources, weights, strict=True)))
        return losses.mean(axis=None) + pull * rel_entr(weights, prior).sum()

    found = pd.Series(proxy.best(max_epochs=max_epochs, pull=pull, locked={proxy.sources[0]: 0.03}))
    bounds = [(0.03, 0.03), *((1e-12, cap) for cap in caps[1:])]
    whole = {"type": "eq", "fun": lambda weights: weights.sum() - 1}
    peer = minimize(total, prior, bounds=bounds, constraints=whole, tol=1e-10)
    assert (found.iloc[0], found.sum()) == pytest.approx((0.03, 1))
    assert (found[1:] <= caps[1:] + 1e-12).all() and peer.success
    assert total(found) <= peer.fun + 1e-6


def law_of(names):
    runs = sample_mixtures(names, 30)
    return MixingLaw(runs, (runs @ np.linspace(1, 1.3, len(names))).to_frame("loss"))


def test_the_pull_has_its_closed_form_on_a_linear_loss():
    prior = pd.Series({"a": 0.1, "b": 0.3, "c": 0.6})
    expected = prior * np.exp(-np.linspace(1, 1.3, 3) / 0.2)
    assert law_of("abc").best(prior=dict(prior), pull=0.2) == pytest.approx(
        dict(expected / expected.sum()), abs=0.01
    )


def test_case_and_a_prefix_may_be_left_out_where_only_one_name_could_be_meant():
    law = law_of(["weights.web", "mix/Code", "a/math", "b/math", "cobweb", "Wiki", "wiki"])
    best = law.best(locked={"WEB": 0.1, "code": 0.2, "Wiki": 0.05, "wiki": 0.15})
    assert [best[name] for name in ("weights.web", "mix/Code", "Wiki", "wiki")] == [0.1, 0.2, 0.05, 0.15]
    for name in ("math", "eb", "WIKI"):
        with pytest.raises(DataError, match=f"no source '{name}'"):
            law.predict({name: 1})
