"""The base class of kernels that are a short formula of two feature vectors."""

import abc
import dataclasses
import math
from typing import Any

import equinox as eqx
import jax
import numpy as np

from nnkernels.checks import Inputs, example_shape
from nnkernels.kernels.tiled import TiledKernel
from nnkernels.limit.jobs import Job
from nnkernels.precision import resolve_dtype


class Formula(TiledKernel):
    """A subclass gives `pair` and `own`, which the engine tiles. Images count as flat vectors."""

    @abc.abstractmethod
    def pair(self, first: Any, second: Any) -> jax.Array:
        """The matrix between two prepared sets of inputs."""

    @abc.abstractmethod
    def own(self, x: jax.Array) -> jax.Array:
        """The diagonal, for inputs shaped (n, features)."""

    def prepare(self, x: jax.Array) -> Any:
        """Whatever depends on one input alone."""
        return x

    def check(self, features: int) -> None:
        """Refuse hyperparameters that do not suit this number of features."""

    def job(self, x: Inputs, other: Inputs | None = None) -> Job:
        self.check(math.prod(example_shape(x)))
        # Made anew, and so checked anew: a gradient step may have changed the hyperparameters.
        return _FormulaJob(dataclasses.replace(self), resolve_dtype())


class _FormulaJob(Job):
    distinct_diagonal = False
    least_threaded = 2**19
    not_finite = (
        "The kernel overflows or is undefined on these inputs. Rescale them. In a Paciorek kernel, "
        "the stretch must be positive everywhere."
    )
    kernel: Formula
    dtype: np.dtype = eqx.field(static=True)

    @property
    def working_entries(self) -> int:
        return 1

    def prepare(self, x: jax.Array) -> Any:
        return self.kernel.prepare(self._flat(x))

    def pair(self, first: Any, second: Any) -> tuple[jax.Array]:
        return (self.kernel.pair(first, second),)

    def diagonal(self, x: jax.Array) -> tuple[jax.Array]:
        return (self.kernel.own(self._flat(x)),)

    def _flat(self, x: jax.Array) -> jax.Array:
        return x.reshape(len(x), -1).astype(self.dtype)
