"""Choosing the sources and the targets among the other columns of people's tables."""

import warnings

import numpy as np
import pandas as pd
import pytest

from nbkit import DataError, DataWarning, fit_law
from tests.analysis.weights.made_up_runs import read_runs

RNG = np.random.default_rng(0)
WEIGHTS = pd.DataFrame(RNG.dirichlet([2, 2, 2], 12), columns=["weights.web", "weights.code", "weights.math"])
LOSSES = (3 - 0.3 * np.log(WEIGHTS + 0.02)).set_axis([f"eval/{name[8:]}/loss" for name in WEIGHTS], axis=1)
ACCURACY = pd.DataFrame({"eval/gsm8k/acc": 0.2 + 0.3 * WEIGHTS["weights.math"] ** 0.5})
OTHERS = pd.DataFrame(
    {
        "model": "olmo-30M",
        "State": "finished",
        "Notes": ["rerun, with a new seed"] + [""] * 11,
        "Tags": "",
        "Created": [f"2025-03-{day:02}T10:00:00.000Z" for day in range(1, 13)],
        "day": [f"{day:02}.03.2025" for day in range(1, 13)],
        "Runtime": [f"3,{seconds}" for seconds in RNG.integers(100, 999, 12)],
        "wall_time (s)": RNG.uniform(100, 200, 12),
        "seed": RNG.integers(0, 3, 12),
        "_step": RNG.integers(998, 1001, 12),
        "eval/samples_per_second": RNG.uniform(80, 90, 12),
    }
)
NAMES = pd.DataFrame({"Name": [f"sweep-{number}" for number in range(12)]})
EXPORT = pd.concat([NAMES, OTHERS, WEIGHTS, LOSSES, ACCURACY], axis=1)


def assert_read(read, weights=WEIGHTS, losses=LOSSES):
    for got, expected in zip(read, (weights, losses), strict=True):
        assert list(got) == list(expected)
        np.testing.assert_allclose(got, expected)


@pytest.fixture(params=["file", "frame"])
def export(request, tmp_path):
    EXPORT.to_csv(tmp_path / "export.csv", index=False)
    return tmp_path / "export.csv" if request.param == "file" else EXPORT


def test_a_name_is_matched_before_a_pattern_and_in_any_case():
    losses = LOSSES.assign(more=LOSSES.mean(axis=1)).set_axis(
        ["Loss [nats]", "eval/a", "eval/c", "Eval/b"], axis=1
    )

    def chosen(targets):
        return fit_law(WEIGHTS, losses, targets=targets, maximise=[]).targets

    assert chosen("loss [nats]") == ["Loss [nats]"]
    assert chosen(iter(["eval/C", "eval/*"])) == ["eval/c", "eval/a", "Eval/b"]
    with pytest.raises(DataError, match=r"'evl/b' \(did you mean 'Eval/b'"):
        chosen("evl/b")


def test_chosen_columns_are_read_without_a_warning(export):
    assert_read(read_runs(export, sources="weights.*", targets="eval/*/loss"))
    assert_read(read_runs(export, export, sources=list(WEIGHTS), targets=LOSSES.columns))


def test_an_export_is_read_as_it_is_and_the_rest_is_named(export):
    with pytest.warns(DataWarning, match="Left out 6 columns") as said:
        assert_read(read_runs(export))
    assert len(said) == 1
    assert all(name in str(said[0].message) for name in [*OTHERS.columns[-5:], *ACCURACY])


def test_a_maximised_column_is_a_target_beside_the_losses():
    table = WEIGHTS.join(ACCURACY).join(LOSSES)
    assert_read(read_runs(table, maximise="*/acc"), losses=ACCURACY.join(LOSSES))
    assert_read(read_runs(WEIGHTS.join(ACCURACY), maximise="*/acc"), losses=ACCURACY)


def test_a_pattern_for_the_sources_passes_over_the_losses():
    assert_read(read_runs(WEIGHTS.join(LOSSES), sources=["*web*", "*code*", "*math*"]))
    read = read_runs(WEIGHTS.join(LOSSES), targets="*web/loss")
    assert_read(read, losses=LOSSES[["eval/web/loss"]])


def test_settings_in_the_table_of_losses_are_no_targets():
    with pytest.warns(DataWarning, match="Left out 5 columns"):
        assert_read(read_runs(WEIGHTS, LOSSES.join(OTHERS)))


def test_sources_with_misleading_names_stay():
    for names in (
        ["id", "no", "en"],
        ["applications", "glossary", "proof_steps"],
        ["pubmed_suppl", "format", "cc_low_ppl"],
    ):
        weights = WEIGHTS.set_axis(names, axis=1)
        assert_read(read_runs(weights.join(LOSSES)), weights)
        losses = LOSSES.set_axis(names, axis=1)
        assert_read(read_runs(weights, losses), weights, losses)


def test_a_setting_or_an_empty_column_that_is_named_as_a_loss_is_no_target():
    with pytest.warns(DataWarning, match="2 columns: z_loss_weight, old/loss"):
        assert_read(read_runs(WEIGHTS.join(LOSSES).assign(z_loss_weight=1e-4, **{"old/loss": None})))


@pytest.mark.parametrize("whole", [100, 10**9])
def test_a_source_named_id_may_be_in_whole_numbers(whole):
    counts = (WEIGHTS.set_axis(["id", "no", "en"], axis=1) * whole).round()
    counts["en"] = whole - counts["id"] - counts["no"]
    assert_read(read_runs(counts.join(LOSSES)), counts / whole)


