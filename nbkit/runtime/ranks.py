"""The processes that share a stream: a job's ranks, and a DataLoader's workers."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info

from nbkit.core.errors import check_int
from nbkit.runtime.device import CPU

_MAX_WORKERS = 256


def group_size() -> int:
    """How many processes torch.distributed knows of. It is 1 until that is initialised."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def resolve_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Fill in what is None from torch.distributed, or else from torchrun, or as the only process."""
    if dist.is_available() and dist.is_initialized():
        world_size = dist.get_world_size() if world_size is None else world_size
        if rank is None and world_size == dist.get_world_size():
            rank = dist.get_rank()
    elif rank is None and world_size is None and os.environ.get("WORLD_SIZE", "1") != "1":
        if "RANK" not in os.environ:
            raise ValueError(
                "WORLD_SIZE is set but torch.distributed is not initialised, so every process would draw the "
                "same batches. Make the loader after init_process_group, or pass its rank."
            )
        rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    world_size = check_int("the number of ranks", 1 if world_size is None else world_size)
    if rank is None and world_size > 1:
        raise ValueError(f"with {world_size} ranks, pass rank too, or they would all draw the same batches")
    rank = check_int("rank", 0 if rank is None else rank, least=0)
    if rank >= world_size:
        raise ValueError(f"rank {rank} is outside a world of {world_size}: ranks run 0 to {world_size - 1}")
    return rank, world_size


class SharedEpochs:
    """For each worker, the first epoch that it has not begun. The main process counts as worker 0.

    Workers get a new copy of the loader each epoch, so only shared memory can tell them that one has passed.
    """

    def __init__(self) -> None:
        # The last slot says whether workers began the latest epoch.
        self._slots = torch.zeros(_MAX_WORKERS + 1, dtype=torch.int64, device=CPU)
        self._pid = os.getpid()
        self._why_unshared: str | None = None
        self._share()

    @property
    def begun_by_workers(self) -> bool:
        return bool(self._own_slots()[-1])

    def next_epoch(self) -> int:
        worker = get_worker_info()
        if worker and worker.num_workers > _MAX_WORKERS:
            raise ValueError(f"a loader can be split over {_MAX_WORKERS} workers at most")
        return int(self._own_slots()[worker.id if worker else 0])

    def set_next_epoch(self, epoch: int, begun: bool = False) -> None:
        """`begun` says that the caller has just begun the epoch before it."""
        slots, worker = self._own_slots(), get_worker_info()
        if worker is None:
            slots[:-1], slots[-1] = epoch, False
            return
        slots[worker.id] = epoch
        if worker.id == 0:  # also stands in for the workers that a later DataLoader may add
            slots[worker.num_workers : -1], slots[-1] = epoch, begun

    def close(self) -> None:
        self._slots = self._slots.clone()  # gives back the descriptor

    def _own_slots(self) -> torch.Tensor:
        if get_worker_info():
            if self._why_unshared:
                raise RuntimeError(
                    f"A DataLoader's workers need shared memory, and there was none: {self._why_unshared}. "
                    "Make /dev/shm writable, or use num_workers=0."
                )
        elif self._pid != os.getpid():  # a copy in another process goes its own way
            self._slots, self._pid = self._slots.clone(), os.getpid()
            self._share()
        return self._slots

    def _share(self) -> None:
        """This cannot wait until there are workers, as a fork gives no notice. But only they need it."""
        try:
            self._slots.share_memory_()
        except (RuntimeError, OSError) as error:
            self._why_unshared = str(error)
        else:
            self._why_unshared = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._share()
