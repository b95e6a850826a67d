"""TRL's real GRPOTrainer, fed by a PromptLoader or a saved file."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from nbkit import PromptLoader, RLJSONLDataset, feed_trainer
from tests.prompts.helpers import CHAT, TOKENIZER, indices, read_jsonl, reference, turn, unpadded

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(autouse=True)
def job(monkeypatch):
    from tests.prompts import grpo_job

    # accelerate empties an accelerator's cache even under use_cpu.
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None, raising=False)
    return grpo_job


@pytest.fixture
def sums(job):
    return RLJSONLDataset(job.SUMS, TOKENIZER, 32)


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({}, 10),
        ({"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}, 10),
        ({"per_device_train_batch_size": 2, "steps_per_generation": 2, "num_iterations": 2}, 40),
    ],
)
def test_rewards_get_the_loaders_batches_with_their_fields_for_whole_epochs(
    job, sums, tmp_path, settings, steps
):
    run = job.prepare(tmp_path, num_train_epochs=2, **settings)
    feed_trainer(run.trainer, PromptLoader(sums, 2, group_size=2, seed=3))
    assert run.trainer.train().global_step == steps
    plain = PromptLoader(sums, 2, group_size=2, seed=3)
    assert run.indices() == indices(plain) + indices(plain)
    for call in run.rewarded:
        assert call["answer"] == [2 * index for index in call["index"]]
        assert call["prompts"] == call["question"] == [f"Double {index}." for index in call["index"]]


def test_the_model_gets_the_loaders_ids_in_training_and_evaluation(job, tmp_path):
    rows = [
        {"messages": [turn("user", "Add."), turn("assistant", "3")], "tools": [{"name": "add"}]},
        {"prompt": [turn("user", "Go."), turn("assistant", "Well,")], "index": "own", "completion": "c"},
        {"messages": [turn("user", "river " * 200)]},
    ]
    dataset = RLJSONLDataset(rows, TOKENIZER, 100, system_prompt="Be brief.")
    held_out = RLJSONLDataset(CHAT, TOKENIZER, 512).select(range(5))
    run = job.prepare(tmp_path, max_steps=2, per_device_eval_batch_size=4)
    feed_trainer(run.trainer, PromptLoader(dataset, 2, shuffle=False), eval_loader=PromptLoader(held_out, 2))
    run.trainer.train()
    assert run.indices() == [[0, 0, 1, 1], [2, 2, 0, 0]]  # the last batch is filled up
    assert run.generated_from == [[unpadded(dataset[index]) for index in batch] for batch in run.indices()]
    first = run.rewarded[0]
    assert (first["answer"], first["original_index"]) == (["3", "3", None, None], [None, None, "own", "own"])
    assert reference().convert_tokens_to_ids("<|im_end|>") in run.trainer.generation_config.eos_token_id

    assert "eval_reward" in run.trainer.evaluate()
    drawn, ids = (
        [each for batch in seen[2:] for each in batch] for seen in (run.indices(), run.generated_from)
    )
    assert sorted(drawn) == sorted([*range(5)] * 2)
    assert ids == [unpadded(held_out[index]) for index in drawn]


@pytest.mark.parametrize(
    ("settings", "step"),
    [
        ({}, 3),
        ({"num_iterations": 2}, 3),  # with rollouts still to train on
        ({"num_iterations": 2, "ignore_data_skip": True}, 3),
        ({"per_device_train_batch_size": 1, "steps_per_generation": 4, "gradient_accumulation_steps": 3}, 7),
    ],
)
def test_exclude_acts_in_mid_run_and_a_checkpoint_resumes_to_the_same_weights(
    job, sums, tmp_path, settings, step
):
    def train(name, checkpoint=None):
        loader = PromptLoader(sums, 2)
        saving = {"max_steps": 9, "save_strategy": "steps", "save_steps": step}
        run = job.prepare(
            tmp_path / name, lambda index: index[0] % 2 and loader.exclude(index[:1]), **saving, **settings
        )
        feed_trainer(run.trainer, loader)
        run.trainer.train(checkpoint)
        return run

    whole, resumed = train("whole"), train("resumed", tmp_path / f"whole/checkpoint-{step}")
    plain, expected = PromptLoader(sums, 2, group_size=2), []
    while len(expected) < len(whole.rewarded):
        for batch in plain:
            expected.append(batch["index"].tolist())
            plain.exclude([index for index in expected[-1][:1] if index % 2])
    assert [
        batch[: len(wanted)] for batch, wanted in zip(whole.indices(), expected, strict=False)
    ] == expected[: len(whole.rewarded)]
    assert 0 < len(resumed.rewarded) < len(whole.rewarded)
    assert resumed.indices() == whole.indices()[-len(resumed.rewarded) :]
    assert torch.equal(resumed.trainer.model.lm_head.weight, whole.trainer.model.lm_head.weight)


def test_a_checkpoint_without_its_rollouts_generates_again_for_the_same_prompts(job, sums, tmp_path):
    runs = [
        job.prepare(tmp_path, max_steps=6, num_iterations=2, save_strategy="steps", save_steps=3)
        for _ in "ab"
    ]
    for run in runs:
        feed_trainer(run.trainer, PromptLoader(sums, 2))
    runs[0].trainer.train()
    next(tmp_path.glob("checkpoint-3/nbkit_rollouts*")).unlink()
    runs[1].trainer.train(tmp_path / "checkpoint-3")
    assert runs[1].indices() == runs[0].indices()[1:]


def test_what_would_train_on_other_prompts_is_refused(job, sums, tmp_path):
    trainer = job.prepare(tmp_path).trainer
    for options in ({"batch_size": 4}, {"batch_size": 2, "group_size": 3}):
        with pytest.raises(ValueError, match="Make the loader with batch_size=2"):
            feed_trainer(trainer, PromptLoader(sums, **options))
    with pytest.raises(ValueError, match="record 2: some prompts are chats"):
        feed_trainer(
            trainer, PromptLoader(RLJSONLDataset([{"text": "a"}, [turn("user", "b")]], TOKENIZER, 32), 2)
        )
    other = reference().train_new_from_iterator(["Double it."], 300)
    with pytest.raises(ValueError, match="other ids than the trainer's"):
        feed_trainer(trainer, PromptLoader(RLJSONLDataset(job.SUMS, other, 32), 2))
    with pytest.raises(ValueError, match="template_options="):
        feed_trainer(job.prepare(tmp_path, chat_template_kwargs={"mood": 1}).trainer, PromptLoader(sums, 2))
    with pytest.raises(ValueError, match="feeds TRL's GRPOTrainer"):
        feed_trainer(object(), PromptLoader(sums, 2))


def test_two_ranks_share_groups_and_exclusions_and_resume(sums, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launch, "--nproc-per-node=2", "-m", "tests.prompts.grpo_job", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-3000:]
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    drawn = [one + other for one, other in zip(first["whole"][0], second["whole"][0], strict=True)]
    plain = PromptLoader(sums, 3, group_size=2)
    for batch, wanted in zip(drawn, plain, strict=False):
        assert batch[: len(wanted["index"])] == wanted["index"].tolist()
        plain.exclude([batch[0], batch[3]])
    assert len(drawn) == 4 and not {drawn[0][0], drawn[0][3]} & {*drawn[1], *drawn[2], *drawn[3]}
    for rank in (first, second):
        assert rank["resumed"] == [rank["whole"][0][2:], rank["whole"][1]]


@pytest.mark.parametrize(("name", "builder"), [("a.jsonl", "json"), ("a.parquet", "parquet")])
def test_the_stock_trainer_takes_two_steps_on_a_saved_file(job, tmp_path, name, builder):
    rows = read_jsonl(CHAT)[:4]
    dataset = RLJSONLDataset(rows, TOKENIZER, 100, overlong="truncate", system_prompt="Be brief.")
    dataset.save(tmp_path / name)
    rows = job.datasets.load_dataset(
        builder, data_files=str(tmp_path / name), split="train", cache_dir=tmp_path
    )
    run = job.prepare(tmp_path / "run", rows=rows, max_steps=2, shuffle_dataset=False)
    before = run.trainer.model.lm_head.weight.clone()
    assert run.trainer.train().global_step == 2
    assert [ids for batch in run.generated_from for ids in batch[::2]] == list(map(unpadded, dataset))
    truths = [truth for call in run.rewarded for truth in call["ground_truth"][::2]]
    assert truths == [dataset.record(index)["ground_truth"] for index in range(4)]
    assert dataset.counts["truncated"]
    assert not torch.equal(before, run.trainer.model.lm_head.weight)
