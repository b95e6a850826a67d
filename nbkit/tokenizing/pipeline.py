"""From text, code and records to train and val shards.

With the folder locked, each source that is not up to date is cut into parts, which the ranks and their
workers tokenise under tok/.work. When all are done they become its shards, and are moved into place with a
receipt. So a run that is interrupted goes on where it stopped, on any number of ranks.
"""

import contextlib
import dataclasses
import itertools
import json
import os
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from nbkit.core.errors import DataError, Progress, check_choice, check_int, some, warn
from nbkit.core.files import StrPath, local_path, replace_folder, replacing, stamp, write_text
from nbkit.core.order import derive_key
from nbkit.formats.chat import Chat, text_of
from nbkit.formats.engine import may_be_fast
from nbkit.formats.template import Template
from nbkit.formats.text import read_json
from nbkit.formats.tokenizer import Tokenizer
from nbkit.mixture.sidecars import MASK_ENDING, META_FORMAT, SOURCE_META, read_meta, unfinished_mark
from nbkit.runtime.jobs import Ranks
from nbkit.tokenizing.encoding import Encoder
from nbkit.tokenizing.inputs import Input, Notes, Options, Reader
from nbkit.tokenizing.parts import SPLITS, assemble, plan_parts, split_hash, write_parts

VOCAB_SIZE = 8192
_TRAINING_CHARS = 32 << 20  # of all the sources together
_CHATS_BEFORE_TEXT = 1000  # the most that are passed over in looking for a source's first plain document

RECEIPT_FORMAT = 2
_TRAINED = "trained here, with vocab_size={}"


def tokenize(
    sources: Mapping[str, StrPath | Sequence[StrPath] | Mapping[str, Any]],
    data_dir: StrPath,
    *,
    tokenizer: Any = None,
    vocab_size: int | None = None,
    val_fraction: float = 0.02,
    field: str | Sequence[str] | None = None,
    separator: str | None = None,
    on_bad_line: str = "error",
    chat_template: StrPath | None = None,
    distributed: bool = False,
    loss_on: str = "all",
    special_tokens: str | None = None,
) -> dict[str, dict[str, int]]:
    """Write each source's shards to `<data_dir>/tok/{train,val}/<name>/`.

        sources = {"code": "src/**/*.py", "chats": {"path": ["a.jsonl", "b.jsonl"], "loss_on": "assistant"}}
        tokenize(sources, "data", tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct")

    Call it again to go on after an interruption, or to add sources. A source that is up to date is left
    alone, and one whose files or settings changed is made again.

    Args:
        sources: Each source's name, with a file, a folder, a glob or a list of those. A dict with that as
            its "path" gives the source its own `val_fraction`, `field`, `separator`, `on_bad_line`,
            `chat_template`, `loss_on` or `special_tokens`.
        data_dir: The folder to make or add to, which `MixtureLoader` takes under the same name.
        tokenizer: A hub name, a folder, a `tokenizer.json` or a tokenizer object, with an EOS token.
            None uses the folder's own or, in a new folder, trains a byte-level BPE on 32 MiB of the sources.
        vocab_size: The size of the tokenizer to train. None is 8192.
        val_fraction: The share of the documents that go to val. A hash of its text decides for each.
        field: The field that holds a row's text, or several to join with newlines. None finds the text or
            the chat by its usual name, and reads a question with its answer.
        separator: The text that lies between the documents of a text file. It is left out. With None,
            a text file that is large, or nearly all of its source, is cut into passages.
        on_bad_line: "error" stops at a row or a text file that cannot be used. "skip" leaves it out.
        chat_template: Jinja text or its file, for rows that are chats. None uses the tokenizer's.
        distributed: Share the work out over the ranks of the process group, each of which must call this.
        loss_on: "assistant" writes a mask beside each shard, so that only the assistant's turns, with their
            end-of-turn token, and the answers to plain questions are trained on.
        special_tokens: What becomes of text that spells one, such as "<|endoftext|>". With "text" it stays
            text, and with "parse" it becomes the token, as chats that are rendered already need. None is
            "text", but refuses a source whose first plain document has one.

    Returns:
        For each source, its number of `documents`, and its `train` and `val` tokens.
    """
    if vocab_size is not None:
        check_int("vocab_size", vocab_size, least=257)  # every byte, and EOS
    if vocab_size and tokenizer is not None:
        raise ValueError("vocab_size is for training a tokenizer: give it or a tokenizer, not both")
    tok = local_path(data_dir) / "tok"
    options = Options(val_fraction, field, separator, on_bad_line, chat_template, loss_on, special_tokens)
    inputs = _open_inputs(sources, options, tok)
    if not tok.exists():  # a wrong field should leave no folder behind
        for source in inputs:
            next(_texts(source, source.files), None)
    given = None if tokenizer is None else Tokenizer(tokenizer)
    ranks = Ranks(distributed)

    with contextlib.ExitStack() as stack:

        def start(_: None) -> bool:
            stack.enter_context(_locked(tok))
            return _start_folder(tok, given, vocab_size, inputs)

        [is_new] = ranks.share_out(start, [None])
        own, meta = _open_folder(tok, given, vocab_size, is_new)
        jobs = [_Job(tok, source, own, meta) for source in inputs]
        _run(jobs, ranks)
        receipts = {job.source.name: job.receipt() for job in jobs}
        ranks.share_out(_Job.clear_work, jobs)  # and the lock is held until all have read

    for name, receipt in receipts.items():
        for line in receipt["warnings"] if ranks.rank == 0 else []:
            warn(f"{name}: {line}")
    return {name: receipt["sizes"] for name, receipt in receipts.items()}


