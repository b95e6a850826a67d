"""What to draw of puzzles: a task, the model's view of it, a match, a prediction, and a set's statistics."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from nbkit.analysis.puzzles.audit import Shared
from nbkit.analysis.puzzles.catalog import Pick, Puzzle
from nbkit.analysis.puzzles.score import wrong_cells
from nbkit.core.errors import counted
from nbkit.plots.grids import Block, Row, Sheet, Style, Tile, Tone
from nbkit.plots.style import BLUE, GREY, add_marks, label, new_figure, unthemed
from nbkit.puzzles.grids import BLACK, SYMMETRY_NAMES, Variant, box_of, cropped, turn
from nbkit.puzzles.leaks import upright
from nbkit.puzzles.loader import NO_PAIR
from nbkit.puzzles.tasks import Pair

CARDS_ACROSS = 6
_MOST_SHARED, _MOST_VOTED = 4, 6
_NO_GRID = np.zeros((0, 0), int)
_STRIDE = 1 << 12  # between the places of two rows; no grid is as wide

Ranked = Sequence[tuple[np.ndarray, int]]


def titles(puzzle: Puzzle, max_demos: int) -> list[str]:
    if puzzle.at_random:
        return [f"pair {at}" for at in range(len(puzzle.pairs))]
    demos = [f"demo {at}" if at < max_demos else f"demo {at} (dropped)" for at in range(puzzle.demos)]
    return demos + [f"test {at}" for at in range(len(puzzle.pairs) - puzzle.demos)]


def origin(variant: Variant | None) -> str:
    if variant is None:
        return "as stored, since there is no identifiers.json to undo it by"
    if variant == Variant(variant.task):
        return "as written"
    return f"{SYMMETRY_NAMES[variant.symmetry]}, colours 0123456789 → {''.join(map(str, variant.colours))}"


def grids(canvases: np.ndarray, kind: str, undo: Variant | None = None) -> list[np.ndarray]:
    """A pair's tokens as people see them: for ARC, off the canvas, and with any `undo` undone."""
    if kind != "arc":
        return list(canvases)
    pair = map(cropped, canvases)
    # A damaged grid has holes, which have no colour to undo.
    return [undo.undo(grid - BLACK) + BLACK if undo and (grid >= BLACK).all() else grid for grid in pair]


def card(title: str, pair: Sequence[np.ndarray], tone: Tone = "plain") -> Block:
    return Block(
        title, [Row([Tile(grid, share=1 / (2 * CARDS_ACROSS)) for grid in [*pair, _NO_GRID][:2]])], tone
    )


def task_sheet(pairs: Sequence[tuple[str, list[np.ndarray]]], compare: bool) -> Sheet:
    """Each input above its output. One or two pairs have the room to lie side by side."""
    side_by_side = len(pairs) <= 2
    across = 2 * len(pairs) if side_by_side else min(len(pairs), 6)
    blocks = []
    for title, (before, after) in pairs:
        dots, note = None, ""
        if compare and after.size:
            dots = before != after if before.shape == after.shape else None
            note = ", reshaped" if dots is None else f", {dots.sum()} changed"
        tiles = [
            Tile(before, _sized("input", before), 1 / across),
            Tile(after, _sized("output", after) + note, 1 / across, dots),
        ]
        rows = [Row(tiles)] if side_by_side else [Row([tile]) for tile in tiles]
        blocks.append(Block(title, rows, snug=True))
    return Sheet(blocks, dot="differs from the input")


