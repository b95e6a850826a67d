import json
import re

import numpy as np
import pytest

import nbkit
from nbkit.widgets import MixtureTuner
from nbkit.widgets.tuner_batch import CUT, EDGE
from tests.mixture import formats
from tests.widgets.test_mixture_tuner import shown

T = 32
LENGTHS = np.random.default_rng(0).integers(3, 45, 300)
SETTINGS = {"eos_id": formats.EOS, "dtype": "uint16", "delimiter": "after"}


def texts(tuner):
    return re.findall(r'<div class="nbkit-text">(.*?)</div>', shown(tuner))


@pytest.fixture
def data(tmp_path):
    """Token k of document d is 1000 + 100 d + k."""
    folder = formats.source_folder(tmp_path, "web")
    formats.raw(folder, [list(1000 + 100 * number + np.arange(size)) for number, size in enumerate(LENGTHS)])
    return tmp_path


@pytest.fixture
def masked(data):
    """Only the tokens from k = 2 on are trained on."""
    np.concatenate([np.arange(size + 1) >= 2 for size in LENGTHS]).tofile(data / "tok/train/web/0.loss_mask")
    return data


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    rows = [
        {"prompt": f"Question {n}?" + " and" * (130 + n), "completion": f" Answer {n}."} for n in range(40)
    ]
    (folder / "<b>.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tokenizer = nbkit.SAMPLES / "tok/tokenizer"
    nbkit.tokenize(
        {"chat": folder / "<b>.jsonl"}, folder, tokenizer=tokenizer, loss_on="assistant", val_fraction=0
    )
    return folder


@pytest.mark.parametrize(("kind", "packing"), [("masked", "windows"), ("data", "documents")])
def test_the_batch_marks_cuts_and_dims_by_the_mask(request, kind, packing):
    data = request.getfixturevalue(kind)
    tuner = MixtureTuner({"web": 1}, data, T=T, B=4, packing=packing, **SETTINGS)
    loader = nbkit.MixtureLoader("train", {"web": 1}, T, 4, data_dir=data, packing=packing, **SETTINGS)
    seen = set()
    for step in range(12):
        tuner.step.value = str(step)
        for html, ids in zip(texts(tuner), loader.batch(step).inp.tolist(), strict=True):
            assert list(map(int, re.findall(r"\d+", html))) == [each for each in ids if each != formats.EOS]
            for part in html.split(EDGE):
                tokens = list(map(int, re.findall(r"\d+", part)))
                if len(tokens) < 2:
                    continue
                number, last = divmod(tokens[-1] - 1000, 100)
                assert part.startswith(CUT) == (tokens[0] % 100 > 0)
                is_closed = (
                    ids[ids.index(tokens[-1]) + 1 :][:1] == [formats.EOS] and last == LENGTHS[number] - 1
                )
                assert part.endswith(CUT) != is_closed
                dim = " ".join(re.findall(r'untrained">(.*?)<', part)).split()
                assert all(
                    (str(token) in dim) == (kind == "masked" and token % 100 < 2) for token in tokens[1:]
                )
                seen.add(CUT in part)
    assert seen == {True, False}


def test_a_shortened_row_keeps_its_edges_and_cuts(data):
    def marks():
        return [(row.count(EDGE), row.count(CUT)) for row in texts(tuner) if row.count(EDGE) < 8]

    tuner = MixtureTuner({"web": 1}, data, T=140, B=4, **SETTINGS)
    short = marks()
    assert short and "…" in "".join(texts(tuner))
    tuner.tabs.children[0].children[0].whole.value = True
    assert marks() == short and "…" not in "".join(texts(tuner))


def test_a_chats_answer_is_in_sight_beside_its_origin(chats):
    page = shown(MixtureTuner(None, chats, T=400, B=4))
    origins = re.findall(r"&lt;b&gt;\.jsonl, rows? ([\d, ]+)<", page)
    answers = re.findall(r"Answer (\d+)\.", re.sub(r'<span class="nbkit-untrained">.*?</span>', "", page))
    assert len(origins) == 4 and ", ".join(origins).split(", ") == answers


def test_one_epoch_with_its_padding_trains_on_each_answer_once(chats):
    tuner = MixtureTuner(None, chats, T=400, B=1)
    [plan] = tuner.plan.itertuples()
    loader = nbkit.MixtureLoader("train", tuner.mixture)
    batches = [loader.batch(step) for step in range(int(plan.tokens) // 400)]
    corpus = nbkit.Corpus(chats)
    [shard] = corpus.shards("chat")
    assert plan.epochs == 1 and plan.tokens > corpus.sizes["chat"]
    trained = sum(int(batch.loss_mask.sum()) for batch in batches)
    assert trained == pytest.approx(plan.trained_tokens) == np.fromfile(shard.mask_path, bool).sum()
    assert tuner.packing.label == "Windows, but whole chats"
    tuner.packing.value = "windows"
    assert tuner.plan["epochs"]["chat"] > 1


def test_a_file_that_the_loader_would_refuse_is_not_saved(chats, tmp_path):
    tuner = MixtureTuner(None, chats, T=170, B=1, path=tmp_path / "mix.yaml")
    assert "overlong" in shown(tuner.tabs)
    tuner.buttons["Save"].click()
    assert "overlong" in str(tuner.error) and not (tmp_path / "mix.yaml").exists()


def test_the_megatron_export_refuses_to_lose_masks(masked):
    with pytest.raises(ValueError, match="every token of web"):
        nbkit.export_mixture({"web": 1}, "megatron", nbkit.Corpus(masked, **SETTINGS))
