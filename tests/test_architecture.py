import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import nbkit
import nbkit.widgets

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "nbkit"
# From the bottom up. A folder may import itself and the layers before its own.
LIBRARY = [{"core"}, {"formats"}, {"runtime"}, {"mixture", "puzzles", "prompts"}]
WORKBENCH = [{"tokenizing"}, {"analysis"}, {"plots"}, {"widgets"}, {"cli"}]
LAYER = {folder: height for height, folders in enumerate(LIBRARY + WORKBENCH) for folder in folders}
MODULES = {
    path.relative_to(PACKAGE): ast.parse(path.read_text("utf-8")) for path in PACKAGE.glob("*/**/*.py")
}
PUBLIC = [getattr(package, name) for package in (nbkit, nbkit.widgets) for name in package.__all__]


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            assert not node.level
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_only_the_entry_points_lie_outside_a_layer():
    assert {path.name for path in PACKAGE.glob("*.py")} == {"__init__.py", "__main__.py"}
    assert {path.parts[0] for path in MODULES} == set(LAYER)


def test_imports_run_down_and_the_loaders_never_meet():
    for path, tree in MODULES.items():
        for name in imports(tree):
            assert not name.startswith("matplotlib.pyplot"), path
            if name.partition(".")[0] == "nbkit" and name != "nbkit.__version__":
                here, there = path.parts[0], name.removeprefix("nbkit.").partition(".")[0]
                assert there == here or LAYER.get(there, len(LAYER)) < LAYER[here], f"{path} imports {name}"


def test_a_training_job_imports_only_the_library():
    program = """
import sys
from tests.loaders import LOADERS
for make in LOADERS:
    with make() as loader:
        next(iter(loader)), loader.state_dict()
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split()
    assert {name.split(".")[1] for name in loaded if name.startswith("nbkit.")} == set().union(*LIBRARY)
    assert not {"matplotlib", "pandas", "ipywidgets", "transformers", "scipy"} & set(loaded)


def test_the_tests_and_the_map_mirror_the_folders():
    tested = {path.parent.relative_to(ROOT / "tests") for path in ROOT.glob("tests/*/**/test_*.py")}
    assert {folder.parts[0] for folder in tested} >= set(LAYER)
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    for folder in set().union(*LIBRARY, {"tokenizing"}):
        [line] = re.findall(rf"^{folder}/ (.*)", page, re.MULTILINE)
        assert set(re.findall(r"\w+", line)) == {path.stem for path in (PACKAGE / folder).glob("[a-z]*.py")}
    mapped = re.findall(r"^(\w+)/ ", page, re.MULTILINE)
    assert sorted(mapped) == sorted(LAYER)
    assert [LAYER[folder] for folder in mapped] == sorted(LAYER.values(), reverse=True)


@pytest.mark.parametrize("thing", list(filter(callable, PUBLIC)), ids=lambda thing: thing.__name__)
def test_help_explains_every_argument(thing):
    functions = {thing: inspect.getdoc(thing)}
    if isinstance(thing, type):
        members = inspect.getmembers(thing, inspect.isfunction)
        ours = [(name, each) for name, each in members if each.__module__.startswith("nbkit")]
        functions = {each: inspect.getdoc(each) for name, each in ours if not name.startswith("_")}
        functions |= {each: inspect.getdoc(thing) for name, each in ours if name == "__init__"}
    for function, text in functions.items():
        arguments = set(inspect.signature(function).parameters) - {"self"}
        assert arguments <= set(re.findall(r"\w+", text or "")), function
        assert "docs/" not in (text or ""), function
