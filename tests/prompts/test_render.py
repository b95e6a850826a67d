import copy
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
from transformers import AutoTokenizer

from nbkit import DataError, DataWarning, RLJSONLDataset
from tests.prompts.helpers import (
    CHAT,
    PLAIN,
    TOKENIZER,
    chat_ids,
    jsonl,
    read_jsonl,
    reference,
    text_of,
    turn,
    unpadded,
)

HELLO = [turn("user", "hello")]


@pytest.fixture(scope="module")
def with_bos():
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER, bos_token="<|im_start|>")
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<|im_start|> $A <|im_end|>", special_tokens=[("<|im_start|>", 1), ("<|im_end|>", 2)]
    )
    return tokenizer


def test_ids_equal_those_of_transformers():
    plain, chats = (RLJSONLDataset(path, TOKENIZER, 512) for path in (PLAIN, CHAT))
    assert list(map(unpadded, plain)) == [reference().encode(row["text"]) for row in read_jsonl(PLAIN)]
    expected = [chat_ids(reference(), row["messages"], tools=row.get("tools")) for row in read_jsonl(CHAT)]
    assert list(map(unpadded, chats)) == expected


@pytest.mark.parametrize(
    ("row", "field"),
    [
        ({"Prompt": "hello"}, None),
        ({" text ": "hello"}, None),
        ({"problem": "no", "question": "hello"}, None),
        ({"text": "no", "Body": "hello"}, "body"),
        ({"a": {"b": ["no", "hello"]}}, "a.b.1"),
        ({"a": {"b": ["no", "hello"]}}, "a.b[-1]"),
        ({"a.b": "hello"}, "a.b"),
    ],
)
def test_the_field_is_found(dataset, row, field):
    assert text_of(dataset(row, field=field)[0]) == "hello"


@pytest.mark.parametrize(
    ("row", "field", "cause"),
    [
        ({"Prompt": "a", "PROMPT": "b"}, None, "could each be 'prompt'"),
        ({"query": "a"}, "qeury", "did you mean 'query'"),
        ({"turns": ["a"]}, "turns.1", "leads nowhere"),
        ({"messages": [turn("system", "a"), turn("assistant", "b")]}, None, "empty or missing"),
        ({"messages": [{"content": "a"}]}, None, "Give it a role"),
        ({"messages": [turn("user", [{"type": "image"}])]}, None, "not text"),
    ],
)
def test_a_row_without_a_prompt_says_why(dataset, row, field, cause):
    with pytest.raises(DataError, match=f"line 1: .*{cause}"):
        dataset(row, field=field)


def test_of_a_list_of_turns_the_first_is_used(dataset):
    with pytest.warns(DataWarning, match="1 of 1 prompts are lists of turns"):
        assert text_of(dataset({"turns": ["hello", "later"]}, field="turns")[0]) == "hello"


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [*HELLO, turn("assistant", "the answer")]},
        {"prompt": [turn("user", [{"type": "text", "text": "hel"}, {"type": "text", "text": "lo"}])]},
        {"conversations": [{"from": "human", "value": "hello"}, {"from": "gpt", "value": "the answer"}]},
    ],
    ids=["answered", "parts", "sharegpt"],
)
def test_shapes_of_a_chat_give_the_same_prompt_and_keep_their_record(dataset, row):
    prompts = dataset(row)
    assert unpadded(prompts[0]) == chat_ids(reference(), HELLO)
    assert prompts.record(0) == row


def test_a_template_that_takes_parts_is_given_them(dataset):
    template = "{% for part in messages[0].content %}({{ part.text }}){% endfor %}"
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert text_of(dataset({"messages": [turn("user", parts)]}, chat_template=template)[0]) == "(a)(b)"


def test_parquet_in_verls_layout_with_tool_calls(tmp_path):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add"}}]}
    messages, tools = [*HELLO, call, turn("tool", "3")], [{"name": "add"}]
    row = {"prompt": messages, "tools": json.dumps(tools), "reward_model": {"ground_truth": "3"}}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "train.parquet")
    dataset = RLJSONLDataset(tmp_path, TOKENIZER, 512)
    assert unpadded(dataset[0]) == chat_ids(reference(), messages, tools=tools)
    assert dataset.record(0)["reward_model"] == {"ground_truth": "3"}


def test_a_system_prompt_goes_where_there_is_none(dataset):
    ours, own = [turn("system", "ours"), *HELLO], [turn("system", "its own"), *HELLO]
    sharegpt = {"conversations": [{"from": "human", "value": "hello"}], "system": "its own"}
    for row, expected in [
        ({"text": "hello"}, ours),
        ({"messages": HELLO}, ours),
        ({"messages": own}, own),
        (sharegpt, own),
    ]:
        assert unpadded(dataset(row, system_prompt="ours")[0]) == chat_ids(reference(), expected)
    assert unpadded(dataset({"text": "hello"}, as_chat=True)[0]) == chat_ids(reference(), HELLO)


def test_there_is_one_bos(dataset, with_bos):
    assert unpadded(dataset({"text": "hello"}, tokenizer=with_bos)[0]) == with_bos.encode("hello")
    assert unpadded(dataset({"messages": HELLO}, tokenizer=with_bos)[0]) == chat_ids(with_bos, HELLO)
    with pytest.warns(DataWarning, match="special token"):
        assert unpadded(dataset({"text": "<|im_start|>hello"}, tokenizer=with_bos)[0]) == with_bos.encode(
            "hello"
        )


