"""Message passing along the edges of `Graphs` inputs."""

import equinox as eqx
import jax
import jax.numpy as jnp

from nnkernels.checks import as_choice
from nnkernels.inputs import Extras
from nnkernels.layers.positions import LinearMap
from nnkernels.layers.signal import ArchitectureError, Signal
from nnkernels.limit.steps import Steps
from nnkernels.precision import matmul


class Aggregate(LinearMap):
    """Each node becomes the weighted sum of the nodes that point to it: K' = A₁ᵀ K A₂.

    `self_loops` adds the node itself. With D the nodes' incoming weights, `normalise` is None for
    the sum, "mean" for D⁻¹ Aᵀ, or "symmetric" for D^-½ Aᵀ D^-½.
    Du et al. 2019, arXiv:1905.13192; Kipf and Welling 2017, arXiv:1609.02907.
    """

    self_loops: bool = eqx.field(static=True)
    normalise: str | None = eqx.field(static=True)

    def __init__(self, *, self_loops: bool = False, normalise: str | None = None):
        self.self_loops = self_loops
        self.normalise = as_choice(normalise, "normalise", (None, "mean", "symmetric"))

    def rule(self, signal: Signal) -> tuple[Steps, Signal]:
        _require_graph(signal.nodes, signal.shape)
        return self._step(signal, signal.shape), signal.mixed(signal.shape)

    def map(self, x: jax.Array, extras: Extras) -> jax.Array:
        has_edges = extras.adjacency is not None or extras.edges is not None
        _require_graph(len(x) if has_edges else None, x.shape[:-1])
        nodes = x.reshape(len(x), -1)
        if self.normalise is None:
            return self._sum(nodes, extras).reshape(x.shape)
        real = jnp.ones(len(x)) if extras.mask is None else extras.mask.reshape(len(x), -1).any(1)
        degrees = self._sum(real[:, None].astype(x.dtype), extras)
        degrees = jnp.where(degrees == 0, 1, degrees)
        if self.normalise == "mean":
            return (self._sum(nodes, extras) / degrees).reshape(x.shape)
        scales = jax.lax.rsqrt(degrees)
        return (self._sum(nodes * scales, extras) * scales).reshape(x.shape)

    def _sum(self, nodes: jax.Array, extras: Extras) -> jax.Array:
        if extras.edges is None:
            total = matmul(extras.adjacency.T.astype(nodes.dtype), nodes)
        else:
            weights = jnp.where((extras.edges >= 0).all(1), extras.weights, 0).astype(nodes.dtype)
            tails, heads = jnp.maximum(extras.edges, 0).T
            total = jax.ops.segment_sum(nodes[tails] * weights[:, None], heads, len(nodes))
        return total + nodes if self.self_loops else total


def _require_graph(nodes: int | None, shape: tuple[int, ...]) -> None:
    if nodes is None:
        raise ArchitectureError("it needs edges. Pass the inputs as nk.Graphs(nodes, adjacency).")
    if shape[:1] != (nodes,):
        raise ArchitectureError(f"the graphs have {nodes} nodes, but its input has shape {shape}.")
