"""The rows of Parquet and Arrow files as dicts, a few at a time."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

from nbkit.core.errors import DataError, import_extra
from nbkit.core.files import MAX_RECORD_BYTES, StrPath, reading

_MOST_ROWS = 1024  # that are Python objects at one time
_MOST_PACKING = 1000  # real text packs some four times


def read_parquet(path: StrPath) -> Iterator[dict[str, Any]]:
    parquet = import_extra("pyarrow.parquet", "parquet", f"Reading {path}")
    with reading(path) as file, _read_as("Parquet", path):
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        for number in range(table.num_row_groups):
            group = table.metadata.row_group(number)
            columns = [group.column(column) for column in range(group.num_columns)]
            packed = sum(column.total_compressed_size for column in columns)
            in_lists = sum(column.num_values - group.num_rows for column in columns)
            size = 1 + group.total_byte_size + 8 * in_lists
            # No row's size is recorded, so one huge row among small ones shows only in how well they pack.
            most = min(MAX_RECORD_BYTES * group.num_rows, _MOST_PACKING * packed)
            if size > max(most, MAX_RECORD_BYTES):
                raise DataError(
                    f"{packed:,} bytes unpack to {size >> 20:,} MiB, so a row may be past the limit of "
                    f"{MAX_RECORD_BYTES >> 20} MiB. Split long rows, or write smaller row groups.",
                    place=f"{path}, row group {number + 1}",
                )
            # Values are stored once and repeated, so each row may be as large as its whole group.
            count = min(max(8 * MAX_RECORD_BYTES // size, 8), _MOST_ROWS)
            for batch in table.iter_batches(count, [number], use_threads=False):
                yield from _rows(batch)


def read_arrow(path: StrPath) -> Iterator[dict[str, Any]]:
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


def _rows(batch: Any) -> Iterator[dict[str, Any]]:
    json_columns = [column for column in batch.schema if "arrow.json" in f"{column.type} {column.metadata}"]
    for record in batch.to_pylist():
        yield record | {column.name: _decoded(record[column.name], column) for column in json_columns}


def _decoded(value: Any, column: Any) -> Any:
    """The value, with the text of each JSON-typed part read."""
    if isinstance(value, str):  # a pyarrow that does not know the type leaves its name in the metadata
        return json.loads(value) if "arrow.json" in f"{column.type} {column.metadata}" else value
    children = [column.type.field(number) for number in range(column.type.num_fields)]
    if isinstance(value, dict) and children:
        return {child.name: _decoded(value[child.name], child) for child in children}
    if isinstance(value, tuple):  # a map's key and value
        return list(map(_decoded, value, children))
    return [_decoded(item, children[0]) for item in value] if isinstance(value, list) and children else value
