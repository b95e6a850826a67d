import json

import numpy as np

from data_samples.generate import prompts, shards
from nbkit import SAMPLES


def documents(split, source):
    tokens = np.concatenate(
        [np.fromfile(p, "<u2") for p in sorted((SAMPLES / "tok" / split / source).iterdir())]
    )
    assert tokens[-1] == 0
    return [tuple(document) for document in np.split(tokens, np.flatnonzero(tokens == 0)[:-1] + 1)]


def test_the_script_makes_the_committed_text_samples(tmp_path):
    shards.write(tmp_path)
    prompts.write(tmp_path)
    made = {path.relative_to(tmp_path) for path in tmp_path.rglob("*.*")}
    assert made == {
        p.relative_to(SAMPLES) for part in ("tok", "prompts") for p in (SAMPLES / part).rglob("*.*")
    }
    for name in made:
        ours, committed = (tmp_path / name).read_bytes(), (SAMPLES / name).read_bytes()
        if name.name == "tokenizer.json":  # a new release of tokenizers may add a setting
            ours, committed = (json.loads(text)["model"]["vocab"] for text in (ours, committed))
        assert ours == committed, name


def test_train_and_val_share_no_document():
    for source in shards.SOURCES:
        train, val = documents("train", source), documents("val", source)
        assert not set(train) & set(val)
        assert sum(map(len, train)) >= 20_000 and sum(map(len, val)) >= 4_000


def test_the_samples_are_under_five_megabytes():
    assert sum(p.stat().st_size for p in SAMPLES.rglob("*") if p.is_file() and p.suffix != ".pyc") < 5e6
