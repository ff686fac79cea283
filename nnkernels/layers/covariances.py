"""The recursion's state between two layers, from which another network can go on."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnkernels.checks import Inputs, as_input_pair, require_finite
from nnkernels.inputs import Extras
from nnkernels.layers.evaluation import find, input_signal, network_job
from nnkernels.layers.signal import ArchitectureError, Signal
from nnkernels.limit import executor, tiles
from nnkernels.limit.covariances import Tile
from nnkernels.limit.jobs import OVERFLOW
from nnkernels.limit.layouts import Layout
from nnkernels.limit.network_job import NetworkJob
from nnkernels.limit.results import Kernels
from nnkernels.limit.sampling import AveragedJob


class Covariances(eqx.Module):
    """Both kernels, and the NNGP of each input with itself. `same_inputs` means x2 was None."""

    nngp: jax.Array
    ntk: jax.Array
    own1: jax.Array
    own2: jax.Array
    extras: tuple[Extras, Extras]
    same_inputs: Any
    signal: Signal = eqx.field(static=True)

    @property
    def layout(self) -> Layout:
        shape = self.signal.shape
        return Layout(shape, all_pairs=self.own1.ndim == 1 + 2 * len(shape))


def covariances(
    net: Any, x1: Inputs, x2: Inputs | None, dtype: DTypeLike | None, equal_positions: bool = False
) -> Covariances:
    x1, x2 = as_input_pair(x1, x2)
    job, output = _exact_job(net, input_signal(net, x1, x2), dtype, equal_positions)
    nngp, ntk = tiles.pairwise(job, x1, x2)
    sets = [x for x in (x1, x2) if x is not None]
    own, extras = [tiles.diagonal(job, x)[0] for x in sets], [job.unpack(x)[1] for x in sets]
    return Covariances(nngp, ntk, own[0], own[-1], (extras[0], extras[-1]), x2 is None, output)


@jax.jit
def propagate(net: Any, start: Covariances) -> Covariances:
    """Untiled, since the caller already holds arrays of the size that the work needs."""
    job, output = _exact_job(net, start.signal, start.nngp.dtype, not start.layout.all_pairs)
    return _through(job, output, start, bool(find(net, "marks_own_input")))


@jax.jit
def merge(fork: Any, starts: Sequence[Covariances]) -> Covariances:
    """What a Sum, Product or Concat makes of branches that end so, and are independent."""
    step, output = fork.merge_rule(((),) * len(starts), tuple(start.signal for start in starts))
    equal_positions, ends = not all(start.layout.all_pairs for start in starts), []
    for steps, start in zip(step.branches, starts, strict=True):
        settings = start.signal.shape, Kernels._fields, start.nngp.dtype, 0, equal_positions
        ends.append(_through(NetworkJob(steps, *settings), output, start, False))

    def merged(*names: str) -> dict[str, Any]:
        parts = [Tile(tuple(getattr(end, name) for name in names), end.layout) for end in ends]
        return dict(zip(names, executor.merge(parts, step.product).kernels, strict=True))

    return dataclasses.replace(ends[0], **merged("nngp", "ntk"), **merged("own1"), **merged("own2"))


def _through(job: NetworkJob, output: Signal, start: Covariances, marks_own: bool) -> Covariances:
    owns = [Tile((own[:, None],) * 2, start.layout) for own in (start.own1, start.own2)]
    statistics = map(job.statistics, owns, start.extras, strict=True)
    kernels = job.cross(Tile((start.nngp, start.ntk), start.layout), *statistics)
    own1, own2 = (both[0] for both in map(job.paired, owns, start.extras, strict=True))
    if marks_own and len(own1) == len(own2):
        at = (jnp.arange(len(own1)),) * 2
        diagonal = Tile((start.nngp[at][:, None], start.ntk[at][:, None]), start.layout)
        kernels = tuple(
            kernel.at[at].set(jnp.where(start.same_inputs, own, kernel[at]))
            for kernel, own in zip(kernels, job.paired(diagonal, start.extras[0]), strict=True)
        )
    end = Covariances(kernels[0], kernels[1], own1, own2, start.extras, start.same_inputs, output)
    return require_finite(end, OVERFLOW, ValueError)


def _exact_job(
    net: Any, signal: Signal, dtype: DTypeLike | None, equal_positions: bool
) -> tuple[NetworkJob, Signal]:
    job, output = network_job(net, signal, Kernels._fields, dtype, equal_positions=equal_positions)
    if isinstance(job, AveragedJob):
        raise ArchitectureError("Covariances cannot carry the errors of layers that are sampled.")
    return job, output
