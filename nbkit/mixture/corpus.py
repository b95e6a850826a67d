"""The sources of one split: their shards, their sizes, and how their documents are marked."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from nbkit.errors import DataError, check_choice, check_int, near_match, some, warn
from nbkit.files import SAMPLES, StrPath, content_digest
from nbkit.mixture.documents import DELIMITERS, find_delimiter
from nbkit.mixture.meta import read_meta, token_dtype
from nbkit.mixture.schedule import Mixture
from nbkit.mixture.shards import Shard, find_shards, open_shard


class Source(NamedTuple):
    label: str  # seeds the source's order: its name or, if that is a path and so may move, a digest
    shards: list[Shard]
    delimiter: str  # EOS comes "after" or "before" each document, or only the shards' "index" tells


class Corpus:
    """The token shards in `<data_dir>/tok/<split>/<source>/`, and at any further `paths`.

    `paths` gives a source a file, folder or glob, in which `{split}` is filled in. `sources` opens only
    those named, and takes paths and globs too. `eos_id`, `dtype` and `delimiter` override `tok/meta.json`.
    """

    def __init__(
        self,
        data_dir: StrPath | None = None,
        split: str = "train",
        *,
        eos_id: int | None = None,
        dtype: DTypeLike | None = None,
        delimiter: str | None = None,
        paths: Mapping[str, StrPath] | None = None,
        sources: Iterable[str] | None = None,
    ) -> None:
        self.split = split
        self._paths = {name: os.fspath(path) for name, path in (paths or {}).items()}
        wanted = None if sources is None else [os.fspath(name) for name in sources]
        outside = [*self._paths.values(), *filter(_is_path, wanted or ())]
        self.data_dir = _choose_folder(data_dir, outside)
        self._meta = read_meta(self.data_dir / "tok/meta.json") if self.data_dir else {}
        self._names = _folders_in(self.data_dir / "tok" / split) if self.data_dir else []
        if self.data_dir and not self._names and not outside:
            raise DataError(_why_empty(self.data_dir, split))
        eos_id = self._meta.get("eos_id") if eos_id is None else check_int("eos_id", eos_id, least=0)
        if eos_id is None:
            raise DataError(
                f"{self.data_dir or outside[0]}: no tok/meta.json says which token ends a document, "
                "so eos_id is required. Pass it: GPT-2's, for one, is eos_id=50256."
            )
        self.eos_id: int = eos_id
        self.vocab_size: int | None = self._meta.get("vocab_size")
        self._dtype = None if dtype is None else token_dtype(dtype)
        self._delimiter = delimiter and check_choice("delimiter", delimiter, DELIMITERS)
        self._sources: dict[str, Source] = {}
        self._open([*self._names, *self._paths] if wanted is None else wanted)
        if wanted is None and (empty := sorted({*self._names, *self._paths} - set(self._sources))):
            warn(f"{len(empty)} source(s) of split {split!r} hold no tokens: {some(empty)}")

    @property
    def sizes(self) -> dict[str, int]:
        """Tokens by source."""
        return {name: sum(shard.tokens for shard in self.shards(name)) for name in sorted(self._sources)}

    @property
    def tokenizer(self) -> str | None:
        """The folder or hub name of the tokenizer that made the shards, if meta.json says."""
        name = self._meta.get("tokenizer")
        beside = self.data_dir / "tok" / name if name and self.data_dir else None
        return str(beside) if beside and beside.exists() else name

    def shards(self, source: str) -> list[Shard]:
        return self._source(source).shards

    def read(self, source: str, start: int, stop: int) -> np.ndarray:
        """Tokens `start` to `stop` of a source's shards laid end to end, in their stored type."""
        shards = self.shards(source)
        size = sum(shard.tokens for shard in shards)
        if not 0 <= start <= stop <= size:
            raise ValueError(f"tokens {start:,} to {stop:,} are outside {source!r}, which has {size:,}")
        parts, first = [], 0
        for shard in shards:
            low, high = max(start - first, 0), min(stop - first, shard.tokens)
            if low < high:
                parts.append(shard.read(low, high))
            first += shard.tokens
        return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, shards[0].dtype), *parts])

    def _source(self, name: str) -> Source:
        if name not in self._sources:
            known = self._sources
            raise DataError(
                f"There is no source {name!r}{near_match(name, known)}, only {some(sorted(known))}."
            )
        return self._sources[name]

    def _include(self, mixture: Mixture) -> tuple[Mixture, dict[str, Source]]:
        """Open a mixture's sources. Returns it as the folders spell it, and the sources that were found."""
        self._paths = mixture.paths | self._paths
        mixture = mixture.spelt_as([*self._names, *self._paths])
        self._open(mixture.sources)
        return mixture, {name: self._sources[name] for name in mixture.sources if name in self._sources}

    def _validation(self) -> "Corpus | None":
        """The val split beside this one, if there is any."""
        names = [name for name in self._sources if "{split}" in self._paths.get(name, name)]
        if self.data_dir:
            in_folder = _folders_in(self.data_dir / "tok/val")
            names += [name for name in in_folder if name not in self._paths]
        if self.split == "val" or not names:
            return None
        settings: dict[str, Any] = {"eos_id": self.eos_id, "dtype": self._dtype, "delimiter": self._delimiter}
        return Corpus(self.data_dir, "val", **settings, paths=self._paths, sources=names)

    def _open(self, names: Iterable[str]) -> None:
        """Open the named sources that hold tokens, with one warning for each kind of doubt."""
        doubts: dict[str, list[str]] = {}
        for name in dict.fromkeys(names):
            if name in self._sources:
                continue
            shards = [open_shard(path, self._declared_dtype(path)) for path in self._files(name)]
            if filled := [shard for shard in shards if shard.tokens]:
                recorded = self._meta.get("delimiter") if self._described_by_meta(filled[0].path) else None
                delimiter, doubt = find_delimiter(filled, self.eos_id, self._delimiter, recorded)
                for text in filter(None, [doubt, self._doubt_width(filled)]):
                    doubts.setdefault(text, []).append(name)
                self._sources[name] = Source(self._label(name, filled), shards, delimiter)
        for text, doubted in doubts.items():
            warn(f"{len(doubted)} source(s) ({some(doubted)}): {text}")

    def _files(self, name: str) -> list[str]:
        if self.data_dir and name in self._names and name not in self._paths:
            return find_shards(self.data_dir / "tok" / self.split / name)
        if name in self._paths or _is_path(name):
            pattern = self._paths.get(name, name).replace("{split}", self.split)
            return [os.path.abspath(path) for path in find_shards(pattern)]
        return []

    def _label(self, name: str, shards: list[Shard]) -> str:
        if name in self._names or name in self._paths:
            return name
        label = f"at a path ({content_digest([shards[0].path], blocks=2)})"
        while any(source.label == label for source in self._sources.values()):
            label += "'"
        return label

    def _described_by_meta(self, path: str) -> bool:
        return self.data_dir is not None and path.startswith(os.path.join(self.data_dir, "tok", ""))

    def _declared_dtype(self, path: str) -> np.dtype | None:
        if self._dtype is None and "dtype" in self._meta and self._described_by_meta(path):
            return token_dtype(self._meta["dtype"])
        return self._dtype

    def _doubt_width(self, shards: list[Shard]) -> str | None:
        for shard in shards:
            if shard.looks_wide and self._declared_dtype(shard.path) is None:
                return "no width is declared, and the tokens look like uint32, so are read so. Pass dtype."
            if shard.looks_wide and shard.dtype.itemsize < 4:
                return (
                    f"read as {shard.dtype.name}, as declared, but the tokens look like uint32. Check dtype."
                )
        return None


