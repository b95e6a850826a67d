"""What `feed_trainer` refuses and what it logs. test_trainers.py runs the manual's recipes."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import Trainer, TrainingArguments

import nbkit
from tests.runtime.models import llama, plain_losses, tiny

SOURCES = {"english": 1, "math": 1}
HEADS = {"intermediate_size": 16, "num_key_value_heads": 2, "head_dim": 8}
APART = {"llama": HEADS, "qwen3": HEADS, "mixtral": HEADS, "gpt_neox": {"intermediate_size": 16}}
MIXING = {"opt": {"ffn_dim": 16, "word_embed_proj_dim": 16}, "bloom": {}, "mamba": {}, "falcon": {}}


def loader(split="train", T=32, B=4, **options):
    return nbkit.MixtureLoader(split, SOURCES, T, B, device="cpu", **{"output": "transformers"} | options)


def fed(model, folder, *, bf16=False, compute_metrics=None, **options):
    quiet = {"use_cpu": True, "save_strategy": "no", "disable_tqdm": True}
    args = TrainingArguments(str(folder), max_steps=1, bf16=bf16, **quiet)
    trainer = Trainer(model, args, compute_metrics=compute_metrics)
    nbkit.feed_trainer(trainer, loader(), **options)
    return trainer


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("kind", APART)
def test_a_model_that_keeps_documents_apart_trains(kind, bf16, tmp_path):
    assert fed(tiny(kind, **APART[kind]), tmp_path, bf16=bf16).train().global_step == 1


@torch.no_grad()
def mixes_documents(model):
    """Whether a row's second document gets other logits than it does alone."""
    ids, positions = torch.arange(10, 26)[None], torch.arange(8).repeat(1, 2)
    packed = model.eval()(input_ids=ids, position_ids=positions, use_cache=False).logits[:, 8:]
    alone = model(input_ids=ids[:, 8:], use_cache=False).logits
    return not torch.allclose(packed, alone, atol=1e-5)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("kind", MIXING)
def test_a_model_that_mixes_documents_trains_only_if_that_is_accepted(kind, bf16, tmp_path):
    """Later releases of transformers mend some of these models, which must then be let through."""
    refusal = pytest.raises(ValueError, match=r"documents of a row see one another.*mix_documents=True")
    with refusal if mixes_documents(tiny(kind, **MIXING[kind])) else contextlib.nullcontext():
        fed(tiny(kind, **MIXING[kind]), tmp_path, bf16=bf16).train()
    assert fed(tiny(kind, **MIXING[kind]), tmp_path, bf16=bf16, mix_documents=True).train().global_step == 1


def test_training_again_starts_the_stream_again(tmp_path):
    trainer = fed(llama(), tmp_path)
    for _ in range(2):
        trainer.train()
        assert trainer.get_train_dataloader().step == 1


def test_releases_of_transformers_that_train_wrongly_are_refused(tmp_path, monkeypatch):
    model = llama()
    monkeypatch.setattr("transformers.__version__", "5.9.1")
    with pytest.raises(ValueError, match=r"transformers>=5\.10"):
        fed(model, tmp_path)
    monkeypatch.setattr("transformers.__version__", "4.53.0")
    with pytest.raises(ValueError, match=r"transformers>=4\.53\.1"):
        loader()


def test_each_evaluation_is_a_full_pass_by_source(tmp_path):
    model = llama()
    trainer = fed(model, tmp_path, eval_loader=loader("val", 128, 12))
    wanted = plain_losses(model, SOURCES)
    for _ in range(2):
        logged = trainer.evaluate()
        assert {name: logged[name] for name in wanted} == pytest.approx(wanted, abs=1e-5)
        assert trainer.state.log_history[-1]["eval_math_loss"] == logged["eval_math_loss"]
    own = trainer.evaluate([{"input_ids": [5, 6], "labels": [5, 6]}])
    assert "eval_loss" in own and "eval_math_loss" not in own


def test_the_users_own_metrics_are_logged_too(tmp_path):
    def count(prediction):
        return {"rows": len(prediction.predictions)}

    val = loader("val", 128, 12)
    logged = fed(llama(), tmp_path, eval_loader=val, compute_metrics=count).evaluate()
    assert logged["eval_rows"] == 12 * len(val.eval_batches()) and "eval_english_loss" in logged


@pytest.mark.parametrize("output", ["tuple", "dict", "transformers"])
def test_source_losses_are_a_bigram_models_over_the_tokens_of_each_source(output):
    torch.manual_seed(0)
    bigram, corpus = torch.rand(1024, 1024), nbkit.Corpus(split="val")
    val = loader("val", 128, 12, output=output)
    losses = nbkit.SourceLosses(val.sources)
    for batch in val.eval_batches():
        losses.add(batch, bigram[batch[{"tuple": 0, "dict": "inp", "transformers": "input_ids"}[output]]])
    for source in SOURCES:
        ids = torch.tensor(corpus.read(source, 0, corpus.sizes[source]).tolist())
        wanted = cross_entropy(bigram[ids[:-1]], ids[1:].where(ids[:-1] != corpus.eos_id, -100))
        assert losses.means("val")[f"val_{source}_loss"] == pytest.approx(wanted.item(), abs=1e-5)


JOB = """
import json, sys, torch, nbkit
from transformers import Trainer, TrainingArguments
from tests.runtime.models import llama

every = {"save_strategy": "no", "eval_strategy": "steps", "eval_steps": 2}
args = TrainingArguments("run", max_steps=2, use_cpu=True, **every)
train, val = (
    nbkit.MixtureLoader(split, {"english": 1, "math": 1}, 128, 4 // args.world_size, output="transformers")
    for split in ("train", "val")
)
trainer = Trainer(llama(), args, eval_dataset=val)
nbkit.feed_trainer(trainer, train, eval_loader=val)
trainer.train()
torch.save(trainer.model.state_dict(), f"{args.process_index}.pt")
trainer.state.save_to_json(f"{args.process_index}.json")
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_ranks_under_torchrun_train_and_evaluate_as_one_does(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    alone = {
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*torchrun, "--nproc-per-node=2", "job.py"], cwd=tmp_path, env=os.environ | alone, check=True
    )
    model = llama()
    args = TrainingArguments(str(tmp_path), max_steps=2, use_cpu=True, save_strategy="no")
    trainer = Trainer(model, args)
    nbkit.feed_trainer(trainer, loader(T=128))
    trainer.train()
    wanted = plain_losses(model, SOURCES)
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), model.state_dict(), rtol=0, atol=2e-5)
        logged = json.loads((tmp_path / f"{rank}.json").read_text())["log_history"][0]
        assert {name: logged[name] for name in wanted} == pytest.approx(wanted, abs=1e-4)
