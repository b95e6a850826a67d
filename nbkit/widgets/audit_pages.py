"""The inspector's Audit tab: the count of matches and any faults, then every match, a page at a time."""

import math
from collections.abc import Sequence
from functools import cached_property

import ipywidgets as w

from nbkit.analysis.puzzles.audit import Comparison, audit
from nbkit.core.errors import Finding, counted
from nbkit.plots.grids import Sheet, Style
from nbkit.plots.sheets import match_block
from nbkit.plots.style import sendable
from nbkit.puzzles.tasks import PathOrTasks
from nbkit.widgets.panel import findings_html, note, row
from nbkit.widgets.puzzle_parts import counter, dropdown, stepper
from nbkit.widgets.sheet_view import SheetView

_PAGE = 4


class AuditPages(w.VBox):
    """Audits when it is first drawn. Its panel draws it again when one of `controls` changes."""

    def __init__(self, paths: Sequence[PathOrTasks], side: int) -> None:
        self._paths, self._side = paths, side
        self.sets, self.page, self.view = dropdown(""), counter("", 1), SheetView()
        self.sets.layout.max_width = "100%"
        self.controls = [self.sets, self.page]
        self.summary, self._range, self._findings = w.HTML(), w.HTML(), w.HTML()
        self._pager = row(self.sets, *stepper(self.page, self.view), self._range)
        self._paged: int | None = None  # the choice in `sets` that `page` counts along
        super().__init__([self.summary, self._pager, self.view, self._findings])

    @property
    def title(self) -> str:
        return f"{self.sets.label}: {self._range.value}" if self._matched else self._headlines()[0][0]

    def sheet(self) -> Sheet:
        if not self._matched:
            return Sheet()
        comparison, first = self._matched[self.sets.index], (self.page.value - 1) * _PAGE
        return Sheet([match_block(match, comparison) for match in comparison.matches[first : first + _PAGE]])

    def draw(self, style: Style) -> None:
        findings, _ = self._audit
        faults = [finding for finding in findings if finding.level != "info"]
        self.summary.value = "".join(note(*line) for line in self._headlines()) + findings_html(faults)
        self._findings.value = findings_html(finding for finding in findings if finding.level == "info")
        self._pager.layout.display = None if self._matched else "none"
        if self._matched:
            self._turn_page()
        self.view.show(self.sheet(), style)

    def _turn_page(self) -> None:
        if not self.sets.options:
            self.sets.options = [(sendable(_name(each)), at) for at, each in enumerate(self._matched)]
            self.sets.index = 0
        total = len(self._matched[self.sets.index].matches)
        if self._paged != self.sets.index:
            self._paged, self.page.value = self.sets.index, 1
            self.page.max = math.ceil(total / _PAGE)
        first, last = (self.page.value - 1) * _PAGE + 1, min(self.page.value * _PAGE, total)
        shown = f"match {first:,}" if first == last else f"matches {first:,} to {last:,}"
        self._range.value = f"{shown} of {total:,}"

    def _headlines(self) -> list[tuple[str, str]]:
        """Each is a text and its level."""
        findings, comparisons = self._audit
        sets = [each for each in comparisons if not each.between]
        if not sets:
            return [("There are no ARC tasks here to compare.", "info")]
        # What could not be read was not compared, so finding nothing is then no clean bill.
        flawed = any(finding.level == "error" for finding in findings)
        scope, clean = (", in what could be read", "info") if flawed else ("", "good")
        shared = [match for each in comparisons if each.between for match in each.matches]
        lines = []
        if shared:
            whole = sum(match.kind == "task" for match in shared)
            kinds = f"{counted(whole, 'whole task')}, and {len(shared) - whole:,} in part"
            lines.append((f"{counted(len(shared), 'match', 'matches')} between sets: {kinds}.", "warning"))
        elif len(sets) > 1:
            names = " and ".join(each.names[0] for each in sets)
            lines.append((f"No task or pair is shared between {names}{scope}.", clean))
        repeats = sum(len(each.matches) for each in sets)
        if repeats:
            return [*lines, (f"{counted(repeats, 'repeat')} inside a set.", "warning")]
        return [*lines, (f"Nothing is repeated inside a set{scope}.", clean)]

    @cached_property
    def _audit(self) -> tuple[list[Finding], list[Comparison]]:
        return audit(self._paths, self._side)

    @property
    def _matched(self) -> list[Comparison]:
        """Those between sets come first, and the largest first among them."""
        matched = [each for each in self._audit[1] if each.matches]
        return sorted(matched, key=lambda each: (not each.between, -len(each.matches)))


def _name(comparison: Comparison) -> str:
    left, right = comparison.names
    where = f"between {left} and {right}" if comparison.between else f"inside {left}"
    return f"{len(comparison.matches):,} {where}"
