"""Run one of the notebooks as its reader would: with only the settings changed."""

import shutil
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


def run_notebook(number, folder, check="", **settings):
    """Run a copy in `folder`, then the code `check` in the same kernel. Returns the notebook's outputs."""
    outputs, error = _execute(number, folder, check, settings)
    if error:
        raise error
    return outputs


def message_of(number, folder, **settings):
    """What a wrong setting gives, which must be one error with no traceback."""
    outputs, _ = _execute(number, folder, "", settings)
    [error] = [output for output in outputs if output.output_type == "error"]
    assert len(error.traceback) == 1, "\n".join(error.traceback)
    return error.evalue


def text_of(outputs):
    texts = [output.get("text") or output.get("data", {}).get("text/plain", "") for output in outputs]
    return "\n".join(texts)


def _execute(number, folder, check, settings):
    [path] = NOTEBOOKS.glob(f"{number}_*.ipynb")
    for module in NOTEBOOKS.glob("*.py"):
        shutil.copy(module, folder)
    notebook = nbformat.read(path, as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for cell in code:
        cell.outputs = []
    for name, value in settings.items():
        assert name in code[0].source, f"{path.name} has no setting {name}"
        code[0].source += f"\n{name} = {str(value) if isinstance(value, Path) else value!r}"
    notebook.cells.append(nbformat.v4.new_code_cell(check))
    failure = None
    try:
        NotebookClient(notebook, kernel_name="python3", resources={"metadata": {"path": folder}}).execute()
    except CellExecutionError as error:
        failure = error
    return [output for cell in code for output in cell.outputs], failure
