"""Whole JSON and YAML files, refused where a parser would lose data or overflow its stack."""

import json
import re
from collections import Counter
from typing import Any

import numpy as np
import yaml

from nbkit.core.errors import DataError
from nbkit.core.files import StrPath
from nbkit.core.limits import MAX_DOCUMENT_BYTES, MAX_NESTING
from nbkit.formats.text import read_text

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
