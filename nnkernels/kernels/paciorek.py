"""Kernels whose length-scale changes from place to place."""

import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
lazy from sklearn.cluster import KMeans

from nnkernels.checks import Inputs, as_count, as_inputs, as_pytree, count_rows
from nnkernels.kernels.base import Kernel
from nnkernels.kernels.distances import squared_distances
from nnkernels.kernels.formula import Formula
from nnkernels.kernels.stationary import Periodic, Stationary
from nnkernels.kernels.tuning import Glimpse, Tunable


class Paciorek(Formula):
    """|S|^¼ |S'|^¼ |M|^-½ base(sqrt(τᵀ M⁻¹ τ)), where M = (S + S') / 2 and τ = x - x'.

    τ is in units of the base's length-scales. `stretch(x)` says how much longer those are at each
    row of x: as factors shaped (n,) or (n, features), whose squares are the diagonal of S, or as
    the matrices S themselves. Paciorek and Schervish 2004, Nonstationary Covariance Functions for
    Gaussian Process Regression.
    """

    base: Stationary
    stretch: Callable[[jax.Array], jax.Array]

    def __post_init__(self) -> None:
        if not isinstance(self.base, Stationary) or isinstance(self.base, Periodic):
            raise TypeError("base must be an RBF, Matern or RationalQuadratic kernel.")
        self.stretch = as_pytree(self.stretch, "stretch")

    @classmethod
    def from_data(cls, base: Stationary, x: Inputs, knots: int = 6) -> Self:
        """With a stretch that `fit` learns, at `knots` places spread over `x`. It starts at 1."""
        x = as_inputs(x, "x")
        data = Glimpse.of(x, np.zeros(count_rows(x)))
        rows = np.unique(data.features / data.spread, axis=0)
        knots = min(as_count(knots, "knots"), len(rows))
        centres = KMeans(knots, random_state=0).fit(rows).cluster_centers_
        width = math.sqrt(rows.shape[1]) * knots ** (-1 / rows.shape[1]) * 1.5
        return cls(base, SmoothStretch(centres * data.spread, width * data.spread, np.ones(knots)))

    @property
    def has_scale(self) -> bool:
        return True

    def check(self, features: int) -> None:
        self.base.check(features)

    def prepare(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        (n, features), stretch = x.shape, jnp.asarray(self.stretch(x), x.dtype)
        if stretch.shape not in ((n,), (n, 1), (n, features), (n, features, features)):
            raise ValueError(
                f"For inputs of shape {x.shape}, stretch must return (n,), (n, features) or "
                f"(n, features, features), not {stretch.shape}."
            )
        if stretch.ndim < 3:
            stretch = jnp.where(stretch > 0, stretch, jnp.nan).reshape(n, -1) ** 2
        return x / self.base.lengthscale, stretch

    def pair(self, first: Any, second: Any) -> jax.Array:
        (x1, own1), (x2, own2), features = first, second, first[0].shape[1]
        mean = (own1[:, None] + own2) / 2
        if own1.shape[1:] == (1,):
            squared = squared_distances(x1, x2, 1.0) / mean[..., 0]
        elif own1.ndim == 2:
            squared = ((x1[:, None] - x2) ** 2 / mean).sum(-1)
        else:
            gaps = x1[:, None] - x2
            squared = (gaps * jnp.linalg.solve(mean, gaps[..., None])[..., 0]).sum(-1)

        def log_volume(s: jax.Array) -> jax.Array:
            if own1.ndim == 2:
                return features * jnp.log(s).mean(-1)
            return 2 * jnp.log(jnp.linalg.cholesky(s).diagonal(0, -2, -1)).sum(-1)

        overlap = (log_volume(own1)[:, None] + log_volume(own2)) / 4 - log_volume(mean) / 2
        return self.base.variance * jnp.exp(overlap) * self.base.profile(squared)

    def own(self, x: jax.Array) -> jax.Array:
        return self.base.own(x)

    def per_feature(self, x: Inputs) -> Kernel:
        return self.map_parts(lambda base: base.per_feature(x))

    def guess(self, data: Glimpse, variance: float) -> Self:
        return self.map_parts(lambda base: base.guess(data, variance))


class SmoothStretch(Tunable):
    """A geometric mean of `factors`, weighted by each input's closeness to their `centres`."""

    untuned = ("centres", "width")
    centres: Any
    width: Any
    factors: Any

    def __call__(self, x: jax.Array) -> jax.Array:
        weights = jax.nn.softmax(-0.5 * squared_distances(x, self.centres, self.width))
        return jnp.exp((weights * jnp.log(self.factors)).sum(1))
