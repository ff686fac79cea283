"""Natural-gradient steps on the variational bound, for any likelihood.

Khan and Lin 2017, arXiv:1703.04265.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nnkernels.checks import Inputs, count_rows
from nnkernels.gp.solvers.inducing import Basis
from nnkernels.gp.solvers.sparse import Sites
from nnkernels.kernels.base import Kernel
from nnkernels.precision import matmul


def local_terms(
    expected: Callable, rows: Any, mean: jax.Array, var: jax.Array
) -> tuple[jax.Array, ...]:
    """Each row's expected log likelihood, and the precision and shift of the Gaussian like it."""
    values, pull_back = jax.vjp(lambda *f: expected(rows, *f), mean, var)
    in_mean, in_var = pull_back(jnp.ones_like(values))
    precision = (-2 * in_var / mean.shape[1]).clip(0)
    return values, precision, in_mean + precision[:, None] * mean


@jax.jit
def blend(old: Sites, new: Sites, share: Any) -> Sites:
    return jax.tree.map(lambda a, b: a + share * (b - a), old, new)


class Running(NamedTuple):
    """What mini-batches have taught so far: the data's share of the belief about a basis.

    That share, and not the belief, is carried from step to step, so that a change of the kernel
    does not spoil it. Adam, Chang, Khan and Solin 2021, arXiv:2111.03412.
    """

    basis: Basis
    level: jax.Array  # the prior mean at the basis's points
    sites: Sites

    @classmethod
    def start(cls, kernel: Kernel, points: Inputs, level: Any, outputs: int) -> Running:
        sites = Sites.none(count_rows(points), outputs)
        return cls(Basis(kernel, points), sites.shift + level, sites)

    def step(
        self, model: Any, inducing: tuple[Inputs, Callable], batch: Any, n: Any, rate: Any
    ) -> tuple[jax.Array, Running]:
        """The bound for each of n rows as a batch estimates it, and a natural-gradient step.

        `inducing` is the points, and the prior mean as a function of points. `batch` is inputs, and
        the model's `observations` of them.
        """
        (points, level_at), (x, seen), zeros = inducing, batch, 0 * self.level
        basis = Basis(model.kernel, points)
        rise = matmul(self.basis.inverse_root.T, level_at(self.basis.points) - self.level)
        old = Sites(self.sites.precision, self.sites.shift - matmul(self.sites.precision, rise))
        old = old.through(self.basis.change_to(basis, model.kernel))
        belief, (features, missed) = old.belief(), basis.features(model.kernel, x)
        mean, var = belief.at(features)
        values, *own = local_terms(model.expected_log_likelihood, seen, mean, var + missed)
        sites = Sites.of(features, *(term * n / len(values) for term in own))
        learned = Running(basis, zeros + level_at(points), blend(old, sites, rate))
        return values.mean() - belief.divergence() / n, learned
