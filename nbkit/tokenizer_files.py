"""Opening a tokenizer by hub name or path, with transformers only where it makes a difference."""

import contextlib
import importlib.util
import re
from pathlib import Path
from typing import Any

import tokenizers

from nbkit.errors import DataError
from nbkit.limits import MAX_SETTINGS_BYTES
from nbkit.text import read_json, read_text

ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")
GENERIC_CLASS = "PreTrainedTokenizerFast"
_PLAIN_SETTINGS = {*ROLES, "tokenizer_class", "chat_template"}


def load(name: str) -> tuple[Any, dict[str, Any]]:
    """A tokenizer object, and its tokenizer_config.json if it is a bare one."""
    path = Path(name).expanduser()
    if not path.exists() and (name.endswith(".json") or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)):
        raise DataError(f"{name}: there is no such tokenizer. Give a hub name, a folder or a tokenizer.json.")
    file = path if path.is_file() else path / "tokenizer.json"
    config = _read_config(file.parent)
    # transformers rebuilds a model's tokenizer from its class and settings, and the ids can then differ
    # from the bare file's. Its import takes seconds, so do without only where that cannot happen.
    plain = config.get("tokenizer_class") == GENERIC_CLASS and config.keys() <= _PLAIN_SETTINGS
    try:
        if not (path.is_file() or (plain and file.is_file())) and importlib.util.find_spec("transformers"):
            from transformers import AutoTokenizer

            where = path if path.exists() else name
            return AutoTokenizer.from_pretrained(where, trust_remote_code=False), {}
        if not path.exists():
            file = _download(name)
            config = _read_config(file.parent)
        return tokenizers.Tokenizer.from_str(read_text(file)), config
    except DataError:
        raise
    except Exception as error:  # both libraries raise all kinds, a bare Exception included
        raise DataError(
            f"{name}: cannot be loaded as a tokenizer ({str(error).partition(chr(10))[0]}). "
            "Give a hub name that can be reached, a folder from save_pretrained, or a tokenizer.json."
        ) from error


def _read_config(folder: Path) -> dict[str, Any]:
    settings, template = folder / "tokenizer_config.json", folder / "chat_template.jinja"
    config = read_json(settings, MAX_SETTINGS_BYTES) if settings.is_file() else {}
    if not isinstance(config, dict):
        raise DataError(f"{settings}: not a JSON object. Save the tokenizer again.")
    return config | ({"chat_template": read_text(template)} if template.is_file() else {})


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download  # comes with tokenizers

    file = Path(hf_hub_download(name, "tokenizer.json"))
    with contextlib.suppress(OSError):  # not every model has one
        hf_hub_download(name, "tokenizer_config.json")
    return file
