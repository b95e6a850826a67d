"""`nbkit lab`."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from nbkit.errors import some
from nbkit.files import BUNDLE, writing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", nargs="?", default=".", metavar="DIR", help="(default: the current folder)")
    add("--port", type=int, help="(default: 8888, or the next that is free)")
    add("--no-browser", action="store_true", help="print the address rather than open it")
    add("--no-open", action="store_true", help="only put the files there")


def run(args: argparse.Namespace) -> int:
    folder = Path(args.folder).expanduser().resolve()
    added, kept = copy_bundle(folder)
    if added:
        print(f"Put {added} file(s) in {folder}.")
    if kept:
        print(f"Kept your own {some(kept)}. Delete a file to get nbkit's version of it.")
    if args.no_open:
        return 0
    command = [sys.executable, "-m", "jupyterlab", "--ip=127.0.0.1", f"--ServerApp.root_dir={folder}"]
    command += ["--LabApp.default_url=/lab/tree/notebooks/01_mixture_tuning.ipynb"]
    command += ["--no-browser"] * args.no_browser + [f"--port={args.port}"] * (args.port is not None)
    sys.stdout.flush()
    if sys.platform != "win32":  # replacing this process lets Lab have its signals
        os.execv(sys.executable, command + ["--allow-root"] * (os.geteuid() == 0))  # as in a container
    return subprocess.call(command)


def copy_bundle(folder: Path) -> tuple[int, list[str]]:
    """Add the files that the folder lacks. Returns how many, and the names of those that differ there."""
    added, kept = 0, []
    for source in sorted([*BUNDLE.glob("notebooks/*"), *BUNDLE.glob("data_samples/**/*")]):
        name = source.relative_to(BUNDLE)
        if source.is_dir() or any(part.startswith((".", "__pycache__")) for part in name.parts):
            continue
        if not os.path.lexists(folder / name):
            with writing(folder / name) as file:
                file.write(source.read_bytes())
            added += 1
        elif not (folder / name).is_file() or (folder / name).read_bytes() != source.read_bytes():
            kept.append(str(name))
    return added, kept
