import itertools
import math
from collections import Counter

import numpy as np
import pytest
from scipy.spatial.distance import jensenshannon
from scipy.stats import entropy

from nbkit import Corpus
from nbkit.analysis.tokens import stats
from nbkit.analysis.tokens.stats import Distributions, sample_runs, source_stats
from tests.mixture import formats
from tests.mixture.formats import EOS, source_folder


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("write", [formats.raw, formats.llmc, formats.megatron])
def test_statistics_equal_a_plain_count_wherever_the_reads_are_cut(tmp_path, monkeypatch, write, seed):
    monkeypatch.setattr(stats, "CHUNK", 5 + seed)
    documents = formats.random_documents(seed, top=102)
    tokens = write(source_folder(tmp_path, "a"), documents).tolist()
    corpus = Corpus(tmp_path, eos_id=EOS, delimiter="index" if write is formats.megatron else None)
    found = source_stats(corpus, "a")
    assert {token: count for token, count in enumerate(found.counts) if count} == Counter(tokens)
    assert found.lengths.tolist() == [len(each) + 1 for each in documents]
    assert found.mean_document_tokens == len(tokens) / len(documents)


def test_a_sample_is_spread_over_all_shards(tmp_path):
    for number in range(4):
        np.array([100 + number] * 999 + [EOS], "<u2").tofile(source_folder(tmp_path, "a") / f"{number}.bin")
    sample = np.concatenate(sample_runs(Corpus(tmp_path, eos_id=EOS), "a", 320))
    assert Counter(sample.tolist()) == dict.fromkeys(range(100, 104), 80)


def test_entropy_and_divergence_equal_scipys():
    found = ("english", "math", "code_go")
    corpus = Corpus(sources=found)
    measured = Distributions(corpus, vocab_size=1024)
    counts = {name: np.bincount(corpus.read(name, 0, corpus.sizes[name]), minlength=1024) for name in found}
    for first, second in itertools.product(found, found):
        wanted = jensenshannon(counts[first], counts[second], base=2) ** 2
        assert measured.divergence.loc[first, second] == pytest.approx(wanted, abs=1e-5)
    mixed = 0.75 * counts["english"] / counts["english"].sum() + 0.25 * counts["math"] / counts["math"].sum()
    summary = measured.summary({"english": 0.75, "math": 0.25}, 64)
    assert math.isclose(summary["entropy"], entropy(mixed, base=2), rel_tol=1e-5)
    assert summary["coverage"] == np.count_nonzero(mixed) / 1024


def test_distinctive_tokens_are_neither_merely_common_nor_merely_rare(tmp_path):
    formats.raw(source_folder(tmp_path, "a"), [[100] * 60 + [101] * 30 + [102], [100] * 8])
    formats.raw(source_folder(tmp_path, "b"), [[100] * 60 + [103] * 40])
    measured = Distributions(Corpus(tmp_path, eos_id=EOS))
    assert measured.distinctive({"a": 1}, {"b": 1}, 1).index.tolist() == [101]
    assert measured.summary({"a": 1}, 10)["over_T"] == pytest.approx(92 / 101)
