"""A mixture in other trainers' terms. Each counts something else: files, steps, samples or documents."""

import itertools
import math
import os
import shlex
from collections.abc import Iterator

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
    seed: int | None = None,
) -> str:
    """A mixture as text to paste into another trainer's command or configuration.

    Args:
        mixture: A preset's name, {source: weight}, a mapping with `phases`, or a mixture file. A file's
            settings stand in for the arguments below. A phase with a `ramp` is an error.
        trainer: "megatron", "levanter", "mosaic" or "huggingface".
        corpus: A `Corpus`, which gives Megatron its files and Hugging Face its document lengths.
        T: The tokens in a row. With no corpus, Hugging Face's datasets are taken to be of such rows.
        B: The rows in the global batch. Levanter needs it and `T` to turn phases into steps.
        seed: For Hugging Face's draws. None is 0.

    Example:
        print(export_mixture("mixture.yaml", "megatron"))
    """
    check_choice("trainer", trainer, TRAINERS)
    mixture = load_mixture(mixture)
    if ramped := [repr(phase.name) for phase in mixture.phases if phase.ramp]:
        raise ValueError(
            f"The export for {TRAINERS[trainer]} cannot carry the ramp of {some(ramped)}. Remove the ramp. "
            "To keep each source's tokens, start its phase half the ramp later."
        )
    saved = mixture.settings
    T, B = saved.get("T") if T is None else T, saved.get("global_batch") if B is None else B
    seed = check_int("seed", saved.get("seed", 0) if seed is None else seed, least=0)
    if corpus is None and "data_dir" in saved and trainer in ("megatron", "huggingface"):
        corpus = Corpus.for_mixture(mixture, None)
    mixture = mixture.over(corpus.sizes if corpus else mixture.sources, strict=None)
    if trainer == "levanter":
        return _levanter(mixture, T, B)
    lines: list[str] = []
    for phase in mixture.phases:
        if len(mixture.phases) > 1:
            length = f"{format_count(phase.tokens)} tokens" if phase.tokens else "to the end"
            lines.append(f"# Phase {phase.name!r}, {length}: run it as a job of its own.")
        if trainer == "huggingface":
            lines += _huggingface(phase, corpus, T, seed)
        else:
            lines += _megatron(phase, corpus) if trainer == "megatron" else _mosaic(phase)
        lines.append("")
    return "\n".join(lines)


def _megatron(phase: Phase, corpus: Corpus | None) -> Iterator[str]:
    """Each split has its own shards, so Megatron must not carve validation out of the training ones."""
    if corpus:
        _check_for_megatron(corpus, list(phase.weights))
    else:
        yield "# Put each source's path prefix in place of its name."
    val = corpus.validation() if corpus else None
    held_out = {name: weight for name, weight in phase.weights.items() if val and name in val.sizes}
    if held_out:
        words = ["--train-data-path", *_weighted_files(phase.weights, corpus)]
        words += ["--valid-data-path", *_weighted_files(normalise(held_out), val)]
    else:
        words = ["--data-path", *_weighted_files(phase.weights, corpus), "--split 100,0,0 --eval-iters 0"]
    yield " \\\n  ".join(words)


def _weighted_files(weights: dict[str, float], corpus: Corpus | None) -> Iterator[str]:
    """Megatron takes a weight a file, so a source's is split by size."""
    for name, weight in weights.items():
        files = {name: 1}
        if corpus:
            files = {os.path.splitext(shard.path)[0]: shard.tokens for shard in corpus.shards(name)}
        total = sum(files.values())
        for path, size in files.items():
            if size:
                yield f"{weight * size / total:.8g} {shlex.quote(path)}"


def _check_for_megatron(corpus: Corpus, sources: list[str]) -> None:
    if masked := [name for name in sources if corpus.source(name).masked]:
        raise ValueError(
            f"Megatron does not read loss masks, so it would train on every token of {some(masked)}. "
            "Give that no weight, or tokenise it again with no mask."
        )
    if bare := [name for name in sources if any(shard.format != "megatron" for shard in corpus.shards(name))]:
        warn(
            f"Megatron needs an .idx beside each .bin, and there is none for {some(bare)}. `nbkit tokenize` "
            "writes one: delete the source's folders in tok/train and tok/val, and tokenise it again."
        )


def _mosaic(phase: Phase) -> Iterator[str]:
    yield "# Proportions count samples, so pack each source into samples of one length."
    yield "streams = ["
    for name, weight in phase.weights.items():
        yield f"    Stream(local={name!r}, proportion={weight:.8g}),"
    yield "]"


def _huggingface(phase: Phase, corpus: Corpus | None, T: int | None, seed: int) -> Iterator[str]:
    weights = phase.weights
    if corpus:
        yield "# Probabilities count documents, so each weight is divided by its mean document length."
        lengths = {name: source_stats(corpus, name).mean_document_tokens for name in weights}
        weights = normalise({name: weight / lengths[name] for name, weight in weights.items()})
        row_tokens = sum(weight * lengths[name] for name, weight in weights.items())
    elif T is None:
        raise ValueError(
            "Hugging Face draws rows, not tokens. Give the shards, so that their documents can be measured, "
            "or pass T= if every source is packed into rows of that many tokens."
        )
    else:
        row_tokens = check_int("T", T)
        yield f"# Probabilities count rows, so pack each source into rows of {T:,} tokens."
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
    if lost := {name for each in shares for name, share in each.items() if not share}:
        raise ValueError(
            f"Levanter never draws a weight that rounds to 0 rows in {block:,}: {some(sorted(lost))}. "
            f"Give that {1 / block:.4%} or more, or 0."
        )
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
        raise ValueError("Levanter counts phases in steps, so pass T= and the global batch size B=.")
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
