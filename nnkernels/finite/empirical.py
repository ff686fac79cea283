"""The NNGP and the NTK of one finite network, without a Jacobian."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp

from nnkernels.finite.twin import FiniteAffine, FiniteNetwork, scaled_inputs
from nnkernels.layers.affine import Dense
from nnkernels.layers.base import Layer
from nnkernels.layers.evaluation import require_flat
from nnkernels.limit.jobs import Job
from nnkernels.memory import require_memory, size_in_bytes
from nnkernels.precision import HIGHEST, matmul


class Factors(NamedTuple):
    """A layer's gradient for each example is Σ_p inputs[p] ⊗ cotangents[p], over positions p."""

    inputs: jax.Array  # (n, positions, fan-in)
    cotangents: jax.Array  # (n, positions, units)

    def gram(self, other: "Factors") -> jax.Array:
        inputs, cotangents = (
            jnp.einsum("apc,bqc->abpq", mine, theirs, precision=HIGHEST)
            for mine, theirs in zip(self, other, strict=True)
        )
        return (inputs * cotangents).sum((2, 3))

    def cheapest(self) -> "Factors":
        """These factors, or the gradient itself if products of that cost less."""
        (n, positions, fan_in), units = self.inputs.shape, self.cotangents.shape[2]
        if positions**2 * (fan_in + units) < fan_in * units:
            return self
        gradient = matmul(self.inputs.mT, self.cotangents).reshape(n, 1, -1)
        return Factors(gradient, jnp.ones((n, 1, 1), gradient.dtype))


class Features(NamedTuple):
    """Vectors whose products give the NNGP, and each layer's share of the NTK."""

    outputs: jax.Array
    layers: list[Factors]


class DrawJob(Job):
    """Both kernels of one network with random parameters.

    If the network ends in Dense, the NNGP is averaged over that layer's parameters exactly, and the
    NTK is that of one output. Otherwise both are means over the output's channels; the NTK's is
    estimated without bias by one `direction` of random signs.
    """

    net: Layer
    params: Any
    direction: jax.Array
    width: int = eqx.field(static=True)
    positions: int = eqx.field(static=True, default=1)
    features: int = eqx.field(static=True, default=1)

    @classmethod
    def draw(cls, net: Layer, width: int, key: jax.Array, x: jax.Array, dtype: Any) -> "DrawJob":
        model = _model(net, width, dtype)
        params_key, signs_key = jax.random.split(key)
        output, params = model.init_with_output(params_key, x[:1])
        require_flat(output.shape[1:-1], "A Monte Carlo estimate")
        require_memory(
            4 * size_in_bytes(params), f"A network of width {width:,}", "Use a smaller width."
        )
        signs = jax.random.rademacher(signs_key, output.shape[1:], dtype)
        direction = signs / math.sqrt(len(signs))
        one = jax.eval_shape(DrawJob.prepare, cls(net, params, direction, width), x[:1])
        positions = max((layer.inputs.shape[1] for layer in one.layers), default=1)
        entries = sum(leaf.size for leaf in jax.tree.leaves(one))
        return cls(net, params, direction, width, positions, entries)

    @property
    def working_entries(self) -> int:
        return self.positions**2

    @property
    def prepared_entries(self) -> int:
        return self.features

    def prepare(self, x: jax.Array) -> Features:
        shapes = jax.eval_shape(lambda: self._probe(x, None)[2])
        nudges = [jnp.zeros(shape.shape, shape.dtype) for shape in shapes]

        def along_direction(nudges: list[jax.Array]) -> tuple[jax.Array, Any]:
            output, inputs, _ = self._probe(x, nudges)
            return (output * self.direction).sum(), (output, inputs)

        # Examples do not interact, so one backward pass gives the cotangents of each.
        cotangents, (output, inputs) = jax.grad(along_direction, has_aux=True)(nudges)
        layers = [
            Factors(*(a.reshape(len(x), -1, a.shape[-1]) for a in pair)).cheapest()
            for pair in zip(inputs, cotangents, strict=True)
        ]
        if _ends_in_dense(self.net):
            return Features(inputs[-1], layers)
        return Features(output / math.sqrt(output.shape[1]), layers)

    def pair(self, first: Features, second: Features) -> tuple[jax.Array, jax.Array]:
        nngp = matmul(first.outputs, second.outputs.T)
        return nngp, sum(map(Factors.gram, first.layers, second.layers), jnp.zeros_like(nngp))

    def diagonal(self, x: jax.Array) -> tuple[jax.Array, ...]:
        singles = jax.tree.map(lambda leaf: leaf[:, None], self.prepare(x))
        return tuple(kernel[:, 0, 0] for kernel in jax.vmap(self.pair)(singles, singles))

    def _probe(self, x: jax.Array, nudges: list[jax.Array] | None) -> tuple[jax.Array, list, list]:
        """The output, and each affine layer's inputs and results. `nudges` add to the results."""
        inputs: list[jax.Array] = []
        results: list[jax.Array] = []

        def record(call: Any, args: tuple, kwargs: dict, context: Any) -> jax.Array:
            result = call(*args, **kwargs)
            if not isinstance(context.module, FiniteAffine) or context.method_name != "__call__":
                return result
            layer = context.module.layer
            scaled = scaled_inputs(layer, *args)
            if layer.b_std is not None:  # a bias is the weight of a constant input
                scaled = jnp.concatenate([scaled, jnp.full_like(scaled[..., :1], layer.b_std)], -1)
            inputs.append(scaled)
            results.append(result)
            return result if nudges is None else result + nudges[len(results) - 1]

        with nn.intercept_methods(record):
            output: Any = _model(self.net, self.width, self.direction.dtype).apply(self.params, x)
        return output, inputs, results


def _ends_in_dense(net: Layer) -> bool:
    return any(isinstance(layer, Dense) for layer in net.flattened()[-1:])


def _model(net: Layer, width: int, dtype: Any) -> FiniteNetwork:
    return net.finite(width, 1 if _ends_in_dense(net) else None, dtype=dtype)
