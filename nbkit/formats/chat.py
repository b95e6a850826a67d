"""Messages and tools in the one shape that templates take, from the shapes that datasets store them in."""

import json
import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from nbkit.core.errors import some
from nbkit.formats.records import BadRow, check_nesting
from nbkit.formats.text import fold, spellings

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_SHAREGPT_ROLES |= {"chatgpt": "assistant", "bard": "assistant", "bing": "assistant"}
_MAY_HOLD_NULL = ("arguments", "default", "const", "examples")  # anywhere else in a tool, null means nothing
_OPENS_JSON = re.compile(r"\s*[\[{]")
_WRITTEN_AS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content)["']\s*:.*\}\s*\]\s*""", re.DOTALL)

SYSTEM_ROLES = ("system", "developer")

Message = dict[str, Any]


class Chat(NamedTuple):
    messages: list[Message]  # each has a role, and content that is text, a list of text parts or None
    tools: list[Any] | None = None
    options: Mapping[str, Any] = MappingProxyType({})  # the row's own, for the template
    prefill: bool | str = False  # the model goes on from the last message, or from this key of it


def text_of(message: Message) -> str:
    content = message["content"]
    return "".join(part["text"] for part in content) if isinstance(content, list) else content or ""


def is_trained(message: Message) -> bool:
    """Whether it is the assistant's, and not switched off by `weight: 0` as in OpenAI's fine-tuning files."""
    weight = message.get("weight", 1)
    if weight not in (0, 1):
        raise BadRow(f"a message has the weight {weight!r:.40}. Write 1 to train on it, or else 0.")
    return message["role"] == "assistant" and weight == 1


def check_unicode(text: str) -> str:
    """Half of a surrogate pair is valid JSON, but fails a tokenizer's whole batch."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f"{text[error.start]!a} is half of a character (a lone surrogate). Mend it.") from None
    return text


def key_of(record: dict[str, Any], name: str) -> str | None:
    """The key that is `name`, or else the only one that differs from it by case or spaces."""
    keys = spellings(name, record)
    if len(keys) > 1:
        raise BadRow(f"the fields {some(map(repr, keys))} could each be {name!r}. Name one as the field.")
    return keys[0] if keys else None


def decoded(value: Any) -> Any:
    """The list or object that a string spells in JSON, as tables store them. Anything else is left alone."""
    if not isinstance(value, str) or not _OPENS_JSON.match(value):
        return value
    try:
        spelt = json.loads(value)
        check_nesting(spelt)
    except (ValueError, RecursionError):
        return value
    return spelt


def turns_in(value: Any) -> list[dict[str, Any]] | None:
    """The turns of a chat that is stored as a list, as JSON text or as a list of JSON texts."""
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return value if any("content" in item or _is_turn(item) for item in value) else None
    items = decoded(value)
    if isinstance(items, str) and _WRITTEN_AS_MESSAGES.fullmatch(items):
        raise BadRow("its messages are text that is not JSON, such as Python's repr. Write them as JSON.")
    if not isinstance(items, list):
        return None
    turns = [decoded(item) for item in items]
    return turns if turns and all(map(_is_turn, turns)) else None


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and any(fold(key) in ("role", "from") for key in value)


def read_messages(turns: list[dict[str, Any]], columnar: bool) -> list[Message]:
    """`columnar` says that they come from typed columns, where any null may be filler."""
    return [_message(turn, number, columnar) for number, turn in enumerate(turns, 1)]


def read_tools(stored: Any, name: str, columnar: bool) -> list[Any]:
    """A list of tools or of tool calls, of which any level may be JSON text."""
    tools = decoded(without_filler(stored, columnar))
    if isinstance(tools, str):
        raise BadRow(f"{name!r} is text that is not usable JSON. Write a list of objects.")
    if not isinstance(tools, list):
        raise BadRow(f"{name!r} is not a list. Write a list of objects.")
    return [_tool(tool) for tool in tools]


def without_filler(value: Any, columnar: bool) -> Any:
    """A column gives each of its objects every key that any of them has, with null where it had none."""
    if isinstance(value, list):
        return [without_filler(item, columnar) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, item in value.items():
        if key in _MAY_HOLD_NULL and not columnar:
            kept[key] = item
        elif item is not None:
            kept[key] = without_filler(item, columnar)
    return kept


def _tool(stored: Any) -> Any:
    tool = decoded(stored)
    if not isinstance(tool, dict):
        return tool
    return tool | {key: _tool(tool[key]) for key in ("function", "parameters", "properties") if key in tool}


def _message(turn: dict[str, Any], number: int, columnar: bool) -> Message:
    role, content = turn.get("role"), turn.get("content")
    if len(turn) == 2 and role in ("user", "assistant", "system") and isinstance(content, str):  # most are
        return {"role": role, "content": check_unicode(content)}
    message = {key: value for key, value in turn.items() if value is not None or key == "content"}
    for usual, sharegpt in (("role", "from"), ("content", "value")):
        key = key_of(message, usual) or key_of(message, sharegpt)
        if key:
            message[usual] = message.pop(key)
    if message.get("tool_calls"):
        message["tool_calls"] = read_tools(message["tool_calls"], "tool_calls", columnar)
    role, content = message.get("role"), message.setdefault("content")
    if not isinstance(role, str) or (content is None and not message.get("tool_calls")):
        raise BadRow(f"message {number} is {repr(turn)[:60]}. Give it a role and content, or from and value.")
    role = fold(role)
    message["role"] = _SHAREGPT_ROLES.get(role, role)
    if isinstance(content, list):
        message["content"] = [{"type": "text", "text": _part_text(part, number)} for part in content]
    elif not isinstance(content, str | None):
        raise BadRow(f"the content of message {number} is {repr(content)[:60]}. Write it as text.")
    check_unicode(text_of(message))
    return message


def _part_text(part: Any, number: int) -> str:
    texts = [part]
    if isinstance(part, dict):
        # An image's part may have a `value` too, which is its address.
        keys = ("text", "value", "content") if part.get("type") == "text" else ("text",)
        texts = [part.get(key) for key in keys]
    for text in texts:
        if isinstance(text, str):
            return text
    raise BadRow(
        f"message {number} has a part that is not text: {repr(part)[:60]}. "
        'Remove it, or write it as {"type": "text", "text": ...}.'
    )
