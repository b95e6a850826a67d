"""How the loaders feed whichever accelerator is there, or else the CPU.

python -m benchmarks.card [--device cuda:1] [--quick]
"""

import argparse
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.utils.data import DataLoader

import nbkit
from benchmarks.corpora import VOCAB_SIZE, WEIGHTS, preload, write_corpus
from benchmarks.measure import machine
from nbkit.runtime.device import CPU, map_tensors, resolve_device, synchronize

B, T = 64, 2048
WORKERS = 2
QUEUED = 16  # more than any route keeps ready, which would flatter it

MakeLoader = Callable[..., Any]  # takes `device` and `prefetch`
Routes = dict[str, Iterator[Any]]


class Effort(NamedTuple):
    rounds: int
    seconds: float  # for one route in one round
    steps: int  # of the transformer, likewise


def tokens(folder: Path, B: int = B, T: int = T, **options: Any) -> nbkit.MixtureLoader:
    return nbkit.MixtureLoader("train", WEIGHTS, T, B, data_dir=folder, sampling="exact", **options)


def puzzles(**options: Any) -> nbkit.PuzzleDataset:
    tasks = nbkit.SAMPLES / "puzzles"
    return nbkit.PuzzleDataset(tasks, global_batch_size=B, epochs_per_iter=10_000, augment=1000, **options)


def prompts(**options: Any) -> nbkit.PromptLoader:
    rows = nbkit.RLJSONLDataset(nbkit.SAMPLES / "prompts/plain.jsonl", nbkit.SAMPLES / "tok/tokenizer", 512)
    return nbkit.PromptLoader(rows, batch_size=8, group_size=8, **options)


def endless(loader: Any) -> Iterator[Any]:
    return itertools.chain.from_iterable(itertools.repeat(loader))


def routes(make: MakeLoader, device: torch.device) -> Routes:
    """Three ways for the same tensors to reach the device."""
    pins = device.type in ("cuda", "xpu")

    def send(batch: Any, copy: bool = False) -> Any:
        return map_tensors(batch, lambda tensor: tensor.to(device, non_blocking=pins, copy=copy))

    # Spawned, since a fork would copy the threads and the device's context of the other routes.
    workers = {"num_workers": WORKERS, "persistent_workers": True, "multiprocessing_context": "spawn"}
    usual = DataLoader(make(device=CPU, prefetch=0), batch_size=None, pin_memory=pins, **workers)
    ready = next(iter(make(device=CPU, prefetch=0)))
    ready = map_tensors(ready, lambda tensor: tensor.pin_memory() if pins else tensor)
    return {
        "nbkit": endless(make(device=device, prefetch=4)),
        f"DataLoader, {WORKERS} workers": map(send, endless(usual)),
        "bare copy of a full batch": map(partial(send, copy=True), itertools.repeat(ready)),
    }


def delivery(title: str, ways: Routes, size: float, device: torch.device, effort: Effort) -> None:
    """Batches are taken as fast as they come, and the clock stops when the last is on the device."""

    def speed(batches: Iterator[Any]) -> float:
        for _ in range(QUEUED):
            next(batches)
        synchronize(device)
        start, count = time.perf_counter(), 0
        while time.perf_counter() - start < effort.seconds:
            next(batches)
            count += 1
        synchronize(device)
        return count * size / (time.perf_counter() - start)

    rounds = [{name: speed(batches) for name, batches in ways.items()} for _ in range(effort.rounds)]
    speeds = {name: statistics.median(each[name] for each in rounds) for name in ways}
    print(f"\n{title}")
    for name, each in speeds.items():
        print(f"  {name:28} {each:10,.0f}   nbkit is {speeds['nbkit'] / each:.2f} times this")


def make_step(device: torch.device, T: int) -> Callable[[nbkit.TokenBatch], None]:
    """One step of AdamW on a transformer. Like a good training loop, it never waits for the device."""
    width, layers = (32, 1) if device == CPU else (512, 6)
    model = nbkit.TinyTransformer(VOCAB_SIZE, T, width, layers).to(device)
    optimiser = torch.optim.AdamW(model.parameters())

    def step(batch: nbkit.TokenBatch) -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type in ("cuda", "xpu")):
            loss = functional.cross_entropy(model(batch.inp).flatten(0, 1), batch.tgt.flatten())
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    return step