def _open_inputs(sources: Any, shared: Options, tok: Path) -> list[Input]:
    """An option is refused if none of the sources that it is given for can have a use for it."""
    if not isinstance(sources, Mapping) or not sources:
        raise ValueError('sources must map names to paths, such as {"code": "src/"}')
    inputs, users = [], dict[tuple[str, str], list[Input]]()
    for name, given in sources.items():
        own = dict(given) if isinstance(given, Mapping) else {"path": given}
        for key in own:
            check_choice(f"each key of the source {name!r}", key, ["path", *vars(shared)])
        paths = own.pop("path", None)
        inputs.append(Input(name, paths, dataclasses.replace(shared, **own), tok))
        for option in ("field", "separator", "chat_template"):
            if getattr(inputs[-1].options, option):
                users.setdefault((option, name if option in own else ""), []).append(inputs[-1])
        if inputs[-1].options.masked:
            users["loss_on", name] = inputs[-1:]
    for (option, _), group in users.items():
        needs_rows = option != "separator"
        if not any(source.holds_rows(file) == needs_rows for source in group for file in source.files):
            names = some(repr(source.name) for source in group)
            reason = "no file has rows of text" if needs_rows else "each row is one document"
            raise ValueError(f"{option}= would have no effect on {names}, where {reason}. Leave it out.")
    return inputs


def _run(jobs: list["_Job"], ranks: Ranks) -> None:
    found = zip(jobs, ranks.share_out(_Job.parts_to_write, jobs), strict=True)
    pending = {job: numbers for job, numbers in found if numbers is not None}
    parts = [job.parts[number] for job, numbers in pending.items() for number in numbers]
    title = f"Tokenising on rank {ranks.rank}" if ranks.count > 1 else "Tokenising"
    ranks.share_out(lambda _: write_parts(ranks.own(parts), title), range(ranks.count))
    templated = [job for job in jobs if job.source.options.chat_template and len(pending) == len(jobs)]
    if templated and not any(part.summary().has_chats for job in templated for part in job.parts):
        raise ValueError(
            "chat_template= would have no effect, as no document is a chat. "
            "Name the messages with field=, or leave it out."
        )
    ranks.share_out(_Job.publish, list(pending))


def _check_not_rendered(source: Input, tokenizer: Tokenizer) -> None:
    if source.options.special_tokens:
        return
    documents = itertools.islice(_texts(source, source.files), _CHATS_BEFORE_TEXT)
    file, text = next(((file, text) for file, text in documents if isinstance(text, str)), (None, ""))
    if marker := tokenizer.markers().search(text):
        raise DataError(
            f"its first document spells the special token {marker[0]}. To make such text the token, as chats "
            'that are rendered already need, pass special_tokens="parse". To keep it as text, pass '
            'special_tokens="text". If it lies between the documents of a text file, pass it as separator=.',
            place=file,
        )


def _texts(source: Input, files: list[Path]) -> Iterator[tuple[Path, str | Chat]]:
    for file in files:
        for _, content in Reader(source, file, Notes()).read(lambda document: document.content):
            yield file, content


def _training_texts(inputs: list[Input]) -> Iterator[str]:
    """An equal amount from each input, from files all over it, and nothing that is meant for val."""
    found = False
    for source in inputs:
        room = _TRAINING_CHARS // len(inputs)
        for _, content in _texts(source, sorted(source.files, key=lambda file: derive_key(file.name))):
            text = "\n".join(map(text_of, content.messages)) if isinstance(content, Chat) else content
            if split_hash(text) >= source.options.val_fraction or not found:
                found = True
                yield text[:room]
                room -= len(text)
                if room <= 0:
                    break
    if not found:
        raise DataError("no text to train a tokenizer on. Check the path.", place=inputs[0].files[0])


def _locked(tok: Path) -> filelock.AcquireReturnProxy:
    """Wait until no one else writes to the folder. The system lets go of a killed process's lock."""
    tok.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(tok / ".lock")
    try:
        return lock.acquire(timeout=1)
    except filelock.Timeout:
        print(f"Waiting for another process that is writing to {tok}.", file=sys.stderr, flush=True)
    return lock.acquire(poll_interval=0.5)


