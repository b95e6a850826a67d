import tracemalloc

import numpy as np
import pytest

from nbkit import SAMPLES, PuzzleDataset, load_tasks
from nbkit.puzzles.grids import Variant, decode
from tests.puzzles.plain import TURNS, encode, random_grid, random_task

PUZZLES = SAMPLES / "puzzles"
IN_ORDER = {"test_set_mode": True, "output_mode": "sequence"}


@pytest.mark.parametrize("symmetry", range(8))
@pytest.mark.parametrize("name", ["a_b|||t{}|||0287391456", "a_b_t{}_0287391456"])
def test_a_name_says_how_to_apply_and_undo(symmetry, name):
    grid, variant = random_grid(np.random.default_rng(1)), Variant.parse(name.format(symmetry))
    changed = TURNS[symmetry](np.array([0, 2, 8, 7, 3, 9, 1, 4, 5, 6])[grid])
    assert variant.name == f"a_b|||t{symmetry}|||0287391456"
    assert np.array_equal(variant.apply(grid), changed)
    assert np.array_equal(variant.undo(changed), grid)


def test_decode_takes_the_largest_clean_rectangle():
    canvas = encode(np.ones((4, 6), int), 2, 3).reshape(30, 30)
    assert decode(canvas, 2, 3).tolist() == [[1] * 6] * 4
    canvas[5, 8] = 1
    assert decode(canvas, 2, 3).shape == (4, 5)
    assert decode(canvas, 0, 0).size == 0


def test_variants_repeat_no_picture_until_every_picture_is_used():
    task = {"train": [], "test": [{"input": [[3, 3, 0], [3, 0, 0], [3, 0, 0]], "output": [[3]]}]}
    dataset = PuzzleDataset({"one colour": task}, "test", augment=99, **IN_ORDER)
    pictures = [batch["inputs"].numpy().tobytes() for batch in dataset]
    assert len(set(pictures[:72])) == len(set(pictures)) == 8 * 9
    assert len({dataset.variant(each).name for each in range(1, 101)}) == 100


def test_an_id_means_the_same_whatever_the_seed_split_augment_or_answers():
    tasks = load_tasks(PUZZLES / "evaluation")
    blind = {
        name: task._replace(test=[pair._replace(output=None) for pair in task.test])
        for name, task in tasks.items()
    }
    first = PuzzleDataset(tasks, augment=3, **IN_ORDER)
    second = PuzzleDataset(dict(reversed(blind.items())), "test", seed=7, augment=1000, **IN_ORDER)
    assert all(first.variant(each) == second.variant(each) for each in range(1, 89))
    assert not next(iter(second))["labels"].any()
    with pytest.raises(ValueError, match="id 89"):
        first.variant(89)


def test_memory_does_not_grow_with_augment():
    def peak(augment):
        tracemalloc.start()
        next(iter(PuzzleDataset(PUZZLES / "evaluation", "test", augment=augment, test_set_mode=True)))
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1_000_000) < 1.2 * peak(1000)


def test_a_folder_with_training_and_evaluation_keeps_the_evaluation_answers_out_of_training():
    answers = {
        encode(pair.output).tobytes()
        for task in load_tasks(PUZZLES / "evaluation").values()
        for pair in task.test
    }
    for paths, leaks in [(PUZZLES, False), (PUZZLES / "evaluation", True)]:
        labels = {batch["labels"].byte().numpy().tobytes() for batch in PuzzleDataset(paths, **IN_ORDER)}
        assert bool(labels & answers) == leaks


def test_a_task_with_no_demos_gets_none_and_one_with_no_tests_is_not_evaluated():
    rng = np.random.default_rng(0)
    tasks = {
        "a": random_task(rng, demos=0, tests=2),
        "b": random_task(rng, demos=1),
        "c": random_task(rng, tests=0),
    }
    dataset = PuzzleDataset(tasks, "test", test_set_mode=True)
    assert [int((~batch.demo_mask).sum()) for batch in dataset] == [0, 0, 1]
    alone = PuzzleDataset({"a": tasks["a"]}, "test", test_set_mode=True, augment=1)
    assert [batch.train_out[:, :, 10].all() for batch in alone] == [True] * 4
    assert (
        next(iter(PuzzleDataset({"b": tasks["b"]}, global_batch_size=1, max_demos=0))).train_in.shape[1] == 0
    )
