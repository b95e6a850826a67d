"""From a row to its text or its chat. The prompt loader and `tokenize` both come this way.

`content_of` finds a field, joins several, and gives a chat what lies beside its messages. With no field
named, a prompt must stop before its answer and a document must hold it, and neither may lose a part of the
question: `prompt_of` and `document_of` see to that, by the names that public datasets use.
"""

import functools
import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from nbkit.core.errors import near_match, some
from nbkit.formats.chat import (
    SYSTEM_ROLES,
    Chat,
    check_unicode,
    decoded,
    key_of,
    read_messages,
    read_tools,
    text_of,
    turns_in,
    without_filler,
)
from nbkit.formats.records import BadRow, Record
from nbkit.formats.text import fold

# In each table, the first that a row has is the one that counts.
FIELDS = ("text", "prompt", "messages", "conversations", "question", "problem", "instruction")
SYSTEM_FIELDS = ("system", "system_prompt", "instructions")
OPTION_FIELDS = ("chat_template_kwargs", "template_options")
_CHATS = ("messages", "conversations")
_QUESTIONS = ("prompt", "question", "problem", "instruction")
_CONTINUATIONS = ("completion", "canonical_solution")  # these follow their prompt with nothing between
_WORKED_ANSWERS = ("response", "output", "chosen", "solution", "generated_solution", "response_j")
_SHORT_ANSWERS = ("answer", "answers", "answerkey", "correct_answer", "best_answer", "target")
ANSWER_FIELDS = (*_CONTINUATIONS, *_WORKED_ANSWERS, *_SHORT_ANSWERS, "code")
TRUTH_FIELDS = (
    *("ground_truth", "reward_model", "final_answer", "answer", "solution", "label", "target"),
    *("expected_answer", "reference_answer", "ground_truth_answer", "gold", "gold_answer", "golden_answers"),
)
# All that an RL prompt may be graded against.
_GRADED = {*TRUTH_FIELDS, *ANSWER_FIELDS, "gold_standard_solution", "reference", "solutions"}
_GRADED |= {"test", "tests", "test_list", "test_cases", "input_output", "verification_info"}
_LETTERS = ("a", "b", "c", "d")  # a column for each choice, as in MMLU's tables
_BEFORE_QUESTION = (*SYSTEM_FIELDS, "history", "instruction", "context", "passage", "body")
_AFTER_QUESTION = ("input", "choices", "options", "starter_code")
_PARTS = (*_BEFORE_QUESTION, *_AFTER_QUESTION, *_LETTERS)
_PARTS_AND_TOOLS = (*_PARTS, "tools")
_ALWAYS_TEXT = ("text", "content")  # a corpus of code has files that are lists of messages
_INDEX = re.compile(r"-?\d+")

Field = str | Sequence[str] | None
Location = tuple[str | int, ...]  # the keys and indexes that lead to a value
Content = str | list[str] | Chat


class Document(NamedTuple):
    content: str | Chat
    used: Sequence[Location] = ()  # what was read of its record
    completion_start: int | None = None  # if it is a plain prompt followed by a completion


class EmptyField(BadRow):
    """The field is there, and has nothing in it."""


class NeedsField(BadRow):
    """Any one field would give the model too little or too much. Skipping such rows would only hide that."""

    can_skip = False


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


def prompt_of(record: Record, field: Field, unit: str, used: list[Location] | None = None) -> Content:
    """What to ask the model. The arguments are those of `content_of`."""
    used = [] if used is None else used
    content = content_of(record, field, unit, used)
    if field is not None or len(record) == 1:  # nothing lies beside a lone key
        return content
    key = used[0][0]
    if fold(key) in _QUESTIONS:
        _check_whole(record, content, used, _PARTS_AND_TOOLS)
    elif fold(key) == "text":
        for question in _filled(record, _QUESTIONS):
            if str(record[question]).strip() != str(content).strip():
                parts = [question, *_filled(record, _AFTER_QUESTION)]
                raise NeedsField(
                    f"{key!r} lies beside {question!r}, and may hold the answer too. Name the prompt, as "
                    f"with field={parts if len(parts) > 1 else question!r}."
                )
    return content


def plain_prompt(record: Record, field: Field) -> str | None:
    """What `prompt_of` gives for the usual row, a text with no other part beside it, in a few steps."""
    key = field or _lone_field(tuple(record))
    text = record.get(key) if isinstance(key, str) else None
    if isinstance(text, str) and text[:1].isalnum():
        return text if text.isascii() else check_unicode(text)
    return None


@functools.lru_cache(1024)
def _lone_field(keys: tuple[str, ...]) -> str | None:
    known = [key for key in keys if fold(key) in (*FIELDS, *_PARTS_AND_TOOLS)]
    return known[0] if len(known) == 1 and fold(known[0]) in FIELDS else None


