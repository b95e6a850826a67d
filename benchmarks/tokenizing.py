"""`tokenize` beside the bare tokenizer and its peers, at two sizes, on one long document, and on chats.

pip install -r benchmarks/requirements.txt
python -m benchmarks.tokenizing [--megabytes 200] [--tokenizer NAME] [--chat-tokenizer NAME]

The text is the Python code that is installed. Each run has a fresh process, and is timed from when its
tokenizer object exists, so it pays for loading its engine. gigatoken writes nothing but the ids, with no
split, index or origins. The slow ways get a tenth of the text.
"""

import argparse
import itertools
import json
import shutil
import sysconfig
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import tokenizers

import nbkit
from benchmarks.measure import Measured, in_fresh_process, machine

CHATS = 40_000
Job = Callable[[], object]


def installed_code(size: int) -> Iterator[str]:
    """About `size` characters, from all over the packages. It repeats only if there is too little."""
    paths = sorted(Path(sysconfig.get_path("purelib")).rglob("*.py"), key=lambda path: path.name[::-1])
    for path in itertools.cycle(paths):
        text = path.read_text("utf-8", "ignore")
        if 200 < len(text) < 200_000:
            yield text
            size -= len(text)
            if size <= 0:
                return


def chats() -> Iterator[list[dict[str, str]]]:
    """Questions and answers of 300 characters each, no two alike."""
    texts = installed_code(1200 * CHATS)
    pieces = (text[at : at + 300] for text in texts for at in range(0, len(text) - 300, 300))
    filled = (piece for piece in pieces if piece.strip())
    for question, answer in itertools.islice(zip(filled, filled, strict=False), CHATS):
        yield [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def write_rows(path: Path, field: str, values: Iterator[object]) -> Path:
    with open(path, "w") as file:
        file.writelines(json.dumps({field: value}) + "\n" for value in values)
    return path


def read_rows(path: Path, field: str) -> list:
    with open(path) as file:
        return [json.loads(line)[field] for line in file]


def ours(path: Path, name: str, out: Path) -> Job:
    warnings.filterwarnings("ignore", ".*only one distinct document")
    tokenizer, tokenize = tokenizers.Tokenizer.from_pretrained(name), nbkit.tokenize
    return lambda: tokenize({"a": path}, out, tokenizer=tokenizer, special_tokens="text")


def bare(path: Path, name: str, out: Path) -> Job:
    tokenizer, texts = tokenizers.Tokenizer.from_pretrained(name), read_rows(path, "text")
    return lambda: [
        len(tokenizer.encode_batch_fast(texts[at : at + 200])) for at in range(0, len(texts), 200)
    ]


def gigatoken(path: Path, name: str, out: Path) -> Job:
    import awkward
    import gigatoken

    tokenizer = tokenizers.Tokenizer.from_pretrained(name)

    def run() -> None:
        ids = gigatoken.Tokenizer(tokenizer).encode_files(gigatoken.JsonlFileSource([path]))
        np.asarray(awkward.flatten(ids)).astype(np.uint16).tofile(out / "ids.bin")

    return run


def datatrove(path: Path, name: str, out: Path) -> Job:
    """One task, whose tokenizer has all the cores."""
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer
    from loguru import logger

    logger.remove()
    tokenizers.Tokenizer.from_pretrained(name).save(str(out / "tokenizer.json"))
    reader = JsonlReader(str(path.parent), glob_pattern=path.name)
    options = {"eos_token": "<|endoftext|>", "shuffle_documents": False, "batch_size": 200}
    writer = DocumentTokenizer(str(out), str(out / "tokenizer.json"), **options)
    return lambda: writer.run(reader.run())


def our_masks(path: Path, name: str, out: Path) -> Job:
    from transformers import AutoTokenizer

    tokenizer, tokenize = AutoTokenizer.from_pretrained(name), nbkit.tokenize
    return lambda: tokenize({"a": path}, out, tokenizer=tokenizer, loss_on="assistant")


def chat_template(path: Path, name: str, out: Path) -> Job:
    from transformers import AutoTokenizer

    tokenizer, messages = AutoTokenizer.from_pretrained(name), read_rows(path, "messages")
    return lambda: [tokenizer.apply_chat_template(chat) for chat in messages]


def measure(prepare: Callable[[Path, str, Path], Job], path: Path, name: str) -> tuple[float, float]:
    (out := path.with_name("out")).mkdir()
    try:
        job = prepare(path, name, out)
        with Measured() as run:
            job()
    finally:
        shutil.rmtree(out)
    return run.seconds, run.megabytes


def report(label: str, prepare: Callable[[Path, str, Path], Job], path: Path, name: str) -> None:
    try:
        seconds, memory = in_fresh_process(measure, prepare, path, name)
    except ImportError as error:
        print(f"{label:<28} left out: {error}")
        return
    size = path.stat().st_size / 1e6
    print(f"{label:<28} {size:>8.0f} {seconds:>8.2f} {size / seconds:>8.1f} {memory:>10.0f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--megabytes", type=int, default=200, help="of text (default: 200)")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--chat-tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    print(machine())
    print(f"{'':<28} {'MB read':>8} {'seconds':>8} {'MB/s':>8} {'memory MB':>10}")
    with tempfile.TemporaryDirectory() as folder:

        def rows(name: str, field: str, values: Iterator[object]) -> Path:
            return write_rows(Path(folder, f"{name}.jsonl"), field, values)

        whole = rows("whole", "text", installed_code(args.megabytes * 10**6))
        tenth = rows("tenth", "text", installed_code(args.megabytes * 10**5))
        long = rows("long", "text", iter(["".join(installed_code(10 << 20))]))
        report("nbkit", ours, whole, args.tokenizer)
        report("nbkit, a tenth of the text", ours, tenth, args.tokenizer)
        report("nbkit, one document", ours, long, args.tokenizer)
        report("gigatoken", gigatoken, whole, args.tokenizer)
        report("datatrove", datatrove, tenth, args.tokenizer)
        report("tokenizers, from memory", bare, tenth, args.tokenizer)
        many = rows("chats", "messages", chats())
        few = rows("few chats", "messages", itertools.islice(chats(), CHATS // 10))
        report(f"nbkit, {CHATS:,} masked chats", our_masks, many, args.chat_tokenizer)
        report("apply_chat_template", chat_template, few, args.chat_tokenizer)


if __name__ == "__main__":
    main()
