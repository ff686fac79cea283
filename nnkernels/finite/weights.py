"""One set of a finite network's weights at work, and the probe that watches them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from nnkernels.finite.parameterisations import Scaling
from nnkernels.precision import matmul

# (inputs, kernel, the deviation that the kernel was drawn with) -> their product
Multiply = Callable[[jax.Array, jax.Array, Any], jax.Array]


@dataclass
class Probe:
    """Watches a forward pass: what each set of weights multiplies, and the shape of its results.

    `nudges` are added to those results, so that a gradient in them gives their cotangents. `rows`
    number the examples, which gives each its own dropout mask however they are batched. `multiply`
    replaces the product with each matrix that is used only once.
    """

    rows: jax.Array | None = None
    nudges: dict[str, jax.Array] | None = None
    multiply: Multiply | None = None
    zeros: dict[str, jax.Array] = field(default_factory=dict)
    inputs: dict[str, jax.Array] = field(default_factory=dict)
    scalings: dict[str, dict[str, Scaling]] = field(default_factory=dict)
    readout: jax.Array | None = None  # the last inputs, scaled so that their products give the NNGP


@dataclass
class ScaledWeights:
    """A kernel and perhaps a bias."""

    name: str
    values: dict[str, jax.Array]
    scalings: dict[str, Scaling]
    probe: Probe | None
    trained: bool

    def __call__(self, x: jax.Array) -> jax.Array:
        self.record(x)
        return self.nudged(self.product(x, self.probe.multiply if self.probe else None))

    def product(self, x: jax.Array, multiply: Multiply | None = None) -> jax.Array:
        kernel = self.values["kernel"]
        gains = {part: jnp.asarray(own.gain, kernel.dtype) for part, own in self.scalings.items()}
        x = x * gains["kernel"]
        if kernel.ndim == 3:  # x is (n, places, fan-in), and each place has its own weights
            result = matmul(x.swapaxes(0, 1), kernel).swapaxes(0, 1)
        elif multiply:
            result = multiply(x, kernel, self.scalings["kernel"].start)
        else:
            result = matmul(x, kernel)
        return result + gains["bias"] * self.values["bias"] if "bias" in gains else result

    def nudged(self, result: jax.Array) -> jax.Array:
        if self.probe is None or not self.trained:
            return result
        self.probe.zeros[self.name] = jnp.zeros_like(result)
        return result if self.probe.nudges is None else result + self.probe.nudges[self.name]

    def record(self, x: jax.Array) -> None:
        if self.probe is None:
            return
        kernel, own = self.values["kernel"], self.scalings.values()
        inputs = _with_constant(x, [scaling.gain for scaling in own])
        places = len(kernel) if kernel.ndim == 3 else 1
        self.probe.inputs[self.name] = inputs.reshape(len(x), places, -1, inputs.shape[-1])
        self.probe.readout = _with_constant(x, [scaling.start * scaling.gain for scaling in own])


def _with_constant(x: jax.Array, scales: list[Any]) -> jax.Array:
    """`x` times the first scale, and the second, if there is one, as the input of a bias."""
    constant = [jnp.full_like(x[..., :1], scale) for scale in scales[1:]]
    return jnp.concatenate([x * jnp.asarray(scales[0], x.dtype), *constant], -1)
