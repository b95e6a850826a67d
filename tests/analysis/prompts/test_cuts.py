"""Every word of these chats is different, so where a word is shown says whether the cut is the loader's."""

import random
import re

import pytest
import tokenizers

from nbkit import DataError, RLJSONLDataset
from nbkit.analysis.prompts.cuts import stretches
from nbkit.prompts.index import Rows
from nbkit.prompts.render import Renderer
from nbkit.prompts.truncate import SIDES
from tests.prompts.helpers import TOKENIZER, jsonl, reference, turn, unpadded

pytestmark = pytest.mark.filterwarnings("ignore::nbkit.DataWarning")

TRIMMING = "{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content | trim }}<|im_end|>{% endfor %}A:"


def chats(repetitive):
    rng = random.Random(0)
    for turns in (1, 3, 9, 25):
        roles = ["system"] * (turns > 1) + ["user", "assistant"] * (turns // 2) + ["user"]
        if turns == 9:
            roles.insert(3, "system")
        messages = []
        for number, role in enumerate(roles):
            count = rng.choice([2, 12, 60]) if turns > 1 else 90
            words = [
                "the" if repetitive else f"{rng.choice(['w', '日', 'é'])}{number}x{n}" for n in range(count)
            ]
            messages.append(turn(role, "".join(word + rng.choice([" ", " ", "\n\n"]) for word in words)))
        yield {"messages": messages}


def text_of(parts):
    return "".join(piece.text for part in parts for piece in part.pieces)


def shown_and_loaded(path, tokenizer, side, **options):
    renderer = Renderer(tokenizer, **options)
    rows = Rows(path)
    for limit in (12, 70, 150, 400, 900):
        for row in range(len(rows)):
            prompt = renderer.read(rows[row])
            prompt = renderer.with_content(prompt, prompt.content)
            parts = stretches(prompt, limit, side, renderer)
            dataset = RLJSONLDataset(path, renderer.tokenizer, limit, truncation_side=side, **options)
            if parts is None:
                with pytest.raises(DataError, match="alone take more"):
                    dataset[row]
                continue
            ids = [token for part in parts if part.is_kept for piece in part.pieces for token in piece.ids]
            assert ids == unpadded(dataset[row])
            yield prompt, parts


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("repetitive", [False, True])
def test_the_kept_tokens_are_the_loaders_and_with_the_rest_they_make_the_whole(tmp_path, side, repetitive):
    path = jsonl(tmp_path / "a.jsonl", [*chats(repetitive), {"text": "one two three " * 50}])
    most_cuts = 0
    for prompt, parts in shown_and_loaded(path, TOKENIZER, side):
        assert text_of(parts) == prompt.text
        most_cuts = max(most_cuts, sum(not part.is_kept for part in parts))
    assert most_cuts > 5


@pytest.mark.parametrize("side", SIDES)
def test_a_cut_among_repeated_words_is_shown_on_its_own_side(tmp_path, side):
    path = jsonl(tmp_path / "a.jsonl", [{"messages": [turn("user", " the" * 500)]}])
    for _, parts in shown_and_loaded(path, TOKENIZER, side):
        if len(parts) > 1:
            before, _, after = (text_of([part]).count(" the") for part in parts)
            assert {"right": after == 0, "left": before == 0, "middle": before - after in (0, 1)}[side]


@pytest.mark.parametrize("side", SIDES)
def test_a_template_that_trims_and_a_tokenizer_that_adds_spaces(tmp_path, side):
    rows = list(chats(repetitive=False))
    model = tokenizers.SentencePieceBPETokenizer()
    texts = [message["content"] for row in rows for message in row["messages"]]
    special = ["<unk>", "<|im_start|>", "<|im_end|>"]
    model.train_from_iterator(
        [*texts, "system user assistant A:"], 60, special_tokens=special, show_progress=False
    )
    path = jsonl(tmp_path / "a.jsonl", rows)
    for tokenizer in (reference(), tokenizers.Tokenizer.from_str(model.to_str())):
        for prompt, parts in shown_and_loaded(path, tokenizer, side, chat_template=TRIMMING):
            assert re.sub(r"\s", "", text_of(parts)) == re.sub(r"\s", "", prompt.text)
