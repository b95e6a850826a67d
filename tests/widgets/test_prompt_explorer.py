import html
import itertools
import re

import pytest

from nbkit import DataError, DataWarning, RLJSONLDataset
from nbkit.plots.style import rule_of
from nbkit.widgets import PromptExplorer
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
)


@pytest.mark.parametrize("path", [PLAIN, CHAT])
def test_what_is_not_struck_out_is_what_the_dataset_gives(path):
    explorer = PromptExplorer(path, max_seq_length=300)
    explorer.limit.value = 120
    explorer.truncation_side.value = "middle"
    assert explorer.error is None
    dataset = RLJSONLDataset(path, TOKENIZER, 120, truncation_side="middle", chunk_size=1000)
    with pytest.warns(DataWarning):
        item = list(dataset)[explorer.matches.index[0]]
    spans = re.findall(r'<span class="(\w*)" title[^>]*>([^<]*)</span>', explorer._tokens.value)
    kept = "".join(text for kind, text in spans if kind != "cut")
    assert html.unescape(kept).replace("↵", "") == explorer.text == text_of(item)
    assert explorer.costs["cut"] == dataset.counts["truncated"]
    explorer.show.value = "cut"
    assert explorer.position.max == dataset.counts["truncated"]


def test_the_limit_is_as_typed_or_dragged_and_the_chart_is_drawn_only_for_room():
    explorer = PromptExplorer(CHAT, sample=30)
    scene = explorer._chart._scene
    explorer._chart.value = 101
    assert explorer.limit.value == 101
    explorer.limit.value = 99
    assert explorer._chart.value == 99 and explorer._chart._scene is scene
    explorer.limit.value = 8192
    assert explorer.limit.value == explorer._chart.value == 8192
    assert explorer._chart._scene["axes"][0]["rule"]["scale"][-1] > 8192
    explorer.limit.value = 99
    assert explorer._chart._scene["axes"][0]["rule"]["scale"] == scene["axes"][0]["rule"]["scale"]


@pytest.mark.filterwarnings("ignore::nbkit.DataWarning")
def test_it_says_what_the_dataset_does_at_every_limit():
    rows = [{"messages": [turn("user", f"Halve {n}.")], "answer": n} for n in range(20)]
    rows += [
        {"messages": [turn("user", "river " * size)], "answer": 1 if size > 40 else None} for size in (30, 60)
    ]
    explorer = PromptExplorer(rows)
    explorer._chart.show = lambda figure: None  # drawing it would take most of the time
    for overlong, limit in itertools.product([None, "truncate", "drop", "error"], [5, 14, 30, 55, 200]):
        explorer.overlong.value, explorer.limit.value = overlong or "by default", limit
        said = {
            fate: int(count) for count, fate in re.findall(r"(\d+) (cut|dropped)", explorer._summary.value)
        }
        saved = len(rows) - sum(map(int, re.findall(r"(\d+) (?:refused|dropped)", explorer._summary.value)))
        assert f"Save writes <b>{saved}</b>" in explorer._to_save.value
        try:
            dataset = RLJSONLDataset(rows, TOKENIZER, limit, overlong=overlong)
            list(dataset)
        except DataError:
            assert "will refuse" in explorer._summary.value
        else:
            assert "will refuse" not in explorer._summary.value
            assert (said.get("cut", 0), said.get("dropped", 0)) == (
                dataset.counts["truncated"],
                dataset.counts["dropped"],
            )


