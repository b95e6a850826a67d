"""From documents to token ids and loss masks.

A document is first rendered, which is where a bad row is found, and then encoded with many others at once.

Text that spells a special token stays text. For plain documents the tokenizer sees to that. A chat mixes the
template's tokens with its messages' text, so there the spelling is broken up with characters that the
tokenizer is told to drop once it has looked for special tokens.
"""

import enum
import itertools
import json
from typing import Any, NamedTuple, cast

import numpy as np
import tokenizers

from nbkit.formats.chat import Chat, is_trained, text_of
from nbkit.formats.engine import Encoded, with_offsets
from nbkit.formats.fields import Document
from nbkit.formats.records import BadRow
from nbkit.formats.template import Template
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


class Tokens(NamedTuple):
    """Documents laid end to end."""

    ids: np.ndarray
    lengths: np.ndarray
    mask: np.ndarray | None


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
            raise BadRow(
                'an answer has weight 0, and only a mask can leave it out. Pass loss_on="assistant".'
            )
        return Rendered(text, specials, True, [])

    def _broken(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._broken(key): self._broken(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._broken, value))
        return (
            self._markers.sub(lambda marker: _BREAK.join(marker[0]), value)
            if isinstance(value, str)
            else value
        )

    def encode(self, batch: list[Rendered]) -> Encoded:
        """The slow step, nearly all of which lets other threads run."""
        parts = []
        for specials, run in itertools.groupby(batch, lambda document: document.specials):
            texts = [document.text for document in run]
            if specials is Specials.PARSED_UNLESS_BROKEN:
                parts.append(Encoded.of([each.ids for each in with_offsets(self._locator(specials), texts)]))
            else:
                parts.append(self.tokenizer.encode_flat(texts, as_text=specials is Specials.TEXT))
        return Encoded.joined(parts)

    def finish(self, batch: list[Rendered], encoded: Encoded) -> Tokens:
        """Put BOS and EOS around the documents that lack them, and make the mask."""
        bos, eos = (self.tokenizer.piece(token or 0) for token in (self._bos_id, self.eos_id))

        def lacks(document: Rendered) -> tuple[bool, bool]:
            is_parsed = document.specials is not Specials.TEXT
            # A chat opens as its template has it, since that is what the model will see at inference.
            is_open = (
                self._bos_id is None or document.is_chat or (is_parsed and document.text.startswith(bos))
            )
            return not is_open, not (is_parsed and document.text.rstrip().endswith(eos))

        added = np.array(list(map(lacks, batch)))
        places = np.column_stack([encoded.edges[:-1], encoded.edges[1:]])[added]
        values = np.broadcast_to([self._bos_id or 0, self.eos_id], added.shape)[added]
        ids, mask = np.insert(encoded.ids.astype(self.dtype), places, values), None
        if self._masked:  # EOS ends a plain answer, but a chat's turn has ended already
            is_trained_on = np.array([(False, not document.is_chat) for document in batch])[added]
            mask = np.insert(self._mask(batch, encoded), places, is_trained_on)
        return Tokens(ids, np.diff(encoded.edges) + added.sum(1), mask)

    def _mask(self, batch: list[Rendered], encoded: Encoded) -> np.ndarray:
        """Whether each token has any character of an answer.

        Most tokenizers spell a text byte for byte, so the tokens' widths say where they lie. Only the other
        texts are encoded again by `tokenizers`, for its offsets.
        """
        ids, edges = encoded.ids, encoded.edges.tolist()
        spellings, widths = self.tokenizer.spell(ids)
        offsets = np.append(0, widths.cumsum())
        mask, spans, others = np.zeros(len(ids), bool), [], []
        for document, (first, last) in zip(batch, itertools.pairwise(edges), strict=True):
            text, data = document.text, document.text.encode()
            if b"".join(spellings[first:last]) != data:
                others.append((document, mask[first:last]))
                continue
            base = int(offsets[first])
            for edge in itertools.chain.from_iterable(document.answers):
                spans.append(base + (edge if len(data) == len(text) else len(text[:edge].encode())))
        starts, stops = np.array(spans, np.int64).reshape(-1, 2).T
        firsts, lasts = offsets.searchsorted(starts, "right") - 1, offsets.searchsorted(stops)
        for first, last in np.column_stack([firsts, lasts])[starts < stops].tolist():
            mask[first:last] = True
        for specials, run in itertools.groupby(others, lambda other: other[0].specials):
            documents, flags = zip(*run, strict=True)
            encodings = with_offsets(self._locator(specials), [document.text for document in documents])
            for document, own, encoding in zip(documents, flags, encodings, strict=True):
                own[:] = self._overlapping(document, encoding)
        return mask

    def _overlapping(self, document: Rendered, encoding: tokenizers.Encoding) -> np.ndarray:
        starts, stops = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        for place in np.flatnonzero(np.isin(encoding.ids, self.tokenizer.greedy_tokens)).tolist():
            spelt = document.text[
                starts[place] : stops[place]
            ]  # less the whitespace that the token swallowed
            starts[place], stops[place] = (
                stops[place] - len(spelt.lstrip()),
                starts[place] + len(spelt.rstrip()),
            )
        mask = np.zeros(len(starts), bool)
        for start, stop in document.answers:
            mask |= np.maximum(starts, start) < np.minimum(stops, stop)
        return mask

    def _locator(self, specials: Specials) -> tokenizers.Tokenizer:
        """A tokenizer that gives the right ids for such texts, and where each of them lies."""
        if specials not in self._locators:
            # A post-processor may trim offsets, which leaves a token of spaces with no characters.
            definition = self.tokenizer.definition()
            definition["post_processor"] = None
            if specials is Specials.PARSED_UNLESS_BROKEN:
                drop = {"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}
                stages = filter(None, [drop, definition["normalizer"]])
                definition["normalizer"] = {"type": "Sequence", "normalizers": list(stages)}
                for token in definition["added_tokens"]:  # to be looked for before the normaliser runs
                    token["normalized"] &= not token["special"]
            self._locators[specials] = tokenizers.Tokenizer.from_str(json.dumps(definition))
            self._locators[specials].encode_special_tokens = specials is Specials.TEXT
        return self._locators[specials]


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
        if isinstance(call, dict) and "function" in call:
            return call | {"function": replaced(call["function"], what)}
        return (
            call | {"arguments": json.dumps({"x": stand_in(what)})}
            if isinstance(call, dict)
            else stand_in(what)
        )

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
