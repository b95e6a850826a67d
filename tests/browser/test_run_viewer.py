import pytest
from playwright.sync_api import expect

from tests.notebooks.reader import NOTEBOOKS

pytestmark = [pytest.mark.browser, pytest.mark.slow]


def test_a_click_on_the_toy_runs_spike_leads_to_a_clean_copy(lab):
    apart = "import os, toy_run; os.mkdir('toy'); os.chdir('toy')"  # other tests write a clean copy too
    with lab.open(NOTEBOOKS / "09_read_a_run.ipynb", settings=apart, to_widget=True) as tab:
        panel = tab.panel
        expect(panel.locator(".nbkit-parts mark").first).to_contain_text("BUY NOW >>>")
        dot = panel.locator(".nbkit-chosen-marks circle").bounding_box()
        spike, chart = tab.ask("viewer.step.value"), panel.locator(".nbkit-chart").bounding_box()
        tab.page.mouse.click(chart["x"] + 0.97 * chart["width"], chart["y"] + chart["height"] / 2)
        expect(panel.get_by_text("and none loops")).to_be_visible()
        tab.page.mouse.click(dot["x"] + dot["width"] / 2 + 2, dot["y"] + dot["height"] / 2)
        expect(panel.get_by_text(f"Step {spike} is")).to_be_visible()

        panel.get_by_text("Take out").first.click()
        panel.get_by_role("button", name="Write the clean copy").click()
        expect(panel.get_by_text("without 1 document")).to_be_visible()
        assert tab.ask("len(nbkit.Corpus('data_clean').find('BUY NOW'))") == 0
