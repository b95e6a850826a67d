"""Runs the recipes of docs/training.md, and the wrong ways, in the real libraries on one rank and on two.

Importing the libraries takes longer than all the training, so this imports them once and forks the ranks.
Each rank writes what it saw to `<ranks>/<rank>.pt` in the current folder, for test_trainers.py to judge.
"""

import contextlib
import os
import re
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import lightning as L
import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, Trainer, TrainingArguments

import nbkit
from nbkit.runtime.loader import Loader
from tests.runtime.models import llama

PAGE = (Path(__file__).parents[2] / "docs/training.md").read_text("utf-8")
BLOCKS = re.findall(r"^```py\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)
RECIPES = dict(zip(["trainer", "sft", "lightning", "accelerate"], BLOCKS, strict=True))


class Stop(Exception):
    pass


def loader(**options):
    options = {"T": 32, "B": 4, "output": "transformers", "device": "cpu"} | options
    return nbkit.MixtureLoader("train", "stable", **options)


def barrier():
    if dist.is_initialized():
        dist.barrier()


@contextlib.contextmanager
def complaints():
    """The texts of nbkit's warnings, and of the error if there is one."""
    said = {"warnings": [], "error": None}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            yield said
        except Stop:
            pass
        except Exception as error:
            said["error"] = f"{type(error).__name__}: {error}"
    said["warnings"] += [str(each.message) for each in caught if each.category is nbkit.DataWarning]


def run(recipe, ranks, checkpoint=None, stop_after=None):
    """The batches that the model saw, the steps that the loader gave, and the weights at the end."""
    model, seen, drawn = llama(), [], []
    take = Loader._take

    def see(module, args, batch):
        if not module.training:
            return
        if len(seen) == stop_after:
            raise Stop
        seen.append(batch["input_ids"].clone())

    def draw(*arguments):
        batch = take(*arguments)
        drawn.append(batch["input_ids"].clone())
        return batch

    model.register_forward_pre_hook(see, with_kwargs=True)
    names = {"nbkit": nbkit, "torch": torch, "model": model, "checkpoint": checkpoint, "devices": ranks}
    names["tokenizer"] = AutoTokenizer.from_pretrained(nbkit.SAMPLES / "tok/tokenizer")
    with complaints() as said, mock.patch.object(Loader, "_take", draw):
        exec(recipe, names)
    barrier()
    trainer = names.get("trainer")
    if isinstance(trainer, Trainer):
        logged = {name: value for entry in trainer.state.log_history for name, value in entry.items()}
    else:
        logged = {name: float(value) for name, value in getattr(trainer, "logged_metrics", {}).items()}
    return said | {"seen": seen, "drawn": drawn, "weights": model.state_dict(), "logged": logged}


def newest(name):
    found = max(Path("runs", name).iterdir(), key=lambda path: path.stat().st_mtime_ns, default=None)
    barrier()
    return found and str(found)


def stop_and_resume(name, ranks):
    """Stop in mid-accumulation well past a checkpoint, again just after resuming, and then finish."""
    recipe = RECIPES[name]
    Path("runs", name).mkdir(parents=True, exist_ok=True)
    unbroken = run(recipe.replace("runs/", "unbroken/"), ranks)
    legs = [run(recipe, ranks, newest(name), stop_after) for stop_after in (11, 1, None)]
    return {"unbroken": unbroken, "legs": legs}


def changed_trainer(ranks):
    """Resume a finished run for two more steps, with a larger batch."""
    longer = RECIPES["trainer"].replace("max_steps=8", "max_steps=10").replace("B=4", "B=6")
    allowed = longer.replace("eval_loader=val", "eval_loader=val, allow_changes=True")
    checkpoint = newest("trainer")
    return {"refused": run(longer, ranks, checkpoint), "allowed": run(allowed, ranks, checkpoint)}


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def training_step(self, batch):
        return self.weight.sum()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def wrong_ways(ranks, early):
    def fit(*loaders, **options):
        quiet = {"logger": False, "enable_checkpointing": False, "limit_val_batches": 1}
        L.Trainer(devices=ranks, max_steps=2, **quiet, **options).fit(Module(), *loaders)

    def prepare(given, **options):
        accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(**options))
        next(iter(accelerator.prepare(given)))

    def unbatched(**options):
        return DataLoader(loader(output="dict"), batch_size=None, **options)

    def make_trainer(max_steps=2, **options):
        args = TrainingArguments("wrong", max_steps=max_steps, per_device_train_batch_size=1)
        return Trainer(llama(), args, **options)

    def feed(given, checkpoint=None, **options):
        trainer = make_trainer(**options)
        nbkit.feed_trainer(trainer, given)
        trainer.train(checkpoint)

    def resume_without_a_place():
        rows = [{"input_ids": [1, 2], "labels": [1, 2]}] * 8
        make_trainer(train_dataset=rows).train()
        barrier()
        feed(loader(), "wrong/checkpoint-2", max_steps=4)

    def feed_tensor_parallel(**place):
        with mock.patch.object(Trainer, "get_tp_size", lambda _: ranks):
            nbkit.feed_trainer(make_trainer(), loader(**place))

    # One rank would go on to spawn its worker, which imports everything again.
    spawning = {"num_workers": 1, "multiprocessing_context": "spawn"} if ranks > 1 else {}
    ways = {
        "lightning, no length": lambda: fit(loader()),
        "lightning, limited": lambda: fit(loader(), limit_train_batches=2),
        "lightning, validation": lambda: fit(loader(steps=2), unbatched()),
        "lightning, DataLoader": lambda: fit(DataLoader(loader(steps=4), batch_size=None)),
        "lightning, made early": lambda: fit(early),
        "prepare, loader": lambda: prepare(loader()),
        "prepare, DataLoader": lambda: prepare(unbatched()),
        "prepare, spawned workers": lambda: prepare(unbatched(**spawning)),
        "prepare, no dispatch": lambda: prepare(
            DataLoader(loader(), collate_fn=list), dispatch_batches=False
        ),
        "train_dataset": lambda: make_trainer(train_dataset=loader()).train(),
        "train_dataset, collator": lambda: make_trainer(
            train_dataset=loader(), data_collator=lambda batches: batches[0]
        ).train(),
        "feed, tuples": lambda: feed(loader(output="tuple")),
        "feed, three epochs": lambda: feed(loader(steps=4), max_steps=-1),
        "feed, tensor parallel": feed_tensor_parallel,
        "feed, data-parallel rank": lambda: feed_tensor_parallel(rank=0, world_size=1),
        "feed, foreign checkpoint": resume_without_a_place,
    }
    results = {}
    for name, way in ways.items():
        with complaints() as results[name]:
            way()
        barrier()
    return results


def job(rank, ranks):
    Path(str(ranks)).mkdir(exist_ok=True)
    os.chdir(str(ranks))
    early = loader(steps=4)
    if ranks > 1:
        numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        os.environ.update({name: str(number) for name, number in numbers.items()})
        # The ranks meet through a file, so nothing listens at this address. The libraries only want one set.
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GLOO_SOCKET_IFNAME="lo")
        store = Path("store").resolve().as_uri()
        dist.init_process_group("gloo", store, timedelta(seconds=90), ranks, rank)
    results = {name: stop_and_resume(name, ranks) for name in RECIPES}
    results["changed"] = changed_trainer(ranks)
    results["wrong"] = wrong_ways(ranks, early)
    torch.save(results, f"{rank}.pt")


if __name__ == "__main__":
    for ranks in (1, 2):
        torch.multiprocessing.start_processes(job, (ranks,), ranks, start_method="fork")
