"""Numbers as people type and read them: 25%, 1e-3, 0,25, 1.4T, 300B."""

import math
import numbers
import re
import unicodedata
from decimal import Decimal

from nbkit.core.errors import DataError

_EXPONENTS = {"": 0, "%": -2, "k": 3, "m": 6, "b": 9, "bn": 9, "g": 9, "t": 12}
_EXPONENTS |= {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_QUANTITY = re.compile(r"([+-]?)([0-9.,][0-9.,_' ]*)(?:e([+-]?[0-9]{1,3}))? *([a-z%]*?) *(?:tokens?)?")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}(?:([.,_' ])[0-9]{3})(?:\1[0-9]{3})*")


def parse_number(value: object, where: object, *, decimal: str | None = None) -> float:
    """A finite number from a number or its text.

    `decimal` is the file's decimal mark, "." or ",", where its other cells have shown it. Without it
    a point is a decimal point, and "1,400" is refused: it may be 1400 or 1.4.
    """
    if getattr(value, "ndim", None) == 0:  # weights that a training loop works out are often tensors
        value = value.item()  # type: ignore[attr-defined]
    if isinstance(value, str):
        number = _from_text(value, where, decimal)
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(Decimal(value)) if isinstance(value, int) else float(value)  # huge ints become inf
    else:
        number = math.nan
    if not math.isfinite(number):
        shown = repr(value)[:40] if isinstance(value, str | numbers.Real | None) else type(value).__name__
        raise DataError(
            f"{shown} is not a finite number. Write one like 0.25, 25%, 1e-3 or 300B.", place=where
        )
    return number


def _from_text(value: str, where: object, decimal: str | None) -> float:
    text = unicodedata.normalize("NFKC", value).strip().lower().replace("−", "-").replace("’", "'")
    match = _QUANTITY.fullmatch(text) if len(text) < 100 else None
    if not match or match[4] not in _EXPONENTS:
        return math.nan
    sign, digits, exponent, unit = match.groups("0")
    digits = digits.strip()
    last = max(".,", key=digits.rfind)
    if decimal is None:
        if last == "," and digits.count(",") == 1 and _GROUPED.fullmatch(digits):
            raise DataError(
                f"in {value.strip()!r} the comma may mark thousands or decimals. "
                f"Write {digits.replace(',', '')} or {digits.replace(',', '.')}.",
                place=where,
            )
        decimal = last if digits.count(last) <= 1 else {".": ",", ",": "."}[last]
    whole, _, fraction = digits.partition(decimal)
    if _GROUPED.fullmatch(whole):
        whole = re.sub(r"\D", "", whole)
    if not (whole + fraction).isdigit():
        return math.nan
    return float(f"{sign}{whole}.{fraction}e{int(exponent) + _EXPONENTS[unit]}")


def parse_count(value: object, where: object) -> int:
    """A number of tokens, such as 300B or 1.4e12."""
    number = parse_number(value, where)
    if number < 0 or number != round(number):
        raise DataError(
            f"{value!r} is not a whole number of tokens. Write one like 5000 or 300B.", place=where
        )
    return value if isinstance(value, int) else round(number)


def format_percent(share: float) -> str:
    """Three digits, and never an exponent: 12.5%, 40%, 0.000031%."""
    rounded = Decimal(f"{100 * share:.3g}")
    return f"{rounded:f}%"


def format_count(count: float) -> str:
    """Three digits and a letter: 1.4T, 300B, 12.5K."""
    rounded = float(f"{count:.3g}")
    for letter in "TBMK":
        unit = 10 ** _EXPONENTS[letter.lower()]
        if abs(rounded) >= unit:
            return f"{rounded / unit:g}{letter}"
    return f"{rounded:g}"
