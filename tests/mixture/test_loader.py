import json
import pickle
import shutil
import threading
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import chisquare
from torch.utils.data import default_convert

from nbkit import MIXTURES, DataError, DataWarning, MixtureLoader
from tests.loaders import assert_same, take
from tests.mixture import formats
from tests.mixture.formats import EOS, write_corpus

T = 16
SIZES = {"code": [2000, 500], "math": [901], "prose": [300, 17, 1200]}
WEIGHTS = {"code": 0.5, "math": 0.3, "prose": 0.2}
samplings = pytest.mark.parametrize("sampling", ["random", "exact"])


@pytest.fixture
def data(tmp_path):
    return write_corpus(tmp_path / "data", SIZES)


@pytest.fixture
def load(data):
    def make(mixture=WEIGHTS, B=8, T=T, **options):
        return MixtureLoader("train", mixture, T, B, **{"data_dir": data, "device": "cpu"} | options)

    return make


def rows_of(loader, steps):
    return pd.concat(map(loader.locate, steps), ignore_index=True)


def schedule(*phases):
    return {"format": 1, "phases": [{"tokens": rows * T, "weights": weights} for rows, weights in phases]}


@samplings
def test_batches_equal_a_plain_loop_over_the_files(load, sampling):
    loader = load(sampling=sampling)
    for step, batch in zip(range(40), loader, strict=False):
        assert all(part.dtype == torch.int64 and part.is_contiguous() for part in batch)
        edges = []
        for row, (_, file, offset) in enumerate(loader.locate(step).itertuples(index=False)):
            window = np.fromfile(file, "<u2")[offset : offset + T + 1].tolist()
            documents, positions = [0], [0]
            for token in window[: T - 1]:
                documents.append(documents[-1] + (token == EOS))
                positions.append(0 if token == EOS else positions[-1] + 1)
            edges += [row * T + column for column, position in enumerate(positions) if position == 0]
            assert [part[row].tolist() for part in batch] == [window[:-1], window[1:], documents]
            assert batch.position_ids[row].tolist() == positions
            assert batch.loss_mask[row].tolist() == [token != EOS for token in window[:-1]]
        assert batch.cu_seqlens.tolist() == [*edges, 8 * T] and batch.cu_seqlens.dtype == torch.int32


def test_the_loss_mask_hides_a_leading_delimiter_even_after_a_dataloader(tmp_path):
    formats.llmc(tmp_path, formats.random_documents(0))
    batch = MixtureLoader("train", {tmp_path: 1}, T, 200, eos_id=EOS).batch(0)
    assert (batch.tgt[:, -1] == EOS).any()
    for same in (batch, pickle.loads(pickle.dumps(default_convert(batch)))):
        assert torch.equal(same.loss_mask, batch.tgt != EOS)


def test_random_rows_go_by_weight_then_length_then_uniformly(load):
    rows = load({"code": 0.6, "math": 0.3996, "prose": 0.0004}, B=200_000, sampling="random").locate(0)
    assert chisquare(rows["source"].value_counts(), [120_000, 79_920, 80]).pvalue > 1e-3
    code = rows[rows["source"] == "code"]["file"].value_counts()
    assert chisquare(code, code.sum() * np.array([0.8, 0.2])).pvalue > 1e-3
    offsets = np.bincount(rows[rows["source"] == "math"]["offset"])
    assert len(offsets) == 901 - T and offsets.min() > 0 and chisquare(offsets).pvalue > 1e-3


@pytest.mark.parametrize("seed", range(12))
def test_exact_sampling_keeps_shares_and_covers_each_epoch(tmp_path, seed):
    rng = np.random.default_rng(seed)
    sizes = {f"s{n}": rng.integers(T + 1, 400, rng.integers(1, 4)) for n in range(rng.choice([2, 7, 60]))}
    phases = []
    for _ in range(3):
        shares = (
            rng.dirichlet(np.full(len(sizes), rng.choice([0.2, 5]))) if seed else 0.6 ** np.arange(len(sizes))
        )
        phases.append((int(rng.integers(500, 2000)), dict(zip(sizes, shares / shares.sum(), strict=True))))
    total = sum(count for count, _ in phases)
    loader = MixtureLoader(
        "train", schedule(*phases), T, total, seed, data_dir=write_corpus(tmp_path, sizes), sampling="exact"
    )
    rows, first = loader.locate(0), 0
    for count, weights in phases:
        sources = rows["source"].to_numpy(str)[first : first + count]
        for name, weight in weights.items():
            assert np.abs(np.cumsum(sources == name) - weight * np.arange(1, count + 1)).max() < 2
        first += count
    for name, drawn in rows.groupby("source"):
        files = [str(tmp_path / f"tok/train/{name}/{number}.bin") for number in range(len(sizes[name]))]
        windows = {
            (file, at) for file, size in zip(files, sizes[name], strict=True) for at in range(0, size - T, T)
        }
        seen = list(zip(drawn["file"], drawn["offset"], strict=True))
        epochs = [seen[start : start + len(windows)] for start in range(0, len(seen), len(windows))]
        assert all(len(set(epoch)) == len(epoch) and set(epoch) <= windows for epoch in epochs)
        assert len(windows) < 10 or len(epochs) < 3 or epochs[0] != epochs[1]


