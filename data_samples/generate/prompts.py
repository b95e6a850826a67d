"""prompts/: word problems with answers, as plain text and as chats, with a long tail of lengths."""

import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from data_samples.generate.prose import word_problem
from nbkit.core.files import write_text

SYSTEM = {"role": "system", "content": "Think step by step, then give the answer."}
CALCULATOR = {
    "type": "function",
    "function": {
        "name": "add",
        "parameters": {"type": "object", "properties": {"values": {"type": "array"}}},
    },
}


def steps(rng: random.Random) -> int:
    return min(36, 1 + int(rng.lognormvariate(0.9, 0.9)))


def plain(rng: random.Random) -> Iterator[dict[str, Any]]:
    for number in range(600):
        question, working, answer = word_problem(rng, steps(rng))
        yield {"id": number, "text": question, "answer": str(answer), "steps": len(working)}


def chats(rng: random.Random) -> Iterator[dict[str, Any]]:
    for number in range(400):
        messages = [SYSTEM] if rng.random() < 0.5 else []
        if rng.random() < 0.2:  # a worked example first
            question, working, answer = word_problem(rng, 1)
            reply = f"{working[0]}. The answer is {answer}."
            messages += [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
        question, _, answer = word_problem(rng, steps(rng))
        row = {"id": number, "messages": [*messages, {"role": "user", "content": question}]}
        yield row | {"ground_truth": str(answer)} | ({"tools": [CALCULATOR]} if number % 25 == 24 else {})


def write(root: Path) -> None:
    for name, rows in [("plain", plain), ("chat", chats)]:
        lines = (json.dumps(row) + "\n" for row in rows(random.Random(name)))
        write_text(root / "prompts" / f"{name}.jsonl", "".join(lines))
