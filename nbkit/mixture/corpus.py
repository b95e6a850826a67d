"""The sources of one split of a data folder: opening them, searching them, and reading their documents."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nbkit.core.errors import DataError, Progress, check_choice, check_int, counted, near_match, some, warn
from nbkit.core.files import SAMPLES, StrPath, content_digest, is_held_out, local_path, without_held_out
from nbkit.formats.tokenizer import Tokenizer
from nbkit.mixture.search import Hits, Query
from nbkit.mixture.shards import ENDINGS, Shard, at_path_or_prefix, find_shards, open_shard
from nbkit.mixture.sidecars import DELIMITERS, read_meta, token_dtype
from nbkit.mixture.source import Source, check_finished, open_source
from nbkit.mixture.spec import Mixture, is_path

if TYPE_CHECKING:
    import pandas as pd  # a training job imports this module, and must not pay for pandas


class Corpus:
    """The token shards in `<data_dir>/tok/<split>/<source>/`, and at any further `paths`.

    Args:
        data_dir: The folder that holds `tok`. None is `$NBKIT_DATA`, or else nbkit's samples.
        split: The folder in `tok` to open, such as "train" or "val".
        eos_id: The token that marks documents. It is required where there is no `tok/meta.json`.
        dtype: The type of the tokens in shards that do not record it, such as "uint16". None takes it
            from `tok/meta.json`, or else from the look of the bytes.
        delimiter: "after" or "before" says on which side of a document its EOS lies, and "index" reads
            documents from a Megatron, datatrove or OLMo index. None detects it.
        paths: Further sources by name, each a file, folder or glob in which `{split}` is filled in, or a
            list of those.
        sources: Open only these, each a name, a path or a glob. None opens every source.

    Attributes:
        sources: The sources that are open and hold tokens, by name.
        folders: The names of the source folders in this split, whether they are open or not.
        vocab_size: The size of the vocabulary, or None if `tok/meta.json` does not say.

    Example:
        corpus = Corpus("data")
        corpus.documents(corpus.find("lorem ipsum"))[["origin", "row", "text"]]
    """

    def __init__(
        self,
        data_dir: StrPath | None = None,
        split: str = "train",
        *,
        eos_id: int | None = None,
        dtype: DTypeLike | None = None,
        delimiter: str | None = None,
        paths: Mapping[str, StrPath | Sequence[StrPath]] | None = None,
        sources: Iterable[str] | None = None,
    ) -> None:
        self.split = split
        self.settings: dict[str, Any] = {"eos_id": eos_id, "dtype": dtype, "delimiter": delimiter}
        self.paths = _as_lists(paths or {})
        wanted = None if sources is None else [os.fspath(name) for name in sources]
        outside = [*(each[0] for each in self.paths.values()), *filter(is_path, wanted or ())]
        self.data_dir = _choose_folder(data_dir, outside)
        self.meta = read_meta(self.data_dir / "tok/meta.json") if self.data_dir else {}
        self.folders = folders_in(self.data_dir / "tok" / split) if self.data_dir else []
        if self.data_dir and not self.folders and not outside:
            raise _no_sources(self.data_dir, split)
        eos_id = self.meta.get("eos_id") if eos_id is None else check_int("eos_id", eos_id, least=0)
        if eos_id is None:
            raise DataError(
                "no tok/meta.json says which token ends a document, so eos_id is required. "
                "GPT-2's, for one, is eos_id=50256.",
                place=self.data_dir or outside[0],
            )
        self.eos_id: int = eos_id
        self.vocab_size: int | None = self.meta.get("vocab_size")
        self._dtype = None if dtype is None else token_dtype(dtype)
        self._delimiter = delimiter and check_choice("delimiter", delimiter, DELIMITERS)
        self.sources: dict[str, Source] = {}
        self._open(self.names if wanted is None else wanted)
        if wanted is None and (empty := sorted(set(self.names) - set(self.sources))):
            warn(f"There are no tokens in {counted(len(empty), 'source')} of split {split!r}: {some(empty)}")

    @classmethod
    def for_mixture(
        cls, mixture: Mixture | None, data_dir: StrPath | None, split: str = "train", **settings: Any
    ) -> Self:
        """Every source in the folder or, for a mixture that gives any as a path, only the mixture's own.

        The mixture's `data_dir`, `eos_id`, `dtype` and `delimiter` serve where none is given.
        """
        if mixture is None:
            return cls(data_dir, split, **settings)
        data_dir = data_dir or mixture.settings.get("data_dir")
        for name in ("eos_id", "dtype", "delimiter"):
            if settings.get(name) is None:
                settings[name] = mixture.settings.get(name)
        # A path may lead into the folder, whose source would then be there twice.
        own = mixture.sources if mixture.paths or any(map(is_path, mixture.sources)) else None
        return cls(data_dir, split, **settings, paths=mixture.paths, sources=own)

    @property
    def names(self) -> list[str]:
        """Of the folders and the `paths`, whether they are open or not."""
        return list(dict.fromkeys([*self.folders, *self.paths]))

    @property
    def sizes(self) -> dict[str, int]:
        """Tokens by source."""
        return {name: source.tokens for name, source in self.sources.items()}

    @property
    def tokenizer(self) -> str | None:
        """The folder or hub name of the tokenizer that made the shards, if meta.json says."""
        name = self.meta.get("tokenizer")
        beside = self.data_dir / "tok" / name if name and self.data_dir else None
        return str(beside) if beside and beside.exists() else name

    def load_tokenizer(self, given: Any = None) -> Tokenizer | None:
        """The tokenizer that is `given`, or else the one that made the shards, if that is known."""
        if given is None:
            return self._own_tokenizer
        tokenizer = given if isinstance(given, Tokenizer) else Tokenizer(given)
        recorded = self.meta.get("vocab_size", tokenizer.vocab_size)
        if abs(tokenizer.vocab_size - recorded) > recorded // 50:  # a model's vocabulary is often padded
            raise DataError(
                f"This tokenizer has {tokenizer.vocab_size:,} tokens, but tok/meta.json says {recorded:,}, "
                "so another made the shards. Give that one as `tokenizer`, or mend meta.json."
            )
        return tokenizer

    def source(self, name: str) -> Source:
        """The source called `name`, which is opened if it is not open yet."""
        if name not in self.sources:
            self._open([name])
        if name not in self.sources:
            known = sorted({*self.sources, *self.names} - {name})
            raise DataError(f"There is no source {name!r}{near_match(name, known)}, only {some(known)}.")
        return self.sources[name]

    def shards(self, source: str) -> list[Shard]:
        """The files of the source named `source`, in order, each with its path, format, dtype and tokens."""
        return self.source(source).shards

    def add(self, mixture: Mixture) -> Mixture:
        """Open those of the sources of `mixture` that exist, and return it as the folders spell them."""
        self.paths = _as_lists(mixture.paths) | self.paths
        mixture = mixture.spelt_as(self.names)
        self._open(mixture.sources)
        return mixture

    def validation(self) -> "Corpus | None":
        """The val split beside this one, if there is any."""
        names = [name for name in self.sources if all("{split}" in each for each in self._patterns(name))]
        if self.data_dir:
            names += [name for name in folders_in(self.data_dir / "tok/val") if name not in self.paths]
        if self.split == "val" or not names:
            return None
        return Corpus(self.data_dir, "val", **self.settings, paths=self.paths, sources=names)

    def read(self, source: str, start: int, stop: int) -> np.ndarray:
        """Tokens of a source's shards laid end to end, in their stored type.

        Args:
            source: The source's name, as in `sizes`.
            start: The position of the first token, from 0.
            stop: The position after the last token.
        """
        opened = self.source(source)
        if not 0 <= start <= stop <= opened.tokens:
            raise ValueError(f"tokens {start:,} to {stop:,} are outside {source!r}, of {opened.tokens:,}")
        parts, first = [], 0
        for shard in opened.shards:
            low, high = max(start - first, 0), min(stop - first, shard.tokens)
            if low < high:
                parts.append(shard.read(low, high))
            first += shard.tokens
        return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, opened.shards[0].dtype), *parts])

    def search(self, query: str | ArrayLike, tokenizer: Any = None) -> Iterator[Hits]:
        """What `find` finds of a `query` with a `tokenizer`, a chunk at a time."""
        known = self.load_tokenizer(tokenizer) if isinstance(query, str) else None
        return Query(query, known).scan(list(self.sources.values()))

    def find(
        self, query: str | ArrayLike, limit: int | None = 100, *, tokenizer: Any = None
    ) -> "pd.DataFrame":
        """Where a text or a sequence of ids occurs: `source`, `file`, and `offset` in that file's tokens.

        Args:
            query: Token ids, or a text. A text is found as whole words, whatever space or mark stands
                beside it. Case and line breaks must agree.
            limit: The scan stops at this many hits. None finds them all.
            tokenizer: A hub name, a folder or a tokenizer object. None uses what `tok/meta.json` says.

        Example:
            corpus.find("as an AI language model", limit=None)["source"].value_counts()
        """
        import pandas as pd

        total = sum(self.sizes.values())
        room = total if limit is None else check_int("limit", limit)
        places, offsets = [], []
        with Progress("Searching", " tokens", total) as progress:
            for hits in self.search(query, tokenizer):
                if hits.offsets.size:
                    places.append((hits.source, hits.shard.path))
                    offsets.append(hits.offsets[:room])
                    room -= offsets[-1].size
                progress.update(hits.scanned)
                if not room:
                    break
        chunks = pd.DataFrame(places, columns=["source", "file"], dtype=str)
        table = chunks.take(chunks.index.repeat([len(each) for each in offsets])).reset_index(drop=True)
        return table.assign(offset=np.concatenate([np.empty(0, np.int64), *offsets]))

    def documents(
        self, places: Any, *, tokenizer: Any = None, most_tokens: int | None = None
    ) -> "pd.DataFrame":
        """A table of places, with the document that holds each.

        It adds `start` and `tokens`, which place the document in its shard; its `text`; and `origin` and
        `row`, the input file and its row from 0. The last two are missing for shards that nbkit did not
        make, the text where no tokenizer is known, and all five where a row has no offset.

        Args:
            places: Any table with `file` and `offset`, such as those of `check`, `find`, `contamination`
                and a loader's `locate`. They may lie in this split, or in the val split beside it.
            tokenizer: A hub name, a folder or a tokenizer object. None uses what `tok/meta.json` says.
            most_tokens: Only so many of each document's tokens are made into text. None is all of them.

        Example:
            corpus.documents(loader.locate(1200))[["source", "origin", "row", "text"]]
        """
        import pandas as pd

        table, known = as_places(places), self.load_tokenizer(tokenizer)
        most = None if most_tokens is None else check_int("most_tokens", most_tokens, least=0)
        kinds = {"start": "Int64", "tokens": "Int64", "text": object, "origin": object, "row": "Int64"}
        added = {name: np.full(len(table), None) for name in kinds}
        for source, shard, rows, offsets in self.by_shard(table):
            spans = source.spans(shard, offsets)
            added["start"][rows], added["tokens"][rows] = spans[:, 0], spans[:, 1] - spans[:, 0]
            added["origin"][rows], added["row"][rows] = shard.origins(offsets)
            if known:
                distinct = set(map(tuple, spans.tolist()))
                texts = {span: self._text(shard, span[0], span[1], most, known) for span in distinct}
                added["text"][rows] = [texts[start, stop] for start, stop in spans.tolist()]
        return table.assign(**{name: pd.Series(added[name], table.index, kinds[name]) for name in kinds})

    def by_shard(self, places: "pd.DataFrame") -> Iterator[tuple[Source, Shard, np.ndarray, np.ndarray]]:
        """For each shard in `places`: its source, itself, the numbers of its rows, and their offsets."""
        known, has_val = _by_file(self), False
        placed = places["offset"].notna().to_numpy()
        for file, rows in places.groupby("file", sort=False, dropna=False).indices.items():
            rows = rows[placed[rows]]
            if not rows.size:
                continue
            names = os.path.abspath(str(file)), os.path.realpath(str(file))
            if known.keys().isdisjoint(names) and not has_val:
                known, has_val = _by_file(self.validation()) | known, True
            if known.keys().isdisjoint(names):
                data = self.data_dir or some(self.sources)
                raise DataError(f"not a shard of {data}. Give the data that the places are of.", place=file)
            source, shard = known.get(names[0]) or known[names[1]]
            offsets = places["offset"].iloc[rows].to_numpy(np.int64)
            if (outside := offsets[(offsets < 0) | (offsets >= shard.tokens)]).size:
                raise DataError(
                    f"offset {outside[0]:,} lies outside its {shard.tokens:,} tokens. Find the places again.",
                    place=file,
                )
            yield source, shard, rows, offsets

    def _text(self, shard: Shard, start: int, stop: int, most: int | None, tokenizer: Tokenizer) -> str:
        """Less the tokens that only mark the document's ends."""
        end = stop if most is None else min(stop, start + most)
        ids = shard.read(start, end).tolist()
        if ids and end == stop and ids[-1] == self.eos_id:
            ids.pop()
        if ids and ids[0] in (self.eos_id, self.meta.get("bos_id")):
            ids.pop(0)
        return tokenizer.decode(ids)

    @cached_property
    def _own_tokenizer(self) -> Tokenizer | None:
        return None if self.tokenizer is None else Tokenizer(self.tokenizer)

    def _open(self, names: Iterable[str]) -> None:
        """Open those of these sources that hold tokens."""
        endless = []
        vocab_size = self.vocab_size if self.eos_id == self.meta.get("eos_id", self.eos_id) else None
        for name in [name for name in dict.fromkeys(names) if name not in self.sources]:
            files = self._files(name)
            shards = [open_shard(file, self._declared_dtype(file), vocab_size, len(files)) for file in files]
            first = next((shard for shard in shards if shard.tokens), None)
            if first is None:
                continue
            recorded = self.meta.get("delimiter") if self._is_in_folder(first.path) else None
            label = self._label(name, first)
            source = open_source(name, label, shards, self.eos_id, self._delimiter, recorded)
            self.sources[name] = source
            if not source.is_divided:
                endless.append(name)
        self.sources = dict(sorted(self.sources.items()))
        if not endless:
            return
        absent = f"The EOS id {self.eos_id} occurs nowhere in a sample of {some(endless)}"
        if self.meta.get("eos_id", self.eos_id) != self.eos_id and not self._delimiter:
            raise DataError(
                f"{absent}, and tok/meta.json says that it is {self.meta['eos_id']}. Leave eos_id out, or "
                'pass delimiter="after" to take each shard as one document.'
            )
        warn(f"{absent}, so each of its shards is taken as one document.")

    def _patterns(self, name: str) -> list[str]:
        return self.paths.get(name, [name])

    def _files(self, name: str) -> list[str]:
        if name not in self.paths and (name in self.folders or not is_path(name)):
            if self.data_dir is None:
                return []
            folder = self.data_dir / "tok" / self.split / name
            check_finished(folder)  # it may be away for a moment
            return self._shards_at(folder) if name in self.folders else []
        files: list[str] = []
        for pattern in self._patterns(name):
            found = self._shards_at(pattern.replace("{split}", self.split))
            if found and self.split != "train" and not _is_of_split(pattern, self.split):
                raise DataError(
                    f"every split would read these files, so {self.split!r} would be the training data. "
                    'Put {split} in the path, as in web/{split}/*.bin, or open it with split="train".',
                    place=pattern,
                )
            files += map(os.path.abspath, found)
        return list(dict.fromkeys(files))

    def _shards_at(self, pattern: StrPath) -> list[str]:
        shards = find_shards(pattern)
        return shards if is_held_out(self.split) else without_held_out(shards)

    def _label(self, name: str, first: Shard) -> str:
        is_listed_path = is_path(name) and len(self._patterns(name)) > 1  # it only gains held-out files
        if name in self.folders or (name in self.paths and not is_listed_path):
            return name
        label = f"at a path ({content_digest([first.path], blocks=2)})"
        while any(source.label == label for source in self.sources.values()):
            label += "'"
        return label

    def _is_in_folder(self, path: str) -> bool:
        """meta.json's width and delimiter speak only of the files below it."""
        return self.data_dir is not None and path.startswith(os.path.join(self.data_dir, "tok", ""))

    def _declared_dtype(self, path: str) -> np.dtype | None:
        if self._dtype is None and "dtype" in self.meta and self._is_in_folder(path):
            return token_dtype(self.meta["dtype"])
        return self._dtype


