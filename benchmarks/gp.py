"""`make bench-gp`: fitting and the solvers beside other libraries, printed as Markdown tables."""

import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cyclopts
import numpy as np

import nnkernels as nk
from benchmarks.gp_peers import PEERS
from benchmarks.gp_workloads import CG_RANK, CG_TOLERANCE, FIT_START, FIXED, SVI, split, timed
from benchmarks.measure import in_python, isolated, peak_bytes
from benchmarks.report import Row, chosen, duration, judged, print_table
from benchmarks.stopwatch import Run

TARGETS = {"fit": 2, "condition": 1}
REPEATS = 3
MILLION, MOST_BYTES = 10**6, 4e9
LARGE = {  # the solver, features, and cycles of the target over their range
    "SVI, 8 features": (nk.SVI(), 8, 1),
    "KISS, 1 feature": (nk.KISS(), 1, 20),
}


def ours(task: str, table: np.ndarray) -> Run:
    x, y, x_test, _ = split(table, task)
    lengths = np.full(x.shape[1], FIT_START["lengthscale"])
    start = nk.Matern(2.5, lengths, FIT_START["variance"]), FIT_START["noise_var"]
    fixed = nk.RBF(FIXED["lengthscale"]), FIXED["noise_var"]
    warnings.simplefilter("ignore", nk.NotConverged)  # SVI gets as many steps as its peer
    solver = {
        "svi": nk.SVI(SVI["inducing"], SVI["batch_size"]),
        "cg": nk.ConjugateGradients(CG_TOLERANCE, CG_RANK),
    }.get(task)
    gp: Any = nk.GP(*(start if task in ("fit", "svi") else fixed), solver=solver)
    if task == "fit":
        return timed(lambda: gp.fit(x, y).fit_result.objective)
    if task == "svi":
        return timed(lambda: gp.fit(x, y, steps=SVI["steps"]).condition(x, y).mean(x_test), True)
    return timed(lambda: gp.condition(x, y).mean(x_test), True)


def theirs(python: str, peer: str, task: str, table: np.ndarray) -> Run:
    """scikit-learn and SciPy run in our own environment, and so on the same BLAS."""
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder) / "table.npy", table)
        python = python if peer.startswith("GP") else sys.executable
        return in_python(python, "gp_peers", peer, task, str(path))


def rows(python: str, task: str) -> Iterator[Row]:
    table = np.column_stack(nk.data.uci("concrete" if task == "fit" else "protein"))
    runs: dict[str, list[Any]] = {name: [] for name in [*PEERS[task], "nnkernels"]}
    for _ in range(REPEATS):  # in turns, so that a busy minute slows all alike
        for peer in PEERS[task]:
            runs[peer].append(theirs(python, peer, task, table))
        runs["nnkernels"].append(isolated(ours, task, table))
    calls = 1 if task == "fit" else 2
    seconds = {name: np.median([run[:calls] for run in own], 0) for name, own in runs.items()}
    speed_ups = np.min([seconds[peer] for peer in PEERS[task]], 0) / seconds["nnkernels"]
    reference = split(table, task)[3]
    if task in ("condition", "cg"):
        reference = np.array(isolated(ours, "condition", table).result)
    for name, own in runs.items():
        result = np.array(own[0].result)
        if task == "fit":
            quality = f"log likelihood {result:.4f}"
        else:
            against = "test RMSE" if task == "svi" else "RMS gap to Cholesky"
            quality = f"{against} {nk.metrics.rmse(reference, result):.3g}"
        cells = [duration(time) for time in seconds[name]]
        if name == "nnkernels":
            verdicts = (judged(f"{s:.2f}x", s >= TARGETS.get(task, 0)) for s in speed_ups)
            cells = [f"{cell}, {verdict}" for cell, verdict in zip(cells, verdicts, strict=True)]
        yield task, name, *[*cells, ""][:2], quality


def large(name: str) -> Row:
    """Fit, condition and predict, on a sum of sines with noise of deviation 0.1."""
    (solver, features, cycles), rng = LARGE[name], np.random.default_rng(0)
    x = rng.random((MILLION + 10_000, features))
    truth = np.sin(2 * np.pi * cycles * x[:, :3]).sum(1)
    data = x[:MILLION], truth[:MILLION] + 0.1 * rng.normal(size=MILLION)
    gp = nk.GP(nk.RBF(np.ones(features)), 1.0, solver=solver)
    run = timed(lambda: gp.fit(*data).condition(*data).predict(x[MILLION:]).mean)
    error, peak = nk.metrics.rmse(truth[MILLION:], run.result), peak_bytes()
    return (
        name,
        duration(run.first),
        f"{error:.4f}",
        judged(f"{peak / 1e9:.2f} GB", peak < MOST_BYTES),
    )


def main(peer_python: str, /, *tasks: str) -> None:
    """Time `fit`, `condition`, `cg` and `svi` beside their peers, and a `million` rows alone.

    `peer_python` is an interpreter that has GPJax and GPyTorch.
    """
    wanted = chosen(tasks, [*PEERS, "million"])
    if raced := [task for task in wanted if task in PEERS]:
        header = "task", "program", "first call", "second call", "result"
        print_table(header, (*rows(peer_python, task) for task in raced))
    if "million" in wanted:
        columns = "a million rows", "time", "error", "peak"
        print_table(columns, (isolated(large, name) for name in LARGE))


if __name__ == "__main__":
    cyclopts.run(main)
