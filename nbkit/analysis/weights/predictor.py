"""What the count proxy and the mixing law share: predicting for any weights, and finding the best."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd

from nbkit.analysis.weights.budget import check_budget, epoch_caps
from nbkit.analysis.weights.loss_model import LossModel
from nbkit.analysis.weights.name_patterns import matching
from nbkit.analysis.weights.optimum import PULL, Optimum, find_optimum
from nbkit.analysis.weights.run_tables import read_weights
from nbkit.analysis.weights.size_tables import SizesLike, read_sizes
from nbkit.core.errors import DataError, near_match, some, warn
from nbkit.core.names import fold, spellings
from nbkit.core.quantities import parse_number
from nbkit.formats.spreadsheet import SpreadsheetLike
from nbkit.mixture.spec import MIXTURES, Mixture

Mixtures: TypeAlias = SpreadsheetLike | Mapping[str, float] | pd.Series
Targets = str | Iterable[str] | Mapping[str, float] | None
_DEFAULT_MAX_EPOCHS = 4


class Predictor:
    """Estimates a loss for each of `targets` from the weights of `sources`: a `LossModel`, by name."""

    def __init__(self, sources: list[str], targets: list[str], model: LossModel) -> None:
        self.sources, self.targets = sources, targets
        self._model = model

    def predict(self, weights: Mixtures) -> pd.DataFrame:
        """The estimated losses, with a row for each mixture and a column for each target.

        `weights` is one mixture, as {source: weight}, a Series or a preset's name, or several, as a DataFrame
        or a CSV file with a column a source. Each is scaled to sum to 1. A source left out has weight 0.
        """
        rows = self._rows(weights)
        return pd.DataFrame(self._model.losses(rows.to_numpy()), rows.index, self.targets)

    def best(
        self,
        targets: Targets = None,
        *,
        sizes: SizesLike | None = None,
        tokens: int | str | None = None,
        max_epochs: float | None = None,
        locked: Mapping[str, float] | None = None,
        prior: Mapping[str, float] | None = None,
        pull: float = PULL,
    ) -> dict[str, float]:
        """The weights with the lowest estimated loss, as {source: weight}.

        A law is cautious: it adds two deviations of its doubt to the estimate, and keeps each weight within
        the range of its runs. It warns if the answer is not clearly better than `prior`.

        `targets` are the losses to average: names, patterns such as "eval/*", or {name: importance}. The
        default is all. One that the law was told to maximise is raised. Targets in unlike units count by
        their spread over the runs, with a warning, unless their importances are given.

        No source is repeated more than `max_epochs` times (4 by default) in a run of `tokens`, such as
        "300B". `sizes` gives each source's tokens, as {source: size}, a CSV file or a `Corpus`. The count
        proxy knows its own sizes and tokens. A law applies no cap unless it is given both.

        `locked` is {source: weight} for weights that must stay as they are.

        `pull` times the KL divergence from the weights `prior` is added to the loss, so that a gain too
        small to trust does not move the answer far. The prior is by default the mean of a law's runs, or
        for the count proxy in proportion to size.
        """
        caps, fixed = self._caps(sizes, tokens, max_epochs), self._fixed(locked)
        found = self._optimum(weigh_targets(self, targets), caps, fixed, prior, pull)
        self._model.check_range(found.weights[None], self.sources)
        if self._model.has_intervals and not found.clearly_better and np.isnan(fixed).sum() > 1:
            warn(f"{found.verdict()} Part of that is the noise of a run. `suggest` helps with the rest.")
        return dict(zip(self.sources, found.weights.tolist(), strict=True))

    def _rows(self, weights: Mixtures) -> pd.DataFrame:
        if isinstance(weights, str):
            weights = MIXTURES.get(weights, weights)
        if isinstance(weights, Mapping | pd.Series):
            weights = pd.DataFrame([dict(weights)])
        rows = self._over_sources(read_weights(weights))
        self._model.check_range(rows.to_numpy(), self.sources)
        return rows

    def _over_sources(self, mixtures: pd.DataFrame) -> pd.DataFrame:
        used = mixtures.loc[:, mixtures.any()]
        rows = np.zeros((len(used), len(self.sources)))
        rows[:, _places(used.columns, self.sources, "source")] = used.to_numpy()
        return pd.DataFrame(rows, used.index, self.sources)

    def _fixed(self, locked: Mapping[str, float] | None) -> np.ndarray:
        return _vector(locked or {}, self.sources, "source", np.nan)

    def _optimum(
        self,
        importance: np.ndarray,
        caps: np.ndarray,
        fixed: np.ndarray,
        prior: Mapping[str, float] | None,
        pull: float,
    ) -> Optimum:
        anchor = None if prior is None else _vector(prior, self.sources, "source", 0)
        return find_optimum(self._model, importance, caps, fixed, prior=anchor, pull=pull)

    def _caps(
        self, sizes: SizesLike | None, tokens: int | str | None, max_epochs: float | None
    ) -> np.ndarray:
        known = self._model.sizes_and_budget()
        if known is not None:
            own_sizes, own_budget = known
            tokens = tokens or own_budget
            if sizes is None:
                sizes = dict(zip(self.sources, own_sizes, strict=True))
        if sizes is None and tokens is None and max_epochs is None:
            return np.ones(len(self.sources))
        if sizes is None or tokens is None:
            raise ValueError("An epoch cap needs both sizes and tokens.")
        if max_epochs is None:
            max_epochs = _DEFAULT_MAX_EPOCHS
        held = read_sizes(sizes)
        places = _places(self.sources, list(held), "size for")
        in_order = np.array(list(held.values()))[places]
        return epoch_caps(in_order, check_budget(tokens), max_epochs)


def loss_model(predictor: Predictor) -> LossModel:
    """For the rest of nbkit. As an attribute, it would be part of the public API."""
    return predictor._model


def weigh_targets(predictor: Predictor, targets: Targets) -> np.ndarray:
    """The `importance` that the predictor's model takes: negative for a target that is to be raised."""
    model, shares = loss_model(predictor), target_importance(targets, predictor.targets)
    spreads = None if isinstance(targets, Mapping) else model.unlike_units(shares > 0)
    if spreads is not None:
        warn(
            "The targets are in unlike units, so each counts in units of its spread over the runs. "
            "To set the rates yourself, give targets={name: importance}."
        )
        shares = shares / spreads
    return model.signs * shares / shares.sum()


