"""`make bench-baselines`: training steps a second, printed as Markdown tables."""

import json
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import cyclopts
import jax
import numpy as np
import optax

import nnkernels as nk
from benchmarks.baseline_peer import LEARNING_RATE, NOISE_VAR, WORKLOADS, trainings
from benchmarks.kernels import Row, duration, judged, print_table
from benchmarks.measure import isolated

TARGET = 2
PROCESSES = {
    "conditional": nk.ConditionalProcess,
    "latent": nk.LatentProcess,
    "attentive": nk.AttentiveProcess,
    "transformer": nk.TransformerProcess,
}
PROCESS_STEPS = 200


def deep_kernel(name: str) -> dict[str, Any]:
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
        command = [python, "-m", "benchmarks.baseline_peer", name, precision]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
        runs[f"GPyTorch, {precision}"] = json.loads(output)
    for program, run in runs.items():
        first, second = run["seconds"]
        ratio = second / ours["seconds"][1]
        speed_up = judged(f"{ratio:.2f}x", ratio >= TARGET)
        error = nk.metrics.rmse(workload.data()[3], run["result"])
        rate = f"{workload.steps / second:.3g}"
        yield name, program, duration(first), rate, "" if run is ours else speed_up, f"{error:.3f}"


def process(name: str) -> Row:
    tasks, key = nk.PriorTasks(nk.RBF(0.35), 0.02**2), jax.random.key(0)

    def train() -> Callable:
        process = nk.train_neural_process(PROCESSES[name](), tasks, key=key, steps=PROCESS_STEPS)
        return lambda: process.losses

    first, second = trainings(train)["seconds"]
    return name, duration(first - second), f"{PROCESS_STEPS / second:.3g}"


def main(peer_python: str, /, *names: str) -> None:
    """Time deep kernels beside GPyTorch, which `peer_python` has, and neural processes alone."""
    if unknown := set(names) - set(choices := [*WORKLOADS, *PROCESSES]):
        sys.exit(f"Unknown: {', '.join(unknown)}. Choose from {', '.join(choices)}.")
    if chosen := [name for name in names or choices if name in WORKLOADS]:
        header = "deep kernel", "program", "first call", "steps a second", "our speed-up", "error"
        print_table(header, (*raced(peer_python, name) for name in chosen))
    if chosen := [name for name in names or choices if name in PROCESSES]:
        columns = "neural process", "compilation", "steps a second"
        print_table(columns, (isolated(process, name) for name in chosen))


if __name__ == "__main__":
    cyclopts.run(main)
