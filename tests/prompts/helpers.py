import functools
import json

from nbkit import SAMPLES, PromptLoader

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


def indices(batches):
    return [batch["index"].tolist() for batch in batches]


def flat(batches):
    return [row for batch in indices(batches) for row in batch]


class Job:
    """Every rank of a run that goes on from epoch to epoch."""

    def __init__(self, dataset, ranks, global_batch, state=None, **options):
        self.loaders = [
            PromptLoader(dataset, global_batch // ranks, rank=rank, world_size=ranks, **options)
            for rank in range(ranks)
        ]
        if state:
            self.call("load_state_dict", json.loads(json.dumps(state)))
        self.iterators = [iter(loader) for loader in self.loaders]

    def call(self, method, *arguments):
        for loader in self.loaders:
            getattr(loader, method)(*arguments)

    def step(self):
        """The epoch and the global batch."""
        epoch = self.loaders[0].epoch
        batches = [next(iterator, None) for iterator in self.iterators]
        if batches[0] is None:
            assert not any(batches)
            self.iterators = [iter(loader) for loader in self.loaders]
            batches = [next(iterator) for iterator in self.iterators]
        assert all(len(batch["index"]) for batch in batches)
        return epoch, flat(batches)

    def epoch(self):
        """The global batches of the rest of an epoch, of which every rank has as many."""
        return [flat(batches) for batches in zip(*self.iterators, strict=True)]

    def draw(self, steps):
        return [row for _ in range(steps) for row in self.step()[1]]
