"""What a length limit does: what it costs over all the prompts, and what it removes from one."""

import functools
import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from nbkit.formats.chat import Chat, text_of
from nbkit.formats.tokenizer import Tokenizer
from nbkit.prompts.render import Prompt, Renderer, with_text
from nbkit.prompts.sampler import Shuffle
from nbkit.prompts.truncate import truncate

_MOST_IN_A_PIECE = 12  # tokens: past this, bytes that make no character are shown as bytes


def limit_costs(
    lengths: np.ndarray, drops: np.ndarray, limits: Iterable[int], batch_size: int
) -> pd.DataFrame:
    """By limit: how many prompts are too long (`cut`), the tokens `lost`, and the share that is padding.

    `drops` says of each prompt whether it is lost whole if it is too long. `padding` is for batches padded
    to their longest prompt, in PromptLoader's order for seed 0. `padding_to_limit` is for `pad_to=limit`.
    """
    order = functools.cache(lambda count: Shuffle((count,), batch_size, seed=0).at(0, np.arange(count)))
    rows = {}
    for limit in limits:
        kept = np.minimum(lengths, limit)[(lengths <= limit) | ~drops]
        padding = to_limit = 0.0
        if len(kept):
            starts = np.arange(0, len(kept), batch_size)
            slots = np.maximum.reduceat(kept[order(len(kept))], starts) @ np.diff(starts, append=len(kept))
            padding, to_limit = 1 - kept.sum() / slots, 1 - kept.mean() / limit
        rows[limit] = int((lengths > limit).sum()), int(lengths.sum() - kept.sum()), padding, to_limit
    columns = ["cut", "lost", "padding", "padding_to_limit"]
    return pd.DataFrame.from_dict(rows, orient="index", columns=columns).rename_axis("limit")


class Piece(NamedTuple):
    """A token, or the few that make up a character between them. The rest of a split token has no ids."""

    text: str
    ids: tuple[int, ...]


class Stretch(NamedTuple):
    pieces: list[Piece]
    is_kept: bool


def stretches(prompt: Prompt, limit: int, side: str, renderer: Renderer) -> list[Stretch] | None:
    """The prompt's tokens, kept and removed in turn. The kept are the loader's. None if it cannot fit."""
    ids, tokenizer = prompt.ids.tolist(), renderer.tokenizer
    if len(ids) <= limit:
        return [Stretch(pieces(ids, tokenizer), True)]
    cut = truncate(prompt, limit, side, renderer)
    if cut is None:
        return None
    if isinstance(prompt.content, Chat):
        removals = _removals(prompt.content, cut.removed, renderer)
        found = list(_interleave(cut.prompt.ids.tolist(), removals, tokenizer))
    else:
        gap = cut.removed[0]
        parts = [(ids[: gap.start], True), (ids[gap], False), (ids[gap.stop :], True)]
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


def _removals(chat: Chat, removed: dict[int, slice], renderer: Renderer) -> Iterator[tuple[str, str]]:
    """Each text that was removed, after the rendered text that was kept since the last one.

    A chat is cut in its messages and rendered again. So to learn where a cut lies in what was rendered, this
    renders it once more, with a marker standing in each cut.
    """
    marker, messages = uuid.uuid4().hex, list(chat.messages)
    texts = [""]  # that each marker stands for
    for number, gap in removed.items():
        text = marked = text_of(messages[number])
        if text[gap]:
            marked = f"{text[: gap.start]}{marker}{len(texts)};{text[gap.stop :]}"
            texts.append(text[gap])
        if number and number - 1 not in removed:  # whole messages are missing before this marker
            marked = f"{marker}{len(texts)};{marked}"
            texts.append("")
        if marked != text:
            messages[number] = with_text(messages[number], marked)

    def lead_ups(numbers: Sequence[int]) -> list[tuple[str, str]]:
        """Each marker that the template shows, with the text that leads up to it."""
        rendered = renderer.render(chat._replace(messages=[messages[number] for number in numbers]))
        parts = re.split(rf"{marker}(\d+);", rendered)
        return list(zip(parts[1::2], parts[:-1:2], strict=True))

    with_every_message = dict(lead_ups(range(len(messages))))
    for name, lead_up in lead_ups(list(removed)):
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
