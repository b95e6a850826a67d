"""What the tuner says in words, as HTML."""

from collections.abc import Iterable, Mapping

import numpy as np

from nbkit.analysis.weights.budget import effective_tokens
from nbkit.analysis.weights.draft import Draft
from nbkit.analysis.weights.estimates import Estimates
from nbkit.analysis.weights.law import MixingLaw
from nbkit.core.errors import counted, near_match, some
from nbkit.core.quantities import format_count, format_percent
from nbkit.plots.style import escape
from nbkit.widgets.panel import note


def strip(sources: Iterable[str], colours: Mapping[str, str]) -> str:
    """One bar, with a piece for each row of a batch."""
    pieces = (f'<i title="{escape(name)}" style="background:{colours[name]}"></i>' for name in sources)
    return f'<div class="nbkit-strip">{"".join(pieces)}</div>'


def remarks(draft: Draft, doubts: Iterable[str]) -> str:
    """Sources past the cap, sources that are missing, and the `doubts` about the estimate."""
    drawn, texts = draft.drawn, []
    epochs, worth = drawn / draft.sizes, effective_tokens(drawn, draft.sizes) / draft.sizes
    over = sorted(np.flatnonzero(draft.over_cap), key=lambda i: -epochs[i])
    if over:
        listed = some((f"{draft.names[i]} at {epochs[i]:,.1f} (worth {worth[i]:.1f})" for i in over), 3)
        texts.append(f"Past the cap of {draft.max_epochs:g} epochs: {listed}.")
    missing = draft.current.missing
    if missing:
        unused = [name for name, tokens in zip(draft.names, drawn, strict=True) if not tokens]
        listed = some(
            f"{name} {format_percent(share)}{near_match(name, unused)}" for name, share in missing.items()
        )
        texts.append(f"Missing: {listed}. The others share that weight, as in the loader.")
    return "".join(note(text, "warning") for text in [*texts, *doubts])


def loaded(path: str, draft: Draft) -> str:
    phases = some(f"{phase.name} {format_count(phase.tokens)}" for phase in draft.phases)
    return note(f"Loaded {counted(len(draft.phases), 'phase')} from {path}: {phases}.", "good")


def basis(estimates: Estimates | None) -> str:
    """Where the estimates come from, and how to read them."""
    if estimates is None:
        texts = ["From sizes alone there is no loss to estimate or batch to show. Pass law= for estimates."]
    elif isinstance(law := estimates.predictor, MixingLaw):
        texts = [f"Estimates are from a law, at the scale of its {len(law.weights)} runs."]
        if law.maximise:
            texts.append(f"Higher is better for {some(law.maximise, 3)}.")
        if estimates.in_unlike_units:
            texts.append("In the mean, each target counts by its spread over the runs.")
        texts.append("Grey is within the noise, and a dotted curve is outside the runs.")
    else:
        texts = ["Losses are estimates from bigram counts: a guide to direction, not your model's loss."]
    return f'<span class="nbkit-muted">{escape(" ".join(texts))}</span>'
