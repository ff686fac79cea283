"""Kernels whose spectral density is a mixture of Gaussians."""

import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.checks import Inputs, as_array, as_count, as_scale, as_training_set, error_if
from nnkernels.kernels.base import Kernel
from nnkernels.kernels.distances import squared_distances
from nnkernels.kernels.formula import Formula
from nnkernels.kernels.periodogram import strongest_waves
from nnkernels.kernels.tuning import Glimpse
from nnkernels.precision import matmul

FAINTEST = 1e-6  # share of the variance that a component starts with


class SpectralMixture(Formula):
    """Σ variances * exp(-|τ / lengthscales|² / 2) cos(2π frequencies · τ), where τ = x - x'.

    The sum is over components. `frequencies` and `lengthscales` are (components, features), or
    vectors if there is one feature. Wilson and Adams 2013, arXiv:1302.4245, whose spectral
    deviation is 1 / (2π lengthscale).
    """

    amplitudes = ("variances",)
    variances: Any
    frequencies: Any
    lengthscales: Any

    def __post_init__(self) -> None:
        self.variances = as_scale(self.variances, "variances", vector=True)
        frequencies = as_array(self.frequencies, "frequencies", (1, 2))
        lengths = as_array(self.lengthscales, "lengthscales", (1, 2))
        if frequencies.shape != lengths.shape or np.shape(self.variances) != lengths.shape[:1]:
            raise ValueError(
                "variances, frequencies and lengthscales need a row for each component, but their "
                f"shapes are {np.shape(self.variances)}, {frequencies.shape} and {lengths.shape}."
            )
        lengths = error_if(lengths, (lengths <= 0).any(), "lengthscales must be above 0.")
        self.frequencies, self.lengthscales = (
            values.reshape(len(values), -1) for values in (frequencies, lengths)
        )

    @classmethod
    def from_data(cls, x: Inputs, y: Any, components: int = 6) -> Self:
        """One component for the trend, and the others at the peaks of the data's spectrum."""
        data = Glimpse.of(*as_training_set(x, y))
        ones = np.ones((as_count(components, "components"), data.features.shape[1]))
        return cls(ones[:, 0], ones, ones).guess(data, float(data.y.var(0).mean()) or 1.0)

    @property
    def is_stationary(self) -> bool:
        return True

    @property
    def has_scale(self) -> bool:
        return True

    def check(self, features: int) -> None:
        if (own := self.frequencies.shape[1]) != features:
            raise ValueError(f"frequencies has {own} features, but the inputs have {features}.")

    def prepare(self, x: jax.Array) -> tuple[jax.Array, ...]:
        angles = 2 * math.pi * matmul(self.frequencies, x.T).T
        return x, jnp.cos(angles), jnp.sin(angles)

    def pair(self, first: Any, second: Any) -> jax.Array:
        (x1, cos1, sin1), (x2, cos2, sin2) = first, second

        def component(q: int) -> jax.Array:
            wave = cos1[:, q, None] * cos2[:, q] + sin1[:, q, None] * sin2[:, q]
            decay = jnp.exp(-0.5 * squared_distances(x1, x2, self.lengthscales[q]))
            return self.variances[q] * decay * wave

        return sum(map(component, range(1, len(self.variances))), component(0))

    def own(self, x: jax.Array) -> jax.Array:
        return jnp.full(len(x), self.variances.sum(), x.dtype)

    def per_feature(self, x: Inputs) -> Kernel:
        return self

    def signed(self, data: Glimpse) -> Mapping[str, Any]:
        return {"frequencies": 0.05 / data.spread}

    def guess(self, data: Glimpse, variance: float) -> Self:
        count, features = self.frequencies.shape
        waves = np.array([strongest_waves(column, data.y, count) for column in data.features.T])
        chosen = np.argsort(-waves[:, 1], axis=None)[: count - 1]
        feature, rank = np.unravel_index(chosen, (features, count))
        frequencies = np.zeros((count, features))
        frequencies[np.arange(1, count), feature] = waves[feature, 0, rank]
        peaks = waves[feature, 1, rank]
        shares = np.append(np.mean(data.y**2) - peaks.sum(), peaks)
        shares = shares.clip(FAINTEST * shares.max() or 1.0)
        factors = [3 * data.factor(0.3, 3), *(data.factor(0.1, 10, 3) for _ in peaks)]
        lengthscales = np.outer(factors, data.spread) * math.sqrt(features)
        return type(self)(variance * shares / shares.sum(), frequencies, lengthscales)
