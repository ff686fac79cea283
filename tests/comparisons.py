"""What it means to match neural-tangents, and to match finite networks."""

import jax
import numpy as np
import pytest

import nnkernels as nk
from benchmarks import peer


def expected(net, x1, x2):
    return jax.jit(lambda a, b: tuple(peer.kernel_fn(net)(a, b, ("nngp", "ntk"))))(x1, x2)


def assert_close(ours, theirs, tolerance=1e-10):
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max(), equal_nan=False)


def assert_reached_by_wide_networks(net, x, limit, width=64, draws=1500):
    """Within four standard errors, once the bias of order 1 / width is extrapolated away.

    The same check must reject a limit that is 4% off.
    """
    options = {"draws": draws, "dtype": "f4", "method": "networks"}
    narrow, wide = (
        np.array(nk.monte_carlo(net, x, width=w, key=jax.random.key(w), **options))
        for w in (width // 4, width)
    )
    mean, stderr = (4 * wide[:2] - narrow[:2]) / 3, np.hypot(4 * wide[2:], narrow[2:]) / 3
    limit = np.array(limit)
    if len(limit) == 4:  # it was sampled
        stderr = np.hypot(stderr, limit[2:])
    stderr += 1e-6 * np.abs(mean).max()  # float32's rounding
    right, *wrong = ((np.abs(mean - f * limit[:2]) / stderr).max() for f in (1, 1.04, 0.96))
    assert right < 4 < max(wrong), (right, wrong)


def everyday(values, chosen):
    """Parameters for a test, of which `make test` runs only the `chosen`."""
    return [pytest.param(v, marks=[] if v in chosen else [pytest.mark.exhaustive]) for v in values]
