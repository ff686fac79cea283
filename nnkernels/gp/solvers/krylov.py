"""Conjugate gradients on many vectors at once, which also give a log-determinant.

One product with the kernel serves all vectors and both results, and need not be JAX code. Gardner
et al. 2018, arXiv:1809.11165; Wenger et al. 2022, arXiv:2107.00243.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.checks import error_if, is_traced
from nnkernels.gp import cholesky as factor
from nnkernels.loops import repeat
from nnkernels.precision import matmul

# log λ = ∫ (1 / (1 + s) - 1 / (λ + s)) ds, by the trapezoidal rule in log s.
SHIFT_GAP = 0.75
SHIFTS = np.exp(np.arange(-36, 45, SHIFT_GAP))[:, None]


class Preconditioner(eqx.Module):
    """P = F Fᵀ + diag(rest), which is inverted by Woodbury's identity."""

    features: jax.Array
    rest: jax.Array
    upper: jax.Array

    def __init__(self, features: jax.Array, rest: jax.Array):
        self.features, self.rest, self.upper = features, rest, _inner_factor(features, rest)

    def __call__(self, v: jax.Array) -> jax.Array:
        return matmul(self.features, matmul(self.features.T, v)) + self.rest[:, None] * v

    @jax.jit
    def solve(self, v: jax.Array) -> jax.Array:
        inner = matmul((v / self.rest[:, None]).T, self.features).T
        return (v - matmul(self.features, factor.solve(self.upper, inner))) / self.rest[:, None]

    @functools.partial(jax.jit, static_argnums=1)
    def draw(self, count: int) -> jax.Array:
        """Columns with covariance P. They are the same at every call, so `fit` sees no jumps."""
        n, rank = self.features.shape
        signs = jax.random.rademacher(jax.random.key(0), (n + rank, count), self.rest.dtype)
        return jnp.sqrt(self.rest)[:, None] * signs[:n] + matmul(self.features, signs[n:])

    def log_determinant(self) -> jax.Array:
        return jnp.log(self.rest).sum() + factor.log_determinant(self.upper)


@jax.jit
def _inner_factor(features: jax.Array, rest: jax.Array) -> jax.Array:
    return factor.cholesky(matmul(features.T / rest, features), 1.0)


