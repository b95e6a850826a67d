import csv
import gzip
import io
import json
import os
import pickle
import shutil
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torch.utils.data import DataLoader

from nbkit import DataError, DataWarning, MixtureLoader, PromptLoader, RLJSONLDataset
from nbkit.analysis.prompts import check_prompts
from tests.prompts.helpers import TOKENIZER, jsonl, numbered

ROWS = [{"id": f"{n:03}", "prompt": f'Is "é, 日本"; {n}\n\tso?', "answer": "NA"} for n in range(12)]


def as_csv(rows=ROWS, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_arrow(table, new=pa.ipc.new_stream):
    sink = io.BytesIO()
    with new(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=5)
    return sink.getvalue()


FILES = {
    "commas.csv": as_csv().encode(),
    "excel.CSV": (as_csv(delimiter=";") + ";;\r\n\r\n").encode("utf-8-sig"),
    "hint.csv": ("sep=;\n" + as_csv(delimiter=";")).encode(),
    "wide.tsv": as_csv(delimiter="\t").encode("utf-16"),
    "packed.csv.gz": gzip.compress(as_csv().encode()),
    "jsonl.csv": "\n".join(map(json.dumps, ROWS)).encode(),
    "stream.arrow": as_arrow(pa.Table.from_pylist(ROWS)),
    "file.arrow": as_arrow(pa.Table.from_pylist(ROWS), pa.ipc.new_file),
}


def put(path, data):
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def records(paths, **options):
    dataset = RLJSONLDataset(paths, TOKENIZER, 64, **options)
    return [dataset.record(n) for n in range(len(dataset))]


def stream(batches):
    return [(batch["input_ids"].tolist(), batch["records"]) for batch in batches]


@pytest.mark.parametrize("name", [*FILES, "list"])
def test_every_source_gives_the_stream_of_jsonl_and_resumes(tmp_path, name):
    def loader(paths):
        return PromptLoader(pickle.loads(pickle.dumps(RLJSONLDataset(paths, TOKENIZER, 64))), 4, prefetch=0)

    source = put(tmp_path / name, FILES[name]) if name in FILES else ROWS
    expected = stream(loader(jsonl(tmp_path / "plain.jsonl", ROWS)))
    first, second = loader(source), loader(source)
    head = stream([next(iter(first))])
    second.load_state_dict(first.state_dict())
    assert head + stream(second) == expected
    assert (
        check_prompts(source)[0].text
        == "12 usable prompts in 12 rows. Fields that are not read: 'id', 'answer'."
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('prompt\nHi, you\nSo, what\n"a\nb"', [{"prompt": text} for text in ("Hi, you", "So, what", "a\nb")]),
        (",prompt\n0,Hi\n", [{"column 1": "0", "prompt": "Hi"}]),
        ('id, prompt\n1, "a, b"\n', [{"id": "1", "prompt": "a, b"}]),
        ("id;prompt;;\n1;a, b, c;;\n", [{"id": "1", "prompt": "a, b, c"}]),
        (f"prompt,notes\nHi,{'x' * 2_000_000}\n", [{"prompt": "Hi", "notes": "x" * 2_000_000}]),
    ],
    ids=["one column", "pandas", "typed", "empty columns", "long cell"],
)
def test_csv_layouts(tmp_path, text, expected):
    assert records(put(tmp_path / "a.csv", text)) == expected


def test_a_title_above_the_header_is_no_row(tmp_path):
    assert records(put(tmp_path / "a.csv", "Our prompts,,\n\n" + as_csv())) == ROWS


@pytest.mark.parametrize(
    ("row", "cause"),
    [(b"2,a,b", "3 cells"), (b"2", "1 cell,"), (b"id,prompt", "repeats the header"), (b"2,\xe9", "UTF-8")],
)
def test_a_bad_csv_row_is_an_error_or_a_counted_skip(tmp_path, row, cause):
    path = put(tmp_path / "a.csv", b'id,prompt\n1,"a\nb"\n\n%b\n3,c\n' % row)
    with pytest.raises(DataError, match=f"a.csv, row 4: .*{cause}"):
        records(path)
    with pytest.warns(DataWarning, match="Skipped 1 of 3"):
        assert [record["id"] for record in records(path, on_bad_line="skip")] == ["1", "3"]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.csv", 'id,prompt\n1,"open\n2,b\n', "row 2: not valid CSV"),
        ("a.csv", "prompt,prompt\na,b\n", "more than one column"),
        ("a.csv", "id,prompt\n", "has no rows"),
        ("a.arrow", FILES["stream.arrow"][:-30], "not readable as Arrow"),
        ("a.parquet", f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\n", "Git LFS"),
    ],
    ids=range(5),
)
def test_a_broken_file_is_refused_for_its_real_cause(tmp_path, name, data, cause):
    with pytest.raises(DataError, match=cause):
        records(put(tmp_path / name, data), on_bad_line="skip")


def test_json_typed_columns_give_their_values(tmp_path):
    values = [{"a": None}, "text", 3]
    column = pa.array(map(json.dumps, values), pa.json_())
    nested = pa.ListArray.from_arrays([0, 1, 2, 3], pa.StructArray.from_arrays([column], ["v"]))
    table = pa.table({"prompt": ["1", "2", "3"], "truth": column, "all": nested})
    pq.write_table(table, tmp_path / "a.parquet")
    expected = [{"prompt": str(n), "truth": v, "all": [{"v": v}]} for n, v in enumerate(values, 1)]
    assert records(tmp_path / "a.parquet") == records(put(tmp_path / "a.arrow", as_arrow(table))) == expected


