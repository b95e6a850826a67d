"""What the tuner draws of a law is checked against `predict`, `best` and the sliders themselves."""

import numpy as np
import pandas as pd
import pytest

import nbkit
from nbkit.plots.style import marks_of, to_png
from nbkit.widgets import Chart, MixtureTuner
from nbkit.widgets.tuner_table import SourceTable
from tests.widgets.test_mixture_tuner import shown

SIZES = {"web": "900B", "code": "90B", "math": "9B"}
START = {"web": 0.5, "code": 0.3, "math": 0.2}


@pytest.fixture(scope="module")
def law():
    runs, rng = nbkit.sample_mixtures(SIZES, 40), np.random.default_rng(0)
    runs = runs[runs["math"] < 0.6]
    results = {
        "code_loss": 3 - 0.4 * np.log(0.05 + runs["code"]),
        "quiz": 0.7 + 0.1 * np.log(0.05 + runs["math"]),
        "coin_loss": 3,
    }
    noise = 0.005 * rng.standard_normal((len(runs), 3))
    return nbkit.MixingLaw(runs, pd.DataFrame(results) + noise, maximise="quiz")


@pytest.fixture
def tuner(law):
    return MixtureTuner(START, sizes=SIZES, tokens="100B", law=law)


def part(widget, kind):
    if isinstance(widget, kind):
        return widget
    return next(filter(None, (part(child, kind) for child in getattr(widget, "children", ()))), None)


def state(tuner):
    return part(tuner, SourceTable).get_state()["_shown"]


def column(tuner, title):
    return next(each for each in state(tuner)["targets"]["columns"] if each["title"] == title)


def curve(tuner, source):
    """As the browser gets it."""
    table, answers = part(tuner, SourceTable), []
    table.send = answers.append
    table._handle_custom_msg({"action": "curves", "values": [list(tuner.weights).index(source)]}, [])
    [[_, found]] = answers[0]["curves"]
    return found and pd.DataFrame(found).set_index("weights")


def test_a_change_is_good_bad_or_noise_by_its_interval_and_its_direction(tuner):
    assert column(tuner, "90% interval")["spans"] == [None] * 4
    tuner.sliders["math"].value = 50
    assert tuner.losses["change"][["code_loss", "quiz"]].gt(0).all()
    assert column(tuner, "vs pinned")["tones"][:3] == ["bad", "good", "noise"]
    worse, better, noise, _ = column(tuner, "90% interval")["spans"]
    assert worse[0] > 0 and better[0] > 0 and noise[0] < 0 < noise[1]
    # Two runs with a noise of 0.005 differ by 0.012 or less, nine times in ten.
    assert column(tuner, "90% interval")["values"] == pytest.approx([0.014] * 3, abs=0.008)
    tuner.sliders["math"].value = 20.1
    assert set(column(tuner, "vs pinned")["tones"]) == {"noise"}
    assert "Higher is better for quiz" in shown(tuner)


def test_the_count_proxy_claims_no_intervals():
    tuner = MixtureTuner(T=64, B=8)
    tuner.sliders["math"].value = 30
    tuner.buttons["Optimise"].click()
    tuner.buttons["Optimise"].click()
    assert not any(word in shown(tuner) for word in ("±", "the noise", "clearly"))
    assert not curve(tuner, "math")[["margin", "outside"]].any(axis=None)
    tuner.close()


def test_optimise_raises_a_maximised_target_and_says_when_nothing_is_clearly_better(tuner, law):
    tuner.targets.value = ["quiz"]
    tuner.buttons["Optimise"].click()
    assert tuner.weights == pytest.approx(law.best("quiz", sizes=SIZES, tokens="100B"), abs=1e-4)
    assert column(tuner, "vs pinned")["tones"][-1] == "good"
    assert column(tuner, "estimate")["texts"][-1] == f"↑ {tuner.losses.loc['quiz', 'estimate']:.3f}"
    assert "clearly better" not in shown(tuner)
    tuner.buttons["Optimise"].click()
    assert "No mixture is clearly better than the starting one" in shown(tuner)


def test_optimise_respects_importances(law):
    found = []
    for targets in ({"code_loss": 1, "quiz": 20}, {"code_loss": 20, "quiz": 1}):
        tuner = MixtureTuner(START, law=law, targets=targets)
        tuner.buttons["Optimise"].click()
        assert tuner.weights == pytest.approx(law.best(targets), abs=1e-3)
        assert column(tuner, "estimate")["texts"][-1] == ""  # a loss less a score has no level
        found.append(tuner.weights["math"])
    assert found[0] > found[1] + 0.2


