"""What a token budget asks of each source, and the weights that follow from sizes alone."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from nbkit.core.errors import DataError, some, warn
from nbkit.core.quantities import format_count, parse_count, parse_number
from nbkit.formats.tables import SUMMARY, UNNAMED, Table, TableLike, read_table
from nbkit.formats.text import fold, spellings, unique_keys
from nbkit.mixture.corpus import Corpus
from nbkit.mixture.spec import MixtureLike, load_mixture

SizesLike: TypeAlias = Mapping[str, Any] | pd.Series | Corpus | TableLike

_NAME_WORDS = ("source", "dataset", "domain", "name", "corpus", "subset")
_SIZE_WORDS = ("token", "size", "count")
_NOT_TOKENS = re.compile(r"\b[kmgt]i?b\b|byte|doc|row|word|%|tokenizer")
_UNIT = re.compile(r"[kmbgt]|bn|thousands?|(m|b|tr)illions?")
# R* of Muennighoff et al. 2023, "Scaling Data-Constrained Language Models": the most that repeats can add.
_REPEATS_WORTH = 15.387756


def plan(mixture: MixtureLike, sizes: SizesLike, tokens: int | str | None = None) -> pd.DataFrame:
    """By source: its `weight` over the whole run, the `tokens` drawn, `epochs` and `effective_tokens`.

    `mixture` is a preset's name, {source: weight}, a mapping with `phases`, or a mixture file. `sizes` gives
    each source's tokens, as {source: size}, a Series, a DataFrame, a CSV file or a `Corpus`.

    `tokens` is the budget, such as "300B". It is by default the phases' own tokens or, where they give none,
    as many as the mixture's sources hold. As in the loader, the last phase runs on to fill it. A ramp counts
    as the straight line that it is, also where the budget ends part way along it.

        plan({"web": 0.9, "math": 0.1}, {"web": "1.4T", "math": "12B"}, "300B")["epochs"]["math"]  # 2.5
    """
    held = {name: size for name, size in read_sizes(sizes).items() if size}
    written = load_mixture(mixture).spelt_as(held)
    phases = written.over(held, "the sizes").phases
    names = list(dict.fromkeys(name for phase in written.phases for name in phase.weights if name in held))
    stated = sum(phase.tokens or 0 for phase in phases)
    if tokens is None and stated and not phases[-1].tokens:
        warn(f"The last phase has no length, so the plan ends at {format_count(stated)}. Pass tokens.")
    one_pass = sum(held.get(name, 0) for name in written.sources)
    budget = (stated or one_pass) if tokens is None else check_budget(tokens)
    starts = np.cumsum([0.0, *(phase.tokens or 0 for phase in phases[:-1]), budget]).clip(max=budget)
    weights = np.array([[phase.weights.get(name, 0.0) for name in names] for phase in phases])
    drawn = tokens_at_weights(np.diff(starts).tolist(), [phase.ramp or 0 for phase in phases]) @ weights
    return plan_table(names, drawn, np.array([held[name] for name in names], float))


def tokens_at_weights(lengths: Sequence[int], ramps: Sequence[int]) -> np.ndarray:
    """How many of the run's tokens each phase's weights decide. Half a ramp goes to the phase before."""
    tokens = np.array(lengths, float)
    for number, (length, ramp) in enumerate(zip(lengths, ramps, strict=True)):
        if ramp:
            reached = min(length, ramp)
            lent = reached - reached**2 / (2 * ramp)
            tokens[number - 1] += lent
            tokens[number] -= lent
    return tokens


def plan_table(names: list[str], drawn: np.ndarray, sizes: np.ndarray) -> pd.DataFrame:
    columns = {"weight": drawn / drawn.sum(), "tokens": drawn, "epochs": drawn / sizes}
    columns["effective_tokens"] = effective_tokens(drawn, sizes)
    return pd.DataFrame(columns, pd.Index(names, name="source"))


def effective_tokens(drawn: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """How many fresh tokens would teach as much."""
    return np.minimum(drawn, sizes) + sizes * _REPEATS_WORTH * (1 - marginal_worth(drawn, sizes))


def marginal_worth(drawn: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """What one more token adds to `effective_tokens`."""
    return np.exp(-np.maximum(drawn / sizes - 1, 0) / _REPEATS_WORTH)


def temperature(sizes: SizesLike, tau: float = 1.0) -> dict[str, float]:
    """Weights in proportion to size ** (1 / tau).

    `sizes` gives each source's tokens, as {source: size}, a Series, a DataFrame, a CSV file or a `Corpus`.
    A `tau` of 1 gives the natural weights, and a higher one gives more even weights.

        temperature({"web": "9B", "math": "1B"}, tau=2)  # {"web": 0.75, "math": 0.25}
    """
    held = read_sizes(sizes)
    largest = max(held.values())
    power = 1 / check_positive("the temperature", tau)
    shares = {name: (size / largest) ** power for name, size in held.items()}
    total = sum(shares.values())
    return {name: share / total for name, share in shares.items()}


def unimax(sizes: SizesLike, tokens: int | str, max_epochs: float) -> dict[str, float]:
    """The most even weights that repeat no source more than `max_epochs` times.

    `sizes` gives each source's tokens, as {source: size}, a Series, a DataFrame, a CSV file or a `Corpus`.
    `tokens` is the run's budget, such as "300B". A budget that the sources cannot fill is an error.

        unimax({"web": "1T", "math": "5B"}, "100B", max_epochs=4)  # {"web": 0.8, "math": 0.2}
    """
    held = read_sizes(sizes)
    caps = epoch_caps(list(held.values()), check_budget(tokens), max_epochs)
    return dict(zip(held, fill(np.ones(len(held)), caps).tolist(), strict=True))


def epoch_caps(sizes: ArrayLike, tokens: int, max_epochs: float) -> np.ndarray:
    """The largest weight that keeps each source within `max_epochs`."""
    return np.asarray(sizes, float) * check_positive("max_epochs", max_epochs) / tokens


def fill(shares: np.ndarray, caps: np.ndarray, total: float = 1.0) -> np.ndarray:
    """Split `total` in proportion to positive `shares`. What a cap cuts off goes to the others."""
    if caps.sum() < total - 1e-9:
        raise ValueError(
            f"Within the epoch cap, the sources can fill only {caps.sum() / total:.1%} of the tokens asked "
            "of them. Raise the cap, lower the budget, or bring in more sources."
        )
    full = np.zeros(len(shares), bool)
    while not full.all():
        rest = max(total - caps[full].sum(), 0)
        parts = np.where(full, caps, shares * (rest / shares[~full].sum()))
        if not (parts > caps).any():
            return parts
        full |= parts > caps
    return caps.copy()


def check_budget(tokens: object, name: str = "tokens") -> int:
    count = parse_count(tokens, name)
    if not count:
        raise ValueError(f"{name} must be above 0, such as 300B")
    return count


def check_positive(name: str, value: object) -> float:
    number = parse_number(value, name)
    if number <= 0:
        raise ValueError(f"{name} must be above 0, not {value!r}")
    return number


def read_sizes(sizes: SizesLike) -> dict[str, int]:
    """Tokens by source."""
    if isinstance(sizes, Corpus):
        return sizes.sizes
    if isinstance(sizes, Mapping | pd.Series):
        pairs = [(str(name).strip(), parse_count(size, f"size of {name!r}")) for name, size in sizes.items()]
        where = "sizes"
    else:
        table = read_table(sizes, "sizes", _SIZE_WORDS)
        pairs, where = _size_rows(table), table.where
    if not any(size for _, size in pairs):
        raise DataError("no source has any tokens. Give each source's size, as in `web: 1.4T`.", place=where)
    return unique_keys(pairs, where)


def _size_rows(table: Table) -> list[tuple[str, int]]:
    names, tokens = _size_columns(table)
    unit = _unit_of(tokens, table.where)
    rows = zip(
        table.texts(names), table.texts(tokens), table.numbers([tokens])[tokens], table.places, strict=True
    )
    pairs = []
    for name, cell, number, place in rows:
        if SUMMARY.fullmatch(name) and place in (table.places[0], table.places[-1]):
            continue
        if table.decimal is None and unit == 1 and re.fullmatch(r"[1-9]\d{0,2}\.000", cell):
            raise DataError(
                f"in {cell!r} the point may mark thousands or decimals. Leave it out.", place=place
            )
        size = float(number) if cell[-1:].isalpha() else round(float(number) * unit, 3)
        if not name or not (size >= 0 and size.is_integer()):
            raise DataError(
                "expected a name and a whole number of tokens, as in `web,1.4T`. "
                "If the sizes are in billions, name the column `tokens (B)`.",
                place=place,
            )
        pairs.append((name, int(size)))
    return pairs


def _size_columns(table: Table) -> tuple[str, str]:
    """The column of names and the column of tokens."""
    columns = list(table.cells)
    if len(columns) == 2 and all(map(UNNAMED.fullmatch, columns)):
        return columns[0], columns[1]
    texts = [name for name in columns if name not in table.numeric]
    names = [name for word in _NAME_WORDS for name in texts or columns if word in fold(name)] or texts
    others = [name for name in columns if name not in names[:1] and not _NOT_TOKENS.search(fold(name))]
    by_word = ([name for name in others if word in fold(name)] for word in _SIZE_WORDS)
    tokens = spellings("tokens", others) or next(filter(None, by_word), [])
    if not names or len(tokens) != 1:
        raise DataError(
            "expected one column named `source` and one named `tokens`, "
            f"but the columns are {some(map(repr, columns), 10)}. Rename them.",
            place=table.where,
        )
    return names[0], tokens[0]


def _unit_of(header: str, where: str) -> float:
    """1e9 for "tokens (B)" or "billions of tokens", and 1 for "tokens (cl100k)" or "T5 tokens"."""
    words = [word for word in re.findall(r"[a-z\d-]+", fold(header)) if word not in ("in", "of")]
    for at, word in enumerate(words):
        if _UNIT.fullmatch(word):
            is_beside_size = any(other.startswith(_SIZE_WORDS) for other in words[max(at - 1, 0) : at + 2])
            if len(word) == 1 and not is_beside_size:
                raise DataError(
                    f"the {word.upper()} in {header!r} may be a unit. Name the column `tokens` or "
                    f"`tokens ({word.upper()})`.",
                    place=where,
                )
            return parse_number(f"1{word.removesuffix('s')}", where)
    return 1
