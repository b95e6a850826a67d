import errno
import glob
import os
import subprocess
import sys
from pathlib import Path

import pytest

from nbkit import DataError, DataWarning
from nbkit.core import files
from nbkit.core.files import (
    content_digest,
    find_files,
    matching,
    replace_folder,
    replacing,
    walk,
    without_held_out,
    write_text,
)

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


@posix
def test_a_walk_is_sorted_and_passes_over_hidden_names_and_linked_folders(tmp_path):
    for name in ("b", "a/z", "a.txt", ".draft", ".git/x"):
        write_text(tmp_path / name, "")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert [path.relative_to(tmp_path).as_posix() for path in walk(tmp_path)] == ["a/z", "a.txt", "b"]


@pytest.mark.parametrize("pattern", ["", "*/a", "**/a"])
def test_a_folder_that_cannot_be_listed_is_an_error(tmp_path, monkeypatch, pattern):
    for name in ("open/a", "locked/a"):
        write_text(tmp_path / name, "")
    listdir = os.listdir

    def refuse(path):  # root may list any folder
        if path.name == "locked":
            raise PermissionError(errno.EACCES, "Permission denied")
        return listdir(path)

    monkeypatch.setattr("os.listdir", refuse)
    with pytest.raises(DataError, match="locked: cannot be listed"):
        find_files(tmp_path / pattern.replace("/a", "/a*"))


@posix
@pytest.mark.parametrize("pattern", ["", "**", "**/*", "**/*.py"])
def test_a_glob_and_a_folder_give_the_same_files(tmp_path, pattern):
    own = ["B.py", "a.py", "lib/c.py"]
    for name in [*own, "env/site-packages/d.py", "node_modules/e.py", ".git/f.py", "lib/__pycache__/g.py"]:
        write_text(tmp_path / name, "")
    assert find_files(tmp_path / pattern) == [tmp_path / name for name in own]
    assert find_files(tmp_path / "*/site-packages/*.py") == [tmp_path / "env/site-packages/d.py"]


@pytest.mark.parametrize("pattern", ["*", "*/*.txt", "**/*.txt", "a*/**/[xy].*", "?/x.txt", "a/b", "none/*"])
def test_a_glob_matches_what_the_standard_library_does(tmp_path, pattern):
    for name in ("a/x.txt", "a/b/y.txt", "a.b/y.bin", "a-c/x.txt", "x.txt", "a/.z.txt"):
        write_text(tmp_path / name, "")
    wanted = sorted(Path(name).as_posix() for name in glob.glob(pattern, root_dir=tmp_path, recursive=True))
    assert matching(tmp_path / pattern) == [tmp_path / name for name in wanted]


@pytest.mark.parametrize(
    ("training", "held_out"),
    [
        (["trainset.bin", "dataset.bin"], ["testset.bin", "held_out.bin", "hold-out/0.bin"]),
        (["train.jsonl"], ["test.jsonl"]),
        (["web_train_000001.bin", "web_train_000002.bin"], ["web_val_000000.bin"]),
        (["en/train-0.parquet", "de/train-0.parquet"], ["en/Validation-0.parquet"]),
        (["dev/a.json", "dev/b.json"], ["dev/evaluation/c.json"]),
        (["dev_train.bin"], ["dev_val.bin"]),
    ],
)
def test_held_out_files_are_left_out_and_named(training, held_out):
    with pytest.warns(DataWarning, match=held_out[0]):
        assert without_held_out(training + held_out) == training


@pytest.mark.parametrize(
    "names",
    [["test.jsonl"], ["val.bin", "test.bin"], ["latest.bin", "medieval.bin"], ["test/0.bin", "test/1.bin"]],
)
def test_files_of_one_split_are_all_kept(names):
    assert without_held_out(names) == names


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
