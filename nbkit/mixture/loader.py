"""Batches from a weighted mixture of token shards.

Global row r is a pure function of the data, the mixture, the seed and r (see `sampler`). Step s of a rank
holds the B rows from (s * world_size + rank) * B on. So any step costs the same to reach, and the global
batch does not depend on how many ranks share it. This module delivers one rank's batches of a `Stream`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from numpy.typing import DTypeLike
from torch.utils.data import IterableDataset, get_worker_info

from nbkit.core.errors import check_choice, check_int, counted, some, warn
from nbkit.core.files import StrPath
from nbkit.core.order import permute
from nbkit.mixture.batch import OUTPUTS, TokenBatch
from nbkit.mixture.corpus import Corpus
from nbkit.mixture.packing import shuffle_by_blocks
from nbkit.mixture.reader import BatchReader, FullPass, PackedReader
from nbkit.mixture.sampler import MAX_ROWS, Sampler, Schedule, labels_in, lay_out
from nbkit.mixture.sources import OpenedSource, Sources
from nbkit.mixture.spec import Mixture, MixtureLike, load_mixture
from nbkit.mixture.state import (
    STATE_FORMAT,
    Origin,
    Saved,
    SavedSource,
    go_on,
    list_changes,
    read_state,
    record,
    write_state,
)
from nbkit.runtime.cursor import Cursor, Pass
from nbkit.runtime.device import Device, resolve_device
from nbkit.runtime.prefetch import Prefetcher
from nbkit.runtime.ranks import resolve_rank
from nbkit.runtime.state import check_state

# What a mixture's stream is on every rank: its sources, its schedule, and the rows that each step holds.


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


if TYPE_CHECKING:
    import pandas as pd


class MixtureLoader(IterableDataset):
    """A stream of `TokenBatch`es of B rows of T tokens, endless unless `steps` is given.

    Args:
        split: The folder in `<data_dir>/tok` to read, such as "train" or "val".
        mixture: The weights by source, in one phase or several: a name in `nbkit.MIXTURES`, a dict, or a
            JSON or YAML file. A source is a folder's name, a path or a glob. Weights are normalised over
            the sources that are found, and a warning names the others.
        T: Tokens in a row.
        B: Rows in each rank's batch.
        seed: Decides the stream. Give every rank the same one.
        prefetch: How many batches a thread makes ahead. 0 uses no thread.
        data_dir: The folder that holds `tok/<split>/<source>/`. None is `$NBKIT_DATA`, or else nbkit's
            samples.
        stream: False uses no thread, whatever `prefetch` is.
        eos_id: The token that marks documents. It is required where there is no `tok/meta.json`.
        dtype: The type of the tokens in shards that do not record it, such as "uint16". None takes it
            from `tok/meta.json`, or else from the look of the bytes.
        delimiter: "after" or "before" says on which side of a document its EOS lies, and "index" reads
            documents from a Megatron or datatrove index. None detects it.
        sampling: "random" draws each row afresh. "exact" keeps every source within 2 rows of its share,
            or 4 over many phases, and sees each window of a source once before any twice.
        rank: This process's number among those that share the stream. None detects it.
        world_size: How many processes share the stream. None detects it.
        device: Where batches are delivered. "auto" is the accelerator if there is one, or else the CPU.
        packing: "windows" cuts rows wherever they end. "documents" keeps documents whole, with no padding,
            and needs exact sampling.
        output: "tuple" gives `TokenBatch`es, "dict" plain dicts of the same, and "transformers" what
            `model(**batch)` takes.
        steps: The step at which the stream ends, and the loader's length, also after a resume or a seek.
        strict: True makes a missing source an error.
    """

    def __init__(
        self,
        split: str,
        mixture: MixtureLike,
        T: int,
        B: int,
        seed: int = 0,
        prefetch: int = 4,
        data_dir: StrPath | None = None,
        stream: bool = True,
        *,
        eos_id: int | None = None,
        dtype: DTypeLike | None = None,
        delimiter: str | None = None,
        sampling: str = "random",
        rank: int | None = None,
        world_size: int | None = None,
        device: Device = "auto",
        packing: str = "windows",
        output: str = "tuple",
        steps: int | None = None,
        strict: bool = False,
    ) -> None:
        self.T, self.B, self.seed = check_int("T", T), check_int("B", B), check_int("seed", seed, least=0)
        self.sampling = check_choice("sampling", sampling, ("random", "exact"))
        self.packing = check_choice("packing", packing, ("windows", "documents"))
        if self.packing == "documents" and self.sampling != "exact":
            raise ValueError('packing="documents" needs sampling="exact".')
        self.output = check_choice("output", output, OUTPUTS)
        self.steps = None if steps is None else check_int("steps", steps, least=0)
        self.rank, self.world_size = resolve_rank(rank, world_size)
        self.device = resolve_device(device)
        self._depth = check_int("prefetch", prefetch, least=0) if stream else 0
        mixture = load_mixture(mixture)
        settings: dict[str, Any] = {"eos_id": eos_id, "dtype": dtype, "delimiter": delimiter}
        self._corpus = Corpus(data_dir, split, **settings, paths=mixture.paths, sources=mixture.sources)
        sources = Sources(self._corpus, self.T, strict)
        self._stream = Stream(sources, mixture, self._settings(), detects_delimiters=delimiter is None)
        self._reader = self._make_reader()
        self._cursor = Cursor(
            self._reader.batches,
            None,
            prefetch=self._depth,
            device=self.device,
            world_size=self.world_size,
            detected=rank is None and world_size is None,
        )
        self._pass: Pass | None = None

    @property
    def step(self) -> int:
        """The step that the next batch will be."""
        return self._cursor.place.position

    @property
    def sources(self) -> list[str]:
        """The names that a batch's `source` indexes. `set_weights` only appends, and a resume keeps them."""
        return self._stream.names

    def next(self, device: Device | None = None) -> TokenBatch:
        """The next batch, on `device` if one is given and otherwise on the loader's own."""
        if self.steps is not None and self._has_ended(self.steps):
            raise StopIteration(f"the stream ends at steps={self.steps}")
        self._pass = self._pass or iter(self._cursor)
        # Not next(): Python acts on an interrupt as a builtin returns, which would lose the batch.
        return self._pass.__next__() if device is None else self._pass.next_on(resolve_device(device))

    def __next__(self) -> TokenBatch:
        return self.next()

    def __iter__(self) -> Iterator[TokenBatch]:
        self._cursor.check_caller()
        if get_worker_info():  # each worker takes its share of the steps
            self._pass = iter(self._cursor)
        elif self.steps and self.step >= self.steps:
            warn(f"The stream has ended at steps={self.steps} and has no second epoch. Raise `steps`.")
        return iter(self.next, None)

    def __len__(self) -> int:
        if self.steps is None:
            raise TypeError("This loader is endless. Give it `steps` to give it a length.")
        return self.steps

    def __bool__(self) -> bool:
        return True  # or Python would ask for the length

    def seek(self, step: int) -> None:
        """Make `step` the next batch, as if all before it had been taken. Call it on every rank."""
        self._cursor.check_no_workers("seek", "Seek before they start")
        self._cursor.seek(0, self._only(step).start)

    def describe(self) -> dict[str, float]:
        """The weights in force for the next batch, over the sources that were found."""
        return self._stream.weights(self.step)

    def batch(self, step: int) -> TokenBatch:
        """The batch at any `step`, counted from 0, on the CPU. The stream does not move."""
        return next(self._reader.batches(0, self._only(step))).expand()

    def locate(self, step: int, *, pieces: bool = False) -> "pd.DataFrame":
        """Where each row of the batch at `step` starts: its source, file, and offset in tokens.

        `pieces` gives a line for each piece of a row's inputs, with its row and its number of tokens.
        A window is one piece.
        """
        import pandas as pd

        sampler = self._reader.sampler
        rows, shards, offsets, lengths = self._reader.pieces(self._only(step))
        sources = [sampler.owners[shard].name for shard in shards]
        files = [sampler.shards[shard].path for shard in shards]
        columns = {"row": rows, "source": sources, "file": files, "offset": offsets, "tokens": lengths}
        table = pd.DataFrame(columns)
        if pieces:
            return table
        return table.drop_duplicates("row", ignore_index=True).drop(columns=["row", "tokens"])

    def fixed_batches(self, n: int, seed: int = 1234) -> dict[str, list[TokenBatch]]:
        """`n` CPU batches of each source alone, for evaluation.

        `seed` chooses their rows. The weights, the rank and the loader's own seed do not move them.
        They are windows, whatever the `packing`.
        """
        self._cursor.check_open()
        rows = check_int("n", n, least=0) * self.B
        seed = check_int("seed", seed, least=0)
        batches = {}
        for source in self._stream.drawn.values():
            windows = self._reader.sampler.locate_fixed(source.label, rows, seed)
            batches[source.name] = [compact.expand() for compact in self._reader.read(*windows)]
        return batches

    def eval_batches(self) -> Iterator[TokenBatch]:
        """One pass over every source, shared out over the ranks. The stream does not move.

        Every token but a shard's first is a target once. `loss_mask` hides padding, and every rank gets the
        same number of batches.
        """
        self._cursor.check_open()
        shape = (self.T, self.B, self.rank, self.world_size)
        batches = FullPass(self._stream.opened, self._corpus.eos_id, *shape, self.output)
        return iter(Prefetcher(batches, self._depth, self.device))

    def set_weights(self, weights: MixtureLike) -> None:
        """Replace the rest of the schedule, from the very next batch. Call it on every rank at one step.

        `weights` takes whatever the loader's `mixture` does. Its phases count their tokens from here,
        and the first may ramp from the weights in force.
        """
        self._cursor.check_no_workers("set_weights", "Use phases")
        mixture = load_mixture(weights, in_mid_run=True)
        self._cursor.discard_prefetched()
        if self._stream.set_weights(mixture, self.step):
            self._renew_reader()

    def state_dict(self) -> dict[str, Any]:
        """Where the stream stands, as plain JSON values to save with a checkpoint."""
        head = self._cursor.state("mixture", self._stream.settings, format=STATE_FORMAT)
        return head | self._stream.state(self.step)

    def load_state_dict(self, state: Mapping[str, Any], allow_changes: bool = False) -> None:
        """Continue from `state`, which `state_dict` returned, with no replay.

        The data and settings must be the same, except that B * world_size may be shared out differently.
        With `allow_changes`, T, B * world_size, the phases and the sources may differ, and a warning says
        how. The seed, the sampling, the packing and the EOS id never may.
        """
        self._cursor.check_open()
        check_state(state, "mixture", newest=STATE_FORMAT)
        self._stream.load(state, allow_changes)
        self._cursor.seek(state["epoch"], state["position"])
        self._renew_reader()

    def close(self) -> None:
        """Stop the thread and let go of the shards. A `with` block does this at its end."""
        self._cursor.close()
        self._reader.unmap()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pass": None}

    def _has_ended(self, steps: int) -> bool:
        worker = get_worker_info()
        return self.step + (worker.id if worker else 0) >= steps

    def _only(self, step: int) -> range:
        self._cursor.check_open()
        step = check_int("step", step, least=0)
        self._stream.row_of(step)
        return range(step, step + 1)

    def _settings(self) -> dict[str, Any]:
        """The fingerprint. Saved states hold these keys, as worded."""
        settings = {
            "T": self.T,
            "B * world_size": self.B * self.world_size,
            "seed": self.seed,
            "sampling": self.sampling,
            "eos_id": self._corpus.eos_id,
        }
        return settings if self.packing == "windows" else settings | {"packing": self.packing}

    def _make_reader(self) -> BatchReader:
        reader = PackedReader if self.packing == "documents" else BatchReader
        return reader(
            self._stream.sampler(),
            self._corpus.eos_id,
            self.B,
            self.rank,
            self.world_size,
            names=self.sources,
            output=self.output,
        )

    def _renew_reader(self) -> None:
        self._reader = self._make_reader()
        self._cursor.batches = self._reader.batches
