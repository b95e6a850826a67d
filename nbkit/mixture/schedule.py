"""What a mixture is: weights by source, in one phase or several. Presets, dicts and files all become one."""

import json
import math
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from nbkit.errors import DataError, near_match, some, warn
from nbkit.files import StrPath, write_text
from nbkit.limits import MAX_SETTINGS_BYTES
from nbkit.quantities import parse_count, parse_number
from nbkit.text import read_json, read_yaml, unique_keys

MIXTURE_FORMAT = 1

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


class Mixture(NamedTuple):
    phases: list[Phase]
    paths: dict[str, str]  # a path or glob for each source that lies outside the data folder

    @property
    def sources(self) -> list[str]:
        """Those that some phase draws from."""
        drawn = (name for phase in self.phases for name, weight in phase.weights.items() if weight)
        return list(dict.fromkeys(drawn))

    def to_dict(self) -> dict[str, Any]:
        phases = [
            {key: value for key, value in phase._asdict().items() if value is not None}
            for phase in self.phases
        ]
        return {"format": MIXTURE_FORMAT, "phases": phases} | ({"paths": self.paths} if self.paths else {})

    def spelt_as(self, known: Collection[str]) -> "Mixture":
        """With `Math` as `math`, where that is the only known source it can be."""
        written = {name for phase in self.phases for name in phase.weights}
        spelling = {}
        for name in written.difference(known):
            same = [other for other in written.union(known) - {name} if other.lower() == name.lower()]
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
        self, available: Collection[str], where: object = "the data", hints: Collection[str] = ()
    ) -> "Mixture":
        """Renormalised over the available sources, with one warning for the others."""
        mixture = self.spelt_as(available)
        missing = [name for name in mixture.sources if name not in available]
        listed = some((repr(name) + near_match(name, {*available, *hints} - {name}) for name in missing), 20)
        phases = []
        for phase in mixture.phases:
            kept = {name: weight for name, weight in phase.weights.items() if name in available and weight}
            if not kept:
                found = some(sorted({*available, *hints}.difference(missing)), 20) or "nothing"
                raise DataError(
                    f"No source of the mixture{_which(phase, self.phases)} has usable tokens in {where}: "
                    f"{listed}. Found there: {found}. Check the folder, the split and the names."
                )
            phases.append(phase._replace(weights=normalise(kept)))
        if missing:
            warn(f"{len(missing)} source(s) missing or empty in {where}; the rest are renormalised: {listed}")
        return mixture._replace(phases=phases)


MixtureLike = StrPath | Mapping[Any, Any] | Mixture


def normalise(weights: Mapping[str, float]) -> dict[str, float]:
    """Weights that sum to 1. Their order and scale, or normalising twice, must not change the stream."""
    top = max(weights.values())
    scaled = {name: weight / top for name, weight in weights.items()}  # so that the sum cannot overflow
    total = math.fsum(scaled.values())
    if abs(total * top - 1) > 1e-9:
        weights = {name: weight / total for name, weight in scaled.items()}
    return {name: float(f"{weight:.12g}") for name, weight in weights.items()}


def load_mixture(mixture: MixtureLike) -> Mixture:
    if isinstance(mixture, Mixture):
        return mixture
    if isinstance(mixture, str) and mixture in MIXTURES:
        return _parse(MIXTURES[mixture], f"preset {mixture}", mixture)
    if not isinstance(mixture, str | os.PathLike):
        return _parse(dict(mixture.items()) if hasattr(mixture, "items") else mixture, "mixture")
    path = Path(mixture).expanduser()
    if not path.exists():
        raise DataError(
            f"mixture {str(mixture)!r} is neither a file nor one of the presets {some(MIXTURES)}"
            f"{near_match(mixture, MIXTURES)}"
        )
    read = read_json if path.suffix.lower() == ".json" else read_yaml
    return _parse(read(path, MAX_SETTINGS_BYTES), str(path))


