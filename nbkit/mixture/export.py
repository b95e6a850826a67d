"""A mixture in other trainers' terms. Each counts something else: files, steps, samples or documents."""

import itertools
import math
import os
import shlex
from collections.abc import Iterator

import yaml

from nbkit.errors import check_choice, check_int, some, warn
from nbkit.mixture.corpus import Corpus
from nbkit.mixture.schedule import Mixture, MixtureLike, Phase, load_mixture, normalise
from nbkit.mixture.stats import source_stats
from nbkit.quantities import format_count

TRAINERS = {"megatron": "Megatron", "levanter": "Levanter", "mosaic": "MosaicML Streaming"}
TRAINERS |= {"huggingface": "Hugging Face"}
_LEVANTER_BLOCKS = (2048, 4096, 8192, 16384, 32768)  # from its default to the last below its limit


def export_mixture(
    mixture: MixtureLike,
    trainer: str,
    corpus: Corpus | None = None,
    *,
    T: int | None = None,
    B: int | None = None,
) -> str:
    """Text for "megatron", "levanter", "mosaic" or "huggingface".

    `corpus` gives Megatron its files and Hugging Face its document lengths. Levanter needs `T` and the
    global batch `B` to turn phases into steps.
    """
    check_choice("trainer", trainer, TRAINERS)
    mixture = load_mixture(mixture)
    mixture = mixture.over(corpus.sizes if corpus else mixture.sources)
    if trainer == "levanter":
        return _levanter(mixture, T, B)
    if trainer == "megatron" and corpus:
        _check_indexed(corpus, mixture.sources)
    elif trainer == "megatron":
        warn("With no shards to look at, each source's name stands in for its path prefix.")
    elif trainer == "huggingface" and not corpus:
        warn("With no shards to measure documents in, these probabilities hold only for rows of one length.")
    write = {"megatron": _megatron, "mosaic": _mosaic, "huggingface": _huggingface}[trainer]
    blocks = ["\n".join([*_heading(phase, mixture), *write(phase, corpus)]) for phase in mixture.phases]
    return "\n\n".join(blocks) + "\n"


def _heading(phase: Phase, mixture: Mixture) -> list[str]:
    length = f"{format_count(phase.tokens)} tokens" if phase.tokens else "to the end"
    return [f"# Phase {phase.name!r}, {length}: run it as a job of its own."] if mixture.phases[1:] else []


def _megatron(phase: Phase, corpus: Corpus | None) -> Iterator[str]:
    """A weight a file, so a source's is split by size."""
    pairs = []
    for name, weight in phase.weights.items():
        files = {os.path.splitext(s.path)[0]: s.tokens for s in corpus.shards(name)} if corpus else {name: 1}
        total = sum(files.values())
        pairs += [f"{weight * size / total:.8g} {shlex.quote(path)}" for path, size in files.items() if size]
    yield " \\\n  ".join(["--data-path", *pairs])


def _check_indexed(corpus: Corpus, sources: list[str]) -> None:
    if bare := [name for name in sources if any(s.format != "megatron" for s in corpus.shards(name))]:
        warn(f"Megatron needs an .idx beside each .bin, and {len(bare)} source(s) have none: {some(bare)}")


def _mosaic(phase: Phase, corpus: Corpus | None) -> Iterator[str]:
    yield "# Proportions count samples, so pack each source into samples of one length."
    yield "streams = ["
    for name, weight in phase.weights.items():
        yield f"    Stream(local={name!r}, proportion={weight:.8g}),"
    yield "]"


def _huggingface(phase: Phase, corpus: Corpus | None) -> Iterator[str]:
    weights = phase.weights
    if corpus:
        yield "# Probabilities count documents, so each weight is divided by its mean document length."
        weights = normalise({n: w / source_stats(corpus, n).mean_document_tokens for n, w in weights.items()})
    yield "probabilities = {"
    for name, weight in weights.items():
        yield f"    {name!r}: {weight!r},"  # every digit, since NumPy checks that they sum to 1
    yield "}"
    yield "mixed = interleave_datasets("
    yield "    [sources[name] for name in probabilities],"
    yield "    probabilities=list(probabilities.values()),"
    yield '    stopping_strategy="all_exhausted",'
    yield ")"


def _levanter(mixture: Mixture, T: int | None, B: int | None) -> str:
    """It mixes in blocks, rounds each share of a block down, and changes weights only between blocks."""
    smallest = min(min(phase.weights.values()) for phase in mixture.phases)
    block = next((size for size in _LEVANTER_BLOCKS if smallest * size >= 10), _LEVANTER_BLOCKS[-1])
    if lost := {name for phase in mixture.phases for name, w in phase.weights.items() if w * block < 1}:
        warn(f"Levanter never draws a weight below 1/{block}, as of {some(sorted(lost))}")
    weights: object = mixture.phases[0].weights
    if mixture.phases[1:]:
        if T is None or B is None:
            raise ValueError("Levanter counts phases in steps, so pass T and the global batch size B.")
        step_tokens, stride = check_int("T", T) * check_int("B", B), block // math.gcd(block, B)
        edges = list(itertools.accumulate((phase.tokens or 0 for phase in mixture.phases[:-1]), initial=0))
        steps = [round(edge / step_tokens / stride) * stride for edge in edges]
        apart = f"Levanter changes weights only every {format_count(stride * step_tokens)} tokens"
        end = edges[-1] + (mixture.phases[-1].tokens or math.inf)
        if len(set(steps)) < len(steps) or steps[-1] * step_tokens >= end:
            raise ValueError(f"{apart}, which is longer than a phase. Lengthen or remove the short phases.")
        if any(abs(step * step_tokens - edge) > 0.01 * edge for step, edge in zip(steps, edges, strict=True)):
            warn(f"{apart}, so a phase's start has moved by more than 1%")
        weights = [[step, phase.weights] for step, phase in zip(steps, mixture.phases, strict=True)]
    config = {"data": {"mixture_block_size": block, "train_weights": weights}}
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
