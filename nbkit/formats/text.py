"""Text, JSON, YAML and CSV files as people save them: compressed or not, from any editor or spreadsheet."""

import contextlib
import csv
import gzip
import io
import itertools
import json
import sys
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import yaml

from nbkit.core.errors import DataError
from nbkit.core.files import MAX_DOCUMENT_BYTES, MAX_NESTING, MAX_RECORD_BYTES, StrPath, reading

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK_SIZE = 1 << 20
TOO_DEEP = f"nested deeper than the limit of {MAX_NESTING} levels. Flatten it."

_GZIP_MAGIC = b"\x1f\x8b"
_ZSTD_MAGIC = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd starts with a skippable frame
_DELIMITERS = "\t;|,"  # the comma is last, since files that use the others may have commas in their numbers
_ONE_COLUMN = "\0"  # splits nothing, so that commas in a lone column need no quotes
_MOST_TITLES, _SAMPLE_ROWS = 10, 50


@contextlib.contextmanager
def open_text(path: StrPath) -> Iterator[io.TextIOWrapper]:
    """Every line ends in a newline. Bytes that are not UTF-8 come as surrogates, so a line can be named."""
    with reading(path) as file:
        try:
            plain = _unpacked(file)
            head = plain.peek(64)[:64]
            encoding = json.detect_encoding(head)
            if b"\0" in head and encoding not in ("utf-16", "utf-32"):  # its names for those with a mark
                raise DataError("binary, or UTF-16 with no byte-order mark. Save it as UTF-8.", place=path)
            with io.TextIOWrapper(plain, encoding, "surrogateescape") as text:
                yield text
        except (EOFError, UnicodeDecodeError, gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
            raise DataError(f"damaged or cut short ({error}). Copy it again.", place=path) from None


def _unpacked(file: BinaryIO) -> Any:
    magic = file.read(4)
    file.seek(0)
    if magic.startswith(_GZIP_MAGIC):
        return gzip.open(file)
    if magic in _ZSTD_MAGIC:
        return zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31})  # for --long=31
    return file


def read_blocks(path: StrPath) -> Iterator[str]:
    """A file's text, about a megabyte at a time."""
    line = 1
    with open_text(path) as text:
        while block := text.read(BLOCK_SIZE):
            try:
                block.encode()
            except UnicodeEncodeError as error:
                line += block.count("\n", 0, error.start)
                raise DataError(
                    "these bytes are not UTF-8. Save the file as UTF-8.", place=f"{path}, line {line}"
                ) from None
            yield block
            line += block.count("\n")


def read_text(path: StrPath, limit: int = MAX_DOCUMENT_BYTES) -> str:
    """A whole file, if it is within `limit` once unpacked."""
    blocks, size = [], 0
    for block in read_blocks(path):
        size += len(block)
        if size > limit:
            raise DataError(f"larger than the limit of {limit >> 20} MiB for this kind of file.", place=path)
        blocks.append(block)
    return "".join(blocks)


def unique_keys(pairs: list[tuple[str, Any]], place: object = None) -> dict[str, Any]:
    """A dict of the pairs. Parsers keep the last of two equal keys, which would lose data in silence."""
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise DataError(f"the key {key!r} appears more than once. Keep one.", place=place)
    return mapping


def read_json(path: StrPath, limit: int = MAX_DOCUMENT_BYTES) -> Any:
    text = read_text(path, limit)
    if not text.strip():
        raise DataError("the file is empty. Write or copy it again.", place=path)
    try:
        return json.loads(text, object_pairs_hook=unique_keys)
    except json.JSONDecodeError as error:
        raise DataError(
            f"not valid JSON ({error.msg}). Mend it, or copy the file again if it was cut short.",
            place=f"{path}, line {error.lineno}, column {error.colno}",
        ) from None
    except RecursionError:
        raise DataError(TOO_DEEP, place=path) from None
    except ValueError as error:  # a repeated key, or an integer of thousands of digits
        raise DataError(error, place=path) from None


