import re

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser

SETTINGS = 'MIXTURE = {"code_c": 0.1, "english": 0.4, "math": 0.4, "synth_tools": 0.1}; BUDGET = "500K"'


def test_the_mouse_and_keys_tune_and_reading_on_does_no_harm(lab):
    with lab.open("notebooks/01_mixture_tuning.ipynb", settings=SETTINGS, to_widget=True) as tab:
        panel, mouse, keyboard = tab.panel, tab.page.mouse, tab.page.keyboard
        rows = panel.locator(".nbkit-sources [role=rowgroup] [role=row]")
        code, english = (panel.get_by_label(f"{name} in per cent") for name in ("code_c", "english"))
        handle = rows.first.locator(".nbkit-handle")
        opened = tab.ask("tuner.weights")

        handle.hover()
        box = handle.bounding_box()
        x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        mouse.down()
        mouse.move(x + 500, y, steps=3)
        expect(english).to_have_value("0")
        expect(rows.first).to_contain_text("500K")
        mouse.move(x, y, steps=3)
        expect(english).to_have_value("40")
        mouse.move(x + 40, y, steps=3)
        mouse.up()
        expect(panel.get_by_role("button", name="Undo")).to_be_enabled()
        assert float(english.input_value()) == pytest.approx(
            100 * tab.ask("tuner.weights['english']"), abs=0.05
        )
        keyboard.press("Control+z")
        expect(code).to_have_value("10")
        assert tab.ask("tuner.weights") == opened

        code.fill("lots")
        code.press("Enter")
        expect(panel.locator(".nbkit-error")).to_contain_text("'lots' is not a finite number")
        expect(code).to_have_value("10")
        english.click()
        code.click()
        keyboard.type("0.04\n")
        expect(english).to_have_value("44.4")
        rows.first.get_by_role("slider").press("ArrowRight")
        tab.wait_until("tuner.boxes['code_c'].value == '0.041%'")
        code.click()
        keyboard.type("0.0008\n")
        tab.wait_until("tuner.boxes['code_c'].value == '0.0008%'")
        rows.first.get_by_role("slider").press("ArrowLeft")
        expect(code).to_have_value("0.00079")
        box = handle.bounding_box()
        x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        mouse.move(x, y)
        mouse.down()
        mouse.move(x + 3, y)
        mouse.up()
        expect(code).to_have_value("0.00082")
        code.click()
        keyboard.type("7\n")
        keyboard.press("Control+z")
        expect(code).to_have_value("0.00082")

        panel.get_by_role("columnheader", name="weight").click()
        expect(rows.first).to_contain_text("english")
        panel.get_by_placeholder("Find a source").fill("TOOLS")
        expect(rows).to_have_count(1)
        rows.get_by_role("slider").press("End")
        expect(panel.locator(".widget-tab-contents b:visible")).to_have_text(["synth_tools"] * 4)
        panel.get_by_placeholder("Find a source").fill("")
        panel.get_by_label("Over the cap (1)").check()
        expect(rows.locator(".nbkit-label")).to_have_text(["synth_tools"])
        panel.get_by_role("button", name="UniMax").click()
        expect(rows).to_have_count(0)
        keyboard.press("Control+z")
        expect(rows).to_have_count(1)
        panel.get_by_label("Lock synth_tools").click()
        tab.wait_until("tuner.locks['synth_tools'].value")

        tab.page.context.grant_permissions(["clipboard-read"])
        panel.get_by_role("tab", name="Export").click()
        panel.get_by_role("button", name="Copy").click()
        assert "synth_tools" in tab.page.evaluate("navigator.clipboard.readText()")

        tab.run_rest()
        assert tab.ask("[tuner.weights['synth_tools'], tuner.locks['synth_tools'].value]") == [1, True]


WITH_A_LAW = """
import numpy as np, nbkit, nbkit.widgets
runs = nbkit.sample_mixtures([f"source_{number:02}" for number in range(30)], 120)
quiz = (0.4 + runs[["source_00"]] ** 0.5).set_axis(["quiz"], axis=1)
law = nbkit.MixingLaw(runs, quiz + np.random.default_rng(0).normal(0, 0.005, quiz.shape), maximise="quiz")
tuner = nbkit.widgets.MixtureTuner(sizes=dict.fromkeys(runs, "1B"), tokens="20B", law=law)
tuner
"""


@pytest.mark.slow
def test_a_law_shows_curves_intervals_and_a_map(lab):
    with lab.open(WITH_A_LAW) as tab:
        panel, mouse = tab.panel, tab.page.mouse
        rows = panel.locator(".nbkit-sources [role=rowgroup] [role=row]")
        change = panel.locator(".nbkit-targets [role=rowgroup] [data-column='vs pinned']")
        expect(rows.first.locator(".nbkit-better")).to_have_attribute("d", re.compile("M"))
        expect(rows.first.locator(".nbkit-guess")).to_have_attribute("d", re.compile("M"))
        rows.first.locator(".nbkit-cap").hover()
        expect(panel.locator(".nbkit-tip:visible")).to_have_text(
            re.compile(r"quiz: \+.* ± .*cap is at 20%", re.S)
        )

        rows.first.get_by_role("slider").press("ArrowRight")
        expect(change).to_have_attribute("data-tone", "noise")
        rows.first.locator(".nbkit-cap").hover()
        other = rows.nth(1).get_by_role("textbox")
        before = other.input_value()
        places = [row.bounding_box() for row in (rows.nth(1), rows.last)]
        mouse.down()
        assert [row.bounding_box() for row in (rows.nth(1), rows.last)] == places
        expect(other).not_to_have_value(before)
        expect(change).to_have_attribute("data-tone", "good")
        expect(panel.locator(".nbkit-span").first).to_be_visible()
        expect(rows.nth(1).locator(".nbkit-faded")).to_have_count(1)
        mouse.up()
        expect(rows.nth(1).locator(".nbkit-faded")).to_have_count(0)
        expect(rows.last.locator(".nbkit-faded")).to_have_count(1)  # it is out of sight
        rows.last.scroll_into_view_if_needed()
        expect(rows.last.locator(".nbkit-faded")).to_have_count(0)

        for _ in range(2):
            panel.get_by_role("button", name="Optimise").click()
        expect(panel).to_contain_text("No mixture is clearly better")
        panel.get_by_role("tab", name="Map").click()
        expect(panel.locator(".nbkit-chart")).to_contain_text("source_29")


@pytest.mark.slow
def test_a_ramp_is_typed_and_drawn_and_the_batch_follows_on_a_busy_machine(lab):
    with lab.open("notebooks/01_mixture_tuning.ipynb", settings=SETTINGS, to_widget=True) as tab:
        panel = tab.panel
        tab.load_modules_slowly()
        tab.run(0, tab.next_cell)
        expect(panel.get_by_label("Ramp")).to_be_disabled()
        panel.get_by_role("button", name="Add phase").click()
        for label, text in [("Ramp", "50K"), ("Step", "104")]:
            expect(panel.get_by_label(label)).to_be_enabled()
            panel.get_by_label(label).fill(text)
            panel.get_by_label(label).press("Enter")
        expect(panel.locator(".nbkit-ramp").last).to_have_attribute("style", re.compile("width: 50%"))
        expect(panel).to_contain_text("after 425,984 tokens")
        panel.get_by_label("Packing").select_option(label="Whole documents")
        tab.wait_until("tuner.packing.value == 'documents' and tuner.error is None")
