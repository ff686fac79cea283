"""How variances and correlations settle with depth. Schoenholz et al. 2017, arXiv:1611.01232."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax.typing import ArrayLike

from nnkernels.checks import as_scale, error_if, require_finite
from nnkernels.layers.activations.base import ActivationLayer

# Fixed points are looked for here. Beyond its ends, a variance counts as 0 or as infinite.
VARIANCES = np.geomspace(1e-12, 1e12, 241)
FLAT = 1e-9  # a relative change below this is no change
OVERFLOW = "The activation's expectations are not finite at this variance."
DIVERGED = 1e6  # a variance that passes this and leaves an activation's range counts as infinite


class UnresolvedVariance(ValueError):
    """It leaves the range of an `Activation` before it is clear where it will end up."""


def _in_float64[T](method: Callable[[Any], T]) -> Callable[[Any], T]:
    """Float32 cannot tell a fixed point from a slow drift."""

    @functools.wraps(method)
    def wrapped(self: Any) -> T:
        with jax.enable_x64(True):
            return method(self)

    return wrapped


@dataclass(frozen=True)
class SignalPropagation:
    """A deep stack of Dense(w_std, b_std) and `activation`, seen just before each activation.

    >>> import nnkernels as nk
    >>> round(nk.SignalPropagation(nk.Tanh(), 1.76095**0.5, 0.05**0.5).fixed_variance, 4)
    0.57
    """

    activation: ActivationLayer
    w_std: float
    b_std: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.activation, ActivationLayer):
            raise TypeError(
                "activation must be a layer, such as nk.Tanh() or nk.Activation(fn) with their "
                f"brackets, not {self.activation!r}."
            )
        as_scale(self.w_std, "w_std", positive=True)
        as_scale(self.b_std, "b_std")

    def variance_map(self, variance: ArrayLike) -> jax.Array:
        """q -> w_std² E[φ(u)²] + b_std²."""
        variance = error_if(
            variance, ~(np.asarray(variance) >= 0).all(), "A variance is at least 0."
        )
        return require_finite(self._maps(variance, 1.0)[0], OVERFLOW)

    def correlation_map(self, correlation: ArrayLike, variance: float | None = None) -> jax.Array:
        """The next correlation of two inputs with this variance: by default, the fixed one."""
        if not (np.abs(np.asarray(correlation)) <= 1).all():
            raise ValueError("A correlation lies between -1 and 1.")
        variance = self._settled if variance is None else variance
        return self._maps(variance, correlation)[0] / self._next_variance(variance)

    @property
    def fixed_variance(self) -> float:
        """Where a variance of 1 ends up. It may be 0 or infinite."""
        return self._destination[0]

    @functools.cached_property
    @_in_float64
    def chi(self) -> float:
        """w_std² E[φ'(u)²] at the fixed variance. Below 1 is order, and above is chaos.

        It is infinite if φ jumps, or if it grows along with a variance that diverges.
        """
        return self._limit(self._chi)

    @functools.cached_property
    @_in_float64
    def fixed_correlation(self) -> float:
        """Where the correlation of two different inputs ends up."""
        return self._fixed_correlation(self._settled)

    @property
    @_in_float64
    def variance_depth(self) -> float:
        """The number of layers over which a variance's distance from the fixed one falls by e."""
        return _depth(jax.jacfwd(lambda q: self._maps(q, 1.0)[0])(self._settled))

    @property
    @_in_float64
    def correlation_depth(self) -> float:
        """The same for correlations. It diverges on the edge of chaos."""

        def at(variance: float) -> float:
            fixed = self._fixed_correlation(variance)
            slope = self._chi(variance) if fixed == 1 else self._map_slope(variance, fixed)
            return _depth(slope * variance / self._next_variance(variance))

        return self._limit(at)

    def _limit(self, quantity: Callable[[float], float]) -> float:
        """Its value at the fixed variance. One that grows with a diverging variance is infinite."""
        found = quantity(self._settled)
        grows = self.fixed_variance == math.inf and found > 1.1 * quantity(self._settled / 10)
        return math.inf if grows else found

    def _chi(self, variance: float) -> float:
        chi = float(require_finite(self._maps(variance, 1.0)[1], OVERFLOW))
        # A jump shows in the map's slope, but not in φ'.
        true, stated = self._map_slope(variance, 0.5), float(self._maps(variance, 0.5)[1])
        return math.inf if abs(true - stated) > 1e-4 * (chi + abs(true)) + FLAT else chi

    def _fixed_correlation(self, variance: float) -> float:
        correlations = np.r_[0, 1 - np.geomspace(0.9, 1e-7, 100)]
        gaps = np.asarray(self.correlation_map(correlations, variance)) - correlations
        # At the end of an `Activation`'s range, its error may all be rounding.
        noise = 1e-14 + getattr(self.activation, "error", 0) * (self.fixed_variance == math.inf)
        if not (falling := gaps < -FLAT * (1 - correlations) - noise).any():
            return 1.0
        if gaps[0] <= FLAT:
            return 0.0
        return scipy.optimize.brentq(
            lambda c: self.correlation_map(c, variance) - c, 0, correlations[falling][0]
        )

    @functools.cached_property
    @_in_float64
    def _destination(self) -> tuple[float, float]:
        """The fixed variance, and the nearest one at which the maps can be computed."""
        growth = float(self.variance_map(1.0)) - 1
        if abs(growth) < FLAT:
            return 1.0, 1.0
        start, limit = 1.0, getattr(self.activation, "max_variance", math.inf)
        for end in VARIANCES[VARIANCES > 1] if growth > 0 else VARIANCES[VARIANCES < 1][::-1]:
            if limit < min(end, DIVERGED):
                raise UnresolvedVariance(
                    f"At w_std = {self.w_std:.3g} and b_std = {self.b_std:.3g} the variance grows "
                    f"past {limit:.3g}, where the activation is unresolved. Lower them."
                )
            if end > limit or not math.isfinite(after := float(self._maps(end, 1.0)[0])):
                break
            if (after - end) * growth < 0:
                fixed = scipy.optimize.brentq(
                    lambda q: self.variance_map(q) / q - 1, start, end, xtol=1e-30
                )
                return fixed, fixed
            start = float(end)
        return math.inf if growth > 0 else 0.0, start

    @property
    def _settled(self) -> float:
        return self._destination[1]

    def _next_variance(self, variance: float) -> jax.Array:
        found = self.variance_map(variance)
        return error_if(found, (found == 0).any(), "The signal dies out, and has no correlation.")

    def _map_slope(self, variance: float, correlation: float) -> float:
        """The slope of the next covariance in this one."""
        return float(jax.jacfwd(lambda c: self._maps(variance, c)[0])(correlation)) / variance

    def _maps(self, variance: ArrayLike, correlation: ArrayLike) -> tuple[jax.Array, jax.Array]:
        return _maps(
            self.activation,
            self.w_std**2,
            self.b_std**2,
            jnp.asarray(correlation, float),
            jnp.asarray(variance, float),
        )


def critical_w_std(activation: ActivationLayer, b_std: float = 0.0) -> float:
    """The w_std at which χ = 1: the edge of chaos.

    >>> import nnkernels as nk
    >>> round(nk.critical_w_std(nk.Relu()) ** 2, 6)
    2.0
    """

    unresolved = 2.0  # which no true excess reaches

    def excess(w_std: float) -> float:
        try:
            return min(SignalPropagation(activation, w_std, b_std).chi - 1, 1)
        except UnresolvedVariance:  # so look at smaller weights
            return unresolved

    cause = "χ does not reach 1"
    for low, high in zip(2.0 ** np.arange(-8, 8), 2.0 ** np.arange(-7, 9), strict=True):
        if excess(high) >= 0 > excess(low):
            w_std = scipy.optimize.brentq(excess, low, high)
            if abs(excess(w_std)) < 1e-4:
                return w_std
            beyond = excess(1.001 * w_std) == unresolved
            event = "the variance outgrows the activation's range" if beyond else "χ jumps past 1"
            cause = f"at w_std = {w_std:.4g}, {event}"
            break
    raise ValueError(f"There is no edge of chaos at b_std = {b_std}: {cause}.")


@jax.jit
def _maps(
    activation: ActivationLayer,
    w_var: float,
    b_var: float,
    correlation: jax.Array,
    variance: ArrayLike,
) -> tuple[jax.Array, jax.Array]:
    """The next covariance, and its slope in this one."""
    variance, cov = jnp.broadcast_arrays(1.0 * jnp.asarray(variance), variance * correlation)
    own = activation.statistics(variance)
    product, slope = activation.dual(cov, own, own)
    return w_var * product + b_var, w_var * slope


def _depth(slope: ArrayLike) -> float:
    size = abs(float(np.asarray(slope)))
    return math.inf if size > 1 - FLAT else -1 / math.log(size) if size else 0.0
