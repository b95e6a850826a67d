import copy
import json
import random
import re

import numpy as np
import pytest
import tokenizers

from nbkit import Corpus, DataError, DataWarning, cli, tokenize
from nbkit.formats.tokenizer import Tokenizer
from nbkit.tokenizing import parts
from tests.prompts.helpers import PLAIN, TOKENIZER, jsonl, reference, turn
from tests.tokenizing.chat_styles import MARKERS, STYLES, unmarked, with_generation_tags

WORDS = ["yes", "no", " ", "  ", "\n", "\n\n", "assistant", "user", "naïve", "日本", "🙂", "42", "</think>"]
WORDS += ["<|im_end|>\n<|im_start|>assistant\n", "</s>"]
HELLO = [turn("user", "hi"), turn("assistant", "hello"), turn("user", "hello"), turn("assistant", "hi")]


@pytest.fixture(scope="module")
def tokenizer():
    """Small, with tokens such as " yes" and "\\n\\n" that straddle the edges of turns."""
    from transformers import PreTrainedTokenizerFast

    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    model.pre_tokenizer = byte_level(add_prefix_space=False)
    model.decoder = tokenizers.decoders.ByteLevel()
    model.post_processor = tokenizers.processors.ByteLevel(trim_offsets=True)
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=MARKERS, initial_alphabet=byte_level.alphabet(), show_progress=False
    )
    model.train_from_iterator(["yes no yes assistant user 42\n\n", "no\n\n\n"], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=model, eos_token="</s>")


def random_chats(seed, count, words=WORDS, calls=True):
    rng = random.Random(seed)

    def text():
        return "".join(rng.choices(words, k=rng.randint(0, 5)))

    chats = []
    for _ in range(count):
        messages = [turn("system", text())] if rng.random() < 0.3 else []
        for _ in range(rng.choice([1, 2, 3, 9])):
            question = text()
            messages.append(turn("user", question))
            while calls and rng.random() < 0.25:
                call = {"type": "function", "function": {"name": "f", "arguments": {"x": text()}}}
                messages += [turn("assistant", text()) | {"tool_calls": [call]}, turn("tool", text())]
            messages.append(turn("assistant", question if rng.random() < 0.3 else text()))
        chats.append([*messages, turn("user", text())] if rng.random() < 0.2 else messages)
    return chats


def stored(out, split="train"):
    """The ids and the mask, read with no help from nbkit."""
    shards = sorted(out.glob(f"tok/{split}/a/*.bin"))
    ids = np.concatenate([np.fromfile(path, "<u2") for path in shards])
    mask = np.concatenate([np.fromfile(path.with_suffix(".loss_mask"), bool) for path in shards])
    return ids.tolist(), mask.tolist()


def run(folder, chats, tokenizer, template=None, **options):
    rows = [chat if isinstance(chat, dict) else {"messages": chat} for chat in chats]
    folder.mkdir(exist_ok=True)
    options |= {"tokenizer": tokenizer, "chat_template": template, "val_fraction": 0, "loss_on": "assistant"}
    tokenize({"a": jsonl(folder / "a.jsonl", rows)}, folder / "out", **options)
    return stored(folder / "out")


