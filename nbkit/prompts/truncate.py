"""Cutting a prompt to fit. A text keeps its BOS and EOS, and a chat its headers and generation prompt."""

import bisect
import dataclasses
from collections.abc import Sequence
from typing import Any

from nbkit.fields import Chat, Message, text_of
from nbkit.prompts.render import SYSTEM_ROLES, Prompt, Renderer

SIDES = ("right", "left", "middle")
_WORTH_KEEPING = 16  # tokens a message: rather than cut them all shorter, leave out the oldest exchange


def clip(prompt: Prompt, limit: int) -> None:
    """Remove the middle of a text of millions of characters, whose tokens would take gigabytes."""
    reach = max(500_000, 32 * limit)
    if isinstance(prompt.content, str):
        if len(prompt.content) > 2 * reach:
            prompt.content, prompt.cut = prompt.content[:reach] + prompt.content[-reach:], True
        return
    for number, message in enumerate(prompt.content.messages):
        if len(text := text_of(message)) > 2 * reach:
            prompt.content.messages[number], prompt.cut = _saying(message, text[:reach] + text[-reach:]), True


def truncate(prompt: Prompt, limit: int, side: str, renderer: Renderer) -> Sequence[int] | None:
    """An overlong prompt's ids, cut to `limit` or a little under. None if its frame alone is too long."""
    if isinstance(prompt.content, Chat):
        return _ChatCutter(prompt, prompt.content, limit, side, renderer).fit()
    before, after = renderer.before, renderer.after
    if (room := limit - len(before) - len(after)) < 1:
        return None
    head, tail = _ends(prompt.ids[len(before) : len(prompt.ids) - len(after)], room, side)
    return [*before, *head, *tail, *after]


def _ends(items: Any, count: int, side: str) -> tuple[Any, Any]:
    """The start and the end of `items`, `count` in all, that a cut on `side` leaves."""
    head = {"right": count, "left": 0, "middle": (count + 1) // 2}[side]
    return items[:head], items[len(items) - (count - head) :]


def _saying(message: Message, text: str) -> Message:
    as_parts = isinstance(message["content"], list)
    return message | {"content": [{"type": "text", "text": text}] if as_parts else text}


class _ChatCutter:
    """Trims the longest messages to a common length, renders again and recounts.

    The system message is trimmed only if trimming all the others is not enough.
    """

    def __init__(self, prompt: Prompt, chat: Chat, limit: int, side: str, renderer: Renderer) -> None:
        self._prompt, self._chat, self._limit, self._side, self._renderer = (
            prompt,
            chat,
            limit,
            side,
            renderer,
        )
        self._tokens = renderer.tokenizer.encode([text_of(message) for message in chat.messages])
        self._system = {n for n, message in enumerate(chat.messages) if message["role"] in SYSTEM_ROLES}

    def fit(self) -> Sequence[int] | None:
        asked = [n for n, message in enumerate(self._chat.messages) if message["role"] == "user"]
        starts = [0, *asked[1:]]

        def roomy(start: int) -> bool:
            return len(self._ids(start, _WORTH_KEEPING, self._system)) <= self._limit

        start = starts[bisect.bisect_left(starts, True, hi=len(starts) - 1, key=roomy)]
        return self._shrink(start, self._system) or self._shrink(start, set())

    def _shrink(self, start: int, spared: set[int]) -> Sequence[int] | None:
        lengths = [len(self._tokens[n]) for n in self._kept(start) if n not in spared]
        cap = max(lengths)
        ids = self._ids(start, cap, spared) if start else self._prompt.ids
        while len(ids) > self._limit:
            if cap <= 1:
                return None
            room = sum(min(length, cap) for length in lengths) - (len(ids) - self._limit)
            cap = max(1, bisect.bisect(range(1, cap), room, key=lambda c: sum(min(n, c) for n in lengths)))
            ids = self._ids(start, cap, spared)
        return ids

    def _kept(self, start: int) -> list[int]:
        return [n for n in range(len(self._tokens)) if n >= start or n in self._system]

    def _ids(self, start: int, cap: int, spared: set[int]) -> Sequence[int]:
        messages = [self._chat.messages[n] if n in spared else self._trim(n, cap) for n in self._kept(start)]
        chat = self._chat._replace(messages=messages)
        shorter = dataclasses.replace(self._prompt, content=chat, text=self._renderer.render(chat))
        self._renderer.encode([shorter])
        return shorter.ids

    def _trim(self, number: int, cap: int) -> Message:
        message, tokens = self._chat.messages[number], self._tokens[number]
        if len(tokens) <= cap:
            return message
        # Decoding only measures: it may not give the text back, and a cut may fall inside a character.
        ends = _ends(tokens, cap, self._side)
        head, tail = (len(self._renderer.tokenizer.decode(ids).strip("\ufffd")) for ids in ends)
        text = text_of(message)
        return _saying(message, text[:head] + text[max(head, len(text) - tail) :])
