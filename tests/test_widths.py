"""The exact sampler, sweeps over widths, Monte Carlo kernels, and the corrections in 1 / width."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import nnkernels as nk
from nnkernels.finite.draws import Draws
from tests.architectures import OPENING, mlp, normal
from tests.comparisons import everyday

KEY = jax.random.key(0)
X = normal(0, 3, 5)
NETS = {
    "erf": (mlp(3, nk.Erf), X),
    "relu": (mlp(3), np.vstack([X[:2], X[0], np.zeros(5)])),  # with a copy, and a row of zeros
    "convolutional": (OPENING, normal(1, 2, 2, 2, 2)),
}


def many_draws(net, x, width, method, count, wanted=("nngp", "ntk")):
    series = Draws(net, jax.random.key(len(method)), width, np.float64, method, wanted)
    draw = jax.jit(lambda indices: jax.lax.map(lambda i: series.pairwise(i, x, None), indices))
    return np.stack(draw(np.arange(count)), 1)


def scores(samples, expected_mean, expected_var, other=(0, 0)):
    """How many standard errors the mean and the variance lie from those expected."""
    found = summary(samples)
    expected = expected_mean, expected_var
    return [
        np.abs(value - target) / np.hypot(np.hypot(stderr, more), 1e-12)
        for (value, stderr), target, more in zip(found, expected, other, strict=True)
    ]


def summary(samples):
    parts = samples, (samples - samples.mean(0)) ** 2
    return [(part.mean(0), part.std(0) / len(part) ** 0.5) for part in parts]


@pytest.mark.parametrize("width", everyday([2, 8, 64], [2]))
@pytest.mark.parametrize("name", everyday(NETS, ["erf"]))
def test_the_sampler_has_the_distribution_of_real_networks(name, width):
    net, x = NETS[name]
    count = 80_000 if width == 2 else 20_000
    real, sampled = (many_draws(net, x, width, m, count) for m in ("networks", "sampler"))
    expected, errors = zip(*summary(real), strict=True)
    assert np.max(scores(sampled, *expected, errors)) < 4
    if name == "erf":  # ReLU's heavy tails leave narrow networks too noisy for this
        assert scores(1.04 * sampled, *expected, errors)[0].max((1, 2)).min() > 4
        assert scores(1.1 * sampled, *expected, errors)[1].max((1, 2)).min() > 3


@pytest.mark.exhaustive
def test_a_width_that_no_weight_matrix_could_have():
    x1, x2 = 1e8 * X[:1], np.vstack([X, 1e-8 * X[0]])
    net = nk.architectures.mlp(3)
    found = nk.monte_carlo(net, x1, x2, width=10**6, draws=2, key=KEY)
    assert_allclose(found[:2], net.kernels(x1, x2), rtol=0.02)
    with pytest.raises(MemoryError, match="width 1,000,000"):
        nk.monte_carlo(net, x1, width=10**6, draws=2, key=KEY, method="networks")


@pytest.mark.exhaustive
def test_derivatives_pass_through_the_sampler():
    @jax.jit
    def total(x):
        return nk.monte_carlo(
            mlp(2, nk.Erf), x, width=16, draws=2, key=KEY, method="sampler"
        ).ntk.sum()

    direction = normal(1, *X.shape)
    expected = (total(X + 1e-6 * direction) - total(X - 1e-6 * direction)) / 2e-6
    assert_allclose((jax.grad(total)(X) * direction).sum(), expected, rtol=1e-5)


@pytest.mark.exhaustive
def test_the_sampler_has_a_slope_at_a_row_of_zeros():
    net, x = nk.architectures.mlp(2, nk.Erf()), np.array([[1, 0.5, -1], [0, 0, 0]])
    found = jax.grad(lambda x: nk.monte_carlo(net, x, width=4096, draws=8, key=KEY).ntk[0, 1])(x)
    assert_allclose(found, jax.grad(lambda x: net.kernels(x).ntk[0, 1])(x), rtol=0.05, atol=1e-9)


@pytest.mark.exhaustive
def test_a_sweep_finds_the_rate_and_reaches_a_precision(tmp_path):
    net = mlp(2, nk.Erf)
    sweep = nk.width_sweep(net, X, widths=[1024, 64], precision=0.004, key=KEY)
    assert sweep.reached.all() and sweep.draws[0] > 8 * sweep.draws[1]
    for kernel in (sweep.nngp, sweep.ntk):
        assert kernel.rate.low < -0.5 < kernel.rate.high < kernel.rate.low + 0.15
        norms = np.linalg.norm([kernel.stderr, kernel.mean], axis=(2, 3))
        assert (norms[0] <= 0.004 * norms[1]).all()
    predicted = nk.width_corrections(net, X).var(64).sum() ** 0.5 / np.linalg.norm(sweep.nngp.exact)
    assert abs(sweep.nngp.distance[0] - predicted) < 4 * sweep.nngp.distance_stderr[0]
    nk.plots.save(sweep.plot(), tmp_path / "sweep.png")
    with pytest.warns(UserWarning, match=r"widths \[64\]"):
        assert not nk.width_sweep(net, X, widths=[64], precision=1e-4, draws=20, key=KEY).reached


def test_a_rates_interval_covers_the_truth_as_often_as_it_says():
    widths = 2.0 ** np.arange(5, 10)
    noisy = widths**-0.5 * (1 + 0.03 * normal(0, 1000, 5))
    rates = [nk.fit_rate(widths, values, 0.03 * widths**-0.5) for values in noisy]
    assert 0.93 < np.mean([rate.low < -0.5 < rate.high for rate in rates]) < 0.98


@pytest.mark.exhaustive
def test_monte_carlo_kernels_are_one_kernel_across_calls():
    x, y = normal(0, 6, 5), normal(1, 6)
    kernel = nk.MonteCarloNTK(mlp(2), width=256, draws=3, key=KEY)
    matrix = kernel(x)
    assert_allclose(kernel(x[4:], x[:3]), matrix[4:, :3], rtol=1e-10)
    assert_allclose(matrix, nk.NTK(mlp(2))(x), rtol=0.4)
    prediction = nk.GP(kernel, 0).condition(x, y).predict(x)
    assert_allclose([prediction.mean, prediction.var], [y, 0 * y], atol=1e-9)
    with pytest.raises(nk.ArchitectureError, match="Dropout"):
        nk.MonteCarloNNGP(nk.Sequential(nk.Dense(), nk.Dropout(0.5)), width=2, draws=1, key=KEY)


def test_corrections_of_a_linear_network_are_wisharts():
    found = nk.width_corrections(nk.Sequential(nk.Dense(width_factor=2), nk.Dense()), X)
    k = X @ X.T / 5
    assert_allclose(found.var(1), (k**2 + np.outer(k.diagonal(), k.diagonal())) / 2, rtol=1e-9)
    assert_allclose(found.vertex[..., 0, 1], k.diagonal()[:, None] * k, rtol=1e-9)
    assert_allclose(found.shift, 0, atol=1e-12)


def test_the_shift_of_two_squaring_layers():
    """With K₁ = mean z⁴ for standard normal z, the next layer has E[K₂] = 3 E[K₁²]."""
    found = nk.width_corrections(nk.architectures.mlp(2, nk.Monomial(2), w_std=1), [[1.0]])
    assert_allclose(found.mean(10), 3 * (3**2 + (105 - 3**2) / 10), rtol=1e-9)


ACTIVATIONS = {"Erf": nk.Erf, "Relu": nk.Relu, "Tanh": nk.Tanh, "Gelu": nk.Gelu, "Elu": nk.Elu}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_corrections_match_sampled_networks(name):
    """The terms in 1 / width² are extrapolated away from two widths."""
    net, x = nk.architectures.mlp(3, ACTIVATIONS[name](), b_std=0.1), X[:2]
    found, count = nk.width_corrections(net, x), 60_000 if name == "Erf" else 150_000
    narrow, wide = (
        np.array(summary(many_draws(net, x, width, "sampler", count, ("nngp",))[:, 0] - found.nngp))
        * width
        for width in (24, 48)
    )
    value, stderr = 2 * wide[:, 0] - narrow[:, 0], np.hypot(2 * wide[:, 1], narrow[:, 1])
    assert (np.abs(value - np.array([found.shift, found.var(1)])) < 4 * stderr).all()
    assert (found.var(1) > 20 * stderr[1]).all()
    assert name != "Erf" or (np.abs(found.shift) > 4 * stderr[0]).any()


def test_corrections_refuse_what_they_cannot_do():
    with pytest.raises(nk.ArchitectureError, match="LayerNorm"):
        nk.width_corrections(nk.Sequential(nk.Dense(), nk.LayerNorm(), nk.Dense()), X)
    for scale in (8, 100):
        with pytest.raises((ValueError, OverflowError), match="quadrature"):
            nk.width_corrections(mlp(1, nk.Sin), scale * X)
