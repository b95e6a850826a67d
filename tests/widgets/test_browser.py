import random

import pandas as pd
import pytest

from nbkit.widgets.browser import Browser, Saver
from nbkit.widgets.panel import Panel

ROWS = pd.DataFrame({"name": [f"Task {n}" for n in range(23)], "kind": ["a", "b", "<c>"] * 7 + ["a", "a"]})


def test_a_browser_agrees_with_a_plain_list_and_tells_its_owner_once_a_change():
    browser = Browser("task", per_page=4, search=["name"], kind="kind")
    browser.show(ROWS)
    drawn, rng = [], random.Random(0)
    browser.observe(lambda _: drawn.append(list(browser.on_page["name"])), "value")
    text, kind, index = "", None, 1
    for _ in range(300):
        before, move = (text, kind, index), rng.choice(["search", "kind", "page", "step"])
        drawn.clear()
        if move == "search":
            browser.search.value = text = rng.choice(["", "task 1", "2", "(none"])
        elif move == "kind":
            browser.kind.value = kind = rng.choice([None, "a", "<c>"])
        names = [name for name, each in ROWS.to_numpy() if text in name.lower() and kind in (None, each)]
        if (text, kind) != before[:2]:
            index = 1
        elif move == "page":
            browser.page.value = page = rng.randint(1, max(1, (len(names) + 3) // 4))
            index = index if page == (index + 3) // 4 else 4 * page - 3
        elif move == "step":
            browser.step(by := rng.choice([-1, 1, 5]))
            index = max(1, min(index + by, len(names)))
        assert list(browser.found["name"]) == names
        assert browser.current["name"] == names[index - 1] if names else browser.current is None
        assert drawn == ([] if (text, kind, index) == before else [names[(index - 1) // 4 * 4 :][:4]])


def test_new_rows_keep_the_kind_while_it_is_there_and_the_place_when_asked():
    browser = Browser("task", kind="kind")
    browser.show(ROWS)
    browser.kind.value, browser.index.value = "b", 3
    browser.show(ROWS[2:], stay=True)
    assert (browser.kind.label, browser.current["name"]) == ("b (6)", "Task 10")
    browser.show(ROWS[ROWS["kind"] != "b"])
    assert (browser.kind.label, len(browser.found), browser.index.value) == ("all", 16, 1)


@pytest.fixture
def saver(tmp_path):
    def save(path):
        path.write_text("saved")

    return Saver(Panel(), "Save", str(tmp_path / "file"), save)


def test_no_number_of_clicks_on_save_replaces_a_file(saver, tmp_path):
    (file := tmp_path / "file").write_text("mine")
    saver.replace.click()
    for _ in range(3):
        saver.button.click()
    assert file.read_text() == "mine" and "exists already" in saver.done.value
    saver.replace.click()
    saver.replace.click()
    assert file.read_text() == "saved" and "Saved" in saver.done.value
    saver.button.click()
    assert "You saved" in saver.done.value


def test_replace_is_only_for_the_file_that_was_asked_about(saver, tmp_path):
    for name in ("file", "other"):
        (tmp_path / name).write_text("mine")
    saver.button.click()
    (tmp_path / "file").write_text("mine, changed since")
    saver.replace.click()
    saver.path.value = str(tmp_path / "other")
    saver.replace.click()
    assert all(path.read_text().startswith("mine") for path in tmp_path.iterdir())
