"""Text files as people save them: compressed or not, with any byte-order mark and any line endings."""

import contextlib
import gzip
import io
import json
import re
import sys
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import yaml

from nbkit.core.errors import DataError
from nbkit.core.files import MAX_DOCUMENT_BYTES, MAX_NESTING, StrPath, reading, stamp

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


# Whole JSON and YAML files, refused where a parser would lose data or overflow its stack.


_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_BRACKETS_AS_STEPS = bytes.maketrans(b"[{]}", np.array([1, 1, -1, -1], np.int8).tobytes())
_NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in b"[{]}")
_TOO_DEEP = f"nested deeper than the limit of {MAX_NESTING} levels. Flatten it."


def check_nesting(text: str, place: object = None) -> None:
    """Refuse JSON that is deep enough to overflow the stack of whatever walks it later."""
    if text.count("[") + text.count("{") <= MAX_NESTING:
        return
    bare = _JSON_STRING.sub("", text).encode(errors="replace")
    steps = np.frombuffer(bare.translate(_BRACKETS_AS_STEPS, _NOT_BRACKETS), np.int8)
    # The depth moves by one, so it passes the limit before eight bits can wrap.
    if np.cumsum(steps, dtype=np.int8).max(initial=0) > MAX_NESTING:
        raise DataError(_TOO_DEEP, place=place)


def unique_keys(pairs: list[tuple[str, Any]], place: object = None) -> dict[str, Any]:
    """A dict of the pairs. Parsers keep the last of two equal keys, which would lose data in silence."""
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise DataError(f"the key {key!r} appears more than once. Keep one.", place=place)
    return mapping


def read_json(path: StrPath, limit: int = MAX_DOCUMENT_BYTES) -> Any:
    text = read_text(path, limit)
    check_nesting(text, path)
    if not text.strip():
        raise DataError("the file is empty. Write or copy it again.", place=path)
    try:
        return json.loads(text, object_pairs_hook=lambda pairs: unique_keys(pairs, path))
    except json.JSONDecodeError as error:
        raise DataError(
            f"not valid JSON ({error.msg}). Mend it, or copy the file again if it was cut short.",
            place=f"{path}, line {error.lineno}, column {error.colno}",
        ) from None
    except DataError:
        raise
    except ValueError as error:  # an integer of thousands of digits
        raise DataError(f"not usable JSON ({error})", place=path) from None


def read_yaml(path: StrPath, limit: int) -> Any:
    """Every scalar stays text, or a source named `no` would become False."""

    class Loader(yaml.BaseLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            pairs = [(self.construct_scalar(key), self.construct_object(value)) for key, value in node.value]
            mapping = unique_keys(pairs, f"{path}, after line {node.start_mark.line}")
            # `<<: *stable` starts from another phase's weights.
            return mapping.pop("<<") | mapping if isinstance(mapping.get("<<"), dict) else mapping

    written = read_text(path, limit)
    # YAML forbids tabs, and takes the no-break spaces of text pasted from a page for letters.
    text = written.replace("\u00a0", " ").expandtabs(4)
    try:
        depth = 0
        for event in yaml.parse(text, Loader):
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
            if depth > MAX_NESTING:
                raise DataError(_TOO_DEEP, place=path)
        return yaml.load(text, Loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        remedy = "Indent with spaces, as a tab counts as four." if "\t" in written else "Mend it."
        raise DataError(
            f"not valid YAML ({getattr(error, 'problem', error)}). {remedy}",
            place=f"{path}, line {mark.line + 1}" if mark else path,
        ) from None
