"""Real JupyterLab in the system's chromium. Tests get it as the `lab` fixture; a script can do this:

with start_lab(folder) as lab, lab.open("notebooks/02_token_distributions.ipynb", theme="dark") as tab:
    tab.panel.locator(".noUi-handle").first.press("ArrowRight")   # tab.page is Playwright's page
    tab.screenshot("dark.png")

`open` takes a notebook's path, or Python source for a notebook of one cell. It runs a copy, since Lab
autosaves. `settings` is appended to the settings cell. With `to_widget=True` it runs only as far as the
first widget, and `tab.run_rest()` runs the others. Leaving the block asserts that the log is clean,
and that the page asked no other server for anything.
"""

import ast
import contextlib
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import nbformat
from playwright.sync_api import expect, sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
LAPTOP = {"width": 1366, "height": 768}
SETTINGS = {
    "notebook-extension/tracker": {"windowingMode": "none"},
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
}
# Lab's promise may never settle. Stopping the server ends any kernel that is left.
SHUT_DOWN = """Promise.race([
    jupyterapp.serviceManager.sessions.shutdownAll(), new Promise(done => setTimeout(done, 10000))
])"""
SELECT = """([start, stop]) => {
    const notebook = jupyterapp.shell.currentWidget.content;
    notebook.deselectAll();
    notebook.activeCellIndex = Math.min(start, notebook.widgets.length - 1);
    notebook.extendContiguousSelectionTo((stop ?? notebook.widgets.length) - 1);
}"""
ASK = """async (answer) => {
    const kernel = jupyterapp.shell.currentWidget.sessionContext.session.kernel;
    const reply = await kernel.requestExecute({code: "", silent: true, user_expressions: {answer}}).done;
    return reply.content.user_expressions.answer;
}"""
SLOW_LOADING = """() => {
    const make = URL.createObjectURL, wait = "await new Promise(done => setTimeout(done, 2200));";
    URL.createObjectURL = (blob) => make(new Blob([wait, blob], {type: blob.type}));
}"""
WIDGET_CALL = re.compile(r"\b\w+(Tuner|Explorer|Inspector|Viewer|Lab)\(")

expect.set_options(timeout=30_000)


class Tab:
    def __init__(self, page):
        self.page = page
        self.panel = page.locator(".nbkit").first
        self.problems = []
        page.on("pageerror", self._note_page_error)
        page.on("request", self._note_outside_request)
        page.on("websocket", lambda socket: socket.on("framereceived", self._note_kernel_error))

    def command(self, name, **args):
        self.page.evaluate(
            "([name, args]) => jupyterapp.commands.execute(name, args).then(() => 0)", [name, args]
        )

    def run_rest(self):
        """Read on: run the cells after the one that `to_widget` stopped at."""
        self.run(self.next_cell, None)

    def run(self, start, stop):
        self.page.evaluate(SELECT, [start, stop])
        self.command("notebook:run-cell")
        self.command("notebook:deselect-all")
        assert not self.problems, self.problems
        self.next_cell = stop

    def ask(self, expression):
        """The value of a Python expression in the notebook's kernel, by way of JSON."""
        reply = self.page.evaluate(ASK, f"__import__('json').dumps({expression})")
        assert reply["status"] == "ok", reply
        return json.loads(ast.literal_eval(reply["data"]["text/plain"]))

    def wait_until(self, expression):
        """A widget's message may still be on its way to the kernel."""
        deadline = time.monotonic() + 30
        while not self.ask(f"bool({expression})"):
            assert time.monotonic() < deadline, expression
            self.page.wait_for_timeout(50)

    def load_modules_slowly(self):
        """Each later view's module loads later than anywidget will wait for it, as on a busy machine."""
        self.page.evaluate(SLOW_LOADING)

    def screenshot(self, path):
        """The whole panel, however tall."""
        self.page.set_viewport_size(LAPTOP | {"height": int(self.panel.bounding_box()["height"]) + 400})
        self.panel.screenshot(path=path)
        self.page.set_viewport_size(LAPTOP)

    def _note_page_error(self, error):
        if "Failed to initialize model" not in str(error):  # anywidget's 2 s, from which views recover
            self.problems.append(str(error))

    def _note_outside_request(self, request):
        if urlsplit(request.url).hostname not in (None, "127.0.0.1"):  # None is a blob or inline data
            self.problems.append(f"the page asked for {request.url}")

    def _note_kernel_error(self, frame):
        # A callback's traceback never reaches the page, only the log console.
        text = frame if isinstance(frame, str) else frame.decode(errors="replace")
        if '"traceback": ["' in text or "Traceback (most recent call last)" in text:
            self.problems.append(text[-2000:])


