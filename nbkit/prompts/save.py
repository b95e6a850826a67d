"""A dataset's prompts as the rows that TRL and verl read, in a JSONL or Parquet file."""

import contextlib
import json
import os
import pickle
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from nbkit.core.errors import DataError, check_choice, import_extra, some, warn
from nbkit.core.files import StrPath, local_path, writing
from nbkit.formats.chat import Chat, decoded, text_of
from nbkit.formats.records import Record
from nbkit.prompts.render import TRUTH_FIELDS, Prompt, truth_of
from nbkit.prompts.truncate import truncated_text

if TYPE_CHECKING:
    from nbkit.prompts.dataset import RLJSONLDataset

LAYOUTS = ("trl", "verl")
MIXED = "some prompts are chats and some plain text, and TRL takes one kind. Set as_chat=True."
_VERL_COLUMNS = ("ability", "agent_name", "images", "videos")  # it reads these if they are there
_ROW_GROUP_BYTES = 32 << 20
_WARNINGS = {
    "truncated": "were truncated to max_seq_length={limit}.",
    "wrapped": (
        "are plain text, and were saved as a user's turn because verl reads only chats. Its chat template "
        "will make them longer: set as_chat=True to cut them to fit that."
    ),
    "no truth": f"have none of the fields {', '.join(TRUTH_FIELDS)}, so their ground_truth is null.",
    "setup": "have tools or template options. They are saved, but the trainer takes those from its settings.",
    "prefill": "end in an assistant's turn to go on from. The trainer may close it and begin another.",
}


def save(dataset: "RLJSONLDataset", path: StrPath, layout: str) -> None:
    check_choice("layout", layout, LAYOUTS)
    target = local_path(path)
    write = {".jsonl": _write_jsonl, ".parquet": _write_parquet}.get(target.suffix.lower())
    if write is None:
        raise ValueError(f"path must end in .jsonl or .parquet, and {str(path)!r} does not")
    if target.is_dir():
        raise DataError("this is a folder. Give the path of a file.", place=target)
    if os.path.realpath(target) in [os.path.realpath(file.path) for file in dataset._rows.files if file.path]:
        raise DataError("the prompts are read from this file. Save them under another name.", place=target)
    counts: Counter[str] = Counter()
    with writing(target) as file:
        write(file, _chunks(dataset, layout, counts), target)
    for kind, count in (+counts).items():
        what = _WARNINGS[kind].format(limit=dataset.max_seq_length)
        warn(f"{target}: {count:,} of {len(dataset):,} prompts {what}")
    if arguments := dataset._renderer.chat_arguments:
        warn(f"{target} holds messages, not rendered text, so give the trainer the same {arguments}.")


def content_for_trainer(dataset: "RLJSONLDataset", prompt: Prompt, index: int) -> str | Chat:
    """The text or the chat that gives the prompt's ids, or for a truncated text perhaps a few less."""
    renderer, limit = dataset._renderer, dataset.max_seq_length
    if isinstance(prompt.content, Chat):
        return renderer.template.plain(prompt.content)
    text = (
        truncated_text(prompt, limit, dataset._side, renderer)
        if "truncated" in prompt.notes
        else prompt.content
    )
    if text is None:
        raise DataError(
            f'no text of it fits max_seq_length={limit}. Raise that, or set overlong="drop".',
            place=dataset._rows[index].place,
        )
    return text


def with_answer(fields: Record, prompt: Prompt) -> Record:
    """With the turns that closed the prompt's chat. Not as `completion`, which TRL keeps from rewards."""
    fields = dict(fields)
    if prompt.answer:
        name = "answer" if fields.get("answer") is None else _free_name("assistant_answer", fields)
        fields[name] = "\n".join(map(text_of, prompt.answer))
        if calls := [call for message in prompt.answer for call in message.get("tool_calls", ())]:
            fields[_free_name("answer_tool_calls", fields)] = calls
    return fields


def clear_of(fields: Record, names: Iterable[str]) -> Record:
    """With `original_` before each key that is one of `names`."""
    return {
        _free_name(f"original_{key}", fields) if key in names else key: item for key, item in fields.items()
    }


def _chunks(dataset: "RLJSONLDataset", layout: str, counts: Counter[str]) -> Iterator[list[Record]]:
    kinds = set()
    for indices in dataset._rows.chunks("Saving prompts"):
        rows, owners = [], dataset._rows.owners(indices)
        for index, owner, prompt in zip(
            indices.tolist(), owners, dataset._chunk(indices).prompts, strict=True
        ):
            content = content_for_trainer(dataset, prompt, index)
            # An object that holds the prompt, or a list of turns, holds more than that.
            taken = {location[0] for location in prompt.used if len(location) == 1}
            others = {key: value for key, value in prompt.record.items() if key not in taken}
            others = clear_of(with_answer(others, prompt), ["prompt"])
            counts["truncated"] += "truncated" in prompt.notes
            if isinstance(content, Chat):
                counts["setup"] += bool(content.tools or content.options)
                counts["prefill"] += bool(content.prefill)
            if layout == "trl":
                kinds.add(type(content))
                if len(kinds) > 1:
                    raise DataError(MIXED, place=dataset._rows[index].place)
                rows.append(_trl_row(content, others, index))
            else:
                counts["wrapped"] += isinstance(content, str)
                counts["no truth"] += truth_of(others) is None
                rows.append(_verl_row(content, others, index, dataset._rows.files[owner].name))
        yield rows


