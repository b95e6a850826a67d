import json
import random
from collections import Counter
from pathlib import Path

import pytest
import torch

from nbkit import DataError, DataWarning, PromptLoader, RLJSONLDataset
from tests.prompts.helpers import CHAT, PLAIN, TOKENIZER, Job, indices, jsonl, numbered, read_jsonl, reference

V1 = Path(__file__).parents[1] / "fixtures/v1"


@pytest.fixture(scope="module")
def plain():
    return RLJSONLDataset(PLAIN, TOKENIZER, 512, chunk_size=100)


@pytest.mark.parametrize("pad_to", [None, 520])
def test_batches_equal_those_of_a_plain_loop(plain, pad_to):
    rows, seen = read_jsonl(PLAIN), []
    for batch in PromptLoader(plain, 16, group_size=3, pad_to=pad_to, device="cpu"):
        index = batch["index"].tolist()
        assert index == [row for row in index[::3] for _ in range(3)]
        assert batch["records"] == [rows[row] for row in index]
        prompts = [reference().encode(rows[row]["text"]) for row in index]
        width = pad_to or max(map(len, prompts))
        assert batch["input_ids"].tolist() == [[0] * (width - len(ids)) + ids for ids in prompts]
        assert batch["attention_mask"].tolist() == [
            [0] * (width - len(ids)) + [1] * len(ids) for ids in prompts
        ]
        seen += index[::3]
    assert sorted(seen) == list(range(600)) != seen


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("group_size", [1, 3])
def test_a_batch_is_the_datasets_items_and_travels_unpadded(side, group_size):
    dataset = RLJSONLDataset(CHAT, TOKENIZER, 512, padding_side=side)
    for compact in PromptLoader(dataset, 16, group_size=group_size, pad_to=512)._stream.batches(0, range(3)):
        batch = compact.expand()
        items = torch.utils.data.default_collate([dataset[index] for index in batch["index"]])
        torch.testing.assert_close({key: batch[key] for key in items}, items)
        assert sum(array.nbytes for array in compact.arrays) * 5 < batch["input_ids"].nbytes


def test_each_epoch_and_seed_has_its_own_order(plain):
    loader = PromptLoader(plain, 600)
    first, second = indices(loader), indices(loader)
    assert loader.epoch == 2
    assert second != first == indices(PromptLoader(plain, 600)) != indices(PromptLoader(plain, 600, seed=1))
    assert indices(PromptLoader(plain, 600, shuffle=False)) == [list(range(600))]