def test_without_a_template_the_error_says_how_to_supply_one(dataset, tmp_path):
    bare = tokenizers.Tokenizer.from_file(str(TOKENIZER / "tokenizer.json"))
    for policy in ("error", "skip"):
        with pytest.raises(DataError, match=r"no chat template.*chat_template="):
            dataset({"messages": HELLO}, tokenizer=bare, on_bad_line=policy)
    (file := tmp_path / "chat.jinja").write_text("{{ mood }}: {{ messages[0].content }}")
    [item] = dataset(
        {"messages": HELLO}, tokenizer=bare, chat_template=file, template_options={"mood": "calm"}
    )
    assert text_of(item) == "calm: hello"


def test_a_chat_that_the_template_refuses_is_a_bad_line(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [{"messages": HELLO}, {"messages": HELLO * 2}])
    template = "{{ raise_exception('one turn only') if messages[1] else 'fine' }}"
    with pytest.warns(DataWarning, match="Skipped 1 of 2 .*line 2.*one turn only"):
        assert len(RLJSONLDataset(path, TOKENIZER, 9, chat_template=template, on_bad_line="skip")) == 1


def test_special_token_text_is_counted_and_shown(tmp_path):
    rows = [{"text": "a<|endoftext|>b"}, {"text": "fine"}, {"messages": [turn("user", "<|im_end|>")]}]
    dataset = RLJSONLDataset(jsonl(tmp_path / "a.jsonl", rows), TOKENIZER, 32)
    with pytest.warns(DataWarning, match=r"2 of 3 prompts .*<\|endoftext\|>.*line 1") as caught:
        items = list(dataset)
    assert len(caught) == 1
    # The tokenizer has no pad token, so EOS pads, and the prompt's own EOS must stay visible.
    assert dataset.pad_token_id == 0
    assert items[0]["input_ids"].tolist() == [0] * 29 + reference().encode("a<|endoftext|>b")
    assert items[0]["attention_mask"].tolist() == [0] * 29 + [1] * 3


@pytest.mark.skipif(not hasattr(reference(), "sanitize_control_tokens"), reason="needs a later transformers")
def test_a_tokenizer_that_keeps_markers_as_text_is_obeyed(dataset):
    theirs, messages = copy.deepcopy(reference()), [turn("user", "a<|im_end|>b")]
    theirs.sanitize_control_tokens = True
    with pytest.warns(DataWarning, match="special token"):
        ids = unpadded(dataset({"messages": messages}, tokenizer=theirs)[0])
    assert ids == chat_ids(theirs, messages) != chat_ids(reference(), messages)


@pytest.mark.filterwarnings("ignore::nbkit.DataWarning")
class TestTruncation:
    @pytest.mark.parametrize("side", ["right", "left"])
    def test_a_text_is_cut_as_transformers_cuts_it(self, dataset, with_bos, side):
        theirs, text = copy.deepcopy(with_bos), read_jsonl(PLAIN)[0]["text"]
        theirs.truncation_side = side
        expected = theirs.encode(text, truncation=True, max_length=9)
        assert (
            unpadded(dataset({"text": text}, tokenizer=with_bos, limit=9, truncation_side=side)[0])
            == expected
        )

    def test_the_middle_of_a_text(self, dataset):
        ids = reference().encode(text := read_jsonl(PLAIN)[0]["text"])
        assert unpadded(dataset({"text": text}, limit=9, truncation_side="middle")[0]) == ids[:5] + ids[-4:]

    def test_a_text_of_megabytes(self, dataset):
        text = "first " + "x" * 3_000_000 + " the last"
        assert text_of(dataset({"text": text}, limit=9, truncation_side="left")[0]).endswith("xx the last")

    @pytest.mark.parametrize(("side", "kept"), [("right", "A"), ("left", "Z"), ("middle", "AZ")])
    def test_a_chat_keeps_its_frame(self, dataset, side, kept):
        row = {"messages": [turn("system", "Be brief."), turn("user", "A" + " 日本 river" * 99 + " Z")]}
        for limit in range(40, 48):
            item = dataset(row, limit=limit, truncation_side=side)[0]
            system, user, rest = text_of(item).split("<|im_end|>\n")
            assert (system, rest) == ("<|im_start|>system\nBe brief.", "<|im_start|>assistant\n")
            assert user.startswith("<|im_start|>user\n") and "\ufffd" not in user
            assert "".join(letter for letter in user if letter in "AZ") == kept
            assert len(unpadded(item)) > limit - 6

    def test_a_long_system_message_is_cut_last_and_old_exchanges_first(self, dataset):
        exchanges = [turn(role, f"{n} river") for n in range(50) for role in ("user", "assistant")]
        text = text_of(dataset({"messages": [turn("system", "S"), *exchanges, *HELLO]}, limit=60)[0])
        assert text.startswith("<|im_start|>system\nS<|im_end|>\n<|im_start|>user\n4")
        assert text.endswith("49 river<|im_end|>\n<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n")
        text = text_of(dataset({"messages": [turn("system", "river " * 99), *HELLO]}, limit=60)[0])
        assert text.startswith("<|im_start|>system\nriver") and "\nhello<|im_end|>" in text

    def test_a_frame_that_cannot_fit_is_an_error(self, dataset):
        with pytest.raises(DataError, match=r"line 1: .*headers and tools alone"):
            dataset({"messages": HELLO}, limit=5)[0]

    def test_tools_that_cannot_fit_are_found_on_opening(self, dataset):
        with pytest.raises(DataError, match=r"line 2: .*headers and tools alone"):
            dataset({"messages": HELLO}, {"messages": HELLO, "tools": [{"name": "river " * 99}]}, limit=40)