def target_importance(targets: Targets, known: Sequence[str]) -> np.ndarray:
    """How much each of the `known` targets counts, summing to 1."""
    if targets is None:
        targets = known
    if not isinstance(targets, Mapping):
        targets = dict.fromkeys(matching(targets, known, "target"), 1.0)
    importance = _vector(targets, known, "target", 0)
    if not importance.any():
        raise ValueError(f"Choose at least one target, from {some(known)}.")
    return importance / importance.sum()


def find_names(names: Iterable[str], known: Sequence[str]) -> list[int | None]:
    """Where each name is among `known`. Case matters only where it tells two apart.

    A run table's columns often have a prefix, so `web` and `weights.web` are one name, if no other could be.
    """
    wanted = [str(name) for name in names]
    places = {name: place for place, name in enumerate(known)}

    def find(name: str) -> int | None:
        matches = spellings(name if name in places else name.lower(), places)
        return places[matches[-1]] if matches else None

    found = [find(name) for name in wanted]
    for index, name in enumerate(wanted):
        if found[index] is not None:
            continue
        alike = [other for other in known if _differ_by_prefix(name, other)]
        if len(alike) == 1 and sum(_differ_by_prefix(other, alike[0]) for other in wanted) == 1:
            found[index] = places[alike[0]]
    return found


def in_terms_of(mixture: Mixture, known: Sequence[str]) -> Mixture:
    """With `weights.web` as `web`, or the reverse, where that is the known name."""
    names = [name for name in mixture.sources if not spellings(name, known)]
    free = [name for name in known if not spellings(name, mixture.sources)]
    places = zip(names, find_names(names, free), strict=True)
    return mixture.renamed({name: free[place] for name, place in places if place is not None})


def _differ_by_prefix(first: str, second: str) -> bool:
    """Whether the names are the same, but for any prefix that ends in a dot or a slash."""
    short, long = sorted([fold(first), fold(second)], key=len)
    return long == short or long.endswith((f".{short}", f"/{short}"))


def _places(names: Collection[str], known: Sequence[str], kind: str) -> list[int]:
    found = find_names(names, known)
    for name, place in zip(names, found, strict=True):
        if place is None:
            raise DataError(f"There is no {kind} {name!r}{near_match(name, known)}, only {some(known, 20)}.")
    return [place for place in found if place is not None]


def _vector(values: Mapping[str, float], known: Sequence[str], kind: str, default: float) -> np.ndarray:
    vector = np.full(len(known), default, float)
    for place, (name, value) in zip(_places(values.keys(), known, kind), values.items(), strict=True):
        vector[place] = parse_number(value, f"{kind} {name!r}")
        if vector[place] < 0:
            raise ValueError(f"{kind} {name!r}: {value!r} is negative. Use 0 or more.")
    return vector
