"""`nbkit bench`."""

import argparse
import pkgutil
import sys
from typing import Any

from nbkit.analysis.throughput import LOADERS, STEP_KINDS, measure_throughput, name_setting
from nbkit.core.errors import check_choice
from nbkit.core.progress import Progress

_LOADER_FLAGS: dict[str, dict[str, type]] = {
    "mixture": {"mixture": str, "sampling": str, "eos_id": int, "dtype": str},
    "puzzles": {"output_mode": str, "augment": int},
    "prompts": {"tokenizer": str, "field": str, "overlong": str},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
    for loader, flags in _LOADER_FLAGS.items():
        group = parser.add_argument_group(f"for {loader}, as its loader's arguments")
        for name, kind in flags.items():
            flag, action = "--" + name.replace("_", "-"), "append" if name == "field" else "store"
            group.add_argument(flag, type=kind, action=action, default=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    options = vars(args).copy()
    name = options.pop("source")
    source = _import(name) if ":" in name else check_choice("the source", name, LOADERS)
    for loader, flags in _LOADER_FLAGS.items():
        stray = sorted(flags.keys() & options.keys())
        if stray and loader != name:
            raise ValueError(f"--{stray[0].replace('_', '-')} is for {loader}, not {name}")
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
    return 0


def _import(name: str) -> Any:
    sys.path.insert(0, "")  # as `python -m` would
    try:
        return pkgutil.resolve_name(name)
    except AttributeError as error:
        raise ValueError(f"{name}: {error}") from None
