import json
import shlex

import numpy as np
import pytest
import yaml

from nbkit import Corpus, DataWarning, export_mixture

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


def test_megatron_gets_a_weight_a_file(corpus, tmp_path):
    with pytest.warns(DataWarning, match=r"needs an \.idx"):
        text = export_mixture({"web": 0.8, ODD: 0.2}, "megatron", corpus)
    flag, *words = shlex.split(text.replace("\\\n", ""))
    train = tmp_path / "tok/train"
    assert flag == "--data-path"
    assert dict(zip(words[1::2], map(float, words[::2]), strict=True)) == pytest.approx(
        {str(train / "web/0"): 0.2, str(train / "web/1"): 0.6, str(train / ODD / "0"): 0.2}
    )


def test_hugging_face_counts_documents(corpus):
    names = {"sources": {"web": 10, ODD: 40}, "interleave_datasets": lambda parts, **kw: (parts, kw)}
    exec(export_mixture({"web": 0.5, ODD: 0.5}, "huggingface", corpus), names)
    lengths, options = names["mixed"]
    assert (lengths, options["probabilities"]) == ([10, 40], pytest.approx([0.8, 0.2], abs=0.005))
    with pytest.warns(DataWarning, match="only for rows of one length"):
        export_mixture({"web": 1}, "huggingface")


def test_mosaic_keeps_names_as_text():
    names, phase = {"Stream": dict}, {"name": "a\nraise", "tokens": 5, "weights": {"web": 3, ODD: 1, "no": 0}}
    exec(export_mixture({"phases": [phase, phase]}, "mosaic"), names)
    assert names["streams"] == [{"local": "web", "proportion": 0.75}, {"local": ODD, "proportion": 0.25}]


def test_levanter_changes_weights_between_blocks():
    mixture = {"phases": [{"tokens": "100B", "weights": {"a": 1}}, {"weights": {"a": 0.999, "b": 0.001}}]}
    data = yaml.safe_load(export_mixture(mixture, "levanter", T=2048, B=96))["data"]
    (start, first), (step, second) = data["train_weights"]
    assert (start, first, second) == (0, {"a": 1}, {"a": 0.999, "b": 0.001})
    assert step * 96 % data["mixture_block_size"] == 0
    assert step * 96 * 2048 == pytest.approx(100e9, rel=0.001)
    assert data["mixture_block_size"] * 0.001 >= 10
    with pytest.raises(ValueError, match="pass T and the global batch"):
        export_mixture(mixture, "levanter")
    with pytest.raises(ValueError, match="longer than a phase"):
        export_mixture(mixture, "levanter", T=10**9, B=1)
    mixture["phases"][1]["tokens"] = "10M"  # its start would be rounded to after its end
    with pytest.raises(ValueError, match="longer than a phase"):
        export_mixture(mixture, "levanter", T=4096, B=96)
    with pytest.warns(DataWarning, match="never draws.* b"):
        export_mixture({"a": 1, "b": 1e-6}, "levanter")
