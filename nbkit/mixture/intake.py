"""One source on its way in: its files, its parts, and a receipt that says what its shards came from."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from nbkit.errors import DataError, warn
from nbkit.fields import Chat
from nbkit.files import StrPath, replace_folder, write_text
from nbkit.limits import MAX_SETTINGS_BYTES
from nbkit.mixture.inputs import Notes, Reader, list_files
from nbkit.mixture.parts import SPLITS, read_part, write_shards
from nbkit.order import derive_key
from nbkit.progress import Progress
from nbkit.records import BadRow
from nbkit.template import Template
from nbkit.text import read_json

FORMAT = 1
_GROUP_BYTES = 32 << 20  # the most work that an interruption loses, unless one file is larger
_FEW_TOKENS = 1000  # too few to miss in train
_SPECIAL = "Documents that spell out a special token, which becomes the real one"


class Intake:
    def __init__(self, name: str, path: StrPath, tok: Path, reader: Reader) -> None:
        if not re.fullmatch(r'[^./\\*?:"<>|\0][^/\\*?:"<>|\0]*', name):
            raise ValueError(f"{name!r} cannot name a source's folder. Use letters, digits and _.")
        self.name, self._tok, self._reader, self._notes = name, tok, reader, Notes()
        self.files = list_files(path, tok, self._notes)
        self._origin = os.path.abspath(os.path.expanduser(path))
        self._receipt, self._work = tok / ".sources" / f"{name}.json", tok / ".work" / name
        there = any((tok / split / name).exists() for split in SPLITS)
        if there and self._read_receipt().get("origin") != self._origin:
            raise DataError(
                f"{tok} already has a source {name!r} that was not made from {path}. "
                "Choose another name, or delete its folders in train and val."
            )

    def identify(self, *settings: object) -> None:
        """Name the work after the files and the settings, so that a stale part is never used."""
        stamps = [(str(file.absolute()), *stamp(file)) for file in self.files]
        self._key = f"{derive_key(repr((FORMAT, stamps, self._reader, settings))):016x}"
        sizes = np.array([size for _, size, _ in stamps])
        groups = (sizes.cumsum() - sizes) // min(_GROUP_BYTES, 1 + sizes.sum() // 64)
        self.parts: dict[Path, list[Path]] = {}
        for file, group in zip(self.files, groups, strict=True):
            self.parts.setdefault(self._work / f"{self._key}-{group}.part", []).append(file)

    def is_built(self) -> bool:
        receipt = self._read_receipt()
        return receipt.get("key") == self._key and receipt.get("shards") == self._shards()

    def documents(self, file: Path, notes: Notes) -> Iterator[tuple[str, str | Chat]]:
        return self._reader.documents(file, len(self.files) == 1, notes)

    def texts(self, part: Path, template: Template, notes: Notes, progress: Progress) -> Iterator[str]:
        markers = template.tokenizer.markers()
        for file in self.parts[part]:
            end = progress.n + stamp(file)[0]
            for place, content in self.documents(file, notes):
                try:
                    text = template.render(content) if isinstance(content, Chat) else content
                except BadRow as fault:
                    self._reader.reject(fault, place, notes)
                    continue
                if text is content and (found := markers.search(text)):
                    notes.add(_SPECIAL, f"{place}: {found[0]}")
                progress.update(min(len(text), end - progress.n))  # a packed file has more text than bytes
                yield text
            progress.update(end - progress.n)

    def publish(self, dtype: np.dtype, val_fraction: float) -> None:
        if missing := [part for part in self.parts if not part.exists()]:
            raise DataError(
                f"{missing[0]} is missing. All ranks must share the folder and see the same files."
            )
        documents = 0
        for part in self.parts:
            table, found = read_part(part)
            documents += len(table)
            for message, (count, first) in found.items():
                self._notes.add(message, first, count)
        if not documents:
            raise DataError(f"{self.name}: {self._origin} holds no text. {' '.join(self._notes.lines())}")
        sizes = write_shards(list(self.parts), self._work / "new", dtype, val_fraction)
        warnings, share = self._notes.lines(), sizes["val"] / sum(sizes.values())
        if val_fraction and not sizes["val"]:
            warnings.append(
                "There is only one distinct document, so val is empty. Split it with a separator."
            )
        elif sizes["val"] > _FEW_TOKENS and share > 2 * val_fraction + 0.1:
            warnings.append(
                f"Val got {share:.0%} of the tokens, as the {documents:,} documents are few or uneven. "
                "Split them with a separator."
            )
        receipt = {"format": FORMAT, "origin": self._origin}
        write_text(self._receipt, json.dumps(receipt))  # the folders are ours, whatever state a kill leaves
        for split in SPLITS:
            new, home = self._work / "new" / split, self._tok / split / self.name
            home.parent.mkdir(exist_ok=True)
            if new.exists():
                replace_folder(new, home)
            elif home.exists():  # the split is now empty, so its shards go with the work
                home.rename(new)
        receipt |= {"key": self._key, "shards": self._shards(), "warnings": warnings}
        write_text(self._receipt, json.dumps(receipt | {"sizes": {"documents": documents, **sizes}}))

    def finish(self, leads: bool) -> dict[str, int]:
        receipt = self._read_receipt()
        if leads:
            shutil.rmtree(self._work, ignore_errors=True)
            with contextlib.suppress(OSError):  # it may hold another source's work
                self._work.parent.rmdir()
            for line in receipt["warnings"]:
                warn(f"{self.name}: {line}")
        return receipt["sizes"]

    def _shards(self) -> list[int]:
        return [
            stamp(shard)[0]
            for split in SPLITS
            for shard in sorted((self._tok / split / self.name).glob("*.bin"))
        ]

    def _read_receipt(self) -> dict[str, Any]:
        receipt = (
            read_json(self._receipt, MAX_SETTINGS_BYTES) if self._receipt.exists() else {"format": FORMAT}
        )
        if not isinstance(receipt, dict) or receipt.get("format") != FORMAT:
            raise DataError(
                f"{self._receipt}: not a receipt of format {FORMAT}. Upgrade nbkit, or delete it."
            )
        return receipt


def stamp(file: Path) -> tuple[int, int]:
    try:
        stat = file.stat()
    except OSError:  # a broken link, which reading will report
        return 0, 0
    return stat.st_size, stat.st_mtime_ns
