"""The pieces that panels are laid out with, and safe HTML."""

from collections.abc import Iterable, Mapping, Sequence

import ipywidgets as w

from nbkit.core.errors import Finding
from nbkit.plots.style import escape


class Section(w.VBox):
    """Some controls, over a line for their errors and warnings. Below them, it moves nothing in use."""

    def __init__(self, *children: w.Widget) -> None:
        self.messages = w.HTML().add_class("nbkit-messages")
        super().__init__([*children, self.messages])


def row(*children: w.Widget) -> Section:
    """Controls side by side, which wrap rather than clip."""
    return Section(w.HBox(children, layout={"flex_flow": "row wrap", "align_items": "center"}))


def tabs(pages: Mapping[str, w.Widget]) -> w.Tab:
    return w.Tab(list(pages.values()), titles=list(pages))


def path_to(wanted: w.Widget, root: w.Widget) -> list[w.Widget]:
    """The widgets from `wanted` up to `root`. Empty, if it is not among them."""
    if root is wanted:
        return [root]
    for child in getattr(root, "children", ()):
        below = path_to(wanted, child)
        if below:
            return [*below, root]
    return []


def close_tree(widget: w.Widget) -> None:
    """Close a widget, its children, and the layout and style widgets that each of them owns."""
    for part in (*getattr(widget, "children", ()), getattr(widget, "layout", 0), getattr(widget, "style", 0)):
        if isinstance(part, w.Widget):
            close_tree(part)
    widget.close()


def note(text: object, level: str = "info") -> str:
    """`level` is "info", "good", "warning" or "error"."""
    return f'<div class="nbkit-note nbkit-{level}">{escape(text)}</div>'


def findings_html(findings: Iterable[Finding]) -> str:
    return "".join(note(f"{finding.where}: {finding.text}", finding.level) for finding in findings)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table of cells that are HTML already."""
    body = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return "<table><tr>" + "".join(f"<th>{cell}</th>" for cell in header) + f"</tr>{body}</table>"
