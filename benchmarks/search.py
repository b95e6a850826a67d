"""How fast are `check`, `Corpus.find` and `contamination`, and how well does the last find planted questions?

    python -m benchmarks.search FOLDER

FOLDER holds GSM8K as gsm8k_train.jsonl and gsm8k_test.jsonl. The corpus for the timings is its training
set's sentences, drawn at random, so that words and near misses are as common as in real text of the
benchmark's own kind. One document in a hundred is a copy. Rates are for the whole call, with the shards in
the page cache, in one thread. Bytes a document are what the peak grows by at ten times the data.
"""

import argparse
import ctypes
import json
import random
import re
import shutil
import tempfile
import textwrap
import time
from pathlib import Path

import numpy as np

import nbkit
from benchmarks.corpora import preload
from benchmarks.measure import Measured, in_fresh_process, machine
from nbkit.core.order import ranges
from nbkit.formats.tokenizer import Tokenizer

SENTENCES = 10  # in a document
QUERIES = {
    "find, a phrase": "sold half as many zebras",
    "find, common words": "of the the",
}
CHECK, WITH_VAL = "check", "check, with a val split of 2%"
SHORT = "contamination, items of 4 to 9 words"


def read_rows(path: Path) -> list[dict[str, str]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def renumbered(question: str, rng: random.Random) -> str:
    numbers = list(re.finditer(r"\d+", question))
    number = rng.choice(numbers)
    return f"{question[: number.start()]}{int(number[0]) + rng.randint(1, 9)}{question[number.end() :]}"


def plant(train: list[dict[str, str]], test: list[dict[str, str]], seed: int = 0) -> tuple[list, list[int]]:
    """The training set with 100 test questions in it: half re-wrapped, and half with a number changed."""
    rng = random.Random(seed)
    chosen = rng.sample([item for item, row in enumerate(test) if re.search(r"\d", row["question"])], 100)
    rows = list(train)
    for count, item in enumerate(chosen):
        question = test[item]["question"]
        changed = renumbered(question, rng) if count % 2 else textwrap.fill(question, rng.randint(30, 80))
        rows.insert(rng.randrange(len(rows)), test[item] | {"question": changed})
    return rows, chosen


def short_items(test: list[dict[str, str]]) -> list[dict[str, str]]:
    """A few words from each question. Items of several lengths under a run are the slowest to look for."""
    words = [row["question"].split()[3:] for row in test]
    return [{"question": " ".join(each[: 4 + number % 6])} for number, each in enumerate(words)]


def found_in(rows: list[dict[str, str]], test: Path, folder: Path, tokenizer: str | None) -> set[int]:
    """With no tokenizer the rows are searched as prompts, and with one as shards."""
    if tokenizer is None:
        return set(nbkit.contamination(rows, test, field="question")["item"])
    folder.mkdir()
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    sources, fields = {"gsm8k": folder / "rows.jsonl"}, ["question", "answer"]
    nbkit.tokenize(sources, folder / "data", tokenizer=tokenizer, field=fields, val_fraction=0)
    return set(nbkit.contamination(folder / "data", test, field="question")["item"])


def write_shards(folder: Path, train: list[dict[str, str]], name: str, tokens: int) -> None:
    """Ten sources of one shard each. Their val split is called `held`, so that check passes it over."""
    tokenizer, rng = Tokenizer(name), np.random.default_rng(0)
    texts = [" " + part for row in train for text in row.values() for part in re.split(r"(?<=[.?]) ", text)]
    sentences = [*tokenizer.encode(texts), [tokenizer.eos_id]]
    dtype = np.min_scalar_type(tokenizer.vocab_size)
    ids, sizes = np.concatenate(sentences).astype(dtype), np.array(list(map(len, sentences)))
    for split, size in (("train", tokens), ("held", tokens // 50)):
        for source in range(10):
            drawn = rng.integers(len(texts), size=(int(size / sizes.mean() / SENTENCES), SENTENCES + 1))
            drawn[:, -1] = len(texts)
            drawn[1::100] = drawn[:-1:100]
            (folder / f"tok/{split}/{source}").mkdir(parents=True)
            places = ranges((sizes.cumsum() - sizes)[drawn.ravel()], sizes[drawn.ravel()])
            ids[places].tofile(folder / f"tok/{split}/{source}/0.bin")
    tokenizer.save(folder / "tok/tokenizer")
    meta = {"eos_id": tokenizer.eos_id, "dtype": dtype.name, "tokenizer": "tokenizer"}
    (folder / "tok/meta.json").write_text(json.dumps(meta))


def time_task(task: str, folder: Path, sources: int, test: Path) -> tuple[float, float, float]:
    """Millions of tokens a second by the clock and by CPU time, and megabytes."""
    names = list(map(str, range(sources)))
    corpus = nbkit.Corpus(folder, sources=names)
    check, contamination = nbkit.check, nbkit.contamination
    check(corpus, against=test, sample=100)  # imports, and loading the tokenizer, are not timed
    corpus.find("the", 1)
    if task == WITH_VAL:
        for name in names:
            shutil.copytree(folder / "tok/held" / name, folder / "tok/val" / name)
    for name in names:
        preload(folder / "tok/train" / name)
    benchmark = test if task == "contamination" else short_items(read_rows(test))
    ctypes.CDLL(None).malloc_trim(0)  # or what the warm-up freed would hide what the call needs
    began = time.process_time()
    with Measured() as run:
        if task in QUERIES:
            corpus.find(QUERIES[task], None)
        elif task in (CHECK, WITH_VAL):
            check(corpus)
        else:
            contamination(corpus, benchmark, field="question")
    busy, millions = time.process_time() - began, sum(corpus.sizes.values()) / 1e6
    shutil.rmtree(folder / "tok/val", ignore_errors=True)
    return millions / run.seconds, millions / busy, run.megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--millions", type=int, default=20, help="of tokens, in the smaller corpus")
    args = parser.parse_args()
    test = args.folder / "gsm8k_test.jsonl"
    train, questions = read_rows(args.folder / "gsm8k_train.jsonl"), read_rows(test)
    planted, chosen = plant(train, questions)
    print(machine())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print("\n| Data | Found, of 100 planted (95 wanted) | Flagged in the clean set (under 2% wanted) |")
        print("|---|---|---|")
        for kind, tokenizer in (("prompts", None), ("shards", args.tokenizer)):
            hits = found_in(planted, test, folder / "planted", tokenizer).intersection(chosen)
            alarms = len(found_in(train, test, folder / "clean", tokenizer))
            print(f"| {kind} | {len(hits)} | {alarms} of {len(questions):,}, {alarms / len(questions):.1%} |")

        write_shards(folder / "big", train, args.tokenizer, args.millions * 10**6)
        documents = nbkit.check(folder / "big", sources=["0"]).attrs["documents"]["0"]
        print("\n| Task | Tokens | M tokens/s | By CPU time | Peak MB | Bytes a document |")
        print("|---|---|---|---|---|---|")
        for task in (CHECK, WITH_VAL, *QUERIES, "contamination", SHORT):
            peaks = []
            for sources in (10,) if task in QUERIES else (1, 10):
                figures = in_fresh_process(time_task, task, folder / "big", sources, test)
                peaks.append(figures[-1])
                cells = " | ".join(f"{figure:,.0f}" for figure in figures)
                growth = f"{(peaks[1] - peaks[0]) * 1e6 / (9 * documents):.0f}" if len(peaks) == 2 else ""
                print(f"| {task} | {sources * args.millions:,}M | {cells} | {growth} |", flush=True)


if __name__ == "__main__":
    main()
