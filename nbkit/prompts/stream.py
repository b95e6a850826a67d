"""The batches at any steps of any epoch."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from torch.utils.data import get_worker_info

from nbkit.prompts.batch import compact_batch
from nbkit.prompts.reader import PromptReader
from nbkit.prompts.sampler import Sampler
from nbkit.prompts.schedule import Schedule
from nbkit.runtime.device import Compact

_WARY_STEPS = 8


@dataclass(frozen=True)
class Stream:
    reader: PromptReader
    plan: Sampler | Schedule
    batch_size: int
    group_size: int
    pad_to: int | None
    background: bool

    def __call__(self, epoch: int, steps: range) -> Iterator[Compact]:
        background = self.background and not get_worker_info()
        steps_in_chunk = max(1, self.reader.chunk_size // self.batch_size)
        # A later epoch is begun ahead and may never be asked for, and one change is often followed by
        # another. So those start a batch at a time, and whole chunks are not made only to be thrown away.
        may_be_unwanted = epoch > 0 or isinstance(self.plan, Schedule)
        wary = min(_WARY_STEPS, steps_in_chunk) if may_be_unwanted else 0
        yield from self._batches(epoch, steps[:wary], 1, background=False)
        yield from self._batches(epoch, steps[wary:], steps_in_chunk, background)

    def _batches(self, epoch: int, steps: range, steps_in_chunk: int, background: bool) -> Iterator[Compact]:
        reader, size = self.reader, self.batch_size  # only an epoch's last batch is shorter
        firsts = range(0, len(steps), steps_in_chunk)
        runs = (steps[first : first + steps_in_chunk] for first in firsts)
        for chunk in reader.chunks(self.plan.rows(epoch, runs), background):
            for start in range(0, len(chunk.rows), size):
                rows, prompts = chunk.rows[start : start + size], chunk.prompts[start : start + size]
                batch = compact_batch(rows, prompts, reader.padding, self.group_size, self.pad_to)
                if start == 0:  # a chunk that was only prefetched is not counted
                    batch.on_taken = partial(reader.tally.add, chunk.rows, chunk.prompts)
                yield batch
