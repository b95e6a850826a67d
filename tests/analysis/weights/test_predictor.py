import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import rel_entr

from nbkit.analysis.weights.predictor import find_names, minimise


@pytest.mark.parametrize("seed", range(10))
def test_it_finds_what_a_general_solver_finds(seed):
    rng = np.random.default_rng(seed)
    transfer, prior = rng.random((4, 8)) ** 4, rng.dirichlet(np.ones(8))
    caps, fixed, pull = rng.uniform(0.14, 0.4, 8), np.array([0.1, *[np.nan] * 7]), 0.02

    def loss(weights):
        return -np.log(transfer @ weights).mean()

    def total(weights):
        return loss(weights) + pull * rel_entr(weights, prior).sum()

    found = minimise(loss, lambda w: -(1 / (transfer @ w)) @ transfer / 4, prior, caps, fixed, pull)
    bounds = [(0.1, 0.1), *((1e-12, cap) for cap in caps[1:])]
    whole = {"type": "eq", "fun": lambda weights: weights.sum() - 1}
    peer = minimize(total, np.full(8, 0.1), bounds=bounds, constraints=whole, tol=1e-12)
    assert (found[0], found.sum()) == pytest.approx((0.1, 1))
    assert (found[1:] <= caps[1:]).all()
    assert total(found) <= peer.fun + 1e-6


def test_the_pull_has_its_closed_form_on_a_linear_loss():
    slope, prior = np.array([1.0, 1.1, 1.3]), np.array([0.1, 0.3, 0.6])
    found = minimise(lambda w: slope @ w, lambda w: slope.copy(), prior, np.ones(3), np.full(3, np.nan), 0.2)
    expected = prior * np.exp(-slope / 0.2)
    np.testing.assert_allclose(found, expected / expected.sum(), atol=1e-4)


def test_case_matters_only_where_it_tells_two_names_apart():
    assert find_names(["WEB", "Math", "math", "other"], ["Web", "math", "Math"]) == [0, 2, 1, None]


def test_a_prefix_may_be_left_out_where_only_one_name_could_be_meant():
    columns = ["weights.web", "mix/Code", "a/math", "b/math", "cobweb"]
    assert find_names(["web", "code", "math", "eb"], columns) == [0, 1, None, None]
    assert find_names(columns, ["math", "code", "web"]) == [2, 1, None, None, None]
    assert find_names(["web", "old/web"], ["web"]) == [0, None]
