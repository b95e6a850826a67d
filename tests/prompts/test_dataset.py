import gc
import pickle
import threading

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from nbkit import DataError, DataWarning, RLJSONLDataset
from tests.prompts.helpers import PLAIN, TOKENIZER, numbered, read_jsonl, reference, text_of, unpadded


def overlong(limit):
    return [len(reference().encode(row["text"])) > limit for row in read_jsonl(PLAIN)]


def open_files():
    return {file.path for file in psutil.Process().open_files()}


def threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("nbkit")]


@pytest.mark.parametrize("side", ["left", "right"])
def test_an_item_is_what_transformers_pads(side):
    theirs = pickle.loads(pickle.dumps(reference()))
    theirs.pad_token, theirs.padding_side = "<|im_end|>", side
    expected = theirs(read_jsonl(PLAIN)[-1]["text"], padding="max_length", max_length=512)
    item = RLJSONLDataset(PLAIN, theirs, 512, padding_side=side)[-1]
    assert {key: (value.dtype, value.tolist()) for key, value in item.items()} == {
        key: (torch.int64, expected[key]) for key in ("input_ids", "attention_mask")
    }


def test_truncated_prompts_are_counted_once_each():
    dataset, count = (
        RLJSONLDataset(PLAIN, TOKENIZER, 100, overlong="truncate", chunk_size=600),
        sum(overlong(100)),
    )
    with pytest.warns(DataWarning, match=f"{count} of 600 prompts were truncated") as caught:
        list(dataset), list(dataset)
    assert len(caught) == 1
    assert dataset.counts == {
        "read": 600,
        "truncated": count,
        "special_text": 0,
        "dropped": 0,
        "bad_lines": 0,
    }


def test_overlong_prompts_are_dropped_or_refused_with_a_count(monkeypatch):
    monkeypatch.setattr("nbkit.prompts.dataset._CACHED_BYTES", 0)
    long = overlong(100)
    kept = [row for row, dropped in zip(read_jsonl(PLAIN), long, strict=True) if not dropped]
    for _ in ("cold", "cached"):
        with pytest.warns(DataWarning, match=f"Dropped {sum(long)} of 600 .*line {long.index(True) + 1}:"):
            dataset = RLJSONLDataset(PLAIN, TOKENIZER, 100, overlong="drop")
        assert [dataset.record(n) for n in range(len(dataset))] == kept
        assert list(map(unpadded, dataset)) == [reference().encode(row["text"]) for row in kept]
    with pytest.raises(DataError, match=f"{sum(long)} of 600 prompts are longer"):
        RLJSONLDataset(PLAIN, TOKENIZER, 100, overlong="error")


def test_many_files_a_folder_and_a_glob(tmp_path):
    (folder := tmp_path / "run [é]").mkdir()
    files = [numbered(folder / f"{name}.jsonl", 2, name) for name in "ab"]
    for paths in (files, folder, folder / "*.jsonl"):
        dataset = RLJSONLDataset(paths, TOKENIZER, 9)
        assert (dataset.paths, list(map(text_of, dataset))) == (files, ["a 0", "a 1", "b 0", "b 1"])
    with pytest.warns(DataWarning, match="no rows: 1"):
        assert len(RLJSONLDataset([numbered(tmp_path / "empty.jsonl", 0), folder], TOKENIZER, 9)) == 4
    with pytest.raises(DataError, match="no JSONL"):
        RLJSONLDataset([files[0], folder / "*.parquet"], TOKENIZER, 9)


def test_in_order_it_tokenises_a_chunk_at_a_time_and_each_row_once(tmp_path, encoded):
    dataset = RLJSONLDataset(numbered(tmp_path / "a.jsonl", 1000), TOKENIZER, 9, chunk_size=10)
    assert text_of(dataset[0]) == "row 0" and len(encoded.rows()) == 10
    assert [text_of(dataset[n]) for n in range(1, 1000)] == [f"row {n}" for n in range(1, 1000)]
    assert len(encoded.rows()) == 1000


def test_a_shuffling_dataloader_does_not_tokenise_a_chunk_for_each_item(tmp_path, encoded):
    dataset = RLJSONLDataset(numbered(tmp_path / "a.jsonl", 1000), TOKENIZER, 9, chunk_size=50)
    batches = list(DataLoader(dataset, 8, shuffle=True, generator=torch.Generator().manual_seed(0)))
    assert len({tuple(row) for batch in batches for row in batch["input_ids"].tolist()}) == 1000
    assert len(encoded.rows()) <= 1100


def test_a_worker_forked_after_a_batch_encode_does_not_hang(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")
    dataset = RLJSONLDataset(numbered(tmp_path / "a.jsonl", 100), TOKENIZER, 9, chunk_size=10)
    expected = torch.stack([dataset[n]["input_ids"] for n in range(100)])
    batches = DataLoader(dataset, 5, num_workers=2, timeout=60)
    assert torch.equal(torch.cat([batch["input_ids"] for batch in batches]), expected)


def test_a_bad_line_anywhere_is_found_on_opening(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"text": "a\\ud83d"}\n{"text": "c"}\n')
    with pytest.raises(DataError, match="line 2"):
        RLJSONLDataset(path, TOKENIZER, 64)


def test_it_pickles_and_holds_no_thread_or_descriptor():
    gc.collect()
    before = (threads(), open_files())
    dataset = RLJSONLDataset(PLAIN, TOKENIZER, 512, chunk_size=10)
    first = unpadded(dataset[0])
    with pickle.loads(pickle.dumps(dataset)) as copy:
        assert unpadded(copy[0]) == first
    assert (threads(), open_files()) == before


@pytest.mark.parametrize(
    "name", ["padding_side", "overlong", "truncation_side", "on_bad_line", "chunk_size", "field"]
)
def test_a_wrong_argument_is_an_error_at_once(name):
    with pytest.raises(ValueError, match=name):
        RLJSONLDataset(PLAIN, TOKENIZER, 9, **{name: 0})


def test_a_folders_files_come_in_the_order_of_their_paths_parts(tmp_path):
    wanted = ["B.jsonl", "a/z.jsonl", "a-b/c.jsonl", "a.jsonl"]  # as text, "a/z" would sort last
    for name in [*wanted, ".drafts/d.jsonl", "a/.e.jsonl", "a/notes.txt"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        numbered(tmp_path / name, 1)
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "broken.jsonl").symlink_to("nowhere")
    assert RLJSONLDataset(tmp_path, TOKENIZER, 9).paths == [tmp_path / name for name in wanted]