@pytest.mark.parametrize("sizes", [None, SIZES])
def test_a_law_is_given_no_budget_until_one_is_typed(law, sizes, tmp_path):
    tuner = MixtureTuner(START, law=law, sizes=sizes, path=tmp_path / "mix.yaml")
    tuner.buttons["Save"].click()
    assert "tokens" not in (tmp_path / "mix.yaml").read_text()
    assert tuner.budget.value == "" and tuner.plan["epochs"].isna().all() and to_png(tuner.figure())
    tuner.budget.value = "90B"
    assert tuner.mixture["phases"][0]["tokens"] == 90e9 and tuner.plan["tokens"]["math"] == 18e9


@pytest.mark.parametrize("target", ["code_loss", "quiz"])
def test_a_curve_is_what_its_slider_then_gives_among_phases_and_locks(tuner, target):
    tuner.targets.value = [target]
    tuner.buttons["Add phase"].click()
    tuner.phase_ramp.value, tuner.locks["web"].value = "10B", True
    found = curve(tuner, "math")
    assert found.index[[0, -1]].tolist() == pytest.approx([0, 0.5])
    for weight, change in found["change"].items():
        tuner.sliders["math"].value = 100 * weight
        assert tuner.losses.loc[target, "change"] == pytest.approx(change, abs=1e-9)
    tuner.locks["code"].value = True
    assert curve(tuner, "math") is None


def test_the_cap_and_the_end_of_the_runs_are_marked(tuner):
    outside = curve(tuner, "math")["outside"]
    assert outside[0.7:].all() and not outside[0.05:0.5].any()
    tuner.buttons["Add phase"].click()
    tuner.sliders["math"].value = 100 * min(state(tuner)["caps"][2], 1)
    assert tuner.plan.loc["math", "epochs"] == pytest.approx(4)


def test_a_source_that_the_law_lacks_has_no_curve_or_map(law):
    tuner = MixtureTuner(START, sizes=SIZES | {"new": "1B"}, tokens="100B", law=law)
    tuner.tabs.selected_index = tuner.tabs.titles.index("Map")
    assert curve(tuner, "new") is None and len(curve(tuner, "web")) > 20
    assert part(tuner, Chart).layout.display is None
    tuner.sliders["new"].value = 1
    assert curve(tuner, "web") is None and tuner.error is None
    assert part(tuner, Chart).layout.display == "none"


def test_the_map_names_who_helps_whom(law):
    [axes] = nbkit.plot_effects(law, START).axes
    [marks] = marks_of(axes)
    helps = {(tip.split()[0], tip.split("\n")[1].split(":")[0]) for tip in marks.tips if "better" in tip}
    assert helps - {(name, "coin_loss") for name in SIZES} == {("code", "code_loss"), ("math", "quiz")}
    raised = 0.3 + np.ptp(law.weights["code"]) / 4
    rest = (1 - raised) / 0.7
    after = law.predict({"web": 0.5 * rest, "code": raised, "math": 0.2 * rest})
    assert f"code_loss: {(after - law.predict(START)).loc[0, 'code_loss']:+.3f} ±" in marks.tips[1]
    with pytest.raises(nbkit.DataError, match="no source 'wbe'"):
        nbkit.plot_effects(law, {"wbe": 1})


def test_the_map_takes_one_source_with_everything_and_odd_names():
    runs = nbkit.sample_mixtures(["$x$", "y"], 12)
    law = nbkit.MixingLaw(runs, pd.DataFrame({"only": 3 - runs.iloc[:, 0]}))
    figure = nbkit.plot_effects(law, {runs.columns[0]: 1})
    assert [each.get_text() for each in figure.axes[0].get_xticklabels()] == [r"\$x\$", "y"]
    assert [tip.rpartition(" ")[2] for tip in marks_of(figure.axes[0])[0].tips] == ["better", "worse"]
    assert to_png(figure).startswith(b"\x89PNG")


def test_the_best_weights_of_prefixed_columns_open_under_the_names_of_the_sizes(law):
    law = nbkit.MixingLaw(law.weights.add_prefix("weights."), law.losses)
    weights = {"weights.web": 0.5, "weights.code": 0.3, "weights.math": 0.2}
    tuner = MixtureTuner(weights, law=law, sizes=SIZES)
    assert tuner.weights == pytest.approx(START)
    assert tuner.losses["estimate"].tolist() == pytest.approx(law.predict(weights).iloc[0].tolist())
