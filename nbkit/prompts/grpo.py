"""Feeding TRL's GRPOTrainer from a PromptLoader.

The trainer generates for one batch of prompts, each `num_generations` times, and then trains on those
rollouts for `steps_per_generation × num_iterations` micro-steps. It asks for the batch again at each of them.
Here a generation is one global batch of the loader. Every rank works all of it out and takes its own rows,
since a prompt's group may span ranks.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from nbkit.core.errors import DataError
from nbkit.core.files import writing
from nbkit.formats.records import Record
from nbkit.prompts.dataset import RLJSONLDataset
from nbkit.prompts.render import Prompt, read_prompt
from nbkit.prompts.save import MIXED, clear_of, with_answer
from nbkit.runtime.device import map_tensors
from nbkit.runtime.loader import group_size
from nbkit.runtime.trainer import save_state, saved_state

if TYPE_CHECKING:
    from nbkit.prompts.loader import PromptLoader

_IDS = "prompt_ids"
# TRL keeps a field of one of these names from reward functions, or has a use of its own for it.
_RESERVED = ("prompt", "prompts", "completion", "completions", "completion_ids", "index", _IDS)
_HOOKS = ("_generate_and_score_completions", "_tokenize_prompts", "_buffered_inputs", "_step")


def feed_grpo(loader: "PromptLoader", trainer: Any, eval_loader: "PromptLoader | None") -> None:
    from transformers import TrainerCallback

    if not hasattr(trainer, "num_generations") or not isinstance(eval_loader, type(loader) | None):
        raise ValueError("A PromptLoader feeds TRL's GRPOTrainer, and its eval_loader is a PromptLoader too.")
    if not all(hasattr(trainer, name) for name in _HOOKS):
        raise ValueError(
            "This version of TRL does not generate as 1.21 does, which feed_trainer relies on. Install that, "
            "or give the trainer a file from dataset.save."
        )
    feed = _Feed(trainer, loader)

    class KeepPlace(TrainerCallback):
        def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
            feed.begin(state)

    trainer.add_callback(KeepPlace())
    trainer.get_train_dataloader = feed.dataloader
    _before(trainer, "_save_checkpoint", feed.save_place)
    # Each rank calls these two with the checkpoint's folder.
    _before(trainer, "_save_rng_state", feed.save_rollouts)
    _before(trainer, "_load_rng_state", feed.load_rollouts)
    _generate_from_our_ids(trainer)
    if eval_loader is not None:
        trainer.eval_dataset = _Examples(trainer, eval_loader.dataset)


class _Examples:
    """A dataset's prompts as TRL's rows. All have the same keys, as it takes them from a batch's first."""

    def __init__(self, trainer: Any, dataset: RLJSONLDataset) -> None:
        self._dataset, self._blank, are_chats = dataset, dict[str, None](), set()
        renderer = dataset._renderer
        for row in dataset._rows.each("Listing the prompts' fields"):
            prompt = read_prompt(row, renderer.field, renderer.lenient, renderer.prefill)
            self._blank |= dict.fromkeys(_fields(prompt))
            are_chats.add(renderer.as_chat or not isinstance(prompt.content, str))
            if len(are_chats) > 1:
                raise DataError(MIXED, place=row.place)
        _check_tokens_agree(trainer, dataset)
        if True in are_chats:
            _stop_at_end_of_turn(trainer, dataset)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Record:
        prompt = self._dataset._prompts([index])[index]
        content = self._dataset._renderer.for_trainer(prompt, self._dataset._side)
        ours = {"prompt": getattr(content, "messages", content), "index": index, _IDS: prompt.ids.tolist()}
        return self._blank | _fields(prompt) | ours


def _fields(prompt: Prompt) -> Record:
    fields = with_answer(prompt.record, prompt)
    if ("prompt",) in prompt.used:
        del fields["prompt"]
    return clear_of(fields, _RESERVED)