def corpus_arguments(data: Any, tokenizer: Any = None, **settings: Any) -> dict[str, Any] | None:
    """What `Corpus` needs to open `data`, or None if that is no data folder and no path of shards."""
    if data is None:
        return settings
    given = data if isinstance(data, list | tuple) else [data]
    if not given or not all(isinstance(each, str | os.PathLike) for each in given):
        return None
    first, *others = paths = [Path(os.path.abspath(local_path(each))) for each in given]
    if not others and (first / "tok").is_dir():
        arguments: dict[str, Any] = {"data_dir": first}
    elif not others and first.name == "tok":
        arguments = {"data_dir": first.parent}
    elif not others and first.parent.name == "tok" and first.is_dir():
        arguments = {"data_dir": first.parents[1], "split": first.name}
    elif any(map(_holds_shards, paths)):
        arguments = {"sources": list(map(str, paths))}
    else:
        return None
    folders = [first / "tok", *(each for each in (first, *first.parents) if each.name == "tok")]
    has_meta = any((folder / "meta.json").is_file() for folder in folders)
    if tokenizer is not None and not has_meta and settings.get("eos_id") is None:
        settings["eos_id"] = Tokenizer(tokenizer).eos_id
    return arguments | settings


def _holds_shards(pattern: Path) -> bool:
    found = at_path_or_prefix(pattern)
    return any(each.suffix in (*ENDINGS, ".idx") for path in found for each in (path, *path.glob("*")))


