"""The sources that a loader draws from, as they were when it opened them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from nbkit.core.errors import DataError, counted, some, warn
from nbkit.core.files import Stamp, content_digest, stamp
from nbkit.mixture.corpus import Corpus, folder_names, open_sources
from nbkit.mixture.shards import Shard
from nbkit.mixture.spec import Mixture, Phase


@dataclass
class OpenedSource:
    name: str
    path: str | None  # what the mixture's `paths` gave for it
    label: str
    shards: list[Shard]  # less those too short for a window, which are in `short`
    delimiter: str
    stamps: dict[str, Stamp]
    digest: str
    mask_digest: str | None = None
    short: list[Shard] = field(default_factory=list)
    restarts: int = 0  # how often a change to it, or to T, has begun its order anew

    @property
    def order(self) -> str:
        """What its shuffles are keyed by."""
        return f"{self.label}\0{self.restarts}" if self.restarts else self.label

    def check(self, path: str) -> None:
        """Refuse a shard that is not what was opened. One that was only touched, or copied again, is fine."""
        if stamp(path) == self.stamps[path]:
            return
        stamps = {each: stamp(each) for each in self.stamps}
        if _digests(self.shards) != (self.digest, self.mask_digest):
            changed = some(each for each in stamps if stamps[each] != self.stamps[each])
            raise DataError(
                f"source {self.name!r} has changed since it was opened, in {changed}. "
                "Put it back, or make the loader again."
            )
        self.stamps = stamps


class Sources:
    """Opens each source once, when a mixture first names it."""

    def __init__(self, corpus: Corpus, T: int, strict: bool = False) -> None:
        self.by_name: dict[str, OpenedSource] = {}
        self.windowless: dict[str, OpenedSource] = {}  # by label; only a full pass reads them
        self._corpus, self._T, self._strict = corpus, T, strict
        self._paths: dict[str, str] = {}

    @property
    def labels(self) -> dict[str, str]:
        return {name: source.label for name, source in self.by_name.items()}

    @property
    def by_label(self) -> dict[str, OpenedSource]:
        return {source.label: source for source in self.by_name.values()}

    def open(self, mixture: Mixture) -> Mixture:
        """Open a mixture's sources, and renormalise it over those that hold a window."""
        corpus = self._corpus
        mixture, short = self._add(mixture)
        too_short = f"{counted(len(short), 'shard')} with fewer than T + 1 = {self._T + 1} tokens"
        where = corpus.data_dir / "tok" / corpus.split if corpus.data_dir else "the paths given"
        try:
            mixture = mixture.over(self.by_name, where, folder_names(corpus), self._strict)
        except DataError as error:
            if not short:
                raise
            remedy = f"A T below {max(short.values()):,} would bring in the longest."
            raise DataError(f"{error.problem} Skipped {too_short}. {remedy}", place=error.place) from None
        if short:
            warn(f"Skipped {too_short}, which only eval_batches reads: {some(short)}")
        return mixture

    def reopen(self, paths: Mapping[str, str | None]) -> None:
        """Open those that are still there of the sources that a state names."""
        weights = dict.fromkeys(paths, 1.0)
        self._add(Mixture([Phase("", None, weights)], {name: path for name, path in paths.items() if path}))

    def _add(self, mixture: Mixture) -> tuple[Mixture, dict[str, int]]:
        """Returns the mixture as the folders spell it, and the tokens in each shard that is too short."""
        self._paths = mixture.paths | self._paths
        mixture, found = open_sources(self._corpus, mixture)
        short: dict[str, int] = {}
        for name, source in found.items():
            if name in self.by_name:
                continue
            too_short = [shard for shard in source.shards if shard.tokens <= self._T]
            short |= {shard.path: shard.tokens for shard in too_short}
            usable = [shard for shard in source.shards if shard.tokens > self._T]
            files = [path for shard in usable for path in (shard.path, shard.mask_path) if path]
            stamps = {path: stamp(path) for path in files}
            path, (digest, masks) = self._paths.get(name), _digests(usable or too_short)
            opened = OpenedSource(
                name, path, source.label, usable, source.delimiter, stamps, digest, masks, too_short
            )
            if usable:
                self.by_name[name] = opened
            else:
                self.windowless[source.label] = opened
        return mixture, short


def _digests(shards: list[Shard]) -> tuple[str, str | None]:
    """Of their tokens, and of their loss masks if they have any."""
    masks = [shard.mask_path for shard in shards if shard.mask_path]
    return content_digest([shard.path for shard in shards]), content_digest(masks) if masks else None
