import warnings

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from nbkit.widgets import plain_messages

OPENING = """
import nbkit
from nbkit.widgets import plain_messages

FOLDER, T, BUDGET, SHARDS = None, 8, "1M", {}
plain_messages(FOLDER=(str | None, "data_dir"), T=int, BUDGET=(int | str, "tokens"), SHARDS=(dict, "dtype"))
"""


@pytest.fixture
def shown(monkeypatch):
    """Runs a cell after the opening, and gives the lines of the error that it shows."""
    monkeypatch.setattr(warnings, "showwarning", warnings.showwarning)
    shell, lines = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}})), []
    shell._showtraceback = lambda kind, error, traceback: lines.extend(traceback)
    shell.run_cell(OPENING, store_history=True)
    yield lambda cell: shell.run_cell(cell, store_history=True) and lines
    plain_messages()
    InteractiveShell.clear_instance()


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("T = '8'; T + 1", "The setting T must be a whole number, not '8'."),
        ("T = True; plain_messages(T=int)", "The setting T must be a whole number, not True."),
        ("SHARDS = None; dict(**SHARDS)", "The setting SHARDS must be a dict, not None."),
        ("del BUDGET; BUDGET", "The setting BUDGET is missing."),
        ("raise nbkit.DataError('tokens must be 1 or more tokens')", "BUDGET must be 1 or more tokens"),
        ("raise nbkit.DataError('Pass dtype=\"uint16\".')", 'Pass SHARDS["dtype"]="uint16".'),
        ("raise nbkit.DataError('/a/data_dir/b: set data_dir.')", "/a/data_dir/b: set FOLDER."),
        ("FOLDER = 'nowhere'; T, open(FOLDER)", "'nowhere'\nCheck the setting FOLDER."),
        ("raise nbkit.DataError('Too short.', place=T)", "Too short.\nCheck the setting T."),
    ],
)
def test_an_error_is_one_message_that_names_the_setting(shown, cell, message):
    [line] = shown(cell)
    assert message in line


def test_the_readers_own_mistake_keeps_its_traceback(shown):
    assert len(shown("int('T')")) > 1