def test_a_csv_beside_jsonl_is_neither_lost_nor_read_by_a_guess(tmp_path):
    put(tmp_path / "a.csv", as_csv())
    assert records(tmp_path) == ROWS
    plain = numbered(tmp_path / "b.jsonl", 2)
    with pytest.raises(DataError, match=r"several formats, such as a\.csv, b\.jsonl"):
        records(tmp_path)
    assert records(tmp_path / "*.jsonl") == records(plain)
    assert len(records([tmp_path / "a.csv", plain])) == 14


def test_held_out_files_are_left_out_unless_they_were_listed(tmp_path):
    files = [numbered(tmp_path / f"{split}.jsonl", 2, split) for split in ("test", "train")]
    for paths in (tmp_path, tmp_path / "*.jsonl"):
        with pytest.warns(DataWarning, match=r"Left out.*test\.jsonl"):
            dataset = RLJSONLDataset(paths, TOKENIZER, 9)
        assert dataset.paths == files[1:]
    with warnings.catch_warnings(action="error"):
        leaking = PromptLoader(RLJSONLDataset(files, TOKENIZER, 9), 2)
    with pytest.raises(DataError, match=r"drew on .*test\.jsonl.*paths= as a sorted list"):
        PromptLoader(dataset, 2).load_state_dict(leaking.state_dict())


def test_a_list_keeps_its_rows_in_workers_and_after_an_edit():
    rows = [{"prompt": f"row {n}", "n": np.int64(n), "raw": b"\xff"} for n in range(8)]
    dataset = RLJSONLDataset(rows, TOKENIZER, 9)
    loader = PromptLoader(dataset, 2, shuffle=False)
    batches = DataLoader(loader, batch_size=None, num_workers=2)
    assert [record for batch in batches for record in batch["records"]] == rows
    rows[0]["prompt"] = "edited"
    assert dataset.record(0)["prompt"] == "row 0"
    with pytest.raises(DataError, match="the data"):
        edited = PromptLoader(RLJSONLDataset(rows, TOKENIZER, 9), 2, shuffle=False)
        edited.load_state_dict(PromptLoader(dataset, 2, shuffle=False).state_dict())


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "a", "s": {1}}, "holds a set"),
        ("a", "not a JSON object"),
        ({"text": "\ud83d"}, "surrogate"),
    ],
)
def test_a_bad_record_of_a_list_is_named(row, cause):
    with pytest.raises(DataError, match=f"<list>, record 2: .*{cause}"):
        records([{"prompt": "a"}, row])


def test_a_file_has_not_changed_where_stat_and_fstat_differ_in_ctime(tmp_path, monkeypatch):
    """As on Windows, where one gives the time of creation and the other the time of change."""
    fstat = os.fstat

    def shifted(descriptor):
        fields, extras = fstat(descriptor).__reduce__()[1]
        return os.stat_result(fields, extras | {"st_ctime_ns": 1, "st_ctime": 1e-9})

    path = jsonl(tmp_path / "a.jsonl", ROWS)
    monkeypatch.setattr(os, "fstat", shifted)
    dataset = RLJSONLDataset(path, TOKENIZER, 64)
    monkeypatch.setattr("nbkit.formats.records.Records.blocks", None)  # indexing again would fail
    assert [dataset.record(n) for n in range(12)] == records(path) == ROWS


@pytest.mark.slow
def test_a_dataset_and_its_saved_folder_read_as_the_library_reads_them(tmp_path):
    import datasets

    from nbkit.widgets import PromptExplorer

    whole = datasets.Dataset.from_list(ROWS)
    view = whole.shuffle(seed=1).select(range(9)).filter(lambda row: row["id"] != "003")
    assert records(view) == records(view.with_format("pandas")) == list(view)
    explorer = PromptExplorer(view, TOKENIZER)
    assert sorted(explorer.matches["text"]) == sorted(view["prompt"])
    explorer.close()

    splits = datasets.DatasetDict(train=view, test=whole)
    with pytest.raises(ValueError, match=r"DatasetDict.* one split"):
        records(splits)
    splits.save_to_disk(tmp_path, num_shards={"train": 2, "test": 1})
    datasets.load_from_disk(tmp_path / "train").shuffle(seed=0).map(lambda row: {"extra": 1})
    assert list(tmp_path.glob("train/cache-*.arrow"))
    assert records(tmp_path / "train") == list(view)
    with pytest.warns(DataWarning, match="Left out"):
        assert records(tmp_path) == list(view)
    shutil.rmtree(tmp_path / "test")
    next(tmp_path.glob("train/data-00001*")).unlink()
    with pytest.raises(DataError, match="missing: data-00001"):
        records(tmp_path)


def test_a_dataset_or_a_loader_in_place_of_its_files_is_named():
    dataset = RLJSONLDataset(ROWS, TOKENIZER, 64)
    with (
        MixtureLoader("train", "stable", 8, 2) as endless,
        pytest.raises(ValueError, match="this MixtureLoader"),
    ):
        RLJSONLDataset(endless, TOKENIZER, 64)
    with pytest.raises(ValueError, match="cannot be this RLJSONLDataset"):
        check_prompts(dataset)
    with pytest.raises(ValueError, match="cannot be this PromptLoader"):
        RLJSONLDataset(PromptLoader(dataset, 2), TOKENIZER, 64)
