"""Batches from a weighted mixture of token shards.

Global row r is a pure function of the data, the mixture, the seed and r (see `sampler`). Step s of a rank
holds the B rows from (s * world_size + rank) * B on. So any step costs the same to reach, and the global
batch does not depend on how many ranks share it.
"""

import copy
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from numpy.typing import DTypeLike
from torch.utils.data import IterableDataset, get_worker_info

from nbkit.cursor import Cursor, Pass, check_state
from nbkit.device import Device, resolve_device
from nbkit.errors import DataError, check_choice, check_int, some, warn
from nbkit.files import StrPath, content_digest
from nbkit.mixture.batch import TokenBatch
from nbkit.mixture.corpus import Corpus, Source
from nbkit.mixture.sampler import Sampler, Segment
from nbkit.mixture.schedule import Mixture, MixtureLike, load_mixture
from nbkit.mixture.stream import Stream
from nbkit.ranks import resolve_rank

if TYPE_CHECKING:
    import pandas as pd


class MixtureLoader(IterableDataset):
    """An endless stream of `TokenBatch`es of B rows of T tokens.

    `mixture` is a preset's name, a dict, or a JSON or YAML file; a source in it is a folder's name, a path
    or a glob. `sampling="random"` draws each row afresh. `"exact"` keeps every source within 2 rows of its
    share, and sees each window of a source once before any twice. `stream=False` uses no thread.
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
    ) -> None:
        self.T, self.B, self.seed = check_int("T", T), check_int("B", B), check_int("seed", seed, least=0)
        self.sampling = check_choice("sampling", sampling, ("random", "exact"))
        self.rank, self.world_size = resolve_rank(rank, world_size)
        self.device = resolve_device(device)
        self._depth = check_int("prefetch", prefetch, least=0) if stream else 0
        mixture = load_mixture(mixture)
        settings: dict[str, Any] = {"eos_id": eos_id, "dtype": dtype, "delimiter": delimiter}
        self._corpus = Corpus(data_dir, split, **settings, paths=mixture.paths, sources=mixture.sources)
        self._sources: dict[str, Source] = {}  # less their shards that are too short
        self._digests: dict[str, str] = {}
        # The mixture from step 0 on, and then what each `set_weights` put in its place.
        self._history = [(0, self._on_disk(mixture))]
        self._stream = self._make_stream()
        self._cursor = Cursor(self._stream.batches, None, prefetch=self._depth, device=self.device)
        self._pass: Pass | None = None

    @property
    def step(self) -> int:
        """The step that the next batch will be."""
        return self._cursor.place.position

    def next(self, device: Device | None = None) -> TokenBatch:
        self._pass = self._pass or iter(self._cursor)
        return next(self._pass) if device is None else self._pass.next_on(resolve_device(device))

    def __next__(self) -> TokenBatch:
        return self.next()

    def __iter__(self) -> Iterator[TokenBatch]:
        self._cursor.check_open()
        if get_worker_info():  # each worker takes its share of the steps
            self._pass = iter(self._cursor)
        return iter(self.next, None)

    def describe(self) -> dict[str, float]:
        """The weights in force for the next batch, over the sources that were found."""
        row = self._first_row(self.step)
        return dict(next(weights for first_row, weights in reversed(self._segments()) if first_row <= row))

    def batch(self, step: int) -> TokenBatch:
        """Any step's batch, on the CPU. The stream does not move."""
        return next(self._stream.batches(0, self._only(step))).expand()

    def locate(self, step: int) -> "pd.DataFrame":
        """Each row's source, file, and offset in tokens."""
        import pandas as pd

        sampler, (shards, offsets) = self._stream.sampler, self._stream.locate(self._only(step))
        names = {source.label: name for name, source in self._sources.items()}
        sources = [names[sampler.owners[shard].label] for shard in shards]
        files = [sampler.shards[shard].path for shard in shards]
        return pd.DataFrame({"source": sources, "file": files, "offset": offsets})

    def fixed_batches(self, n: int, seed: int = 1234) -> dict[str, list[TokenBatch]]:
        """`n` CPU batches of each source alone, for evaluation. Weights and ranks do not move them."""
        self._cursor.check_open()
        rows, seed = check_int("n", n, least=0) * self.B, check_int("seed", seed, least=0)
        batches = {}
        for name in self._drawn():
            windows = self._stream.sampler.locate_fixed(self._sources[name].label, rows, seed)
            batches[name] = [compact.expand() for compact in self._stream.read(*windows)]
        return batches

    def set_weights(self, weights: MixtureLike) -> None:
        """Replace the rest of the schedule, from the very next batch. Call it on every rank at one step."""
        self._cursor.check_open()
        if self._cursor.used_by_workers:
            raise ValueError("set_weights cannot reach a DataLoader's workers. Use phases, or no workers.")
        mixture, row = self._on_disk(load_mixture(weights)), self._first_row(self.step)
        if dropped := sum(first_row > row for first_row, _ in self._segments()):
            warn(f"set_weights replaces {dropped} phase(s) that had not begun. Pass phases to keep them.")
        earlier = [entry for entry in self._history[1:] if entry[0] < self.step]
        self._adopt([self._history[0], *earlier, (self.step, mixture)])

    def state_dict(self) -> dict[str, Any]:
        changes = [{"step": step, "mixture": mixture.to_dict()} for step, mixture in self._history[1:]]
        labels = {name: self._sources[name].label for name in self._drawn()}
        extra = copy.deepcopy({"set_weights": changes, "labels": labels})
        return self._cursor.state("mixture", self._fingerprint(self._history)) | extra

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_state(state, "mixture")
        names = {source.label: name for name, source in self._sources.items()}
        try:
            moved = {name: names[label] for name, label in state["labels"].items() if label in names}
            changes = [(int(change["step"]), dict(change["mixture"])) for change in state["set_weights"]]
        except (KeyError, TypeError, ValueError, AttributeError):
            raise DataError("This state's record of set_weights is damaged. Use an earlier one.") from None
        history = [self._history[0]]
        history += [(step, self._on_disk(load_mixture(each).renamed(moved))) for step, each in changes]
        self._cursor.load(state, "mixture", self._fingerprint(history))
        self._adopt(history)

    def close(self) -> None:
        self._cursor.close()
        self._stream.unmap()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pass": None}

    def _first_row(self, step: int) -> int:
        return step * self.B * self.world_size

    def _only(self, step: int) -> range:
        self._cursor.check_open()
        step = check_int("step", step, least=0)
        return range(step, step + 1)

    def _on_disk(self, mixture: Mixture) -> Mixture:
        """Open a mixture's sources, and renormalise it over those that hold a window."""
        corpus = self._corpus
        mixture, found = corpus._include(mixture)
        short = []
        for name, source in found.items():
            if name not in self._sources:
                short += [shard.path for shard in source.shards if shard.tokens <= self.T]
                if usable := [shard for shard in source.shards if shard.tokens > self.T]:
                    self._sources[name] = source._replace(shards=usable)
        too_short = f"{len(short)} shard(s) with fewer than T + 1 = {self.T + 1} tokens"
        where = corpus.data_dir / "tok" / corpus.split if corpus.data_dir else "the paths given"
        try:
            mixture = mixture.over(self._sources, where, hints=corpus._names)
        except DataError as error:
            raise DataError(f"{error} There are {too_short}." if short else error) from None
        if short:
            warn(f"Skipped {too_short}: {some(short)}")
        return mixture

    def _drawn(self, history: list[tuple[int, Mixture]] | None = None) -> list[str]:
        return list(dict.fromkeys(name for _, each in history or self._history for name in each.sources))

    def _segments(self, history: list[tuple[int, Mixture]] | None = None) -> list[Segment]:
        """The weights by name, each with the global row where they take over."""
        segments: list[Segment] = []
        for step, mixture in history or self._history:
            first_row, tokens = self._first_row(step), 0
            for phase in mixture.phases:
                row = first_row + (2 * tokens + self.T) // (2 * self.T)  # the nearest whole row
                segments = [*(each for each in segments if each.first_row < row), Segment(row, phase.weights)]
                tokens += phase.tokens or 0
        return segments

    def _by_label(self, segments: list[Segment]) -> list[Segment]:
        return [
            Segment(row, {self._sources[name].label: weight for name, weight in weights.items()})
            for row, weights in segments
        ]

    def _make_stream(self) -> Stream:
        sources = [self._sources[name] for name in self._drawn()]
        sampler = Sampler(
            sources, self._by_label(self._segments()), self.T, self.seed, self.sampling == "exact"
        )
        return Stream(sampler, self._corpus.eos_id, self.B, self.rank, self.world_size, bool(self._depth))

    def _adopt(self, history: list[tuple[int, Mixture]]) -> None:
        self._cursor.discard_prefetched()
        self._history = history
        self._stream = self._make_stream()
        self._cursor.batches = self._stream.batches

    def _fingerprint(self, history: list[tuple[int, Mixture]]) -> dict[str, Any]:
        fingerprint: dict[str, Any] = {"T": self.T, "B * world_size": self.B * self.world_size}
        fingerprint |= {"seed": self.seed, "sampling": self.sampling, "eos_id": self._corpus.eos_id}
        for name in self._drawn(history):
            label, shards, delimiter = self._sources[name]
            if name not in self._digests:
                self._digests[name] = content_digest([shard.path for shard in shards])
            size = f"{sum(shard.tokens for shard in shards)} tokens in {len(shards)} shard(s)"
            fingerprint[f"source {label}"] = (
                f"{size} with digest {self._digests[name]}, delimiter {delimiter}"
            )
        for number, (row, weights) in enumerate(self._by_label(self._segments(history[:1])), 1):
            fingerprint[f"the first row of phase {number}"] = row
            fingerprint |= {
                f"the weight of {label} in phase {number}": share for label, share in weights.items()
            }
        return fingerprint
