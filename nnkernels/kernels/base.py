"""The protocol that every kernel follows, and sums and products of kernels."""

import abc

import equinox as eqx
import jax

from nnkernels.checks import Inputs, any_not_finite, error_if


class Kernel(eqx.Module):
    """A positive semi-definite function of two inputs. `a + b` and `a * b` are kernels too."""

    @abc.abstractmethod
    def __call__(self, x1: Inputs, x2: Inputs | None = None) -> jax.Array:
        """The (n1, n2) matrix between the rows of `x1` and of `x2`, or of `x1` with itself."""

    @abc.abstractmethod
    def diag(self, x: Inputs) -> jax.Array:
        """The diagonal of `self(x)`, at the cost of n entries."""

    def __add__(self, other: "Kernel") -> "Kernel":
        return KernelSum(self, as_kernel(other))

    def __mul__(self, other: "Kernel") -> "Kernel":
        return KernelProduct(self, as_kernel(other))


class KernelSum(Kernel):
    """k₁(x, x') + k₂(x, x')."""

    first: Kernel
    second: Kernel

    def __call__(self, x1: Inputs, x2: Inputs | None = None) -> jax.Array:
        return _finite(self.first(x1, x2) + self.second(x1, x2))

    def diag(self, x: Inputs) -> jax.Array:
        return _finite(self.first.diag(x) + self.second.diag(x))


class KernelProduct(Kernel):
    """k₁(x, x') k₂(x, x')."""

    first: Kernel
    second: Kernel

    def __call__(self, x1: Inputs, x2: Inputs | None = None) -> jax.Array:
        return _finite(self.first(x1, x2) * self.second(x1, x2))

    def diag(self, x: Inputs) -> jax.Array:
        return _finite(self.first.diag(x) * self.second.diag(x))


def as_kernel(kernel: object) -> Kernel:
    if not isinstance(kernel, Kernel):
        raise TypeError(
            f"Expected a kernel, not a {type(kernel).__name__}. Wrap a network in NNGP(net) or "
            "NTK(net), and a function in FunctionKernel(fn)."
        )
    return kernel


def _finite(values: jax.Array) -> jax.Array:
    message = "The combined kernel overflows its number type. Scale its parts down."
    return error_if(values, any_not_finite(values), message, OverflowError)
