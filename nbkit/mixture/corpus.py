"""The sources of one split: their shards, their sizes, and how their documents are marked."""

import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nbkit.core.errors import DataError, check_choice, check_int, counted, near_match, some, warn
from nbkit.core.files import SAMPLES, StrPath, content_digest, local_path
from nbkit.formats.tokenizer import Tokenizer
from nbkit.mixture import search
from nbkit.mixture.boundaries import DELIMITERS, find_delimiter
from nbkit.mixture.masks import check_all_or_none
from nbkit.mixture.meta import read_meta, token_dtype
from nbkit.mixture.shards import Shard, check_ids, doubt_width, find_shards, open_shard
from nbkit.mixture.spec import Mixture

if TYPE_CHECKING:
    import pandas as pd


class Source(NamedTuple):
    label: str  # seeds the source's order: its name or, if that is a path and so may move, a digest
    shards: list[Shard]
    delimiter: str  # EOS comes "after" or "before" each document, or only the shards' "index" tells


class Corpus:
    """The token shards in `<data_dir>/tok/<split>/<source>/`, and at any further `paths`.

    Args:
        data_dir: The folder that holds `tok`. None is `$NBKIT_DATA`, or else nbkit's samples.
        split: The folder in `tok` to open, such as "train" or "val".
        eos_id: The token that marks documents. It is required where there is no `tok/meta.json`.
        dtype: The type of the tokens in shards that do not record it, such as "uint16". None takes it
            from `tok/meta.json`, or else from the look of the bytes.
        delimiter: "after" or "before" says on which side of a document its EOS lies, and "index" reads
            documents from a Megatron or datatrove index. None detects it.
        paths: Further sources by name, each a file, folder or glob in which `{split}` is filled in.
        sources: Open only these, each a name, a path or a glob. None opens every source.

    Attributes:
        vocab_size: The size of the vocabulary, or None if `tok/meta.json` does not say.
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
        self._folder_names = _folders_in(self.data_dir / "tok" / split) if self.data_dir else []
        if self.data_dir and not self._folder_names and not outside:
            raise _no_sources(self.data_dir, split)
        eos_id = self._meta.get("eos_id") if eos_id is None else check_int("eos_id", eos_id, least=0)
        if eos_id is None:
            raise DataError(
                "no tok/meta.json says which token ends a document, "
                "so eos_id is required. Pass it: GPT-2's, for one, is eos_id=50256 "
                "(on the command line, --eos-id 50256).",
                place=self.data_dir or outside[0],
            )
        self.eos_id: int = eos_id
        self.vocab_size: int | None = self._meta.get("vocab_size")
        self._dtype = None if dtype is None else token_dtype(dtype)
        self._delimiter = delimiter and check_choice("delimiter", delimiter, DELIMITERS)
        self._sources: dict[str, Source] = {}
        if wanted is not None:
            self._open(wanted)
            return
        names = [*self._folder_names, *self._paths]
        self._open(names)
        empty = sorted(set(names) - set(self._sources))
        if empty:
            warn(f"There are no tokens in {counted(len(empty), 'source')} of split {split!r}: {some(empty)}")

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
        """The files of the source named `source`, in order, each with its path, format, dtype and tokens."""
        return get_source(self, source).shards

    def read(self, source: str, start: int, stop: int) -> np.ndarray:
        """Tokens of a source's shards laid end to end, in their stored type.

        Args:
            source: The source's name, as in `sizes`.
            start: The position of the first token, from 0.
            stop: The position after the last token.
        """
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

    def find(
        self, query: str | ArrayLike, limit: int | None = 100, *, tokenizer: Any = None
    ) -> "pd.DataFrame":
        """Where a text or a sequence of ids occurs: `source`, `file`, and `offset` in that file's tokens.

        Args:
            query: Token ids, or a text, which is found whether or not a space comes before it. Case and
                line breaks must agree, and part of a word is found only where the tokenizer splits it so.
            limit: The scan stops at this many hits. None finds them all.
            tokenizer: A hub name, a folder or a tokenizer object. None uses what `tok/meta.json` says.
        """
        known = tokenizer_of(self, tokenizer) if isinstance(query, str) else None
        return search.find(shards_by_source(self), search.patterns_of(query, known), limit)

    @cached_property
    def _own_tokenizer(self) -> Tokenizer | None:
        return None if self.tokenizer is None else Tokenizer(self.tokenizer)

    def _open(self, names: Iterable[str]) -> None:
        """Open the named sources that hold tokens, with one warning for each kind of doubt."""
        doubts: dict[str, list[str]] = {}
        for name in dict.fromkeys(names):
            if name in self._sources:
                continue
            shards = [open_shard(path, self._declared_dtype(path)) for path in self._files(name)]
            filled = [shard for shard in shards if shard.tokens]
            if not filled:
                continue
            check_all_or_none({shard.path: shard.mask_path for shard in filled})
            check_ids(filled, self.eos_id, self.vocab_size if self._has_metas_tokenizer() else None)
            recorded = self._meta.get("delimiter") if self._described_by_meta(filled[0].path) else None
            delimiter, doubt = find_delimiter(filled, self.eos_id, self._delimiter, recorded)
            for text in filter(None, [doubt, self._doubt_width(filled)]):
                doubts.setdefault(text, []).append(name)
            self._sources[name] = Source(self._label(name, filled), shards, delimiter)
        for text, doubted in doubts.items():
            warn(f"{counted(len(doubted), 'source')} ({some(doubted)}): {text}")

    def _files(self, name: str) -> list[str]:
        if self.data_dir and name in self._folder_names and name not in self._paths:
            return find_shards(self.data_dir / "tok" / self.split / name)
        if name in self._paths or _is_path(name):
            pattern = self._paths.get(name, name).replace("{split}", self.split)
            return [os.path.abspath(path) for path in find_shards(pattern)]
        return []

    def _label(self, name: str, shards: list[Shard]) -> str:
        if name in self._folder_names or name in self._paths:
            return name
        label = f"at a path ({content_digest([shards[0].path], blocks=2)})"
        while any(source.label == label for source in self._sources.values()):
            label += "'"
        return label

    def _described_by_meta(self, path: str) -> bool:
        return self.data_dir is not None and path.startswith(os.path.join(self.data_dir, "tok", ""))

    def _has_metas_tokenizer(self) -> bool:
        return self.eos_id == self._meta.get("eos_id", self.eos_id)

    def _declared_dtype(self, path: str) -> np.dtype | None:
        if self._dtype is None and "dtype" in self._meta and self._described_by_meta(path):
            return token_dtype(self._meta["dtype"])
        return self._dtype

    def _doubt_width(self, shards: list[Shard]) -> str | None:
        wide = {shard.dtype: shard for shard in shards if shard.looks_wide}
        doubts = (doubt_width(shard, self._declared_dtype(shard.path) is not None) for shard in wide.values())
        return next(filter(None, doubts), None)


# What the rest of nbkit needs of a corpus. As methods, these would be part of the public API.


def get_source(corpus: Corpus, name: str) -> Source:
    known = corpus._sources
    if name not in known:
        raise DataError(f"There is no source {name!r}{near_match(name, known)}, only {some(sorted(known))}.")
    return known[name]


def shards_by_source(corpus: Corpus) -> dict[str, list[Shard]]:
    return {name: corpus.shards(name) for name in corpus.sizes}


def tokenizer_of(corpus: Corpus, given: Any) -> Tokenizer | None:
    """The one that the user gave, or else the one that made the shards, if that is known."""
    if given is None:
        return corpus._own_tokenizer
    tokenizer, recorded = Tokenizer(given), corpus._meta.get("vocab_size")
    if recorded and recorded != tokenizer.vocab_size:
        warn(
            f"This tokenizer has {tokenizer.vocab_size:,} tokens, but tok/meta.json says {recorded:,}. "
            "If another made the shards, text will not be found in them."
        )
    return tokenizer


def folder_names(corpus: Corpus) -> list[str]:
    """The sources that have a folder in the corpus's split, whether they were opened or not."""
    return corpus._folder_names


