"""Four neural processes on functions from a GP's prior, under the ceiling that the exact GP sets.

The tasks and the score are those of Nguyen and Grover 2022, arXiv:2207.04179, who train for 100,000
steps. A trained process is scored on 3,000 new batches of 16 tasks.
"""

import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

import nnkernels as nk
from experiments import runner

MODULES = {  # and the protocol's floor on the predicted deviation
    "conditional": (nk.ConditionalProcess(), 0.1),
    "latent": (nk.LatentProcess(), 0.1),
    "attentive": (nk.AttentiveProcess(), 0.1),
    "transformer": (nk.TransformerProcess(), 0.0),
}
SETTINGS = {
    "seed": 0,
    "steps": {"conditional": 20_000, "latent": 20_000, "attentive": 15_000, "transformer": 20_000},
    "test_tasks": 48_000,
}
QUICK = {"steps": {"conditional": 300}, "test_tasks": 320}
PUBLISHED = {"conditional": 0.26, "attentive": 0.81, "transformer": 1.39, "exact GP": 1.53}
NOISE_VAR = 0.02**2
SHOWN = nk.GP(nk.RBF(0.35, 0.6**2), NOISE_VAR)
SHOWN_CONTEXT, GRID = 12, np.linspace(-2, 2, 161)[:, None]


def random_kernel(key: jax.Array) -> nk.Kernel:
    first, second = jax.random.uniform(key, (2,))
    return nk.RBF(lengthscale=0.1 + 0.5 * first, variance=(0.1 + 0.9 * second) ** 2)


def compute(*, seed: int, steps: dict[str, int], test_tasks: int) -> dict[str, Any]:
    tasks = nk.PriorTasks(random_kernel, NOISE_VAR)
    train_key, test_key, shown_key = jax.random.split(jax.random.key(seed), 3)
    x = np.random.default_rng(seed).uniform(-2, 2, (SHOWN_CONTEXT, 1))
    y = SHOWN.sample(shown_key, x)[0]

    def record(densities: Any, prediction: Any) -> dict[str, Any]:
        return {"log_density": nk.mean_and_stderr(densities), "band": list(prediction)}

    exact = SHOWN.condition(x, y).predict(GRID, noise=True)
    models = {"exact GP": record(tasks.exact_log_density(test_key, test_tasks), exact)}
    for name, count in steps.items():
        (module, floor), started = MODULES[name], time.perf_counter()
        process = nk.train_neural_process(module, tasks, key=train_key, steps=count, min_std=floor)
        models[name] = {"training_seconds": time.perf_counter() - started} | record(
            process.log_density(tasks, test_key, test_tasks), process.predict(x, y, GRID)
        )
    return {"context": [x[:, 0], y], "models": models}


def draw(summary: nk.summaries.Summary, out: Path) -> None:
    models, steps = summary["results"]["models"], summary["settings"]["steps"]
    fig, (scores, *panels) = nk.plots.figure(3, 2)
    names, places = [*steps, "exact GP"], np.arange(len(models))
    ours = np.transpose([models[name]["log_density"] for name in names])
    nk.plots.points(scores, places, *ours, name="ours ± standard error")
    paper = {names.index(n) + 0.15: v for n, v in summary["published"].items() if n in steps}
    nk.plots.points(scores, [*paper], [*paper.values()], name="paper, 100,000 steps", series=1)
    nk.plots.theory(scores, [0, len(steps)], [ours[0, -1]] * 2, name="", series=-1)
    scores.set_xticks(places, names)
    nk.plots.label(scores, "", "Log density of a target", "Scores")
    for ax, name in zip(panels, ["exact GP", *steps], strict=False):
        nk.plots.band(ax, GRID, *models["exact GP"]["band"], name="exact GP", series=-1)
        if name in steps:
            nk.plots.band(ax, GRID, *models[name]["band"], name=name)
        nk.plots.points(ax, *summary["results"]["context"], name="context", series=1)
        ax.sharey(panels[0])
        title = f"{name.capitalize()}, {steps[name]:,} steps" if name in steps else "Exact GP"
        nk.plots.label(ax, "x", "y", title)
    for ax in panels[len(models) :]:
        ax.remove()
    nk.plots.save(fig, out / "neural-processes.png")


if __name__ == "__main__":
    runner.main("neural_processes", compute, draw, SETTINGS, QUICK, PUBLISHED)
