import itertools
import math
from collections import Counter

import numpy as np
import pytest
from scipy.spatial.distance import jensenshannon
from scipy.stats import entropy

from nbkit import Corpus
from nbkit.analysis.tokens import stats
from nbkit.analysis.tokens.audit import find_faults, find_leaks
from nbkit.analysis.tokens.distributions import distinctive, divergence, frequencies, summarise
from nbkit.analysis.tokens.stats import sample_runs, source_stats
from tests.mixture import formats
from tests.mixture.formats import EOS, source_folder, write_corpus


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("write", [formats.raw, formats.llmc, formats.megatron])
def test_statistics_equal_a_plain_count_wherever_the_reads_are_cut(tmp_path, monkeypatch, write, seed):
    monkeypatch.setattr(stats, "_RUN_TOKENS", 5 + seed)
    documents = formats.random_documents(seed, top=102)
    tokens = write(source_folder(tmp_path, "a"), documents).tolist()
    corpus = Corpus(tmp_path, eos_id=EOS, delimiter="index" if write is formats.megatron else None)
    found = source_stats(corpus, "a")
    assert {token: count for token, count in enumerate(found.counts) if count} == Counter(tokens)
    assert dict(found.lengths.tolist()) == Counter(len(each) + 1 for each in documents)
    assert found.mean_document_tokens == len(tokens) / len(documents)
    runs = [(len(list(run)), token) for token, run in itertools.groupby(tokens)]
    assert found.longest_run == max(runs)[0] and (found.longest_run, found.run_token) in runs


def test_a_sample_is_spread_over_all_shards(tmp_path):
    for number in range(4):
        np.array([100 + number] * 999 + [EOS], "<u2").tofile(source_folder(tmp_path, "a") / f"{number}.bin")
    sample = np.concatenate(sample_runs(Corpus(tmp_path, eos_id=EOS), "a", 320))
    assert Counter(sample.tolist()) == dict.fromkeys(range(100, 104), 80)


def test_the_cache_is_used_until_a_shard_changes_or_it_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("NBKIT_CACHE", str(tmp_path / "cache"))
    measured, measure = [], stats._measure
    monkeypatch.setattr(stats, "_measure", lambda *args: measured.append(1) or measure(*args))

    def tokens():
        return source_stats(Corpus(tmp_path), "a").sampled, len(measured)

    write_corpus(tmp_path, {"a": [100]})
    assert tokens() == tokens() == (100, 1)
    next(tmp_path.glob("cache/*/*")).write_bytes(b"PK")
    assert tokens() == (100, 2)
    write_corpus(tmp_path, {"a": [200]})
    assert tokens() == (200, 3)


def test_entropy_and_divergence_equal_scipys():
    corpus = Corpus()
    found = {name: source_stats(corpus, name) for name in ("english", "math", "code_go")}
    shares = frequencies(found)
    counts = {name: np.bincount(corpus.read(name, 0, corpus.sizes[name]), minlength=1024) for name in found}
    for first, second in itertools.product(found, found):
        wanted = jensenshannon(counts[first], counts[second], base=2) ** 2
        assert divergence(shares).loc[first, second] == pytest.approx(wanted, abs=1e-5)
    mixed = 0.75 * counts["english"] / counts["english"].sum() + 0.25 * counts["math"] / counts["math"].sum()
    summary = summarise(found, shares, {"english": 0.75, "math": 0.25}, 64, 1024)
    assert math.isclose(summary["entropy"], entropy(mixed, base=2), rel_tol=1e-5)
    assert summary["coverage"] == np.count_nonzero(mixed) / 1024


def test_distinctive_tokens_are_neither_merely_common_nor_merely_rare(tmp_path):
    formats.raw(source_folder(tmp_path, "a"), [[100] * 60 + [101] * 30 + [102], [100] * 8])
    formats.raw(source_folder(tmp_path, "b"), [[100] * 60 + [103] * 40])
    corpus = Corpus(tmp_path, eos_id=EOS)
    found = {name: source_stats(corpus, name) for name in "ab"}
    shares = frequencies(found)
    assert distinctive(shares["a"], shares["b"], 1).index.tolist() == [101]
    assert summarise(found, shares, {"a": 1}, 10, None)["over_T"] == pytest.approx(92 / 101)


def test_each_fault_is_flagged_and_sound_data_is_not(tmp_path):
    write_corpus(tmp_path, {"sound": [2000]})
    formats.raw(source_folder(tmp_path, "run"), [[500] * 300])
    formats.raw(source_folder(tmp_path, "stray"), [[500, 65_000]])
    np.arange(100, 900, dtype="<u2").tofile(source_folder(tmp_path, "endless") / "0.bin")
    with pytest.warns(UserWarning, match="occurs nowhere"):
        corpus = Corpus(tmp_path)
    corpus.vocab_size = 60_000
    faults = {name: find_faults(corpus, name, source_stats(corpus, name)) for name in corpus.sizes}
    assert {name: [each.text[:16] for each in found] for name, found in faults.items()} == {
        "sound": [],
        "run": ["a run of 300 of "],
        "stray": ["1 of 3 ids lie p"],
        "endless": ["no EOS (id 7) in"],
    }


def test_validation_text_is_found_in_train_as_a_document_or_inside_one(tmp_path):
    first, second, third, long = (
        np.random.default_rng(n).integers(100, 9999, size).tolist()
        for n, size in enumerate([40, 40, 900, 3000])
    )
    formats.raw(source_folder(tmp_path, "web"), [second[:5], first, [101, *long, 102]])
    for name, documents in {"copied": [second, first], "quoted": [long[500:2500]], "fresh": [third]}.items():
        formats.raw(source_folder(tmp_path, name, "val"), documents)
    copied, quoted = find_leaks(Corpus(tmp_path, eos_id=EOS), Corpus(tmp_path, "val", eos_id=EOS))
    assert (copied.where, quoted.where) == ("val/copied", "val/quoted")
    assert "50.0% of its text, in 1 passage, is also in train (web)" in copied.text
    assert quoted.level == "warning"
