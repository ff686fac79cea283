"""Takes a network and its inputs to the engine."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from nnkernels.checks import Inputs, any_not_finite, as_input_pair, error_if, example_shape
from nnkernels.layers.signal import ArchitectureError, Signal, blaming
from nnkernels.limit import tiles
from nnkernels.limit.covariances import Tile
from nnkernels.limit.jobs import OVERFLOW
from nnkernels.limit.layouts import Layout
from nnkernels.limit.network_job import NetworkJob
from nnkernels.limit.results import Kernels, LayerKernels
from nnkernels.limit.steps import Shape, Snapshot, Step, Steps
from nnkernels.precision import resolve_dtype

if TYPE_CHECKING:
    from nnkernels.layers.base import Layer


class Covariances(eqx.Module):
    """The state of the recursion: both kernels, and the NNGP of each input with itself."""

    nngp: jax.Array
    ntk: jax.Array
    own1: jax.Array
    own2: jax.Array
    signal: Signal = eqx.field(static=True)


def chain(
    layers: Sequence["Layer"], signal: Signal, snapshots: bool = False
) -> tuple[Steps, Signal]:
    """The rule of `layers` in a row. An error names the layer that it comes from."""
    steps: list[Step] = []
    for index, layer in enumerate(layers):
        with blaming(index, layer):
            more, signal = layer.rule(signal)
        steps += [*more, Snapshot(index)] if snapshots else more
    return tuple(steps), signal


def input_signal(x: Inputs) -> Signal:
    return Signal(example_shape(x)[:-1])


def network_job(
    net: "Layer",
    signal: Signal,
    wanted: tuple[str, ...],
    dtype: DTypeLike | None,
    snapshots: bool = False,
) -> tuple[NetworkJob, Signal]:
    """The job for a network's kernels, and the signal at its output."""
    leaves, structure = jax.tree.flatten(net)
    plain = all(type(leaf) is float for leaf in leaves)
    build = _build_job if plain else _build_job.__wrapped__  # arrays and tracers have no hash
    return build(structure, tuple(leaves), signal, wanted, resolve_dtype(dtype), snapshots)


@functools.lru_cache(maxsize=64)
def _build_job(
    structure: jax.tree_util.PyTreeDef,
    leaves: tuple[float, ...],
    signal: Signal,
    wanted: tuple[str, ...],
    dtype: np.dtype,
    snapshots: bool,
) -> tuple[NetworkJob, Signal]:
    leaves = error_if(leaves, any_not_finite(leaves), "A hyperparameter is NaN or infinite.")
    steps, output = chain(jax.tree.unflatten(structure, leaves).flattened(), signal, snapshots)
    return NetworkJob(steps, signal.shape, wanted, dtype), output


def require_flat(shape: Shape, purpose: str) -> None:
    if shape:
        raise ArchitectureError(
            f"{purpose} needs an output without spatial axes, but the network's has spatial "
            f"shape {shape}. Add Flatten() or GlobalAvgPool()."
        )


def kernels(
    net: "Layer", x1: Inputs, x2: Inputs | None, wanted: tuple[str, ...], dtype: DTypeLike | None
) -> tuple[jax.Array, ...]:
    x1, x2 = as_input_pair(x1, x2)
    return tiles.pairwise(network_job(net, input_signal(x1), wanted, dtype)[0], x1, x2)


def layer_kernels(
    net: "Layer", x1: Inputs, x2: Inputs | None, dtype: DTypeLike | None
) -> LayerKernels:
    x1, x2 = as_input_pair(x1, x2)
    names = tuple(type(layer).__name__ for layer in net.flattened())
    if not names:
        raise ArchitectureError("The network has no layers.")
    job, _ = network_job(net, input_signal(x1), Kernels._fields, dtype, snapshots=True)
    nngp, ntk = (jnp.moveaxis(history, -1, 0) for history in tiles.pairwise(job, x1, x2))
    return LayerKernels(nngp, ntk, names, tuple(layer.has_weights for layer in net.flattened()))


def covariances(
    net: "Layer", x1: Inputs, x2: Inputs | None, dtype: DTypeLike | None
) -> Covariances:
    x1, x2 = as_input_pair(x1, x2)
    job, output = network_job(net, input_signal(x1), Kernels._fields, dtype)
    nngp, ntk = tiles.pairwise(job, x1, x2)
    own1 = tiles.diagonal(job, x1)[0]
    return Covariances(nngp, ntk, own1, own1 if x2 is None else tiles.diagonal(job, x2)[0], output)


@jax.jit
def propagate(net: "Layer", start: Covariances) -> Covariances:
    """Untiled, since the caller already holds arrays of the size that the work needs."""
    job, output = network_job(net, start.signal, Kernels._fields, start.nngp.dtype)
    layout = Layout(start.signal.shape, all_pairs=True)
    owns = [Tile((own[:, None],) * 2, layout) for own in (start.own1, start.own2)]
    nngp, ntk = job.cross(Tile((start.nngp, start.ntk), layout), *map(job.statistics, owns))
    end = Covariances(nngp, ntk, job.paired(owns[0])[0], job.paired(owns[1])[0], output)
    return error_if(end, any_not_finite(end), OVERFLOW)
