"""tok/meta.json and a source's nbkit.json: what shards cannot say about themselves."""

from pathlib import Path
from typing import Any

import numpy as np

from nbkit.core.errors import DataError, check_choice, check_int
from nbkit.core.limits import MAX_SETTINGS_BYTES
from nbkit.formats.json_yaml import read_json

META_FORMAT = 1
SOURCE_META = "nbkit.json"  # beside the shards that `tokenize` writes, so that it moves with them


def token_dtype(dtype: Any) -> np.dtype:
    try:
        if np.dtype(dtype).kind in "iu":
            return np.dtype(dtype).newbyteorder("<")
    except (TypeError, ValueError, SyntaxError):
        pass
    raise ValueError(f"dtype must be an integer type, such as 'uint16' or 'uint32', not {dtype!r}")


def read_meta(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    meta = read_json(path, MAX_SETTINGS_BYTES)
    if not isinstance(meta, dict):
        raise DataError('expected an object, such as {"eos_id": 50256, "dtype": "uint16"}.', place=path)
    if meta.get("format", META_FORMAT) != META_FORMAT:
        raise DataError(f"format {meta['format']!r} is not format {META_FORMAT}. Upgrade nbkit.", place=path)
    meta = {key: value for key, value in meta.items() if value is not None}
    try:
        check_int("eos_id", meta.get("eos_id", 0), least=0)
        check_int("vocab_size", meta.get("vocab_size", 1))
        check_choice("delimiter", str(meta.get("delimiter", "after")), ("after", "before", "index"))
        token_dtype(meta.get("dtype", "uint16"))
        if not isinstance(meta.get("tokenizer", ""), str):
            raise ValueError("tokenizer must be a folder or a hub name")
    except ValueError as error:
        raise DataError(error, place=path) from None
    return meta
