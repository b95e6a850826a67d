"""Run one of the notebooks as its reader would: with only the settings changed."""

import atexit
import functools
import os
import shutil
from pathlib import Path

import nbformat
from jupyter_client.manager import start_new_kernel

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


def run_notebook(number, folder, check="", **settings):
    """Run a copy in `folder`, then the code `check` in the same kernel. Returns the notebook's outputs."""
    outputs = _run_all(number, folder, settings)
    for output in [*outputs, *_run(check)]:
        assert output.output_type != "error", "\n".join(output.traceback)
    return outputs


def message_of(number, folder, **settings):
    """What a wrong setting gives, which must be one error with no traceback."""
    [error] = [output for output in _run_all(number, folder, settings) if output.output_type == "error"]
    assert len(error.traceback) == 1, "\n".join(error.traceback)
    return error.evalue


def text_of(outputs):
    texts = [output.get("text") or output.get("data", {}).get("text/plain", "") for output in outputs]
    return "\n".join(texts)


def _run_all(number, folder, settings):
    [path] = NOTEBOOKS.glob(f"{number}_*.ipynb")
    for module in NOTEBOOKS.glob("*.py"):
        shutil.copy(module, folder)
    cells = [cell.source for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    for name, value in settings.items():
        assert name in cells[0], f"{path.name} has no setting {name}"
        cells[0] += f"\n{name} = {str(value) if isinstance(value, Path) else value!r}"
    _run(f"import os; os.chdir({str(folder)!r}); os.environ.update({dict(os.environ)!r})\n%reset -f")
    outputs = []
    for cell in cells:
        outputs += _run(cell)
        if any(output.output_type == "error" for output in outputs):
            break
    return outputs


def _run(code):
    messages = []
    _kernel().execute_interactive(code, output_hook=messages.append, stop_on_error=False)
    kinds = ("stream", "display_data", "execute_result", "error")
    return [nbformat.v4.output_from_msg(message) for message in messages if message["msg_type"] in kinds]


@functools.cache
def _kernel():
    """One for all the tests, since its imports take longer than most notebooks do."""
    manager, client = start_new_kernel(kernel_name="python3")
    atexit.register(manager.shutdown_kernel, now=True)
    return client
