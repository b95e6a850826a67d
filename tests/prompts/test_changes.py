"""exclude, set_weights and by."""

import itertools
import json
import pickle
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

from nbkit import DataError, PromptLoader, RLJSONLDataset
from nbkit.prompts.sampler import Interleave
from tests.prompts.helpers import CHAT, PLAIN, TOKENIZER, Job, flat, numbered

V2 = Path(__file__).parents[1] / "fixtures/v2"

pytestmark = pytest.mark.filterwarnings("ignore:An epoch's last batch")


def topics(**sizes):
    names = [name for name, size in sizes.items() for _ in range(size)]
    random.Random(0).shuffle(names)
    rows = [{"text": f"row {n}", "meta": {"topic": name}} for n, name in enumerate(names)]
    return RLJSONLDataset(rows, TOKENIZER, 9, chunk_size=20), names


@pytest.mark.parametrize("seed", range(8))
def test_excluding_gives_the_plain_stream_less_those_prompts(seed):
    rng = random.Random(seed)
    dataset, _ = topics(a=rng.randint(50, 90))
    options = {"seed": seed, "shuffle": seed % 4 > 0}
    plain = PromptLoader(dataset, 6, **options)
    excluded = set()
    with PromptLoader(dataset, 6, prefetch=seed % 2 * 4, **options) as loader:
        for epoch in range(4):
            queue = [row for row in flat(plain) if row not in excluded]
            assert len(loader) == -(-len(queue) // 6)
            for batch in loader:
                assert batch["index"].tolist() == queue[:6] != []
                excluded |= set(rng.sample(range(40), rng.choice([0, 1, 3])))
                loader.exclude(excluded)
                queue = [row for row in queue[6:] if row not in excluded]
                assert loader.epoch == epoch + (not queue)
            assert not queue


@pytest.mark.parametrize("seed", range(24))
def test_a_run_of_changes_resumes_anywhere_on_any_number_of_ranks(tmp_path, seed):
    rng = random.Random(seed)
    if seed % 2:
        dataset, _ = topics(a=30, b=rng.randint(1, 9), c=20)
        options = {"by": "meta.topic", "weights": rng.choice([None, {"a": 1, "b": 2, "c": 0}])}
    else:
        files = [numbered(tmp_path / name, rng.randint(9, 30)) for name in "abc"]
        dataset = RLJSONLDataset(files, TOKENIZER, 9, chunk_size=20)
        options = {"weights": rng.choice([None, [3, 1, 1]])}
    options |= {"seed": seed}

    def change():
        weights = {name: rng.random() + 0.01 for name in "abc"}
        rows = rng.sample(range(len(dataset) - 5), 2)
        return rng.choice([("exclude", rows), ("set_weights", weights), ("set_weights", None)])

    script = [[change() for _ in range(rng.choice([0, 0, 1, 2]))] for _ in range(25)]
    steady, hopping, excluded = Job(dataset, 1, 12, prefetch=0, **options), None, set()
    for changes in script:
        for action in [*changes, None]:
            if hopping is None or rng.random() < 0.4:
                state = hopping and rng.choice(hopping.loaders).state_dict()
                ranks, prefetch = rng.choice([1, 2, 3, 4]), rng.choice([0, 0, 2])
                hopping = Job(dataset, ranks, 12, state, prefetch=prefetch, **options)
            if action:
                steady.call(*action)
                hopping.call(*action)
                excluded |= set(action[1]) if action[0] == "exclude" else set()
        (epoch, expected), (its_epoch, batch) = steady.step(), hopping.step()
        assert (its_epoch, batch[: len(expected)]) == (epoch, expected)
        assert len(batch) == max(len(expected), len(hopping.loaders))
        assert not excluded & set(batch)


@pytest.mark.parametrize("seed", range(6))
def test_no_prompt_comes_again_before_the_rest_of_its_group_whatever_changes(seed):
    rng = random.Random(seed)
    dataset, names = topics(a=40, b=7, c=25)
    job = Job(dataset, 1, 5, by="meta.topic", seed=seed)
    members = {name: {row for row in range(72) if names[row] == name} for name in "abc"}
    waiting = {name: set() for name in "abc"}
    for step in range(80):
        for row in job.step()[1]:
            waiting[names[row]] = waiting[names[row]] or set(members[names[row]])
            waiting[names[row]].remove(row)
        if step == 3 or (step > 3 and rng.random() < 0.4):
            job.call("set_weights", {name: rng.random() for name in "abc"})
        row = rng.randrange(72)
        if rng.random() < 0.4 and len(members[names[row]]) > 1:
            job.call("exclude", [row])
            members[names[row]].discard(row)
            waiting[names[row]].discard(row)


def test_files_go_on_with_their_passes_at_the_first_change(tmp_path):
    files = [numbered(tmp_path / "big.jsonl", 90), numbered(tmp_path / "small.jsonl", 10)]
    job = Job(RLJSONLDataset(files, TOKENIZER, 9), 1, 10, weights=[3, 7])
    before = job.draw(15)
    job.call("set_weights", [1, 0])
    after = job.draw(9)
    assert max(after) < 90
    assert sorted([row for row in before + after if row < 90][:90]) == list(range(90))


def test_weights_by_a_field_hold_in_every_batch_and_change_at_the_very_next():
    dataset, names = topics(a=150, b=30, c=20)
    job = Job(dataset, 2, 20, by="meta.topic", weights={"a": 0.25, "b": "50%", "c": 0.25})

    def shares(steps):
        return [Counter(names[row] for row in job.step()[1]) for _ in range(steps)]

    assert shares(13) == [{"a": 5, "b": 10, "c": 5}] * 13
    job.call("set_weights", {"a": 0, "b": 1, "c": 9})
    assert shares(3) == [{"b": 2, "c": 18}] * 3
    job.call("exclude", [row for row in range(200) if names[row] == "c"][1:])
    assert shares(3) == [{"b": 2, "c": 18}] * 3


def test_a_rare_group_keeps_its_share_when_the_weights_change_at_every_step():
    dataset, names = topics(a=50, b=50)
    job, drawn = Job(dataset, 1, 1, by="meta.topic", prefetch=0), []
    for step in range(300):
        job.call("set_weights", {"a": 9 + step % 2 * 1e-6, "b": 1})
        drawn += job.draw(1)
    assert sum(names[row] == "b" for row in drawn) == pytest.approx(30, abs=1)


@pytest.mark.parametrize("seed", range(10))
def test_turns_equal_those_of_a_plain_loop(seed):
    rng = np.random.default_rng(seed)
    weights = rng.random(seed + 2) ** 4 * (np.arange(seed + 2) != 1)
    turns = Interleave(weights / weights.sum(), rng.random(seed + 2))
    counts, expected = [0] * len(weights), []
    for _ in range(300):
        group = min(np.flatnonzero(weights), key=lambda g: (turns.due[g] + counts[g]) / turns.weights[g])
        expected.append((group, counts[group]))
        counts[group] += 1
    start = int(rng.integers(290))
    assert list(zip(*turns.at(np.arange(start, 300)), strict=True)) == expected[start:]
    taken, due = turns.after(start)
    groups, later = turns._replace(due=due).at(np.arange(300 - start))
    assert list(zip(groups, later + taken[groups], strict=True)) == expected[start:]


def test_excluding_after_every_step_tokenises_little_and_keeps_the_state_small(tmp_path, encoded):
    dataset = RLJSONLDataset(numbered(tmp_path / "a.jsonl", 20_000), TOKENIZER, 9)
    with PromptLoader(dataset, 8) as loader:
        for batch in itertools.islice(loader, 200):
            loader.exclude(batch["index"][:1])
        assert len(json.dumps(loader.state_dict())) < 1500
    assert len(encoded.rows()) < 200 * 8 * 7 + 2000  # each change wastes no more than the prefetch queue


def test_a_change_that_changes_nothing_leaves_the_stream_and_the_state():
    dataset, _ = topics(a=30, b=30)
    options = {"by": "meta.topic", "weights": {"a": 1, "b": 2}}
    quiet, busy = Job(dataset, 1, 4, **options), Job(dataset, 1, 4, **options)
    for job in (quiet, busy):
        job.call("exclude", [3])
        job.draw(2)
    for change in [("exclude", []), ("exclude", [3]), ("set_weights", options["weights"])]:
        busy.call(*change)
    assert busy.loaders[0].state_dict() == quiet.loaders[0].state_dict()
    assert busy.draw(30) == quiet.draw(30)


@pytest.mark.parametrize(
    "indices",
    [
        {1, 4},
        torch.tensor([4, 4, 1]),
        np.array([1, 4], np.uint8),
        [torch.tensor(1), 4],
        np.arange(6) % 3 == 1,
        (torch.arange(6) % 3 == 1).nonzero(),
        np.where(np.arange(6) % 3 == 1),
    ],
)
def test_indices_come_in_any_usual_form(indices):
    loader = PromptLoader(topics(a=6)[0], 4, shuffle=False)
    loader.exclude(indices)
    assert flat(loader) == [0, 2, 3, 5]


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        (("exclude", range(9)), ValueError, "every prompt"),
        (("exclude", [0, 9]), IndexError, "no prompt 9"),
        (("exclude", [-1]), IndexError, "no prompt -1"),
        (("exclude", [0.5]), ValueError, "whole numbers"),
        (("exclude", [[0, 1], [2, 3]]), ValueError, "whole numbers"),
        (("exclude", torch.tensor([True, False])), ValueError, "a bool for each"),
        (("set_weights", {"alpha": 1}), ValueError, "lacks 'beta'"),
        (("set_weights", {"alpha": 1, "beta": 1, "betta": 1}), ValueError, "did you mean 'beta'"),
        (("set_weights", {"alpha": 0, "beta": 0}), ValueError, "all 0"),
        (("set_weights", [1, 1]), ValueError, "must map each value"),
    ],
)
def test_a_refused_change_changes_nothing(change, error, cause):
    dataset, _ = topics(alpha=5, beta=4)
    quiet, refused = (Job(dataset, 1, 2, by="meta.topic") for _ in range(2))
    assert refused.draw(1) == quiet.draw(1)
    with pytest.raises(error, match=cause):
        refused.call(*change)
    assert refused.draw(8) == quiet.draw(8)


