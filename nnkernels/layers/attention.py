"""Self-attention over all positions. Hron et al. 2020, Infinite Attention, arXiv:2006.10540."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from nnkernels.checks import Scalar, as_choice, as_count, as_scale
from nnkernels.inputs import Extras
from nnkernels.layers.affine import WeightedLayer
from nnkernels.layers.base import Scope
from nnkernels.layers.embedding import PositionalEmbedding
from nnkernels.layers.masks import MaskRecipe, mask_of_one
from nnkernels.layers.scales import Scales
from nnkernels.layers.signal import ArchitectureError, Signal
from nnkernels.limit.sampling import REPLICATES, Arrays, Sampled, root, with_tangent
from nnkernels.limit.steps import Coupled, Shape, Steps
from nnkernels.precision import HIGHEST, matmul

MECHANISMS = {
    "softmax": jax.nn.softmax,
    "identity": jnp.asarray,
    "abs": jnp.abs,
    "relu": jax.nn.relu,
}


class Attention(WeightedLayer):
    """Multi-head self-attention. `w_std` and `b_std` belong to the output, `qk_std` to the logits.

    With `scaling="1/d"`, queries and keys share weights and the logits are qk_std K(x, x). So with
    A = mechanism(logits), K' = w_std² A K A'ᵀ + b_std², and Θ' = w_std² A (Θ + K) A'ᵀ + K'.

    With "1/sqrt(d)" the logits stay random, and the limit is that of many heads:
    K'(a, b) = w_std² Σ K(i, j) E[A(a, i) A'(b, j)] + b_std². The "identity" mechanism has a closed
    form. The others are averaged over `samples` heads.

    `positions` is applied to the queries and keys and, if `embed_values`, to the values too. A
    finite layer has one head for "1/d", and otherwise as many as the square root of its width.
    """

    qk_std: Scalar
    positions: PositionalEmbedding | None
    tied: bool = eqx.field(static=True)
    mechanism: str = eqx.field(static=True)
    embed_values: bool = eqx.field(static=True)
    samples: int = eqx.field(static=True)

    def __init__(
        self,
        *,
        scaling: str = "1/d",
        mechanism: str = "softmax",
        qk_std: Scalar = 1.0,
        w_std: Scalar = 1.0,
        b_std: Scalar | None = None,
        width_factor: float = 1,
        positions: PositionalEmbedding | None = None,
        embed_values: bool = False,
        samples: int = 1024,
    ):
        super().__init__(w_std=w_std, b_std=b_std, width_factor=width_factor)
        self.tied = as_choice(scaling, "scaling", ("1/d", "1/sqrt(d)")) == "1/d"
        self.mechanism = as_choice(mechanism, "mechanism", MECHANISMS)
        self.qk_std = as_scale(qk_std, "qk_std")
        self.samples = as_count(samples, "samples", REPLICATES)
        if not isinstance(positions, PositionalEmbedding | None):
            raise TypeError(f"positions must be a PositionalEmbedding, not {positions!r}.")
        self.positions, self.embed_values = positions, embed_values

    def rule(self, signal: Signal) -> tuple[Steps, Signal]:
        _require_positions(signal.shape)
        if self.positions:
            self.positions.root(signal.shape)
        context = _Context(self, signal.shape, signal.mask, signal.learning_rate)
        rule: Any = _FixedWeights(context) if self.tied else _LinearHeads(context)
        entries = 1
        if not self.tied and self.mechanism != "identity":
            rule = _SampledHeads(context, math.ceil(self.samples / REPLICATES))
            entries = 4 * rule.heads * math.prod(signal.shape) ** 2
        steps, output = self._affine_rule(signal)
        return (Coupled(rule, signal.shape, signal.shape, entries), *steps), output

    def forward(self, x: jax.Array, scope: Scope, outputs: int | None) -> jax.Array:
        units = scope.units(self.width_factor)
        heads = 1 if self.tied else math.ceil(units**0.5)
        return self.attend(x, scope, outputs, (heads, units, math.ceil(units / heads)))

    def attend(
        self, x: jax.Array, scope: Scope, outputs: int | None, sizes: tuple[int, int, int]
    ) -> jax.Array:
        """The finite form with this many heads, and channels for each one's keys and values."""
        heads, units, value_units = sizes
        _require_positions(x.shape[1:-1])
        if scope.base_width and not self.tied:
            raise ArchitectureError('muP needs scaling="1/d".')
        plain = x, scope.wide
        embedded = plain
        if self.positions:
            embedded = scope.masked(self.positions.forward(x, scope, None)), True

        def project(kind: str, source: tuple[jax.Array, bool], size: int) -> jax.Array:
            rows, wide = source[0].reshape(len(x), -1, source[0].shape[-1]), source[1]
            weights = scope.weights(kind, Scales(1.0), rows.shape[-1:], heads * size, wide=wide)
            return weights(rows).reshape(*rows.shape[:2], heads, size).swapaxes(1, 2)

        keys = project("Keys", embedded, units)
        queries = keys if self.tied else project("Queries", embedded, units)
        values = project("Values", embedded if self.embed_values else plain, value_units)
        logits = matmul(queries, keys.mT) / (units if self.tied else units**0.5)
        mask = None if scope.mask is None else scope.mask.reshape(len(x), 1, 1, -1)
        mixed = (
            matmul(self.weighting(logits, mask), values).swapaxes(1, 2).reshape(*x.shape[:-1], -1)
        )
        scope.wide = True
        return self._affine(mixed, scope, outputs, mixed.shape[-1:])

    def weighting(self, logits: jax.Array, mask: jax.Array | None) -> jax.Array:
        logits = logits * jnp.asarray(self.qk_std, logits.dtype)
        if mask is not None:
            ignored = jnp.finfo(logits.dtype).min if self.mechanism == "softmax" else 0
            logits = jnp.where(mask, logits, ignored)
        return MECHANISMS[self.mechanism](logits)  # type: ignore[operator]


