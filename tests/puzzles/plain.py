"""Plain, slow ways to write and read puzzle arrays, which share no code with nbkit."""

import hashlib
import itertools
import json

import numpy as np
import torch

ARC = [
    *("#000000", "#0074D9", "#FF4136", "#2ECC40", "#FFDC00"),
    *("#AAAAAA", "#F012BE", "#FF851B", "#7FDBFF", "#870C25"),
]
TURNS = [
    lambda grid: grid,
    np.rot90,
    lambda grid: np.rot90(grid, 2),
    lambda grid: np.rot90(grid, 3),
    np.fliplr,
    np.flipud,
    np.transpose,
    lambda grid: np.fliplr(np.rot90(grid)),
]


def random_grid(rng, most=30):
    return rng.integers(0, 10, rng.integers(1, most + 1, 2))


def random_task(rng, demos=3, tests=1, most=30):
    def pair():
        return {"input": random_grid(rng, most).tolist(), "output": random_grid(rng, most).tolist()}

    return {"train": [pair() for _ in range(demos)], "test": [pair() for _ in range(tests)]}


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))
    return path


def encode(grid, top=0, left=0):
    height, width = np.shape(grid)
    canvas = np.zeros((31, 31), np.uint8)
    canvas[top : top + height, left : left + width] = np.add(grid, 2)
    canvas[top + height, left : left + width] = canvas[top : top + height, left + width] = 1
    return canvas[:30, :30].ravel()


def locate(tokens):
    """A canvas's grid, and its top and left."""
    canvas = np.reshape(tokens, (30, 30))
    rows, columns = np.nonzero(canvas >= 2)
    return (
        canvas[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1] - 2,
        rows.min(),
        columns.min(),
    )


def random_groups(rng, count, first_id=1, pairs=(1, 7)):
    """Groups of puzzles, each (id, [(input tokens, label tokens), ...])."""
    ids = iter(range(first_id, 10**6))

    def puzzle():
        return next(ids), [
            (encode(random_grid(rng)), encode(random_grid(rng))) for _ in range(rng.integers(*pairs))
        ]

    return [[puzzle() for _ in range(rng.integers(1, 4))] for _ in range(count)]


def write_arrays(folder, groups, split="train", per_example=True, name=None, **metadata):
    puzzles = [puzzle for group in groups for puzzle in group]
    rows = [(identifier, *pair) for identifier, pairs in puzzles for pair in pairs]
    arrays = {
        "inputs": np.array([row[1] for row in rows]),
        "labels": np.array([row[2] for row in rows]),
        "puzzle_identifiers": np.int32([each[0] for each in (rows if per_example else puzzles)]),
        "puzzle_indices": np.cumsum([0] + [len(pairs) for _, pairs in puzzles], dtype=np.int32),
        "group_indices": np.cumsum([0] + [len(group) for group in groups], dtype=np.int32),
    }
    identifiers = int(arrays["puzzle_identifiers"].max()) + 1
    defaults = {
        "seq_len": 900,
        "vocab_size": 12,
        "sets": [name or split],
        "num_puzzle_identifiers": identifiers,
    }
    write_json(folder / split / "dataset.json", defaults | metadata)
    for field, array in arrays.items():
        np.save(folder / split / f"{name or split}__{field}.npy", array)
    return folder


def read_arrays(folder, split):
    """The inverse of `write_arrays`, for one set."""
    [name] = json.loads((folder / split / "dataset.json").read_text())["sets"]
    fields = ("inputs", "labels", "puzzle_identifiers", "puzzle_indices", "group_indices")
    inputs, labels, ids, starts, bounds = (
        np.load(folder / split / f"{name}__{field}.npy") for field in fields
    )
    puzzles = [
        (
            int(ids[start if len(ids) == len(inputs) else at]),
            list(zip(inputs[start:end], labels[start:end], strict=True)),
        )
        for at, (start, end) in enumerate(itertools.pairwise(starts))
    ]
    return [puzzles[start:end] for start, end in itertools.pairwise(bounds)]


def one_hot(tokens):
    planes = np.zeros((11, 900), np.float32)
    planes[np.where(tokens >= 2, tokens.astype(int) - 2, 10), np.arange(900)] = 1
    return torch.from_numpy(planes).view(11, 30, 30)


def item(identifier, demos, test, max_demos=3):
    slots = (demos + [(np.zeros(900, int),) * 2] * max_demos)[:max_demos]
    return (
        *(torch.stack([one_hot(pair[role]) for pair in slots]) for role in range(2)),
        *map(one_hot, test),
        torch.tensor([slot >= len(demos) for slot in range(max_demos)]),
        torch.tensor(identifier, dtype=torch.int32),
        torch.tensor(test[1] >= 2).view(30, 30),
    )


def collate(puzzles, mode="v3", max_demos=3):
    if mode == "v3":
        items = [item(identifier, pairs[:-1], pairs[-1], max_demos) for identifier, pairs in puzzles]
        return tuple(map(torch.stack, zip(*items, strict=True)))
    rows = [(*pairs[-1], identifier) for identifier, pairs in puzzles]
    columns = (torch.tensor(np.array(column, np.int64)) for column in zip(*rows, strict=True))
    return dict(zip(("inputs", "labels", "puzzle_id"), columns, strict=True))


def shuffled(groups, seed, size, repeats=1):
    """One set's global batches, drawing one puzzle at a time. Pass n of a loader has the seed plus n."""
    rng = np.random.Generator(np.random.Philox(seed=seed))
    order = [group for _ in range(repeats) for group in rng.permutation(len(groups))]
    drawn = [groups[group][rng.integers(len(groups[group]))] for group in order]
    return [drawn[start : start + size] for start in range(0, len(drawn) - size + 1, size)]


def splitmix(key, position):
    bits = (key + (position + 1) * 0x9E3779B97F4A7C15) % 2**64
    for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)]:
        bits = (bits ^ bits >> shift) * factor % 2**64
    return bits ^ bits >> 31


def with_random_pairs(groups, seed, earlier_passes, size, repeats=1):
    """As `shuffled`, but each puzzle's pairs are drawn from a hat. The first out is the target, put last."""
    digest = hashlib.sha256(f"{seed}\0pairs\0{earlier_passes}".encode()).digest()
    keys = (splitmix(int.from_bytes(digest[:8], "little"), item) for item in itertools.count())

    def drawn(identifier, pairs):
        key, hat = next(keys), list(pairs)
        target, *demos = [hat.pop(splitmix(key, slot) % len(hat)) for slot in range(len(pairs))]
        return identifier, [*demos, target]

    batches = shuffled(groups, seed + earlier_passes + 1, size, repeats)
    return [[drawn(*puzzle) for puzzle in batch] for batch in batches]


def in_test_batches(puzzles, size, ranks):
    """Each rank's batches, with blank puzzles after the last until all have as many."""
    blank = (0, [(np.zeros_like(puzzles[0][1][0][0]),) * 2])
    padded = puzzles + [blank] * (-len(puzzles) % (size * ranks))
    batches = [padded[start : start + size] for start in range(0, len(padded), size)]
    return [batches[rank::ranks] for rank in range(ranks)]


def assert_same(ours, theirs):
    ours, theirs = list(ours), list(theirs)
    assert len(ours) == len(theirs) > 0
    for a, b in zip(ours, theirs, strict=True):
        assert len(a) == len(b)
        for key in b if isinstance(b, dict) else range(7):
            assert a[key].dtype == b[key].dtype and a[key].is_contiguous()
            assert torch.equal(a[key], b[key]), key
