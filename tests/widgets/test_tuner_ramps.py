import numpy as np
import pytest

import nbkit
from nbkit.analysis.weights.export import TRAINERS
from nbkit.plots.style import to_png
from nbkit.widgets import MixtureTuner
from tests.widgets.test_mixture_tuner import shown

SIZES = {"a": 10_000, "b": 500}
RAMPED = {
    "phases": [
        {"name": "stable", "tokens": 1000, "weights": {"a": 1}},
        {"name": "decay", "tokens": 1000, "ramp": 800, "weights": {"b": 1}},
    ]
}


def ramps(tuner):
    return [phase.get("ramp") for phase in tuner.mixture["phases"]]


@pytest.mark.parametrize("budget", [700, 1000, 1300, 1800, 2000, 5000])
def test_a_plan_is_the_sum_over_every_token(budget):
    share_of_b = np.interp(np.arange(budget) + 0.5, [1000, 1800], [0, 1])
    assert list(nbkit.plan(RAMPED, SIZES, budget)["tokens"]) == pytest.approx(
        [budget - share_of_b.sum(), share_of_b.sum()]
    )


def test_a_plan_is_what_the_loader_draws():
    first = {"tokens": 6400, "weights": {"math": 1}}
    mixture = {"phases": [first, {"tokens": 9600, "ramp": 6400, "weights": {"math": 1, "english": 3}}]}
    with nbkit.MixtureLoader("train", mixture, 16, 700, sampling="exact") as loader:
        rows = loader.locate(0)["source"].value_counts()
    planned = nbkit.plan(mixture, nbkit.Corpus(), 16 * 700)["tokens"] / 16
    assert (rows - planned).abs().max() <= 4


@pytest.mark.parametrize("trainer", TRAINERS)
def test_an_export_refuses_a_ramp_by_name(trainer):
    with pytest.raises(ValueError, match="cannot carry the ramp of 'decay'"):
        nbkit.export_mixture(RAMPED, trainer, T=8, B=2)


def test_a_ramp_is_opened_edited_undone_and_saved(tmp_path):
    tuner = MixtureTuner(RAMPED, sizes=SIZES)
    assert list(tuner.plan["tokens"]) == [1400, 600] and to_png(tuner.figure())
    tuner.phase_ramp.value = "10"
    assert "first phase" in str(tuner.error) and tuner.phase_ramp.value == "0"
    tuner.phase.index = 1
    tuner.phase_ramp.value = "200"
    assert list(tuner.plan["epochs"]) == [0.11, 1.8]
    tuner.buttons["Undo"].click()
    assert ramps(tuner) == [None, 800]
    tuner.budget.value = "4K"
    assert ramps(tuner) == [None, 1600]
    tuner.phase_tokens.value = "1K"
    assert ramps(tuner) == [None, 1600] and tuner.plan["tokens"]["b"] == 1000 * (1000 / 1600) / 2
    tuner.buttons["Add phase"].click()
    assert ramps(tuner) == [None, 1600] and "longer than the phase" in str(tuner.error)
    tuner.phase_ramp.value = "800"
    tuner.buttons["Add phase"].click()
    tuner.phase.index = 1
    tuner.phase_ramp.value = "2K"
    assert "longer than the phase" in shown(tuner) and tuner.phase_ramp.value == "800"
    tuner.path.value = str(tmp_path / "mix.yaml")
    tuner.buttons["Save"].click()
    assert MixtureTuner(tuner.path.value, sizes=SIZES).mixture == tuner.mixture
    tuner.phase.index = 0
    tuner.buttons["Remove phase"].click()
    assert ramps(tuner) == [None, None]


@pytest.mark.parametrize("phase", [0, 1])
def test_the_cap_counts_what_a_phase_lends_to_a_ramp(phase):
    mixture = {"phases": [{**each, "weights": {"a": 1}} for each in RAMPED["phases"]]}
    tuner = MixtureTuner(mixture, sizes=SIZES, max_epochs=0.5)
    tuner.phase.index = phase
    tuner.buttons["UniMax"].click()
    assert nbkit.plan(tuner.mixture, SIZES).loc["b", "epochs"] == pytest.approx(0.5)


def test_optimise_reaches_the_best_mix_of_the_whole_run_through_a_ramp():
    plain = MixtureTuner(tokens="1M", max_epochs=100, T=16, B=4)
    plain.buttons["Optimise"].click()
    best = plain.weights
    nudged = best | {"math": best["math"] * 1.2}
    phases = [{"tokens": "200K", "weights": nudged}, {"tokens": "800K", "ramp": "800K", "weights": nudged}]
    tuner = MixtureTuner({"phases": phases}, max_epochs=100, T=16, B=4)
    tuner.buttons["Optimise"].click()
    assert tuner.plan["weight"].to_dict() == pytest.approx(best, abs=1e-3)
