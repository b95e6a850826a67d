import itertools
import json
import pickle
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from nbkit import SAMPLES, DataError, DataWarning, PuzzleDataset, create_dataloader
from tests.puzzles import plain
from tests.puzzles.plain import assert_same, collate, encode, random_groups, write_arrays

PUZZLES = SAMPLES / "puzzles"
FIXTURES = Path(__file__).parents[1] / "fixtures/v1"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def ids_of(batches):
    return [batch["puzzle_id"].tolist() for batch in batches]


@pytest.mark.parametrize("per_example", [True, False])
@pytest.mark.parametrize("mode", ["v3", "sequence"])
def test_batches_equal_a_plain_loaders_over_paths_epochs_and_ranks(tmp_path, rng, mode, per_example):
    sets = [random_groups(rng, 7), random_groups(rng, 5, first_id=100)]
    paths = [
        write_arrays(tmp_path / str(n), groups, per_example=per_example) for n, groups in enumerate(sets)
    ]
    dataset = PuzzleDataset(
        paths, "train", 3, 4, 2, rank=1, num_replicas=2, max_demos=2, output_mode=mode, pairs="last"
    )
    seeds = itertools.count(4)
    for _ in range(2):
        drawn = [batch for groups in sets for batch in plain.shuffled(groups, next(seeds), 4, repeats=2)]
        assert len(dataset) == len(drawn) == 5
        assert_same(dataset, [collate(batch[2:], mode, max_demos=2) for batch in drawn])
    assert dataset.local_batch_size == 2
    assert dataset.metadata["total_groups"] == 12


def test_a_long_epoch_is_the_same_across_blocks_and_sets_come_before_paths(tmp_path, rng):
    sets = {
        (path, name): random_groups(rng, 4, first_id=50 * n + 1)
        for n, (name, path) in enumerate(itertools.product("xy", "ab"))
    }
    for (path, name), groups in sets.items():
        write_arrays(tmp_path / path, groups, name=name, sets=["x", "y"])
    dataset = PuzzleDataset(
        [tmp_path / "a", tmp_path / "b"],
        seed=0,
        global_batch_size=7,
        epochs_per_iter=600,
        output_mode="sequence",
    )
    drawn = [
        batch for n, groups in enumerate(sets.values(), 1) for batch in plain.shuffled(groups, n, 7, 600)
    ]
    assert ids_of(dataset) == [[identifier for identifier, _ in batch] for batch in drawn]


def test_the_mask_is_the_targets_box_wherever_it_lies(tmp_path):
    pair = encode(np.zeros((2, 2), int), 27, 5), encode(np.zeros((3, 4), int), 27, 5)
    [batch] = create_dataloader(write_arrays(tmp_path, [[(1, [pair])]]), batch_size=1)
    assert batch.content_mask.nonzero()[:, 1:].tolist() == [
        [r, c] for r in range(27, 30) for c in range(5, 9)
    ]
    assert batch.demo_mask.all()


@pytest.fixture
def two_splits(tmp_path, rng):
    """Puzzle 1 has its demos in the train split. Puzzle 9 is not there."""
    pairs = [(encode(plain.random_grid(rng)), encode(plain.random_grid(rng))) for _ in range(9)]
    write_arrays(tmp_path, [[(2, pairs[:2])], [(1, pairs[2:4])]], per_example=False)
    write_arrays(tmp_path, [[(1, pairs[4:6])], [(9, pairs[6:])]], "test", per_example=False)
    return tmp_path, pairs


def test_each_test_pair_is_an_item_with_its_demos_from_the_train_split(two_splits):
    folder, pairs = two_splits
    expected = [(1, [*pairs[2:4], pairs[4]]), (1, [*pairs[2:4], pairs[5]]), (9, pairs[6:])]
    assert_same(create_dataloader(folder, "test", test_mode=True), [collate([each]) for each in expected])
    [mixed] = PuzzleDataset(folder, "test", global_batch_size=2, test_set_mode=False)
    assert_same([mixed], [collate(expected[1:] if mixed.task_id[0] == 1 else expected[:0:-1])])


def test_a_keyword_forces_where_demos_come_from(two_splits):
    folder, pairs = two_splits
    own = PuzzleDataset(folder, "test", test_set_mode=True, demos="own")
    assert_same(own, [collate([(1, pairs[4:6])]), collate([(9, pairs[6:])])])
    with pytest.raises(DataError, match="lacks the ids 9"):
        PuzzleDataset(folder, "test", test_set_mode=True, demos="train")