def model_sheet(puzzle: Puzzle, pick: Pick, fed: np.ndarray, mask: np.ndarray, kind: str, most: int) -> Sheet:
    """Each pair that is `fed`, under its source. Then those left out, to `most` blocks in all."""
    slots = pick.demos[: len(fed) - 1]
    share = 1 / 4 if len(slots) < 4 else 1 / 5

    def source(pair: int, share: float = share / 2) -> list[Tile]:
        return _source_tiles(puzzle.pairs[pair], kind, puzzle.variant, share)

    def block(role: str, pair: int, *rows: list[Tile]) -> Block:
        return Block(f"{role}: pair {pair}" if puzzle.at_random else role, list(map(Row, rows)))

    blocks = []
    for at, pair in enumerate(slots):
        if pair == NO_PAIR:
            tiles = [
                Tile(_NO_GRID, "no demo left", share),
                *(Tile(grid, "all padding", share) for grid in fed[at]),
            ]
            blocks.append(Block(f"slot {at}: padded", [Row([tile]) for tile in tiles]))
        else:
            question, answer = _tensor_tiles(fed[at], kind, share)
            blocks.append(block(f"demo {at}", pair, source(pair), [question], [answer]))
    question, answer = _tensor_tiles(fed[-1], kind, share)
    answer = answer._replace(caption=f"target, {counted(mask.sum(), 'cell')} in the loss", frame=box_of(mask))
    rows = (
        [source(pick.target), [question], [answer]]
        if slots
        else [[*source(pick.target, share), question, answer]]
    )
    blocks.append(block("test", pick.target, *rows))
    left_out = [at for at in range(puzzle.demos + puzzle.at_random) if at not in (*slots, pick.target)]
    for at in left_out[: most - len(blocks)]:
        name = f"pair {at}: not drawn" if puzzle.at_random else f"demo {at}: dropped"
        blocks.append(Block(name, [Row(source(at))], "dropped"))
    return Sheet(blocks)


def match_block(shared: Shared, set_names: Sequence[str]) -> Block:
    """A row for each of the two tasks, with the pairs that they share one above the other."""
    match, rows = shared.match, []
    for side, name in enumerate((match.left, match.right)):
        tiles, share = [], 1 / (2 * _MOST_SHARED)
        for number, both in enumerate(match.pairs[:_MOST_SHARED]):
            pair, symmetry = both[side], upright(both[side])
            for role, grid in zip(Pair._fields, map(np.asarray, pair), strict=True):
                places = _turned_back(_places(turn(grid, symmetry)), symmetry) + number * _STRIDE**2
                tiles.append(Tile(grid + BLACK, _sized(role, grid), share, places=places))
        tiles += [Tile(_NO_GRID, share=share)] * (2 * _MOST_SHARED - len(tiles))  # a line a match
        rows.append(Row(tiles, f"{name} in {set_names[side]}"))
    cut = f" ({_MOST_SHARED} of {len(match.pairs)} pairs drawn)" if len(match.pairs) > _MOST_SHARED else ""
    return Block(shared.text + cut, rows)


def prediction_sheet(
    pair: Pair, runs: Sequence[tuple[str, Sequence[np.ndarray | None]]], ranked: Ranked
) -> Sheet:
    """The attempts of one run in a row, or of two runs one above the other. Then the votes, if any."""
    share = 1 / 4 if len(runs) == 1 else 1 / 3
    expected = _NO_GRID if pair.output is None else pair.output
    question = Tile(pair.input + BLACK, _sized("input", pair.input), share)
    answer = Tile(expected + BLACK, _sized("answer", expected), share)
    tried = []
    for name, attempts in runs:
        tiles = [_attempt(f"attempt {at}", grid, pair.output, share) for at, grid in enumerate(attempts, 1)]
        if len(runs) > 1:
            tiles = [tile._replace(caption=f"{tile.caption} · {name}") for tile in tiles]
        tried.append(tiles)
    if len(runs) == 1:
        rows, answer_at = [Row([question, answer, *tried[0]])], 1
    else:
        rows, answer_at = [Row([question, *tried[0]]), Row([answer, *tried[1]])], 3
    # The leaders, and the true answer wherever it came.
    voted = [
        _attempt(f"#{rank}, {counted(count, 'vote')}", grid, pair.output, 1 / (_MOST_VOTED + 1))
        for rank, (grid, count) in enumerate(ranked, 1)
        if rank <= _MOST_VOTED or np.array_equal(grid, expected)
    ]
    if voted:
        rows.append(Row(voted, f"The votes, over {counted(len(ranked), 'distinct grid')}"))
    return Sheet([Block("", rows, anchor=answer_at if expected.size else 0)], dot="wrong cell")


