"""A source's work, cut into parts that any process can do, and the shards that are made of them.

The cuts depend on the files alone, so the shards are the same on any number of processes. A part writes its
tokens, masks and a table of documents for each split, and then its summary, which says that it is done.
A large part's tokens become a shard as they are, by a link. Only small ones, such as val's, are copied.

Parsing and rendering hold the GIL, so one process keeps only two or three cores busy, and a large job starts
workers. They are not multiprocessing's: a fork would inherit the tokenizer's threads,
and a spawn would run the user's script again.
"""

import collections
import contextlib
import hashlib
import itertools
import json
import math
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nbkit.core.errors import DataError, Progress
from nbkit.core.files import stamp, write_text, writing
from nbkit.formats.engine import Encoded, batched
from nbkit.formats.records import Records
from nbkit.mixture.sidecars import MASK_ENDING, write_index, write_origins, write_source_meta
from nbkit.tokenizing.encoding import Encoder, Rendered
from nbkit.tokenizing.inputs import Input, Notes, Options, Reader

SPLITS = ("train", "val")
PART_BYTES = 64 << 20  # of input, unless that would make more than _MOST_PARTS
SHARD_TOKENS = 1 << 22  # the fewest, so that no shard is a scrap too short for a window
_MOST_PARTS = 1024
_BATCH_CHARS = 2_000_000
_MOST_WORKERS = 16  # each holds a tokenizer
_TABLE = ".table"
_DOCUMENT = np.dtype([("tokens", "<i8"), ("file", "<i8"), ("row", "<i8")])


class Stretch(NamedTuple):
    """One of a source's files or, of a plain JSONL file, the lines that start in a span of bytes."""

    file: int
    span: tuple[int, int] | None
    size: int


class _Placed(NamedTuple):
    document: Rendered
    file: int
    row: int
    hash: float


@dataclass
class Summary:
    threshold: float  # documents with a lower hash went to val
    lowest: float = 1
    highest: float = 0
    documents: int = 0
    unread: str | None = None
    has_chats: bool = False
    needs_index: bool = False  # EOS does not lie just at the documents' ends
    tokens: dict[str, int] = field(default_factory=lambda: dict.fromkeys(SPLITS, 0))
    rows: list[tuple[int, int]] = field(default_factory=list)  # each span's file, and how many rows it had
    notes: Notes = field(default_factory=Notes)


def split_hash(text: str) -> float:
    """Uniform in [0, 1). Low hashes go to val, so equal documents never land on both sides."""
    digest = hashlib.blake2b(text.encode(), digest_size=6).digest()
    return int.from_bytes(digest, "little") / 2**48


class Part:
    def __init__(self, source: Input, encoder: Encoder, stretches: list[Stretch], stem: Path) -> None:
        self._source, self._encoder, self._stretches, self._stem = source, encoder, stretches, stem
        self._summary_path = stem.with_suffix(".json")
        self.size = sum(stretch.size for stretch in stretches)

    def path(self, split: str, ending: str) -> Path:
        return self._stem.with_suffix(f".{split}{ending}")

    def is_done(self) -> bool:
        return self._summary_path.exists()

    def summary(self) -> Summary:
        if not self.is_done():
            raise DataError(
                "missing. All ranks must share the folder and see the same files.", place=self._summary_path
            )
        return Summary(**json.loads(self._summary_path.read_bytes()))

    def write(self, advance: Callable[[int], object], threshold: float | None = None) -> None:
        """One batch is read while the one before is encoded, and the one before that is written.

        `advance` is told of each stretch of input bytes that is done.
        """
        options, left = self._source.options, self.size
        summary = Summary(options.val_fraction if threshold is None else threshold)
        self._summary_path.unlink(missing_ok=True)
        self._encoder.tokenizer.expect(self.size)
        with contextlib.ExitStack() as stack:
            paths = [self.path(split, ending) for split in SPLITS for ending in _endings(options, _TABLE)]
            files = {path: stack.enter_context(writing(path)) for path in paths}
            encoder, writer = (stack.enter_context(ThreadPoolExecutor(1)) for _ in range(2))

            def encode(batch: list[_Placed]) -> tuple[list[_Placed], Encoded]:
                return batch, self._encoder.encode([each.document for each in batch])

            def store(batch: list[_Placed], arrays: dict[Path, np.ndarray]) -> int:
                for path, array in arrays.items():
                    files[path].write(array.data)
                return sum(len(each.document.text) for each in batch)

            batches = batched(self._documents(summary), _BATCH_CHARS, lambda each: len(each[0].text) + 100)
            encoded = _one_ahead(encoder, encode, zip(batches))
            split = ((batch, self._split(batch, ids, summary)) for batch, ids in encoded)
            for characters in _one_ahead(writer, store, split):
                done = min(left, characters)  # a packed file has more characters than bytes
                advance(done)
                left -= done
        write_text(self._summary_path, json.dumps(vars(summary)))
        advance(left)

    def _documents(self, summary: Summary) -> Iterator[_Placed]:
        has_val = self._source.options.val_fraction > 0
        for file, span, _ in self._stretches:
            reader = Reader(self._source, self._source.files[file], summary.notes, span)
            for row, document in reader.read(self._encoder.render):
                yield _Placed(document, file, row, split_hash(document.text) if has_val else 1)
            summary.unread = summary.unread or reader.unread
            if span:
                summary.rows.append((file, reader.rows))

    def _split(self, batch: list[_Placed], encoded: Encoded, summary: Summary) -> dict[Path, np.ndarray]:
        """What each of the part's files gets of a batch."""
        table, arrays = np.empty(len(batch), _DOCUMENT), {}
        documents, table["file"], table["row"], hashes = zip(*batch, strict=True)
        ids, lengths, mask = self._encoder.finish(documents, encoded)
        table["tokens"] = lengths
        summary.documents += len(batch)
        summary.lowest, summary.highest = min(summary.lowest, *hashes), max(summary.highest, *hashes)
        summary.has_chats |= any(document.is_chat for document in documents)
        ends = np.flatnonzero(ids == self._encoder.eos_id) + 1
        summary.needs_index |= not np.array_equal(ends, lengths.cumsum())
        is_val = np.array(hashes) < summary.threshold
        for split, chosen in (("train", ~is_val), ("val", is_val)):
            if chosen.any():
                kept = slice(None) if chosen.all() else chosen.repeat(lengths)
                summary.tokens[split] += int(lengths[chosen].sum())
                arrays[self.path(split, ".bin")], arrays[self.path(split, _TABLE)] = ids[kept], table[chosen]
                if mask is not None:
                    arrays[self.path(split, MASK_ENDING)] = mask[kept]
        return arrays


