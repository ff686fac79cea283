"""Sizes a job's tiles, and hands them to the driver that suits the call."""

import math
from typing import Any

import equinox as eqx
import jax

from nnkernels.checks import Inputs, count_rows, is_traced
from nnkernels.limit import threaded, traced
from nnkernels.limit.jobs import Job
from nnkernels.limit.network_job import NetworkJob
from nnkernels.memory import require_memory
from nnkernels.progress import CORES
lazy from nnkernels.limit.fused.job import FusedJob, fused
lazy from nnkernels.limit.fused.machine import SIDE

# Entries in one of a tile's arrays.
CACHE_ENTRIES = 2**16  # a thread to each tile: stay near that core's cache
SHARED_ENTRIES = 2**18  # under a trace XLA splits each loop over the cores, which needs long ones
HELD_ENTRIES = 2**23
DEVICE_ENTRIES, DEVICE_HELD_ENTRIES = 2**24, 2**25  # an accelerator
DEVICE_SIDE = 2048  # longer tiles would be mostly padding
LEAST_DEVICE_PAIRS = 2**22  # fewer go by way of the host, which compiles nothing for a new size
PREPARED_ENTRIES = 2**25
FUSED_ENTRIES = 2**20  # in all of a tile's planes, which share the cache one after another
FUSED_SIDE, FUSED_DENSE_SIDE = 256, 4096  # under a trace, where one call shares out the cores

# A smaller job is done before the fused back end's set-up is repaid, or leaves most lanes empty.
LEAST_FUSED_ENTRIES, LEAST_FUSED_PAIRS = 2**18, 4

BYTES_PER_ENTRY = 48  # both kernels in float64, with their temporaries


def pairwise(job: Job, x1: Inputs, x2: Inputs | None) -> Any:
    """The job's results for all pairs. With `x2=None`, one triangle is computed and mirrored."""
    if is_traced(job, x1, x2):
        fast = _fused(job, x1, x2)
        return _fused_under_trace(fast, x1, x2) if fast else _in_jax(job, x1, x2)
    if _repays_staying_on_device(_count_pairs(x1, x2)):
        return threaded.on_device(
            job, x1, x2, min(_tile_side(job, CACHE_ENTRIES), job.longest_side)
        )
    return jax.device_put(in_numpy(job, x1, x2))


def in_numpy(job: Job, x1: Inputs, x2: Inputs | None, mirrored: bool = True) -> Any:
    """`pairwise` for concrete inputs, in new NumPy arrays. Unless `mirrored`, one triangle is 0."""
    # With one entry a pair, the inputs' matrix product is half the work, and it likes larger tiles.
    large = (
        job.working_entries == 1 and min(count_rows(x) for x in (x1, x2) if x is not None) > 2048
    )
    side = min(_tile_side(job, CACHE_ENTRIES * (4 if large else 1)), job.longest_side)
    if fast := _fused(job, x1, x2):
        spatial = math.isqrt(FUSED_ENTRIES // fast.runner.entries)
        job = fast
        side = _fused_side(fast, min(spatial, FUSED_SIDE) if fast.network.shape else side)
    return threaded.on_host(job, x1, x2, side, mirrored)


def _in_jax(job: Job, x1: Inputs, x2: Inputs | None) -> Any:
    return traced.pairwise(job, x1, x2, _tile_side(job, SHARED_ENTRIES))


def _fused(job: Job, x1: Inputs, x2: Inputs | None) -> FusedJob | None:
    if not isinstance(job, NetworkJob) or jax.default_backend() != "cpu":
        return None
    return fused(job, x1) if _repays_fusing(job, _count_pairs(x1, x2)) else None


def _count_pairs(x1: Inputs, x2: Inputs | None) -> int:
    return count_rows(x1) * count_rows(x1 if x2 is None else x2)


def _repays_staying_on_device(pairs: int) -> bool:
    return jax.default_backend() != "cpu" and pairs >= LEAST_DEVICE_PAIRS


def _repays_fusing(job: Job, pairs: int) -> bool:
    return pairs >= LEAST_FUSED_PAIRS and pairs * job.working_entries >= LEAST_FUSED_ENTRIES


@eqx.filter_custom_jvp
def _fused_under_trace(job: FusedJob, x1: Inputs, x2: Inputs | None) -> Any:
    side = _fused_side(job, FUSED_SIDE if job.network.shape else FUSED_DENSE_SIDE)
    return traced.pairwise(job, x1, x2, side)


@_fused_under_trace.def_jvp
def _derivative_in_jax(primals: Any, tangents: Any) -> Any:
    return eqx.filter_jvp(lambda job, *sets: _in_jax(job.network, *sets), primals, tangents)


def _fused_side(job: FusedJob, wanted: int) -> int:
    return SIDE * max(1, min(wanted, PREPARED_ENTRIES // job.runner.prepared_entries) // SIDE)


def diagonal(job: Job, x: Inputs) -> Any:
    """The job's results for each input with itself."""
    if is_traced(job, x):
        return traced.diagonal(job, x, _tile_side(job, SHARED_ENTRIES))
    return threaded.diagonal(job, x, min(_tile_side(job, CACHE_ENTRIES), job.longest_side))


def _tile_side(job: Job, cpu_entries: int) -> int:
    require_memory(
        job.held_entries * BYTES_PER_ENTRY * CORES,
        "One pair of these inputs",
        "Use smaller inputs, or Flatten or GlobalAvgPool in place of the first AvgPool.",
    )
    if jax.default_backend() == "cpu":
        pairs = min(cpu_entries // job.working_entries, HELD_ENTRIES // job.held_entries)
    else:
        working = DEVICE_ENTRIES // job.working_entries
        held = DEVICE_HELD_ENTRIES // job.held_entries
        pairs = min(working, held, DEVICE_SIDE**2)
    return max(1, min(math.isqrt(pairs), PREPARED_ENTRIES // job.prepared_entries))
