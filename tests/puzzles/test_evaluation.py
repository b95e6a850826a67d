import itertools
import json

import numpy as np
import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from nbkit import SAMPLES, PuzzleDataset, create_dataloader, score, vote
from tests.puzzles import plain
from tests.puzzles.plain import assert_same, collate

PUZZLES = SAMPLES / "puzzles"


def items_of(folder):
    """Each test of a folder of arrays, after the demos that the train split has under its id."""
    train, test = (itertools.chain(*plain.read_arrays(folder, split)) for split in ("train", "test"))
    demos = {identifier: pairs for identifier, pairs in train if identifier}
    return [(each, [*demos.get(each, []), pair]) for each, pairs in test for pair in pairs]


def make(path, size, rank=0, ranks=1, mode="sequence", **options):
    return PuzzleDataset(
        path, "test", rank=rank, num_replicas=ranks, output_mode=mode, test_batch_size=size, **options
    )


def check(path, items, size, ranks, mode, state=None, **options):
    for rank, expected in enumerate(plain.in_test_batches(items, size, ranks)):
        dataset = make(path, size, rank, ranks, mode, **options)
        if state:
            dataset.load_state_dict(json.loads(json.dumps(state)))
        else:
            assert (len(dataset), dataset.local_batch_size) == (len(expected), size)
        assert_same(dataset, [collate(batch, mode) for batch in expected])


@pytest.mark.parametrize("mode", ["v3", "sequence"])
@pytest.mark.parametrize(("size", "ranks"), [(1, 3), (7, 1), (8, 4), (40, 3)])
def test_every_test_comes_once_from_arrays_and_json(size, ranks, mode):
    items = items_of(PUZZLES / "arrays")
    check(PUZZLES / "arrays", items, size, ranks, mode)
    check(PUZZLES, items, size, ranks, mode, augment=1, prefetch=2)


@pytest.mark.parametrize("layout", ["trm", "hrm", "topas", "sudoku", "maze"])
def test_real_arrays(real_data, layout):
    folder = real_data / "puzzle_arrays" / layout
    for mode in ["sequence"] if layout in ("sudoku", "maze") else ["sequence", "v3"]:
        check(folder, items_of(folder), 5, 3, mode)


def test_a_batch_runs_on_into_the_next_path_and_past_a_block(tmp_path):
    rng = np.random.default_rng(0)
    sets = [plain.random_groups(rng, count, first, pairs=(1, 3)) for count, first in [(150, 1), (9, 999)]]
    paths = [plain.write_arrays(tmp_path / str(n), groups, "test") for n, groups in enumerate(sets)]
    items = [puzzle for groups in sets for group in groups for puzzle in group]
    check(paths, items, 270, 1, "sequence")
    check(paths, items, 13, 2, "sequence")


def test_padding_has_the_label_that_the_arrays_ignore(tmp_path):
    groups = plain.random_groups(np.random.default_rng(0), 1)
    [batch] = make(plain.write_arrays(tmp_path, groups, "test", ignore_label_id=-100), 9)
    padding = batch["puzzle_id"] == 0
    assert padding.sum() == 9 - len(groups[0])
    assert (batch["labels"][padding] == -100).all() and not batch["inputs"][padding].any()


def test_it_resumes_with_other_ranks_and_another_size_and_then_starts_again():
    path, items = PUZZLES / "arrays", items_of(PUZZLES / "arrays")
    stopped = make(path, 4, 1, 2)
    assert len(list(itertools.islice(stopped, 2))) == 2
    for size, ranks in [(4, 2), (5, 3), (64, 2)]:
        check(path, items[16:], size, ranks, "sequence", stopped.state_dict())
    list(stopped)
    check(path, items, 5, 3, "sequence", stopped.state_dict())


@pytest.mark.filterwarnings("ignore:'set_vital'")
def test_workers_share_a_ranks_batches_and_resume():
    path = PUZZLES / "arrays"
    expected = [collate(batch, "sequence") for batch in plain.in_test_batches(items_of(path), 4, 3)[2]]
    assert_same(DataLoader(make(path, 4, 2, 3), batch_size=None, num_workers=2), expected)
    stopped, resumed = (StatefulDataLoader(make(path, 4, 2, 3), batch_size=None, num_workers=2) for _ in "ab")
    next(iter(stopped))
    resumed.load_state_dict(stopped.state_dict())
    assert_same(resumed, expected[1:])


@pytest.mark.parametrize("mode", ["v3", "sequence"])
def test_padding_does_not_vote(mode):
    ranks = [make(PUZZLES, 50, rank, 4, mode, augment=2) for rank in range(4)]
    rows = [
        (batch.test_in, batch.test_out, batch.task_id) if mode == "v3" else batch.values()
        for batch in itertools.chain(*ranks)
    ]
    predictions = [dict(zip(("inputs", "predictions", "puzzle_id"), row, strict=True)) for row in rows]
    assert not predictions[-1]["puzzle_id"].any()
    votes = vote(predictions, ranks[0])
    assert set(votes.table().votes) == {3} and score(votes.submission(), PUZZLES).solved == 1


def test_a_test_split_gives_every_test_with_no_options(real_data):
    dataset = PuzzleDataset(real_data / "arc1/kaggle", "test", augment=7, output_mode="sequence")
    assert [len(batch["inputs"]) for batch in dataset] == [64] * 53
    assert sum(batch["puzzle_id"].count_nonzero() for batch in dataset) == 8 * 419


@pytest.mark.parametrize("ranks", [1, 3])
def test_by_default_the_ranks_share_the_global_batch(ranks):
    for rank, expected in enumerate(plain.in_test_batches(items_of(PUZZLES / "arrays"), 12 // ranks, ranks)):
        dataset = create_dataloader(PUZZLES / "arrays", "test", 12, rank=rank, num_replicas=ranks)
        assert_same(dataset, map(collate, expected))


def test_training_follows_the_job_and_evaluation_is_whole_unless_asked(monkeypatch):
    whole = list(PuzzleDataset(PUZZLES, global_batch_size=8))
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    assert_same(PuzzleDataset(PUZZLES, global_batch_size=8), [[part[4:] for part in each] for each in whole])
    items = items_of(PUZZLES / "arrays")
    for ranks, options in [(1, {}), (2, {"rank": None, "num_replicas": None})]:
        dataset = PuzzleDataset(PUZZLES / "arrays", "test", global_batch_size=8, **options)
        assert_same(dataset, map(collate, plain.in_test_batches(items, 8 // ranks, ranks)[-1]))


def test_a_state_of_a_test_split_that_was_sampled_goes_on_so():
    sampled = PuzzleDataset(PUZZLES, "test", 7, 4, test_set_mode=False)
    batches = iter(sampled)
    next(batches)
    resumed = PuzzleDataset(PUZZLES, "test", global_batch_size=4)
    resumed.load_state_dict(sampled.state_dict())
    assert_same(resumed, batches)


def test_mistakes():
    with pytest.raises(ValueError, match="test_batch_size must be"):
        make(PUZZLES, 0)
    with pytest.raises(ValueError, match="test_batch_size is for evaluation"):
        PuzzleDataset(PUZZLES, test_batch_size=8)
    assert len(PuzzleDataset(PUZZLES, test_batch_size=8, test_set_mode=True)) == 11