def test_an_id_that_several_training_puzzles_share_needs_a_choice(two_splits):
    folder, pairs = two_splits
    write_arrays(folder, [[(1, pairs[:2]), (1, pairs[2:4])]])
    write_arrays(folder, [[(1, pairs[4:6])]], "test")
    with pytest.raises(DataError, match=r'several puzzles .* ids 1.*demos="own"'):
        PuzzleDataset(folder, "test")
    dataset = PuzzleDataset(folder, "test", test_set_mode=True, demos="train")
    assert_same([next(iter(dataset))], [collate([(1, [*pairs[:2], pairs[4]])])])


def test_colliding_ids_are_offset_alike_in_both_splits_and_disjoint_ones_stay(tmp_path, rng):
    arrays = PUZZLES / "arrays"
    apart = write_arrays(tmp_path, random_groups(rng, 1, first_id=5000))
    options = {"test_set_mode": True, "output_mode": "sequence"}
    for split, paths in [("train", [arrays, arrays, apart]), ("test", [arrays, arrays])]:
        alone = sum(ids_of(PuzzleDataset(arrays, split, **options)), [])  # noqa: RUF017
        with pytest.warns(DataWarning, match="176 ids .* rise by 177"):
            dataset = PuzzleDataset(paths, split, **options)
        ids = np.ravel(ids_of(dataset)).tolist()
        assert ids[: 2 * len(alone)] == alone + [each + 177 for each in alone]
        assert ids[2 * len(alone) :][:1] == [5000] * (split == "train")
        assert max(ids) < dataset.metadata["num_puzzle_identifiers"]
        assert dataset.variant(alone[3] + 177) == dataset.variant(alone[3])


def test_test_mode_gives_each_item_once_over_four_ranks_and_resumes_on_three():
    def make(rank, ranks):
        return PuzzleDataset(
            PUZZLES,
            "test",
            rank=rank,
            num_replicas=ranks,
            test_set_mode=True,
            output_mode="sequence",
            augment=20,
        )

    whole = [(batch["puzzle_id"].item(), batch["inputs"].sum().item()) for batch in make(0, 1)]
    shares = [[(b["puzzle_id"].item(), b["inputs"].sum().item()) for b in make(rank, 4)] for rank in range(4)]
    assert shares == [whole[rank::4] for rank in range(4)]
    stopped = make(2, 4)
    assert len(list(itertools.islice(stopped, 5))) == 5
    for rank in range(3):
        resumed = make(rank, 3)
        resumed.load_state_dict(stopped.state_dict())
        assert ids_of(resumed) == [[identifier] for identifier, _ in whole[20 + rank :: 3]]


@pytest.mark.parametrize(("path", "augment"), [(PUZZLES / "arrays", 0), (PUZZLES / "training", 50)])
def test_training_resumes_with_another_number_of_ranks(path, augment):
    def make(rank, ranks):
        return PuzzleDataset(path, "train", 1, 12, 1, rank, ranks, output_mode="sequence", augment=augment)

    unbroken = make(0, 1)
    stream = [batch for _ in range(3) for batch in unbroken]
    stopped = make(1, 2)
    consumed = len([*stopped, *itertools.islice(stopped, 2)])
    ranks = [make(rank, 3) for rank in range(3)]
    for rank in ranks:
        rank.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    steps = zip(*([*rank, *rank] for rank in ranks), strict=True)
    assert_same(
        [{key: torch.cat([b[key] for b in step]) for key in step[0]} for step in steps], stream[consumed:]
    )


def test_a_state_is_refused_once_a_task_changes(tmp_path, rng):
    folder = shutil.copytree(PUZZLES / "evaluation", tmp_path / "moved")
    state = PuzzleDataset(PUZZLES / "evaluation", global_batch_size=4).state_dict()
    PuzzleDataset(folder, global_batch_size=4).load_state_dict(state)
    plain.write_json(folder / "crop-7.json", plain.random_task(rng))
    with pytest.raises(DataError, match="digest"):
        PuzzleDataset(folder, global_batch_size=4).load_state_dict(state)


def test_fewer_groups_than_a_batch():
    with pytest.raises(DataError, match=r"22 task.*epochs_per_iter=3"):
        PuzzleDataset(PUZZLES / "evaluation")
    assert len(list(PuzzleDataset(PUZZLES / "evaluation", epochs_per_iter=3))) == 1


@pytest.mark.parametrize("kind", ["sudoku", "maze"])
def test_sudoku_and_mazes_are_sequences_only(kind):
    groups = plain.read_arrays(PUZZLES / kind, "train")
    dataset = PuzzleDataset(PUZZLES / kind, global_batch_size=2, output_mode="sequence")
    assert_same(dataset, [collate(batch, "sequence") for batch in plain.shuffled(groups, 43, 2)])
    with pytest.raises(DataError, match=f'{kind} puzzles.*output_mode="sequence"'):
        PuzzleDataset(PUZZLES / kind, global_batch_size=2)


