"""From a row to the ids that the model gets: its prompt without the answer, the template, and a cut to fit.

A text that is cut keeps its BOS and EOS. A chat keeps its *frame*: headers, tools and generation prompt.
"""

import bisect
import hashlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nbkit.core.errors import DataError
from nbkit.core.files import StrPath
from nbkit.formats.chat import SYSTEM_ROLES, Chat, Message, text_of
from nbkit.formats.fields import EmptyField, Field, Location, check_field, holds_answer, prompt_of
from nbkit.formats.records import BadRow, Record
from nbkit.formats.template import Template
from nbkit.formats.tokenizer import Tokenizer
from nbkit.prompts.index import Row

SIDES = ("right", "left", "middle")
_WORTH_KEEPING = 16  # tokens a message: rather than cut them all shorter, leave out the oldest exchange
_OR_KEEP = 'or set on_bad_line="keep" to take such chats as they are.'


@dataclass(slots=True)
class Prompt:
    """That of a plain text holds no list: a few chunks of those would set off full garbage collections."""

    record: Record
    content: str | Chat
    used: tuple[Location, ...]  # what of the record the content was made of
    answer: Sequence[Message] = ()  # the assistant's closing turns, which are kept out of `content`
    text: str = ""  # as rendered
    ids: Any = ()  # a uint32 array, once it is encoded
    first_turn: bool = False  # of a list of several
    special_text: str = ""  # a special token that it spells out
    truncated: bool = False

    @property
    def has_answer(self) -> bool:
        return bool(self.answer) or holds_answer(self.record, self.used)


def read_prompt(row: Row, field: Field, lenient: bool = False, prefill: bool | None = None) -> Prompt:
    """The assistant's closing turns are the answer, unless they are a `prefill`. None asks the row."""
    record, used = row.record(), list[Location]()
    content = prompt_of(record, field, row.file.unit, used)
    if isinstance(content, str):
        return Prompt(record, content, tuple(used))
    if isinstance(content, list):  # the later turns follow answers that the model has yet to give
        return Prompt(record, content[0], ((*used[0], 0),), first_turn=len(content) > 1)
    chat = content if prefill is None else content._replace(prefill=prefill)
    messages, last = chat.messages, chat.messages[-1]
    asking = [turn for turn in messages if turn["role"] not in (*SYSTEM_ROLES, "assistant")]
    if not any(text_of(turn).strip() for turn in asking):
        raise EmptyField("the user's turns are empty or missing. Fill one in.")
    if not lenient and asking[-1]["role"] == "user" and not text_of(asking[-1]).strip():
        raise EmptyField(f"the user's last turn is empty, so the chat asks nothing. Fill it in, {_OR_KEEP}")
    begun = last.get(chat.prefill) if isinstance(chat.prefill, str) else text_of(last)
    if chat.prefill and last["role"] == "assistant" and begun and not last.get("tool_calls"):
        return Prompt(record, chat, tuple(used))
    end = len(messages)
    while messages[end - 1]["role"] == "assistant":
        end -= 1
    return Prompt(record, chat._replace(messages=messages[:end], prefill=False), tuple(used), messages[end:])


