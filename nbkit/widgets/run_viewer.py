"""From a loss curve to the text that each step was trained on."""

from typing import Any

import ipywidgets as w
import pandas as pd
from matplotlib.figure import Figure

from nbkit.analysis.run import as_it_ran, find_spikes, first_step_of, parts_of_batches, read_losses
from nbkit.analysis.tokens.places import place_of, spell
from nbkit.core.errors import check_int, counted
from nbkit.mixture.loader import MixtureLoader
from nbkit.plots.style import escape
from nbkit.plots.tokens import plot_run
from nbkit.widgets.browser import Browser, Clickable, button, counter
from nbkit.widgets.chart import Chart
from nbkit.widgets.panel import Panel, note, row
from nbkit.widgets.review import PER_PAGE, Review, document_html

_SHOWN_TOKENS, _LEAD_TOKENS = 400, 24  # of a part, and of what comes before its first loop
_SEARCHED_TOKENS = 4 << 20  # of the steps that one point of the curve covers


class RunViewer(Panel):
    """A run's loss curve with its spikes marked, and the rows that any step was trained on.

    Nothing need have been logged but the loss, since a batch is a function of its step.

    Args:
        losses: A DataFrame, a list of losses or of log records, or the path of a CSV, JSONL or
            `trainer_state.json` file, or the folder of a run of the Trainer or of Lightning.
        loader: A `MixtureLoader` with the run's mixture, seed and global batch, on any number of ranks. If
            the run called `set_weights` or was resumed with changes, load its last state first. A checkpoint
            of `feed_trainer` has that state, and so a loader of another run is refused.
        accumulation: How many of the loader's batches made one of the trainer's steps. None is what such a
            checkpoint says, or else 1.
        column: The name of the training loss. None finds it, unless several columns could be it.
        first_step: The number that the trainer gave its first step. None reads it off the curve.
        tokenizer: A hub name, a folder or a tokenizer object. None uses what `tok/meta.json` says.

    Attributes:
        losses: The loss by step, as a Series.
        spikes: The steps at which it jumps or dips.
        step: The control that holds the step on show.
        rows: What each of that step's rows holds of each document, as a table of places.
        places: The documents that were added for cleaning, as `clean` takes them.

    Example:
        RunViewer("wandb_export.csv", MixtureLoader("train", "mixture.yaml"), accumulation=4)
    """

    def __init__(
        self,
        losses: Any,
        loader: MixtureLoader,
        accumulation: int | None = None,
        *,
        column: str | None = None,
        first_step: int | None = None,
        tokenizer: Any = None,
    ) -> None:
        super().__init__()
        with self._opening():
            if not isinstance(loader, MixtureLoader):
                raise ValueError(f"loader must be the run's MixtureLoader, not a {type(loader).__name__}")
            self.losses = read_losses(losses, column)
            self._loader, self._accumulation = as_it_ran(losses, loader, accumulation)
            self._corpus = self._loader.corpus
            self._tokenizer = self._corpus.load_tokenizer(tokenizer)
            self.spikes, steps = find_spikes(self.losses), self.losses.index
            first_step = first_step_of(steps) if first_step is None else first_step
            self._first = check_int("first_step", first_step, least=0)
            self._lay_out()
            was_changed = self._loader.state_dict()["origin"]["step"]  # then it has only the later steps
            self.step.value = self._likeliest(int(steps[-1] if was_changed else (self.spikes or steps)[0]))
            about = self._corpus.data_dir, self._corpus.sizes
            chosen = {"added_documents": (self.review, "added"), "kept_documents": (self.review, "kept")}
            self._keep(about, step=self.step, **chosen)
            self.review.refresh()
            self._show_step()

    @property
    def places(self) -> pd.DataFrame:
        return self.review.places

    def figure(self) -> Figure:
        return plot_run(self.losses, self.spikes)

    def _lay_out(self) -> None:
        self.chart, self.page, self._summary = Chart(self.figure()), Clickable(), w.HTML()
        self.page.add_class("nbkit-parts")
        self.step = counter("Step", self._first, int(self.losses.index[-1]))
        self.step.layout.width = "140px"
        self.add_looping = button("Take out loops", "Clean the data of this step's looping documents")
        self.browser = Browser("document", per_page=PER_PAGE, kind="source", select=False)
        self.review = Review(self, self._corpus, self._tokenizer)
        controls = row(self.step, self.browser, self.add_looping)
        self._on(self.chart, self._follow_click, "selected")
        self._on(self.step, self._show_step)
        self._on([self.browser, self.review.keep_all, self.review.keep_none], self._draw_page)
        self._on(self.review.page, self._draw_page, "clicked")
        self._on(self.page, lambda: self._toggle(int(self.page.clicked["choice"])), "clicked")
        self._on(self.add_looping, lambda: self._add(self.rows[self.rows["looping"] > 0]))
        self._show(self.chart, controls, self._summary, self.page, self.review)

    def _batches(self, step: int) -> range:
        first = (step - self._first) * self._accumulation
        return range(first, first + self._accumulation)

    def _covered(self, step: int) -> range:
        """The steps since the last point of the curve, up to the point that `step` falls under."""
        steps = self.losses.index
        at = min(int(steps.searchsorted(step)), len(steps) - 1)
        start = int(steps[at - 1]) + 1 if at else self._first
        return range(max(start, self._first), max(int(steps[at]), self._first) + 1)

    def _likeliest(self, point: int) -> int:
        """Of the latest steps that a point covers, the one with most looping text, or else the last."""
        loader = self._loader
        most = _SEARCHED_TOKENS // (loader.T * loader.B * loader.world_size * self._accumulation)
        steps = self._covered(point)[::-1][: max(most, 1)]
        if len(steps) == 1:
            return steps[0]
        return max(steps, key=lambda step: parts_of_batches(loader, self._batches(step))["looping"].sum())

    def _follow_click(self) -> None:
        if self.chart.selected is not None:
            self.step.value = self._likeliest(int(self.chart.selected))
            self._show_step()

    def _show_step(self) -> None:
        step = self.step.value
        batches, covered = self._batches(step), self._covered(step)
        rows = self.rows = parts_of_batches(self._loader, batches)
        point, looping = covered[-1], int((rows["looping"] > 0).sum())
        self.chart.selected = str(point)
        self.add_looping.disabled = not looping
        which = f"batch {batches[0]:,}" if len(batches) == 1 else f"batches {batches[0]:,} to {batches[-1]:,}"
        text = f"Step {step:,} is the loader's {which}: {counted(len(rows.groupby(['batch', 'row'])), 'row')}"
        text += f", with looping text in {counted(looping, 'document')}." if looping else ", and none loops."
        if len(covered) > 1:
            text += f" The loss was logged once for steps {covered[0]:,} to {point:,}."
        self._summary.value = note(text, "warning" if looping else "info")
        self.browser.show(rows.sort_values("looping", ascending=False, kind="stable"))
        self._draw_page()

    def _add(self, parts: pd.DataFrame) -> None:
        self.review.add(parts, f"step {self.step.value}")
        self._draw_page()

    def _toggle(self, number: int) -> None:
        part = self._corpus.documents(self.rows.loc[[number]], most_tokens=0)
        if (part["file"].item(), part["start"].item()) in self.review.going:
            self.review.keep(part, True)
            self._draw_page()
        else:
            self._add(part)

    def _draw_page(self) -> None:
        parts, going, html = self.browser.on_page, self.review.going, ""
        documents = self._corpus.documents(parts, most_tokens=0)
        for part, document in zip(parts.itertuples(), documents.itertuples(), strict=True):
            where = f"Row {part.row:,}" + f" of batch {part.batch:,}" * (self._accumulation > 1)
            place = f"{part.tokens:,} of a document's {document.tokens:,} tokens; {place_of(document)}"
            heading = f'<b>{where}</b> <span class="nbkit-muted">{escape(place)}</span>'
            goes = (part.file, document.start) in going
            html += document_html(heading, self._marked_text(part), "Take out", part.Index, goes)
        self.page.value = html

    def _marked_text(self, part: Any) -> str:
        """From just before its first loop, so that the loop is in sight."""
        [shard] = [each for each in self._corpus.shards(part.source) if each.path == part.file]
        start = max(part.loops[0][0] - _LEAD_TOKENS, 0) if part.loops else 0
        stop = min(start + _SHOWN_TOKENS, part.tokens)
        cuts = sorted({cut for loop in part.loops for cut in loop if start < cut < stop})
        ids, html = shard.read(part.offset + start, part.offset + stop), ""
        texts = spell(ids, [cut - start for cut in cuts], self._tokenizer)
        for first, text in zip([start, *cuts], texts, strict=True):
            shown = escape(text).replace("\n", "↵")
            html += f"<mark>{shown}</mark>" if any(a <= first < b for a, b in part.loops) else shown
        return "…" * (start > 0) + html + "…" * (stop < part.tokens)
