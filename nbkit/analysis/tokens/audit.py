"""Signs of broken token data."""

from collections.abc import Iterator

import numpy as np

from nbkit.analysis.tokens.runs import RunIndex, run_hashes
from nbkit.analysis.tokens.stats import SAMPLE_TOKENS, SourceStats, cached, sample_runs, source_stats, spans
from nbkit.core.errors import Finding, counted, some
from nbkit.core.order import random_bits, ranges
from nbkit.core.progress import Progress
from nbkit.core.quantities import format_count
from nbkit.formats.tokenizer import Tokenizer
from nbkit.mixture.corpus import Corpus

_LONG_RUN = 256  # indentation and rules in real text stay well under this
_VAL_TOKENS = 1_000_000  # looked for, from each source
_SHORT_RUN, _FULL_RUN = 32, 64  # tokens; a passage is one to two runs long
_NO_RUNS = np.empty((0, 2), np.uint64)
_LEAK = 0.01  # below this share, common passages are usually boilerplate such as licences


def check_shards(
    corpus: Corpus, tokens: int = SAMPLE_TOKENS, tokenizer: Tokenizer | None = None
) -> Iterator[tuple[str, SourceStats, list[Finding]]]:
    """Each source's name, statistics and faults, from a sample of up to `tokens` tokens.

    `tokenizer` is one that the user named. Its vocabulary replaces the corpus's own, from meta.json.
    """
    if tokenizer is not None:
        corpus.vocab_size = tokenizer.vocab_size
    for name in Progress(f"reading {corpus.split}", "source", iterable=corpus.sizes):
        stats = source_stats(corpus, name, tokens)
        yield name, stats, find_faults(corpus, name, stats)


def describe_source(corpus: Corpus, name: str, stats: SourceStats) -> Finding:
    shards = corpus.shards(name)
    kinds = some(sorted({f"{shard.format} {shard.dtype.name}" for shard in shards}))
    text = f"{counted(stats.tokens, 'token')} in {counted(len(shards), 'shard')} of {kinds}"
    if stats.sampled < stats.tokens:
        text += f"; {format_count(stats.sampled)} were sampled"
    else:
        text += f"; {counted(stats.documents, 'document')}"
    return Finding("info", f"{corpus.split}/{name}", text)


def find_faults(corpus: Corpus, name: str, stats: SourceStats) -> list[Finding]:
    where, faults = f"{corpus.split}/{name}", []
    if stats.stray:
        vocabulary = f"the vocabulary of {corpus.vocab_size:,}" if corpus.vocab_size else "any vocabulary"
        text = (
            f"{stats.stray:,} of {stats.sampled:,} ids lie past {vocabulary}. Check the tokenizer and dtype."
        )
        faults.append(Finding("error", where, text))
    if not stats.documents:
        text = f"no EOS (id {corpus.eos_id}) in {stats.sampled:,} tokens, so no documents. Check eos_id."
        faults.append(Finding("warning", where, text))
    if stats.longest_run >= _LONG_RUN:
        text = f"a run of {stats.longest_run:,} of token {stats.run_token}: padding, or a hole in a file?"
        faults.append(Finding("warning", where, text))
    return faults


def find_leaks(train: Corpus, val: Corpus, tokens: int = SAMPLE_TOKENS) -> list[Finding]:
    """Validation passages that are also, token for token, in a sample of any training source."""
    held_out = {name: _passages(sample_runs(val, name, _VAL_TOKENS), val.eos_id) for name in val.sizes}
    wanted = np.unique(np.concatenate([_NO_RUNS, *(runs for runs, _ in held_out.values())]))
    index = RunIndex(wanted)
    seen = {name: _look_for(wanted, index, train, name, tokens) for name in train.sizes if wanted.size}
    sampled = any(size > tokens for size in train.sizes.values())
    findings = []
    for name, (runs, lengths) in held_out.items():
        matches = {source: np.isin(runs, found).all(axis=1) for source, found in seen.items() if found.size}
        sources = [source for source, match in matches.items() if match.any()]
        if sources:
            leaked = np.any([matches[source] for source in sources], axis=0)
            share = lengths[leaked].sum() / lengths.sum()
            passages = counted(int(leaked.sum()), "passage")
            text = f"{share:.1%} of its text, in {passages}, is also in train ({some(sources)})"
            text += ", going by a sample of train, so there may be more." if sampled else "."
            findings.append(Finding("warning" if share >= _LEAK else "info", f"{val.split}/{name}", text))
    return findings


def _look_for(wanted: np.ndarray, index: RunIndex, corpus: Corpus, name: str, tokens: int) -> np.ndarray:
    def search() -> dict[str, np.ndarray]:
        found = np.zeros(wanted.size, bool)
        for shard, start, stop in spans(corpus.shards(name), tokens):
            words = _as_words(shard.read(start, min(stop + _FULL_RUN, shard.tokens)))
            runs, _ = index.find(*run_hashes(words, (_SHORT_RUN, _FULL_RUN)).values())
            found[runs] = True
        return {"found": wanted[found]}

    settings = tokens, corpus.eos_id, wanted.size, int(wanted.sum())
    return cached("leaks", corpus.shards(name), settings, search)["found"]


def _passages(samples: list[np.ndarray], eos_id: int) -> tuple[np.ndarray, np.ndarray]:
    """Cut documents evenly. For each passage: hashes of the two runs that cover it, and its length."""
    runs, lengths = [_NO_RUNS], [np.empty(0, np.int64)]
    for sample in samples:
        ends = np.append(np.flatnonzero(sample == eos_id), len(sample))
        sizes = np.diff(ends, prepend=-1) - 1
        counts = np.where(sizes < _SHORT_RUN, 0, -(-sizes // (2 * _FULL_RUN)))
        part = ranges(np.zeros_like(counts), counts)
        first, size, count = (each.repeat(counts) for each in (ends - sizes, sizes, counts))
        starts, stops = first + size * part // count, first + size * (part + 1) // count
        run_lengths = np.where(stops - starts < _FULL_RUN, _SHORT_RUN, _FULL_RUN)
        for length, hashes in run_hashes(_as_words(sample), (_SHORT_RUN, _FULL_RUN)).items():
            fits = run_lengths == length
            runs.append(np.column_stack([hashes[starts[fits]], hashes[stops[fits] - length]]))
            lengths.append((stops - starts)[fits])
    return np.concatenate(runs), np.concatenate(lengths)


def _as_words(tokens: np.ndarray) -> np.ndarray:
    """Each token is a word, since there may be no tokenizer, and both splits spell alike."""
    return random_bits(0, tokens)
