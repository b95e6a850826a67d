"""Text, JSON and YAML files, as editors on any system save them."""

import codecs
import json
import re
from collections import Counter
from typing import Any

import numpy as np
import yaml

from nbkit.errors import DataError
from nbkit.files import StrPath, reading
from nbkit.limits import MAX_DOCUMENT_BYTES, MAX_NESTING

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


def encoding_of(head: bytes) -> str:
    """The codec for a file that starts with these bytes. It drops any byte-order mark."""
    return next((name for mark, name in _MARKS.items() if head.startswith(mark)), "utf-8-sig")


def read_text(path: StrPath, limit: int = MAX_DOCUMENT_BYTES) -> str:
    """A whole file, with every line ending as a newline."""
    with reading(path) as file:
        if file.seek(0, 2) > limit:
            raise DataError(f"{path}: larger than the limit of {limit >> 20} MiB for this kind of file.")
        file.seek(0)
        raw = file.read()
    try:
        text = raw.decode(encoding_of(raw))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(
            f"{path}, line {line}: these bytes are not {error.encoding.upper()}. Save the file as UTF-8."
        ) from None
    if "\0" in text[:64]:
        raise DataError(f"{path}: binary, or UTF-16 with no byte-order mark. Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def check_nesting(text: str, where: object) -> None:
    """Refuse JSON that is deep enough to overflow the stack of whatever walks it later."""
    if text.count("[") + text.count("{") <= MAX_NESTING:
        return
    bare = _JSON_STRING.sub("", text).encode(errors="replace")
    brackets = np.frombuffer(bare.translate(None, bytes(set(range(256)) - set(b"[]{}"))), np.uint8)
    steps = (brackets & 2).view(np.int8) - 1  # bit 1 is set in [ and {, and clear in ] and }
    # The depth moves by one, so it passes the limit before eight bits can wrap.
    if np.cumsum(steps, dtype=np.int8).max(initial=0) > MAX_NESTING:
        raise DataError(f"{where}: nested deeper than the limit of {MAX_NESTING} levels. Flatten it.")


def unique_keys(pairs: list[tuple[str, Any]], where: object) -> dict[str, Any]:
    """A dict of the pairs. Parsers keep the last of two equal keys, which would lose data in silence."""
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise DataError(f"{where}: the key {key!r} appears more than once. Keep one.")
    return mapping


def read_json(path: StrPath, limit: int = MAX_DOCUMENT_BYTES) -> Any:
    text = read_text(path, limit)
    check_nesting(text, path)
    if not text.strip():
        raise DataError(f"{path}: the file is empty. Write or copy it again.")
    try:
        return json.loads(text, object_pairs_hook=lambda pairs: unique_keys(pairs, path))
    except json.JSONDecodeError as error:
        raise DataError(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}). "
            "Mend it, or copy the file again if it was cut short."
        ) from None
    except DataError:
        raise
    except ValueError as error:  # an integer of thousands of digits
        raise DataError(f"{path}: not usable JSON ({error})") from None


def read_yaml(path: StrPath, limit: int) -> Any:
    """Every scalar stays text, or a source named `no` would become False."""

    class Loader(yaml.BaseLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            pairs = [(self.construct_scalar(key), self.construct_object(value)) for key, value in node.value]
            mapping = unique_keys(pairs, f"{path}, after line {node.start_mark.line}")
            # `<<: *stable` starts from another phase's weights.
            return mapping.pop("<<") | mapping if isinstance(mapping.get("<<"), dict) else mapping

    # YAML forbids tabs, and takes the no-break spaces of text pasted from a page for letters.
    text = read_text(path, limit).replace("\u00a0", " ").expandtabs(4)
    try:
        depth = 0
        for event in yaml.parse(text, Loader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_NESTING:
                raise DataError(f"{path}: nested deeper than the limit of {MAX_NESTING} levels. Flatten it.")
        return yaml.load(text, Loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        raise DataError(f"{path}{line}: not valid YAML ({getattr(error, 'problem', error)}).") from None
