import pytest
from playwright.sync_api import expect

from tests.notebooks.reader import NOTEBOOKS
from tests.prompts.helpers import PLAIN, jsonl, read_jsonl

pytestmark = [pytest.mark.browser, pytest.mark.slow]


def test_drag_type_and_open_problems_then_read_on(lab, tmp_path):
    markup = "<img src=x onerror=alert(1)> costs $x$"
    rows = [*read_jsonl(PLAIN)[:40], *[{"text": markup}] * 2, *[{"other": markup}] * 60]
    options = {"on_bad_line": "skip", "overlong": "truncate"}
    settings = f"PATHS = {str(jsonl(tmp_path / 'a.jsonl', rows))!r}\nLIMIT = 200\nOPTIONS = {options}"
    with lab.open(NOTEBOOKS / "04_rl_prompts.ipynb", settings=settings, to_widget=True) as tab:
        panel, mouse, keys = tab.panel, tab.page.mouse, tab.page.keyboard
        rule, grip = panel.locator(".nbkit-rule > g").first, panel.locator(".nbkit-grip").first
        grip.scroll_into_view_if_needed()
        box = grip.bounding_box()
        mouse.move(box["x"] + 3, box["y"] + 5)
        mouse.down()
        mouse.move(box["x"] - 80, box["y"] + 5, steps=4)
        expect(rule).not_to_contain_text("limit = 200")
        limit, cut = (int(word) for word in " ".join(rule.locator("text").all_text_contents()).split()[2:4])
        assert tab.ask("explorer.limit.value") == 200
        mouse.up()
        expect(panel).to_contain_text(f"{cut} of 42 prompts are too long")
        expect(panel.get_by_label("max_seq_length")).to_have_value(str(limit))
        expect(panel.locator(".nbkit-tokens .cut").first).to_be_visible()

        panel.get_by_label("max_seq_length").fill("4096")
        keys.press("Enter")
        expect(rule).to_have_text("limit = 4,0960 prompts too long (0.0%)")

        pane = panel.locator(".nbkit-prompt-pane")
        panel.get_by_label("Show").select_option(label="duplicate (1)")
        expect(pane.locator(".nbkit-tokens")).to_contain_text(markup)
        expect(panel.locator(".nbkit-prompt-row")).to_contain_text([markup])
        panel.get_by_label("Show").select_option(label="bad line (60)")
        panel.locator(".nbkit-prompt-row", has_text="line 44").click()
        expect(pane).to_contain_text("line 44, bad line")
        keys.press("End")
        expect(pane).to_contain_text("line 102, bad line")
        keys.press("ArrowUp")
        expect(panel.locator(".nbkit-prompt-row[aria-selected=true]")).to_contain_text("line 101")
        expect(panel.locator("img")).to_have_count(0)

        saved = tmp_path / "saved.jsonl"
        expect(panel).to_contain_text("Save writes 41 of 102 rows")
        panel.locator("input[type=text]").last.fill(str(saved))
        panel.get_by_role("button", name="Save").click()
        expect(panel).to_contain_text("Saved 41 of 102 rows")
        assert read_jsonl(saved)[-1] == {"prompt": markup, "index": 40}

        tab.run_rest()
        state = "[explorer.limit.value, explorer.show.value, explorer.position.value, dataset.max_seq_length]"
        assert tab.ask(state) == [4096, "bad line", 59, 200]
