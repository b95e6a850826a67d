"""Ramps, changed resumes, `seek`, `steps` and `strict`, against plain counting."""

import json
import shutil
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import DataLoader

from nbkit import DataError, DataWarning, MixtureLoader
from nbkit.mixture.spec import load_mixture, save_mixture
from tests.loaders import take
from tests.mixture.formats import write_corpus

V1 = Path(__file__).parents[1] / "fixtures/v1/mixture"
KINDS = [{"sampling": "exact"}, {"sampling": "exact", "packing": "documents"}, {"sampling": "random"}]


@pytest.fixture
def data(tmp_path):
    return write_corpus(tmp_path, {"a": [900, 400], "b": [700], "c": [500], "d": [300]})


@pytest.fixture
def make(data):
    def make(mixture, T=8, B=4, **options):
        options = {"data_dir": data, "sampling": "exact", "prefetch": 0, "device": "cpu"} | options
        return MixtureLoader("train", mixture, T, B, **options)

    return make


def state_of(loader):
    return json.loads(json.dumps(loader.state_dict(), sort_keys=True))


def change(loader, state):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loader.load_state_dict(state, allow_changes=True)
    [warning] = caught
    return str(warning.message)


def rows_of(loader, steps):
    """Each row's source and tokens."""
    batches = [loader.next() for _ in range(steps)]
    return [
        (loader.sources[source], tuple(row))
        for batch in batches
        for source, row in zip(batch.source.tolist(), batch.inp.tolist(), strict=True)
    ]


