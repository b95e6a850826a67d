"""`nbkit build-puzzles`."""

import argparse

from nbkit.puzzles.build import LAYOUTS, build_puzzles
from nbkit.puzzles.grids import SIDE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="*", metavar="PATH", help="ARC JSON to train on: a file, a folder or a glob")
    add("--out", required=True, metavar="DIR", help="the folder to write; an earlier build there is replaced")
    add(
        "--held-out",
        nargs="+",
        action="extend",
        default=[],
        metavar="PATH",
        help="ARC JSON to evaluate on: its demos go to the train split and its tests to the test split",
    )
    add(
        "--drop-leaks",
        action=argparse.BooleanOptionalAction,
        help="a training task that gives away a held-out test is not written, and keeps its ids. "
        "--drop-leaks takes its ids too, and --no-drop-leaks writes it",
    )
    add("--augment", type=int, default=0, metavar="N", help="variants of each task to add (default: 0)")
    add("--layout", choices=LAYOUTS, default="trm", help="whose loader will read the arrays (default: trm)")
    add("--img-size", type=int, default=SIDE, metavar="N", help=f"the canvas's side (default: {SIDE})")


def run(args: argparse.Namespace) -> int:
    splits = build_puzzles(
        args.paths,
        args.out,
        held_out=args.held_out,
        drop_leaks=args.drop_leaks,
        augment=args.augment,
        layout=args.layout,
        img_size=args.img_size,
    )
    for split, metadata in splits.items():
        groups, puzzles = metadata["total_groups"], metadata["total_puzzles"]
        examples = round(puzzles * metadata["mean_puzzle_examples"])
        print(f"{split}: {groups:,} groups, {puzzles:,} puzzles, {examples:,} examples")
    if "test" not in splits:
        print("There is no test split: name its tasks with --held-out.")
    print(f"Wrote {args.out}")
    return 0
