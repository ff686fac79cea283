"""Activations against quadrature, at small and large variances."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import nnkernels as nk
from tests.architectures import normal
from tests.catalogue import activations
from tests.comparisons import everyday

ACTIVATIONS = activations()
CORRELATIONS = np.array([1, 0.9999, 0.9, 0.2, -0.7, -1])


@functools.cache
def graded_rule(cuts, order=10):
    """Gauss-Legendre on panels that shrink geometrically towards 0, for the interval (0, 1)."""
    edges = np.r_[0, np.geomspace(1e-5, 0.25, cuts), 0.4, 0.55, 0.7, 0.85, 1]
    nodes, weights = np.polynomial.legendre.leggauss(order)
    half = np.diff(edges)[:, None] / 2
    return (edges[:-1, None] + half * (nodes + 1)).ravel(), (half * weights).ravel()


def quadrature(activation, var1, var2, correlation):
    """Both expectations in polar coordinates, with the angle cut wherever u or v changes sign."""
    nodes, weights = graded_rule(16)
    theta = np.arccos(correlation)
    arcs = [(0, theta), (theta, np.pi), (np.pi, np.pi + theta), (np.pi + theta, 2 * np.pi)]
    angles = np.concatenate(
        [np.r_[a + (b - a) * nodes / 2, b - (b - a) * nodes / 2] for a, b in arcs]
    )
    shares = np.concatenate([np.tile((b - a) * weights / 2, 2) for a, b in arcs]) / (2 * np.pi)
    radii = 12 * nodes[:, None]
    mass = 12 * weights[:, None] * radii * np.exp(-(radii**2) / 2) * shares
    u, v = np.sqrt(var1) * radii * np.sin(angles), np.sqrt(var2) * radii * np.sin(angles - theta)
    first, second = (np.array(jax.jvp(activation, (x,), (np.ones_like(x),))) for x in (u, v))
    return (mass * first * second).sum((1, 2))


def relative_error(activation, var1, var2):
    own1, own2 = (activation.statistics(jnp.full(len(CORRELATIONS), var)) for var in (var1, var2))
    ours = np.transpose(
        activation.dual(jnp.asarray(CORRELATIONS * np.sqrt(var1 * var2)), own1, own2)
    )
    truth = np.array([quadrature(activation, var1, var2, c) for c in CORRELATIONS])
    scale = np.sqrt(quadrature(activation, var1, var1, 1) * quadrature(activation, var2, var2, 1))
    return (np.abs(ours - truth) / scale).max()


@pytest.mark.parametrize(
    "name",
    everyday(["Tanh", "Sigmoid", "Silu", "Softplus", "Elu", "Gelu"], ["Tanh", "Silu", "Gelu"]),
)
def test_accuracy_at_all_variances(name):
    activation = ACTIVATIONS[name]()
    pairs = [(1e-3, 1e-3), (0.1, 1.0), (1e-3, 1e3), (10.0, 30.0), (1e3, 1e3)]
    error = max(relative_error(activation, *pair) for pair in pairs)
    assert error <= getattr(activation, "error", 1e-10) <= 1e-6


@pytest.mark.parametrize(
    "fn", [lambda x: x**3 - x, jax.nn.relu, lambda x: x * x + jnp.tanh(x + 0.5), jax.lax.sin]
)
def test_any_function(fn):
    assert relative_error(nk.Activation(fn), 0.3, 2.0) < 1e-6


def between_cuts(cuts):
    """Gauss-Legendre for a standard normal, on panels that end at `cuts`. Each row has its own."""
    grid = np.broadcast_to(np.linspace(-9, 9, 13), (*cuts.shape[:-1], 13))
    edges = np.sort(np.concatenate([grid, cuts.clip(-9, 9)], -1))[..., None]
    (nodes, weights), half = np.polynomial.legendre.leggauss(16), np.diff(edges, axis=-2) / 2
    z = edges[..., :-1, :] + half * (nodes + 1)
    mass = half * weights * np.exp(-z * z / 2) / np.sqrt(2 * np.pi)
    return (own.reshape(*cuts.shape[:-1], -1) for own in (z, mass))


SPLINES = {
    "relu6": (jax.nn.relu6, [0, 6]),
    "hard tanh": (jax.nn.hard_tanh, [-1, 1]),
    "hard swish": (jax.nn.hard_swish, [-3, 3]),
    "Huber": (lambda x: jnp.where(abs(x) < 1, x * x / 2, abs(x) - 0.5), [-1, 1]),
    "both on one side": (lambda x: jnp.clip(x, -3, -2), [-3, -2]),
}


@pytest.mark.parametrize("name", everyday(SPLINES, ["hard swish"]))
def test_kinks_away_from_zero(name):
    fn, knots = SPLINES[name]
    activation, knots = nk.Activation(fn), np.array(knots)
    both = jax.jit(lambda x: jnp.stack(jax.jvp(fn, (x,), (jnp.ones_like(x),))))
    dual = jax.jit(lambda c, *own: activation.dual(c, *map(activation.statistics, own)))
    for std1, std2, rho in [(1, 2, 0.9), (3, 3, 1), (3, 3, -1), (30, 5, -0.3), (0.1, 2, 0.5)]:
        u, outer = between_cuts(np.r_[knots / std1, knots / std2 / rho])
        sine = np.sqrt(1 - rho**2)
        rest, inner = between_cuts((knots / std2 - rho * u[:, None]) / max(sine, 1e-9))
        given_u = (both(std2 * (rho * u[:, None] + sine * rest)) * inner).sum(-1)
        ours = dual(*np.array([[rho * std1 * std2], [std1**2], [std2**2]], float))
        assert_allclose(np.ravel(ours), (both(std1 * u) * given_u) @ outer, rtol=1e-9, atol=1e-13)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["relu6", "hard swish"])
def test_a_splines_gradient_matches_differences(name):
    x = 3 * normal(0, 4, 3)

    @jax.jit
    def total(w_std):
        net = nk.architectures.mlp(2, nk.Activation(SPLINES[name][0]), w_std=w_std, b_std=0.5)
        return jnp.array(net.kernels(x, np.r_[x, -x])).sum()

    assert_allclose(jax.grad(total)(1.5), (total(1.5001) - total(1.4999)) / 2e-4, rtol=1e-5)


@pytest.mark.exhaustive
def test_a_spline_keeps_its_digits_for_close_inputs_at_a_large_variance():
    """There hard swish is within 1e-8 of the ReLU."""
    var = jnp.full(50, 1e8)

    @jax.jit
    def product(activation):
        own = activation.statistics(var)
        return activation.dual(var * (1 - np.geomspace(1e-9, 0.1, 50)), own, own)[0]

    swish = nk.Activation(jax.nn.hard_swish)
    assert_allclose(product(swish), product(nk.Relu()), rtol=swish.error)


@pytest.mark.exhaustive
def test_softsign():
    assert relative_error(nk.Activation(jax.nn.soft_sign), 0.3, 200.0) < 1e-6


@pytest.mark.parametrize("fn", [jnp.sign, lambda x: x * (x > 1), jnp.log])
def test_a_function_that_cannot_be_resolved_is_refused(fn):
    with pytest.raises(ValueError, match="cannot resolve"):
        nk.Activation(fn)


def test_a_function_that_mixes_entries_is_refused():
    with pytest.raises(ValueError, match="each entry alone"):
        nk.Activation(jax.nn.softmax)


def test_a_series_refuses_variances_beyond_its_range(caplog):
    activation = ACTIVATIONS["Series"]()
    with pytest.raises(ValueError, match=r"^This Activation is resolved only up to a variance"):
        nk.Sequential(nk.Dense(), activation).kernels([[2 * activation.max_variance**0.5]])
    assert not caplog.records


@pytest.mark.parametrize("name", everyday(ACTIVATIONS, ["Step", "Gelu", "Gabor", "Cos", "Series"]))
def test_zero_and_repeated_rows(name):
    """The kernels are φ(0)² at zero, a copy changes nothing, and all gradients are finite."""
    activation = ACTIVATIONS[name]()
    x = jnp.asarray(np.r_[np.zeros((1, 3)), normal(0, 1, 3), normal(0, 1, 3), -normal(0, 1, 3)])

    @jax.jit
    @functools.partial(jax.grad, argnums=(0, 1), has_aux=True)
    def slopes(net, x):
        kernels = jnp.array(net.kernels(x))
        return kernels.sum(), kernels

    gradients, kernels = slopes(nk.Sequential(nk.Dense(), activation), x)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    assert_allclose(kernels[0, 0, 0], activation(jnp.zeros(1))[0] ** 2, atol=1e-12)
    assert_allclose(kernels[:, 1, 2], kernels[:, 1, 1], rtol=1e-9)


@pytest.mark.parametrize("name", ["Tanh", "Silu", "Gelu", "Gabor", "Rbf", "Gaussian"])
def test_float32_at_extreme_variances(name):
    net = nk.Sequential(nk.Dense(), ACTIVATIONS[name]())
    x = np.array([[1e-4, 0], [1, 2], [3e3, 1e3]])
    single, double = (np.array(net.kernels(x, x, dtype=dtype)) for dtype in ("f4", "f8"))
    scale = np.sqrt(np.einsum("kii,kjj->kij", double, double))
    assert_allclose(single / scale, double / scale, atol=1e-4)


@pytest.mark.parametrize("name", ["Tanh", "Silu"])
def test_the_series_for_distant_pairs_equals_the_sum_for_close_ones(name):
    activation, cov = ACTIVATIONS[name](), jnp.array([0.5, -0.3, 0.0, 2.0])
    own = activation.statistics(jnp.full(4, 2.0))
    distant = jax.tree.map(lambda leaf: leaf[:3], own)
    both = np.array(activation.dual(cov, own, own))
    assert_allclose(activation.dual(cov[:3], distant, distant), both[:, :3], atol=1e-13)


def test_flaxs_default_gelu_holds_at_every_variance():
    assert nk.Gelu(approximate=True).approximation.max_variance == np.inf


@pytest.mark.exhaustive
@pytest.mark.parametrize("fn", [lambda x: 1 / jnp.cosh(x), lambda x: 1 - jnp.tanh(x) ** 2])
def test_a_bump_holds_at_moderate_variances(fn):
    assert max(relative_error(nk.Activation(fn), var, 900.0) for var in (0.3, 900.0)) < 1e-6


def test_a_formula_with_one_result_is_refused():
    class Half(nk.Sign):
        def dual(self, cov, first, second):
            return cov

    with pytest.raises(TypeError, match="two arrays"):
        nk.Sequential(nk.Dense(), Half()).kernels(np.eye(2))


@pytest.mark.exhaustive
def test_a_spline_has_a_shorter_range_with_64_bit_mode_off():
    net, x = nk.Sequential(nk.Dense(), nk.Activation(jax.nn.hard_tanh)), normal(0, 4, 3)
    double = net.kernels(3 * x)
    with jax.enable_x64(False):
        assert_allclose(net.kernels(3 * x), double, atol=1e-4)
        with pytest.raises(ValueError, match="resolved only up to"):
            net.kernels(100 * x)
