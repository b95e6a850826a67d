import itertools
import json
import shlex

import numpy as np
import pytest
import yaml

from nbkit import Corpus, DataWarning, export_mixture, tokenize
from tests.mixture.formats import read_megatron
from tests.prompts.helpers import PLAIN, TOKENIZER

ODD = "it's $HOME [1]"


@pytest.fixture
def corpus(tmp_path):
    """Documents of 10 tokens in two shards, and of 40 in one."""
    for name, shard, length, documents in [("web", 0, 10, 100), ("web", 1, 10, 300), (ODD, 0, 40, 50)]:
        (tmp_path / "tok/train" / name).mkdir(parents=True, exist_ok=True)
        ids = np.tile(np.arange(length)[::-1], documents)
        ids.astype("<u2").tofile(tmp_path / "tok/train" / name / f"{shard}.bin")
    (tmp_path / "tok/meta.json").write_text(json.dumps({"eos_id": 0, "dtype": "uint16"}))
    return Corpus(tmp_path)


def megatron_flags(text):
    flags = {}
    for word in shlex.split(text.replace("\\\n", "")):
        if word.startswith("--"):
            words = flags[word] = []
        else:
            words.append(word)
    return flags


def test_megatron_is_given_our_train_and_val_shards_from_a_saved_file(tmp_path):
    tokenize({"a": PLAIN}, tmp_path, tokenizer=TOKENIZER, val_fraction=0.2)
    (tmp_path / "mix.yaml").write_text("{format: 2, phases: [{weights: {a: 1}}], loader: {data_dir: .}}")
    flags = megatron_flags(export_mixture(tmp_path / "mix.yaml", "megatron"))
    assert list(flags) == ["--train-data-path", "--valid-data-path"]
    for (weight, prefix), split in zip(flags.values(), ("train", "val"), strict=True):
        assert weight == "1" and sum(map(len, read_megatron(prefix))) == Corpus(tmp_path, split).sizes["a"]


def test_megatron_gets_a_weight_a_file(corpus, tmp_path):
    with pytest.warns(DataWarning, match=r"needs an \.idx.*tokenise it again"):
        text = export_mixture({"web": 0.8, ODD: 0.2}, "megatron", corpus)
    flags, train = megatron_flags(text), tmp_path / "tok/train"
    words = flags.pop("--data-path")
    assert flags == {"--split": ["100,0,0"], "--eval-iters": ["0"]}
    assert dict(zip(words[1::2], map(float, words[::2]), strict=True)) == pytest.approx(
        {str(train / "web/0"): 0.2, str(train / "web/1"): 0.6, str(train / ODD / "0"): 0.2}
    )


def test_megatron_finds_an_index_for_each_shard_that_tokenize_wrote(tmp_path):
    sizes = tokenize({"a": PLAIN}, tmp_path, tokenizer=TOKENIZER, val_fraction=0)["a"]
    corpus = Corpus(tmp_path)
    _, prefix = megatron_flags(export_mixture({"a": 1}, "megatron", corpus))["--data-path"]
    documents = read_megatron(prefix)
    assert len(documents) == sizes["documents"]
    assert all(each.index(corpus.eos_id) == len(each) - 1 for each in documents)
    assert list(itertools.chain(*documents)) == corpus.read("a", 0, sizes["train"]).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("budget", [2_000, 60_000])  # a third of the data, and ten times it
def test_hugging_face_is_seeded_and_stops_at_the_budget(corpus, streaming, budget):
    import datasets

    sources = {
        "web": datasets.Dataset.from_dict({"tokens": [10] * 400, "row": range(400)}),
        ODD: datasets.Dataset.from_dict({"tokens": [40] * 50, "row": range(50)}),
    }
    if streaming:
        sources = {name: source.to_iterable_dataset() for name, source in sources.items()}

    def run(seed):
        names = {"sources": sources, "interleave_datasets": datasets.interleave_datasets}
        mixture = {"phases": [{"tokens": budget, "weights": {"web": 0.5, ODD: 0.5}}]}
        exec(export_mixture(mixture, "huggingface", corpus, seed=seed), names)
        return [row["tokens"] for row in names["mixed"]]

    rows, noise = run(seed=1), 10 / budget**0.5
    assert rows == run(seed=1) != run(seed=2)
    assert sum(rows) == pytest.approx(budget, rel=noise)
    assert 40 * rows.count(40) / sum(rows) == pytest.approx(0.5, abs=noise)


def test_hugging_face_counts_documents(corpus):
    names = {"sources": {"web": 10, ODD: 40}, "interleave_datasets": lambda parts, **kw: (parts, kw)}
    exec(export_mixture({"web": 0.5, ODD: 0.5}, "huggingface", corpus), names)
    lengths, options = names["mixed"]
    assert (lengths, options["probabilities"]) == ([10, 40], pytest.approx([0.8, 0.2], abs=0.005))
    with pytest.raises(ValueError, match="draws rows, not tokens"):
        export_mixture({"web": 1}, "huggingface")


def test_mosaic_keeps_names_as_text():
    names, phase = {"Stream": dict}, {"name": "a\nraise", "tokens": 5, "weights": {"web": 3, ODD: 1, "no": 0}}
    exec(export_mixture({"phases": [phase, phase]}, "mosaic"), names)
    assert names["streams"] == [{"local": "web", "proportion": 0.75}, {"local": ODD, "proportion": 0.25}]


def levanter_rows(weights, block):
    """Its rule: normalise, round each share down, and give the rest to the largest."""
    rows = [int(weight / sum(weights.values()) * block) for weight in weights.values()]
    rows[rows.index(max(rows))] += block - sum(rows)
    return np.array(rows)


@pytest.mark.parametrize("seed", range(6))
def test_levanters_own_rounding_leaves_each_source_within_a_row(seed):
    shares = np.random.default_rng(seed).uniform(1, 1 + 4 * seed, 200)  # all equal at seed 0
    shares /= shares.sum()
    weights = {f"s{number}": share for number, share in enumerate(shares.tolist())}
    data = yaml.safe_load(export_mixture(weights, "levanter"))["data"]
    block = data["mixture_block_size"]
    assert list(data["train_weights"]) == list(weights)
    assert abs(levanter_rows(data["train_weights"], block) - shares * block).max() < 1
    assert abs(levanter_rows(weights, block) - shares * block).max() > 10


def test_levanter_changes_weights_between_blocks():
    mixture = {"phases": [{"tokens": "100B", "weights": {"a": 1}}, {"weights": {"a": 0.999, "b": 0.001}}]}
    data = yaml.safe_load(export_mixture(mixture, "levanter", T=2048, B=96))["data"]
    (start, first), (step, second) = data["train_weights"]
    assert (start, first, second) == (0, {"a": 1}, pytest.approx({"a": 0.999, "b": 0.001}, abs=1 / 16384))
    assert step * 96 % data["mixture_block_size"] == 0
    assert step * 96 * 2048 == pytest.approx(100e9, rel=0.001)
    assert data["mixture_block_size"] * 0.001 >= 10
    with pytest.raises(ValueError, match="pass T= and the global batch"):
        export_mixture(mixture, "levanter")
    with pytest.raises(ValueError, match="longer than a phase"):
        export_mixture(mixture, "levanter", T=10**9, B=1)
    mixture["phases"][1]["tokens"] = "10M"  # its start would be rounded to after its end
    with pytest.raises(ValueError, match="longer than a phase"):
        export_mixture(mixture, "levanter", T=4096, B=96)
    with pytest.raises(ValueError, match=r"never draws.* b"):
        export_mixture({"a": 1, "b": 1e-6}, "levanter")