def _start_folder(tok: Path, given: Tokenizer | None, vocab_size: int | None, inputs: list[Input]) -> bool:
    """Save the tokenizer and meta.json, if the folder is new. Returns whether it is.

    Until it has shards the tokenizer may be chosen again, as after a first try that failed.
    """
    meta = read_meta(tok / "meta.json")
    has_shards = any(path.is_file() for split in SPLITS for path in tok.glob(f"{split}/*/*"))
    if has_shards and not meta:
        raise DataError("shards but no meta.json: their tokenizer is unknown. Use a new folder.", place=tok)
    if meta and (has_shards or "tokenizer_name" not in meta or not (given or vocab_size)):
        return False
    vocab_size = vocab_size or VOCAB_SIZE
    with Progress("Training a tokenizer", " documents", iterable=_training_texts(inputs)) as texts:
        tokenizer = given or Tokenizer.train(texts, vocab_size)
    if tokenizer.eos_id is None:
        raise DataError(f"{tokenizer.name} has no EOS token to end documents with. Set its eos_token.")
    (tok / "meta.json").unlink(missing_ok=True)  # so that no kill leaves it beside another tokenizer
    with replacing(tok / "tokenizer") as draft:
        tokenizer.save(draft)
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


def _open_folder(
    tok: Path, given: Tokenizer | None, vocab_size: int | None, is_new: bool
) -> tuple[Tokenizer, dict[str, Any]]:
    """The tokenizer and meta.json, which all its sources share."""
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
    return tokenizer, meta


class _Job:
    """A source's place in the folder: its shards, its work in progress, and its receipt.

    The receipt lists the settings and every file that was read and written, and so tells whether the shards
    are up to date.
    """

    def __init__(self, tok: Path, source: Input, tokenizer: Tokenizer, meta: dict[str, Any]) -> None:
        self._tok, self.source = tok, source
        self._template = template = Template(tokenizer, source.options.chat_template, {})
        self._dtype = np.dtype(meta["dtype"]).newbyteorder("<")
        self._receipt_path = tok / ".sources" / f"{source.name}.json"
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
            "tokenizer": tokenizer.fingerprint,
        }
        # Named after what goes into it, so that work on other files, settings or engines is never used.
        key = derive_key(json.dumps([RECEIPT_FORMAT, self._read, self._settings, may_be_fast()]))
        self._work = tok / ".work" / source.name / f"{key:016x}"
        encoder = Encoder(template, source.options, meta.get("bos_id"), self._dtype)
        self.parts = plan_parts(source, encoder, self._work)

    def receipt(self) -> dict[str, Any]:
        path = self._receipt_path
        receipt = read_json(path) if path.exists() else {"format": RECEIPT_FORMAT}
        if not isinstance(receipt, dict) or receipt.get("format") not in (1, RECEIPT_FORMAT):
            raise DataError(f"not of format 1 or {RECEIPT_FORMAT}. Upgrade nbkit, or delete it.", place=path)
        return receipt

    def parts_to_write(self) -> list[int] | None:
        """None if the shards are up to date."""
        reason = self._reason()
        if reason is None:
            return None
        _check_not_rendered(self.source, self._template.tokenizer)
        if reason:
            warn(f"{self.source.name}: it is made again, as {reason}.")
        self.clear_work(keep_current=True)
        return [number for number, part in enumerate(self.parts) if not part.is_done()]

    def _reason(self) -> str | None:
        """Why the shards must be made again: "" if there are none, and None if they need not be."""
        receipt = self.receipt()
        if not any(home.exists() for home in self._homes):
            return ""
        origins = [receipt["origin"]] if "origin" in receipt else receipt.get("origins", [])
        if set(origins).isdisjoint(self.source.origins):
            raise DataError(
                f"{self._tok} already has a source {self.source.name!r} that was not made from "
                f"{some(self.source.origins)}. Choose another name, or delete its folders in train and val."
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

    def publish(self) -> None:
        """Make the shards and move them into place. Until both splits are, a mark has readers refuse them."""
        new = self._work / "new"
        results = assemble(self.source, self.parts, self._dtype, new)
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
        for folder in self._work.parent.glob("*"):
            if not (keep_current and folder == self._work):
                shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(OSError):  # they may hold other work
            self._work.parent.rmdir()
            self._work.parent.parent.rmdir()

    def _write_receipt(self, **fields: Any) -> None:
        receipt = {"format": RECEIPT_FORMAT, "origins": self.source.origins, **fields}
        write_text(self._receipt_path, json.dumps(receipt))

    def _written(self) -> dict[str, int]:
        files = [file for home in self._homes for file in sorted(home.glob("*"))]
        return {file.relative_to(self._tok).as_posix(): stamp(file).size for file in files}

    def _change_since_format_1(self, receipt: dict[str, Any]) -> str | None:
        """Such a receipt has a hash of this very text, and the sizes of the shards and masks."""
        options, template = self.source.options, self._template
        stamps = [(str(file.absolute()), *stamp(file)[:2]) for file in self.source.files]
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
