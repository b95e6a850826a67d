"""A mixture in other trainers' terms. Each counts something else: files, steps, samples or documents."""

import itertools
import math
import os
import shlex
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import yaml

from nbkit.analysis.tokens.stats import source_stats
from nbkit.core.errors import check_choice, check_int, some, warn
from nbkit.core.quantities import format_count
from nbkit.mixture.corpus import Corpus
from nbkit.mixture.spec import Mixture, MixtureLike, Phase, load_mixture, normalise

TRAINERS = {
    "megatron": "Megatron",
    "levanter": "Levanter",
    "mosaic": "MosaicML Streaming",
    "huggingface": "Hugging Face",
}
_LEVANTER_BLOCKS = (2048, 4096, 8192, 16384, 32768)  # from its default to the last below its limit


def export_mixture(
    mixture: MixtureLike,
    trainer: str,
    corpus: Corpus | None = None,
    *,
    T: int | None = None,
    B: int | None = None,
    seed: int = 0,
) -> str:
    """A mixture as text to paste into another trainer's command or configuration.

    `mixture` is a preset's name, {source: weight}, a mapping with `phases`, or a mixture file. `trainer` is
    "megatron", "levanter", "mosaic" or "huggingface".

    `corpus` is a `Corpus`, which gives Megatron its files and Hugging Face its document lengths. Levanter
    needs the sequence length `T` and the global batch size `B` to turn phases into steps.
    Hugging Face draws with `seed`, and stops after each phase's `tokens`. A phase with a `ramp` is an error.
    """
    check_choice("trainer", trainer, TRAINERS)
    mixture = load_mixture(mixture)
    ramped = [repr(phase.name) for phase in mixture.phases if phase.ramp]
    if ramped:
        raise ValueError(
            f"The export for {TRAINERS[trainer]} cannot carry the ramp of {some(ramped)}. Remove the ramp. "
            "To keep each source's tokens, start its phase half the ramp later."
        )
    mixture = mixture.over(corpus.sizes if corpus else mixture.sources)
    if trainer == "levanter":
        return _levanter(mixture, T, B)
    if trainer == "megatron" and corpus:
        _check_for_megatron(corpus, mixture.sources)
    elif trainer == "megatron":
        warn("With no shards to look at, each source's name stands in for its path prefix.")
    elif trainer == "huggingface" and not corpus:
        warn("With no shards to measure documents in, these probabilities hold only for rows of one length.")
    write: dict[str, Callable[[Phase], Iterator[str]]] = {
        "megatron": partial(_megatron, corpus=corpus),
        "mosaic": _mosaic,
        "huggingface": partial(_huggingface, corpus=corpus, T=T, seed=check_int("seed", seed, least=0)),
    }
    blocks = ["\n".join([*_heading(phase, mixture), *write[trainer](phase)]) for phase in mixture.phases]
    return "\n\n".join(blocks) + "\n"


def _heading(phase: Phase, mixture: Mixture) -> list[str]:
    if len(mixture.phases) == 1:
        return []
    length = f"{format_count(phase.tokens)} tokens" if phase.tokens else "to the end"
    return [f"# Phase {phase.name!r}, {length}: run it as a job of its own."]


def _megatron(phase: Phase, corpus: Corpus | None) -> Iterator[str]:
    """A weight a file, so a source's is split by size."""
    pairs = []
    for name, weight in phase.weights.items():
        files = {name: 1}
        if corpus:
            files = {os.path.splitext(shard.path)[0]: shard.tokens for shard in corpus.shards(name)}
        total = sum(files.values())
        pairs += [f"{weight * size / total:.8g} {shlex.quote(path)}" for path, size in files.items() if size]
    yield " \\\n  ".join(["--data-path", *pairs])


def _check_for_megatron(corpus: Corpus, sources: list[str]) -> None:
    bare = [name for name in sources if any(shard.format != "megatron" for shard in corpus.shards(name))]
    if bare:
        warn(
            f"Megatron needs an .idx beside each .bin, and there is none for {some(bare)}. `nbkit tokenize` "
            "writes one: delete the source's folders in tok/train and tok/val, and tokenise it again."
        )
    masked = [name for name in sources if any(shard.mask_path for shard in corpus.shards(name))]
    if masked:
        warn(f"Megatron does not read loss masks, so it will train on every token of {some(masked)}.")


