import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser


def test_stop_ends_a_long_sweep_and_a_short_one_gives_a_verdict(lab):
    with lab.open("from nbkit.widgets import ThroughputLab\nThroughputLab()") as tab:
        steps, run = tab.panel.get_by_label("Steps"), tab.panel.get_by_role("button", name="Run")
        steps.fill("1000000")
        run.click()
        tab.panel.get_by_role("button", name="Stop").click()
        expect(tab.panel).to_contain_text("Stopped after 0 of 12 runs")
        steps.fill("4")
        run.click()
        expect(tab.panel).to_contain_text("% of the time")
        expect(tab.panel.locator("img")).to_be_visible()
