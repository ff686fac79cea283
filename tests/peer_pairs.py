"""The same program on neural-tangents and on the drop-in."""

import jax
import numpy as np

from benchmarks import peer
from nnkernels import nt

THEIRS, OURS = peer.load("stax"), nt.stax
KEY = jax.random.PRNGKey(0)


def assert_same_trees(ours, theirs, tolerance=1e-8):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(a, b, 0, tolerance * np.abs(b).max(), equal_nan=False)


def assert_same_kernels(ours, theirs, tolerance=1e-8):
    """neural-tangents may leave its spatial axes reversed, and says so."""
    theirs = theirs.reverse() if theirs.is_reversed else theirs
    for name in ("nngp", "ntk", "cov1", "cov2"):
        if getattr(theirs, name) is not None and name == "ntk" and not theirs.ntk.ndim:
            assert not np.any(ours.ntk)
        else:
            assert_same_trees(getattr(ours, name), getattr(theirs, name), tolerance)
    for name in ("shape1", "shape2", "x1_is_x2", "diagonal_batch"):
        assert getattr(ours, name) == getattr(theirs, name), name


def assert_same_network(build, x1, x2, finite=True, pattern=None, tolerance=1e-8, **options):
    """Parameters, outputs and kernels."""
    ours, theirs = build(OURS), build(THEIRS)
    paired = options | ({} if pattern is None else {"pattern": pattern})
    assert_same_kernels(
        ours[2](x1, x2, **paired),
        jax.jit(lambda a, b: theirs[2](a, b, **paired))(x1, x2),
        tolerance,
    )
    if finite:
        shape = jax.tree.map(np.shape, x1)
        options |= {} if pattern is None else {"pattern": pattern[0]}

        def run(stax, init_fn, apply_fn):
            output_shape, params = init_fn(KEY, shape)
            return output_shape, params, stax.unmask_fn(apply_fn)(params, x1, rng=KEY, **options)

        results = (
            jax.jit(lambda s=s, n=n: run(s, *n[:2]))() for s, n in ((OURS, ours), (THEIRS, theirs))
        )
        assert_same_trees(*results)
