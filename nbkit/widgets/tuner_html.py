"""The tuner's live views. They are HTML, since a figure takes too long to follow a slider."""

from collections.abc import Mapping, Sequence

import numpy as np

from nbkit.errors import near_match, some
from nbkit.figures import escape
from nbkit.mixture.budget import effective_tokens
from nbkit.mixture.draft import Draft
from nbkit.mixture.law import MixingLaw
from nbkit.mixture.optimise import Predictor
from nbkit.quantities import format_count
from nbkit.widgets.panel import note, table

Losses = Mapping[str, tuple[float, float]]  # each target's estimate, now and when pinned
NAME_CHARS = 24
ROW = 24  # pixels: the names, the controls and the numbers are three columns that must line up
STYLE = f"""<style>
.nbkit-grid table {{ table-layout: fixed; width: 100%; font-size: 12px; }}
.nbkit .nbkit-grid td, .nbkit .nbkit-grid th {{ height: {ROW}px; box-sizing: border-box; padding: 0 0 0 6px;
  vertical-align: middle; white-space: nowrap; overflow: hidden; text-overflow: ellipsis; border: 0; }}
.nbkit .nbkit-grid .nbkit-numbers :is(td, th) {{ text-align: right; overflow: visible; }}
.nbkit-grid .widget-text input {{ height: {ROW - 2}px; padding: 0 4px; font-size: 12px; text-align: right; }}
.nbkit-grid .slider-container {{ margin: 0 10px; }}
.nbkit-grid {{ container-type: inline-size; }} .nbkit-numbers {{ padding-right: 8px; }}
@container (max-width: 790px) {{ /* share and size give way, or the losses would be out of sight */
  .nbkit-numbers {{ flex-basis: 330px !important; }}
  .nbkit-numbers:has(th:nth-child(7)) :is(td, th):nth-child(-n + 2) {{ display: none; }} }}
.nbkit-up {{ color: #e0564d; font-weight: 600; }} .nbkit-down {{ color: #35a055; font-weight: 600; }}
.nbkit-chip {{ display: inline-block; width: 10px; height: 10px; margin-right: 5px; border-radius: 2px; }}
.nbkit-strip {{ display: flex; height: 18px; }}
.nbkit-clip {{ white-space: nowrap; overflow: hidden; text-overflow: ellipsis; font-size: 12px; }}
.nbkit-eos {{ background: #8c8c8c55; border-radius: 3px; padding: 0 4px; margin: 0 2px; font-weight: 600; }}
</style>"""


def percent(weight: float) -> str:
    return f"{weight * 100:.3g}%"


def chip(name: str, colour: str) -> str:
    square = f'<i class="nbkit-chip" style="background:{colour}"></i>'
    short = name if len(name) <= NAME_CHARS else f"{name[:9]}…{name[10 - NAME_CHARS :]}"
    return f'<span title="{escape(name)}">{square}{escape(short)}</span>'


def strip(parts: Sequence[tuple[str, float]], colours: Mapping[str, str]) -> str:
    """One bar, split among sources."""
    cells = (
        f'<i title="{escape(name)}" style="flex:{share * 1000:.3g};background:{colours[name]}"></i>'
        for name, share in parts
        if share >= 0.001  # less would be under a pixel
    )
    return f'<div class="nbkit-strip">{"".join(cells)}</div>'


def timeline(draft: Draft, colours: Mapping[str, str]) -> str:
    """The phases from left to right, each split among its sources."""
    blocks = []
    for stage in draft.stages:
        title = f"{escape(stage.name)} · {format_count(stage.tokens)}"
        edge = "var(--jp-ui-font-color1)" if stage is draft.current and draft.stages[1:] else "transparent"
        blocks.append(
            f'<div style="flex:{1000 * stage.tokens / draft.budget:.4g};min-width:24px;padding-bottom:2px;'
            f'border-bottom:2px solid {edge}"><div class="nbkit-clip" title="{title}">{title}</div>'
            f"{strip(list(zip(draft.names, stage.weights, strict=True)), colours)}</div>"
        )
    return f'<div style="display:flex;gap:4px">{"".join(blocks)}</div>'