def training(folder: Path, device: torch.device, effort: Effort) -> None:
    """Stall is the share of the loop that is lost, against the same loop on a batch that is there already."""
    rows, length = (2, 64) if device == CPU else (8, 1024)
    step = make_step(device, length)
    ways = routes(partial(tokens, folder, rows, length), device)
    cached = itertools.repeat(next(ways["nbkit"]))
    holds: dict[Iterator[Any], list[float]] = {batches: [] for batches in (cached, *ways.values())}

    def loop(batches: Iterator[Any]) -> float:
        step(next(batches))
        synchronize(device)
        start = time.perf_counter()
        for _ in range(effort.steps):
            asked = time.perf_counter()
            batch = next(batches)
            holds[batches].append(1e3 * (time.perf_counter() - asked))
            step(batch)
        synchronize(device)
        return (time.perf_counter() - start) / effort.steps

    rounds = [{batches: loop(batches) for batches in holds} for _ in range(effort.rounds)]
    ideal = statistics.median(each[cached] for each in rounds)
    print(f"\nA transformer's step on {rows}×{length} tokens, which takes {1e3 * ideal:.1f} ms")
    for name, batches in ways.items():
        stalls = [1 - each[cached] / each[batches] for each in rounds]
        print(
            f"  {name:28} stall {statistics.median(stalls):5.1%} ({min(stalls):.1%} to {max(stalls):.1%});"
            f" next() holds the thread {statistics.median(holds[batches]):.3f} ms"
            f" (at worst {max(holds[batches]):.3f})"
        )


def synchronisations(folder: Path, device: torch.device) -> None:
    """Queue long work, then make a call. If little of the work is left afterwards, the call waited."""
    print("\nCalls that waited for the device, of 10")
    if device == CPU:
        print("  The CPU has no queue of work to wait for.")
        return
    matrix = torch.rand(4096, 4096, device=device)

    def work_left_after(call: Callable[[], object]) -> float:
        for _ in range(20):
            matrix @ matrix
        call()
        returned = time.perf_counter()
        synchronize(device)
        return time.perf_counter() - returned

    loaders = {
        "tokens": partial(tokens, folder),
        "packed tokens, as a dict": partial(tokens, folder, packing="documents", output="dict"),
        "puzzles": puzzles,
        "prompts": prompts,
    }
    calls = {name: endless(make(device=device, prefetch=4)).__next__ for name, make in loaders.items()}
    calls["control: reading a value"] = matrix[0, 0].item
    whole = min(work_left_after(lambda: None) for _ in range(3))
    for name, call in calls.items():
        for _ in range(QUEUED):  # the first calls load kernels and grow the pools of memory
            call()
        waits = sum(work_left_after(call) < whole / 10 for _ in range(10))
        print(f"  {name:28} {waits}")


def name_of(device: torch.device) -> str:
    backend = torch.get_device_module(device)
    return backend.get_device_name(device) if hasattr(backend, "get_device_name") else device.type.upper()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=resolve_device, default="auto")
    parser.add_argument("--quick", action="store_true", help="only show that it runs")
    args = parser.parse_args()
    device, effort = args.device, Effort(1, 0.05, 2) if args.quick else Effort(5, 0.5, 20)
    if device.index is not None:
        torch.accelerator.set_device_index(device.index)
    print(f"{name_of(device)}; torch {torch.__version__}; {machine()}")
    with tempfile.TemporaryDirectory() as name:
        folder = write_corpus(Path(name), shards=1)
        preload(folder)
        title = f"Million tokens a second on the device, in batches of {B}×{T}"
        delivery(title, routes(partial(tokens, folder), device), B * T / 1e6, device, effort)
        title = f"One-hot puzzles a second on the device, in batches of {B}"
        delivery(title, routes(puzzles, device), B, device, effort)
        training(folder, device, effort)
        synchronisations(folder, device)


if __name__ == "__main__":
    main()
