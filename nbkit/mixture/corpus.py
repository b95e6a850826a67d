"""The sources of one split: their shards, their sizes, and how their documents are marked."""

import functools
import operator
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nbkit.core.errors import DataError, check_choice, check_int, counted, near_match, some, warn
from nbkit.core.files import SAMPLES, StrPath, content_digest, local_path
from nbkit.core.progress import Progress
from nbkit.formats.tokenizer import Tokenizer
from nbkit.mixture.shards import (
    DELIMITERS,
    Shard,
    check_all_or_none,
    check_ids,
    doubt_width,
    find_delimiter,
    find_shards,
    open_shard,
    read_meta,
    token_dtype,
)
from nbkit.mixture.spec import Mixture

# Where a text, or a sequence of ids, occurs in the shards.
#
# A text becomes a few patterns, one for each way that its neighbours can make the tokenizer spell it. A scan
# compares a chunk with each pattern's rarest places, and checks the others only where those fit.


if TYPE_CHECKING:
    import pandas as pd

Pattern = tuple[tuple[int, ...], ...]  # the ids that may stand at each place
Sources = Mapping[str, Sequence[Shard]]

_CHUNK_TOKENS = 1 << 20  # stays in the processor's last cache; smaller chunks were slower
_PROBE_TOKENS = 1 << 14  # tell which place of a pattern is the rarest
_MOST_PROBED_PLACES = 16
_MOST_COMPARED_IDS = 6  # past this, a table is faster than a comparison for each
_COMMON = 0.002  # of the tokens
_LEADS = ("", " ", "\n", "\t", "(", '"', ".")  # what tokenizers join to the front of a word


class Hits(NamedTuple):
    """What one chunk holds."""

    source: str
    shard: Shard
    scanned: int  # tokens
    offsets: np.ndarray
    lengths: np.ndarray


def patterns_of(query: str | ArrayLike, tokenizer: Tokenizer | None) -> list[Pattern]:
    if isinstance(query, str):
        if tokenizer is None:
            raise ValueError("No tokenizer is known for these shards. Pass tokenizer=, or search for ids.")
        return _spellings(query, tokenizer)
    ids = np.atleast_1d(query)
    if ids.ndim != 1 or not ids.size or ids.dtype.kind not in "iu" or ids.min() < 0:
        raise ValueError(f"Search for a text, or for one or more token ids, not {repr(query)[:60]}.")
    return [tuple((token,) for token in ids.tolist())]


def scan(sources: Sources, patterns: Sequence[Pattern]) -> Iterator[Hits]:
    """Every chunk's hits, in order. They may overlap, and never run from one shard into the next."""
    overlap = max(map(len, patterns)) - 1
    for source, shards in sources.items():
        probe = shards[0].read(0, min(shards[0].tokens, _PROBE_TOKENS))
        anchors = [_rarest_places(pattern, probe) for pattern in patterns]
        for shard in shards:
            for start in range(0, shard.tokens, _CHUNK_TOKENS):
                size = min(_CHUNK_TOKENS, shard.tokens - start)
                tokens = shard.read(start, min(start + size + overlap, shard.tokens))
                found = [_starts(tokens, size, *each) for each in zip(patterns, anchors, strict=True)]
                offsets = np.concatenate(found)
                lengths = np.repeat([len(pattern) for pattern in patterns], [len(each) for each in found])
                order = offsets.argsort(kind="stable")
                once = order[np.diff(offsets[order], prepend=-1) > 0]  # two spellings may fit one place
                yield Hits(source, shard, size, start + offsets[once], lengths[once])


def find(sources: Sources, patterns: Sequence[Pattern], limit: int | None) -> "pd.DataFrame":
    import pandas as pd  # a training job imports this module, and must not pay for pandas

    total = sum(shard.tokens for shards in sources.values() for shard in shards)
    room = total if limit is None else check_int("limit", limit)
    found = []
    with Progress("Searching", " tokens", total) as progress:
        for hits in scan(sources, patterns):
            kept = hits.offsets[:room]
            if kept.size:
                found.append((hits.source, hits.shard.path, kept))
            room -= kept.size
            progress.update(hits.scanned)
            if not room:
                break
    chunks = pd.DataFrame([place for *place, _ in found], columns=["source", "file"], dtype=str)
    offsets = [kept for *_, kept in found]
    table = chunks.take(chunks.index.repeat([len(kept) for kept in offsets])).reset_index(drop=True)
    return table.assign(offset=np.concatenate([np.empty(0, np.int64), *offsets]))


