"""`make bench-scale`: what storing costs, what a second worker gains, and the rates at scale."""

import itertools
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import distributed
import numpy as np
import psutil

import nnkernels as nk
from benchmarks.features import inputs
from benchmarks.report import Row, duration, judged, print_table
from benchmarks.stopwatch import seconds
from benchmarks.workloads import HEADLINE, IMAGE

MOST_OVERHEAD, LEAST_GAIN = 0.1, 1.7
TURNS = 3
STORED = {
    "flat": (nk.NTK(HEADLINE["flat"].net, dtype="float32"), 1024),
    "myrtle5": (nk.NNGP(HEADLINE["myrtle5"].net, dtype="float32"), 64),
}


def storing(kernel: nk.Kernel, x: np.ndarray, **options: Any) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return seconds(lambda: nk.gram(kernel, x, out=Path(folder), **options))


def overhead(kernel: nk.Kernel, x: np.ndarray) -> Row:
    """The two take turns, after one turn for compiling."""
    turns = [(seconds(lambda: kernel(x)), storing(kernel, x)) for _ in range(1 + TURNS)][1:]
    extra = statistics.median(stored / plain - 1 for plain, stored in turns)
    plain, stored = map(duration, np.median(turns, axis=0))
    return plain, stored, judged(f"{extra:+.1%}", extra < MOST_OVERHEAD)


def worker_row() -> Row:
    one, two = map(on_workers, (1, 2))
    return duration(one), duration(two), judged(f"{one / two:.2f}x", one / two >= LEAST_GAIN)


def local_cluster(workers: int) -> distributed.LocalCluster:
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    return distributed.LocalCluster(n_workers=workers, **options)


def on_workers(count: int) -> float:
    """Each is kept to a core. The first run compiles."""
    with local_cluster(count) as cluster, distributed.Client(cluster) as client:
        for worker, core in zip(client.nthreads(), psutil.Process().cpu_affinity(), strict=False):
            client.run(_keep_to, core, workers=[worker])
        kernel, x = STORED["flat"][0], inputs(1024, IMAGE)
        return min(storing(kernel, x, client=client, tile=128) for _ in range(TURNS))


def _keep_to(core: int) -> None:
    for thread in psutil.Process().threads():
        psutil.Process(thread.id).cpu_affinity([core])


def rate_rows() -> Iterator[Row]:
    x1, x2 = inputs(24, IMAGE), inputs(24, IMAGE, 1)
    for name, dtype in itertools.product((nk.NNGP, nk.NTK), ("float32", "float64")):
        kernel = name(nk.architectures.myrtle(10), dtype=dtype)
        kernel(x1[:8], x2[:8])
        taken = seconds(lambda kernel=kernel: kernel(x1, x2))  # type: ignore[misc]
        yield f"Myrtle-10 {name.__name__}, {dtype}: an entry", duration(taken / len(x1) / len(x2))
    with tempfile.TemporaryDirectory() as folder:
        stored, v = nk.gram(nk.RBF(), inputs(16_384), out=folder), inputs(16_384, (10,))
        size = len(stored.places) * stored.side**2 * stored.dtype.itemsize
        rate = size / min(seconds(lambda: stored @ v) for _ in range(TURNS))
        yield "a product with cached tiles and ten vectors", f"{rate / 1e9:.2f} GB/s"


def main() -> None:
    rows = ((name, f"{n:,}", *overhead(k, inputs(n, IMAGE))) for name, (k, n) in STORED.items())
    print_table(("kernel", "rows", "in memory", "stored", "storing costs"), rows)
    print_table(("one worker", "two workers", "gain"), [worker_row()])
    print_table(("rate", "measured"), rate_rows())


if __name__ == "__main__":
    main()
