import html
import re

import pytest

from nbkit import DataWarning, RLJSONLDataset
from nbkit.widgets import PromptExplorer
from tests.prompts.helpers import CHAT, PLAIN, TOKENIZER, jsonl, text_of


@pytest.mark.parametrize("path", [PLAIN, CHAT])
def test_what_is_not_struck_out_is_what_the_dataset_gives(path):
    explorer = PromptExplorer(path, max_seq_length=300)
    chart = explorer._chart.value
    explorer.limit.value = 120
    explorer.truncation_side.value = "middle"
    assert explorer.error is None and explorer._chart.value != chart
    dataset = RLJSONLDataset(path, TOKENIZER, 120, truncation_side="middle", chunk_size=1000)
    with pytest.warns(DataWarning):
        item = dataset[explorer.matches.index[0]]
    spans = re.findall(r'<span class="(\w*)"[^>]*>([^<]*)</span>', explorer._tokens.value)
    kept = "".join(text for kind, text in spans if kind != "cut")
    assert html.unescape(kept).replace("↵", "") == explorer.text == text_of(item)
    assert explorer.costs["cut"] == dataset.counts["truncated"]
    explorer.show.value = "cut"
    assert explorer.position.max == dataset.counts["truncated"]
    explorer.close()


def test_search_problems_and_text_that_looks_like_markup(tmp_path):
    markup = "<script>alert(1)</script> $x$ (日"
    rows = [{"text": "plain"}, {"text": markup}, {"text": markup}, {markup: 1}, {"text": ""}]
    explorer = PromptExplorer(jsonl(tmp_path / "a.jsonl", rows))
    assert explorer.problems["problem"].tolist() == ["duplicate", "bad line", "empty prompt"]
    explorer.search.value = "$X$ ("
    assert explorer.matches["place"].tolist() == ["line 2", "line 3"]
    for view in (explorer._tokens, explorer._record, explorer._problems):
        assert "&lt;" in view.value and "<script" not in view.value
    assert ">日</span>" in explorer._tokens.value  # three tokens, but readable
    explorer.search.value = "absent"
    assert explorer.error is None and "No prompt matches" in explorer._tokens.value
    explorer.close()


def test_a_large_file_is_sampled_and_says_so():
    explorer = PromptExplorer(PLAIN, sample=50)
    assert len(explorer.matches) == 50 and explorer.matches.index.max() > 300
    assert "random 50 of the 600" in explorer._body.children[0].value
    explorer.close()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"paths": "absent.jsonl"}, "Check the path"),
        ({"field": "absent"}, "no field"),
        ({"max_seq_length": 0}, "whole"),
    ],
)
def test_a_wrong_setting_is_a_message_in_the_panel(options, cause):
    explorer = PromptExplorer(**{"paths": PLAIN} | options)
    assert cause in str(explorer.error) and cause in explorer._messages.value
    explorer.close()
