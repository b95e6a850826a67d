"""Feeding transformers' Trainer and TRL's, which would otherwise batch, shard and replay the stream.

Evaluation goes through `SourceLosses`, which serves any other loop too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

from nbkit.core.errors import DataError
from nbkit.runtime.frameworks import check_transformers
from nbkit.runtime.loader import group_size

_STATE_KEY = "nbkit"
IGNORED = -100  # the target that torch's cross entropy passes over


def feed_trainer(
    trainer: Any,
    loader: Any,
    *,
    eval_loader: Any = None,
    allow_changes: bool = False,
    mix_documents: bool = False,
) -> None:
    """Make a trainer take the loader's batches as they are, and keep its place in each checkpoint.

    Args:
        trainer: A `transformers.Trainer`, or TRL's `SFTTrainer` or `GRPOTrainer`. Its own data sets,
            collator and workers are not used.
        loader: A `MixtureLoader` with `output="transformers"`, or for GRPO a `PromptLoader`. Make it after
            the trainer's arguments, which start the process group.
        eval_loader: A second such loader. Each evaluation is a full pass over it, and for a mixture logs
            `eval_loss` and `eval_<source>_loss`.
        allow_changes: Lets a mixture resume under other data or settings, as the loader's own argument does.
        mix_documents: Accepts a model that lets a document see the ones before it in its row. Without it,
            the model is tried once as training begins, and refused if it does.

    Example:
        trainer = Trainer(model, TrainingArguments("run", max_steps=1000))
        nbkit.feed_trainer(trainer, nbkit.MixtureLoader("train", "mixture.yaml", output="transformers"))
        trainer.train()
    """
    if getattr(loader, "KIND", None) == "prompt":
        loader._feed_grpo(trainer, eval_loader)
        return
    from transformers import TrainerCallback

    check_transformers("5.10", "scales the Trainer's loss by the wrong number of targets")
    if hasattr(trainer, "num_generations"):
        raise ValueError(f"{type(trainer).__name__} writes its own answers. Give it a PromptLoader.")
    for each in filter(None, (loader, eval_loader)):
        if getattr(each, "output", None) != "transformers":
            raise ValueError('A Trainer takes a MixtureLoader that was made with output="transformers".')
        check_data_parallel(trainer, each)

    class KeepPlace(TrainerCallback):
        first_step: int | None = None

        def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
            if not mix_documents:
                _check_documents_apart(trainer)
            if state.global_step:
                loader.load_state_dict(saved_state(state), allow_changes=allow_changes or None)
            elif self.first_step is None:
                self.first_step = loader.step
            else:  # the Trainer counts from 0 again, as in a search of hyperparameters
                loader.seek(self.first_step)
            steps_left = state.max_steps - state.global_step
            _check_length(loader, loader.step + steps_left * args.gradient_accumulation_steps)

        def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
            save_state(state, loader.state_dict())  # at every step: a later callback may ask for a checkpoint

    trainer.get_train_dataloader = lambda: loader
    trainer.args.ignore_data_skip = True  # or a resume would read its way to the place, and then as far again
    trainer.add_callback(KeepPlace())
    if eval_loader is not None:
        _evaluate_on(trainer, eval_loader)


class SourceLosses:
    """The mean loss of a target, over all sources and for each, however the targets fall among batches.

    Args:
        sources: The names that a batch's `source` indexes: the loader's `sources`.

    Example:
        losses = nbkit.SourceLosses(val.sources)
        for batch in val.eval_batches():
            losses.add(batch, model(batch.inp))
        losses.means("val")  # {"val_loss": 3.1, "val_code_loss": 2.4, "val_web_loss": 3.3}
    """

    def __init__(self, sources: Sequence[str]) -> None:
        self.sources = list(sources)
        self._totals = np.zeros((len(self.sources), 2))  # the summed loss, and how many targets

    @torch.no_grad()
    def add(self, batch: Any, logits: torch.Tensor) -> None:
        """Count a MixtureLoader's `batch`, of any `output`, given the model's `logits` for it."""
        if not isinstance(batch, dict):
            sources, targets = batch.source, batch.tgt.where(batch.loss_mask, IGNORED)
        elif "shift_labels" in batch:
            sources, targets = batch["source_ids"], batch["shift_labels"]
        else:
            sources, targets = batch["source"], batch["tgt"].where(batch["loss_mask"], IGNORED)
        # A row at a time, since a whole batch's logits may not fit in float32.
        rows = zip(logits, targets.to(logits.device), strict=True)
        sums = torch.stack([cross_entropy(row.float(), wanted, reduction="sum") for row, wanted in rows])
        counts = (targets != IGNORED).sum(dim=1)
        np.add.at(self._totals, sources.tolist(), np.transpose([sums.tolist(), counts.tolist()]))

    def means(self, prefix: str = "eval") -> dict[str, float]:
        """`<prefix>_loss`, and `<prefix>_<source>_loss` for each source that had a target.

        In a process group they are over all ranks, so call it on every one.
        """
        shares = [self._totals] * group_size()
        if len(shares) > 1:
            dist.all_gather_object(shares, self._totals)
        totals = np.sum(shares, axis=0)
        names = [f"{prefix}_loss", *(f"{prefix}_{source}_loss" for source in self.sources)]
        rows = zip(names, [totals.sum(axis=0), *totals], strict=True)
        return {name: float(loss / targets) for name, (loss, targets) in rows if targets}


def save_state(trainer_state: Any, state: dict[str, Any]) -> None:
    """It is written to trainer_state.json, so the place and the step are saved together or not at all."""
    trainer_state.stateful_callbacks[_STATE_KEY] = state


def saved_state(trainer_state: Any) -> dict[str, Any]:
    if _STATE_KEY not in trainer_state.stateful_callbacks:
        raise DataError(
            "This checkpoint was saved without feed_trainer, so it does not say where the stream stood. "
            "Start a new run from its weights."
        )
    return trainer_state.stateful_callbacks[_STATE_KEY]


def check_data_parallel(trainer: Any, loader: Any) -> None:
    """Tensor- and context-parallel ranks work on one batch together. They are neighbours in the mesh."""
    if trainer.get_sp_size() > 1:
        raise ValueError("DeepSpeed's sequence parallelism needs a DataLoader of its own. Set sp_size to 1.")
    together = trainer.get_tp_size() * trainer.get_cp_size()
    rank, ranks = trainer.args.process_index // together, trainer.args.world_size // together
    if together > 1 and (loader.rank, loader.world_size) != (rank, ranks):
        raise ValueError(
            f"{together} tensor- or context-parallel ranks must get the same batch. Make the loader with the "
            f"data-parallel rank=args.process_index // {together} and world_size={ranks}."
        )


def _check_length(loader: Any, end: int) -> None:
    if loader.steps is not None and end > loader.steps:
        raise ValueError(
            f"The Trainer plans to read up to batch {end}, but the stream ends at "
            f"steps={loader.steps} and has no second epoch. Set max_steps, and leave `steps` out."
        )
    loader.check_length(end)


def _check_documents_apart(trainer: Any) -> None:
    """Run two rows of two documents, swap their first documents, and see whether the second ones move.

    A swap gives each expert of a mixture of experts the same tokens as before, so nothing rounds differently.
    """
    model, length = trainer.model_wrapped, 8
    ids = torch.arange(4 * length).view(2, -1) + 3
    positions = torch.arange(length).repeat(2, 2)
    edges = torch.arange(5, dtype=torch.int32) * length
    batch = {"position_ids": positions, "cu_seq_lens_q": edges, "cu_seq_lens_k": edges}
    batch = {name: tensor.to(trainer.args.device) for name, tensor in batch.items()}

    def second_documents(ids: torch.Tensor) -> torch.Tensor:
        sizes = {"max_length_q": length, "max_length_k": length}
        output = model(input_ids=ids.to(trainer.args.device), use_cache=False, **batch, **sizes)
        logits = output["logits"][:, length].float()  # their first token, which sees the most of the others
        return logits - logits.mean(dim=-1, keepdim=True)

    was_training = model.training
    model.eval()  # no dropout
    with torch.no_grad():
        before = second_documents(ids)
        after = second_documents(torch.cat([ids[:, :length].flip(0), ids[:, length:]], dim=1))
    model.train(was_training)
    if (after - before).norm() > 1e-4 * before.norm():
        raise ValueError(
            f"{type(trainer.model).__name__} lets the documents of a row see one another, whatever positions "
            "it is given. Use a model or an attention that keeps them apart, or pass mix_documents=True."
        )


def _evaluate_on(trainer: Any, loader: Any) -> None:
    """The Trainer's own loop still prepares the model and calls back. Only its step and its mean are ours.

    Its mean is of batches' means, which is wrong where batches hold different numbers of targets.
    """
    batches = loader.eval_batches()
    stock_loader, stock_loop = trainer.get_eval_dataloader, trainer.evaluation_loop
    stock_step = trainer.prediction_step

    def choose_loader(given: Any = None) -> Any:
        return batches if given is None or given is batches else stock_loader(given)

    def loop(given: Any, *arguments: Any, metric_key_prefix: str = "eval", **options: Any) -> Any:
        options["metric_key_prefix"] = metric_key_prefix
        if given is not batches:  # the user passed `evaluate` or `predict` a data set
            return stock_loop(given, *arguments, **options)
        losses = SourceLosses(loader.sources)
        trainer.prediction_step = _counting_step(trainer, losses)
        try:
            output = stock_loop(given, *arguments, **options)
        finally:
            trainer.prediction_step = stock_step
        output.metrics.update(losses.means(metric_key_prefix))
        return output

    trainer.eval_dataset = batches
    trainer.get_eval_dataloader, trainer.evaluation_loop = choose_loader, loop


def _counting_step(trainer: Any, losses: SourceLosses) -> Callable[..., tuple[Any, Any, Any]]:
    def step(model: Any, batch: dict[str, Any], loss_only: bool, **options: Any) -> tuple[Any, Any, Any]:
        batch = trainer._prepare_inputs(batch)
        inputs = {name: value for name, value in batch.items() if not name.endswith("labels")}
        with torch.no_grad(), trainer.compute_loss_context_manager():
            logits = model(**inputs)["logits"]
        losses.add(batch, logits)
        return (None, None, None) if loss_only else (None, logits, batch["labels"])

    return step
