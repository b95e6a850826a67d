import numpy as np
import pandas as pd
import pytest

from nbkit import DataError, DataWarning, fit_law
from tests.analysis.weights.made_up_runs import SOURCES, mixtures, noisy, share_held, truth

NEW = mixtures(200, seed=99, alpha=(2, 2, 2))


def rescaled(weights):
    return truth(weights) * [0.2, 0.5, 0.3] + [1.5, -0.3, 0.6]


def reshaped(weights):
    """Here web teaches much math, which in the small models it does not."""
    return 0.5 * truth(weights, [[1, 0.02, 0.8], [0.02, 1, 0.05], [0.02, 0.3, 1]], cliff=0.001)


def rms(guesses, losses):
    return ((guesses - losses) ** 2).mean(axis=None) ** 0.5


@pytest.fixture(scope="module")
def law():
    weights = mixtures(60, alpha=(0.7, 0.7, 0.7))
    return fit_law(weights, noisy(truth(weights), 0.01))


@pytest.mark.parametrize("larger", [rescaled, reshaped])
def test_eight_runs_carry_the_law_to_a_larger_model(law, larger):
    errors, held = [], []
    for seed in (1, 2, 3):
        weights = mixtures(8, seed)
        moved = law.calibrate(weights, noisy(larger(weights), 0.005, seed))
        errors.append(rms(moved.predict(NEW), larger(NEW)))
        held.append(share_held(moved, NEW, noisy(larger(NEW), 0.005)))
    assert max(errors) < 0.2 * rms(larger(NEW), larger(NEW).mean())
    assert 0.8 < np.mean(held) < 0.99


def test_it_follows_a_change_of_shape_that_no_slope_and_offset_could(law):
    moved, small = law.calibrate(mixtures(8, 1), reshaped(mixtures(8, 1))), law.predict(NEW)["math"]
    real = reshaped(NEW)["math"]
    best_line = np.polyval(np.polyfit(small, real, 1), small)  # fitted to the answers themselves
    assert rms(moved.predict(NEW)["math"], real) < 0.3 * rms(best_line, real)
    assert moved.best(pull=0)["math"] < law.best(pull=0, prior={"web": 8, "code": 1, "math": 1})["math"] - 0.1


def test_units_do_not_matter_and_the_small_law_stays_as_it_was(law):
    before, weights = law.predict(NEW), mixtures(8, 1)
    losses = noisy(rescaled(weights), 0.005)
    moved, in_other_units = law.calibrate(weights, losses), law.calibrate(weights, 1000 * losses + 1e5)
    np.testing.assert_allclose((in_other_units.predict(NEW) - 1e5) / 1000, moved.predict(NEW), atol=1e-3)
    pd.testing.assert_frame_equal(law.predict(NEW), before)
    assert (len(law.weights), len(moved.weights), len(moved.held_out)) == (60, 8, 8)


def test_a_calibrated_law_can_be_carried_farther(law):
    middle = law.calibrate(mixtures(8, 1), 20 * rescaled(mixtures(8, 1)))
    moved = middle.calibrate(mixtures(8, 2), reshaped(mixtures(8, 2)))
    assert rms(moved.predict(NEW), reshaped(NEW)) < 0.2 * rms(reshaped(NEW), reshaped(NEW).mean())


def test_one_table_is_read_by_the_names_that_the_law_knows(tmp_path):
    def table(weights, losses):
        return weights.join((4 - losses).add_suffix("_acc"))

    law = fit_law(table(mixtures(40), truth(mixtures(40))), maximise="*_acc")
    larger = table(mixtures(8, 1), rescaled(mixtures(8, 1))).drop(columns="code_acc")
    larger.iloc[:, ::-1].to_csv(tmp_path / "larger.csv", index_label="run")
    with pytest.warns(DataWarning, match="larger runs have no.*code_acc"):
        moved = law.calibrate(tmp_path / "larger.csv")
    assert (moved.sources, moved.targets) == (SOURCES, ["web_acc", "math_acc"])
    assert moved.maximise == moved.targets
    np.testing.assert_allclose(moved.predict(mixtures(8, 1)), larger[moved.targets], atol=0.01)


def test_the_fewest_runs_and_flat_ones_give_finite_intervals(law):
    for losses in (rescaled(mixtures(3)), 0 * mixtures(3) + 2):
        low, high = law.calibrate(mixtures(3), losses).interval(NEW)
        assert np.isfinite([low, high]).all()
        assert (low <= high).all(axis=None)


def test_runs_that_cannot_calibrate_are_refused(law):
    weights, losses = mixtures(8), rescaled(mixtures(8))
    with pytest.raises(DataError, match="3 or more different mixtures, not 2"):
        law.calibrate(weights[:2], losses[:2])
    with pytest.raises(DataError, match="web"):
        law.calibrate(weights, losses.add_prefix("other_"))
    with pytest.raises(DataError, match="maths"):
        law.calibrate(weights.rename(columns={"math": "maths"}), losses)
