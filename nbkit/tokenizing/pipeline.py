"""From text, code and records to train and val shards.

Files are tokenised in groups, which the ranks share out, into parts under tok/.work. When all of a
source's parts exist they become its shards, and its folders are moved into place. So a run that is
interrupted continues where it stopped, on any number of ranks, and the shards are the same every time.
"""

import datetime
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nbkit.core.errors import DataError, check_choice, check_int, warn
from nbkit.core.files import StrPath, local_path, stamp, write_text
from nbkit.core.order import derive_key
from nbkit.core.progress import Progress
from nbkit.formats.chat import Chat, text_of
from nbkit.formats.fields import check_field
from nbkit.formats.template import Template
from nbkit.formats.tokenizer import Tokenizer
from nbkit.mixture.shards import META_FORMAT, read_meta
from nbkit.tokenizing.documents import DocumentReader
from nbkit.tokenizing.inputs import Input, check_options
from nbkit.tokenizing.notes import Notes
from nbkit.tokenizing.receipts import Receipt, work_key
from nbkit.tokenizing.staging import SPLITS, Staging, split_hash, write_part

VOCAB_SIZE = 8192
_TRAINING_CHARS = 32 << 20  # of all the sources together
_TRAINED = "trained here, with vocab_size={}"


def tokenize(
    sources: Mapping[str, StrPath],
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
) -> dict[str, dict[str, int]]:
    """Write `<data_dir>/tok/{train,val}/<name>/` for each name and its file, folder or glob.

    Call it again to continue after an interruption, or to add sources. A source that is up to date is
    left alone, and one whose files or settings changed is made again.

    Args:
        sources: Each source's name, with its file, folder or glob. A text file is one document, and so is
            each row of a JSONL, JSON or Parquet file.
        data_dir: The folder to make or add to, which `MixtureLoader` takes under the same name.
        tokenizer: A hub name, a folder, a `tokenizer.json` or a tokenizer object, with an EOS token.
            None uses the folder's own or, in a new folder, trains a byte-level BPE on the sources.
        vocab_size: The size of the tokenizer to train. None is 8192.
        val_fraction: The share of the documents that go to val. A hash of its text decides for each.
        field: The field that holds a record's text, or several to join with newlines. None detects it.
        separator: The text that lies between the documents of a text file. It is left out. With None,
            a large text file or a source's only one is cut into passages of about 4,000 characters.
        on_bad_line: "error" stops at a row that cannot be used. "skip" leaves it out, with a warning.
        chat_template: A Jinja template's file, for records that are chats. None uses the tokenizer's.
        distributed: Share the files out over the ranks of the process group, each of which must call this.
        loss_on: "assistant" writes a mask beside each shard, so that a batch's `loss_mask` is true only on
            assistant turns, with their end-of-turn token, and on the `completion` of a plain `prompt`.

    Returns:
        For each source, its number of `documents`, and its `train` and `val` tokens.
    """
    if not isinstance(sources, Mapping) or not sources:
        raise ValueError('sources must map names to paths, such as {"code": "src/"}')
    if not 0 <= val_fraction < 1:
        raise ValueError(f"val_fraction must be at least 0 and below 1, not {val_fraction!r}")
    if vocab_size is not None:
        check_int("vocab_size", vocab_size, least=257)  # every byte, and EOS
    if vocab_size and tokenizer is not None:
        raise ValueError("vocab_size is for training a tokenizer: give it or a tokenizer, not both")
    field = check_field(field if isinstance(field, str | None) else list(field))
    check_choice("on_bad_line", on_bad_line, ("error", "skip"))
    check_choice("loss_on", loss_on, ("all", "assistant"))
    reader = DocumentReader(
        field, separator, skips_bad_rows=on_bad_line == "skip", finds_answers=loss_on == "assistant"
    )
    tok = local_path(data_dir) / "tok"
    inputs = [Input(name, path, tok, reader) for name, path in sources.items()]
    check_options(inputs, chat_template)
    receipts = {each.name: Receipt(tok, each) for each in inputs}
    for receipt in receipts.values():
        receipt.check_origin()
    given = None if tokenizer is None else Tokenizer(tokenizer)
    rank, ranks, barrier = _join_ranks() if distributed else (0, 1, lambda: None)

    if rank == 0 and not (tok / "meta.json").exists():
        _start_folder(tok, given, vocab_size or VOCAB_SIZE, _training_texts(inputs, val_fraction))
    barrier()
    encoder, dtype = _open_folder(tok, given, vocab_size)
    template = Template(encoder, chat_template, {})
    settings = (encoder.fingerprint, template.source, val_fraction)
    stagings = [Staging(each, tok, work_key(each, settings)) for each in inputs]
    pending = [staging for staging in stagings if not receipts[staging.input.name].matches(staging.key)]
    unwritten = [(staging, part) for staging in pending for part in staging.parts if not part.exists()]
    barrier()  # every rank must have the same lists before any of them changes the folder

    title = f"Tokenising on rank {rank}" if ranks > 1 else "Tokenising"
    _write_parts(unwritten[rank::ranks], template, dtype, title)
    barrier()
    for staging in pending[rank::ranks]:
        sizes, warnings = staging.assemble(dtype, val_fraction)
        receipt = receipts[staging.input.name]
        receipt.claim()
        staging.publish()
        receipt.complete(staging.key, sizes, warnings)
    barrier()

    records = {name: receipt.read() for name, receipt in receipts.items()}
    if rank == 0:
        for staging in stagings:
            staging.remove()
            name = staging.input.name
            for line in records[name]["warnings"]:
                warn(f"{name}: {line}")
            if receipts[name].may_lack_answers():
                warn(
                    f"{name}: its shards have no .idx files, as when nbkit 0.1 made them, so they may lack "
                    "the answers or count each turn of a chat as a document. They were left as they are. "
                    f"To make them again, delete {tok}/train/{name} and {tok}/val/{name}, and run this again."
                )
    return {name: record["sizes"] for name, record in records.items()}


