"""The sources of one split: their shards, their sizes, and how their documents are marked."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from nbkit.errors import DataError, check_choice, check_int, near_match, some, warn
from nbkit.files import SAMPLES, StrPath, content_digest
from nbkit.limits import MAX_SETTINGS_BYTES
from nbkit.mixture.schedule import Mixture
from nbkit.mixture.shards import Shard, find_shards, open_shard
from nbkit.text import read_json

META_FORMAT = 1
DELIMITERS = ("after", "before", "index")

_PROBE_TOKENS = 1 << 15  # read at a time until an EOS turns up, so most sources cost one small read
_MOST_PROBE_TOKENS = 1 << 20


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
        self._meta = _read_meta(self.data_dir / "tok/meta.json") if self.data_dir else {}
        self._names = _folders_in(self.data_dir / "tok" / split) if self.data_dir else []
        if self.data_dir and not self._names and not outside:
            splits = some(_folders_in(self.data_dir / "tok")) or "none"
            raise DataError(
                f"{self.data_dir / 'tok' / split}: no source folders (splits found: {splits}). Shards go "
                "in <data_dir>/tok/<split>/<source>/: `nbkit tokenize` writes them, or give sources as paths."
            )
        eos_id = self._meta.get("eos_id") if eos_id is None else check_int("eos_id", eos_id, least=0)
        if eos_id is None:
            raise DataError(
                f"{self.data_dir or outside[0]}: no tok/meta.json says which token ends a document, "
                "so eos_id is required. Pass it: GPT-2's, for one, is eos_id=50256."
            )
        self.eos_id: int = eos_id
        self.vocab_size: int | None = self._meta.get("vocab_size")
        self._dtype = None if dtype is None else _token_dtype(dtype)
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

    def _open(self, names: Iterable[str]) -> None:
        """Open the named sources that hold tokens, with one warning for each kind of doubt."""
        doubts: dict[str, list[str]] = {}
        for name in dict.fromkeys(names):
            if name in self._sources:
                continue
            shards = [open_shard(path, self._declared_dtype(path)) for path in self._files(name)]
            if filled := [shard for shard in shards if shard.tokens]:
                delimiter, doubt = self._find_delimiter(filled)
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
            return _token_dtype(self._meta["dtype"])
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

    def _find_delimiter(self, shards: list[Shard]) -> tuple[str, str | None]:
        """How a source marks its documents, and any doubt about that."""
        indexed = all(shard.index for shard in shards)
        if self._delimiter == "index":
            if not indexed:
                bare = next(shard.path for shard in shards if not shard.index)
                raise DataError(f"{bare}: delimiter='index' needs a Megatron or datatrove index beside it.")
            return "index", None
        first, last = shards[0], shards[-1]
        if not self._finds_eos(shards):
            absent = f"the EOS id {self.eos_id} occurs nowhere in a sample of the tokens"
            if indexed and not self._delimiter:
                return (
                    "index",
                    f"{absent}, so documents come from the index. Check eos_id, or pass delimiter='index'.",
                )
            return self._delimiter or "after", f"{absent}, so each row will be one document. Check eos_id."
        if self._delimiter:
            return self._delimiter, None
        opens = first.read(0, 1)[0] == self.eos_id
        closes = last.read(last.tokens - 1, last.tokens)[0] == self.eos_id
        if first.format == "llm.c":
            return "after" if closes and not opens else "before", None
        if "delimiter" in self._meta and self._described_by_meta(first.path):
            return self._meta["delimiter"], None
        if opens and not closes and self._finds_eos(shards, skip=1):
            return (
                "before",
                "EOS comes first and not last, so it is taken to start each document. Pass delimiter.",
            )
        return "after", None

    def _finds_eos(self, shards: list[Shard], skip: int = 0) -> bool:
        left = _MOST_PROBE_TOKENS
        for shard in shards:
            for start in range(skip, shard.tokens, _PROBE_TOKENS):
                piece = shard.read(start, min(start + _PROBE_TOKENS, shard.tokens))
                if self.eos_id in piece:
                    return True
                if (left := left - piece.size) <= 0:
                    return False
        return False


def open_for_mixture(
    mixture: Mixture | None, data_dir: StrPath | None, split: str = "train", **settings: Any
) -> Corpus:
    """Every source in the folder, and those that the mixture gives as paths."""
    paths = {name: name for name in mixture.sources if _is_path(name)} | mixture.paths if mixture else {}
    return Corpus(data_dir, split, **settings, paths=paths)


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


def _folders_in(folder: Path) -> list[str]:
    entries = folder.iterdir() if folder.is_dir() else ()
    return sorted(entry.name for entry in entries if entry.is_dir() and not entry.name.startswith("."))


def _token_dtype(dtype: Any) -> np.dtype:
    try:
        if np.dtype(dtype).kind in "iu":
            return np.dtype(dtype).newbyteorder("<")
    except (TypeError, ValueError, SyntaxError):
        pass
    raise ValueError(f"dtype must be an integer type, such as 'uint16' or 'uint32', not {dtype!r}")


def _read_meta(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    meta = read_json(path, MAX_SETTINGS_BYTES)
    if not isinstance(meta, dict):
        raise DataError(f'{path}: expected an object, such as {{"eos_id": 50256, "dtype": "uint16"}}.')
    if meta.get("format", META_FORMAT) != META_FORMAT:
        raise DataError(f"{path}: format {meta['format']!r} is not format {META_FORMAT}. Upgrade nbkit.")
    meta = {key: value for key, value in meta.items() if value is not None}
    try:
        check_int("eos_id", meta.get("eos_id", 0), least=0)
        check_int("vocab_size", meta.get("vocab_size", 1))
        check_choice("delimiter", str(meta.get("delimiter", "after")), DELIMITERS[:2])
        _token_dtype(meta.get("dtype", "uint16"))
        if not isinstance(meta.get("tokenizer", ""), str):
            raise ValueError("tokenizer must be a folder or a hub name")
    except ValueError as error:
        raise DataError(f"{path}: {error}") from None
    return meta
