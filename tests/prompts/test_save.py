import datetime
import json

import pyarrow.parquet
import pytest

from nbkit import DataError, DataWarning, RLJSONLDataset
from tests.prompts.helpers import (
    CHAT,
    PLAIN,
    TOKENIZER,
    chat_ids,
    jsonl,
    read_jsonl,
    reference,
    turn,
    unpadded,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*were truncated")


def read(path):
    return read_jsonl(path) if path.suffix == ".jsonl" else pyarrow.parquet.read_table(path).to_pylist()


def saved(rows, path, layout="trl", limit=512, **options):
    RLJSONLDataset(rows, TOKENIZER, limit, **options).save(path, layout)
    return read(path)


@pytest.mark.filterwarnings("ignore:.*have tools")
@pytest.mark.parametrize(
    ("source", "side", "name", "layout"),
    [
        (CHAT, "right", "a.jsonl", "trl"),
        (CHAT, "middle", "a.parquet", "verl"),
        (PLAIN, "left", "a.parquet", "trl"),
        (PLAIN, "right", "a.jsonl", "verl"),
    ],
)
def test_a_trainer_that_renders_the_saved_chats_gets_the_loaders_ids(tmp_path, source, side, name, layout):
    options = {"system_prompt": "Be brief.", "truncation_side": side, "chunk_size": 30}
    dataset = RLJSONLDataset(source, TOKENIZER, 250, **options).select(range(80))
    with pytest.warns(DataWarning, match=r"\d+ of 80 prompts were truncated to max_seq_length=250"):
        dataset.save(tmp_path / name, layout)
    expected = [unpadded(item) for item in dataset]
    rows = read(tmp_path / name)
    assert [chat_ids(reference(), row["prompt"], tools=row.get("tools")) for row in rows] == expected
    assert [unpadded(item) for item in RLJSONLDataset(tmp_path / name, TOKENIZER, 250)] == expected


@pytest.mark.parametrize("side", ["right", "left", "middle"])
def test_saved_texts_fit_and_are_the_originals_ends(tmp_path, side):
    texts = [row["text"] for row in read_jsonl(PLAIN)[:50]] + ["日本語🙂" * n for n in range(1, 12)]
    rows = saved([{"question": text} for text in texts], tmp_path / "a.jsonl", limit=21, truncation_side=side)
    for text, row in zip(texts, rows, strict=True):
        cut, whole = row["prompt"], len(reference().encode(text))
        assert min(whole, 15) <= len(reference().encode(cut)) <= 21
        splits = {"right": [len(cut)], "left": [0], "middle": range(len(cut) + 1)}[side]
        assert any(text.startswith(cut[:at]) and text.endswith(cut[at:]) for at in splits)


ASKED = [turn("user", "2+2?")]


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({"question": "2+2?", "answer": "4"}, {}, {"prompt": "2+2?", "answer": "4"}),
        ({"a": "x", "b": "y", "n": 1}, {"field": ["a", "b"]}, {"prompt": "x\ny", "n": 1}),
        ({"messages": [*ASKED, turn("assistant", "4")]}, {}, {"prompt": ASKED, "answer": "4"}),
        (
            {"messages": [*ASKED, turn("assistant", "It is 4.")], "answer": 4},
            {},
            {"prompt": ASKED, "answer": 4, "assistant_answer": "It is 4."},
        ),
        (
            {"conversations": [{"from": "human", "value": "2+2?"}], "system": "Add."},
            {"system_prompt": "Unused."},
            {"prompt": [turn("system", "Add."), *ASKED]},
        ),
        ({"text": "a", "day": datetime.date(2020, 1, 2)}, {}, {"prompt": "a", "day": "2020-01-02"}),
        ({"q": "x", "prompt": "y"}, {"field": "q"}, {"prompt": "x", "original_prompt": "y"}),
        ({"d": {"q": "x", "a": 1}}, {"field": "d.q"}, {"prompt": "x", "d": {"q": "x", "a": 1}}),
    ],
)
def test_the_answer_and_the_other_fields_lie_beside_the_prompt(tmp_path, row, options, expected):
    assert saved([row], tmp_path / "a.jsonl", **options) == [expected | {"index": 0}]


def test_a_saved_prompt_carries_its_number_in_the_dataset_beside_any_of_its_own(tmp_path):
    dataset = RLJSONLDataset([{"text": word, "index": word} for word in "abc"], TOKENIZER, 9).select([2, 0])
    dataset.save(tmp_path / "a.jsonl")
    expected = [{"prompt": word, "original_index": word, "index": n} for n, word in enumerate("ca")]
    assert read(tmp_path / "a.jsonl") == saved(tmp_path / "a.jsonl", tmp_path / "b.jsonl") == expected


def tool_chat(**arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"messages": [*ASKED, turn("assistant", "") | {"tool_calls": [call]}, turn("tool", "4")]}


