"""Finding the text or the chat in a record, under the names and in the shapes that datasets use."""

import json
import re
from typing import Any, NamedTuple

from nbkit.errors import near_match, some
from nbkit.records import BadRow
from nbkit.text import check_nesting

FIELDS = ("text", "prompt", "messages", "conversations", "question", "problem")

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_SHAREGPT_ROLES |= {"chatgpt": "assistant", "bard": "assistant", "bing": "assistant"}

Message = dict[str, Any]


class EmptyField(BadRow):
    """The field is there, and has nothing in it."""


class Chat(NamedTuple):
    messages: list[Message]  # each has a role, and content that is text, a list of text parts or None
    tools: list[Any] | None = None


def content_of(record: dict[str, Any], field: str | None) -> str | list[str] | Chat:
    """The field's text, list of texts or chat. `field` may be a path such as "data.turns.0"."""
    name, value = _first_known(record) if field is None else (field, _follow(record, field))
    if isinstance(value, str) and value and not value.isspace():
        return value if value.isascii() else check_unicode(value)
    if isinstance(value, list) and value:
        if all(isinstance(item, dict) for item in value):
            return _chat(value, record)
        if all(isinstance(item, str) for item in value) and value[0].strip():
            return [check_unicode(item) for item in value]
    if value is None or value == [] or isinstance(value, str):
        raise EmptyField(f"{name!r} is {'null' if value is None else 'empty'}. Fill it in.")
    raise BadRow(f"{name!r} holds {repr(value)[:60]}, not text or a list of messages. Name another field.")


def text_of(message: Message) -> str:
    content = message["content"]
    return "".join(part["text"] for part in content) if isinstance(content, list) else content or ""


def check_unicode(text: str) -> str:
    """Half of a surrogate pair is valid JSON, but fails a tokenizer's whole batch."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f"{text[error.start]!a} is half of a character (a lone surrogate). Mend it.") from None
    return text


def _key(record: dict[str, Any], name: str) -> str | None:
    """The key that is `name`, or else the only one that differs from it by case or spaces."""
    if name in record:
        return name
    keys = [key for key in record if key.strip().lower() == name.strip().lower()]
    if len(keys) > 1:
        raise BadRow(f"the fields {some(map(repr, keys))} could each be {name!r}. Name one as the field.")
    return keys[0] if keys else None


def _first_known(record: dict[str, Any]) -> tuple[str, Any]:
    for name in FIELDS:
        if (key := name if name in record else _key(record, name)) is not None:
            return key, record[key]
    raise BadRow(
        f"its fields are {some(map(repr, record), 20) or 'none'}, and the text is looked for in "
        f"{', '.join(FIELDS)}. Name the one that holds it with field= or --field."
    )


def _follow(record: dict[str, Any], field: str) -> Any:
    value: Any = record
    for step in [field] if field in record else re.findall(r"[^.\[\]]+", field):
        if isinstance(value, dict):
            if (key := _key(value, step)) is None:
                present = some(map(repr, value), 20) or "none"
                raise BadRow(
                    f"no field {step!r}{near_match(step, value)} among {present}. Name one of those."
                )
            value = value[key]
        elif (
            isinstance(value, list) and re.fullmatch(r"-?\d+", step) and -len(value) <= int(step) < len(value)
        ):
            value = value[int(step)]
        else:
            raise BadRow(f"{field!r} leads nowhere: there is no {step!r} in {repr(value)[:60]}. Check it.")
    return value


def _chat(turns: list[dict[str, Any]], record: dict[str, Any]) -> Chat:
    messages = [_message(turn, number) for number, turn in enumerate(turns, 1)]
    system = record.get("system")  # ShareGPT keeps it beside the turns
    if "from" in turns[0] and system and isinstance(system, str) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": check_unicode(system)})
    tools = record.get("tools")
    if tools and isinstance(tools, str):  # as columnar formats store them
        try:
            check_nesting(tools, "")
            tools = json.loads(tools)
        except ValueError:
            raise BadRow("'tools' is text that is not usable JSON. Write a list of tool schemas.") from None
    if tools and not isinstance(tools, list):
        raise BadRow("'tools' is not a list. Write a list of tool schemas.")
    return Chat(messages, tools or None)


def _message(turn: dict[str, Any], number: int) -> Message:
    # Parquet gives every message every key that any of them has.
    message = {key: value for key, value in turn.items() if value is not None or key == "content"}
    for usual, sharegpt in (("role", "from"), ("content", "value")):
        if usual not in message and (key := _key(message, usual) or _key(message, sharegpt)):
            message[usual] = message.pop(key)
    role, content = message.get("role"), message.setdefault("content")
    if not isinstance(role, str) or (content is None and not message.get("tool_calls")):
        raise BadRow(f"message {number} is {repr(turn)[:60]}. Give it a role and content, or from and value.")
    role = role.strip().lower()
    message["role"] = _SHAREGPT_ROLES.get(role, role)
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, dict) else part for part in content]
        if not all(isinstance(text, str) for text in texts):
            raise BadRow(f"message {number} has a part that is not text, such as an image. Remove it.")
        message["content"] = [{"type": "text", "text": text} for text in texts]
    elif not isinstance(content, str | None):
        raise BadRow(f"the content of message {number} is {repr(content)[:60]}. Write it as text.")
    check_unicode(text_of(message))
    return message