def plot_dataset(pairs: pd.DataFrame, tasks: pd.DataFrame, style: Style) -> Figure:
    """From a Catalog's two tables."""
    arc = style.kind == "arc"
    figure = new_figure(5.4 if arc else 2.8)
    axes = figure.subplot_mosaic("iod;ccn" if arc else "c")
    lowest = BLACK if arc else 1
    tokens = [column for column in pairs if isinstance(column, int) and column >= lowest]
    counts = pairs[tokens].sum()
    shares = counts / counts.sum()
    colours = [unthemed(style.palette[token % len(style.palette)]) for token in counts.index]
    bars = axes["c"].bar(list(map(style.name, counts.index)), shares, color=colours, edgecolor=GREY, lw=0.6)
    axes["c"].bar_label(bars, [f"{share:.1%}" for share in shares], fontsize=7)
    tips = [
        f"{style.describe(token)}: {counted(n, 'cell')}, {shares[token]:.1%}" for token, n in counts.items()
    ]
    add_marks(axes["c"], range(len(shares)), shares, tips, shape="column")
    axes["c"].yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes["c"].margins(y=0.1)
    title = f"Cells by {'colour' if arc else 'token'}, in {counted(len(pairs), 'pair')}"
    label(axes["c"], title, y="share of cells")
    if not arc:
        return figure
    longest = tasks.side.max()
    for role in ("input", "output"):
        sizes = pairs[pairs[f"{role}_width"] > 0].value_counts([f"{role}_width", f"{role}_height"])
        widths, tall = np.reshape(list(sizes.index), (-1, 2)).T
        axes[role[0]].scatter(widths, tall, 4 + 110 * sizes / sizes.max(), BLUE, alpha=0.6, linewidths=0)
        tips = [f"{height}×{width}: {counted(count, 'grid')}" for (width, height), count in sizes.items()]
        add_marks(axes[role[0]], widths, tall, tips)
        axes[role[0]].set(xlim=(0, longest + 1), ylim=(0, longest + 1))
        label(axes[role[0]], f"{role.title()} sizes", "width (a larger dot is more grids)", "height")
    for key, column, title in [("d", "demos", "Demos a task"), ("n", "colours", "Colours a task")]:
        frequency = tasks[column].value_counts()
        axes[key].bar(frequency.index, frequency, color=BLUE)
        tips = [f"{counted(n, 'task')} with {counted(value, column[:-1])}" for value, n in frequency.items()]
        add_marks(axes[key], frequency.index, frequency, tips, shape="column")
        label(axes[key], title, column, "tasks")
    for key in "iodn":
        for axis in (axes[key].xaxis, axes[key].yaxis):
            axis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return figure


def _attempt(name: str, grid: np.ndarray | None, answer: np.ndarray | None, share: float) -> Tile:
    """An attempt, with a dot on each wrong cell."""
    if grid is None:
        return Tile(_NO_GRID, f"{name}: none made", share)
    if answer is None:
        return Tile(grid + BLACK, _sized(f"{name}:", grid), share)
    wrong = wrong_cells(grid, answer)
    if wrong == np.inf:
        return Tile(grid + BLACK, _sized(f"{name}: wrong shape,", grid), share, tone="bad")
    if wrong:
        return Tile(grid + BLACK, f"{name}: {wrong:.0f} wrong", share, grid != answer, tone="bad")
    return Tile(grid + BLACK, f"{name}: right", share, tone="good")


def _sized(role: str, grid: np.ndarray) -> str:
    return f"{role} {grid.shape[0]}×{grid.shape[1]}" if grid.size else f"{role} unknown"


def _places(grid: np.ndarray) -> np.ndarray:
    height, width = grid.shape
    return np.add.outer(np.arange(height) * _STRIDE, np.arange(width))


def _turned_back(grid: np.ndarray, symmetry: int) -> np.ndarray:
    original = np.empty(turn(grid, symmetry).shape, grid.dtype)
    turn(original, symmetry)[...] = grid  # a view, so this fills `original`
    return original


def _source_tiles(pair: np.ndarray, kind: str, variant: Variant | None, share: float) -> list[Tile]:
    """A pair as written. Each cell has the place on the canvas that the variant takes it to."""
    tiles = []
    for role, canvas, grid in zip(("source", "→"), pair, grids(pair, kind, variant), strict=True):
        places = _places(canvas)
        if kind == "arc":
            places = box_of(canvas >= BLACK).cut(places)
            if variant and (grid >= BLACK).all():
                places = _turned_back(places, variant.symmetry)
        tiles.append(Tile(grid, _sized(role, grid), share, places=places))
    return tiles


def _tensor_tiles(pair: np.ndarray, kind: str, share: float) -> list[Tile]:
    top, left, _, _ = box_of(pair[0] >= BLACK)
    shift = f", shifted {top}↓ {left}→" if kind == "arc" and (top or left) else ""
    captions = f"input as fed{shift}", "output as fed"
    return [Tile(grid, text, share, places=_places(grid)) for grid, text in zip(pair, captions, strict=True)]
