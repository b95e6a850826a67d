"""From a record to token ids: the prompt's field, the chat template, and one BOS."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nbkit.fields import Chat, EmptyField, content_of, text_of
from nbkit.files import StrPath
from nbkit.template import Template
from nbkit.tokenizer import Tokenizer

SYSTEM_ROLES = ("system", "developer")


@dataclass(slots=True)
class Prompt:
    record: dict[str, Any]
    content: str | Chat
    first_of_several: bool = False
    special: str = ""  # a special token that the user's own text spells out
    text: str = ""  # as rendered
    ids: Sequence[int] = ()
    cut: bool = False

    @property
    def user_text(self) -> str:
        """What the record says, without any template or the assistant's earlier turns."""
        if isinstance(self.content, str):
            return self.content
        return "\n".join(
            text_of(message) for message in self.content.messages if message["role"] != "assistant"
        )


def read_prompt(record: dict[str, Any], field: str | None) -> Prompt:
    content = content_of(record, field)
    if isinstance(content, str):
        return Prompt(record, content)
    if isinstance(content, list):  # the later turns follow answers that the model has yet to give
        return Prompt(record, content[0], first_of_several=len(content) > 1)
    messages = content.messages
    while messages and messages[-1]["role"] == "assistant":  # the answer
        messages.pop()
    asking = (message for message in messages if message["role"] not in (*SYSTEM_ROLES, "assistant"))
    if not any(text_of(message).strip() for message in asking):
        raise EmptyField("the chat's user turns are empty or missing. Fill one in.")
    return Prompt(record, content)


class Renderer:
    def __init__(
        self,
        tokenizer: Any,
        *,
        field: str | None = None,
        as_chat: bool = False,
        system_prompt: str | None = None,
        chat_template: StrPath | None = None,
        template_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(field, str | None) or field == "":
            raise ValueError(
                f'field must be a name such as "question" or a path such as "turns.0", not {field!r}'
            )
        self.tokenizer, self.field = Tokenizer(tokenizer), field
        self.as_chat, self.system_prompt = as_chat or system_prompt is not None, system_prompt
        self.template = Template(
            self.tokenizer, chat_template, {"add_generation_prompt": True, **(template_options or {})}
        )
        self._markers = self.tokenizer.markers(self.template.source)
        # What the tokenizer puts around a plain text. A template writes its own.
        [bare], [framed] = (self.tokenizer.encode(["a"], add_special_tokens=on) for on in (False, True))
        start = framed.index(bare[0]) if bare else 0
        self.before, self.after = framed[:start], framed[start + len(bare) :]

    def read(self, record: dict[str, Any]) -> Prompt:
        prompt = read_prompt(record, self.field)
        if found := self._markers.search(prompt.user_text):
            prompt.special = found[0]
        if isinstance(prompt.content, str) and self.as_chat:
            prompt.content = Chat([{"role": "user", "content": prompt.content}])
        if isinstance(prompt.content, Chat):
            messages = prompt.content.messages
            if self.system_prompt is not None and messages[0]["role"] not in SYSTEM_ROLES:
                messages.insert(0, {"role": "system", "content": self.system_prompt})
        return prompt

    def render(self, content: str | Chat) -> str:
        return content if isinstance(content, str) else self.template.render(content)

    def encode(self, prompts: Sequence[Prompt]) -> None:
        """Set the ids of prompts that are rendered already."""
        before, after = self.before, self.after
        for prompt, ids in zip(prompts, self.tokenizer.encode([p.text for p in prompts]), strict=True):
            if ids and (before or after) and isinstance(prompt.content, str):
                ids = (ids if ids[: len(before)] == before else before + ids) + after
            elif prompt.special and isinstance(prompt.content, Chat) and self.template.sanitises:
                ids = self.template.sanitised_ids(prompt.content)
            prompt.ids = ids
