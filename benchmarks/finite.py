"""`make bench-finite`: the sampler and the empirical NTK beside neural-tangents, in Markdown."""

import json
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import cyclopts
import jax
import numpy as np

import nnkernels as nk
from benchmarks.finite_workloads import B_STD, SAMPLER, W_STD, WORKLOADS, sampler_inputs, timed
from benchmarks.kernels import AGREEMENT, Row, duration, judged, print_table
from benchmarks.measure import isolated, peak_bytes

SAMPLER_TASKS = ("nngp", "ntk")
SAMPLER_TARGET, EMPIRICAL_TARGET = 100, 2


def ours(task: str, dtype: str, width: int = SAMPLER["width"]) -> dict[str, Any]:
    if task in WORKLOADS:
        workload = WORKLOADS[task]
        params, x1, x2 = workload.arguments(dtype)
        timing = timed(lambda: nk.EmpiricalNTK(workload.apply, params, dtype=dtype)(x1, x2))
    else:  # one call gives both kernels
        net = nk.architectures.mlp(SAMPLER["depth"], w_std=W_STD, b_std=B_STD)
        options: Any = {"width": width, "draws": SAMPLER["draws"], "dtype": dtype}
        x, key = sampler_inputs(dtype), jax.random.key(0)
        timing = timed(lambda: getattr(nk.monte_carlo(net, x, key=key, **options), task))
    return {**timing, "peak": peak_bytes()}


def theirs(python: str, task: str, dtype: str) -> dict[str, Any]:
    command = [python, "-m", "benchmarks.finite_peer", task, dtype]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def rows(python: str, task: str) -> Iterator[Row]:
    target = EMPIRICAL_TARGET if task in WORKLOADS else SAMPLER_TARGET
    rivals: dict[int, Any] = {}
    for dtype in ("float64", "float32"):
        peer, own = theirs(python, task, dtype), isolated(ours, task, dtype)
        gap = np.abs(np.subtract(own["corner"], peer["corner"])).max() / np.max(peer["corner"])
        if task in WORKLOADS and not gap < AGREEMENT[dtype]:
            sys.exit(f"{task} in {dtype} differs from neural-tangents by {gap:.1e}.")
        # Our float32 races the faster of the peer's two precisions.
        size = WORKLOADS[task].rows(dtype) if task in WORKLOADS else SAMPLER["inputs"]
        rival = rivals[size] = min(peer, rivals.get(size, peer), key=lambda t: t["steady"])
        speed_up = rival["steady"] / own["steady"]
        yield (
            f"empirical NTK, {task}" if task in WORKLOADS else f"Monte Carlo {task.upper()}",
            dtype,
            str(size),
            duration(rival["steady"]),
            rival.get("method", ""),
            duration(own["steady"]),
            judged(f"{speed_up:.2f}x", speed_up >= target),
            f"{target}x",
            f"{own['first']:.1f} s",
            f"{own['peak'] / 1e9:.2f} GB",
        )


def main(peer_python: str, /, *tasks: str) -> None:
    """Time `nngp` and `ntk` by Monte Carlo, and the empirical NTK of `mlp`, `cnn` and `resnet`.

    `peer_python` is an interpreter that has JAX 0.4.30.
    """
    if unknown := set(tasks) - set(choices := [*SAMPLER_TASKS, *WORKLOADS]):
        sys.exit(f"Unknown: {', '.join(unknown)}. Choose from {', '.join(choices)}.")
    header: Row = ("task", "type", "n", "peer", "its method", "ours", "speed-up", "target")
    header += ("first call", "peak")
    print_table(header, (row for task in tasks or choices for row in rows(peer_python, task)))
    if not tasks:
        wide = isolated(ours, "ntk", "float64", 10**6)
        each = duration(wide["steady"] / SAMPLER["draws"])
        print(f"\nWidth 1,000,000 in float64: {each} a draw, peak {wide['peak'] / 1e9:.1f} GB.")


if __name__ == "__main__":
    cyclopts.run(main)
