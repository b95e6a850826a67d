import functools
import json

from nbkit import SAMPLES

TOKENIZER = SAMPLES / "tok/tokenizer"
PLAIN, CHAT = SAMPLES / "prompts/plain.jsonl", SAMPLES / "prompts/chat.jsonl"


@functools.cache
def reference():
    """The samples' tokenizer as transformers opens it. Shared, so never change it."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(TOKENIZER)


def jsonl(path, rows):
    path.write_bytes("".join(json.dumps(row) + "\n" for row in rows).encode())
    return path


def numbered(path, count, word="row"):
    return jsonl(path, [{"text": f"{word} {n}", "n": n} for n in range(count)])


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def unpadded(item):
    return item["input_ids"][item["attention_mask"] == 1].tolist()


def text_of(item):
    return reference().decode(unpadded(item))


def chat_ids(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **options)


def turn(role, content):
    return {"role": role, "content": content}
