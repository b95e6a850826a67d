"""What the count proxy and the mixing law share: predicting for any weights, and finding the best."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from typing import TypeAlias

import numpy as np
import pandas as pd
from scipy.optimize import minimize

from nbkit.analysis.weights.budget import SizesLike, check_budget, epoch_caps, fill, read_sizes
from nbkit.analysis.weights.runs import counterparts, matching, normalised, read_weights
from nbkit.core.errors import DataError, near_match, some, warn
from nbkit.core.quantities import parse_number
from nbkit.formats.tables import TableLike
from nbkit.mixture.spec import MIXTURES

Mixtures: TypeAlias = TableLike | Mapping[str, float] | pd.Series
Targets = str | Iterable[str] | Mapping[str, float] | None

LEVEL = 0.9
PULL = 0.01  # in the loss's own units, for each nat of divergence from the prior
_DEFAULT_MAX_EPOCHS = 4
_VANISHED = 1e-4  # of the weight that a source started with
_EFFECT_STEP = 0.25  # of the range of weights that there is evidence for


class Predictor(ABC):
    """Estimates a loss for each of `targets` from the weights of `sources`.

    The methods with an underscore take arrays in those orders, and serve the tuner too. An `importance` has
    a number a target, which is negative where higher is better, so the sum by importance is to be lowered.
    """

    sources: list[str]
    targets: list[str]
    _signs: np.ndarray  # by target: 1 if lower is better, and -1 if higher is
    _prior: np.ndarray  # the weights that a search starts from, and is pulled towards
    _support: tuple[np.ndarray, np.ndarray]  # each source's least and most weight that there is evidence for

    @abstractmethod
    def _losses(self, rows: np.ndarray) -> np.ndarray:
        """Weights [n, sources] to losses [n, targets]."""

    @abstractmethod
    def _objective(self, weights: np.ndarray, importance: np.ndarray) -> tuple[float, np.ndarray]:
        """What a search lowers, with its gradient: the sum by importance, plus any allowance for doubt."""

    def _change(
        self, rows: np.ndarray, start: np.ndarray, importance: np.ndarray, noisy: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """How a run of each row would differ from a run of `start`, and half the interval for that.

        Both are [n, targets + 1], with the sum by importance last. `noisy` counts the noise of the two runs.
        """
        changes = self._losses(rows) - self._losses(start[None])
        return np.column_stack([changes, changes @ importance]), np.zeros((len(rows), len(importance) + 1))

    def _unlike_units(self, chosen: np.ndarray) -> np.ndarray | None:
        """Each target's spread, if the `chosen` ones cannot be averaged as they are."""
        return None

    def predict(self, weights: Mixtures) -> pd.DataFrame:
        """The estimated losses, with a row for each mixture and a column for each target.

        `weights` is one mixture, as {source: weight}, a Series or a preset's name, or several, as a DataFrame
        or a CSV file with a column a source. Each is scaled to sum to 1. A source left out has weight 0.

            law.predict({"web": 0.8, "math": 0.2})
        """
        rows = self._rows(weights)
        self._check_range(rows.to_numpy())
        return pd.DataFrame(self._losses(rows.to_numpy()), rows.index, self.targets)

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
        limits = self._limits(sizes, tokens, max_epochs, locked, prior)
        weights = self._search(self.importance(targets), *limits, pull)
        self._check_range(weights[None])
        return dict(zip(self.sources, weights.tolist(), strict=True))

    def importance(self, targets: Targets) -> np.ndarray:
        """How much each target counts, for `targets` as in `best`. It is negative for one to be raised."""
        rates = self.targets if targets is None else targets
        if not isinstance(rates, Mapping):
            rates = dict.fromkeys(matching(rates, self.targets, "target"), 1)
        shares = _vector(rates, self.targets, "target")
        if not shares.any():
            raise ValueError(f"targets must name at least one of {some(self.targets)}.")
        spreads = None if isinstance(targets, Mapping) else self._unlike_units(shares > 0)
        if spreads is not None:
            warn(
                "The targets are in unlike units, so each counts in units of its spread over the runs. "
                "To set the rates yourself, give the targets as {name: importance}."
            )
            shares = shares / spreads
        return self._signs * shares / shares.sum()

    def _rows(self, weights: Mixtures) -> pd.DataFrame:
        """`weights`, as `predict` takes them, with a row a mixture and a column for each of `sources`."""
        if isinstance(weights, str):
            weights = MIXTURES.get(weights, weights)
        if isinstance(weights, Mapping | pd.Series):
            shares = {str(name): parse_number(value, f"source {name!r}") for name, value in weights.items()}
            return self._over_sources(normalised(pd.DataFrame([shares])))
        return self._over_sources(read_weights(weights, self.sources))

    def _over_sources(self, rows: pd.DataFrame) -> pd.DataFrame:
        used = rows.loc[:, rows.any()]
        names = _spelt_as(list(used), self.sources, "source")
        return used.set_axis(names, axis=1).reindex(columns=self.sources, fill_value=0.0)

    def _check_range(self, rows: np.ndarray) -> None:
        low, high = self._support
        margin = 0.1 * (high - low) + 0.005
        outside = (rows < low - margin) | (rows > high + margin)
        if details := [
            f"{self.sources[i]} at {rows[outside[:, i], i][0]:.1%} (runs: {low[i]:.1%} to {high[i]:.1%})"
            for i in np.flatnonzero(outside.any(axis=0))
        ]:
            count = outside.any(axis=1).sum()
            which = "This mixture lies" if len(rows) == 1 else f"Of these mixtures, {count} would lie"
            warn(f"{which} outside the runs that the law saw: {some(details, 3)}. Add runs near there.")

    def _caps(
        self, sizes: SizesLike | None, tokens: int | str | None, max_epochs: float | None
    ) -> np.ndarray:
        if sizes is None and tokens is None and max_epochs is None:
            return np.ones(len(self.sources))
        if sizes is None or tokens is None:
            raise ValueError("An epoch cap needs both sizes and tokens.")
        held = read_sizes(sizes)
        in_order = [held[name] for name in _spelt_as(self.sources, held, "size for")]
        return epoch_caps(
            in_order, check_budget(tokens), _DEFAULT_MAX_EPOCHS if max_epochs is None else max_epochs
        )

    def _limits(
        self,
        sizes: SizesLike | None,
        tokens: int | str | None,
        max_epochs: float | None,
        locked: Mapping[str, float] | None,
        prior: Mapping[str, float] | None,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """From the arguments of `best`: each source's least and most weight, and the prior."""
        fixed = _vector(locked or {}, self.sources, "source", np.nan)
        anchor = self._prior if prior is None else _vector(prior, self.sources, "source")
        least, is_free = np.nan_to_num(fixed), np.isnan(fixed) & (anchor > 0)
        if least.sum() > 1 + 1e-9 or (least.sum() < 1 - 1e-9 and not is_free.any()):
            raise ValueError(f"The locked weights sum to {least.sum():.4g}, and no others can make that 1.")
        return least, np.where(is_free, self._caps(sizes, tokens, max_epochs), least), anchor

    def _search(
        self,
        importance: np.ndarray,
        least: np.ndarray,
        most: np.ndarray,
        prior: np.ndarray,
        pull: float = PULL,
    ) -> np.ndarray:
        """The weights with the lowest `_objective` plus `pull` times their divergence from `prior`.

        They lie between `least` and `most`, and within the support as far as that allows. The search is over
        their square roots, since a loss is steep near a weight of 0.
        """
        if pull < 0:
            raise ValueError(f"pull must be 0 or more, not {pull!r}")
        floors, ceilings = (np.clip(bound, least, most) for bound in self._support)
        if floors.sum() > 1:
            floors, ceilings = least, floors
        elif ceilings.sum() < 1:
            floors, ceilings = ceilings, most
        start, free = within(prior, floors, ceilings), floors < ceilings
        if free.sum() < 2 or floors.sum() > 1 - 1e-9:
            return start
        weights, anchor, room = start.copy(), prior[free] / prior.sum() + 1e-15, start[free].sum()

        def cost(roots: np.ndarray, unit: float = 1.0) -> tuple[float, np.ndarray]:
            weights[free], strays = roots**2, np.log(roots**2 / anchor)
            value, slope = self._objective(weights, importance)
            return (value + pull * roots**2 @ strays) / unit, 2 * roots * (
                slope[free] + pull * (1 + strays)
            ) / unit

        bounds = np.sqrt(np.maximum([floors[free], ceilings[free]], _VANISHED / 100 * start[free]))
        first = np.sqrt(start[free]).clip(*bounds)
        unit = np.linalg.norm(cost(first)[1]) or 1.0  # so that the tolerance suits a loss in any units
        whole = {"type": "eq", "fun": lambda roots: roots @ roots - room, "jac": lambda roots: 2 * roots}
        options = {"ftol": 1e-9, "maxiter": 100}
        found = minimize(
            cost, first, (unit,), "SLSQP", True, bounds=bounds.T, constraints=whole, options=options
        )
        weights[free] = found.x**2
        # A weight of 1e-11 is only clutter in a file or an export.
        tops = np.where(weights - floors < _VANISHED * start, floors, ceilings)
        return within(weights, floors, tops if tops.sum() >= 1 else ceilings)

    def _effects(self, weights: np.ndarray) -> pd.DataFrame:
        """By source and target: the `change` as that source rises from `before` to `after`, and its `margin`.

        The others make room in proportion. A step that would pass the evidence starts lower down.
        """
        low, high = self._support
        step, tables = _EFFECT_STEP * (high - low), {}
        for source, own in enumerate(np.eye(len(weights))):
            before = np.clip(weights, low, high - step)[source]
            after = before + step[source]
            others = next((each * (1 - own) for each in (weights, self._prior) if each @ (1 - own)), own)
            start, end = (share * own + (1 - share) * others / others.sum() for share in (before, after))
            [change], [margin] = self._change(end[None], start, self._signs, noisy=False)
            columns = {"before": before, "after": after, "change": change[:-1], "margin": margin[:-1]}
            tables[self.sources[source]] = pd.DataFrame(columns | {"sign": self._signs}, self.targets)
        return pd.concat(tables)


def within(shares: np.ndarray, least: np.ndarray, most: np.ndarray) -> np.ndarray:
    """Weights between `least` and `most`: the least, and the rest split by how far `shares` lie above it."""
    spare = fill(np.maximum(shares - least, 1e-15), most - least, max(1 - least.sum(), 0))
    return np.minimum(least + spare, most)


def _spelt_as(names: Collection[str], known: Collection[str], kind: str) -> list[str]:
    found = counterparts(names, known)
    for name in names:
        if name not in found:
            raise DataError(f"There is no {kind} {name!r}{near_match(name, known)}, only {some(known, 20)}.")
    return [found[name] for name in names]


def _vector(values: Mapping[str, float], known: list[str], kind: str, default: float = 0.0) -> np.ndarray:
    vector = np.full(len(known), default)
    for name, value in zip(
        _spelt_as(list(map(str, values.keys())), known, kind), dict(values).values(), strict=True
    ):
        vector[known.index(name)] = number = parse_number(value, f"{kind} {name!r}")
        if number < 0:
            raise ValueError(f"{kind} {name!r}: {value!r} is negative. Use 0 or more.")
    return vector
