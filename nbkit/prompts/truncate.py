"""Cutting a prompt to fit. A text keeps its BOS and EOS, and a chat its headers and generation prompt."""

import bisect
import dataclasses

import numpy as np

from nbkit.formats.chat import SYSTEM_ROLES, Chat, Message, text_of
from nbkit.prompts.render import Prompt, Renderer

SIDES = ("right", "left", "middle")
_WORTH_KEEPING = 16  # tokens a message: rather than cut them all shorter, leave out the oldest exchange


def truncate(prompt: Prompt, limit: int, side: str, renderer: Renderer) -> Prompt | None:
    """An overlong prompt, cut to `limit` or a little under. None if its frame alone is too long.

    A chat gets other messages. A text gets only other ids, since they may end inside a character.
    """
    if isinstance(prompt.content, Chat):
        return _ChatCutter(prompt, prompt.content, side, renderer).fit(limit)
    gap = _gap(len(prompt.ids), limit, side, renderer)
    return gap and dataclasses.replace(prompt, ids=np.delete(prompt.ids, gap))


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

    def fit(self, limit: int) -> Prompt | None:
        spared = set(self._system)
        if self._prefill is not None and len(self._tokens[self._prefill]) <= limit // 2:
            spared.add(self._prefill)

        def is_roomy(start: int) -> bool:
            return len(self._cut(start, _WORTH_KEEPING, spared).ids) <= limit

        # Keep the most exchanges that leave room, and the last one in any case.
        starts = self._exchanges
        start = starts[bisect.bisect_left(starts, True, hi=len(starts) - 1, key=is_roomy)]
        return self._shrink(limit, start, spared) or self._shrink(limit, start, set())

    def least(self) -> int:
        return len(self._cut(self._exchanges[-1], 1, set()).ids)

    def _shrink(self, limit: int, start: int, spared: set[int]) -> Prompt | None:
        lengths = [len(self._tokens[n]) for n in self._kept(start) if n not in spared]

        def total_under(cap: int) -> int:
            return sum(min(length, cap) for length in lengths)

        cap = max(lengths)
        cut = self._cut(start, cap, spared) if start else self._prompt
        while (excess := len(cut.ids) - limit) > 0:
            if cap <= 1:
                return None
            cap = max(1, bisect.bisect(range(1, cap), total_under(cap) - excess, key=total_under))
            cut = self._cut(start, cap, spared)
        return cut

    def _kept(self, start: int) -> list[int]:
        return [n for n in range(len(self._tokens)) if n >= start or n in self._system]

    def _cut(self, start: int, cap: int, spared: set[int]) -> Prompt:
        """From the message `start` on, with at most `cap` tokens in each that is not spared."""
        messages = [
            self._chat.messages[n] if n in spared else self._trimmed(n, cap) for n in self._kept(start)
        ]
        return self._renderer.with_content(self._prompt, self._chat._replace(messages=messages))

    def _trimmed(self, number: int, cap: int) -> Message:
        message, tokens = self._chat.messages[number], self._tokens[number]
        if len(tokens) <= cap:
            return message
        # Decoding only measures: it may not give the text back, and a cut may fall inside a character.
        first, last = _ends(cap, "left" if number == self._prefill else self._side)
        ends = tokens[:first], tokens[len(tokens) - last :]
        head, tail = (len(self._renderer.tokenizer.decode(ids).strip("\ufffd")) for ids in ends)
        text = text_of(message)
        text = text[:head] + text[max(head, len(text) - tail) :]
        as_parts = isinstance(message["content"], list)
        return message | {"content": [{"type": "text", "text": text}] if as_parts else text}
