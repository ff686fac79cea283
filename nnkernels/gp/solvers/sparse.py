"""Approximations that see the data through m inducing points, in n m² operations."""

import abc
import functools
import numbers
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp

from nnkernels.checks import Inputs, as_constant, as_count, as_inputs, as_inputs_like, error_if
from nnkernels.gp import cholesky as factor
from nnkernels.gp.prediction import in_blocks
from nnkernels.gp.solvers import inducing
from nnkernels.gp.solvers.base import Problem, Solution, Solver, gaussian_evidence
from nnkernels.gp.solvers.inducing import Basis
from nnkernels.kernels.base import Kernel
from nnkernels.precision import matmul

TOO_SHARP = "noise_var is too small beside the kernel for this approximation. Raise it."


class Sites(NamedTuple):
    """What data add to the precision of the features' weights, and to precision times mean."""

    precision: jax.Array
    shift: jax.Array

    @classmethod
    def none(cls, features: int, outputs: int) -> Sites:
        return cls(jnp.zeros((features, features)), jnp.zeros((features, outputs)))

    @classmethod
    def of(cls, features: jax.Array, precision: jax.Array, shift: jax.Array) -> Sites:
        """From each row's terms for its own latent value."""
        return cls(matmul(features.T * precision, features), matmul(features.T, shift))

    def through(self, change: jax.Array) -> Sites:
        """For the features that are these times `change`."""
        return Sites(matmul(change.T, matmul(self.precision, change)), matmul(change.T, self.shift))

    @jax.jit
    def belief(self) -> "Belief":
        upper = factor.cholesky(self.precision, 1.0)
        root = factor.whiten(upper, jnp.eye(len(upper))).T
        return Belief(factor.solve(upper, self.shift), root, factor.log_determinant(upper))


