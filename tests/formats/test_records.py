import csv
import datetime
import decimal
import gzip
import io
import itertools
import json
import os
import random
import subprocess
import sys
import warnings

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from nbkit import DataError, DataWarning, RLJSONLDataset
from nbkit.core.files import MAX_NESTING, MAX_RECORD_BYTES
from nbkit.formats.records import BadRow, Records
from nbkit.formats.tokenizer import Tokenizer
from tests.prompts.helpers import CHAT, TOKENIZER, read_jsonl

ROWS = [{"text": f'naïve 日本 🙂 a\u2028b\u2029c\x85d "[{{{n}\r\n', "n": n} for n in range(40)]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
CLEAN = ("\n".join(LINES) + "\n").encode()


def parquet(rows, **options):
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), buffer, **options)
    return buffer.getvalue()


FORMS = {
    "clean": CLEAN,
    "bom": b"\xef\xbb\xbf" + CLEAN,
    "boms from cat": b"".join(b"\xef\xbb\xbf" + line.encode() + b"\n" for line in LINES),
    "utf-16": CLEAN.decode().encode("utf-16"),
    "utf-16 big-endian with crlf": ("\ufeff" + "\r\n".join(LINES)).encode("utf-16-be"),
    "crlf": "\r\n".join([*LINES, ""]).encode(),
    "cr": "\r".join(LINES).encode(),
    "blank lines": ("\n \n" + "\n\r\n\t\n  ".join(LINES) + "\n\n").encode(),
    "no last newline": CLEAN[:-1],
    "gzip": gzip.compress(CLEAN),
    "two gzip members": gzip.compress(CLEAN[:99]) + gzip.compress(CLEAN[99:]),
    "zstd": zstandard.compress(CLEAN),
    "two zstd frames": zstandard.compress(CLEAN[:99]) + zstandard.compress(CLEAN[99:]),
    "array": json.dumps(ROWS, ensure_ascii=False).encode(),
    "indented array in gzip": gzip.compress(json.dumps(ROWS, indent=2).encode("utf-8-sig")),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "parquet": parquet(ROWS, row_group_size=7),
}


def records(tmp_path, data, **options):
    (path := tmp_path / "rows.jsonl").write_bytes(data)
    dataset = RLJSONLDataset(path, TOKENIZER, 512, **options)
    return [dataset.record(n) for n in range(len(dataset))]


@pytest.mark.parametrize("block", [1 << 20, 257])
@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, monkeypatch, form, block):
    monkeypatch.setattr("nbkit.formats.records.BLOCK_SIZE", block)
    assert records(tmp_path, FORMS[form]) == ROWS


def test_values_come_back_as_written(tmp_path):
    extras = [
        {"answer": 1},
        {"answer": "2"},
        {"day": "2024-01-02"},
        {"big": 9007199254740993, "vast": 10**30},
    ]
    rows = [{"text": "q", **extra} for extra in extras]
    assert repr(records(tmp_path, "\n".join(map(json.dumps, rows)).encode())) == repr(rows)


