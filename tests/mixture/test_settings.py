"""Where a loader's settings come from, and what it refuses when they are missing."""

import pytest

from nbkit import SAMPLES, Corpus, DataError, DataWarning, MixtureLoader
from nbkit.mixture.spec import save_mixture
from tests.loaders import assert_same, take
from tests.mixture.formats import write_corpus

WEIGHTS = {"a": 3, "b": 1}
CHOSEN = {"seed": 5, "packing": "documents"}


@pytest.fixture
def data(tmp_path):
    return write_corpus(tmp_path / "data", {"a": [900, 400], "b": [700]})


@pytest.fixture
def file(data, tmp_path):
    save_mixture(WEIGHTS, tmp_path / "mixture.yaml", data_dir=data, T=8, global_batch=6, **CHOSEN)
    return tmp_path / "mixture.yaml"


def load(mixture, *shape, **options):
    return MixtureLoader("train", mixture, *shape, **{"device": "cpu", "prefetch": 0} | options)


def test_a_file_alone_gives_the_batches_on_any_ranks_from_any_folder(data, file, monkeypatch):
    wanted = load(WEIGHTS, 8, 6, data_dir=data, **CHOSEN).next().inp
    monkeypatch.chdir(data)
    assert_same(load(file).next().inp, wanted)
    assert_same(load("../mixture.yaml", rank=2, world_size=3).next().inp, wanted[4:])
    with pytest.raises(ValueError, match="global_batch of 6 cannot be shared evenly among 4"):
        load(file, rank=0, world_size=4)


def test_an_argument_comes_before_the_file_and_the_file_before_a_state(data, file):
    wanted = load(WEIGHTS, 4, 2, seed=0, data_dir=data, packing="documents")
    assert_same(take(load(file, 4, 2, seed=0), 3), take(wanted, 3))
    with pytest.raises(DataError, match="seed was 1 and is now 5"):
        load(file).load_state_dict(load(file, seed=1).state_dict())


@pytest.mark.parametrize("chosen", [CHOSEN, {"sampling": "random"}])
def test_a_state_comes_before_the_defaults(data, chosen):
    first, resumed = load(WEIGHTS, 8, 4, data_dir=data, **chosen), load(WEIGHTS, 8, 4, data_dir=data)
    assert (resumed.seed, resumed.sampling) == (0, "exact")
    take(first, 3)
    resumed.load_state_dict(first.state_dict())
    assert chosen.items() <= resumed.state_dict()["fingerprint"].items()
    assert_same(take(resumed, 3), take(first, 3))


def test_by_default_an_epoch_shows_every_window(data):
    assert not load({"b": 1}, 8, 699 // 8, data_dir=data).locate(0).duplicated().any()


def test_T_and_B_must_come_from_somewhere(data):
    with pytest.raises(ValueError, match="Pass T= and B="):
        load(WEIGHTS, 8, data_dir=data)


def test_an_open_corpus_serves_as_the_data(data):
    assert_same(
        take(load(WEIGHTS, 8, 4, data_dir=Corpus(data)), 2), take(load(WEIGHTS, 8, 4, data_dir=data), 2)
    )
    with pytest.raises(ValueError, match="split 'train', not 'val'"):
        MixtureLoader("val", WEIGHTS, 8, 4, data_dir=Corpus(data))


def test_only_a_preset_spans_the_sources_that_exist(tmp_path):
    write_corpus(tmp_path, {"math": [300]})
    with pytest.warns(DataWarning, match="10 sources missing"):
        assert load("stable", 8, 4, data_dir=tmp_path).describe() == {"math": 1}
    phases = [{"tokens": 64, "weights": "stable"}, {"weights": {"math": 1, "english": 1}}]
    with pytest.raises(DataError, match=r"1 source missing.*'english'"):
        load({"phases": phases}, 8, 4, data_dir=tmp_path)
    with pytest.raises(DataError, match="10 sources missing"):
        load("stable", 8, 4, data_dir=tmp_path, strict=True)


def test_the_samples_serve_ten_million_tokens_unless_they_are_named(monkeypatch):
    monkeypatch.delenv("NBKIT_DATA", raising=False)
    unnamed, named = load("stable", 100, 10), load("stable", 100, 10, data_dir=SAMPLES)
    for loader in (unnamed, named):
        loader.seek(9_999)
        loader.next()
    with pytest.raises(DataError, match="data_dir="):
        unnamed.next()
    assert_same(list(unnamed.batch(10_000)), list(named.next()))


def test_steps_that_end_before_the_last_phase_are_reported(data):
    mixture = {"phases": [{"tokens": 10 * 4 * 8, "weights": {"a": 1}}, {"weights": {"b": 1}}]}
    with pytest.warns(DataWarning, match="ends after 10 batches.*only in batch 11"):
        load(mixture, 8, 4, data_dir=data, steps=10)
    assert list(load(mixture, 8, 4, data_dir=data, steps=11))[-1].source.tolist() == [1] * 4


@pytest.mark.parametrize("by_path", [False, True])
def test_a_run_that_read_a_held_out_file_goes_on_if_that_is_listed(data, by_path):
    folder = data / "tok/train/a"
    name = str(folder) if by_path else "a"
    state = load({name: 1}, 8, 4, data_dir=data).state_dict()
    (folder / "1.bin").rename(folder / "val.bin")
    with pytest.raises(DataError, match="`paths` lists it"), pytest.warns(DataWarning):
        load({name: 1}, 8, 4, data_dir=data).load_state_dict(state)
    listed = {"phases": [{"weights": {name: 1}}], "paths": {name: [folder / "0.bin", folder / "val.bin"]}}
    load(listed, 8, 4, data_dir=data).load_state_dict(state)
