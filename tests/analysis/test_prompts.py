import copy

import numpy as np
import pytest

from nbkit import DataWarning, PromptLoader, RLJSONLDataset
from nbkit.analysis.prompts import Survey, check_prompts, limit_costs
from nbkit.prompts.index import Rows
from nbkit.prompts.render import Renderer
from tests.prompts.helpers import CHAT, PLAIN, TOKENIZER, jsonl, read_jsonl, reference, turn


@pytest.mark.parametrize("tokenizer", [None, TOKENIZER])
def test_each_kind_of_fault_is_found_and_placed(tmp_path, tokenizer):
    chat = {"messages": [turn("user", "a\nb")]}
    rows = [
        {"text": "a b"},
        {"text": ""},
        [],
        {"text": " a  b\n"},
        {"text": "<|im_end|>"},
        chat,
        chat | {"id": 1},
    ]
    findings = check_prompts(jsonl(tmp_path / "a.jsonl", rows), tokenizer=tokenizer)
    assert findings[0].text.startswith("5 usable prompts in 7 rows.")
    assert [(finding.level, finding.text.partition(":")[0]) for finding in findings[1:]] == [
        ("error", "bad line, in 1 of 7 rows. The first is line 3"),
        ("warning", "duplicate, in 2 of 7 rows. The first is line 4"),
        ("error", "empty prompt, in 1 of 7 rows. The first is line 2"),
        ("warning", "special token, in 1 of 7 rows. The first is line 5"),
    ]


def test_parts_of_a_chat_that_a_template_would_lose(tmp_path):
    tokenizer = copy.deepcopy(reference())
    tokenizer.chat_template = "{{ messages[0].content }}"
    rows = [{"messages": [turn("user", "a")], "tools": [{"name": "f"}]}, {"messages": [turn("usr", "b")]}]
    findings = check_prompts(jsonl(tmp_path / "a.jsonl", rows), tokenizer=tokenizer)
    assert [finding.text.partition(",")[0] for finding in findings[1:]] == ["bad line", "unknown role"]


def test_the_samples_are_clean_and_a_missing_file_is_a_finding(tmp_path):
    assert [finding.level for finding in check_prompts([PLAIN, CHAT], tokenizer=TOKENIZER)] == ["info"]
    assert [finding.level for finding in check_prompts(tmp_path / "absent.jsonl")] == ["error"]


def test_the_costs_of_a_limit_are_what_the_loader_delivers():
    lengths = np.array([len(reference().encode(row["text"])) for row in read_jsonl(PLAIN)])
    dataset = RLJSONLDataset(PLAIN, TOKENIZER, 150, overlong="truncate")
    with pytest.warns(DataWarning):
        masks = [batch["attention_mask"] for batch in PromptLoader(dataset, 7)]
    kept, slots = sum(int(mask.sum()) for mask in masks), sum(mask.numel() for mask in masks)
    expected = [dataset.counts["truncated"], lengths.sum() - kept, 1 - kept / slots, 1 - kept / (600 * 150)]
    assert limit_costs(lengths, np.zeros(600, bool), [150], 7).loc[150].tolist() == pytest.approx(expected)


def test_the_costs_of_dropping_are_what_the_loader_delivers():
    lengths = np.array([len(reference().encode(row["text"])) for row in read_jsonl(PLAIN)])
    with pytest.warns(DataWarning):
        dataset = RLJSONLDataset(PLAIN, TOKENIZER, 150, overlong="drop")
    masks = [batch["attention_mask"] for batch in PromptLoader(dataset, 7)]
    kept, slots = sum(int(mask.sum()) for mask in masks), sum(mask.numel() for mask in masks)
    expected = [600 - len(dataset), lengths.sum() - kept, 1 - kept / slots, 1 - kept / (len(dataset) * 150)]
    costs = limit_costs(lengths, np.ones(600, bool), [1, 150], 7)
    assert costs.loc[150].tolist() == pytest.approx(expected)
    assert costs.loc[1].tolist() == [600, lengths.sum(), 0, 0]


@pytest.mark.parametrize("renderer", [None, Renderer(TOKENIZER)])
def test_repeats_ground_truths_and_the_assistants_turns(tmp_path, renderer):
    def chat(*texts, **fields):
        return {
            "messages": [turn(["user", "assistant"][n % 2], text) for n, text in enumerate(texts)],
            **fields,
        }

    working = "Work it out. " * 9
    cases = [
        (chat("a", id=1), "duplicate"),
        (chat("a\n", id=2, answer=1), ""),
        (chat("a", "b<|im_end|>", "c"), "special token"),
        (chat("a", "<think>b</think>", "c"), ""),
        (chat("d", ground_truth=4), "conflicting answers"),
        (chat("d", reward_model={"ground_truth": "5"}), "conflicting answers"),
        (chat("e", Answer=0), ""),
        (chat("e", ground_truth="0 "), "duplicate"),
        (chat("e", tools=[{"name": "f"}]), ""),
        ({"text": "f", "answer": f"1 {working}"}, "conflicting answers"),
        ({"text": "f", "answer": f"2 {working}"}, "conflicting answers"),
        ({"text": "f"}, "duplicate"),
        (chat("g", "41"), "conflicting answers"),
        (chat("g", "42"), "conflicting answers"),
        (chat("h", "b", " "), "empty prompt"),
        (chat("i", ""), "empty answer"),
    ]
    table = Survey(Rows(jsonl(tmp_path / "a.jsonl", [row for row, _ in cases])), renderer, None, None).table
    assert table["problem"].tolist() == [problem for _, problem in cases]
    assert table["detail"][4] == "its answer is 4, but line 6 has this prompt with 5."


@pytest.mark.parametrize(
    ("key", "one", "other", "problem"),
    [
        ("answer", 18, 18.0, "duplicate"),
        ("answer", "1,800.50", 1800.5, "duplicate"),
        ("answer", [2, "a"], [2.0, "a"], "duplicate"),
        ("answer", "2 and 3.\n#### 5", "3 and 2.\n#### 5", "duplicate"),
        ("solution", r"So $\boxed{\frac{1}{2}}$.", r"It is \boxed{\frac{1}{2}}", "duplicate"),
        ("completion", [turn("assistant", "5")], "5", "duplicate"),
        ("answer", "2 and 3.\n#### 5", "2 and 3.\n#### 6", "conflicting answers"),
        ("answer", 100, 10, "conflicting answers"),
        ("answer", "007", "7", "conflicting answers"),
        ("answer", 10**30, 10**30 + 1, "conflicting answers"),
        ("completion", " yes", " no", "conflicting answers"),
        ("completion", [turn("assistant", "5")], [turn("assistant", "6")], "conflicting answers"),
    ],
)
def test_answers_are_compared_across_a_folder_as_a_grader_would(tmp_path, key, one, other, problem):
    for name, answer in {"a.jsonl": one, "b.jsonl": other}.items():
        jsonl(tmp_path / name, [{"prompt": "How many?", key: answer}])
    assert [finding.text.partition(",")[0] for finding in check_prompts(tmp_path)[1:]] == [problem]


def test_two_prompts_whose_hashes_lie_far_apart(tmp_path, monkeypatch):
    monkeypatch.setattr("nbkit.analysis.prompts.hash", {"a": 2**62, "b": 2**63 - 1}.get, raising=False)
    findings = check_prompts(jsonl(tmp_path / "a.jsonl", [{"text": text} for text in "abab"]))
    assert findings[1].text == "duplicate, in 2 of 4 rows. The first is line 3: the same prompt as line 1."
