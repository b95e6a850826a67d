"""Errors and warnings as a notebook's reader needs them: one line, in terms of the notebook's settings."""

import numbers
import os
import re
import traceback
import warnings
from collections.abc import Iterator, Mapping
from types import TracebackType
from typing import Any, NamedTuple, get_args

from IPython.core.getipython import get_ipython
from IPython.display import Javascript, display

from nbkit.core.errors import DataError, DataWarning
from nbkit.plots.style import ORANGE, escape

_ERRORS = (Exception,)
# What each declared type admits, and what a reader calls it.
_KINDS: dict[Any, tuple[Any, str]] = {
    str: (str | os.PathLike, "text in quotes"),
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    bool: (bool, "True or False"),
    list: (list | tuple, "a list"),
    dict: (Mapping, "a dict"),
    type(None): (type(None), "None"),
}
# How messages write an argument: dtype=, `dtype`, "dtype must be…", or any name with an underscore.
_ARGUMENT = re.compile(
    r"""(?<![\w/\\.'"-])(?:`(\w+)`|(\w+)(?==)|^(\w+)(?=:| must )|([a-z]+_\w+)(?![\w/\\'"]|\.\w))"""
)
_WARNING_STYLE = f"border-left:3px solid {ORANGE};padding:3px 8px"  # there may be no panel, so no CSS
# Run All scrolls to the notebook's end, wherever it stops. The wait is for the output to be laid out.
_SCROLL_BACK = Javascript("setTimeout(() => element.scrollIntoView({block: 'center'}), 700)")


class _Setting(NamedTuple):
    kinds: tuple[type, ...]
    arguments: tuple[str, ...]


_settings: dict[str, _Setting] = {}
_show_other_warning = warnings.showwarning


def plain_messages(**settings: Any) -> None:
    """In this notebook, show nbkit's errors with no traceback, and its warnings as notes.

    A widget that cannot open then raises its error too, so that Run All stops at the one message.

    `settings` are the notebook's variables that its reader sets. Each is given its type, which is checked,
    and any arguments that it stands for beside its own name in lower case. Messages then name the setting
    in place of the argument.

        plain_messages(DATA_DIR=str | None, BUDGET=(int | str, "tokens"), SHARDS=(dict, "eos_id", "dtype"))
    """
    shell = get_ipython()
    if shell is None:
        return
    shell.set_custom_exc(_ERRORS, _show_error)
    warnings.showwarning = _show_warning
    _settings.clear()
    for name, declared in settings.items():
        kind, *arguments = declared if isinstance(declared, tuple) else [declared]
        _settings[name] = _Setting(get_args(kind) or (kind,), tuple(arguments))
    for fault in _faulty_settings():
        raise DataError(fault)


def wants_plain_messages() -> bool:
    return getattr(get_ipython(), "custom_exceptions", None) is _ERRORS


def is_ours(error: BaseException) -> bool:
    """Whether nbkit raised it on purpose, in which case its message says all that there is to say."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    module = frames[-1].f_globals.get("__name__", "") if frames else ""
    if isinstance(error, TypeError):  # Python's own words serve for a misspelt key among a setting's options
        is_of_a_key = re.search("unexpected keyword argument|multiple values for", str(error))
        return bool(is_of_a_key) and module.startswith(("nbkit.", "__main__"))
    return isinstance(error, DataError | OSError) or (
        isinstance(error, ValueError | ImportError) and module.startswith("nbkit.")
    )


def in_terms_of_settings(message: object) -> str:
    """The message, with each argument that a setting stands for written as that setting."""
    spellings = {}
    for name in [*_settings, *_settings_in_cell()]:  # of two that stand for one argument, the cell's wins
        kinds, arguments = _settings[name]
        spellings[name.lower()] = name
        spellings |= {each: f'{name}["{each}"]' if kinds == (dict,) else name for each in arguments}
    return _ARGUMENT.sub(lambda found: spellings.get(found[found.lastindex or 0], found[0]), str(message))


def _variables() -> dict[str, Any]:
    return getattr(get_ipython(), "user_ns", {})


def _faulty_settings() -> Iterator[str]:
    values = _variables()
    for name, (kinds, _) in _settings.items():
        if name not in values:
            yield f"The setting {name} is missing. Put it in the settings cell, and run that cell."
        elif not any(_is_of_kind(values[name], kind) for kind in kinds):
            wanted = " or ".join(_KINDS[kind][1] if kind in _KINDS else kind.__name__ for kind in kinds)
            yield f"The setting {name} must be {wanted}, not {values[name]!r:.60}."


def _is_of_kind(value: object, kind: type) -> bool:
    if isinstance(value, bool) and kind in (int, float):
        return False
    return isinstance(value, _KINDS[kind][0] if kind in _KINDS else kind)


def _settings_in_cell() -> list[str]:
    words = re.findall(r"\w+", _variables().get("In", [""])[-1])
    return [name for name in _settings if name in words]


def _plain(error: Exception) -> str | None:
    """The one line that a cell's error comes to, or None if it needs its traceback."""
    for fault in _faulty_settings():  # the settings cell may have been run again since they were checked
        return fault
    if not is_ours(error):
        return None
    message, values = in_terms_of_settings(error), _variables()
    if any(_has_word(message, name) for name in _settings):
        return message
    quoted = [name for name in _settings if any(_has_word(message, text) for text in _texts(values[name]))]
    in_cell = _settings_in_cell()
    suspects = [name for name in quoted if name in in_cell] or quoted or in_cell
    return f"{message}\nCheck the setting {' or '.join(suspects)}." if suspects else message


def _has_word(text: str, word: str) -> bool:
    return bool(word and re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text))


def _texts(value: object) -> Iterator[str]:
    """The names and paths in a setting."""
    if isinstance(value, str | os.PathLike):
        yield os.path.normpath(value).removeprefix("~")
    elif isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _texts(item)


def _show_error(shell: Any, kind: type, error: Exception, trace: TracebackType, **_: Any) -> None:
    if message := _plain(error):  # IPython shows what this hook returns in place of the traceback
        error = DataError(message)
        vars(error)["_render_traceback_"] = lambda: [f"{kind.__name__}: {message}"]
    shell.showtraceback((kind, error, trace))
    display(_SCROLL_BACK)


def _show_warning(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
    if not issubclass(category, DataWarning):
        _show_other_warning(message, category, *where, **more)
        return
    text = in_terms_of_settings(message)
    html = f'<div class="tex2jax_ignore mathjax_ignore" style="{_WARNING_STYLE}">{escape(text)}</div>'
    display({"text/html": html, "text/plain": f"Warning: {text}"}, raw=True)
