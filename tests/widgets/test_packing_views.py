import re

import numpy as np
import pytest

import nbkit
from nbkit.widgets import MixtureTuner, TokenExplorer
from nbkit.widgets.tuner.row_text import CUT, EDGE
from tests.mixture import formats
from tests.widgets.test_mixture_tuner import shown

T = 32
LENGTHS = np.random.default_rng(0).integers(3, 45, 300)
SETTINGS = {"eos_id": formats.EOS, "dtype": "uint16", "delimiter": "after"}


@pytest.fixture
def data(tmp_path):
    """Token k of document d is 1000 + 100 d + k, and only those from k = 2 on are trained on."""
    folder = formats.source_folder(tmp_path, "web")
    formats.raw(folder, [list(1000 + 100 * number + np.arange(size)) for number, size in enumerate(LENGTHS)])
    np.concatenate([np.arange(size + 1) >= 2 for size in LENGTHS]).tofile(folder / "0.loss_mask")
    return tmp_path


@pytest.mark.parametrize("packing", ["windows", "documents"])
def test_the_batch_marks_cuts_and_dims_by_the_mask(data, packing):
    tuner = MixtureTuner({"web": 1}, data, T=T, B=4, **SETTINGS)
    tuner.packing.value = packing
    loader = nbkit.MixtureLoader(
        "train", {"web": 1}, T, 4, 0, 0, data, sampling="exact", packing=packing, **SETTINGS
    )
    seen = set()
    for step in range(12):
        tuner.step.value = str(step)
        rows = re.findall(r'<div class="nbkit-text">(.*?)</div>', shown(tuner))
        for html, ids in zip(rows, loader.batch(step).inp.tolist(), strict=True):
            assert list(map(int, re.findall(r"\d+", html))) == [each for each in ids if each != formats.EOS]
            for part in html.split(EDGE):
                tokens = list(map(int, re.findall(r"\d+", part)))
                if len(tokens) < 2:
                    continue
                number, last = divmod(tokens[-1] - 1000, 100)
                assert part.startswith(CUT) == (tokens[0] % 100 > 0)
                is_closed = (
                    ids[ids.index(tokens[-1]) + 1 :][:1] == [formats.EOS] and last == LENGTHS[number] - 1
                )
                assert part.endswith(CUT) != is_closed
                dim = " ".join(re.findall(r'untrained">(.*?)<', part)).split()
                assert all((str(token) in dim) == (token % 100 < 2) for token in tokens[1:])
                seen.add(CUT in part)
    assert seen == {True, False}


def test_the_explorer_tells_the_shares_that_an_epoch_of_the_loader_cuts(data):
    explorer = TokenExplorer(data_dir=data, T=2 * T, **SETTINGS)
    explorer.T.value = T
    rows = int((LENGTHS + 1).sum() - 1) // T
    fitting = np.flatnonzero((LENGTHS < T) & ((LENGTHS + 1).cumsum() <= rows * T))
    for packing, column in [("windows", "cut_by_windows"), ("documents", "cut_by_packing")]:
        loader = nbkit.MixtureLoader(
            "train", {"web": 1}, T, rows, 0, 0, data, sampling="exact", packing=packing, **SETTINGS
        )
        text = "|".join(f" {' '.join(map(str, row))} " for row in loader.batch(0).inp.tolist())
        documents = [[*(1000 + 100 * number + np.arange(LENGTHS[number])), formats.EOS] for number in fitting]
        cut = np.mean([f" {' '.join(map(str, ids))} " not in text for ids in documents])
        assert explorer.summary.loc["web", column] == pytest.approx(cut)
        assert f"<b>{cut:.1%}</b>" in explorer._tokens.value
    explorer.T.value = 2
    assert explorer.error is None and "Too few documents fit" in explorer._tokens.value


def test_the_megatron_export_says_that_masks_are_lost(data):
    with pytest.warns(nbkit.DataWarning) as warnings:
        nbkit.export_mixture({"web": 1}, "megatron", nbkit.Corpus(data, **SETTINGS))
    assert any("every token of web" in str(each.message) for each in warnings)


def test_a_shortened_row_keeps_its_edges_and_cuts(data):
    def marks():
        rows = re.findall(r'<div class="nbkit-text">(.*?)</div>', shown(tuner))
        return [(row.count(EDGE), row.count(CUT)) for row in rows if row.count(EDGE) < 8], "…" in "".join(
            rows
        )

    tuner = MixtureTuner({"web": 1}, data, T=140, B=4, **SETTINGS)
    short, is_shortened = marks()
    tuner.tabs.children[0].whole.value = True
    assert is_shortened and short and marks() == (short, False)
