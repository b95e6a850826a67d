"""Text files as people save them: compressed or not, with any byte-order mark and any line endings."""

import contextlib
import gzip
import io
import json
import sys
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from nbkit.core.errors import DataError
from nbkit.core.files import StrPath, reading, stamp
from nbkit.core.limits import MAX_DOCUMENT_BYTES

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK_SIZE = 1 << 20

_GZIP_MAGIC = b"\x1f\x8b"
_ZSTD_MAGIC = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd starts with a skippable frame


@contextlib.contextmanager
def open_text(path: StrPath) -> Iterator[io.TextIOWrapper]:
    """Every line ends in a newline. What is not valid text comes as surrogates, so its line can be named."""
    with reading(path) as file:
        try:
            plain = _unpacked(file)
            head = plain.read(64)
            plain.seek(0)
            encoding = json.detect_encoding(head)
            is_wide = encoding in ("utf-16", "utf-32")  # named so only where a byte-order mark says it
            if b"\0" in head and not is_wide:
                raise DataError(
                    "binary, or UTF-16 with no byte-order mark. Save the file as UTF-8.", place=path
                )
            with io.TextIOWrapper(plain, encoding, "surrogatepass" if is_wide else "surrogateescape") as text:
                yield text
        except (EOFError, UnicodeDecodeError, gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
            raise DataError(
                f"damaged or cut short ({error}). Copy or download it again.", place=path
            ) from None


def read_blocks(path: StrPath) -> Iterator[str]:
    """A file's text, about a megabyte at a time."""
    line = 1
    with open_text(path) as text:
        while block := text.read(BLOCK_SIZE):
            try:
                block.encode()
            except UnicodeEncodeError as error:
                line += block.count("\n", 0, error.start)
                raise DataError(
                    "these bytes are not UTF-8. Save the file as UTF-8.", place=f"{path}, line {line}"
                ) from None
            yield block
            line += block.count("\n")


def read_text(path: StrPath, limit: int = MAX_DOCUMENT_BYTES) -> str:
    """A whole file, if it is within `limit` both on the disk and unpacked."""
    blocks, size, stored = [], 0, stamp(path).size
    for block in read_blocks(path):
        size += len(block)
        if max(size, stored) > limit:
            raise DataError(f"larger than the limit of {limit >> 20} MiB for this kind of file.", place=path)
        blocks.append(block)
    return "".join(blocks)


def _unpacked(file: BinaryIO) -> Any:
    magic = file.read(4)
    file.seek(0)
    if magic.startswith(_GZIP_MAGIC):
        return gzip.open(file)
    if magic in _ZSTD_MAGIC:
        return zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31})  # for --long=31
    return file
