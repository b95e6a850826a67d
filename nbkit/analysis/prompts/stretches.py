"""A prompt as stretches of tokens, kept and removed in turn, from truncation's own account of its cut.

The kept stretches are the loader's ids. A chat is cut in its messages and rendered again, so to learn where
a message's cut lies among those ids, the chat is rendered once more with a marker standing in the cut.
"""

import functools
import re
import uuid
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nbkit.formats.chat import Chat, text_of
from nbkit.formats.tokenizer import Tokenizer
from nbkit.prompts.render import Prompt, Renderer
from nbkit.prompts.truncate import ChatCut, cut_chat, cut_text, saying

_MOST_IN_A_PIECE = 12  # tokens: past this, bytes that make no character are shown as bytes


class Piece(NamedTuple):
    """A token, or the few that make up a character between them. The rest of a split token has no ids."""

    text: str
    ids: tuple[int, ...]


class Stretch(NamedTuple):
    pieces: list[Piece]
    is_kept: bool


def stretches(prompt: Prompt, limit: int, side: str, renderer: Renderer) -> list[Stretch] | None:
    """None if the prompt cannot be cut to fit."""
    ids, tokenizer = prompt.ids, renderer.tokenizer
    if len(ids) <= limit:
        return [Stretch(pieces(ids, tokenizer), True)]
    if isinstance(prompt.content, Chat):
        cut = cut_chat(prompt, prompt.content, limit, side, renderer)
        if cut is None:
            return None
        found = list(_interleave(cut.ids, _removals(prompt.content, cut, renderer), tokenizer))
    else:
        removed = cut_text(len(ids), limit, side, renderer)
        if removed is None:
            return None
        parts = [(ids[: removed.start], True), (ids[removed], False), (ids[removed.stop :], True)]
        found = [Stretch(pieces(part, tokenizer), is_kept) for part, is_kept in parts]
    return [stretch for stretch in found if stretch.pieces]


def pieces(ids: Sequence[int], tokenizer: Tokenizer) -> list[Piece]:
    decode = functools.cache(tokenizer.decode)
    found: list[Piece] = []
    group: tuple[int, ...] = ()
    for number, token in enumerate(ids, 1):
        group += (token,)
        text = decode(group)
        if text.endswith("\ufffd") and len(group) < _MOST_IN_A_PIECE and number < len(ids):
            continue
        if len(group) == 1 or "\ufffd" in text:
            text = "".join(map(tokenizer.piece, group))
        found.append(Piece(text, group))
        group = ()
    return found


def _removals(chat: Chat, cut: ChatCut, renderer: Renderer) -> Iterator[tuple[str, str]]:
    """Each text that was removed, after the rendered text that was kept since the last one."""
    marker = uuid.uuid4().hex
    kept = set(cut.kept)
    messages = list(chat.messages)
    texts = [""]  # that each marker stands for
    for number in cut.kept:
        text = marked = text_of(messages[number])
        if number in cut.removed:
            gap = cut.removed[number]
            marked = f"{text[: gap.start]}{marker}{len(texts)};{text[gap.stop :]}"
            texts.append(text[gap])
        if number and number - 1 not in kept:  # whole messages are missing before this marker
            marked = f"{marker}{len(texts)};{marked}"
            texts.append("")
        if marked != text:
            messages[number] = saying(messages[number], marked)

    def lead_ups(numbers: Sequence[int]) -> list[tuple[str, str]]:
        """Each marker that the template shows, with the text that leads up to it."""
        rendered = renderer.render(chat._replace(messages=[messages[number] for number in numbers]))
        parts = re.split(rf"{marker}(\d+);", rendered)
        return list(zip(parts[1::2], parts[:-1:2], strict=True))

    with_every_message = dict(lead_ups(range(len(messages))))
    for name, lead_up in lead_ups(cut.kept):
        longer = with_every_message.get(name, lead_up)
        if len(longer) > len(lead_up):
            shared = _shared_start(lead_up, longer)
            yield lead_up[:shared], longer[shared : shared + len(longer) - len(lead_up)]
            lead_up = lead_up[shared:]
        yield lead_up, texts[int(name)]


def _interleave(
    ids: Sequence[int], removals: Iterator[tuple[str, str]], tokenizer: Tokenizer
) -> Iterator[Stretch]:
    """Put the removed texts among the kept tokens, splitting a token that closed over a cut."""
    waiting = pieces(ids, tokenizer)[::-1]
    text = "".join(piece.text for piece in reversed(waiting))
    done = 0
    for lead_up, removed in removals:
        lead_up_ids, removed_ids = tokenizer.encode([lead_up, removed])
        end = _end_of("".join(piece.text for piece in pieces(lead_up_ids, tokenizer)), text, done)
        kept = []
        while done < end:
            piece = waiting.pop()
            room = end - done
            if len(piece.text) > room:
                waiting.append(Piece(piece.text[room:], ()))
            kept.append(Piece(piece.text[:room], piece.ids))
            done += len(kept[-1].text)
        yield Stretch(kept, True)
        yield Stretch(pieces(removed_ids, tokenizer), False)
    yield Stretch(waiting[::-1], True)


def _end_of(part: str, text: str, start: int) -> int:
    """Where `part` ends in `text`, from `start`. Templates and tokenizers may add or trim white space."""
    visible = len("".join(part.split()))
    match = re.compile(rf"(?:\s*\S){{0,{visible}}}").match(text, start)
    end = match.end() if match else start
    trailing = part[len(part.rstrip()) :]
    return end + _shared_start(trailing, text[end : end + len(trailing)])


def _shared_start(one: str, other: str) -> int:
    shorter = min(len(one), len(other))
    return next((at for at in range(shorter) if one[at] != other[at]), shorter)
