"""Time and memory to the first batch of a large JSONL file, with no index and with the index cached.

    python -m benchmarks.large_prompts [--rows 2000000] [--tokenizer NAME] [--folder DIR]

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
from nbkit.tokenizer import Tokenizer

ROW_BYTES, BATCH_SIZE, LATER_BATCHES = 500, 64, 500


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
            next(batches := iter(loader))
        with loader, Measured() as later:
            prompts = sum(len(batch["index"]) for batch in itertools.islice(batches, LATER_BATCHES))
    return first.seconds, prompts / later.seconds, whole.megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--folder", help="where to put the file for the time being")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        write_rows(path := Path(folder, "prompts.jsonl"), args.rows)
        print(f"{args.rows:,} rows, {path.stat().st_size / 1e9:.2f} GB, {args.tokenizer}; {machine()}")
        print(
            f"{'index':<8}{'page cache':<12}{'first batch':>12}{'then, prompts/s':>17}{'private memory':>16}"
        )
        for pages, index in itertools.product(["warm", "cold"], ["none", "cached"]):
            os.environ["NBKIT_CACHE"] = cache = os.path.join(folder, pages)
            for file in [path, *Path(cache).glob("*/*")] if pages == "cold" else ():
                evict(file)
            seconds, rate, megabytes = in_fresh_process(run, path, args.tokenizer)
            print(f"{index:<8}{pages:<12}{seconds:>10.2f} s{rate:>17,.0f}{megabytes:>13.0f} MB", flush=True)


if __name__ == "__main__":
    main()
