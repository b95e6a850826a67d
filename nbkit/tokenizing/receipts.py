"""tok/.sources/<name>.json: what a source's shards were made from, and so whether they are up to date."""

import json
from pathlib import Path
from typing import Any

from nbkit.core.errors import DataError
from nbkit.core.files import MAX_SETTINGS_BYTES, stamp, write_text
from nbkit.core.order import derive_key
from nbkit.formats.text import read_json
from nbkit.mixture.shards import MASK_ENDING, MASK_FORMAT
from nbkit.tokenizing.inputs import Input
from nbkit.tokenizing.staging import SPLITS

FORMAT = 1


def work_key(given: Input, settings: tuple[object, ...]) -> str:
    """A name that changes whenever the input's files, the way they are read, or the settings do.

    Receipts hold the result, so the text that is hashed must not change by one character.
    """
    stamps = []
    for file in given.files:
        size, mtime_ns, _ = stamp(file)
        stamps.append((str(file.absolute()), size, mtime_ns))
    reader = given.reader
    reading = (
        f"Reader(fields={reader.field_names!r}, separator={reader.separator!r}, "
        f"skips_bad_rows={reader.skips_bad_rows!r})"
    )
    text = f"({FORMAT}, {stamps!r}, {reading}, {settings!r})"
    if reader.finds_answers:
        text += f" with masks of format {MASK_FORMAT}"
    return f"{derive_key(text):016x}"


class Receipt:
    """The receipt of the source that is made from `given`. It need not exist yet."""

    def __init__(self, tok: Path, given: Input) -> None:
        self._tok, self._input = tok, given
        self._path = tok / ".sources" / f"{given.name}.json"
        self._shard_folders = [tok / split / given.name for split in SPLITS]

    def read(self) -> dict[str, Any]:
        if not self._path.exists():
            return {}
        record = read_json(self._path, MAX_SETTINGS_BYTES)
        if not isinstance(record, dict) or record.get("format") != FORMAT:
            raise DataError(
                f"not a receipt of format {FORMAT}. Upgrade nbkit, or delete it.", place=self._path
            )
        return record

    def check_origin(self) -> None:
        """Refuse to replace shards that were made from something else."""
        has_shards = any(folder.exists() for folder in self._shard_folders)
        if has_shards and self.read().get("origin") != self._input.origin:
            raise DataError(
                f"{self._tok} already has a source {self._input.name!r} that was not made from "
                f"{self._input.path}. Choose another name, or delete its folders in train and val."
            )

    def matches(self, key: str) -> bool:
        """Whether the shards are all there, and were made under this `work_key`."""
        record = self.read()
        return record.get("key") == key and record.get("shards") == self._shard_sizes()

    def may_lack_answers(self) -> bool:
        """0.1 wrote no .idx files. It left answers out, or made a document of each turn of a chat."""
        has_index = any(any(folder.glob("*.idx")) for folder in self._shard_folders)
        return not has_index and self._input.has_answers()

    def claim(self) -> None:
        """Say that the source's folders are this input's, whatever state a kill leaves them in."""
        self._write()

    def complete(self, key: str, sizes: dict[str, int], warnings: list[str]) -> None:
        self._write(key=key, shards=self._shard_sizes(), warnings=warnings, sizes=sizes)

    def _write(self, **fields: object) -> None:
        write_text(self._path, json.dumps({"format": FORMAT, "origin": self._input.origin, **fields}))

    def _shard_sizes(self) -> list[int]:
        endings = (".bin", MASK_ENDING) if self._input.reader.finds_answers else (".bin",)
        files = [file for folder in self._shard_folders for file in sorted(folder.glob("*"))]
        return [stamp(file).size for file in files if file.suffix in endings]
