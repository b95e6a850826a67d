"""Tiny models of real architectures, and their validation losses worked out the plain way."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import nbkit

SIZES = {"vocab_size": 1024, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def tiny(kind, **options):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES | options))


def llama():
    return tiny("llama", intermediate_size=16)


@torch.no_grad()
def plain_losses(model, sources, prefix="eval"):
    """By the model's own loss, with each source alone in a loader."""
    totals = {}
    for source in sources:
        with nbkit.MixtureLoader("val", {source: 1}, 128, 8, output="transformers", device="cpu") as loader:
            batches = list(loader.eval_batches())
        counts = [int((batch["shift_labels"] != -100).sum()) for batch in batches]
        losses = [model.eval()(**batch, num_items_in_batch=1).loss.item() for batch in batches]
        totals[f"{prefix}_{source}_loss"] = sum(losses), sum(counts)
    totals[f"{prefix}_loss"] = tuple(map(sum, zip(*totals.values(), strict=True)))
    return {name: loss / count for name, (loss, count) in totals.items()}
