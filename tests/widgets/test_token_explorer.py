import gc
import html
import json
import re
import threading
import weakref

import numpy as np
import pytest

from nbkit import SAMPLES, Corpus, DataWarning, MixtureLoader, cli, tokenize
from nbkit.mixture import search
from nbkit.plots.style import to_png
from nbkit.widgets import TokenExplorer, token_explorer
from tests.mixture import formats


def test_the_controls_change_what_is_shown():
    explorer = TokenExplorer({"code_go": 1}, sample="30K")
    assert explorer.summary.loc["(the mix)", "entropy"] == explorer.summary.loc["code_go", "entropy"]
    assert "statistics are of" in explorer._body.children[1].value
    picture = explorer._curves._scene
    explorer.source.value = "code_rust"
    explorer.T.value = 100
    assert (explorer._curves.selected, explorer._curves.value) == ("code_rust", 100)
    assert explorer._curves._scene is picture and "code_rust" in explorer._tokens.value
    explorer.mix.value = "uniform"
    assert explorer._curves._scene is not picture and explorer._curves.value == 100
    explorer.T.value = 1_000_000
    assert explorer._curves._scene["axes"][1]["rule"]["scale"][-1] > 1_000_000
    assert any("let" in token or "fn" in token for token in explorer.distinctive_tokens["token"])
    assert (explorer.distinctive_tokens["share"] > explorer.distinctive_tokens["elsewhere"]).all()
    explorer.T.value = 0
    assert "T must be" in explorer._section.messages.value


def test_names_stay_text_and_faults_are_listed(tmp_path):
    name = "<script>$x^$"
    formats.raw(formats.source_folder(tmp_path, name), [[500] * 300])
    explorer = TokenExplorer(data_dir=tmp_path, eos_id=formats.EOS)
    for page in range(4):
        explorer.tabs.selected_index = page
        assert explorer.error is None and to_png(explorer.figure())
    assert "&lt;script&gt;" in explorer._table.value and "<script>" not in explorer.review.page.value
    assert [finding.where for finding in explorer.findings] == [f"train/{name}"]


def test_a_wrong_path_is_a_message(tmp_path):
    assert "nowhere does not exist" in str(TokenExplorer(data_dir=tmp_path / "nowhere").error)


def test_a_named_tokenizer_gives_the_vocabulary_here_as_in_nbkit_check(tmp_path, capsys):
    formats.raw(formats.source_folder(tmp_path, "web"), [[500, 5000]])
    meta = {"eos_id": formats.EOS, "dtype": "uint16"}
    (tmp_path / "tok/meta.json").write_text(json.dumps(meta))
    assert not TokenExplorer(data_dir=tmp_path).findings
    tokenizer = str(SAMPLES / "tok/tokenizer")
    [finding] = TokenExplorer(data_dir=tmp_path, tokenizer=tokenizer).findings
    assert "past the vocabulary of 1,024" in finding.text
    assert cli.main(["check", str(tmp_path), "--tokenizer", tokenizer, "--eos-id", str(formats.EOS)]) == 1
    assert finding.text in capsys.readouterr().out


def test_tips_and_readings_agree_with_a_count_by_hand(tmp_path):
    formats.raw(formats.source_folder(tmp_path, "web"), [[500] * 9, [500] * 20 + [501] * 9])
    explorer = TokenExplorer(data_dir=tmp_path, eos_id=formats.EOS)
    ranks, lengths = explorer._curves._scene["axes"]
    assert ranks["marks"][0]["title"] == "web"
    assert ranks["marks"][0]["tips"][:2] == [
        "<id 500>\n72.5% of its tokens, rank 1",
        "<id 501>\n22.5% of its tokens, rank 2",
    ]
    readings = [(start, text.split()[0]) for start, text in lengths["rule"]["readings"]]
    assert readings == [(0, "100.0%"), (10, "75.0%"), (30, "0.0%")]
    explorer._curves.value = 29
    assert explorer.T.value == 29 and explorer.summary.loc["web", "over_T"] == pytest.approx(0.75)


def test_a_square_among_a_hundred_sources_gives_the_tokens_that_tell_its_two_apart(tmp_path):
    for number in range(100):  # in two families, which alternate by name
        document = [100 + number % 2] * 20 + [500 + number] * 5
        formats.raw(formats.source_folder(tmp_path, f"s{number:02}"), [document])
    explorer = TokenExplorer(data_dir=tmp_path, eos_id=formats.EOS)
    explorer.tabs.selected_index = 2
    assert list(explorer.divergence.index) == [f"s{number:02}" for number in range(100)]
    [squares] = explorer._heat._scene["axes"][0]["marks"]
    tips = dict(zip(squares["key"], squares["tips"], strict=True))
    assert tips["3,49"].endswith(f"{5 / 26:.2f} bits") and tips["3,50"].endswith(f"{25 / 26:.2f} bits")
    explorer._heat.selected = "3,49"
    first, second = (control.value for control in explorer._pair)
    assert tips["3,49"].startswith(f"{first} and {second}")
    for name, other in ((first, second), (second, first)):
        own = 500 + int(name[1:])
        assert explorer.contrast(name, other).index.tolist() == [own]
        assert f"(id {own})" in explorer._contrast.value


def test_a_closed_explorer_and_its_figure_are_freed():
    explorer = TokenExplorer(sample="30K")
    watched = weakref.ref(explorer), weakref.ref(explorer._curves._figure)
    explorer.close()
    del explorer
    gc.collect()
    assert [each() for each in watched] == [None, None]


