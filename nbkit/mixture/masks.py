"""Loss masks: beside a shard, a file with no header and a byte a token, 1 where the token is trained on."""

import os
import re
from pathlib import Path

from nbkit.core.errors import DataError, counted, some
from nbkit.core.files import reading
from nbkit.mixture.meta import SOURCE_META, read_meta
from nbkit.mixture.raw import read_sample

MASK_FORMAT = 1  # `mask_format` in a source's nbkit.json
MASK_ENDING = ".loss_mask"  # no release takes a file with this ending for a shard

_OLMO_TOKENS = re.compile(r"token_ids|input_ids")
_OLMO_MASKS = ("labels_mask", "label_mask")


def mask_beside(shard_path: str) -> str | None:
    """`00000.loss_mask` for `00000.bin`, and `labels_mask_part_0.npy` for `token_ids_part_0.npy`."""
    folder, name = os.path.split(shard_path)
    names = [os.path.splitext(name)[0] + MASK_ENDING]
    if _OLMO_TOKENS.search(name):
        names += [_OLMO_TOKENS.sub(word, name, count=1) for word in _OLMO_MASKS]
    paths = (os.path.join(folder, name) for name in names)
    return next(filter(os.path.lexists, paths), None)  # a broken link is an error, not an absent mask


def check_mask(path: str, shard_path: str, tokens: int) -> None:
    with reading(path) as file:
        size, sample = file.seek(0, 2), read_sample(file)
    if sample.lstrip(b"\0\1"):
        raise DataError(
            "a loss mask has no header and only the bytes 0 and 1, but this has others. "
            "Write it with `mask.astype(bool).tofile(path)`.",
            place=path,
        )
    if size != tokens:
        raise DataError(
            f"a loss mask has a byte for each token, but this has {size:,} for the {tokens:,} tokens of "
            f"{os.path.basename(shard_path)}. Check dtype, or copy both files again.",
            place=path,
        )


def check_all_or_none(masks: dict[str, str | None]) -> None:
    """`masks` maps each shard of a source to its mask. A lost one would have the prompts trained on."""
    folders = sorted({os.path.dirname(shard) for shard in masks})
    recorded = [_records_masks(Path(folder, SOURCE_META)) for folder in folders]
    bare = [shard for shard, mask in masks.items() if not mask]
    if bare and (any(recorded) or len(bare) < len(masks)):
        raise DataError(
            f"this source has loss masks, but there is none beside {counted(len(bare), 'shard')} "
            f"({some(map(os.path.basename, bare))}). Copy the masks too, or tokenise the source again.",
            place=bare[0],
        )


def _records_masks(path: Path) -> bool:
    version = read_meta(path).get("mask_format")
    if version not in (None, MASK_FORMAT):
        raise DataError(f"mask_format {version!r} is not format {MASK_FORMAT}. Upgrade nbkit.", place=path)
    return version is not None
