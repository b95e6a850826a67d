import pytest

import nbkit
from tests.notebooks.reader import message_of, run_notebook, text_of


def test_everything_is_about_the_readers_text(real_data, tmp_path):
    sources = {"plays": real_data / "text/shakespeare.txt", "sums": real_data / "prompts/gsm8k_test.jsonl"}
    for name, how in (("plays", {"separator": "\n\n"}), ("sums", {"field": "answer"})):
        tokenizer = nbkit.SAMPLES / "tok/tokenizer"
        nbkit.tokenize({name: sources[name]}, tmp_path / "data", tokenizer=tokenizer, **how)
    check = (
        "assert list(explorer.summary.index) == ['plays', 'sums', '(the mix)'] and explorer.T.value == 100\n"
        "assert set(explorer.review.places['kind']) == {'contamination', 'duplicate'}"
    )
    others = (real_data / "prompts/gsm8k_train.jsonl").read_bytes().splitlines()
    (tmp_path / "held_out.jsonl").write_bytes(
        b"\n".join(sources["sums"].read_bytes().splitlines()[:1] + others[1:10])
    )
    benchmark = {"BENCHMARK": "held_out.jsonl", "BENCHMARK_FIELD": "answer"}
    text = text_of(run_notebook("02", tmp_path, check=check, DATA_DIR=tmp_path / "data", T=100, **benchmark))
    assert "1 of the benchmark's 10 items" in text and "100% of item 0 is in sums" in text
    assert "plays sums" in text and "code_go" not in text
    sums = next(line for line in text.splitlines() if line.startswith("sums") and "'" in line)
    assert "<" in sums or "=" in sums  # GSM8K writes its working as <<2+2=4>>


@pytest.mark.parametrize(
    "settings, words",
    [
        ({"DATA_DIR": "nowhere"}, ["nowhere does not exist", "DATA_DIR"]),
        ({"BENCHMARK": "nowhere.jsonl"}, ["nowhere.jsonl", "BENCHMARK"]),
        ({"BENCHMARK": [{"q": "How far is it to the sea?"}]}, ["BENCHMARK_FIELD"]),
    ],
)
def test_a_wrong_setting_is_one_message_that_names_it(tmp_path, settings, words):
    message = message_of("02", tmp_path, **settings)
    assert all(word in message for word in words), message
