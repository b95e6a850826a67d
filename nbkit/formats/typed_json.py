"""Rows that were not stored as JSON, as lines of JSON that keep their types.

In that form any row can be read alone, without unpacking its row group or finding where its quotes open.
"""

import base64
import datetime
import decimal
import json
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from nbkit.core.errors import DataError

# Values that JSON lacks travel as {_TAG: [type, text]}.
_TAG = "\0nbkit"
_FAULT = "fault"
_CODECS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    bytes: (lambda value: base64.b64encode(value).decode(), base64.b64decode),
    datetime.datetime: (datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    datetime.date: (str, datetime.date.fromisoformat),
    datetime.time: (str, datetime.time.fromisoformat),
    datetime.timedelta: (lambda t: (t.days, t.seconds, t.microseconds), lambda t: datetime.timedelta(*t)),
    decimal.Decimal: (str, decimal.Decimal),
    uuid.UUID: (str, uuid.UUID),
}


def encode(record: object) -> str:
    try:
        return _ENCODER.encode(record)
    except (TypeError, ValueError, RecursionError) as error:
        return faulty(repr(record)[:200], f"it cannot be kept as JSON ({error}). Convert or remove that.")


def faulty(written: object, problem: str) -> str:
    """A row that raises `problem` when it is decoded, so it is refused or skipped as any bad line is."""
    return _ENCODER.encode({"row": written, _TAG: [_FAULT, problem]})


def _tag(value: Any) -> Any:
    for kind, (write, _) in _CODECS.items():
        if isinstance(value, kind):
            return {_TAG: [kind.__name__, write(value)]}
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and numbers
        return value.tolist()
    raise TypeError(f"a field holds a {type(value).__name__}")


def _untag(mapping: dict[str, Any]) -> Any:
    if _TAG in mapping:
        name, written = mapping[_TAG]
        if name == _FAULT:
            raise DataError(written)
        for kind, (_, read) in _CODECS.items():
            if kind.__name__ == name:
                return read(written)
    return mapping


_ENCODER = json.JSONEncoder(ensure_ascii=False, default=_tag)
DECODER = json.JSONDecoder(object_hook=_untag)
