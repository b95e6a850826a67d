"""Finding files, telling whether they changed, and writing them safely."""

import contextlib
import ctypes
import glob
import hashlib
import os
import shutil
import sys
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from nbkit.errors import DataError

StrPath = str | os.PathLike[str]

_PACKAGE = Path(__file__).resolve().parent
# A wheel carries the notebooks and samples inside the package; a checkout has them beside it.
BUNDLE = _PACKAGE / "bundle" if (_PACKAGE / "bundle").is_dir() else _PACKAGE.parent
SAMPLES = BUNDLE / "data_samples"


def matching(pattern: StrPath) -> list[Path]:
    """The path itself if it exists, brackets and all; else what it matches as a glob, sorted."""
    text = os.path.expanduser(pattern)
    if os.path.exists(text):
        return [Path(text)]
    path = Path(text)
    # The folders that exist are names, not patterns: "run[2]/*.bin" means that folder.
    root = next((parent for parent in path.parents if os.path.isdir(parent)), Path())
    found = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)
    return [root / name for name in sorted(found)]


@contextlib.contextmanager
def reading(path: StrPath) -> Iterator[BinaryIO]:
    """Open a user's file. What the system has against it becomes a DataError."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # opening a pipe would wait for ever
            raise DataError(f"{path}: this is not a regular file. Give the path of a file.")
        with open(path, "rb") as file:
            yield file
    except OSError as error:
        raise DataError(f"{path}: cannot be read ({error.strerror or error}). Check the path.") from error


@contextlib.contextmanager
def writing(path: StrPath) -> Iterator[BinaryIO]:
    """Write a file whole or not at all: an error, a full disk or a kill leaves the old one."""
    target = Path(path).expanduser().resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with open(draft, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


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
    root = os.environ.get("NBKIT_CACHE")
    root = root or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "nbkit")
    stamps = []
    for path in files:
        stat = os.stat(path)
        # ctime notices an edit whose mtime was put back, as `cp -p` and rsync do.
        stamps.append((os.path.realpath(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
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
