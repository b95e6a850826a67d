"""How nbkit says that something is wrong: with the data, an argument or the installation."""

import contextlib
import difflib
import importlib
import numbers
import os
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator
from types import FrameType, ModuleType
from typing import Literal, NamedTuple


class DataError(ValueError):
    """Data that cannot be used. The message names the place, the cause and the remedy."""


class DataWarning(UserWarning):
    """Something was skipped, cut or guessed. The message says what, and how often."""


class Finding(NamedTuple):
    """One line of an audit. An error makes `nbkit check` fail."""

    level: Literal["info", "warning", "error"]
    where: str
    text: str


def warn(message: str) -> None:
    """Raise a DataWarning that points at the user's line, however deep in nbkit we are."""
    package = os.path.dirname(__file__) + os.sep
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    if frame and frame.f_globals.get("__name__") == "threading":  # the prefetch thread has no such line
        level = 2
    warnings.warn(message, DataWarning, stacklevel=level)


@contextlib.contextmanager
def gathered_warnings() -> Iterator[list[str]]:
    """Hold back warnings. When the block ends, the list has the text of each DataWarning."""
    texts: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DataWarning)
        yield texts
    texts += [str(each.message) for each in caught if issubclass(each.category, DataWarning)]


def some(items: Iterable[object], most: int = 5) -> str:
    """'a, b, c and 7 more', for messages."""
    names = [str(item) for item in items]
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def near_match(name: object, known: Iterable[str]) -> str:
    """' (did you mean ...?)' if one of `known` is close to `name`, else nothing."""
    by_lower = {option.lower(): option for option in known}
    close = difflib.get_close_matches(str(name).lower(), by_lower, n=1, cutoff=0.75)
    return f" (did you mean {by_lower[close[0]]!r}?)" if close else ""


def check_int(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}")
    return int(value)


def check_choice(name: str, value: str, choices: Collection[str]) -> str:
    if value not in choices:
        options = ", ".join(map(repr, choices))
        raise ValueError(f"{name} must be one of {options}, not {value!r}{near_match(value, choices)}")
    return value


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(
            f"{purpose} needs {package}, from nbkit's {extra!r} extra. Run `pip install {package}`, "
            f'or `pip install ".[{extra}]"` in nbkit\'s folder.'
        ) from error
