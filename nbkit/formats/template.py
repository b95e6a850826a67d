"""Chats as text. transformers renders the template; this prepares its input and explains its failures."""

import contextlib
import copy
import itertools
import os
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from nbkit.core.errors import DataError, import_extra, near_match
from nbkit.core.files import StrPath
from nbkit.formats.chat import Chat, Message, check_unicode, decoded, text_of
from nbkit.formats.records import BadRow
from nbkit.formats.text import read_text
from nbkit.formats.tokenizer import Tokenizer

# Arguments of apply_chat_template that act whatever the template reads, and those that only we may set.
_ACT_BY_THEMSELVES = ("add_generation_prompt", "continue_final_message", "chat_template")
_NOT_FOR_ROWS = {"chat_template", "add_generation_prompt", "tokenize", "padding", "truncation", "max_length"}
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(?:end)?generation(?=\s*[-+]?%\})")
_EDGE = "\ufdd0\ufdd1"  # noncharacters, which Unicode keeps for a program's own use
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}},
}


class Template:
    """`source` is Jinja text, a file of it, or the name of one of the tokenizer's. None is its usual one.

    `options` go to the template, and win over a chat's own.
    """

    def __init__(self, tokenizer: Tokenizer, source: StrPath | None, options: Mapping[str, Any]) -> None:
        self.tokenizer, self.options = tokenizer, dict(options)
        self.source = tokenizer.chat_template
        self.name = f"the chat template of {tokenizer.name}"  # for messages
        if source is not None:
            self.name = "the chat template" + ("" if "{{" in os.fspath(source) else f" {source}")
            self.source = self.options["chat_template"] = _find(os.fspath(source), _by_name(self.source))
        for name in self.options:
            if self.source and name not in _ACT_BY_THEMSELVES and name not in self._names:
                raise ValueError(
                    f"the template option {name!r}{near_match(name, self._names)} would have no effect, "
                    "as the chat template never reads it. Leave it out."
                )

    def ignored(self, chat: Chat) -> list[str]:
        """What of the chat the template never reads: tools, calls, options, or the turns of a rarer role."""
        row = {"tools": chat.tools, **chat.options}
        given = [name for name in row if row[name] not in (None, "", []) and name not in self.options]
        unread = [name for name in given if name in _NOT_FOR_ROWS or name not in self._names]
        if any(each.get("tool_calls") for each in chat.messages) and "tool_calls" not in str(self.source):
            unread.append("tool_calls")
        for role in sorted({each["role"] for each in chat.messages} - {"system", "user", "assistant"}):
            reworded = [each | {"content": _EDGE} if each["role"] == role else each for each in chat.messages]
            with contextlib.suppress(BadRow):  # which shows that it reads them
                if self.render(chat._replace(messages=reworded)) == self.render(chat):
                    unread.append(f"turns from {role!r}")
        return unread

    def render(self, chat: Chat, **options: Any) -> str:
        return check_unicode(self._apply(self._engine, self.plain(chat), tokenize=False, **options))

    def generation_spans(self, chat: Chat) -> list[tuple[int, int]]:
        """Where in the rendered chat the template's `{% generation %}` blocks start and stop."""
        text = self.render(chat)
        source = self._engine.get_chat_template(self.options.get("chat_template"), chat.tools)
        # Each tag becomes a block that writes an edge, and treats the whitespace around it as the tag did.
        showing_edges = _GENERATION_TAG.sub(rf"\1if true %}}{_EDGE}{{% endif", source)
        pieces = self.render(chat, chat_template=showing_edges).split(_EDGE)
        if "".join(pieces) != text:
            return []
        edges = list(itertools.accumulate(map(len, pieces[:-1])))
        return list(zip(edges[::2], edges[1::2], strict=False))

    @property
    def sanitises(self) -> bool:
        """Whether the tokenizer is set to keep special tokens in messages as text, which rendering loses."""
        return getattr(self._engine, "sanitize_control_tokens", False)

    def sanitised_ids(self, chat: Chat) -> list[int]:
        return self._apply(self._own_engine, self.plain(chat), return_dict=False)

    def plain(self, chat: Chat) -> Chat:
        """The chat with its parts and its calls' arguments in the form that this template takes."""
        messages = []
        for message in chat.messages:
            plain = message
            if isinstance(message["content"], list) and not self._takes_parts:
                plain = plain | {"content": text_of(message)}
            if message.get("tool_calls") == []:  # as servers log it, and many templates take it for a call
                plain = {key: value for key, value in plain.items() if key != "tool_calls"}
            elif message.get("tool_calls") and self._takes_argument_objects:
                plain = plain | {"tool_calls": list(map(_with_argument_object, message["tool_calls"]))}
            messages.append(plain)
        return chat if messages == chat.messages else chat._replace(messages=messages)

    def _apply(self, engine: Any, chat: Chat, **output: Any) -> Any:
        own = {name: value for name, value in chat.options.items() if name not in _NOT_FOR_ROWS}
        options = {"tools": chat.tools, **own, **self.options, **output}
        if chat.prefill or options.get("continue_final_message"):  # which a row with no prefill cannot obey
            options |= {"continue_final_message": chat.prefill, "add_generation_prompt": not chat.prefill}
        try:
            return engine.apply_chat_template(chat.messages, **options)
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
    def _names(self) -> set[str]:
        """Every name in the template's code, as against its text and comments."""
        jinja2 = import_extra("jinja2", "chat", "Rendering a chat template")
        templates = _by_name(self.source)
        chosen = self.options.get("chat_template")
        sources = [templates.get(chosen, chosen)] if chosen else templates.values()
        try:
            tokens = [token for source in sources for token in jinja2.Environment().lex(source)]
        except jinja2.TemplateSyntaxError as error:
            raise DataError(f"The chat template is not valid Jinja ({error}). Mend it.") from None
        return {text for _, kind, text in tokens if kind == "name"}

    @cached_property
    def _takes_parts(self) -> bool:
        """A template that does not would fail on a list of parts, or print it as Python."""
        text = self._probe({"role": "user", "content": [{"type": "text", "text": "a probe"}]})
        return "a probe" in text and not ("a probe'}" in text or 'a probe"}' in text)

    @cached_property
    def _takes_argument_objects(self) -> bool:
        """Most templates do, and would quote JSON text a second time. A few take only the text."""
        function = {"name": "f", "arguments": {"key": "a probe"}}
        call = {"id": "123456789", "type": "function", "function": function}  # Mistral's ids are this long
        text = self._probe(
            {"role": "user", "content": "a"}, {"role": "assistant", "content": "", "tool_calls": [call]}
        )
        return "a probe" in text and "a probe'}" not in text

    def _probe(self, *messages: Message) -> str:
        for tools in (None, [_PROBE_TOOL]):  # tools may select another of the tokenizer's templates
            with contextlib.suppress(BadRow):
                text = self._apply(self._engine, Chat(list(messages), tools), tokenize=False)
                if "a probe" in text:
                    return text
        return ""


def _by_name(templates: Any) -> dict[str, str]:
    """A tokenizer holds one template, a mapping of them, or the list that its config file has."""
    if isinstance(templates, list):
        return {entry["name"]: entry["template"] for entry in templates}
    return {"default": templates} if isinstance(templates, str) else templates or {}


def _find(source: str, named: dict[str, str]) -> str:
    if "{{" in source:
        return source
    if source not in named and not os.path.exists(os.path.expanduser(source)):
        raise DataError(f"chat_template={source!r} is not Jinja text, a file, or one of {list(named)}.")
    return named.get(source) or read_text(source)


def _with_argument_object(call: Any) -> Any:
    if not isinstance(call, dict):
        return call
    if "function" in call:
        return call | {"function": _with_argument_object(call["function"])}
    return call | {"arguments": decoded(call["arguments"])} if "arguments" in call else call
