"""What a mixture is: weights by source, in one phase or several. Presets, dicts and files all become one."""

import json
import math
import os
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from nbkit.core.errors import DataError, check_choice, check_int, counted, near_match, some, warn
from nbkit.core.files import MAX_SETTINGS_BYTES, StrPath, local_path, write_text
from nbkit.core.quantities import parse_count, parse_number
from nbkit.formats.text import fold, fold_keys, read_json, read_yaml, spellings, unique_keys
from nbkit.mixture.sidecars import DELIMITERS

MIXTURE_FORMAT = 2  # format 1 has no `loader`, and its paths start at the working folder

# What `loader` may hold. Each is MixtureLoader's argument, but for `global_batch`, which is B * world_size.
_LEAST = {"T": 1, "global_batch": 1, "seed": 0, "eos_id": 0}
CHOICES = {
    "sampling": ("exact", "random"),
    "packing": ("windows", "documents"),
    "overlong": ("drop", "truncate", "error"),
    "delimiter": DELIMITERS,
}
SETTINGS = ("data_dir", *_LEAST, *CHOICES, "dtype")

_EMPTY = (None, "", "null", "~")  # YAML is read as text

MIXTURES: dict[str, dict[str, float]] = {
    "stable": {
        "code_c": 0.02,
        "code_go": 0.02,
        "code_javascript": 0.04,
        "code_markdown": 0.04,
        "code_python": 0.16,
        "code_rust": 0.02,
        "code_shell": 0.06,
        "code_typescript": 0.04,
        "english": 0.25,
        "math": 0.25,
        "synth_grounded": 0.10,
    },
    "decay": {
        "code_javascript": 0.02,
        "code_markdown": 0.03,
        "code_python": 0.12,
        "code_shell": 0.06,
        "code_typescript": 0.02,
        "english": 0.15,
        "math": 0.12,
        "synth_grounded": 0.15,
        "synth_reasoning": 0.07,
        "synth_teacher": 0.06,
        "synth_tools": 0.22,
    },
    "sft_agent": {
        "code_python": 0.08,
        "code_shell": 0.05,
        "english": 0.10,
        "math": 0.07,
        "synth_agent_v2": 0.30,
        "synth_grounded": 0.10,
        "synth_reasoning": 0.05,
        "synth_teacher_v2": 0.15,
        "synth_tools": 0.10,
    },
}


class Phase(NamedTuple):
    name: str
    tokens: int | None  # the last phase runs on past its tokens, and need not give any
    weights: dict[str, float]  # they sum to 1
    ramp: int | None = None  # the tokens over which it moves linearly from the last phase's weights


