"""The Gaussian process prior."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from nnkernels.checks import Inputs, Scalar, as_inputs, as_key, as_scale, count_rows
from nnkernels.gp import gaussian
from nnkernels.gp.posterior import Posterior
from nnkernels.kernels.base import Kernel, as_kernel
from nnkernels.precision import resolve_dtype


class GP(eqx.Module):
    """y = f(x) + ε, where f has mean 0 and covariance `kernel`, and ε has variance `noise_var`.

    `noise_var` is absolute, and may be 0.

    >>> import nnkernels as nk
    >>> posterior = nk.GP(nk.NNGP(nk.Dense()), noise_var=0).condition([[1], [2]], [1, 2])
    >>> print(posterior.mean([[3]]).round(6))
    [3.]
    """

    kernel: Kernel
    noise_var: Scalar

    def __init__(self, kernel: Kernel, noise_var: Scalar):
        self.kernel = as_kernel(kernel)
        self.noise_var = as_scale(noise_var, "noise_var")

    def condition(self, x: Inputs, y: ArrayLike) -> Posterior:
        """The posterior given targets of shape (n,) or (n, outputs)."""
        return Posterior(self.kernel, self.noise_var, x, y)

    def log_marginal_likelihood(self, x: Inputs, y: ArrayLike) -> jax.Array:
        """log p(y | x), summed over the outputs."""
        return self.condition(x, y).log_marginal_likelihood()

    def sample(self, key: jax.Array, x: Inputs, count: int = 1) -> jax.Array:
        """Draws of f from the prior, with shape (count, n)."""
        x = as_inputs(x, "x")
        gaussian.require_covariance_room(count_rows(x))
        prior = self.kernel(x).astype(resolve_dtype())
        cov = gaussian.semidefinite(prior, prior.diagonal())
        return gaussian.draw(as_key(key), jnp.zeros(len(cov), cov.dtype), cov, count)
