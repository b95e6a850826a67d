"""From a row to token ids: the prompt's field, its answer kept apart, the chat template, and one BOS."""

import dataclasses
import hashlib
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nbkit.core.files import StrPath
from nbkit.core.names import fold
from nbkit.formats.chat import SYSTEM_ROLES, Chat, Message, text_of
from nbkit.formats.fields import ANSWER_FIELDS, EmptyField, Field, Location, check_field, prompt_of
from nbkit.formats.records import BadRow, Record
from nbkit.formats.template import Template
from nbkit.formats.tokenizer import Tokenizer
from nbkit.prompts.index import Row

TRUTH_FIELDS = ("ground_truth", "reward_model", "final_answer", "answer", "solution", "label", "target")
# Beside those, what public datasets call the thing that a completion is graded against.
_GRADING_FIELD = re.compile(
    r".*(answer|solution|truth).*|gold|reference|verification_info|tests?(_list|_cases)?"
)
_OR_KEEP = 'or set on_bad_line="keep" to go on without.'
_NO_IDS = np.empty(0, np.uint32)


@dataclasses.dataclass(slots=True)
class Prompt:
    record: Record
    content: str | Chat
    # What of the record the content was made of. Lists here would set off full garbage collections.
    used: tuple[Location, ...]
    answer: Sequence[Message] = ()  # the assistant's closing turns, which are kept out of `content`
    notes: dict[str, str] = dataclasses.field(default_factory=dict)  # what a user should know, by kind
    text: str = ""  # as rendered
    ids: np.ndarray = dataclasses.field(default_factory=lambda: _NO_IDS)

    @property
    def has_answer(self) -> bool:
        return bool(self.answer) or self._holds_answer(self.record, ())

    def _holds_answer(self, fields: Record, path: Location) -> bool:
        for key, value in fields.items():
            if (*path, key) not in self.used and value not in (None, "", [], {}):
                if fold(key) in (*TRUTH_FIELDS, *ANSWER_FIELDS) or _GRADING_FIELD.fullmatch(fold(key)):
                    return True
                if isinstance(value, dict) and self._holds_answer(value, (*path, key)):
                    return True
        return False


def truth_of(record: Record) -> Any:
    """What a reward function would compare with, or None if the record has no usual field for it."""
    fields = {fold(key): value for key, value in record.items() if value is not None}
    value = next((fields[name] for name in TRUTH_FIELDS if name in fields), None)
    return value.get("ground_truth", value) if isinstance(value, dict) else value  # as in verl's layout


def read_prompt(record: Record, field: Field, unit: str = "", lenient: bool = False) -> Prompt:
    used: list[Location] = []
    content = prompt_of(record, field, unit, used)
    if isinstance(content, str):
        return Prompt(record, content, tuple(used))
    if isinstance(content, list):  # the later turns follow answers that the model has yet to give
        notes = {"first_turn": ""} if len(content) > 1 else {}
        return Prompt(record, content[0], ((*used[0], 0),), notes=notes)
    asking = [turn for turn in content.messages if turn["role"] not in (*SYSTEM_ROLES, "assistant")]
    if not any(text_of(turn).strip() for turn in asking):
        raise EmptyField("the user's turns are empty or missing. Fill one in.")
    if not lenient and asking[-1]["role"] == "user" and not text_of(asking[-1]).strip():
        raise EmptyField(f"the user's last turn is empty, so the chat asks nothing. Fill it in, {_OR_KEEP}")
    chat, answer = _split_answer(content)
    return Prompt(record, chat, tuple(used), answer)


def _split_answer(chat: Chat) -> tuple[Chat, list[Message]]:
    """The assistant's closing turns are the answer, unless the chat is to go on from what the last says."""
    messages, last = chat.messages, chat.messages[-1]
    begun = last.get(chat.prefill) if isinstance(chat.prefill, str) else text_of(last)
    if chat.prefill and last["role"] == "assistant" and begun and not last.get("tool_calls"):
        return chat, []
    end = len(messages)
    while messages[end - 1]["role"] == "assistant":
        end -= 1
    return chat._replace(messages=messages[:end], prefill=False), messages[end:]


