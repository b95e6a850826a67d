import json
import os
import re
from pathlib import Path

import pytest

from nbkit import SAMPLES, Corpus, DataWarning, check, tokenize
from nbkit.widgets import TokenExplorer
from tests.analysis.tokens.test_contamination import prose

GOOD = [prose(number) for number in range(30)]
LOOP = f"<b>{prose('loop', 200)}" + " buy now," * 200


def write_spoilt(folder):
    """Rows 30 to 33 are copies of row 7, row 34 loops, and rows 35 and 36 are about a casino."""
    texts = [*GOOD, *[GOOD[7]] * 4, LOOP, "A casino, a casino!", "Our casino is open."]
    (folder / "web.jsonl").write_text("\n".join(json.dumps({"text": each}) for each in texts))
    tokenize(
        {"web": folder / "web.jsonl"}, folder / "data", tokenizer=SAMPLES / "tok/tokenizer", val_fraction=0
    )
    return folder / "data"


def texts_in(folder):
    corpus = Corpus(folder)
    return corpus.documents(corpus.find([corpus.eos_id], None))["text"].tolist()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_spoilt(tmp_path_factory.mktemp("spoilt"))


def write(explorer, folder):
    explorer.review.saver.path.value = str(folder)
    explorer.review.saver.button.click()


def test_the_reader_keeps_one_adds_a_search_and_writes_the_rest(data, tmp_path):
    explorer = TokenExplorer(data_dir=data, against=[GOOD[3]])
    review = explorer.review
    assert re.findall("<td>(.*?)</td>", review.counts.value)[8:12] == ["duplicate", "4", "10.8%", "0"]
    review.browser.kind.value = "repetition"
    assert "web.jsonl, row 34)" in review.page.value and "buy now, buy now," in review.page.value
    review.page.clicked = {"choice": re.search(r'data-choice="(\d+)', review.page.value)[1]}
    explorer.search.value = "casino"
    assert explorer.hits.sum() == 3
    explorer._search_page.take_out.click()
    assert explorer.tabs.selected_index == 3 and len(review.browser.found) == 2
    write(explorer, tmp_path / "clean")
    assert explorer.error is None and "without 7 documents" in review.saver.done.value
    assert texts_in(tmp_path / "clean") == [*GOOD[:3], *GOOD[4:], LOOP]


def test_a_document_is_kept_under_every_kind_that_lists_it(data, tmp_path):
    explorer = TokenExplorer(data_dir=data, against=[GOOD[7]])
    explorer.review.browser.kind.value = "contamination"
    explorer.review.keep_all.click()
    assert explorer.review.places["kind"].tolist() == ["repetition"]
    explorer.review.browser.clear()
    explorer.review.keep_all.click()
    write(explorer, tmp_path / "clean")
    assert "Every document is kept" in str(explorer.error) and not (tmp_path / "clean").exists()


def test_a_sample_is_no_all_clear_and_writes_nothing_until_all_is_checked(data, tmp_path):
    explorer = TokenExplorer(data_dir=data, sample=64)
    assert "in this sample" in explorer._status.value and "nbkit-good" not in explorer._status.value
    write(explorer, tmp_path / "clean")
    assert "Check all the data" in str(explorer.error)
    explorer.check_all.click()
    explorer._scan.job.wait()
    assert explorer.found.equals(check(data))
    write(explorer, tmp_path / "clean")
    assert explorer.error is None and check(tmp_path / "clean").empty


def test_the_original_is_never_written_over(data):
    explorer, before = TokenExplorer(data_dir=data), texts_in(data)
    write(explorer, data)
    assert explorer.error is not None and texts_in(data) == before


def test_with_a_folder_the_choices_outlast_the_explorer_and_no_copy_is_replaced(tmp_path):
    data, out = write_spoilt(tmp_path), tmp_path / "clean"
    explorer = TokenExplorer(data_dir=data, out=out, sample=64)
    first = explorer.cleaned()
    explorer.review.browser.kind.value = "repetition"
    explorer.review.keep_all.click()
    explorer.search.value = "casino"
    explorer._search_page.take_out.click()
    second = TokenExplorer(data_dir=data, out=out).cleaned()
    assert second == explorer.cleaned() and texts_in(second) == [*GOOD, LOOP]
    assert texts_in(first)[:-2] == GOOD

    (tmp_path / "web.jsonl").write_text(
        "\n".join(json.dumps({"text": each}) for each in [*GOOD, LOOP, "A casino."])
    )
    with pytest.warns(DataWarning, match="made again"):
        tokenize({"web": tmp_path / "web.jsonl"}, data, val_fraction=0)
    explorer = TokenExplorer(data_dir=data, out=out)
    assert "1 document that you kept" in explorer._standing.value and texts_in(explorer.cleaned()) == GOOD


def test_choices_of_format_1_still_open(tmp_path):
    shard = write_spoilt(tmp_path) / "tok/train/web/00000.bin"
    os.utime(shard, ns=(0, 7 * 10**9))
    stored = (Path(__file__).parents[1] / "fixtures/v3/review.json").read_text()
    stored = stored.replace('"/data/tok/train/web/00000.bin"', json.dumps(str(shard)))
    (tmp_path / ".review.json").write_text(stored.replace("[0, ", f"[{shard.stat().st_size}, "))
    explorer = TokenExplorer(data_dir=tmp_path / "data", against=[GOOD[0]], out=tmp_path)
    assert texts_in(explorer.cleaned()) == GOOD


def test_data_with_no_fault_is_not_copied(tmp_path):
    assert TokenExplorer(data_dir=SAMPLES, sample=999, out=tmp_path).cleaned() == SAMPLES
    assert not list(tmp_path.iterdir())
