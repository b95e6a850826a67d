"""select, origin and the truncated flag."""

import csv
import gzip
import json
import pickle
import random
from collections import Counter
from pathlib import Path

import pytest
import torch

from nbkit import DataError, PromptLoader, RLJSONLDataset
from tests.prompts.helpers import CHAT, PLAIN, TOKENIZER, numbered, read_jsonl, reference, text_of

pytestmark = pytest.mark.filterwarnings("ignore::nbkit.DataWarning")

ROWS = [{"text": f"row {n}" + " river" * 20 * (n % 5 == 0) if n % 7 else "", "n": str(n)} for n in range(60)]


def stored_as(kind, folder):
    path = folder / f"a.{kind}"
    lines = "".join("\n" * (n % 3) + json.dumps(row) + "\n" for n, row in enumerate(ROWS))
    if kind == "list":
        return ROWS, Path("<list>")
    if kind == "Dataset":
        return pytest.importorskip("datasets").Dataset.from_list(ROWS), Path("<Dataset>")
    if kind.startswith("jsonl"):
        path.write_bytes(gzip.compress(lines.encode()) if kind.endswith("gz") else lines.encode())
    elif kind == "json":
        path.write_text(json.dumps(ROWS, indent=2))
    elif kind == "csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([["A title"], [], ["text", "n"], *(row.values() for row in ROWS)])
    else:
        import pyarrow.parquet

        table = pyarrow.Table.from_pylist(ROWS)
        open_writer = pyarrow.parquet.ParquetWriter if kind == "parquet" else pyarrow.ipc.new_file
        with open_writer(path, table.schema) as writer:
            writer.write_table(table)
    return path, path


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz", "json", "csv", "parquet", "arrow", "list", "Dataset"])
def test_origin_is_the_row_in_its_file_whatever_was_left_out(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("nbkit.formats.records.BLOCK_SIZE", 400)
    source, name = stored_as(kind, tmp_path)
    dataset = RLJSONLDataset(source, TOKENIZER, 9, overlong="drop", on_bad_line="skip")
    kept = [n for n in range(60) if n % 5 and n % 7]
    assert [dataset.origin(i) for i in range(len(dataset))] == [(name, n) for n in kept]
    assert dataset.select([5, -1]).origin(1) == dataset.origin(-1) == (name, 59)


@pytest.mark.parametrize("seed", range(4))
def test_a_selection_of_a_selection_equals_that_of_a_list(tmp_path, seed):
    rng = random.Random(seed)
    files = [numbered(tmp_path / f"{word}.jsonl", 25, word) for word in ("fig", "row")]
    dataset = whole = RLJSONLDataset(files, TOKENIZER, 9, chunk_size=7)
    plain = [(file, row) for file in files for row in read_jsonl(file)]
    whole[0]  # a chunk at hand must not pass to the selection
    picks, mask = rng.choices(range(50), k=60), [rng.random() < 0.8 for _ in range(60)]
    dataset = dataset.select(torch.tensor(picks)).select(mask).select(lambda record: record["n"] % 3)
    plain = [plain[pick] for pick, kept in zip(picks, mask, strict=True) if kept and plain[pick][1]["n"] % 3]
    dataset = pickle.loads(pickle.dumps(dataset))
    assert [text_of(item) for item in dataset] == [row["text"] for _, row in plain]
    assert [dataset.origin(i) for i in range(len(dataset))] == [(file, row["n"]) for file, row in plain]
    [batch] = PromptLoader(dataset, 60)
    assert batch["records"] == [plain[i][1] for i in batch["index"]]
    assert (len(whole), whole.counts["read"], dataset.counts["read"]) == (50, 7, len(plain))


def test_the_files_of_a_selection_can_be_weighted():
    dataset = RLJSONLDataset([PLAIN, CHAT], TOKENIZER, 512).select(range(999, 0, -10))
    [batch] = PromptLoader(dataset, 100, weights={"chat.jsonl": 4, "plain.jsonl": 1})
    assert Counter(dataset.origin(i)[0] for i in batch["index"]) == {CHAT: 80, PLAIN: 20}


def test_a_state_is_refused_by_another_selection_of_the_same_size(tmp_path):
    dataset = RLJSONLDataset(numbered(tmp_path / "a.jsonl", 9), TOKENIZER, 9)
    state = PromptLoader(dataset.select([1, 2, 3]), 2).state_dict()
    PromptLoader(dataset.select(lambda record: 0 < record["n"] < 4), 2).load_state_dict(state)
    with pytest.raises(DataError, match="the selection was"):
        PromptLoader(dataset.select([1, 3, 2]), 2).load_state_dict(state)


@pytest.mark.parametrize(
    ("indices", "error", "cause"),
    [
        ([], ValueError, "none of the 9"),
        (lambda record: None, ValueError, "none of the 9"),
        ([9], IndexError, "no prompt 9"),
        ("text", ValueError, "whole numbers"),
        ([True, False], ValueError, "a bool for each"),
    ],
)
def test_a_wrong_selection_is_an_error(tmp_path, indices, error, cause):
    with pytest.raises(error, match=cause):
        RLJSONLDataset(numbered(tmp_path / "a.jsonl", 9), TOKENIZER, 9).select(indices)


def test_each_row_says_whether_it_was_truncated():
    lengths = [len(reference().encode(row["text"])) for row in read_jsonl(PLAIN)]
    limit = sorted(lengths)[300]
    for batch in PromptLoader(RLJSONLDataset(PLAIN, TOKENIZER, limit, overlong="truncate"), 64, group_size=2):
        assert batch["truncated"].dtype == torch.bool
        assert batch["truncated"].tolist() == [lengths[row] > limit for row in batch["index"]]
