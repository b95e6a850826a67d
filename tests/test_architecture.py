import ast
import subprocess
import sys
from pathlib import Path

import nbkit

PACKAGE = Path(nbkit.__file__).parent
DOMAINS = {"mixture", "puzzles", "prompts"}
# From the bottom up. A module may import from its own layer and those before it.
LAYERS = {
    "helpers": {"": "errors limits files text npy quantities order progress ranks device prefetch cursor"},
    "formats": {
        "": "streams parquet records fields tables template tokenizer tokenizer_files",
        "mixture": "shards meta maps documents schedule corpus inputs intake parts build",
        "puzzles": "grids tasks arrays variants sources store build",
        "prompts": "index rows",
    },
    "loaders": {
        "mixture": "sampler batch stream loader",
        "puzzles": "buffers batch sampler dataset",
        "prompts": "render truncate padding source tally sampler dataset loader",
    },
    "analyses": {
        "mixture": "stats distributions audit tables budget optimise proxy law trials draft export",
        "puzzles": "catalog audit audit_arrays score votes",
        "prompts": "stats audit",
        "throughput": "workloads measure",
    },
    "plots": {
        "": "figures",
        "mixture": "token_plots weight_plots",
        "puzzles": "drawing sheets plots",
        "prompts": "plots",
        "throughput": "plots",
    },
}
HEIGHTS = {
    f"{folder}.{name}".lstrip("."): height
    for height, layer in enumerate(LAYERS.values())
    for folder, names in layer.items()
    for name in names.split()
}
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path
    for path in PACKAGE.rglob("*.py")
    if not path.name.startswith("__")
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not node.level
            yield from [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def height(module):
    return len(LAYERS) if module.startswith(("widgets.", "commands.", "cli")) else HEIGHTS[module]


def test_imports_run_one_way_and_the_domains_never_meet():
    assert HEIGHTS.keys() <= MODULES.keys()
    for module, path in MODULES.items():
        names = set(imports(path))
        assert "matplotlib.pyplot" not in names, module
        for used in {
            name.removeprefix("nbkit.") for name in names if name.startswith("nbkit.")
        } & MODULES.keys():
            assert height(used) <= height(module), f"{module} imports {used}"
            assert len({name.partition(".")[0] for name in (module, used)} & DOMAINS) < 2, (
                f"{module} imports {used}"
            )


def test_using_the_loaders_imports_nothing_heavy():
    program = """
import sys
from tests.loaders import LOADERS
for make in LOADERS:
    with make() as loader:
        next(iter(loader)), loader.state_dict()
heavy = {"matplotlib", "pandas", "ipywidgets", "transformers", "scipy"} & sys.modules.keys()
assert not heavy, heavy
"""
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[1], check=True)


def test_every_public_name_imports_and_is_known_to_type_checkers():
    stub = set(imports(PACKAGE / "__init__.pyi"))
    assert {name.rpartition(".")[2] for name in stub if name[6:] not in MODULES} == set(nbkit.__all__)
    assert all(getattr(nbkit, name) is not None for name in nbkit.__all__)