def read_yaml(path: StrPath, limit: int) -> Any:
    """Every scalar stays text, or a source named `no` would become False."""

    class Loader(yaml.BaseLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            pairs = [(self.construct_scalar(key), self.construct_object(value)) for key, value in node.value]
            mapping = unique_keys(pairs, f"{path}, after line {node.start_mark.line}")
            # `<<: *stable` starts from another phase's weights.
            return mapping.pop("<<") | mapping if isinstance(mapping.get("<<"), dict) else mapping

    written = read_text(path, limit)
    try:
        # YAML forbids tabs, and takes the no-break spaces of text pasted from a page for letters.
        return yaml.load(written.replace("\u00a0", " ").expandtabs(4), Loader)
    except RecursionError:
        raise DataError(TOO_DEEP, place=path) from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        remedy = "Indent with spaces, as a tab counts as four." if "\t" in written else "Mend it."
        raise DataError(
            f"not valid YAML ({getattr(error, 'problem', error)}). {remedy}",
            place=f"{path}, line {mark.line + 1}" if mark else path,
        ) from None


class CsvRow(NamedTuple):
    number: int  # as a spreadsheet numbers it, with the titles and the empty rows
    cells: list[str]

    @property
    def reach(self) -> int:
        """How many cells there are up to the last that is filled."""
        return max(column for column, cell in enumerate(self.cells, 1) if cell.strip())

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows each delimiter, as in prose and in tables typed by hand."""
        return self.reach > 1 and all(cell.startswith(" ") for cell in self.cells[1 : self.reach])


def read_csv(path: StrPath, *, may_be_one_column: bool = True) -> Iterator[CsvRow]:
    """The header and the rows below it, less the empty ones. Titles above the header are passed over."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))  # the module has one limit for all
    with open_text(path) as text:
        delimiter, header = _find_header(text.read(BLOCK_SIZE), may_be_one_column)
    if header is None:
        return
    with open_text(path) as text:
        lines = _whole_lines(text, path)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=header.is_spaced, strict=True)
        yield from (row for row in _filled_rows(reader, path) if row.number >= header.number)


def _find_header(head: str, may_be_one_column: bool) -> tuple[str, CsvRow | None]:
    """The delimiter and the header: the first row that most rows below it fit, or else the very first.

    csv.Sniffer will not do. It fails on titles, and takes the commas in cells of prose for delimiters.
    """
    readers = {delimiter: csv.reader(io.StringIO(head), delimiter=delimiter) for delimiter in _DELIMITERS}
    samples = {key: list(itertools.islice(_filled_rows(each), _SAMPLE_ROWS)) for key, each in readers.items()}
    if not all(samples.values()):
        return _ONE_COLUMN, None
    for position in range(_MOST_TITLES + 1):
        fits = {delimiter: _fit(sample, position) for delimiter, sample in samples.items()}
        best = max(fits, key=fits.__getitem__)
        if fits[best] > 0.5:
            header = samples[best][position]
            has_numbers = any(cell.strip().isdigit() for cell in header.cells)
            if position and (has_numbers or (header.is_spaced and may_be_one_column)):
                break  # it is data, or prose in a lone column, so what lies above is no title
            return best, header
    widest = max(samples, key=lambda delimiter: len(samples[delimiter][0].cells))
    header = samples[widest][0]
    return widest if len(header.cells) > 1 else _ONE_COLUMN, header


def _fit(sample: list[CsvRow], position: int) -> float:
    """The share of the rows below `position` that would fit under it as their header."""
    if position + 1 >= len(sample):
        return 0
    header, below = sample[position], sample[position + 1 :]
    is_note = header.cells[0].endswith(":") and not header.cells[header.reach - 1].endswith(":")  # Date:,May
    is_sentence = position > 0 and header.is_spaced and not below[0].is_spaced
    if is_note or is_sentence or header.reach < max(2, below[0].reach):
        return 0
    fitting = [row for row in below if len(row.cells) == len(header.cells) and row.reach <= header.reach]
    return len(fitting) / len(below)


def _whole_lines(text: io.TextIOWrapper, path: StrPath) -> Iterator[str]:
    while line := text.readline(MAX_RECORD_BYTES + 1):
        if len(line) > MAX_RECORD_BYTES:
            raise DataError(
                f"a line is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB. Split it.", place=path
            )
        yield line


def _filled_rows(reader: Iterable[list[str]], path: StrPath = "") -> Iterator[CsvRow]:
    number = 0
    try:
        for number, cells in enumerate(reader, 1):
            if any(map(str.strip, cells)):
                yield CsvRow(number, cells)
    except csv.Error as error:  # where the later rows start is unknown, so this one cannot be skipped
        raise DataError(
            f"not valid CSV ({error}). A cell that opens with a quote must close with one, and double "
            "those inside it. Mend it, or copy the file again if it was cut short.",
            place=f"{path}, row {number + 1}",
        ) from None


def fold(name: object) -> str:
    """`Prompt` and ` prompt ` both mean `prompt`."""
    return str(name).strip().lower()


def spellings(name: str, known: Collection[str]) -> list[str]:
    """What `name` may stand for: itself if it is known, else all that differ from it in case or spaces."""
    if name in known:
        return [name]
    wanted = fold(name)
    return [other for other in known if fold(other) == wanted]


def fold_keys(mapping: Mapping[Any, Any], place: object = None) -> dict[str, Any]:
    """The mapping under its folded keys. Two that fold alike are an error, since one would be lost."""
    folded: dict[str, Any] = {}
    for key, value in mapping.items():
        if fold(key) in folded:
            raise DataError(
                f"the key {fold(key)!r} appears more than once, in keys that differ only in case or "
                "spaces. Keep one.",
                place=place,
            )
        folded[fold(key)] = value
    return folded
