import pytest

from tests.browser.lab import CHROMIUM, start_lab


@pytest.fixture(scope="session")
def lab(tmp_path_factory, unavailable):
    if CHROMIUM is None:
        unavailable("no chromium or google-chrome on PATH")
    with start_lab(tmp_path_factory.mktemp("lab")) as running:
        yield running