class System(eqx.Module):
    """A = K + diag(noise), where `product(v)` is K v."""

    product: Callable[[jax.Array], jax.Array]
    noise: jax.Array
    preconditioner: Preconditioner
    tolerance: float = eqx.field(static=True)
    steps: int = eqx.field(static=True)

    def __call__(self, v: jax.Array) -> jax.Array:
        return self.product(v) + self.noise[:, None] * v

    def solve(self, right: jax.Array) -> jax.Array:
        return self._solve(right)[0]

    def evidence_terms(self, y: jax.Array, probes: int) -> tuple[jax.Array, jax.Array]:
        """yᵀ A⁻¹ y + outputs * log det A, and its standard error."""
        draws, outputs = self.preconditioner.draw(probes), y.shape[1]
        solved, logs = self._solve(jnp.hstack([y, draws]))
        logs = jax.lax.stop_gradient(logs[outputs:])
        terms = _with_slopes(self, y, solved, self.preconditioner.solve(draws))
        volume = self.preconditioner.log_determinant() + logs.mean()
        return terms + outputs * volume, outputs * logs.std(ddof=1) / np.sqrt(probes)

    def _solve(self, right: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A⁻¹ right and, for each column z of covariance P, an estimate of log det P⁻¹A."""
        if not is_traced(self, right):
            return _iterate(self, right, traced=False)
        fixed = jax.lax.stop_gradient(self)
        return jax.lax.custom_linear_solve(
            self, right, lambda _, b: _iterate(fixed, b, traced=True), symmetric=True, has_aux=True
        )


@jax.custom_jvp
def _with_slopes(system: System, y: jax.Array, solved: jax.Array, whitened: jax.Array) -> jax.Array:
    """yᵀ A⁻¹ y, with the slope of that plus outputs * log det P⁻¹A, and no further solve."""
    return (y * solved[:, : y.shape[1]]).sum()


@_with_slopes.defjvp
def _with_slopes_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """d log det A = E[(A⁻¹z)ᵀ dA P⁻¹z]. Taking the same for P away removes most of the noise."""
    system, y, solved, whitened = primals
    outputs, probes = y.shape[1], whitened.shape[1]
    weights, share = solved[:, :outputs], whitened * outputs / probes

    def form(system: System, y: jax.Array) -> jax.Array:
        in_a = (solved * system(jnp.hstack([-weights, share]))).sum()
        return 2 * (y * weights).sum() + in_a - (share * system.preconditioner(whitened)).sum()

    return _with_slopes(*primals), jax.jvp(form, (system, y), tangents[:2])[1]


class _State(NamedTuple):
    solution: jax.Array
    residual: jax.Array
    direction: jax.Array
    energy: jax.Array  # rᵀ P⁻¹ r
    active: jax.Array
    # For each shift s, the LDLᵀ recurrence of the Lanczos matrix T + s, and e₁ᵀ (T + s)⁻¹ e₁.
    excess: jax.Array
    reach: jax.Array
    resolvent: jax.Array


def _iterate(system: System, right: jax.Array, traced: bool) -> tuple[jax.Array, jax.Array]:
    eps = float(jnp.finfo(right.dtype).eps)
    tolerance = max(system.tolerance, 10 * eps)
    scales, start = _start(system.preconditioner, right)
    end = repeat(
        lambda s: _step(s, system(s.direction), system.preconditioner, tolerance),
        start,
        lambda s: s.active.any(),
        system.steps,
        traced,
        "Conjugate gradients",
    )
    # The recurrence can drift from the true residual, so that has the last word.
    miss, solution, logs = _finish(start, end, system(end.solution), scales)
    message = (
        f"Conjugate gradients did not reach a relative residual of {tolerance:g} in "
        f"{system.steps} steps{'' if is_traced(miss) else f', only {miss:.1e}'}. Raise noise_var, "
        "or the solver's steps, rank or tolerance. With too little noise the targets may lie "
        "outside what the kernel can fit, or the kernel may not be positive semi-definite."
    )
    bad = ~(miss <= max(2 * tolerance, eps**0.4)) | end.active.any()
    return error_if((solution, logs), bad, message, ArithmeticError)


@jax.jit
def _start(preconditioner: Preconditioner, right: jax.Array) -> tuple[jax.Array, _State]:
    """Columns are scaled to length 1, in two steps so that no square leaves the number range."""
    largest = jnp.where(active := right.any(0), jnp.abs(right).max(0), 1)
    lengths = jnp.where(active, jnp.linalg.norm(right / largest, axis=0), 1)
    residual = right / largest / lengths
    direction, ones = preconditioner.solve(residual), jnp.ones((len(SHIFTS), right.shape[1]))
    recurrence = (a.astype(right.dtype) for a in (SHIFTS * ones, ones, 0 * ones))
    energy = (residual * direction).sum(0)
    return largest * lengths, _State(0 * right, residual, direction, energy, active, *recurrence)


@jax.jit
def _step(s: _State, image: jax.Array, preconditioner: Preconditioner, tolerance: Any) -> _State:
    curvature = (s.direction * image).sum(0)
    moving = s.active & (curvature > 0)
    length = jnp.where(moving, s.energy / curvature, 1)
    residual = s.residual - moving * length * image
    whitened = preconditioner.solve(residual)
    energy = (residual * whitened).sum(0)
    turn = jnp.where(moving, energy / s.energy, 0)
    pivot = 1 + length * s.excess
    return _State(
        s.solution + moving * length * s.direction,
        residual,
        whitened + turn * s.direction,
        energy,
        moving & (jnp.linalg.norm(residual, axis=0) > tolerance),
        SHIFTS.astype(pivot.dtype) + turn * s.excess / pivot,
        s.reach * turn / pivot**2,
        s.resolvent + moving * s.reach * length / pivot,
    )


@jax.jit
def _finish(start: _State, end: _State, image: jax.Array, scales: jax.Array) -> tuple[Any, ...]:
    miss = jnp.linalg.norm(start.residual - image, axis=0).max()
    shifts = SHIFTS.astype(image.dtype)
    logs = SHIFT_GAP * (shifts * (1 / (1 + shifts) - end.resolvent)).sum(0)
    return miss, end.solution * scales, logs * start.energy * scales**2
