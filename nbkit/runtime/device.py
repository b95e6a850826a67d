"""Choosing a device and getting batches onto it.

`stage` runs in the prefetch thread and `deliver` in the consumer, because the current device and
stream belong to a thread. Every batch is pinned afresh: a pinned buffer must not be written again
while a non-blocking copy may still be reading it.
"""

import copy
import functools
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, replace
from typing import Any

import torch

Device = str | torch.device

CPU = torch.device("cpu")
_HOW_TO_GET = {
    "xpu": "It needs an Intel GPU, its driver, and the XPU build of torch from PyTorch's own xpu wheel index",
    "cuda": "It needs an NVIDIA GPU, its driver, and a CUDA build of torch",
    "mps": "It needs a Mac with Apple silicon",
}


@dataclass(slots=True)
class Compact:
    """A batch as narrow, contiguous, writable arrays, and two ways to make the same full batch of them."""

    arrays: tuple[Any, ...]
    on_cpu: Callable[..., Any] | None  # takes the NumPy arrays, where that is faster than `on_device`
    on_device: Callable[..., Any]  # takes them as tensors, already on the device
    # Counts and warnings go here, so that a batch that is made ahead and never taken leaves no trace.
    # The consumer calls it, and may do so again after an interrupt.
    on_taken: Callable[[], None] | None = None

    def expand(self) -> Any:
        if self.on_cpu is None:
            return self.on_device(*map(torch.from_numpy, self.arrays))
        return self.on_cpu(*self.arrays)


def accelerators() -> list[str]:
    """The kinds of accelerator that work here, best first."""
    return [kind for kind in _HOW_TO_GET if getattr(torch, kind).is_available()]


def resolve_device(device: Device) -> torch.device:
    if device == "auto":
        device = next(iter(accelerators()), "cpu")
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(
            f"device must be 'auto', 'cpu', 'xpu', 'cuda:1' or the like, not {device!r}"
        ) from None
    if resolved.type == "cpu":
        return CPU
    if resolved.type in _HOW_TO_GET:
        backend = getattr(torch, resolved.type)
        if not backend.is_available():
            raise ValueError(
                f"device {str(resolved)!r} is not available to torch {torch.__version__}. "
                f"{_HOW_TO_GET[resolved.type]}. Or use device='auto'."
            )
        if resolved.index and resolved.index >= backend.device_count():
            raise ValueError(f"there is no device {str(resolved)!r}: torch sees {backend.device_count()}")
    return resolved


def synchronize(device: torch.device) -> None:
    """Wait until the device has done all the work queued on it."""
    if device.type not in ("cpu", "meta"):
        torch.accelerator.synchronize(device)


def adopt_device(device: torch.device) -> Callable[[], None]:
    """A function that makes a new thread use the card that this one does.

    Pinning from a thread left on card 0 would open a context there in every rank's process.
    """
    if device.type not in accelerators() or not _pins(device):
        return lambda: None
    index = torch.accelerator.current_device_index() if device.index is None else device.index
    return lambda: torch.accelerator.set_device_index(index)


def stage(batch: Any, device: torch.device) -> Any:
    """All that can be done ahead of time: expand for the CPU, or pin for an accelerator."""
    if device == CPU:
        return batch.expand() if isinstance(batch, Compact) else map_tensors(batch, torch.Tensor.cpu)
    if isinstance(batch, Compact):
        return replace(batch, arrays=tuple(_pin(torch.from_numpy(array), device) for array in batch.arrays))
    return map_tensors(batch, lambda tensor: _pin(tensor, device))


def deliver(staged: Any, device: torch.device) -> Any:
    """Copy a staged batch to the device, and only then widen it."""

    def send(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(device, non_blocking=_pins(device))

    if isinstance(staged, Compact):
        return staged.on_device(*map(send, staged.arrays))
    return map_tensors(staged, send)


def _pins(device: torch.device) -> bool:
    # MPS gets plain blocking copies: it shares the host's memory, so there is nothing to overlap.
    return device.type in ("xpu", "cuda")


def _pin(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    # Pinning keeps strides, and a strided source would be staged a second time.
    return tensor.contiguous().pin_memory() if _pins(device) and tensor.is_cpu else tensor


@functools.singledispatch
def map_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """`value` with each tensor in it changed. A batch that holds more than it unpacks registers its own."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, Mapping):
        changed = copy.copy(value) if isinstance(value, MutableMapping) else {}
        changed.update({key: map_tensors(item, change) for key, item in value.items()})
        return changed
    if isinstance(value, list | tuple):
        items = [map_tensors(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value
