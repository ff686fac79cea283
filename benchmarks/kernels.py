"""`make bench`: exact kernels beside neural-tangents, printed as Markdown tables."""

import platform
import sys
from collections.abc import Iterator

import cyclopts
import jax
import numpy as np

from benchmarks import arithmetic, measure
from benchmarks.measure import AGREEMENT, isolated
from benchmarks.report import Row, chosen, duration, judged, print_table
from benchmarks.workloads import FAMILIES, HEADLINE, OTHERS, PEERLESS, RANDOM, WORKLOADS
from nnkernels.progress import CORES

LONGEST_COMPILATION = 5.0
MOST_UNDER_JIT = 1.3
MOST_POOLED_BYTES = 1e9


def speed_rows(name: str) -> Iterator[Row]:
    workload = WORKLOADS[name]
    peer = {dtype: isolated(measure.theirs, name, dtype) for dtype in AGREEMENT}
    # Our float32 races the faster of the peer's two precisions.
    rivals = min(timing.per_entry for timing in peer.values()), peer["float64"].per_entry
    for dtype, rival, target in zip(AGREEMENT, rivals, workload.targets or (0, 0), strict=True):
        size = (name, dtype, *[measure.scaled(workload.n)] * 2)
        ours, under_jit = isolated(measure.ours, *size), isolated(measure.under_jit, *size)
        theirs = peer["float64"].corner
        gap = (np.abs(ours.corner - theirs).max((1, 2)) / np.abs(theirs).max((1, 2))).max()
        if not gap < max(AGREEMENT[dtype], workload.tolerance):
            sys.exit(f"{name} in {dtype} differs from neural-tangents by {gap:.1e}.")
        speed_up = rival / ours.per_entry
        needed = arithmetic.operations(name, dtype) if jax.default_backend() == "cpu" else None
        yield (
            name,
            dtype,
            duration(rival),
            duration(ours.per_entry),
            judged(f"{speed_up:.1f}x", speed_up >= target),
            f"{target:.3g}x" if target else "",
            f"{ours.first_call:.1f} s",
            judged(f"{ours.compilation:.1f} s", ours.compilation <= LONGEST_COMPILATION),
            judged(f"{under_jit:.2f}", under_jit <= MOST_UNDER_JIT),
            f"{ours.peak_bytes / 1e9:.2f} GB",
            f"{gap:.0e}",
            f"{needed / ours.per_entry / arithmetic.peak(dtype):.0%}" if needed else "",
        )


def limit_rows() -> Iterator[Row]:
    for n1, n2 in [(97, 101), (100, 100), (128, 128)]:
        timing = isolated(measure.ours, "flat", "float64", n1, n2)
        yield f"flat, {n1} x {n2}: time per entry", duration(timing.per_entry)
    for name, workload in PEERLESS.items():
        timing = isolated(measure.ours, name, "float64", workload.n, workload.n)
        yield f"{name}: time per entry", duration(timing.per_entry)
    for name, sizes in [("flat", (32, 128)), ("pooled", (2, 8))]:
        for n in sizes:
            peak = isolated(measure.peak_of_one_call, name, n, True)
            yield f"{name}, {n} x {n}: peak memory of a gradient", f"{peak / 1e9:.2f} GB"
    peak = isolated(measure.peak_of_one_call, "pooled", 64, False)
    yield "pooled, 64 x 64: peak memory", judged(f"{peak / 1e9:.2f} GB", peak < MOST_POOLED_BYTES)


def main(*parts: str) -> None:
    """Time workloads by name or by group: `headline`, `random`, `families` of layers, or `others`.

    `limits` times odd sizes and layers that the peer lacks, and measures memory. The default is
    all but `others`.
    """
    groups = {"headline": HEADLINE, "families": FAMILIES, "others": OTHERS, "random": RANDOM}
    choices = [*groups, "limits", *(*group for group in groups.values())]
    wanted = chosen(parts or ("headline", "random", "families", "limits"), choices)
    device = jax.devices()[0].device_kind
    print(f"Python {platform.python_version()}, JAX {jax.__version__}, {device}, {CORES} cores")
    if jax.default_backend() == "cpu":
        print(", ".join(f"{t} peak {arithmetic.peak(t) / 1e9:.0f} GFLOP/s" for t in AGREEMENT))
    names = [name for part in wanted if part != "limits" for name in groups.get(part, [part])]
    if names:
        header: Row = ("workload", "type", "peer", "ours", "speed-up", "target", "first call")
        header += ("compiling", "under jit", "memory", "difference", "of peak")
        print_table(header, (*speed_rows(name) for name in names))
    if "limits" in wanted:
        print_table(("float64", "measured"), limit_rows())


if __name__ == "__main__":
    cyclopts.run(main)
