"""Batches from a weighted mixture of token shards.

Global row r is a pure function of the data, the mixture, the seed and r. Step s of a rank holds the B rows
from (s * world_size + rank) * B on. So any step costs the same to reach, and the global batch does not
depend on how many ranks share it. `sampler` gives each row's source, `reader` its tokens, and `batch` the
tensors.
"""

import copy
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import DTypeLike
from torch.utils.data import get_worker_info

from nbkit.core.errors import DataError, check_choice, check_int, counted, some, warn
from nbkit.core.files import SAMPLES, StrPath
from nbkit.core.order import derive_key
from nbkit.mixture.batch import OUTPUTS
from nbkit.mixture.corpus import Corpus
from nbkit.mixture.packing import Layout, keeps_chats_whole
from nbkit.mixture.reader import Places, Reader
from nbkit.mixture.sampler import Schedule, draw, labels_in, lay_out
from nbkit.mixture.source import Source
from nbkit.mixture.spec import CHOICES, Mixture, MixtureLike, Phase, load_mixture
from nbkit.mixture.state import (
    STATE_FORMAT,
    Origin,
    Saved,
    SavedSource,
    list_changes,
    read_state,
    record,
    resume_with_changes,
    write_state,
)
from nbkit.runtime.device import Compact, Device, resolve_device
from nbkit.runtime.frameworks import check_transformers
from nbkit.runtime.loader import ENDLESS, Loader, Settings, Stream
from nbkit.runtime.prefetch import Prefetcher

if TYPE_CHECKING:
    import pandas as pd

_SAMPLE_TOKENS = 10_000_000  # what a loader gives that was never told where its data is
_PLACED_ROWS = 1 << 15
_FEW_SHARDS = 10


