"""Layers applied along the example axis."""

from dataclasses import replace
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp

from nnkernels.inputs import Extras
from nnkernels.layers.base import Layer, Scope
from nnkernels.layers.combinators import Sequential, as_layers
from nnkernels.layers.signal import ArchitectureError, Signal
from nnkernels.limit.covariances import Tile
from nnkernels.limit.layouts import Layout, as_grid, as_matrices
from nnkernels.limit.network_job import NetworkJob
from nnkernels.limit.results import Kernels
from nnkernels.limit.sampling import Arrays, as_joint
from nnkernels.limit.steps import Coupled, Shape, Steps


class AcrossExamples(Layer):
    """`layers`, on the whole batch as one input whose first spatial axis holds the examples.

    So `AcrossExamples(LayerNorm((1, -1)))` normalises over examples and channels together. Like
    BatchNorm's, the limit belongs to one batch, and `net.batch_kernels(x)` gives it.
    """

    batchwise: ClassVar[bool] = True
    inner: Sequential

    def __init__(self, *layers: Layer):
        self.inner = Sequential(*as_layers(layers, "AcrossExamples"))

    @property
    def has_weights(self) -> bool:
        return self.inner.has_weights

    def rule(self, signal: Signal) -> tuple[Steps, Signal]:
        _require_plain(signal.mask is not None or signal.nodes is not None)
        if signal.examples is None:
            raise ArchitectureError("it cannot stand inside another AcrossExamples.")
        shape = (signal.examples, *signal.shape)
        steps, end = self.inner.rule(replace(signal.mixed(shape), examples=None))
        _require_examples(end.shape)
        step = Coupled(_AsOneInput(steps, shape), signal.shape, end.shape[1:], batchwise=True)
        return (step,), replace(end, shape=end.shape[1:], examples=end.shape[0])

    def forward(self, x: jax.Array, scope: Scope, outputs: int | None) -> jax.Array:
        _require_plain(bool(jax.tree.leaves((scope.mask, scope.extras[1:]))))
        scope.keys = None if scope.keys is None else scope.keys[:1]
        x = self.inner.forward(x[None], scope, outputs)
        _require_examples(x.shape[1:-1])
        if scope.keys is not None:
            scope.keys = jax.random.split(scope.keys[0], x.shape[1])
        return x[0]


class _AsOneInput(eqx.Module):
    steps: Steps
    shape: Shape = eqx.field(static=True)

    def batch(self, kernels: Arrays, extras: Extras) -> Arrays:
        wanted = Kernels._fields[: len(kernels)]
        job = NetworkJob(self.steps, self.shape, wanted, kernels[0].dtype)
        grids = tuple(as_grid(as_joint(kernel)[None, None], self.shape) for kernel in kernels)
        results = job.paired(Tile(grids, Layout(self.shape, all_pairs=True)), Extras())
        return tuple(as_matrices(jnp.squeeze(result, 0)) for result in results)


def _require_plain(structured: bool) -> None:
    if structured:
        raise ArchitectureError("it takes neither masks nor graphs.")


def _require_examples(shape: Shape) -> None:
    if not shape:
        raise ArchitectureError("its layers must leave a spatial axis to hold the examples.")
