"""A neural process with its parameters, and its predictions."""

from typing import Any

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from nnkernels.baselines.processes.tasks import TaskBatch, Tasks
from nnkernels.checks import (
    as_count,
    as_inputs_like,
    as_key,
    as_rows,
    as_training_set,
    require_finite,
)
from nnkernels.gp.solvers.base import LOG_2PI
from nnkernels.loops import padded_blocks, shared_size
from nnkernels.precision import resolve_dtype
from nnkernels.progress import track

SAMPLES = 50  # of a latent variable
TARGETS_AT_A_TIME, TASKS_AT_A_TIME = 256, 16
MOST_CONTEXT = 4096
LEAST_STD = 1e-4  # of the targets' own


class Mixture(eqx.Module):
    """At each target, an even mixture of Gaussians for a new observation, noise included.

    `means` and `stds` lead with an axis of components: one for each draw of a latent variable.
    """

    means: Any
    stds: Any

    @property
    def mean(self) -> jax.Array:
        return self.means.mean(0)

    @property
    def var(self) -> jax.Array:
        return (self.stds**2).mean(0) + self.means.var(0)

    @property
    def std(self) -> jax.Array:
        return self.var**0.5

    def __iter__(self) -> Any:
        return iter((self.mean, self.var))

    def log_density(self, y: ArrayLike) -> jax.Array:
        """Of each entry of y on its own."""
        if (y := as_rows(y, "y")).shape != self.means.shape[1:]:
            raise ValueError(f"y has shape {y.shape}, but the mean has {self.means.shape[1:]}.")
        return _log_density(self, y)


class NeuralProcess(eqx.Module):
    """What `train_neural_process` returns. The module sees x and y standardised as its tasks were.

    Attributes:
        capacity: every context is padded to this size or, if it is larger, to a power of two.
        losses: of each training step.
    """

    module: nn.Module = eqx.field(static=True)
    params: Any
    x_moments: tuple[Any, Any]
    y_moments: tuple[Any, Any]
    min_std: Any
    capacity: int = eqx.field(static=True)
    losses: Any = None

    def predict(self, x: ArrayLike, y: ArrayLike, x_test: ArrayLike) -> Mixture:
        """The distribution at `x_test` given the context (x, y), whatever the order of its rows."""
        x, y = as_training_set(x, y)
        x_test, n = as_inputs_like(x_test, "x_test", x, "x"), len(y)
        rows, values, tests = (
            np.reshape(np.asarray(a, resolve_dtype()), (len(a), -1)) for a in (x, y, x_test)
        )
        self._require_sizes(rows, values)
        if n > MOST_CONTEXT:
            raise ValueError(f"A context has at most {MOST_CONTEXT:,} rows, but x has {n:,}.")
        (padded,), real = padded_blocks(n, self.capacity if n <= self.capacity else shared_size(n))
        blocks, _ = padded_blocks(len(tests), max(TARGETS_AT_A_TIME, len(padded)))
        parts = [
            jax.device_get(_predict(self, rows[padded], values[padded], real, tests[block]))
            for block in track(blocks, len(blocks), "Predicting")
        ]

        def joined(*arrays: np.ndarray) -> np.ndarray:
            return np.concatenate(arrays, 1)[:, : len(tests)].reshape(-1, len(tests), *y.shape[1:])

        return require_finite(jax.tree.map(joined, *parts))

    def log_density(self, tasks: Tasks, key: jax.Array, count: int) -> np.ndarray:
        """For each of the tasks `tasks(key, count)`, the mean log density of a target."""
        batch = jax.device_get(eqx.filter_jit(tasks)(as_key(key), as_count(count, "count")))
        self._require_sizes(batch.x, batch.y)
        blocks, _ = padded_blocks(count, TASKS_AT_A_TIME)
        parts = (_score(self, TaskBatch(*(a[block] for a in batch))) for block in blocks)
        return require_finite(np.concatenate(list(track(parts, len(blocks), "Scoring")))[:count])

    def _require_sizes(self, x: Any, y: Any) -> None:
        trained = (len(self.x_moments[0]), len(self.y_moments[0]))
        given = (x.shape[-1], y.shape[-1])
        if given != trained:
            raise ValueError(
                "The process was trained on {} features and {} outputs, not on {} and {}.".format(
                    *trained, *given
                )
            )

    @property
    def dtype(self) -> np.dtype:
        """That of the parameters, in which training runs."""
        return jnp.result_type(*jax.tree.leaves(self.params))

    def standardised(self, x: Any, y: Any, dtype: Any) -> tuple[jax.Array, jax.Array]:
        x, y = ((a - mean) / std for a, (mean, std) in ((x, self.x_moments), (y, self.y_moments)))
        return x.astype(dtype), y.astype(dtype)

    def apply(
        self, x: Any, y: Any, context: Any, key: Any, dtype: Any, **options: Any
    ) -> tuple[Mixture, Any]:
        """The module's results on a batch of tasks, in y's units."""
        given = *self.standardised(x, y, dtype), context
        outputs, divergence = self.module.apply(
            self.params, *given, rngs={"latent": key}, **options
        )
        (means, raw), (centre, scale) = jnp.split(outputs, 2, -1), self.y_moments
        stds = self.min_std + scale * (nn.softplus(raw) + LEAST_STD)
        return Mixture(centre + scale * means, stds), divergence

    def scores(self, batch: TaskBatch, key: Any, **options: Any) -> tuple[jax.Array, Any]:
        """Each task's mean log density of an entry of its targets, and its divergence."""
        mixture, divergence = self.apply(
            batch.x, batch.y, batch.context, key, self.dtype, **options
        )
        return batch.mean_over_targets(_log_density(mixture, batch.y).mean(-1)), divergence


def _log_density(mixture: Mixture, y: Any) -> jax.Array:
    each = -(((y - mixture.means) / mixture.stds) ** 2 + LOG_2PI) / 2 - jnp.log(mixture.stds)
    return jax.nn.logsumexp(each, 0) - np.log(len(each))


@jax.jit
@jax.default_matmul_precision("highest")
def _predict(process: NeuralProcess, x: Any, y: Any, real: Any, x_test: Any) -> Mixture:
    given = jnp.vstack([x, x_test])[None], y[None], real, jax.random.key(0), resolve_dtype()
    mixture, _ = process.apply(*given, samples=SAMPLES)
    return jax.tree.map(lambda array: array[:, 0, len(x) :], mixture)


@jax.jit
def _score(process: NeuralProcess, batch: TaskBatch) -> jax.Array:
    return process.scores(batch, jax.random.key(0), samples=SAMPLES)[0]
