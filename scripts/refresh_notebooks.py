"""Run notebooks and store their outputs, so that they read well without a kernel.

python scripts/refresh_notebooks.py [NOTEBOOK ...]
"""

import re
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from nbkit.core.files import write_text

ROOT = Path(__file__).resolve().parents[1]
WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


def refresh(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    resources = {"metadata": {"path": path.parent}}
    options = {"store_widget_state": False, "record_timing": False, "coalesce_streams": True}
    NotebookClient(notebook, kernel_name="python3", resources=resources, **options).execute()
    notebook.metadata = {
        "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
        "language_info": {"name": "python"},
    }
    for cell in notebook.cells:
        if cell.cell_type == "code":
            for output in cell.outputs:
                if "text" in output:
                    output.text = re.sub(r"[^\n]*\r(?!\n)", "", output.text)  # a progress bar's lines
            cell.outputs = [output for output in cell.outputs if worth_keeping(output)]
            for output in cell.outputs:
                # With no live widget behind it, Lab would show an error in place of the picture.
                output.get("data", {}).pop(WIDGET_VIEW, None)
    text = nbformat.writes(notebook).replace(f"{ROOT}/", "")  # warnings name the samples by their full paths
    write_text(path, text + "\n")


def worth_keeping(output: nbformat.NotebookNode) -> bool:
    """Progress bars are not, nor is stderr, whose warnings name this machine's files."""
    if output.output_type == "stream":
        return output.name != "stderr" and bool(output.text.strip())
    data = output.get("data", {})
    return WIDGET_VIEW not in data or "image/png" in data


if __name__ == "__main__":
    for notebook in [Path(name) for name in sys.argv[1:]] or sorted(ROOT.glob("notebooks/*.ipynb")):
        refresh(notebook)
        print(f"{notebook.name}: {notebook.stat().st_size // 1000} kB")
