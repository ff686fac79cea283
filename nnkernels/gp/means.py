"""Prior means."""

import abc
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.checks import (
    Inputs,
    as_array,
    as_pytree,
    as_real,
    count_rows,
    example_shape,
    require_each_feature,
    require_finite,
)
from nnkernels.kernels.tuning import Glimpse, Tunable, shaped_like, spread
from nnkernels.precision import matmul, resolve_dtype


class Mean(Tunable):
    """The base class of means. A subclass is called on inputs, and gives (n,) or (n, outputs)."""

    @abc.abstractmethod
    def __call__(self, x: Inputs) -> jax.Array: ...

    def for_data(self, x: Inputs, y: jax.Array) -> Self:
        """The same function, with all the hyperparameters that such data call for."""
        return self

    def guess(self, data: Glimpse) -> Self:
        """Starting values that suit the data."""
        return self


class ConstantMean(Mean):
    """`value` everywhere: a number, or one for each output."""

    value: Any = 0.0

    def __post_init__(self) -> None:
        self.value = as_array(self.value, "The mean")

    def __call__(self, x: Inputs) -> jax.Array:
        return jnp.broadcast_to(self.value, (count_rows(x), *np.shape(self.value)))

    def for_data(self, x: Inputs, y: jax.Array) -> Self:
        return type(self)(self.value * np.ones(y.shape[1:]))

    def signed(self, data: Glimpse) -> Mapping[str, Any]:
        return {"value": shaped_like(spread(data.y), self.value)}

    def guess(self, data: Glimpse) -> Self:
        return type(self)(data.y.mean(0) if np.ndim(self.value) else data.y.mean())


class LinearMean(Mean):
    """x · slopes + intercept, for all outputs alike. `fit` gives each feature its own slope."""

    slopes: Any = 0.0
    intercept: Any = 0.0

    def __post_init__(self) -> None:
        self.slopes = as_array(self.slopes, "slopes")
        self.intercept = as_real(self.intercept, "intercept")

    def __call__(self, x: Inputs) -> jax.Array:
        return matmul(x.reshape(len(x), -1), self._each_slope(x)) + self.intercept

    def for_data(self, x: Inputs, y: jax.Array) -> Self:
        return type(self)(self._each_slope(x), self.intercept)

    def _each_slope(self, x: Inputs) -> Any:
        require_each_feature(self.slopes, "slopes", features := math.prod(example_shape(x)))
        return self.slopes * np.ones(features)

    def signed(self, data: Glimpse) -> Mapping[str, Any]:
        size = shaped_like(spread(data.y), 0.0)
        return {"slopes": size / np.hypot(data.spread, data.features.mean(0)), "intercept": size}

    def guess(self, data: Glimpse) -> Self:
        centre, y = data.features.mean(0), data.y.mean(1)
        slopes = np.linalg.lstsq((data.features - centre) / data.spread, y - y.mean())[0]
        return type(self)(slopes / data.spread, y.mean() - centre @ (slopes / data.spread))


class FunctionMean(Mean):
    """`fn(x)`, which `fit` leaves as it is."""

    fn: Callable[[Inputs], Any]

    def __call__(self, x: Inputs) -> jax.Array:
        return jnp.asarray(self.fn(x))


def as_mean(mean: Any) -> Mean | None:
    if mean is None or isinstance(mean, Mean):
        return mean
    return FunctionMean(as_pytree(mean, "mean")) if callable(mean) else ConstantMean(mean)


def checked_mean(mean: Mean, x: Inputs, outputs: int | None = None) -> jax.Array:
    """Values shaped (n,), (n, 1) or (n, outputs)."""
    values, n = mean(x).astype(resolve_dtype()), count_rows(x)
    outputs = outputs or math.prod(values.shape[1:])
    if values.shape not in ((n,), (n, 1), (n, outputs)):
        raise ValueError(
            f"For {n} rows and {outputs} outputs, the mean must have shape ({n},) or "
            f"({n}, {outputs}), not {values.shape}."
        )
    return require_finite(values, "The mean is NaN or infinite.", ValueError)


def mean_at(mean: Mean | None, x: Inputs, outputs: int) -> Any:
    """Values that broadcast to (n, outputs)."""
    return 0.0 if mean is None else checked_mean(mean, x, outputs).reshape(count_rows(x), -1)
