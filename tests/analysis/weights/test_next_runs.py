import numpy as np
import pandas as pd
import pytest

from nbkit import fit_law
from tests.analysis.weights.made_up_runs import SOURCES, mixtures, noisy, truth


@pytest.fixture(scope="module")
def law():
    return fit_law(mixtures(20), noisy(truth(mixtures(20))))


def test_they_are_different_mixtures_and_the_same_each_time(law):
    runs = law.suggest(6)
    assert list(runs.columns) == SOURCES
    assert len(runs.round(2).drop_duplicates()) == 6
    np.testing.assert_allclose(runs.sum(axis=1), 1)
    pd.testing.assert_frame_equal(runs, law.suggest(6))


def test_they_keep_to_the_limits_of_best(law):
    sizes = {"web": "1T", "code": "1T", "math": "10B"}
    runs = law.suggest(5, "math", sizes=sizes, tokens="100B", max_epochs=3, locked={"web": 0.2})
    np.testing.assert_allclose(runs[["web"]].assign(total=runs.sum(axis=1)), [[0.2, 1]] * 5)
    assert runs["math"].max() <= 0.3 + 1e-9
    assert not law.suggest(3, prior={"web": 1, "code": 1})["math"].any()


def test_requests_that_cannot_be_met(law):
    with pytest.raises(ValueError, match="fewer than 2 different mixtures"):
        law.suggest(2, locked={"web": 0.2, "code": 0.3})
    for n in (0, 501):
        with pytest.raises(ValueError, match="n must"):
            law.suggest(n)


@pytest.mark.filterwarnings("ignore::nbkit.DataWarning")
def test_they_bring_best_nearer_the_optimum_than_more_runs_like_the_first():
    def true_loss_of_best(weights):
        best = fit_law(weights, noisy(truth(weights), 0.01)).best()
        return truth(pd.DataFrame([best])).mean(axis=None)

    for seed in range(4):
        first, more = (mixtures(n, 10 * seed + n, alpha=(20, 5, 2)) for n in (10, 5))
        suggested = fit_law(first, noisy(truth(first), 0.01)).suggest(5)
        ours, usual = (
            true_loss_of_best(pd.concat([first, runs], ignore_index=True)) for runs in (suggested, more)
        )
        assert ours < usual
