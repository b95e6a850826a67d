"""A dataset's prompts as the rows that TRL and verl read, in a JSONL or Parquet file."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from nbkit.core.errors import DataError, check_choice, import_extra, warn
from nbkit.core.files import StrPath, local_path, writing
from nbkit.formats.chat import Chat, decoded, text_of
from nbkit.formats.fields import truth_of
from nbkit.formats.records import Record
from nbkit.prompts.render import Prompt

if TYPE_CHECKING:
    from nbkit.prompts.dataset import RLJSONLDataset

LAYOUTS = ("trl", "verl")
MIXED = "some prompts are chats and some plain text, and TRL takes one kind. Set as_chat=True."
_VERL_COLUMNS = ("ability", "agent_name", "images", "videos")  # it reads these if they are there
_RENDERED = ("prompt", "tools", "chat_template_kwargs")
_WARNINGS = {
    "wrapped": (
        "are plain text, and were saved as a user's turn because verl reads only chats. Its chat template "
        "will make them longer: set as_chat=True to cut them to fit that."
    ),
    "no truth": "have no usual field for an answer, so their ground_truth is null. See their extra_info.",
    "setup": "have tools, template options or a prefill, which a trainer may not take from a row.",
}


def save(dataset: "RLJSONLDataset", path: StrPath, layout: str) -> None:
    check_choice("layout", layout, LAYOUTS)
    target = local_path(path)
    write = {".jsonl": _write_jsonl, ".parquet": _write_parquet}.get(target.suffix.lower())
    if write is None:
        raise ValueError(f"path must end in .jsonl or .parquet, and {str(path)!r} does not")
    if os.path.realpath(target) in [os.path.realpath(file.path) for file in dataset._rows.files if file.path]:
        raise DataError("the prompts are read from this file. Save them under another name.", place=target)
    counts: Counter[str] = Counter()
    with writing(target) as file:
        write(file, _rows(dataset, layout, counts), target)
    for kind, count in (+counts).items():
        warn(f"{target}: {count:,} of {len(dataset):,} prompts {_WARNINGS[kind]}")
    if arguments := dataset._renderer.chat_arguments:
        warn(f"{target} holds messages, not rendered text, so give the trainer the same {arguments}.")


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


def _rows(dataset: "RLJSONLDataset", layout: str, counts: Counter[str]) -> Iterator[Record]:
    kinds = set()
    for indices in dataset._rows.chunks("Saving prompts"):
        prompts = dataset._prompts(indices.tolist())
        for (index, prompt), owner in zip(prompts.items(), dataset._rows.owners(indices), strict=True):
            content = dataset._renderer.for_trainer(prompt, dataset._side)
            others = {key: value for key, value in prompt.record.items() if (key,) not in prompt.used}
            others = clear_of(with_answer(others, prompt), ["prompt"])
            if isinstance(content, Chat):
                counts["setup"] += any([content.tools, content.options, content.prefill])
            if layout == "trl":
                kinds.add(type(content))
                if len(kinds) > 1:
                    raise DataError(MIXED, place=dataset._rows[index].place)
                yield _trl_row(content, others, index)
            else:
                counts["wrapped"] += isinstance(content, str)
                counts["no truth"] += truth_of(others) is None
                yield _verl_row(content, others, index, dataset._rows.files[owner].name)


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


def _write_jsonl(file: BinaryIO, rows: Iterable[Record], path: Path) -> None:
    """Dates and bytes, which JSON lacks, become text."""
    encoder = json.JSONEncoder(
        ensure_ascii=False,
        default=lambda value: value.isoformat() if hasattr(value, "isoformat") else str(value),
    )
    for row in rows:  # a lone surrogate gets JSON's own escape
        file.write(encoder.encode(row).encode(errors="backslashreplace") + b"\n")


def _write_parquet(file: BinaryIO, rows: Iterable[Record], path: Path) -> None:
    """It holds all the rows, because the last may add a column, or give the first value of one."""
    arrow = import_extra("pyarrow", "parquet", f"Writing {path}")
    parquet = import_extra("pyarrow.parquet", "parquet", f"Writing {path}")
    rows, columns, remedy = list(rows), {}, "Save as .jsonl."
    for name in dict.fromkeys(key for row in rows for key in row):
        values = [row.get(name) for row in rows]
        try:
            columns[name] = arrow.array(values)
            parquet.write_table(arrow.table({name: columns[name][:0]}), arrow.BufferOutputStream())
        except (arrow.ArrowException, OverflowError, UnicodeError) as error:
            raise DataError(f"cannot hold the field {name!r} ({error}). {remedy}", place=path) from None
        if name in _RENDERED and any(map(_differ, values, columns[name].to_pylist())):
            raise DataError(
                f"Parquet would give all the objects in {name!r} the same keys and types, which tool calls "
                f"do not have, so a trainer would render them differently. {remedy}",
                place=path,
            )
    parquet.write_table(arrow.table(columns), file)


def _differ(given: Any, stored: Any) -> bool:
    """Whether a template could tell them apart. It shows the order of any keys but a message's own."""
    if isinstance(given, list):
        return any(map(_differ, given, stored))
    if isinstance(given, dict) and "role" in given:
        return repr(sorted(given.items())) != repr(sorted(stored.items()))
    return repr(given) != repr(stored)
