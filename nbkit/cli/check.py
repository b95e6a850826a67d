"""`nbkit check`: telling shards, puzzles and prompts apart, and reporting on them all."""

import argparse
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import pandas as pd

from nbkit.analysis.prompts import check_prompts
from nbkit.analysis.puzzles.audit import check_puzzles, check_submission, puzzle_kind
from nbkit.analysis.tokens.check import DOCUMENT_KINDS, Checker, name_of, summarise, worst_first
from nbkit.analysis.tokens.contamination import contamination, describe_matches, likely_field, read_items
from nbkit.analysis.tokens.places import excerpts, place_of
from nbkit.analysis.tokens.stats import SAMPLE_TOKENS, Distributions
from nbkit.core.errors import DataError, Finding, Level, counted, gathered_warnings, some
from nbkit.core.files import find_files, is_visible, write_text
from nbkit.core.quantities import format_count, parse_count
from nbkit.formats.fields import Field
from nbkit.formats.records import ARROW_FILE, CSV_FILE, is_named_as_rows
from nbkit.formats.tokenizer import Tokenizer
from nbkit.mixture.shards import ENDINGS, at_path_or_prefix
from nbkit.plots.style import escape, to_themed_svg
from nbkit.plots.tokens import plot_distributions, plot_divergence
from nbkit.runtime.jobs import Ranks, torchrun
from nbkit.tokenizing.clean import REMOVED

_JSON_FORMAT = 1
_MOST_LISTED, _EXAMPLES = 20, 5
_STYLE = """
:root { color-scheme: light dark; --nbkit-ink: CanvasText; --nbkit-paper: Canvas; }
body { max-width: 960px; margin: 24px auto; font: 14px/1.45 system-ui; overflow-wrap: anywhere; }
svg { display: block; max-width: 100%; height: auto; margin: 16px 0; fill: var(--nbkit-ink); }
th, td { padding-right: 16px; text-align: right; }
p, pre { margin: 3px 0; padding: 3px 8px; }
pre { max-height: 160px; overflow-y: auto; white-space: pre-wrap; background: #8881; }
span { opacity: 0.6; }
.warning { background: #e8892b33; }
.error { background: #d6453d33; }
"""


def check(args: argparse.Namespace) -> int:
    """Print the findings. The status is 1 if any is an error."""
    sets = _sets_by_kind(args.paths)
    if args.against_field and not args.against:
        raise ValueError("--against-field needs --against")
    if args.against and not sets.keys() & {"shards", "prompts"}:
        raise ValueError("--against searches shards and prompts. To compare puzzles, give both as paths.")
    tokenizer = Tokenizer(args.tokenizer) if args.tokenizer else None
    sample = None if args.sample is None else parse_count(args.sample, "--sample")
    benchmarks = {path: _read_benchmark(path, args) for path in args.against}
    findings: list[Finding] = []
    checked: list[tuple[Checker, pd.DataFrame]] = []
    with torchrun() as distributed, gathered_warnings() as notices:
        ranks = Ranks(distributed)
        for paths in sets["shards"].values():
            for checker in _checkers(paths, args, against=benchmarks, tokenizer=tokenizer):
                checked.append((checker, checker.run(sample, ranks)))
                findings += _describe(*checked[-1])
        if ranks.rank:
            return 0
        puzzles = sets["puzzles"][None]
        findings += check_puzzles(puzzles) if puzzles else []
        for path in sets["submission"][None]:
            findings += check_submission(path, puzzles)
        for files in sets["prompts"].values():
            findings += check_prompts(files, tokenizer=tokenizer, field=args.field)
            for name, items in benchmarks.items():
                findings += _compare(files, name, items, args.field)
    findings += [Finding("warning", some(args.paths), notice) for notice in dict.fromkeys(notices)]
    levels = Counter(finding.level for finding in findings)
    verdict = f"{counted(levels['error'], 'error')}, {counted(levels['warning'], 'warning')}"
    if args.json:
        tables = [found.assign(split=checker.corpus.split) for checker, found in checked]
        places = [place for table in tables for place in table.to_dict("records")]
        report = {"format": _JSON_FORMAT, "errors": levels["error"], "warnings": levels["warning"]}
        print(json.dumps({**report, "findings": [each._asdict() for each in findings], "places": places}))
    else:
        print(*map(": ".join, findings), verdict, sep="\n")
    if args.html:
        write_text(args.html, _page(f"{some(args.paths)}: {verdict}", findings, checked))
    return int(levels["error"] > 0)