def test_a_search_counts_every_hit_and_a_click_searches_for_that_token():
    explorer, corpus = TokenExplorer(sample="30K"), Corpus()
    page = explorer._search_page
    explorer.search.value = "return"
    wanted = corpus.find("return", limit=None)["source"].value_counts()
    assert wanted.min() > 100 and explorer.hits[explorer.hits > 0].to_dict() == wanted.to_dict()
    assert explorer.tabs.selected_index == 4 and f"{wanted.sum():,} hits" in page.status.value
    assert set(re.findall(r'title="(\w+), ', page.lines.value)) == set(wanted.index)
    page.by_source.clicked = {"choice": str(list(corpus.sizes).index("code_go"))}
    assert set(re.findall(r'title="(\w+), ', page.lines.value)) == {"code_go"}

    token = explorer.top_tokens.index[0]
    explorer._tokens.clicked = {
        "choice": html.unescape(re.search('choice="(.*?)"', explorer._tokens.value)[1])
    }
    counts = {name: (corpus.read(name, 0, size) == token).sum() for name, size in corpus.sizes.items()}
    assert explorer.search.value == f"<id {token}>" and explorer.hits.to_dict() == counts
    explorer.search.value = "<script>"
    assert explorer.hits.sum() == 0 and not page.lines.value and "<script>" not in page.status.value


def test_a_long_search_shows_its_progress_and_can_be_stopped(tmp_path, monkeypatch):
    formats.raw(formats.source_folder(tmp_path, "web"), [[500] * 99])
    explorer = TokenExplorer(data_dir=tmp_path, eos_id=formats.EOS)
    page, waiting, go_on = explorer._search_page, threading.Event(), threading.Event()

    def slowly(chunks):
        for hits in chunks:
            yield hits
            waiting.set()
            go_on.wait(30)

    monkeypatch.setattr(search, "_CHUNK_TOKENS", 10)
    at_full_speed = explorer.corpus.search
    monkeypatch.setattr(explorer.corpus, "search", lambda *query: slowly(at_full_speed(*query)))
    monkeypatch.setattr(token_explorer, "_REDRAW_SECONDS", -1)
    explorer.search.value = "<id 500>"
    assert waiting.wait(30) and "<b>10 hits" in page.status.value
    page.scan.stop.click()
    go_on.set()
    with pytest.warns(DataWarning, match="stopped"):
        assert explorer.hits["web"] == 20
    assert "the first 20 of 100" in page.status.value
    explorer.search.value = "some text"
    assert "No tokenizer is known" in str(explorer.error)


def test_a_hits_context_never_ends_inside_a_character(tmp_path):
    lines = [json.dumps({"text": "苹果" * 30 + mark + " return " + "苹果" * 30}) for mark in ("", ".", ". .")]
    (tmp_path / "zh.jsonl").write_text("\n".join(lines))
    tokenizer = SAMPLES / "tok/tokenizer"
    tokenize({"zh": tmp_path / "zh.jsonl"}, tmp_path / "data", tokenizer=tokenizer, val_fraction=0)
    explorer = TokenExplorer(data_dir=tmp_path / "data")
    explorer.search.value = "return"
    assert explorer.hits.sum() == 3
    shown = explorer._search_page.lines.value
    assert "苹" in shown and "\ufffd" not in shown and "zh.jsonl, row 2)" in shown


def test_the_explorer_tells_the_shares_that_an_epoch_of_the_loader_cuts(tmp_path):
    T, lengths = 32, np.random.default_rng(0).integers(3, 45, 300)
    documents = [list(1000 + 100 * number + np.arange(size)) for number, size in enumerate(lengths)]
    formats.raw(formats.source_folder(tmp_path, "web"), documents)
    settings = {"eos_id": formats.EOS, "dtype": "uint16", "delimiter": "after"}
    explorer = TokenExplorer(data_dir=tmp_path, T=2 * T, **settings)
    explorer.T.value = T
    rows = int((lengths + 1).sum() - 1) // T
    fitting = np.flatnonzero((lengths < T) & ((lengths + 1).cumsum() <= rows * T))
    for packing, column in [("windows", "cut_by_windows"), ("documents", "cut_by_packing")]:
        loader = MixtureLoader(
            "train", {"web": 1}, T, rows, 0, 0, tmp_path, sampling="exact", packing=packing, **settings
        )
        text = "|".join(f" {' '.join(map(str, row))} " for row in loader.batch(0).inp.tolist())
        whole = [[*documents[number], formats.EOS] for number in fitting]
        cut = np.mean([f" {' '.join(map(str, ids))} " not in text for ids in whole])
        assert explorer.summary.loc["web", column] == pytest.approx(cut)
        assert f"<b>{cut:.1%}</b>" in explorer._tokens.value
    explorer.T.value = 2
    assert explorer.error is None and "Too few documents fit" in explorer._tokens.value


def test_a_saved_mixture_opens_with_its_own_data_and_settings(tmp_path):
    formats.raw(formats.source_folder(tmp_path / "data", "web"), [[500, 501]])
    settings = {"data_dir": "data", "T": 48, "eos_id": formats.EOS}
    saved = tmp_path / "mixture.yaml"
    saved.write_text(json.dumps({"format": 2, "phases": [{"weights": {"web": 1}}], "loader": settings}))
    explorer = TokenExplorer(saved)
    assert (explorer.corpus.sizes, explorer.T.value) == ({"web": 3}, 48)
    assert TokenExplorer(saved, T=256).T.value == 256
    assert "englsh" in str(TokenExplorer({"englsh": 1, "math": 1}).error)
