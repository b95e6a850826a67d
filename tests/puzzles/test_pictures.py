import io
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.image import imread

from nbkit import SAMPLES, PuzzleDataset, load_tasks
from nbkit.figures import to_png
from nbkit.puzzles import sheets
from nbkit.puzzles.catalog import Catalog
from nbkit.puzzles.drawing import Column, Style, Tile, svg
from nbkit.puzzles.plots import plot_sheet
from tests.puzzles.plain import ARC

TOKENS = np.array([[2, 3, 4, 5], [6, 7, 8, 9], [10, 11, 0, 1]])


def catalog(path, split="train", **options):
    return Catalog(PuzzleDataset(path, split, test_set_mode=True, **options)._sampler)


@pytest.mark.parametrize("colour_blind", [False, True])
def test_rendered_pixels_are_the_palettes(colour_blind):
    figure = plot_sheet([Column("", [Tile(TOKENS)])], Style(colour_blind=colour_blind))
    pixels = (imread(io.BytesIO(to_png(figure)))[..., :3] * 255).round().astype(np.uint8)
    left, right, bottom, top = figure.axes[0].images[0].get_extent()
    cells = pixels[top:bottom, left:right].reshape(3, 28, 4, 28, 3).swapaxes(1, 2).reshape(12, 28, 28, 3)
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
        [example] = catalog(SAMPLES / "puzzles" / kind, output_mode="sequence").examples(0, 0)
        return example, [
            ElementTree.fromstring(svg(Tile(grid), Style(kind))) for grid in sheets.grids(example, kind)
        ]

    example, (clues, solution) = drawn("sudoku")
    assert len(list(clues.iter("text"))) == (example.input > 1).sum()
    digits = np.reshape([int(text.text) for text in solution.iter("text")], (9, 9))
    assert (np.sort(digits) == np.arange(1, 10)).all() and (np.sort(digits.T) == np.arange(1, 10)).all()
    assert [len({path.get("fill") for path in picture.iter("path")}) for picture in drawn("maze")[1]] == [
        4,
        5,
    ]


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
                variant = shown.variant(task, number)
                undone = [
                    [(grid - 2).tolist() for grid in sheets.grids(each, "arc", variant)]
                    for each in shown.examples(task, number)
                ]
                assert sorted(undone) == sorted([grid.tolist() for grid in pair] for pair in pairs)
                checked += 1
    assert checked == 144 + 48
