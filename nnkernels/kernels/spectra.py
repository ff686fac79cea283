"""A kernel's spectrum on data, how the targets lie in it, and the learning curve that follows."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from nnkernels.checks import (
    Inputs,
    Scalar,
    as_inputs,
    as_rows,
    as_scale,
    as_training_set,
    count_rows,
    error_if,
)
from nnkernels.kernels.base import Kernel, as_kernel
from nnkernels.memory import require_memory
from nnkernels.precision import matmul, resolve_dtype
from nnkernels.spectrum import INDEFINITE, decompose

BISECTIONS = 80
MOST_COPIES = 0.01  # the share of rows that may repeat another, for a learning curve


def alignment(kernel: Kernel, x: Inputs, y: ArrayLike, *, centred: bool = True) -> jax.Array:
    """The cosine between K and y yᵀ: ⟨K, y yᵀ⟩ / (‖K‖ ‖y yᵀ‖), from 0 to 1.

    If `centred`, the features and the targets first lose their means. Cristianini et al. 2001, On
    Kernel-Target Alignment; Cortes et al. 2012, arXiv:1203.0550.
    """
    x, y = as_training_set(x, y)
    matrix, y = as_kernel(kernel)(x).astype(y.dtype), y.reshape(len(y), -1)
    flat = (jnp.ptp(matrix) == 0) | (jnp.ptp(y, 0) == 0).all()
    if centred:
        matrix, y = matrix - matrix.mean(0), y - y.mean(0)
        matrix -= matrix.mean(1, keepdims=True)
    matrix, y = error_if(
        (matrix, y),
        (flat & centred) | ~matrix.any() | ~y.any(),
        "Alignment needs a kernel and targets that are not 0, nor constant if it is centred.",
    )
    matrix, y = matrix / jnp.abs(matrix).max(), y / jnp.abs(y).max()  # squares must not overflow
    sizes = jnp.linalg.norm(matrix) * jnp.linalg.norm(matmul(y.T, y))
    return (y * matmul(matrix, y)).sum() / sizes


class KernelSpectrum(eqx.Module):
    """The eigenvalues of K(x, x) / n, largest first. They estimate the kernel's on x's source.

    Attributes:
        values: those that are mere rounding are 0.
        vectors: orthonormal, in columns.
        target_power: the part of the mean of y² along each, if there are targets.
        copies: the number of rows that the kernel cannot tell from an earlier one.
    """

    values: jax.Array
    vectors: jax.Array
    target_power: jax.Array | None
    copies: jax.Array

    def __init__(self, kernel: Kernel, x: Inputs, y: ArrayLike | None = None):
        x, targets = (as_inputs(x, "x"), None) if y is None else as_training_set(x, y)
        n, dtype = count_rows(x), resolve_dtype()
        cure = "Use a subset of the rows, or EmpiricalNTK.top_eigenvalues for a finite network."
        require_memory(5 * n**2 * dtype.itemsize, f"A spectrum on {n:,} rows", cure)
        matrix = as_kernel(kernel)(x)
        spectrum = decompose(matrix.astype(dtype), matrix.dtype)
        self.values = error_if(spectrum.values, spectrum.indefinite, INDEFINITE)[::-1] / n
        self.vectors = spectrum.vectors[:, ::-1]
        self.copies, self.target_power = _copies(matrix), None
        if targets is not None:
            self.target_power = (matmul(self.vectors.T, targets.reshape(n, -1)) ** 2).mean(1) / n

    def learning_curve(self, sizes: Any, noise_var: Scalar = 0.0) -> jax.Array:
        """The predicted squared error of a GP's mean, fitted on each of `sizes` random rows of x.

        The error is the mean over the other rows and the outputs. With λ the eigenvalues plus
        noise_var / n, let Lᵢ = λᵢ / (λᵢ + κ), where κ makes Σ Lᵢ equal the size p. Then it is

            Σ (1 - Lᵢ)² target_powerᵢ / ((1 - Σ Lᵢ² / p) (1 - p / n)).

        Canatar et al. 2021, arXiv:2006.13198; Simon et al. 2023, arXiv:2110.03922. The last factor
        leaves out the training rows. The theory takes all rows to be alike. With outliers it is
        too hopeful, the more so as p nears n: give it several times the largest size.
        """
        if self.target_power is None:
            raise ValueError("A learning curve needs targets: KernelSpectrum(kernel, x, y).")
        n, counts = len(self.values), as_rows(np.ravel(sizes), "sizes")
        if counts.min() < 1 or counts.max() >= n:
            raise ValueError(f"sizes must lie from 1 to {n - 1}, below the number of rows in x.")
        message = "The theory needs distinct rows, but over 1% of x repeat others. Remove those."
        values = error_if(self.values, self.copies > MOST_COPIES * n, message)
        values += as_scale(noise_var, "noise_var") / n
        errors = _errors(values, self.target_power, counts.astype(values.dtype))
        return errors.reshape(np.shape(sizes))


@jax.jit
def _copies(matrix: jax.Array) -> jax.Array:
    sizes = matrix.diagonal()[:, None] + matrix.diagonal()
    same = sizes - 2 * matrix <= 16 * jnp.finfo(matrix.dtype).eps * sizes
    return jnp.tril(same, -1).any(1).sum()


@jax.jit
def _errors(values: jax.Array, power: jax.Array, sizes: jax.Array) -> jax.Array:
    # A null space stands for the limit of vanishing noise.
    eps = jnp.finfo(values.dtype).eps
    logs = jnp.log(jnp.maximum(values / jnp.where(values[0] > 0, values[0], 1), eps**1.25))

    def error(size: jax.Array) -> jax.Array:
        def learnt(log_kappa: jax.Array) -> jax.Array:
            return jax.nn.sigmoid(logs - log_kappa)

        def halve(_: int, ends: Any) -> Any:
            middle = (ends[0] + ends[1]) / 2
            low = learnt(middle).sum() > size
            return jnp.where(low, middle, ends[0]), jnp.where(low, ends[1], middle)

        reach = jnp.log(len(values)) + 1
        root = jax.lax.fori_loop(0, BISECTIONS, halve, (logs.min() - reach, logs.max() + reach))[0]
        # One Newton step changes nothing, but gives the root its derivative.
        root = jax.lax.stop_gradient(root)
        shares, missed = learnt(root), jax.nn.sigmoid(root - logs)
        excess = shares.sum() - jax.lax.stop_gradient(shares.sum())
        root += excess / (shares * missed).sum()
        shares, missed = learnt(root), jax.nn.sigmoid(root - logs)
        overfitting = size / (shares * missed).sum()
        return overfitting * (missed**2 * power).sum() / (1 - size / len(values))

    return jax.lax.map(error, sizes)
