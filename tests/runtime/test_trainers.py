"""transformers' Trainer, Lightning and accelerate, as trainer_job.py ran them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import nbkit
from tests.loaders import assert_same
from tests.runtime.models import llama, plain_losses

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="forks, and names Linux's loopback interface"),
]
LIBRARIES = ["trainer", "sft", "lightning", "accelerate"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainers")
    on_cpu = {"ACCELERATE_USE_CPU": "true", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    on_cpu["ACCELERATE_TORCH_DEVICE"] = "cpu"  # or Trainer gives torch.load "cpu:0", which that refuses
    environment = os.environ | on_cpu | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
    script = Path(__file__).with_name("trainer_job.py")
    subprocess.run([sys.executable, script], cwd=folder, env=environment, check=True)
    return folder


@pytest.fixture(scope="module", params=[1, 2], ids=["one rank", "two ranks"])
def ranks(request, folder):
    """What each rank saw."""
    return [torch.load(folder / f"{request.param}/{rank}.pt") for rank in range(request.param)]


def global_batches(runs, kind="seen"):
    return [torch.cat(shares) for shares in zip(*(run[kind] for run in runs), strict=True)]


def stream(rows):
    with nbkit.MixtureLoader("train", "stable", T=32, B=rows, device="cpu") as loader:
        return [loader.next().inp for _ in range(24)]


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_recipe_trains_on_the_whole_stream_with_no_complaint(ranks, library):
    for rank in ranks:
        for run in [rank[library]["unbroken"], *rank[library]["legs"]]:
            assert (run["error"], run["warnings"]) == (None, [])
    assert_same(global_batches([rank[library]["unbroken"] for rank in ranks]), stream(4 * len(ranks))[:16])


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_recipe_resumes_at_its_checkpoint_and_ends_with_the_unbroken_weights(ranks, library):
    wanted = stream(4 * len(ranks))
    legs = zip(*(rank[library]["legs"] for rank in ranks), strict=True)
    for runs, (start, stop) in zip(legs, [(0, 11), (8, 9), (8, 16)], strict=True):
        assert_same(global_batches(runs), wanted[start:stop])
        drawn = global_batches(runs, "drawn")  # nothing is replayed to reach the place
        assert_same(drawn, wanted[start : min(stop + 1, 16)])
    for rank in ranks:
        first, _, last = rank[library]["legs"]
        assert_same(last["weights"], ranks[0][library]["unbroken"]["weights"])
        assert not last["weights"]["lm_head.weight"].equal(first["weights"]["lm_head.weight"])


@pytest.mark.parametrize(("library", "prefix"), [("trainer", "eval"), ("lightning", "val")])
def test_a_recipe_logs_each_sources_loss_over_the_whole_validation_split(ranks, library, prefix):
    model = llama()
    model.load_state_dict(ranks[0][library]["unbroken"]["weights"])
    wanted = plain_losses(model, nbkit.MIXTURES["stable"], prefix)
    for rank in ranks:
        logged = rank[library]["unbroken"]["logged"]
        assert {name: logged[name] for name in wanted} == pytest.approx(wanted, abs=1e-4)


def test_a_trainer_resumes_with_a_larger_batch_only_when_that_is_allowed(ranks):
    for rank in ranks:
        refused, allowed = rank["changed"]["refused"], rank["changed"]["allowed"]
        assert "B * world_size was" in refused["error"] and not refused["seen"]
        assert allowed["error"] is None and len(allowed["warnings"]) == 1
    rows = torch.cat(global_batches([rank["changed"]["allowed"] for rank in ranks]))
    assert_same(rows, torch.cat(stream(4 * len(ranks))[16:22]))


SHARDED_TWICE = ("error", "fetches ahead"), ("error", "only 1 batch in 2")
WRONG_WAYS = {  # what is said on one rank, and on two
    "lightning, no length": [("error", "would skip a batch")] * 2,
    "lightning, limited": [None, None],
    "lightning, validation": [None, None],
    "lightning, DataLoader": [("error", "start the stream again")] * 2,
    "lightning, made early": [None, ("error", "all 2 ranks would draw the same batches")],
    "prepare, loader": [None, None],
    "prepare, DataLoader": SHARDED_TWICE,
    "prepare, spawned workers": SHARDED_TWICE,
    "prepare, no dispatch": SHARDED_TWICE,
    "train_dataset": SHARDED_TWICE,
    "train_dataset, collator": SHARDED_TWICE,
    "feed, tuples": [("error", 'output="transformers"')] * 2,
    "feed, three epochs": [("error", "up to batch 12, but the stream ends at steps=4")] * 2,
    "feed, tensor parallel": [None, ("error", "rank=args.process_index // 2 and world_size=1")],
    "feed, data-parallel rank": [None, None],
    "feed, foreign checkpoint": [("error", "saved without feed_trainer")] * 2,
}


@pytest.mark.parametrize("way", WRONG_WAYS)
def test_another_way_is_right_or_loud(ranks, way):
    wanted = WRONG_WAYS[way][len(ranks) - 1]
    for rank in ranks:
        said = rank["wrong"][way]
        if wanted is None:
            assert said == {"warnings": [], "error": None}
        else:
            kind, words = wanted
            assert str(said[kind]).count(words) == 1, said
