"""The NNGP and the NTK of one finite network, without a Jacobian."""

import dataclasses
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from nnkernels.checks import Inputs, take_rows
from nnkernels.finite.twin import FiniteNetwork, Probe
from nnkernels.layers.affine import Dense
from nnkernels.layers.base import Layer
from nnkernels.layers.evaluation import find, require_flat
from nnkernels.limit.jobs import Job
from nnkernels.memory import require_memory, size_in_bytes
from nnkernels.precision import HIGHEST, matmul

Numbered = tuple[Inputs, jax.Array]  # examples, and a number for each that seeds its dropout


class Factors(NamedTuple):
    """An example's gradient in one set of weights is Σ_p inputs[p] ⊗ cotangents[p].

    p runs over the positions that share the weights. Most layers have one set.
    """

    inputs: jax.Array  # (n, sets, positions, fan-in)
    cotangents: jax.Array  # (n, sets, positions, units)

    def gram(self, other: "Factors") -> jax.Array:
        inputs, cotangents = (
            jnp.einsum("aspc,bsqc->abspq", mine, theirs, precision=HIGHEST)
            for mine, theirs in zip(self, other, strict=True)
        )
        return (inputs * cotangents).sum((2, 3, 4))

    def cheapest(self) -> "Factors":
        """These factors, or the gradient itself if products of that cost less."""
        (n, _, positions, fan_in), units = self.inputs.shape, self.cotangents.shape[-1]
        if positions == 1 or positions**2 * (fan_in + units) < fan_in * units:
            return self
        gradient = matmul(self.inputs.mT, self.cotangents).reshape(n, 1, 1, -1)
        return Factors(gradient, jnp.ones((n, 1, 1, 1), gradient.dtype))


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
    dropout_key: jax.Array
    width: int = eqx.field(static=True)
    products: int = eqx.field(static=True, default=1)
    features: int = eqx.field(static=True, default=1)

    @classmethod
    def draw(cls, net: Layer, width: int, key: jax.Array, x: Numbered, dtype: Any) -> "DrawJob":
        params_key, signs_key, dropout_key = jax.random.split(key, 3)
        first = x if find(net, "batchwise") else take_rows(x, slice(1))
        output, params = _model(net, width, dtype).init_with_output(params_key, first[0])
        require_flat(output.shape[1:-1], "A Monte Carlo estimate")
        require_memory(
            4 * size_in_bytes(params), f"A network of width {width:,}", "Use a smaller width."
        )
        signs = jax.random.rademacher(signs_key, output.shape[1:], dtype)
        job = cls(net, params, signs / math.sqrt(len(signs)), dropout_key, width)
        one = jax.eval_shape(DrawJob.prepare, job, first)
        products = [f.inputs.shape[1] * f.inputs.shape[2] ** 2 for f in one.layers]
        features = sum(leaf.size for leaf in jax.tree.leaves(one))
        return dataclasses.replace(job, products=max(products, default=1), features=features)

    @property
    def working_entries(self) -> int:
        return self.products

    @property
    def prepared_entries(self) -> int:
        return self.features

    def prepare(self, x: Numbered) -> Features:
        shapes = jax.eval_shape(lambda: self._probed(x, None)[1].zeros)
        nudges = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)

        def along_direction(nudges: dict) -> tuple[jax.Array, Any]:
            output, probe = self._probed(x, nudges)
            if _ends_in_dense(self.net):
                features = probe.readout
            else:
                features = output / math.sqrt(output.shape[1])
            return matmul(output, self.direction), (features, probe.inputs)

        scalars, pull_back, (features, inputs) = jax.vjp(along_direction, nudges, has_aux=True)
        n = len(scalars)
        if find(self.net, "batchwise"):  # each output depends on all examples' positions
            (cotangents,) = jax.vmap(pull_back)(jnp.eye(n, dtype=scalars.dtype))
            inputs = jax.tree.map(lambda a: jnp.broadcast_to(a, (n, *a.shape)), inputs)
        else:  # examples do not interact, so one backward pass gives the cotangents of each
            (cotangents,) = pull_back(jnp.ones_like(scalars))
        return Features(features, [_factors(inputs[name], c) for name, c in cotangents.items()])

    def pair(self, first: Features, second: Features) -> tuple[jax.Array, jax.Array]:
        nngp = matmul(first.outputs, second.outputs.T)
        return nngp, sum(map(Factors.gram, first.layers, second.layers), jnp.zeros_like(nngp))

    def diagonal(self, x: Numbered) -> tuple[jax.Array, ...]:
        singles = jax.tree.map(lambda leaf: leaf[:, None], self.prepare(x))
        return tuple(kernel[:, 0, 0] for kernel in jax.vmap(self.pair)(singles, singles))

    def _probed(self, x: Numbered, nudges: dict | None) -> tuple[Any, Probe]:
        model, probe = _model(self.net, self.width, self.direction.dtype), Probe(x[1], nudges)
        return model.apply(self.params, x[0], probe, rngs={"dropout": self.dropout_key}), probe


def _factors(inputs: jax.Array, cotangents: jax.Array) -> Factors:
    """Both are (n, ..., sets, positions, size). Any axis in between joins the positions."""
    both = inputs, cotangents.reshape(*inputs.shape[:-1], -1)
    shape = len(inputs), inputs.shape[-3], -1
    return Factors(*(jnp.moveaxis(a, -3, 1).reshape(*shape, a.shape[-1]) for a in both)).cheapest()


def _ends_in_dense(net: Layer) -> bool:
    return any(isinstance(layer, Dense) for layer in net.flattened()[-1:])


def _model(net: Layer, width: int, dtype: Any) -> FiniteNetwork:
    return net.finite(width, 1 if _ends_in_dense(net) else None, dtype=dtype)