def test_pickling_after_iteration_copies_no_tokens():
    dataset = PuzzleDataset(PUZZLES / "arrays", "test", test_set_mode=True)
    first = list(dataset)
    pickled = pickle.dumps(dataset)
    assert len(pickled) < 20_000
    assert_same(pickle.loads(pickled), first)


@pytest.mark.parametrize("mode", ["v3", "sequence"])
def test_a_held_batch_is_never_overwritten_and_the_callers_edits_go_nowhere(mode):
    dataset, twin = (
        PuzzleDataset(PUZZLES, global_batch_size=8, output_mode=mode, augment=3) for _ in range(2)
    )
    copies = []
    for batch in twin:
        copies.append(pickle.loads(pickle.dumps(batch)))
        for tensor in batch.values() if mode == "sequence" else batch:
            tensor.fill_(1)
    assert_same(list(dataset), copies)


@pytest.mark.parametrize("options", [{}, {"num_colors": 13, "max_demos": 0}, {"output_mode": "sequence"}])
def test_a_device_is_sent_compact_data_and_widens_it_as_the_cpu_does(options):
    [compact] = PuzzleDataset(PUZZLES / "arrays", **options).sampler.batches(0, range(1))
    assert all(array.flags.c_contiguous and array.flags.writeable for array in compact.arrays)
    on_cpu = compact.expand()
    with mock.patch.object(torch.Tensor, "is_cpu", False):
        assert_same([compact.on_device(*map(torch.from_numpy, compact.arrays))], [on_cpu])
    if "output_mode" not in options:
        assert sum(each.nbytes for each in on_cpu) > 30 * sum(array.nbytes for array in compact.arrays)
        assert (on_cpu.test_in[:, :11].sum(dim=1) == 1).all() and not on_cpu.test_in[:, 11:].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 0, "num_replicas": 3}, "does not divide"),
        ({"output_mode": "sequnce"}, "did you mean 'sequence'"),
        ({"split": "tset"}, "no split 'tset'"),
        ({"img_size": 20}, "img_size=30"),
        ({"num_colors": 10}, "num_colors"),
        ({"augment": 5}, "augment needs ARC JSON"),
        ({"demos": "mine"}, "demos must be"),
        ({"dataset_paths": []}, "no path"),
        ({"dataset_paths": PUZZLES / "arrays/train"}, "a folder of splits.*arrays.$"),
        ({"dataset_paths": [PUZZLES / "arrays", PUZZLES / "maze"]}, "differ in"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        PuzzleDataset(**{"dataset_paths": PUZZLES / "arrays"} | options)


def test_version_1_of_a_build_and_of_a_state_still_open():
    """The task is in the fixture as JSON too, so the recipe of its variants is pinned as well."""
    arrays, tasks = FIXTURES / "puzzle_arrays", FIXTURES / "puzzle_tasks.json"
    states = json.loads((FIXTURES / "puzzle_states.json").read_text())
    options = {"global_batch_size": 2, "epochs_per_iter": 4, "img_size": 4, "output_mode": "sequence"}
    built, drawn = PuzzleDataset(arrays, **options), PuzzleDataset([], held_out=tasks, augment=2, **options)
    built.load_state_dict(states["arrays"])
    drawn.load_state_dict(states["json"])
    rest = list(built)
    assert_same(drawn, rest)
    assert ids_of(rest) == [[6, 5], [6, 3], [1, 2]]
    assert rest[0]["labels"][0].tolist() == [2, 7, 1, 0, 2, 7, 1, 0, 1, 1, 0, 0, 0, 0, 0, 0]
    assert built.variant(5).name == drawn.variant(5).name == "flip|||t6|||0658172439"


@pytest.mark.parametrize("layout", ["trm", "hrm", "topas"])
def test_real_arrays_have_every_mask_and_every_demo(real_data, layout):
    folder = real_data / "puzzle_arrays" / layout
    train = [puzzle for group in plain.read_arrays(folder, "train") for puzzle in group]
    assert_same(
        PuzzleDataset(folder, test_set_mode=True, drop_leaks=False), [collate([each]) for each in train]
    )
    tests = [
        (each, pair) for group in plain.read_arrays(folder, "test") for each, pairs in group for pair in pairs
    ]
    assert (len(train), len(tests)) == (144, 56)
    expected = [collate([(each, [*dict(train)[each], pair])]) for each, pair in tests]
    assert_same(PuzzleDataset(folder, "test", test_set_mode=True), expected)