class MixtureLoader(Loader["MixtureStream"]):
    """A stream of `TokenBatch`es of B rows of T tokens, endless unless `steps` is given.

        loader = MixtureLoader("train", {"web": 0.7, "code": 0.3}, T=2048, B=8, data_dir="data")
        loader = MixtureLoader("train", "mixture.yaml")  # as the tuner saved it
        inp, tgt, doc = loader.next()

    A setting that is None comes from the mixture file, or else from a loaded state, or else is its default.

    Args:
        split: The folder in `<data_dir>/tok` to read, such as "train" or "val".
        mixture: The weights by source, in one phase or several: a name in `nbkit.MIXTURES`, a dict, or a
            JSON or YAML file. A source is a folder's name, a path or a glob.
        T: Tokens in a row.
        B: Rows in each rank's batch. A file's `global_batch` is shared out over the ranks.
        seed: Decides the stream, and is 0 by default. Give every rank the same one.
        prefetch: How many batches a thread makes ahead. 0 uses no thread.
        data_dir: The folder that holds `tok/<split>/<source>/`, or a `Corpus` that has opened it. The
            default is `$NBKIT_DATA`, or else nbkit's samples, for the first 10M tokens.
        stream: False uses no thread, whatever `prefetch` is.
        eos_id: The token that marks documents. It is required where there is no `tok/meta.json`.
        dtype: The type of the tokens in shards that do not record it, such as "uint16".
        delimiter: "after" or "before" says on which side of a document its EOS lies, and "index" reads
            documents from the shards' index. By default it is detected.
        sampling: "exact", the default, keeps every source within 2 rows of its share, or 4 over many phases,
            and gives each row of a source once before any twice. "random" draws each window afresh.
        rank: This process's number among those that share the stream. None detects it.
        world_size: How many processes share the stream. None detects it.
        device: Where batches are delivered. "auto" is the accelerator if there is one, or else the CPU.
        packing: By default a source with loss masks gives whole chats, padded, and any other gives windows,
            which end wherever a row does. "documents" keeps those others' documents whole too, with no
            padding. "windows" gives windows of every source, as random sampling does.
        output: "tuple" gives `TokenBatch`es, "dict" plain dicts of the same, and "transformers" what
            `model(**batch)` takes.
        steps: The step at which the stream ends, and the loader's length, also after a resume or a seek.
            It counts batches, so multiply optimizer steps by the gradient accumulation.
        strict: Whether a missing source is an error, or the others share its weight. By default it is an
            error unless only a preset names it. False also accepts any number of shards under a row long.
        overlong: What to do about a chat of more than T tokens: "drop", "truncate" or "error". By default it
            is dropped, but more than a tenth of a source is an error.
        allow_changes: The default for `load_state_dict`, since frameworks call that with the state alone.
    """

    KIND, NEWEST_FORMAT = "mixture", STATE_FORMAT
    DEFAULTS = {"seed": 0, "sampling": "exact"}  # noqa: RUF012

    def __init__(
        self,
        split: str,
        mixture: MixtureLike,
        T: int | None = None,
        B: int | None = None,
        seed: int | None = None,
        prefetch: int = 4,
        data_dir: StrPath | Corpus | None = None,
        stream: bool = True,
        *,
        eos_id: int | None = None,
        dtype: DTypeLike | None = None,
        delimiter: str | None = None,
        sampling: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        device: Device = "auto",
        packing: str | None = None,
        output: str = "tuple",
        steps: int | None = None,
        strict: bool | None = None,
        overlong: str | None = None,
        allow_changes: bool = False,
    ) -> None:
        self.output = check_choice("output", output, OUTPUTS)
        if output == "transformers":
            check_transformers("4.53.1", "lets the documents of a row see one another")
        self.steps = None if steps is None else check_int("steps", steps, least=0)
        self.allow_changes = allow_changes
        self._split, self._mixture = split, load_mixture(mixture)
        of_rows = {"T": T, "B": B, "global_batch": None, "packing": packing, "overlong": overlong}
        of_order = {"seed": seed, "sampling": sampling, "strict": strict}
        of_data = {"data_dir": data_dir, "eos_id": eos_id, "dtype": dtype, "delimiter": delimiter}
        super().__init__(
            {**of_rows, **of_order, **of_data},
            self._mixture.settings,
            rank=rank,
            world_size=world_size,
            prefetch=prefetch if stream else 0,
            device=device,
        )
        self.T, self.B = self._stream.T, self._stream.B
        if self.steps is not None:
            self.check_length(self.steps)

    @property
    def seed(self) -> int:
        return self._stream.settings["seed"]

    @property
    def sampling(self) -> str:
        return self._stream.settings["sampling"]

    @property
    def packing(self) -> str:
        """That of the sources with no loss masks."""
        return self._stream.settings["packing"] or "windows"

    @property
    def corpus(self) -> Corpus:
        """The shards that it reads, with their tokenizer and vocabulary."""
        return self._stream.corpus

    @property
    def step(self) -> int:
        """The step that the next batch will be."""
        return self._place.position

    @property
    def sources(self) -> list[str]:
        """The names that a batch's `source` indexes. `set_weights` only appends, and a resume keeps them."""
        return [source.name for source in self._stream.saved.sources]

    def next(self, device: Device | None = None) -> Any:
        """The next batch, on `device` if one is given and otherwise on the loader's own."""
        if not self._place.begun:
            self._check_setup()
            self._next_place()
        return self._take(self._place, None if device is None else resolve_device(device))

    def __next__(self) -> Any:
        return self.next()

    def __iter__(self) -> Iterator[Any]:
        if self.steps and self.step >= self.steps and not get_worker_info():
            warn(f"The stream has ended at steps={self.steps} and has no second epoch. Raise `steps`.")
        return super().__iter__()

    def __len__(self) -> int:
        if self.steps is None:
            raise TypeError("This loader is endless. Give it `steps` to give it a length.")
        return self.steps

    def __bool__(self) -> bool:
        return True  # or Python would ask for the length

    def seek(self, step: int) -> None:
        """Make `step` the next batch, as if all before it had been taken. Call it on every rank."""
        self._check_no_workers("seek", "Seek before they start")
        self._seek(0, self._only(step).start)

    def describe(self) -> dict[str, float]:
        """The weights in force for the next batch, over the sources that were found."""
        names = {source.label: source.name for source in self._stream.saved.sources}
        return {names[label]: weight for label, weight in self._stream.weights(self.step).items()}

    def batch(self, step: int, *, all_ranks: bool = False) -> Any:
        """The batch at any `step`, from 0, on the CPU. `all_ranks` gives the global batch. Nothing moves."""
        stream, steps = self._stream, self._only(step)
        places = stream.places(steps, all_ranks)
        return next(stream.reader.batches(places, steps, len(places.shards), stream.packed)).expand()

    def locate(self, step: int, *, pieces: bool = False, all_ranks: bool = False) -> "pd.DataFrame":
        """Where each row of the batch at `step` starts: its `source`, `file`, and `offset` in tokens.

        Args:
            step: Any step, from 0.
            pieces: Give a line for each piece of a row's inputs, with its `row` and its number of `tokens`.
                A piece is a window, a chat, or a packed document or part of one. Padding is none.
            all_ranks: Give the rows of the global batch, of which each rank has B in turn.
        """
        import pandas as pd  # a training job imports this module, and must not pay for pandas

        reader, places = self._stream.reader, self._stream.places(self._only(step), all_ranks)
        rows, shards, offsets, lengths = reader.pieces(places, self._stream.packed)
        [lasts] = np.diff(rows, append=-1).nonzero()
        lengths[lasts[np.bincount(rows, lengths) > self.T]] -= 1  # a full row's last token is no input
        sources = [reader.layouts[owner].source.name for owner in reader.owners[shards]]
        files = [reader.shards[shard].path for shard in shards]
        columns = {"row": rows, "source": sources, "file": files, "offset": offsets, "tokens": lengths}
        table = pd.DataFrame(columns)
        if pieces:
            return table
        return table.drop_duplicates("row", ignore_index=True).drop(columns=["row", "tokens"])

    def fixed_batches(self, n: int, seed: int = 1234) -> dict[str, list[Any]]:
        """`n` CPU batches of each source alone, for a quick evaluation: of whole chats, or else of windows.

        `seed` chooses their rows. The weights, the rank and the loader's own seed do not move them.
        """
        self._check_open()
        n, seed = check_int("n", n, least=0), check_int("seed", seed, least=0)
        batches = {}
        for number, layout in self._stream.reader.numbered.items():
            if layout.rows:
                alone = Reader({number: layout}, self.T, self.output)
                batches[layout.source.name] = [each.expand() for each in alone.fixed(n, self.B, seed)]
        return batches

    def eval_batches(self) -> "EvalBatches":
        """A full pass over every source, shared out over the ranks. The stream does not move.

        It has a length, the same on every rank, and each loop over it is the whole pass again. It holds
        every chat once, and of any other source every token but a shard's first is a target once.
        """
        self._check_open()
        return EvalBatches(self)

    def set_weights(self, weights: MixtureLike) -> None:
        """Replace the rest of the schedule, from the very next batch. Call it on every rank at one step.

        `weights` takes whatever the loader's `mixture` does. Its phases count their tokens from here,
        and the first may ramp from the weights in force.
        """
        self._check_no_workers("set_weights", "Use phases")
        mixture = load_mixture(weights, in_mid_run=True)
        self._stop_prefetching()
        self._stream.set_weights(mixture, self.step)

    def load_state_dict(self, state: Mapping[str, Any], allow_changes: bool | None = None) -> None:
        """Go on from `state`, which `state_dict` returned, with no replay.

        A setting that you did not choose is taken from the state. The data and the others must be as they
        were, but B * world_size may be shared out differently. With `allow_changes`, T, B * world_size, the
        phases and the sources may differ, and a warning says how. The seed, the sampling, the packing and
        the EOS id never may.
        """
        allowed = self.allow_changes if allow_changes is None else allow_changes
        self._follow(self._stream_for(state).resumed(state, allowed))
        self._seek(0, state["position"])

    def check_length(self, steps: int) -> None:
        """Warn if a run of so many `steps` would end before the mixture's last phase begins."""
        saved, global_batch = self._stream.saved, self.B * self.world_size
        last = saved.schedule.spans[-1].row
        needed = saved.origin.step + (last - saved.origin.row) // global_batch
        if 0 < steps <= needed:
            warn(
                f"The run ends after {counted(steps, 'batch', 'batches')}, but the mixture's last phase "
                f"begins only in batch {needed + 1:,}. A batch is {global_batch * self.T:,} tokens over all "
                "ranks, and `steps` counts batches: multiply optimizer steps by the accumulation."
            )

    def _open(self, settings: Settings) -> "MixtureStream":
        for name in ("sampling", "packing", "overlong"):
            if settings[name] is not None:
                check_choice(name, settings[name], CHOICES[name])
        if settings["packing"] == "documents" and settings["sampling"] != "exact":
            raise ValueError('packing="documents" needs sampling="exact".')
        ranks = (self.rank, self.world_size)
        return MixtureStream(self._split, self._mixture, settings, *ranks, self.output, self.steps)

    def _saved_settings(self, state: Mapping[str, Any]) -> Settings:
        saved = read_state(state).settings
        return {name: saved.get(name) for name in ("seed", "sampling", "packing")}

    def _only(self, step: int) -> range:
        self._check_open()
        self._stream.weights(check_int("step", step, least=0))  # refuses a step that it has no record of
        return range(step, step + 1)


