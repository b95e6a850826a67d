"""Going on from a saved state under other settings, sources or phases.

The step count goes on, and so does the count of tokens, which places the phases. With exact sampling a source
keeps its tally, and so its place in its epoch, for as long as its rows stay what they were.
"""

from collections.abc import Mapping
from typing import Any

from nbkit.core.errors import DataError, some
from nbkit.mixture.schedule import Schedule, Tally, labels_in, nearest_row, onward, rescaled
from nbkit.mixture.state import Origin, Saved, SavedSource, describe_plan, describe_sources
from nbkit.runtime.state import differences

_CHANGEABLE = ("T", "B * world_size")  # of the settings
_MOST_NAMED = 20


def list_changes(then: Saved, now: Saved, allowed: bool) -> list[str]:
    """How a loader differs from a state, in words, if it may. Both plans must be in rows of one length."""
    changes = differences(_fingerprint(then), _fingerprint(now))
    fixed = [name for name in differences(then.settings, now.settings) if name not in _CHANGEABLE]
    if fixed:
        remedy = f"Not even allow_changes=True can change {some(fixed)}. Make the loader as it was made then"
    elif changes and not allowed:
        remedy = "Pass allow_changes=True to go on with the changes, make the loader as it was made then"
    else:
        return list(changes.values())
    raise DataError(
        f"This state was saved with other data or settings: {some(changes.values())}. "
        f"{remedy}, or start without the state."
    )


def go_on(then: Saved, now: Saved, step: int, same_mixture: bool, changes: list[str]) -> tuple[Saved, str]:
    """The state that carries `then` on from `step` as `now` is set up, and a warning. It uses `then` up."""
    old_T, T = then.settings["T"], now.settings["T"]
    old_row = then.row_of(step)
    row = nearest_row(old_row * old_T, T)
    notes = [f"The stream goes on from step {step:,} with changes: {some(changes, _MOST_NAMED)}."]

    found = {source.label: source for source in now.sources}
    ahead, set_by_hand = onward(now.plan, row), then.schedule.onward(old_row)
    if set_by_hand != onward(then.plan, old_row):
        if same_mixture and found.keys() >= set(labels_in(set_by_hand)):
            ahead = rescaled(set_by_hand, old_T, T)
        else:
            notes.append("The mixture takes the place of the weights that set_weights gave.")

    in_use = {*labels_in(now.plan), *labels_in(ahead)}
    sources, restarted = {}, set()
    for old in then.sources:
        new = found[old.label] if old.label in in_use else old._replace(retired=True)
        if then.schedule.exact and (old_T != T or _rows_differ(old, new, now.settings)):
            new = new._replace(restarts=old.restarts + 1)
            restarted.add(old.label)
        sources[old.label] = new
    added = [source for source in now.sources if source.label not in sources]
    if restarted & in_use:
        names = some(sorted(restarted & in_use), _MOST_NAMED)
        notes.append(f"A new epoch begins for {names}, so text that was seen may come again.")

    schedule = then.schedule
    if restarted or old_T != T:
        schedule = Schedule(schedule.exact, _carried(schedule.tally(old_row), restarted))
    schedule.add(ahead)
    carried_on = Saved(now.settings, [*sources.values(), *added], now.plan, schedule, Origin(step, row))
    return carried_on, " ".join(notes)


def _rows_differ(old: SavedSource, new: SavedSource, settings: Mapping[str, Any]) -> bool:
    """Only packing makes rows depend on where documents end."""
    return old.digest != new.digest or ("packing" in settings and old.delimiter != new.delimiter)


def _carried(tally: Tally, restarted: set[str]) -> Tally:
    return Tally({label: count for label, count in tally.drawn.items() if label not in restarted}, tally.owed)


def _fingerprint(saved: Saved) -> dict[str, Any]:
    return saved.settings | describe_sources(saved.sources) | describe_plan(saved.plan)