class Renderer:
    """`read` makes a prompt of a row, with its text. `encode` sets its ids, and `truncate` cuts it."""

    def __init__(
        self,
        tokenizer: Any,
        *,
        field: Field = None,
        as_chat: bool = False,
        system_prompt: str | None = None,
        chat_template: StrPath | None = None,
        template_options: Mapping[str, Any] | None = None,
        on_bad_line: str = "error",
    ) -> None:
        options = template_options or {}
        self.prefill, self.lenient = options.get("continue_final_message"), on_bad_line == "keep"
        if self.prefill and options.get("add_generation_prompt"):
            raise ValueError("give continue_final_message or add_generation_prompt, not both")
        self.field, self.tokenizer = check_field(field), Tokenizer(tokenizer)
        self.as_chat, self.system_prompt = as_chat or system_prompt is not None, system_prompt
        given = {"chat_template": chat_template, "template_options": template_options}
        self.chat_arguments = " and ".join(name for name, value in given.items() if value)
        self.template = Template(self.tokenizer, chat_template, {"add_generation_prompt": True, **options})
        self._before, self._after = self.tokenizer.frame  # of a plain text. A template writes its own.
        self.frame_size = len(self._before) + len(self._after)
        self._markers = self.tokenizer.markers(self.template.source)

    def settings(self) -> dict[str, Any]:
        """All that turns a record into text, as plain JSON. Saved states hold these keys, as worded."""
        bos = self.tokenizer.named_tokens.get("bos_token")
        recipe = [self.template.source, sorted(self.template.options.items()), bos]
        return {
            "field": self.field,
            "as_chat": self.as_chat,
            "system_prompt": self.system_prompt,
            "the chat template": hashlib.sha256(repr(recipe).encode()).hexdigest()[:16],
        }

    def read(self, row: Row) -> Prompt:
        """It may raise BadRow."""
        prompt = read_prompt(row, self.field, self.lenient, self.prefill)
        content = prompt.content
        if isinstance(content, str) and not self.as_chat:
            prompt.text = content
            return prompt
        chat = Chat([{"role": "user", "content": content}]) if isinstance(content, str) else content
        if self.system_prompt is not None and chat.messages[0]["role"] not in SYSTEM_ROLES:
            chat.messages.insert(0, {"role": "system", "content": self.system_prompt})
        prompt.content, prompt.text = chat, self.template.render(chat)
        if not self.lenient and (ignored := self.template.ignored(chat)):
            raise BadRow(
                f"{self.template.name} never reads the row's {' or '.join(ignored)}, so the model would not "
                f"see that. Give a chat_template= that does, {_OR_KEEP}"
            )
        return prompt

    def encode(self, prompts: Sequence[Prompt], total: int = 0) -> None:
        """Set their ids and `special_text`. The `total` of such prompts to come chooses the engine."""
        texts = [prompt.text for prompt in prompts]
        if texts and total:
            self.tokenizer.expect(sum(map(len, texts)) * total // len(texts))
        flat, edges = self.tokenizer.encode_flat(texts)
        before, after = (np.array(ids, np.uint32) for ids in (self._before, self._after))
        for prompt, (start, stop) in zip(prompts, itertools.pairwise(edges.tolist()), strict=True):
            ids, said = flat[start:stop], prompt.content
            if isinstance(said, Chat):  # an assistant's turn rightly holds a template's tags, such as <think>
                said = "\n".join(text_of(turn) for turn in said.messages if turn["role"] != "assistant")
            if marker := self._markers.search(said):
                prompt.special_text = marker[0]
            if isinstance(prompt.content, Chat):
                if marker and self.template.sanitises:
                    ids = np.array(self.template.sanitised_ids(prompt.content), np.uint32)
            elif self.frame_size and start < stop:
                has_its_own = ids[: len(before)].tolist() == self._before  # a text may spell out its BOS
                ids = np.concatenate([ids, after] if has_its_own else [before, ids, after])
            prompt.ids = ids

    def least_limit(self, prompt: Prompt) -> int:
        """The lowest limit that it can be cut to."""
        if isinstance(prompt.content, Chat):
            return _ChatCutter(prompt, prompt.content, "right", self).least()
        return self.frame_size + 1

    def truncate(self, prompt: Prompt, limit: int, side: str) -> Prompt | None:
        """An overlong prompt, cut to `limit` or a little under. None if its frame alone is too long.

        A chat gets other messages. A text gets only other ids, since they may end inside a character.
        """
        if isinstance(prompt.content, Chat):
            cut = _ChatCutter(prompt, prompt.content, side, self).fit(limit)
            return cut and replace(cut, truncated=True)
        if limit <= self.frame_size:
            return None
        head, tail = _ends(limit - self.frame_size, side)
        gap = slice(len(self._before) + head, len(prompt.ids) - len(self._after) - tail)
        return replace(prompt, ids=np.delete(prompt.ids, gap), truncated=True)

    def for_trainer(self, prompt: Prompt, side: str) -> str | Chat:
        """The chat or the text that gives its ids, for a trainer that tokenises it itself.

        What is left of a word may take more tokens than it did, so a truncated text may lose a few more.
        """
        if isinstance(prompt.content, Chat):
            return self.template.plain(prompt.content)
        if not prompt.truncated:
            return prompt.content
        ids, decode = (
            prompt.ids[len(self._before) : len(prompt.ids) - len(self._after)],
            self.tokenizer.decode,
        )
        for count in range(len(ids), 0, -1):
            first, last = _ends(count, side)
            head, tail = ids[:first], ids[len(ids) - last :]
            text = decode([*head, *tail])
            if "\ufffd" in text:  # the cut may have split a character
                text = decode(head).rstrip("\ufffd") + decode(tail).lstrip("\ufffd")
            if text.strip() and len(self._with_content(prompt, text).ids) <= len(prompt.ids):
                return text
        raise DataError(f"no text of {prompt.content!r:.60} fits max_seq_length. Raise that.")

    def _with_content(self, prompt: Prompt, content: str | Chat) -> Prompt:
        text = content if isinstance(content, str) else self.template.render(content)
        other = replace(prompt, content=content, text=text)
        self.encode([other])
        return other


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
        return self._renderer._with_content(self._prompt, self._chat._replace(messages=messages))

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
