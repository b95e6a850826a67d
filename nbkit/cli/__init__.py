"""The `nbkit` command.

A subcommand is a function that declares its flags, parses them and does its work. It imports what it needs
itself, since torch and pandas take seconds that the others need not pay.
"""

import argparse
import io
import os
import pkgutil
import re
import shlex
import subprocess
import sys
import warnings
from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from nbkit import __version__
from nbkit.core.errors import DataError, DataWarning, Progress, counted, some
from nbkit.core.files import BUNDLE, local_path, walk, writing

_ADVICE = re.compile(r"""(?<= )(\w+)=(\[[^]]*]|"[^"]*"|'[^']*'|\d+|(?!\w))""")
_ESCAPES = {r"\n": "\n", r"\t": "\t", r"\f": "\f", r"\\": "\\"}
# Lab's defaults, less its pop-ups about news and updates. What the user has chosen in Lab still wins.
_JUPYTER_CONFIG = Path(__file__).with_name("jupyter")
_BENCH_FLAGS: dict[str, dict[str, type]] = {
    "mixture": {"mixture": str, "sampling": str, "eos_id": int, "dtype": str},
    "puzzles": {"output_mode": str, "augment": int},
    "prompts": {"tokenizer": str, "field": str, "overlong": str},
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    top = ArgumentParser(prog="nbkit", description="See and tune what a model will be fed.")
    top.add_argument("--version", action="version", version=f"nbkit {__version__}")
    commands = top.add_subparsers(required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        commands.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
    top.parse_args(words[:1])  # it exits, unless that is a command's name
    name, parser = words[0], commands.choices[words[0]]
    if isinstance(sys.stdout, io.TextIOWrapper):  # a redirect on Windows has few characters
        sys.stdout.reconfigure(errors="backslashreplace")

    def say(level: str, message: object) -> None:
        print(f"{level}: {_with_flags(str(message), parser)}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.simplefilter("default", DataWarning)
        warnings.showwarning = lambda message, *_, **__: say("warning", message)
        try:
            return _COMMANDS[name](parser, words[1:]) or 0
        except (ValueError, OSError, ImportError) as error:
            say("error", error)
            return 1
        except KeyboardInterrupt:
            print("interrupted", file=sys.stderr)
            return 130


def _with_flags(message: str, parser: ArgumentParser) -> str:
    """The library advises field=['a', 'b'], and a command's user must type --field a --field b."""
    flags = re.findall(r"--[\w-]+", parser.format_help())

    def as_flags(advice: re.Match[str]) -> str:
        name, written = advice.groups()
        if _flag(name) not in flags:
            return advice[0]
        values = [text for _, text in re.findall(r"""(["'])(.*?)\1""", written)] or written.split()
        return " ".join(f"{_flag(name)} {shlex.quote(value)}" for value in values) or _flag(name)

    return _ADVICE.sub(as_flags, message)


def _flag(argument: str) -> str:
    return "--" + argument.replace("_", "-")


def _lab(parser: ArgumentParser, words: list[str]) -> int | None:
    """put the notebooks and samples in a folder and open them in JupyterLab"""
    add = parser.add_argument
    add("folder", nargs="?", default=".", metavar="DIR", help="(default: the current folder)")
    add("--ip", default="127.0.0.1", help="the address that Lab listens on (default: this machine alone)")
    add("--port", type=int, help="(default: 8888, or the next that is free)")
    add("--no-browser", action="store_true", help="print the address rather than open it")
    add("--no-open", action="store_true", help="only put the files there")
    args = parser.parse_args(words)

    folder = Path(args.folder).expanduser().resolve()
    _copy_bundle(folder)
    if args.no_open:
        return None
    command = [sys.executable, "-m", "jupyterlab", f"--ip={args.ip}", f"--ServerApp.root_dir={folder}"]
    command += ["--LabApp.default_url=/lab/tree/notebooks/00_start.ipynb"]
    if args.no_browser:
        command.append("--no-browser")
    if args.port is not None:
        command.append(f"--port={args.port}")
    config_folders = [os.environ.get("JUPYTER_CONFIG_PATH"), str(_JUPYTER_CONFIG)]
    os.environ["JUPYTER_CONFIG_PATH"] = os.pathsep.join(filter(None, config_folders))
    sys.stdout.flush()
    if sys.platform != "win32":  # replacing this process lets Lab have its signals
        if os.geteuid() == 0:  # as in a container
            command.append("--allow-root")
        os.execv(sys.executable, command)
    return subprocess.call(command)


def _copy_bundle(folder: Path) -> None:
    """Add the notebooks and samples that the folder lacks, and never replace one."""
    added, kept = 0, []
    for source in [*walk(BUNDLE / "notebooks"), *walk(BUNDLE / "data_samples")]:
        name = source.relative_to(BUNDLE)
        if not os.path.lexists(folder / name):
            with writing(folder / name) as file:
                file.write(source.read_bytes())
            added += 1
        elif not (folder / name).is_file() or (folder / name).read_bytes() != source.read_bytes():
            kept.append(name)
    if added:
        print(f"Put {counted(added, 'file')} in {folder}.")
    if kept:
        print(f"Kept your own {some(kept)}. Delete a file to get nbkit's version of it.")


def _tokenize(parser: ArgumentParser, words: list[str]) -> None:
    """turn text, code or JSONL into train and val shards"""
    from nbkit.runtime.jobs import torchrun
    from nbkit.tokenizing.pipeline import VOCAB_SIZE, tokenize

    add, either = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("sources", nargs="+", metavar="[NAME=]PATH", help="a file, folder or quoted glob. A NAME may repeat")
    add("-o", "--out", required=True, metavar="DIR", help="the data_dir to make or add to")
    either("--tokenizer", help="a hub name, folder or tokenizer.json (default: DIR's own, else train one)")
    either("--vocab-size", type=int, metavar="N", help=f"of the tokenizer to train (default: {VOCAB_SIZE})")
    add("--val-fraction", type=float, default=0.02, metavar="F", help="of the documents (default: 0.02)")
    add("--field", action="append", help="where a record's text is; repeat it to join several")
    add("--separator", type=_unescape, help=r"what lies between documents in text files, such as '\n\n'")
    add("--on-bad-line", choices=["error", "skip"], default="error", help="(default: error)")
    add("--chat-template", metavar="FILE", help="Jinja for chat records (default: the tokenizer's)")
    add("--loss-on", choices=["all", "assistant"], default="all", help="assistant trains on answers alone")
    add("--special-tokens", choices=["text", "parse"], help="parse makes text such as <|im_end|> the token")
    options = vars(parser.parse_args(words))

    sources, out = _by_name(options.pop("sources")), options.pop("out")
    with torchrun() as distributed:
        sizes = tokenize(sources, out, distributed=distributed, **options)
    if not distributed or os.environ["RANK"] == "0":
        width = max(len("source"), *map(len, sizes))
        print(f"{'source':<{width}} {'documents':>12} {'train tokens':>16} {'val tokens':>14}")
        for name, size in sizes.items():
            print(f"{name:<{width}} {size['documents']:>12,} {size['train']:>16,} {size['val']:>14,}")
        print(f"Pass data_dir={out!r} to MixtureLoader, or set NBKIT_DATA.")


def _unescape(text: str) -> str:
    """A shell passes a newline as a backslash and an n."""
    return re.sub(r"\\[ntf\\]", lambda found: _ESCAPES[found[0]], text)


def _by_name(words: list[str]) -> dict[str, list[str]]:
    """Each source's paths. One that is given no name is called after its file or folder."""
    sources: dict[str, list[str]] = {}
    for word in words:
        name, equals, path = word.partition("=")
        if not equals or os.path.exists(word) or re.search(r"[/\\]", name):
            whole, path = Path(os.path.abspath(word)), word
            name = next(part for part in reversed(whole.parts) if not re.search(r"[*?]", part)).lstrip(".")
            name = name.partition(".")[0] if whole.is_file() else name
            if sources.get(name, [path]) != [path]:
                both = f"{sources[name][0]} and {path}"
                raise ValueError(f"{both} would both be the source {name!r}. Write NAME=PATH.")
        sources.setdefault(name, []).append(path)
    return sources


def _build_puzzles(parser: ArgumentParser, words: list[str]) -> None:
    """write ARC tasks and their variants as arrays"""
    from nbkit.puzzles.build import LAYOUTS, build_puzzles
    from nbkit.puzzles.grids import SIDE

    add = parser.add_argument
    add("paths", nargs="*", metavar="PATH", help="ARC JSON to train on: a file, a folder or a glob")
    add("--out", required=True, metavar="DIR", help="the folder to write; an earlier build there is replaced")
    held_out = "ARC JSON to evaluate on: its demos go to the train split and its tests to the test split"
    add("--held-out", nargs="+", action="extend", default=[], metavar="PATH", help=held_out)
    leaks = "a task that gives away a test is not written. This frees its ids too; --no-drop-leaks writes it"
    add("--drop-leaks", action=argparse.BooleanOptionalAction, help=leaks)
    add("--augment", type=int, default=0, metavar="N", help="variants of each task to add (default: 0)")
    add("--layout", choices=LAYOUTS, default="trm", help="whose loader will read the arrays (default: trm)")
    add("--img-size", type=int, default=SIDE, metavar="N", help=f"the canvas's side (default: {SIDE})")
    options = vars(parser.parse_args(words))

    paths, out = options.pop("paths"), options.pop("out")
    splits = build_puzzles(paths, out, **options)
    for split, metadata in splits.items():
        groups, puzzles = metadata["total_groups"], metadata["total_puzzles"]
        examples = round(puzzles * metadata["mean_puzzle_examples"])
        print(f"{split}: {groups:,} groups, {puzzles:,} puzzles, {examples:,} examples")
    if "test" not in splits:
        print("There is no test split: name its tasks with --held-out.")
    print(f"Wrote {out}")


def _check(parser: ArgumentParser, words: list[str]) -> int:
    """look for faults in shards, puzzles or prompts"""
    from nbkit.cli.check import check

    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="files, folders or globs; sets of puzzles are compared too")
    add("--field", action="append", help="where a record's prompt is; repeat it to join several")
    add("--sample", metavar="TOKENS", help="read only so many from each source, such as 20M (default: all)")
    add("--html", metavar="FILE", help="also write one page, with charts and example documents")
    add("--json", action="store_true", help="print the findings, and every place in the shards, as JSON")
    add("--against-field", action="append", metavar="FIELD", help="where a benchmark item's text is")
    _add_checking_flags(parser)
    return check(parser.parse_args(words))


def _clean(parser: ArgumentParser, words: list[str]) -> None:
    """write a copy of the shards without the documents that check finds"""
    from nbkit.analysis.tokens.check import DOCUMENT_KINDS, Checker, summarise
    from nbkit.runtime.jobs import Ranks, torchrun
    from nbkit.tokenizing.clean import REMOVED, check_unused, clean

    add = parser.add_argument
    add("data", metavar="DATA", help="a data folder, or a path of shards; it is not changed")
    add("--out", required=True, metavar="CLEAN", help="the data folder to make")
    drop = f"the kinds to take out, of {', '.join(DOCUMENT_KINDS)} (default: all)"
    add("--drop", action="extend", nargs="+", choices=DOCUMENT_KINDS, metavar="KIND", help=drop)
    add("--against-field", "--field", action="append", metavar="FIELD", help="where an item's text is")
    _add_checking_flags(parser)
    args = parser.parse_args(words)

    kinds = args.drop or DOCUMENT_KINDS
    if not args.against and (args.against_field or "contamination" in (args.drop or ())):
        raise ValueError("there is no benchmark to look for. Name one with --against.")
    if args.against and "contamination" not in kinds:
        raise ValueError("the benchmark's items would stay. Add contamination to --drop.")
    check_unused(local_path(args.out))  # before the scan, which may take hours
    settings = {"eos_id": args.eos_id, "dtype": args.dtype, "delimiter": args.delimiter}
    benchmarks = {path: path for path in args.against}
    with torchrun() as distributed:
        checker = Checker(
            args.data, against=benchmarks, field=args.against_field, tokenizer=args.tokenizer, **settings
        )
        ranks = Ranks(distributed)
        found = checker.run(ranks=ranks)
        broken = found[found["kind"] == "format"]
        if len(broken):  # what cannot be read cannot be called clean
            raise DataError(broken["detail"].iloc[0], place=broken["file"].iloc[0])
        goes = found["kind"].isin(kinds)
        removed = clean(checker.corpus, found[goes], args.out, distributed=distributed)
    if ranks.rank == 0:
        for (source, kind), rows in removed.groupby(["source", "kind"]):
            documents, tokens = counted(len(rows), "document"), counted(rows["tokens"].sum(), "token")
            print(f"{source}: {kind}: {documents}, {tokens}")
        for finding in summarise(found[~goes], checker.corpus):
            print(f"left in: {finding.where}: {finding.text}")
        print(f"Wrote {args.out}, without {counted(len(removed), 'document')}. Its {REMOVED} lists them.")


def _add_checking_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--against", action="append", default=[], metavar="BENCHMARK", help="look for its items; may repeat")
    add("--tokenizer", help="a hub name, folder or tokenizer.json (default: what tok/meta.json says)")
    add("--eos-id", type=int, metavar="ID", help="for shards with no tok/meta.json")
    add("--dtype", help="for shards that do not record their width")
    add("--delimiter", help="after, before or index: where EOS lies in a document (default: detected)")


def _bench(parser: ArgumentParser, words: list[str]) -> None:
    """measure whether a training step would wait for a loader"""
    from nbkit.analysis.throughput import STEP_KINDS, measure_throughput, name_setting

    add = parser.add_argument
    add("source", nargs="?", default="mixture", help="mixture, puzzles, prompts, or MODULE:NAME of your own")
    add("path", nargs="?", help="the loader's data (default: the samples)")
    add("--depths", type=int, nargs="+", default=[0, 1, 2, 4], metavar="N", help="(default: 0 1 2 4)")
    add("--batch-sizes", type=int, nargs="+", default=[64], metavar="N", help="(default: 64)")
    add("--lengths", type=int, nargs="+", default=[2048], metavar="N", help="(default: 2048)")
    add("--devices", nargs="+", default=["auto"], metavar="DEVICE", help="(default: auto)")
    add("--step-ms", type=float, default=10, metavar="MS", help="the training step's length (default: 10)")
    add("--step-kind", choices=STEP_KINDS, default="wait", help="what the step does (default: wait)")
    add("--steps", type=int, default=50, metavar="N", help="timed in each run (default: 50)")
    add("--repeats", type=int, default=3, metavar="N", help="(default: 3)")
    for loader, kinds in _BENCH_FLAGS.items():
        group = parser.add_argument_group(f"for {loader}, as its loader's arguments")
        for name, kind in kinds.items():
            action = "append" if name == "field" else "store"
            group.add_argument(_flag(name), type=kind, action=action, default=argparse.SUPPRESS)
    options = vars(parser.parse_args(words))

    name = options.pop("source")
    for loader, kinds in _BENCH_FLAGS.items():
        if loader != name and (stray := kinds.keys() & options.keys()):
            raise ValueError(f"{_flag(min(stray))} is for {loader}, not {name}")
    source = _imported(name) if ":" in name else name
    with Progress("measuring", "run") as bar:

        def advance(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        result = measure_throughput(source, progress=advance, **options)
    print(f"{'setting':<24} {'depth':>5} {'batches/s':>10} {'stalled':>8} {'wait ms':>8} {'p99 ms':>8}")
    for (*setting, depth), each in result.summary().iterrows():
        figures = f"{each.speed:>10,.0f} {each.stall:>8.1%} {each.wait_ms:>8.2f} {each.wait_ms_p99:>8.2f}"
        print(f"{name_setting(*setting):<24} {depth:>5} {figures}")
    print(f"\n{result.verdict()}")


def _imported(name: str) -> Any:
    sys.path.insert(0, "")  # as `python -m` would
    try:
        return pkgutil.resolve_name(name)
    except AttributeError as error:
        raise ValueError(f"{name}: {error}") from None


_COMMANDS: dict[str, Callable[[ArgumentParser, list[str]], int | None]] = {
    "lab": _lab,
    "tokenize": _tokenize,
    "build-puzzles": _build_puzzles,
    "check": _check,
    "clean": _clean,
    "bench": _bench,
}
