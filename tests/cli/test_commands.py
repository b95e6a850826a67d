import os
from importlib import metadata

import pytest

from nbkit import SAMPLES
from nbkit.cli import main
from tests.mixture import formats


@pytest.fixture
def nbkit(capsys):
    def run(*words):
        status = main([str(word) for word in words])
        return status, "".join(capsys.readouterr())

    return run


def test_lab_adds_what_is_missing_and_keeps_edits(nbkit, tmp_path):
    assert nbkit("lab", tmp_path, "--no-open")[0] == 0
    edited, deleted = sorted(tmp_path.glob("notebooks/*.ipynb"))[:2]
    edited.write_text("mine")
    deleted.unlink()
    _, said = nbkit("lab", tmp_path, "--no-open")
    assert edited.read_text() == "mine" and edited.name in said and deleted.exists()
    assert (tmp_path / "data_samples/tok/meta.json").exists()


@pytest.mark.skipif(os.name != "posix", reason="Lab is a child process on Windows")
def test_lab_stays_on_loopback_and_keeps_its_token(nbkit, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "execv", lambda _, command: exit(command))
    monkeypatch.setenv("JUPYTER_CONFIG_PATH", "mine")
    with pytest.raises(SystemExit) as started:
        nbkit("lab", tmp_path)
    assert "--ip=127.0.0.1" in started.value.code
    assert not any("token" in word.partition("=")[0] for word in started.value.code[1:])
    assert os.environ["JUPYTER_CONFIG_PATH"].startswith(f"mine{os.pathsep}")
    with pytest.raises(SystemExit) as started:
        nbkit("lab", tmp_path, "--ip", "localhost")
    assert [word for word in started.value.code if word.startswith("--ip")] == ["--ip=localhost"]


def test_check_finds_all_three_kinds_in_one_folder(nbkit):
    status, said = nbkit("check", SAMPLES)
    assert status == 0 and "0 errors" in said
    assert all(name in said for name in ("val/code_go", "sudoku", "1,000 usable prompts"))


def test_check_fails_on_broken_data(nbkit, tmp_path):
    formats.raw(tmp_path, [[500, 5000]])
    status, said = nbkit("check", tmp_path, "--tokenizer", SAMPLES / "tok/tokenizer", "--eos-id", formats.EOS)
    assert status == 1 and "1 of 3 ids lie past the vocabulary of 1,024" in said
    assert "--eos-id 50256" in nbkit("check", tmp_path / "0.bin")[1]
    (tmp_path / "p.jsonl").write_text('{"text": "a"}\n{"text": \n')
    status, said = nbkit("check", tmp_path / "p.jsonl")
    assert status == 1 and "line 2" in said


def test_an_error_is_one_message(nbkit):
    assert nbkit("check", "nowhere") == (1, "error: nowhere does not exist. Check the path.\n")
    assert nbkit("bench", "puzzles", "--eos-id", 1) == (1, "error: --eos-id is for mixture, not puzzles\n")


@pytest.mark.parametrize("source", [["mixture", "--sampling", "exact"], ["sys:path"]])
def test_bench_prints_a_verdict(nbkit, source):
    status, said = nbkit("bench", *source, "--steps", 3, "--repeats", 1, "--step-ms", 1, "--depths", 0, 1)
    assert status == 0 and "of the time" in said


def test_the_version_is_the_installed_packages(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"nbkit {metadata.version('nbkit')}\n"


def test_advice_names_the_commands_own_flags(nbkit, tmp_path):
    (tmp_path / "p.jsonl").write_text('{"question": "Who?", "context": "Ann."}\n')
    status, said = nbkit("bench", "prompts", tmp_path / "p.jsonl", "--tokenizer", SAMPLES / "tok/tokenizer")
    assert status == 1 and "--field" in said and "field=" not in said
