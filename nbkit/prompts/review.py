"""What a sample of the rows says about the settings: fields passed over, and options with no effect."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nbkit.core.errors import some, warn
from nbkit.formats.chat import Chat
from nbkit.formats.fields import ROWS_SEARCHED, Content, Field, Location, content_of, passed_over
from nbkit.formats.records import BadRow, parse
from nbkit.prompts.render import Renderer
from nbkit.prompts.rows import Rows

_SAMPLE = 64


class _Row(NamedTuple):
    place: str
    record: dict[str, Any]
    content: Content
    used: list[Location]


def review(rows: Rows, renderer: Renderer) -> None:
    """Refuse chat options that no row has a use for, and warn of what the prompts leave out."""
    check_options(rows, renderer)
    notice = passed_over_notice(rows, renderer.field, renderer)
    if notice:
        warn(notice)


def check_options(rows: Rows, renderer: Renderer) -> None:
    if not renderer.chat_arguments:
        return
    wants_prefill = bool(renderer.template.options.get("continue_final_message"))
    has_rows = has_chats = False
    for row in _sample(rows, renderer.field, ROWS_SEARCHED):
        has_rows = True
        has_chats = has_chats or renderer.as_chat or isinstance(row.content, Chat)
        is_answered = isinstance(row.content, Chat) and row.content.messages[-1]["role"] == "assistant"
        if has_chats and (is_answered or not wants_prefill):
            return
    among = f" among the {ROWS_SEARCHED:,} that were looked at" if len(rows) > ROWS_SEARCHED else ""
    if has_chats:
        raise ValueError(
            f"continue_final_message has no effect, as no chat{among} ends in an assistant's turn. "
            "Leave it out."
        )
    if has_rows:
        raise ValueError(
            f"{' and '.join(renderer.chat_arguments)} would have no effect, as no prompt{among} is a chat. "
            "Set as_chat=True to render plain text as a user's turn."
        )


def passed_over_notice(
    rows: Rows, field: Field, renderer: Renderer | None, apart_from: str = ""
) -> str | None:
    """`apart_from` is something that the template ignores and that the caller reports itself."""
    places: dict[str, str] = {}
    for row in _sample(rows, field, rows.chunk_size(_SAMPLE)):
        names = passed_over(row.record, row.content, row.used, is_named=field is not None, is_prompt=True)
        if renderer and isinstance(row.content, Chat):
            names += [repr(name) for name in renderer.template.ignored(row.content) if name != apart_from]
        for name in names:
            places.setdefault(name, row.place)
    if not places:
        return None
    return (
        f"The prompts pass over {some(places, 10)}, as at {next(iter(places.values()))}. "
        "If the model should see that, name the prompt with field=, or list several fields to join. "
        "Tools and template options need a chat, and a template that reads them."
    )


def _sample(rows: Rows, field: Field, most: int) -> Iterator[_Row]:
    """The usable ones among the files' first and last rows and `most` others, the same on every rank."""
    others = np.random.default_rng(0).choice(len(rows), min(most, len(rows)), replace=False)
    chosen = np.union1d(rows.ends()[: 4 * _SAMPLE], others)
    size = rows.chunk_size(_SAMPLE)
    for start in range(0, len(chosen), size):
        for file, number, data in rows.read(chosen[start : start + size]):
            used: list[Location] = []
            with contextlib.suppress(BadRow):  # reported where the row is read
                record = parse(data.partition(b"\n")[0], file.footer.unit)
                content = content_of(record, field, file.footer.unit, used)
                yield _Row(file.place(number), record, content, used)
