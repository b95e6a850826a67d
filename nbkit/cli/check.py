"""`nbkit check`."""

import argparse
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nbkit.analysis.prompts.audit import check_prompts
from nbkit.analysis.puzzles.audit import (
    check_puzzles,
    check_submission,
    looks_like_puzzles,
    looks_like_submission,
)
from nbkit.analysis.tokens.audit import check_shards, describe_source, find_leaks
from nbkit.analysis.tokens.contamination import best_matches, contamination, describe_match
from nbkit.analysis.tokens.stats import SAMPLE_TOKENS
from nbkit.analysis.tokens.texts import field_of
from nbkit.core.errors import DataError, Finding, counted, gathered_warnings
from nbkit.core.files import is_visible, matching, walk
from nbkit.core.quantities import parse_count
from nbkit.formats.fields import Field
from nbkit.formats.records import ARROW_FILE, CSV_FILE, RECORD_FILE
from nbkit.formats.text import open_text
from nbkit.formats.tokenizer import Tokenizer
from nbkit.mixture.corpus import Corpus
from nbkit.mixture.shards import DELIMITERS, ENDINGS, at_path_or_prefix

_MOST_LISTED = 20

_Places = dict[str, dict[str, Any]]  # the arguments of each Corpus, by what a finding calls it


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="files, folders or globs; sets of puzzles are compared too")
    add("--tokenizer", help="for shards, gives the vocabulary and EOS; for prompts, lengths and templates")
    add("--field", action="append", help="where a record's prompt is; repeat it to join several")
    add("--eos-id", type=int, metavar="ID", help="for shards with no tok/meta.json")
    add("--dtype", help="for shards that do not record their width")
    add("--delimiter", choices=DELIMITERS, help="where EOS lies in a document (default: detected)")
    add("--sample", default=SAMPLE_TOKENS, metavar="TOKENS", help="read from each source (default: 20M)")
    against_help = "name its items that occur in the shards or prompts; repeat it for several"
    add("--against", action="append", default=[], metavar="BENCHMARK", help=against_help)
    field_help = "where an item's text is (default: --field, or a usual name)"
    add("--against-field", action="append", metavar="FIELD", help=field_help)


def run(args: argparse.Namespace) -> int:
    found = _paths_by_kind(args.paths)
    if args.against_field and not args.against:
        raise ValueError("--against-field needs --against")
    if args.against and not (found["corpus"] or found["shards"] or found["prompts"]):
        raise ValueError(
            "--against searches shards and prompts. To compare puzzles, give both sets as paths."
        )
    # A wrong benchmark should show now, and not after the other checks have read the data.
    benchmarks = {path: _item_field(path, args.against_field, args.field) for path in args.against}
    tokenizer = Tokenizer(args.tokenizer) if args.tokenizer else None
    levels: Counter[str] = Counter()

    def report(findings: list[Finding]) -> None:
        for level, where, text in findings:
            print(f"{level}: {where}: {text}")
            levels[level] += 1

    for places in [*map(_splits_of, found["corpus"]), *_loose_shards(found["shards"])]:
        findings, corpora = _check_tokens(places, args, tokenizer)
        report(findings)
        for where, corpus in corpora.items():
            for benchmark, field in benchmarks.items():
                report(_check_against(corpus, where, benchmark, field=field, tokenizer=tokenizer))
    if found["puzzles"]:
        report(check_puzzles(found["puzzles"]))
    for path in found["submission"]:
        report(check_submission(path, found["puzzles"]))
    for path in found["prompts"]:
        report(check_prompts(path, tokenizer=tokenizer, field=args.field))
        for benchmark, field in benchmarks.items():
            if path not in map(Path, args.paths) and _is_within(path, benchmark):
                report([Finding("info", str(path), "is the benchmark, so was not compared with it.")])
            else:
                report(_check_against(path, str(path), benchmark, field=field, data_field=args.field))
    print(f"{counted(levels['error'], 'error')}, {counted(levels['warning'], 'warning')}")
    return int(levels["error"] > 0)


def _paths_by_kind(patterns: list[str]) -> dict[str, list[Path]]:
    found = defaultdict(list)
    for pattern in patterns:
        matches = at_path_or_prefix(pattern)
        kinds = [each for path in matches for each in _classify(path)]
        # Beside other data, a CSV file is more often a table of sizes or runs.
        kinds = kinds or [("prompts", path) for path in matches if _holds_csv(path)]
        if not kinds:
            problem = "holds no shards, puzzles or prompts" if matches else "does not exist"
            raise DataError(f"{pattern} {problem}. Check the path.")
        for kind, path in kinds:
            found[kind].append(path)
    return found


def _item_field(benchmark: str, given: Field, likely: Field) -> Field:
    try:
        return field_of(benchmark, given, likely)
    except DataError as error:
        problem = error.problem.replace("field= or --field", "--against-field")
        raise DataError(problem, place=error.place) from None


