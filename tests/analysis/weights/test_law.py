import numpy as np
import pandas as pd
import pytest

from nbkit import DataError, DataWarning, fit_law, plot_agreement
from tests.analysis.weights.made_up_runs import SOURCES, mixtures, share_held, truth


@pytest.fixture(scope="module")
def law():
    return fit_law(mixtures(40), truth(mixtures(40)))


def test_it_predicts_unseen_mixtures_in_any_form(law):
    new = mixtures(30, seed=1, alpha=(5, 5, 5)).set_axis(range(100, 130))
    pd.testing.assert_frame_equal(law.predict(new[SOURCES[::-1]]), truth(new), atol=0.02)
    one = law.predict({"Web": "30%", "code": 0.3, "math": 0.3, "other": 0})
    np.testing.assert_allclose(one, truth(pd.DataFrame(1 / 3, [0], SOURCES)), atol=0.02)
    with pytest.raises(DataError, match="no source 'maths' \\(did you mean 'math'"):
        law.predict({"maths": 1})


def test_one_run_that_went_astray_does_little_harm():
    losses, new = truth(mixtures(40)), mixtures(30, seed=1, alpha=(5, 5, 5))
    losses.iloc[7] += 1.5
    np.testing.assert_allclose(fit_law(mixtures(40), losses).predict(new), truth(new), atol=0.04)


def test_scores_come_from_runs_that_the_fit_did_not_see(law):
    assert (law.scores["spearman"] > 0.95).all()
    noise = pd.DataFrame({"noise_loss": np.random.default_rng(0).normal(size=15)})
    with pytest.warns(DataWarning, match="ranks unseen runs poorly.*noise"):
        fit_law(pd.concat([mixtures(15)] * 3), pd.concat([noise] * 3))  # repeats must not leak across folds


def test_many_rows_give_what_each_gives_alone(law):
    rows = mixtures(5, seed=2, alpha=(5, 5, 5))
    np.testing.assert_allclose(law.predict(rows), pd.concat(law.predict(row) for _, row in rows.iterrows()))


def test_best_is_near_the_true_optimum(law):
    grid = mixtures(20_000)
    optimum = grid.loc[truth(grid).mean(axis=1).idxmin()]
    assert law.best() == pytest.approx(dict(optimum), abs=0.04)


def test_best_keeps_to_locks_and_caps(law):
    sizes = {"web": "1T", "code": "1T", "math": "10B"}
    best = law.best("math", sizes=sizes, tokens="100B", max_epochs=6, locked={"web": 0.2})
    assert best == pytest.approx({"web": 0.2, "code": 0.2, "math": 0.6})
    with pytest.raises(ValueError, match="needs both sizes and tokens"):
        law.best(max_epochs=2)
    with pytest.raises(ValueError, match=r"locked weights sum to 1\.2"):
        law.best(locked={"web": 0.6, "code": 0.6})


def test_an_answer_outside_the_runs_is_flagged():
    weights = mixtures(30, alpha=(10, 10, 1))
    law = fit_law(weights, truth(weights))
    assert law.best("math")["math"] == pytest.approx(weights["math"].max())
    with pytest.warns(DataWarning, match="outside the runs.*math at"):
        law.best("web", locked={"math": 0.4})
    with pytest.warns(DataWarning, match="outside the runs.*math at 90.0%"):
        law.predict({"web": 0.1, "math": 0.9})


def test_accuracies_are_raised_and_keep_their_sign(law):
    scores = (4 - truth(mixtures(40))).add_suffix("_acc")
    raised = fit_law(mixtures(40).join(scores), maximise="*_acc")
    assert raised.maximise == list(scores.columns)
    np.testing.assert_allclose(raised.predict(mixtures(5)), scores.head(), atol=0.02)
    assert raised.best() == pytest.approx(law.best(), abs=0.02)


def test_targets_in_unlike_units_count_by_their_spread():
    losses = truth(mixtures(40))

    def best(unit):
        table = pd.DataFrame({"web": losses["web"], "score": unit * (4 - losses["math"])})
        with pytest.warns(DataWarning, match="unlike units"):
            return fit_law(mixtures(40), table, maximise="score").best(pull=0)

    assert best(100) == pytest.approx(best(1), abs=0.01)
    assert min(best(100)["web"], best(100)["math"]) > 0.25


def test_a_loss_that_never_changes_is_predicted_as_it_is():
    law = fit_law(mixtures(20), truth(mixtures(20)).assign(flat=1.1), maximise=[])
    np.testing.assert_allclose([side["flat"] for side in law.interval(mixtures(3))], 1.1, atol=0.01)


def test_too_few_runs():
    with pytest.warns(DataWarning, match="Too few runs.*6 mixtures of 3 sources"):
        fit_law(mixtures(6), truth(mixtures(6)))
    with pytest.raises(DataError, match="Too few runs"):
        fit_law(mixtures(2), truth(mixtures(2)))


def test_the_plot_has_a_dot_a_run(law):
    [axes] = plot_agreement(law.losses, {"$law$": law.held_out}).axes
    expected = np.column_stack([law.held_out.mean(axis=1), law.losses.mean(axis=1)])
    np.testing.assert_allclose(axes.collections[0].get_offsets(), expected)
    assert axes.get_title("left").startswith(r"\$law\$: Spearman")


def test_regmix(real_data):
    folder = real_data / "regmix"
    law = fit_law(pd.read_csv(folder / "train_mixture_1m.csv"), folder / "train_pile_loss_1m.csv")
    assert (len(law.sources), len(law.targets)) == (17, 13)
    guesses = law.predict(folder / "test_mixture_1m.csv")
    losses = pd.read_csv(folder / "test_pile_loss_1m.csv", index_col=0)
    assert guesses.corrwith(losses, method="spearman")["metric/the_pile_pile_cc_val_loss"] >= 0.99
    assert guesses.mean(axis=1).corr(losses.mean(axis=1), method="spearman") >= 0.99
    assert 0.85 < share_held(law, folder / "test_mixture_1m.csv", losses.set_axis(guesses.index)) < 0.95


def test_sizes_and_locks_name_the_sources_without_the_prefix_of_their_columns():
    law = fit_law(mixtures(20).add_prefix("weights."), truth(mixtures(20)))
    sizes = {"web": "100B", "code": "100B", "math": "3B"}
    best = law.best("math", sizes=sizes, tokens="20B", locked={"web": 0.25})
    assert best == pytest.approx({"weights.web": 0.25, "weights.code": 0.15, "weights.math": 0.6}, abs=1e-3)


def test_a_pattern_chooses_the_targets_of_best(law):
    assert law.best("*e*") == law.best(["web", "code"]) != law.best("web")
