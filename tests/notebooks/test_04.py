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
    settings = {"PATHS": path, "TOKENIZER": SMOL, "OPTIONS": {"as_chat": True}, "LIMIT": 128}
    text = text_of(run_notebook("04", tmp_path, f"assert explorer.costs['cut'] == {cut}", **settings))
    assert f"Dropped {cut} of 1,319" in text and f"{1319 - cut:,} prompts" in text
    assert "['question', 'answer']" in text


def test_benchmark_items_are_shown_and_left_out_of_the_saved_file(real_data, tmp_path):
    train, test = (read_jsonl(real_data / f"prompts/gsm8k_{split}.jsonl") for split in ("train", "test"))
    settings = {"BENCHMARK": jsonl(tmp_path / "b.jsonl", test[:50]), "LIMIT": 1024, "SAMPLE": 30}
    path = jsonl(tmp_path / "a.jsonl", train[:200] + test[:3])
    run_notebook("04", tmp_path, "explorer._saver.button.click()", PATHS=path, **settings)
    assert [row["prompt"] for row in read_jsonl(tmp_path / "cleaned.jsonl")] == [
        row["question"] for row in train[:200]
    ]


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"OPTIONS": {"aschat": True}}, "did you mean 'as_chat'"),
        ({"LIMIT": 40}, 'OPTIONS["overlong"]="drop"'),
        ({"BENCHMARK": [{"q": "What is asked here, in a field of its own?"}]}, "BENCHMARK_FIELD="),
    ],
)
def test_a_wrong_setting_is_one_message_that_names_it(tmp_path, settings, remedy):
    assert remedy in message_of("04", tmp_path, **settings)
