"""From a record to its text or its chat. The prompt loader and `tokenize` both come this way.

`content_of` finds the field, joins several, and gives a chat what lies beside its messages. `document_of`
adds the answer. Each can list the locations that it read, from which `passed_over` knows the rest.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from nbkit.core.errors import near_match, some
from nbkit.core.names import fold
from nbkit.formats.chat import (
    SYSTEM_ROLES,
    Chat,
    check_unicode,
    decoded,
    is_turn,
    key_of,
    read_messages,
    read_tools,
    text_of,
    turns_in,
    without_filler,
)
from nbkit.formats.records import BadRow

FIELDS = ("text", "prompt", "messages", "conversations", "question", "problem")
SYSTEM_FIELDS = ("system", "system_prompt", "instructions")
OPTION_FIELDS = ("chat_template_kwargs", "template_options")
ROWS_SEARCHED = 20_000  # for one that has a use for an option, before the option is refused
_SETUP_FIELDS = {*SYSTEM_FIELDS, *OPTION_FIELDS, "tools"}
_ALWAYS_TEXT = ("text", "content")  # a corpus of code has files that are lists of messages

Field = str | Sequence[str] | None
Location = tuple[str | int, ...]  # the keys and indexes that lead to a value
Content = str | list[str] | Chat


class Document(NamedTuple):
    content: str | Chat
    used: Sequence[Location] = ()  # what was read of its record
    completion_start: int | None = None  # if it is a plain prompt followed by a completion


class EmptyField(BadRow):
    """The field is there, and has nothing in it."""


def check_field(field: Field) -> str | list[str] | None:
    """One name, a list of several, or None."""
    if field is None:
        return None
    names = list(field) if isinstance(field, list | tuple) else [field]
    checked = [name for name in names if name and isinstance(name, str)]
    if not names or checked != names:
        raise ValueError(
            'field must be a name such as "question", a path such as "turns.0", '
            f"or a list of those, not {field!r}"
        )
    return checked if len(checked) > 1 else checked[0]


def content_of(
    record: dict[str, Any], field: Field, unit: str, used: list[Location] | None = None
) -> Content:
    """The field's text, list of texts or chat. `field` may be a path such as "data.turns.0", or several.

    `unit` is the one that the record was parsed with. What is read is added to `used`.
    """
    columnar = unit == "row"
    used = [] if used is None else used
    if field is None:
        location, value = _first_known(record, columnar)
    elif isinstance(field, str):
        location, value = follow(record, field)
    else:
        return _joined(record, field, unit, used)
    used.append(location)
    # Most rows are plain text, and nothing below may slow them.
    if isinstance(value, str) and value.lstrip()[:1] not in ("", "["):
        return value if value.isascii() else check_unicode(value)

    last_key = fold(location[-1])
    turns = None if isinstance(value, str) and last_key in _ALWAYS_TEXT else turns_in(value)
    if turns:
        chat = Chat(read_messages(turns, columnar), prefill=last_key == "prompt")  # as TRL reads it
        return _with_setup(chat, record, location, columnar, used)
    if isinstance(value, str) and value.strip():
        return check_unicode(value)
    name = name_of(location)
    if value is None or value == [] or isinstance(value, str):
        raise EmptyField(f"{name!r} is {'null' if value is None else 'empty'}. Fill it in.")
    if isinstance(value, list) and all(isinstance(item, str) for item in value) and value[0].strip():
        return [check_unicode(item) for item in value]
    raise BadRow(f"{name!r} holds {repr(value)[:60]}, not text or a list of messages. Name another field.")


def document_of(record: dict[str, Any], field: Field, unit: str) -> Document:
    """A record to train on. With no field named, a `prompt` comes with its answer."""
    used: list[Location] = []
    content = _whole(content_of(record, field, unit, used))
    if isinstance(content, Chat):
        content = content._replace(prefill=False)
    if field is None and fold(used[0][0]) == "prompt":
        return _answered(content, record, unit, used)
    return Document(content, used)


def name_of(location: Location) -> str:
    """As `field` would name it."""
    return ".".join(map(str, location))


def _whole(content: Content) -> str | Chat:
    return "\n".join(content) if isinstance(content, list) else content


def _answered(prompt: str | Chat, record: dict[str, Any], unit: str, used: list[Location]) -> Document:
    """The whole chat that lies beside a prompt, or else the prompt followed by its `completion`."""
    for name in ("messages", "conversations"):
        key = key_of(record, name)
        if key and turns_in(record[key]):
            return document_of(record, key, unit)
    key = key_of(record, "completion")
    if not key or not record[key]:
        return Document(prompt, used)
    completion, columnar = record[key], unit == "row"
    turns = turns_in(completion)
    if turns:
        answer = read_messages(turns, columnar)
    elif not isinstance(completion, str):  # several samples, or token ids: `passed_over` names any prose
        return Document(prompt, used)
    elif isinstance(prompt, str):  # with nothing between, as TRL trains on them
        return Document(prompt + check_unicode(completion), [*used, (key,)], completion_start=len(prompt))
    else:
        answer = [{"role": "assistant", "content": check_unicode(completion)}]
    if isinstance(prompt, str):
        prompt = _with_setup(Chat([{"role": "user", "content": prompt}]), record, used[0], columnar, used)
    return Document(prompt._replace(messages=prompt.messages + answer, prefill=False), [*used, (key,)])


def _joined(record: dict[str, Any], fields: Sequence[str], unit: str, used: list[Location]) -> str | Chat:
    """Texts with a newline between them, or chats one after another. An empty field is left out."""
    texts: list[str] = []
    chats: dict[str, Chat] = {}
    for name in fields:
        try:
            content = _whole(content_of(record, name, unit, used))
        except EmptyField:
            continue
        if isinstance(content, Chat):
            chats[name] = content
        else:
            texts.append(content)
    if not texts and not chats:
        raise EmptyField(f"{some(map(repr, fields))} are all empty. Fill one in.")
    if not chats:
        return "\n".join(texts)
    if texts:
        raise BadRow(f"{next(iter(chats))!r} is a chat, which cannot be joined to text. Name it alone.")
    first, *later = chats.values()
    messages = list(first.messages)
    for chat in later:  # each was given the row's system text
        messages += chat.messages[1:] if chat.messages[0] == messages[0] else chat.messages
    return first._replace(messages=messages, prefill=[first, *later][-1].prefill)


def _first_known(record: dict[str, Any], columnar: bool) -> tuple[Location, Any]:
    if record.get("text"):  # the most common row of all
        return ("text",), record["text"]
    filler = None
    present = set(map(fold, record))
    for name in FIELDS:
        key = key_of(record, name) if name in present else None
        if key is None:
            continue
        if not columnar or record[key] not in (None, ""):  # a table has every column in every row
            return (key,), record[key]
        filler = filler or key
    if filler:
        return (filler,), record[filler]
    raise BadRow(
        f"its fields are {some(map(repr, record), 20) or 'none'}, and the text is looked for in "
        f"{', '.join(FIELDS)}. Name the one that holds it, or several to join, with field= or --field."
    )


def follow(record: dict[str, Any], field: str) -> tuple[Location, Any]:
    """Where a name or a path such as "data.turns.0" leads, and what is there."""
    if field in record:
        return (field,), record[field]
    location: Location = ()
    value: Any = record
    for step in re.findall(r"[^.\[\]]+", field) or [field]:
        value = decoded(value)
        key: str | int | None
        if isinstance(value, dict):
            key = key_of(value, step)
            if key is None:
                present = some(map(repr, value), 20) or "none"
                raise BadRow(
                    f"no field {step!r}{near_match(step, value)} among {present}. Name one of those."
                )
        elif (
            isinstance(value, list) and re.fullmatch(r"-?\d+", step) and -len(value) <= int(step) < len(value)
        ):
            key = int(step) % len(value)
        else:
            raise BadRow(f"{field!r} leads nowhere: there is no {step!r} in {repr(value)[:60]}. Check it.")
        location += (key,)
        value = value[key]
    return location, value


def _with_setup(
    chat: Chat, record: dict[str, Any], location: Location, columnar: bool, used: list[Location]
) -> Chat:
    """Add the system text, the tools and the template options that lie beside the messages at `location`."""
    beside = _beside(record, location)
    if not beside:
        return chat

    def first_of(names: Sequence[str]) -> tuple[Location, Any]:
        return next((beside[name] for name in names if name in beside), ((), None))

    where, system = first_of(SYSTEM_FIELDS)
    if isinstance(system, str) and chat.messages[0]["role"] not in SYSTEM_ROLES:
        chat.messages.insert(0, {"role": "system", "content": check_unicode(system)})
        used.append(where)

    where, tools = first_of(["tools"])
    if tools:
        chat = chat._replace(tools=read_tools(tools, name_of(where), columnar) or None)
        used.append(where)

    where, stored = first_of(OPTION_FIELDS)
    if stored:
        options = decoded(without_filler(stored, columnar))
        if not isinstance(options, dict):
            raise BadRow(f'{name_of(where)!r} is not an object. Write it as {{"enable_thinking": false}}.')
        prefill = options.pop("continue_final_message", chat.prefill)
        chat = chat._replace(options=options, prefill=prefill)
        used.append(where)
    return chat


def _beside(record: dict[str, Any], location: Location) -> dict[str, tuple[Location, Any]]:
    """The filled setup fields of each object on the way to `location`, by folded name. The nearest wins."""
    found: dict[str, tuple[Location, Any]] = {}
    holder: Any = record
    for depth, step in enumerate(location):
        holder = decoded(holder)
        if isinstance(holder, dict):
            for key, value in holder.items():
                if fold(key) in _SETUP_FIELDS and value and value != "null" and key != step:
                    found[fold(key)] = (*location[:depth], key), value
        holder = holder[step]
    return found


# The fields of a record that a reader would expect the model to see, and that it does not.
#
# A field counts by its name, if that is one for a part of a prompt, or by holding messages or prose. Prose
# does not count under a name for metadata or, beside a prompt, for an answer. Nothing counts that the model
# sees anyway. This is too slow for every row, so callers ask about a sample.


_SETUP = {*SYSTEM_FIELDS, *OPTION_FIELDS, "system_message", "tools", "functions", "enable_thinking"}
_PARTS = {"instruction", "input", "body", "context", "passage", "choices", "options", "starter_code"}
_PARTS |= {"documents", "history"}

# Words of a name, in the singular.
_ANSWERS = {"answer", "solution", "completion", "response", "output", "target", "label", "truth", "gold"}
_ANSWERS |= {"reference", "expected", "correct", "chosen", "rejected", "generation", "code", "patch", "proof"}
_ANSWERS |= {"explanation", "rationale", "reasoning", "cot", "equation", "formula"}
_METADATA = {"id", "url", "path", "source", "title", "author", "license", "date", "category", "topic", "tag"}
_METADATA |= {"meta", "metadata", "info", "type", "name", "note", "subject"}
_GRADING = {"test", "reward", "rubric", "verifier", "verification", "constraint", "kwarg", "feedback"}

_PROSE_SPACES = 7  # ids, dates and links have fewer
_PROSE_WIDE_CHARACTERS = re.compile("[\u0e00-\u0eff\u3040-\u9fff]{12}")  # scripts that use no spaces


def passed_over(
    record: dict[str, Any], content: Content, used: Collection[Location], *, is_named: bool, is_prompt: bool
) -> list[str]:
    """Their names, quoted. If the field `is_named`, other prose was left out on purpose."""
    texts = [content] if isinstance(content, str) else content
    shown = "\n".join(map(text_of, texts.messages) if isinstance(texts, Chat) else texts)
    ordinary = _METADATA | _ANSWERS | _GRADING if is_prompt else _METADATA

    def is_unseen(text: str) -> bool:
        return text.strip() not in shown

    def visit(value: Any, location: Location, is_quiet: bool) -> Iterator[Location]:
        if location in used or value in (None, "", "null"):
            return
        value = decoded(value)
        name = fold(location[-1])
        leads_to_used = any(other[: len(location)] == location for other in used)
        if not leads_to_used and (name in _SETUP or (name in _PARTS and not is_quiet)):
            if isinstance(value, bool) or any(map(is_unseen, _texts(value))):
                yield location
            return
        is_quiet = is_quiet or (not leads_to_used and not ordinary.isdisjoint(_words(str(location[-1]))))
        if isinstance(value, dict):
            for key, item in value.items():
                yield from visit(item, (*location, key), is_quiet)
        elif not is_named:
            prose = [] if is_quiet else _prose(value)
            said = _said(value, with_answers=not is_prompt and not is_quiet)
            if any(map(is_unseen, [*prose, *said])):
                yield location

    found = [location for key, value in record.items() for location in visit(value, (key,), False)]
    if is_prompt and not is_named:
        found += _prompts_inside_text(record, shown, used)
    return list(dict.fromkeys(map(_quoted, found)))


def _quoted(location: Location) -> str:
    key = repr(location[0])
    return f"{key} (at {name_of(location)})" if len(location) > 1 else key


def _prompts_inside_text(record: dict[str, Any], shown: str, used: Collection[Location]) -> list[Location]:
    """A `text` that is more than the `prompt` beside it usually goes on to give the answer away."""
    if not any(fold(location[0]) == "text" for location in used):
        return []
    others = {key: value for key, value in record.items() if fold(key) in FIELDS and (key,) not in used}
    return [(key,) for key, value in others.items() if value and str(value).strip() != shown.strip()]


def _words(name: str) -> set[str]:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return {word.lower().removesuffix("s") for word in words}


def _texts(value: Any) -> Iterator[str]:
    """Every string in it. Other values count as they would be written."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif value is not None:
        yield str(value)


def _prose(value: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    return [text for item in items if not is_turn(item) for text in _texts(item) if _is_prose(text)]


def _said(value: Any, with_answers: bool) -> Iterator[str]:
    """What the messages in it say, at any length."""
    for turn in filter(is_turn, value if isinstance(value, list) else []):
        if with_answers or fold(turn.get("role") or turn.get("from")) not in ("assistant", "gpt"):
            content = turn.get("content") or turn.get("value")
            yield from (text for text in _texts(content) if text != "text")  # a part's type


def _is_prose(text: str) -> bool:
    return text.count(" ") >= _PROSE_SPACES or _PROSE_WIDE_CHARACTERS.search(text) is not None
