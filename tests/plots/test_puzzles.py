import io
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.image import imread

from nbkit import SAMPLES, Pair, PuzzleDataset, load_tasks
from nbkit.analysis.puzzles.catalog import Catalog
from nbkit.plots import puzzles as sheets
from nbkit.plots.grids import LARGEST_CELL, Block, Row, Sheet, Style, Tile, plot_sheet, svg
from nbkit.plots.style import to_png
from tests.puzzles.plain import ARC

TOKENS = np.array([[2, 3, 4, 5], [6, 7, 8, 9], [10, 11, 0, 1]])


def catalog(path, split="train", **options):
    return Catalog(PuzzleDataset(path, split, test_set_mode=True, drop_leaks=False, **options).sampler)


@pytest.mark.parametrize("colour_blind", [False, True])
def test_rendered_pixels_are_the_palettes(colour_blind):
    figure = plot_sheet(Sheet([Block("", [Row([Tile(TOKENS, share=1)])])]), Style(colour_blind=colour_blind))
    pixels = (imread(io.BytesIO(to_png(figure)))[..., :3] * 255).round().astype(np.uint8)
    left, right, bottom, top = figure.axes[0].images[0].get_extent()
    side = LARGEST_CELL
    cells = (
        pixels[top:bottom, left:right].reshape(3, side, 4, side, 3).swapaxes(1, 2).reshape(12, side, side, 3)
    )
    assert (cells[:, 2:-2, 2:-2] == cells[:, 14:15, 14:15]).all()  # flat up to the grid lines
    colours = [f"#{cell[14, 14].tobytes().hex().upper()}" for cell in cells]
    assert (colours[:10] == ARC) != colour_blind
    assert len(set(colours)) == 12
    assert (cells[1, 14, 0] != cells[1, 14, 14]).any()


def test_svg_fills_each_cell_once_and_can_show_digits():
    tokens = np.random.default_rng(0).integers(2, 12, (9, 7))
    root = ElementTree.fromstring(svg(Tile(tokens, dots=tokens == 5), Style(digits=True)))
    painted = np.zeros_like(tokens)
    for path in root.findall("path[@fill]"):
        for x, y, length in (map(int, run) for run in re.findall(r"M(\d+) (\d+)h(\d+)", path.get("d"))):
            painted[y, x : x + length] += 2 + ARC.index(path.get("fill"))
    assert np.array_equal(painted, tokens)
    assert [int(text.text) for text in root.iter("text")] == (tokens - 2).ravel().tolist()
    assert len(list(root.iter("circle"))) == (tokens == 5).sum()


def test_sudokus_show_their_digits_and_mazes_their_walls():
    def drawn(kind):
        [example] = catalog(SAMPLES / "puzzles" / kind, output_mode="sequence").puzzle(0, 0).pairs
        return example, [
            ElementTree.fromstring(svg(Tile(grid), Style(kind))) for grid in sheets.grids(example, kind)
        ]

    example, (clues, solution) = drawn("sudoku")
    assert len(list(clues.iter("text"))) == (example[0] > 1).sum()
    digits = np.reshape([int(text.text) for text in solution.iter("text")], (9, 9))
    assert (np.sort(digits) == np.arange(1, 10)).all() and (np.sort(digits.T) == np.arange(1, 10)).all()
    assert [len(picture.findall("path[@fill]")) for picture in drawn("maze")[1]] == [4, 5]


def test_a_saved_figure_keeps_large_grids_large_and_a_block_together():
    grid = np.zeros((29, 29), np.uint8)
    sheet = sheets.prediction_sheet(Pair(grid, grid), [("new", [grid, grid]), ("old", [grid, grid])], [])
    extents = [image.get_extent() for image in plot_sheet(sheet, Style()).axes[0].images]
    assert len(extents) == 6 and all(right - left > 250 for left, right, _, _ in extents)
    wide = Block("", [Row([Tile(grid, share=0.2)] * 2)])
    tops = [image.get_extent()[3] for image in plot_sheet(Sheet([wide] * 3), Style()).axes[0].images]
    assert tops[0] == tops[3] < tops[4] == tops[5]


@pytest.mark.parametrize("others", [0, 3])
def test_a_small_input_lies_next_to_its_output_whatever_is_beside_them(others):
    small, large = np.full((2, 2), 3), np.full((30, 30), 3)
    sheet = sheets.task_sheet([("", [small, large]), *[("", [large, large])] * others], compare=False)
    before, after, *_ = (image.get_extent() for image in plot_sheet(sheet, Style()).axes[0].images)
    gap = after[3] - before[2] if others else after[0] - before[1]
    assert 0 < gap < 20


@pytest.mark.parametrize("layout", ["trm", "hrm"])
def test_every_real_puzzle_decodes_to_its_source_task(real_data, layout):
    sources, checked = load_tasks(real_data / "arc1/tasks"), 0
    held_out = load_tasks(real_data / "arc1/tasks/evaluation")
    for split in ("train", "test"):
        shown = catalog(real_data / "puzzle_arrays" / layout, split)
        for task, name in enumerate(shown.tasks.name):
            train, test = sources[name]
            pairs = train if name in held_out and split == "train" else train + test
            for number in range(shown.count_variants(task)):
                examples, _, _, variant, _, _ = shown.puzzle(task, number)
                undone = [
                    [(grid - 2).tolist() for grid in sheets.grids(each, "arc", variant)] for each in examples
                ]
                assert sorted(undone) == sorted([grid.tolist() for grid in pair] for pair in pairs)
                checked += 1
    assert checked == 144 + 48