def _spellings(text: str, tokenizer: Tokenizer) -> list[Pattern]:
    text = text.strip(" ") or text  # a space belongs to the token that follows it
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise ValueError(f"{text[:60]!a} has half of a character (a lone surrogate). Mend it.")
    leads = _LEADS if text.strip() else [""]
    spellings = set()
    for lead, ids in zip(leads, tokenizer.encode([lead + text for lead in leads]), strict=True):
        of_lead = 0
        while of_lead < len(ids) and tokenizer.decode(ids[: of_lead + 1]) in (lead, ""):
            of_lead += 1
        spellings.add(tuple(ids[of_lead:]))
    if () in spellings:
        raise ValueError(f"There is nothing to search for: the tokenizer makes no tokens of {text[:60]!r}.")
    # Spellings that differ only in their first token, as most do, are scanned for as one.
    firsts_by_rest: dict[Pattern, set[int]] = {}
    for pattern in sorted(_with_open_ends(ids, tokenizer) for ids in spellings):
        firsts_by_rest.setdefault(pattern[1:], set()).update(pattern[0])
    return [(tuple(sorted(firsts)), *rest) for rest, firsts in firsts_by_rest.items()]


def _with_open_ends(ids: Sequence[int], tokenizer: Tokenizer) -> Pattern:
    """The first and the last token may take in their neighbours, as `?"` does, but not more of a word."""

    def holding(token: int, is_first: bool, is_last: bool) -> tuple[int, ...]:
        piece = tokenizer.piece(token)
        if "\\x" in piece:  # part of a character, whose other parts must stay where they are
            return (token,)
        before = r"(?<![^\W_])" if piece[:1].isalnum() else ""
        after = r"(?![^\W_])" if piece[-1:].isalnum() else ""
        rule = re.compile((before if is_first else r"\A") + re.escape(piece) + (after if is_last else r"\Z"))
        others = [other for other in tokenizer.containing(token) if rule.search(tokenizer.piece(other))]
        return tuple(sorted({token, *others}))

    if len(ids) == 1:
        return (holding(ids[0], True, True),)
    return holding(ids[0], True, False), *((token,) for token in ids[1:-1]), holding(ids[-1], False, True)


def _rarest_places(pattern: Pattern, probe: np.ndarray) -> list[int]:
    """The places to compare everywhere: one, or two if it would let many tokens through."""
    places = range(min(len(pattern), _MOST_PROBED_PLACES))
    narrow = [place for place in places if len(pattern[place]) <= _MOST_COMPARED_IDS]
    shares = {place: _is_among(probe, pattern[place]).mean() for place in narrow or places}
    ranked = sorted(shares, key=shares.__getitem__)
    return ranked[: 2 if narrow and shares[ranked[0]] > _COMMON else 1]


def _starts(tokens: np.ndarray, size: int, pattern: Pattern, anchors: list[int]) -> np.ndarray:
    """The places below `size` at which the pattern begins."""
    count = max(min(size, len(tokens) - len(pattern) + 1), 0)
    fits = (_is_among(tokens[place : place + count], pattern[place]) for place in anchors)
    starts = np.flatnonzero(functools.reduce(operator.iand, fits))
    for place, ids in enumerate(pattern):
        if not starts.size:
            break
        if place not in anchors:
            starts = starts[_is_among(tokens[starts + place], ids)]
    return starts


def _is_among(tokens: np.ndarray, ids: Sequence[int]) -> np.ndarray:
    if len(ids) > _MOST_COMPARED_IDS:
        table = np.zeros(max(ids) + 2, bool)  # the last entry answers for every higher id
        table[list(ids)] = True
        return table.take(tokens, mode="clip")
    found = tokens == ids[0]
    for token in ids[1:]:
        found |= tokens == token
    return found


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
        return find(shards_by_source(self), patterns_of(query, known), limit)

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
