"""The kernels of random constants and of random linear functions."""

import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.checks import (
    Inputs,
    Scalar,
    as_array,
    as_input_pair,
    as_inputs,
    as_scale,
    count_rows,
    example_shape,
    require_each_feature,
)
from nnkernels.kernels.base import Kernel
from nnkernels.kernels.formula import Formula
from nnkernels.kernels.tuning import Glimpse, shaped_like
from nnkernels.memory import require_matrix_room
from nnkernels.precision import matmul, resolve_dtype


class Constant(Kernel):
    """`variance`, for inputs of any kind. Added to a kernel, it allows an unknown offset."""

    variance: Scalar = 1.0

    def __post_init__(self) -> None:
        self.variance = as_scale(self.variance, "variance")

    def __call__(self, x1: Inputs, x2: Inputs | None = None) -> jax.Array:
        x1, x2 = as_input_pair(x1, x2)
        shape = count_rows(x1), count_rows(x1 if x2 is None else x2)
        require_matrix_room(*shape, resolve_dtype().itemsize)
        return self._filled(shape)

    def diag(self, x: Inputs) -> jax.Array:
        return self._filled((count_rows(as_inputs(x, "x")),))

    @property
    def is_stationary(self) -> bool:
        return True

    def per_feature(self, x: Inputs) -> Kernel:
        return self

    def _filled(self, shape: tuple[int, ...]) -> jax.Array:
        return jnp.full(shape, as_scale(self.variance, "variance"), resolve_dtype())


class Linear(Formula):
    """variance * (x - offset) · (x' - offset). `offset` may have an entry for each feature."""

    variance: Scalar = 1.0
    offset: Any = 0.0

    def __post_init__(self) -> None:
        self.variance = as_scale(self.variance, "variance")
        self.offset = as_array(self.offset, "offset")

    def check(self, features: int) -> None:
        require_each_feature(self.offset, "offset", features)

    def prepare(self, x: jax.Array) -> jax.Array:
        return x - self.offset

    def pair(self, first: Any, second: Any) -> jax.Array:
        return self.variance * matmul(first, second.T)

    def own(self, x: jax.Array) -> jax.Array:
        return self.variance * (self.prepare(x) ** 2).sum(1)

    def for_inputs(self, x: Inputs) -> Kernel:
        self.check(features := math.prod(example_shape(x)))
        return Linear(self.variance, self.offset * np.ones(features)) if features > 1 else self

    def signed(self, data: Glimpse) -> Mapping[str, Any]:
        return {"offset": shaped_like(data.spread, self.offset)}

    def guess(self, data: Glimpse, variance: float) -> Self:
        # Left of the data, so that in a product it can stand for steady growth.
        start = data.features.mean(0) - data.spread * data.factor(0.1, 10, 2)
        offset = start if np.shape(self.offset) == start.shape else start.mean() + 0 * self.offset
        return Kernel.guess(type(self)(1.0, offset), data, variance)