def test_a_mask_of_ones_and_zeros_is_not_taken_for_numbers():
    dataset, _ = topics(a=6)
    for mask in ([0, 1, 1, 0, 1, 0], np.ones(6, int), torch.tensor([0, 1, 1, 0, 1, 0, 1])):
        for use in (dataset.select, PromptLoader(dataset, 2).exclude):
            with pytest.raises(ValueError, match="make them bools"):
                use(mask)
    loader = PromptLoader(dataset, 2, group_size=2, shuffle=False)
    loader.exclude(next(iter(loader))["index"])  # 0, 0, 1, 1
    assert sorted(set(flat(loader))) == [2, 3, 4, 5]


@pytest.mark.parametrize("weights", [pd.Series({"b": 3, "a": 1}), {"a": 1, "b": torch.tensor(3.0)}])
def test_weights_may_be_a_series_or_tensors(weights):
    dataset, names = topics(a=4, b=4)
    loader = PromptLoader(dataset, 8, by="meta.topic", weights=weights)
    assert Counter(names[row] for row in flat(loader)) == {"a": 2, "b": 6}


def test_a_group_with_no_prompt_left_gives_up_its_weight():
    dataset, names = topics(a=9, b=4, c=5)
    rows = {name: [row for row in range(18) if names[row] == name] for name in "abc"}
    loader = PromptLoader(dataset, 3, by="meta.topic", weights={"a": 1, "b": 1, "c": 0})
    loader.exclude(rows["b"])
    assert set(flat(loader)) == set(rows["a"])
    with pytest.raises(ValueError, match="every prompt that has any weight"):
        loader.exclude(rows["a"])
    with pytest.raises(ValueError, match="every prompt that has any weight"):
        loader.set_weights({"a": 0, "b": 1, "c": 0})