def random_mixture(rng):
    phases = []
    for number in range(rng.integers(2, 5)):
        names = rng.permutation(list("abcd"))[: rng.integers(1, 5)].tolist()
        tokens = 16 * int(rng.integers(1, 40))
        ramp = 16 * int(rng.integers(0, tokens // 16 + 1)) if number else 0
        phases.append({"tokens": tokens, "ramp": ramp, "weights": {n: rng.uniform(0.05, 1) for n in names}})
    return load_mixture({"phases": phases})


def weights_at(mixture, token):
    old, phases = {}, list(mixture.phases)
    while len(phases) > 1 and token >= phases[0].tokens:
        token, old = token - phases[0].tokens, phases.pop(0).weights
    part = min(token / phases[0].ramp, 1) if phases[0].ramp else 1
    return {name: part * phases[0].weights.get(name, 0) + (1 - part) * old.get(name, 0) for name in "abcd"}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(4))
def test_a_run_of_changes_keeps_each_sources_order_and_its_shares(make, kind, seed):
    rng = np.random.default_rng(seed)
    state, names, seen, due, step = None, [], [], Counter(), 0
    for _ in range(4):
        mixture, B, steps = random_mixture(rng), int(rng.integers(1, 5)), int(rng.integers(1, 9))
        loader = make(mixture, B=2 * B, **kind)
        if state:
            with pytest.raises(DataError, match="Pass allow_changes=True"):
                loader.load_state_dict(state)
            assert "phase" in change(loader, state)
        assert loader.step == step and loader.sources[: len(names)] == names
        ranks = [make(mixture, B=B, rank=rank, world_size=2, **kind) for rank in range(2)]
        for each in ranks:
            each.load_state_dict(state_of(loader))
        rows = rows_of(loader, steps)
        assert rows == [row for _ in range(steps) for each in ranks for row in rows_of(each, 1)]
        for row in rows:
            weights = weights_at(mixture, (len(seen) + 0.5) * 8)
            assert weights[row[0]] > 0
            seen.append(row)
            due.update(weights)
            counts = Counter(name for name, _ in seen)
            assert kind["sampling"] == "random" or all(abs(counts[n] - due[n]) < 4 for n in due)
        state, names, step = state_of(loader), loader.sources, step + steps
    if kind["sampling"] == "exact":
        for name in counts:
            assert [row for row in seen if row[0] == name] == rows_of(
                make({name: 1}, B=counts[name], **kind), 1
            )


@pytest.mark.parametrize("kind", KINDS)
def test_another_batch_size_gives_the_same_rows_and_keeps_set_weights(make, kind):
    later = {"phases": [{"tokens": 80, "weights": {"c": 1}}, {"ramp": 400, "weights": {"a": 1, "b": 2}}]}
    first, second = make({"a": 1}, **kind), make({"a": 1}, B=6, **kind)
    first.set_weights(later)
    take(first, 5)
    assert "B * world_size was 4 and is now 6" in change(second, state_of(first))
    assert rows_of(second, 8) == rows_of(first, 12)
    with pytest.raises(ValueError, match="before step 5"):
        second.seek(4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("T", [4, 16])
def test_phases_stay_at_their_tokens_under_another_T(make, kind, T):
    mixture = {"phases": [{"tokens": 320, "weights": {"a": 1}}, {"weights": {"b": 1}}]}
    first, second, third = make(mixture, **kind), make(mixture, T, 1, **kind), make(mixture, T, 1, **kind)
    take(first, 3)
    assert f"T was 8 and is now {T}" in change(second, state_of(first))
    third.load_state_dict(state_of(second))
    left = (320 - 3 * 4 * 8) // T
    rows = rows_of(second, left + 2)
    assert [name for name, _ in rows] == ["a"] * left + ["b"] * 2 and rows == rows_of(third, left + 2)


def test_a_grown_source_begins_a_whole_epoch_and_a_deleted_one_keeps_its_number(make, data):
    first = make({"c": 1, "a": 1, "b": 1})
    before, state = rows_of(first, 9), state_of(first)
    shutil.copy(data / "tok/train/d/0.bin", data / "tok/train/b/1.bin")
    shutil.rmtree(data / "tok/train/c")
    second = make({"b": 1, "a": 1}, B=2)
    assert "A new epoch begins for b," in change(second, state)
    assert second.sources == ["c", "a", "b"]
    assert {s for batch in second.eval_batches() for s in batch.source.tolist()} == {1, 2}
    located = [row for step in range(9, 140) for row in second.locate(step).to_numpy().tolist()]
    windows = 699 // 8 + 299 // 8
    assert len(set([tuple(row) for row in located if row[0] == "b"][:windows])) == windows
    of_a = [row for row in before + rows_of(second, 20) if row[0] == "a"]
    assert of_a == rows_of(make({"a": 1}, B=len(of_a)), 1)


def test_changed_masks_are_a_change_that_keeps_the_order(make, data):
    first = make({"b": 1}, packing="windows")
    take(first, 2)
    np.ones(700, bool).tofile(data / "tok/train/b/0.loss_mask")
    second = make({"b": 1}, packing="windows")
    assert "the loss mask of b was absent" in change(second, state_of(first))
    assert rows_of(second, 3) == rows_of(first, 3)


@pytest.mark.parametrize("sampling", ["random", "exact"])
def test_a_format_1_state_goes_on_with_changes(sampling):
    saved = json.loads((V1 / "states.json").read_text())[sampling]
    options = {"seed": 5, "data_dir": V1, "sampling": sampling, "prefetch": 0}
    loader = MixtureLoader("train", V1 / "mixture.yaml", 4, 1, **options)
    change(loader, saved["state"])
    assert [list(row) for _, row in rows_of(loader, 3)] == saved["next"][0]
    edited = MixtureLoader("train", {"code": 1}, 2, 5, **options)
    change(edited, saved["state"])
    assert edited.step == saved["state"]["position"] and edited.describe() == {"code": 1}


@pytest.mark.parametrize("other", [{"seed": 1}, {"sampling": "random"}, {"packing": "documents"}])
def test_some_settings_can_never_change(make, other):
    with pytest.raises(DataError, match=f"Not even allow_changes=True can change {next(iter(other))}"):
        make({"a": 1}, **other).load_state_dict(state_of(make({"a": 1})), allow_changes=True)


@pytest.mark.parametrize(("sampling", "slack"), [("exact", 4), ("random", 150)])
def test_the_middle_of_a_vast_ramp_is_reached_at_once(make, sampling, slack):
    mixture = {"phases": [{"tokens": 8, "weights": {"a": 1}}, {"ramp": "8T", "weights": {"b": 1}}]}
    loader = make(mixture, B=4000, sampling=sampling)
    loader.seek(10**12 // 4000 // 4)
    assert loader.describe() == pytest.approx({"a": 0.75, "b": 0.25})
    assert abs((loader.locate(loader.step)["source"] == "b").sum() - 1000) < slack
    if sampling == "exact":
        assert loader.state_dict()["tally"]["drawn"]["b"] == pytest.approx(10**12 / 32, abs=2)


def test_a_ramp_is_saved_and_checked(tmp_path):
    phases = [{"tokens": 5, "weights": {"a": 1}}, {"tokens": "4K", "ramp": "2K", "weights": {"b": 1}}]
    save_mixture({"phases": phases}, tmp_path / "m.yaml")
    mixture = load_mixture(tmp_path / "m.yaml")
    assert [phase.ramp for phase in mixture.phases] == [None, 2000]
    with pytest.raises(DataError, match="first phase has no weights to `ramp` from"):
        load_mixture({"phases": phases[1:]})
    with pytest.raises(DataError, match="longer than"):
        load_mixture({"phases": [phases[0], phases[1] | {"ramp": "5K"}, phases[0]]})


def test_steps_ends_the_stream_and_seek_skips(make):
    endless, loader = make({"a": 1}), make({"a": 1}, steps=5, prefetch=2)
    with pytest.raises(TypeError, match="endless"):
        len(endless)
    loader.next()
    loader.seek(3)
    assert endless and len(loader) == 5
    assert [batch.inp.tolist() for batch in loader] == [endless.batch(step).inp.tolist() for step in (3, 4)]
    with pytest.warns(DataWarning, match="has ended"):
        assert list(loader) == []
    endless.load_state_dict(state_of(loader))
    assert endless.step == 5
    workers = DataLoader(make({"a": 1}, steps=5), batch_size=None, num_workers=2)
    assert [batch.step for batch in workers] == list(range(5))


def test_a_missing_source_is_refused(make):
    with pytest.raises(DataError, match=r"missing or empty.*'z'"):
        make({"a": 1, "z": 1})
    with pytest.raises(DataError, match="strict=False"):
        make({"a": 1}).set_weights({"a": 1, "z": 1})


@pytest.mark.parametrize("kind", KINDS)
def test_located_pieces_spell_the_rows(make, kind):
    loader = make({"a": 1, "b": 1}, T=32, **kind)
    rows = [[] for _ in range(4)]
    for piece in loader.locate(3, pieces=True).itertuples():
        rows[piece.row] += np.fromfile(piece.file, "<u2")[piece.offset :][: piece.tokens].tolist()
    assert rows == loader.batch(3).inp.tolist()
