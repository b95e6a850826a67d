import pytest
from transformers import AutoTokenizer

from tests.notebooks.reader import message_of, run_notebook, text_of
from tests.prompts.helpers import chat_ids, jsonl, read_jsonl, turn

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.hub
def test_the_results_are_about_gsm8k(real_data, from_hub, tmp_path):
    tokenizer, path = from_hub(AutoTokenizer, SMOL), real_data / "prompts/gsm8k_test.jsonl"
    lengths = [len(chat_ids(tokenizer, [turn("user", row["question"])])) for row in read_jsonl(path)]
    cut = sum(length > 128 for length in lengths)
    check = f"assert explorer.costs['cut'] == costs['your limit']['cut'] == {cut}"
    settings = {"PATHS": path, "TOKENIZER": SMOL, "OPTIONS": {"as_chat": True}, "LIMIT": 128}
    text = text_of(run_notebook("04", tmp_path, check, **settings))
    assert f"Dropped {cut} of 1,319" in text and f"{1319 - cut:,}, with max_seq_length=128" in text
    assert "['question', 'answer']" in text


def test_benchmark_items_are_shown_and_left_out_of_the_saved_file(real_data, tmp_path):
    train, test = (read_jsonl(real_data / f"prompts/gsm8k_{split}.jsonl") for split in ("train", "test"))
    path, out = jsonl(tmp_path / "a.jsonl", train[:200] + test[:3]), tmp_path / "kept.jsonl"
    settings = {"BENCHMARK": jsonl(tmp_path / "b.jsonl", test[:50]), "SAVE_TO": out, "LIMIT": 1024}
    text = text_of(run_notebook("04", tmp_path, "assert leaked == {200, 201, 202}", PATHS=path, **settings))
    assert "200 of 203 prompts are kept. The last is row 199 of a.jsonl" in text
    assert read_jsonl(out) == [{"prompt": row["question"], "answer": row["answer"]} for row in train[:200]]


def test_a_sample_the_datasets_options_and_a_file_with_faults(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [{"text": f"row {n}" if n % 2 else ""} for n in range(100)])
    options = {"sample": 30, "on_bad_line": "skip", "overlong": "truncate", "padding_side": "right"}
    check = "assert len(explorer.matches) + len(explorer.problems) == 30 and len(dataset) == 50"
    text = text_of(run_notebook("04", tmp_path, check, PATHS=path, OPTIONS=options, LIMIT=512))
    assert "Nothing is cut at 512" in text and "empty prompt: " in text and "Skipped 50 of 100" in text


def test_a_misspelt_option_is_one_message(tmp_path):
    assert "did you mean 'as_chat'" in message_of("04", tmp_path, OPTIONS={"aschat": True})
