"""Sharing a command's work out over torchrun's processes."""

import contextlib
import datetime
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")

_PATIENCE = datetime.timedelta(days=7)  # one rank may work for hours longer than another


@contextlib.contextmanager
def torchrun() -> Iterator[bool]:
    """Join torchrun's other processes for the block. Gives whether there are any."""
    if os.environ.get("WORLD_SIZE", "1") == "1":
        yield False
        return
    import torch.distributed as dist  # it takes seconds, which a lone process need not pay

    dist.init_process_group("gloo")
    try:
        yield True
    finally:
        dist.destroy_process_group()


class Ranks:
    """The ranks of the process group, all of which must make the same calls, or else this process alone."""

    def __init__(self, distributed: bool) -> None:
        self.rank, self.count = 0, 1
        if distributed:
            import torch.distributed as dist

            if not dist.is_initialized():
                raise ValueError("distributed=True needs a process group. Call init_process_group first.")
            self.rank, self.count = dist.get_rank(), dist.get_world_size()
            self._group = dist.new_group(backend="gloo", timeout=_PATIENCE)

    def own(self, jobs: Sequence[Job]) -> Sequence[Job]:
        """The jobs that `share_out` gives to this rank."""
        return jobs[self.rank :: self.count]

    def share_out(self, work: Callable[[Job], Result], jobs: Sequence[Job]) -> list[Result]:
        """`[work(job) for job in jobs]` on every rank, each job done once. An error is raised on all of them.

        It returns only when every job is done, so a single job serves for what rank 0 must do first.
        """
        if self.count == 1:
            return [work(job) for job in jobs]
        import torch.distributed as dist

        done: list[Any] = []
        try:
            done.extend(map(work, self.own(jobs)))
        except Exception as error:
            done.append(error)
        results = []
        for number in range(len(jobs)):  # one at a time, so that no rank holds all the pickles too
            turn, owner = divmod(number, self.count)
            parcel = [done[turn] if owner == self.rank else None]
            dist.broadcast_object_list(parcel, src=owner, group=self._group)
            if isinstance(parcel[0], Exception):
                raise parcel[0]
            results.append(parcel[0])
        return results  # type: ignore[return-value]
