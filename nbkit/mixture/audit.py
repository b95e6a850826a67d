"""Signs of broken token data."""

import numpy as np

from nbkit.errors import Finding, some
from nbkit.mixture.corpus import Corpus
from nbkit.mixture.stats import SAMPLE_TOKENS, SourceStats, cached, sample_runs, spans
from nbkit.order import random_bits
from nbkit.quantities import format_count

_LONG_RUN = 256  # indentation and rules in real text stay well under this
_VAL_TOKENS = 1_000_000  # looked for, from each source
_PASSAGE_TOKENS, _SHORTEST_PASSAGE = 128, 32
_LEAK = 0.01  # below this share, common passages are usually boilerplate such as licences


def describe_source(corpus: Corpus, name: str, stats: SourceStats) -> Finding:
    shards = corpus.shards(name)
    kinds = some(sorted({f"{shard.format} {shard.dtype.name}" for shard in shards}))
    text = f"{stats.tokens:,} tokens in {len(shards):,} shard(s) of {kinds}"
    if stats.sampled < stats.tokens:
        text += f"; {format_count(stats.sampled)} were sampled"
    else:
        text += f"; {stats.documents:,} documents"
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
    """Validation passages that are also in a sample of any training source."""
    held_out = {name: _passages(sample_runs(val, name, _VAL_TOKENS), val.eos_id) for name in val.sizes}
    wanted = np.unique(np.concatenate([np.empty(0, np.uint64), *(keys for keys, _ in held_out.values())]))
    seen = {name: _look_for(wanted, train, name, tokens) for name in train.sizes}
    sampled = any(size > tokens for size in train.sizes.values())
    findings = []
    for name, (keys, lengths) in held_out.items():
        matches = {source: np.isin(keys, found) for source, found in seen.items() if found.size}
        if sources := [source for source, match in matches.items() if match.any()]:
            leaked = np.any([matches[source] for source in sources], axis=0)
            share = lengths[leaked].sum() / lengths.sum()
            text = (
                f"{leaked.sum():,} passage(s), {share:.1%} of its text, are also in train ({some(sources)})"
            )
            text += ", going by a sample of train, so there may be more." if sampled else "."
            findings.append(Finding("warning" if share >= _LEAK else "info", f"{val.split}/{name}", text))
    return findings


def _look_for(wanted: np.ndarray, corpus: Corpus, name: str, tokens: int) -> np.ndarray:
    def search() -> dict[str, np.ndarray]:
        found = np.zeros(wanted.size, bool)
        for shard, start, stop in spans(corpus.shards(name), tokens) if wanted.size else ():
            keys, _ = _passages([shard.read(start, stop)], corpus.eos_id)
            places = wanted.searchsorted(keys).clip(max=wanted.size - 1)
            found[places[wanted[places] == keys]] = True
        return {"found": wanted[found]}

    settings = tokens, corpus.eos_id, wanted.size, int(wanted.sum())
    return cached("leaks", corpus.shards(name), settings, search)["found"]


def _passages(runs: list[np.ndarray], eos_id: int) -> tuple[np.ndarray, np.ndarray]:
    """Hashes and lengths of passages. The text picks the cuts, so a copy is cut alike wherever it is."""
    keys, lengths = [np.empty(0, np.uint64)], [np.empty(0, np.int64)]
    for run in runs:
        run = np.concatenate([[eos_id], run.astype(np.int64), [eos_id]])
        pairs = random_bits(0, (run[:-1] << 32) + run[1:])
        ends, picked = np.flatnonzero(run == eos_id), np.flatnonzero(pairs < 2**64 // _PASSAGE_TOKENS)
        after = ends.searchsorted(picked, side="right")
        room = np.minimum(picked - ends[after - 1], ends[after] - picked)  # a short document stays whole
        cuts = np.union1d(ends[:-1], picked[room >= _SHORTEST_PASSAGE])
        sizes = np.diff(cuts, append=pairs.size)
        keys.append(np.add.reduceat(pairs, cuts)[sizes >= _SHORTEST_PASSAGE])
        lengths.append(sizes[sizes >= _SHORTEST_PASSAGE])
    return np.concatenate(keys), np.concatenate(lengths)
