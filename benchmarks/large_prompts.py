"""Time and memory to the first batch of a large JSONL file, with no index and with the index cached.

Then the cost of a step, and the size of the state, when a prompt is excluded after every step. Then
the opening of chats with answers, each of which must be measured against the limit.

    python -m benchmarks.large_prompts [--rows 1000000] [--tokenizer NAME] [--folder DIR]

The file, 500 bytes a row, is made from the sample prompts in a temporary folder and deleted afterwards.
"""

import argparse
import itertools
import json
import os
import tempfile
from pathlib import Path

from benchmarks.measure import Measured, in_fresh_process, machine
from nbkit import SAMPLES, PromptLoader, RLJSONLDataset
from nbkit.formats.tokenizer import Tokenizer

ROW_BYTES, BATCH_SIZE, LATER_BATCHES, CHANGES, CHATS = 500, 64, 500, 100, 100_000


def write_rows(path: Path, count: int) -> None:
    texts = [json.loads(line)["text"] for line in (SAMPLES / "prompts/plain.jsonl").read_bytes().splitlines()]
    with open(path, "w") as file:
        for number, text in zip(range(count), itertools.cycle(texts)):
            start = json.dumps({"id": number, "text": f"Problem {number}. {text[:400]}", "answer": ""})[:-2]
            file.write(start.ljust(ROW_BYTES - 3, "x") + '"}\n')
        file.flush()
        os.fsync(file.fileno())


def evict(path: Path) -> None:
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run(path: Path, name: str) -> tuple[float, float, float]:
    """Seconds to the first batch, prompts a second after it, and the peak megabytes of both."""
    tokenizer = Tokenizer(name)  # loading it is like an import: the same for any file
    with Measured() as whole:
        with Measured() as first:
            loader = PromptLoader(RLJSONLDataset(path, tokenizer, 512), BATCH_SIZE, device="cpu")
            batches = iter(loader)
            next(batches)
        with loader, Measured() as later:
            prompts = sum(len(batch["index"]) for batch in itertools.islice(batches, LATER_BATCHES))
    return first.seconds, prompts / later.seconds, whole.megabytes


def exclude_at_every_step(path: Path, name: str) -> None:
    dataset = RLJSONLDataset(path, name, 512)
    for label, by_file in (("no weights", None), ("weights", [1])):
        with PromptLoader(dataset, BATCH_SIZE, weights=by_file, device="cpu") as loader:
            batches = iter(loader)
            with Measured() as first:
                loader.exclude(next(batches)["index"][:1])
                next(batches)
            with Measured() as later:
                for batch in itertools.islice(batches, CHANGES):
                    loader.exclude(batch["index"][:1])
            kilobytes = len(json.dumps(loader.state_dict())) / 1000
        print(
            f"exclude, {label}: {first.seconds:.2f} s at first, then {1000 * later.seconds / CHANGES:.0f} ms "
            f"a step with its batch; the state is {kilobytes:.1f} kB"
        )


def open_chats(path: Path) -> None:
    path.write_bytes((SAMPLES / "prompts/chat.jsonl").read_bytes() * (CHATS // 400))
    tokenizer = Tokenizer(SAMPLES / "tok/tokenizer")
    RLJSONLDataset(SAMPLES / "prompts/chat.jsonl", tokenizer, 512)  # imports transformers
    for cache in ("at first", "once cached"):
        with Measured() as opening:
            count = len(RLJSONLDataset(path, tokenizer, 512))
        print(f"{count:,} chats with answers open in {opening.seconds:.2f} s {cache}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--folder", help="where to put the file for the time being")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        path = Path(folder, "prompts.jsonl")
        write_rows(path, args.rows)
        print(f"{args.rows:,} rows, {path.stat().st_size / 1e9:.2f} GB, {args.tokenizer}; {machine()}")
        print(
            f"{'index':<8}{'page cache':<12}{'first batch':>12}{'then, prompts/s':>17}{'private memory':>16}"
        )
        for pages, index in itertools.product(["warm", "cold"], ["none", "cached"]):
            os.environ["NBKIT_CACHE"] = cache = os.path.join(folder, pages)
            if pages == "cold":
                for file in [path, *Path(cache).glob("*/*")]:
                    evict(file)
            seconds, rate, megabytes = in_fresh_process(run, path, args.tokenizer)
            print(f"{index:<8}{pages:<12}{seconds:>10.2f} s{rate:>17,.0f}{megabytes:>13.0f} MB", flush=True)
        exclude_at_every_step(path, args.tokenizer)
        open_chats(Path(folder, "chats.jsonl"))


if __name__ == "__main__":
    main()
