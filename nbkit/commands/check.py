"""`nbkit check`."""

import argparse
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nbkit.errors import DataError, Finding, gathered_warnings
from nbkit.files import matching
from nbkit.mixture.audit import describe_source, find_faults, find_leaks
from nbkit.mixture.corpus import Corpus
from nbkit.mixture.documents import DELIMITERS
from nbkit.mixture.shards import ENDINGS
from nbkit.mixture.stats import SAMPLE_TOKENS, source_stats
from nbkit.progress import Progress
from nbkit.prompts.audit import check_prompts
from nbkit.puzzles.audit import check_puzzles, looks_like_puzzles
from nbkit.quantities import parse_count
from nbkit.records import RECORD_FILE
from nbkit.tokenizer import Tokenizer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="files, folders or globs; sets of puzzles are compared too")
    add("--tokenizer", help="for shards, gives the vocabulary and EOS; for prompts, lengths and templates")
    add("--field", help="where a record's prompt is")
    add("--eos-id", type=int, metavar="ID", help="for shards with no tok/meta.json")
    add("--dtype", help="for shards that do not record their width")
    add("--delimiter", choices=DELIMITERS, help="where EOS lies in a document (default: detected)")
    add("--sample", default=SAMPLE_TOKENS, metavar="TOKENS", help="read from each source (default: 20M)")


def run(args: argparse.Namespace) -> int:
    found = defaultdict(list)
    for pattern in args.paths:
        if not (kinds := [each for path in matching(pattern) for each in _classify(path)]):
            problem = "holds no shards, puzzles or prompts" if matching(pattern) else "does not exist"
            raise DataError(f"{pattern} {problem}. Check the path.")
        for kind, path in kinds:
            found[kind].append(path)
    tokenizer = args.tokenizer and Tokenizer(args.tokenizer)
    levels: Counter[str] = Counter()

    def report(findings: list[Finding]) -> None:
        for level, where, text in findings:
            print(f"{level}: {where}: {text}")
            levels[level] += 1

    for kind in ("corpus", "shards"):
        for path in found[kind]:
            report(_check_tokens(path, kind == "corpus", args, tokenizer))
    if found["puzzles"]:
        report(check_puzzles(found["puzzles"]))
    for path in found["prompts"]:
        report(check_prompts(path, tokenizer=tokenizer, field=args.field))
    print(f"{levels['error']} error(s), {levels['warning']} warning(s)")
    return int(levels["error"] > 0)


def _classify(path: Path) -> Iterator[tuple[str, Path]]:
    """What lies at a path or, in a folder of several kinds, below it."""
    if path.is_file():
        is_shard = path.suffix.lower() in (*ENDINGS, ".idx")
        yield "puzzles" if looks_like_puzzles(path) else "shards" if is_shard else "prompts", path
        return
    entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
    if path.resolve().name == "tok":
        yield "corpus", path.resolve().parent
    elif any(path.glob("*/dataset.json")) or (
        any(entry.suffix.lower() in (".json", ".npy") for entry in entries) and looks_like_puzzles(path)
    ):
        yield "puzzles", path
    elif any(entry.suffix.lower() in ENDINGS for entry in entries):
        yield "shards", path
    else:
        for entry in entries:
            # JSON beside a corpus is its metadata.
            is_records = RECORD_FILE.fullmatch(entry.name) and not (
                entry.suffix == ".json" and (path / "tok").is_dir()
            )
            if is_records or (entry.is_dir() and (entry.name == "tok" or not entry.is_symlink())):
                yield from _classify(entry)


def _check_tokens(
    path: Path, is_corpus: bool, args: argparse.Namespace, tokenizer: Tokenizer | None
) -> list[Finding]:
    sample = parse_count(args.sample, "--sample")
    eos_id = tokenizer.eos_id if tokenizer and args.eos_id is None else args.eos_id
    data: dict[str, Any] = {"eos_id": eos_id, "dtype": args.dtype, "delimiter": args.delimiter}
    places: list[dict[str, Any]] = [{"split": "shards", "paths": {path.name: path}}]
    if is_corpus:
        splits = {each.parts[-3] for each in path.glob("tok/*/*/*") if not each.parts[-3].startswith(".")}
        places = [{"data_dir": path, "split": split} for split in sorted(splits) or ["train"]]
    findings, corpora = [], {}
    for place in places:
        try:
            with gathered_warnings() as doubts:
                corpus = corpora[place["split"]] = Corpus(**place, **data)
            findings += [Finding("warning", corpus.split, doubt) for doubt in doubts]
            corpus.vocab_size = tokenizer.vocab_size if tokenizer else corpus.vocab_size
            for name in Progress(f"reading {corpus.split}", "source", iterable=corpus.sizes):
                stats = source_stats(corpus, name, sample)
                findings += [describe_source(corpus, name, stats), *find_faults(corpus, name, stats)]
        except DataError as error:
            findings.append(Finding("error", place["split"], str(error).replace("eos_id=", "--eos-id ")))
    if corpora.keys() >= {"train", "val"}:
        findings += find_leaks(corpora["train"], corpora["val"], sample)
    return findings