def _write_parts(parts: list[tuple[Staging, Path]], template: Template, dtype: np.dtype, title: str) -> None:
    size = sum(stamp(file).size for staging, part in parts for file in staging.parts[part])
    with Progress(title, "B", size) as progress:
        for staging, part in parts:
            notes = Notes()
            texts = staging.input.texts(staging.parts[part], template, notes, progress)
            write_part(part, texts, template.tokenizer, dtype, notes, staging.input.reader.finds_answers)


def _start_folder(tok: Path, given: Tokenizer | None, vocab_size: int, texts: Iterator[str]) -> None:
    if any(path.is_file() for split in SPLITS for path in tok.glob(f"{split}/*/*")):
        raise DataError(
            f"{tok} has shards but no meta.json, so their tokenizer is unknown. Use a new folder."
        )
    if given is None:
        with Progress("Training a tokenizer", " documents", iterable=texts) as counted:
            tokenizer = Tokenizer.train(counted, vocab_size)
    elif given.eos_id is None:
        raise DataError(f"{given.name} has no EOS token to end documents with. Set its eos_token.")
    else:
        tokenizer = given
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
    write_text(tok / "meta.json", json.dumps(meta, indent=2) + "\n")


def _open_folder(tok: Path, given: Tokenizer | None, vocab_size: int | None) -> tuple[Tokenizer, np.dtype]:
    """The folder's tokenizer and token width. Every source in a folder must have the same."""
    meta = read_meta(tok / "meta.json")
    if "tokenizer" not in meta or "dtype" not in meta or meta.get("delimiter", "after") != "after":
        raise DataError(
            f"{tok} was not made by nbkit tokenize, so nothing can be added to it. Use a new folder."
        )
    beside = tok / meta["tokenizer"]
    own = Tokenizer(beside if beside.exists() else meta["tokenizer"])
    name = meta.get("tokenizer_name", meta["tokenizer"])
    tokenizer = given or own
    same = (tokenizer.fingerprint, tokenizer.eos_id) == (own.fingerprint, meta.get("eos_id"))
    if not same or (vocab_size and name != _TRAINED.format(vocab_size)):
        raise DataError(
            f"{tok} was made with another tokenizer ({name}), and ids from two cannot be mixed. "
            "Name none, to use that one, or use a new folder."
        )
    return tokenizer, np.dtype(meta["dtype"]).newbyteorder("<")


def _training_texts(inputs: list[Input], val_fraction: float) -> Iterator[str]:
    """An equal amount from each input, from files all over it, and nothing that is meant for val."""
    found = False
    for each in inputs:
        room, notes = _TRAINING_CHARS // len(inputs), Notes()
        files = sorted(each.files, key=lambda file: derive_key(file.name))
        for _, document in itertools.chain.from_iterable(each.documents(file, notes) for file in files):
            content = document.content
            text = "\n".join(map(text_of, content.messages)) if isinstance(content, Chat) else content
            if split_hash(text) >= val_fraction or not found:
                found = True
                yield text[:room]
                room -= len(text)
                if room <= 0:
                    break
    if not found:
        raise DataError("no text to train a tokenizer on. Check the path.", place=inputs[0].files[0])


def _join_ranks() -> tuple[int, int, Callable[[], object]]:
    import torch.distributed as dist

    # One rank may work for hours longer than another.
    group = dist.new_group(backend="gloo", timeout=datetime.timedelta(days=7))
    return dist.get_rank(), dist.get_world_size(), lambda: dist.barrier(group)
