"""A copy of a data folder, less some of its documents.

A shard that loses documents is written again in its own format, with the places in its sidecars moved up.
Every other file is linked. The copy is made in a hidden folder, and takes its name only once it is whole.
"""

import contextlib
import csv
import gzip
import json
import os
import shutil
from collections import Counter
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
from filelock import FileLock, Timeout

from nbkit.core.errors import DataError, Progress
from nbkit.core.files import StrPath, held_out_among, local_path, reading, walk, write_text, writing
from nbkit.mixture.corpus import Corpus, as_places, corpus_arguments
from nbkit.mixture.shards import ENDINGS, LITGPT_HEADER, LLMC_HEADER, Shard
from nbkit.mixture.sidecars import (
    META_FORMAT,
    SOURCE_META,
    origins_path,
    read_origins,
    token_dtype,
    write_index,
    write_origins,
    write_source_meta,
)
from nbkit.mixture.source import Source, check_finished, holds_eos, load_index
from nbkit.mixture.spec import is_path
from nbkit.runtime.jobs import Ranks

REMOVED = "removed.jsonl"
_COLUMNS = ["kind", "source", "file", "offset", "tokens", "origin", "row", "detail"]
_CHUNK_TOKENS = 1 << 20
_LISTED_ROWS = 10_000  # are made into JSON at a time


def clean(
    data: StrPath | Corpus | None, places: Any, out: StrPath, *, distributed: bool = False, **settings: Any
) -> pd.DataFrame:
    """Write a copy of the data without the documents that hold some places. The original is not changed.

    Masks, indexes, origins, the tokenizer and the other splits come along. Shards that lose nothing are
    hard links where the disk allows, and so take no room.

    Args:
        data: A data folder, a `Corpus`, or a path of shards. None is `$NBKIT_DATA`, or else the samples.
        places: Any table with `file` and `offset`, such as those of `check`, `find`, `contamination` and a
            loader's `locate`. Rows with no offset are passed over. `kind` and `detail` say why.
        out: The data folder to make. It must be new or empty, and appears only once it is whole.
        distributed: Share the shards out over the ranks of the process group, each of which must call this.
        settings: `Corpus`'s `eos_id`, `dtype`, `delimiter` and `paths`, for shards that need them.

    Returns:
        A row for each document that went, which `<out>/removed.jsonl` holds too: its `kind`, `source`,
        `file`, `offset`, `tokens`, `origin`, `row` and `detail`.

    Example:
        found = nbkit.check("data", against="gsm8k_test.jsonl")
        nbkit.clean("data", found, "data_clean")
    """
    corpus = _open(data, settings)
    splits = [each for each in (corpus, corpus.validation()) if each]
    table, home, ranks = as_places(places), local_path(out).resolve(), Ranks(distributed)
    touched = sorted(corpus.by_shard(table), key=lambda job: job[1].path)
    with _drafting(home, corpus, ranks) as draft:
        targets = _lay_out(splits, draft / "tok")
        rewritten = {path for _, shard, *_ in touched for path in _files_of(shard)}
        untouched = [(path, to) for path, tos in targets.items() if path not in rewritten for to in tos]
        ranks.share_out(_link, [untouched[rank :: ranks.count] for rank in range(ranks.count)])

        def rewrite(job: tuple[Source, Shard, np.ndarray, np.ndarray]) -> dict[str, pd.Series]:
            source, shard, rows, offsets = job
            spans = source.spans(shard, offsets)
            _check_divided(source, shard)
            for target in targets[shard.path]:
                _write_without(shard, _Cuts(spans, shard.tokens), target, progress)
            return _list_removed(table.iloc[rows], source, shard, spans)

        with Progress("Cleaning", " tokens", sum(job[1].tokens for job in ranks.own(touched))) as progress:
            lists = ranks.share_out(rewrite, touched)
        removed = pd.DataFrame(index=range(sum(len(each["file"]) for each in lists)))
        for name in _COLUMNS:  # one at a time, so that the list is never in memory twice
            removed[name] = pd.concat([each.pop(name) for each in lists], ignore_index=True) if lists else []
        ranks.share_out(lambda _: _describe(draft, splits, targets, removed), [None])
    return removed


def check_unused(out: Path) -> None:
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise DataError("it exists already, and is never replaced. Give a new folder.", place=out)


def _open(data: StrPath | Corpus | None, settings: dict[str, Any]) -> Corpus:
    if isinstance(data, Corpus):
        if settings:
            raise ValueError(f"A Corpus has its settings already, so leave out {', '.join(settings)}.")
        return data
    arguments = corpus_arguments(data, **settings)
    if arguments is None:
        raise DataError("no data folder with tok/ in it, and no shards. Check the path.", place=f"{data}")
    return Corpus(**arguments)


