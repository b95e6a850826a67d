import pytest

from nbkit import DataError, DataWarning
from nbkit.mixture.spec import Phase, load_mixture, save_mixture

CLEAN = [
    Phase("warm", 1_400_000_000_000, {"no": 0.25, "2024": 0.749, "é": 0.001}),
    Phase("end", None, {"no": 1}),
]
UNTIDY = """# My mixture

Format: 1
Phases :
  - Name: warm
    tokens: 1,4T
    WEIGHTS:
\t  no:\u00a025%

      2024: 0,749
      " é ": 1e-3
  - {name: end, weights: {no: 100}}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(tmp_path, encoding):
    (tmp_path / "mix.yml").write_text(UNTIDY, encoding, newline="\r\n")
    assert load_mixture(tmp_path / "mix.yml").phases == CLEAN


@pytest.mark.parametrize("name", ["mix.json", "mix.yaml"])
def test_saving_and_loading_changes_nothing(tmp_path, name):
    weights = {"no": 1, "a: b": 1, "<<": 1, "tiny": 1e-9}
    mixture = load_mixture({"phases": [{"tokens": "3B", "weights": weights}] * 2, "paths": {"no": "x/*.bin"}})
    save_mixture(mixture, tmp_path / name)
    assert load_mixture(tmp_path / name) == mixture


def test_a_yaml_phase_can_build_on_another(tmp_path):
    (tmp_path / "m.yaml").write_text(
        "phases:\n- {tokens: 9, weights: &w {a: 1, b: 1}}\n- weights: {<<: *w, b: 3}"
    )
    assert load_mixture(tmp_path / "m.yaml").phases[1].weights == {"a": 0.25, "b": 0.75}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: .nan", "weight of 'a'.* not a finite number"),
        ("a: -1\nb: 2", "negative"),
        ("a: 0", "all are zero"),
        ("a: 1\na: 2", "more than once"),
        ("a: [1", "not valid YAML"),
        ("a: !!python/object/apply:os.getcwd []", "not a finite number"),
        ("", "expected sources"),
        ("[" * 5000, "nested deeper"),
        ("format: 3\nphases: []", "Upgrade nbkit"),
        ("phases: [{weights: {a: 1}}]\npaths: {a: }", "one path or glob"),
        (
            "phases: [{weights: {a: 1}}, {weights: {a: 1}}]",
            "phase 1: every phase but the last needs `tokens`",
        ),
        ("phases: [{weight: {a: 1}}]", "did you mean 'weights'"),
        ("web: 1\ncode: {c: 1, go: 1}", "a mapping, not a weight, under 'code'"),
        ("small: {a: 1}\nlarge: {a: 2}", "under 'small', 'large'"),
        ("format: 1\nphases: [{weights: {a: 1}}]\nloader: {T: 8}", "needs `format: 2`"),
        ("phases: [{weights: {a: 1}}]\nloader: {B: 8}", "unknown key 'B'.*global_batch"),
        ("phases: [{weights: {a: 1}}]\nloader: {T: 0}", "T must be a whole number"),
        ("phases: [{weights: {a: 1}}]\nloader: {packing: document}", "did you mean 'documents'"),
        ("phases: [{weights: {a: 1}}]\nloader: {data_dir: [a]}", "bad `data_dir`"),
    ],
    ids=range(19),
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, text, message):
    (tmp_path / "mix.yaml").write_text(text)
    with pytest.raises(DataError, match=rf"mix\.yaml.*{message}"):
        load_mixture(tmp_path / "mix.yaml")


@pytest.mark.parametrize("text", ["blend: {a: 1, b: 3}", "data: {phases: [{weights: {a: 1, b: 3}}]}"])
def test_weights_under_one_key(tmp_path, text):
    (tmp_path / "m.yaml").write_text(text)
    assert load_mixture(tmp_path / "m.yaml").phases[0].weights == {"a": 0.25, "b": 0.75}


def test_of_weights_for_each_split_those_for_training_are_used():
    with pytest.warns(DataWarning, match="under 'Train_mix' are used, and not those under 'eval_mix'"):
        mixture = load_mixture({"eval_mix": {"a": 1, "b": 1}, "Train_mix": {"a": 1, "b": 3}})
    assert mixture.phases[0].weights == {"a": 0.25, "b": 0.75}


def test_a_misspelt_preset():
    with pytest.raises(DataError, match="did you mean 'stable'"):
        load_mixture("stabel")


@pytest.mark.parametrize("name", ["mix.json", "mix.yaml"])
def test_the_paths_of_a_file_with_settings_move_with_it(tmp_path, monkeypatch, name):
    (tmp_path / "old/configs").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "old")
    mixture = {"phases": [{"weights": {"a": 1, "web": 1, "configs/x.bin": 2}}], "paths": {"web": "w/{split}"}}
    settings = {"T": 2048, "global_batch": 512, "seed": 2**63 + 1, "sampling": "exact", "dtype": "uint16"}
    save_mixture(mixture, f"configs/{name}", data_dir="data", eos_id=None, **settings)
    monkeypatch.chdir(tmp_path)
    new = (tmp_path / "old").rename(tmp_path / "new")
    loaded = load_mixture(f"new/configs/{name}")
    assert loaded.settings == settings | {"data_dir": str(new / "data")}
    assert loaded.paths == {"web": str(new / "w/{split}")}
    assert loaded.sources == ["a", "web", str(new / "configs/x.bin")]


def test_settings_as_people_type_them():
    mixture = load_mixture({"phases": [{"weights": "Decay"}], "Loader": {"t": 2048.0, "Sampling": " Exact"}})
    assert mixture.settings == {"T": 2048, "sampling": "exact"} and mixture.phases[0].name == "decay"


def test_a_source_may_be_named_format():
    assert load_mixture({"format": 1, "web": 3}).phases[0].weights == {"format": 0.25, "web": 0.75}
