"""Kernels that run on the tile engine."""

import abc

import jax
import numpy as np

from nnkernels.checks import Inputs, as_input_pair, as_inputs
from nnkernels.kernels.base import Kernel
from nnkernels.limit import tiles
from nnkernels.limit.jobs import Job


class TiledKernel(Kernel):
    """The base class of kernels that are computed tile by tile, in bounded memory."""

    @abc.abstractmethod
    def job(self, x: Inputs, other: Inputs | None = None) -> Job:
        """The job, with one array as its result, for `x` and any `other` of its shape."""

    def __call__(self, x1: Inputs, x2: Inputs | None = None) -> jax.Array:
        x1, x2 = as_input_pair(x1, x2)
        (matrix,) = tiles.pairwise(self.job(x1, x2), x1, x2)
        return matrix

    def upper_triangle(self, x: Inputs) -> np.ndarray:
        return tiles.in_numpy(self.job(x), x, None, mirrored=False)[0]

    def diag(self, x: Inputs) -> jax.Array:
        x = as_inputs(x, "x")
        (diagonal,) = tiles.diagonal(self.job(x), x)
        return diagonal
