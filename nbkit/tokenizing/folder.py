"""The tok/ folder that `tokenize` adds to: its lock, its one tokenizer, and a receipt for each source."""

import contextlib
import json
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from nbkit.core.errors import DataError, some
from nbkit.core.files import replace_folder, stamp, write_text
from nbkit.core.order import derive_key
from nbkit.formats.engine import may_be_fast
from nbkit.formats.template import Template
from nbkit.formats.text import read_json
from nbkit.formats.tokenizer import Tokenizer
from nbkit.mixture.sidecars import MASK_ENDING, META_FORMAT, SOURCE_META, read_meta, unfinished_mark
from nbkit.tokenizing.inputs import Input
from nbkit.tokenizing.parts import SPLITS

RECEIPT_FORMAT = 2
_TRAINED = "trained here, with vocab_size={}"


def locked(tok: Path) -> filelock.AcquireReturnProxy:
    """Wait until no one else writes to the folder. The system lets go of a killed process's lock."""
    tok.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(tok / ".lock")
    try:
        return lock.acquire(timeout=1)
    except filelock.Timeout:
        print(f"Waiting for another process that is writing to {tok}.", file=sys.stderr, flush=True)
    return lock.acquire(poll_interval=0.5)


def start_folder(tok: Path, given: Tokenizer | None, vocab_size: int, train: Callable[[], Tokenizer]) -> bool:
    """Save the tokenizer and meta.json, unless the folder has them. Returns whether it is new."""
    if (tok / "meta.json").exists():
        return False
    if any(path.is_file() for split in SPLITS for path in tok.glob(f"{split}/*/*")):
        raise DataError("shards but no meta.json: their tokenizer is unknown. Use a new folder.", place=tok)
    tokenizer = given or train()
    if tokenizer.eos_id is None:
        raise DataError(f"{tokenizer.name} has no EOS token to end documents with. Set its eos_token.")
    tokenizer.save(tok / "tokenizer")
    meta = {
        "format": META_FORMAT,
        "eos_id": tokenizer.eos_id,
        "dtype": "uint16" if tokenizer.vocab_size <= 1 << 16 else "uint32",
        "delimiter": "after",
        "vocab_size": tokenizer.vocab_size,
        "tokenizer": "tokenizer",
        "tokenizer_name": given.name if given else _TRAINED.format(vocab_size),
    }
    if before := tokenizer.frame[0]:
        meta["bos_id"] = before[0]
    write_text(tok / "meta.json", json.dumps(meta, indent=2) + "\n")
    return True


def open_folder(
    tok: Path, given: Tokenizer | None, vocab_size: int | None, is_new: bool
) -> tuple[Tokenizer, int | None, np.dtype]:
    """The tokenizer, the BOS (if documents have one) and the token width, which all its sources share."""
    meta = read_meta(tok / "meta.json")
    if "tokenizer" not in meta or "dtype" not in meta or meta.get("delimiter", "after") != "after":
        raise DataError("not made by nbkit tokenize, so nothing can be added. Use a new folder.", place=tok)
    beside = tok / meta["tokenizer"]
    own = given if given and is_new else Tokenizer(beside if beside.exists() else meta["tokenizer"])
    name = meta.get("tokenizer_name", meta["tokenizer"])
    tokenizer = given or own
    same = tokenizer.eos_id == meta.get("eos_id") and (
        tokenizer is own or tokenizer.fingerprint == own.fingerprint
    )
    if not same or (vocab_size and name != _TRAINED.format(vocab_size)):
        raise DataError(
            f"{tok} was made with another tokenizer ({name}), and ids from two cannot be mixed. "
            "Leave out tokenizer= and vocab_size=, to use that one, or use a new folder."
        )
    return tokenizer, meta.get("bos_id"), np.dtype(meta["dtype"]).newbyteorder("<")


def read_receipt(tok: Path, name: str) -> dict[str, Any]:
    path = tok / ".sources" / f"{name}.json"
    receipt = read_json(path) if path.exists() else {"format": RECEIPT_FORMAT}
    if not isinstance(receipt, dict) or receipt.get("format") not in (1, RECEIPT_FORMAT):
        raise DataError(
            f"not a receipt of format 1 or {RECEIPT_FORMAT}. Upgrade nbkit, or delete it.", place=path
        )
    return receipt


