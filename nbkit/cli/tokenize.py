"""`nbkit tokenize`."""

import argparse
import dataclasses
import os
import re
from pathlib import Path

from nbkit.runtime.jobs import torchrun
from nbkit.tokenizing.inputs import Options
from nbkit.tokenizing.pipeline import VOCAB_SIZE, tokenize

_ESCAPES = {r"\n": "\n", r"\t": "\t", r"\f": "\f", r"\\": "\\"}
_OPTIONS = ["tokenizer", "vocab_size", *(option.name for option in dataclasses.fields(Options))]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "sources",
        nargs="+",
        metavar="[NAME=]PATH",
        help="a file, a folder or a quoted glob. Repeat a NAME to give its source several",
    )
    add("-o", "--out", required=True, metavar="DIR", help="the data_dir to make or add to")
    choice = parser.add_mutually_exclusive_group().add_argument
    choice("--tokenizer", help="a hub name, folder or tokenizer.json (default: DIR's own, else train one)")
    choice("--vocab-size", type=int, metavar="N", help=f"of the tokenizer to train (default: {VOCAB_SIZE})")
    add("--val-fraction", type=float, default=0.02, metavar="F", help="of the documents (default: 0.02)")
    add("--field", action="append", help="where a record's text is; repeat it to join several")
    add("--separator", metavar="TEXT", help=r"what lies between documents in text files, such as '\n\n'")
    add("--on-bad-line", choices=["error", "skip"], default="error", help="(default: error)")
    add("--chat-template", metavar="FILE", help="Jinja for chat records (default: the tokenizer's)")
    add(
        "--loss-on",
        choices=["all", "assistant"],
        default="all",
        help="assistant writes masks, so that only answers are trained on (default: all)",
    )
    add(
        "--special-tokens",
        choices=["text", "parse"],
        help="parse makes text such as <|im_end|> the token, for chats that are rendered already",
    )


def run(args: argparse.Namespace) -> int:
    sources: dict[str, list[str]] = {}
    for word in args.sources:
        name, path = _named(word)
        if path == word and sources.get(name, [path]) != [path]:
            raise ValueError(
                f"{sources[name][0]} and {path} would both be the source {name!r}. Write NAME=PATH."
            )
        sources.setdefault(name, []).append(path)
    options = {name: getattr(args, name) for name in _OPTIONS}
    options["separator"] = args.separator and _unescape(args.separator)
    with torchrun() as distributed:
        sizes = tokenize(sources, args.out, distributed=distributed, **options)
    if not distributed or os.environ["RANK"] == "0":
        width = max(len("source"), *map(len, sizes))
        print(f"{'source':<{width}} {'documents':>12} {'train tokens':>16} {'val tokens':>14}")
        for name, size in sizes.items():
            print(f"{name:<{width}} {size['documents']:>12,} {size['train']:>16,} {size['val']:>14,}")
        print(f"Pass data_dir={args.out!r} to MixtureLoader, or set NBKIT_DATA.")
    return 0


def _unescape(text: str) -> str:
    """A shell passes a newline as a backslash and an n."""
    return re.sub(r"\\[ntf\\]", lambda found: _ESCAPES[found[0]], text)


def _named(word: str) -> tuple[str, str]:
    """Without a name, a source is called after its file or folder."""
    name, equals, path = word.partition("=")
    if equals and not os.path.exists(word) and not re.search(r"[/\\]", name):
        return name, path
    whole = Path(os.path.abspath(word))
    last = next(part for part in reversed(whole.parts) if not re.search(r"[*?]", part))
    name = last.lstrip(".")
    if whole.is_file():
        name = name.partition(".")[0]
    return name, word