class _Feed:
    """This rank's rows at each micro-step, and what a checkpoint needs to go on from any of them."""

    def __init__(self, trainer: Any, loader: "PromptLoader") -> None:
        args = trainer.args
        self._trainer, self._loader = trainer, loader
        together = trainer.get_tp_size() * trainer.get_cp_size()  # these neighbours work on the same rows
        size = args.per_device_train_batch_size * args.steps_per_generation
        rank, ranks = args.process_index // together, args.world_size // together
        self._own = slice(rank * size, (rank + 1) * size)
        _check_sizes(loader, trainer.num_generations, size, ranks)
        self._examples = _Examples(trainer, loader.dataset)
        self._repeats = args.steps_per_generation * trainer.num_iterations
        # Whole optimiser steps, so that a step's number always says which micro-step it begins at.
        accumulation = args.gradient_accumulation_steps
        self._epoch: Any = range(math.ceil(len(loader) * self._repeats / accumulation) * accumulation)
        self._micro_step, self._prompts, self._rows = 0, list[int](), list[Record]()

    def begin(self, state: Any) -> None:
        trainer = self._trainer
        self._micro_step = trainer._step = state.global_step * trainer.args.gradient_accumulation_steps
        trainer._buffered_inputs, self._rows = None, []
        if state.global_step:
            saved = saved_state(state)
            self._loader.load_state_dict(saved)
            self._prompts = saved["generation"]
        self._included = np.ones(len(self._loader.dataset), bool)  # as every rank knows it

    def dataloader(self) -> DataLoader[Any]:
        """It only counts micro-steps, so the Trainer can skip to one. It leaves torch's own seed alone."""
        return DataLoader(self._epoch, collate_fn=self._next_rows, generator=torch.Generator())

    def _next_rows(self, _: object) -> list[Record]:
        if self._micro_step % self._repeats == 0:
            self._prompts, self._rows = self._draw(), []
        self._micro_step += 1
        if not self._rows:
            indices = np.repeat(self._prompts, self._trainer.num_generations)[self._own]
            self._rows = [self._examples[index] for index in indices.tolist()]
        return self._rows

    def save_place(self, *_: object) -> None:
        self._share_exclusions()
        save_state(self._trainer.state, self._loader.state_dict() | {"generation": self._prompts})

    def save_rollouts(self, folder: str) -> None:
        """TRL does not keep those that it has yet to train on, and would generate others after a resume."""
        if self._micro_step % self._repeats:
            with writing(self._rollouts_in(folder)) as file:
                torch.save(self._trainer._buffered_inputs, file)

    def load_rollouts(self, folder: str) -> None:
        """On another number of ranks there are none, so the trainer generates again for the same prompts."""
        path = self._rollouts_in(folder)
        if path.exists():
            rollouts, device = torch.load(path, "cpu", weights_only=True), self._trainer.args.device
            self._trainer._buffered_inputs = map_tensors(rollouts, lambda tensor: tensor.to(device))

    def _rollouts_in(self, folder: str) -> Path:
        args = self._trainer.args
        return Path(folder, f"nbkit_rollouts_{args.process_index}_of_{args.world_size}.pt")

    def _draw(self) -> list[int]:
        """The loader's next global batch. An epoch's last is filled up, as TRL takes only full ones."""
        self._share_exclusions()
        loader = self._loader
        loader._check_open()
        (epoch, step), sampler = loader._next_step(), loader._stream.sampler
        size = loader._stream.shuffle.global_batch
        [prompts] = sampler.draw(epoch, [(step - sampler.extent(epoch)[0]) * size + np.arange(size)])
        if any(other != prompts.tolist() for other in _from_every_rank(prompts.tolist())):
            raise ValueError("The ranks drew other prompts. Give their loaders the same seed and weights.")
        loader._seek(epoch, step + 1)
        return prompts.tolist()

    def _share_exclusions(self) -> None:
        """A reward function sees only its own rank's rows, so each rank may have excluded other prompts."""
        news = np.flatnonzero(self._included & ~self._loader._included()).tolist()
        self._loader.exclude({index for each in _from_every_rank(news) for index in each})
        self._included = self._loader._included()


def _from_every_rank(value: Any) -> list[Any]:
    values = [value] * group_size()
    if len(values) > 1:
        torch.distributed.all_gather_object(values, value)
    return values


def _check_sizes(loader: "PromptLoader", generations: int, rows: int, ranks: int) -> None:
    """`rows` is how many each of the data-parallel `ranks` generates for at a time."""
    prompts, stream = rows * ranks // generations, loader._stream
    if stream.shuffle.global_batch != prompts or stream.group_size not in (1, generations):
        remedy = f"batch_size={prompts}, rank=0, world_size=1"
        if prompts % ranks == 0 and loader.world_size == ranks:
            remedy = f"batch_size={prompts // ranks}"
        raise ValueError(
            f"The trainer generates {generations} completions for each of {prompts} prompts at a time, "
            f"but the loader's global batch has {stream.shuffle.global_batch} prompts, with "
            f"group_size={stream.group_size}. Make the loader with {remedy}, and leave group_size out."
        )


def _check_tokens_agree(trainer: Any, dataset: RLJSONLDataset) -> None:
    renderer, text = dataset._renderer, dataset._renderer.read(dataset._rows[0]).text
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    if [tokenizer.encode(text, add_special_tokens=False)] != renderer.tokenizer.encode([text]):
        raise ValueError("The dataset's tokenizer gives other ids than the trainer's. Give both the same.")
    options = getattr(trainer, "chat_template_kwargs", {})
    if any(renderer.template.options.get(name) != value for name, value in options.items()):
        raise ValueError(
            "The dataset renders the prompts, so the trainer's chat_template_kwargs would be lost. Give the "
            f"dataset template_options={options} too."
        )


def _stop_at_end_of_turn(trainer: Any, dataset: RLJSONLDataset) -> None:
    """TRL does this only if the rows that it was made with are chats, and those were a placeholder."""
    from trl.chat_template_utils import get_chat_template_end_of_turn_token_id

    template = dataset._renderer.template.options.get("chat_template")
    token = get_chat_template_end_of_turn_token_id(trainer.processing_class, template)
    if token is not None and token not in trainer.eos_token_ids:
        trainer.eos_token_ids.append(token)
        if not trainer.use_vllm:  # which has that very list
            trainer.generation_config.eos_token_id = trainer.eos_token_ids


def _generate_from_our_ids(trainer: Any) -> None:
    """The trainer would render the messages again, without a row's tools, options or prefill.

    With tools or environments of its own it has more to show the model, and so it does render them.
    """
    generate, tokenize = trainer._generate_and_score_completions, trainer._tokenize_prompts

    def generate_and_score(rows: list[Record]) -> Any:
        if _IDS in rows[0] and not (trainer.tools or trainer.environment_factories):
            _, *no_images = tokenize([" "] * len(rows))
            trainer._tokenize_prompts = lambda _: ([list(row[_IDS]) for row in rows], *no_images)
        try:
            return generate([{key: value for key, value in row.items() if key != _IDS} for row in rows])
        finally:
            trainer._tokenize_prompts = tokenize

    trainer._generate_and_score_completions = generate_and_score


def _before(trainer: Any, method: str, action: Callable[..., None]) -> None:
    stock = getattr(trainer, method)

    def both(*arguments: Any, **options: Any) -> Any:
        action(*arguments)
        return stock(*arguments, **options)

    setattr(trainer, method, both)
