import html
import shutil

import ipywidgets as w
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_rgb
from scipy.spatial.distance import pdist

import nbkit
from nbkit.formats.tokenizer import Tokenizer
from nbkit.plots.style import source_colours, to_png
from nbkit.widgets import MixtureTuner
from nbkit.widgets.mixture_tuner import CopyBox
from nbkit.widgets.tuner_table import SourceTable

SIZES = {"web": "900B", "code": "90B", "math": "9B", "<b>$x$": "1B"}


def shown(widget):
    own = widget.value if isinstance(widget, w.HTML) else ""
    if isinstance(widget, CopyBox):
        own = widget.text
    if isinstance(widget, SourceTable):
        state = widget.get_state()["_shown"]
        columns = state["columns"] + state["targets"]["columns"]
        own = " ".join(text for column in columns for text in column["texts"])
    return own + "".join(map(shown, getattr(widget, "children", ())))


def weights(tuner):
    assert tuner.error is None
    return pytest.approx(list(tuner.weights.values()))


@pytest.fixture
def tuner():
    return MixtureTuner(dict(zip(SIZES, [4, 3, 2, 1], strict=True)), sizes=SIZES, tokens="100B")


@pytest.fixture
def on_samples():
    tuner = MixtureTuner(T=64, B=8)
    assert tuner.error is None
    yield tuner
    tuner.close()


def test_the_others_rebalance_around_locks(tuner):
    tuner.sliders["web"].value = 70
    assert weights(tuner) == [0.7, 0.15, 0.1, 0.05]
    assert (tuner.sliders["code"].value, tuner.boxes["code"].value) == (15, "15%")
    tuner.locks["web"].value = True
    tuner.boxes["code"].value = "0,04 %"
    assert weights(tuner) == [0.7, 0.0004, 0.2996 * 2 / 3, 0.2996 / 3]
    tuner.sliders["math"].value = 90
    assert weights(tuner) == [0.7, 0, 0.3, 0]
    assert tuner.sliders["math"].value == 30
    assert "leave only 30.0%" in shown(tuner)
    rest = 0.0004 + 0.2996 / 3
    tuner.sliders["math"].value = 20.9  # the others come back in the proportions that they had
    assert weights(tuner) == [0.7, 0.091 * 0.0004 / rest, 0.209, 0.091 * 0.2996 / 3 / rest]


def test_one_click_weights(tuner):
    for button, expected in {
        "Natural": nbkit.temperature(SIZES).values(),
        "Temperature": nbkit.temperature(SIZES, 2).values(),
        "UniMax": nbkit.unimax(SIZES, "100B", 4).values(),
        "Reset": [0.4, 0.3, 0.2, 0.1],
    }.items():
        tuner.buttons[button].click()
        assert weights(tuner) == list(expected)
    tuner.locks["web"].value = True
    tuner.buttons["Natural"].click()
    assert weights(tuner) == [0.4, 0.54, 0.054, 0.006]


def test_the_cap_warns_and_names_stay_text(tuner):
    assert "Past the cap of 4 epochs: &lt;b&gt;$x$ at 10.0" in shown(tuner)
    assert "<b>$x$" not in shown(tuner)
    assert to_png(tuner.figure()).startswith(b"\x89PNG")
    assert tuner.over_cap == ["<b>$x$"]
    tuner.buttons["UniMax"].click()
    assert "Past the cap" not in shown(tuner) and not MixtureTuner(tuner.mixture, sizes=SIZES).over_cap
    tuner.budget.value = "300B"
    assert "Past the cap" in shown(tuner)


