import gzip
import json
import os

import pytest

from nbkit import DataError
from nbkit.core.files import write_text
from nbkit.formats.text import read_json, read_text, read_yaml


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


def test_yaml_that_tabs_put_out_of_line_says_so(tmp_path):
    write_text(tmp_path / "file", "phases:\n\t- name: a\n\t\ttokens: 5\n")
    with pytest.raises(DataError, match=r"not valid YAML.*Indent with spaces") as caught:
        read_yaml(tmp_path / "file", 1 << 20)
    assert caught.value.place == f"{tmp_path / 'file'}, line 3"


def test_brackets_inside_strings_are_not_nesting(tmp_path):
    write_text(tmp_path / "file", json.dumps(['"' + "[" * 500]))
    assert read_json(tmp_path / "file") == ['"' + "[" * 500]


@pytest.mark.skipif(os.name != "posix", reason="needs a pipe")
def test_a_pipe_is_refused_rather_than_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(DataError, match="not a regular file"):
        read_text(tmp_path / "pipe")


def test_a_small_file_that_unpacks_past_the_limit_is_refused(tmp_path):
    (tmp_path / "file").write_bytes(gzip.compress(b" " * (3 << 20)))
    with pytest.raises(DataError, match="larger than the limit of 1 MiB"):
        read_text(tmp_path / "file", 1 << 20)


def test_an_error_has_its_place_as_data(tmp_path):
    (tmp_path / "a: b").write_bytes(b"one\ncaf\xe9")
    with pytest.raises(DataError) as caught:
        read_text(tmp_path / "a: b")
    assert caught.value.place == f"{tmp_path / 'a: b'}, line 2"
    assert str(caught.value) == f"{caught.value.place}: {caught.value.problem}"
