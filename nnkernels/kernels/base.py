"""The protocol that every kernel follows, and sums and products of kernels."""

import abc

import equinox as eqx
import jax

from nnkernels.checks import Inputs, Scalar, as_scale, require_finite


class Kernel(eqx.Module):
    """A positive semi-definite function of two inputs. So are `a + b`, `a * b` and `2 * a`."""

    @abc.abstractmethod
    def __call__(self, x1: Inputs, x2: Inputs | None = None) -> jax.Array:
        """The (n1, n2) matrix between the rows of `x1` and of `x2`, or of `x1` with itself."""

    @abc.abstractmethod
    def diag(self, x: Inputs) -> jax.Array:
        """The diagonal of `self(x)`, at the cost of n entries."""

    def __add__(self, other: "Kernel") -> "Kernel":
        return KernelSum(self, as_kernel(other))

    def __mul__(self, other: "Kernel | Scalar") -> "Kernel":
        if isinstance(other, Kernel):
            return KernelProduct(self, other)
        return ScaledKernel(self, as_scale(other, "A kernel's factor"))

    __rmul__ = __mul__


class KernelSum(Kernel):
    """k₁(x, x') + k₂(x, x')."""

    first: Kernel
    second: Kernel

    def __call__(self, x1: Inputs, x2: Inputs | None = None) -> jax.Array:
        return require_finite(self.first(x1, x2) + self.second(x1, x2))

    def diag(self, x: Inputs) -> jax.Array:
        return require_finite(self.first.diag(x) + self.second.diag(x))


class KernelProduct(Kernel):
    """k₁(x, x') k₂(x, x')."""

    first: Kernel
    second: Kernel

    def __call__(self, x1: Inputs, x2: Inputs | None = None) -> jax.Array:
        return require_finite(self.first(x1, x2) * self.second(x1, x2))

    def diag(self, x: Inputs) -> jax.Array:
        return require_finite(self.first.diag(x) * self.second.diag(x))


class ScaledKernel(Kernel):
    """factor k(x, x')."""

    kernel: Kernel
    factor: Scalar

    def __call__(self, x1: Inputs, x2: Inputs | None = None) -> jax.Array:
        return self._scaled(self.kernel(x1, x2))

    def diag(self, x: Inputs) -> jax.Array:
        return self._scaled(self.kernel.diag(x))

    def _scaled(self, values: jax.Array) -> jax.Array:
        factor = as_scale(self.factor, "A kernel's factor")
        return require_finite((factor * values).astype(values.dtype))


def as_kernel(kernel: object) -> Kernel:
    if not isinstance(kernel, Kernel):
        raise TypeError(
            f"Expected a kernel, not a {type(kernel).__name__}. Wrap a network in NNGP(net) or "
            "NTK(net), and a function in FunctionKernel(fn)."
        )
    return kernel