class Mixture(NamedTuple):
    phases: list[Phase]
    paths: dict[str, Any]  # a path or glob, or a list of them, for each source outside the data folder
    settings: Mapping[str, Any] = {}  # a file's `loader`, under the names in SETTINGS
    optional: frozenset[str] = frozenset()  # the sources that only presets name, which need not exist

    @property
    def sources(self) -> list[str]:
        """Those that some phase draws from."""
        drawn = (name for phase in self.phases for name, weight in phase.weights.items() if weight)
        return list(dict.fromkeys(drawn))

    def to_dict(self) -> dict[str, Any]:
        fields = (phase._replace(ramp=phase.ramp or None)._asdict() for phase in self.phases)
        phases = [{key: value for key, value in each.items() if value is not None} for each in fields]
        content = {"format": MIXTURE_FORMAT if self.settings else 1, "phases": phases}
        extras = {"paths": self.paths, "loader": dict(self.settings)}
        return content | {key: value for key, value in extras.items() if value}

    def moved(self, move: Callable[[str], str]) -> "Mixture":
        """With every path in it changed."""
        settings = {key: move(value) if key == "data_dir" else value for key, value in self.settings.items()}
        paths = {name: _each(move, path) for name, path in self.paths.items()}
        written = (name for phase in self.phases for name in phase.weights)
        names = {name: move(name) for name in written if is_path(name) and name not in paths}
        return self.renamed(names)._replace(paths=paths, settings=settings)

    def spelt_as(self, known: Collection[str]) -> "Mixture":
        """With `Math` as `math`, where that is the only known source it can be."""
        written = {name for phase in self.phases for name in phase.weights}
        spelling = {}
        for name in written.difference(known):
            same = spellings(name, written.union(known) - {name})
            if len(same) == 1 and same[0] in known and same[0] not in written:
                spelling[name] = same[0]
        return self.renamed(spelling)

    def renamed(self, names: Mapping[str, str]) -> "Mixture":
        phases = [
            phase._replace(weights={names.get(name, name): weight for name, weight in phase.weights.items()})
            for phase in self.phases
        ]
        return self._replace(phases=phases)

    def over(
        self,
        available: Collection[str],
        where: object = "the data",
        hints: Collection[str] = (),
        strict: bool | None = False,
    ) -> "Mixture":
        """Renormalised over the available sources, with one warning for the others.

        `strict` raises instead: True for any missing source, and None for one that no preset stands for.
        """
        mixture = self.spelt_as(available)
        missing = [name for name in mixture.sources if name not in available]
        required = [name for name in missing if strict or (strict is None and name not in self.optional)]

        def hinted(name: str) -> str:
            if os.path.exists(name) and not is_path(name):
                return f"{name!r} (as a path, write {f'./{name}'!r})"
            return repr(name) + near_match(name, {*available, *hints}.difference(missing))

        def listed(names: list[str]) -> str:
            return some(map(hinted, names), 20)

        phases = []
        for phase in mixture.phases:
            kept = {name: weight for name, weight in phase.weights.items() if name in available and weight}
            if not kept:
                found = some(sorted({*available, *hints}.difference(missing)), 20) or "nothing"
                raise DataError(
                    f"No source of the mixture's phase {phase.name!r} has usable tokens in {where}: "
                    f"{listed(missing)}. Found there: {found}. Check the folder, the split and the names."
                )
            phases.append(phase._replace(weights=normalise(kept)))
        if required:
            raise DataError(
                f"{counted(len(required), 'source')} missing or empty in {where}: {listed(required)}. "
                "Check the names, or pass strict=False to go on with the rest."
            )
        if missing:
            sources = counted(len(missing), "source")
            warn(f"{sources} missing or empty in {where}; the rest are renormalised: {listed(missing)}")
        return mixture._replace(phases=phases)


MixtureLike = StrPath | Mapping[Any, Any] | Mixture


def is_path(source: str) -> bool:
    """Whether a source is given as a path or a glob, and not by name."""
    return any(mark in source for mark in "/\\*?") or source.endswith((".bin", ".npy", ".ds", ".idx"))


def normalise(weights: Mapping[str, float]) -> dict[str, float]:
    """Weights that sum to 1. Their order and scale, or normalising twice, must not change the stream."""
    top = max(weights.values())
    scaled = {name: weight / top for name, weight in weights.items()}  # so that the sum cannot overflow
    total = math.fsum(scaled.values())
    if abs(total * top - 1) > 1e-9:
        weights = {name: weight / total for name, weight in scaled.items()}
    return {name: float(f"{weight:.12g}") for name, weight in weights.items()}


def load_mixture(mixture: MixtureLike, *, in_mid_run: bool = False) -> Mixture:
    """`in_mid_run` says that some weights are in force, which its first phase may ramp from."""
    if isinstance(mixture, Mixture):
        return mixture
    if isinstance(mixture, str) and mixture in MIXTURES:
        return _parse({"phases": [{"weights": mixture}]}, f"preset {mixture}")
    if not isinstance(mixture, str | os.PathLike):
        content = dict(mixture.items()) if hasattr(mixture, "items") else mixture
        return _parse(content, "mixture", in_mid_run)
    path = local_path(mixture)
    if not path.exists():
        raise DataError(
            f"mixture {str(mixture)!r} is neither a file nor one of the presets {some(MIXTURES)}"
            f"{near_match(mixture, MIXTURES)}"
        )
    read = read_json if path.suffix.lower() == ".json" else read_yaml
    return _parse(read(path, MAX_SETTINGS_BYTES), str(path), in_mid_run, path.resolve().parent)