def holds_answer(record: Record, used: Collection[Location], path: Location = ()) -> bool:
    """Whether what was not read of a row has something to grade against, at any depth."""
    return any(
        fold(key) in _GRADED or (isinstance(value, dict) and holds_answer(value, used, (*path, key)))
        for key, value in record.items()
        if (*path, key) not in used and value not in (None, "", [], {})
    )


def truth_of(record: Record) -> Any:
    """What a reward function would compare with, or None if the row has no usual field for it."""
    value = next(
        (record[key] for key in _spelt(TRUTH_FIELDS, tuple(record)) if record[key] is not None), None
    )
    return value.get("ground_truth", value) if isinstance(value, dict) else value  # as in verl's layout


def document_of(record: Record, field: Field, unit: str) -> Document:
    """What to train on. With no field named, a question comes with its answer."""
    used: list[Location] = []
    content = _whole(content_of(record, field, unit, used))
    if isinstance(content, Chat):
        content = content._replace(prefill=False)
    elif field and not isinstance(field, str) and fold(used[-1][0]) in ANSWER_FIELDS:
        answer = "\n".join(_texts(follow(record, field[-1])[1]))
        return Document(content, used, len(content) - len(answer) if answer else None)
    is_question = fold(used[0][0]) in _QUESTIONS or "test_list" in record  # MBPP calls its question `text`
    if field is not None or not is_question:
        return Document(content, used)
    for key in _filled(record, _CHATS):
        if turns_in(record[key]):
            return document_of(record, key, unit)
    answers = _filled(record, ANSWER_FIELDS)[:1]
    _check_whole(record, content, used, _PARTS, answers)
    return _answered(content, record, answers[0], unit, used) if answers else Document(content, used)


def unread_notice(record: Record, used: Collection[Location]) -> str | None:
    """A sentence that lists the row's keys from which nothing was read, if it has any."""
    read = {location[0] for location in used}
    unread = [repr(key) for key in record if key not in read]
    return f"Fields that are not read: {some(unread, 10)}." if unread else None


def content_of(record: Record, field: Field, unit: str, used: list[Location] | None = None) -> Content:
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
    name = ".".join(map(str, location))
    if value is None or value == [] or isinstance(value, str):
        raise EmptyField(f"{name!r} is {'null' if value is None else 'empty'}. Fill it in.")
    if isinstance(value, list) and all(isinstance(item, str) for item in value) and value[0].strip():
        return [check_unicode(item) for item in value]
    raise BadRow(f"{name!r} holds {repr(value)[:60]}, not text or a list of messages. Name another field.")


def follow(record: Record, field: str) -> tuple[Location, Any]:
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
                raise BadRow(f"no field {step!r}{near_match(step, value)} among {present}. Name one of them.")
        elif isinstance(value, list) and _INDEX.fullmatch(step) and -len(value) <= int(step) < len(value):
            key = int(step) % len(value)
        else:
            raise BadRow(f"{field!r} leads nowhere: there is no {step!r} in {repr(value)[:60]}. Check it.")
        location += (key,)
        value = value[key]
    return location, value


def _whole(content: Content) -> str | Chat:
    return "\n".join(content) if isinstance(content, list) else content


def _filled(record: Record, names: tuple[str, ...]) -> list[str]:
    """The row's keys that spell one of the names and hold something, in the order of the names."""
    keys = _spelt(names, tuple(record))
    return keys and [key for key in keys if record[key] not in (None, "", "null", [], {})]


@functools.lru_cache(1024)
def _spelt(names: tuple[str, ...], keys: tuple[str, ...]) -> list[str]:
    """Cached, since a file's rows nearly all have the same keys."""
    return [key for name in names for key in keys if fold(key) == name]


def _check_whole(
    record: Record, content: Content, used: list[Location], parts: tuple[str, ...], answer: Sequence[str] = ()
) -> None:
    """Refuse a question that lacks one of the `parts` which lie beside it."""
    others = _filled(record, parts)
    if not others:
        return
    if len(_filled(record, _LETTERS)) < len(_LETTERS):  # a lone `a` is no choice
        others = [key for key in others if fold(key) not in _LETTERS]
    whole, question = _whole(content), used[0][0]
    shown = "\n".join(map(text_of, whole.messages)) if isinstance(whole, Chat) else whole
    unread = [key for key in others if (key,) not in used]
    lost = [key for key in unread if any(text.strip() not in shown for text in _texts(decoded(record[key])))]
    if lost:
        before = [key for key in lost if fold(key) in _BEFORE_QUESTION]
        fields = [*before, question, *lost[len(before) :], *answer]
        join = "" if isinstance(whole, Chat) else f"field={fields!r} joins them, and "
        raise NeedsField(
            f"{question!r} lies beside {some(map(repr, lost))}, which the model would not see. "
            f"Say what to read: {join}field={question!r} reads it alone."
        )


def _texts(value: Any) -> Iterator[str]:
    """Every text or number in it. Of an object with a `text`, as SQuAD's answers are, only that."""
    if isinstance(value, dict) and "text" in value:
        yield from _texts(value["text"])
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif value is not None and str(value).strip():
        yield str(value)