def _endings(options: Options, *others: str) -> list[str]:
    return [".bin", *[MASK_ENDING] * options.masked, *others]


def _one_ahead(thread: ThreadPoolExecutor, work: Callable[..., Any], calls: Iterable[tuple]) -> Iterator[Any]:
    """`itertools.starmap`, with the next call made ready while the thread works on this one."""
    running: collections.deque[Any] = collections.deque()
    for arguments in calls:
        running.append(thread.submit(work, *arguments))
        if len(running) > 1:
            yield running.popleft().result()
    yield from (each.result() for each in running)


def plan_parts(source: Input, encoder: Encoder, folder: Path) -> list[Part]:
    """Equal shares of the files' bytes. A file that cannot be entered midway goes where it starts."""
    share = source.size // min(max(source.size // PART_BYTES, 1), _MOST_PARTS) + 1
    stretches, at = collections.defaultdict(list), 0
    for number, file in enumerate(source.files):
        size = stamp(file).size
        cuts = range(share - at % share, size, share)
        if cuts and source.holds_rows(file) and Records(file).in_place:
            for start, stop in itertools.pairwise([0, *cuts, size]):
                stretches[(at + start) // share].append(Stretch(number, (start, stop), stop - start))
        else:
            stretches[at // share].append(Stretch(number, None, size))
        at += size
    return [Part(source, encoder, own, folder / f"{number:05}") for number, own in stretches.items()]


def write_parts(parts: Sequence[Part], title: str) -> None:
    """What workers leave undone is done here, which is also how a worker's error comes to be raised."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = int(os.environ.get("RAYON_NUM_THREADS") or cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    size = sum(part.size for part in parts)
    count = min(cores // 2, len(parts), size // PART_BYTES, _MOST_WORKERS)
    with Progress(title, "B", size) as progress:
        if count > 1:
            _run_workers(parts, count, cores // count, progress)
        for part in parts:
            if not part.is_done():
                part.write(progress.update)


def _run_workers(parts: Sequence[Part], count: int, threads: int, progress: Progress) -> None:
    """Until all have ended, or one has failed."""
    limits = dict.fromkeys(["RAYON_NUM_THREADS", "FASTOKENS_BPE_THREADS"], str(threads))
    environment = os.environ | limits | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with contextlib.ExitStack() as stack:
        workers = []
        for number in range(count):
            share = stack.enter_context(tempfile.TemporaryFile())
            pickle.dump((os.getpid(), parts[number::count]), share)
            share.seek(0)
            command = [sys.executable, "-c", f"from {__name__} import _work; _work()"]
            workers.append(stack.enter_context(subprocess.Popen(command, stdin=share, env=environment)))
            stack.callback(workers[-1].kill)
        while None in (statuses := [each.poll() for each in workers]) and not any(statuses):
            time.sleep(0.2)
            progress.update(sum(part.size for part in parts if part.is_done()) - progress.n)


def _work() -> None:
    parent, parts = pickle.load(sys.stdin.buffer)

    def end_with_parent(_: int) -> None:
        if os.name == "posix" and os.getppid() != parent:  # the folder's lock has gone with it
            raise KeyboardInterrupt

    try:
        for part in parts:
            part.write(end_with_parent)
    except (DataError, OSError, KeyboardInterrupt):
        sys.exit(1)


def assemble(source: Input, parts: list[Part], dtype: np.dtype, folder: Path) -> dict[str, Any]:
    """Make `folder`/train and `folder`/val of the parts. Returns what the receipt is to say of them."""
    summaries, notes = [part.summary() for part in parts], Notes(source.notes)
    for summary in summaries:
        for kind, (count, first) in summary.notes.items():
            notes.add(kind, first, count)
    sizes = {"documents": sum(summary.documents for summary in summaries)}
    if not sizes["documents"]:
        raise DataError(f"{source.origins[0]} holds no text. {' '.join(notes.lines())}", place=source.name)
    summaries = _fill_both_splits(parts, summaries, source.options.val_fraction)

    earlier_rows, seen = [], collections.Counter[int]()  # a span counts rows from its own start
    for summary in summaries:
        earlier_rows.append({file: seen[file] for file, _ in summary.rows})
        seen.update(dict(summary.rows))
    names = [os.path.abspath(file) for file in source.files]
    delimiter = "index" if any(summary.needs_index for summary in summaries) else "after"
    shutil.rmtree(folder, ignore_errors=True)
    for split in SPLITS:
        counts = [summary.tokens[split] for summary in summaries]
        sizes[split] = sum(counts)
        if sizes[split]:
            write_source_meta(folder / split, delimiter, source.options.masked)
        for number, members in enumerate(_shards(counts)):
            shard = folder / split / f"{number:05}.bin"
            for ending in _endings(source.options):
                _join([parts[n].path(split, ending) for n in members], shard.with_suffix(ending))
            table = np.concatenate([_table(parts[n], split, earlier_rows[n]) for n in members])
            write_index(shard.with_suffix(".idx"), table["tokens"], dtype)
            write_origins(shard, names, table["file"], table["row"], table["tokens"])
    if unread := summaries[0].unread:  # no warning, as most data has ids or addresses beside its text
        print(f"{source.name}: {unread}")
    warnings, share = notes.lines(), sizes["val"] / (sizes["train"] + sizes["val"])
    if source.options.val_fraction and not share:
        warnings.append("There is only one distinct document, so val is empty. Split it with separator=.")
    elif sizes["val"] > 1000 and share > 2 * source.options.val_fraction + 0.1:
        warnings.append(f"Val got {share:.0%} of the tokens, as documents are few. Give a separator=.")
    return {"sizes": sizes, "warnings": warnings}


def _fill_both_splits(parts: list[Part], summaries: list[Summary], val_fraction: float) -> list[Summary]:
    """However few the documents, val gets the one with the lowest hash and train the one with the highest."""
    if not val_fraction:
        return summaries
    lowest, highest = min(each.lowest for each in summaries), max(each.highest for each in summaries)
    threshold = min(max(val_fraction, math.nextafter(lowest, 1)), highest)
    for part, summary in zip(parts, summaries, strict=True):
        low, high = sorted([summary.threshold, threshold])
        if low < high and summary.lowest < high and summary.highest >= low:  # a document may change sides
            part.write(lambda _: None, threshold)
    return [part.summary() for part in parts]


def _shards(counts: list[int]) -> Iterator[list[int]]:
    """Which parts make each shard, given the tokens of each."""
    members, size, left = [], 0, sum(counts)
    for number, count in enumerate(counts):
        if count:
            members.append(number)
            size, left = size + count, left - count
            if not left or min(size, left) >= SHARD_TOKENS:
                yield members
                members, size = [], 0


def _join(files: list[Path], target: Path) -> None:
    if len(files) == 1:
        with contextlib.suppress(OSError):  # not every disk has links
            os.link(files[0], target)
            return
    with writing(target) as joined:
        for file in files:
            with open(file, "rb") as piece:
                shutil.copyfileobj(piece, joined)


def _table(part: Part, split: str, earlier_rows: dict[int, int]) -> np.ndarray:
    table = np.fromfile(part.path(split, _TABLE), _DOCUMENT)
    for file, rows in earlier_rows.items():
        table["row"][table["file"] == file] += rows
    return table
