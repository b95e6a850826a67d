"""With no field named, a prompt stops before its answer, a document holds it, and neither loses a part."""

import itertools
import re

import pytest

from nbkit import DataError
from nbkit.formats.chat import is_trained
from nbkit.formats.fields import content_of, document_of, plain_prompt, prompt_of, unread_notice
from nbkit.formats.records import Records

ASK, REPLY = {"role": "user", "content": "Double 2."}, {"role": "assistant", "content": "4"}


def read(row, how, field=None):
    """Skipping is on, to show that it hides none of these refusals."""
    [found] = Records([row], "skip").read(lambda record: how(record, field, "record"))
    return found.value


@pytest.mark.parametrize("how", [prompt_of, document_of])
@pytest.mark.parametrize(
    ("part", "whole"),
    [
        ({"body": "Ann has 2."}, "Ann has 2.\nHow many?"),
        ({"Context": "Ann has 2."}, "Ann has 2.\nHow many?"),
        ({"passage": "Ann has 2.", "choices": ["1", "2"]}, "Ann has 2.\nHow many?\n1\n2"),
        ({"input": "fig, fig"}, "How many?\nfig, fig"),
        ({"choices": [1, 2]}, "How many?\n1\n2"),
        ({"choices": {"text": ["one", "two"], "label": ["A", "B"]}}, "How many?\nA. one\nB. two"),
        ({"options": {"A": "one", "B": "two"}}, "How many?\nA. one\nB. two"),
        ({"A": "1", "B": "2", "C": "3", "D": "4"}, "How many?\n1\n2\n3\n4"),
        ({"history": [["Hi.", "Hello."]]}, "Hi.\nHello.\nHow many?"),
        ({"system_prompt": "Be brief."}, "Be brief.\nHow many?"),
    ],
)
def test_a_question_is_not_read_without_its_parts_and_the_advice_works(how, part, whole):
    row = {"question": "How many?"} | part
    with pytest.raises(DataError, match="record 1: 'question' lies beside") as refusal:
        read(row, how)
    assert "skip" not in str(refusal.value)
    advised = re.findall(r"'(\w+)'", re.search(r"field=\[.*?\]", str(refusal.value))[0])
    assert read(row, prompt_of, advised) == whole
    assert read(row, prompt_of, "question") == read(row, content_of) == "How many?"


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Double 2.", "input": ""},
        {"prompt": "Double 2.", "context": None, "instruction": "Double"},
        {"text": "Double 2.", "question": "Double 2.", "answer": "4"},
    ],
)
def test_a_part_that_is_empty_or_in_the_prompt_is_not_lost(row):
    assert read(row, prompt_of) == "Double 2."


def test_a_text_beside_its_instruction_is_a_document_but_no_prompt():
    row = {"instruction": "Double.", "input": "2", "output": "4", "text": "Double.\n2\nResponse: 4"}
    with pytest.raises(DataError, match=r"may hold the answer.*field=\['instruction', 'input'\]"):
        read(row, prompt_of)
    assert read(row, document_of).content == row["text"]


@pytest.mark.parametrize(
    ("row", "asked", "answered"),
    [
        ({"question": "Double 2.", "answer": 4}, "Double 2.\n", "4"),
        ({"question": "Double 0.", "answer": 0}, "Double 0.\n", "0"),
        ({"Problem": "Double 2.", "answer": "4", "Solution": "2 + 2 = 4"}, "Double 2.\n", "2 + 2 = 4"),
        ({"instruction": "Double 2.", "input": "", "output": "4"}, "Double 2.\n", "4"),
        ({"prompt": "def f():\n", "canonical_solution": "    pass", "test": "f()"}, "def f():\n", "    pass"),
        ({"text": "Write f.", "code": "def f(): ...", "test_list": ["f()"]}, "Write f.\n", "def f(): ..."),
        ({"prompt": "2 + 2 =", "completion": " 4"}, "2 + 2 =", " 4"),
    ],
)
def test_a_document_holds_its_answer(row, asked, answered):
    document = read(row, document_of)
    assert (document.content, document.completion_start) == (asked + answered, len(asked))
    assert read(row, prompt_of).strip() == asked.strip()


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [ASK], "answer": "4"},
        {"prompt": [ASK, REPLY], "answer": "four"},
        {"prompt": "Double 2.", "chosen": [REPLY], "rejected": [ASK]},
        {"prompt": "Double 2.", "chosen": [ASK, REPLY]},
    ],
)
def test_a_chat_gets_its_answer_once(row):
    assert read(row, document_of).content.messages == [ASK, REPLY]


def test_one_of_several_answers_must_be_chosen():
    row = {"question": "Double 2.", "answer": ["4", "four"]}
    with pytest.raises(DataError, match=r"'answer' holds .* not one text"):
        read(row, document_of)
    assert read(row, document_of, ["question", "answer.0"]).content == "Double 2.\n4"


@pytest.mark.parametrize(
    "rest",
    [
        {"input": "2", "output": "four"},
        {"context": "2", "answers": {"text": ["four"], "answer_start": [0]}},
        {"choices": {"text": ["2"], "label": ["A"]}, "answerKey": "four"},
        {"answers": [{"text": "four", "score": 9}]},
    ],
)
def test_the_advised_fields_give_a_document_that_knows_its_answer(rest):
    row = {"question": "Double it."} | rest
    with pytest.raises(DataError) as refusal:
        read(row, document_of)
    advised = re.findall(r"'(\w+)'", re.search(r"field=\[.*?\]", str(refusal.value))[0])
    document = read(row, document_of, advised)
    assert "Double it." in document.content[: document.completion_start]
    assert document.content[document.completion_start :] == "four"


def test_the_keys_that_were_not_read_are_listed():
    row = {"id": 7, "question": "Double 2.", "answer": "4", "story": "Ann has 2."}
    assert unread_notice(row, read(row, document_of).used) == "Fields that are not read: 'id', 'story'."
    assert unread_notice({"text": "a"}, read({"text": "a"}, document_of).used) is None


def test_a_weight_survives_any_spelling_of_a_message():
    turns = [ASK, REPLY | {"weight": 0}, {"from": "gpt", "value": "4", "weight": 0.0}]
    turns += [REPLY | {"weight": None}, REPLY | {"weight": 1}]
    messages = read({"messages": turns}, document_of).content.messages
    assert list(map(is_trained, messages)) == [False, False, False, True, True]
    with pytest.raises(DataError, match=r"weight 0\.5"):
        is_trained(REPLY | {"weight": 0.5})


@pytest.mark.parametrize("field", [None, "question", "Text", ["question", "input"]])
def test_the_short_way_to_a_plain_prompt_never_differs_from_the_whole_one(field):
    keys = ["text", "Text", "question", "instruction", "input", "tools", "A", "answer"]
    values = ["Why?", "é", "", " ", '[{"role": "user", "content": "a"}]', None, 3, ["a"]]
    found = 0
    for names, row_values in itertools.product(
        itertools.permutations(keys, 2), itertools.permutations(values, 2)
    ):
        row = dict(zip(names, row_values, strict=True))
        if text := plain_prompt(row, field):
            found += 1
            assert prompt_of(row, field, "line") == text
    assert found or isinstance(field, list)
