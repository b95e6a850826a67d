"""A row gives the same prompt however it was stored."""

import copy
import csv
import json
import re
import shutil
import warnings

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from nbkit import DataError, DataWarning, PromptLoader, RLJSONLDataset
from tests.prompts.helpers import TOKENIZER, reference, text_of, turn, unpadded

ASK = [turn("user", "Which is deeper?")]
LAKES = "Baikal goes down 1,642 metres and Tanganyika goes down 1,470."
SHOWS_ALL = (
    "{{ tools | tojson }}{{ mood }}{% for m in messages %}[{{ m.role }}]{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}"
)


def rendered(messages, **options):
    return reference().apply_chat_template(messages, tokenize=False, **options)


def tool_row(name, argument, spell=lambda value: value):
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}}
    call = {"function": {"name": name, "arguments": spell({argument: "x"})}}
    messages = [*ASK, {"role": "assistant", "content": None, "tool_calls": [call]}, turn("tool", "ok")]
    tools = [{"type": "function", "function": {"name": name, "parameters": spell(parameters)}}]
    return {"messages": messages, "tools": tools}


def as_json_columns(rows):
    return pa.table({key: pa.array([json.dumps(row[key]) for row in rows], pa.json_()) for key in rows[0]})


STORED = {
    "structs": lambda rows: pa.Table.from_pylist(rows),
    "json columns": as_json_columns,
    "strings": lambda rows: pa.Table.from_pylist([{k: json.dumps(v) for k, v in r.items()} for r in rows]),
    "lists of strings": lambda rows: pa.Table.from_pylist(
        [{key: list(map(json.dumps, items)) for key, items in row.items()} for row in rows]
    ),
    "inner strings": lambda rows: pa.Table.from_pylist(
        [tool_row("sound", "lake", json.dumps), tool_row("climb", "peak", json.dumps)]
    ),
}


@pytest.mark.parametrize("store", STORED.values(), ids=STORED)
def test_a_chat_with_tools_renders_as_transformers_renders_the_plain_row(tmp_path, store):
    rows = [tool_row("sound", "lake"), tool_row("climb", "peak")]
    pq.write_table(store(rows), tmp_path / "rows.parquet")
    got = list(map(text_of, RLJSONLDataset(tmp_path, TOKENIZER, 512, chat_template=SHOWS_ALL)))
    assert got == [rendered(row["messages"], tools=row["tools"], chat_template=SHOWS_ALL) for row in rows]


def test_a_chat_in_csv_cells_renders_as_the_plain_row(tmp_path):
    row = tool_row("sound", "lake")
    with open(tmp_path / "rows.csv", "w", newline="") as file:
        csv.writer(file).writerows([["text", *row], ["", *map(json.dumps, row.values())]])
    [item] = RLJSONLDataset(tmp_path / "rows.csv", TOKENIZER, 512, chat_template=SHOWS_ALL)
    assert text_of(item) == rendered(row["messages"], tools=row["tools"], chat_template=SHOWS_ALL)


def test_a_null_that_was_written_in_jsonl_is_kept(dataset):
    row = tool_row("sound", "lake")
    row["tools"][0]["function"]["parameters"]["properties"]["lake"]["default"] = None
    row["messages"][1]["tool_calls"][0]["function"]["arguments"]["unit"] = None
    assert text_of(dataset(row, chat_template=SHOWS_ALL)[0]).count("null") == 2


def test_a_template_that_takes_arguments_only_as_text_gets_text(dataset):
    template = SHOWS_ALL.replace("c.function.arguments | tojson", "'<' + c.function.arguments")
    assert '<{"lake": "x"}' in text_of(dataset(tool_row("f", "lake", json.dumps), chat_template=template)[0])


def test_a_column_that_a_row_lacks_does_not_hide_its_prompt(tmp_path):
    pq.write_table(pa.table({"text": ["one", None], "question": [None, "two"]}), tmp_path / "rows.parquet")
    assert list(map(text_of, RLJSONLDataset(tmp_path, TOKENIZER, 8))) == ["one", "two"]


def test_text_that_only_looks_like_a_chat(dataset):
    assert text_of(dataset({"text": json.dumps(ASK)})[0]) == json.dumps(ASK)
    assert text_of(dataset({"prompt": '[{"a": 1}]'})[0]) == '[{"a": 1}]'
    with pytest.raises(DataError, match="Python's repr"):
        dataset({"messages": repr(ASK)})


