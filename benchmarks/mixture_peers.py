"""Other mixture loaders, each set up as its own documentation advises, on the same tokens as nbkit.

A peer need only deliver windows of tokens. nbkit also makes separate inputs, targets and document ids.
Each function converts the corpus to the peer's format, and returns its ways of reading it.
"""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils.data import DataLoader

from benchmarks.corpora import VOCAB_SIZE, WEIGHTS

Ways = dict[str, Callable[[], Iterator]]
WORKERS = (0, 2)


def shards_of(folder: Path, source: str) -> list[np.ndarray]:
    return [np.memmap(path, np.uint16, "r") for path in sorted(folder.glob(f"tok/train/{source}/*.bin"))]


def documents_of(folder: Path, source: str) -> Iterator[np.ndarray]:
    for shard in shards_of(folder, source):
        yield from np.split(np.array(shard), np.flatnonzero(shard == 0)[:-1] + 1)


def plain_loop(folder: Path, B: int, T: int) -> Ways:
    def batches() -> Iterator:
        rng, sources = np.random.default_rng(0), [shards_of(folder, source) for source in WEIGHTS]
        while True:
            rows = []
            for source in rng.choice(len(sources), B, p=list(WEIGHTS.values())):
                shard = sources[source][rng.integers(len(sources[source]))]
                start = rng.integers(shard.size - T)
                rows.append(shard[start : start + T + 1])
            windows = torch.from_numpy(np.stack(rows).astype(np.int64))
            inp, tgt = windows[:, :-1].contiguous(), windows[:, 1:].contiguous()
            yield inp, tgt, (inp == 0).cumsum(1) - (inp == 0).long()

    return {"a row at a time": batches}


class Windows:
    """A random-access source, as Grain takes."""

    def __init__(self, shard: np.ndarray, T: int) -> None:
        self.tokens, self.T = np.asarray(shard), T

    def __len__(self) -> int:
        return (self.tokens.size - 1) // self.T

    def __getitem__(self, index: int) -> np.ndarray:
        return self.tokens[index * self.T : (index + 1) * self.T + 1]


def grain(folder: Path, B: int, T: int) -> Ways:
    import grain

    def batches(threads: int) -> Iterator:
        sources = [
            grain.MapDataset.concatenate([grain.MapDataset.source(Windows(shard, T)) for shard in shards])
            for shards in (shards_of(folder, source) for source in WEIGHTS)
        ]
        mixed = grain.MapDataset.mix(
            [each.shuffle(seed=0).repeat() for each in sources], list(WEIGHTS.values())
        )
        options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
        return iter(
            mixed.batch(B).map(lambda rows: torch.from_numpy(rows.astype(np.int64))).to_iter_dataset(options)
        )

    return {f"{threads} threads": partial(batches, threads) for threads in WORKERS}


def _as_tensors(source: str, folder: Path) -> Iterator[torch.Tensor]:
    # Whole shards: LitData packs items end to end, so documents would give the same chunks.
    yield from (torch.from_numpy(np.array(shard).astype(np.int16)) for shard in shards_of(folder, source))


def litdata(folder: Path, B: int, T: int) -> Ways:
    from litdata import CombinedStreamingDataset, StreamingDataLoader, StreamingDataset, TokensLoader
    from litdata.streaming import Cache

    for source in WEIGHTS:
        cache = Cache(str(folder / "litdata" / source), chunk_size=(T + 1) * 2048, item_loader=TokensLoader())
        for index, tokens in enumerate(_as_tensors(source, folder)):
            cache[index] = tokens
        cache.done()
        cache.merge()

    def batches(workers: int) -> Iterator:
        sources = [
            StreamingDataset(str(folder / "litdata" / source), item_loader=TokensLoader(T + 1), shuffle=True)
            for source in WEIGHTS
        ]
        mixed = CombinedStreamingDataset(sources, weights=list(WEIGHTS.values()), iterate_over_all=False)
        loader = StreamingDataLoader(mixed, batch_size=B, num_workers=workers, drop_last=True)
        while True:
            yield from (rows.long() for rows in loader)

    return {f"{workers} workers": partial(batches, workers) for workers in WORKERS}


def megatron(folder: Path, B: int, T: int) -> Ways:
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    (folder / "megatron").mkdir()
    prefixes = [str(folder / "megatron" / source) for source in WEIGHTS]
    for source, prefix in zip(WEIGHTS, prefixes, strict=True):
        builder = IndexedDatasetBuilder(f"{prefix}.bin", np.uint16)
        for document in documents_of(folder, source):
            builder.add_document(document, [document.size])
        builder.finalize(f"{prefix}.idx")

    def batches(workers: int) -> Iterator:
        config = GPTDatasetConfig(
            random_seed=0,
            sequence_length=T,
            blend=(prefixes, list(WEIGHTS.values())),
            split="1,0,0",
            path_to_cache=str(folder / "megatron/cache"),
            tokenizer=SimpleNamespace(vocab_size=VOCAB_SIZE, eod=0, unique_identifiers={"class": "none"}),
            reset_position_ids=False,
            reset_attention_mask=False,
            eod_mask_loss=False,
            create_attention_mask=False,  # a T × T mask a row, which fused attention does not need
        )
        builder = BlendedMegatronDatasetBuilder(GPTDataset, [1_000_000, 0, 0], lambda: True, config)
        return iter(DataLoader(builder.build()[0], B, num_workers=workers))

    return {f"{workers} workers": partial(batches, workers) for workers in WORKERS}


PEERS = {"plain loop": plain_loop, "Grain": grain, "LitData": litdata, "Megatron-Core": megatron}
