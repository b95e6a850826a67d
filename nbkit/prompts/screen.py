"""Which rows a dataset leaves out, as bad or as too long.

Every row is checked on opening, so that none stops a run hours in and no later step has to skip one. That
is what lets every rank agree on the batches without a word.
"""

import contextlib
import json
from dataclasses import asdict, dataclass, field

from nbkit.core.errors import DataError, warn
from nbkit.core.files import cache_path, write_text
from nbkit.formats.chat import Chat
from nbkit.formats.records import BadRow
from nbkit.prompts.index import Rows
from nbkit.prompts.render import Renderer, read_prompt

MOST_DROPPED = 0.1  # of the rows, unless `overlong` was chosen
_CACHED_BYTES = 4 << 20  # less is quicker to check again than a tokenizer is to identify


@dataclass
class LeftOut:
    bad: list[int] = field(default_factory=list)
    long: list[int] = field(default_factory=list)
    first_bad: str = ""  # its place and cause
    first_long: str = ""


def screen(rows: Rows, renderer: Renderer, limit: int, overlong: str | None, skips: bool) -> LeftOut:
    """The rows to leave out, which a warning counts. If they cannot be left out, it is an error."""
    path = None
    if rows.size >= _CACHED_BYTES and rows.selection is None:
        data = [(file.name, file.stamp, file.digest) for file in rows.files]
        settings = renderer.settings(), renderer.tokenizer.checksum, limit, overlong, skips
        settings += (renderer.lenient,)
        path = cache_path("screens", [], data, settings)
    if path and path.exists():
        found = LeftOut(**json.loads(path.read_bytes()))
    else:
        found = _check_rows(rows, renderer, limit, overlong, skips)
        if path:
            with contextlib.suppress(OSError):  # it is only a cache
                write_text(path, json.dumps(asdict(found)))
    _report(found, len(rows), limit, overlong)
    return found


def _check_rows(rows: Rows, renderer: Renderer, limit: int, overlong: str | None, skips: bool) -> LeftOut:
    # A token takes at least a byte, but for one that some tokenizers put before a text.
    room = limit - len(renderer.before) - len(renderer.after) - 1
    found, has_chats = LeftOut(), False
    for indices in rows.chunks("Checking prompts"):
        to_measure = {}
        for index, row in zip(indices.tolist(), rows.read(indices), strict=True):
            try:
                prompt = read_prompt(row.record(), renderer.field, row.file.unit, renderer.lenient)
                renderer.render(prompt)
            except BadRow as fault:
                if not (skips and fault.can_skip):
                    raise fault.at(row.place) from None
                found.bad.append(index)
                found.first_bad = found.first_bad or f"{row.place}: {fault}"
                continue
            has_chats = has_chats or isinstance(prompt.content, Chat)
            surely_fits = len(prompt.text) <= room and prompt.text.isascii()
            if not surely_fits and (prompt.has_answer if overlong is None else overlong != "truncate"):
                to_measure[index] = prompt
        renderer.encode(list(to_measure.values()))
        for index, prompt in to_measure.items():
            if len(prompt.ids) > limit:
                found.long.append(index)
                if not found.first_long:
                    found.first_long = f"{rows[index].place}: it has {len(prompt.ids):,} tokens."
    if len(found.bad) == len(rows):
        raise DataError(f"No row is usable. {found.first_bad}")
    if renderer.chat_arguments and not has_chats:
        raise ValueError(
            f"{renderer.chat_arguments} would have no effect, as no prompt is a chat. "
            "Set as_chat=True to render plain text as a user's turn."
        )
    return found


def _report(found: LeftOut, total: int, limit: int, overlong: str | None) -> None:
    bad, long = len(found.bad), len(found.long)
    share, why = f"{long:,} of {total:,} prompts", f"longer than max_seq_length={limit}"
    too_long = f"{share} are {why}. The first is {found.first_long}"
    if overlong is None and long > MOST_DROPPED * (total - bad):
        raise DataError(
            f"{too_long} They have answers, which a cut prompt would no longer lead to. Raise the limit, or "
            'set overlong="drop" to leave them out, or overlong="truncate" to cut them.'
        )
    if long and (overlong == "error" or bad + long == total):
        raise DataError(f"{too_long} Raise the limit, or choose another overlong=.")
    if bad:
        warn(f"Skipped {bad:,} of {total:,} rows as bad. The first is {found.first_bad}")
    if long:
        warn(f"Dropped {share} as {why}. The first is {found.first_long}")
