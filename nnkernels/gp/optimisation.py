"""Bayesian optimisation by expected improvement. Jones, Schonlau and Welch 1998."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy.special import erfcx, ndtr
from scipy.stats import norm, qmc

from nnkernels.checks import as_count, as_real
from nnkernels.gp import hyperparameters
from nnkernels.gp.fitting.starts import best_of
from nnkernels.gp.fitting.task import Options
from nnkernels.gp.process import GP
from nnkernels.kernels.base import Kernel, as_kernel
from nnkernels.kernels.stationary import Matern
from nnkernels.loops import padded_blocks, shared_size

CANDIDATES = 1024
RADII = (0.2, 0.06, 0.02, 0.006, 0.002)  # of the clouds that refine the best candidates
IGNORED = 1e12  # the noise of the rows that pad the data, so that few sizes are compiled
ROUNDED = 0.05  # a point that is told this near to one that was asked for stands for it
FRESH_START_EVERY = 5


@dataclasses.dataclass(frozen=True)
class Range:
    """The values from `low` to `high`, both included: perhaps on a `log` scale, or `integer`."""

    low: float
    high: float
    log: bool = False
    integer: bool = False

    def __post_init__(self) -> None:
        if not as_real(self.low, "low") < as_real(self.high, "high"):
            raise ValueError(f"A range needs low < high, not {self.low} and {self.high}.")
        if self.log and self.low <= 0:
            raise ValueError(f"A log range must start above 0, not at {self.low}.")
        if self.integer and (self.low % 1 or self.high % 1):
            raise ValueError("An integer range must start and end at whole numbers.")

    def to_unit(self, values: Any) -> np.ndarray:
        low, high = self._ends()
        return ((np.log(values) if self.log else values) - low) / (high - low)

    def from_unit(self, places: Any) -> np.ndarray:
        low, high = self._ends()
        values = low + places * (high - low)
        values = np.exp(values) if self.log else values
        return np.clip(np.round(values) if self.integer else values, self.low, self.high)

    def _ends(self) -> np.ndarray:
        ends = np.array([self.low, self.high], float) + self.integer * np.array([-0.5, 0.5])
        return np.log(ends) if self.log else ends


class BayesianOptimiser:
    """Looks for the least value of a costly function: `ask` for a point, and `tell` its value.

    Args:
        space: a (low, high) pair or a `Range` for each input. Given in a dict, points are dicts
            with the same names, and otherwise arrays.
        kernel: it sees the space as the unit cube. By default it is Matérn-5/2.
        initial: how many points come from a Sobol sequence before the GP takes over.
    """

    def __init__(
        self,
        space: Mapping[str, Any] | Sequence[Any],
        *,
        kernel: Kernel | None = None,
        maximise: bool = False,
        initial: int | None = None,
        seed: int = 0,
    ):
        self.names = list(space) if isinstance(space, Mapping) else None
        self.ranges = [
            _as_range(r) for r in (space.values() if isinstance(space, Mapping) else space)
        ]
        size = as_count(len(self.ranges), "The number of ranges")
        self.initial = 2 * size + 2 if initial is None else as_count(initial, "initial")
        self.gp = GP(
            Matern(2.5, np.full(size, 0.5)) if kernel is None else as_kernel(kernel), 1e-4, mean=0.0
        )
        self.points: list[Any] = []
        self.values: list[float | None] = []
        self._sign = -1 if maximise else 1
        self._rng = np.random.default_rng(as_count(seed, "seed", 0))
        self._sobol = qmc.Sobol(size, seed=seed)
        self._pending: list[np.ndarray] = []
        self._fitted_to = 0

    @property
    def best(self) -> tuple[Any, Any]:
        """The best point that was told, and its value."""
        if not self._distinct_values():
            raise ValueError("No value has been told yet.")
        index = int(np.nanargmin(self._losses()))
        return self.points[index], self.values[index]

    def ask(self) -> Any:
        """The point to try next. Asking again before telling gives another, for parallel work."""
        taken = [*map(self._row, self.points), *self._pending]
        if len(taken) < self.initial or self._distinct_values() < 2:
            for _ in range(CANDIDATES):  # with integers, points may coincide
                row = self._from_unit(self._sobol.random(1)[0])
                if not any((row == other).all() for other in taken):
                    break
        else:
            row = self._from_unit(self._most_promising(self._acquisition()))
        self._pending.append(row)
        return self._point(row)

    def tell(self, point: Any, value: Any) -> None:
        """Record the value at any point of the space, or None if the run there failed."""
        row = self._row(point)
        value = (
            None if value is None else as_real(np.asarray(value).squeeze(), "A value, unless None,")
        )
        gaps = [abs(self._to_unit(other) - self._to_unit(row)).max() for other in self._pending]
        if min(gaps, default=1) < ROUNDED:
            del self._pending[int(np.argmin(gaps))]
        self.points.append(self._point(row))
        self.values.append(value)

    def _distinct_values(self) -> int:
        return len(set(self.values) - {None})

    def _losses(self) -> np.ndarray:
        """With NaN for a failed run."""
        return self._sign * np.array(self.values, float)

    def _acquisition(self) -> Callable[[np.ndarray], np.ndarray]:
        x, y = self._to_unit(np.array([self._row(p) for p in self.points])), self._losses()
        y = np.nan_to_num(y, nan=np.nanmax(y))
        y = (y - y.mean()) / y.std()
        if self._fitted_to < len(y):
            restarts = int(len(y) % FRESH_START_EVERY == 0)
            options = Options(log_prior=_log_prior, steps=200, restarts=restarts, seed=len(y))
            self.gp = best_of(self.gp, x, y, options)
            self._fitted_to = len(y)
        posterior = _condition(self.gp, x, y)
        if self._pending:  # believe the mean there. Ginsbourger, Le Riche and Carraro 2010
            waiting = self._to_unit(np.array(self._pending))
            x, y = np.vstack([x, waiting]), np.append(y, posterior.mean(waiting))
            posterior = _condition(self.gp, x, y)
        incumbent = np.min(posterior.mean(posterior.x))

        def log_improvement(places: np.ndarray) -> np.ndarray:
            places = self._to_unit(self._from_unit(places))
            mean, var = map(np.asarray, posterior.predict(places))
            known = (places[:, None] == x).all(2).any(1)
            return np.where(known, -np.inf, log_expected_improvement(incumbent - mean, var))

        return log_improvement

    def _most_promising(self, acquisition: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """By ever tighter clouds, which need no derivative and so suit any kernel and integers."""
        shape = CANDIDATES, len(self.ranges)
        places = self._rng.random(shape)
        scores, incumbent = acquisition(places), self._to_unit(self._row(self.best[0]))
        for radius in RADII:
            leaders = np.vstack([places[np.argsort(-scores)[:7]], incumbent])
            centres = np.repeat(leaders, CANDIDATES // len(leaders), 0)
            cloud = (centres + radius * self._rng.normal(size=shape)).clip(0, 1)
            places, scores = np.vstack([places, cloud]), np.append(scores, acquisition(cloud))
        return places[scores.argmax()]

    def _to_unit(self, rows: np.ndarray) -> np.ndarray:
        return np.stack([r.to_unit(rows[..., i]) for i, r in enumerate(self.ranges)], -1)

    def _from_unit(self, places: np.ndarray) -> np.ndarray:
        return np.stack([r.from_unit(places[..., i]) for i, r in enumerate(self.ranges)], -1)

    def _point(self, row: np.ndarray) -> Any:
        if self.names is None:
            return row.copy()
        entries = zip(self.names, self.ranges, row.tolist(), strict=True)
        return {name: int(value) if r.integer else value for name, r, value in entries}

    def _row(self, point: Any) -> np.ndarray:
        if self.names is not None:
            if not isinstance(point, Mapping) or set(point) != set(self.names):
                raise ValueError(f"A point is a dict with the names {self.names}, not {point!r}.")
            point = [point[name] for name in self.names]
        row = np.array(point, float).ravel()
        if len(row) != len(self.ranges):
            raise ValueError(f"A point has {len(self.ranges)} entries, not {len(row)}.")
        for index, (value, own) in enumerate(zip(row, self.ranges, strict=True)):
            if not own.low <= value <= own.high or (own.integer and value % 1):
                name = self.names[index] if self.names else f"Entry {index}"
                raise ValueError(f"{name} is {value}, which is not in {own}.")
        return row


def log_expected_improvement(gain: np.ndarray, var: np.ndarray) -> np.ndarray:
    """log E max(0, g), for g ~ N(gain, var), without underflow. Ament et al., arXiv:2310.20708."""
    std = np.sqrt(var.clip(1e-24))
    z = gain / std
    high, low = z.clip(-1), z.clip(-1e5, -1)
    tail = np.log1p(low * math.sqrt(math.pi / 2) * erfcx(-low / math.sqrt(2))) + norm.logpdf(z)
    return np.log(std) + np.where(z > -1, np.log(high * ndtr(high) + norm.pdf(high)), tail)


def _log_prior(gp: GP) -> Any:
    """Wide log-normals, which keep a fit to a handful of points from extremes."""
    centres = {"lengthscale": (0.5, 1.0), "variance": (1.0, 2.0), "noise_var": (1e-4, 3.0)}
    terms = (
        ((jnp.log(found.value / centres[found.field][0]) / centres[found.field][1]) ** 2).sum()
        for found in hyperparameters.find(gp)
        if found.field in centres
    )
    return -sum(terms) / 2


def _condition(gp: GP, x: np.ndarray, y: np.ndarray) -> Any:
    (rows,), (real,) = padded_blocks(len(y), shared_size(len(y)))
    noise = np.where(real, gp.noise_var, IGNORED)
    return dataclasses.replace(gp, noise_var=noise).condition(x[rows], y[rows])


def _as_range(given: Any) -> Range:
    if not isinstance(given, Range) and np.shape(given) != (2,):
        raise ValueError(f"Each input needs a (low, high) pair or a Range, not {given!r}.")
    return given if isinstance(given, Range) else Range(*given)
