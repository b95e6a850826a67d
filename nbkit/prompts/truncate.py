"""Cutting a prompt to fit. A text keeps its BOS and EOS, and a chat its headers and generation prompt."""

import bisect
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from nbkit.formats.chat import SYSTEM_ROLES, Chat, Message, text_of
from nbkit.prompts.render import Prompt, Renderer

SIDES = ("right", "left", "middle")
_WORTH_KEEPING = 16  # tokens a message: rather than cut them all shorter, leave out the oldest exchange


class ChatCut(NamedTuple):
    """What truncation makes of a chat. Messages are known by their numbers."""

    ids: Sequence[int]
    kept: list[int]  # the others are left out whole
    removed: dict[int, slice]  # the characters taken out of those that are kept


def clip(prompt: Prompt, limit: int) -> None:
    """Remove the middle of a text of millions of characters, whose tokens would take gigabytes."""
    reach = max(500_000, 32 * limit)
    if isinstance(prompt.content, str):
        if len(prompt.content) > 2 * reach:
            prompt.content = prompt.content[:reach] + prompt.content[-reach:]
            prompt.cut = True
        return
    for number, message in enumerate(prompt.content.messages):
        text = text_of(message)
        if len(text) > 2 * reach:
            prompt.content.messages[number] = saying(message, text[:reach] + text[-reach:])
            prompt.cut = True


def truncate(prompt: Prompt, limit: int, side: str, renderer: Renderer) -> Sequence[int] | None:
    """An overlong prompt's ids, cut to `limit` or a little under. None if its frame alone is too long."""
    if isinstance(prompt.content, Chat):
        return _ChatCutter(prompt, prompt.content, limit, side, renderer).fit()
    removed = cut_text(len(prompt.ids), limit, side, renderer)
    return None if removed is None else [*prompt.ids[: removed.start], *prompt.ids[removed.stop :]]


def cut_content(prompt: Prompt, limit: int, side: str, renderer: Renderer) -> str | Chat | None:
    """The text or the chat that an overlong prompt is cut to, for a trainer that tokenises it itself."""
    if isinstance(prompt.content, Chat):
        cutter = _ChatCutter(prompt, prompt.content, limit, side, renderer)
        return cutter.shorter if cutter.fit() else None
    ids, decode = prompt.ids, renderer.tokenizer.decode
    for room in range(limit, 0, -1):  # what is left of a word may take more tokens than it did
        removed = cut_text(len(ids), room, side, renderer)
        if removed is None:
            break
        head, tail = (
            ids[len(renderer.before) : removed.start],
            ids[removed.stop : len(ids) - len(renderer.after)],
        )
        text = decode([*head, *tail])
        if "\ufffd" in text:  # the cut may have split a character
            text = decode(head).rstrip("\ufffd") + decode(tail).lstrip("\ufffd")
        shorter = dataclasses.replace(prompt, content=text, text=text)
        renderer.encode([shorter])
        if text.strip() and len(shorter.ids) <= limit:
            return text
    return None


def cut_text(length: int, limit: int, side: str, renderer: Renderer) -> slice | None:
    """The tokens that `truncate` removes from a text of `length` tokens."""
    before, after = len(renderer.before), len(renderer.after)
    room = limit - before - after
    if room < 1:
        return None
    head, tail = _ends(room, side)
    return slice(before + head, length - after - tail)


def cut_chat(prompt: Prompt, chat: Chat, limit: int, side: str, renderer: Renderer) -> ChatCut | None:
    """The ids that `truncate` gives a chat, with what it removes to get them."""
    cutter = _ChatCutter(prompt, chat, limit, side, renderer)
    ids = cutter.fit()
    return ChatCut(ids, cutter.kept, cutter.removed) if ids else None


def _ends(count: int, side: str) -> tuple[int, int]:
    """How many of the `count` tokens that a cut on `side` leaves are at the start, and at the end."""
    head = {"right": count, "left": 0, "middle": (count + 1) // 2}[side]
    return head, count - head


def saying(message: Message, text: str) -> Message:
    as_parts = isinstance(message["content"], list)
    return message | {"content": [{"type": "text", "text": text}] if as_parts else text}


class _ChatCutter:
    """Trims the longest messages to a common length, renders again and recounts.

    The system message is trimmed only if trimming all the others is not enough. So is a prefill, unless it
    takes over half of the room. A prefill loses its start, since the model goes on from its end.
    """

    def __init__(self, prompt: Prompt, chat: Chat, limit: int, side: str, renderer: Renderer) -> None:
        self._prompt = prompt
        self._chat = chat
        self._limit = limit
        self._side = side
        self._renderer = renderer
        self._tokens = renderer.tokenizer.encode([text_of(message) for message in chat.messages])
        self._system = {n for n, message in enumerate(chat.messages) if message["role"] in SYSTEM_ROLES}
        self._prefill = len(chat.messages) - 1 if chat.prefill else None
        self._spared = set(self._system)
        if self._prefill is not None and len(self._tokens[self._prefill]) <= limit // 2:
            self._spared.add(self._prefill)
        # Of the latest attempt, which is the one that `fit` returns.
        self.shorter = chat
        self.kept: list[int] = []
        self.removed: dict[int, slice] = {}

    def fit(self) -> Sequence[int] | None:
        asked = [n for n, message in enumerate(self._chat.messages) if message["role"] == "user"]
        starts = [0, *asked[1:]]

        def roomy(start: int) -> bool:
            return len(self._ids(start, _WORTH_KEEPING, self._spared)) <= self._limit

        # Keep the most exchanges that leave room, and the last one in any case.
        start = starts[bisect.bisect_left(starts, True, hi=len(starts) - 1, key=roomy)]
        return self._shrink(start, self._spared) or self._shrink(start, set())

    def _shrink(self, start: int, spared: set[int]) -> Sequence[int] | None:
        lengths = [len(self._tokens[n]) for n in self._kept(start) if n not in spared]

        def total_under(cap: int) -> int:
            return sum(min(length, cap) for length in lengths)

        cap = max(lengths)
        ids = self._ids(start, cap, spared) if start else self._prompt.ids
        while len(ids) > self._limit:
            if cap <= 1:
                return None
            excess = len(ids) - self._limit
            room = total_under(cap) - excess
            cap = max(1, bisect.bisect(range(1, cap), room, key=total_under))
            ids = self._ids(start, cap, spared)
        return ids

    def _kept(self, start: int) -> list[int]:
        return [n for n in range(len(self._tokens)) if n >= start or n in self._system]

    def _ids(self, start: int, cap: int, spared: set[int]) -> Sequence[int]:
        self.kept, self.removed = self._kept(start), {}
        messages = [self._chat.messages[n] if n in spared else self._trim(n, cap) for n in self.kept]
        chat = self.shorter = self._chat._replace(messages=messages)
        shorter = dataclasses.replace(self._prompt, content=chat, text=self._renderer.render(chat))
        self._renderer.encode([shorter])
        return shorter.ids

    def _trim(self, number: int, cap: int) -> Message:
        message, tokens = self._chat.messages[number], self._tokens[number]
        if len(tokens) <= cap:
            return message
        # Decoding only measures: it may not give the text back, and a cut may fall inside a character.
        first, last = _ends(cap, "left" if number == self._prefill else self._side)
        ends = tokens[:first], tokens[len(tokens) - last :]
        head, tail = (len(self._renderer.tokenizer.decode(ids).strip("\ufffd")) for ids in ends)
        text = text_of(message)
        resume = max(head, len(text) - tail)
        self.removed[number] = slice(head, resume)
        return saying(message, text[:head] + text[resume:])
