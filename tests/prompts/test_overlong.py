"""By default no question is cut from its answer."""

import json
import random

import pytest
import tokenizers

from nbkit import DataError, DataWarning, PromptLoader, RLJSONLDataset
from tests.prompts.helpers import TOKENIZER, chat_ids, jsonl, reference, turn, unpadded

LONG = "A mill grinds many sacks of grain. " * 12 + "How many?"
SHORT = [{"question": f"Halve {n}.", "answer": n / 2} for n in range(20)]


@pytest.mark.parametrize(
    "row",
    [
        {"question": LONG, "answer": 0},
        {"prompt": LONG, "canonical_solution": "pass"},
        {"problem": LONG, "Expected_Answer": "3"},
        {"prompt": [turn("user", LONG)], "reward_model": {"ground_truth": "3"}},
        {"text": LONG, "info": {"gold": [3]}},
        {"messages": [turn("user", LONG), turn("assistant", "3")]},
    ],
)
def test_a_long_prompt_with_an_answer_is_left_out_and_counted(row):
    with pytest.warns(DataWarning, match="Dropped 1 of 21 .*record 1: it has"):
        dataset = RLJSONLDataset([row, *SHORT], TOKENIZER, 32)
    assert (len(dataset), dataset.counts["dropped"], dataset.origin(0)[1]) == (20, 1, 1)
    for choice in ({"overlong": "truncate"}, {"truncation_side": "right"}):
        assert len(RLJSONLDataset([row, *SHORT], TOKENIZER, 32, **choice)) == 21


@pytest.mark.parametrize("row", [{"text": LONG, "id": 4}, {"text": LONG, "answer": ""}, [turn("user", LONG)]])
def test_one_with_no_answer_is_cut(row):
    with pytest.warns(DataWarning, match="1 of 1 prompts were truncated"):
        assert 28 < len(unpadded(RLJSONLDataset([row], TOKENIZER, 32)[0])) <= 32


@pytest.mark.filterwarnings("ignore:Dropped")
def test_past_a_tenth_the_choice_is_the_users():
    long = [{"question": LONG, "answer": 3}]
    assert len(RLJSONLDataset(SHORT[:18] + long * 2, TOKENIZER, 32)) == 18
    with pytest.raises(DataError, match=r'3 of 21 .*overlong="drop".*overlong="truncate"'):
        RLJSONLDataset(SHORT[:18] + long * 3, TOKENIZER, 32)
    assert len(RLJSONLDataset(SHORT[:18] + long * 3, TOKENIZER, 32, overlong="drop")) == 18


@pytest.mark.filterwarnings("ignore:Dropped")
def test_the_rows_that_stay_are_those_of_a_plain_loop(tmp_path, monkeypatch):
    monkeypatch.setattr("nbkit.prompts.dataset._CACHED_BYTES", 0)
    rng, rows, kept = random.Random(0), [], []
    for number in range(300):
        size = rng.randrange(1, 70 if number % 10 == 0 else 6)
        text = "".join(rng.choices(rng.choice(["qz~", "日本🙂"]), k=size))
        messages, answer = [turn("user", text)], rng.choice([None, 1])
        rows.append(
            {"messages": messages, "answer": answer} if number % 3 else {"text": text, "answer": answer}
        )
        ids = chat_ids(reference(), messages) if number % 3 else reference().encode(text)
        kept += [number] if len(ids) <= 48 or answer is None else []
    path = jsonl(tmp_path / "a.jsonl", rows)
    for _ in ("new", "cached"):
        dataset = RLJSONLDataset(path, TOKENIZER, 48)
        assert [dataset.origin(index)[1] for index in range(len(dataset))] == kept
    assert 270 < len(kept) < 300 == len(RLJSONLDataset(path, TOKENIZER, 480))


@pytest.mark.filterwarnings("ignore::nbkit.DataWarning")
def test_a_run_that_cut_its_questions_goes_on_only_when_asked_to():
    rows = [{"question": LONG, "answer": 3}, *SHORT]

    def loader(limit, **options):
        return PromptLoader(RLJSONLDataset(rows, TOKENIZER, limit, **options), 4)

    state = json.loads(json.dumps(loader(32, truncation_side="left").state_dict()))
    with pytest.raises(DataError, match="overlong='truncate' and truncation_side='left'"):
        loader(32).load_state_dict(state)
    loader(32, overlong="truncate", truncation_side="left").load_state_dict(state)
    loader(512).load_state_dict(loader(512, overlong="truncate").state_dict())  # which cut nothing


def test_a_run_that_passed_over_a_context_goes_on_once_its_field_is_named():
    rows = [{"context": "Two sacks.", "question": "How many?"}]
    alone, joined = (
        PromptLoader(RLJSONLDataset(rows, TOKENIZER, 32, field=field), 1)
        for field in ("question", ["context", "question"])
    )
    state = alone.state_dict()
    state["fingerprint"]["field"] = None  # as releases that did not ask for it wrote
    alone.load_state_dict(state)
    with pytest.raises(DataError, match="field was None"):
        joined.load_state_dict(state)


def test_a_short_text_that_a_normaliser_makes_long_is_measured():
    tokenizer = tokenizers.Tokenizer.from_file(str(TOKENIZER / "tokenizer.json"))
    tokenizer.normalizer = tokenizers.normalizers.NFKC()
    assert len(tokenizer.encode("\ufdfa").ids) > 20
    with pytest.warns(DataWarning, match="Dropped 1 of 21"):
        RLJSONLDataset([{"question": "\ufdfa", "answer": 1}, *SHORT], tokenizer, 20)
