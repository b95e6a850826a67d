"""Prompts that come twice, and whether their ground truths agree."""

import zlib
from typing import Any

import pandas as pd

from nbkit.formats.chat import Chat, text_of
from nbkit.prompts.layouts import truth_of

_MOST_SHOWN = 60  # characters of a ground truth


def identity(content: str | Chat) -> int:
    """Equal for prompts that differ only in their white space."""
    if isinstance(content, str):
        return hash(_squeezed(content))
    turns = [
        sorted((message | {"content": _squeezed(text_of(message))}).items()) for message in content.messages
    ]
    return hash(repr((turns, content.tools, sorted(content.options.items()))))


def ground_truth(record: dict[str, Any]) -> str:
    """What a reward function would compare with, in short, or "" if the record has no usual field for it."""
    value = truth_of(record)
    text = "" if value is None else _squeezed(str(value))
    if len(text) <= _MOST_SHOWN:
        return text
    # A worked solution ends in its answer. The checksum tells apart those that end alike.
    return f"…{text[-_MOST_SHOWN:]} (checksum {zlib.crc32(ascii(text).encode()):08x})"


def mark_repeats(table: pd.DataFrame, among: pd.Series) -> None:
    """Fill in `problem` and `detail`, from `identity` and `truth`.

    A duplicate is any copy but the first. Where ground truths differ, any may be wrong, so all are marked.
    """
    repeated = table[among & table["identity"].duplicated(keep=False)]
    # Not an index of the hashes: pandas makes a range of any two integers, which then overflows.
    copies: dict[int, list[Any]] = {}
    for copy in repeated.itertuples():
        copies.setdefault(copy.identity, []).append(copy)
    found = {}
    for group in copies.values():
        places = {copy.truth: copy.place for copy in reversed(group) if copy.truth}
        for copy in group:
            if len(places) > 1 and copy.truth:
                other = next(truth for truth in places if truth != copy.truth)
                detail = (
                    f"its ground truth is {copy.truth}, but {places[other]} has this prompt with {other}."
                )
                found[copy.Index] = (
                    "conflicting answers",
                    detail + (f" Also, {copy.detail}" if copy.problem else ""),
                )
            elif copy is not group[0] and not copy.problem:
                found[copy.Index] = "duplicate", f"the same prompt as {group[0].place}."
    if found:
        table.loc[list(found), ["problem", "detail"]] = list(found.values())


def _squeezed(text: str) -> str:
    return " ".join(text.split())
