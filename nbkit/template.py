"""Chats as text. transformers renders the template; this prepares its input and explains its failures."""

import copy
import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from nbkit.errors import DataError
from nbkit.fields import Chat, check_unicode, text_of
from nbkit.files import StrPath
from nbkit.records import BadRow
from nbkit.text import read_text
from nbkit.tokenizer import Tokenizer


class Template:
    """`source` is Jinja text or a file of it; None is the tokenizer's. `options` go to the template."""

    def __init__(self, tokenizer: Tokenizer, source: StrPath | None, options: Mapping[str, Any]) -> None:
        self.tokenizer, self.options = tokenizer, dict(options)
        self.source = tokenizer.chat_template
        if source is not None:
            text = os.fspath(source)
            self.source = self.options["chat_template"] = text if "{{" in text else read_text(text)

    def render(self, chat: Chat) -> str:
        return check_unicode(self._apply(self._engine, self._plain(chat), tokenize=False))

    @property
    def sanitises(self) -> bool:
        """Whether the tokenizer is set to keep special tokens in messages as text, which rendering loses."""
        return getattr(self._engine, "sanitize_control_tokens", False)

    def sanitised_ids(self, chat: Chat) -> list[int]:
        return self._apply(self._own_engine, self._plain(chat), return_dict=False)

    def _plain(self, chat: Chat) -> Chat:
        if not any(isinstance(message["content"], list) for message in chat.messages) or self._takes_parts:
            return chat
        flat = [m | {"content": text_of(m)} if isinstance(m["content"], list) else m for m in chat.messages]
        return chat._replace(messages=flat)

    def _apply(self, engine: Any, chat: Chat, **options: Any) -> Any:
        try:
            return engine.apply_chat_template(
                chat.messages, **{"tools": chat.tools, **self.options, **options}
            )
        except ImportError:
            raise
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRow(f"the chat template refuses this chat ({error}). Mend one of them.") from error

    @cached_property
    def _engine(self) -> Any:
        if not self.source:
            raise DataError(
                f"The tokenizer {self.tokenizer.name} has no chat template, which messages, as_chat and "
                "system_prompt need. Use an instruct model's tokenizer, or supply one: chat_template= takes "
                "Jinja text or a file."
            )
        return self.tokenizer.for_chats()

    @cached_property
    def _own_engine(self) -> Any:
        return copy.deepcopy(self._engine)  # tokenising resets the truncation and padding of the caller's

    @cached_property
    def _takes_parts(self) -> bool:
        """A template that does not would fail on a list of parts, or print it as Python."""
        try:
            probe = Chat([{"role": "user", "content": [{"type": "text", "text": "a probe"}]}])
            text = self._apply(self._engine, probe, tokenize=False)
        except BadRow:
            return False
        return "a probe" in text and not ("a probe'}" in text or 'a probe"}' in text)