def test_phases_share_the_budget_and_the_cap(tuner):
    tuner.buttons["UniMax"].click()
    tuner.buttons["Add phase"].click()
    tuner.phase_name.value, tuner.phase_tokens.value = "decay", "40B"
    tuner.buttons["UniMax"].click()
    assert tuner.plan["epochs"].max() == pytest.approx(4)
    tuner.budget.value = "240B"
    assert [(each["name"], each["tokens"]) for each in tuner.mixture["phases"]] == [
        ("main", 16e10),
        ("decay", 8e10),
    ]
    pd.testing.assert_frame_equal(tuner.plan, nbkit.plan(tuner.mixture, SIZES))
    tuner.buttons["Remove phase"].click()
    assert (list(tuner.phase.options), tuner.budget.value) == ([1], "240B")


@pytest.mark.parametrize(
    ("control", "value", "message"),
    [
        (lambda tuner: tuner.budget, "lots", "Budget: 'lots' is not"),
        (lambda tuner: tuner.budget, "0", "Budget must be above 0"),
        (lambda tuner: tuner.max_epochs, "-1", "Epoch cap must be above 0"),
        (lambda tuner: tuner.boxes["web"], "30", "like 30% or 0.3"),
        (lambda tuner: tuner.phase_tokens, "1,400", "thousands or decimals"),
    ],
)
def test_a_bad_value_is_explained_and_undone(tuner, control, value, message):
    before, mixture = control(tuner).value, tuner.mixture
    control(tuner).value = value
    assert html.escape(message) in shown(tuner)
    assert (control(tuner).value, tuner.mixture) == (before, mixture)


def test_a_wrong_path_shows_in_the_panel(tmp_path):
    for tuner in (MixtureTuner(data_dir=tmp_path / "nowhere"), MixtureTuner(sizes=tmp_path / "nowhere.csv")):
        assert isinstance(tuner.error, nbkit.DataError)
        assert "nowhere" in shown(tuner)
        with pytest.raises(AttributeError, match=r"no 'plan', as it did not open: .*nowhere"):
            _ = tuner.plan
    assert "the folder that holds tok" in shown(MixtureTuner(data_dir=nbkit.SAMPLES / "tok"))


def test_a_missing_source_is_refused_or_left_out_of_the_file_too(tmp_path):
    written, path = {"web": 0.6, "code": 0.3, "mth": 0.1}, tmp_path / "mix.json"
    assert "did you mean 'math'" in str(MixtureTuner(written, sizes=SIZES).error)
    tuner = MixtureTuner(written, sizes=SIZES, strict=False, path=path)
    assert "mth" in shown(tuner)
    path.write_text("precious")
    tuner.sliders["web"].value = 50
    tuner.buttons["Save"].click()
    tuner.buttons["Save"].click()
    assert path.read_text() == "precious"
    tuner.buttons["Replace"].click()
    tuner.buttons["Natural"].click()
    tuner.buttons["Load"].click()
    assert weights(tuner) == [0.5, 0.5, 0, 0] and "mth" not in path.read_text()


@pytest.mark.parametrize(
    ("saved", "opened"),
    [("{web: 3, code: 1}", [0.75, 0.25]), ("{web: 1, lapsed: 1}", [1, 0]), ("{lapsed: 1}", [0.9, 0.1])],
)
def test_it_opens_on_what_it_can_of_the_file_that_it_saves_to(tmp_path, saved, opened):
    (tmp_path / "mix.yaml").write_text(saved)
    tuner = MixtureTuner(sizes={"web": "9B", "code": "1B"}, path=tmp_path / "mix.yaml")
    assert weights(tuner) == opened and ("lapsed" in shown(tuner)) == ("lapsed" in saved)


def test_the_batch_is_the_one_a_loader_gives_from_the_saved_file(on_samples, tmp_path):
    tuner, corpus = on_samples, nbkit.Corpus()
    tuner.buttons["Add phase"].click()
    tuner.step.value, tuner.path.value = "1M", str(tmp_path / "mix.yaml")
    tuner.sliders["synth_tools"].value = 60
    tuner.buttons["Save"].click()
    decode, boundaries = Tokenizer(corpus.tokenizer).decode, 0
    with nbkit.MixtureLoader(
        "train",
        tmp_path / "mix.yaml",
    ) as loader:
        for step in (10**6, 0, 1, 2, 3, 10**9):
            tuner.step.value = str(step)
            page, batch = shown(tuner), loader.batch(step)
            for ids, offset in zip(batch.inp[:4], loader.locate(step)["offset"], strict=False):
                text = html.escape(decode(ids.tolist()).removesuffix("<|endoftext|>")).replace("\n", "↵")
                assert text.replace("&lt;|endoftext|&gt;", '<span class="nbkit-eos">¶</span>') in page
                assert f"token {offset:,}<" in page
            boundaries += int(batch.doc[:4, -1].sum())
    assert boundaries


