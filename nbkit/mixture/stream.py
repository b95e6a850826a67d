"""What a mixture's stream is on every rank: its sources, its schedule, and the rows that each step holds."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nbkit.core.errors import counted, some, warn
from nbkit.core.order import permute
from nbkit.mixture.changes import go_on, list_changes
from nbkit.mixture.packing import shuffle_by_blocks
from nbkit.mixture.sampler import Sampler
from nbkit.mixture.schedule import Schedule, labels_in, lay_out
from nbkit.mixture.sources import OpenedSource, Sources
from nbkit.mixture.spec import Mixture
from nbkit.mixture.state import Origin, Saved, SavedSource, read_state, record, write_state
from nbkit.mixture.tree import MAX_ROWS


class Stream:
    """`settings` is its states' fingerprint. `detects_delimiters` lets a state's delimiters overrule."""

    def __init__(
        self, sources: Sources, mixture: Mixture, settings: dict[str, Any], detects_delimiters: bool
    ) -> None:
        self.settings, self._sources, self._detects_delimiters = settings, sources, detects_delimiters
        self._T, self._global_batch = settings["T"], settings["B * world_size"]
        self._mixture = sources.open(mixture)
        self._plan = lay_out(self._mixture, sources.labels, self._T)
        self._schedule = Schedule(exact=settings["sampling"] == "exact")
        self._schedule.add(self._plan)
        self._origin = Origin()
        # Both are by label. Every source so far has a record, and those that are not retired are open.
        self._records: dict[str, SavedSource] = {}
        self._drawn: dict[str, OpenedSource] = {}
        self._take_up(self._mixture)

    @property
    def names(self) -> list[str]:
        return [source.name for source in self._records.values()]

    @property
    def drawn(self) -> dict[int, OpenedSource]:
        """The sources that rows are drawn from, by their place in `names`."""
        return {place: source for place, source in self.opened.items() if source.shards}

    @property
    def opened(self) -> dict[int, OpenedSource]:
        """Those, and the ones that hold no window."""
        sources = self._sources.windowless | self._drawn
        return {place: sources[label] for place, label in enumerate(self._records) if label in sources}

    def sampler(self) -> Sampler:
        """It follows the schedule, but not a loaded state or an added source."""
        shift = self._origin.row - self._origin.step * self._global_batch
        shuffle = shuffle_by_blocks if "packing" in self.settings else permute
        sources = list(self._drawn.values())
        return Sampler(sources, self._schedule, self._T, self.settings["seed"], shift, shuffle)

    def row_of(self, step: int) -> int:
        """The first global row of a step. It refuses one that the stream has no record of."""
        row = self._origin.row_of(step, self._global_batch)
        if row >= MAX_ROWS:
            raise ValueError(f"step {step:,} is past the last row that can be drawn, {MAX_ROWS - 1:,}")
        self._schedule.at(row)
        return row

    def weights(self, step: int) -> dict[str, float]:
        weights = self._weights_at(self.row_of(step))
        return {self._records[label].name: weight for label, weight in weights.items()}

    def set_weights(self, mixture: Mixture, step: int) -> bool:
        """Replace the schedule from `step` on. Returns whether that added a source."""
        mixture, row = self._sources.open(mixture), self.row_of(step)
        dropped = len(self._schedule.spans) - self._schedule.begun(row)
        if dropped:
            phases = counted(dropped, "phase")
            warn(f"set_weights replaces {phases} that had not begun. Pass phases to keep them.")
        self._schedule.add(lay_out(mixture, self._sources.labels, self._T, row, self._weights_at(row)))
        return self._take_up(mixture)

    def state(self, step: int) -> dict[str, Any]:
        saved = Saved(self.settings, list(self._records.values()), self._plan, self._schedule, self._origin)
        return write_state(saved, step)

    def load(self, state: Mapping[str, Any], allow_changes: bool) -> None:
        """Go on from a state, or raise and stay as it was."""
        saved = read_state(state)
        found = self._find(saved.sources)
        now = saved._replace(
            settings=self.settings, sources=list(map(record, found.values())), plan=self._plan
        )
        plan_at_old_T = lay_out(self._mixture, self._sources.labels, saved.settings["T"])
        changes = list_changes(saved, now._replace(plan=plan_at_old_T), allow_changes)
        if changes:
            saved, warning = go_on(saved, now, state["position"], plan_at_old_T == saved.plan, changes)
            warn(warning)
        drawn = {
            each.label: replace(found[each.label], restarts=each.restarts)
            for each in saved.sources
            if not each.retired
        }
        self._warn_of_delimiters(drawn)
        self._schedule, self._origin, self._drawn = saved.schedule, saved.origin, drawn
        self._records = {each.label: each for each in saved.sources}
        self._records |= {label: record(source) for label, source in drawn.items()}  # a path may have moved
        self._record_windowless()

    def _weights_at(self, row: int) -> Mapping[str, float]:
        span, _ = self._schedule.at(row)
        return span.shares.at(row)

    def _take_up(self, mixture: Mixture) -> bool:
        """Draw from these sources too. Returns whether any is new, or back from retirement."""
        sources = [self._sources.by_name[name] for name in mixture.sources]
        added = [source for source in sources if source.label not in self._drawn]
        for source in added:
            if source.label in self._records:
                source = replace(source, restarts=self._records[source.label].restarts)
            self._drawn[source.label], self._records[source.label] = source, record(source)
        self._record_windowless()
        return bool(added)

    def _record_windowless(self) -> None:
        for label, source in self._sources.windowless.items():
            self._records.setdefault(label, record(source))

    def _find(self, saved: list[SavedSource]) -> dict[str, OpenedSource]:
        """The sources of the mixture and of a state. Labels match them up, since a path may have moved."""
        own, opened = labels_in(self._plan), self._sources.by_label
        wanted = [each for each in saved if each.label in own or not each.retired]
        self._sources.reopen({each.name: each.path for each in wanted if each.label not in opened})
        opened = self._sources.by_label
        found = {label: opened[label] for label in own}
        for each in wanted:
            source = opened.get(each.label)
            if source is None:
                continue
            # Detection may differ between releases, and the stream must not. Other data is detected anew.
            is_possible = each.delimiter != "index" or all(shard.index_path for shard in source.shards)
            if self._detects_delimiters and is_possible and source.digest == each.digest:
                source = replace(source, delimiter=each.delimiter)
            found[each.label] = replace(source, restarts=each.restarts)
        return found

    def _warn_of_delimiters(self, drawn: Mapping[str, OpenedSource]) -> None:
        detected = self._sources.by_label
        overruled = [
            f"{source.name} ({source.delimiter!r}, not {detected[label].delimiter!r})"
            for label, source in drawn.items()
            if source.delimiter != detected[label].delimiter
        ]
        if overruled:
            warn(f"The stream goes on with the state's delimiter, not the one detected: {some(overruled)}")
