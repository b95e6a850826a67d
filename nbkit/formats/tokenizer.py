"""Tokenizers from transformers, tokenizers, the hub or a folder, behind one interface."""

import contextlib
import hashlib
import importlib.util
import itertools
import json
import os
import re
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers

from nbkit.core.errors import DataError, import_extra
from nbkit.core.files import MAX_SETTINGS_BYTES, write_text
from nbkit.formats.engine import Encoded, Engine
from nbkit.formats.text import read_json, read_text

_KINDS = "a hub name, a folder, a tokenizer.json, or an object from transformers or tokenizers"
_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")
_GENERIC_CLASS = "PreTrainedTokenizerFast"
_PLAIN_SETTINGS = {*_ROLES, "tokenizer_class", "chat_template"}
END_OF_TEXT = "<|endoftext|>"
_USUAL_EOS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
_NEVER_WRITTEN = "\ufdd4"  # a noncharacter
_PROBE = "A probe: 12345 + naïve_Words\n\n\t  don't 日本語 🙂"

# Byte-level vocabularies spell each byte as one visible character: itself, or the next from U+0100 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_INVISIBLE = sorted(set(range(256)) - set(_VISIBLE))
_BYTES = {chr(byte): byte for byte in _VISIBLE} | {chr(256 + n): byte for n, byte in enumerate(_INVISIBLE)}


