"""A tiny model under TRL's real GRPOTrainer. As a program, it is one rank of a job."""

import json
import sys
from pathlib import Path
from typing import NamedTuple

import datasets
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import GRPOConfig, GRPOTrainer

import nbkit
from tests.prompts.helpers import TOKENIZER

SUMS = [{"question": f"Double {n}.", "answer": 2 * n} for n in range(10)]


class Run(NamedTuple):
    trainer: GRPOTrainer
    rewarded: list  # the reward function's arguments, for each generation
    generated_from: list  # the ids that the model was given

    def indices(self):
        return [call["index"] for call in self.rewarded]


def prepare(folder, on_reward=lambda index: None, rows=None, **settings):
    """A trainer that is yet to be fed, unless it has `rows`."""
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    generate, rewarded, generated_from = model.generate, [], []

    def watched(**inputs):
        pairs = zip(inputs["input_ids"], inputs["attention_mask"], strict=True)
        generated_from.append([ids[mask == 1].tolist() for ids, mask in pairs])
        return generate(**inputs)

    def reward(completion_ids, **fields):
        rewarded.append(fields)
        on_reward(fields["index"])
        return [float(ids[0] % 7) for ids in completion_ids]

    model.generate = watched
    quiet = {"report_to": "none", "disable_tqdm": True, "logging_strategy": "no", "save_strategy": "no"}
    small = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 3}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "learning_rate": 0.01}
    config = GRPOConfig(folder, **quiet | small | plain | settings)
    rows = rows or datasets.Dataset.from_dict({"prompt": [""]})
    trainer = GRPOTrainer(model, reward, config, train_dataset=rows, processing_class=tokenizer)
    return Run(trainer, rewarded, generated_from)


def main(folder):
    """Three prompts at a time over two ranks, so that a group spans them. Each excludes one of its own."""
    torch.accelerator.empty_cache = lambda: None  # accelerate empties an accelerator's even under use_cpu
    # On several CPU ranks, transformers loads its optimiser to "cpu:0", which torch does not know.
    torch.serialization.register_package(
        0, lambda _: None, lambda stored, at: stored if at == "cpu:0" else None
    )
    dataset, seen = nbkit.RLJSONLDataset(SUMS, TOKENIZER, 32), {}
    for name, checkpoint in {"whole": None, "resumed": folder / "whole/checkpoint-3"}.items():
        loader = nbkit.PromptLoader(dataset, 3, rank=0, world_size=1)

        def exclude(index, loader=loader):
            loader.exclude(index[:1])

        settings = {"max_steps": 8, "num_iterations": 2, "save_strategy": "steps", "save_steps": 3}
        run = prepare(folder / name, exclude, per_device_train_batch_size=3, **settings)
        nbkit.feed_trainer(run.trainer, loader)
        run.trainer.train(checkpoint)
        seen[name] = run.indices(), run.trainer.model.lm_head.weight.sum().item()
        run.trainer.accelerator.wait_for_everyone()
    (folder / f"{run.trainer.args.process_index}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