def test_a_part_may_keep_its_text_under_value_unless_it_is_an_image(dataset):
    row = {"messages": [turn("user", [{"type": "text", "value": ASK[0]["content"]}])]}
    assert text_of(dataset(row)[0]) == rendered(ASK, add_generation_prompt=True)
    with pytest.raises(DataError, match=r"not text: .*image"):
        dataset({"messages": [turn("user", [{"type": "image", "value": "lake.png"}])]})


def test_what_lies_beside_the_messages_is_rendered_wherever_they_are(dataset):
    tools = tool_row("sound", "lake")["tools"]
    request = {"input": ASK, "instructions": LAKES, "tools": tools}
    expected = rendered([turn("system", LAKES), *ASK], tools=tools, mood="calm", chat_template=SHOWS_ALL)
    options = {"chat_template_kwargs": {"mood": "calm"}}
    for row, field in [
        ({"messages": ASK, "system": LAKES, "tools": tools}, None),
        ({"request": request}, "request.input"),
        ({"request": json.dumps(request)}, "request.input"),
    ]:
        assert text_of(dataset(row | options, field=field, chat_template=SHOWS_ALL)[0]) == expected


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": ASK, "tools": [{"name": "f"}]}, "never reads the row's tools"),
        ({"messages": tool_row("f", "a")["messages"]}, "never reads the row's tool_calls"),
        ({"messages": [*ASK, turn("tool", "1,642")]}, "never reads the row's turns from 'tool'"),
        ({"messages": ASK, "chat_template_kwargs": {"mood": "calm"}}, "never reads the row's mood"),
        ({"messages": ASK, "template_options": {"chat_template": "{{ 1 }}"}}, "the row's chat_template"),
        ({"messages": [*ASK, turn("assistant", "Baikal."), turn("user", " ")]}, "last turn is empty"),
    ],
)
def test_a_chat_that_would_lack_a_part_is_refused_and_each_remedy_works(dataset, row, cause):
    tokenizer = copy.deepcopy(reference())
    tokenizer.chat_template = "{{ messages[0].content }}"
    rows = [{"messages": ASK, "template_options": {"add_generation_prompt": True}}, row]
    with pytest.raises(DataError, match=f'line 2: .*{cause}.*on_bad_line="keep".*on_bad_line="skip"'):
        dataset(*rows, tokenizer=tokenizer)
    with pytest.warns(DataWarning, match="Skipped 1 of 2"):
        skipping = dataset(*rows, tokenizer=tokenizer, on_bad_line="skip")
    keeping = dataset(*rows, tokenizer=tokenizer, on_bad_line="keep")
    assert list(map(text_of, keeping)) == [ASK[0]["content"]] * 2
    with pytest.raises(DataError, match='on_bad_line="keep" to go on'):
        PromptLoader(skipping, 1).load_state_dict(PromptLoader(keeping, 1).state_dict())


@pytest.mark.parametrize("policy", ["error", "skip"])
@pytest.mark.parametrize(
    ("row", "field", "text"),
    [
        ({"passage": LAKES, "question": "Which?"}, ["passage", "question"], f"{LAKES}\nWhich?"),
        ({"instruction": "Add 1.", "output": "2", "text": "Add 1. 2"}, "instruction", "Add 1."),
        ({"question": "Dig.", "tools": [{"name": "f"}]}, ["question", "tools"], 'Dig.\n[{"name": "f"}]'),
    ],
)
def test_a_row_that_would_lose_a_part_or_show_its_answer_needs_a_field(dataset, row, field, text, policy):
    with pytest.raises(DataError, match=f"line 2: .*field={re.escape(repr(field))}"):
        dataset({"question": "Why?"}, row, {"question": "How?"}, on_bad_line=policy)
    assert text_of(dataset(row, field=field)[0]) == text


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Which?", "answer": LAKES, "id": LAKES, "generations": [LAKES], "context": ""},
        {"prompt": "def f():", "canonical_solution": LAKES, "test": LAKES, "entry_point": "f"},
        {"prompt": [turn("user", f"Solve: {LAKES}")], "question": LAKES, "extra_info": {"a": LAKES * 2}},
        {"prompt": ASK, "reward_model": {"ground_truth": LAKES}, "completion": [turn("assistant", LAKES)]},
        {"prompt": ASK[0]["content"], "messages": [*ASK, turn("assistant", LAKES)], "tools": "[]"},
    ],
)
def test_answers_and_metadata_raise_no_warning(dataset, row):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DataWarning)
        dataset(row)[0]
    assert not [str(each.message) for each in caught if each.category is DataWarning]


