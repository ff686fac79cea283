"""Random embeddings of the positions."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.checks import Scalar, as_constant, as_scale
from nnkernels.inputs import Extras
from nnkernels.layers.base import Layer, Scope
from nnkernels.layers.scales import Scales
from nnkernels.layers.scope import refuse_outputs, widened
from nnkernels.layers.signal import ArchitectureError, ChannelMean, Signal
from nnkernels.limit.covariances import Tile
from nnkernels.limit.layouts import Layout, as_grid
from nnkernels.limit.steps import Local, Shape, Steps


class PositionalEmbedding(Layer):
    """Adds a trainable Gaussian vector to each position: both kernels gain w_std² R(p, q).

    R is the identity or, given `decay`, decay(Σ |p - q|^p_norm) over the axes. Given `share`, the
    vectors are not added but joined on, as that share of the channels: K' = (1 - share) K + share
    w_std² R. Hron et al. 2020, arXiv:2006.10540.
    """

    w_std: Scalar
    decay: Callable[[Any], Any] | None = eqx.field(static=True)
    p_norm: float = eqx.field(static=True)
    share: float | None = eqx.field(static=True)

    def __init__(
        self,
        *,
        w_std: Scalar = 1.0,
        decay: Callable[[Any], Any] | None = None,
        p_norm: float = 2,
        share: float | None = None,
    ):
        self.w_std, self.decay = as_scale(w_std, "w_std"), decay
        self.p_norm = as_constant(p_norm, "p_norm")
        if share is not None and not 0 < share < 1:
            raise ValueError(f"share must lie between 0 and 1, not {share}.")
        self.share = share

    @property
    def has_weights(self) -> bool:
        return True

    def rule(self, signal: Signal) -> tuple[Steps, Signal]:
        self.root(signal.shape)
        output = signal if signal.wide else replace(signal, wide=True, channels=1)
        if self.share:
            mean = ChannelMean.ZERO if signal.mean is ChannelMean.ZERO else ChannelMean.OTHER
            output = replace(
                output,
                alike=False,
                gaussian=False,
                mean=mean,
                channels=output.channels / (1 - self.share),
            )
        return (Local(_Embedded(self, signal.learning_rate)),), output

    def forward(self, x: jax.Array, scope: Scope, outputs: int | None) -> jax.Array:
        refuse_outputs(outputs, "PositionalEmbedding")
        x, scope.wide = x if scope.wide else widened(x, scope.width), True
        root = self.root(x.shape[1:-1]).astype(x.dtype)
        inputs = jnp.broadcast_to(root * len(root) ** 0.5, (len(x), *root.shape))
        units = (
            max(1, round(x.shape[-1] * self.share / (1 - self.share)))
            if self.share
            else x.shape[-1]
        )
        kind, scales = type(self).__name__, Scales(self.w_std)
        weights = scope.weights(kind, scales, (len(root),), units, wide=False)
        vectors = weights(inputs).reshape(*x.shape[:-1], units)
        return jnp.concatenate([x, vectors], -1) if self.share else x + vectors

    def correlations(self, shape: Shape) -> np.ndarray:
        """R, with a row for each position."""
        if self.decay is None or not shape:
            return np.eye(math.prod(shape))
        places = np.indices(shape).reshape(len(shape), -1, 1)
        with jax.core.eval_context():
            return np.asarray(self.decay((np.abs(places - places.mT) ** self.p_norm).sum(0)), float)

    def root(self, shape: Shape) -> np.ndarray:
        if self.decay is None:
            return self.correlations(shape)
        values, vectors = np.linalg.eigh(np.nan_to_num(self.correlations(shape), nan=-1))
        if values[0] < -1e-6 * values[-1]:
            raise ArchitectureError(
                "its `decay` gives no covariance: try exp(-d), with p_norm <= 2."
            )
        return vectors * np.sqrt(values.clip(0))

    def added(self, kernels: tuple, correlations: jax.Array, learning_rate: float) -> tuple:
        kept, term = 1 - (self.share or 0), (self.share or 1) * self.w_std**2 * correlations
        return tuple(
            kept * k + rate * term for k, rate in zip(kernels, (1, learning_rate), strict=False)
        )


class _Embedded(eqx.Module):
    layer: PositionalEmbedding
    learning_rate: float = eqx.field(static=True)

    def statistics(self, var: jax.Array, extras: Extras) -> None:
        return None

    def apply(self, tile: Tile, first: None, second: None, same_input: Any) -> Tile:
        matrix = jnp.asarray(self.layer.correlations(tile.shape), tile.kernels[0].dtype)
        grid = as_grid(matrix[None, None], tile.shape)
        correlations = Layout(tile.shape, all_pairs=True).extract(grid, tile.layout)
        return Tile(self.layer.added(tile.kernels, correlations, self.learning_rate), tile.layout)
