"""Writing parts on all of a machine's cores.

Parsing and rendering hold the GIL, so one process keeps only two or three cores busy. A large job gets
several. They are not multiprocessing's: a fork would inherit the tokenizer's threads, and a spawn would run
the user's script again.
"""

import os
import pickle
import queue
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from typing import Any

from nbkit.core.progress import Progress
from nbkit.tokenizing import parts as planning
from nbkit.tokenizing.parts import Part

_MOST_WORKERS = 16  # each holds a tokenizer


def write_parts(parts: Sequence[Part], title: str) -> None:
    size, cores = sum(part.size for part in parts), _own_cores()
    count = min(cores // 2, len(parts), size // planning.PART_BYTES, _MOST_WORKERS)
    with Progress(title, "B", size) as progress:
        if count > 1:
            _in_workers(parts, count, cores // count, progress.update)
        else:
            for part in parts:
                part.write(progress.update)


def _own_cores() -> int:
    """RAYON_NUM_THREADS, which the engines obey too, or else this rank's share of the machine."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return int(os.environ.get("RAYON_NUM_THREADS") or 0) or cores // ranks


def _in_workers(parts: Sequence[Part], count: int, threads: int, advance: Callable[[int], object]) -> None:
    """A worker is sent the parts, then one number after another. It answers with progress, then None."""
    waiting: queue.SimpleQueue[int | None] = queue.SimpleQueue()
    for number in [*range(len(parts)), *[None] * count]:
        waiting.put(number)
    everything = pickle.dumps(parts)

    def serve(worker: Any) -> None:
        try:
            worker.stdin.write(everything)
            for number in iter(waiting.get, None):
                pickle.dump(number, worker.stdin)
                worker.stdin.flush()
                while (answer := pickle.load(worker.stdout)) is not None:
                    if isinstance(answer, Exception):
                        raise answer
                    advance(answer)
        except (EOFError, BrokenPipeError):
            raise ChildProcessError(
                f"a worker ended with status {worker.wait()}, as when memory runs out. Run this again to go "
                "on, with a lower RAYON_NUM_THREADS in the environment for fewer workers."
            ) from None

    limits = dict.fromkeys(["RAYON_NUM_THREADS", "FASTOKENS_BPE_THREADS"], str(threads))
    environment = os.environ | limits | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command, pipe = [sys.executable, "-m", __name__], subprocess.PIPE
    with ThreadPoolExecutor(count) as pool, ExitStack() as stack:
        jobs = []
        for _ in range(count):
            worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment)
            stack.callback(_end, worker)
            jobs.append(pool.submit(serve, worker))
        for job in wait(jobs, return_when=FIRST_EXCEPTION).done:
            job.result()


def _end(worker: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), worker:
        worker.kill()


def _work() -> None:
    """A worker's life. If its parent is killed, its next answer finds no reader, and so it ends too."""
    orders, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what libraries print is no answer

    def answer(message: object) -> None:
        pickle.dump(message, answers)
        answers.flush()

    with suppress(BrokenPipeError, KeyboardInterrupt):
        try:
            parts = pickle.load(orders)
            while True:
                parts[pickle.load(orders)].write(answer)
                answer(None)
        except Exception as error:
            answer(error)


if __name__ == "__main__":
    _work()
