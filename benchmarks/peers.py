"""nbkit beside its peers and beside the limit, on the same data in one run.

pip install -r benchmarks/requirements.txt "$(pip list --format=freeze | grep '^torch==')"
python -m benchmarks.peers [--prompts FILE --field NAME --tokenizer NAME]
"""

import argparse
import gc
import itertools
import json
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

import nbkit
from benchmarks.corpora import WEIGHTS, evict, preload, write_corpus
from benchmarks.measure import Measured, by_turns, in_fresh_process, machine, seconds_per_call
from benchmarks.mixture_peers import PEERS, Ways

B, T = 64, 2048
COLD_BATCHES = (50, 600)  # the start of a run, and most of an epoch


def ours(folder: Path, sampling: str = "random", packing: str = "windows") -> Iterator:
    return nbkit.MixtureLoader(
        "train",
        WEIGHTS,
        T,
        B,
        data_dir=folder,
        stream=False,
        sampling=sampling,
        packing=packing,
        device="cpu",
    )


def write_only() -> Iterator:
    while True:
        block = np.empty((3, B, T), np.int64)
        block.fill(1)
        yield tuple(map(torch.from_numpy, block))


def mixtures(folder: Path) -> None:
    loaders: dict[str, Ways] = {"nbkit": {mode: partial(ours, folder, mode) for mode in ("random", "exact")}}
    loaders["nbkit"]["whole documents"] = partial(ours, folder, "exact", "documents")
    for name, prepare in PEERS.items():
        try:
            loaders[name] = prepare(folder, B, T)
        except ImportError as error:
            print(f"{name} is left out: {error}")
    ways = {f"{name}, {way}": open_ for name, each in loaders.items() for way, open_ in each.items()}
    cold: dict[str, list[float]] = {}
    for name, open_ in ways.items():
        gc.collect()  # an earlier loader's maps would keep its pages cached
        evict(folder)
        batches = open_()
        start = time.perf_counter()
        ends = [time.perf_counter() for _ in itertools.islice(batches, max(COLD_BATCHES))]
        cold[name] = [(ends[count - 1] - start) / count for count in COLD_BATCHES]
        del batches
    preload(folder)
    streams = {name: open_() for name, open_ in ways.items()} | {"writing the tensors alone": write_only()}
    warm = by_turns({name: partial(next, stream) for name, stream in streams.items()}, budget=1)
    spans = " and ".join(map(str, COLD_BATCHES))
    print(f"\nMixture {B}×{T}, million tokens a second (warm cache; the first {spans} batches, cold)")
    for name, seconds in warm.items():
        print(f"  {name:28}", *(f"{B * T / each / 1e6:7.1f}" for each in [seconds, *cold.get(name, [])]))
    slower = max(warm["nbkit, random"], warm["nbkit, exact"])
    print(f"  nbkit's slower sampling makes {warm['writing the tensors alone'] / slower:.0%} of the limit")
    peers = [seconds for name, seconds in warm.items() if name.startswith(tuple(PEERS)[1:])]
    if peers:
        print(f"  nbkit's slower sampling is {min(peers) / slower:.1f} times the fastest peer")
        print(f"  Whole documents are {min(peers) / warm['nbkit, whole documents']:.1f} times it")


def footprint(folder: Path) -> tuple[float, float]:
    ours(folder).close()  # imports
    with Measured() as run:
        start, loader = time.perf_counter(), ours(folder, "exact")
        next(loader)
        first = time.perf_counter() - start
        seconds_per_call(loader.next, 2)
    return first, run.megabytes


def growth(*folders: Path) -> None:
    print("\nAt ten times the data (first batch, ms; a batch, ms; private memory, MB)")
    for folder in folders:
        preload(folder)
    each = by_turns({str(folder): ours(folder, "exact").next for folder in folders})
    for folder in folders:
        preload(folder)
        first, megabytes = in_fresh_process(footprint, folder)
        millions, seconds = sum(nbkit.Corpus(folder).sizes.values()) / 1e6, each[str(folder)]
        print(f"  {millions:4.0f}M tokens {1000 * first:7.1f} {1000 * seconds:7.3f} {megabytes:7.1f}")


def prompts(folder: Path, source: Path, field: str, tokenizer_name: str) -> None:
    """From a file never opened before to its last batch, shuffled and padded to 512."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = [json.loads(line)[field] for line in source.read_bytes().splitlines()]
    padded = {"truncation": True, "max_length": 512, "padding": "max_length"}

    def with_nbkit(path: Path) -> int:
        with nbkit.PromptLoader(
            nbkit.RLJSONLDataset(path, tokenizer, 512), 64, pad_to=512, device="cpu"
        ) as loader:
            return sum(len(batch["input_ids"]) for batch in loader)

    def with_loop(path: Path) -> int:
        rows = [tokenizer(json.loads(line)["text"], **padded) for line in path.read_bytes().splitlines()]
        batches = (rows[start : start + 64] for start in range(0, len(rows), 64))
        return sum(len(torch.tensor([[*row.values()] for row in batch])) for batch in batches)

    def with_datasets(path: Path, on_the_fly: bool) -> int:
        import datasets

        datasets.disable_progress_bars()
        table = datasets.Dataset.from_json(str(path), cache_dir=str(folder / "datasets"))
        if on_the_fly:
            table = table.with_transform(lambda rows: tokenizer(rows["text"], **padded, return_tensors="pt"))
        else:
            table = table.map(lambda rows: tokenizer(rows["text"], **padded), batched=True).with_format(
                "torch"
            )
        return sum(len(batch["input_ids"]) for batch in table.shuffle(seed=0).iter(64))

    bare = type(tokenizer.backend_tokenizer).from_str(tokenizer.backend_tokenizer.to_str())
    sides = {
        "nbkit": with_nbkit,
        "plain loop": with_loop,
        "the tokenizer alone": lambda _: len(bare.encode_batch_fast(texts)),
    }
    sides |= {
        f"datasets, {way}": partial(with_datasets, on_the_fly=way != "map") for way in ("map", "transform")
    }
    times: dict[str, list[float]] = {name: [] for name in sides}
    for turn, name in itertools.product(range(6), sides):
        path = folder / f"{turn} {name}.jsonl"
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts[turn:] + texts[:turn]))
        try:
            start = time.perf_counter()
            assert sides[name](path) == len(texts)
            times[name].append(time.perf_counter() - start)
        except ImportError as error:
            if turn == 0:
                print(f"{name} is left out: {error}")
    seconds = {name: statistics.median(each[1:]) for name, each in times.items() if each}
    print(f"\n{len(texts):,} prompts, cold file to last batch (thousands a second; nbkit's multiple of that)")
    for name, each in seconds.items():
        print(f"  {name:28} {len(texts) / each / 1e3:7.1f} {each / seconds['nbkit']:7.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, default=nbkit.SAMPLES / "prompts/plain.jsonl")
    parser.add_argument("--field", default="text")
    parser.add_argument("--tokenizer", default=str(nbkit.SAMPLES / "tok/tokenizer"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(machine())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["NBKIT_CACHE"] = str(folder / "cache")
        mixtures(write_corpus(folder / "small"))
        growth(folder / "small", write_corpus(folder / "large", tokens=20_000_000))
        prompts(folder, args.prompts, args.field, args.tokenizer)


if __name__ == "__main__":
    main()
