"""What nbkit tells its user: errors, warnings and progress."""

import contextlib
import difflib
import importlib
import numbers
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextvars import ContextVar
from types import FrameType, ModuleType
from typing import Any, Literal, NamedTuple

from tqdm import tqdm


class DataError(ValueError):
    """Data that cannot be used. The message names the place, the cause and the remedy.

    `place` is where the fault lies, such as "train.jsonl, line 3", or None if it has no one place.
    `problem` is the rest of the message.
    """

    def __init__(self, problem: object = "", *, place: object = None) -> None:
        self.problem = str(problem)
        self.place = None if place is None else str(place)
        super().__init__(self.problem if place is None else f"{place}: {problem}")


class DataWarning(UserWarning):
    """Something was skipped, cut or guessed. The message says what, and how often."""


Level = Literal["good", "info", "warning", "error"]


class Finding(NamedTuple):
    """One line of an audit or of a verdict. An error makes `nbkit check` fail."""

    level: Level
    where: str
    text: str


class _Gatherer:
    def __init__(self) -> None:
        self.texts: list[str] = []
        self.is_open = True


# Not Python's own filters, which would catch every other thread's warnings too.
_gatherer: ContextVar[_Gatherer | None] = ContextVar("gatherer", default=None)


def warn(message: str) -> None:
    """Raise a DataWarning that points at the user's line, however deep in nbkit we are."""
    gatherer = _gatherer.get()
    if gatherer and gatherer.is_open:
        gatherer.texts.append(message)
        return
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "nbkit":
        frame, level = frame.f_back, level + 1
    if frame and frame.f_globals.get("__name__") == "threading":  # the prefetch thread has no such line
        level = 2
    warnings.warn(message, DataWarning, stacklevel=level)


@contextlib.contextmanager
def gathered_warnings() -> Iterator[list[str]]:
    """Put the text of each DataWarning in a list, if this block or a prefetcher that it starts raises it."""
    gatherer = _Gatherer()
    token = _gatherer.set(gatherer)
    try:
        yield gatherer.texts
    finally:
        gatherer.is_open = False  # a thread that outlives the block warns as usual
        _gatherer.reset(token)


def some(items: Iterable[object], most: int = 5) -> str:
    """'a, b, c and 7 more', for messages."""
    names = [str(item) for item in items]
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def counted(count: float, noun: str, plural: str = "") -> str:
    """'1 task' and '1,200 tasks'."""
    return f"{count:,.0f} {noun if count == 1 else plural or noun + 's'}"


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


class Progress(tqdm):
    """A bar that appears only when the work turns out to be long."""

    monitor_interval = 0  # or tqdm starts a thread that never ends

    def __init__(self, description: str, unit: str, total: int | None = None, **options: Any) -> None:
        options.setdefault("mininterval", 0.2 if sys.stderr.isatty() else 2)  # a log keeps every redraw
        if "ipykernel" in sys.modules:  # a notebook paints stderr as an error
            options |= {"file": sys.stdout, "leave": False, "mininterval": 0.2}
        super().__init__(desc=description, unit=unit, total=total, unit_scale=True, delay=2, **options)
