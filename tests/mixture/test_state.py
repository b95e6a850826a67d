"""A mixture loader's state: its size, the data that it describes, and damage."""

import json
import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from nbkit import DataError, MixtureLoader
from nbkit.mixture import state as state_module
from tests.loaders import assert_same, take
from tests.mixture.formats import write_corpus

V1 = Path(__file__).parents[1] / "fixtures/v1/mixture"


@pytest.fixture
def data(tmp_path):
    return write_corpus(tmp_path / "data", {"a": [900, 400], "b": [700], "c": [500]})


@pytest.fixture
def load(data):
    def make(**options):
        options = {"data_dir": data, "sampling": "exact", "prefetch": 0, "device": "cpu"} | options
        return MixtureLoader("train", {"a": 3, "b": 1}, 8, 5, **options)

    return make


def state_of(loader):
    return json.loads(json.dumps(loader.state_dict()))


def reverse(shard):
    np.fromfile(shard, "<u2")[::-1].tofile(shard.with_suffix(".new"))
    os.replace(shard.with_suffix(".new"), shard)


@pytest.mark.parametrize("sampling", ["random", "exact"])
def test_a_run_resumed_at_every_step_is_the_unbroken_one_and_its_state_stops_growing(
    load, monkeypatch, sampling
):
    monkeypatch.setattr(state_module, "PHASES_KEPT", 3)
    whole, resumed = load(sampling=sampling), load(sampling=sampling)
    for step in range(20):
        for loader in (whole, resumed):
            loader.set_weights({"a": 9, "b": step % 3, "c": 1 + step})
        state, resumed = state_of(resumed), load(sampling=sampling)
        resumed.load_state_dict(state)
        if step % 2:  # replaces the phase that was just saved
            for loader in (whole, resumed):
                loader.set_weights({"b": 1, "c": step})
        assert_same(take(resumed, 1), take(whole, 1))
        assert state_of(resumed) == state_of(whole) and len(state["schedule"]["phases"]) <= 3
    assert resumed.locate(17).equals(whole.locate(17))
    with pytest.raises(ValueError, match="before the first that the loaded state records"):
        resumed.batch(16)


def test_the_tally_is_a_plain_count_and_the_same_weights_add_no_phase(load):
    loader = load()
    for _ in range(7):
        loader.set_weights({"a": 75, "b": 25})
        loader.next()
    state = state_of(loader)
    counts = Counter(pd.concat(map(loader.locate, range(7)))["source"])
    assert state["row"] == 35 and len(state["schedule"]["phases"]) == 1
    owed = {"a": 26.25 - counts["a"], "b": 8.75 - counts["b"]}
    assert state["tally"] == {"drawn": counts, "owed": owed}


def test_a_source_that_set_weights_gave_a_path_is_found_again(load, data, tmp_path):
    far = shutil.move(data / "tok/train/c", tmp_path / "far")
    loader, resumed = load(), load()
    loader.set_weights({"phases": [{"weights": {"a": 1, "extra": 1}}], "paths": {"extra": far}})
    resumed.load_state_dict(state_of(loader))
    assert_same(take(resumed, 3), take(loader, 3))
    shutil.rmtree(far)
    with pytest.raises(DataError, match=r"source extra was 500 tokens in 1 shard .* now absent"):
        load().load_state_dict(state_of(loader))


@pytest.mark.parametrize("change", [reverse, Path.unlink])
def test_the_state_and_the_stream_keep_to_a_mapped_shard_as_it_was_opened(load, data, change):
    loader, wanted, state = load(), take(load(), 6), state_of(load())
    take(loader, 4)
    change(data / "tok/train/a/0.bin")
    assert state_of(loader)["sources"] == state["sources"]
    loader.set_weights({"a": 3, "b": 1})
    assert_same(take(loader, 2), wanted[4:])
    with pytest.raises(DataError, match="source a was"):
        load().load_state_dict(state_of(loader))


def test_a_shard_replaced_before_it_is_read_is_refused_until_it_is_put_back(load, data):
    loader, wanted = load(), take(load(), 2)
    reverse(data / "tok/train/b/0.bin")
    with pytest.raises(DataError, match=r"b.0\.bin: it has changed since it was opened"):
        loader.next()
    reverse(data / "tok/train/b/0.bin")
    assert_same(take(loader, 2), wanted)


def test_a_format_1_state_keeps_its_delimiter_where_another_is_detected():
    def make(**options):
        return MixtureLoader("train", V1 / "mixture.yaml", 4, 3, seed=5, data_dir=V1, **options)

    text = (V1 / "states.json").read_text().replace("delimiter after", "delimiter before")
    state, told = json.loads(text)["random"]["state"], make(delimiter="before")
    told.load_state_dict(state)
    for _ in range(2):  # the second time, it has been saved again
        loader = make()
        loader.load_state_dict(state)
        assert_same(take(loader, 3), take(told, 3))
        state = state_of(loader)
    with pytest.raises(DataError, match=r"delimiter before and is now .* delimiter after"):
        make(delimiter="after").load_state_dict(state)


@pytest.mark.parametrize(
    "damage",
    [
        lambda state: state.pop("schedule"),
        lambda state: state["schedule"]["phases"].clear(),
        lambda state: state["schedule"]["phases"][0]["weights"].update(a=0.25, b=0.75),
        lambda state: state["schedule"]["phases"][0]["weights"].update(a=-1),
        lambda state: state["schedule"]["tally"]["owed"].update(a=float("nan")),
        lambda state: state["sources"].pop(),
        lambda state: state["sources"][0].update(delimiter="sideways"),
    ],
)
def test_a_damaged_state_is_refused_and_changes_nothing(load, damage):
    saved, loader = load(), load()
    take(saved, 3)
    state = state_of(saved)
    damage(state)
    with pytest.raises(DataError, match="damaged"):
        loader.load_state_dict(state)
    assert_same(take(loader, 2), take(load(), 2))