def numbers(draft: Draft, shown: Sequence[int], losses: Losses) -> str:
    """A row for each source shown, and one for all."""
    drawn, cap = draft.drawn, draft.max_epochs
    effective, epochs = effective_tokens(drawn, draft.sizes), drawn / draft.sizes
    header, rows = ["share", "size", "drawn", "epochs", "effective"], []
    for i in shown:
        repeats = f'<span class="{"nbkit-up" * _past(epochs[i], cap)}">{format_count(epochs[i])}</span>'
        cells = [percent(drawn[i] / draft.budget), format_count(draft.sizes[i]), format_count(drawn[i])]
        rows.append([*cells, repeats, format_count(effective[i])])
    totals = (draft.sizes.sum(), draft.budget, draft.budget / draft.sizes.sum(), effective.sum())
    rows.append(["100%", *map(format_count, totals)])
    if losses:
        header += ["est. loss", "vs pinned"]
        for cells, i in zip(rows, shown, strict=False):
            cells += _loss_cells(*losses[draft.names[i]]) if draft.names[i] in losses else ["", ""]
        rows[-1] += _loss_cells(*np.mean(list(losses.values()), axis=0))
    return table(header, [*rows[:-1], [f"<b>{cell}</b>" for cell in rows[-1]]])


def remarks(draft: Draft, losses: Losses) -> str:
    """Sources past the cap, sources that are missing, and targets that have no row of their own."""
    drawn, cap, parts = draft.drawn, draft.max_epochs, []
    epochs, worth = drawn / draft.sizes, effective_tokens(drawn, draft.sizes) / draft.sizes
    if over := [i for i in np.argsort(-epochs) if _past(epochs[i], cap)]:
        listed = some((f"{draft.names[i]} at {epochs[i]:,.1f} (worth {worth[i]:.1f})" for i in over), 4)
        parts.append(note(f"Past the cap of {cap:g} epochs: {listed}.", "warning"))
    if missing := draft.current.missing:
        unused = [name for name, weight in zip(draft.names, drawn, strict=True) if not weight]
        listed = some(f"{name} {percent(w)}{near_match(name, unused)}" for name, w in missing.items())
        parts.append(note(f"Missing: {listed}. The others share that weight, as in the loader.", "warning"))
    if others := [[escape(name), *_loss_cells(*losses[name])] for name in losses if name not in draft.names]:
        parts.append(table(["target", "est. loss", "vs pinned"], others))
    return "".join(parts)


def _past(epochs: float, cap: float) -> bool:
    return bool(epochs > cap * (1 + 1e-6))  # a weight set exactly at its cap may be a rounding over


def basis(predictor: Predictor | None) -> str:
    if predictor is None:
        text = "From sizes alone there is no loss to estimate or batch to show. Pass law= for estimates."
    elif isinstance(predictor, MixingLaw):
        text = f"Losses are estimates from a law fitted to {len(predictor.weights)} runs, at their scale."
    else:
        text = "Losses are estimates from bigram counts: a guide to direction, not your model's loss."
    return f'<span class="nbkit-muted">{text}</span>'


def code(text: str) -> str:
    """One click selects it all."""
    style = "user-select:all;max-height:320px;overflow:auto;font-size:12px"
    return f'<div class="nbkit-text" style="{style}">{escape(text)}</div>'


def _loss_cells(now: float, pinned: float) -> list[str]:
    change = round(now - pinned, 3)
    if not change:
        return [f"{now:.3f}", "·"]
    return [f"{now:.3f}", f'<span class="nbkit-{"up" if change > 0 else "down"}">{change:+.3f}</span>']
