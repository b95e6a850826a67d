"""The one view of a matplotlib figure."""

import base64
from typing import Any

import numpy as np
import traitlets
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nbkit.plots.style import Marks, marks_of, rule_of, sendable, to_png, to_themed_svg
from nbkit.widgets.panel import View, module

_POINTS_AN_INCH = 72
_SCALE_STEPS = 256  # values read off an axis, between which the browser interpolates


class Chart(View):
    """Shows a matplotlib `figure` in the theme's colours. nbkit's own figures also answer the pointer.

    `selected` is the key of what was last clicked, and `value` is where the figure's rule stands.
    """

    _esm = module("chart")
    _scene = traitlets.Dict({"svg": "", "width": 1, "height": 1, "axes": []}).tag(sync=True)
    selected = traitlets.Unicode(None, allow_none=True).tag(sync=True)
    value = traitlets.Int(1).tag(sync=True)

    def __init__(self, figure: Figure | None = None) -> None:
        super().__init__(layout={"width": "100%", "margin": "0"})
        self._figure: Figure | None = None
        if figure is not None:
            self.show(figure)

    def show(self, figure: Figure) -> None:
        """Put `figure` in place of the one on show."""
        svg = to_themed_svg(figure)  # first, since drawing settles where the axes lie
        width, height = figure.get_size_inches() * _POINTS_AN_INCH
        scene = {"svg": svg, "width": width, "height": height, "axes": list(map(_describe, figure.axes))}
        with self.hold_sync():
            self._figure, self._scene = figure, scene
            for rule in filter(None, map(rule_of, figure.axes)):
                self.value = int(rule.value)

    def _repr_mimebundle_(self, **kwargs: Any) -> Any:
        """With a picture, for readers who have no kernel."""
        bundle, metadata = super()._repr_mimebundle_(**kwargs) or ({}, {})
        bundle["text/plain"] = "Chart"
        if self._figure is not None:
            bundle["image/png"] = base64.b64encode(to_png(self._figure)).decode()
        return bundle, metadata


def _describe(axes: Axes) -> dict[str, Any]:
    (left, bottom), (right, top) = _in_points(axes, axes.bbox.get_points()).tolist()
    box = {"left": left, "top": top, "right": right, "bottom": bottom}
    found = {"box": box, "marks": [_describe_marks(axes, marks) for marks in marks_of(axes)], "rule": None}
    rule = rule_of(axes)
    if rule:
        across = np.linspace(axes.bbox.min, axes.bbox.max, _SCALE_STEPS + 1)
        found["rule"] = {
            "name": rule.name,
            "shaded": rule.shaded,
            "readings": [[float(start), text] for start, text in rule.readings],
            "scale": axes.transData.inverted().transform(across)[:, 0].tolist(),
        }
    return found


def _describe_marks(axes: Axes, marks: Marks) -> dict[str, Any]:
    points = _in_points(axes, axes.transData.transform(np.column_stack([marks.x, marks.y])))
    shown = np.flatnonzero(np.isfinite(points).all(axis=1)).tolist()  # JSON has no NaN
    unit = np.diff(_in_points(axes, axes.transData.transform([(1, 1), (2, 2)])), axis=0)[0]
    key = marks.key
    return {
        "x": points[shown, 0].round(1).tolist(),
        "y": points[shown, 1].round(1).tolist(),
        "tips": [sendable(marks.tips[at]) for at in shown],
        "key": key if isinstance(key, str | None) else [key[at] for at in shown],
        "unit": np.abs(unit).tolist(),
        "shape": marks.shape,
        "title": sendable(marks.title),
        "colour": marks.colour,
    }


def _in_points(axes: Axes, pixels: np.ndarray) -> np.ndarray:
    """From matplotlib's pixels, which count up from the bottom, to the SVG's points, which count down."""
    figure: Any = axes.figure.figure  # the whole, where the axes lie in a subfigure
    flipped = np.column_stack([pixels[:, 0], figure.bbox.height - pixels[:, 1]])
    return flipped * _POINTS_AN_INCH / figure.dpi
