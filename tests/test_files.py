import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from nbkit import DataError, files
from nbkit.files import content_digest, matching, replace_folder, write_text
from nbkit.text import read_json, read_text

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX limits, signals and pipes")


@posix
@pytest.mark.parametrize(
    "mishap",
    [
        "resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)); file.write(bytes(1000))",  # a full disk
        "file.write(bytes(1000)); file.flush(); os.kill(os.getpid(), 9)",
    ],
)
def test_a_failed_write_leaves_the_old_file_whole(tmp_path, mishap):
    write_text(tmp_path / "file", "old")
    program = f"import os, resource, nbkit.files\nwith nbkit.files.writing('file') as file: {mishap}"
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert result.returncode == -9 or b"File too large" in result.stderr
    assert (tmp_path / "file").read_text() == "old"
    assert [name for name in os.listdir(tmp_path) if not name.startswith(".")] == ["file"]


@pytest.fixture
def folders(tmp_path):
    for name in ("new", "home"):
        write_text(tmp_path / name / f"from-{name}", "")
    return tmp_path / "new", tmp_path / "home"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux swaps folders in one step")
def test_a_replaced_folder_is_never_absent(folders, tmp_path):
    new, home = folders
    there = []
    sys.setprofile(lambda *_: there.append(os.path.isdir(home)))  # at every call, where a kill could land
    try:
        replace_folder(new, home)
    finally:
        sys.setprofile(None)
    assert set(there) == {True}
    assert sorted(tmp_path.rglob("*")) == [home, home / "from-new"]


def test_with_two_renames_an_interrupt_puts_the_old_folder_back(folders, tmp_path, monkeypatch):
    new, home = folders
    rename = Path.rename

    def interrupted(path, target):
        if path == new:
            raise KeyboardInterrupt
        rename(path, target)

    monkeypatch.setattr(files, "_exchange", lambda *_: False)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", interrupted)
        replace_folder(new, home)
    assert os.listdir(home) == ["from-home"]
    replace_folder(new, home)
    assert sorted(tmp_path.rglob("*")) == [home, home / "from-new"]


def test_brackets_in_a_folders_name_are_not_a_pattern(tmp_path):
    write_text(tmp_path / "run [2]/é.bin", "")
    assert matching(tmp_path / "run [2]/*.bin") == [tmp_path / "run [2]/é.bin"]


def test_a_digest_follows_content_and_not_names(tmp_path):
    for name, text in {"a": "x" * 99, "b": "x" * 99, "c": "x" * 50 + "y" + "x" * 48}.items():
        write_text(tmp_path / name, text)
    a, b, c = (content_digest([tmp_path / name]) for name in "abc")
    assert a == b != c


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_text_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "file").write_bytes("é\r\nb\r\n".encode(encoding))
    assert read_text(tmp_path / "file") == "é\nb\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{\n"a": "\xe9"}', "line 2: these bytes are not UTF-8"),
        (b'{"a": 1,\n}', "not valid JSON"),
        (b'{"a": 1, "a": 2}', "'a' appears more than once"),
        (b"[" * 100_000, "nested deeper"),
        (b" " * (2 << 20), "larger than the limit of 1 MiB"),
    ],
    ids=range(5),
)
def test_bad_json_names_its_cause(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(DataError, match=message):
        read_json(tmp_path / "file", 1 << 20)


def test_brackets_inside_strings_are_not_nesting(tmp_path):
    write_text(tmp_path / "file", json.dumps(['"' + "[" * 500]))
    assert read_json(tmp_path / "file") == ['"' + "[" * 500]


@posix
def test_a_pipe_is_refused_rather_than_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(DataError, match="not a regular file"):
        read_text(tmp_path / "pipe")
