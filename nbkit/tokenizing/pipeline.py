"""From text, code and records to train and val shards.

With the folder locked, each source that is not up to date is cut into parts, which the ranks and their
workers tokenise under tok/.work. When all are done they become its shards, and are moved into place. So a
run that is interrupted goes on where it stopped, on any number of ranks.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nbkit.core.errors import DataError, check_choice, check_int, some, warn
from nbkit.core.files import StrPath, local_path
from nbkit.core.order import derive_key
from nbkit.core.progress import Progress
from nbkit.formats.chat import Chat, text_of
from nbkit.formats.template import Template
from nbkit.formats.tokenizer import Tokenizer
from nbkit.runtime.jobs import Ranks
from nbkit.tokenizing.encoding import Encoder
from nbkit.tokenizing.folder import Shelf, locked, open_folder, read_receipt, start_folder
from nbkit.tokenizing.inputs import Input, Notes, Options, Reader
from nbkit.tokenizing.parts import Part, assemble, plan_parts, split_hash
from nbkit.tokenizing.workers import write_parts

VOCAB_SIZE = 8192
_TRAINING_CHARS = 32 << 20  # of all the sources together
_CHATS_BEFORE_TEXT = 1000  # the most that are passed over in looking for a source's first plain document


class _Job(NamedTuple):
    source: Input
    shelf: Shelf
    encoder: Encoder
    parts: list[Part]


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

        def start(size: int) -> bool:
            stack.enter_context(locked(tok))
            return start_folder(tok, given, size, lambda: _train(inputs, size))

        [is_new] = ranks.share_out(start, [vocab_size or VOCAB_SIZE])
        own, bos_id, dtype = open_folder(tok, given, vocab_size, is_new)
        jobs = []
        for source in inputs:
            template = Template(own, source.options.chat_template, {})
            shelf, encoder = Shelf(tok, source, template), Encoder(template, source.options, bos_id, dtype)
            jobs.append(_Job(source, shelf, encoder, plan_parts(source, encoder, shelf.work)))
        _run(jobs, ranks)
        receipts = {source.name: read_receipt(tok, source.name) for source in inputs}
        ranks.share_out(lambda job: job.shelf.clear_work(), jobs)  # and the lock is held until all have read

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


def _run(jobs: list[_Job], ranks: Ranks) -> None:
    def look(job: _Job) -> list[int] | None:
        """The parts that are still to be written, or None if the source is up to date."""
        reason = job.shelf.to_do()
        if reason is None:
            return None
        _check_not_rendered(job.source, job.encoder.tokenizer)
        if reason:
            warn(f"{job.source.name}: it is made again, as {reason}.")
        job.shelf.clear_work(keep_current=True)
        return [number for number, part in enumerate(job.parts) if not part.is_done()]

    def finish(job: _Job) -> None:
        new = job.shelf.work / "new"
        job.shelf.publish(new, assemble(job.source, job.parts, job.encoder.dtype, new))

    found = zip(jobs, ranks.share_out(look, jobs), strict=True)
    pending = [(job, numbers) for job, numbers in found if numbers is not None]
    parts = [job.parts[number] for job, numbers in pending for number in numbers]
    title = f"Tokenising on rank {ranks.rank}" if ranks.count > 1 else "Tokenising"
    ranks.share_out(lambda _: write_parts(ranks.own(parts), title), range(ranks.count))
    if len(pending) == len(jobs):
        _check_template_used(jobs)
    ranks.share_out(finish, [job for job, _ in pending])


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


def _check_template_used(jobs: list[_Job]) -> None:
    given = [job for job in jobs if job.source.options.chat_template]
    if given and not any(part.summary().has_chats for job in given for part in job.parts):
        raise ValueError(
            "chat_template= would have no effect, as no document is a chat. "
            "Name the messages with field=, or leave it out."
        )


def _texts(source: Input, files: list[Path]) -> Iterator[tuple[Path, str | Chat]]:
    for file in files:
        for _, content in Reader(source, file, Notes()).read(lambda document: document.content):
            yield file, content


def _train(inputs: list[Input], vocab_size: int) -> Tokenizer:
    with Progress("Training a tokenizer", " documents", iterable=_training_texts(inputs)) as texts:
        return Tokenizer.train(texts, vocab_size)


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
