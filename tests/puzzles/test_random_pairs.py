import itertools
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from nbkit import SAMPLES, DataError, PuzzleDataset, build_puzzles
from tests.puzzles import plain
from tests.puzzles.plain import assert_same, collate

PUZZLES = SAMPLES / "puzzles"
FIXTURES = Path(__file__).parents[1] / "fixtures"


def numbered(first, count):
    """Pairs of one row, whose two cells spell the pair's number."""
    return [{"input": [divmod(n, 10)], "output": [divmod(n, 10)]} for n in range(first, first + count)]


def task(demos, tests=()):
    return json.loads(json.dumps({"train": demos, "test": tests}))


def numbers(grids):
    tens, units = grids.argmax(-3)[..., 0, :2].unbind(-1)
    return (10 * tens + units).tolist()


def draws(dataset):
    """Each row's target and demos, by number."""
    for batch in dataset:
        assert torch.equal(batch.train_in, batch.train_out) and torch.equal(batch.test_in, batch.test_out)
        for target, demos, padded in zip(*map(numbers, batch[2::-2]), batch.demo_mask, strict=True):
            yield target, *itertools.compress(demos, ~padded)


@pytest.mark.parametrize("per_example", [True, False])
@pytest.mark.parametrize(("mode", "max_demos"), [("v3", 1), ("v3", 4), ("sequence", 3)])
def test_batches_equal_a_plain_loaders_over_paths_epochs_and_ranks(tmp_path, mode, max_demos, per_example):
    rng = np.random.default_rng(0)
    sets = [plain.random_groups(rng, 7, pairs=(1, 9)), plain.random_groups(rng, 5, first_id=100)]
    paths = [
        plain.write_arrays(tmp_path / str(n), each, per_example=per_example) for n, each in enumerate(sets)
    ]
    dataset = PuzzleDataset(paths, "train", 3, 6, 3, 1, 3, max_demos, output_mode=mode, pairs="random")
    passes = itertools.count()
    for _ in range(2):
        drawn = [batch for each in sets for batch in plain.with_random_pairs(each, 3, next(passes), 6, 3)]
        assert_same(dataset, [collate(batch[2:4], mode, max_demos) for batch in drawn])


@pytest.mark.parametrize("layout", ["trm", "hrm", "topas", "sudoku", "maze"])
def test_real_arrays_equal_a_plain_loaders(real_data, layout):
    folder = real_data / "puzzle_arrays" / layout
    drawn = plain.with_random_pairs(plain.read_arrays(folder, "train"), 42, 0, 8, repeats=9)
    for mode in ["sequence"] if layout in ("sudoku", "maze") else ["sequence", "v3"]:
        dataset = PuzzleDataset(folder, "train", 42, 8, 9, output_mode=mode, pairs="random", drop_leaks=False)
        assert_same(dataset, [collate(batch, mode) for batch in drawn])


def test_json_gives_what_a_plain_loader_makes_of_its_arrays(tmp_path):
    build_puzzles(PUZZLES, tmp_path / "arrays", augment=2)
    drawn = plain.with_random_pairs(plain.read_arrays(tmp_path / "arrays", "train"), 42, 0, 50, repeats=4)
    dataset = PuzzleDataset(PUZZLES, "train", 42, 50, 4, augment=2, pairs="random")
    assert_same(dataset, map(collate, drawn))


def test_every_target_and_order_of_demos_is_as_likely_and_none_repeats_a_pair():
    tasks = {"four": task(numbered(0, 3), numbered(3, 1))}
    seen = Counter(
        draws(PuzzleDataset(tasks, "train", 0, 600, 6000, max_demos=2, img_size=2, pairs="random"))
    )
    assert set(seen) == set(itertools.permutations(range(4), 3))
    assert min(seen.values()) > 190 and max(seen.values()) < 310  # 250, and four standard deviations


@pytest.mark.parametrize("layout", [None, "trm", "topas"])
@pytest.mark.parametrize("training", [{}, {"trained": task(numbered(11, 1), numbered(22, 1))}])
def test_a_held_out_tasks_tests_are_neither_targets_nor_demos(tmp_path, training, layout):
    options = {"held_out": {"held": task(numbered(1, 4), numbered(31, 2))}, "img_size": 3}
    options["drop_leaks"] = False  # up to colours, these tiny pairs are all alike
    paths = [training] if training else []
    if layout:
        build_puzzles(paths, tmp_path / "arrays", layout=layout, **options)
        paths, options = tmp_path / "arrays", {"img_size": 3, "drop_leaks": False}
    drawn = list(draws(PuzzleDataset(paths, "train", 0, 100, 200, max_demos=9, pairs="random", **options)))
    expected = {1, 2, 3, 4} | ({11, 22} if training else set())
    assert {target for target, *_ in drawn} == {demo for _, *demos in drawn for demo in demos} == expected
    with pytest.raises(ValueError, match="would train on the tests"):
        PuzzleDataset(paths, "test", 0, 1, test_set_mode=False, pairs="random", **options)
    in_order = PuzzleDataset(paths, "test", test_set_mode=True, pairs="random", **options)
    assert list(draws(in_order)) == [(31, 1, 2, 3), (32, 1, 2, 3)]


