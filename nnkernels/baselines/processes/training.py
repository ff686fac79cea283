"""The training that all neural processes share."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
import optax

from nnkernels.baselines.loop import Objective, annealed, descend
from nnkernels.baselines.processes.process import NeuralProcess
from nnkernels.baselines.processes.tasks import TaskBatch, Tasks
from nnkernels.checks import as_constant, as_count, as_key, as_rows
from nnkernels.estimates import mean_and_scale

STANDARDISING_TASKS = 400
MATRIX_RATE, VECTOR_RATE = 5e-3, 2e-3


def train_neural_process(
    module: nn.Module,
    tasks: Tasks,
    *,
    key: jax.Array,
    steps: int = 10_000,
    batch_size: int = 16,
    optimizer: optax.GradientTransformation | None = None,
    min_std: float = 0.0,
    score: Callable[[NeuralProcess], float] | None = None,
    checkpoint: str | Path | None = None,
) -> NeuralProcess:
    """Maximise the log density of targets given their contexts, or a latent process's bound on it.

    Args:
        optimizer: by default Muon on clipped gradients, with a rate that falls along a cosine.
        min_std: a floor on the predicted deviation, in y's units.
        score: of a process on data that training does not see. The best process is returned.
        checkpoint: a file to save to as training goes. If it is there, training resumes from it.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"module must be a Flax module, like nk.TransformerProcess(), not {module!r}."
        )
    if not isinstance(tasks, Tasks):
        raise TypeError(
            f"tasks must be such as nk.PriorTasks(kernel, noise_var), not a {type(tasks).__name__}."
        )
    start_key, key = jax.random.split(as_key(key))
    sample = jax.device_get(eqx.filter_jit(tasks)(start_key, STANDARDISING_TASKS))
    x, y = (as_rows(a.reshape(-1, a.shape[-1]), "A sample of the tasks") for a in sample[:2])
    floor = as_constant(min_std, "min_std", positive=False)
    process = NeuralProcess(
        module, None, tasks.x_moments(x), mean_and_scale(y), floor, tasks.points
    )
    example = *process.standardised(sample.x[:1], sample.y[:1], np.float32), sample.context[:1]
    run = descend(
        _Likelihood(process, tasks, as_count(batch_size, "batch_size")),
        jax.jit(module.init)(start_key, *example),
        optimizer=optimizer or _default_optimizer(as_count(steps, "steps")),
        steps=steps,
        key=key,
        score=score and (lambda params: score(dataclasses.replace(process, params=params))),
        checkpoint=checkpoint,
    )
    return dataclasses.replace(process, params=run.best, losses=run.losses[: run.steps_taken])


class _Likelihood(Objective):
    process: NeuralProcess
    tasks: Tasks
    batch_size: int = eqx.field(static=True)

    def batches(self, key: jax.Array, count: int) -> TaskBatch:
        batch = self.tasks(key, count * self.batch_size)
        return jax.tree.map(lambda a: a.reshape(count, self.batch_size, *a.shape[1:]), batch)

    def loss(
        self, params: Any, memory: None, batch: TaskBatch, key: jax.Array
    ) -> tuple[jax.Array, None]:
        process = dataclasses.replace(self.process, params=params)
        densities, divergence = process.scores(batch, key, seen=batch.context | batch.target)
        return (divergence / (batch.target.sum(1) * batch.y.shape[2]) - densities).mean(), None


@functools.cache  # the same object spares a compilation
def _default_optimizer(steps: int) -> optax.GradientTransformation:
    """Muon gets much further than Adam in the same time."""
    rates = annealed(MATRIX_RATE, steps), annealed(VECTOR_RATE, steps)
    muon = optax.contrib.muon(rates[0], adam_learning_rate=rates[1])
    return optax.chain(optax.clip_by_global_norm(1.0), muon)
