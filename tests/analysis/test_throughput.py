"""The arithmetic runs on a clock that the test advances, so nothing here depends on the machine's speed."""

import threading
from types import SimpleNamespace

import pandas as pd
import pytest
import torch

from nbkit import DataError, DataWarning, Throughput, measure_throughput
from nbkit.analysis.throughput import verdicts
from nbkit.core.errors import warn

QUICK = {"steps": 4, "repeats": 1, "step_ms": 1, "depths": [0, 2], "devices": ["cpu"]}


@pytest.fixture
def clock(monkeypatch):
    fake = SimpleNamespace(now=0.0)
    fake.perf_counter = lambda: fake.now
    fake.sleep = lambda seconds: setattr(fake, "now", fake.now + seconds)
    for module in ("runtime.prefetch", "analysis.throughput"):
        monkeypatch.setattr(f"nbkit.{module}.time", fake)
    return fake


def test_speed_stall_wait_and_timeline_on_a_known_loader(clock):
    def slow(batch_size):
        while True:
            clock.sleep(batch_size / 1000)
            yield torch.zeros(batch_size)

    result = measure_throughput(slow, batch_sizes=[5, 30], depths=[0], step_ms=20, devices=["cpu"])
    summary = result.summary().to_dict("list")
    assert summary["speed"] == pytest.approx([200, 1000 / 30])
    assert summary["stall"] == pytest.approx([5 / 25, 30 / 50])
    assert summary["wait_ms"] == pytest.approx([5, 30]) and summary["wait_ms_p99"] == pytest.approx([5, 30])
    assert result.batches["made"].tolist() == pytest.approx(result.batches["got"].tolist())
    assert "A batch takes 30.0 ms, longer than the step" in result.verdict().splitlines()[1]


def test_the_verdict_names_the_smallest_depth_that_is_enough():
    runs = pd.DataFrame({"depth": [0, 1, 2, 4], "stall": [0.3, 0.1, 0.015, 0.01], "speed": 500.0})
    runs = runs.assign(device="cpu", batch_size=8, length=16)
    verdict = Throughput(runs, runs.assign(asked=0.0, got=0.0), 10).verdict()
    assert (
        verdict.startswith("8×16 on cpu: depth 2 is enough. The loop is stalled 1.5%") and "30.0%" in verdict
    )


@pytest.mark.parametrize(
    ("source", "kind"),
    [("mixture", "wait"), ("puzzles", "torch"), ("prompts", "python"), ([torch.ones(2)], "wait")],
)
def test_every_source_and_kind_of_step_gives_a_whole_timeline(source, kind):
    before = set(threading.enumerate())
    result = measure_throughput(source, batch_sizes=[4], lengths=[512], step_kind=kind, **QUICK)
    assert result.runs["depth"].tolist() == [0, 2] and len(result.batches) == 8
    assert result.batches.eval("begun <= made <= got <= done").all()
    assert set(threading.enumerate()) <= before


def test_stop_keeps_the_runs_that_finished():
    stop = threading.Event()
    result = measure_throughput([1], stop=stop, progress=lambda done, _: done == 1 and stop.set(), **QUICK)
    assert result.runs["depth"].tolist() == [0]


def test_a_generator_that_runs_out_is_an_error_not_a_hang():
    with pytest.raises(DataError, match="ran out"):
        measure_throughput(iter(range(3)), **QUICK)


def test_a_loader_that_prefetches_by_itself_has_no_making_times():
    result = measure_throughput(lambda depth: [1], **QUICK)
    assert len(result.batches) == 8
    assert result.batches[["begun", "made"]].isna().all(axis=None)


@pytest.mark.parametrize(
    ("stalls", "asked_for", "level", "words"),
    [
        (
            [(0, 0.4)],
            (0, 1, 4),
            "info",
            "no verdict. With depth 0, the loop is stalled 40.0% of the time (in one run)",
        ),
        ([(0, 0.4), (1, 0.3)], (0, 1, 4), "info", "Not measured: depth 4."),
        ([(0, 0.4), (1, 0.0)], (0, 1, 4), "good", "depth 1 is enough"),
        ([(0, 0.4)], (0,), "warning", "Prefetching was not tried"),
        ([(1, 0.0), (1, 0.1), (1, 0.5)], (1,), "warning", "The repeats disagree"),
        ([(0, 0.4), (1, 0.3)], (0, 1), "error", "the step will wait"),
    ],
)
def test_no_verdict_goes_beyond_the_runs_made(stalls, asked_for, level, words):
    runs = pd.DataFrame(stalls, columns=["depth", "stall"])
    runs = runs.assign(device="cpu", batch_size=8, length=16, speed=500.0)
    [verdict] = verdicts(Throughput(runs, runs, 10, depths=asked_for))
    assert verdict.level == level and words in verdict.text
    assert ("will wait" in verdict.text) == (level == "error")


def test_a_time_limit_ends_the_sweep_and_says_so(clock):
    def loader():
        while True:
            clock.sleep(0.001)
            yield 1

    # A run has 19 steps: 4 timed with the loader, 4 without, and 11 to warm up.
    with pytest.warns(DataWarning, match="Only 2 of 3 runs"):
        result = measure_throughput(loader, depths=[0], steps=4, step_ms=1000, max_seconds=45)
    assert len(result.runs) == 2


def test_a_step_that_a_busy_machine_stretched_gives_no_all_clear(clock):
    sleep = clock.sleep
    clock.sleep = lambda seconds: sleep(3 * seconds)

    def loader():
        while True:
            sleep(0.0001)
            yield 1

    verdict = measure_throughput(loader, depths=[0], step_ms=10, devices=["cpu"]).verdict()
    assert "A step took 30 ms and not 10" in verdict and "enough" not in verdict


def test_what_the_data_warns_of_is_said_once():
    def loader():
        warn("about the data")
        return [1]

    with pytest.warns(DataWarning, match="about the data") as said:
        measure_throughput(loader, **QUICK)
    assert len(said) == 1