def make(path=PUZZLES / "arrays", rank=0, ranks=1, pairs="random", **options):
    return PuzzleDataset(path, "train", 1, 12, 1, rank, ranks, max_demos=2, pairs=pairs, **options)


@pytest.mark.parametrize(("path", "augment"), [(PUZZLES / "arrays", 0), (PUZZLES, 50)])
def test_it_resumes_with_another_number_of_ranks(path, augment):
    unbroken, stopped = make(path, augment=augment), make(path, 1, 2, augment=augment, prefetch=2)
    stream = [batch for _ in range(3) for batch in unbroken]
    consumed = len([*stopped, *itertools.islice(stopped, 2)])
    for rank in range(3):
        resumed = make(path, rank, 3, augment=augment)
        resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
        share = [[part[4 * rank : 4 * rank + 4] for part in batch] for batch in stream[consumed:]]
        assert_same([*resumed, *resumed], share)


@pytest.mark.filterwarnings("ignore:'set_vital'")
def test_workers_give_the_same_stream_and_resume_it():
    unbroken = make()
    first, second = list(unbroken), list(unbroken)
    loader = DataLoader(make(), batch_size=None, num_workers=2)
    assert_same([*loader, *loader], first + second)
    stopped, resumed = (StatefulDataLoader(make(), batch_size=None, num_workers=2) for _ in range(2))
    assert_same(itertools.islice(stopped, 3), first[:3])
    resumed.load_state_dict(stopped.state_dict())
    assert_same(resumed, first[3:])


@pytest.mark.parametrize(("saved", "loading"), [("last", "random"), ("random", "last")])
def test_a_state_of_the_other_setting_is_refused(saved, loading):
    with pytest.raises(DataError, match=f"pairs was {saved} and is now {loading}"):
        make(pairs=loading).load_state_dict(make(pairs=saved).state_dict())


def test_a_stored_state_goes_on_with_the_same_draws():
    stored = json.loads((FIXTURES / "v2/puzzle_random_pairs.json").read_text())
    dataset = PuzzleDataset({"ten": task(numbered(0, 10))}, "train", 5, 2, 8, img_size=2, pairs="random")
    dataset.load_state_dict(stored["state"])
    assert list(map(list, draws(dataset))) == stored["rest"]


@pytest.mark.parametrize("saved", ["last", "random"])
def test_a_state_supplies_what_was_not_chosen(saved):
    stopped = make(pairs=saved, output_mode="sequence")
    batches = iter(stopped)
    next(batches)
    resumed = PuzzleDataset(PUZZLES / "arrays", global_batch_size=12, output_mode="sequence")
    resumed.load_state_dict(stopped.state_dict())
    assert (resumed.seed, resumed.pairs) == (1, saved)
    assert_same(resumed, batches)
    with pytest.raises(DataError, match="seed was 1 and is now 42"):
        PuzzleDataset(PUZZLES / "arrays", "train", 42, 12, output_mode="sequence").load_state_dict(
            stopped.state_dict()
        )


@pytest.mark.parametrize(
    ("puzzle", "layout", "mode", "targets"),
    [
        (task(numbered(0, 4), numbered(4, 1)), None, "v3", [4]),
        (task(numbered(0, 4), numbered(4, 1)), None, "sequence", range(5)),
        (task(numbered(0, 4), numbered(4, 1)), "trm", "sequence", range(5)),
        (task(numbered(0, 4), numbered(4, 1)), "topas", "sequence", [4]),
        (task(numbered(0, 6))["train"], None, "v3", range(6)),
        (task(numbered(0, 40))["train"], "trm", "v3", range(40)),
        (task(numbered(0, 40))["train"], "topas", "v3", [39]),
    ],
)
def test_by_default_sequences_and_lists_reach_every_pair(tmp_path, puzzle, layout, mode, targets):
    if layout:
        build_puzzles({"a": puzzle}, tmp_path, layout=layout, img_size=2)
    [batch] = PuzzleDataset(
        tmp_path if layout else {"a": puzzle}, "train", 0, 500, 500, img_size=2, output_mode=mode
    )
    seen = (
        numbers(batch.test_out)
        if mode == "v3"
        else ((batch["labels"][:, :2] - 2) @ torch.tensor([10, 1])).tolist()
    )
    assert set(seen) == set(targets)