@pytest.mark.parametrize(
    "mixture", [{"math": 1, "code_c": 2}, {"data/tok/train/math": 1, "data/*/train/code_c": 2}]
)
def test_the_file_alone_gives_the_batches_from_any_folder_and_on_any_ranks(tmp_path, monkeypatch, mixture):
    shutil.copytree(nbkit.SAMPLES / "tok", tmp_path / "data/tok")
    monkeypatch.chdir(tmp_path)
    settings = {"seed": 5, "packing": "documents"}
    tuner = MixtureTuner(mixture, "data", T=48, B=6, seed=5)
    tuner.packing.value = "documents"
    tuner.buttons["Save"].click()
    expected = nbkit.MixtureLoader("train", mixture, 48, 6, data_dir="data", **settings).batch(3).inp
    tuner.buttons["Load"].click()
    assert tuner.error is None

    monkeypatch.chdir("data/tok")
    ranks = [nbkit.MixtureLoader("train", "../../mixture.yaml", rank=n, world_size=3) for n in range(3)]
    assert np.array_equal(np.concatenate([each.batch(3).inp for each in ranks]), expected)
    loader = MixtureTuner("../../mixture.yaml").mixture["loader"]
    assert (
        loader
        == {"data_dir": str(tmp_path / "data"), "T": 48, "global_batch": 6, "sampling": "exact"} | settings
    )
    assert MixtureTuner("../../mixture.yaml", T=256).mixture["loader"] == loader | {"T": 256}


def test_load_takes_the_files_settings(on_samples, tmp_path):
    other = MixtureTuner({"math": 1}, T=32, B=2, seed=9, packing="documents", path=tmp_path / "mix.yaml")
    other.buttons["Save"].click()
    on_samples.path.value = other.path.value
    on_samples.buttons["Load"].click()
    assert on_samples.mixture == other.mixture and "2 rows of 32 tokens, seed 9" in shown(on_samples)
    assert "data_dir" not in other.mixture["loader"]  # nobody asked for a long run on the samples


def test_a_tabs_error_hides_no_other(tuner):
    tuner.buttons["Add phase"].click()
    tuner.phase_ramp.value, tuner.tabs.selected_index = "1B", tuner.tabs.titles.index("Export")
    tuner.budget.value = "lots"
    assert "cannot carry the ramp" in shown(tuner.tabs) and "Budget: " in str(tuner.error)


def test_a_budget_that_changes_the_last_phase_says_so():
    phases = [
        {"name": "main", "tokens": "8B", "weights": {"web": 1}},
        {"name": "decay", "tokens": "2B", "weights": {"math": 1}},
    ]
    same, longer, shorter = (
        MixtureTuner({"phases": phases}, sizes=SIZES, tokens=tokens) for tokens in ("10B", "100B", "5B")
    )
    assert "Budget box" not in shown(same)
    assert "shown as 92B" in shown(longer)
    assert "Budget box" in str(shorter.error)


def test_the_batch_tab_passes_on_the_loaders_warnings(tmp_path):
    for name, sizes in {"a": [4000], "b": [4000, 10]}.items():
        (tmp_path / "tok/train" / name).mkdir(parents=True)
        for number, size in enumerate(sizes):
            (np.arange(size) % 50).astype("<u2").tofile(tmp_path / "tok/train" / name / f"{number}.bin")
    tuner = MixtureTuner({"a": 1}, tmp_path, T=64, B=8, eos_id=0, dtype="uint16")
    tuner.buttons["Add phase"].click()
    tuner.sliders["b"].value = 50
    assert "1 shard" in shown(tuner)
    tuner.close()


