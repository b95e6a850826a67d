"""From a record to token ids: the prompt's field, the chat template, and one BOS."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nbkit.core.files import StrPath
from nbkit.formats.chat import SYSTEM_ROLES, Chat, Message, text_of
from nbkit.formats.fields import EmptyField, Field, check_field, content_of
from nbkit.formats.template import Template
from nbkit.formats.tokenizer import Tokenizer


@dataclass(slots=True)
class Prompt:
    record: dict[str, Any]
    content: str | Chat
    first_of_several: bool = False
    special: str = ""  # a special token that the user's own text spells out
    text: str = ""  # as rendered
    ids: Sequence[int] = ()
    cut: bool = False
    answer: Sequence[Message] = ()  # the assistant's closing turns, which are kept out of `content`

    @property
    def user_text(self) -> str:
        """What the record says, without any template or the assistant's earlier turns."""
        if isinstance(self.content, str):
            return self.content
        return "\n".join(
            text_of(message) for message in self.content.messages if message["role"] != "assistant"
        )


def read_prompt(record: dict[str, Any], field: Field, unit: str = "") -> Prompt:
    content = content_of(record, field, unit)
    if isinstance(content, str):
        return Prompt(record, content)
    if isinstance(content, list):  # the later turns follow answers that the model has yet to give
        return Prompt(record, content[0], first_of_several=len(content) > 1)
    asking = (message for message in content.messages if message["role"] not in (*SYSTEM_ROLES, "assistant"))
    if not any(text_of(message).strip() for message in asking):
        raise EmptyField("the chat's user turns are empty or missing. Fill one in.")
    chat, answer = _split_answer(content)
    return Prompt(record, chat, answer=answer)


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
    def __init__(
        self,
        tokenizer: Any,
        *,
        field: Field = None,
        as_chat: bool = False,
        system_prompt: str | None = None,
        chat_template: StrPath | None = None,
        template_options: Mapping[str, Any] | None = None,
    ) -> None:
        options = template_options or {}
        if options.get("continue_final_message") and options.get("add_generation_prompt"):
            raise ValueError("give continue_final_message or add_generation_prompt, not both")
        self.field = check_field(field)
        self.tokenizer = Tokenizer(tokenizer)
        given = {"chat_template": chat_template, "template_options": template_options}
        self.chat_arguments = [name for name, value in given.items() if value]
        self._continues = options.get("continue_final_message")  # None leaves it to each row
        self.as_chat = as_chat or system_prompt is not None
        self.system_prompt = system_prompt
        self.template = Template(self.tokenizer, chat_template, {"add_generation_prompt": True, **options})
        self._markers = self.tokenizer.markers(self.template.source)
        # What the tokenizer puts around a plain text. A template writes its own.
        [bare] = self.tokenizer.encode(["a"], add_special_tokens=False)
        [framed] = self.tokenizer.encode(["a"], add_special_tokens=True)
        start = framed.index(bare[0]) if bare else 0
        self.before, self.after = framed[:start], framed[start + len(bare) :]

    def prepare(self, prompt: Prompt) -> None:
        """Note a special token in its text, and make it the chat that the settings ask for."""
        marker = self._markers.search(prompt.user_text)
        if marker:
            prompt.special = marker[0]
        if isinstance(prompt.content, str) and self.as_chat:
            prompt.content = Chat([{"role": "user", "content": prompt.content}])
        if isinstance(prompt.content, Chat):
            if self._continues is not None:
                whole = [*prompt.content.messages, *prompt.answer]
                chat = prompt.content._replace(messages=whole, prefill=self._continues)
                prompt.content, prompt.answer = _split_answer(chat)
            messages = prompt.content.messages
            if self.system_prompt is not None and messages[0]["role"] not in SYSTEM_ROLES:
                messages.insert(0, {"role": "system", "content": self.system_prompt})

    def render(self, content: str | Chat) -> str:
        return content if isinstance(content, str) else self.template.render(content)

    def encode(self, prompts: Sequence[Prompt]) -> None:
        """Set the ids of prompts that are rendered already."""
        before, after = self.before, self.after
        encoded = self.tokenizer.encode([prompt.text for prompt in prompts])
        for prompt, ids in zip(prompts, encoded, strict=True):
            if ids and (before or after) and isinstance(prompt.content, str):
                if ids[: len(before)] != before:  # a text may spell out its own BOS
                    ids = before + ids
                ids = ids + after
            elif prompt.special and isinstance(prompt.content, Chat) and self.template.sanitises:
                ids = self.template.sanitised_ids(prompt.content)
            prompt.ids = ids
