"""Synthetic puzzles: ARC tasks from eleven rules, as JSON and as arrays, and a few Sudokus and mazes."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from nbkit.puzzles.build import build_puzzles

Grids = tuple[np.ndarray, np.ndarray]
# A rule takes three colours, which hold for a whole task, and makes one input and its output.
Rule = Callable[[Generator, np.ndarray], Grids]


def speckles(rng: Generator, colours: np.ndarray, low: int, high: int, share: float) -> np.ndarray:
    shape = rng.integers(low, high + 1, 2)
    grid = rng.choice(colours, shape) * (rng.random(shape) < share)
    grid[0, : len(colours)] = colours
    return grid


def rectangles(rng: Generator, margin: int = 1) -> np.ndarray:
    """A mask of two or three rectangles that keep apart."""
    mask = np.zeros(rng.integers(10, 16, 2), bool)
    for _ in range(30):
        height, width = rng.integers(3, 6, 2)
        top, left = rng.integers(1, len(mask) - height), rng.integers(1, mask.shape[1] - width)
        box = np.s_[top : top + height, left : left + width]
        if ndimage.label(mask)[1] < 3 and not grow(mask, margin)[box].any():
            mask[box] = True
    return mask


def grow(mask: np.ndarray, steps: int = 1) -> np.ndarray:
    return ndimage.binary_dilation(mask, np.ones((3, 3)), steps)


def mirror(rng: Generator, colours: np.ndarray) -> Grids:
    grid = speckles(rng, colours, 3, 6, 0.6)
    return grid, np.hstack([grid, grid[:, ::-1]])


def rotate(rng: Generator, colours: np.ndarray) -> Grids:
    grid = speckles(rng, colours, 3, 7, 0.7)
    return grid, np.rot90(grid)


def enlarge(rng: Generator, colours: np.ndarray) -> Grids:
    grid = speckles(rng, colours, 3, 5, 0.6)
    return grid, np.kron(grid, np.ones((2, 2), int))


def fractal(rng: Generator, colours: np.ndarray) -> Grids:
    grid = speckles(rng, colours[:2], 3, 4, 0.5)
    return grid, np.kron(grid > 0, grid)


def recolour(rng: Generator, colours: np.ndarray) -> Grids:
    grid = speckles(rng, colours, 4, 8, 0.6)
    table = np.arange(10)
    table[colours] = np.roll(colours, 1)
    return grid, table[grid]


def gravity(rng: Generator, colours: np.ndarray) -> Grids:
    grid = speckles(rng, colours, 5, 9, 0.25)
    return grid, np.take_along_axis(grid, np.argsort(grid > 0, axis=0, kind="stable"), axis=0)


def crop(rng: Generator, colours: np.ndarray) -> Grids:
    shape = speckles(rng, colours, 3, 6, 0.7)
    shape[-1, -1] = colours[0]
    return np.pad(shape, rng.integers(1, 7, (2, 2))), shape


def outline(rng: Generator, colours: np.ndarray) -> Grids:
    mask = rectangles(rng, margin=2)
    return mask * colours[0], np.where(mask, colours[0], grow(mask) * colours[1])


def fill(rng: Generator, colours: np.ndarray) -> Grids:
    mask = rectangles(rng)
    inside = ndimage.binary_erosion(mask)
    return (mask & ~inside) * colours[0], np.where(inside, colours[1], mask * colours[0])


def denoise(rng: Generator, colours: np.ndarray) -> Grids:
    mask = rectangles(rng)
    noise = (rng.random(mask.shape) < 0.1) & ~mask
    return mask * colours[0] + noise * colours[1], mask * colours[0]


def connect(rng: Generator, colours: np.ndarray) -> Grids:
    dots = np.zeros(rng.integers(7, 13, 2), int)
    lines = dots.copy()
    for row, colour in zip(rng.choice(len(dots), 3, replace=False), colours, strict=True):
        left, right = rng.integers(3), dots.shape[1] - 1 - rng.integers(3)
        dots[row, [left, right]] = lines[row, left : right + 1] = colour
    return dots, lines


RULES = [connect, crop, denoise, enlarge, fill, fractal, gravity, mirror, outline, recolour, rotate]


def task(rng: Generator, rule: Rule) -> dict[str, list]:
    colours, turns = rng.permutation(9)[:3] + 1, rng.integers(4)
    counts = {"train": rng.choice([2, 3, 4, 5], p=[0.3, 0.5, 0.15, 0.05]), "test": 1 + (rng.random() < 0.15)}
    pairs = {
        role: [[np.rot90(grid, turns) for grid in rule(rng, colours)] for _ in range(count)]
        for role, count in counts.items()
    }
    return {role: [{"input": a.tolist(), "output": b.tolist()} for a, b in pairs[role]] for role in pairs}


def sudoku(rng: Generator) -> Grids:
    rows, columns = (
        np.concatenate([3 * band + rng.permutation(3) for band in rng.permutation(3)]) for _ in range(2)
    )
    solution = rng.permutation(9)[(3 * rows[:, None] + rows[:, None] // 3 + columns) % 9] + 2
    return np.where(rng.random((9, 9)) < 0.55, solution, 1), solution


def maze(rng: Generator) -> Grids:
    """Carved depth first. The trail that first reaches the goal is the only path to it."""
    wall, free, start, goal, path = range(1, 6)
    grid, trail, ends = np.full((30, 30), wall), [(1, 1)], {(1, 1): start, (27, 27): goal}
    route = []
    while trail:
        row, column = trail[-1]
        grid[row, column] = ends.get((row, column), free)
        if grid[row, column] == goal:
            route = trail[1:-1]
        steps = [(row + down, column + right) for down, right in [(0, 2), (2, 0), (0, -2), (-2, 0)]]
        steps = [step for step in steps if min(step) > 0 and max(step) < 29 and grid[step] == wall]
        if steps:
            step = steps[rng.integers(len(steps))]
            trail += [((row + step[0]) // 2, (column + step[1]) // 2), step]
            grid[trail[-2]] = free
        else:
            del trail[-2:]
    solved = grid.copy()
    solved[tuple(np.transpose(route))] = path
    return grid, solved


def write_boards(folder: Path, boards: list[Grids], vocabulary: int) -> None:
    """One board a group, all with id 0, as TRM's builders write them."""
    folder.mkdir(parents=True)
    inputs, labels = np.array(boards, np.uint8).reshape(len(boards), 2, -1).swapaxes(0, 1)
    steps = np.arange(len(boards) + 1, dtype="<i4")
    arrays = {"inputs": inputs, "labels": labels, "puzzle_identifiers": 0 * steps[1:]}
    for field, array in (arrays | {"puzzle_indices": steps, "group_indices": steps}).items():
        np.save(folder / f"all__{field}.npy", array)
    metadata = {"pad_id": 0, "ignore_label_id": 0, "blank_identifier_id": 0, "num_puzzle_identifiers": 1}
    metadata |= {"vocab_size": vocabulary, "seq_len": inputs.shape[1], "mean_puzzle_examples": 1.0}
    metadata |= {"total_groups": len(boards), "total_puzzles": len(boards), "sets": ["all"]}
    (folder / "dataset.json").write_text(json.dumps(metadata, indent=1) + "\n", newline="\n")


def write(root: Path) -> None:
    folder, rng = root / "puzzles", np.random.default_rng(6)
    shutil.rmtree(folder, ignore_errors=True)
    for name, numbers in [("training", range(1, 7)), ("evaluation", range(7, 9))]:
        (folder / name).mkdir(parents=True)
        for rule in RULES:
            for number in numbers:
                text = json.dumps(task(rng, rule), separators=(",", ":")) + "\n"
                (folder / name / f"{rule.__name__}-{number}.json").write_text(text, newline="\n")
    training, evaluation = folder / "training", folder / "evaluation"
    build_puzzles(training, folder / "arrays", held_out=evaluation, augment=1)
    write_boards(folder / "sudoku/train", [sudoku(rng) for _ in range(8)], vocabulary=11)
    write_boards(folder / "maze/train", [maze(rng) for _ in range(4)], vocabulary=6)