def test_a_preset_gives_the_loaders_weights(on_samples):
    on_samples.preset.value = "decay"
    with pytest.warns(nbkit.DataWarning, match="synth_teacher"):
        loader = nbkit.MixtureLoader("train", "decay", 64, 8, stream=False)
    assert {name: w for name, w in on_samples.weights.items() if w} == pytest.approx(loader.describe())
    assert "synth_teacher" in shown(on_samples)


@pytest.mark.parametrize(("source", "display"), [("math", None), ("books", "none")])
def test_presets_are_offered_only_where_one_can_be_chosen(source, display):
    tuner = MixtureTuner(sizes={"web": "9B", source: "1B"}, tokens="1B")
    assert tuner.preset.layout.display == display
    tuner.preset.value = "stable"
    assert ("No source of the mixture" in shown(tuner)) == (display == "none")
    tuner.close()


def test_losses_follow_the_slider_and_the_pin(on_samples):
    tuner = on_samples
    tuner.sliders["code_go"].value = 30
    expected = nbkit.CountProxy(None, tuner.budget.value).predict(tuner.weights).iloc[0]
    np.testing.assert_allclose(tuner.losses["estimate"], expected)
    assert tuner.losses["change"].idxmin() == "code_go"
    assert f"{tuner.losses['change']['code_go']:+.3f}" in shown(tuner)
    tuner.buttons["Pin"].click()
    assert not tuner.losses["change"].any()


def test_optimise_keeps_to_locks_and_caps_across_phases(on_samples):
    tuner = on_samples
    tuner.buttons["Add phase"].click()
    tuner.locks["english"].value, tuner.targets.value, tuner.max_epochs.value = True, ["code_go"], "3"
    tuner.buttons["Optimise"].click()
    assert tuner.error is None
    assert tuner.weights["english"] == pytest.approx(0.25)
    assert tuner.plan["epochs"].max() == pytest.approx(3) == tuner.plan["epochs"]["code_go"]
    assert tuner.losses["change"]["code_go"] < 0


def test_a_law_gives_estimates_for_a_corpus_that_is_elsewhere():
    runs = nbkit.sample_mixtures(["math", "web", "code"], 20)
    law = nbkit.fit_law(
        runs, pd.DataFrame({"exam_loss": 3 - np.log(0.1 + runs["math"] + 0.3 * runs["code"])})
    )
    tuner = MixtureTuner({"web": 1, "code": 1, "math": 1}, sizes=SIZES, tokens="100B", law=law)
    tuner.buttons["Optimise"].click()
    assert tuner.weights == pytest.approx({"web": 0, "code": 0.64, "math": 0.36, "<b>$x$": 0}, abs=0.01)
    assert tuner.weights["web"] == pytest.approx(runs["web"].min())  # no run says what less would do
    assert f"{law.predict(tuner.weights).loc[0, 'exam_loss']:.3f}" in shown(tuner)
    tuner.sliders["<b>$x$"].value = 10
    assert tuner.losses.empty
    assert "runs had no &lt;b&gt;" in shown(tuner)


def test_only_the_open_tab_is_drawn(on_samples):
    tuner = on_samples
    tuner.trainer.value = "mosaic"
    assert "Stream(" not in shown(tuner)
    tuner.tabs.selected_index = tuner.tabs.titles.index("Export")
    tuner.sliders["math"].value = 62.5
    assert "proportion=0.625)" in shown(tuner)


def test_a_move_among_300_sources_sends_few_messages_and_closing_frees_all(monkeypatch):
    tuner = MixtureTuner(sizes={f"source {number}": 1000 + number for number in range(300)})
    sent = []
    monkeypatch.setattr(w.Widget, "send_state", lambda widget, key=None: sent.append(widget))
    tuner.sliders["source 0"].value = 90
    assert 0 < len(sent) < 5
    assert tuner.boxes["source 299"].value == f"{tuner.weights['source 299'] * 100:.3g}%"
    tuner.close()
    assert all(widget.comm is None for widget in [*sent, *tuner.sliders.values()])


