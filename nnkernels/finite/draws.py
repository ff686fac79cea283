"""The NNGP and the NTK of one network with random parameters, without a Jacobian."""

import dataclasses
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from nnkernels.checks import Inputs, count_rows, join_rows, take_rows
from nnkernels.finite.factors import Factors
from nnkernels.finite.sampler import Sampler
from nnkernels.finite.twin import FiniteNetwork
from nnkernels.finite.weights import Probe
from nnkernels.layers.affine import Dense
from nnkernels.layers.base import Layer
from nnkernels.layers.evaluation import find, require_flat
from nnkernels.limit import tiles
from nnkernels.limit.jobs import Job
from nnkernels.memory import require_memory, size_in_bytes
from nnkernels.precision import matmul

Numbered = tuple[Inputs, jax.Array]  # examples, and a number for each that seeds its dropout
METHODS = ("auto", "networks", "sampler")


class Draws(eqx.Module):
    """A numbered series of independent networks. Its methods are to be called under `jit`."""

    net: Layer
    key: jax.Array
    width: int = eqx.field(static=True)
    dtype: Any = eqx.field(static=True)
    method: str = eqx.field(static=True)
    wanted: tuple[str, ...] = eqx.field(static=True)

    def pairwise(self, index: jax.Array, x1: Inputs, x2: Inputs | None) -> tuple[jax.Array, ...]:
        first = _numbered(x1)
        second = None if x2 is None else _numbered(x2, count_rows(x1))
        job, batchwise = self._job(index, first), bool(find(self.net, "batchwise"))
        both = first if x2 is None else join_rows(first, second)
        if self.method != "networks" and not batchwise:
            always = self.method == "sampler"
            if always or job.sampler_pays_off(both):
                features, n1 = job.prepare(both, Sampler(job.key, always)), count_rows(x1)
                columns = slice(None if x2 is None else n1, None)
                halves = take_rows(features, slice(n1)), take_rows(features, columns)
                return job.pair(*halves)
        job.require_room()
        if batchwise:
            features = job.prepare(first)
            return job.pair(features, features)
        return tiles.pairwise(job, first, second)

    def diagonal(self, index: jax.Array, x: Inputs) -> tuple[jax.Array, ...]:
        job = self._job(index, _numbered(x))
        job.require_room()
        return tiles.diagonal(job, _numbered(x))

    def _job(self, index: jax.Array, x: Numbered) -> DrawJob:
        key = jax.random.fold_in(self.key, index)
        return DrawJob.draw(self.net, self.width, key, x, self.dtype, self.wanted)


class Features(NamedTuple):
    """Vectors whose products give the NNGP, and each layer's share of the NTK."""

    outputs: jax.Array
    layers: list[Factors]


