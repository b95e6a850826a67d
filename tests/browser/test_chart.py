import pytest
from playwright.sync_api import expect

pytestmark = [pytest.mark.browser, pytest.mark.slow]

CELL = """
import ipywidgets as w
from nbkit.plots.style import add_marks, add_rule
from nbkit.plots.style import label, literal, new_figure
from nbkit.widgets import Chart

figure = new_figure(3)
figure.set_layout_engine("none")
axes = figure.add_axes((0.1, 0.1, 0.8, 0.8), xscale="log", xlim=(1, 10_000), ylim=(0, 4))
for name, y in (("<img src=x>$a$", 1), ("high", 3)):
    axes.plot([1, 10_000], [y, y], label=literal(name))
    add_marks(axes, [1, 10_000], [y, y], ["first", "<b>last</b>"], shape="line", title=name, key=name)
add_rule(axes, 100, "T", readings=[(0, "few"), (500, "many")])
axes.legend()
label(axes, "Two lines")
chart = Chart(figure)
w.VBox([chart]).add_class("nbkit")
"""


def test_a_chart_takes_the_theme_and_answers_the_mouse_and_keys(lab):
    with lab.open(CELL, theme="dark") as tab:
        chart, mouse = tab.panel.locator(".nbkit-chart"), tab.page.mouse
        expect(chart.get_by_text("Two lines")).to_have_css("fill", "rgba(255, 255, 255, 0.87)")
        expect(chart.get_by_text("<img src=x>$a$")).to_be_visible()
        box = chart.bounding_box()

        def at(decades, y):
            return box["x"] + box["width"] * (0.1 + decades / 5), box["y"] + box["height"] * (0.9 - y / 5)

        mouse.click(*at(3.5, 1))
        expect(chart.locator(".nbkit-tip")).to_have_text("<img src=x>$a$<b>last</b>")
        expect(chart.locator(".nbkit-chosen-marks polyline")).to_have_count(1)

        mouse.move(*at(2, 3))
        mouse.down()
        mouse.move(*at(3.01, 3), steps=3)
        expect(chart.locator(".nbkit-rule")).to_have_text("T = 1,024many")
        assert tab.ask("[chart.selected, chart.value]") == ["<img src=x>$a$", 100]
        mouse.up()
        tab.page.keyboard.press("ArrowLeft")
        expect(chart.locator(".nbkit-rule")).not_to_contain_text("1,024")
        tab.wait_until("900 < chart.value < 1024")
