"""`nbkit lab`."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from nbkit.core.errors import counted, some
from nbkit.core.files import BUNDLE, walk, writing

# Lab's defaults, less its pop-ups about news and updates. What the user has chosen in Lab still wins.
_JUPYTER_CONFIG = Path(__file__).with_name("jupyter")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", nargs="?", default=".", metavar="DIR", help="(default: the current folder)")
    add("--ip", default="127.0.0.1", help="the address that Lab listens on (default: this machine alone)")
    add("--port", type=int, help="(default: 8888, or the next that is free)")
    add("--no-browser", action="store_true", help="print the address rather than open it")
    add("--no-open", action="store_true", help="only put the files there")


def run(args: argparse.Namespace) -> int:
    folder = Path(args.folder).expanduser().resolve()
    added, kept = copy_bundle(folder)
    if added:
        print(f"Put {counted(added, 'file')} in {folder}.")
    if kept:
        print(f"Kept your own {some(kept)}. Delete a file to get nbkit's version of it.")
    if args.no_open:
        return 0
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


def copy_bundle(folder: Path) -> tuple[int, list[str]]:
    """Add the files that the folder lacks. Returns how many, and the names of those that differ there."""
    added, kept = 0, []
    for source in [*walk(BUNDLE / "notebooks"), *walk(BUNDLE / "data_samples")]:
        name = source.relative_to(BUNDLE)
        if not os.path.lexists(folder / name):
            with writing(folder / name) as file:
                file.write(source.read_bytes())
            added += 1
        elif not (folder / name).is_file() or (folder / name).read_bytes() != source.read_bytes():
            kept.append(str(name))
    return added, kept
