import pytest
from playwright.sync_api import expect

from tests.prompts.helpers import jsonl

pytestmark = pytest.mark.browser


def test_the_limit_cuts_the_prompt_and_markup_stays_text(lab, tmp_path):
    markup = "<script>alert(1)</script> costs $x$"
    path = jsonl(tmp_path / "a.jsonl", [{"text": "short"}, {"text": markup}])
    with lab.open(f"from nbkit.widgets import PromptExplorer\nPromptExplorer({str(path)!r})") as tab:
        expect(tab.panel).to_contain_text("0 of 2 prompts are cut")
        expect(tab.panel.locator(".nbkit-tokens").first).to_have_text(markup)
        tab.panel.locator(".noUi-handle").press("ArrowLeft")
        expect(tab.panel).to_contain_text("1 of 2 prompts are cut")
        expect(tab.panel.locator(".nbkit-tokens .cut")).to_have_text("$")
        tab.panel.get_by_text("Record", exact=True).click()
        expect(tab.panel.locator(".nbkit-tokens:visible")).to_contain_text(markup)
