import gzip
import json

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from nbkit import DataError, PromptLoader, RLJSONLDataset
from tests.prompts.helpers import TOKENIZER, chat_ids, jsonl, unpadded

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = {
    "gsm8k_test.jsonl": (1319, None, lambda row: row["question"]),
    "HumanEval.jsonl.gz": (164, None, lambda row: row["prompt"]),
    "rlvr_messages.jsonl": (100, None, lambda row: row["messages"]),
    "mt_bench.jsonl": (80, "turns.0", lambda row: row["turns"][0]),
}


@pytest.mark.hub
@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_real_files_give_the_ids_of_transformers(real_data, from_hub, name):
    theirs = from_hub(AutoTokenizer, name)
    for file, (count, field, prompt_of) in FILES.items():
        path = real_data / "prompts" / file
        with (gzip.open if file.endswith(".gz") else open)(path, "rb") as lines:
            prompts = [prompt_of(json.loads(line)) for line in lines]
        if isinstance(prompts[0], str):
            expected = theirs(prompts)["input_ids"]
        elif name == SMOL:
            expected = [chat_ids(theirs, messages) for messages in prompts]
        else:
            with pytest.raises(DataError, match="no chat template"):
                RLJSONLDataset(path, theirs, 1024)
            continue
        assert len(expected) == count
        assert list(map(unpadded, RLJSONLDataset(path, theirs, 1024, field=field))) == expected


def test_mt_bench_needs_its_field_named(real_data):
    with pytest.raises(DataError, match=r"line 1: its fields are 'question_id', 'category', 'turns'.*field="):
        RLJSONLDataset(real_data / "prompts/mt_bench.jsonl", TOKENIZER, 512)


@pytest.mark.hub
def test_a_padded_batch_generates_what_each_prompt_does_alone(from_hub, tmp_path):
    tokenizer = from_hub(AutoTokenizer, "distilbert/distilgpt2")
    model = from_hub(AutoModelForCausalLM, "distilbert/distilgpt2")
    texts = ["Once upon", "The capital of France is", "She opened the old door, and behind it she found a"]
    dataset = RLJSONLDataset(jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts]), tokenizer, 32)
    [batch] = PromptLoader(dataset, 3, shuffle=False, device="cpu")

    def answers(inputs):
        ids, mask = inputs["input_ids"], inputs["attention_mask"]
        options = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": dataset.pad_token_id}
        return tokenizer.batch_decode(model.generate(ids, attention_mask=mask, **options)[:, -6:])

    assert answers(batch) == [answers(tokenizer(text, return_tensors="pt"))[0] for text in texts]