def with_tool(**properties):
    return {"messages": ASKED, "tools": [{"name": "f", "parameters": {"properties": properties}}]}


@pytest.mark.filterwarnings("ignore:.*(have tools|is null)")
@pytest.mark.parametrize("layout", ["trl", "verl"])
@pytest.mark.parametrize(
    "rows",
    [
        [tool_chat(a=1)],  # its other messages would gain tool_calls
        [with_tool(a=1), with_tool(b=1)],
        [with_tool(a=1, b=1), with_tool(b=1, a=1)],
        [with_tool(a=1), with_tool(a=0.5)],
    ],
)
def test_chats_that_parquet_would_change_are_refused_and_jsonl_keeps_them(tmp_path, rows, layout):
    with pytest.raises(DataError, match=r"render them differently\. Save as \.jsonl"):
        saved(rows, tmp_path / "a.parquet", layout)
    kept = saved(rows, tmp_path / "a.jsonl", layout)
    assert [row["prompt"] for row in kept] == [row["messages"] for row in rows]
    assert repr([row.get("tools") for row in kept]) == repr([row.get("tools") for row in rows])


def test_verls_layout_is_made_or_kept(tmp_path):
    path = jsonl(tmp_path / "sums.jsonl", [{"question": "2+2?", "answer": "4", "level": 1}])
    [row] = saved(path, tmp_path / "a.parquet", "verl", as_chat=True)
    assert row == {
        "data_source": "sums",
        "prompt": ASKED,
        "reward_model": {"style": "rule", "ground_truth": "4"},
        "extra_info": {"index": 0, "answer": "4", "level": 1},
    }
    own = row | {"ability": "math", "data_source": "x/y", "extra_info": {"index": 7, "split": "train"}}
    assert saved([own], tmp_path / "b.parquet", "verl") == [own]


@pytest.mark.parametrize(
    ("row", "layout", "options", "notice"),
    [
        ({"text": "a", "answer": 1}, "verl", {}, "verl reads only chats"),
        ({"messages": ASKED}, "verl", {}, "ground_truth is null"),
        ({"prompt": [*ASKED, turn("assistant", "It is")]}, "trl", {}, "or a prefill"),
        ({"messages": ASKED}, "trl", {"chat_template": "{{ messages[0].content }}"}, "same chat_template"),
    ],
)
def test_what_a_trainer_would_see_differently_is_said(tmp_path, row, layout, options, notice):
    with pytest.warns(DataWarning, match=notice):
        saved([row], tmp_path / "a.jsonl", layout, **options)


def test_parquet_takes_columns_and_types_that_come_late(tmp_path):
    rows = [{"text": "a", "n": None, "d": {"x": 1}}] * 5 + [{"text": "b", "n": 2, "d": {"y": "z"}, "e": b"1"}]
    first, *_, last = saved(rows, tmp_path / "a.parquet", chunk_size=2)
    assert first == {"prompt": "a", "n": None, "d": {"x": 1, "y": None}, "e": None, "index": 0}
    assert last == {"prompt": "b", "n": 2, "d": {"x": None, "y": "z"}, "e": b"1", "index": 5}


@pytest.mark.parametrize(
    ("last", "name", "layout", "cause"),
    [
        ({"text": "b", "n": "one"}, "a.parquet", "trl", "cannot hold the field 'n'"),
        ({"text": "b", "n": 2**70}, "a.parquet", "trl", "cannot hold the field 'n'"),
        ({"text": "b", "d": {}}, "a.parquet", "trl", "Save as .jsonl"),
        ({"messages": ASKED}, "a.jsonl", "trl", "record 5: some prompts are chats"),
        ({"text": "b"}, "a.csv", "trl", "must end in .jsonl or .parquet"),
        ({"text": "b"}, "a.jsonl", "TRL", "did you mean 'trl'"),
    ],
)
def test_a_failed_save_leaves_the_old_file(tmp_path, last, name, layout, cause):
    (tmp_path / name).write_text("old")
    with pytest.raises(ValueError, match=cause):
        saved([{"text": "a", "n": 1}] * 4 + [last], tmp_path / name, layout, chunk_size=2)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [(name, "old")]


def test_a_dataset_is_not_saved_over_its_own_file(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [{"text": "a"}])
    with pytest.raises(DataError, match="another name"):
        saved(path, path)
    assert json.loads(path.read_text()) == {"text": "a"}


def test_verl_gets_a_ground_truth_under_any_usual_name(tmp_path):
    rows = [{"problem": "What is 2 + 2?", "expected_answer": "4"}]
    RLJSONLDataset(rows, TOKENIZER, 64, as_chat=True).save(tmp_path / "out.jsonl", layout="verl")
    assert json.loads((tmp_path / "out.jsonl").read_text())["reward_model"]["ground_truth"] == "4"
