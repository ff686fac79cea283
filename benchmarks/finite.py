"""`make bench-finite`: the sampler and the empirical NTK beside neural-tangents, in Markdown."""

import sys
from collections.abc import Iterator
from typing import Any

import cyclopts
import jax
import numpy as np

import nnkernels as nk
from benchmarks.finite_workloads import B_STD, SAMPLER, W_STD, WORKLOADS, sampler_inputs, timed
from benchmarks.measure import AGREEMENT, in_python, isolated, peak_bytes
from benchmarks.report import Row, chosen, duration, judged, print_table
from benchmarks.stopwatch import Run

SAMPLER_TASKS = ("nngp", "ntk")
SAMPLER_TARGET, EMPIRICAL_TARGET = 100, 2


def ours(task: str, dtype: str, width: int = SAMPLER["width"]) -> tuple[Run, int]:
    """The run, and its peak memory."""
    if task in WORKLOADS:
        workload = WORKLOADS[task]
        params, x1, x2 = workload.arguments(dtype)
        run = timed(lambda: nk.EmpiricalNTK(workload.apply, params, dtype=dtype)(x1, x2))
    else:  # one call gives both kernels
        net = nk.architectures.mlp(SAMPLER["depth"], w_std=W_STD, b_std=B_STD)
        options: Any = {"width": width, "draws": SAMPLER["draws"], "dtype": dtype}
        x, key = sampler_inputs(dtype), jax.random.key(0)
        run = timed(lambda: getattr(nk.monte_carlo(net, x, key=key, **options), task))
    return run, peak_bytes()


def rows(python: str, task: str) -> Iterator[Row]:
    target = EMPIRICAL_TARGET if task in WORKLOADS else SAMPLER_TARGET
    rivals: dict[int, Run] = {}
    for dtype in ("float64", "float32"):
        peer = in_python(python, "finite_peer", task, dtype)
        own, peak = isolated(ours, task, dtype)
        gap = np.abs(np.subtract(own.result, peer.result)).max() / np.max(peer.result)
        if task in WORKLOADS and not gap < AGREEMENT[dtype]:
            sys.exit(f"{task} in {dtype} differs from neural-tangents by {gap:.1e}.")
        # Our float32 races the faster of the peer's two precisions.
        size = WORKLOADS[task].rows(dtype) if task in WORKLOADS else SAMPLER["inputs"]
        rival = rivals[size] = min(peer, rivals.get(size, peer), key=lambda t: t.steady)
        speed_up = rival.steady / own.steady
        yield (
            f"empirical NTK, {task}" if task in WORKLOADS else f"Monte Carlo {task.upper()}",
            dtype,
            str(size),
            duration(rival.steady),
            rival.method,
            duration(own.steady),
            judged(f"{speed_up:.2f}x", speed_up >= target),
            f"{target}x",
            f"{own.first:.1f} s",
            f"{peak / 1e9:.2f} GB",
        )


def main(peer_python: str, /, *tasks: str) -> None:
    """Time `nngp` and `ntk` by Monte Carlo, and the empirical NTK of `mlp`, `cnn` and `resnet`.

    `peer_python` is an interpreter that has JAX 0.4.30.
    """
    wanted = chosen(tasks, [*SAMPLER_TASKS, *WORKLOADS])
    header: Row = ("task", "type", "n", "peer", "its method", "ours", "speed-up", "target")
    header += ("first call", "peak")
    print_table(header, (*rows(peer_python, task) for task in wanted))
    if not tasks:
        wide, peak = isolated(ours, "ntk", "float64", 10**6)
        each = duration(wide.steady / SAMPLER["draws"])
        print(f"\nWidth 1,000,000 in float64: {each} a draw, peak {peak / 1e9:.1f} GB.")


if __name__ == "__main__":
    cyclopts.run(main)
