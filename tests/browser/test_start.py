import os
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.browser.lab import LAPTOP, wait_for_server

pytestmark = pytest.mark.browser

NOTIFICATIONS = "lab/api/settings/@jupyterlab/apputils-extension:notification"


@pytest.fixture
def server(tmp_path):
    """What `nbkit lab` serves to someone who has never used Jupyter."""
    kinds = ("CONFIG", "DATA", "RUNTIME")
    environment = os.environ | {f"JUPYTER_{kind}_DIR": str(tmp_path / kind.lower()) for kind in kinds}
    command = [sys.executable, "-m", "nbkit", "lab", tmp_path / "mine", "--no-browser", "--port=0"]
    with open(tmp_path / "log", "w") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
    try:
        yield wait_for_server(process, tmp_path)
    finally:
        process.terminate()
        process.wait(60)


def test_lab_opens_the_overview_with_its_pictures_and_no_pop_up(server, lab):
    with lab.browser.new_page(viewport=LAPTOP) as page:
        page.goto(f"{server['url']}?token={server['token']}")
        expect(page.get_by_role("heading", name="see what your model will be fed")).to_be_visible()
        page.wait_for_function("document.querySelector('.jp-RenderedMarkdown img')?.naturalWidth > 0")
        page.get_by_role("link", name="08 Your own data").first.click()
        expect(page.get_by_role("heading", name="How do I get from my files")).to_be_visible()

        settings = page.request.get(f"{server['url']}{NOTIFICATIONS}?token={server['token']}").json()
        assert settings["schema"]["properties"]["fetchNews"]["default"] == "false"
        assert settings["settings"] == {}  # the user's own
        expect(page.get_by_text("Jupyter news")).to_have_count(0)
