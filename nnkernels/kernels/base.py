"""The protocol that every kernel follows, and the kernels that are made from others."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np

from nnkernels.checks import (
    Inputs,
    Scalar,
    as_count,
    as_input_pair,
    as_inputs,
    as_scale,
    example_shape,
    require_each_feature,
    require_finite,
)
from nnkernels.kernels.tuning import Glimpse, Tunable, shaped_like, spread


class Kernel(Tunable):
    """A positive semi-definite function of two inputs. So are `a + b`, `a * b` and `2 * a`."""

    @abc.abstractmethod
    def __call__(self, x1: Inputs, x2: Inputs | None = None) -> jax.Array:
        """The (n1, n2) matrix between the rows of `x1` and of `x2`, or of `x1` with itself."""

    @abc.abstractmethod
    def diag(self, x: Inputs) -> jax.Array:
        """The diagonal of `self(x)`, at the cost of n entries."""

    def upper_triangle(self, x: Inputs) -> np.ndarray:
        """That of `self(x)`, in a NumPy array of its own, which a solver may overwrite."""
        return np.triu(self(x))

    def __add__(self, other: Kernel) -> Kernel:
        return KernelSum(self, as_kernel(other))

    def __mul__(self, other: Kernel | Scalar) -> Kernel:
        if isinstance(other, Kernel):
            return KernelProduct(self, other)
        return ScaledKernel(self, as_scale(other, "A kernel's factor"))

    __rmul__ = __mul__

    def on(self, features: int | Sequence[int]) -> Kernel:
        """This kernel on some features alone, which are numbered along the inputs' last axis."""
        chosen = tuple(as_count(f, "A feature's number", 0) for f in np.ravel(features).tolist())
        if not chosen:
            raise ValueError("`on` needs at least one feature.")
        return RestrictedKernel(self, chosen)

    @property
    def is_stationary(self) -> bool:
        """Whether it depends on x - x' alone."""
        return False

    @property
    def has_scale(self) -> bool:
        """Whether some hyperparameter multiplies the whole kernel."""
        return hasattr(self, "variance")

    def with_scale(self) -> Kernel:
        return self if self.has_scale else ScaledKernel(self, 1.0)

    def for_inputs(self, x: Inputs) -> Kernel:
        """The same function, with all the hyperparameters that inputs like `x` call for."""
        return self.map_parts(lambda part: part.for_inputs(x))

    def per_feature(self, x: Inputs) -> Kernel:
        """The same function, with a length-scale for each feature of `x`."""
        return InputScaled(self, np.ones(example_shape(x)[-1]))

    def per_layer(self) -> Kernel:
        """The same function, in which no two layers of a network hold the same hyperparameter."""
        return self.map_parts(lambda part: part.per_layer())

    def guess(self, data: Glimpse, variance: float) -> Self:
        """Starting values for the data, with a mean diagonal of `variance` if it has a scale."""
        if not self.has_scale:
            return self
        unit = eqx.tree_at(lambda kernel: kernel.variance, self, 1.0)
        return eqx.tree_at(lambda kernel: kernel.variance, self, variance / size(unit, data.x))

    def map_parts(self, fn: Callable[[Kernel], Any]) -> Self:
        """This kernel, with `fn` applied to each kernel that it is directly made from."""

        def is_part(node: Any) -> bool:
            return node is not self and isinstance(node, Kernel)

        return jax.tree.map(lambda node: fn(node) if is_part(node) else node, self, is_leaf=is_part)


class Combined(Kernel):
    """The base class of sums and products."""

    first: Kernel
    second: Kernel

    @abc.abstractmethod
    def combine(self, first: jax.Array, second: jax.Array) -> jax.Array: ...

    def __call__(self, x1: Inputs, x2: Inputs | None = None) -> jax.Array:
        return require_finite(self.combine(self.first(x1, x2), self.second(x1, x2)))

    def diag(self, x: Inputs) -> jax.Array:
        return require_finite(self.combine(self.first.diag(x), self.second.diag(x)))

    @property
    def is_stationary(self) -> bool:
        return self.first.is_stationary and self.second.is_stationary

    def per_feature(self, x: Inputs) -> Kernel:
        return self.map_parts(lambda part: part.per_feature(x))


class KernelSum(Combined):
    """k₁(x, x') + k₂(x, x')."""

    def combine(self, first: jax.Array, second: jax.Array) -> jax.Array:
        return first + second

    @property
    def has_scale(self) -> bool:
        return self.first.has_scale and self.second.has_scale

    def with_scale(self) -> Kernel:
        return self.map_parts(lambda part: part.with_scale())

    def guess(self, data: Glimpse, variance: float) -> Self:
        return self.map_parts(lambda part: part.guess(data, variance * data.factor(0.01, 1, 0.5)))