def save_mixture(mixture: MixtureLike, path: StrPath, **settings: Any) -> None:
    """Write the file that `MixtureLoader` takes: JSON if the path ends so, else YAML.

    `settings` are laid over the mixture's own, and None takes one out. With any, the file has format 2, and
    its paths start at its own folder.
    """
    mixture = load_mixture(mixture)
    mixture = mixture._replace(settings=_settings({**mixture.settings, **settings}, str(path)))
    if mixture.settings:
        folder = local_path(path).resolve().parent
        mixture = mixture.moved(lambda each: _seen_from(folder, each))
    content = mixture.to_dict()
    _parse(content, str(path))  # never write what could not be read back
    if Path(path).suffix.lower() == ".json":
        write_text(path, json.dumps(content, indent=2) + "\n")
    else:
        write_text(path, yaml.safe_dump(content, sort_keys=False, allow_unicode=True))


def _seen_from(folder: Path, path: str) -> str:
    """Relative, so that a project can move, unless the two share no folder but the root."""
    target = Path(os.path.abspath(local_path(path)))
    if target.parts[:2] != folder.parts[:2]:
        return target.as_posix()
    relative = Path(os.path.relpath(target, folder)).as_posix()
    return relative if "/" in relative or relative == "." else f"./{relative}"


def _parse(content: Any, where: str, in_mid_run: bool = False, folder: Path | None = None) -> Mixture:
    """`folder` holds the file, if the content came from one."""
    if not isinstance(content, Mapping):
        raise DataError("expected sources with their weights, as in `math: 0.25`, or `phases`.", place=where)
    if not _has_phases(content):
        content = _unnested(content, where)
    if not _has_phases(content):
        return Mixture([Phase("main", None, _weights(content, where))], {})
    keys = fold_keys(content, where)
    version = parse_number(keys.get("format", MIXTURE_FORMAT if "loader" in keys else 1), f"{where}, format")
    if version not in (1, MIXTURE_FORMAT):
        raise DataError(f"format {version:g} is not format 1 or 2. Upgrade nbkit.", place=where)
    if version == 1 and "loader" in keys:
        raise DataError("`loader` needs `format: 2`, in which paths start at the file's folder.", place=where)
    fields = _fields(content, ("format", "phases", "paths", "loader"), where)
    entries, paths = fields.get("phases"), fields.get("paths") or {}
    if not isinstance(entries, list | tuple) or not entries:
        raise DataError("`phases` must be a list of one or more phases.", place=where)
    if not isinstance(paths, Mapping) or not all(map(_names_a_place, paths.values())):
        raise DataError("`paths` must give each source one path or glob, or a list of them.", place=where)
    phases = [_phase(entry, number, number == len(entries), where) for number, entry in enumerate(entries, 1)]
    if phases[0][0].ramp and not in_mid_run:
        problem = "the first phase has no weights to `ramp` from. Put a phase before it."
        raise DataError(problem, place=f"{where}, phase 1")
    of_presets = {name for phase, is_preset in phases if is_preset for name in phase.weights}
    by_hand = {name for phase, is_preset in phases if not is_preset for name in phase.weights}
    mixture = Mixture(
        [phase for phase, _ in phases],
        {str(source).strip(): _each(os.fspath, path) for source, path in paths.items()},
        _settings(fields.get("loader") or {}, f"{where}, loader"),
        frozenset(of_presets - by_hand),
    )
    if version == 1 or folder is None:
        return mixture
    return mixture.moved(lambda path: os.path.normpath(folder / local_path(path)))


def _settings(written: Any, where: str) -> dict[str, Any]:
    """A `loader` block as plain values, less those that are empty."""
    settings: dict[str, Any] = {}
    for key, value in _fields(written, SETTINGS, where).items():
        if isinstance(value, str | None) and value in _EMPTY:
            continue
        try:
            if key in _LEAST:
                is_whole = re.fullmatch(r"(\d+)(\.0*)?", str(value).strip())  # a float would round a seed
                settings[key] = check_int(key, int(is_whole[1]) if is_whole else value, _LEAST[key])
            elif key in CHOICES:
                settings[key] = check_choice(key, fold(value), CHOICES[key])
            elif key == "dtype":
                settings[key] = np.dtype(value).name
            else:
                settings[key] = os.fspath(value)
        except (TypeError, ValueError, SyntaxError) as error:
            raise DataError(f"bad `{key}`: {error}.", place=where) from None
    return settings


