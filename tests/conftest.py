import gc
import os
from pathlib import Path

import pytest

# Two test workers run at once, and torch's threads spin when they have to share a core.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks the million objects of torch and transformers


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("runs with --slow")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NBKIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))  # notebook 08 keeps shards there
        patch.delenv("NBKIT_DATA", raising=False)
        yield


@pytest.fixture(scope="session")
def unavailable():
    """Skip for want of something outside the project. CI has everything, so there it is a failure."""

    def stop(reason):
        (pytest.fail if os.environ.get("NBKIT_NO_SKIPS") else pytest.skip)(reason)

    return stop


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("NBKIT_REAL_DATA")
    if not folder:
        pytest.skip("NBKIT_REAL_DATA does not name a folder of real data")
    return Path(folder)


@pytest.fixture(scope="session")
def from_hub(unavailable):
    """`from_hub(AutoTokenizer, name)` loads from the Hugging Face hub, or skips."""

    def load(auto_class, name):
        try:
            return auto_class.from_pretrained(name)
        except OSError as error:
            unavailable(f"{name} cannot be fetched from the hub: {str(error)[:80]}")

    return load
