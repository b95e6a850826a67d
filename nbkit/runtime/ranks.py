"""Which of a job's processes this one is."""

import os

import torch.distributed as dist

from nbkit.core.errors import check_int, warn


def group_size() -> int:
    """How many processes torch.distributed knows of. It is 1 until that is initialised."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def resolve_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Fill in what is None from torch.distributed, or as the only process."""
    if dist.is_available() and dist.is_initialized():
        world_size = dist.get_world_size() if world_size is None else world_size
        if rank is None and world_size == dist.get_world_size():
            rank = dist.get_rank()
    elif rank is None and world_size is None and os.environ.get("WORLD_SIZE", "1") != "1":
        warn(
            "WORLD_SIZE is set but torch.distributed is not initialised, so every process will draw the "
            "same batches. Call init_process_group before making the loader, or pass its rank."
        )
    world_size = check_int("the number of ranks", 1 if world_size is None else world_size)
    if rank is None and world_size > 1:
        raise ValueError(f"with {world_size} ranks, pass rank too, or they would all draw the same batches")
    rank = check_int("rank", 0 if rank is None else rank, least=0)
    if rank >= world_size:
        raise ValueError(f"rank {rank} is outside a world of {world_size}: ranks run 0 to {world_size - 1}")
    return rank, world_size
