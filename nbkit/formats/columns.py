"""The rows of Parquet and Arrow files as dicts, a few at a time. In a bad row's place comes its error."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

from nbkit.core.errors import DataError, import_extra
from nbkit.core.files import MAX_RECORD_BYTES, StrPath, reading

_MOST_ROWS = 1024  # that are Python objects at one time
_MOST_PACKING = 1000  # real text packs some four times


def read_parquet(path: StrPath) -> Iterator[dict[str, Any] | DataError]:
    parquet = import_extra("pyarrow.parquet", "parquet", f"Reading {path}")
    with reading(path) as file, _read_as("Parquet", path):
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        for number in range(table.num_row_groups):
            group = table.metadata.row_group(number)
            columns = [group.column(column) for column in range(group.num_columns)]
            packed = sum(column.total_compressed_size for column in columns)
            size = (
                1 + group.total_byte_size + 8 * sum(column.num_values - group.num_rows for column in columns)
            )
            # No row's size is recorded, so one huge row among small ones shows only in how well they pack.
            if size > MAX_RECORD_BYTES and size > min(
                MAX_RECORD_BYTES * group.num_rows, _MOST_PACKING * packed
            ):
                raise DataError(
                    f"{packed:,} bytes unpack to {size >> 20:,} MiB, so a row may be past the limit of "
                    f"{MAX_RECORD_BYTES >> 20} MiB. Split long rows, or write smaller row groups.",
                    place=f"{path}, row group {number + 1}",
                )
            # Values are stored once and repeated, so each row may be as large as its whole group.
            count = min(max(8 * MAX_RECORD_BYTES // size, 8), _MOST_ROWS)
            for batch in table.iter_batches(count, [number], use_threads=False):
                yield from _rows(batch)


def read_arrow(path: StrPath) -> Iterator[dict[str, Any] | DataError]:
    """Of a stream, as `datasets` writes, or of a file, which Feather is too."""
    arrow = import_extra("pyarrow", "parquet", f"Reading {path}")
    # Mapped, because one batch may be the whole file.
    with _read_as("Arrow", path), arrow.memory_map(os.fspath(path)) as source:
        if source.read_at(6, 0) == b"ARROW1":
            file = arrow.ipc.open_file(source)
            batches = map(file.get_batch, range(file.num_record_batches))
        else:
            batches = arrow.ipc.open_stream(source)
        for batch in batches:
            batch.validate(full=True)  # pyarrow trusts a file's offsets, and a damaged one would crash it
            fitting = MAX_RECORD_BYTES * len(batch) // max(1, batch.nbytes)
            count = min(max(fitting, 1), _MOST_ROWS)
            for start in range(0, len(batch), count):
                yield from _rows(batch.slice(start, count))


@contextlib.contextmanager
def _read_as(kind: str, path: StrPath) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except Exception as error:  # pyarrow raises many kinds, and so do Python's types for its values
        raise DataError(f"not readable as {kind} ({error}). Write or copy it again.", place=path) from None


def _rows(batch: Any) -> Iterator[dict[str, Any] | DataError]:
    json_columns = [column for column in batch.schema if _holds_json(column)]
    for record in batch.to_pylist():
        try:
            values = {column.name: _decoded(record[column.name], column) for column in json_columns}
        except (ValueError, RecursionError) as error:
            yield DataError(f"a JSON-typed column is not valid JSON ({error}). Mend it.")
        else:
            yield record | values


def _is_json(column: Any) -> bool:
    # A pyarrow that does not know the type leaves its name in the metadata.
    in_metadata = (column.metadata or {}).get(b"ARROW:extension:name", b"").decode()
    return getattr(column.type, "extension_name", in_metadata) == "arrow.json"


def _children(column: Any) -> list[Any]:
    """A struct's fields, or the one field of a list's items."""
    return [column.type.field(number) for number in range(column.type.num_fields)]


def _holds_json(column: Any) -> bool:
    return _is_json(column) or any(map(_holds_json, _children(column)))


def _decoded(value: Any, column: Any) -> Any:
    """The value, with the text of each JSON-typed part read."""
    if isinstance(value, str) and _is_json(column):
        return json.loads(value)
    children = _children(column)
    if isinstance(value, dict) and children:
        return {child.name: _decoded(value[child.name], child) for child in children}
    if isinstance(value, tuple):  # a map's key and value
        return [_decoded(part, child) for part, child in zip(value, children, strict=True)]
    if isinstance(value, list) and children:
        return [_decoded(item, children[0]) for item in value]
    return value
