"""Cutting a prompt to fit. A text keeps its BOS and EOS, and a chat its headers and generation prompt."""

import bisect
import dataclasses
from typing import NamedTuple

import numpy as np

from nbkit.formats.chat import SYSTEM_ROLES, Chat, text_of
from nbkit.prompts.render import Prompt, Renderer, with_text

SIDES = ("right", "left", "middle")
_WORTH_KEEPING = 16  # tokens a message: rather than cut them all shorter, leave out the oldest exchange


class Cut(NamedTuple):
    """A shortened prompt. A text has fewer ids, and a chat has other messages too."""

    prompt: Prompt
    removed: dict[int, slice]  # the characters taken out of each message that is kept, or a text's tokens


def truncate(prompt: Prompt, limit: int, side: str, renderer: Renderer) -> Cut | None:
    """An overlong prompt, cut to `limit` or a little under. None if its frame alone is too long."""
    if isinstance(prompt.content, Chat):
        return _ChatCutter(prompt, prompt.content, side, renderer).fit(limit)
    removed = _gap(len(prompt.ids), limit, side, renderer)
    if removed is None:
        return None
    return Cut(dataclasses.replace(prompt, ids=np.delete(prompt.ids, removed)), {0: removed})


def least_limit(prompt: Prompt, renderer: Renderer) -> int:
    """The lowest limit that a prompt can be cut to."""
    if isinstance(prompt.content, Chat):
        return _ChatCutter(prompt, prompt.content, "right", renderer).least()
    return len(renderer.before) + 1 + len(renderer.after)


def truncated_text(prompt: Prompt, limit: int, side: str, renderer: Renderer) -> str | None:
    """What a truncated text's ids spell, for a trainer that tokenises it itself. None if nothing fits."""
    ids, decode = prompt.ids, renderer.tokenizer.decode
    for room in range(limit, 0, -1):  # what is left of a word may take more tokens than it did
        gap = _gap(len(ids), room, side, renderer)
        if gap is None:
            break
        head, tail = ids[len(renderer.before) : gap.start], ids[gap.stop : len(ids) - len(renderer.after)]
        text = decode([*head, *tail])
        if "\ufffd" in text:  # the cut may have split a character
            text = decode(head).rstrip("\ufffd") + decode(tail).lstrip("\ufffd")
        if text.strip() and len(renderer.with_content(prompt, text).ids) <= limit:
            return text
    return None


def _gap(length: int, limit: int, side: str, renderer: Renderer) -> slice | None:
    """The tokens to remove from a text of `length` tokens."""
    before, after = len(renderer.before), len(renderer.after)
    room = min(limit, length) - before - after
    if room < 1:
        return None
    head, tail = _ends(room, side)
    return slice(before + head, length - after - tail)


def _ends(count: int, side: str) -> tuple[int, int]:
    """How many of the `count` tokens that a cut on `side` leaves are at the start, and at the end."""
    head = {"right": count, "left": 0, "middle": (count + 1) // 2}[side]
    return head, count - head


class _ChatCutter:
    """Trims the longest messages to a common length, renders again and recounts.

    The system message is trimmed only if trimming all the others is not enough. So is a prefill, unless it
    takes over half of the room. A prefill loses its start, since the model goes on from its end.
    """

    def __init__(self, prompt: Prompt, chat: Chat, side: str, renderer: Renderer) -> None:
        self._prompt, self._chat, self._side, self._renderer = prompt, chat, side, renderer
        self._tokens = renderer.tokenizer.encode([text_of(message) for message in chat.messages])
        self._system = {n for n, message in enumerate(chat.messages) if message["role"] in SYSTEM_ROLES}
        self._prefill = len(chat.messages) - 1 if chat.prefill else None
        asked = [n for n, message in enumerate(chat.messages) if message["role"] == "user"]
        self._exchanges = [0, *asked[1:]]

    def fit(self, limit: int) -> Cut | None:
        spared = set(self._system)
        if self._prefill is not None and len(self._tokens[self._prefill]) <= limit // 2:
            spared.add(self._prefill)

        def is_roomy(start: int) -> bool:
            return len(self._cut(start, _WORTH_KEEPING, spared).prompt.ids) <= limit

        # Keep the most exchanges that leave room, and the last one in any case.
        starts = self._exchanges
        start = starts[bisect.bisect_left(starts, True, hi=len(starts) - 1, key=is_roomy)]
        return self._shrink(limit, start, spared) or self._shrink(limit, start, set())

    def least(self) -> int:
        return len(self._cut(self._exchanges[-1], 1, set()).prompt.ids)

    def _shrink(self, limit: int, start: int, spared: set[int]) -> Cut | None:
        lengths = [len(self._tokens[n]) for n in self._kept(start) if n not in spared]

        def total_under(cap: int) -> int:
            return sum(min(length, cap) for length in lengths)

        cap = max(lengths)
        cut = self._cut(start, cap, spared) if start else Cut(self._prompt, {})
        while (excess := len(cut.prompt.ids) - limit) > 0:
            if cap <= 1:
                return None
            cap = max(1, bisect.bisect(range(1, cap), total_under(cap) - excess, key=total_under))
            cut = self._cut(start, cap, spared)
        return cut

    def _kept(self, start: int) -> list[int]:
        return [n for n in range(len(self._tokens)) if n >= start or n in self._system]

    def _cut(self, start: int, cap: int, spared: set[int]) -> Cut:
        """From the message `start` on, with at most `cap` tokens in each that is not spared."""
        messages, removed = [], {}
        for number in self._kept(start):
            message, gap = self._chat.messages[number], slice(0, 0)
            if number not in spared and len(self._tokens[number]) > cap:
                text, gap = text_of(message), self._excess(number, cap)
                message = with_text(message, text[: gap.start] + text[gap.stop :])
            messages.append(message)
            removed[number] = gap
        return Cut(self._renderer.with_content(self._prompt, self._chat._replace(messages=messages)), removed)

    def _excess(self, number: int, cap: int) -> slice:
        # Decoding only measures: it may not give the text back, and a cut may fall inside a character.
        tokens = self._tokens[number]
        first, last = _ends(cap, "left" if number == self._prefill else self._side)
        ends = tokens[:first], tokens[len(tokens) - last :]
        head, tail = (len(self._renderer.tokenizer.decode(ids).strip("\ufffd")) for ids in ends)
        return slice(head, max(head, len(text_of(self._chat.messages[number])) - tail))
