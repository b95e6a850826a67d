"""The accelerator path, on stand-ins. They show its values and calls, and nothing about speed or races."""

import threading

import pytest
import torch
from torch.overrides import TorchFunctionMode

import nbkit
from nbkit.runtime.device import resolve_device, synchronize
from tests.loaders import LOADERS, assert_same, mixture, prompts, puzzles, take

VARIANTS = [
    (mixture, {}),
    (puzzles, {}),
    (puzzles, {"output_mode": "sequence"}),
    (prompts, {}),
    (prompts, {"group_size": 3, "pad_to": None}),
]


class Spy(TorchFunctionMode):
    """Notes each pin and each copy to a card, and leaves the tensor on the CPU."""

    def __init__(self):
        super().__init__()
        self.pins, self.copies = [], []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.pin_memory:
            self.pins.append(args[0].clone())  # which keeps the strides, as pinning does
            return self.pins[-1]
        if function is torch.Tensor.to and isinstance(args[-1], torch.device) and args[-1].type != "cpu":
            self.copies.append((args[0], kwargs))
            return args[0].clone()
        return function(*args, **kwargs or {})


@pytest.fixture
def pretend(monkeypatch):
    def install(*kinds):
        for kind in ("xpu", "cuda", "mps"):
            monkeypatch.setattr(getattr(torch, kind), "is_available", lambda kind=kind: kind in kinds)
            monkeypatch.setattr(getattr(torch, kind), "device_count", lambda: 2)

    return install


@pytest.mark.parametrize("kinds", [("xpu", "cuda", "mps"), ("cuda", "mps"), ("mps",), ()])
def test_auto_takes_the_best_that_there_is(pretend, kinds):
    pretend(*kinds)
    assert resolve_device("auto").type == (*kinds, "cpu")[0]


def test_a_card_that_is_not_there_is_refused(pretend):
    pretend("cuda")
    with pytest.raises(ValueError, match="torch sees 2"):
        resolve_device("cuda:2")


@pytest.mark.parametrize("kind", ["xpu", "cuda", "mps"])
@pytest.mark.parametrize(("make", "options"), VARIANTS)
def test_compact_data_is_pinned_then_copied_then_expanded_to_the_cpus_values(pretend, make, options, kind):
    with make(**options) as loader:
        wanted = take(loader, 3)
    pretend(kind)
    with make(**options, device=kind, prefetch=0) as loader, Spy() as spy:
        got = take(loader, 3)
    assert_same(got, wanted)
    assert all(part.is_contiguous() for batch in got for part in batch)
    sent = [tensor for tensor, _ in spy.copies]
    assert all(flags == {"non_blocking": kind != "mps"} for _, flags in spy.copies)
    assert [id(tensor) for tensor in spy.pins] == ([] if kind == "mps" else [id(tensor) for tensor in sent])
    assert all(
        tensor.is_contiguous() and tensor.dtype not in (torch.uint16, torch.float64) for tensor in sent
    )
    assert 0 < 6 * sum(tensor.nbytes for tensor in sent) < sum(part.nbytes for batch in got for part in batch)


@pytest.mark.parametrize("make", LOADERS)
def test_nothing_is_left_behind_on_the_host(make):
    with make() as host, make(device="meta") as meta:
        for wanted, got in zip(*take(host, 1), *take(meta, 1), strict=True):
            assert (got.device.type, got.shape, got.dtype) == ("meta", wanted.shape, wanted.dtype)


def test_the_worker_pins_on_the_consumers_card_and_the_consumer_copies(pretend, monkeypatch):
    pretend("cuda")
    calls = []

    def noting(name):
        def call(value, *_, **__):
            calls.append((name, threading.current_thread().name, value))
            return value

        return call

    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 1)
    monkeypatch.setattr(torch.accelerator, "set_device_index", noting("card"))
    monkeypatch.setattr(torch.Tensor, "pin_memory", noting("pin"))
    monkeypatch.setattr(torch.Tensor, "to", noting("copy"))
    list(nbkit.Prefetcher([torch.ones(2, 3).T], device="cuda"))
    me = threading.current_thread().name
    assert [call[:2] for call in calls] == [
        ("card", "nbkit-prefetch"),
        ("pin", "nbkit-prefetch"),
        ("copy", me),
    ]
    assert calls[0][2] == 1 and calls[1][2].is_contiguous()


def test_synchronising_goes_through_torch_accelerator(monkeypatch):
    seen = []
    monkeypatch.setattr(torch.accelerator, "synchronize", seen.append)
    for name in ("cpu", "meta", "xpu:1", "cuda", "mps"):
        synchronize(torch.device(name))
    assert list(map(str, seen)) == ["xpu:1", "cuda", "mps"]


@pytest.mark.hardware
@pytest.mark.parametrize("kind", ["xpu", "cuda", "mps"])
def test_a_real_card_gives_the_cpus_values(kind):
    if not getattr(torch, kind).is_available():
        pytest.skip(f"no {kind} device")
    busy = torch.rand(2048, 2048, device=kind)
    for make, options in VARIANTS:
        with make(**options) as host, make(**options, device=kind, prefetch=4) as card:
            held = []
            for batch in card:
                busy @ busy  # queued work makes each copy wait, which is when a freed buffer would show
                held += take([batch], 1)
                if len(held) == 50:
                    break
            assert {part.device.type for batch in held for part in batch} == {kind}
            assert_same([[part.cpu() for part in batch] for batch in held], take(host, 50))
    assert nbkit.measure_throughput(devices=[kind], depths=[2], step_kind="torch").runs["speed"].min() > 0
