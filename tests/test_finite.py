"""Finite networks: against Flax's layers, against Jacobians, and against the limit."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import nnkernels as nk
from nnkernels.finite.draws import DrawJob
from nnkernels.limit import tiles
from tests.architectures import OPENING, RELU1, RandomNetwork, mlp, normal
from tests.comparisons import assert_reached_by_wide_networks, everyday

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [((3,), 1, "CIRCULAR"), ((2, 3), (2, 1), "SAME"), ((2, 1, 3), 2, "VALID")],
)
def test_conv_is_a_scaled_flax_conv(window, strides, padding):
    x = normal(0, 2, *[5] * len(window), 3)
    model = nk.Conv(window, strides=strides, padding=padding, w_std=1.5, b_std=0.3).finite(1, 4)
    variables = model.init(KEY, x)
    params = variables["params"]["Conv_0"]
    scale = 1.5 / np.sqrt(3 * np.prod(window))
    scaled = {"kernel": scale * params["kernel"], "bias": 0.3 * params["bias"]}
    expected = nn.Conv(4, window, strides, padding).apply({"params": scaled}, x)
    assert_allclose(model.apply(variables, x), expected, atol=1e-12)


def test_widths_and_types():
    net = nk.Sequential(nk.Dense(width_factor=2), nk.Relu(), nk.Dense(), nk.Relu(), nk.Dense())
    params = net.finite(8, 3, dtype=np.float32).init(KEY, np.ones((1, 5)))["params"]
    assert [layer["kernel"].shape for layer in params.values()] == [(5, 16), (16, 8), (8, 3)]
    assert all(leaf.dtype == np.float32 for leaf in jax.tree.leaves(params))


@pytest.mark.parametrize(("width", "side"), [(2, 100), (24, 2)])
def test_a_draws_ntk_is_the_product_of_jacobians(width, side, tile_side):
    tile_side(side)
    x = normal(0, 3, 2, 2, 2)
    job = jax.jit(
        lambda: DrawJob.draw(OPENING, width, KEY, (x, np.arange(3)), np.float64, nk.Kernels._fields)
    )()
    jacobians = jax.jit(jax.jacrev(OPENING.finite(width).apply))(job.params, x)
    flat = jnp.hstack([leaf.reshape(3, -1) for leaf in jax.tree.leaves(jacobians)])
    assert_allclose(
        jax.jit(tiles.pairwise)(job, (x, np.arange(3)), None)[1], flat @ flat.T, rtol=1e-10
    )


@pytest.mark.parametrize("seed", everyday([None, 0, 1, 2, 3], [None]), ids=lambda s: f"seed {s}")
def test_wide_networks_reach_the_limit(seed):
    sample = None if seed is None else RandomNetwork(seed)
    net, example = (sample.net, sample.example) if sample else (OPENING, (4, 4, 2))
    x = normal(0, 2, *example)
    assert_reached_by_wide_networks(net, x, net.kernels(x))


@pytest.mark.exhaustive
def test_the_bias_falls_with_width():
    """A saturating activation makes the bias large enough to measure in few draws."""
    net, x = mlp(3, nk.Erf), normal(0, 2, 3)
    exact = np.array(net.kernels(x))
    narrow, wide = (
        np.array(nk.monte_carlo(net, x, width=width, draws=2000, key=KEY)) for width in (2, 32)
    )
    assert (np.abs(narrow[:2] - exact) / narrow[2:]).max() > 4
    assert np.abs(wide[:2] - exact).max() < np.abs(narrow[:2] - exact).max() / 2


def test_a_network_that_does_not_end_in_dense():
    net, x = (
        nk.Sequential(nk.Dense(), nk.Residual(nk.Erf(), nk.Dense()), nk.Relu()),
        normal(0, 2, 3),
    )
    assert_reached_by_wide_networks(net, x, net.kernels(x))


def test_monte_carlo_summarises_its_draws():
    x1, x2, options = normal(0, 3, 2), normal(1, 4, 2), {"width": 8, "key": KEY}
    draws = np.array(list(nk.kernel_draws(mlp(2), x1, x2, draws=5, **options)))
    expected = [*draws.mean(0), *draws.std(0, ddof=1) / np.sqrt(5)]
    assert_allclose(nk.monte_carlo(mlp(2), x1, x2, draws=5, **options), expected, rtol=1e-10)
    assert np.isinf(nk.monte_carlo(mlp(2), x1, x2, draws=1, **options).ntk_stderr).all()


def test_ensembles_fit_with_any_optimiser():
    x, y = normal(0, 5, 2), normal(1, 5)
    tuned = jax.tree.map(jnp.asarray, mlp(1))  # as a gradient step leaves it
    ensemble = nk.train_ensemble(
        tuned.finite(64), x, y, optimizer=optax.adam(0.05), steps=600, members=3, key=KEY
    )
    assert_allclose(ensemble.predict(x), [y] * 3, atol=0.02)
    assert_allclose(ensemble.losses[:, 0], ((ensemble.predict_initial(x) - y) ** 2).mean(1) / 2)
    assert len(set(ensemble.losses[:, 0].tolist())) == 3


def test_outputs_must_match_the_targets():
    with pytest.raises(ValueError, match=r"\(5, 1\), but y has shape \(5, 3\)"):
        nk.train_ensemble(
            RELU1.finite(4),
            np.ones((5, 2)),
            np.ones((5, 3)),
            optimizer=optax.sgd(1),
            steps=1,
            members=1,
            key=KEY,
        )
