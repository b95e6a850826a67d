"""Opening a tokenizer by hub name or path, with transformers only where it makes a difference."""

import contextlib
import importlib.util
import re
from pathlib import Path
from typing import Any

import tokenizers

from nbkit.core.errors import DataError
from nbkit.core.limits import MAX_SETTINGS_BYTES
from nbkit.formats.json_yaml import read_json
from nbkit.formats.text import read_text

ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")
GENERIC_CLASS = "PreTrainedTokenizerFast"
_PLAIN_SETTINGS = {*ROLES, "tokenizer_class", "chat_template"}
_SENTENCEPIECE_NEEDS = {
    "transformers": "transformers",
    "sentencepiece": "sentencepiece",
    "protobuf": "google.protobuf",
}


def load(name: str) -> tuple[Any, dict[str, Any]]:
    """A tokenizer object, and its tokenizer_config.json if it is a bare one."""
    path = Path(name).expanduser()
    if not path.exists() and (name.endswith(".json") or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)):
        raise DataError(
            "there is no such tokenizer. Give a hub name, a folder or a tokenizer.json.", place=name
        )
    if path.is_file() and path.suffix == ".model":  # sentencepiece's, which needs the settings beside it
        path = path.parent
    file = path if path.is_file() else path / "tokenizer.json"
    config = _read_config(file.parent)
    # transformers rebuilds a model's tokenizer from its class and settings, and the ids can then differ
    # from the bare file's. Its import takes seconds, so do without only where that cannot happen.
    plain = config.get("tokenizer_class") == GENERIC_CLASS and config.keys() <= _PLAIN_SETTINGS
    bare_file_will_do = path.is_file() or (plain and file.is_file())
    try:
        if not bare_file_will_do and _is_installed("transformers"):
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
        raise DataError(_why_not_loaded(path, file, str(error)), place=name) from error


def _why_not_loaded(path: Path, file: Path, error: str) -> str:
    is_sentencepiece = any(path.glob("*.model")) if path.is_dir() else "sentencepiece" in error.lower()
    missing = [package for package, module in _SENTENCEPIECE_NEEDS.items() if not _is_installed(module)]
    if is_sentencepiece and missing and not file.is_file():
        command = f"pip install {' '.join(missing)}"
        return f"has a sentencepiece model and no tokenizer.json. To read it, run `{command}`."
    first_line = error.partition("\n")[0]
    return (
        f"cannot be loaded as a tokenizer ({first_line}). "
        "Give a hub name that can be reached, a folder from save_pretrained, or a tokenizer.json."
    )


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # the package above it
        return False


def _read_config(folder: Path) -> dict[str, Any]:
    settings, template = folder / "tokenizer_config.json", folder / "chat_template.jinja"
    config = read_json(settings, MAX_SETTINGS_BYTES) if settings.is_file() else {}
    if not isinstance(config, dict):
        raise DataError("not a JSON object. Save the tokenizer again.", place=settings)
    templates = {"default": read_text(template)} if template.is_file() else {}
    others = sorted(folder.glob("additional_chat_templates/*.jinja"))
    templates |= {file.stem: read_text(file) for file in others}
    if templates:  # files win over the config, as in transformers
        config["chat_template"] = templates if others else templates["default"]
    return config


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download  # comes with tokenizers

    file = Path(hf_hub_download(name, "tokenizer.json"))
    with contextlib.suppress(OSError):  # not every model has one
        hf_hub_download(name, "tokenizer_config.json")
    return file