class Renderer:
    """`read` makes a prompt of a row, with its text, and `encode` sets its ids."""

    def __init__(
        self,
        tokenizer: Any,
        *,
        field: Field = None,
        as_chat: bool = False,
        system_prompt: str | None = None,
        chat_template: StrPath | None = None,
        template_options: Mapping[str, Any] | None = None,
        on_bad_line: str = "error",
    ) -> None:
        self.lenient = on_bad_line == "keep"
        options = template_options or {}
        if options.get("continue_final_message") and options.get("add_generation_prompt"):
            raise ValueError("give continue_final_message or add_generation_prompt, not both")
        self.field = check_field(field)
        self.tokenizer = Tokenizer(tokenizer)
        given = {"chat_template": chat_template, "template_options": template_options}
        self.chat_arguments = " and ".join(name for name, value in given.items() if value)
        self.as_chat = as_chat or system_prompt is not None
        self.system_prompt = system_prompt
        self.template = Template(self.tokenizer, chat_template, {"add_generation_prompt": True, **options})
        self.before, self.after = self.tokenizer.frame  # of a plain text. A template writes its own.
        self._continues = options.get("continue_final_message")  # None leaves it to each row
        self._markers = self.tokenizer.markers(self.template.source)

    def settings(self) -> dict[str, Any]:
        """All that turns a record into text, as plain JSON. Saved states hold these keys, as worded."""
        template = self.template
        recipe = [
            template.source,
            sorted(template.options.items()),
            self.tokenizer.named_tokens.get("bos_token"),
        ]
        return {
            "field": self.field,
            "as_chat": self.as_chat,
            "system_prompt": self.system_prompt,
            "the chat template": hashlib.sha256(repr(recipe).encode()).hexdigest()[:16],
        }

    def read(self, row: Row) -> Prompt:
        """The row's prompt, rendered, and with notes of what is odd in it. It may raise BadRow."""
        prompt = read_prompt(row.record(), self.field, row.file.unit, self.lenient)
        said = prompt.content
        if isinstance(said, Chat):  # an assistant's turn rightly holds a template's tags, such as <think>
            said = "\n".join(text_of(turn) for turn in said.messages if turn["role"] != "assistant")
        if marker := self._markers.search(said):
            prompt.notes["special_text"] = marker[0]
        self.render(prompt)
        return prompt

    def render(self, prompt: Prompt) -> None:
        """Make it the chat that the settings ask for, and set its text."""
        content = prompt.content
        if isinstance(content, str) and not self.as_chat:
            prompt.text = content
            return
        chat = Chat([{"role": "user", "content": content}]) if isinstance(content, str) else content
        if self._continues is not None:
            whole = chat._replace(messages=[*chat.messages, *prompt.answer], prefill=self._continues)
            chat, prompt.answer = _split_answer(whole)
        if self.system_prompt is not None and chat.messages[0]["role"] not in SYSTEM_ROLES:
            chat.messages.insert(0, {"role": "system", "content": self.system_prompt})
        prompt.content, prompt.text = chat, self.template.render(chat)
        if not self.lenient and (ignored := self.template.ignored(chat)):
            raise BadRow(
                f"{self.template.name} never reads the row's {' or '.join(ignored)}, so the model would not "
                f"see that. Give a chat_template= that does, {_OR_KEEP}"
            )

    def encode(self, prompts: Sequence[Prompt], total: int = 0) -> None:
        """Set the ids of prompts that have their text. The `total` of such prompts chooses the engine."""
        texts = [prompt.text for prompt in prompts]
        if texts and total:
            self.tokenizer.expect(sum(map(len, texts)) * total // len(texts))
        flat, edges = self.tokenizer.encode_flat(texts)
        before, after = (np.array(ids, np.uint32) for ids in (self.before, self.after))
        is_framed = bool(self.before or self.after)
        for prompt, (start, stop) in zip(prompts, itertools.pairwise(edges.tolist()), strict=True):
            ids = flat[start:stop]
            if isinstance(prompt.content, Chat):
                if "special_text" in prompt.notes and self.template.sanitises:
                    ids = np.array(self.template.sanitised_ids(prompt.content), np.uint32)
            elif is_framed and start < stop:
                has_its_own = ids[: len(before)].tolist() == self.before  # a text may spell out its BOS
                ids = np.concatenate([ids, after] if has_its_own else [before, ids, after])
            prompt.ids = ids

    def with_content(self, prompt: Prompt, content: str | Chat) -> Prompt:
        """A copy of the prompt with other content, rendered and encoded."""
        text = content if isinstance(content, str) else self.template.render(content)
        other = dataclasses.replace(prompt, content=content, text=text)
        self.encode([other])
        return other