def as_places(places: Any) -> "pd.DataFrame":
    """A DataFrame, or whatever makes one, with a `file` and a whole-number `offset` that may be missing."""
    import pandas as pd

    wanted = "`places` must be a table with the columns file and offset, as `check` and `find` give"
    try:
        table = pd.DataFrame(places)
        if places is not None and table.empty and not len(table.columns):
            table = pd.DataFrame(columns=["file", "offset"])
        table["file"], table["offset"].astype("Int64")
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{wanted} ({type(error).__name__}: {str(error)[:80]}).") from None
    return table


def folders_in(folder: Path) -> list[str]:
    entries = folder.iterdir() if folder.is_dir() else ()
    return sorted(entry.name for entry in entries if entry.is_dir() and not entry.name.startswith("."))


def _by_file(corpus: Corpus | None) -> dict[str, tuple[Source, Shard]]:
    """Each shard and its source, under the shard's path and under what that links to."""
    sources = corpus.sources.values() if corpus else ()
    by_path = {shard.path: (source, shard) for source in sources for shard in source.shards}
    return {os.path.realpath(path): pair for path, pair in by_path.items()} | by_path


def _as_lists(paths: Mapping[str, StrPath | Sequence[StrPath]]) -> dict[str, list[str]]:
    return {
        name: [os.fspath(each) for each in ([path] if isinstance(path, str | os.PathLike) else path)]
        for name, path in paths.items()
    }


def _is_of_split(pattern: str, split: str) -> bool:
    """Whether a path changes with the split, or names it or a held-out one, as val/web and test_0.bin do."""
    *folders, name = Path(pattern).parts[-3:] or [""]
    # A word in a folder's longer name proves nothing: think of test_run/web.
    words = [folder for folder in folders if folder.isalpha()]
    is_named = split in (*folders, Path(name).stem) or is_held_out("/".join([*words, name]))
    return "{split}" in pattern or is_named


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
    splits = (
        some(name for name in folders_in(data_dir / "tok") if folders_in(data_dir / "tok" / name)) or "none"
    )
    return DataError(
        f"no source folders (splits found: {splits}). Shards go in <data_dir>/tok/<split>/<source>/: "
        "`nbkit tokenize` writes them, or give sources as paths.",
        place=data_dir / "tok" / split,
    )
