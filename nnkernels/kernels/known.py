"""A matrix that is computed already, in the place of its kernel."""

from typing import Any

import jax

from nnkernels.checks import Inputs
from nnkernels.kernels.base import Kernel


class KnownMatrix(Kernel):
    """It ignores the inputs, so serves only the ones that `matrix` came from."""

    matrix: Any

    def __call__(self, x1: Inputs, x2: Inputs | None = None) -> jax.Array:
        return self.matrix

    def diag(self, x: Inputs) -> jax.Array:
        return self.matrix.diagonal()
