"""The kernel protocol."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm
from sklearn.gaussian_process import kernels as sklearn_kernels
from sklearn.metrics.pairwise import laplacian_kernel

import nnkernels as nk
from benchmarks import peer
from tests.architectures import RELU1, normal
from tests.comparisons import everyday


@pytest.mark.parametrize("features", [1, 3, 40])
def test_rbf_matches_scikit_learn(features):
    x1, x2 = normal(0, 300, features), normal(1, 7, features)
    scales = np.linspace(2, 5, features)
    expected = 1.5 * sklearn_kernels.RBF(scales)(x1, x2)
    assert_allclose(nk.RBF(scales, 1.5)(x1, x2), expected, rtol=1e-12)


@pytest.mark.parametrize("nu", everyday([0.1, 0.5, 0.8, 1, 1.5, 2.5, 4.5, 12, np.inf], [0.8, 2.5]))
def test_matern_matches_scikit_learn(nu):
    x = np.outer(np.geomspace(1e-9, 1e3, 200), [1, 2])
    expected = 1.5 * sklearn_kernels.Matern([0.7, 2], nu=nu)(x)
    assert_allclose(nk.Matern(nu, [0.7, 2], 1.5)(x), expected, rtol=0, atol=1e-9)


def test_a_rough_kernel_on_many_features_sees_copies():
    x = normal(0, 6, 40)
    assert_allclose(nk.Matern(0.5, 3.0)(x, x), sklearn_kernels.Matern(3.0, nu=0.5)(x), rtol=1e-12)


@pytest.mark.parametrize("nu", everyday([1.5, 2.2], [2.2]))
def test_the_slope_of_a_matern_draw_has_its_variance(nu):
    curvature = jax.jit(jax.hessian(lambda a: nk.Matern(nu)(a[None], np.zeros(1))[0, 0]))(0.0)
    assert curvature == pytest.approx(-nu / (nu - 1))


def test_other_kernels_match_scikit_learn():
    x, theirs = normal(0, 9, 2), sklearn_kernels
    line = x[:, 1:]
    assert_allclose(nk.RationalQuadratic(0.7, alpha=3)(x), theirs.RationalQuadratic(0.7, 3)(x))
    assert_allclose(nk.Periodic(1.3, 0.7).on(1)(x), theirs.ExpSineSquared(0.7, 1.3)(line))
    assert_allclose((nk.Linear(1, 2) + nk.Constant(9))(x), theirs.DotProduct(3)(x - 2))


def test_a_spectral_mixture_is_the_transform_of_its_density():
    lags, s = np.linspace(0, 3, 9), np.linspace(-6, 6, 2001)
    density = 2 * norm.pdf(s, 0.5, 1 / (2 * np.pi)) + 3 * norm.pdf(s, 2, 1 / (4 * np.pi))
    expected = np.trapezoid(density * np.cos(2 * np.pi * np.outer(lags, s)), s)
    assert_allclose(
        nk.SpectralMixture([2, 3], [0.5, 2], [1, 2])(lags, [0])[:, 0], expected, atol=1e-12
    )


def test_a_spectral_mixture_starts_at_the_peaks():
    t = np.random.default_rng(0).uniform(0, 30, 200)
    kernel = nk.SpectralMixture.from_data(t, t + 2 * np.sin(2 * t) + np.cos(9 * t), 3)
    assert_allclose(2 * np.pi * kernel.frequencies[:, 0], [0, 2, 9], atol=0.05)


def test_paciorek_is_an_overlap_of_gaussian_bumps():
    x, u = np.linspace(-1, 1, 5), np.linspace(-12, 12, 2001)
    bumps = norm.pdf(u, x[:, None], 0.7 * np.exp(x[:, None]) / np.sqrt(2))
    bumps /= np.linalg.norm(bumps, axis=1, keepdims=True)
    assert_allclose(nk.Paciorek(nk.RBF(0.7), jnp.exp)(x), bumps @ bumps.T, atol=1e-12)


def test_paciorek_takes_factors_or_matrices():
    x, base = normal(0, 9, 2), nk.Matern(1.5, [1, 2])
    matrices = nk.Paciorek(base, lambda x: jax.vmap(jnp.diag)(jnp.exp(2 * x)))(x)
    assert_allclose(nk.Paciorek(base, jnp.exp)(x), matrices)
    assert np.linalg.eigvalsh(matrices)[0] > 0


@pytest.mark.parametrize("features", [2, 40])
def test_rbf_keeps_its_digits_far_from_the_origin(features):
    x = normal(0, 6, features)
    x[3:] += 1e8
    expected = np.exp(-((x[:, None] - x) ** 2).sum(-1) / 50)
    assert_allclose(nk.RBF(5.0)(x, x), expected, rtol=1e-12)


def test_sums_and_products():
    a, b, x = nk.RBF(0.7, 2.0), nk.NTK(RELU1), normal(0, 5, 2)
    kernel = a * b + 3 * a
    assert_allclose(kernel(x), a(x) * b(x) + 3 * a(x))
    assert_allclose(kernel.diag(x), kernel(x).diagonal())


def test_function_kernel_outside_jax():
    x = normal(0, 300, 2)
    kernel = nk.FunctionKernel(laplacian_kernel)
    for matrix in (kernel(x), jax.jit(lambda x: kernel(x))(x)):
        assert_allclose(matrix, laplacian_kernel(x), atol=1e-15)


def test_function_kernel_from_neural_tangents_under_jit():
    fn, x = peer.kernel_fn(RELU1), normal(0, 5, 2)
    kernel = nk.FunctionKernel(lambda a, b: fn(a, b, "nngp"))
    matrix, diagonal = jax.jit(lambda kernel: (kernel(x), kernel.diag(x)))(kernel)
    assert_allclose(matrix, nk.NNGP(RELU1)(x), rtol=1e-10)
    assert_allclose(diagonal, matrix.diagonal(), rtol=1e-10)


def test_pytree_inputs_reach_a_gp_with_their_integers():
    table, ids, x = normal(0, 4, 3), np.array([0, 3, 1], np.uint8), normal(1, 3, 2)
    kernel = nk.FunctionKernel(lambda a, b: table[a["id"]] @ table[b["id"]].T + a["x"] @ b["x"].T)
    inputs, y = {"id": ids, "x": x}, np.array([1.0, 2.0, 3.0])
    assert_allclose(nk.GP(kernel, 0).condition(inputs, y).predict(inputs).mean, y)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (nk.FunctionKernel(lambda a, b: a.sum()), r"shape \(3, 3\), not \(\)"),
        (nk.FunctionKernel(lambda a, b: np.full((3, 3), np.nan)), "fn returned NaN"),
        (nk.RBF([1.0, 2.0]), "2 entries, but the inputs have 8 features"),
        (nk.RBF().on([0, 2]), "on feature 2, but .* from 0 to 1"),
        (nk.NNGP(nk.Conv((3,))), "Add Flatten"),
    ],
)
def test_misuse(kernel, message):
    with pytest.raises(ValueError, match=message):
        kernel(np.ones((3, 4, 2)))
