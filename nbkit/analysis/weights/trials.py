"""Tiny transformers trained on sampled mixtures: the runs that a mixing law is fitted to."""

from collections.abc import Iterable
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.nn import functional

from nbkit.analysis.tokens.stats import sample_runs
from nbkit.analysis.weights.budget import check_budget
from nbkit.analysis.weights.runs import read_weights
from nbkit.core.errors import DataError, Progress, check_int, some
from nbkit.core.files import StrPath
from nbkit.formats.tables import TableLike
from nbkit.mixture.batch import TokenBatch
from nbkit.mixture.corpus import Corpus
from nbkit.mixture.loader import MixtureLoader
from nbkit.runtime.device import Device, resolve_device
from nbkit.runtime.trainer import IGNORED

_COMMON_TOKENS, _RARE_CLASSES = 1024, 256
_HEAD_WIDTH = 16
_LEARNING_RATE = 1e-2


class TinyTransformer(nn.Module):
    """A small causal language model, for trials on a CPU.

    It knows `vocab_size` token ids and reads up to `T` tokens at once. It has `layers` blocks of attention
    and MLP, each `width` wide. The width must be a multiple of 16, the width of a head.

        logits = TinyTransformer(vocab_size=4096, T=64)(batch.inp)
    """

    def __init__(self, vocab_size: int, T: int, width: int = 64, layers: int = 1) -> None:
        super().__init__()
        if check_int("width", width) % _HEAD_WIDTH:
            raise ValueError(f"width must be a multiple of {_HEAD_WIDTH}, not {width}")
        self._tokens, self._places = nn.Embedding(vocab_size, width), nn.Embedding(T, width)
        self._blocks = nn.Sequential(*(_Block(width) for _ in range(check_int("layers", layers))))
        self._head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocab_size))
        for embedding in (self._tokens, self._places):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """Token `ids` [B, T] to the logits of each next token [B, T, vocab_size]."""
        embedded = self._tokens(ids) + self._places.weight[: ids.shape[1]]
        return self._head(self._blocks(embedded))


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.project(x).unflatten(-1, (3, -1, _HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(heads.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def sample_mixtures(sources: Iterable[str], n: int, seed: int = 0) -> pd.DataFrame:
    """`n` rows of weights from Dirichlet distributions, some lopsided and some nearly even.

    `sources` names the columns. The same `seed` gives the same rows.

        weights = sample_mixtures(["web", "code", "math"], 12)
    """
    names, rng = list(sources), np.random.default_rng(seed)
    concentrations = np.geomspace(0.5, 3, check_int("n", n))
    rows = [rng.dirichlet(np.full(len(names), concentration)) for concentration in concentrations]
    return pd.DataFrame(rows, columns=names)


def run_trials(
    weights: TableLike,
    tokens: int | str,
    data_dir: StrPath | None = None,
    *,
    T: int = 64,
    B: int = 8,
    width: int = 64,
    layers: int = 1,
    seed: int = 0,
    device: Device = "auto",
    **data: Any,
) -> pd.DataFrame:
    """Train a `TinyTransformer` on each row of weights. Returns its validation loss on each source.

    `weights` is a DataFrame or a CSV file with a row a run and a column a source. Each model trains for
    `tokens`, such as "500K", on the shards in `data_dir`, in batches of `B` rows of `T` tokens. `width` and
    `layers` are the model's size. `device` is where it trains, and "auto" picks an accelerator if there is
    one. `data` is `eos_id`, `dtype` or `delimiter`, as `Corpus` takes them.

    `seed` sets the order of the data and the first parameters, which every model shares, so that only the
    mixture differs. To stay quick with any vocabulary, all but the commonest tokens share a few classes,
    so losses compare only between runs over the same sources.

        law = fit_law(weights, run_trials(weights, "1M", "data"))
    """
    mixtures, device = read_weights(weights), resolve_device(device)
    names = list(mixtures.columns)
    steps = max(1, check_budget(tokens) // (T * B))
    classes = _token_classes(Corpus(data_dir, **data, sources=names), names).to(device)
    with MixtureLoader("val", dict.fromkeys(names, 1), T, 32, data_dir=data_dir, stream=False, **data) as val:
        held_out = val.fixed_batches(max(1, 256 // T))
    if missing := [name for name in names if name not in held_out]:
        raise DataError(f"There is no validation data for {some(missing)}. Add some, or leave them out.")
    settings = {"seed": seed, "data_dir": data_dir, "stream": False, "sampling": "exact", **data}
    rows = []
    for mixture in Progress("training", "run", iterable=mixtures.to_dict("records")):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            model = TinyTransformer(int(classes.max()) + 1, T, width, layers).to(device)
        with MixtureLoader("train", mixture, T, B, rank=0, world_size=1, device=device, **settings) as loader:
            _train(model, classes, loader, steps)
        with torch.no_grad():
            rows.append(
                [fmean(_loss(model, classes, each).item() for each in held_out[name]) for name in names]
            )
    return pd.DataFrame(rows, mixtures.index, names)


def _loss(model: nn.Module, classes: torch.Tensor, batch: TokenBatch) -> torch.Tensor:
    inp, tgt = (classes[ids.to(classes.device) % len(classes)] for ids in batch[:2])
    tgt = tgt.masked_fill(~batch.loss_mask.to(tgt.device), IGNORED)
    return functional.cross_entropy(model(inp).flatten(0, 1), tgt.flatten())


def _train(model: nn.Module, classes: torch.Tensor, loader: MixtureLoader, steps: int) -> None:
    optimiser = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    for step in range(steps):
        done = (step + 0.5) / steps
        optimiser.param_groups[0]["lr"] = _LEARNING_RATE * min(10 * done, 1, 2 * (1 - done))
        optimiser.zero_grad()
        _loss(model, classes, loader.next()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # or one spike outweighs the mixture
        optimiser.step()


def _token_classes(corpus: Corpus, names: list[str]) -> torch.Tensor:
    """A class for each token id. Every source has an equal say in which tokens are common."""
    samples = [np.concatenate(sample_runs(corpus, name, 200_000)).astype(np.int64) for name in names]
    largest_id = max(int(sample.max()) for sample in samples)
    # An id past the limit wraps around, so that a broken one cannot ask for gigabytes.
    size = min(max(corpus.vocab_size or 0, largest_id + 1), 1 << 20)
    frequency = sum(np.bincount(sample % size, minlength=size) / len(sample) for sample in samples)
    ranks = np.argsort(np.argsort(-frequency, kind="stable"))
    return torch.from_numpy(np.where(ranks < _COMMON_TOKENS, ranks, _COMMON_TOKENS + ranks % _RARE_CLASSES))
