"""The small regression problems that a neural process learns from."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from nnkernels.baselines.rows import distinct_rows
from nnkernels.checks import (
    as_array,
    as_count,
    as_key,
    as_pytree,
    as_scale,
    as_training_set,
    error_if,
    example_shape,
    take_rows,
)
from nnkernels.estimates import channel_mean_and_scale, mean_and_scale
from nnkernels.gp.solvers.base import held_out_density
from nnkernels.kernels.base import Kernel, as_kernel
from nnkernels.precision import matmul

MOST_POINTS = 2048
PAIRS_AT_A_TIME = 2**20  # of points, over all tasks


class TaskBatch(NamedTuple):
    """x is (tasks, points, features) and y (tasks, points, outputs).

    `context` and `target` are masks shaped (tasks, points). A point in neither is padding.
    """

    x: jax.Array
    y: jax.Array
    context: jax.Array
    target: jax.Array

    def mean_over_targets(self, values: jax.Array) -> jax.Array:
        """For each task."""
        return jnp.where(self.target, values, 0).sum(-1) / self.target.sum(-1)


class Tasks(eqx.Module):
    """The base class of sources of tasks. A subclass gives `function`.

    A task has from `fewest` to `points - fewest` points of context, and then from `fewest` to all
    the rest as targets. Nguyen and Grover 2022, arXiv:2207.04179.
    """

    is_shuffled: ClassVar[bool] = False  # `function` gives its points in a random order
    points: int = eqx.field(static=True)
    fewest: int = eqx.field(static=True)

    def __check_init__(self) -> None:
        if as_count(self.points, "points", 2 * as_count(self.fewest, "fewest")) > MOST_POINTS:
            raise ValueError(f"A task has at most {MOST_POINTS:,} points, not {self.points:,}.")

    @abc.abstractmethod
    def function(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """One task's x and y, shaped (points, features) and (points, outputs), in JAX."""

    def x_moments(self, sample: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the scale that standardise each feature, given a sample of points."""
        return mean_and_scale(sample)

    def __call__(self, key: jax.Array, count: int) -> TaskBatch:
        return TaskBatch(*self.each(self._one, key, count))

    def each(self, fn: Callable[[jax.Array], Any], key: jax.Array, count: int) -> Any:
        """`fn` of each task's own key, in bounded memory."""
        keys = jax.random.split(as_key(key), as_count(count, "count"))
        return jax.lax.map(fn, keys, batch_size=max(1, PAIRS_AT_A_TIME // self.points**2))

    def _one(self, key: jax.Array) -> tuple[jax.Array, ...]:
        own_key, sizes_key, order_key = _keys(key)
        x, y = self.function(own_key)
        if any(a.ndim not in (1, 2) or len(a) != self.points for a in (x, y)):
            raise ValueError(
                f"function must return x and y with {self.points} rows, of numbers or vectors, "
                f"not with shapes {x.shape} and {y.shape}."
            )
        if not self.is_shuffled:  # the first points become the context
            x, y = take_rows((x, y), jax.random.permutation(order_key, self.points))
        first, second = jax.random.uniform(sizes_key, (2,))
        places = jnp.arange(self.points)
        context = self.fewest + jnp.floor(first * (self.points - 2 * self.fewest + 1))
        end = context + self.fewest + jnp.floor(second * (self.points - context - self.fewest + 1))
        x, y = (a.reshape(self.points, -1) for a in (x, y))
        return x, y, places < context, (places >= context) & (places < end)


def _keys(key: jax.Array) -> list[jax.Array]:
    return [jax.random.fold_in(key, purpose) for purpose in range(3)]


class PriorTasks(Tasks):
    """Noisy functions from a GP's prior, at inputs that are uniform from `low` to `high`.

    `kernel` may also be a JAX function from a random key to a kernel, which each task calls anew.
    Vectors as `low` and `high` give that many features.
    """

    is_shuffled = True
    kernel: Kernel | Callable[[jax.Array], Kernel]
    noise_var: Any
    low: Any
    high: Any

    def __init__(
        self,
        kernel: Kernel | Callable[[jax.Array], Kernel],
        noise_var: float,
        *,
        low: ArrayLike = -2.0,
        high: ArrayLike = 2.0,
        points: int = 49,
        fewest: int = 3,
    ):
        self.kernel = as_pytree(kernel, "kernel")
        self.noise_var = as_scale(noise_var, "noise_var", positive=True)
        ends = np.atleast_1d(as_array(low, "low"), as_array(high, "high"))
        self.low, self.high = map(np.array, np.broadcast_arrays(*ends))
        if not (self.low < self.high).all():
            raise ValueError(f"low must lie below high, but they are {low} and {high}.")
        self.points, self.fewest = points, fewest

    def function(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        x, root, noise = self._draw(key)
        return x, matmul(root, noise)

    def exact_log_density(self, key: jax.Array, count: int) -> jax.Array:
        """The ceiling on the tasks `self(key, count)`: the score of the GP that each came from."""

        def score(key: jax.Array) -> jax.Array:
            # The context comes first, so y = root @ noise splits into a known part and the rest.
            task, (_, root, noise) = TaskBatch(*self._one(key)), self._draw(_keys(key)[0])
            unknown = jnp.where(task.context, jnp.eye(self.points), root)
            return task.mean_over_targets(
                held_out_density(matmul(unknown, noise), (unknown**2).sum(1))
            )

        return self.each(score, key, count)

    def _draw(self, key: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        kernel_key, x_key, y_key = jax.random.split(key, 3)
        kernel = (
            self.kernel if isinstance(self.kernel, Kernel) else as_kernel(self.kernel(kernel_key))
        )
        shape = self.points, len(self.low)
        x = self.low + (self.high - self.low) * jax.random.uniform(x_key, shape)
        root = jnp.linalg.cholesky(kernel(x) + self.noise_var * jnp.eye(self.points))
        message = "The tasks' kernel matrix has no Cholesky factor. Raise noise_var."
        root = error_if(root, jnp.isnan(root[-1, -1]), message)
        return x, root, jax.random.normal(y_key, (self.points, 1))


class DataTasks(Tasks):
    """Rows of one data set, drawn at random. No row is both context and target of a task."""

    is_shuffled = True
    x: jax.Array
    y: jax.Array

    def __init__(self, x: ArrayLike, y: ArrayLike, *, points: int = 49, fewest: int = 3):
        self.x, targets = as_training_set(x, y)
        example_shape(self.x)
        self.y = targets.reshape(len(targets), -1)
        self.points, self.fewest = min(as_count(points, "points"), len(targets)), fewest

    def x_moments(self, sample: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """By channel, or an image's rarely lit pixels would be blown up."""
        mean, scale = channel_mean_and_scale(self.x)
        return np.resize(mean, sample.shape[1]), np.resize(scale, sample.shape[1])

    def function(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        rows = distinct_rows(key, len(self.y), self.points)
        return jnp.asarray(self.x)[rows].reshape(self.points, -1), jnp.asarray(self.y)[rows]
