import pytest
from playwright.sync_api import expect

pytestmark = [pytest.mark.browser, pytest.mark.slow]

THREADS = "[each.name for each in __import__('threading').enumerate() if each.name.startswith('nbkit')]"


def test_a_long_sweep_can_be_stopped_three_ways_and_a_short_one_stays(lab):
    notebook = "notebooks/05_prefetch_throughput.ipynb"
    with lab.open(notebook, settings="STEP_MS = 500", to_widget=True) as tab:
        panel = tab.panel
        run, stop = panel.get_by_role("button", name="Run"), panel.get_by_role("button", name="Stop")
        expect(panel).to_contain_text("Run 1 of 12")
        tab.run(tab.next_cell - 1, tab.next_cell)
        expect(panel).to_contain_text("Run 1 of 12")
        assert tab.ask(THREADS).count("nbkit-sweep") == 1
        stop.click()
        expect(panel).to_contain_text("Stopped after")

        run.click()
        expect(panel).to_contain_text("Run 1 of 12")
        tab.command("notebook:interrupt-kernel")
        expect(panel).to_contain_text("Stopped after")
        tab.wait_until(f"not {THREADS}")

        for name, value in {"Step, ms": "5", "Depths": "0 2", "Repeats": "1"}.items():
            panel.get_by_label(name).fill(value)
            panel.get_by_label(name).press("Tab")
        run.click()
        expect(panel).to_contain_text("2 of 2 runs made")
        expect(panel).to_contain_text("Timeline: 64×2048 on cpu, depth 2")
        chart = panel.locator(".nbkit-chart")
        chart.scroll_into_view_if_needed()
        box, scene = chart.bounding_box(), tab.ask("lab._chart._scene")
        dots, scale = scene["axes"][0]["marks"][0], box["width"] / scene["width"]
        dot = box["x"] + scale * dots["x"][0], box["y"] + scale * dots["y"][0]
        tab.page.mouse.move(*dot)
        expect(chart.locator(".nbkit-tip")).to_contain_text("batches a second")
        tab.page.mouse.click(*dot)
        expect(panel).to_contain_text("Timeline: 64×2048 on cpu, depth 0")

        tab.run_rest()
        assert tab.ask("[lab.result.step_ms, len(lab.result.runs), lab.timeline.index]") == [5, 2, 0]
