"""Parquet rows as lines of JSON, which can be read in any order without unpacking a row group for each."""

import base64
import datetime
import decimal
import json
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from nbkit.errors import DataError, import_extra
from nbkit.files import StrPath, reading
from nbkit.limits import MAX_RECORD_BYTES

# Values that JSON lacks travel as {_TAG: [type, text]}.
_TAG = "\0nbkit"
_CODECS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    bytes: (lambda value: base64.b64encode(value).decode(), base64.b64decode),
    datetime.datetime: (datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    datetime.date: (str, datetime.date.fromisoformat),
    datetime.time: (str, datetime.time.fromisoformat),
    datetime.timedelta: (lambda t: (t.days, t.seconds, t.microseconds), lambda t: datetime.timedelta(*t)),
    decimal.Decimal: (str, decimal.Decimal),
    uuid.UUID: (str, uuid.UUID),
}


def rows(path: StrPath) -> Iterator[bytes]:
    parquet = import_extra("pyarrow.parquet", "parquet", f"Reading {path}")
    write = json.JSONEncoder(ensure_ascii=False, default=_tag).encode
    with reading(path) as file:
        try:
            table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            for number in range(table.num_row_groups):
                group = table.metadata.row_group(number)
                values = sum(group.column(column).num_values for column in range(group.num_columns))
                size = max(1, group.total_byte_size + 8 * values)
                if size > MAX_RECORD_BYTES * max(1, group.num_rows):
                    raise DataError(
                        f"{path}, row group {number + 1}: its rows unpack to more than the limit of "
                        f"{MAX_RECORD_BYTES >> 20} MiB each. Split them."
                    )
                # Values are stored once and repeated, so each row may be as large as its whole group.
                count = min(max(8 * MAX_RECORD_BYTES // size, 8), 1024)
                for batch in table.iter_batches(count, [number], use_threads=False):
                    yield from (write(record).encode() for record in batch.to_pylist())
        except DataError:
            raise
        except Exception as error:  # pyarrow raises many kinds, and so do Python's types for its values
            raise DataError(f"{path}: not readable as Parquet ({error}). Write or copy it again.") from None


def _tag(value: Any) -> dict[str, Any]:
    for kind, (write, _) in _CODECS.items():
        if isinstance(value, kind):
            return {_TAG: [kind.__name__, write(value)]}
    raise TypeError(f"a column holds {type(value).__name__}")


def _untag(mapping: dict[str, Any]) -> Any:
    for kind, (_, read) in _CODECS.items() if _TAG in mapping else ():
        if kind.__name__ == mapping[_TAG][0]:
            return read(mapping[_TAG][1])
    return mapping


DECODER = json.JSONDecoder(object_hook=_untag)
