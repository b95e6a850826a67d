import threading

import pytest

from nbkit import DataWarning
from nbkit.core.errors import warn
from nbkit.runtime.device import resolve_device
from nbkit.widgets import ThroughputLab

DEVICE = resolve_device("auto")
QUICK = {"steps": 4, "repeats": 1, "step_ms": 1, "depths": [0, 2]}


def run(lab):
    lab.run.click()
    lab.wait()


class Gated:
    """A loader whose first run is slow, and whose second waits to be let through."""

    def __init__(self):
        self.runs, self.reached, self.gate = 0, threading.Event(), threading.Event()

    def __call__(self):
        self.runs += 1
        if self.runs == 2:
            warn("from the loader")
            self.reached.set()
            assert self.gate.wait(60)
        while True:
            threading.Event().wait(0.01)
            yield 1


def test_a_result_names_its_settings_and_is_marked_when_they_change():
    lab = ThroughputLab([1, 2], **QUICK)
    assert lab.result is None
    run(lab)
    assert lab.error is None and len(lab.result.runs) == 2 and lab.batch_sizes.disabled
    assert "A step of 1 ms that waits on a device, 4 steps a run" in lab._report.value
    assert lab.timeline.index == 1
    lab._chart.selected = f"{DEVICE}, depth 0"
    assert lab.timeline.index == 0 and f"Timeline: {DEVICE}, depth 0" in lab._chart._scene["svg"]
    lab.depths.value = "two"
    run(lab)
    assert "not a list of whole numbers" in lab._section.messages.value and not lab.run.disabled
    assert "settings have changed" in lab._stale.value
    lab.depths.value = "0 2"
    assert not lab._stale.value


def test_during_a_sweep_results_show_and_the_rest_of_the_notebook_is_its_own():
    loader = Gated()
    lab = ThroughputLab(loader, **QUICK, start=True)
    assert loader.reached.wait(60)
    assert len(lab.result.runs) == 1 and "no verdict" in lab._report.value
    with pytest.warns(DataWarning, match="from another cell"):
        warn("from another cell")
    lab.step_ms.value = 7
    assert "settings have changed" in lab._stale.value
    lab.stop.click()
    assert lab._status.value == "Stopping…"
    loader.gate.set()
    lab.wait()
    assert lab._status.value == "Stopped after 1 of 2 runs" and lab._stale.value
    report = lab._report.value
    assert "step of 1 ms" in report and "will wait" not in report
    assert "from the loader" in report and "another cell" not in report

    lab.step_ms.value = 1
    run(lab)
    assert f'nbkit-error">{DEVICE}: the step will wait' in lab._report.value


@pytest.mark.parametrize("error", [KeyError("image"), FileNotFoundError("image"), ValueError("image")])
def test_the_users_exception_shows_its_traceback(error):
    def broken_loader():
        yield 1
        raise error

    lab = ThroughputLab(broken_loader, **QUICK | {"depths": [2]})
    run(lab)
    assert lab.error is error and "in broken_loader" in lab._report.value and not lab.run.disabled


def test_closing_leaves_no_thread():
    before = set(threading.enumerate())
    ThroughputLab([1], depths=[2], steps=1_000_000, start=True).close()
    assert set(threading.enumerate()) <= before


def test_a_wrong_path_is_a_message(tmp_path):
    lab = ThroughputLab("puzzles", tmp_path / "nowhere")
    run(lab)
    assert "nowhere" in lab._report.value and "Traceback" not in lab._report.value
    assert "nowhere" in str(ThroughputLab("puzzles", tmp_path / "nowhere", start=True).error)
