"""What the count proxy and the mixing law share: predicting for any weights, and finding the best.

A `LossModel` is the arithmetic, on arrays. A `Predictor` gives it the names of sources and targets.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from scipy.optimize import minimize

from nbkit.analysis.weights.budget import SizesLike, check_budget, epoch_caps, fill, read_sizes
from nbkit.analysis.weights.runs import matching, normalised, read_weights
from nbkit.core.errors import DataError, near_match, some, warn
from nbkit.core.names import fold, spellings
from nbkit.core.quantities import parse_number
from nbkit.formats.tables import TableLike
from nbkit.mixture.spec import MIXTURES, Mixture

Mixtures: TypeAlias = TableLike | Mapping[str, float] | pd.Series
Targets = str | Iterable[str] | Mapping[str, float] | None

LEVEL = 0.9
PULL = 0.01  # in the loss's own units, for each nat of divergence from the prior
_DEFAULT_MAX_EPOCHS = 4
_VANISHED = 1e-4  # of the weight that a source started with
_EFFECT_STEP = 0.25  # of the range of weights that there is evidence for


class Change(NamedTuple):
    """[n, targets + 1]: each target in its own units and sign, and last their sum by importance."""

    estimate: np.ndarray
    margin: np.ndarray  # half the interval's width. It is 0 from a model that has no error bars


class LossModel(ABC):
    """It takes arrays, in the order of the predictor's sources and targets.

    An `importance` has a number a target, which is negative where higher is better. So the sum of the
    losses by importance is always to be lowered.
    """

    prior: np.ndarray  # the weights that a search starts from, and is pulled towards
    signs: np.ndarray  # by target: 1 if lower is better, and -1 if higher is
    has_intervals = False

    @abstractmethod
    def losses(self, rows: np.ndarray) -> np.ndarray:
        """Weights [n, sources] to losses [n, targets]."""

    @abstractmethod
    def gradient(self, weights: np.ndarray, importance: np.ndarray) -> np.ndarray:
        """Of `objective`, by each weight."""

    def objective(self, weights: np.ndarray, importance: np.ndarray) -> float:
        """What a search lowers: one mixture's losses summed by importance, plus any allowance for doubt."""
        return self.losses(weights[None])[0] @ importance

    def change(self, rows: np.ndarray, start: np.ndarray, importance: np.ndarray) -> Change:
        """How a run of each row would differ from a run of the weights `start`."""
        changes = self.losses(rows) - self.losses(start[None])
        estimate = np.column_stack([changes, changes @ importance])
        return Change(estimate, np.zeros_like(estimate))

    def support(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and the most weight of each source that there is evidence for."""
        return np.zeros(len(self.prior)), np.ones(len(self.prior))

    def unlike_units(self, chosen: np.ndarray) -> np.ndarray | None:
        """Each target's spread, if the `chosen` ones cannot be averaged as they are."""
        return None

    def check_range(self, rows: np.ndarray, sources: Sequence[str]) -> None:
        """Warn of rows of weights that the estimate should not be trusted for."""
        return

    def sizes_and_budget(self) -> tuple[np.ndarray, int] | None:
        """Those of the run that is modelled, if the model knows them."""
        return None


class Optimum(NamedTuple):
    weights: np.ndarray
    gain: float  # how much lower the sum by importance is estimated to be than at the start
    margin: float  # half the width of the gain's interval

    @property
    def clearly_better(self) -> bool:
        return self.gain > self.margin

    def verdict(self) -> str:
        """What to say of one that is not clearly better."""
        return (
            "No mixture is clearly better than the starting one. The best found gains "
            f"{round(self.gain, 6):z.2g} ± {self.margin:.2g} ({LEVEL:.0%} interval)."
        )


def find_optimum(
    model: LossModel,
    importance: np.ndarray,
    caps: np.ndarray,
    fixed: np.ndarray,
    *,
    start: np.ndarray | None = None,
    prior: np.ndarray | None = None,
    pull: float = PULL,
    shared: np.ndarray | None = None,
    share: float = 1.0,
    elsewhere: np.ndarray | float = 0.0,
) -> Optimum:
    """The weights with the lowest cautious estimate, among those that the model has evidence for.

    The arrays are over the caller's sources. `fixed` is NaN where a weight is free. `shared` is [the
    caller's sources, the model's], true where two are the same. The weights decide `share` of the run, and
    `elsewhere` is each source's share of the run that other phases decide.

    The gain is over `start`, which is by default the nearest to `prior` that the caps and locks allow.
    """
    to_model = np.eye(len(caps)) if shared is None else shared
    if prior is None:
        prior = to_model @ model.prior

    def whole_run(weights: np.ndarray) -> np.ndarray:
        return (elsewhere + share * weights) @ to_model

    low, high = (np.maximum(to_model @ bound - elsewhere, 0) / share for bound in model.support())
    weights = minimise(
        lambda point: model.objective(whole_run(point), importance) / share,
        lambda point: to_model @ model.gradient(whole_run(point), importance),
        prior,
        caps,
        fixed,
        pull,
        (low, high),
    )
    if start is None:
        start = allowed(prior, caps, fixed)
    change = model.change(whole_run(weights)[None], whole_run(start), importance)
    return Optimum(weights, -float(change.estimate[0, -1]), float(change.margin[0, -1]))


def allowed(shares: np.ndarray, caps: np.ndarray, fixed: np.ndarray) -> np.ndarray:
    """The fixed weights, and the rest in proportion to `shares` within the caps."""
    weights, free = np.nan_to_num(fixed), np.isnan(fixed) & (shares > 0)
    room = 1 - weights.sum()
    if room > 1e-9:
        weights[free] = fill(shares[free], caps[free], room)
    return weights


def minimise(
    loss: Callable[[np.ndarray], float],
    gradient: Callable[[np.ndarray], np.ndarray],
    prior: np.ndarray,
    caps: np.ndarray,
    fixed: np.ndarray,
    pull: float = PULL,
    support: tuple[np.ndarray, np.ndarray] | None = None,
) -> np.ndarray:
    """The weights with the least `loss` plus `pull` times their divergence from `prior`.

    They are free where `fixed` is NaN, and stay within `support` as far as the caps and the locks allow.
    The search is over their square roots, since a loss is steep near a weight of 0.
    """
    if pull < 0:
        raise ValueError(f"pull must be 0 or more, not {pull!r}")
    movable, room = np.isnan(fixed) & (prior > 0), 1 - np.nansum(fixed)
    if abs(room) < 1e-9:
        return np.nan_to_num(fixed)
    if room < 0 or not movable.any():
        raise ValueError(f"The locked weights sum to {1 - room:.4g}, and no others can make that 1.")
    start, free = allowed(prior, caps, fixed), movable & (caps > 0)
    anchor, least = prior[free] / prior.sum(), _VANISHED * start[free]
    low, high = (np.zeros(len(caps)), caps) if support is None else support
    floors, ceilings = _bounds(low[free], high[free], caps[free], room)

    def whole(parts: np.ndarray) -> np.ndarray:
        weights = start.copy()
        weights[free] = parts
        return weights

    def within_bounds(shares: np.ndarray, tops: np.ndarray) -> np.ndarray:
        spare = fill(np.maximum(shares - floors, 1e-15), tops - floors, max(room - floors.sum(), 0))
        return np.minimum(floors + spare, tops)

    def cost(roots: np.ndarray) -> float:
        return loss(whole(roots**2)) + pull * roots**2 @ np.log(roots**2 / anchor)

    def slope(roots: np.ndarray) -> np.ndarray:
        return 2 * roots * (gradient(whole(roots**2))[free] + pull * (1 + np.log(roots**2 / anchor)))

    bounds = np.sqrt(np.maximum([floors, ceilings], least / 100))
    first = np.sqrt(within_bounds(anchor, ceilings)).clip(*bounds)
    unit = np.linalg.norm(slope(first)) or 1.0  # so that the tolerance suits a loss in any units
    found = minimize(
        lambda roots: cost(roots) / unit,
        first,
        jac=lambda roots: slope(roots) / unit,
        method="SLSQP",
        bounds=bounds.T,
        constraints={"type": "eq", "fun": lambda roots: roots @ roots - room, "jac": lambda roots: 2 * roots},
        options={"ftol": 1e-9, "maxiter": 100},
    )
    parts = found.x**2
    # A weight of 1e-11 is only clutter in a file or an export.
    tops = np.where((parts < least) & (floors == 0), 0, ceilings)
    return whole(within_bounds(parts, tops if tops.sum() >= room else ceilings))


def _bounds(
    low: np.ndarray, high: np.ndarray, caps: np.ndarray, room: float
) -> tuple[np.ndarray, np.ndarray]:
    """Floors and ceilings that can sum to `room`. The caps are the user's, so the support gives way."""
    floors, ceilings = np.minimum(low, caps), np.minimum(high, caps)
    if floors.sum() > room:
        floors *= room / floors.sum()
    if ceilings.sum() < room:
        return ceilings, caps
    return floors, ceilings


class Predictor:
    """Estimates a loss for each of `targets` from the weights of `sources`: a `LossModel`, by name."""

    def __init__(self, sources: list[str], targets: list[str], model: LossModel) -> None:
        self.sources, self.targets, self.model = sources, targets, model

    def predict(self, weights: Mixtures) -> pd.DataFrame:
        """The estimated losses, with a row for each mixture and a column for each target.

        `weights` is one mixture, as {source: weight}, a Series or a preset's name, or several, as a DataFrame
        or a CSV file with a column a source. Each is scaled to sum to 1. A source left out has weight 0.

            law.predict({"web": 0.8, "math": 0.2})
        """
        rows = self._rows(weights)
        return pd.DataFrame(self.model.losses(rows.to_numpy()), rows.index, self.targets)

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
        the range of its runs. Its `gain` says whether the answer is clearly better than their mean.

        `targets` are the losses to average: names, patterns such as "eval/*", or {name: importance}. The
        default is all. One that the law was told to maximise is raised. Targets in unlike units count by
        their spread over the runs, with a warning, unless their importances are given.

        No source is repeated more than `max_epochs` times (4 by default) in a run of `tokens`, such as
        "300B". `sizes` gives each source's tokens, as {source: size}, a CSV file or a `Corpus`. The count
        proxy knows its own sizes and tokens. A law applies no cap unless it is given both.

        `locked` is {source: weight} for weights that must stay as they are.

        `pull` times the KL divergence from the weights `prior` is added to the loss, so that a gain too
        small to trust does not move the answer far. The prior is by default the mean of a law's runs, or
        for the count proxy in proportion to size. A source that it leaves out gets 0.

            law.best("eval/*", sizes={"web": "1.4T", "math": "12B"}, tokens="300B")
        """
        caps, fixed = self._caps(sizes, tokens, max_epochs), self._fixed(locked)
        found = self._optimum(self.importance(targets), caps, fixed, prior, pull)
        self.model.check_range(found.weights[None], self.sources)
        return dict(zip(self.sources, found.weights.tolist(), strict=True))

    def importance(self, targets: Targets) -> np.ndarray:
        """How much each target counts, for `targets` as in `best`. It is negative for one to be raised."""
        rates = self.targets if targets is None else targets
        if not isinstance(rates, Mapping):
            rates = dict.fromkeys(matching(rates, self.targets, "target"), 1)
        shares = _vector(rates, self.targets, "target", 0)
        if not shares.any():
            raise ValueError(f"targets must name at least one of {some(self.targets)}.")
        spreads = None if isinstance(targets, Mapping) else self.model.unlike_units(shares > 0)
        if spreads is not None:
            warn(
                "The targets are in unlike units, so each counts in units of its spread over the runs. "
                "To set the rates yourself, give the targets as {name: importance}."
            )
            shares = shares / spreads
        return self.model.signs * shares / shares.sum()

    def mixtures(self, weights: Mixtures) -> pd.DataFrame:
        """`weights`, as `predict` takes them, with a row a mixture and a column for each of `sources`."""
        if isinstance(weights, str):
            weights = MIXTURES.get(weights, weights)
        if isinstance(weights, Mapping | pd.Series):
            shares = {str(name): parse_number(value, f"source {name!r}") for name, value in weights.items()}
            return self._over_sources(normalised(pd.DataFrame([shares])))
        return self._over_sources(read_weights(weights, self.sources))

    def _rows(self, weights: Mixtures) -> pd.DataFrame:
        rows = self.mixtures(weights)
        self.model.check_range(rows.to_numpy(), self.sources)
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
        return find_optimum(self.model, importance, caps, fixed, prior=anchor, pull=pull)

    def _caps(
        self, sizes: SizesLike | None, tokens: int | str | None, max_epochs: float | None
    ) -> np.ndarray:
        known = self.model.sizes_and_budget()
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


class Effects(NamedTuple):
    """Each table has a column a source."""

    steps: pd.DataFrame  # its weight "before" and "after"
    change: pd.DataFrame  # a row a target, in that target's own units
    margin: pd.DataFrame  # half the width of the interval for the change on average, without a run's noise
    signs: np.ndarray  # by target: 1 if lower is better, and -1 if higher is


def source_effects(predictor: Predictor, weights: np.ndarray) -> Effects:
    """Raise each source in turn from `weights`, which are in the order of the predictor's sources.

    A step that would pass the evidence starts lower down. The others make room in proportion.
    """
    model = predictor.model
    low, high = model.support()
    step = _EFFECT_STEP * (high - low)
    before = np.clip(weights, low, high - step)
    changes, margins = [], []
    for source in range(len(weights)):
        start, end = _with_weight(weights, model.prior, source, before[source] + [0, step[source]])
        change = model.change(np.array([end, start]), start, model.signs)
        whole, noise = change.margin[:, :-1]  # two runs of one mixture differ by noise alone
        changes.append(change.estimate[0, :-1])
        margins.append(np.sqrt(np.maximum(whole**2 - noise**2, 0)))
    return Effects(
        pd.DataFrame([before, before + step], ["before", "after"], predictor.sources),
        pd.DataFrame(changes, predictor.sources, predictor.targets).T,
        pd.DataFrame(margins, predictor.sources, predictor.targets).T,
        model.signs,
    )


def _with_weight(weights: np.ndarray, prior: np.ndarray, source: int, wanted: np.ndarray) -> np.ndarray:
    """A mixture for each `wanted` weight. If the source had everything, the others share by `prior`."""
    own = np.arange(len(weights)) == source
    others = np.where(own, 0, weights if weights[~own].any() else prior)
    if not others.any():
        return np.tile(weights, (len(wanted), 1))
    return np.outer(wanted, own) + np.outer(1 - wanted, others / others.sum())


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