def save_mixture(mixture: MixtureLike, path: StrPath) -> None:
    """Write the file that `MixtureLoader` takes: JSON if the path ends so, else YAML."""
    content = load_mixture(mixture).to_dict()
    _parse(content, str(path))  # never write what could not be read back
    if Path(path).suffix.lower() == ".json":
        write_text(path, json.dumps(content, indent=2) + "\n")
    else:
        write_text(path, yaml.safe_dump(content, sort_keys=False, allow_unicode=True))


def _which(phase: Phase, phases: list[Phase]) -> str:
    return f"'s phase {phase.name!r}" if len(phases) > 1 else ""


def _parse(content: Any, where: str, name: str = "main") -> Mixture:
    if not isinstance(content, Mapping):
        raise DataError(f"{where}: expected sources with their weights, as in `math: 0.25`, or `phases`.")
    if not any(str(key).strip().lower() in ("phases", "format") for key in content):
        return Mixture([Phase(name, None, _weights(content, where))], {})
    version = next((value for key, value in content.items() if str(key).strip().lower() == "format"), 1)
    if parse_number(version, f"{where}, format") != MIXTURE_FORMAT:
        raise DataError(f"{where}: format {version} is not format {MIXTURE_FORMAT}. Upgrade nbkit.")
    fields = _fields(content, ("format", "phases", "paths"), where)
    entries, paths = fields.get("phases"), fields.get("paths") or {}
    if not isinstance(entries, list | tuple) or not entries:
        raise DataError(f"{where}: `phases` must be a list of one or more phases.")
    if not isinstance(paths, Mapping) or not all(isinstance(p, str | os.PathLike) for p in paths.values()):
        raise DataError(f"{where}: `paths` must give each source one path or glob.")
    phases = [_phase(entry, number, number == len(entries), where) for number, entry in enumerate(entries, 1)]
    return Mixture(phases, {str(source).strip(): os.fspath(path) for source, path in paths.items()})


def _phase(entry: Any, number: int, is_last: bool, where: str) -> Phase:
    where = f"{where}, phase {number}"
    fields = _fields(entry, ("name", "tokens", "weights"), where)
    weights, tokens, name = fields.get("weights"), fields.get("tokens"), fields.get("name")
    if isinstance(weights, str) and weights.strip() in MIXTURES:
        name, weights = name or weights, MIXTURES[weights.strip()]
    if not isinstance(weights, Mapping):
        raise DataError(f"{where}: `weights` must map sources to weights, or be one of {some(MIXTURES)}.")
    if not isinstance(name, str | int | float | None):
        raise DataError(f"{where}: `name` must be text.")
    tokens = None if tokens in (None, "", "null", "~") else parse_count(tokens, f"{where}, tokens")
    if not tokens and not is_last:
        raise DataError(f"{where}: every phase but the last needs `tokens`, its length, such as 300B.")
    return Phase(str(name or f"phase {number}").strip(), tokens, _weights(weights, where))


def _fields(content: Any, known: tuple[str, ...], where: str) -> dict[str, Any]:
    if not isinstance(content, Mapping):
        raise DataError(f"{where}: expected a mapping with {some(known)}.")
    fields = unique_keys([(str(key).strip().lower(), value) for key, value in content.items()], where)
    for key in fields:
        if key not in known:
            raise DataError(f"{where}: unknown key {key!r}{near_match(key, known)}. Use {some(known)}.")
    return fields


def _weights(written: Mapping[Any, Any], where: str) -> dict[str, float]:
    named = unique_keys([(str(name).strip(), value) for name, value in written.items()], where)
    weights = {name: parse_number(value, f"{where}, weight of {name!r}") for name, value in named.items()}
    for name, weight in weights.items():
        if weight < 0:
            raise DataError(f"{where}: the weight of {name!r} is negative ({weight}). Use 0 to leave it out.")
    if not any(weights.values()):
        raise DataError(f"{where}: there are no weights, or all are zero. Give some source a weight above 0.")
    return normalise(weights)