def _lines(key: str | int, value: Any) -> Iterable[str]:
    """What a field adds to a joined text. Choices keep any letters, since an answer names one."""
    if fold(key) == "tools" and isinstance(value, list) and any(isinstance(each, dict) for each in value):
        return [json.dumps(value, ensure_ascii=False, default=str)]
    if fold(key) not in ("choices", "options") or not isinstance(value, dict):
        return _texts(value)
    if all(isinstance(value.get(name), list) for name in ("label", "text")):  # as ARC has them
        value = dict(zip(value["label"], value["text"], strict=False))
    return [f"{letter}. {text}" for letter, choice in value.items() for text in _texts(choice)]


def _answered(prompt: str | Chat, record: Record, key: str, unit: str, used: list[Location]) -> Document:
    """The prompt followed by the answer under `key`. If either is a chat, so is the whole."""
    answer, columnar = record[key], unit == "row"
    if isinstance(prompt, Chat) and prompt.messages[-1]["role"] == "assistant" and fold(key) != "completion":
        return Document(prompt, used)  # it has its answer
    if turns := turns_in(answer):
        messages = read_messages(turns, columnar)
        if messages[0]["role"] in (*SYSTEM_ROLES, "user"):  # a `chosen` that is the whole chat
            return document_of(record, key, unit)
    elif not isinstance(answer, str | int | float):
        raise NeedsField(
            f"the answer {key!r} holds {answer!r:.60}, which is not one text. Say what to read: "
            f"field={[used[0][0], key]!r} joins all of it, a path takes a part of it, and "
            f"field={used[0][0]!r} leaves the answer out."
        )
    elif isinstance(prompt, str):
        if fold(key) not in _CONTINUATIONS and not prompt.endswith("\n"):
            prompt += "\n"
        return Document(prompt + check_unicode(str(answer)), [*used, (key,)], completion_start=len(prompt))
    else:
        messages = [{"role": "assistant", "content": check_unicode(str(answer))}]
    if isinstance(prompt, str):
        prompt = _with_setup(Chat([{"role": "user", "content": prompt}]), record, used[0], columnar, used)
    return Document(prompt._replace(messages=prompt.messages + messages, prefill=False), [*used, (key,)])


def _joined(record: Record, fields: Sequence[str], unit: str, used: list[Location]) -> str | Chat:
    """Texts with a newline between them, or chats one after another. An empty field is left out."""
    texts: list[str] = []
    chats: dict[str, Chat] = {}
    for name in fields:
        location, value = follow(record, name)
        if turns_in(value) and isinstance(chat := content_of(record, name, unit, used), Chat):
            chats[name] = chat
        else:
            texts += map(check_unicode, _lines(location[-1], value))
            used.append(location)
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


def _first_known(record: Record, columnar: bool) -> tuple[Location, Any]:
    if record.get("text"):  # the most common row of all
        return ("text",), record["text"]
    present = _spelt(FIELDS, tuple(record))
    if not present:
        raise BadRow(
            f"its fields are {some(map(repr, record), 20) or 'none'}, and the text is looked for in "
            f"{', '.join(FIELDS)}. Name the one that holds it, or several to join, with field=."
        )
    if columnar:  # a table has every column in every row
        present = _filled(record, FIELDS) or present
    key = present[0] if len(present) == 1 else key_of(record, fold(present[0])) or present[0]
    return (key,), record[key]


def _with_setup(chat: Chat, record: Record, location: Location, columnar: bool, used: list[Location]) -> Chat:
    """Add the system text, tools and template options that lie on the way to the messages at `location`."""
    if len(record) == len(location) == 1:
        return chat
    holders: list[tuple[Location, Any]] = [((), record)]
    for step in location[:-1]:
        path, holder = holders[0]
        holders.insert(0, ((*path, step), decoded(holder[step])))

    def nearest(names: tuple[str, ...]) -> tuple[Location, Any]:
        for path, holder in holders:
            for key in _filled(holder, names) if isinstance(holder, dict) else ():
                if key != location[len(path)]:
                    return (*path, key), holder[key]
        return (), None

    where, system = nearest(SYSTEM_FIELDS)
    if isinstance(system, str) and chat.messages[0]["role"] not in SYSTEM_ROLES:
        chat.messages.insert(0, {"role": "system", "content": check_unicode(system)})
        used.append(where)

    where, tools = nearest(("tools",))
    if tools:
        chat = chat._replace(tools=read_tools(tools, "tools", columnar) or None)
        used.append(where)

    where, stored = nearest(OPTION_FIELDS)
    if stored:
        options = decoded(without_filler(stored, columnar))
        if not isinstance(options, dict):
            raise BadRow(f'{where[-1]!r} is not an object. Write it as {{"enable_thinking": false}}.')
        prefill = options.pop("continue_final_message", chat.prefill)
        chat = chat._replace(options=options, prefill=prefill)
        used.append(where)
    return chat