class Tokenizer:
    """`source` is a transformers or tokenizers object, a hub name, a folder or a tokenizer.json.

    The caller's object is never changed, and its own padding and truncation settings have no effect here.
    """

    def __init__(self, source: Any) -> None:
        self.name: str  # for messages and metadata
        self._backend: Any  # a tokenizers.Tokenizer; None for those that transformers implements in Python
        self._full: Any = None  # a transformers tokenizer, where there is one
        self._config: dict[str, Any] = {}
        self._engines: dict[bool, Engine] = {}  # by whether special tokens stay text
        self._expected = 0
        if isinstance(source, Tokenizer):
            vars(self).update(vars(source))
            return
        if isinstance(source, str | os.PathLike):
            self.name = os.fspath(source)
            source, self._config = _load(self.name)
        else:
            self.name = getattr(source, "name_or_path", "") or type(source).__name__
        if isinstance(source, tokenizers.Tokenizer):
            self._backend, self._splits_special = _private_view(source), source.encode_special_tokens
        elif hasattr(source, "apply_chat_template") and hasattr(source, "get_vocab"):
            backend = getattr(source, "backend_tokenizer", None)
            self._full = source
            self._backend = _private_view(backend) if backend else None
            self._splits_special = bool(backend) and source.split_special_tokens
            self._config = source.special_tokens_map | {"chat_template": source.chat_template}
        else:
            raise ValueError(f"tokenizer must be {_KINDS}, not {type(source).__name__}")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_engines": {}}

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int, markers: Sequence[str] = ()) -> Self:
        """A byte-level BPE whose id 0 is the end of text, followed by `markers`."""
        byte_level = tokenizers.pre_tokenizers.ByteLevel
        model = tokenizers.Tokenizer(tokenizers.models.BPE())
        model.pre_tokenizer = byte_level(add_prefix_space=False)
        model.decoder = tokenizers.decoders.ByteLevel()
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=vocab_size,
            special_tokens=[END_OF_TEXT, *markers],
            initial_alphabet=byte_level.alphabet(),
            show_progress=False,
        )
        model.train_from_iterator(texts, trainer)
        return cls(model)

    def save(self, folder: Path, **config: str) -> None:
        """Write a folder that this class and AutoTokenizer both open, with the same ids."""
        if self._backend is None:
            self._full.save_pretrained(folder)
            return
        config = {"tokenizer_class": _GENERIC_CLASS, **self.named_tokens, **config}
        if self.chat_template:
            config.setdefault("chat_template", self.chat_template)
        write_text(folder / "tokenizer_config.json", json.dumps(config, indent=2) + "\n")
        write_text(folder / "tokenizer.json", self._backend.to_str() + "\n")

    def expect(self, chars: int) -> None:
        """Say how much text is to come, so that a large job has the fast engine from its first batch."""
        self._expected = chars

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return self.encode_flat(texts).lists()

    def encode_flat(self, texts: Sequence[str], *, as_text: bool = False) -> Encoded:
        """With `as_text`, text that spells a special token gets ordinary ids. No BOS or EOS is added."""
        if self._backend is None:
            options = {"split_special_tokens": True} if as_text else {}
            encode = partial(self._full.encode, add_special_tokens=False, verbose=False, **options)
            return Encoded.of([encode(text) for text in texts])
        as_text = as_text or self._splits_special
        if as_text not in self._engines:
            self._engines[as_text] = Engine(self.bare(as_text))
        self._engines[as_text].expected = self._expected
        return self._engines[as_text].encode(texts)

    def bare(self, as_text: bool) -> tokenizers.Tokenizer:
        """A tokenizer of the caller's own, with just the stages that decide the ids of a text."""
        if self._backend is None:
            raise ValueError(f"{self.name} cannot say where its tokens lie in a text. Use a fast tokenizer.")
        view = _private_view(self._backend, _STAGES[:2])
        view.encode_special_tokens = as_text
        if as_text and isinstance(view.model, tokenizers.models.Unigram):  # it has special tokens as pieces
            definition = json.loads(view.to_str())
            for token, piece in enumerate(definition["model"]["vocab"]):
                piece[0] += _NEVER_WRITTEN if token in self.special_tokens else ""
            view.model = tokenizers.Tokenizer.from_str(json.dumps(definition)).model
        return view

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before and after a plain text, such as BOS."""
        [bare] = self.encode(["a"])
        framed = self._backend.encode("a").ids if self._backend else self._full.encode("a")
        start = framed.index(bare[0]) if bare else 0
        return framed[:start], framed[start + len(bare) :]

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens are kept, and an id outside the vocabulary shows as `<id 70123>`."""
        parts = []
        for known, run in itertools.groupby(map(int, ids), self._spellings.__contains__):
            if known:
                parts.append((self._backend or self._full).decode(list(run), skip_special_tokens=False))
            else:
                parts.extend(f"<id {token}>" for token in run)
        return "".join(parts)

    def piece(self, token: int) -> str:
        r"""One token as text. Bytes that are only part of a character show as escapes, such as \xe6."""
        is_known = int(token) in self._spellings
        return self._bytes(int(token)).decode(errors="backslashreplace") if is_known else f"<id {token}>"

    def spell(self, ids: np.ndarray) -> tuple[list[bytes], np.ndarray]:
        """The bytes that each token stands for, and where each would start and the last would stop."""
        table, widths = self._spelt
        for token in np.unique(ids[widths[ids] == 0]).tolist():
            table[token] = self._bytes(token)
            widths[token] = len(table[token])
        return table[ids].tolist(), np.append(0, widths[ids].cumsum())

    def markers(self, template: object = "") -> re.Pattern[str]:
        """Matches text that would become a control token: a special one, or one that `template` writes."""
        added = [token for token in self._added.values() if token.content.strip()]
        marks = [token.content for token in added if token.special or token.content in str(template)]
        return re.compile("|".join(map(re.escape, marks)) or "(?!)")

    def for_chats(self) -> Any:
        """An object with `apply_chat_template`."""
        if self._full is not None:
            return self._full
        transformers = import_extra("transformers", "chat", "Rendering a chat template")
        empty = tokenizers.Tokenizer(tokenizers.models.BPE())  # a template needs no vocabulary
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=empty, chat_template=self.chat_template, **self.named_tokens
        )

    @property
    def chat_template(self) -> Any:
        return self._config.get("chat_template")

    @cached_property
    def vocab_size(self) -> int:
        return max(self._spellings, default=-1) + 1

    @property
    def eos_id(self) -> int | None:
        return self._id_of("eos_token")

    @property
    def pad_id(self) -> int | None:
        return self._id_of("pad_token")

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        return {token: added.content for token, added in self._added.items() if added.special}

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the vocabulary and the way text is split. Saved states hold it: keep the recipe."""
        recipe = [sorted(self._spellings.items()), self.encode([_PROBE])]
        return hashlib.sha256(json.dumps(recipe).encode()).hexdigest()[:16]

    @cached_property
    def checksum(self) -> str:
        """For caches. Stricter than `fingerprint`, but a new release of tokenizers may change it."""
        with contextlib.suppress(Exception):  # one written in Python, even in part, cannot be serialised
            return hashlib.sha256(f"{self._backend.to_str()}{self._splits_special}".encode()).hexdigest()
        return self.fingerprint

    @cached_property
    def _spellings(self) -> dict[int, str]:
        return {token: spelling for spelling, token in (self._backend or self._full).get_vocab().items()}

    @cached_property
    def _spelt(self) -> tuple[np.ndarray, np.ndarray]:
        """The bytes and the width of each token that `spell` has met."""
        return np.empty(self.vocab_size, object), np.zeros(self.vocab_size, np.int64)

    @cached_property
    def _added(self) -> dict[int, Any]:
        return self._backend.get_added_tokens_decoder() if self._backend else self._full.added_tokens_decoder

    @cached_property
    def _byte_level(self) -> bool:
        stages = self._backend and (self._backend.decoder, self._backend.pre_tokenizer)
        return "ByteLevel" in repr(stages)

    @cached_property
    def named_tokens(self) -> dict[str, str]:
        given = {role: self._config[role] for role in _ROLES if self._config.get(role)}
        named = {role: each["content"] if isinstance(each, dict) else each for role, each in given.items()}
        # A bare tokenizer.json does not say which of its special tokens ends a text.
        usual = [token for token in _USUAL_EOS if token in self.special_tokens.values()]
        return {"eos_token": usual[0]} | named if usual else named

    def _bytes(self, token: int) -> bytes:
        spelling = self._spellings[token]
        if token in self._added:
            return spelling.encode()
        if self._byte_level and all(char in _BYTES for char in spelling):
            return bytes(_BYTES[char] for char in spelling)
        byte = re.fullmatch(r"<0x([0-9A-F]{2})>", spelling)
        return bytes.fromhex(byte[1]) if byte else spelling.replace("▁", " ").encode()

    def _id_of(self, role: str) -> int | None:
        token = self.named_tokens.get(role)
        look_up = self._backend.token_to_id if self._backend else self._full.convert_tokens_to_ids
        return None if token is None else look_up(token)


def _private_view(backend: Any, stages: Sequence[str] = _STAGES) -> Any:
    """The same tokenizer without the padding and truncation that each transformers call leaves set on it.

    It shares the vocabulary, since a full copy takes as long as encoding thousands of prompts.
    """
    view = tokenizers.Tokenizer(backend.model)
    for stage in stages:
        part = getattr(backend, stage)
        if part is not None:
            setattr(view, stage, part)
    added = sorted(backend.get_added_tokens_decoder().items())
    view.add_tokens([token for _, token in added])
    if any(view.token_to_id(token.content) != number for number, token in added):
        view = tokenizers.Tokenizer.from_str(backend.to_str())
        view.no_padding()
        view.no_truncation()
    return view


def _load(name: str) -> tuple[Any, dict[str, Any]]:
    """A tokenizer object, and its tokenizer_config.json if it is a bare one."""
    path = Path(name).expanduser()
    if not path.exists() and (name.endswith(".json") or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)):
        raise DataError(f"there is no such tokenizer. Give {_KINDS}.", place=name)
    if path.is_file() and path.suffix == ".model":  # sentencepiece's, which needs the settings beside it
        path = path.parent
    file = path if path.is_file() else path / "tokenizer.json"
    config = _read_config(file.parent)
    # transformers rebuilds a model's tokenizer from its class and settings, and the ids can then differ
    # from the bare file's. Its import takes seconds, so do without only where that cannot happen.
    plain = config.get("tokenizer_class") == _GENERIC_CLASS and config.keys() <= _PLAIN_SETTINGS
    bare_file_will_do = path.is_file() or (plain and file.is_file())
    try:
        if not bare_file_will_do and importlib.util.find_spec("transformers"):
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
        first_line = str(error).partition("\n")[0]
        raise DataError(
            f"cannot be loaded as a tokenizer ({first_line}). Give {_KINDS}. "
            "A lone sentencepiece model needs `pip install sentencepiece protobuf transformers`.",
            place=name,
        ) from error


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
