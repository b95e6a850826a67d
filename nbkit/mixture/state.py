"""What a mixture loader's state holds beside its position, and how a run goes on from one that differs."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from nbkit.core.errors import DataError, check_choice, counted, some, warn
from nbkit.mixture.packing import Layout
from nbkit.mixture.sampler import (
    Plan,
    Ramp,
    Schedule,
    Shares,
    Tally,
    labels_in,
    lay_out,
    nearest_row,
    onward,
    rescaled,
)
from nbkit.mixture.spec import CHOICES, load_mixture
from nbkit.runtime.loader import differences

STATE_FORMAT = 3  # format 2 has no whole chats, and is what is written where there are none
PHASES_KEPT = 1000  # of those that have begun. All but the last serve only to look back at earlier steps.

_CHANGEABLE = ("T", "B * world_size")  # of the settings
_MOST_NAMED = 20
_SOURCE_IN_FORMAT_1 = re.compile(r"(\d+) tokens in (\d+) shard\(s\) with digest (\w+), delimiter (\w+)")
_WEIGHT_IN_FORMAT_1 = re.compile(r"the weight of (.*) in phase (\d+)", re.DOTALL)


class SavedSource(NamedTuple):
    name: str
    path: str | list[str] | None  # its entry in `paths`
    label: str
    tokens: int
    shards: int
    digest: str
    delimiter: str
    mask_digest: str | None = None
    restarts: int = 0  # how often a change to it, or to T, has begun its order anew
    retired: bool = False  # not drawn from. It keeps its number and its tally, in case it is again.
    chats: int | None = None  # how many it gives, if it gives them whole
    truncated: bool = False  # overlong chats are cut short, and not left out

    @property
    def order(self) -> str:
        """What its shuffles are keyed by."""
        return f"{self.label}\0{self.restarts}" if self.restarts else self.label


class Origin(NamedTuple):
    """Where the stream last went on under other settings: a step, and the global row at which it begins."""

    step: int = 0
    row: int = 0


class Saved(NamedTuple):
    settings: dict[str, Any]
    sources: list[SavedSource]  # in the order of the loader's `sources`
    plan: Plan  # the mixture that the loader was made with
    schedule: Schedule  # what `set_weights` and changed resumes made of it
    origin: Origin

    def row_of(self, step: int) -> int:
        """The first global row of a step."""
        if step < self.origin.step:
            raise ValueError(
                f"step {step:,} is before step {self.origin.step:,}, where the run went on with changes. "
                "Load an earlier state, with the settings of that time, to see it."
            )
        return self.origin.row + (step - self.origin.step) * self.settings["B * world_size"]


def record(layout: Layout, path: str | list[str] | None) -> SavedSource:
    """It describes the shards that rows are drawn from. A source with none is retired from the start."""
    source, chats = layout.source, layout.chats
    shards = [shard for shard in layout.shards if chats or shard.tokens > layout.T] or layout.shards
    if len(shards) < len(source.shards):
        source = replace(source, shards=shards)
    contents = (source.tokens, len(shards), source.digest, source.delimiter, source.mask_digest)
    saved = SavedSource(source.name, path, source.label, *contents, retired=not layout.rows)
    return saved._replace(chats=len(chats.lengths), truncated=chats.truncate) if chats else saved


def write_state(saved: Saved, step: int) -> dict[str, Any]:
    """All but the settings, which are the fingerprint."""
    row, schedule = saved.row_of(step), saved.schedule
    spans = schedule.spans[max(schedule.begun(row) - PHASES_KEPT, 0) :]
    phases = [_write_phase(span.row, span.shares) | {"afresh": span.afresh} for span in spans]
    sources = [source._asdict() for source in saved.sources]
    for source in sources:
        if source["chats"] is None:
            del source["chats"], source["truncated"]
    return {
        "format": STATE_FORMAT if any("chats" in source for source in sources) else 2,
        "row": row,
        "origin": saved.origin._asdict(),
        "sources": sources,
        "tally": _write_tally(schedule.tally(row)),
        "mixture": [_write_phase(*phase) for phase in saved.plan.items()],
        "schedule": {"tally": _write_tally(spans[0].before), "phases": phases},
    }


def read_state(state: Mapping[str, Any]) -> Saved:
    try:
        saved = _read_format_1(state) if state["format"] == 1 else _read_format_2(state)
        span, _ = saved.schedule.at(saved.row_of(state["position"]))
        delimiters = {source.label: source.delimiter for source in saved.sources}
        for label in span.shares.labels:
            check_choice("delimiter", delimiters[label], CHOICES["delimiter"])
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise DataError("This state's sources or schedule are damaged. Use an earlier one.") from error
    return saved


def _read_format_2(state: Mapping[str, Any]) -> Saved:
    settings = dict(state["fingerprint"])
    sources = [SavedSource(**source) for source in state["sources"]]
    schedule = Schedule(settings["sampling"] == "exact", Tally(**state["schedule"]["tally"]))
    for phase in state["schedule"]["phases"]:
        schedule.add(dict([_read_phase(phase)]), phase["afresh"])
    if schedule.tally(state["row"]).drawn != state["tally"]["drawn"]:
        raise ValueError("the schedule does not lead to the tally")
    plan = dict(_read_phase(phase) for phase in state["mixture"])
    return Saved(settings, sources, plan, schedule, Origin(**state.get("origin", {})))


def _read_format_1(state: Mapping[str, Any]) -> Saved:
    """Its fingerprint holds the sources and the mixture too, in words."""
    fingerprint, labels = dict(state["fingerprint"]), state["labels"]
    phases: dict[int, dict[str, float]] = {}
    for match in filter(None, map(_WEIGHT_IN_FORMAT_1.fullmatch, list(fingerprint))):
        phases.setdefault(int(match[2]), {})[match[1]] = fingerprint.pop(match[0])
    plan = {fingerprint.pop(f"the first row of phase {n}"): Shares(phases[n]) for n in sorted(phases)}
    schedule = Schedule(fingerprint["sampling"] == "exact")
    schedule.add(plan, afresh=True)
    paths: dict[str, str] = {}
    for call in state["set_weights"]:
        mixture = load_mixture(dict(call["mixture"]))
        row = call["step"] * fingerprint["B * world_size"]
        schedule.add(lay_out(mixture, labels, fingerprint["T"], row), afresh=True)
        paths = mixture.paths | paths
    sources = []
    for name, label in labels.items():
        described = fingerprint.pop(f"source {label}")
        [(tokens, shards, digest, delimiter)] = _SOURCE_IN_FORMAT_1.findall(described)
        sources.append(SavedSource(name, paths.get(name), label, int(tokens), int(shards), digest, delimiter))
    return Saved(fingerprint, sources, plan, schedule, Origin())


def _write_phase(row: int, shares: Shares) -> dict[str, Any]:
    phase: dict[str, Any] = {"row": row, "weights": dict(shares.weights)}
    if shares.ramp:
        phase["ramp"] = shares.ramp._asdict() | {"weights": dict(shares.ramp.weights)}
    return phase


def _read_phase(written: Mapping[str, Any]) -> tuple[int, Shares]:
    ramp = written.get("ramp")
    return written["row"], Shares(dict(written["weights"]), Ramp(**ramp) if ramp else None)


def _write_tally(tally: Tally) -> dict[str, Any]:
    return {"drawn": dict(tally.drawn), "owed": dict(tally.owed)}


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
    problem = f"This state was saved with other data or settings: {some(changes.values())}."
    shards = {source.label: source.shards for source in then.sources}
    if any(source.shards < shards.get(source.label, 0) for source in now.sources):
        problem += (
            " A held-out file is read only if the mixture's `paths` lists it. To go on reading one, list its "
            "source's files there, in the order of their names: `paths: {web: [d/train*.bin, d/val.bin]}`."
        )
    raise DataError(f"{problem} {remedy}, or start without the state.")


def resume_with_changes(then: Saved, now: Saved, step: int, same_mixture: bool, changes: list[str]) -> Saved:
    """The state that carries `then` on from `step` as `now` is set up, with a warning. It uses `then` up.

    The step count goes on, and so does the count of tokens, which places the phases. With exact sampling a
    source keeps its tally, and so its place in its epoch, for as long as its rows stay what they were.
    """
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
        drawn, owed = schedule.tally(old_row)
        kept = {label: count for label, count in drawn.items() if label not in restarted}
        schedule = Schedule(schedule.exact, Tally(kept, owed))
    schedule.add(ahead)
    warn(" ".join(notes))
    return Saved(now.settings, [*sources.values(), *added], now.plan, schedule, Origin(step, row))


def _rows_differ(old: SavedSource, new: SavedSource, settings: Mapping[str, Any]) -> bool:
    """Windows depend on the tokens alone, documents on their edges too, and chats also on their masks."""
    fields = ["digest", "chats", "truncated"]
    if new.chats or "packing" in settings:
        fields.append("delimiter")
    if new.chats:
        fields.append("mask_digest")
    return any(getattr(old, field) != getattr(new, field) for field in fields)


def _fingerprint(saved: Saved) -> dict[str, Any]:
    """All that decides the batches, under names that an error can show."""
    entries = dict(saved.settings)
    for source in (source for source in saved.sources if not source.retired):
        entries[f"source {source.label}"] = (
            f"{counted(source.tokens, 'token')} in {counted(source.shards, 'shard')} "
            f"with digest {source.digest}, delimiter {source.delimiter}"
        )
        if source.mask_digest:
            entries[f"the loss mask of {source.label}"] = f"one with digest {source.mask_digest}"
        if source.chats:
            overlong = "truncate" if source.truncated else "drop"
            entries[f"the packing of {source.label}"] = f"{source.chats:,} whole chats, {overlong=}"
    for number, (row, (weights, ramp)) in enumerate(saved.plan.items(), 1):
        entries[f"the first row of phase {number}"] = row
        entries |= {f"the weight of {label} in phase {number}": weight for label, weight in weights.items()}
        if ramp:
            entries[f"the row at which the ramp of phase {number} ends"] = ramp.stop
    return entries