class KernelProduct(Combined):
    """k₁(x, x') k₂(x, x')."""

    def combine(self, first: jax.Array, second: jax.Array) -> jax.Array:
        return first * second

    @property
    def has_scale(self) -> bool:
        return self.first.has_scale or self.second.has_scale

    def guess(self, data: Glimpse, variance: float) -> Self:
        rest = variance / size(self.map_parts(lambda part: part.guess(data, 1.0)), data.x)
        share = rest ** (0.5 if self.first.has_scale and self.second.has_scale else 1)
        return self.map_parts(lambda part: part.guess(data, share))


class ScaledKernel(Kernel):
    """factor k(x, x')."""

    amplitudes = ("factor",)
    kernel: Kernel
    factor: Scalar

    def __call__(self, x1: Inputs, x2: Inputs | None = None) -> jax.Array:
        return self._scaled(self.kernel(x1, x2))

    def diag(self, x: Inputs) -> jax.Array:
        return self._scaled(self.kernel.diag(x))

    @property
    def is_stationary(self) -> bool:
        return self.kernel.is_stationary

    @property
    def has_scale(self) -> bool:
        return True

    def per_feature(self, x: Inputs) -> Kernel:
        return self.map_parts(lambda part: part.per_feature(x))

    def guess(self, data: Glimpse, variance: float) -> Self:
        inner = self.kernel.guess(data, 1.0)
        return type(self)(inner, variance / size(inner, data.x))

    def _scaled(self, values: jax.Array) -> jax.Array:
        factor = as_scale(self.factor, "A kernel's factor")
        return require_finite((factor * values).astype(values.dtype))


class InputMapped(Kernel):
    """The base class of k(g(x), g(x')), where g acts on each feature alone."""

    kernel: Kernel

    @abc.abstractmethod
    def mapped(self, x: Any) -> Any:
        """g(x)."""

    def __call__(self, x1: Inputs, x2: Inputs | None = None) -> jax.Array:
        x1, x2 = as_input_pair(x1, x2)
        return self.kernel(self.mapped(x1), None if x2 is None else self.mapped(x2))

    def diag(self, x: Inputs) -> jax.Array:
        return self.kernel.diag(self.mapped(as_inputs(x, "x")))

    @property
    def is_stationary(self) -> bool:
        return self.kernel.is_stationary

    @property
    def has_scale(self) -> bool:
        return self.kernel.has_scale

    def for_inputs(self, x: Inputs) -> Kernel:
        return super().for_inputs(self.mapped(x))

    def guess(self, data: Glimpse, variance: float) -> Self:
        inner = data._replace(x=self.mapped(data.x))
        return self.map_parts(lambda part: part.guess(inner, variance))


class RestrictedKernel(InputMapped):
    """What `kernel.on(features)` returns."""

    features: tuple[int, ...] = eqx.field(static=True)

    def mapped(self, x: Any) -> Any:
        if max(self.features) >= (count := example_shape(x)[-1]):
            raise ValueError(
                f"The kernel is on feature {max(self.features)}, but the inputs' features are "
                f"numbered from 0 to {count - 1}."
            )
        return x[..., np.array(self.features)]

    def per_feature(self, x: Inputs) -> Kernel:
        return self.map_parts(lambda part: part.per_feature(self.mapped(x)))


class InputScaled(InputMapped):
    """k(x / lengthscale, x' / lengthscale). A vector has an entry for each feature or channel."""

    lengthscale: Any

    def __init__(self, kernel: Kernel, lengthscale: Any):
        self.kernel = as_kernel(kernel)
        self.lengthscale = as_scale(lengthscale, "lengthscale", positive=True, vector=True)

    def mapped(self, x: Any) -> Any:
        require_each_feature(self.lengthscale, "lengthscale", example_shape(x)[-1])
        return x / as_scale(self.lengthscale, "lengthscale", positive=True, vector=True)

    def per_feature(self, x: Inputs) -> Kernel:
        return InputScaled(self.kernel, np.ones(example_shape(x)[-1]) * self.lengthscale)

    def guess(self, data: Glimpse, variance: float) -> Self:
        spreads = spread(data.features.reshape(-1, data.x.shape[-1])) * data.factor(0.3, 3)
        scaled = type(self)(self.kernel, shaped_like(spreads, self.lengthscale))
        return InputMapped.guess(scaled, data, variance)


def size(kernel: Kernel, x: Inputs) -> float:
    """The mean diagonal, or 1 if that is 0."""
    return float(np.asarray(kernel.diag(x)).mean()) or 1.0


def as_kernel(kernel: object) -> Kernel:
    if not isinstance(kernel, Kernel):
        raise TypeError(
            f"Expected a kernel, not a {type(kernel).__name__}. Wrap a network in NNGP(net) or "
            "NTK(net), and a function in FunctionKernel(fn)."
        )
    return kernel