def _classify(path: Path) -> Iterator[tuple[str, Path]]:
    """What lies at a path or, in a folder of several kinds, below it."""
    if path.is_file():
        yield _kind_of_file(path), path
        return
    # A corpus often lies on another disk, so a link named tok is followed.
    entries = sorted(entry for entry in path.iterdir() if is_visible(entry) or entry.name == "tok")
    endings = {entry.suffix.lower() for entry in entries}
    if path.resolve().name == "tok":
        yield "corpus", path.resolve().parent
    elif any(path.glob("*/dataset.json")) or (endings & {".json", ".npy"} and looks_like_puzzles(path)):
        yield "puzzles", path
    elif any(ARROW_FILE.fullmatch(entry.name) for entry in entries):
        yield "prompts", path  # as `datasets` saves them, with JSON that is no data
    elif _is_folder_of_answers(entries):
        yield "submission", path
    elif endings.intersection(ENDINGS):
        yield "shards", path
    else:
        for entry in entries:
            describes_corpus = entry.suffix == ".json" and (path / "tok").is_dir()
            is_metadata = describes_corpus or entry.name == "dataset_dict.json"
            if entry.is_dir() or (RECORD_FILE.fullmatch(entry.name) and not is_metadata):
                yield from _classify(entry)


def _holds_csv(path: Path) -> bool:
    return any(CSV_FILE.fullmatch(file.name) for file in walk(path))


def _is_folder_of_answers(entries: list[Path]) -> bool:
    """ARC Prize's has a list for each task. Whole submissions side by side are checked one by one."""
    for entry in entries:
        if entry.is_file() and looks_like_submission(entry):
            with open_text(entry) as text:
                return text.read(100).lstrip().startswith("[")
    return False


def _kind_of_file(path: Path) -> str:
    if looks_like_puzzles(path):
        return "puzzles"
    if looks_like_submission(path):
        return "submission"
    return "shards" if path.suffix.lower() in (*ENDINGS, ".idx") else "prompts"


def _splits_of(folder: Path) -> _Places:
    splits = {each.parts[-3] for each in folder.glob("tok/*/*/*") if not each.parts[-3].startswith(".")}
    return {split: {"data_dir": folder, "split": split} for split in sorted(splits) or ["train"]}


def _loose_shards(paths: list[Path]) -> Iterator[_Places]:
    """Each is called by its name or, where that is another's too, by its path."""
    indexes = {path.with_suffix(".idx") for path in paths if path.suffix == ".bin"}
    files = [path for path in dict.fromkeys(paths) if path not in indexes]
    holders = Counter(path.name for path in files)
    for path in files:
        name = path.name if holders[path.name] == 1 else str(path).lstrip("/")
        yield {f"shards/{name}": {"split": "shards", "paths": {name: path}}}


def _check_tokens(
    places: _Places, args: argparse.Namespace, tokenizer: Tokenizer | None
) -> tuple[list[Finding], dict[str, Corpus]]:
    sample = parse_count(args.sample, "--sample")
    eos_id = tokenizer.eos_id if tokenizer and args.eos_id is None else args.eos_id
    data: dict[str, Any] = {"eos_id": eos_id, "dtype": args.dtype, "delimiter": args.delimiter}
    findings, corpora = [], {}
    for where, place in places.items():
        try:
            with gathered_warnings() as doubts:
                corpus = corpora[where] = Corpus(**place, **data)
            findings += [Finding("warning", corpus.split, doubt) for doubt in doubts]
            for name, stats, faults in check_shards(corpus, sample, tokenizer):
                findings += [describe_source(corpus, name, stats), *faults]
        except DataError as error:
            findings.append(Finding("error", place["split"], str(error)))
    if corpora.keys() >= {"train", "val"}:
        findings += find_leaks(corpora["train"], corpora["val"], sample)
    return findings, corpora


def _is_within(path: Path, pattern: str) -> bool:
    return any(path.resolve().is_relative_to(each.resolve()) for each in matching(pattern))


def _check_against(data: Corpus | Path, where: str, benchmark: str, **settings: Any) -> list[Finding]:
    """A match is a warning, like any other leak: a person must judge whether it is a copy."""
    try:
        with gathered_warnings() as doubts:
            matches = contamination(data, benchmark, **settings)
    except DataError as error:
        return [Finding("error", where, str(error))]
    findings = [Finding("warning", where, doubt) for doubt in doubts]
    best, total = best_matches(matches), counted(matches.attrs["items"], "item")
    if best.empty:
        return [*findings, Finding("info", where, f"has none of the {total} of {benchmark}.")]
    numbers = ", ".join(map(str, sorted(best["item"])))
    summary = f"has {len(best):,} of the {total} of {benchmark}. Counting from 0: {numbers}."
    findings.append(Finding("warning", where, summary))
    for match in best.head(_MOST_LISTED).itertuples():
        findings.append(Finding("info", where, describe_match(match)))
    if len(best) > _MOST_LISTED:
        more = len(best) - _MOST_LISTED
        findings.append(Finding("info", where, f"and {more:,} more, whose places nbkit.contamination lists."))
    return findings
