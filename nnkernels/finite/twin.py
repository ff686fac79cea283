"""A network description as a Flax module."""

import functools
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnkernels.checks import Inputs
from nnkernels.inputs import Structured, unpack
from nnkernels.layers.base import Layer, Scope
from nnkernels.layers.combinators import Sequential
from nnkernels.layers.evaluation import find
from nnkernels.layers.scales import Scales
from nnkernels.precision import matmul


@dataclass
class Probe:
    """Watches a forward pass: what each set of weights multiplies, and the shape of its results.

    `nudges` are added to those results, so that a gradient in them gives their cotangents. `rows`
    number the examples, which gives each its own dropout mask however they are batched.
    """

    rows: jax.Array
    nudges: dict[str, jax.Array] | None = None
    zeros: dict[str, jax.Array] = field(default_factory=dict)
    inputs: dict[str, jax.Array] = field(default_factory=dict)
    readout: jax.Array | None = None  # the last inputs, scaled so that their products give the NNGP


class FiniteNetwork(nn.Module):
    """What `net.finite` returns. Its parameters come in Flax's usual tree:

    {"params": {"Conv_0": {"kernel": ..., "bias": ...}, "Dense_0": ...}}

    Dropout acts only if the call has a random stream named "dropout".
    """

    net: Layer
    width: int
    outputs: int | None
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Inputs, probe: Probe | None = None) -> jax.Array:
        values, extras = unpack(x if isinstance(x, Structured) else jnp.asarray(x))
        values = jnp.asarray(values, None if find(self.net, "reads_tokens") else self.dtype)
        values = values[:, None] if values.ndim == 1 else values
        scope = _FlaxScope(self.width, jnp.dtype(self.dtype), extras, extras.mask, probe=probe)
        if self.has_rng("dropout"):
            rows = jnp.arange(len(values)) if probe is None else probe.rows
            scope.keys = jax.vmap(jax.random.fold_in, (None, 0))(self.make_rng("dropout"), rows)
        return Sequential(self.net).forward(scope.masked(values), scope, self.outputs)


@dataclass
class _FlaxScope(Scope):
    probe: Probe | None = None
    counts: Counter[str] = field(default_factory=Counter)

    def weights(
        self,
        kind: str,
        scales: Scales,
        fan_in: tuple[int, ...],
        units: int,
        places: int | None = None,
    ) -> "_Weights":
        name = f"{kind}_{self.counts[kind]}"
        self.counts[kind] += 1
        size, widening = math.prod(fan_in), self.width if self.wide else 1
        stds = scales.w_std / math.sqrt(size), scales.b_std
        gains: Any = (widening**-0.5, 1.0) if scales.standard else stds
        starts: Any = (stds[0] * widening**0.5, stds[1]) if scales.standard else (1.0, 1.0)
        # Scaling a parameter's effect by s, and its value by 1 / s, scales its learning rate by s².
        speed = math.sqrt(self.learning_rate) or 1
        leading = (places,) if places else ()
        shapes = {"kernel": (*leading, *fan_in, units), "bias": (*leading, units)}
        wanted = list(zip(shapes.items(), starts, strict=True))[: 1 if scales.b_std is None else 2]
        values = _Parameters(name=name)(
            [(*named, start / speed) for named, start in wanted], self.dtype
        )
        if self.learning_rate == 0:
            values = jax.lax.stop_gradient(values)
        values[0] = values[0].reshape(*leading, size, units)
        gains = [jnp.asarray(gain * speed, self.dtype) for gain in gains[: len(values)]]
        return _Weights(
            name, values, gains, stds[: len(values)], self.probe, self.learning_rate > 0
        )


class _Parameters(nn.Module):
    @nn.compact
    def __call__(
        self, specs: list[tuple[str, tuple[int, ...], Any]], dtype: Any
    ) -> list[jax.Array]:
        def normal(key: jax.Array, shape: tuple[int, ...], std: Any) -> jax.Array:
            return jnp.asarray(std, dtype) * jax.random.normal(key, shape, dtype)

        return [
            self.param(name, functools.partial(normal, shape=shape, std=std))
            for name, shape, std in specs
        ]


@dataclass
class _Weights:
    """A kernel and perhaps a bias, each with the gain that multiplies it."""

    name: str
    values: list[jax.Array]
    gains: list[jax.Array]
    stds: tuple[Any, ...]
    probe: Probe | None
    trained: bool

    def __call__(self, x: jax.Array) -> jax.Array:
        self.record(x)
        return self.nudged(self.product(x))

    def product(self, x: jax.Array) -> jax.Array:
        kernel, scaled = self.values[0], x * self.gains[0]
        if kernel.ndim == 3:  # x is (n, places, fan-in), and each place has its own weights
            result = matmul(scaled.swapaxes(0, 1), kernel).swapaxes(0, 1)
        else:
            result = matmul(scaled, kernel)
        return result if len(self.values) == 1 else result + self.gains[1] * self.values[1]

    def nudged(self, result: jax.Array) -> jax.Array:
        if self.probe is None or not self.trained:
            return result
        self.probe.zeros[self.name] = jnp.zeros_like(result)
        return result if self.probe.nudges is None else result + self.probe.nudges[self.name]

    def record(self, x: jax.Array) -> None:
        if self.probe is None:
            return
        inputs = _with_constant(x, self.gains)
        places = len(self.values[0]) if self.values[0].ndim == 3 else 1
        self.probe.inputs[self.name] = inputs.reshape(len(x), places, -1, inputs.shape[-1])
        self.probe.readout = _with_constant(x, self.stds)


def _with_constant(x: jax.Array, scales: Any) -> jax.Array:
    """`x` times the first scale, and the second, if there is one, as the input of a bias."""
    constant = [jnp.full_like(x[..., :1], scale) for scale in scales[1:]]
    return jnp.concatenate([x * jnp.asarray(scales[0], x.dtype), *constant], -1)
