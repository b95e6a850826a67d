"""Names as people type them: `Prompt` and ` prompt ` both mean `prompt`, unless that could mislead."""

from collections.abc import Collection, Mapping
from typing import Any

from nbkit.core.errors import DataError


def fold(name: object) -> str:
    return str(name).strip().lower()


def spellings(name: str, known: Collection[str]) -> list[str]:
    """What `name` may stand for: itself if it is known, else all that differ from it in case or spaces."""
    if name in known:
        return [name]
    wanted = fold(name)
    return [other for other in known if fold(other) == wanted]


def fold_keys(mapping: Mapping[Any, Any], place: object = None) -> dict[str, Any]:
    """The mapping under its folded keys. Two that fold alike are an error, since one would be lost."""
    folded: dict[str, Any] = {}
    for key, value in mapping.items():
        if fold(key) in folded:
            raise DataError(
                f"the key {fold(key)!r} appears more than once, in keys that differ only in case or "
                "spaces. Keep one.",
                place=place,
            )
        folded[fold(key)] = value
    return folded
