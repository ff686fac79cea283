"""The correlation of two Gaussians after independent noise of variance `blur` is added to each.

erf(x / sqrt(2 blur)) is the mean of sign(x + noise), so the kernels of erf and of its relatives
are functions of this correlation.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nnkernels.layers.activations.arcsine import arcsine
from nnkernels.layers.activations.base import clipped


class Blurred(NamedTuple):
    inverse: jax.Array  # 1 / sqrt(var + blur)
    share: jax.Array  # blur / (var + blur)


def blurred(var: jax.Array, blur: Any) -> Blurred:
    inverse = 1 / jnp.sqrt(var + blur)
    return Blurred(inverse, blur * inverse**2)


def correlation(cov: jax.Array, first: Blurred, second: Blurred) -> tuple[jax.Array, ...]:
    """ρ, 1 - ρ² and arcsin ρ."""
    rho = clipped(cov * first.inverse * second.inverse, 1)
    # At large variances 1 - ρ² is lost to rounding for aligned inputs, but is known for them.
    least = first.share + second.share * (1 - first.share)
    gap = (1 - rho) * (1 + rho)
    gap = jnp.where(gap < least + 16 * jnp.finfo(cov.dtype).eps, least, gap)
    margin = 0.5 * (gap + (1 - jnp.abs(rho)) ** 2)  # which equals 1 - |ρ|
    return rho, gap, arcsine(rho, margin)