class _Context(eqx.Module):
    """What the three rules share. Each gives the heads' kernels, before the output's weights."""

    layer: Attention
    shape: Shape = eqx.field(static=True)
    recipe: MaskRecipe | None = eqx.field(static=True)
    learning_rate: float = eqx.field(static=True)

    def mask(self, extras: Extras) -> jax.Array:
        return mask_of_one(self.recipe, extras, math.prod(self.shape))

    def projected(
        self, kernels: Arrays, rows: jax.Array, columns: jax.Array
    ) -> tuple[Arrays, Arrays]:
        """The kernels of the keys and of the values. The masks may span several inputs."""
        keys = kernels
        if positions := self.layer.positions:
            own = positions.correlations(self.shape).astype(kernels[0].dtype)
            correlations = jnp.tile(own, (len(rows) // len(own),) * 2) * rows[:, None] * columns
            keys = positions.added(kernels, correlations, self.learning_rate)
        values = keys if self.layer.embed_values else kernels
        return self._behind_weights(keys), self._behind_weights(values)

    def _behind_weights(self, kernels: Arrays) -> Arrays:
        return (kernels[0], *(ntk + self.learning_rate * kernels[0] for ntk in kernels[1:]))


class _FixedWeights(eqx.Module):
    context: _Context

    def statistics(self, kernels: Arrays, extras: Extras) -> Arrays:
        mask = self.context.mask(extras)
        keys, _ = self.context.projected(kernels, mask, mask)
        return self.context.layer.weighting(keys[0], mask), mask

    def pair(self, kernels: Arrays, first: Arrays, second: Arrays) -> Arrays:
        _, values = self.context.projected(kernels, first[1], second[1])
        return tuple(matmul(matmul(first[0], kernel), second[0].T) for kernel in values)


class _LinearHeads(eqx.Module):
    """K'(a, b) = qk_std² K(a, b) Σ K(i, j) V(i, j), and the product rule gives Θ'."""

    context: _Context

    def statistics(self, kernels: Arrays, extras: Extras) -> jax.Array:
        return self.context.mask(extras)

    def pair(self, kernels: Arrays, first: jax.Array, second: jax.Array) -> Arrays:
        def heads(keys: jax.Array, values: jax.Array) -> jax.Array:
            return self.context.layer.qk_std**2 * keys * (keys * values).sum()

        return with_tangent(
            heads, list(zip(*self.context.projected(kernels, first, second), strict=True))
        )


class _SampledHeads(Sampled):
    """With L Lᵀ the keys' joint kernel, logits are L Z Lᵀ for standard normal Z."""

    context: _Context
    heads: int = eqx.field(static=True)

    def mask(self, extras: Extras, positions: int) -> jax.Array:
        return self.context.mask(extras)

    def features(self, joint: Arrays, masks: jax.Array, key: jax.Array) -> Arrays:
        size = masks.size
        keys, values = (
            [root(kernel).reshape(*masks.shape, size) for kernel in kernels]
            for kernels in self.context.projected(joint, masks.ravel(), masks.ravel())
        )
        noise = jax.random.normal(key, (3, self.heads, size, size), joint[0].dtype)

        def logits(left: jax.Array, z: jax.Array, right: jax.Array) -> jax.Array:
            return jnp.einsum("nar,hrs,nis->nahi", left, z, right, precision=HIGHEST)

        def mixed(weights: jax.Array, value_root: jax.Array) -> jax.Array:
            """The values are integrated exactly: their root stands in for them."""
            result = jnp.einsum("nahi,nir->nahr", weights, value_root, precision=HIGHEST)
            return result.reshape(*masks.shape, -1) * self.heads**-0.5

        points = [(logits(keys[0], noise[0], keys[0]),)]
        points += [(logits(t, noise[1], keys[0]) + logits(keys[0], noise[2], t),) for t in keys[1:]]
        mask = masks[:, None, None]
        weights, *changes = with_tangent(lambda g: self.context.layer.weighting(g, mask), points)
        tangents = (
            jnp.concatenate([mixed(change, values[0]), mixed(weights, values[1])], -1)
            for change in changes
        )
        return (mixed(weights, values[0]), *tangents)


def _require_positions(shape: Shape) -> None:
    if not shape:
        raise ArchitectureError("it needs positions: inputs (examples, *spatial axes, channels).")