@pytest.mark.parametrize(
    ("name", "unit"), [("gsm8k_acc", 100), ("judge_score", 10), ("HumanEval pass@1", 100), ("arc::v2", 1)]
)
def test_a_score_needs_a_direction(name, unit):
    scores = unit * ACCURACY.set_axis([name], axis=1)
    with pytest.raises(DataError, match=rf"{name} may be better higher.*maximise=\[\]"):
        fit_law(WEIGHTS, scores)
    with warnings.catch_warnings(action="ignore"):
        raised, lowered = (fit_law(WEIGHTS, scores, maximise=each).best(pull=0) for each in (name, []))
    assert raised["weights.math"] > WEIGHTS["weights.math"].mean() > lowered["weights.math"]


def test_a_loss_that_is_named_after_its_data_needs_no_direction():
    assert fit_law(WEIGHTS, LOSSES.iloc[:, :1].set_axis(["pile_cc"], axis=1)).maximise == []


def test_a_small_loss_needs_no_direction():
    losses = (LOSSES / 10).rename(columns=lambda name: name.replace("loss", "bpb"))
    assert_read(read_runs(WEIGHTS.join(losses)), losses=losses)


def test_scores_alone_are_listed_with_the_way_to_choose_them():
    with pytest.raises(DataError, match=r"among eval/gsm8k/acc\. .*`maximise`"):
        fit_law(WEIGHTS.join(ACCURACY))


def test_a_training_loss_is_a_target_only_if_it_is_chosen():
    losses = LOSSES.assign(**{"train/loss": LOSSES.mean(axis=1)})
    for tables in ([WEIGHTS, losses], [WEIGHTS.join(losses)]):
        with pytest.warns(DataWarning, match="Left out 1 column: train/loss"):
            assert_read(read_runs(*tables))
    assert_read(read_runs(WEIGHTS, losses, targets="*"), losses=losses)


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"sources": "mix.*"}, r"no `sources` column 'mix\.\*'"),
        ({"targets": "eval/web/los"}, "did you mean 'eval/web/loss'"),
        ({"maximise": "mmlu"}, "no `maximise` column 'mmlu'"),
        ({"sources": "weights.*", "targets": "State"}, "column 'State': 'finished' is not a finite number"),
        ({"sources": "weights.*", "targets": "Tags"}, "No run has a value for Tags"),
        ({"sources": "weights.*", "targets": "*loss", "maximise": "*acc"}, r"no target '\*acc'"),
        ({"sources": list(WEIGHTS), "targets": "weights.web"}, "both a source and a target"),
        ({"sources": []}, "must name a column"),
    ],
)
@pytest.mark.filterwarnings("ignore:The sources are")
def test_a_wrong_choice_is_named(export, choice, message):
    with pytest.raises(ValueError, match=message):
        read_runs(export, **choice)


def test_a_bad_cell_matters_only_in_a_column_that_is_used():
    table = WEIGHTS.join(LOSSES).assign(seed=["?", *range(11)]).astype(object)
    with pytest.warns(DataWarning, match="Left out 1 column.*seed"):
        assert_read(read_runs(table))
    table.loc[3, "weights.code"] = "0.2x"
    with pytest.raises(DataError, match=r"row 3, column 'weights\.code'"):
        read_runs(table)


def test_a_law_finds_its_own_columns_among_the_larger_runs(export):
    law = fit_law(export, sources="weights.*", targets=["*/loss", "*/acc"], maximise="*/acc")
    larger = EXPORT.assign(model="olmo-1B", **(0.7 * LOSSES), **(ACCURACY + 0.2))[:8]
    moved = law.calibrate(larger)
    assert_read((moved.weights, moved.losses), WEIGHTS[:8], larger[[*LOSSES, *ACCURACY]])
    with pytest.raises(DataError, match="no source 'books'"):
        law.calibrate(
            larger.assign(**(WEIGHTS.mul(WEIGHTS["weights.web"], axis=0)), books=1 - WEIGHTS["weights.web"])
        )


@pytest.mark.parametrize("scale", [1, 100, -1], ids=["share", "percentage", "log-probability"])
@pytest.mark.parametrize("name", ["hellaswag", "weights.math"])
def test_a_benchmarks_result_needs_a_direction(scale, name):
    with pytest.raises(DataError, match=f"{name} may be better higher"):
        fit_law(WEIGHTS, scale * ACCURACY.set_axis([name], axis=1))


@pytest.mark.parametrize(("runs", "sources"), [(14, 3), (30, 8)])
def test_the_sources_are_found_among_forty_columns_of_scores(runs, sources):
    rng = np.random.default_rng(runs)
    weights = pd.DataFrame(rng.dirichlet(np.ones(sources), runs).round(3)).add_prefix("s")
    scores = (0.3 + 0.2 * weights @ rng.random((sources, 40)) + rng.normal(0, 0.01, (runs, 40))).add_prefix(
        "task"
    )
    with pytest.warns(DataWarning, match="Left out 40 columns"):
        read, _ = read_runs(scores.join(weights).assign(loss=3 - weights["s0"]))
    assert list(read) == list(weights)


def test_a_pattern_leaves_out_the_trainers_timings():
    timings = {"eval/runtime": np.arange(20, 32), "eval/samples_per_second": np.arange(90, 102)}
    with pytest.warns(DataWarning, match="Left out 2 columns: eval/runtime"):
        assert fit_law(WEIGHTS.join(LOSSES).assign(**timings), targets="eval/*").targets == list(LOSSES)


def test_an_empty_column_of_losses_is_named_as_empty():
    with pytest.raises(DataError, match="No run has a value for val_loss"):
        fit_law(WEIGHTS.assign(val_loss=np.nan))
