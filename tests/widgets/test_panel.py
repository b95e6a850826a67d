import threading

import ipywidgets as w
import pytest

from nbkit import DataWarning, Prefetcher
from nbkit.core.errors import gathered_warnings, warn
from nbkit.core.quantities import parse_number
from nbkit.widgets.panel import Panel, row


class Toy(Panel):
    def __init__(self):
        super().__init__()
        self.box, self.other, self.crash = w.Text(), w.Button(), w.Button()
        self.rows = row(self.box), row(self.other, self.crash)
        with self._opening():
            self._on(self.box, lambda: parse_number(self.box.value, "Box"))
            self._on(self.crash, lambda: {}["image"])
            self._show(*self.rows)

    def said(self):
        return [each.messages.value for each in self.rows]


def test_a_message_lies_beside_its_control_until_the_next_action():
    toy = Toy()
    toy.box.value = "<lots>"
    assert "&lt;lots&gt;" in toy.said()[0] and "Traceback" not in toy.said()[0] and not toy.said()[1]
    toy.crash.click()
    assert not toy.said()[0] and "Traceback" in toy.said()[1]


def test_a_click_heard_on_another_thread_during_an_action_waits_its_turn():
    toy, slow, done = Toy(), w.Button(), []
    click = threading.Thread(target=toy.other.click)

    def take_long():
        click.start()
        click.join(0.2)
        done.append("slow")

    toy._on(slow, take_long)
    toy._on(toy.other, lambda: done.append("click"))
    slow.click()
    click.join()
    assert done == ["slow", "click"]


def test_gathering_takes_its_own_prefetchers_warnings_and_no_other_threads():
    with pytest.warns(DataWarning, match="elsewhere"), gathered_warnings() as texts:
        other = threading.Thread(target=warn, args=["elsewhere"])
        other.start()
        other.join()
        list(Prefetcher(map(warn, ["mine"]), 1, "cpu"))
    assert texts == ["mine"]