class Belief(NamedTuple):
    """Weights of the features, a priori standard normal, as N(mean, root rootᵀ) for each output."""

    mean: jax.Array
    root: jax.Array
    log_precision: jax.Array  # of the determinant

    @jax.jit
    def at(self, features: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The mean and the variance of features @ weights."""
        return matmul(features, self.mean), (matmul(features, self.root) ** 2).sum(1)

    def divergence(self) -> jax.Array:
        """Kullback and Leibler's, from the prior."""
        count, outputs = self.mean.shape
        spread = (self.root**2).sum() - count + self.log_precision
        return ((self.mean**2).sum() + outputs * spread) / 2


class Sparse(Solver):
    """The base class. `inducing` is a number of points to choose, or the inputs themselves."""

    adapts = True
    resolution = 1e-3
    missed_is_noise: ClassVar[bool] = False
    count: int | None = eqx.field(static=True)
    points: Inputs | None

    def __init__(self, inducing: Any):
        if isinstance(inducing, numbers.Number):
            self.count, self.points = as_count(inducing, "inducing"), None
        else:
            given = as_inputs(inducing, "inducing")
            self.count, self.points = None, jax.tree.map(lambda leaf: leaf.copy(), given)

    def inducing_points(self, kernel: Kernel, x: Inputs) -> Inputs:
        if self.count is None:
            return as_inputs_like(self.points, "inducing", x, "x")
        return inducing.choose(kernel, x, self.count)

    def anchor(self, problem: Problem) -> Inputs:
        return self.inducing_points(problem.kernel, problem.x)

    def solve(self, problem: Problem, anchor: Inputs) -> Regressed:
        problem, basis = self.noisy(problem), Basis(problem.kernel, anchor)
        kernel, x, y, _ = problem
        sites, sums = basis.total(
            functools.partial(_terms, self.missed_is_noise),
            (Sites.none(basis.size, y.shape[1]), jnp.zeros(2)),
            *(kernel, x, y, problem.noises),
        )
        belief = sites.belief()
        fit = sums[0] - (sites.shift * belief.mean).sum()
        evidence = gaussian_evidence(fit, sums[1] + belief.log_precision, y.shape)
        belief = error_if(belief, ~jnp.isfinite(belief.log_precision), TOO_SHARP)
        return Regressed.of(basis, belief, evidence, self.missed_is_noise)


class VFE(Sparse):
    """The collapsed variational bound: log N(y; Q + noise) - Σ (K - Q)ᵢᵢ / (2 noiseᵢ).

    Q is the Nyström approximation of K. Titsias 2009, Variational Learning of Inducing Variables in
    Sparse Gaussian Processes.
    """

    def __init__(self, inducing: Any = 500):  # type checkers would take the fields for arguments
        super().__init__(inducing)


class FITC(Sparse):
    """The model whose covariance is Q + diag(K - Q) + noise.

    Snelson and Ghahramani 2006, Sparse Gaussian Processes using Pseudo-inputs.
    """

    missed_is_noise = True

    def __init__(self, inducing: Any = 500):
        super().__init__(inducing)


class SVI(Sparse):
    """VFE's bound, which `fit` climbs by mini-batches, moving the inducing points too.

    Conditioning takes the bound's optimum, in one pass. Hensman, Fusi and Lawrence 2013,
    arXiv:1309.6835.
    """

    batch_size: int = eqx.field(static=True)
    learning_rate: float = eqx.field(static=True)

    def __init__(self, inducing: Any = 256, batch_size: int = 1024, learning_rate: float = 0.1):
        super().__init__(inducing)
        self.batch_size = as_count(batch_size, "batch_size")
        self.learning_rate = as_constant(learning_rate, "learning_rate")


class Projected(Solution):
    """The solution that a belief about a basis gives. `evidence` may be a bound."""

    basis: Basis
    belief: Belief
    evidence: jax.Array

    @classmethod
    def of(cls, basis: Basis, belief: Belief, *others: Any) -> Self:
        return cls(basis.points, matmul(basis.inverse_root, belief.mean), basis, belief, *others)

    @jax.jit
    def explained(self, cross: jax.Array) -> tuple[jax.Array, jax.Array]:
        features, root = matmul(cross, self.basis.inverse_root).T, self.belief.root
        return features, features - matmul(root, matmul(root.T, features))

    def smoother(self, problem: Problem, x: Inputs, cross: jax.Array) -> jax.Array:
        """The posterior covariance of a row's features with x's, times that row's precision."""
        features, root = matmul(cross, self.basis.inverse_root).T, self.belief.root
        directions = matmul(root, matmul(root.T, features))

        def at(block: Any) -> jax.Array:
            own, missed = self.basis.features(problem.kernel, block[0])
            return matmul(own, directions) * self.precisions(own, missed, *block[1:])[:, None]

        return in_blocks(at, (problem.x, problem.residual, problem.noises), self.support)

    @abc.abstractmethod
    def precisions(self, features: Any, missed: Any, y: Any, noise: Any) -> jax.Array:
        """What each of these training rows adds to the precision of its own latent value."""

    def log_evidence(self, problem: Problem) -> jax.Array:
        return self.evidence


class Regressed(Projected):
    missed_is_noise: bool = eqx.field(static=True)

    def precisions(self, features: Any, missed: Any, y: Any, noise: Any) -> jax.Array:
        return 1 / (noise + self.missed_is_noise * missed)

    def held_out(self, problem: Problem) -> tuple[jax.Array, jax.Array]:
        """With the inducing points kept."""

        def at(block: Any) -> tuple[jax.Array, jax.Array]:
            x, y, noise = block
            features, missed = self.basis.features(problem.kernel, x)
            mean, var = self.belief.at(features)
            others = 1 - var * self.precisions(features, missed, y, noise)
            return (y - mean) / others[:, None], var / others + missed + noise

        return in_blocks(at, (problem.x, problem.residual, problem.noises), self.support)


@functools.partial(jax.jit, static_argnums=0)
def _terms(missed_is_noise: bool, features: Any, missed: Any, real: Any, y: Any, noise: Any) -> Any:
    """A block's sites, and its shares of the evidence's quadratic form and of its other terms."""
    seen = noise + missed if missed_is_noise else noise
    precision = real / seen
    rest = real * jnp.log(seen) + (0 if missed_is_noise else precision * missed)
    sums = jnp.stack([(precision[:, None] * y**2).sum(), rest.sum()])
    return Sites.of(features, precision, precision[:, None] * y), sums
