import random

import numpy as np
import pandas as pd
import pytest

from nbkit import DataError
from nbkit.formats.tables import read_table

CLEAN = "source,tokens,share\nweb,1.4T,25%\ncode,300B,0.5\nmath,1e9,1e-3\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "clean": CLEAN.encode(),
    "BOM and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16 and tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "semicolons and decimal commas": SEMICOLONS.encode(),
    "quoted decimal commas": CLEAN.replace("1.4T", '"1,4T"').replace("0.5", '"0,5"').encode(),
    "a separator hint": f"sep=;\n{SEMICOLONS}".encode(),
    "titles": f"Our corpus,,\nExported on 3 May, by a script\n\n{CLEAN}".encode(),
    "notes as wide as the table": f"Author:,a script,May\n{CLEAN}".encode(),
    "typed, with a title": f"Sizes\n{CLEAN.replace(',', ', ')}".encode(),
    "empty rows": CLEAN.replace("\n", "\n,,\n\n").encode(),
    "empty columns": "".join(f",{line},\n" for line in CLEAN.split()).encode(),
    "stray spaces": CLEAN.replace(",", " , ").encode(),
    "comments": CLEAN.replace("code", "# counted again, in May, twice\ncode").encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it(tmp_path, form):
    (tmp_path / "t.csv").write_bytes(SAVED[form])
    table = read_table(tmp_path / "t.csv")
    assert list(table.cells) == ["source", "tokens", "share"]
    assert table.texts("source") == ["web", "code", "math"]
    assert table.numbers(["tokens"])["tokens"].tolist() == [1.4e12, 3e11, 1e9]
    assert table.numbers(["share"])["share"].tolist() == [0.25, 0.5, 0.001]


@pytest.mark.parametrize(("other", "value"), [("0,5", 1.4), ("0.5", 1400), ("2,000,000", 1400)])
def test_another_cell_settles_what_a_comma_means(tmp_path, other, value):
    (tmp_path / "t.csv").write_text(f"name;n\na;1,400\nb;{other}\n")
    assert read_table(tmp_path / "t.csv").numbers(["n"])["n"][0] == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name;n\na;1,400\nb;7\n", "row 2, column 'n'.*thousands or decimals"),
        ("name,n\na,1\nb,2\nc,3,5\n", "row 4: 3 cell"),
        ("name,n\na,1\nb\n", "row 3: 1 cell"),
        ("name,n\na,1\nb,lots\n", "row 3, column 'n': 'lots'"),
        ("name,n\na,#REF!\nb,2\nc,3\n", "row 2, column 'n': '#REF!'"),
        ("a,\nb,2B\nc,3B\n", "row 2: there is no header"),
        ("name,n\n", "no rows of data"),
        ("name,n,N\na,1,2\n", "more than one column is named 'n'"),
        ("just some words\n", "no table here"),
        ("", "no table here"),
    ],
)
def test_a_fault_is_named(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        read_table(tmp_path / "t.csv").numbers(["n"])["n"]


def test_a_frame_brings_its_index_and_its_gaps():
    table = read_table(pd.DataFrame({" n ": ["25%", None, 2]}, index=["a", "b", "c"]))
    assert list(table.cells) == ["Unnamed: 0", "n"]
    assert table.texts("Unnamed: 0") == ["a", "b", "c"]
    np.testing.assert_array_equal(table.numbers(["n"])["n"], [0.25, np.nan, 2])


def test_a_damaged_file_gives_a_table_or_a_data_error(tmp_path):
    rng, outcomes = random.Random(0), set()
    for _ in range(300):
        raw = bytearray(rng.choice(list(SAVED.values())))
        for _ in range(rng.randint(1, 6)):
            at = rng.randrange(len(raw))
            raw[at : at + rng.randint(0, 9)] = rng.choice([b'"', b",", b";", b"\n", b"\0", b"\xff", b""])
        (tmp_path / "t.csv").write_bytes(raw)
        try:
            table = read_table(tmp_path / "t.csv")
            outcomes.add(len(table.numbers(list(table.cells)[-1:])) == len(table.places))
        except DataError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_dates_and_versions_are_text_and_say_nothing_of_the_decimal_mark(tmp_path):
    (tmp_path / "t.csv").write_text("day,torch,loss\n01.05.2025,2.4.1,3.125\n02.05.2025,2.4.1,3.250\n")
    table = read_table(tmp_path / "t.csv")
    assert list(table.numeric) == ["loss"]
    assert table.numbers(["loss"])["loss"].tolist() == [3.125, 3.25]


def test_columns_of_text_may_differ_only_in_case(tmp_path):
    (tmp_path / "t.csv").write_text("Name,name,n\na,b,1\n")
    assert list(read_table(tmp_path / "t.csv").cells) == ["Name", "name", "n"]
