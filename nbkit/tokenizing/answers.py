"""Where the assistant's turns lie in a rendered chat.

Searching the text for an answer fails when it repeats the question, and rendering the chat turn by turn
fails when the template rewrites earlier turns. So the whole chat is rendered once more for each answer,
with a stand-in in its place. What comes before and after the stand-in must be just what comes before and
after the answer in the real text, and what is left between them is the answer, however it was rewritten.

Most chats need none of that. Those with the same roles share a skeleton, the rendering of a chat of
stand-ins, whose answers are found once. If a chat's text is the skeleton filled in, so are its answers.
"""

import itertools
import re
from bisect import bisect_right
from functools import cached_property
from typing import NamedTuple

from nbkit.core.errors import DataError
from nbkit.formats.chat import Chat, Message, is_trained
from nbkit.formats.records import BadRow
from nbkit.formats.template import Template

Span = tuple[int, int]  # in characters

_STAND_IN = "70319582640817395264"  # digits, which no filter of a template changes
_ANSWER: Message = {"role": "assistant", "content": _STAND_IN}
_QUESTION: Message = {"role": "user", "content": "46259371804628591307"}
_SLOT = "8153026497381502{:06}"  # the stand-in for the message of that number
_SLOTS = re.compile(r"8153026497381502(\d{6})")
_PLAIN_KEYS = {"role", "content", "weight"}
_MOST_SKELETONS = 1024
_NO_THOUGHTS = re.compile(r"(<think>\s*)?</think>\s*\Z")
_REMEDY = "Put {% generation %} and {% endgeneration %} around them in the template."


class _Frame(NamedTuple):
    """What a template writes around an answer."""

    lead: str  # after the header, so the model has to write it too: a space, or an empty <think> block
    closing: re.Pattern[str]  # the end-of-turn token


class _Skeleton:
    def __init__(self, text: str, spans: list[Span]) -> None:
        self._pieces = _SLOTS.split(text)  # the template's own text and the messages' numbers, by turns
        self._messages = list(map(int, self._pieces[1::2]))
        ends = [slot.end() for slot in _SLOTS.finditer(text)]
        # Each edge of a span, and how many slots lie before it.
        self._edges = [(edge, bisect_right(ends, edge)) for span in spans for edge in span]
        self._width = len(_SLOT.format(0))

    def spans(self, contents: list[str], text: str) -> list[Span] | None:
        """The answers of `text`, if it is this skeleton with these contents in its slots."""
        pieces = self._pieces.copy()
        pieces[1::2] = filling = [contents[number] for number in self._messages]
        if "".join(pieces) != text:
            return None
        growth = [0, *itertools.accumulate(len(content) - self._width for content in filling)]
        edges = [edge + growth[slots] for edge, slots in self._edges]
        return list(zip(edges[::2], edges[1::2], strict=True))