class Shelf:
    """A source's place in the folder: its shards, its work in progress, and its receipt.

    The receipt lists the settings and every file that was read and written, and so tells whether the shards
    are up to date.
    """

    def __init__(self, tok: Path, source: Input, template: Template) -> None:
        self._tok, self._source, self._template = tok, source, template
        self._homes = [tok / split / source.name for split in SPLITS]
        self._mark = unfinished_mark(tok, source.name)
        # A file that could not be read may become readable with no change to its size or its time.
        self._read = {
            os.path.abspath(file): list(stamp(file)[:2]) if os.access(file, os.R_OK) else None
            for file in source.files
        }
        self._settings = vars(source.options) | {
            "val_fraction": float(source.options.val_fraction),
            "chat_template": template.source,
            "tokenizer": template.tokenizer.fingerprint,
        }
        # Named after what goes into it, so that work on other files, settings or engines is never used.
        key = derive_key(json.dumps([RECEIPT_FORMAT, self._read, self._settings, may_be_fast()]))
        self.work = tok / ".work" / source.name / f"{key:016x}"

    def to_do(self) -> str | None:
        """None if the shards are up to date. Else why they must be made again, or "" if there are none."""
        receipt = read_receipt(self._tok, self._source.name)
        if not any(home.exists() for home in self._homes):
            return ""
        origins = [receipt["origin"]] if "origin" in receipt else receipt.get("origins", [])
        if set(origins).isdisjoint(self._source.origins):
            raise DataError(
                f"{self._tok} already has a source {self._source.name!r} that was not made from "
                f"{some(self._source.origins)}. Choose another name, or delete its folders in train and val."
            )
        if self._mark.exists() or "sizes" not in receipt:
            return "the last run was interrupted"
        if receipt["format"] == 1:
            return self._change_since_format_1(receipt)
        # A file that the user has put beside the shards does no harm.
        written = {name: size for name, size in self._written().items() if name in receipt["written"]}
        for key, now, words in (
            ("settings", self._settings, "its settings"),
            ("read", self._read, "the files that it is made from"),
            ("written", written, "its own files"),
        ):
            then = receipt[key]
            if changed := [name for name in then | now if then.get(name, ()) != now.get(name, ())]:
                return f"{words} have changed: {some(changed, 3)}"
        return None

    def publish(self, new: Path, results: dict[str, Any]) -> None:
        """Move `new`/train and `new`/val into place. Until both are, a mark has readers refuse the source."""
        self._write_receipt()
        write_text(self._mark, "")
        for home in self._homes:
            made = new / home.parent.name
            home.parent.mkdir(exist_ok=True)
            if made.exists():
                replace_folder(made, home)
            elif home.exists():  # the split is empty now, so its old shards go with the work
                home.rename(made)
        self._write_receipt(settings=self._settings, read=self._read, written=self._written(), **results)
        self._mark.unlink()

    def clear_work(self, keep_current: bool = False) -> None:
        for folder in self.work.parent.glob("*"):
            if not (keep_current and folder == self.work):
                shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(OSError):  # they may hold other work
            self.work.parent.rmdir()
            self.work.parent.parent.rmdir()

    def _write_receipt(self, **fields: Any) -> None:
        receipt = {"format": RECEIPT_FORMAT, "origins": self._source.origins, **fields}
        write_text(self._tok / ".sources" / f"{self._source.name}.json", json.dumps(receipt))

    def _written(self) -> dict[str, int]:
        files = [file for home in self._homes for file in sorted(home.glob("*"))]
        return {file.relative_to(self._tok).as_posix(): stamp(file).size for file in files}

    def _change_since_format_1(self, receipt: dict[str, Any]) -> str | None:
        """Such a receipt has a hash of this very text, and the sizes of the shards and masks."""
        options, template = self._source.options, self._template
        stamps = [(str(file.absolute()), *stamp(file)[:2]) for file in self._source.files]
        fields = tuple(options.field) if isinstance(options.field, list) else (options.field,)
        skips = options.on_bad_line == "skip"
        reader = f"Reader(fields={fields!r}, separator={options.separator!r}, skips_bad_rows={skips})"
        settings = (template.tokenizer.fingerprint, template.source, options.val_fraction)
        text = f"(1, {stamps!r}, {reader}, {settings!r})"
        if options.masked:
            text += " with masks of format 1"
        if receipt.get("key") != f"{derive_key(text):016x}" or options.special_tokens == "text":
            return "its settings or the files that it is made from have changed"
        written = self._written()
        endings = (".bin", MASK_ENDING) if options.masked else ".bin"  # a user may have added masks
        sizes = [size for name, size in written.items() if name.endswith(endings)]
        shards = [self._tok / name for name in written if name.endswith(".bin")]
        sides = [side for each in shards for side in (each.with_suffix(".idx"), each.parent / SOURCE_META)]
        # The first release wrote no side files, and the second wrote them all.
        is_whole = receipt.get("shards") == sizes and len({side.exists() for side in sides}) == 1
        return None if is_whole else "its own files have changed"
