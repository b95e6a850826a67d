import json

import numpy as np
import pytest
import torch

from nbkit import SAMPLES, Corpus, DataWarning, MixtureLoader, check, feed_trainer, tokenize
from nbkit.widgets import RunViewer

T, B, STEPS = 64, 4, 150
LOOP = "<b>Offer</b>" + " BUY NOW >>>" * 40


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("run"), np.random.default_rng(0)
    words = ["the", "old", "miller", "found", "a", "green", "lantern", "near", "his", "river"]
    texts = [" ".join(rng.choice(words, rng.integers(20, 60))) for _ in range(1200)]
    texts[700] = LOOP
    (folder / "web.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    tokenize({"web": folder / "web.jsonl"}, folder, tokenizer=SAMPLES / "tok/tokenizer", val_fraction=0)
    return folder


def load(data, rows=B, **options):
    return MixtureLoader("train", {"web": 1}, T, rows, data_dir=data, device="cpu", prefetch=0, **options)


def train(data):
    """A bigram model on two ranks, with two batches a step. Returns its log, and the steps that saw BUY."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(1024, 8), torch.nn.Linear(8, 1024))
    optimiser, log, fed = torch.optim.Adam(model.parameters(), 0.1), [], []
    ranks, decode = (
        [load(data, B // 2, rank=n, world_size=2) for n in (0, 1)],
        Corpus(data).load_tokenizer().decode,
    )
    for step in range(1, STEPS + 1):
        batches = [rank.next() for _ in range(2) for rank in ranks]
        inp, tgt = (torch.cat([batch[side] for batch in batches]).flatten() for side in (0, 1))
        loss = torch.nn.functional.cross_entropy(model(inp), tgt)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        log.append({"step": step, "loss": loss.item()})
        fed += [step] * ("BUY" in decode(inp.tolist()))
    return log, fed


def test_a_planted_loop_is_found_by_its_spike_and_is_gone_from_the_clean_copy(data, tmp_path):
    log, fed = train(data)
    viewer = RunViewer(log, load(data), accumulation=2)
    assert viewer.error is None and viewer.spikes and set(viewer.spikes) <= set(fed)
    assert viewer.step.value == viewer.spikes[0]
    first = viewer.page.value.split("nbkit-document")[1]
    assert "<mark>" in first and "NOW &gt;&gt;&gt;" in first and "web.jsonl, row 700" in first

    viewer.add_looping.click()
    viewer.review.saver.path.value = str(tmp_path / "clean")
    viewer.review.saver.button.click()
    assert viewer.error is None
    [removed] = map(json.loads, (tmp_path / "clean/removed.jsonl").read_text().splitlines())
    assert (removed["row"], removed["kind"]) == (700, f"step {viewer.step.value}")
    assert Corpus(tmp_path / "clean").find("BUY").empty and check(tmp_path / "clean").empty
    log, fed = train(tmp_path / "clean")
    assert not fed and not RunViewer(log, load(tmp_path / "clean"), 2).spikes


@pytest.mark.parametrize("packing", ["windows", "documents"])
@pytest.mark.parametrize("first", [0, 1])
def test_a_click_shows_the_tokens_of_every_rank_and_micro_batch(data, packing, first):
    viewer = RunViewer(
        dict.fromkeys(range(first, 20), 2.0), load(data, 2, rank=1, world_size=2, packing=packing), 3
    )
    viewer.chart.selected = "7"
    ranks = [load(data, 2, rank=rank, world_size=2, packing=packing) for rank in (0, 1)]
    fed = torch.cat([rank.batch(3 * (7 - first) + micro).inp for micro in range(3) for rank in ranks])
    [shard] = Corpus(data).shards("web")
    parts = [shard.read(part.offset, part.offset + part.tokens) for part in viewer.rows.itertuples()]
    assert np.concatenate(parts).tolist() == fed.flatten().tolist()
    assert not any(Corpus(data).eos_id in part[:-1] for part in parts)


def test_a_point_that_covers_ten_steps_opens_on_the_one_that_loops(data):
    decode, loader = Corpus(data).load_tokenizer().decode, load(data)
    step = 1 + next(n for n in range(999) if decode(loader.batch(n).inp.flatten().tolist()).count("BUY") > 4)
    viewer = RunViewer(dict.fromkeys(range(10, 400, 10), 2.0), loader)
    viewer.chart.selected = str(-(-step // 10) * 10)
    assert (viewer.step.value - 1) // 10 == (step - 1) // 10 and viewer.rows["looping"].any()


def test_a_document_is_taken_out_and_put_back_by_a_click(data):
    viewer = RunViewer([2.0] * 5, load(data))
    for at, wanted in enumerate([1, 0, 1]):
        viewer.page.clicked = {"choice": "1", "at": at}
        assert viewer.page.value.count('aria-checked="true"') == len(viewer.places) == wanted
    assert viewer.places["offset"].tolist() == [viewer.rows["offset"][1]]


@pytest.mark.slow
def test_a_checkpoint_gives_the_runs_stream_and_accumulation(data, tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    options = {"gradient_accumulation_steps": 3, "logging_steps": 1, "use_cpu": True, "report_to": []}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=1024, **sizes))
    trainer = Trainer(model, TrainingArguments(tmp_path, max_steps=2, **options))
    feed_trainer(trainer, load(data, seed=5, output="transformers"))
    trainer.train()
    viewer = RunViewer(tmp_path, loader := load(data))
    viewer.step.value = 2
    fed = [offset for batch in (3, 4, 5) for offset in load(data, seed=5).locate(batch)["offset"]]
    assert viewer.rows.drop_duplicates(["batch", "row"])["offset"].tolist() == fed
    assert (loader.seed, loader.step) == (0, 0)
    assert "6 batches in 2 steps" in str(RunViewer(tmp_path, loader, 2).error)
    assert "world_size was 4" in str(RunViewer(tmp_path, load(data, 8)).error)


def test_a_run_that_went_on_with_changes_opens_after_them(data):
    before, after = load(data), load(data, 8, allow_changes=True)
    before.seek(5)
    with pytest.warns(DataWarning):
        after.load_state_dict(before.state_dict())
    viewer = RunViewer([2.0] * 9, after)
    assert viewer.error is None and viewer.rows["row"].nunique() == 8
    viewer.step.value = 2
    assert "Load an earlier state" in str(viewer.error)


def test_wrong_arguments_are_named(data):
    assert "MixtureLoader" in str(RunViewer([2.0], "mixture.yaml").error)
    assert "accumulation" in str(RunViewer([2.0], load(data), 0).error)
    assert "nowhere.csv" in str(RunViewer("nowhere.csv", load(data)).error)