def open_sources(corpus: Corpus, mixture: Mixture) -> tuple[Mixture, dict[str, Source]]:
    """Add a mixture's sources. Returns it as the folders spell it, and the sources that were found."""
    corpus._paths = mixture.paths | corpus._paths
    mixture = mixture.spelt_as([*corpus._folder_names, *corpus._paths])
    corpus._open(mixture.sources)
    return mixture, {name: corpus._sources[name] for name in mixture.sources if name in corpus._sources}


def validation_split(corpus: Corpus) -> Corpus | None:
    """The val split beside this one, if there is any."""
    names = [name for name in corpus._sources if "{split}" in corpus._paths.get(name, name)]
    if corpus.data_dir:
        in_folder = _folders_in(corpus.data_dir / "tok/val")
        names += [name for name in in_folder if name not in corpus._paths]
    if corpus.split == "val" or not names:
        return None
    settings: dict[str, Any] = {
        "eos_id": corpus.eos_id,
        "dtype": corpus._dtype,
        "delimiter": corpus._delimiter,
    }
    return Corpus(corpus.data_dir, "val", **settings, paths=corpus._paths, sources=names)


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
        return Path(os.path.abspath(local_path(data_dir)))
    if not outside:
        return SAMPLES
    # The samples' meta.json says nothing about a user's own files, but one above those files does.
    parents = Path(os.path.abspath(local_path(outside[0]))).parents
    return next((up.parent for up in parents if up.name == "tok" and (up / "meta.json").is_file()), None)


def _no_sources(data_dir: Path, split: str) -> DataError:
    if not data_dir.exists():
        return DataError(f"{data_dir} does not exist. Check data_dir, or make it with `nbkit tokenize`.")
    if data_dir.name == "tok" and (data_dir / split).is_dir():
        return DataError(f"data_dir is the folder that holds tok. Give {data_dir.parent}.", place=data_dir)
    splits = some(_folders_in(data_dir / "tok")) or "none"
    return DataError(
        f"no source folders (splits found: {splits}). Shards go in <data_dir>/tok/<split>/<source>/: "
        "`nbkit tokenize` writes them, or give sources as paths.",
        place=data_dir / "tok" / split,
    )


def _folders_in(folder: Path) -> list[str]:
    entries = folder.iterdir() if folder.is_dir() else ()
    return sorted(entry.name for entry in entries if entry.is_dir() and not entry.name.startswith("."))
