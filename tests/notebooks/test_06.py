import pandas as pd
import pytest

from tests.notebooks.reader import message_of, run_notebook, text_of

ABOUT_REGMIX = """
table = pd.read_csv(RUN_FILES[0], index_col=0)
assert law.weights.shape == (512, 17) and law.scores.loc[TARGETS, "spearman"] > 0.98
assert list(tuner.weights) == list(rivals.index) == list(table.columns)
assert tuner.weights["train_the_pile_pile_cc"] > 0.5 and list(tuner.losses.index) == law.targets
assert corpus is None and "measured" not in globals() and next_runs.shape == (4, 17)
"""


def test_regmix_needs_no_training_and_no_sizes(real_data, tmp_path):
    files = [str(real_data / f"regmix/train_{name}_1m.csv") for name in ("mixture", "pile_loss")]
    target = "metric/the_pile_pile_cc_val_loss"
    text = text_of(run_notebook("06", tmp_path, ABOUT_REGMIX, RUN_FILES=files, TARGETS=target))
    assert "512 runs" in text and "No epoch cap" in text and "english" not in text


ABOUT_LARGER_RUNS = """
assert law.sources == ["math", "plays", "code"] and law.targets == ["code_loss", "quiz"]
assert (len(small.weights), len(law.weights)) == (14, 8) and best["math"] > 1.2 * small.weights["math"].mean()
assert abs(tuner.losses.loc["code_loss", "estimate"] - small.predict(best).loc[0, "code_loss"] / 2) < 0.1
"""


def write_three_sizes(real_data, folder):
    runs = pd.read_csv(real_data / "trials/three_sources.csv")
    runs = runs.assign(quiz=1 - runs["math_loss"] / 10, hours=2.5, model="30M")
    larger = runs[:8].assign(code_loss=runs["code_loss"] / 2, quiz=runs["quiz"] + 0.2, model="1B")
    pd.concat([runs, larger, larger[:2].assign(model="7B")]).to_csv(folder / "runs.csv", index=False)
    return {"RUN_FILES": "runs.csv", "TARGET_COLUMNS": ["code_*", "quiz"], "WHERE": {"model": "30M"}}


def test_one_table_of_three_sizes_and_a_score_by_settings_alone(real_data, tmp_path):
    settings = write_three_sizes(real_data, tmp_path) | {"LARGER_WHERE": {"model": "1B"}}
    outputs = run_notebook("06", tmp_path, ABOUT_LARGER_RUNS, MAXIMISE="quiz", TARGETS="quiz", **settings)
    assert "higher is better for quiz" in text_of(outputs)


@pytest.mark.parametrize(
    ("change", "advice"), [({"WHERE": None}, "WHERE={'model': '30M'}"), ({}, "MAXIMISE=[]")]
)
def test_a_choice_that_is_missing_names_its_setting(real_data, tmp_path, change, advice):
    assert advice in message_of("06", tmp_path, **write_three_sizes(real_data, tmp_path) | change)


def write_noise(folder):
    rows = [f"{run},{run / 10},{1 - run / 10},{3 + run % 2}" for run in range(1, 10)]
    (folder / "runs.csv").write_text("\n".join(["run,web,code,web_loss", *rows]))
    return folder / "runs.csv"


def test_a_poor_law_is_shown_and_keeps_to_the_cap(tmp_path):
    settings = {"RUN_FILES": write_noise(tmp_path), "SIZES": {"web": "1T", "code": "1B"}, "BUDGET": "100B"}
    outputs = run_notebook("06", tmp_path, "assert tuner.weights['code'] < 0.0401", **settings)
    assert "ranks unseen runs poorly" in text_of(outputs)


def test_prefixed_columns_take_plain_sizes_and_targets_take_importances(tmp_path):
    web = pd.Series(range(1, 10)) / 10
    results = {"web_loss": 3 - web, "code_loss": 2 + web}
    pd.DataFrame({"mix.web": web, "mix.code": 1 - web, **results}).to_csv(tmp_path / "runs.csv", index=False)
    settings = {"RUN_FILES": "runs.csv", "SIZES": {"web": "1T", "code": "1T"}, "BUDGET": "100B"}
    importances = {"web_loss": 1, "code_loss": 9}
    check = "tuner.buttons['Optimise'].click(); assert tuner.weights['code'] > 0.8"
    run_notebook("06", tmp_path, check, TARGETS=importances, **settings)


def test_a_wrong_target_is_one_message(tmp_path):
    message = message_of("06", tmp_path, RUN_FILES=write_noise(tmp_path), TARGETS=["wbe"])
    assert "'wbe'" in message and "web_loss" in message


def test_a_wrong_source_is_one_message(tmp_path):
    assert "did you mean 'english'" in message_of("06", tmp_path, SOURCES=["englsh", "math"])