@contextlib.contextmanager
def _drafting(home: Path, corpus: Corpus, ranks: Ranks) -> Iterator[Path]:
    """A folder that becomes `home` if the block ends well. What a kill leaves, the next try deletes."""
    work = home.with_name(f".{home.name}.partial")
    draft = work / "new"

    def begin(_: None) -> None:
        check_unused(home)
        if corpus.data_dir and home.is_relative_to((corpus.data_dir / "tok").resolve()):
            raise DataError("this lies among the shards. Give a folder outside tok as `out`.", place=home)
        work.mkdir(parents=True, exist_ok=True)
        lock = FileLock(work / "lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise DataError("another process is writing it. Wait, or change `out`.", place=home) from None
        cleanup.callback(shutil.rmtree, work, ignore_errors=True)
        cleanup.callback(lock.release)
        cleanup.callback(shutil.rmtree, draft, ignore_errors=True)
        shutil.rmtree(draft, ignore_errors=True)

    def finish(_: None) -> None:
        if home.exists():
            home.rmdir()
        draft.rename(home)

    with contextlib.ExitStack() as cleanup:
        try:
            ranks.share_out(begin, [None])
            yield draft
            ranks.share_out(finish, [None])
        except OSError as error:
            problem = f"it was not written, and nothing was changed ({error})"
            raise DataError(f"{problem}. Check for room and permissions.", place=home) from error


def _lay_out(splits: list[Corpus], tok: Path) -> dict[str, list[Path]]:
    """Where each file goes. A data folder keeps its layout, and a source from elsewhere joins it."""
    paths: dict[Path, str] = {}  # by where they go
    if splits[0].data_dir:
        old = splits[0].data_dir / "tok"
        # A split or a source may be a link to a folder, which a walk does not follow.
        for entry in (inner for outer in _listed(old) for inner in (_listed(outer) or [outer])):
            check_finished(entry)
            paths |= {tok / file.relative_to(old): str(file) for file in walk(entry) if file.is_file()}
    inside = set(paths.values())
    opened = Counter(shard.path for source in _sources_of(splits) for shard in source.shards)
    if twice := [path for path, count in opened.items() if count > 1]:
        problem = "two sources read it, so what went from one would go from both. Leave one of them out."
        raise DataError(problem, place=twice[0])
    for corpus in splits:
        for name, source in corpus.sources.items():
            is_inside = inside.issuperset(shard.path for shard in source.shards)
            if is_inside and (is_path(name) or name not in corpus.paths):
                continue
            folder = tok / corpus.split / (_name_for(name) if is_path(name) else name)
            while is_path(name) and any(home.is_relative_to(folder) for home in paths):
                folder = folder.with_name(f"{folder.name}_")
            paths = {home: path for home, path in paths.items() if not home.is_relative_to(folder)}
            root = os.path.commonpath([os.path.dirname(shard.path) for shard in source.shards])
            for file in filter(os.path.exists, _files_of_source(source)):
                is_odd = file in opened and not file.lower().endswith(ENDINGS)  # it would not be found again
                paths[folder / (os.path.relpath(file, root) + ".bin" * is_odd)] = file
            for file in _held_out_beside(source, opened):
                split = "test" if "test" in os.path.basename(file).lower() else "val"
                paths[tok / split / folder.name / os.path.relpath(file, root)] = file
    targets: dict[str, list[Path]] = {}
    for home, path in paths.items():
        targets.setdefault(path, []).append(home)
    return targets


def _sources_of(splits: list[Corpus]) -> list[Source]:
    return [source for corpus in splits for source in corpus.sources.values()]


def _name_for(pattern: str) -> str:
    """`web` for corpus/web, corpus/web.bin and corpus/web/{split}/*.bin."""
    fixed = [part for part in Path(os.path.abspath(pattern)).parts if set(part).isdisjoint("*?{")]
    return Path(fixed[-1]).stem.lstrip(".") or "shards"


def _files_of_source(source: Source) -> list[str]:
    metas = {os.path.join(os.path.dirname(shard.path), SOURCE_META) for shard in source.shards}
    return [*(path for shard in source.shards for path in _files_of(shard)), *sorted(metas)]


def _held_out_beside(source: Source, opened: Container[str]) -> Iterator[str]:
    """Files such as val.bin and val.idx."""
    for folder in sorted({Path(shard.path).parent for shard in source.shards}):
        files = [str(file) for file in _listed(folder) if file.is_file()]
        shards = held_out_among([file for file in files if file.endswith(ENDINGS)])
        stems = tuple(os.path.splitext(file)[0] + "." for file in shards if file not in opened)
        yield from (file for file in files if file.startswith(stems))


def _listed(folder: Path) -> list[Path]:
    """Hidden entries are `tokenize`'s receipts and work, which are not true of the copy."""
    return [entry for entry in sorted(folder.glob("*")) if not entry.name.startswith(".")]


def _files_of(shard: Shard) -> list[str]:
    """A shard, and the files beside it that count its tokens."""
    files = [shard.path, shard.index_path, shard.mask_path, origins_path(shard.path)]
    if shard.format == "datatrove":
        files += [shard.path + ".metadata", shard.path + ".loss"]
    return [file for file in files if file]


def _link(files: list[tuple[str, Path]]) -> None:
    """Settings are copied, since people edit them in place, and that must not reach the original."""
    for path, target in Progress("Linking", " files", len(files), iterable=files):
        target.parent.mkdir(parents=True, exist_ok=True)
        if not path.endswith((".json", ".jinja")):
            with contextlib.suppress(OSError):  # another disk, or one with no links
                os.link(os.path.realpath(path), target)
        if not target.exists():
            shutil.copyfile(path, target)


def _check_divided(source: Source, shard: Shard) -> None:
    if source.delimiter != "index" and not holds_eos([shard], source.eos_id, most=shard.tokens):
        raise DataError(
            f"it has no EOS (id {source.eos_id}), so all of it would go as one document. "
            "Check eos_id, or leave its rows out of `places`.",
            place=shard.path,
        )


class _Cuts:
    """The stretches that a shard loses."""

    def __init__(self, spans: np.ndarray, tokens: int) -> None:
        _, firsts = np.unique(spans[:, 0], return_index=True)
        # Stretch n lies between bounds n and n + 1. The even ones stay, and the odd ones go.
        self._bounds = np.concatenate([[0], spans[firsts].ravel(), [tokens]])
        kept = np.diff(self._bounds)
        kept[1::2] = 0
        self._kept_before = np.append(0, kept.cumsum())
        self.left = int(self._kept_before[-1])

    def moved(self, places: np.ndarray) -> np.ndarray:
        """How many tokens are kept before each place. That rises by 1 or 0 a token, so floats are exact."""
        return np.interp(places, self._bounds, self._kept_before).astype(np.int64)

    def kept(self, start: int, stop: int) -> list[list[int]]:
        """The stretches from `start` to `stop` that stay, counted from `start`."""
        stretches = self._bounds.reshape(-1, 2)
        low, high = self._bounds.searchsorted([start, stop], side="right") // 2
        return (stretches[low : high + 1].clip(start, stop) - start).tolist()


def _write_without(shard: Shard, cuts: _Cuts, target: Path, progress: Progress) -> None:
    def beside(path: str) -> Path:
        return target.with_name(os.path.basename(path))

    progress.update(shard.tokens - cuts.left)
    if not cuts.left:
        return
    with writing(target) as file:
        _write_header(shard, cuts.left, file)
        for tokens in _kept(shard, cuts):
            size = file.write(tokens.data)
            if hasattr(os, "posix_fadvise"):  # the disk starts on it now, and not when the file is synced
                os.posix_fadvise(file.fileno(), file.tell() - size, size, os.POSIX_FADV_DONTNEED)
            progress.update(len(tokens))
    masks = [shard.mask] if shard.mask else []
    if shard.format == "datatrove":
        if os.path.exists(loss := shard.path + ".loss"):
            masks.append(Shard(loss, "raw", np.dtype(np.uint8), shard.tokens))
        if os.path.exists(metadata := shard.path + ".metadata"):
            with reading(metadata) as old, writing(beside(metadata)) as file:
                file.write(old.readline().rstrip() + b"\n%d\n%d T" % (cuts.left, cuts.left))
    for mask in masks:
        with writing(beside(mask.path)) as file:
            file.writelines(flags.data for flags in _kept(mask, cuts))
    if shard.index_path:
        _write_index(shard, cuts, beside(shard.index_path))
    if origins := read_origins(shard.path, shard.tokens):
        files, records = origins
        lengths = np.diff(cuts.moved(records["start"]), append=cuts.left)
        stays = lengths > 0
        write_origins(target, files, records["file"][stays], records["row"][stays], lengths[stays])


def _write_header(shard: Shard, tokens: int, file: BinaryIO) -> None:
    with shard.open() as old:
        header = bytearray(old.read(shard.offset))
    if shard.format == "numpy":
        description = {"descr": shard.dtype.str, "fortran_order": False, "shape": (tokens,)}
        np.lib.format.write_array_header_1_0(file, description)
    elif header:
        layout = LLMC_HEADER if shard.format == "llm.c" else LITGPT_HEADER  # each ends with the count
        layout.pack_into(header, 0, *layout.unpack_from(header)[:-1], tokens)
        file.write(header)


def _kept(shard: Shard, cuts: _Cuts) -> Iterator[np.ndarray]:
    """The tokens that stay, a chunk at a time and as they are stored."""
    for start in range(0, shard.tokens, _CHUNK_TOKENS):
        stop = min(start + _CHUNK_TOKENS, shard.tokens)
        tokens = shard.read(start, stop)
        yield np.concatenate([tokens[low:high] for low, high in cuts.kept(start, stop)], dtype=shard.dtype)


def _write_index(shard: Shard, cuts: _Cuts, target: Path) -> None:
    """Its entries are moved up, and those that have no tokens left go."""
    index = load_index(shard)
    index.between(0, shard.tokens)  # refuses one that is damaged
    if index.firsts is not None:
        lengths = np.diff(cuts.moved(index.offsets / index.unit), append=cuts.left).astype(np.int32)
        opens = np.zeros(np.count_nonzero(lengths) + 1, bool)  # a document, for each sequence that stays
        opens[[0, -1]] = opens[np.append(0, (lengths > 0).cumsum())[index.firsts]] = True
        write_index(target, lengths[lengths > 0], shard.dtype, np.flatnonzero(opens))
    elif shard.format == "datatrove":
        ends = cuts.moved(index.offsets)
        with writing(target) as file:
            file.write(ends[np.diff(ends, prepend=0) > 0].astype("<u8").data)
    else:  # OLMo's rows go on with the document's id and origin, which are kept
        moved = dict(zip(index.offsets.tolist(), cuts.moved(index.offsets).tolist(), strict=True))
        text: dict[str, Any] = {"errors": "surrogateescape", "newline": ""}
        with (
            gzip.open(index.path, "rt", encoding="utf-8-sig", **text) as old,
            writing(target) as file,
            gzip.open(file, "wt", 1, "utf-8", **text) as new,
        ):
            rows = ([moved[int(row[0])], moved[int(row[1])], *row[2:]] for row in csv.reader(old) if row)
            csv.writer(new).writerows(row for row in rows if row[0] != row[1])


def _list_removed(places: pd.DataFrame, source: Source, shard: Shard, spans: np.ndarray) -> dict[str, Any]:
    """Columns with a row a document, and the first reason that was given for it."""
    starts, firsts = np.unique(spans[:, 0], return_index=True)
    same = {"kind": "chosen", "source": source.name, "file": shard.path, "detail": ""}
    removed: dict[str, Any] = {key: np.broadcast_to(np.array(same[key], object), len(starts)) for key in same}
    removed["offset"], removed["tokens"] = starts, spans[firsts, 1] - starts
    removed["origin"], removed["row"] = shard.origins(starts)
    for column in {"kind", "detail"}.intersection(places):
        removed[column] = places[column].iloc[firsts].astype(object).fillna("").to_numpy()
    # As objects, the rows share one copy of each path and reason.
    types = {"offset": "int64", "tokens": "int64", "row": "Int64"}
    return {name: pd.Series(removed[name], dtype=types.get(name, object), copy=False) for name in _COLUMNS}


def _describe(
    draft: Path, splits: list[Corpus], targets: dict[str, list[Path]], removed: pd.DataFrame
) -> None:
    """Write down what went, and all that was given or detected, so that the copy opens with no settings."""
    corpus = splits[0]
    meta = {"format": META_FORMAT} | corpus.meta | {"eos_id": corpus.eos_id}
    if corpus.settings["dtype"] is not None:
        meta["dtype"] = token_dtype(corpus.settings["dtype"]).name
    write_text(draft / "tok/meta.json", json.dumps(meta, indent=2) + "\n")
    for source in _sources_of(splits):
        homes = [home for shard in source.shards for home in targets[shard.path]]
        filled = {home.parent for home in homes if home.exists()}
        for folder in filled:
            if not (folder / SOURCE_META).exists():
                write_source_meta(folder, source.delimiter, source.masked)
        for folder in {home.parent for home in homes} - filled:
            if [file.name for file in folder.glob("*")] == [SOURCE_META]:
                shutil.rmtree(folder)
    with writing(draft / REMOVED) as file:
        for first in range(0, len(removed), _LISTED_ROWS):
            file.write(removed[first : first + _LISTED_ROWS].to_json(orient="records", lines=True).encode())
