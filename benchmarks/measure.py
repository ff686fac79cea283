"""Single measurements, each in a fresh process so that first calls and peak memory are true."""

import functools
import json
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks import peer
from benchmarks.stopwatch import Run, repeated, seconds
from benchmarks.workloads import WORKLOADS

AGREEMENT = {"float32": 1e-4, "float64": 1e-10}  # with the peer
REPEATS = 5
LONGEST_REPEATS = 8.0  # seconds; slow calls are repeated less
ACCELERATOR_SCALE = 4  # times the inputs in a set, to keep an accelerator busy

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # our processes share one GPU


class Timing(NamedTuple):
    first_call: float
    steady_call: float  # the median
    entries: int
    peak_bytes: int
    corner: np.ndarray  # of both kernels, to check that the programs agree

    @property
    def per_entry(self) -> float:
        return self.steady_call / self.entries

    @property
    def compilation(self) -> float:
        return self.first_call - self.steady_call


def isolated(fn: Callable[..., Any], *args: Any) -> Any:
    with (
        tempfile.TemporaryDirectory() as cache,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _use_cache, (cache,)) as pool,
    ):
        return pool.submit(fn, *args).result()


def in_python(python: str, module: str, *arguments: str) -> Run:
    """What one of our modules measures and prints, in a peer's environment."""
    output = subprocess.check_output([python, "-m", f"benchmarks.{module}", *arguments])
    return Run(*json.loads(output))


def _use_cache(folder: str) -> None:
    """An empty one, so that no first call finds machine code from an earlier run."""
    os.environ["XDG_CACHE_HOME"] = folder


def scaled(n: int) -> int:
    return n if jax.default_backend() == "cpu" else ACCELERATOR_SCALE * n


def ours(name: str, dtype: str, n1: int, n2: int) -> Timing:
    workload = WORKLOADS[name]
    call = functools.partial(workload.net.kernels, dtype=dtype)
    return timed(call, *workload.inputs(n1, n2, dtype))


def under_jit(name: str, dtype: str, n1: int, n2: int) -> float:
    """The time as a multiple of the plain call's. They take turns, so both meet the same load."""
    workload = WORKLOADS[name]
    call = functools.partial(workload.net.kernels, dtype=dtype)
    inputs, jitted = _placed(workload.inputs(n1, n2, dtype)), jax.jit(call)
    pairs: list[list[float]] = []
    while len(pairs) <= REPEATS and np.sum(pairs[2:]) < LONGEST_REPEATS:
        pairs.append([seconds(_waiting(own, inputs)) for own in (jitted, call)])
    return statistics.median(inside / plain for inside, plain in pairs[1:])


def theirs(name: str, dtype: str) -> Timing:
    """neural-tangents under jit, on one batch of the size that suits it best."""
    warnings.simplefilter("ignore", UserWarning)
    workload = WORKLOADS[name]
    kernel_fn = peer.kernel_fn(workload.net)
    call = jax.jit(lambda x1, x2: tuple(kernel_fn(x1, x2, ("nngp", "ntk"))))
    with jax.enable_x64(dtype == "float64"):  # in 64-bit mode the peer would promote float32
        timings = []
        for n in sorted({*workload.batches, *map(scaled, workload.batches)}):
            try:
                timings.append(timed(call, *workload.inputs(n, n, dtype)))
            except jax.errors.JaxRuntimeError as error:
                if "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                break
    return min(timings, key=lambda timing: timing.per_entry)._replace(corner=timings[-1].corner)


def peak_of_one_call(name: str, n: int, gradient: bool) -> int:
    workload = WORKLOADS[name]

    def total(net: Any, x1: np.ndarray, x2: np.ndarray) -> jax.Array:
        return net.kernels(x1, x2).ntk.sum()

    call = jax.grad(total, (0, 1)) if gradient else total
    jax.block_until_ready(call(workload.net, *workload.inputs(n, n, "float64")))
    return peak_bytes()


def timed(call: Callable[..., Any], x1: np.ndarray, x2: np.ndarray) -> Timing:
    run = repeated(_waiting(call, _placed([x1, x2])), REPEATS, LONGEST_REPEATS)
    corner = np.array([np.asarray(kernel)[:2, :2] for kernel in run.result])
    return Timing(run.first, run.steady, len(x1) * len(x2), peak_bytes(), corner)


def _placed(inputs: list[Any]) -> list[Any]:
    """On an accelerator, so as to time the kernels and not the bus."""
    on_cpu = jax.default_backend() == "cpu"
    return inputs if on_cpu else jax.block_until_ready(jax.device_put(inputs))


def _waiting(call: Callable[..., Any], inputs: list[Any]) -> Callable[[], Any]:
    return lambda: jax.block_until_ready(call(*inputs))


def peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
