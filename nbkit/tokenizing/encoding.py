"""From documents to token ids and loss masks.

A document is first rendered, which is where a bad row is found, and then encoded with many others at once.

Text that spells a special token stays text. For plain documents the tokenizer sees to that. A chat mixes the
template's tokens with its messages' text, so there the spelling is broken up with characters that the
tokenizer is told to drop once it has looked for special tokens.
"""

import enum
import itertools
import json
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import tokenizers

from nbkit.formats.chat import Chat, is_trained, text_of
from nbkit.formats.engine import Encoded
from nbkit.formats.fields import Document
from nbkit.formats.records import BadRow
from nbkit.formats.template import Template
from nbkit.formats.tokenizer import Tokenizer
from nbkit.tokenizing.answers import AnswerFinder, Span
from nbkit.tokenizing.inputs import Options

_BREAK = "\ufdd2\ufdd3"  # noncharacters, which Unicode keeps for a program's own use
_REASONING = ("reasoning_content", "reasoning", "thinking")
_RESULT_ROLES = ("tool", "ipython", "function")
_LAST_REASONING = "the last answer's reasoning"
_OTHER_TEMPLATE = "Pass chat_template= one that writes it, or take it out of the data."


class Specials(enum.Enum):
    """What becomes of the special tokens that a text spells."""

    TEXT = enum.auto()
    PARSED = enum.auto()
    PARSED_UNLESS_BROKEN = enum.auto()


class Rendered(NamedTuple):
    """A document as the tokenizer gets it."""

    text: str
    specials: Specials
    is_chat: bool
    answers: list[Span]  # what is trained on, if there is a mask