def test_the_rules_reading_is_exact_and_one_giant_leaves_a_usable_scale(tmp_path):
    words = " ".join(f"w{n}" for n in range(20_000))
    path = jsonl(tmp_path / "a.jsonl", [*read_jsonl(CHAT)[:99], {"messages": [turn("user", words)]}])
    explorer = PromptExplorer(path, max_seq_length=1000, overlong="truncate")
    lengths, axes = explorer.matches["tokens"], explorer.figure().axes[0]
    for limit in range(1, 600):
        reading = [text for start, text in rule_of(axes).readings if start <= limit][-1]
        assert int(reading.split()[0]) == (lengths > limit).sum()
    axes.figure.draw_without_rendering()
    (near, _), (far, _) = axes.transData.transform([(100, 1), (200, 1)])
    assert far - near > 30

    before, folded = explorer._tokens.value.split("more tokens kept")[1:][0].split("more tokens removed")
    seen = re.sub(r"<[^>]*>", "", before.partition("</details>")[2])
    last_kept = re.findall(r"w\d+ ", explorer.text)[-1]
    assert last_kept + f"w{int(last_kept[1:]) + 1} " in seen  # both sides of the cut are in sight
    assert "w19999" in re.sub(r"<[^>]*>", "", folded.partition("</details>")[2])


def test_search_and_text_that_looks_like_markup(tmp_path):
    markup = "<script>alert(1)</script> $x$ (日"
    chat = {"messages": [turn("user", "a"), turn("assistant", "b<|im_end|>"), turn("user", "c")]}
    rows = [{"text": "plain"}, {"text": markup}, {"text": markup}, {markup: 1}, {"text": ""}, chat]
    explorer = PromptExplorer(jsonl(tmp_path / "a.jsonl", rows))
    assert explorer.problems["problem"].tolist() == ["duplicate", "bad line", "empty prompt", "special token"]
    explorer.search.value = "$X$ ("
    assert explorer.matches["place"].tolist() == ["line 2", "line 3"]
    assert ">日</span>" in explorer._tokens.value  # three tokens, but readable
    for show in ("longest first", "bad line"):
        explorer.show.value = show
        for view in (explorer._tokens, explorer._record):
            assert "&lt;" in view.value and "<script" not in view.value
    explorer.show.value, explorer.search.value = "in file order", "<|im_end|>"
    assert explorer.matches["place"].tolist() == ["line 6"]
    explorer.search.value = "absent"
    assert explorer.error is None and "No prompt matches" in explorer._tokens.value


def test_every_problem_can_be_opened(tmp_path):
    rows = [{"text": "fine"}, *({"other": f"<{n}>"} for n in range(60)), {"text": " "}]
    explorer = PromptExplorer(jsonl(tmp_path / "a.jsonl", rows), on_bad_line="skip")
    assert "61 rows with a problem" in explorer._verdict.value
    assert explorer.show.options[-2:] == (("bad line (60)", "bad line"), ("empty prompt (1)", "empty prompt"))
    explorer.show.value = "bad line"
    for number in range(60):
        explorer._list.position = number + 1
        assert f"&lt;{number}&gt;" in explorer._tokens.value
    assert [row["place"] for row in explorer._list._page["rows"]] == [f"line {n}" for n in range(52, 62)]
    explorer.show.value = "empty prompt"
    assert "line 62, empty prompt" in explorer._tokens.value and explorer.error is None


def test_the_list_leaves_out_an_opening_that_the_prompts_share():
    rows = [{"text": f"Solve this problem with care: {word}"} for word in ("apes", "ants", "bees")]
    explorer = PromptExplorer(rows, TOKENIZER, system_prompt="Be brief.")
    explorer.show.value = "in file order"
    assert [row["text"] for row in explorer._list._page["rows"]] == ["… apes", "… ants", "… bees"]


def test_plain_prompts_with_a_chat_template_are_offered_as_chat():
    for path, options, is_offered in [
        (PLAIN, {}, True),
        (PLAIN, {"as_chat": True}, False),
        (CHAT, {}, False),
    ]:
        explorer = PromptExplorer(path, sample=5, **options)
        assert ("as_chat=True" in explorer._body.children[0].value) == is_offered


