"""The `nbkit` command. Each subcommand is a module with `add_arguments(parser)` and `run(args) -> status`."""

import argparse
import importlib
import io
import re
import shlex
import sys
import warnings
from collections.abc import Collection, Sequence

from nbkit import __version__
from nbkit.core.errors import DataWarning

_COMMANDS = {
    "lab": "put the notebooks and samples in a folder and open them in JupyterLab",
    "tokenize": "turn text, code or JSONL into train and val shards",
    "build-puzzles": "write ARC tasks and their variants as arrays",
    "check": "look for faults in shards, puzzles or prompts",
    "clean": "write a copy of the shards without the documents that check finds",
    "bench": "measure whether a training step would wait for a loader",
}
_ADVICE = re.compile(r"""(?<= )(\w+)=(\[[^]]*]|"[^"]*"|'[^']*'|\d+|(?!\w))""")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="nbkit", description="See and tune what a model will be fed.")
    parser.add_argument("--version", action="version", version=f"nbkit {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if words[:1] == [name]:  # the others would import torch for nothing
            command = importlib.import_module(f"nbkit.cli.{name.replace('-', '_')}")
            command.add_arguments(subparser)
            flags = re.findall(r"--[\w-]+", subparser.format_help())
    args = parser.parse_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a redirect on Windows has few characters
        sys.stdout.reconfigure(errors="backslashreplace")

    def say(level: str, message: object) -> None:
        print(f"{level}: {_with_flags(str(message), flags)}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.simplefilter("default", DataWarning)
        warnings.showwarning = lambda message, *_, **__: say("warning", message)
        try:
            return command.run(args)
        except (ValueError, OSError, ImportError) as error:
            say("error", error)
            return 1
        except KeyboardInterrupt:
            print("interrupted", file=sys.stderr)
            return 130


def _with_flags(message: str, flags: Collection[str]) -> str:
    """The library advises field=['a', 'b'], and a command's user must type --field a --field b."""

    def as_flags(advice: re.Match[str]) -> str:
        name, written = advice.groups()
        flag = "--" + name.replace("_", "-")
        if flag not in flags:
            return advice[0]
        values = [text for _, text in re.findall(r"""(["'])(.*?)\1""", written)] or written.split()
        return " ".join(f"{flag} {shlex.quote(value)}" for value in values) or flag

    return _ADVICE.sub(as_flags, message)
