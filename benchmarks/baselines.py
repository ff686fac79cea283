"""`make bench-baselines`: training steps a second, printed as Markdown tables."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import cyclopts
import jax
import numpy as np
import optax

import nnkernels as nk
from benchmarks.baseline_peer import LEARNING_RATE, NOISE_VAR, WORKLOADS, trainings
from benchmarks.measure import in_python, isolated
from benchmarks.report import Row, chosen, duration, judged, print_table
from benchmarks.stopwatch import Run

TARGET = 2
PROCESSES = {
    "conditional": nk.ConditionalProcess,
    "latent": nk.LatentProcess,
    "attentive": nk.AttentiveProcess,
    "transformer": nk.TransformerProcess,
}
PROCESS_STEPS = 200


def deep_kernel(name: str) -> Run:
    workload, key, adam = WORKLOADS[name], jax.random.key(0), optax.adam(LEARNING_RATE)
    (x, y, x_test, _), module = workload.data(), nk.MLP(workload.widths)
    solver = (
        None if workload.inducing is None else nk.SVI(workload.inducing, workload.batch_size or 1)
    )
    options: dict[str, Any] = {"steps": workload.steps, "held_out": 0, "guess": False}
    warnings.simplefilter("ignore", nk.NotConverged)

    def train() -> Callable:
        kernel = nk.DeepKernel(
            module, module.init(key, x[:1]), nk.RBF(np.ones(workload.widths[-1]))
        )
        gp = nk.GP(kernel, NOISE_VAR, solver=solver)
        gp = nk.train_deep_kernel(gp, x, y, key=key, optimizer=adam, **options)
        return lambda: gp.condition(x, y).mean(x_test)

    return trainings(train)


def raced(python: str, name: str) -> Iterator[Row]:
    workload, ours = WORKLOADS[name], isolated(deep_kernel, name)
    runs = {"nnkernels": ours}
    for precision in ("float64", "float32"):
        runs[f"GPyTorch, {precision}"] = in_python(python, "baseline_peer", name, precision)
    for program, run in runs.items():
        ratio = run.steady / ours.steady
        speed_up = judged(f"{ratio:.2f}x", ratio >= TARGET)
        error = nk.metrics.rmse(workload.data()[3], run.result)
        rate = f"{workload.steps / run.steady:.3g}"
        yield name, program, duration(run.first), rate, speed_up * (run is not ours), f"{error:.3f}"


def process(name: str) -> Row:
    tasks, key = nk.PriorTasks(nk.RBF(0.35), 0.02**2), jax.random.key(0)

    def train() -> Callable:
        process = nk.train_neural_process(PROCESSES[name](), tasks, key=key, steps=PROCESS_STEPS)
        return lambda: process.losses

    run = trainings(train)
    return name, duration(run.first - run.steady), f"{PROCESS_STEPS / run.steady:.3g}"


def main(peer_python: str, /, *names: str) -> None:
    """Time deep kernels beside GPyTorch, which `peer_python` has, and neural processes alone."""
    wanted = chosen(names, [*WORKLOADS, *PROCESSES])
    if kernels := [name for name in wanted if name in WORKLOADS]:
        header = "deep kernel", "program", "first call", "steps a second", "our speed-up", "error"
        print_table(header, (*raced(peer_python, name) for name in kernels))
    if processes := [name for name in wanted if name in PROCESSES]:
        columns = "neural process", "compilation", "steps a second"
        print_table(columns, (isolated(process, name) for name in processes))


if __name__ == "__main__":
    cyclopts.run(main)
