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

from nbkit.errors import DataError, check_choice, check_int
from nbkit.fields import Chat, text_of
from nbkit.files import StrPath, write_text
from nbkit.mixture.inputs import Notes, Reader
from nbkit.mixture.intake import Intake, stamp
from nbkit.mixture.meta import META_FORMAT, read_meta
from nbkit.mixture.parts import SPLITS, lot_of, write_part
from nbkit.order import derive_key
from nbkit.progress import Progress
from nbkit.template import Template
from nbkit.tokenizer import Tokenizer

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
) -> dict[str, dict[str, int]]:
    """Write `<data_dir>/tok/{train,val}/<name>/` for each name and its file, folder or glob.

    Returns each source's `documents`, and its `train` and `val` tokens. With no `tokenizer` it uses the
    folder's own, or else trains one. docs/tokenize.md describes the arguments.
    """
    if not isinstance(sources, Mapping) or not sources:
        raise ValueError('sources must map names to paths, such as {"code": "src/"}')
    if not 0 <= val_fraction < 1:
        raise ValueError(f"val_fraction must be at least 0 and below 1, not {val_fraction!r}")
    if vocab_size is not None:
        check_int("vocab_size", vocab_size, least=257)  # every byte, and EOS
    if vocab_size and tokenizer is not None:
        raise ValueError("vocab_size is for training a tokenizer: give it or a tokenizer, not both")
    fields = (field,) if isinstance(field, str | None) else tuple(field)
    reader = Reader(fields, separator, check_choice("on_bad_line", on_bad_line, ("error", "skip")) == "skip")
    tok = Path(data_dir).expanduser() / "tok"
    intakes = [Intake(name, path, tok, reader) for name, path in sources.items()]
    given = None if tokenizer is None else Tokenizer(tokenizer)
    rank, ranks, barrier = _join_ranks() if distributed else (0, 1, lambda: None)

    if rank == 0 and not (tok / "meta.json").exists():
        _start_folder(tok, given, vocab_size or VOCAB_SIZE, _training_texts(intakes, val_fraction))
    barrier()
    encoder, dtype = _open_folder(tok, given, vocab_size)
    template = Template(encoder, chat_template, {})
    for intake in intakes:
        intake.identify(encoder.fingerprint, template.source, val_fraction)
    pending = [intake for intake in intakes if not intake.is_built()]
    jobs = [(intake, part) for intake in pending for part in intake.parts if not part.exists()]
    barrier()  # every rank must have the same lists before any of them changes the folder

    jobs = jobs[rank::ranks]
    size = sum(stamp(file)[0] for intake, part in jobs for file in intake.parts[part])
    with Progress(f"Tokenising on rank {rank}" if ranks > 1 else "Tokenising", "B", size) as progress:
        for intake, part in jobs:
            notes = Notes()
            write_part(part, intake.texts(part, template, notes, progress), encoder, dtype, notes)
    barrier()
    for intake in pending[rank::ranks]:
        intake.publish(dtype, val_fraction)
    barrier()
    return {intake.name: intake.finish(leads=rank == 0) for intake in intakes}


def _start_folder(tok: Path, given: Tokenizer | None, vocab_size: int, texts: Iterator[str]) -> None:
    if any(path.is_file() for split in SPLITS for path in tok.glob(f"{split}/*/*")):
        raise DataError(
            f"{tok} has shards but no meta.json, so their tokenizer is unknown. Use a new folder."
        )
    if given is None:
        with Progress("Training a tokenizer", " documents", iterable=texts) as counted:
            tokenizer = Tokenizer.train(counted, vocab_size)
    elif (tokenizer := given).eos_id is None:
        raise DataError(f"{given.name} has no EOS token to end documents with. Set its eos_token.")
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
    own = Tokenizer(beside if (beside := tok / meta["tokenizer"]).exists() else meta["tokenizer"])
    name, tokenizer = meta.get("tokenizer_name", meta["tokenizer"]), given or own
    same = (tokenizer.fingerprint, tokenizer.eos_id) == (own.fingerprint, meta.get("eos_id"))
    if not same or (vocab_size and name != _TRAINED.format(vocab_size)):
        raise DataError(
            f"{tok} was made with another tokenizer ({name}), and ids from two cannot be mixed. "
            "Name none, to use that one, or use a new folder."
        )
    return tokenizer, np.dtype(meta["dtype"]).newbyteorder("<")


def _training_texts(sources: list[Intake], val_fraction: float) -> Iterator[str]:
    """An equal amount from each source, from files all over it, and nothing that is meant for val."""
    found = False
    for source in sources:
        room, notes = _TRAINING_CHARS // len(sources), Notes()
        files = sorted(source.files, key=lambda file: derive_key(file.name))
        for _, content in itertools.chain.from_iterable(source.documents(file, notes) for file in files):
            text = "\n".join(map(text_of, content.messages)) if isinstance(content, Chat) else content
            if lot_of(text) >= val_fraction or not found:
                found = True
                yield text[:room]
                if (room := room - len(text)) <= 0:
                    break
    if not found:
        raise DataError(f"{sources[0].files[0]}: no text to train a tokenizer on. Check the path.")


def _join_ranks() -> tuple[int, int, Callable[[], object]]:
    import torch.distributed as dist

    # One rank may work for hours longer than another.
    group = dist.new_group(backend="gloo", timeout=datetime.timedelta(days=7))
    return dist.get_rank(), dist.get_world_size(), lambda: dist.barrier(group)
