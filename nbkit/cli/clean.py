"""`nbkit clean`."""

import argparse

from nbkit.analysis.tokens.check import DOCUMENT_KINDS, Checker, summarise
from nbkit.core.errors import DataError, counted
from nbkit.core.files import local_path
from nbkit.mixture.sidecars import DELIMITERS
from nbkit.runtime.jobs import Ranks, torchrun
from nbkit.tokenizing.clean import REMOVED, check_unused, clean


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help="a data folder, or a path of shards; it is not changed")
    add("--out", required=True, metavar="CLEAN", help="the data folder to make")
    against_help = "take out the documents that hold its items; repeat it for several"
    add("--against", action="append", default=[], metavar="BENCHMARK", help=against_help)
    field_help = "where an item's text is (default: a usual name)"
    add("--against-field", "--field", action="append", metavar="FIELD", help=field_help)
    drop_help = f"the kinds to take out, of {', '.join(DOCUMENT_KINDS)} (default: all)"
    add("--drop", action="extend", nargs="+", choices=DOCUMENT_KINDS, metavar="KIND", help=drop_help)
    add("--tokenizer", help="the one that made the shards, if tok/meta.json does not say")
    add("--eos-id", type=int, metavar="ID", help="for shards with no tok/meta.json")
    add("--dtype", help="for shards that do not record their width")
    add("--delimiter", choices=DELIMITERS, help="where EOS lies in a document (default: detected)")


def run(args: argparse.Namespace) -> int:
    kinds = args.drop or DOCUMENT_KINDS
    if not args.against and (args.against_field or "contamination" in (args.drop or ())):
        raise ValueError("there is no benchmark to look for. Name one with --against.")
    if args.against and "contamination" not in kinds:
        raise ValueError("the benchmark's items would stay. Add contamination to --drop.")
    check_unused(local_path(args.out))  # before the scan, which may take hours
    settings = {"eos_id": args.eos_id, "dtype": args.dtype, "delimiter": args.delimiter}
    benchmarks = {path: path for path in args.against}
    with torchrun() as distributed:
        try:
            checker = Checker(
                args.data, against=benchmarks, field=args.against_field, tokenizer=args.tokenizer, **settings
            )
        except DataError as error:
            raise DataError(str(error).replace("field=", "against_field=")) from None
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
    return 0