class DrawJob(Job):
    """The kernels named in `wanted`, of one network.

    If the network ends in Dense, the NNGP is averaged over that layer's parameters exactly, and the
    NTK is that of one output. Otherwise both are means over the output's channels; the NTK's is
    estimated without bias by one `direction` of random signs.
    """

    distinct_diagonal = False
    net: Layer
    params: Any
    direction: jax.Array
    key: jax.Array  # for dropout and the sampler
    width: int = eqx.field(static=True)
    wanted: tuple[str, ...] = eqx.field(static=True)
    products: int = eqx.field(static=True, default=1)
    features: int = eqx.field(static=True, default=1)

    @classmethod
    def draw(
        cls, net: Layer, width: int, key: jax.Array, x: Numbered, dtype: Any, wanted: tuple
    ) -> DrawJob:
        params_key, signs_key, key = jax.random.split(key, 3)
        first = x if find(net, "batchwise") else take_rows(x, slice(1))
        output, params = _model(net, width, dtype).init_with_output(params_key, first[0])
        require_flat(output.shape[1:-1], "A Monte Carlo estimate")
        signs = jax.random.rademacher(signs_key, output.shape[1:], dtype)
        job = cls(net, params, signs / math.sqrt(len(signs)), key, width, wanted)
        one = jax.eval_shape(DrawJob.prepare, job, first)
        products = max((factors.entries_per_pair for factors in one.layers), default=1)
        features = sum(leaf.size for leaf in jax.tree.leaves(one))
        return dataclasses.replace(job, products=products, features=features)

    @property
    def working_entries(self) -> int:
        return self.products

    @property
    def prepared_entries(self) -> int:
        return self.features

    def require_room(self) -> None:
        what = f"A network of width {self.width:,}"
        require_memory(4 * size_in_bytes(self.params), what, "Use a smaller width.")

    def sampler_pays_off(self, x: Numbered) -> bool:
        sampler = Sampler(self.key, always=False)
        jax.eval_shape(lambda: self._probed(x, None, sampler)[0])
        return sampler.pays_off

    def prepare(self, x: Numbered, sampler: Sampler | None = None) -> Features:
        def along_direction(nudges: dict | None, anchor: jax.Array | None) -> tuple[jax.Array, Any]:
            anchored = sampler and Sampler(sampler.key, sampler.always, anchor)
            output, probe = self._probed(x, nudges, anchored)
            if _ends_in_dense(self.net):
                features = probe.readout
            else:
                features = output / math.sqrt(output.shape[1])
            return matmul(output, self.direction), (features, probe.inputs)

        if "ntk" not in self.wanted:
            return Features(along_direction(None, None)[1][0], [])
        shapes = jax.eval_shape(lambda: self._probed(x, None, None)[1].zeros)
        nudges = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)
        zero = jnp.zeros((), self.direction.dtype)
        scalars, pull_back, (features, inputs) = jax.vjp(
            along_direction, nudges, zero, has_aux=True
        )
        n = len(scalars)
        if find(self.net, "batchwise"):  # each output depends on all examples' positions
            cotangents, _ = jax.vmap(pull_back)(jnp.eye(n, dtype=scalars.dtype))
            inputs = jax.tree.map(lambda a: jnp.broadcast_to(a, (n, *a.shape)), inputs)
        else:  # examples do not interact, so one backward pass gives the cotangents of each
            cotangents, _ = pull_back(jnp.ones_like(scalars))
        return Features(features, [_factors(inputs[name], c) for name, c in cotangents.items()])

    def pair(self, first: Features, second: Features) -> tuple[jax.Array, ...]:
        nngp = matmul(first.outputs, second.outputs.T)
        shares = map(Factors.gram, first.layers, second.layers, strict=True)
        ntk = sum((share[..., 0, 0] for share in shares), jnp.zeros_like(nngp))
        return tuple({"nngp": nngp, "ntk": ntk}[name] for name in self.wanted)

    def _probed(self, x: Numbered, nudges: dict | None, sampler: Any) -> tuple[Any, Probe]:
        model = _model(self.net, self.width, self.direction.dtype)
        probe = Probe(x[1], nudges, sampler)
        return model.apply(self.params, x[0], probe, rngs={"dropout": self.key}), probe


def _numbered(x: Inputs, start: int = 0) -> Numbered:
    return x, start + jnp.arange(count_rows(x))


def _factors(inputs: jax.Array, cotangents: jax.Array) -> Factors:
    """Both are (n, ..., sets, positions, size). Any axis in between joins the positions."""
    shape = len(inputs), inputs.shape[-3], -1
    inputs, cotangents = (
        jnp.moveaxis(array, -3, 1).reshape(*shape, array.shape[-1])
        for array in (inputs, cotangents.reshape(*inputs.shape[:-1], -1))
    )
    return Factors.cheapest(inputs, cotangents[..., None, :])


def _ends_in_dense(net: Layer) -> bool:
    return any(isinstance(layer, Dense) for layer in net.flattened()[-1:])


def _model(net: Layer, width: int, dtype: Any) -> FiniteNetwork:
    return net.finite(width, 1 if _ends_in_dense(net) else None, dtype=dtype)