class Lab:
    def __init__(self, folder, url, token, browser):
        self.folder, self._url, self._token, self.browser = folder, url, token, browser

    @contextlib.contextmanager
    def open(self, notebook, *, theme="light", settings="", to_widget=False):
        name, cells = self._copy(notebook, settings)
        is_widget = [cell.cell_type == "code" and bool(WIDGET_CALL.search(cell.source)) for cell in cells]
        with self.browser.new_context(viewport=LAPTOP) as context:
            page = context.new_page()
            page.set_default_timeout(120_000)
            tab = Tab(page)
            page.goto(f"{self._url}lab/workspaces/{name}/tree/{name}.ipynb?token={self._token}")
            page.wait_for_function(
                "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
            )
            wanted = f"JupyterLab {theme.title()}"
            if page.locator("body").get_attribute("data-jp-theme-name") != wanted:
                tab.command("apputils:change-theme", theme=wanted)
                expect(page.locator("body")).to_have_attribute("data-jp-theme-name", wanted)
            expect(page.locator("#jupyterlab-splash")).to_have_count(0)
            try:
                tab.run(0, is_widget.index(True) + 1 if to_widget else None)
                tab.panel.scroll_into_view_if_needed()
                yield tab
                assert not tab.problems, tab.problems
            finally:
                page.evaluate(SHUT_DOWN)

    def _copy(self, notebook, settings):
        if str(notebook).endswith(".ipynb"):
            content = nbformat.read(notebook, as_version=4)
            for module in Path(notebook).parent.glob("*.py"):
                shutil.copy(module, self.folder)
        else:
            content = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(notebook)])
        content.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
        for cell in content.cells:
            if "settings" in cell.metadata.get("tags", ()):
                cell.source += f"\n{settings}"
        name = secrets.token_hex(4)
        nbformat.write(content, self.folder / f"{name}.ipynb")
        return name, content.cells


def wait_for_server(server, home):
    """Its address and token, once it has written both `home/log` and its file in `home/runtime`."""
    deadline = time.monotonic() + 120
    while True:
        log = (home / "log").read_text()
        if "is running at" in log:
            with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):
                return json.loads((home / f"runtime/jpserver-{server.pid}.json").read_text())
        assert server.poll() is None and time.monotonic() < deadline, log
        time.sleep(0.1)


@contextlib.contextmanager
def start_lab(folder):
    """Serve `folder` on loopback, with none of the user's own Jupyter settings."""
    folder = Path(folder).resolve()
    home = folder / ".jupyter"
    for plugin, values in SETTINGS.items():
        path = home / f"config/lab/user-settings/@jupyterlab/{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    environment = os.environ | {
        f"JUPYTER_{kind}_DIR": str(home / kind.lower()) for kind in ("CONFIG", "DATA", "RUNTIME")
    }
    command = [
        sys.executable,
        "-m",
        "jupyterlab",
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
    ]
    command += ["--LabApp.expose_app_in_browser=True", "--LabApp.extension_manager=readonly"]
    with open(home / "log", "w") as log:
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        info = wait_for_server(server, home)
        with sync_playwright() as playwright:
            yield Lab(
                folder, info["url"], info["token"], playwright.chromium.launch(executable_path=CHROMIUM)
            )
    finally:
        server.terminate()
        server.wait(60)
