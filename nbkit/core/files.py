"""Finding files, telling whether they changed, and writing them safely."""

import contextlib
import ctypes
import errno
import hashlib
import os
import re
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

import platformdirs

from nbkit.core.errors import DataError, some, warn

StrPath = str | os.PathLike[str]
P = TypeVar("P", bound=StrPath)

# What a file may ask of a reader. Past a limit, the answer is a DataError, not an exhausted machine.
MAX_RECORD_BYTES = 64 << 20  # a line or record, after decompression: some 16 million tokens
MAX_DOCUMENT_BYTES = 512 << 20  # a file that has to be parsed whole, such as one JSON value
MAX_SETTINGS_BYTES = 16 << 20  # a mixture file, a table or metadata
MAX_NESTING = 100  # lists and objects inside one another

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the notebooks and samples inside the package; a checkout has them beside it.
BUNDLE = _PACKAGE / "bundle" if (_PACKAGE / "bundle").is_dir() else _PACKAGE.parent
SAMPLES = BUNDLE / "data_samples"

_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+]+:[/\\]")  # Path() makes one slash of two, and one letter is a drive
_LFS_POINTER = re.compile(rb"version https://git-lfs\S+\r?\n(.*\n)*oid sha256:")
_LFS_POINTER_BYTES = 1024  # the most that Git LFS allows
_NEVER_DATA = {"__pycache__", "node_modules", "site-packages", "lost+found"}
_HELD_OUT = {"test", "val", "valid", "validation", "dev", "eval", "evaluation", "heldout", "holdout"}
_TRAINING = {"train", "training"}


def local_path(path: StrPath) -> Path:
    """A path as the user gave it, with ~ expanded. An address such as s3://… is refused."""
    text = os.path.expanduser(path)
    scheme = _URL.match(text)
    if scheme and not os.path.isdir(scheme[0]):
        raise DataError(
            "object storage and web addresses are not read or written. "
            "Download or mount the data, and give its local path.",
            place=path,
        )
    return Path(text)


def is_visible(entry: Path) -> bool:
    """Hidden names are drafts, checkpoints and the Finder's `._` files. A link to a folder may loop."""
    is_linked_folder = entry.is_symlink() and entry.is_dir()
    return not entry.name.startswith(".") and entry.name not in _NEVER_DATA and not is_linked_folder


def find_files(pattern: StrPath, keep: Callable[[Path], bool] = is_visible) -> list[Path]:
    """The files of a path, a folder or a glob, each once. `keep` chooses among a folder's entries."""
    return list(dict.fromkeys(file for match in matching(pattern) for file in walk(match, keep)))


def matching(pattern: StrPath) -> list[Path]:
    """The path itself if it exists, brackets and all; else what it matches as a glob, sorted.

    A wildcard stays out of the folders that a walk does, but `*` may match a link, as it cannot loop.
    """
    if pattern == "":  # which Path takes for the current folder
        return []
    path = local_path(pattern)
    if os.path.exists(path):
        return [path]
    # The folders that exist are names, not patterns: "run[2]/*.bin" means that folder.
    root = next((parent for parent in path.parents if os.path.isdir(parent)), Path())
    found, parts = [root], path.relative_to(root).parts
    for number, part in enumerate(parts, 1):
        folders = list(filter(os.path.isdir, found))
        if part == "**":
            is_last = number == len(parts)  # then it means all that is in them, as the folders themselves do
            found = folders if is_last else [below for folder in folders for below in _folders_below(folder)]
        elif re.search(r"[*?[]", part):
            found = [entry for folder in folders for entry in _entries(folder) if _matches(entry.name, part)]
        else:
            found = [folder / part for folder in folders if os.path.lexists(folder / part)]
    return sorted(set(found), key=Path.as_posix)


def walk(path: Path, keep: Callable[[Path], bool] = is_visible) -> Iterator[Path]:
    """The files below a folder, or else the path itself. Entries that `keep` refuses are passed over."""
    if path.is_dir():
        for entry in filter(keep, _entries(path)):
            yield from walk(entry, keep)
    else:
        yield path


def _entries(folder: Path) -> list[Path]:
    """In Linux's order on every system. It is part of the loaders' streams, and so must not change."""
    try:
        return [folder / name for name in sorted(os.listdir(folder))]
    except OSError as error:
        raise DataError(
            f"cannot be listed ({error.strerror}). Check its permissions.", place=folder
        ) from None


def _folders_below(folder: Path) -> Iterator[Path]:
    yield folder
    for entry in _entries(folder):
        if os.path.isdir(entry) and is_visible(entry):
            yield from _folders_below(entry)


def _matches(name: str, wildcard: str) -> bool:
    is_hidden = name.startswith(".") and not wildcard.startswith(".")
    return fnmatchcase(name, wildcard) and not is_hidden and name not in _NEVER_DATA


def is_held_out(name: StrPath) -> bool:
    """Whether a path names a split that is not for training, as val.bin, test/ and web_dev_0.bin do."""
    return _are_held_out(_words(name))


