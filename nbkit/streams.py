"""A text file as blocks of UTF-8, whatever its compression, byte-order mark and line endings."""

import codecs
import contextlib
import gzip
import itertools
import zlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from nbkit.errors import DataError, import_extra
from nbkit.files import StrPath, reading
from nbkit.text import encoding_of

BLOCK_BYTES = 1 << 20


class Stream(NamedTuple):
    head: bytes  # the first block, which `blocks` yields too
    blocks: Iterator[bytes]
    offset: int | None  # where the first block lies in the file; None if the file holds it in another form


@contextlib.contextmanager
def open_utf8(path: StrPath) -> Iterator[Stream]:
    """Bytes that are not valid text pass through, so that the reader can name their line."""
    with reading(path) as file:
        magic = file.read(4)
        file.seek(0)
        offset = None
        if magic.startswith(b"\x1f\x8b"):
            blocks = _gunzip(file, path)
        elif magic in (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"):  # pzstd starts with a skippable frame
            blocks = _unzstd(file, path)
        else:
            blocks, offset = iter(lambda: file.read(BLOCK_BYTES), b""), 0
        head = next(blocks, b"")
        if (encoding := encoding_of(head)) != "utf-8-sig":
            blocks, offset = _recode(itertools.chain([head], blocks), encoding, path), None
            head = next(blocks, b"")
        elif head.startswith(codecs.BOM_UTF8):
            head, offset = head[3:], None if offset is None else 3
        if b"\0" in head[:64]:
            raise DataError(f"{path}: binary, or UTF-16 with no byte-order mark. Save the file as UTF-8.")
        if b"\r" in head and b"\n" not in head.rstrip():  # as the old Mac OS ended lines
            blocks, offset = (block.replace(b"\r", b"\n") for block in blocks), None
            head = head.replace(b"\r", b"\n")
        yield Stream(head, itertools.chain([head], blocks), offset)


def _gunzip(file: BinaryIO, path: StrPath) -> Iterator[bytes]:
    try:
        with gzip.open(file) as plain:
            yield from iter(lambda: plain.read(BLOCK_BYTES), b"")
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise _damaged(path, error) from None


def _unzstd(file: BinaryIO, path: StrPath) -> Iterator[bytes]:
    # zstandard's own stream reader ends in silence on a file that was cut short.
    zstandard = import_extra("zstandard", "zstd", f"Reading {path}")
    frame, plain = None, bytearray()
    while packed := file.read(1024):  # which can unpack to 32 MiB
        while packed:
            if frame is None or frame.eof:
                frame = zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj()
            try:
                plain += frame.decompress(packed)
            except zstandard.ZstdError as error:
                raise _damaged(path, error) from None
            packed = frame.unused_data
            while len(plain) >= BLOCK_BYTES:
                yield bytes(plain[:BLOCK_BYTES])
                del plain[:BLOCK_BYTES]
    if frame and not frame.eof:
        raise _damaged(path, "its last frame does not end")
    yield bytes(plain)


def _recode(blocks: Iterator[bytes], encoding: str, path: StrPath) -> Iterator[bytes]:
    try:
        for text in codecs.iterdecode(blocks, encoding, "surrogatepass"):
            yield text.encode(errors="surrogatepass")
    except UnicodeDecodeError as error:
        raise _damaged(path, f"not {encoding.upper()}: {error.reason}") from None


def _damaged(path: StrPath, cause: object) -> DataError:
    return DataError(f"{path}: damaged or cut short ({cause}). Copy or download it again.")
