import pytest
from playwright.sync_api import expect

from tests.widgets.test_review import GOOD, LOOP, texts_in, write_spoilt

pytestmark = pytest.mark.browser

ALIVE = """
import gc
gc.collect()
alive = sum(type(each).__name__ == "TokenExplorer" and each.comm is not None for each in gc.get_objects())
"""


def on_page(chart, scene, x, y):
    box = chart.bounding_box()
    scale = box["width"] / scene["width"]
    return box["x"] + scale * x, box["y"] + scale * y


@pytest.mark.slow
def test_pointing_at_curves_the_rule_and_squares_outlasts_the_rest_of_the_notebook(lab):
    with lab.open("notebooks/02_token_distributions.ipynb", theme="dark", to_widget=True) as tab:
        mouse, chart = tab.page.mouse, tab.panel.locator(".nbkit-chart:visible")
        chart.scroll_into_view_if_needed()
        scene = tab.ask("explorer._curves._scene")
        ranks, lengths = scene["axes"]
        highest = min(ranks["marks"], key=lambda marks: marks["y"][0])
        mouse.click(*on_page(chart, scene, highest["x"][0], highest["y"][0]))
        tab.wait_until(f"explorer.source.value == {highest['title']!r}")
        share = tab.ask("float(explorer.top_tokens['share'].iloc[0])")
        expect(chart.locator(".nbkit-tip b")).to_have_text(highest["title"])
        expect(chart.locator(".nbkit-tip")).to_contain_text(f"{100 * share:.3g}% of its tokens, rank 1")

        chart.locator(".nbkit-grip").hover(force=True)  # its layer lets the pointer through
        mouse.down()
        mouse.move(*on_page(chart, scene, lengths["box"]["right"] - 1, lengths["box"]["top"]), steps=4)
        expect(chart.locator(".nbkit-rule text").nth(1)).to_have_text("0.0% of the mix is in")
        assert tab.ask("explorer.T.value") == 256
        mouse.up()
        expect(tab.panel.get_by_label("T", exact=True)).not_to_have_value("256")
        dragged = tab.ask("explorer.T.value")
        tab.page.keyboard.press("ArrowLeft")
        tab.wait_until(f"256 < explorer.T.value < {dragged}")

        tab.panel.get_by_role("tab", name="Divergence").click()
        expect(chart).to_contain_text("Divergence between sources")
        chart.scroll_into_view_if_needed()
        scene = tab.ask("explorer._heat._scene")
        [squares] = scene["axes"][0]["marks"]
        mouse.click(*on_page(chart, scene, squares["x"][20], squares["y"][20]))
        first, second = squares["tips"][20].split("\n")[0].split(" and ")
        expect(tab.panel.locator(".nbkit-pair th:first-child")).to_have_text([first, second])

        state = "[explorer.source.value, explorer.T.value, explorer.tabs.selected_index]"
        before, widget_cell = tab.ask(state), tab.next_cell - 1
        tab.run_rest()
        assert tab.ask(state) == before

        count = f"[exec({ALIVE!r}, globals()), alive][1]"
        before = tab.ask(count)
        tab.run(widget_cell, widget_cell + 1)
        assert tab.ask(count) == before


@pytest.mark.slow
def test_searching_by_typing_and_by_clicking_tokens(lab):
    with lab.open("from nbkit.widgets import TokenExplorer\nexplorer = TokenExplorer()\nexplorer") as tab:
        box, marks = tab.panel.get_by_label("Search", exact=True).first, tab.panel.locator(".nbkit-hit mark")
        tab.panel.locator(".nbkit-token-tables [data-choice]").first.click()
        expect(box).to_have_value(f"<id {tab.ask('int(explorer.top_tokens.index[0])')}>")
        expect(marks.first).to_be_visible()

        box.fill("return")
        box.press("Enter")
        expect(marks.first).to_contain_text("return")
        expect(tab.panel).to_contain_text(f"{tab.ask('int(explorer.hits.sum())'):,} hits")
        tab.panel.locator(".nbkit-counts").get_by_text("code_go").press("Enter")
        expect(tab.panel.locator(".nbkit-hit:not([title^=code_go])")).to_have_count(0)


def test_the_review_from_findings_to_a_clean_copy(lab, tmp_path):
    settings = f"DATA_DIR = {str(write_spoilt(tmp_path))!r}"
    with lab.open("notebooks/02_token_distributions.ipynb", settings=settings, to_widget=True) as tab:
        panel, documents = tab.panel, tab.panel.locator(".nbkit-document")
        expect(panel).to_contain_text("duplicate (4), repetition (1)")
        panel.get_by_role("tab", name="Checks").click()
        expect(documents.first).to_contain_text("web.jsonl, row 34")
        documents.first.get_by_role("checkbox", name="Keep").click()
        expect(panel.locator(".nbkit-kinds tr").last.locator("td")).to_have_text(
            ["In all", "5", "13.5%", "1"]
        )
        panel.get_by_role("button", name="▶").click()
        expect(documents.last).to_contain_text("row 33")

        box = panel.get_by_label("Search", exact=True).first
        box.fill("casino")
        box.press("Enter")
        panel.get_by_role("button", name="Take these out").click()
        expect(documents).to_contain_text(["A casino, a casino!", "Our casino is open."])

        tab.run(tab.next_cell - 1, tab.next_cell)
        expect(panel).to_contain_text("Kept as you left it")
        panel.get_by_role("tab", name="Checks").click()
        panel.get_by_role("button", name="Write the clean copy").dblclick()
        tab.wait_until("explorer.error is None and 'without 6 documents' in explorer.review.saver.done.value")
    assert texts_in(lab.folder / "data_clean") == [*GOOD, LOOP]