def _mosaic(phase: Phase) -> Iterator[str]:
    yield "# Proportions count samples, so pack each source into samples of one length."
    yield "streams = ["
    for name, weight in phase.weights.items():
        yield f"    Stream(local={name!r}, proportion={weight:.8g}),"
    yield "]"


def _huggingface(phase: Phase, corpus: Corpus | None, T: int | None, seed: int) -> Iterator[str]:
    weights, row_tokens = phase.weights, T and float(check_int("T", T))
    if corpus:
        yield "# Probabilities count documents, so each weight is divided by its mean document length."
        lengths = {name: source_stats(corpus, name).mean_document_tokens for name in weights}
        weights = normalise({name: weight / lengths[name] for name, weight in weights.items()})
        row_tokens = sum(weight * lengths[name] for name, weight in weights.items())
    yield "probabilities = {"
    for name, weight in weights.items():
        yield f"    {name!r}: {weight!r},"  # every digit, since NumPy checks that they sum to 1
    yield "}"
    yield "parts = [sources[name] for name in probabilities]"
    interleave = f"interleave_datasets(parts, probabilities=list(probabilities.values()), seed={seed})"
    if not phase.tokens:
        yield "# The mixture gives no budget of tokens, so this stops when the first source runs out."
        yield f"mixed = {interleave}"
        return
    if not row_tokens:
        raise ValueError("Hugging Face counts the budget in rows, so pass a corpus, or the row length T.")
    # Neither stopping strategy knows a budget, so the sources never end and the mixture is cut.
    yield "# Each source is streamed, and repeats as often as its share needs."
    yield 'parts = [p.to_iterable_dataset() if hasattr(p, "to_iterable_dataset") else p for p in parts]'
    yield "parts = [p.repeat(None) for p in parts]"
    yield f"mixed = {interleave}"
    rows = max(round(phase.tokens / row_tokens), 1)
    yield f"mixed = mixed.take({rows:_})  # about {format_count(phase.tokens)} tokens"


def _levanter(mixture: Mixture, T: int | None, B: int | None) -> str:
    """It mixes in blocks, and changes weights only between blocks."""
    smallest = min(min(phase.weights.values()) for phase in mixture.phases)
    block = next((size for size in _LEVANTER_BLOCKS if smallest * size >= 10), _LEVANTER_BLOCKS[-1])
    shares = [_in_whole_rows(phase.weights, block) for phase in mixture.phases]
    lost = {name for each in shares for name, share in each.items() if not share}
    if lost:
        warn(f"Levanter never draws a weight that rounds to 0 rows in {block:,}: {some(sorted(lost))}")
    weights: object = shares[0]
    if len(mixture.phases) > 1:
        steps = _levanter_steps(mixture.phases, block, T, B)
        weights = [[step, each] for step, each in zip(steps, shares, strict=True)]
    config = {"data": {"mixture_block_size": block, "train_weights": weights}}
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True)


def _in_whole_rows(weights: dict[str, float], block: int) -> dict[str, float]:
    """Levanter rounds each share of a block down, and gives all that is left to the largest source.

    So round here, by largest remainder, and leave it nothing. Over a power of two, floats are exact.
    """
    remainders, rows = np.modf(np.array(list(weights.values())) * block)
    rows[np.argsort(-remainders, kind="stable")[: block - int(rows.sum())]] += 1
    return dict(zip(weights, (rows / block).tolist(), strict=True))


def _levanter_steps(phases: list[Phase], block: int, T: int | None, B: int | None) -> list[int]:
    """The step at which each phase starts, moved to the nearest one that also starts a block."""
    if T is None or B is None:
        raise ValueError("Levanter counts phases in steps, so pass T and the global batch size B.")
    step_tokens = check_int("T", T) * check_int("B", B)
    stride = block // math.gcd(block, B)
    starts = list(itertools.accumulate((phase.tokens or 0 for phase in phases[:-1]), initial=0))
    end = starts[-1] + (phases[-1].tokens or math.inf)
    steps = [round(start / step_tokens / stride) * stride for start in starts]
    apart = f"Levanter changes weights only every {format_count(stride * step_tokens)} tokens"
    if len(set(steps)) < len(steps) or steps[-1] * step_tokens >= end:
        raise ValueError(f"{apart}, which is longer than a phase. Lengthen or remove the short phases.")
    if any(abs(step * step_tokens - start) > 0.01 * start for step, start in zip(steps, starts, strict=True)):
        warn(f"{apart}, so a phase's start has moved by more than 1%")
    return steps