def test_to_the_end_and_back_changes_nothing():
    tuner = MixtureTuner({"web": 0.2, "code": 0.1, "math": 0.7}, sizes=SIZES)
    for per_cent in (100, 0, 100, 20):
        tuner.sliders["web"].value = per_cent
    assert weights(tuner) == [0.2, 0.1, 0.7, 0]


def test_undo_and_redo_retrace_every_kind_of_change(tuner):
    def state():
        return tuner.mixture, tuner.max_epochs.value, tuner.locks["web"].value

    states = [state()]
    for control, value in [(tuner.boxes["web"], "0.3"), (tuner.locks["web"], True), (tuner.max_epochs, "9")]:
        control.value = value
        states.append(state())
    tuner.buttons["Add phase"].click()
    states.append(state())
    tuner.phase.value, tuner.budget.value = 1, "lots"  # neither is a step
    for button, expected in [("Undo", states[-2::-1]), ("Redo", states[1:])]:
        for each in expected:
            tuner.buttons[button].click()
            assert state() == each
        assert tuner.buttons[button].disabled


def test_lengths_are_round_and_load_reports(tuner, tmp_path):
    tuner.budget.value = "988917"
    tuner.buttons["Add phase"].click()
    tuner.budget.value, tuner.phase.value = "2.5M", 1
    assert tuner.phase_tokens.value == "2M"
    for button in ("Add phase", "Add phase", "Remove phase", "Remove phase", "Add phase", "Add phase"):
        tuner.buttons[button].click()
    tuner.path.value = str(tmp_path / "mix.yaml")
    tuner.buttons["Save"].click()
    tuner.buttons["Load"].click()
    assert "Loaded 4 phases" in shown(tuner)


def test_a_law_of_other_data_opens_on_its_own_sources():
    runs = nbkit.sample_mixtures(["math", "web", "code"], 20)
    law = nbkit.fit_law(
        runs, pd.DataFrame({"exam_loss": 3 - np.log(0.1 + runs["math"] + 0.3 * runs["code"])})
    )
    assert MixtureTuner(law=law).weights == pytest.approx(runs.mean().to_dict())
    tuner = MixtureTuner({"web": 1, "math": 1}, law=law, tokens="300B")
    tuner.buttons["Optimise"].click()
    assert tuner.weights == pytest.approx(law.best(), abs=1e-4)
    tuner.sliders["math"].value = 100
    assert "outside the runs that the law saw" in shown(tuner)
    assert tuner.plan["epochs"].isna().all()
    assert to_png(tuner.figure()).startswith(b"\x89PNG")


def test_a_hundred_sources_have_colours_far_apart():
    colours = np.array([to_rgb(colour) for colour in source_colours(map(str, range(100))).values()])
    assert pdist(colours).min() > 0.08


def test_a_saved_file_that_would_train_on_other_data_is_called_so_until_it_is_saved_again(tmp_path):
    for name in ("old", "new"):
        shutil.copytree(nbkit.SAMPLES / "tok", tmp_path / name / "tok")
    path = tmp_path / "mix.yaml"
    MixtureTuner({"math": 1}, tmp_path / "old", path=path, T=32).buttons["Save"].click()
    assert "saved file" not in shown(MixtureTuner(None, tmp_path / "old", path=path, T=32))
    tuner = MixtureTuner(None, tmp_path / "new", path=path, T=64)
    assert "The saved file has another data_dir, T." in shown(tuner)
    for name in ("Save", "Replace"):
        tuner.buttons[name].click()
    assert "saved file" not in shown(tuner)
    assert nbkit.MixtureLoader("train", path).corpus.data_dir == tmp_path / "new"
