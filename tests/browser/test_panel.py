import nbformat
import pytest
from playwright.sync_api import expect

pytestmark = [pytest.mark.browser, pytest.mark.slow]

TOY = """
from nbkit.plots.style import new_figure
from nbkit.widgets import plain_messages
from nbkit.widgets.browser import Clickable, Saver, counter
from nbkit.widgets.panel import Panel

plain_messages(LIMIT=int)

class Toy(Panel):
    def __init__(self, limit):
        super().__init__()
        with self._opening():
            self.limit, self.view = counter("limit", limit, 99), Clickable()
            self.view.value = "<p data-choice=1>Drawn</p>"
            self._keep("data", limit=self.limit)
            self._show(self.limit, self.view, Saver(self, "Save", "kept.txt", lambda to: to.unlink()))

    def figure(self):
        return new_figure(1)

toy = Toy(LIMIT)
toy
"""


def test_a_panel_outlasts_what_its_reader_and_the_machine_do(lab, tmp_path):
    cells = [nbformat.v4.new_code_cell(source) for source in ("LIMIT = 1", TOY)]
    cells += [nbformat.v4.new_markdown_cell("Text\n\n" * 100), nbformat.v4.new_code_cell("1")]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "toy.ipynb")
    (lab.folder / "kept.txt").write_text("mine")
    with lab.open(tmp_path / "toy.ipynb") as tab:
        page, panel = tab.page, tab.panel
        panel.get_by_role("button", name="Save").dblclick()
        expect(panel.get_by_role("button", name="Replace")).to_be_visible()
        tab.ask("setattr(toy.limit, 'value', 7)")
        assert (lab.folder / "kept.txt").exists()

        tab.load_modules_slowly()
        tab.run(0, 2)
        expect(panel).to_contain_text("Kept as you left it")
        assert tab.ask("toy.limit.value") == 7
        panel.get_by_text("Drawn").click()
        tab.wait_until("toy.view.clicked")

        page.keyboard.press("x")  # Lab's key for cutting a cell
        page.keyboard.press("Control+s")
        page.wait_for_function("!jupyterapp.shell.currentWidget.context.model.dirty", timeout=30_000)
        assert page.evaluate("jupyterapp.shell.currentWidget.content.widgets.length") == 4

        page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        expect(panel.get_by_text("Drawn")).to_have_css("pointer-events", "none")
        assert "Run All" in panel.evaluate("node => getComputedStyle(node, '::before').content")

        page.evaluate(
            "jupyterapp.shell.currentWidget.model.cells.get(0).sharedModel.setSource('LIMIT = \"1\"')"
        )
        page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells').catch(() => 0)")
        message = page.get_by_text("The setting LIMIT must be a whole number, not '1'.")
        expect(message).to_be_in_viewport()
        page.wait_for_timeout(1000)
        expect(message).to_be_in_viewport()
        # The restart cancels Lab's own requests.
        tab.problems = [each for each in tab.problems if "LIMIT must" not in each and "Canceled" not in each]
