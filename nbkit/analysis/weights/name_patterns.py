"""Choosing columns by their names, or by patterns such as `eval/*`."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from nbkit.core.errors import DataError, near_match, some
from nbkit.core.names import fold, spellings

Names = str | Iterable[str]


def as_list(patterns: Names) -> list[str]:
    """A list, which unlike an iterator can be read twice. A DataFrame's columns may be named by numbers."""
    return (
        [str(each) for each in patterns]
        if isinstance(patterns, Iterable) and not isinstance(patterns, str)
        else [str(patterns)]
    )


def matching(patterns: Names, names: Sequence[str], kind: str) -> list[str]:
    """The `names` that the patterns choose, each once. A pattern that chooses no `kind` is an error."""
    found: list[str] = []
    for pattern in as_list(patterns):
        # A name comes first, since one such as "loss [nats]" would not match itself as a pattern.
        matches = spellings(pattern, names) or [
            name for name in names if fnmatchcase(fold(name), fold(pattern))
        ]
        if not matches:
            raise DataError(
                f"There is no {kind} {pattern!r}{near_match(pattern, names)}, only {some(names, 20)}."
            )
        found += matches
    return list(dict.fromkeys(found))