def test_parquet_keeps_the_types_that_json_lacks(tmp_path):
    extra = {"day": datetime.date(2024, 1, 2), "at": datetime.datetime(2024, 1, 2, 3), "raw": b"\xff\n"}
    extra |= {"price": decimal.Decimal("1.10"), "wait": datetime.timedelta(1, 2, 3), "big": 2**62 + 1}
    rows = [{"prompt": "q", "extra_info": extra}]
    assert records(tmp_path, parquet(rows)) == rows


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "half', "not valid JSON"),
        (b'{"text": "a"} {"text": "b"}', "Extra data"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"text": "a\\ud83d"}', "lone surrogate"),
        (b'{"messages": [{"role": "user", "content": "a\\ud83d"}]}', "lone surrogate"),
        (b'{"text": null}', "is null"),
        (b'{"text": " "}', "is empty"),
        (b'{"text": 5}', "not text"),
        (b'{"title": "a", "id": 1}', "its fields are 'title', 'id'"),
        (b'{"text": "a", "text": "b"}', "more than once"),
        (b'["a"]', "not a JSON object"),
        (b'{"text": "a", "n": ' + b"1" * 5000 + b"}", "not valid JSON"),
        (b'{"text": "a", "n": ' + b"[" * MAX_NESTING + b"]" * MAX_NESTING + b"}", "nested deeper"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_an_error_or_a_counted_skip(tmp_path, line, cause):
    data = b'{"text": "one"}\n\n%b\n{"text": "two"}\n%b' % (line, line)
    with pytest.raises(DataError, match=f"rows.jsonl, line 3: .*{cause}"):
        records(tmp_path, data)
    with pytest.warns(DataWarning, match="Skipped 2 of 4 rows.*line 3") as caught:
        assert records(tmp_path, data, on_bad_line="skip") == [{"text": "one"}, {"text": "two"}]
    assert len(caught) == 1


@pytest.mark.parametrize("form", ["gzip", "zstd", "array", "parquet", "utf-16"])
def test_a_file_cut_short_is_an_error_even_when_skipping(tmp_path, form):
    with pytest.raises(DataError, match=r"rows\.jsonl.* again"):
        records(tmp_path, FORMS[form][:-1], on_bad_line="skip")


@pytest.mark.parametrize("data", [b"", b"\n\n", b"[]", pytest.param(gzip.compress(b""), id="gzip")])
def test_a_file_with_no_rows_is_an_error(tmp_path, data):
    with pytest.raises(DataError, match="has no rows"):
        records(tmp_path, data)


def test_a_broken_array_names_the_line(tmp_path):
    with pytest.raises(DataError, match="line 4: not valid JSON"):
        records(tmp_path, b'\n[\n {"text": "a"},\n {"text": b}\n]')


def test_a_missing_extra_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(ImportError, match="'parquet' extra"):
        records(tmp_path, FORMS["parquet"])


CAPPED = """
import resource, sys
import pyarrow.parquet
from nbkit import DataError
from nbkit.formats.records import Records
held = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (held + (600 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for path in sys.argv[1:]:
    try:
        print(len(list(Records(path).read())))
    except DataError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_past_a_limit_the_refusal_comes_under_a_cap_on_memory_and_time(tmp_path):
    def bomb(compress, start, filler):  # 2 GiB once unpacked
        return compress(start) + compress(filler * (1 << 20)) * 2048

    files = {
        "line.gz": bomb(gzip.compress, b'{"text": "', b"a"),
        "line.zst": bomb(zstandard.compress, b'{"text": "', b"a"),
        "item.zst": bomb(zstandard.compress, b'[{"text": "', b"a"),
        "deep-line": b'{"text": ' + b"[" * 1_000_000,
        "deep-item": b'[{"text": ' + b"[" * 1_000_000,
        "among-small.parquet": parquet(
            [{"text": "a"}] * 99 + [{"text": "a" * (2 * MAX_RECORD_BYTES)}], compression="zstd"
        ),
        "row.parquet": parquet([{"text": "a" * (MAX_RECORD_BYTES + 1)}], compression="zstd"),
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, *files], cwd=tmp_path, capture_output=True, text=True
    )
    assert ["the limit of" in line for line in done.stdout.splitlines()] == [True] * len(files), done
    assert "among-small.parquet, row group 1" in done.stdout  # from its metadata, with nothing unpacked


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at = rng.randrange(len(data) + 1)
        pieces = [b"", rng.randbytes(1), b"null", b"\\ud83d", b"\n", b'"', b"[]", b"{}", b"0", b"[", b"\0"]
        data[at : at + rng.choice([0, 1, 1, 1, 4, 30, len(data)])] = rng.choice(pieces)
    return bytes(data)


def scramble(value, rng):
    """Valid JSON of the wrong shape."""
    if rng.random() < 0.04:
        return rng.choice(
            [None, 0, True, "", "x", [], {}, [[]], [None], ["x"], [{}], {"text": 1}, [{"text": "x"}]]
        )
    if isinstance(value, dict):
        return {key: scramble(item, rng) for key, item in value.items() if rng.random() > 0.02}
    return [scramble(item, rng) for item in value] if isinstance(value, list) else value


def test_fuzzed_files_give_rows_or_a_data_error(tmp_path):
    """NBKIT_FUZZ=100000 makes it a long run."""
    rng, tokenizer, chats = random.Random(0), Tokenizer(TOKENIZER), read_jsonl(CHAT)[22:26]
    seeds, outcomes = [*FORMS.values(), parquet(chats), json.dumps(chats).encode()], set()
    for _ in range(int(os.environ.get("NBKIT_FUZZ", 250))):
        data = (
            mutate(rng.choice(seeds), rng)
            if rng.random() < 0.7
            else json.dumps(scramble(chats, rng)).encode()
        )
        (path := tmp_path / "fuzzed").write_bytes(data)
        options = {
            "on_bad_line": rng.choice(["error", "skip"]),
            "overlong": rng.choice(["truncate"] * 4 + ["drop"]),
        }
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DataWarning)
            try:
                with RLJSONLDataset(path, tokenizer, 80, **options) as dataset:
                    outcomes.add(dataset[-1]["input_ids"].shape == (80,))
            except DataError:
                outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_rows_count_from_zero_and_lines_as_an_editor_counts(tmp_path):
    def positive(record):
        if record["a"] < 0:
            raise BadRow("negative.")
        return record["a"]

    (path := tmp_path / "rows").write_bytes(b'\r\n{"a": 1}\r\n\r\n{"a": -1}\n{\n {"a": 2}')
    rows = Records(path, "skip")
    assert list(rows.read(positive)) == [(0, 2, 1), (3, 6, 2)]
    assert (rows.count, rows.skipped, rows.first_skipped) == (4, 2, f"{path}, line 4: negative.")


@pytest.mark.parametrize("seed", range(20))
def test_spans_share_out_every_row_once_wherever_they_are_cut(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("nbkit.formats.records.BLOCK_SIZE", 257)
    rng = random.Random(seed)
    data = FORMS[rng.choice(["clean", "bom", "crlf", "blank lines", "no last newline"])]
    (path := tmp_path / "rows.jsonl").write_bytes(data)
    cuts = [0, *sorted([data.index(b"\n") + 1, *rng.choices(range(len(data)), k=30)]), len(data)]
    spans = [Records(path, span=span) for span in itertools.pairwise(cuts)]
    found = [(each.place(row.number), row.value) for each in spans for row in each.read()]
    lines = [number for number, line in enumerate(data.split(b"\n"), 1) if line.strip()]
    assert found == [(f"{path}, line {line}", row) for line, row in zip(lines, ROWS, strict=True)]
    assert sum(each.count for each in spans) == len(ROWS)


@pytest.mark.parametrize("ending", ["\n", ",\n"])
def test_a_row_may_be_a_bare_list_of_messages(tmp_path, ending):
    chats = [[{"role": "user", "content": f"Double {n}."}] for n in range(3)]
    text = ending.join(map(json.dumps, chats))
    assert records(tmp_path, (text if ending == "\n" else f"[{text}]").encode()) == [
        {"messages": chat} for chat in chats
    ]


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(
    "title", ["", "Our prompts\n\n", "Made on 3 May, by a script\n", "By:{0}a script{0}\n"]
)
def test_csv_cells_of_prose_come_back_as_written(tmp_path, delimiter, title):
    rows = [
        {"id": str(n), "text": f"He said, \"a; b\", {n} | so\tit\nis, 'yes', 1,5", "note": ""}
        for n in range(9)
    ]
    with open(tmp_path / "rows.csv", "w", newline="") as file:
        file.write(title.format(delimiter))
        csv.writer(file, delimiter=delimiter).writerows([rows[0], *map(dict.values, rows)])
    assert [row.value for row in Records(tmp_path / "rows.csv").read()] == rows
