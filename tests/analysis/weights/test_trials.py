from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from torch.nn import functional

from nbkit import TinyTransformer, run_trials, sample_mixtures


def test_the_model_cannot_see_ahead():
    model, ids = TinyTransformer(20, 8, layers=2), torch.arange(8)[None]
    before, after = model(ids), model(ids.masked_fill(ids == 5, 19))
    assert (before - after).abs().amax(dim=2)[0].gt(1e-6).tolist() == [False] * 5 + [True] * 3


def test_sampled_mixtures_are_seeded_and_sum_to_one():
    weights = sample_mixtures("abc", 12)
    np.testing.assert_allclose(weights.sum(axis=1), np.ones(12))
    assert weights.equals(sample_mixtures("abc", 12))
    assert not weights.equals(sample_mixtures("abc", 12, seed=1))


def test_a_model_learns_what_it_is_fed_and_only_the_mixture_differs():
    weights = pd.DataFrame({"math": [1, 0, 1], "code_c": [0, 1, 0]}, ["math", "code", "again"])
    state = torch.get_rng_state()
    losses = run_trials(weights, "8K", T=32, width=32, device="cpu")
    assert losses.idxmin(axis=1).tolist() == ["math", "code_c", "math"]
    assert losses.loc["math"].tolist() == losses.loc["again"].tolist()
    assert torch.equal(state, torch.get_rng_state())


def test_a_large_vocabulary(tmp_path):
    for split in ("train", "val"):
        (tmp_path / "tok" / split / "wide").mkdir(parents=True)
        ids = np.random.default_rng(0).integers(0, 200_000, 5000)
        ids[99::100] = 0
        ids.astype("<u4").tofile(tmp_path / "tok" / split / "wide/0.bin")
    losses = run_trials(pd.DataFrame({"wide": [1]}), "1K", tmp_path, eos_id=0, dtype="uint32", device="cpu")
    assert 4 < losses.loc[0, "wide"] < 8  # over some 1,300 classes; 200,000 would give 12


def test_only_what_a_loss_mask_keeps_is_scored(tmp_path):
    for split in ("train", "val"):
        (folder := tmp_path / "tok" / split / "chat").mkdir(parents=True)
        rng = np.random.default_rng(0)
        ids = np.column_stack([rng.integers(1, 50, (400, 4)), np.tile([7, 7, 7, 0], (400, 1))])
        ids.astype("<u2").tofile(folder / "0.bin")
        np.tile(np.arange(8) >= 4, 400).tofile(folder / "0.loss_mask")
    settings = {"eos_id": 0, "dtype": "uint16", "delimiter": "after", "device": "cpu"}
    with patch.object(functional, "cross_entropy", wraps=functional.cross_entropy) as scored:
        run_trials(pd.DataFrame({"chat": [1]}), "1K", tmp_path, T=16, width=16, **settings)
    targets = torch.cat([call.args[1] for call in scored.call_args_list])
    assert len(targets[targets >= 0].unique()) == 2
