"""PromptExplorer's sentences, as HTML."""

from collections.abc import Mapping

import numpy as np

from nbkit.analysis.prompts.audit import Survey
from nbkit.core.errors import counted
from nbkit.plots.prompts import FATES
from nbkit.widgets.panel import note


def costs_html(costs: Mapping[str, float], lengths: np.ndarray, limit: int, overlong: str) -> str:
    verb = "is" if costs["cut"] == 1 else "are"
    summary = (
        f"<b>{costs['cut']:,}</b> of {counted(len(lengths), 'prompt')} {verb} {FATES[overlong]} "
        f"({costs['cut'] / len(lengths):.1%}), "
        f"and <b>{counted(costs['lost'], 'token')}</b> lost ({costs['lost'] / lengths.sum():.1%}). "
        f"Padding is <b>{costs['padding']:.0%}</b> of a batch, or {costs['padding_to_limit']:.0%} with "
        f"pad_to={limit}."
    )
    if costs["cut"] and overlong == "error":
        summary += note('With overlong="error", the dataset will refuse these files.', "error")
    return summary


def chat_offer_html(as_given: Survey, as_chats: Survey, limit: int, is_tried: bool) -> str:
    plain, chats = (survey.usable["tokens"] for survey in (as_given, as_chats))
    before, after = ((lengths > limit).mean() for lengths in (plain, chats))
    change = (
        f"the median goes from {plain.median():,.0f} to {chats.median():,.0f} tokens, and the share over "
        f"this limit from {before:.1%} to {after:.1%}."
    )
    if is_tried:
        return note(f"Shown as chats: {change} To train so, set the option as_chat=True.")
    cause = "Plain prompts do not get this tokenizer's chat template, which an instruct model expects."
    return note(f"{cause} With the option as_chat=True, {change}", "warning")
