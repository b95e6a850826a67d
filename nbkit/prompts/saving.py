"""Writing a dataset's prompts for another trainer, and saying where that would treat them differently."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from nbkit.core.errors import DataError, check_choice, warn
from nbkit.core.files import StrPath, local_path
from nbkit.formats.chat import Chat
from nbkit.formats.records import write_records
from nbkit.prompts.layouts import LAYOUTS, TRUTH_FIELDS, Record, other_fields, trl_row, truth_of, verl_row
from nbkit.prompts.reader import PromptReader
from nbkit.prompts.render import Prompt
from nbkit.prompts.truncate import cut_content

_NOTICES = {
    "cut": "were truncated to max_seq_length={limit}.",
    "wrapped": (
        "are plain text, and were saved as a user's turn because verl reads only chats. Its chat template "
        "will make them longer: set as_chat=True to cut them to fit that."
    ),
    "no truth": f"have none of the fields {', '.join(TRUTH_FIELDS)}, so their ground_truth is null.",
    "setup": (
        "have tools or template options of their own. They are saved, but the trainer takes those from "
        "its own settings."
    ),
    "prefill": "end in an assistant's turn to go on from. The trainer may close it and begin another.",
}


def save(reader: PromptReader, path: StrPath, layout: str) -> None:
    check_choice("layout", layout, LAYOUTS)
    target = local_path(path)
    if any(os.path.realpath(target) == file.real_path for file in reader.rows.files):
        raise DataError("the prompts are read from this file. Save them under another name.", place=target)
    rows = _Rows(reader, layout)
    write_records(target, rows.chunks())
    for kind, count in rows.counts.items():
        notice = _NOTICES[kind].format(limit=reader.limit)
        warn(f"{target}: {count:,} of {len(reader):,} prompts {notice}")
    if reader.renderer.chat_arguments:
        arguments = " and ".join(reader.renderer.chat_arguments)
        warn(f"{target} holds messages, not rendered text, so give the trainer the same {arguments}.")


class _Rows:
    """The rows to write, with counts of those that need a notice."""

    def __init__(self, reader: PromptReader, layout: str) -> None:
        self._reader, self._layout = reader, layout
        self._kinds: set[type] = set()
        self.counts: Counter[str] = Counter()

    def chunks(self) -> Iterator[list[Record]]:
        for rows in self._reader.in_order("Saving prompts"):
            prompts = self._reader.chunk(rows).prompts
            yield [self._row(row, prompt) for row, prompt in zip(rows.tolist(), prompts, strict=True)]

    def _row(self, row: int, prompt: Prompt) -> Record:
        reader = self._reader
        file = reader.rows.file_of(row)
        content = self._content(row, prompt)
        others = other_fields(prompt, reader.renderer.field, file.footer.unit)
        if self._layout == "trl":
            self._kinds.add(type(content))
            if len(self._kinds) > 1:
                raise DataError(
                    "some prompts are chats and some plain text, and TRL takes one kind. Set as_chat=True.",
                    place=reader.rows.place(row),
                )
            return trl_row(content, others)
        if isinstance(content, str):
            content = Chat([{"role": "user", "content": content}])
            self.counts["wrapped"] += 1
        if truth_of(others) is None:
            self.counts["no truth"] += 1
        return verl_row(content, others, Path(file.name).name.partition(".")[0].strip("<>"), row)

    def _content(self, row: int, prompt: Prompt) -> str | Chat:
        reader, renderer = self._reader, self._reader.renderer
        content: str | Chat | None = prompt.content
        if prompt.cut:
            self.counts["cut"] += 1
            renderer.encode([prompt])  # whole again
            if len(prompt.ids) > reader.limit:
                content = cut_content(prompt, reader.limit, reader.truncation_side, renderer)
        if content is None:
            raise DataError(
                f'no text of it fits max_seq_length={reader.limit}. Raise that, or set overlong="drop".',
                place=reader.rows.place(row),
            )
        if isinstance(content, str):
            return content
        if content.tools or content.options:
            self.counts["setup"] += 1
        if content.prefill:
            self.counts["prefill"] += 1
        return renderer.template.plain(content)