class Encoder:
    """One source's way from documents to tokens. `bos_id` opens each plain document, unless it is None."""

    def __init__(self, template: Template, options: Options, bos_id: int | None, dtype: np.dtype) -> None:
        self.tokenizer, self.template, self.dtype = template.tokenizer, template, dtype
        self.eos_id = cast(int, self.tokenizer.eos_id)  # a folder's tokenizer always has one
        self._bos_id = bos_id
        self._masked, self._parses = options.masked, options.special_tokens == "parse"
        self._finder = AnswerFinder(template)
        self._markers = self.tokenizer.markers()
        self._locators: dict[Specials, tokenizers.Tokenizer] = {}

    def render(self, document: Document) -> Rendered:
        content, answers = document.content, []
        if isinstance(content, Chat):
            return self._render_chat(content)
        if self._masked:
            if document.completion_start is None:
                raise BadRow(
                    "this is plain text, with no assistant turn or answer to train on. Move it out, name "
                    'the messages with field=, or give this source loss_on="all".'
                )
            answers = [(document.completion_start, len(content))]
        return Rendered(content, Specials.PARSED if self._parses else Specials.TEXT, False, answers)

    def _render_chat(self, chat: Chat) -> Rendered:
        text, specials = self.template.render(chat), Specials.PARSED
        _check_nothing_dropped(chat, text, self.template)
        plain = self.template.plain(chat)
        if not self._parses and (marker := self._markers.search(repr(plain[:2]))):
            chat = plain._replace(messages=self._broken(plain.messages), tools=self._broken(plain.tools))
            whole, text, specials = text, self.template.render(chat), Specials.PARSED_UNLESS_BROKEN
            if text.replace(_BREAK, "") != whole:
                raise BadRow(
                    f"a message spells the special token {marker[0]}, and the chat template acts on that, so "
                    'it cannot stay text. Pass special_tokens="parse" to make such text the token.'
                )
        if self._masked:
            return Rendered(text, specials, True, self._finder.spans(chat, text))
        if not all(is_trained(message) for message in chat.messages if message["role"] == "assistant"):
            raise BadRow('an answer has weight 0, which only a mask can obey. Pass loss_on="assistant".')
        return Rendered(text, specials, True, [])

    def _broken(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._markers.sub(lambda marker: _BREAK.join(marker[0]), value)
        if isinstance(value, dict):
            return {self._broken(key): self._broken(item) for key, item in value.items()}
        return list(map(self._broken, value)) if isinstance(value, list) else value

    def encode(self, batch: list[Rendered]) -> Encoded:
        """The slow step, nearly all of which lets other threads run."""
        parts = []
        for specials, run in itertools.groupby(batch, lambda document: document.specials):
            texts = [document.text for document in run]
            if specials is Specials.PARSED_UNLESS_BROKEN:
                parts.append(Encoded.of([self._locator(specials).encode(text).ids for text in texts]))
            else:
                parts.append(self.tokenizer.encode_flat(texts, as_text=specials is Specials.TEXT))
        return Encoded.joined(parts)

    def finish(self, batch: Sequence[Rendered], encoded: Encoded) -> tuple[np.ndarray, np.ndarray, Any]:
        """The ids, with BOS and EOS around the documents that lack them; their lengths; and any mask."""
        bos, eos = (self.tokenizer.piece(token or 0) for token in (self._bos_id, self.eos_id))

        def lacks(document: Rendered) -> tuple[bool, bool]:
            is_parsed = document.specials is not Specials.TEXT
            # A chat opens as its template has it, since that is what the model will see at inference.
            is_open = document.is_chat or (is_parsed and document.text.startswith(bos))
            is_closed = is_parsed and document.text.rstrip().endswith(eos)
            return self._bos_id is not None and not is_open, not is_closed

        added = np.array(list(map(lacks, batch)))
        places = np.column_stack([encoded.edges[:-1], encoded.edges[1:]])[added]
        values = np.broadcast_to([self._bos_id or 0, self.eos_id], added.shape)[added]
        ids, mask = np.insert(encoded.ids.astype(self.dtype), places, values), None
        if self._masked:  # EOS ends a plain answer, but a chat's turn has ended already
            is_trained_on = np.array([(False, not document.is_chat) for document in batch])[added]
            mask = np.insert(self._mask(batch, encoded), places, is_trained_on)
        return ids, np.diff(encoded.edges) + added.sum(1), mask

    def _mask(self, batch: Sequence[Rendered], encoded: Encoded) -> np.ndarray:
        """Whether each token has any character of an answer."""
        spellings, offsets = self.tokenizer.spell(encoded.ids)
        mask = np.zeros(len(encoded.ids), bool)
        starts: Sequence[int]
        stops: Sequence[int]
        for document, (first, last) in zip(batch, itertools.pairwise(encoded.edges.tolist()), strict=True):
            text = document.text
            if b"".join(spellings[first:last]) == text.encode():  # so their widths say where the tokens lie
                edges = offsets.data[first : last + 1]
                starts, stops = edges[:-1], edges[1:]
                answers = [[edges[0] + len(text[:at].encode()) for at in span] for span in document.answers]
            else:
                starts, stops = self._offsets(document)
                answers = list(map(list, document.answers))
            for start, stop in answers:
                mask[first + bisect_right(stops, start) : first + bisect_left(starts, stop)] = True
        return mask

    def _offsets(self, document: Rendered) -> tuple[list[int], list[int]]:
        """The characters at which each token starts and stops, which `tokenizers` is slow to give."""
        encoding, starts, stops = self._locator(document.specials).encode(document.text), [], []
        for token, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in self.tokenizer.special_tokens:  # less any whitespace that it swallowed
                spelt = document.text[start:stop]
                start, stop = stop - len(spelt.lstrip()), start + len(spelt.rstrip())
            starts.append(start)
            stops.append(stop)
        return starts, stops

    def _locator(self, specials: Specials) -> tokenizers.Tokenizer:
        """A tokenizer that gives the right ids for such texts, and where each of them lies."""
        if specials not in self._locators:
            is_broken, tokenizer = specials is Specials.PARSED_UNLESS_BROKEN, self.tokenizer
            locator = _mending(tokenizer) if is_broken else tokenizer.bare(specials is Specials.TEXT)
            self._locators[specials] = locator
        return self._locators[specials]


def _mending(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    """A copy that drops the breaks from a text, once it has looked for special tokens."""
    definition = json.loads(tokenizer.bare(as_text=False).to_str())
    drop = {"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}
    stages = filter(None, [drop, definition["normalizer"]])
    definition["normalizer"] = {"type": "Sequence", "normalizers": list(stages)}
    for token in definition["added_tokens"]:
        token["normalized"] &= not token["special"]
    mending = tokenizers.Tokenizer.from_str(json.dumps(definition))
    mending.model = tokenizer.bare(as_text=True).model  # or a Unigram model would find them again itself
    return mending


def _check_nothing_dropped(chat: Chat, text: str, template: Template) -> None:
    """Refuse a chat whose tools, calls, results, or last answer or its reasoning the template leaves out.

    Each of those is replaced by a stand-in, which must then turn up in the rendered text.
    """
    if chat.tools and "tools" in template.ignored(chat):
        raise BadRow(f"{template.name} never reads the chat's tools. {_OTHER_TEMPLATE}")
    wanted: dict[str, str] = {}

    def stand_in(what: str) -> str:
        return wanted.setdefault(what, f"5927403816592740{len(wanted):06}")

    def replaced(call: Any, what: str) -> Any:
        if not isinstance(call, dict):
            return stand_in(what)
        if "function" in call:
            return call | {"function": replaced(call["function"], what)}
        return call | {"arguments": json.dumps({"x": stand_in(what)})}

    messages = [dict(message) for message in chat.messages]
    last_answer = None
    for number, message in enumerate(messages, 1):
        if message["role"] == "assistant":
            last_answer = message
        elif message["role"] in _RESULT_ROLES:
            message["content"] = stand_in(f"the tool's result in message {number}")
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [
                replaced(call, f"tool call {count} of message {number}")
                for count, call in enumerate(calls, 1)
            ]
    if last_answer:
        for key in filter(last_answer.get, _REASONING):  # a row may have it under each template's name
            if str(last_answer[key]).strip():
                last_answer[key] = stand_in(_LAST_REASONING)
        head, _, answer = text_of(last_answer).rpartition("</think>")
        if head.replace("<think>", "").strip():
            last_answer["content"] = f"<think>\n{stand_in(_LAST_REASONING)}\n</think>{answer}"
        elif answer.strip() not in text and not last_answer.get("tool_calls"):  # it may only be rewritten
            last_answer["content"] = stand_in("the last answer")
    probe = template.render(chat._replace(messages=messages)) if wanted else ""
    for what, digits in wanted.items():
        if digits not in probe:
            raise BadRow(f"{template.name} drops {what}. {_OTHER_TEMPLATE}")