def held_out_among(files: Sequence[P]) -> list[P]:
    """Those of one folder's or glob's files that are named as held out, unless all are: then they were meant.

    A word that every path has, as in dev_train.bin and dev_val.bin, names the data set and no split.
    """
    if len(files) < 2:
        return []
    paths = [os.path.abspath(str(file)) for file in files]
    shared = len(os.path.commonpath(paths))
    words = [_words(path[shared:]) for path in paths]
    common = set.intersection(*words)
    held_out = [file for file, own in zip(files, words, strict=True) if _are_held_out(own - common)]
    return held_out if len(held_out) < len(files) else []


def without_held_out(files: Sequence[P]) -> list[P]:
    """One folder's or glob's files, less the held-out ones. A warning says which those were."""
    held_out = dict.fromkeys(held_out_among(files))
    if held_out:
        warn(f"Left out, as named for evaluation: {some(held_out)}. To read such a file, give its own path.")
    return [file for file in files if file not in held_out]


def _words(name: StrPath) -> set[str]:
    words = re.findall(r"h[eo]ld[-_ ]out|[a-z]+", os.fspath(name).lower())
    return {re.sub(r"[-_ ]|set$", "", word) for word in words}  # held_out is heldout, and testset is test


def _are_held_out(words: set[str]) -> bool:
    return bool(words & _HELD_OUT) and not words & _TRAINING


class Stamp(NamedTuple):
    """Differs once a file has changed. ctime notices an edit whose mtime was put back, as by `cp -p`."""

    size: int
    mtime_ns: int
    ctime_ns: int


def stamp(path: StrPath | int) -> Stamp:
    """All zeros for a file that is gone or a link that is broken. Reading it will say what is wrong."""
    try:
        stat = os.stat(path)
    except OSError:
        return Stamp(0, 0, 0)
    return Stamp(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


@contextlib.contextmanager
def reading(path: StrPath) -> Iterator[BinaryIO]:
    """Open a user's file. What the system has against it becomes a DataError."""
    local = local_path(path)
    try:
        if local.exists() and not local.is_file():  # opening a pipe would wait for ever
            raise DataError("this is not a regular file. Give the path of a file.", place=path)
        with open(local, "rb") as file:
            is_small = os.fstat(file.fileno()).st_size < _LFS_POINTER_BYTES
            if is_small and _LFS_POINTER.match(file.peek()):
                raise DataError(
                    "this is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.",
                    place=path,
                )
            yield file
    except OSError as error:
        raise DataError(f"cannot be read ({error.strerror or error}). Check the path.", place=path) from error


@contextlib.contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Where to draft a file or a folder that takes the place of `path` once the block has ended well.

    An error, a full disk or a kill leaves what was there. The system's error names `path`, not the draft.
    """
    target = local_path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield draft
        if draft.is_dir():
            replace_folder(draft, target)
        else:
            if target.exists():
                shutil.copymode(target, draft)
            os.replace(draft, target)
    except OSError as error:
        if error.filename is not None and not str(error.filename).startswith(str(draft)):
            raise  # it is about another file
        raise OSError(error.errno or errno.EIO, error.strerror or str(error), str(target)) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def writing(path: StrPath) -> Iterator[BinaryIO]:
    """Write a file whole or not at all."""
    with replacing(path) as draft, open(draft, "xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_text(path: StrPath, text: str) -> None:
    with writing(path) as file:
        file.write(text.encode())


def replace_folder(new: Path, home: Path) -> None:
    """Move `new` to `home`, and delete the folder that was there."""
    old = new.with_suffix(".old")
    if not home.exists():
        new.rename(home)
    elif not _exchange(new, home):
        try:
            home.rename(old)
            new.rename(home)
        finally:
            if not home.exists():
                old.rename(home)
    for leftover in (new, old):
        shutil.rmtree(leftover, ignore_errors=True)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step that no kill can split. False where the system or the disk cannot."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    here, swap = -100, 2  # AT_FDCWD and RENAME_EXCHANGE, which `os` does not offer
    return rename is not None and rename(here, bytes(first), here, bytes(second), swap) == 0


def cache_path(kind: str, files: Sequence[StrPath], *settings: object) -> Path:
    """A name in the user's cache that changes whenever the files or the settings do."""
    root = os.environ.get("NBKIT_CACHE") or platformdirs.user_cache_dir("nbkit")
    stamps = [(os.path.realpath(path), *stamp(path)) for path in files]
    return Path(root).expanduser() / kind / hashlib.sha256(repr((stamps, settings)).encode()).hexdigest()[:32]


def content_digest(files: Sequence[StrPath], blocks: int = 64) -> str:
    """Identify files by their sizes and about `blocks` evenly spread 16 KiB pieces, never by name.

    Saved loader states hold the result, so the recipe must not change.
    """
    digest, piece = hashlib.sha256(), 16 << 10
    count = max(2, blocks // max(len(files), 1))
    for path in files:
        with reading(path) as file:
            size = os.fstat(file.fileno()).st_size
            digest.update(size.to_bytes(8, "little"))
            if size <= count * piece:
                digest.update(file.read())
                continue
            for index in range(count):
                file.seek((size - piece) * index // (count - 1))
                digest.update(file.read(piece))
    return digest.hexdigest()[:16]
