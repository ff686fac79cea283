"""Takes a network and its inputs to the engine."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from nnkernels.checks import (
    Inputs,
    as_input_pair,
    as_inputs,
    as_tokens,
    count_rows,
    require_finite,
)
from nnkernels.inputs import unpack
from nnkernels.layers.masks import MaskRecipe, remask
from nnkernels.layers.signal import ArchitectureError, Signal, blaming
from nnkernels.limit import tiles
from nnkernels.limit.jobs import OVERFLOW
from nnkernels.limit.network_job import NetworkJob
from nnkernels.limit.results import Kernels, LayerKernels, MonteCarloKernels
from nnkernels.limit.sampling import AveragedJob
from nnkernels.limit.steps import Shape, Snapshot, Step, Steps
from nnkernels.memory import require_memory
from nnkernels.precision import resolve_dtype
lazy from nnkernels.layers.base import Layer


def find(net: Layer | Steps, trait: str) -> list[Any]:
    """The layers or rules, at any depth, whose class has this trait."""

    def has_trait(node: Any) -> bool:
        return getattr(node, trait, False)

    return list(filter(has_trait, jax.tree.leaves(net, is_leaf=has_trait)))


def paired_up(layers: Sequence[Layer]) -> list[tuple[int, Layer]]:
    """Numbered layers, with neighbours that have a rule only together made into one."""
    result: list[tuple[int, Layer]] = []
    for index, layer in enumerate(layers):
        if result and (both := result[-1][1].followed_by(layer) or layer.following(result[-1][1])):
            result[-1] = result[-1][0], both
        else:
            result.append((index, layer))
    return result


def chain(layers: Sequence[Layer], signal: Signal, snapshots: bool = False) -> tuple[Steps, Signal]:
    """The rule of `layers` in a row. An error names the layer that it comes from."""
    steps: list[Step] = []
    for count, (index, layer) in enumerate(paired_up(layers)):
        with blaming(index, layer.name):
            if signal.vocabulary and not find(layer, "reads_tokens"):
                raise ArchitectureError("its input is token ids. Put Embed before it.")
            more, signal = layer.rule(signal)
        steps += [*more, *remask(signal.mask), *[Snapshot(count)] * snapshots]
    return tuple(steps), signal


def input_signal(net: Layer, x: Inputs, other: Inputs | None = None) -> Signal:
    """The signal of `x`. Any token ids in it, and in `other`, are checked."""
    values, extras = unpack(x)
    vocabulary = min((embed.vocabulary for embed in find(net, "reads_tokens")), default=0)
    if vocabulary:  # traced ids are checked by the job, which uses the result
        for tokens in (x,) if other is None else (x, other):
            as_tokens(unpack(tokens)[0], vocabulary)
    shape = values.shape[1:] if vocabulary else values.shape[1:-1]
    if extras.mask is not None and extras.mask.shape[1:] != shape:
        raise ValueError(
            f"The mask has shape {extras.mask.shape}, but the inputs' spatial shape is {shape}. "
            "Inputs end in an axis of channels, unless they are token ids for Embed."
        )
    return Signal(
        shape,
        values.shape[-1],
        mask=None if extras.mask is None else MaskRecipe(),
        nodes=None if extras.adjacency is None and extras.edges is None else values.shape[1],
        vocabulary=vocabulary,
    )


def network_job(
    net: Layer,
    signal: Signal,
    wanted: tuple[str, ...],
    dtype: DTypeLike | None,
    *,
    snapshots: bool = False,
    with_errors: bool = False,
    equal_positions: bool = False,
) -> tuple[NetworkJob | AveragedJob, Signal]:
    """The job for a network's kernels, and the signal at its output."""
    leaves, structure = jax.tree.flatten(net)
    plain = all(type(leaf) is float for leaf in leaves)
    build = _build_job if plain else _build_job.__wrapped__  # arrays and tracers have no hash
    options = wanted, resolve_dtype(dtype), snapshots, with_errors, equal_positions
    return build(structure, tuple(leaves), signal, *options)


@functools.lru_cache(maxsize=64)
def _build_job(
    structure: jax.tree_util.PyTreeDef,
    leaves: tuple[float, ...],
    signal: Signal,
    wanted: tuple[str, ...],
    dtype: np.dtype,
    snapshots: bool,
    with_errors: bool,
    equal_positions: bool,
) -> tuple[NetworkJob | AveragedJob, Signal]:
    leaves = require_finite(leaves, "A hyperparameter is NaN or infinite.", ValueError)
    net = jax.tree.unflatten(structure, leaves)
    if find(net, "batchwise") and signal.examples is None:
        raise ArchitectureError(
            "With BatchNorm or AcrossExamples an entry depends on the whole batch, so the limit is "
            "no kernel of two inputs, and no GP can use it. net.batch_kernels(x) gives it for one "
            "batch."
        )
    steps, output = chain(net.flattened(), signal, snapshots)
    steps = *remask(signal.mask), *steps
    job = NetworkJob(steps, signal.shape, wanted, dtype, signal.vocabulary, equal_positions)
    return AveragedJob(job, with_errors) if find(steps, "is_sampled") else job, output


def require_flat(shape: Shape, purpose: str) -> None:
    if shape:
        raise ArchitectureError(
            f"{purpose} needs an output without spatial axes, but the network's has spatial "
            f"shape {shape}. Add Flatten() or GlobalAvgPool()."
        )


def kernels(net: Layer, x1: Inputs, x2: Inputs | None, dtype: DTypeLike | None) -> Any:
    x1, x2 = as_input_pair(x1, x2)
    job, _ = network_job(net, input_signal(net, x1, x2), Kernels._fields, dtype, with_errors=True)
    return _named(tiles.pairwise(job, x1, x2))


def batch_kernels(net: Layer, x: Inputs, dtype: DTypeLike | None) -> Any:
    x = as_inputs(x, "x")
    signal = replace(input_signal(net, x), examples=count_rows(x))
    job, _ = network_job(net, signal, Kernels._fields, dtype, with_errors=True)
    require_memory(
        tiles.BYTES_PER_ENTRY * 4 * count_rows(x) ** 2 * math.prod(signal.shape) ** 2,
        f"A batch of {count_rows(x):,} such inputs",
        "Use a smaller batch, or smaller inputs.",
    )
    results = _batch(job, x)
    return _named(require_finite(results, OVERFLOW))


@jax.jit
def _batch(job: NetworkJob | AveragedJob, x: Inputs) -> tuple[jax.Array, ...]:
    return job.batch(x)


def _named(results: Sequence[jax.Array]) -> Kernels | MonteCarloKernels:
    return Kernels(*results) if len(results) == 2 else MonteCarloKernels(*results)


def layer_kernels(
    net: Layer, x1: Inputs, x2: Inputs | None, dtype: DTypeLike | None
) -> LayerKernels:
    x1, x2 = as_input_pair(x1, x2)
    layers = [layer for _, layer in paired_up(net.flattened())]
    if not layers:
        raise ArchitectureError("The network has no layers.")
    job, _ = network_job(net, input_signal(net, x1, x2), Kernels._fields, dtype, snapshots=True)
    nngp, ntk = (jnp.moveaxis(history, -1, 0) for history in tiles.pairwise(job, x1, x2))
    names = tuple(layer.name for layer in layers)
    return LayerKernels(nngp, ntk, names, tuple(layer.has_weights for layer in layers))
