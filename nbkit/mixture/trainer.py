"""Feeding transformers' Trainer, which would otherwise batch, shard and replay the stream itself."""

from typing import Any

from nbkit.core.errors import DataError
from nbkit.mixture.loader import MixtureLoader

_STATE_KEY = "nbkit"


def feed_trainer(trainer: Any, loader: MixtureLoader, *, allow_changes: bool = False) -> None:
    """Make a transformers Trainer take the loader's batches as they are, and checkpoint its place.

    Args:
        trainer: A `transformers.Trainer`. Its own batch size, collator and workers are not used.
        loader: A loader with `output="transformers"`, made after the `TrainingArguments`.
        allow_changes: Passed to the loader's `load_state_dict` on a resume.
    """
    from transformers import TrainerCallback

    if loader.output == "tuple":
        raise ValueError('A Trainer takes dicts. Make the loader with output="transformers".')

    class KeepPlace(TrainerCallback):
        def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
            if state.global_step:
                loader.load_state_dict(_saved_place(state), allow_changes=allow_changes)
            _check_length(loader, (state.max_steps - state.global_step) * args.gradient_accumulation_steps)

        def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
            # At every step, since a later callback may yet ask for a checkpoint. This dict is written
            # to trainer_state.json, so the place and the step number are saved together or not at all.
            state.stateful_callbacks[_STATE_KEY] = loader.state_dict()

    trainer.get_train_dataloader = lambda: loader
    trainer.args.ignore_data_skip = True  # or a resume would read its way to the place, and then as far again
    trainer.add_callback(KeepPlace())


def _saved_place(state: Any) -> dict[str, Any]:
    if _STATE_KEY not in state.stateful_callbacks:
        raise DataError(
            "This checkpoint was saved without feed_trainer, so it does not say where the stream stood. "
            "Start a new run from its weights, and seek the loader to the step that you want."
        )
    return state.stateful_callbacks[_STATE_KEY]


def _check_length(loader: MixtureLoader, wanted: int) -> None:
    if loader.steps is not None and loader.step + wanted > loader.steps:
        raise ValueError(
            f"The Trainer plans to read up to batch {loader.step + wanted}, but the stream ends at "
            f"steps={loader.steps} and has no second epoch. Set max_steps, and leave `steps` out."
        )
