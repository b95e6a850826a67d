import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser

CELL = """
import gc, matplotlib.figure
from nbkit.widgets import TokenExplorer
explorer = TokenExplorer()
gc.collect()
kinds = (TokenExplorer, matplotlib.figure.Figure)
alive = [sum(issubclass(type(each), kind) for each in gc.get_objects()) for kind in kinds]
print("alive", alive, "run", len(In) - 1)
display(explorer)  # as the cell's value, IPython's own `Out` would keep it
"""


def test_choosing_a_source_redraws_and_rerunning_leaves_nothing_behind(lab):
    with lab.open(CELL, theme="dark") as tab:
        picture = tab.panel.locator("img").first
        expect(picture).to_be_visible()
        before = picture.get_attribute("src")
        tab.panel.get_by_label("Source").first.select_option("code_go")
        expect(picture).not_to_have_attribute("src", before)
        expect(tab.panel).to_contain_text(":=")
        tab.command("notebook:run-all-cells")
        expect(tab.page.locator(".jp-OutputArea").first).to_contain_text("alive [1, 0] run 2")