def test_a_file_sorted_by_topic_is_mixed_from_the_first_batch(tmp_path):
    dataset = RLJSONLDataset(numbered(tmp_path / "a.jsonl", 4000), TOKENIZER, 9, chunk_size=64)
    with PromptLoader(dataset, 64) as loader:
        assert set((next(iter(loader))["index"] // 500).tolist()) == set(range(8))


@pytest.mark.filterwarnings("ignore::nbkit.DataWarning")
@pytest.mark.parametrize("overlong", ["truncate", "drop"])
def test_skipping_dropping_ranks_and_resume_work_together(tmp_path, encoded, overlong):
    rows = [{"text": f"row {n}" + " river" * 20 * (n % 5 == 0) if n % 7 else None} for n in range(200)]
    path = jsonl(tmp_path / "a.jsonl", rows)
    dataset = RLJSONLDataset(path, TOKENIZER, 9, overlong=overlong, on_bad_line="skip", chunk_size=16)
    # Prefetching would run on into the next epoch, and tokenise its rows too.
    stream = Job(dataset, 3, 12, prefetch=0).epoch()
    assert len(dataset) == (171 if overlong == "truncate" else 137)
    assert sorted(row for batch in stream for row in batch) == list(range(len(dataset)))
    assert set(encoded.rows()) == {row["text"] for row in rows if row["text"]}
    # A short row needs no measuring. The warning has the length of the first that was dropped.
    again = [text for text, times in Counter(encoded.rows()).items() if times > 1]
    assert again == ([rows[5]["text"]] if overlong == "drop" else [])
    with PromptLoader(dataset, 12) as stopped:
        next(iter(stopped))
        state = stopped.state_dict()
    assert Job(dataset, 2, 12, state).epoch() == stream[1:]


@pytest.mark.filterwarnings("ignore:An epoch's last batch")
@pytest.mark.parametrize("seed", range(12))
def test_any_number_of_ranks_resumes_the_same_global_stream(tmp_path, seed):
    rng = random.Random(seed)
    files = [numbered(tmp_path / f"{n}.jsonl", rng.randint(4, 40)) for n in range(2)]
    dataset = RLJSONLDataset(files, TOKENIZER, 9, chunk_size=rng.randint(1, 30))
    options = {"seed": seed, "weights": rng.choice([None, [1, 3]]), "prefetch": rng.choice([0, 2])}
    alone = PromptLoader(dataset, 12, **options)
    epochs = [indices(alone), indices(alone)]
    stopped, stop = Job(dataset, rng.choice([1, 2, 3, 4]), 12, **options), rng.randint(0, len(alone))
    stopped.draw(stop)
    ranks = rng.choice([1, 2, 3, 4])
    resumed = Job(dataset, ranks, 12, stopped.loaders[0].state_dict(), **options)
    for epoch in epochs:  # a last batch that is too small for the ranks runs on into the first
        epoch[-1] = (epoch[-1] + epoch[0])[: max(ranks, len(epoch[-1]))]
    expected = [(number, batch) for number, epoch in enumerate(epochs) for batch in epoch][stop:]
    assert [resumed.step() for _ in expected] == expected
    assert resumed.loaders[0].epoch == 2


def test_rows_repeated_to_even_out_ranks_are_reported(tmp_path):
    dataset = RLJSONLDataset(numbered(tmp_path / "a.jsonl", 9), TOKENIZER, 9)
    with pytest.warns(DataWarning, match="3 prompts are repeated"):
        assert Job(dataset, 4, 8, shuffle=False).epoch() == [list(range(8)), [8, 0, 1, 2]]


def test_weights_set_each_files_share_and_a_file_is_drawn_without_replacement(tmp_path):
    big, small = numbered(tmp_path / "big.jsonl", 90), numbered(tmp_path / "small.jsonl", 10)
    dataset = RLJSONLDataset([big, small], TOKENIZER, 9)
    loader = PromptLoader(dataset, 100, weights={small: 0.7, "big.jsonl": "30%"})
    drawn = Counter(row for _ in range(3) for row in indices(loader)[0])
    assert drawn == dict.fromkeys(range(90), 1) | dict.fromkeys(range(90, 100), 21)


def test_a_file_that_weighs_under_a_row_an_epoch_still_gets_its_share(tmp_path):
    files = [numbered(tmp_path / "big.jsonl", 18), numbered(tmp_path / "rare.jsonl", 2)]
    loader = PromptLoader(RLJSONLDataset(files, TOKENIZER, 9), 20, weights=[99, 1], prefetch=0)
    assert sum(row >= 18 for _ in range(20) for row in indices(loader)[0]) == 4


def test_selecting_every_row_changes_no_draw():
    dataset = RLJSONLDataset([PLAIN, CHAT], TOKENIZER, 512)
    whole, selected = (
        PromptLoader(each, 500, weights=[1, 3]) for each in (dataset, dataset.select(range(1000)))
    )
    assert indices(whole) == indices(selected)


@pytest.mark.parametrize(
    "options", [{"weights": [1, 3]}, {"by": "n", "weights": {n: n for n in range(9)}}, {"pad_to": 12}]
)
def test_a_setting_that_was_not_given_comes_from_the_state_and_one_that_was_must_agree(tmp_path, options):
    dataset = RLJSONLDataset([numbered(tmp_path / name, 9) for name in "ab"], TOKENIZER, 9)
    first, second = PromptLoader(dataset, 4, seed=7, **options), PromptLoader(dataset, 4)
    next(batches := iter(first))
    state = json.loads(json.dumps(first.state_dict()))
    second.load_state_dict(state)
    assert second.state_dict() == state
    assert [batch["input_ids"].tolist() for batch in second] == [
        batch["input_ids"].tolist() for batch in batches
    ]
    with pytest.raises(DataError, match="seed was 7 and is now 0"):
        PromptLoader(dataset, 4, seed=0).load_state_dict(state)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"weights": [1, 2]}, "map each file to a number"),
        ({"weights": {"plian.jsonl": 1}}, "did you mean 'plain.jsonl'"),
        ({"weights": [-1]}, "negative"),
        ({"weights": [0]}, "all 0"),
        ({"weights": [float("nan")]}, "not a finite number"),
        ({"weights": [1], "shuffle": False}, "need shuffle"),
        ({"pad_to": 8}, "no room"),
        ({"group_size": 0}, "group_size"),
    ],
)
def test_a_wrong_argument_is_an_error_at_once(plain, options, cause):
    with pytest.raises(ValueError, match=cause):
        PromptLoader(plain, 601, **options)


@pytest.mark.parametrize(
    ("options", "name"), [({"system_prompt": "a"}, "system_prompt"), ({"field": "answer"}, "field")]
)
def test_a_state_is_refused_under_other_rendering(plain, options, name):
    other = PromptLoader(RLJSONLDataset(PLAIN, TOKENIZER, 512, **options), 8)
    with pytest.raises(DataError, match=f"{name} was None"):
        other.load_state_dict(PromptLoader(plain, 8).state_dict())


def test_a_state_of_version_1_resumes_at_the_same_batches():
    saved = json.loads((V1 / "prompt_state.json").read_text(encoding="utf-8"))
    loader = PromptLoader(RLJSONLDataset([PLAIN, CHAT], TOKENIZER, 512), 4, seed=7, weights=[1, 3])
    loader.load_state_dict(saved["state"])
    assert indices(loader)[:2] == saved["next"]