def _sets_by_kind(patterns: list[str]) -> dict[str, dict[Any, list[Path]]]:
    """What is checked together: all puzzles, one path's prompts, and the shards of one tok/ or of none."""
    sets: dict[str, dict[Any, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for pattern in patterns:
        matches = at_path_or_prefix(pattern)
        found = list(dict.fromkeys(each for match in matches for each in _classify(match)))
        if not found:
            problem = "holds no shards, puzzles or prompts" if matches else "does not exist"
            raise DataError(f"{pattern} {problem}. Check the path.")
        # Beside other data, a CSV file is more often a table of sizes or runs.
        for kind, path in [each for each in found if not CSV_FILE.fullmatch(each[1].name)] or found:
            tok = next((each for each in (path, *path.resolve().parents) if each.name == "tok"), None)
            sets[kind][{"prompts": pattern, "shards": tok}.get(kind)].append(path)
    return sets


def _classify(path: Path) -> Iterator[tuple[str, Path]]:
    """What lies at a path or, in a folder of several kinds, below it."""
    # A corpus often lies on another disk, so a link named tok is followed.
    entries = [each for each in path.glob("*") if is_visible(each) or each.name == "tok"]
    if path.is_dir() and "tok" in (path.name, path.resolve().name):
        yield "shards", path if path.name == "tok" else path.resolve()
    elif kind := puzzle_kind(path):
        yield kind, path
    elif path.suffix and path.with_suffix(".bin").is_file() and not is_named_as_rows(path):
        yield "shards", path.with_suffix(".bin")  # its index, mask and origins stand for it
    elif any(each.suffix.lower() in ENDINGS for each in (path, *entries) if each.is_file()):
        yield "shards", path
    elif path.is_file() or any(ARROW_FILE.fullmatch(each.name) for each in entries):
        yield "prompts", path
    else:
        has_tok = (path / "tok").is_dir()
        for each in sorted(entries, key=Path.as_posix):
            is_ours = has_tok and (each.suffix == ".json" or each.name == REMOVED)
            if each.is_dir() or (is_named_as_rows(each) and not is_ours and each.name != "dataset_dict.json"):
                yield from _classify(each)


def _read_benchmark(path: str, args: argparse.Namespace) -> list[dict[str, str]]:
    """At once, so that a wrong one shows before the data is scanned."""
    try:
        texts = read_items(path, args.against_field or likely_field(path, args.field))
    except DataError as error:
        raise DataError(str(error).replace("field=", "against_field=")) from None
    return [{"text": text} for text in texts]


def _checkers(paths: list[Path], args: argparse.Namespace, **sought: Any) -> list[Checker]:
    """One for each split."""
    settings = {"eos_id": args.eos_id, "dtype": args.dtype, "delimiter": args.delimiter, **sought}
    if paths[0].name == "tok":
        splits = {each.parts[-3] for each in paths[0].glob("[!.]*/*/*")}
        return [Checker(paths[0], split=split, **settings) for split in sorted(splits) or ["train"]]
    loose = Checker(paths, **settings)
    return [loose, Checker(loose.validation, **sought)] if loose.held_out and loose.validation else [loose]


def _describe(checker: Checker, found: pd.DataFrame) -> Iterator[Finding]:
    for name, source in checker.corpus.sources.items():
        kinds = some(sorted({f"{shard.format} {shard.dtype.name}" for shard in source.shards}))
        text = f"{counted(source.tokens, 'token')} in {counted(len(source.shards), 'shard')} of {kinds}; "
        read, documents = found.attrs["read"][name], counted(found.attrs["documents"][name], "document")
        text += documents if read == source.tokens else f"only a sample of {format_count(read)} was checked"
        yield Finding("info", name_of(checker.corpus, name), text)
    yield from summarise(found, checker.corpus)
    for name, each in found.attrs["benchmarks"].items():
        yield _items_line("info", checker.corpus.split, name, each["found"], each["items"])


def _compare(files: list[Path], benchmark: str, items: Any, field: Field) -> list[Finding]:
    """A match is a warning, like any other leak: a person must judge whether it is a copy."""
    where, own = some(files), {file.resolve() for file in find_files(benchmark)}
    files = [file for file in files if file.resolve() not in own]
    if not files:
        return [Finding("info", where, "is the benchmark, so was not compared with it.")]
    matches = contamination(files, items, data_field=field)
    listed = [Finding("info", where, line) for line in describe_matches(matches, _MOST_LISTED)]
    found, total = sorted(set(matches["item"])), matches.attrs["items"]
    return [_items_line("warning" if found else "info", where, benchmark, found, total), *listed]


def _items_line(level: Level, where: str, benchmark: str, found: list[int], items: int) -> Finding:
    text = f"has {len(found) or 'none'} of the {counted(items, 'item')} of {benchmark}."
    return Finding(level, where, f"{text} Counting from 0: {some(found, _MOST_LISTED)}." if found else text)


def _page(title: str, findings: list[Finding], checked: list[tuple[Checker, pd.DataFrame]]) -> str:
    """What --html writes. It has no script, and asks for no other file."""
    html = [f'<!doctype html><meta charset="utf-8"><title>{escape(title)}</title><style>{_STYLE}</style>']
    html.append(f"<h1>{escape(title)}</h1>")
    for level, where, text in sorted(findings, key=lambda each: -get_args(Level).index(each.level)):
        html.append(f'<p class="{level}"><b>{escape(where)}</b>: {escape(text)}</p>')
    for checker, found in checked:
        if checker.corpus.sizes:
            html += _section(checker, found)
    return "\n".join(html)


def _section(checker: Checker, found: pd.DataFrame) -> Iterator[str]:
    """A split's counts, charts and example documents."""
    corpus, faulty = checker.corpus, worst_first(found[found["kind"].isin(DOCUMENT_KINDS)])
    counts = {"tokens": corpus.sizes, "read": found.attrs["read"], "documents": found.attrs["documents"]}
    counts |= {kind: faulty["source"][faulty["kind"] == kind].value_counts() for kind in DOCUMENT_KINDS}
    table = pd.DataFrame(counts).fillna(0).map("{:,.0f}".format).rename(index=escape)
    yield f"<h2>{escape(corpus.split)}</h2>{table.to_html(border=0, escape=False)}"
    measured = Distributions(corpus, min(SAMPLE_TOKENS, max(*found.attrs["read"].values(), 1)))
    alone = {name: {name: 1.0} for name in corpus.sizes}
    yield to_themed_svg(plot_distributions(measured, alone, checker.tokenizer))
    if len(alone) > 1:
        yield to_themed_svg(plot_divergence(measured.divergence))
    for kind, rows in faulty.groupby("kind", sort=False):
        examples = excerpts(rows.drop_duplicates("detail")[:_EXAMPLES], corpus, checker.tokenizer)
        yield f"<h3>{kind}: {len(examples)} of {len(rows):,}</h3>"
        for each in examples.itertuples():
            yield f"<p>{escape(each.detail)}<br><span>{escape(place_of(each))}</span></p>"
            yield f"<pre><span>{escape(each.before)}</span>{escape(each.after)}</pre>"