def test_fields_are_joined_and_an_empty_one_is_left_out(dataset):
    rows = [{"instruction": "Sort.", "input": given} for given in ("b a", "", None, " ")]
    fields = ["instruction", "input"]
    assert list(map(text_of, dataset(*rows, field=fields))) == ["Sort.\nb a", "Sort.", "Sort.", "Sort."]
    with pytest.raises(DataError, match="all empty"):
        dataset({"instruction": "", "input": ""}, field=fields)


@pytest.mark.parametrize(
    ("row", "options", "cause"),
    [
        ({"text": "a"}, {"chat_template": SHOWS_ALL}, "chat_template would have no effect"),
        ({"text": "a"}, {"template_options": {"add_generation_prompt": False}}, "as_chat=True"),
        ({"prompt": ASK}, {"chat_template": SHOWS_ALL, "template_options": {"mod": 1}}, "mean 'mood'"),
        ({"prompt": ASK}, {"chat_template": "mood {{ 1 }}", "template_options": {"mood": 1}}, "never reads"),
        ({"prompt": ASK}, {"chat_template": "tool_use"}, r"or one of \['default'\]"),
        ({"text": "a"}, {"field": []}, "field must be"),
    ],
)
def test_an_option_with_no_effect_is_an_error(dataset, row, options, cause):
    with pytest.raises(ValueError, match=cause):
        dataset(row, **options)


def test_one_chat_among_many_texts_gives_a_template_its_use(dataset):
    rows = [{"text": "a"}] * 700 + [{"messages": ASK}] + [{"text": "a"}] * 700
    assert "[user]" in text_of(dataset(*rows, chat_template=SHOWS_ALL)[700])


class TestPrefill:
    begun = (*ASK, turn("assistant", "The deeper one is"))

    @pytest.mark.parametrize(
        ("key", "continues", "is_prefill"),
        [
            ("prompt", None, True),
            ("messages", None, False),
            ("messages", True, True),
            ("prompt", False, False),
        ],
    )
    def test_the_field_decides_unless_the_option_does(self, dataset, key, continues, is_prefill):
        options = {} if continues is None else {"continue_final_message": continues}
        first, second = map(text_of, dataset({key: self.begun}, {key: ASK}, template_options=options))
        assert second == rendered(ASK, add_generation_prompt=True)
        assert first == (rendered(list(self.begun), continue_final_message=True) if is_prefill else second)

    @pytest.mark.slow
    def test_as_trl_renders_it(self, dataset):
        from trl.data_utils import apply_chat_template

        row = {"prompt": list(self.begun)}
        assert text_of(dataset(row)[0]) == apply_chat_template(row, reference())["prompt"]

    @pytest.mark.filterwarnings("ignore:.*truncated")
    @pytest.mark.parametrize("side", ["right", "left", "middle"])
    @pytest.mark.parametrize("lead", ["", LAKES * 9])
    def test_it_ends_a_truncated_prompt(self, dataset, side, lead):
        row = {"prompt": [turn("user", LAKES * 9), turn("assistant", f"{lead}The deeper one is")]}
        item = dataset(row, limit=48, truncation_side=side)[0]
        assert text_of(item).endswith("The deeper one is") and len(unpadded(item)) > 40


@pytest.mark.parametrize("given", ["", "tokenizer.json"])
def test_a_tokenizers_further_templates_are_chosen_as_transformers_chooses(dataset, tmp_path, given):
    folder = shutil.copytree(TOKENIZER, tmp_path / "tokenizer")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(SHOWS_ALL)
    (folder / "chat_template.jinja").write_text("usual {{ messages[0].content }}")
    theirs = AutoTokenizer.from_pretrained(folder)
    for row, name in [({"messages": ASK}, None), ({"messages": ASK}, "tool_use"), (tool_row("f", "a"), None)]:
        expected = theirs.apply_chat_template(
            row["messages"], tools=row.get("tools"), chat_template=name, tokenize=False
        )
        assert text_of(dataset(row, tokenizer=folder / given, chat_template=name)[0]) == expected
