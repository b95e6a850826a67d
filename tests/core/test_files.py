import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from nbkit import DataError, DataWarning
from nbkit.core import files
from nbkit.core.files import content_digest, matching, replace_folder, replacing, walk, write_text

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
    program = (
        f"import os, resource, nbkit.core.files\nwith nbkit.core.files.writing('file') as file: {mishap}"
    )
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


def test_a_tilde_is_the_home_folder_for_reading_as_for_writing(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    write_text("~/file", "text")
    with files.reading("~/file") as file:
        assert file.read() == b"text"


def test_brackets_in_a_folders_name_are_not_a_pattern(tmp_path):
    write_text(tmp_path / "run [2]/é.bin", "")
    assert matching(tmp_path / "run [2]/*.bin") == [tmp_path / "run [2]/é.bin"]


def test_a_digest_follows_content_and_not_names(tmp_path):
    for name, text in {"a": "x" * 99, "b": "x" * 99, "c": "x" * 50 + "y" + "x" * 48}.items():
        write_text(tmp_path / name, text)
    a, b, c = (content_digest([tmp_path / name]) for name in "abc")
    assert a == b != c


def test_a_walk_is_sorted_and_passes_over_hidden_names_and_linked_folders(tmp_path):
    for name in ("b", "a/z", "a.txt", ".draft", ".git/x"):
        write_text(tmp_path / name, "")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert [path.relative_to(tmp_path).as_posix() for path in walk(tmp_path)] == ["a/z", "a.txt", "b"]


def test_a_folder_that_cannot_be_listed_is_named_by_a_walk_and_by_a_glob(tmp_path, monkeypatch):
    for name in ("open/a", "locked/b"):
        write_text(tmp_path / name, "")
    monkeypatch.setattr("os.access", lambda path, _: path.name != "locked")  # root may list any folder
    with pytest.warns(DataWarning, match="locked cannot be listed"):
        assert list(walk(tmp_path)) == [tmp_path / "open/a"]
    for pattern in ("*/a", "**/a"):
        with pytest.warns(DataWarning, match="locked cannot be listed"):
            assert matching(tmp_path / pattern) == [tmp_path / "open/a"]


@pytest.mark.parametrize("address", ["s3://bucket/a", "hf://datasets/a/*.bin", Path("gs://bucket/a")])
def test_object_storage_is_refused(address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for use in (matching, lambda path: content_digest([path]), lambda path: write_text(path, "")):
        with pytest.raises(DataError, match="object storage"):
            use(address)
    assert not os.listdir()


def test_a_full_disk_names_the_path_and_not_its_draft(tmp_path):
    with pytest.raises(OSError) as caught, replacing(tmp_path / "out") as draft, files.writing(draft / "a"):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, str(tmp_path / "out"))


def test_an_empty_path_is_not_the_current_folder():
    assert matching("") == []