class EvalBatches:
    """What `MixtureLoader.eval_batches` gives. A batch's `source` indexes `sources`."""

    def __init__(self, loader: MixtureLoader) -> None:
        self.sources, self._reader = loader.sources, loader._stream.reader
        self._B, self._rank, self._world_size = loader.B, loader.rank, loader.world_size
        self._prefetch, self._device = loader.prefetch, loader.device
        self._steps = self._reader.steps_in_pass(self._B, self._world_size)

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Any]:
        batches = self._reader.full_pass(self._B, self._rank, self._world_size)
        return Prefetcher(batches, self._prefetch, self._device)


class MixtureStream(Stream):
    """A mixture's sources and schedule, and the rows that each step of one rank holds."""

    has_epochs = False

    def __init__(
        self,
        split: str,
        mixture: Mixture,
        settings: Settings,
        rank: int,
        world_size: int,
        output: str,
        steps: int | None,
    ) -> None:
        self.settings, self._rank, self._world_size = settings, rank, world_size
        self._output, self._steps = output, ENDLESS if steps is None else steps
        self.T, self.B = _shape(settings, world_size)
        self._seed = check_int("seed", settings["seed"], least=0)
        self.packed = settings["packing"] == "documents"
        self._whole_chats = keeps_chats_whole(settings["packing"], settings["sampling"])
        self.corpus = _corpus(split, mixture, settings)
        is_named = self.corpus.data_dir != SAMPLES or settings["data_dir"] or os.environ.get("NBKIT_DATA")
        self._sample_steps = ENDLESS if is_named else -(-_SAMPLE_TOKENS // (self.T * self.B * world_size))

        self._layouts: dict[str, Layout] = {}  # of every source that was opened, by label
        self._paths: dict[str, Any] = {}
        self._mixture, labels = self._open(mixture)
        fingerprint = {  # saved states hold these keys, as worded
            "T": self.T,
            "B * world_size": self.B * world_size,
            "seed": self._seed,
            "sampling": settings["sampling"],
            "eos_id": self.corpus.eos_id,
            **({"packing": "documents"} if self.packed else {}),
        }
        plan = lay_out(self._mixture, self._labels(), self.T)
        self.saved = Saved(fingerprint, [], plan, Schedule(settings["sampling"] == "exact"), Origin())
        self.saved.schedule.add(plan)
        self._take_up(labels)

    def length(self, epoch: int) -> int:
        return self._steps

    def batches(self, epoch: int, positions: range) -> Iterator[Compact]:
        steps = range(positions.start, min(positions.stop, self._sample_steps), positions.step)
        done, most = 0, max(_PLACED_ROWS // self.B, 1)
        # Few steps are placed at first, so the first batch after a seek comes at once.
        while placed := steps[done : done + min(done + 1, most)]:
            yield from self.reader.batches(self.places(placed), placed, self.B, self.packed)
            done += len(placed)
        if positions[done:]:
            raise DataError(
                "No data was named, so these batches came from nbkit's samples, which serve only a first try "
                f"of {_SAMPLE_TOKENS:,} tokens. Pass data_dir= the folder that holds your `tok`, or "
                "data_dir=nbkit.SAMPLES to go on with the samples."
            )

    def places(self, steps: range, all_ranks: bool = False) -> Places:
        global_batch = self.B * self._world_size
        own = np.arange(global_batch) if all_ranks else self._rank * self.B + np.arange(self.B)
        firsts = self.saved.row_of(steps.start) + steps.step * global_batch * np.arange(len(steps))
        sources, counts = draw(self.saved.schedule, (firsts[:, None] + own).ravel(), self._places, self._seed)
        if self.saved.schedule.exact:
            return self.reader.shuffled(sources, counts, self._keys, self.packed)
        return self.reader.random(sources, counts, derive_key(self._seed, "window"))

    def weights(self, step: int) -> Mapping[str, float]:
        """By label."""
        row = self.saved.row_of(step)
        return self.saved.schedule.at(row)[0].shares.at(row)

    def set_weights(self, mixture: Mixture, step: int) -> None:
        mixture, found = self._open(mixture)
        row, schedule = self.saved.row_of(step), self.saved.schedule
        if dropped := len(schedule.spans) - schedule.begun(row):
            warn(f"set_weights replaces {counted(dropped, 'phase')} yet to begin. Pass phases to keep them.")
        schedule.add(lay_out(mixture, self._labels(), self.T, row, self.weights(step)))
        self._take_up(found)

    def fingerprint(self) -> dict[str, Any]:
        return dict(self.saved.settings)

    def state(self, position: int) -> dict[str, Any]:
        return write_state(self.saved, position)

    def resumed(self, state: Mapping[str, Any], allow_changes: bool = False) -> Self:
        then = read_state(state)
        stream = copy.copy(self)
        now = stream._reopen(then)
        plan_at_old_T = lay_out(self._mixture, self._labels(), then.settings["T"])
        if changes := list_changes(then, now._replace(plan=plan_at_old_T), allow_changes):
            same_mixture = plan_at_old_T == then.plan
            stream.saved = resume_with_changes(then, now, state["position"], same_mixture, changes)
        else:  # but a path may have moved
            found = {each.label: each for each in now.sources}
            stream.saved = then._replace(sources=[found.get(each.label, each) for each in then.sources])
        stream._take_up([label for label, layout in stream._layouts.items() if not layout.rows], renew=True)
        return stream

    def close(self) -> None:
        self.reader.release()

    def _open(self, mixture: Mixture) -> tuple[Mixture, list[str]]:
        """Open a mixture's sources. Returns it over those that can be used, and the labels of all."""
        self._paths = mixture.paths | self._paths
        mixture = self.corpus.add(mixture)
        sources = [self.corpus.sources[name] for name in mixture.sources if name in self.corpus.sources]
        layouts = [self._layouts.get(source.label) or self._lay_out(source) for source in sources]
        mixture = self._over_usable(mixture, layouts)
        if self.packed and not self.settings["delimiter"] and not any(each.is_divided for each in sources):
            raise DataError(
                f"The EOS id {self.corpus.eos_id} occurs nowhere in a sample of the sources, so there are no "
                'documents to keep whole. Check eos_id. If they are one long text, pass delimiter="after".'
            )
        new = [layout for layout in layouts if layout.source.label not in self._layouts]
        if self.corpus.split == "train":
            self._report_short_shards(new)
        if notes := [note for layout in new if layout.chats and (note := layout.chats.notice())]:
            warn(f"Some chats are not trained on whole. {some(notes)}.")
        self._layouts |= {layout.source.label: layout for layout in new}
        return mixture, [layout.source.label for layout in sorted(layouts, key=lambda each: not each.rows)]

    def _report_short_shards(self, layouts: list[Layout]) -> None:
        """No window fits in one. A few are a corpus's tail ends, but a file a document may lose it all."""
        for layout in layouts:
            lost = sum(shard.tokens for shard in layout.short) / layout.source.tokens
            is_much = lost > 0.1 and len(layout.short) > _FEW_SHARDS
            if layout.rows and is_much and self.settings["strict"] is not False:
                raise DataError(
                    f"{lost:.0%} of its tokens lie in shards of fewer than T + 1 = {self.T + 1}, and would "
                    "never be trained on. Join its shards, lower T, or pass strict=False to leave those out.",
                    place=f"source {layout.source.name!r}",
                )
        if short := [shard.path for layout in layouts for shard in layout.short]:
            warn(
                f"Skipped {counted(len(short), 'shard')} with fewer than T + 1 = {self.T + 1} tokens, which "
                f"only eval_batches reads: {some(short)}"
            )

    def _over_usable(self, mixture: Mixture, layouts: list[Layout]) -> Mixture:
        corpus, strict = self.corpus, self.settings["strict"]
        usable = {layout.source.name for layout in layouts if layout.rows}
        if corpus.split != "train" and strict is not False:  # a full pass reads one that is under a row, too
            usable |= {layout.source.name for layout in layouts} - mixture.optional
        where = corpus.data_dir / "tok" / corpus.split if corpus.data_dir else "the paths given"
        try:
            return mixture.over(usable, where, corpus.folders, strict)
        except DataError:
            short = [layout for layout in layouts if layout.source.name not in usable]
            if not short:
                raise
        least = min(max(shard.tokens for shard in layout.shards) for layout in short)
        or_rest = (
            ", or pass strict=False to go on with the other sources" if usable and strict is not False else ""
        )
        raise DataError(
            f"No shard of {some(repr(layout.source.name) for layout in short)} has the T + 1 = {self.T + 1} "
            f"tokens of a row. Use a T below {least:,}, or join the shards{or_rest}."
        )

    def _reopen(self, then: Saved) -> Saved:
        """Open a state's sources as they were opened then. Returns what it would record of them now."""
        own = labels_in(self.saved.plan)
        before = {each.label: each for each in then.sources if each.label in own or not each.retired}
        added = [each for each in before.values() if each.label not in self._layouts]  # by set_weights
        paths = {each.name: each.path for each in added if each.path}
        self.corpus.add(Mixture([Phase("", None, {each.name: 1.0 for each in added})], paths))
        self._paths, self._layouts = paths | self._paths, dict(self._layouts)
        for source in self.corpus.sources.values():
            if source.label in before:
                self._layouts[source.label] = self._lay_out(source, before[source.label])
        labels = [label for label in dict.fromkeys([*own, *before]) if label in self._layouts]
        records = [self._record(label, before.get(label)) for label in labels]
        sources = [each for each in records if each.label in own or not each.retired]
        return then._replace(settings=self.saved.settings, sources=sources, plan=self.saved.plan)

    def _lay_out(self, source: Source, then: SavedSource | None = None) -> Layout:
        """What was not chosen is as it was `then`: defaults and detection change, but a stream must not."""
        whole, overlong = self._whole_chats, self.settings["overlong"]
        if then and then.chats:
            overlong = overlong or ("truncate" if then.truncated else "drop")
        elif then and then.mask_digest:
            whole = False
        layout = Layout(source, self.T, whole, overlong)
        if then and then.delimiter != source.delimiter and not self.settings["delimiter"]:
            is_possible = then.delimiter != "index" or source.indexed
            if is_possible and record(layout, None).digest == then.digest:
                return Layout(replace(source, delimiter=then.delimiter), self.T, whole, overlong)
        return layout

    def _labels(self) -> dict[str, str]:
        return {layout.source.name: label for label, layout in self._layouts.items()}

    def _record(self, label: str, then: SavedSource | None) -> SavedSource:
        layout = self._layouts[label]
        saved = record(layout, self._paths.get(layout.source.name))
        return saved._replace(restarts=then.restarts) if then else saved

    def _take_up(self, labels: list[str], renew: bool = False) -> None:
        """Read these sources too. One that was retired has its old number again."""
        records = {each.label: each for each in self.saved.sources}
        for label in labels:
            if label not in records or (records[label].retired and self._layouts[label].rows):
                records[label] = self._record(label, records.get(label))
                renew = True
        if not renew:
            return
        self.saved = self.saved._replace(sources=list(records.values()))
        layouts, keys = {}, []
        for number, each in enumerate(records.values()):
            layout = self._layouts.get(each.label)
            if layout and not (each.retired and layout.rows):  # a full pass reads one that has no rows
                layouts[number] = layout
                keys.append(derive_key(self._seed, "windows", each.order))
        self.reader, self._keys = Reader(layouts, self.T, self._output), np.array(keys, np.uint64)
        self._places = {layout.source.label: place for place, layout in enumerate(layouts.values())}


def _shape(settings: Settings, world_size: int) -> tuple[int, int]:
    """T and B."""
    T, B, global_batch = settings["T"], settings["B"], settings["global_batch"]
    if B is None and global_batch is not None:
        B, spare = divmod(global_batch, world_size)
        if spare:
            raise ValueError(
                f"The mixture's global_batch of {global_batch} cannot be shared evenly among {world_size} "
                "ranks. Use a number of ranks that divides it, or pass B= for another global batch."
            )
    if T is None or B is None:
        raise ValueError(
            "Pass T= and B=, the tokens in a row and the rows in a batch. Only a mixture file with `T` and "
            "`global_batch` under `loader`, as the tuner saves it, can do without."
        )
    return check_int("T", T), check_int("B", B)


def _corpus(split: str, mixture: Mixture, settings: Settings) -> Corpus:
    data = settings["data_dir"]
    if not isinstance(data, Corpus):
        of_shards = {name: settings[name] for name in ("eos_id", "dtype", "delimiter")}
        return Corpus(data, split, **of_shards, paths=mixture.paths, sources=mixture.sources)
    if data.split != split:
        raise ValueError(f"The Corpus given as data_dir has opened the split {data.split!r}, not {split!r}.")
    return data
