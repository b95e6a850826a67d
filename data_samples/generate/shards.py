"""tok/: a small tokenizer, and train and val shards of fourteen sources."""

import json
import random
from collections.abc import Callable
from pathlib import Path

import numpy as np

from data_samples.generate import code, prose
from data_samples.generate.grammar import Grammar, expand
from nbkit.core.files import write_text, writing
from nbkit.formats.tokenizer import Tokenizer

VOCAB_SIZE = 1024
SHARD_TOKENS = 100_000
VAL_DOCUMENTS = 48

# How to make a document, and how many to train on.
SOURCES: dict[str, tuple[Grammar | Callable[[random.Random], str], int]] = {
    "code_c": (code.C, 140),
    "code_go": (code.GO, 220),
    "code_javascript": (code.JAVASCRIPT, 330),
    "code_markdown": (code.MARKDOWN, 300),
    "code_python": (code.PYTHON, 900),
    "code_rust": (code.RUST, 150),
    "code_shell": (code.SHELL, 340),
    "code_typescript": (code.TYPESCRIPT, 300),
    "english": (prose.ENGLISH, 1700),
    "math": (prose.mathematics, 800),
    "synth_agent_v2": (prose.AGENT, 220),
    "synth_grounded": (prose.grounded, 300),
    "synth_reasoning": (prose.reasoning, 230),
    "synth_tools": (prose.tool_calls, 240),
}

CHAT_TEMPLATE = """\
{% if tools %}<|im_start|>system
You may call these tools: {{ tools | tojson }}<|im_end|>
{% endif %}
{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content or "" }}
{%- for call in message.tool_calls or [] %}
<tool_call>{{ call.function | tojson }}</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def documents(source: str) -> dict[str, list[str]]:
    """The texts of each split. No two are the same."""
    (maker, count), rng = SOURCES[source], random.Random(source)
    texts: dict[str, None] = {}
    while len(texts) < VAL_DOCUMENTS + count:
        texts[maker(rng) if callable(maker) else expand("«document»", maker, rng)] = None
    return {"val": list(texts)[:VAL_DOCUMENTS], "train": list(texts)[VAL_DOCUMENTS:]}


def write(root: Path) -> None:
    corpus = {source: documents(source) for source in SOURCES}
    training = (text for splits in corpus.values() for text in splits["train"])
    tokenizer = Tokenizer.train(training, VOCAB_SIZE, ["<|im_start|>", "<|im_end|>"])
    tokenizer.save(root / "tok/tokenizer", chat_template=CHAT_TEMPLATE)
    meta = {"format": 1, "eos_id": 0, "dtype": "uint16", "delimiter": "after"}
    meta |= {"vocab_size": tokenizer.vocab_size, "tokenizer": "tokenizer"}
    write_text(root / "tok/meta.json", json.dumps(meta, indent=2) + "\n")
    for source, splits in corpus.items():
        for split, texts in splits.items():
            shards: list[list[int]] = [[]]
            for ids in tokenizer.encode(texts):
                if len(shards[-1]) >= SHARD_TOKENS:
                    shards.append([])
                shards[-1] += [*ids, 0]
            for number, tokens in enumerate(shards):
                with writing(root / "tok" / split / source / f"{number:05}.bin") as file:
                    file.write(np.array(tokens, "<u2").tobytes())
