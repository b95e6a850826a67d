"""The controls that save the prompts as PromptExplorer shows them."""

from pathlib import Path
from typing import Any

import ipywidgets as w

from nbkit.analysis.prompts.audit import UNUSABLE, Survey, without_problems
from nbkit.core.errors import DataError, counted
from nbkit.prompts.dataset import RLJSONLDataset
from nbkit.prompts.layouts import LAYOUTS
from nbkit.widgets.panel import Section, note, row


class PromptSaver:
    def __init__(self) -> None:
        self.path = w.Text("cleaned.jsonl", description="Save as", layout={"width": "260px"})
        self.path.placeholder = "a .jsonl or .parquet file"
        self.layout = w.Dropdown(options=LAYOUTS, description="layout", layout={"width": "120px"})
        self.leave_out = w.Checkbox(description="Leave out rows with a problem", indent=False)
        self.leave_out.layout.width, self.leave_out.layout.margin = "auto", "2px 12px"
        self.button = w.Button(description="Save", layout={"width": "80px"})
        self.button.tooltip = "Save every row of the files, at this limit and with these settings"
        self.done = w.HTML()
        controls = row(self.path, self.layout, self.leave_out, self.button)
        self.view = Section(controls, self.done)
        self._outcome = ""

    def save(self, path: Path, survey: Survey, options: dict[str, Any]) -> None:
        """`options` are RLJSONLDataset's. The dataset reads every row, even if the survey is of a sample."""
        unusable = survey.table[survey.table["problem"].isin(UNUSABLE)]
        if self.leave_out.value:
            options = options | {"on_bad_line": "skip"}
        elif len(unusable) and options.get("on_bad_line") != "skip":
            first = unusable.iloc[0]
            remedy = f'To save the rest, tick "{self.leave_out.description}".'
            raise DataError(f"{first.detail} {remedy}", place=first.place)
        self.done.value = note("Saving…")
        try:
            dataset = RLJSONLDataset(survey.sources, **options)
            if self.leave_out.value:
                dataset = without_problems(dataset, survey)
            dataset.save(path, self.layout.value)
        finally:
            self.done.value = ""
        self._outcome = (
            f"Saved {len(dataset):,} of {counted(len(survey.rows), 'row')} to {path}, in the "
            f"{self.layout.value} layout, for max_seq_length={dataset.max_seq_length}."
        )

    def report(self, is_saved: bool) -> None:
        self.done.value = note(self._outcome, "good") if is_saved else ""
