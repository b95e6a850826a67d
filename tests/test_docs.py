import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import nbformat
import numpy as np
import pytest

from nbkit import SAMPLES
from nbkit.cli import main
from nbkit.core.files import write_text

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def commands(page):
    """The arguments of each `nbkit` command. `nbkit lab` never returns, and has tests of its own."""
    lines = re.findall(r"^nbkit (?!lab)(.*)", "".join(blocks(page, "sh")), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


@pytest.fixture
def users_files(tmp_path, monkeypatch):
    """Small files under the names that the commands use. A folder stands in for the hub's tokenizer."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())  # `nbkit bench` adds the current folder
    for model in ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"):
        shutil.copytree(SAMPLES / "tok/tokenizer", model)
    chat = [{"role": "user", "content": "What is 2 + 2?"}, {"role": "assistant", "content": "It is 4."}]
    write_text("chats.jsonl", json.dumps({"messages": chat}))
    shutil.copytree(ROOT / "docs", "books", ignore=shutil.ignore_patterns("images"))
    shutil.copytree(ROOT / "nbkit/core", "src/core")
    for split in ("training", "evaluation"):
        write_text(f"arc/{split}/{split}.json", min((SAMPLES / "puzzles" / split).iterdir()).read_text())
    shutil.copy(SAMPLES / "prompts/plain.jsonl", "train.jsonl")
    write_text("gsm8k.jsonl", Path("train.jsonl").read_text().replace('"text":', '"question":'))
    write_text("mixture.yaml", "english: 0.7\nmath: 0.3")
    write_text("my_module.py", "def make_loader(): return range(100)")
    Path("corpus/web").mkdir(parents=True)
    np.arange(50257, dtype=np.uint16).tofile("corpus/web/0.bin")


@pytest.mark.parametrize("page", [*filter(blocks, PAGES)], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in blocks(page):
        exec(compile(block, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", [*filter(commands, PAGES)], ids=lambda page: page.name)
def test_the_commands_run(page, users_files):
    if commands(page)[0][0] != "tokenize":  # the page starts from shards that are there already
        shutil.copytree(SAMPLES / "tok", "data/tok")
    for words in commands(page):
        briefly = ["--steps=1", "--repeats=1", "--depths=1"] if words[0] == "bench" else []
        assert main(words + briefly) == 0, words


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    links = {
        (page, (page.parent / target).resolve())
        for page in PAGES
        for target in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"#]+)', page.read_text("utf-8"))
    }
    assert [link for link in links if not link[1].exists()] == []
    assert {target for page, target in links if page == PAGES[0]} >= set(PAGES[1:])


def anchors(page):
    """The names that GitHub gives to the page's headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_to_sections_lead_to_headings():
    broken = [
        f"{page.name}: {target}#{anchor}"
        for page in PAGES
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", page.read_text("utf-8"))
        if anchor not in anchors(page.parent / target if target else page)
    ]
    assert broken == []


@pytest.mark.parametrize("path", NOTEBOOKS[1:], ids=lambda path: path.name)
def test_a_notebook_reads_well_without_a_kernel(path):
    text = path.read_text("utf-8")
    code = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    assert len(text) < 1_000_000 and '"image/png"' in text and "vnd.jupyter.widget" not in text
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    assert code[0]["metadata"]["tags"] == ["settings"]
    assert not re.findall(rf"{re.escape(str(ROOT))}|[\s'\"(]/(?:tmp|home|root|work|Users)/", text)


def cells(path, kind):
    return [cell.source for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == kind]


def linked_from(notebook):
    targets = re.findall(r'(?:\]\(|src=")(?!https?:)([^)"#]+)', "\n".join(cells(notebook, "markdown")))
    return {(notebook.parent / target).resolve() for target in targets}


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_a_notebook_is_not_a_test_script_and_links_only_to_what_is_copied_with_it(path):
    assert not re.findall(r"^\s*assert\b|NBVAL_|\.click\(\)", "\n".join(cells(path, "code")), re.MULTILINE)
    assert linked_from(path) <= set(path.parent.resolve().rglob("*"))


def test_the_overview_needs_no_running_and_links_every_notebook():
    overview, *others = NOTEBOOKS
    assert overview.name == "00_start.ipynb" and not cells(overview, "code")
    assert linked_from(overview) >= {path.resolve() for path in others}
    assert sum(picture.stat().st_size for picture in overview.parent.glob("images/*")) < 300_000