def test_by_names_the_row_that_lacks_the_field_and_takes_numbers_as_text():
    rows = [{"text": "a", "level": 1}, {"text": "b", "level": 2}, {"text": "c", "tags": []}]
    dataset = RLJSONLDataset(rows, TOKENIZER, 9)
    with pytest.raises(DataError, match="record 3: by='level' needs a value"):
        PromptLoader(dataset, 2, by="level")
    with pytest.raises(DataError, match="one value"):
        PromptLoader(dataset.select([2]), 2, by="tags")
    assert flat(PromptLoader(dataset.select([0, 1]), 2, by="level", weights={"1": 0, 2: 1})) == [1, 1]


def test_loading_an_earlier_state_brings_its_prompts_back_and_ends_the_iteration():
    dataset, _ = topics(a=30)
    loader = PromptLoader(dataset, 4)
    state, batches = loader.state_dict(), iter(loader)
    next(batches)
    loader.exclude(range(20))
    loader.load_state_dict(state)
    assert list(batches) == []
    assert flat(loader) == flat(PromptLoader(dataset, 4))


@pytest.mark.filterwarnings("ignore:.*(fork|DataLoader will create|set_vital)")
@pytest.mark.parametrize("weights", [None, {"a": 1, "b": 3}])
def test_workers_follow_changes_made_before_they_start_and_later_ones_are_refused(weights):
    from torchdata.stateful_dataloader import StatefulDataLoader

    dataset, _ = topics(a=30, b=20)
    alone, shared, fresh = (PromptLoader(dataset, 4, by="meta.topic", weights=weights) for _ in range(3))
    for loader in (alone, shared):
        loader.exclude(range(11))
    copied = pickle.loads(pickle.dumps(shared))
    expected = flat(alone) + flat(alone)
    workers = DataLoader(shared, batch_size=None, num_workers=2)
    assert flat(workers) + flat(workers) == expected
    with pytest.raises(ValueError, match="exclude cannot reach"):
        shared.exclude([20])

    stopped, resumed = (StatefulDataLoader(each, batch_size=None, num_workers=2) for each in (copied, fresh))
    first = flat(itertools.islice(stopped, 3))
    resumed.load_state_dict(stopped.state_dict())
    assert first + flat(resumed) == expected[:39]


@pytest.mark.parametrize(
    "damage",
    [
        {"included": "AAAA"},
        {"pending": None},
        {"due": [0.5]},
    ],
)
def test_a_damaged_schedule_is_refused(damage):
    loader = PromptLoader(topics(a=5, b=4)[0], 2, by="meta.topic", weights={"a": 1, "b": 2})
    state = loader.state_dict()
    with pytest.raises(DataError, match="damaged"):
        loader.load_state_dict(state | {"schedule": state["schedule"] | damage})


@pytest.mark.parametrize("kind", ["excluded", "weighted"])
def test_a_state_of_version_2_resumes_at_the_same_batches(kind):
    saved = json.loads((V2 / "prompt_states.json").read_text(encoding="utf-8"))[kind]
    dataset = RLJSONLDataset([PLAIN, CHAT], TOKENIZER, 512).select(range(0, 1000, 25))
    job = Job(dataset, 1, 4, saved["state"], seed=7)
    assert job.draw(12) == saved["next"]