def _names_a_place(value: Any) -> bool:
    """An empty path would stand for the current folder."""
    paths = value if value and isinstance(value, list | tuple) else [value]
    return all(isinstance(path, str | os.PathLike) and str(path).strip() for path in paths)


def _each(change: Callable[[Any], str], paths: Any) -> str | list[str]:
    return list(map(change, paths)) if isinstance(paths, list | tuple) else change(paths)


def _has_phases(content: Mapping[Any, Any]) -> bool:
    """A source may be named "format", so beside plain weights that is no sign."""
    has_version = any(fold(key) == "format" for key in content)
    is_nested = any(isinstance(value, Mapping | list) for value in content.values())
    return any(fold(key) == "phases" for key in content) or (has_version and is_nested)


def _unnested(content: Mapping[Any, Any], where: str) -> Mapping[Any, Any]:
    """What lies under the only key or, if each split has its own weights, under the one for training."""
    if not content or not all(isinstance(value, Mapping) for value in content.values()):
        return content
    keys = [key for key in content if len(content) == 1 or "train" in fold(key)]
    if len(keys) != 1:
        return content
    if len(content) > 1:
        others = some(repr(key) for key in content if key != keys[0])
        warn(f"{where}: the weights under {keys[0]!r} are used, and not those under {others}.")
    return content[keys[0]]


def _phase(entry: Any, number: int, is_last: bool, where: str) -> tuple[Phase, bool]:
    """The phase, and whether its weights are a preset's."""
    where = f"{where}, phase {number}"
    fields = _fields(entry, ("name", "tokens", "weights", "ramp"), where)
    weights, tokens, name = fields.get("weights"), fields.get("tokens"), fields.get("name")
    is_preset = isinstance(weights, str) and fold(weights) in MIXTURES
    if is_preset:
        name, weights = name or fold(weights), MIXTURES[fold(weights)]
    if not isinstance(weights, Mapping):
        raise DataError(f"`weights` must map sources to weights, or be one of {some(MIXTURES)}.", place=where)
    tokens, ramp = _count(tokens, f"{where}, tokens"), _count(fields.get("ramp"), f"{where}, ramp") or None
    if not tokens and not is_last:
        raise DataError("every phase but the last needs `tokens`, its length, such as 300B.", place=where)
    if ramp and tokens and ramp > tokens and not is_last:
        raise DataError(f"`ramp` ({ramp:,}) is longer than the phase's `tokens` ({tokens:,}).", place=where)
    return Phase(str(name or f"phase {number}").strip(), tokens, _weights(weights, where), ramp), is_preset


def _count(written: Any, where: str) -> int | None:
    return None if written in _EMPTY else parse_count(written, where)


def _fields(content: Any, known: tuple[str, ...], where: str) -> dict[str, Any]:
    if not isinstance(content, Mapping):
        raise DataError(f"expected a mapping with {some(known)}.", place=where)
    fields, spelling = fold_keys(content, where), {fold(key): key for key in known}
    for key in content:
        if fold(key) not in spelling:
            problem = f"unknown key {key!r}{near_match(key, known)}. Use {some(known, len(known))}."
            raise DataError(problem, place=where)
    return {spelling[key]: value for key, value in fields.items()}


def _weights(written: Mapping[Any, Any], where: str) -> dict[str, float]:
    named = unique_keys([(str(name).strip(), value) for name, value in written.items()], where)
    nested = [repr(name) for name, value in named.items() if isinstance(value, Mapping)]
    if nested:
        raise DataError(
            f"there is a mapping, not a weight, under {some(nested)}. Give each source one number, as in "
            "`math: 0.25`. Beside `loader` or `paths`, write them as `phases: [{weights: {math: 0.25}}]`.",
            place=where,
        )
    weights = {name: parse_number(value, f"{where}, weight of {name!r}") for name, value in named.items()}
    if negative := [repr(name) for name, weight in weights.items() if weight < 0]:
        raise DataError(f"the weight of {some(negative)} is negative. Use 0 to leave it out.", place=where)
    if not any(weights.values()):
        raise DataError("there are no weights, or all are zero. Give some source more.", place=where)
    return normalise(weights)