def _trl_row(content: str | Chat, others: Record, index: int) -> Record:
    if others.get("index") != index:
        others = clear_of(others, ["index"])
    if isinstance(content, str):
        return {"prompt": content} | others | {"index": index}
    return {"prompt": content.messages} | others | {"index": index} | _setup(content)


def _verl_row(content: str | Chat, others: Record, index: int, file: str) -> Record:
    """verl hands a reward function only `data_source`, the ground truth and `extra_info`."""
    chat = Chat([{"role": "user", "content": content}]) if isinstance(content, str) else content
    truth, rest = truth_of(others), dict(others)
    source = rest.pop("data_source", None)
    reward_model = {"style": "rule", "ground_truth": truth} | _take_object(rest, "reward_model")
    columns = {name: rest.pop(name) for name in _VERL_COLUMNS if name in rest}
    extra_info = _take_object(rest, "extra_info")
    for key, value in rest.items():
        extra_info[_free_name(key, extra_info)] = value
    return {
        "data_source": Path(file).name.partition(".")[0].strip("<>") if source is None else source,
        "prompt": chat.messages,
        **columns,
        "reward_model": reward_model,
        "extra_info": {"index": index} | extra_info,
        **_setup(chat),
    }


def _setup(chat: Chat) -> Record:
    """What a template needs beside the messages, under the names that nbkit reads back."""
    options = dict(chat.options)
    if isinstance(chat.prefill, str):
        options["continue_final_message"] = chat.prefill
    return {
        name: value for name, value in [("tools", chat.tools), ("chat_template_kwargs", options)] if value
    }


def _take_object(record: Record, key: str) -> Record:
    value = decoded(record.get(key))
    if value is not None and not isinstance(value, dict):
        return {}
    record.pop(key, None)
    return dict(value or {})


def _free_name(name: str, record: Record) -> str:
    while name in record:
        name += "_"
    return name


def _write_jsonl(file: BinaryIO, chunks: Iterable[list[Record]], path: Path) -> None:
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


def _write_parquet(file: BinaryIO, chunks: Iterable[list[Record]], path: Path) -> None:
    """Two passes, because the last row may add a column, or give the first value of one."""
    arrow = import_extra("pyarrow", "parquet", f"Writing {path}")
    parquet = import_extra("pyarrow.parquet", "parquet", f"Writing {path}")
    columns: dict[str, Any] = {}
    with tempfile.TemporaryFile(dir=path.resolve().parent) as spool:
        count = 0
        for rows in chunks:
            for name in dict.fromkeys(key for row in rows for key in row):
                with _holding(f"the field {name!r}", path):
                    found = arrow.schema([(name, arrow.array([row.get(name) for row in rows]).type)])
                    columns[name] = arrow.unify_schemas(
                        [columns.get(name, found), found], promote_options="permissive"
                    )
            pickle.dump(rows, spool)
            count += 1
        spool.seek(0)
        schema = arrow.unify_schemas(list(columns.values()))
        with _holding("a field", path):
            writer = parquet.ParquetWriter(file, schema)
        with writer:
            tables = []
            for number in range(1, count + 1):
                rows = pickle.load(spool)
                with _holding("a field", path):
                    tables.append(arrow.Table.from_pylist(rows, schema))
                _check_unchanged(rows, tables[-1], path)
                if number == count or sum(table.nbytes for table in tables) >= _ROW_GROUP_BYTES:
                    writer.write_table(arrow.concat_tables(tables))
                    tables = []


def _check_unchanged(rows: list[Record], table: Any, path: Path) -> None:
    """A column gives all its objects the same keys, in the same order, and a template would show that."""
    for name in {"prompt", "tools", "chat_template_kwargs"}.intersection(table.column_names):
        for row, stored in zip(rows, table[name].to_pylist(), strict=True):
            given = row.get(name)
            if name == "prompt" and isinstance(given, list):  # the order of a message's own keys never shows
                given, stored = ([sorted(turn.items()) for turn in turns] for turns in (given, stored))
            if repr(given) != repr(stored):
                raise DataError(
                    f"Parquet would change the chats, as the objects in {name!r} differ in their keys or "
                    "types, as tool calls do. A trainer would render them differently. Save as .jsonl.",
                    place=path,
                )


@contextlib.contextmanager
def _holding(field: str, path: Path) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, OverflowError, NotImplementedError) as error:  # pyarrow's are among these
        raise DataError(
            f"Parquet needs one type a column, and cannot hold {field} ({error}). Save as .jsonl.", place=path
        ) from None
