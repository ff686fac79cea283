"""Means of streams of samples, and rates fitted to them, all with their errors."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.special import ndtri

from nnkernels.checks import as_rows, varies

CONFIDENCE = 0.95


class Moments(NamedTuple):
    """Of the pytrees seen so far. `spread` is the root of the summed squared deviations."""

    seen: Any
    mean: Any
    spread: Any

    @classmethod
    def like(cls, sample: Any) -> Moments:
        """Those of no samples yet."""
        zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), sample)
        return cls(np.int32(0), zeros, zeros)

    @jax.jit
    def add(self, sample: Any) -> "Moments":
        """Welford's update, on the root, since the squares alone could overflow."""
        seen = self.seen + 1

        def spread(old: jax.Array, mean: jax.Array, new: jax.Array) -> jax.Array:
            step = jax.lax.stop_gradient(new - mean)  # a deviation of 0 has no slope
            return jnp.hypot(old, step * jnp.sqrt(1 - 1 / seen.astype(old.dtype)))

        means = jax.tree.map(lambda m, new: m + (new - m) / seen.astype(m.dtype), self.mean, sample)
        return Moments(seen, means, jax.tree.map(spread, self.spread, self.mean, sample))

    @jax.jit
    def stderr(self) -> Any:
        """The mean's standard error, which is infinite after one sample."""

        def one(spread: jax.Array) -> jax.Array:
            seen = self.seen.astype(spread.dtype)
            return jnp.where(seen > 1, spread * jax.lax.rsqrt(seen * (seen - 1)), jnp.inf)

        return jax.tree.map(one, self.spread)


def relative_size(error: jax.Array, reference: jax.Array) -> jax.Array:
    """‖error‖ / ‖reference‖, scaled so that no square overflows. For a reference of 0, ‖error‖."""
    scale = jnp.abs(reference).max()
    norms = [jnp.linalg.norm(a / jnp.where(scale > 0, scale, 1)) for a in (error, reference)]
    return norms[0] / jnp.where(scale > 0, norms[1], 1)


def root_of_mean(mean: ArrayLike, stderr: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The root of a mean square, and its standard error by the delta method."""
    root = np.sqrt(np.asarray(mean))
    return root, np.asarray(stderr) / np.where(root > 0, 2 * root, np.inf)


class Rate(NamedTuple):
    """The exponent of a power law, and the ends of its 95% interval."""

    slope: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.slope:.2f} ({self.low:.2f} to {self.high:.2f})"


def fit_rate(widths: ArrayLike, values: ArrayLike, stderr: ArrayLike) -> Rate:
    """The slope of log `values` against log `widths`, by weighted least squares.

    The interval comes from the standard errors. If the points scatter more than those explain, as
    when the law has not yet set in, it is widened by the root of the reduced χ².

    >>> print(fit_rate([16, 64, 256], [0.4, 0.2, 0.1], [0.02, 0.01, 0.005]))
    -0.50 (-0.55 to -0.45)
    """
    named = {"widths": widths, "values": values, "stderr": stderr}
    x, y, error = (as_rows(array, name).astype(float) for name, array in named.items())
    if not x.shape == y.shape == error.shape or x.ndim != 1 or len(set(x)) < 2:
        raise ValueError("A rate needs a value and a standard error at two or more widths.")
    if min(x.min(), y.min(), error.min()) <= 0:
        raise ValueError("A rate needs widths, values and standard errors above 0.")
    x, y, weights = np.log(x), np.log(y), y / error
    line, cov = np.polyfit(x, y, 1, w=weights, cov="unscaled")
    scatter = np.sum((weights * (y - np.polyval(line, x))) ** 2) / max(len(x) - 2, 1)
    margin = ndtri((1 + CONFIDENCE) / 2) * np.sqrt(cov[0, 0] * max(scatter, 1))
    return Rate(float(line[0]), float(line[0] - margin), float(line[0] + margin))


def mean_and_stderr(samples: Any) -> tuple[Any, Any]:
    """Of independent samples along the first axis."""
    return np.mean(samples, 0), np.std(samples, 0, ddof=1) / len(samples) ** 0.5


def mean_and_scale(columns: np.ndarray, if_constant: float = 1) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the deviation that standardise each column."""
    return columns.mean(0), np.where(varies(columns), columns.std(0), if_constant)


def channel_mean_and_scale(x: Any) -> tuple[np.ndarray, np.ndarray]:
    """For each feature of a table, or each channel of images and sequences.

    A constant one becomes 0 in new rows too, since nothing says what a change in it would do.
    """
    return mean_and_scale(np.asarray(x, float).reshape(-1, x.shape[-1]), if_constant=np.inf)