class AnswerFinder:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._skeletons: dict[tuple[str, ...], _Skeleton | None] = {}  # by the messages' roles

    def spans(self, chat: Chat, text: str) -> list[Span]:
        """The trained turns of `text`, the rendered chat: each from its header's end to its end token's."""
        trained = [is_trained(message) for message in chat.messages if message["role"] == "assistant"]
        if not any(trained):
            lacks = "only assistant turns of weight 0" if trained else "no assistant turn"
            raise BadRow(f"this chat has {lacks}, so none of it would be trained on. Add an answer.")
        spans = self._from_skeleton(chat, text) or self._search(chat, text)
        if all(trained):
            return spans
        if len(spans) != len(trained):
            raise BadRow(
                f"the chat template marks {len(spans)} blocks for {len(trained)} assistant turns, so the "
                f"turns of weight 0 cannot be told. {_REMEDY}"
            )
        return list(itertools.compress(spans, trained))

    def _from_skeleton(self, chat: Chat, text: str) -> list[Span] | None:
        messages = chat.messages
        is_plain = all(each.keys() <= _PLAIN_KEYS and isinstance(each["content"], str) for each in messages)
        if not is_plain or chat.tools or chat.options:
            return None
        roles = tuple(message["role"] for message in messages)
        if roles not in self._skeletons and len(self._skeletons) < _MOST_SKELETONS:
            self._skeletons[roles] = self._skeleton(roles)
        skeleton = self._skeletons.get(roles)
        if not skeleton:
            return None
        contents = [message["content"] for message in messages]
        return skeleton.spans(contents, text) or skeleton.spans(list(map(str.strip, contents)), text)

    def _skeleton(self, roles: tuple[str, ...]) -> _Skeleton | None:
        chat = Chat([{"role": role, "content": _SLOT.format(number)} for number, role in enumerate(roles)])
        try:
            text = self._template.render(chat)
            return _Skeleton(text, self._search(chat, text))
        except BadRow:
            return None

    def _search(self, chat: Chat, text: str) -> list[Span]:
        turns = [turn for turn, message in enumerate(chat.messages) if message["role"] == "assistant"]
        try:
            return [self._span(chat, text, turn) for turn in turns]
        except DataError:
            # Markers come second, as many leave out the end-of-turn token or take in what follows it.
            marked = self._template.generation_spans(chat)
            if not marked:
                raise
            return marked

    def _span(self, chat: Chat, text: str, turn: int) -> Span:
        span = self._between_neighbours(chat, text, turn)
        if not span and chat.messages[turn].get("tool_calls"):
            span = self._before_results(chat, text, turn)
        if not span:
            raise BadRow(
                f"the chat template does not keep message {turn + 1} apart from the others, "
                f"so the assistant's turns cannot be told. {_REMEDY}"
            )
        return span

    def _between_neighbours(self, chat: Chat, text: str, turn: int) -> Span | None:
        lead, closing = self._frame
        around = self._around(chat, chat.messages[:turn], chat.messages[turn + 1 :])
        closed = around and closing.match(around[1])
        if not around or not closed:
            return None
        before, after = around[0].removesuffix(lead), around[1][closed.end() :]
        if not text.startswith(before):  # the header may close the thoughts of an answer that has none
            before = _NO_THOUGHTS.sub("", before)
        start, stop = len(before), len(text) - len(after)
        return (start, stop) if start < stop and text.startswith(before) and text.endswith(after) else None

    def _before_results(self, chat: Chat, text: str, turn: int) -> Span | None:
        """A tool call, for templates that take no results without one. The stand-in replaces those too."""
        lead, closing = self._frame
        messages = chat.messages
        questions = (later for later in range(turn, len(messages)) if messages[later]["role"] == "user")
        rest = messages[next(questions, len(messages)) :]
        without_call = self._around(chat, messages[:turn], rest)
        with_call = self._around(chat, messages[: turn + 1], rest)
        if not without_call or not with_call:
            return None
        before = without_call[0].removesuffix(lead)
        stops = [closed.end() for closed in closing.finditer(with_call[0], len(before))]
        if stops and text.startswith(before) and text.startswith(with_call[0][: stops[-1]]):
            return len(before), stops[-1]
        return None

    def _around(self, chat: Chat, earlier: list[Message], later: list[Message]) -> list[str] | None:
        """The text on each side of a stand-in between these messages, if the template writes it once."""
        try:
            text = self._template.render(chat._replace(messages=[*earlier, _ANSWER, *later]))
        except BadRow:
            return None
        return text.split(_STAND_IN) if text.count(_STAND_IN) == 1 else None

    @cached_property
    def _frame(self) -> _Frame:
        """A fault here is the template's, so it is not a BadRow, which could be skipped."""
        last = self._around(Chat([]), [_QUESTION], [])
        followed = self._around(Chat([]), [_QUESTION], [_QUESTION])
        if not last or not followed:
            raise _untold("does not write each answer once")
        between_turns = followed[1].partition(_QUESTION["content"])[0]
        return _Frame(self._lead(last[0]), self._closing(last[1], between_turns))

    def _lead(self, before_answer: str) -> str:
        question = Chat([_QUESTION])
        prompt = self._template.render(question, add_generation_prompt=True)
        if not before_answer.startswith(prompt):
            return ""
        lead = before_answer[len(prompt) :]
        prompt_has_header = prompt != self._template.render(question)
        return lead if prompt_has_header or lead.isspace() else ""

    def _closing(self, at_end: str, between_turns: str) -> re.Pattern[str]:
        """From what follows an answer that ends the chat, and one that the user replies to."""
        markers = self._template.tokenizer.markers(self._template.source)
        spelt_out = at_end.strip()
        ends_every_answer = spelt_out and between_turns.lstrip().startswith(spelt_out)
        whole = re.compile(rf"\s*{re.escape(spelt_out)}")
        if ends_every_answer and not markers.sub("", spelt_out):  # some close the response, and then the turn
            return whole
        token = re.compile(rf"\s*({markers.pattern})")
        final, inner = token.match(at_end), token.match(between_turns)
        # An inner token that differs from the final one may be the user's header, unless another follows it.
        if final and inner and (final[1] == inner[1] or token.match(between_turns, inner.end())):
            return re.compile(rf"\s*(?:{re.escape(final[1])}|{re.escape(inner[1])})")
        if ends_every_answer:  # in ordinary tokens
            return whole
        raise _untold("has no end-of-turn token after each answer")


def _untold(reason: str) -> DataError:
    return DataError(f"The chat template {reason}, so the assistant's turns cannot be told. {_REMEDY}")
