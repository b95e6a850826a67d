"""The fields of a record that a reader would expect the model to see, and that it does not.

A field counts by its name, if that is one for a part of a prompt, or by holding messages or prose. Prose
does not count under a name for metadata or, beside a prompt, for an answer. Nothing counts that the model
sees anyway. This is too slow for every row, so callers ask about a sample.
"""

import re
from collections.abc import Collection, Iterator
from typing import Any

from nbkit.core.names import fold
from nbkit.formats.chat import Chat, decoded, is_turn, text_of
from nbkit.formats.fields import FIELDS, OPTION_FIELDS, SYSTEM_FIELDS, Content, Location, name_of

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
