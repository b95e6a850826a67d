"""Writing rows as JSONL or Parquet, a chunk at a time, whole or not at all."""

import contextlib
import json
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from nbkit.core.errors import DataError, import_extra, some, warn
from nbkit.core.files import writing

Chunks = Iterable[list[dict[str, Any]]]

_ROW_GROUP_BYTES = 32 << 20


def write_records(path: Path, chunks: Chunks) -> None:
    """The format is told by the path's ending."""
    write = {".jsonl": _write_jsonl, ".parquet": _write_parquet}.get(path.suffix.lower())
    if write is None:
        raise ValueError(f"path must end in .jsonl or .parquet, and {str(path)!r} does not")
    if path.is_dir():
        raise DataError("this is a folder. Give the path of a file.", place=path)
    with writing(path) as file:
        write(file, chunks, path)


def _write_jsonl(file: BinaryIO, chunks: Chunks, path: Path) -> None:
    made_text: set[str] = set()

    def as_text(value: Any) -> str:
        made_text.add(type(value).__name__)
        return value.isoformat() if hasattr(value, "isoformat") else str(value)

    encoder = json.JSONEncoder(ensure_ascii=False, default=as_text)
    for rows in chunks:
        lines = "".join(encoder.encode(row) + "\n" for row in rows)
        file.write(lines.encode(errors="backslashreplace"))  # which is JSON's own escape for a lone surrogate
    if made_text:
        warn(f"{path}: JSON has no {some(sorted(made_text))}, so those values are text. Parquet keeps them.")


def _write_parquet(file: BinaryIO, chunks: Chunks, path: Path) -> None:
    """Two passes, because the last row may add a column, or give the first value of one."""
    arrow = import_extra("pyarrow", "parquet", f"Writing {path}")
    parquet = import_extra("pyarrow.parquet", "parquet", f"Writing {path}")
    columns: dict[str, Any] = {}
    with tempfile.TemporaryFile(dir=path.resolve().parent) as spool:
        count = 0
        for rows in chunks:
            for name in dict.fromkeys(key for row in rows for key in row):
                with _as_column(name, path):
                    found = arrow.schema([(name, arrow.array([row.get(name) for row in rows]).type)])
                    known = columns.get(name, found)
                    columns[name] = arrow.unify_schemas([known, found], promote_options="permissive")
            pickle.dump(rows, spool)
            count += 1
        spool.seek(0)
        schema = arrow.unify_schemas(list(columns.values()))
        with _as_column(None, path):
            writer = parquet.ParquetWriter(file, schema)
        with writer:
            tables, size = [], 0
            for number in range(1, count + 1):
                with _as_column(None, path):
                    tables.append(arrow.Table.from_pylist(pickle.load(spool), schema))
                size += tables[-1].nbytes
                if size >= _ROW_GROUP_BYTES or number == count:
                    writer.write_table(arrow.concat_tables(tables))
                    tables, size = [], 0


@contextlib.contextmanager
def _as_column(name: str | None, path: Path) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, OverflowError, NotImplementedError) as error:  # pyarrow's are among these
        field = "a field" if name is None else f"the field {name!r}"
        raise DataError(
            f"Parquet needs one type a column, and cannot hold {field} ({error}). Save as .jsonl.", place=path
        ) from None