def test_a_large_file_is_sampled_and_says_so():
    explorer = PromptExplorer(PLAIN, sample=50)
    assert len(explorer.matches) == 50 and explorer.matches.index.max() > 300
    assert re.search("No duplicates.* in this sample, of 50 rows", explorer._verdict.value)
    assert "in this sample" not in PromptExplorer(PLAIN)._verdict.value


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"paths": "absent.jsonl"}, "Check the path"),
        ({"field": "absent"}, "no field"),
        ({"max_seq_length": 0}, "whole"),
        ({"on_bad_lines": "skip"}, "did you mean"),
        ({"overlong": "cut"}, "one of"),
    ],
)
def test_a_wrong_setting_is_a_message_in_the_panel(options, cause):
    explorer = PromptExplorer(**{"paths": PLAIN} | options)
    assert cause in str(explorer.error) and cause in explorer._whole.messages.value


def test_save_writes_every_row_as_the_controls_say_and_asks_before_replacing(tmp_path):
    explorer = PromptExplorer(PLAIN, max_seq_length=300, sample=20, as_chat=True)
    explorer.limit.value, explorer.overlong.value = 120, "drop"
    saver, path = explorer._saver, tmp_path / "out.jsonl"
    saver.path.value = str(path)
    saver.button.click()
    chats = [[turn("user", row["text"])] for row in read_jsonl(PLAIN)]
    fitting = [chat for chat in chats if len(chat_ids(reference(), chat)) <= 120]
    assert [row["prompt"] for row in read_jsonl(path)] == fitting
    assert f"Saved {len(fitting)} of 600 rows" in saver.done.value
    explorer._layout.value = "verl"
    for _ in "double click":
        saver.button.click()
    assert "reward_model" not in read_jsonl(path)[0]
    saver.replace.click()
    assert "reward_model" in read_jsonl(path)[0]


@pytest.mark.parametrize("sample", [3, 100])
def test_save_leaves_out_the_rows_with_a_problem_and_counts_against_the_files(tmp_path, sample):
    first = [{"text": "river " * 50}, {"text": "a"}, {"text": ""}, {"text": "b", "answer": 1}]
    second = [{"text": "a", "answer": 1}, {"text": "b", "answer": 2}, {"text": "c <|im_end|>"}, {"text": "d"}]
    paths = [jsonl(tmp_path / "a.jsonl", first), jsonl(tmp_path / "b.jsonl", second)]
    explorer = PromptExplorer(paths, max_seq_length=20, overlong="drop", sample=sample)
    assert ("3 rows in this sample" if sample == 3 else "<b>2</b> of 8 rows") in explorer._to_save.value
    saver, path = explorer._saver, tmp_path / "out.jsonl"
    saver.path.value = str(path)
    saver.button.click()
    assert read_jsonl(path) == [{"prompt": "a", "answer": 1, "index": 0}, {"prompt": "d", "index": 1}]
    assert "Saved 2 of 8 rows" in saver.done.value and "too long 1" in saver.done.value
    explorer._cleans.value, saver.path.value = False, str(tmp_path / "all.jsonl")
    saver.button.click()
    assert len(read_jsonl(tmp_path / "all.jsonl")) == 6


def test_a_benchmarks_items_are_a_problem_and_any_row_can_be_kept_or_left_out_by_hand(tmp_path):
    items = [
        "How many goats are left if four of them go over the hill at dawn?",
        "A potter fires nine jars each week and breaks two, so what remains after a month?",
    ]
    rows = [{"text": ""}, {"text": "a"}, {"text": f"Solve: {items[0]}"}, {"text": items[1]}, {"text": "b"}]
    explorer = PromptExplorer(
        rows, max_seq_length=99, against=[{"q": item} for item in items], against_field="q"
    )
    assert explorer.problems["problem"].tolist() == ["empty prompt", "in the benchmark", "in the benchmark"]
    for explorer.show.value in ("in the benchmark", "in file order"):
        explorer._toggle.click()
    assert "<b>2</b> of 5 rows" in explorer._to_save.value and "by hand 1" in explorer._to_save.value
    explorer._saver.path.value = str(tmp_path / "out.jsonl")
    explorer._saver.button.click()
    assert [row["prompt"] for row in read_jsonl(tmp_path / "out.jsonl")] == [f"Solve: {items[0]}", "b"]
