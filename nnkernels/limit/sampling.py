"""Integrates a layer that has no closed form by sampling its Gaussian input, at infinite width.

The layer's kernels are products of random features: its outputs for the NNGP, and for the NTK their
changes along a tangent whose covariance is the input's NTK.
"""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.checks import Inputs
from nnkernels.inputs import Extras
from nnkernels.limit.jobs import Job
from nnkernels.limit.network_job import NetworkJob
from nnkernels.precision import matmul, resolve_dtype
from nnkernels.spectrum import decompose, square_root

type Arrays = tuple[jax.Array, ...]
REPLICATES = 8


class Sampled(eqx.Module):
    """The base class of sampled rules for a `Coupled` step."""

    is_sampled: ClassVar[bool] = True
    seed: Any = eqx.field(default=0, kw_only=True)

    @abc.abstractmethod
    def mask(self, extras: Extras, positions: int) -> jax.Array:
        """One input's real positions, as a vector."""

    @abc.abstractmethod
    def features(self, joint: Arrays, masks: jax.Array, key: jax.Array) -> Arrays:
        """For each kernel, features shaped (inputs, positions, samples) that average to the result.

        The `joint` kernels have a row for each position of each input. `masks` is (inputs,
        positions).
        """

    def statistics(self, kernels: Arrays, extras: Extras) -> Any:
        mask = self.mask(extras, len(kernels[0]))
        features = self.features(kernels, mask[None], jax.random.key(self.seed))
        return kernels, mask, [(own[0] ** 2).sum(-1) for own in features]

    def pair(self, kernels: Arrays, first: Any, second: Any) -> Arrays:
        # Equal pairs get equal draws, whichever input comes first.
        weights = np.random.default_rng(0).uniform(size=kernels[0].shape).astype(kernels[0].dtype)
        swap = (first[0][0] * weights).sum() > (second[0][0] * weights).sum()

        def ordered(usual: Any, swapped: Any) -> Any:
            return jax.tree.map(lambda a, b: jnp.where(swap, b, a), usual, swapped)

        flipped = tuple(kernel.T for kernel in kernels)
        results = self._in_order(*ordered((kernels, first, second), (flipped, second, first)))
        return ordered(results, tuple(result.T for result in results))

    def _in_order(self, kernels: Arrays, first: Any, second: Any) -> Arrays:
        (own1, mask1, sizes1), (own2, mask2, sizes2) = first, second
        parts = zip(own1, kernels, own2, strict=True)
        joint = tuple(jnp.block([[a, cross], [cross.T, b]]) for a, cross, b in parts)
        features = self.features(joint, jnp.stack([mask1, mask2]), jax.random.key(self.seed))
        # An input keeps the variance that it has alone, so that correlations stay within ±1.
        return tuple(
            matmul(_resized(a, size1), _resized(b, size2).T)
            for (a, b), size1, size2 in zip(features, sizes1, sizes2, strict=True)
        )

    def batch(self, kernels: Arrays, extras: Extras) -> Arrays:
        """A whole batch's kernels, shaped (n, n, positions, positions), from one joint draw."""
        n, _, positions, _ = kernels[0].shape
        masks = jax.vmap(lambda own: self.mask(own, positions), axis_size=n)(extras)
        features = self.features(tuple(map(as_joint, kernels)), masks, jax.random.key(self.seed))
        return tuple(matmul(own[:, None], own.mT[None]) for own in features)


def as_joint(kernel: jax.Array) -> jax.Array:
    """A batch's matrices as one, with a row for each position of each input."""
    return kernel.swapaxes(1, 2).reshape(len(kernel) * kernel.shape[2], -1)


def root(cov: jax.Array) -> jax.Array:
    """The symmetric square root. Rounding, or sampling upstream, may have left `cov` indefinite."""
    wide = resolve_dtype()
    identity = jnp.eye(len(cov), dtype=wide)
    return decompose(cov.astype(wide), wide).apply(square_root, (), identity).astype(cov.dtype)


def gaussians(joint: Arrays, key: jax.Array, count: int) -> Arrays:
    """For each kernel, `count` independent columns with that covariance."""
    return tuple(
        matmul(
            root(cov), jax.random.normal(jax.random.fold_in(key, i), (len(cov), count), cov.dtype)
        )
        for i, cov in enumerate(joint)
    )


def with_tangent(fn: Any, points: list[tuple]) -> Arrays:
    """`fn` at the first arguments and, if the NTK has given second ones, its change along those."""
    return (fn(*points[0]),) if len(points) == 1 else jax.jvp(fn, points[0], points[1])


def _resized(features: jax.Array, size: jax.Array) -> jax.Array:
    found = (features**2).sum(-1)
    return features * square_root(size / jnp.where(found > 0, found, 1))[:, None]


class AveragedJob(Job):
    """The mean of a job over independent seeds, followed by standard errors if `with_errors`."""

    job: NetworkJob
    with_errors: bool = eqx.field(static=True)

    @property
    def working_entries(self) -> int:
        return self.job.working_entries

    @property
    def held_entries(self) -> int:
        return self.job.held_entries

    def prepare(self, x: Inputs) -> Any:
        return self._each(lambda job: job.prepare(x))

    def pair(self, first: Any, second: Any) -> Arrays:
        return self._summary(self._each(NetworkJob.pair, first, second))

    def diagonal(self, x: Inputs) -> Arrays:
        return self._summary(self._each(lambda job: job.diagonal(x)))

    def batch(self, x: Inputs) -> Arrays:
        return self._summary(self._each(lambda job: job.batch(x)))

    def mirror(self, result: Any) -> Any:
        return self.job.mirror(result)

    def _each(self, fn: Any, *stacked: Any) -> Any:
        def replicate(args: Any) -> Any:
            index, *rest = args

            def reseed(node: Any) -> Any:
                if not _is_rule(node):
                    return node
                return eqx.tree_at(lambda rule: rule.seed, node, node.seed + index)

            return fn(jax.tree.map(reseed, self.job, is_leaf=_is_rule), *rest)

        return jax.lax.map(jax.checkpoint(replicate), (jnp.arange(REPLICATES), *stacked))

    def _summary(self, results: Arrays) -> Arrays:
        means = tuple(result.mean(0) for result in results)
        fixed = jax.lax.stop_gradient(results)  # a deviation of 0 has no slope
        errors = tuple(result.std(0, ddof=1) / REPLICATES**0.5 for result in fixed)
        return means + errors if self.with_errors else means


def _is_rule(node: Any) -> bool:
    return isinstance(node, Sampled)