def trained(tokenizer, ids, mask):
    """The text of each run of trained tokens."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
    return [Tokenizer(tokenizer).decode(ids[start:stop]) for start, stop in edges]


def slowly(tokenizer, chats, style):
    """Flag each byte between « and », and walk the tokens over the bytes."""
    all_ids, mask = [], []
    for chat in chats:
        shown = tokenizer.apply_chat_template(
            chat, chat_template=re.sub("([«»])", r"{{ '\1' }}", style), tokenize=False
        )
        pieces = re.split("[«»]", shown)
        flags = [number % 2 == 1 for number, piece in enumerate(pieces) for _ in piece.encode()]
        text = "".join(pieces)
        ids = tokenizer.encode(text, add_special_tokens=False)
        for spelling in tokenizer.convert_ids_to_tokens(ids):  # a character a byte
            mask.append(any(flags[: len(spelling)]))
            flags = flags[len(spelling) :]
        assert not flags
        if not text.rstrip().endswith(tokenizer.eos_token):
            ids.append(tokenizer.eos_token_id)
            mask.append(False)
        all_ids += ids
    return all_ids, mask


@pytest.mark.parametrize("name", STYLES)
def test_masks_are_those_of_a_slow_walk_over_the_bytes(tmp_path, tokenizer, name):
    chats = random_chats(name, 30) + random_chats(name, 30, calls=False)
    if name == "reasoning":  # which drops the thoughts of a last answer that the user replies to
        chats = [chat for chat in chats if chat[-1]["role"] == "assistant"]
    got = run(tmp_path, chats, tokenizer, unmarked(STYLES[name]), special_tokens="parse")
    assert got == slowly(tokenizer, chats, STYLES[name])


@pytest.mark.parametrize("name", ["chatml", "mistral", "no end token"])
def test_masks_are_those_of_transformers_where_a_template_has_markers(tmp_path, tokenizer, name):
    no_end = (
        "{% for m in messages %}<s>{% if m.role == 'assistant' %}«.{{ m.content }}»{% endif %}{% endfor %}"
    )
    template = with_generation_tags(STYLES.get(name, no_end))
    untrimmed = copy.deepcopy(tokenizer)  # transformers loses a turn that starts with a trimmed space
    untrimmed.backend_tokenizer.post_processor = None
    chats, wanted = random_chats(1, 15, WORDS[:8], calls=name in STYLES), []
    for chat in chats:
        theirs = untrimmed.apply_chat_template(
            chat, chat_template=template, return_assistant_tokens_mask=True
        )
        wanted += [
            token for token, flag in zip(theirs["input_ids"], theirs["assistant_masks"], strict=True) if flag
        ]
    ids, mask = run(tmp_path, chats, tokenizer, template)
    assert np.compress(mask, ids).tolist() == wanted != []


def test_markers_that_leave_out_the_end_token_do_not_lose_it(tmp_path, tokenizer):
    template = with_generation_tags(STYLES["chatml"].replace("<|im_end|>»", "»<|im_end|>"))
    assert trained(tokenizer, *run(tmp_path, [HELLO], tokenizer, template)) == [
        "hello<|im_end|>",
        "hi<|im_end|>",
    ]


def test_thoughts_are_trained_on_where_the_generation_prompt_leaves_no_room_for_them(tmp_path, tokenizer):
    template = (
        "{% for m in messages %}<s>{{ m.role }}{% if m.role == 'assistant' %}<think>{{ m.thoughts }}</think>"
        "{% endif %}{{ m.content }}</s>{% endfor %}"
        "{{ '<s>assistant<think></think>' if add_generation_prompt }}"
    )
    chat = [*HELLO[:3], HELLO[3] | {"thoughts": "hm"}]
    answers = trained(tokenizer, *run(tmp_path, [chat], tokenizer, template))
    assert answers == ["hello</s>", "<think>hm</think>hi</s>"]


@pytest.mark.hub
def test_smollm2(tmp_path, from_hub):
    from transformers import AutoTokenizer

    smol = from_hub(AutoTokenizer, "HuggingFaceTB/SmolLM2-135M-Instruct")
    chats = [[turn("system", "Be brief."), *chat] for chat in random_chats(2, 30, calls=False)]
    assert run(tmp_path / "1", chats, smol, special_tokens="parse") == slowly(smol, chats, STYLES["chatml"])
    assert trained(smol, *run(tmp_path / "2", [HELLO], smol)) == ["hello<|im_end|>", "hi<|im_end|>"]


def test_a_token_that_straddles_the_edge_is_trained_on_but_a_header_that_swallows_spaces_is_not(
    tmp_path, tokenizer
):
    chat = [turn("user", "no"), turn("assistant", "yes")]
    assert trained(tokenizer, *run(tmp_path / "1", [chat], tokenizer, unmarked(STYLES["plain words"]))) == [
        " yes [done]"
    ]
    greedy = copy.deepcopy(tokenizer)
    greedy.add_tokens([tokenizers.AddedToken("<|assistant|>", rstrip=True, special=True)])
    template = "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}</s>{% endfor %}"
    chat[1]["content"] = " yes"
    assert trained(greedy, *run(tmp_path / "2", [chat], greedy, template)) == ["yes</s>"]


@pytest.mark.parametrize(
    ("body", "ending", "problem"),
    [
        ("{{ m.role }}: {{ m.content }}\n", "", "no end-of-turn token"),
        ("<|head|>{{ m.role }} {{ m.content }}", "</s>", "no end-of-turn token"),
        ("{{ m.content }}{{ m.content }}</s>", "", "does not write each answer once"),
        ("{{ m.content if m.role == 'user' or loop.last }}</s>", "", "does not write each answer once"),
        (
            "{{ m.content }}</s>",
            "{{ messages | map(attribute='content') | join | length }}",
            "line 1.*message 2",
        ),
    ],
)
def test_a_template_that_hides_its_turns_is_refused(tmp_path, tokenizer, body, ending, problem):
    with pytest.raises(DataError, match=f"{problem}.*cannot be told"):
        run(tmp_path, [HELLO], tokenizer, "{% for m in messages %}" + body + "{% endfor %}" + ending)
    assert not list(tmp_path.rglob("*.bin"))


def test_completions_are_trained_on_and_rows_with_no_answer_are_bad(tmp_path, tokenizer):
    rows = [
        {"prompt": "yes?", "completion": " yes"},
        {"text": "no"},
        HELLO[:1],
        {"prompt": HELLO[:1], "completion": "no"},
    ]
    template = unmarked(STYLES["chatml"])
    with pytest.raises(DataError, match="line 2: this is plain text"):
        run(tmp_path, rows, tokenizer, template)
    with pytest.raises(DataError, match="line 2: this chat has no assistant turn"):
        run(tmp_path, rows[::2], tokenizer, template)
    with pytest.warns(DataWarning, match="skipped as bad: 2"):
        ids, mask = run(tmp_path, rows, tokenizer, template, on_bad_line="skip")
    assert trained(tokenizer, ids, mask) == [" yes</s>", "no<|im_end|>"]
    with pytest.raises(ValueError, match="no effect on 'b'"):
        tokenize({"a": tmp_path / "a.jsonl", "b": __file__}, tmp_path / "out", loss_on="assistant")
    with pytest.raises(ValueError, match="loss_on"):
        tokenize({"b": PLAIN}, tmp_path / "out", loss_on="user")


@pytest.fixture
def files(tmp_path):
    (folder := tmp_path / "chats").mkdir()
    for number in range(4):
        jsonl(folder / f"{number}.jsonl", [{"messages": chat} for chat in random_chats(number, 5)])
    return folder


def contents(out, pattern):
    return {path.relative_to(out): path.read_bytes() for path in out.glob(f"tok/*/a/{pattern}")}


@pytest.mark.filterwarnings("ignore:.*it is made again")
def test_the_option_changes_masks_alone_and_leaves_none_stale(tmp_path, files, tokenizer, monkeypatch):
    monkeypatch.setattr(parts, "SHARD_TOKENS", 500)
    monkeypatch.setattr(parts, "PART_BYTES", 3000)
    monkeypatch.setenv("RAYON_NUM_THREADS", "2")
    out, style = tmp_path / "out", STYLES["gemma"]
    options = {"tokenizer": tokenizer, "chat_template": unmarked(style), "val_fraction": 0.3}
    options["special_tokens"] = "parse"
    tokenize({"a": files}, out, **options)
    plain = contents(out, "*")
    tokenize({"a": files}, out, **options, loss_on="assistant")
    assert contents(out, "*.bin").items() <= plain.items()
    assert len(Corpus(out).shards("a")) > 1
    chats = [chat for number in range(4) for chat in random_chats(number, 5)]
    answers = trained(tokenizer, *stored(out)) + trained(tokenizer, *stored(out, "val"))
    assert sorted(answers) == sorted(trained(tokenizer, *slowly(tokenizer, chats, style)))

    masked = contents(out, "*")
    (out / "tok/val/a/00000.loss_mask").unlink()
    tokenize({"a": files}, out, **options, loss_on="assistant")
    assert contents(out, "*") == masked
    tokenize({"a": files}, out, **options)
    assert contents(out, "*") == plain


def test_an_interrupted_run_goes_on(tmp_path, files, tokenizer, monkeypatch):
    options = {"tokenizer": tokenizer, "chat_template": unmarked(STYLES["chatml"]), "loss_on": "assistant"}
    monkeypatch.setattr(parts, "PART_BYTES", sum(file.stat().st_size for file in files.iterdir()) // 4)
    monkeypatch.setenv("RAYON_NUM_THREADS", "2")
    options["val_fraction"] = 0
    tokenize({"a": files}, tmp_path / "whole", **options)
    calls, write = [], parts.Part.write

    def until_interrupted(done):
        if len(calls) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(
        parts.Part, "write", lambda part, _: calls.append(part) or write(part, until_interrupted)
    )
    with pytest.raises(KeyboardInterrupt):
        tokenize({"a": files}, tmp_path / "out", **options)
    assert not (tmp_path / "out/tok/train").exists()
    tokenize({"a": files}, tmp_path / "out", **options)
    assert len(calls) == 5
    assert contents(tmp_path / "out", "*") == contents(tmp_path / "whole", "*")


def test_the_flag(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [{"prompt": "Two and two?", "completion": " Four."}])
    flags = ["--tokenizer", str(TOKENIZER), "--val-fraction", "0", "--loss-on", "assistant"]
    assert cli.main(["tokenize", str(path), "-o", str(tmp_path / "out"), *flags]) == 0
    assert trained(TOKENIZER, *stored(tmp_path / "out")) == [" Four." + reference().eos_token]


def test_an_answer_of_weight_zero_is_not_trained_on(tmp_path, tokenizer):
    template, chat = unmarked(STYLES["chatml"]), [HELLO[0], HELLO[1] | {"weight": 0}, *HELLO[2:]]
    assert trained(tokenizer, *run(tmp_path, [chat], tokenizer, template)) == ["hi<|im_end|>"]
    with pytest.raises(DataError, match=r'weight 0.*loss_on="assistant"'):
        tokenize({"b": tmp_path / "a.jsonl"}, tmp_path / "out", chat_template=template)
    with pytest.raises(DataError, match="only assistant turns of weight 0"):
        run(tmp_path / "none", [chat[:2]], tokenizer, template)


CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": "42"}}}
USING_A_TOOL = [HELLO[0], turn("assistant", "") | {"tool_calls": [CALL, CALL]}, turn("tool", "hi"), HELLO[1]]


@pytest.mark.parametrize(
    ("row", "change", "dropped"),
    [
        ([HELLO[0], HELLO[1] | {"reasoning_content": "hi"}], ("", ""), "drops the last answer's reasoning"),
        (
            [HELLO[0], turn("assistant", "<think>hi</think>42")],
            ("«{{ m.content", "«{{ m.content.split('</think>')[-1]"),
            "drops the last answer's reasoning",
        ),
        (USING_A_TOOL, ("m.tool_calls or []", "(m.tool_calls or [])[:1]"), "drops tool call 2 of message 2"),
        (
            USING_A_TOOL,
            ("in messages", "in messages if m.role != 'tool'"),
            "drops the tool's result in message 3",
        ),
        (
            [turn("system", "no"), HELLO[0], turn("assistant", "42")],
            ("«{{ m.content", "«{{ m.content if messages[0].role != 'system'"),
            "drops the last answer",
        ),
        ({"messages": HELLO, "tools": [CALL]}, ("", ""), "never reads the chat's tools"),
    ],
)
@pytest.mark.parametrize("loss_on", ["all", "assistant"])
def test_a_template_may_not_drop_what_is_to_be_learnt(tmp_path, tokenizer, row, change, dropped, loss_on):
    (template := tmp_path / "mine.jinja").write_text(unmarked(STYLES["chatml"].replace(*change)))
    path = jsonl(tmp_path / "a.jsonl", [HELLO, row])
    with pytest.raises(DataError, match=rf"line 2: the chat template .*mine\.jinja {dropped}"):
        tokenize({"a": path}, tmp_path / "out", tokenizer=tokenizer, chat_template=template, loss_on=loss_on)


@pytest.mark.parametrize("name", ["chatml", "llama 3", "mistral"])
def test_messages_that_spell_special_tokens_stay_text(tmp_path, tokenizer, name):
    chats = random_chats(3, 30)
    ids, mask = run(tmp_path, chats, tokenizer, unmarked(STYLES[name]))
    # The same chats with ¦ for each <, which spell nothing, have just the template's own special tokens.
    harmless = json.loads(json.dumps(chats).replace("<", "¦"))
    wanted, wanted_mask = slowly(tokenizer, harmless, STYLES[name])
    assert [token for token in ids if token < len(MARKERS)] == [
        token for token in wanted if token < len(MARKERS)
    ]
    assert tokenizer.decode(ids) == tokenizer.decode(wanted).replace("¦", "<")

    def texts(*stored):
        return [text.replace("¦", "<") for text in trained(tokenizer, *stored)]

    assert texts(ids, mask) == texts(wanted, wanted_mask)
