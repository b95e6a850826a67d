import json

from tests.notebooks.reader import message_of, run_notebook, text_of


def test_real_shards_and_a_saved_mixture_open_as_saved(real_data, tmp_path):
    folder = real_data / "shards"
    first, second = sorted(path.name for path in (folder / "tok/train").iterdir())[:2]
    phases = [
        {"name": "main", "tokens": 8_000_000, "weights": {first: 0.75, second: 0.25}},
        {"name": "decay", "tokens": 2_000_000, "weights": {second: 1.0}},
    ]
    (tmp_path / "mix.json").write_text(json.dumps({"phases": phases}))
    check = f"assert tuner.mixture['phases'] == {phases}\nassert tuner.max_epochs.value == '4'"
    settings = {"DATA_DIR": folder, "MIXTURE": "mix.json", "SHARDS": {"eos_id": 50256}}
    text = text_of(run_notebook("01", tmp_path, check, **settings))
    assert "in a run of 10,000,000 tokens: 2" in text
    assert "no weights keep within 4 epochs" in text
    assert first in text and "synth_grounded" not in text


def test_sizes_with_a_mixture_of_their_names_give_one_tuner(tmp_path):
    settings = {"SIZES": {"web": "1T", "wiki": "4B"}, "MIXTURE": {"web": 9, "wiki": 1}, "BUDGET": "2T"}
    check = "assert tuner.plan.epochs['wiki'] == 50"
    text = text_of(run_notebook("01", tmp_path, check, MAX_EPOCHS="8", **settings))
    assert "Sources past 8 epochs" in text and "200,000,000,000" in text
    assert text.count("MixtureTuner:") == 1
    assert "wiki" in text and "synth_grounded" not in text


def test_a_wrong_setting_gives_one_message_with_its_name(tmp_path):
    message = message_of("01", tmp_path, MIXTURE="stabel")
    assert "did you mean 'stable'" in message and "setting MIXTURE." in message
