"""What a figure offers to a pointer: marks to hover over or click, and a rule to drag.

A plot declares them in its own data's units, beside what it draws. A saved figure ignores them, and the
`Chart` widget turns them into pixels.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

RULE_ID = "nbkit-still-rule"

Shape = Literal["line", "dot", "column", "bar", "cell"]


class Marks(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    tips: Sequence[str]
    shape: Shape
    title: str
    key: str | Sequence[str] | None
    colour: str | None


class Rule(NamedTuple):
    value: int
    name: str
    readings: Sequence[tuple[float, str]]
    shaded: bool


def add_marks(
    axes: Axes,
    x: ArrayLike,
    y: ArrayLike,
    tips: Sequence[str],
    *,
    shape: Shape = "dot",
    title: str = "",
    key: str | Sequence[str] | None = None,
    colour: str | None = None,
) -> None:
    """Give each point a tip, shown under `title`. Both are plain text, so users' names need no escaping.

    The pointer picks the nearest: along a "line", by x alone for a "column", by y alone for a "bar", and
    within half a unit for a heat map's "cell". A click selects `key`, which is one for all or one a point.
    """
    marks = Marks(np.asarray(x, float), np.asarray(y, float), tips, shape, title, key, colour)
    vars(axes).setdefault("nbkit_marks", []).append(marks)


def add_rule(
    axes: Axes, value: int, name: str, *, readings: Sequence[tuple[float, str]] = (), shaded: bool = False
) -> None:
    """A vertical line at a whole number. All the rules of one figure move together.

    `readings` are rising values, each with the text to show from there on, so that a drag needs no kernel.
    `shaded` tints what lies to the right.
    """
    axes.axvline(value, color="black", linestyle="--", linewidth=1, gid=RULE_ID)
    vars(axes)["nbkit_rule"] = Rule(value, name, readings, shaded)


def marks_of(axes: Axes) -> list[Marks]:
    return vars(axes).get("nbkit_marks", [])


def rule_of(axes: Axes) -> Rule | None:
    return vars(axes).get("nbkit_rule")