def open_for_mixture(
    mixture: Mixture | None, data_dir: StrPath | None, split: str = "train", **settings: Any
) -> Corpus:
    """Every source in the folder or, for a mixture that gives any as a path, only the mixture's own."""
    if mixture is None:
        return Corpus(data_dir, split, **settings)
    # A path may lead into the folder, whose source would then be there twice.
    own = mixture.sources if mixture.paths or any(map(_is_path, mixture.sources)) else None
    return Corpus(data_dir, split, **settings, paths=mixture.paths, sources=own)


def _is_path(name: str) -> bool:
    return any(mark in name for mark in "/\\*?") or os.path.isfile(name)


def _choose_folder(data_dir: StrPath | None, outside: list[str]) -> Path | None:
    data_dir = data_dir or os.environ.get("NBKIT_DATA")
    if data_dir:
        return Path(os.path.abspath(os.path.expanduser(data_dir)))
    if not outside:
        return SAMPLES
    # The samples' meta.json says nothing about a user's own files, but one above those files does.
    parents = Path(os.path.abspath(os.path.expanduser(outside[0]))).parents
    return next((up.parent for up in parents if up.name == "tok" and (up / "meta.json").is_file()), None)


def _why_empty(data_dir: Path, split: str) -> str:
    if not data_dir.exists():
        return f"{data_dir} does not exist. Check data_dir, or make it with `nbkit tokenize`."
    if data_dir.name == "tok" and (data_dir / split).is_dir():
        return f"{data_dir}: data_dir is the folder that holds tok. Give {data_dir.parent}."
    splits = some(_folders_in(data_dir / "tok")) or "none"
    return (
        f"{data_dir / 'tok' / split}: no source folders (splits found: {splits}). Shards go "
        "in <data_dir>/tok/<split>/<source>/: `nbkit tokenize` writes them, or give sources as paths."
    )


def _folders_in(folder: Path) -> list[str]:
    entries = folder.iterdir() if folder.is_dir() else ()
    return sorted(entry.name for entry in entries if entry.is_dir() and not entry.name.startswith("."))
