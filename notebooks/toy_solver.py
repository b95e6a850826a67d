"""A small ARC solver that stands in for a model: it sees a batch's demos and test input, never the answer.

It looks for one or two simple steps that explain every demo. Failing that, it copies each cell from the
demo cell with the most similar surroundings. Like a model, it has its biases (things fall only downwards
and mirror only to the right), so it answers a task's variants differently and voting has work to do.
"""

import itertools

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

PADDING = 10


def trim(grid):
    rows, columns = np.nonzero(grid)
    return grid[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1] if len(rows) else grid


STEPS = [
    lambda grid: grid,
    np.rot90,
    np.fliplr,
    np.flipud,
    trim,
    lambda grid: grid.repeat(2, 0).repeat(2, 1),
    lambda grid: np.hstack([grid, np.fliplr(grid)]),
    lambda grid: np.take_along_axis(grid, np.argsort(grid > 0, axis=0, kind="stable"), axis=0),
]


def surroundings(grid):
    """Each cell's 5×5 neighbourhood. Nearer cells are repeated, so that they count for more."""
    weights = np.pad(np.pad([[10]], 1, constant_values=2), 1, constant_values=1)
    return sliding_window_view(np.pad(grid, 2), (5, 5)).reshape(-1, 25).repeat(weights.ravel(), axis=1)


def solve(demos, question):
    for first, second in itertools.product(STEPS, repeat=2):
        if demos and all(np.array_equal(second(first(before)), after) for before, after in demos):
            return second(first(question))
    if not demos or any(before.shape != after.shape for before, after in demos):
        return question
    seen = np.concatenate([surroundings(before) for before, _ in demos])
    outcomes = np.concatenate([after.ravel() for _, after in demos])
    known, asked = (
        np.eye(10, dtype=np.float32)[x].reshape(len(x), -1) for x in (seen, surroundings(question))
    )
    return outcomes[(asked @ known.T).argmax(axis=1)].reshape(question.shape)


def predict(batch):
    """One-hot answers shaped like `batch.test_out`, each drawn from the corner where its input starts."""
    demo_in, demo_out, test_in = (grids.cpu().numpy().argmax(axis=-3) for grids in batch[:3])
    answers = np.full_like(test_in, PADDING)
    for row, canvas in enumerate(test_in):
        filled = ~batch.demo_mask[row].cpu().numpy()
        demos = zip(demo_in[row, filled], demo_out[row, filled], strict=True)
        answer = solve(
            [(off_canvas(before), off_canvas(after)) for before, after in demos], off_canvas(canvas)
        )
        top, left = np.argwhere(canvas != PADDING)[0]
        room = answers[row, top:, left:][: len(answer), : answer.shape[1]]
        room[:] = answer[: len(room), : room.shape[1]]
    return torch.nn.functional.one_hot(torch.from_numpy(answers), PADDING + 1).movedim(-1, 1).bool()


def off_canvas(canvas):
    return PADDING - trim(PADDING - canvas)