def test_exact_shares_hold_from_the_first_batch_and_a_billion_steps_on(load):
    assert load({"code": 1, "math": 1}, B=2, sampling="exact").locate(0)["source"].nunique() == 2
    loader = load({"code": 0.6, "math": 0.3996, "prose": 0.0004}, B=10_000, sampling="exact")
    far = loader.locate(10**9)
    assert far["source"].value_counts().to_numpy() == pytest.approx([6000, 3996, 4], abs=2)
    # 56 windows, so any 56 * k rows in a row see each k times, give or take the ragged ends.
    assert np.ptp(far[far["source"] == "math"]["offset"].value_counts()) <= 2


@samplings
@pytest.mark.parametrize("seed", range(4))
def test_any_split_over_ranks_resumes_the_same_global_batches(load, sampling, seed):
    rng = np.random.default_rng(seed)
    phases = schedule((int(rng.integers(1, 99)), WEIGHTS), (1, {"math": 1, "prose": 2}))
    before, after = rng.choice([1, 2, 3, 4, 6], 2)
    settings, steps = {"sampling": sampling, "seed": seed}, int(rng.integers(8))
    whole = [batch[0] for batch in take(load(phases, B=12, **settings), steps + 6)]
    first = load(phases, B=12 // before, rank=before - 1, world_size=before, **settings)
    take(first, steps)
    for rank in range(after):
        resumed = load(phases, B=12 // after, rank=rank, world_size=after, **settings)
        resumed.load_state_dict(first.state_dict())
        assert_same(
            [batch[0] for batch in take(resumed, 6)], [inp.chunk(after)[rank] for inp in whole[steps:]]
        )


@samplings
def test_order_scale_and_zero_weights_do_not_change_the_stream(load, sampling):
    wanted = take(load({"code": 0.7, "math": 0.3}, sampling=sampling), 5)
    for same in (
        {"math": 30, "code": 70},
        {"code": 0.714, "math": 0.306},
        {"prose": 0, "code": "70%", "Math": "30%"},
    ):
        loader = load(same, sampling=sampling)
        assert loader.describe() == {"code": 0.7, "math": 0.3}
        assert_same(take(loader, 5), wanted)
    assert not torch.equal(
        load({"code": 0.7, "math": 0.3}, sampling=sampling, seed=1).next().inp, wanted[0][0]
    )


def test_presets_follow_one_another_in_one_loader():
    phases = [{"tokens": 64 * 100, "weights": name} for name in MIXTURES]
    with pytest.warns(DataWarning, match=r"2 source.*synth_teacher"):
        loader = MixtureLoader("train", {"phases": phases}, 64, 100, sampling="exact")
    for step, preset in enumerate([*MIXTURES.values(), MIXTURES["sft_agent"]]):
        found = {name: weight for name, weight in preset.items() if "teacher" not in name}
        shares = {name: weight / sum(found.values()) for name, weight in found.items()}
        assert loader.describe() == pytest.approx(shares)
        assert dict(loader.locate(step)["source"].value_counts() / 100) == pytest.approx(shares, abs=0.03)
        loader.next()


def test_set_weights_holds_at_once_replays_nothing_and_is_saved(load):
    loader = load({"code": 1, "math": 1}, sampling="exact")
    past = take(loader, 3)
    loader.set_weights({"prose": 1})
    loader.set_weights({"math": 1, "prose": 1})
    assert_same(take(loader, 2), take(map(loader.batch, (3, 4)), 2))
    assert_same(take(map(loader.batch, range(3)), 3), past)
    assert Counter(loader.locate(3)["source"]) == {"math": 4, "prose": 4}
    assert not rows_of(loader, range(14)).duplicated().any()
    resumed = load({"code": 1, "math": 1}, sampling="exact")
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert_same(take(resumed, 4), take(loader, 4))


def test_set_weights_says_when_it_cancels_a_phase_and_bad_weights_change_nothing(load):
    loader = load(schedule((80, WEIGHTS), (1, {"math": 1})))
    with pytest.raises(DataError, match="negative"):
        loader.set_weights({"code": -1})
    assert loader.describe() == WEIGHTS
    with pytest.warns(DataWarning, match="replaces 1 phase"):
        loader.set_weights({"code": 1})


def test_fixed_batches_ignore_other_sources_ranks_and_the_stream(load):
    loader, other = (
        load(sampling="random"),
        load({"math": 9, "prose": 1}, seed=5, rank=1, world_size=2, sampling="exact"),
    )
    take(other, 3)
    fixed = loader.fixed_batches(2)
    assert list(fixed) == list(WEIGHTS) and len(fixed["math"]) == 2
    assert_same(take(other.fixed_batches(2)["math"], 2), take(fixed["math"], 2))
    assert not torch.equal(loader.fixed_batches(1, seed=1)["math"][0].inp, fixed["math"][0].inp)
    assert_same(take(loader, 1), take([load(sampling="random").batch(0)], 1))


def test_missing_misspelt_and_empty_sources_share_one_warning(load, data):
    formats.source_folder(data, "empty")
    with pytest.warns(DataWarning, match=r"'mth' \(did you mean 'math'\?\), 'empty'") as caught:
        loader = load({"code": 3, "prose": 1, "mth": 1, "empty": 1}, strict=False)
    assert loader.describe() == {"code": 0.75, "prose": 0.25}
    assert len(caught) == 1 and caught[0].filename == __file__
    with pytest.raises(DataError, match=r"No source.*Found there: code, empty, math, prose"):
        load({"web": 1})


@samplings
def test_a_shard_of_one_window_is_used_and_a_shorter_one_is_reported(tmp_path, sampling):
    write_corpus(tmp_path, {"a": [T + 1, T]})
    with pytest.warns(DataWarning, match=r"Skipped 1 shard.*1\.bin"):
        loader = MixtureLoader("train", {"a": 1}, T, 2, data_dir=tmp_path, sampling=sampling)
    assert loader.batch(0).tgt[1].tolist() == np.fromfile(tmp_path / "tok/train/a/0.bin", "<u2")[1:].tolist()
    with pytest.raises(DataError, match=r"No shard of 'a' has the T \+ 1 = 18"):
        MixtureLoader("train", {"a": 1}, T + 1, 2, data_dir=tmp_path)


@pytest.mark.parametrize("bad", [{"T": 0}, {"B": 0}, {"B": 1.5}, {"sampling": "exakt"}, {"dtype": "float32"}])
def test_bad_arguments(load, bad):
    with pytest.raises(ValueError, match=f"{next(iter(bad))} must be"):
        load(**bad)


@pytest.mark.parametrize("options", [{"stream": False}, {"prefetch": 0}])
def test_no_thread_when_asked(load, options):
    before = set(threading.enumerate())
    loader = load(**options)
    assert loader.next().inp.shape == (8, T) and set(threading.enumerate()) <= before


def test_data_may_move_but_not_change(load, data, tmp_path):
    def by_path(folder):
        return load(
            {folder / "tok/train/code": 1, folder / "tok/train/math/*.bin": 2},
            data_dir=None,
            sampling="exact",
        )

    moved = shutil.copytree(data, tmp_path / "moved")
    for make in (lambda folder: load(data_dir=folder), by_path):
        first, second = make(data), make(moved)
        take(first, 2)
        second.load_state_dict(first.state_dict())
        assert_same(take(second, 3), take(first, 3))
    tokens = np.fromfile(moved / "tok/train/math/0.bin", "<u2")
    tokens[450] += 1
    tokens.tofile(moved / "tok/train/math/0.bin")
    with pytest.raises(DataError, match="source math was"):
        load(data_dir=moved).load_state_dict(load().state_dict())
    with pytest.raises(DataError, match=r"weight of code in phase 1 was 0\.5 and is now 1"):
        load({"code": 1}).load_state_dict(load().state_dict())


def test_the_data_folder_comes_from_the_environment(data, monkeypatch):
    monkeypatch.setenv("NBKIT_DATA", str(data))
    assert MixtureLoader("train", WEIGHTS, T, 1).locate(0)["file"][0].startswith(str(data))


def test_a_launcher_without_a_process_group_is_not_silent(load, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="same batches"):
        load()
