"""What to draw side by side: a task, the model's view of it, a match between sets, and a prediction."""

from collections.abc import Sequence

import numpy as np

from nbkit.puzzles.audit import Match
from nbkit.puzzles.catalog import Example, Item, cropped
from nbkit.puzzles.drawing import Column, Sheet, Tile
from nbkit.puzzles.grids import BLACK, SYMMETRY_NAMES, Variant, box_of
from nbkit.puzzles.score import wrong_cells
from nbkit.puzzles.tasks import Pair

_SMALL, _MEDIUM, _LARGE = 90, 150, 360


def titles(examples: Sequence[Example]) -> list[str]:
    demos = sum(example.role != "test" for example in examples)
    marks = [" (dropped)" if example.role == "dropped" else "" for example in examples]
    return [f"demo {at}{mark}" if at < demos else f"test {at - demos}" for at, mark in enumerate(marks)]


def origin(variant: Variant | None) -> str:
    if variant is None:
        return "as stored, since there is no identifiers.json to undo it by"
    if variant == Variant(variant.task):
        return "as written"
    return f"{SYMMETRY_NAMES[variant.symmetry]}, colours 0123456789 → {''.join(map(str, variant.colours))}"


def grids(example: Example, kind: str, undo: Variant | None = None) -> list[np.ndarray]:
    """A pair's tokens as people see them: for ARC, off the canvas, and with any `undo` undone."""
    if kind != "arc":
        return list(example[1:])
    pair = [cropped(canvas) for canvas in example[1:]]
    # A damaged grid has holes, which have no colour to undo.
    return [undo.undo(grid - BLACK) + BLACK if undo and (grid >= BLACK).all() else grid for grid in pair]


def task_sheet(pairs: Sequence[tuple[str, list[np.ndarray]]], compare: bool) -> Sheet:
    columns = []
    for title, (before, after) in pairs:
        dots, note = None, ""
        if compare and after.size:
            dots = before != after if before.shape == after.shape else None
            note = ", reshaped" if dots is None else f", {dots.sum()} changed"
        size = _LARGE if len(pairs) == 1 else _MEDIUM if len(pairs) > 3 else 210
        tiles = [
            Tile(before, _sized("input", before), size),
            Tile(after, _sized("output", after) + note, size, dots),
        ]
        # A pair on its own is large, and lies side by side.
        columns += (
            [Column(title, tiles)] if len(pairs) > 1 else [Column(title, tiles[:1]), Column("", tiles[1:])]
        )
    return columns


def model_sheet(examples: Sequence[Example], item: Item, kind: str, variant: Variant | None) -> Sheet:
    """Each pair of the task, above what the item holds of it. `examples` end with the item's test."""
    *demos, test = examples
    *slots, target = item.examples
    columns = []
    for at in range(max(len(demos), len(slots))):
        source = grids(demos[at], kind, variant) if at < len(demos) else [np.zeros((0, 0), int)] * 2
        if at >= len(slots):
            columns.append(Column(f"demo {at}: dropped", _source_tiles(source, faded=True)))
        elif slots[at].role == "padded":
            tiles = [Tile(grid) for grid in source] + [Tile(grid, "all padding") for grid in slots[at][1:]]
            columns.append(Column(f"slot {at}: padded", tiles))
        else:
            columns.append(Column(f"demo {at}", _source_tiles(source) + _tensor_tiles(slots[at], kind)))
    question, answer = _tensor_tiles(target, kind)
    answer = answer._replace(
        caption=f"target, {item.loss_mask.sum()} cells in the loss", frame=box_of(item.loss_mask)
    )
    tiles = [*_source_tiles(grids(test, kind, variant)), question, answer]
    # The test comes before the dropped demos, which may be many. With no slots, it has the width to itself.
    tested = [Column("test", tiles)] if slots else [Column("test", tiles[::2]), Column("", tiles[1::2])]
    return [*columns[: len(slots)], *tested, *columns[len(slots) :]]


def match_sheet(match: Match) -> Sheet:
    return [
        Column(
            name,
            [
                Tile(grid + BLACK, _sized(role, grid), 120)
                for role, grid in zip(Pair._fields, pair, strict=True)
                if grid is not None
            ],
        )
        for both in match.pairs[:3]
        for name, pair in zip((match.left, match.right), both, strict=True)
    ]


def attempt_tile(grid: np.ndarray | None, answer: np.ndarray | None, size: int = _MEDIUM) -> Tile:
    """An attempt, with a dot on each wrong cell."""
    if grid is None:
        return Tile(np.zeros((0, 0), int), "none made")
    if answer is None:
        return Tile(grid + BLACK, _sized("", grid), size)
    wrong = wrong_cells(grid, answer)
    if wrong == np.inf:
        return Tile(grid + BLACK, _sized("wrong shape,", grid), size)
    return Tile(grid + BLACK, f"{wrong:.0f} wrong" if wrong else "right", size, grid != answer)


def prediction_sheet(pair: Pair, runs: Sequence[tuple[str, Sequence[np.ndarray | None]]]) -> Sheet:
    size = 210 if len(runs) == 1 else 125
    answer = np.zeros((0, 0), int) if pair.output is None else pair.output
    columns = [
        Column(title, [Tile(grid + BLACK, _sized("", grid), size)])
        for title, grid in [("input", pair.input), ("answer", answer)]
    ]
    for name, attempts in runs:
        columns += [
            Column(f"{name} {at}", [attempt_tile(grid, pair.output, size)])
            for at, grid in enumerate(attempts, 1)
        ]
    return columns


def votes_sheet(ranked: Sequence[tuple[np.ndarray, int]], answer: np.ndarray | None, most: int = 6) -> Sheet:
    """The leaders, and the true answer wherever it came."""
    return [
        Column(f"#{rank}: {count:,} vote{'s' * (count > 1)}", [attempt_tile(grid, answer, 100)])
        for rank, (grid, count) in enumerate(ranked, 1)
        if rank <= most or (answer is not None and np.array_equal(grid, answer))
    ]


def _sized(role: str, grid: np.ndarray) -> str:
    return f"{role} {grid.shape[0]}×{grid.shape[1]}".strip() if grid.size else f"{role} not known".strip()


def _source_tiles(pair: Sequence[np.ndarray], faded: bool = False) -> list[Tile]:
    roles = zip(("source input", "source output"), pair, strict=True)
    return [Tile(grid, _sized(role, grid), _SMALL, faded=faded) for role, grid in roles]


def _tensor_tiles(example: Example, kind: str) -> list[Tile]:
    top, left, _, _ = box_of(example.input >= BLACK)
    shift = f", shifted {top}↓ {left}→" if kind == "arc" and (top or left) else ""
    size = _MEDIUM if kind == "arc" else 270
    return [Tile(example.input, f"input{shift}", size), Tile(example.output, "output", size)]
