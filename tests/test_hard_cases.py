"""Inputs on which infinite-width kernels are known to go wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import nnkernels as nk
from tests.architectures import OPENING, RELU1, mlp, normal

DTYPES = [np.float32, np.float64]


def test_orthogonal_inputs():
    off = 1 / (4 * np.pi)
    kernels = RELU1.kernels([[1, 0], [0, 1]])
    assert_allclose(kernels, [[[0.25, off], [off, 0.25]], [[0.5, off], [off, 0.5]]], rtol=1e-14)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(4,), (784,), (3072,)])
def test_a_copy_of_the_inputs_changes_nothing(shape, dtype):
    x = np.abs(normal(0, 50, *shape))
    alone, copied = mlp(10).kernels(x, dtype=dtype), mlp(10).kernels(x, x.copy(), dtype=dtype)
    assert_allclose(copied, alone, rtol=1e-6 if dtype == np.float64 else 1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_copy_of_the_images_changes_nothing(dtype):
    x = normal(0, 3, 10, 10, 3)
    alone, copied = OPENING.kernels(x, dtype=dtype), OPENING.kernels(x, x.copy(), dtype=dtype)
    assert_allclose(copied, alone, rtol=1e-6 if dtype == np.float64 else 1e-5)


def test_opposite_inputs():
    assert_allclose(np.array(RELU1.kernels([[1, 0], [-1, 0]]))[:, 0, 1], 0, atol=1e-15)


@pytest.mark.parametrize("activation", [nk.Relu, nk.Erf])
def test_a_row_of_zeros(activation):
    x = jnp.array([[0.0, 0.0], [1.0, 2.0]])
    net = mlp(2, activation, b_std=None)
    assert_allclose(np.array(net.kernels(x))[:, 0], 0)
    gradients = jax.grad(lambda net, x: sum(net.kernels(x)).sum(), (0, 1))(net, x)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))


def test_a_black_border(banded):
    x = np.pad(normal(0, 2, 2, 2, 1), [(0, 0), (3, 3), (3, 3), (0, 0)])
    net = nk.Sequential(nk.Conv((3, 3)), nk.Relu(), nk.GlobalAvgPool(), nk.Dense())
    gradients = jax.grad(lambda net, x: sum(net.kernels(x)).sum(), (0, 1))(net, x)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    assert np.abs(gradients[1]).max() > 0


def test_gradient_on_the_diagonal():
    nngp, ntk = jax.jacrev(RELU1.kernels)(jnp.array([[3.0, 4.0]]))
    assert_allclose(nngp.ravel(), [1.5, 2])
    assert_allclose(ntk.ravel(), [3, 4])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [1e10, 1e-10])
def test_extreme_inputs(size, dtype):
    for other in (None, [[size]]):
        kernels = RELU1.kernels([[size]], other, dtype=dtype)
        assert_allclose(np.ravel(kernels), [size**2 / 2, size**2], rtol=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [1e-10, 1e-2, 1e3, 1e10])
def test_erf_at_extreme_variances(size, dtype):
    var = size**2
    nngp = 2 / np.pi * np.arctan(2 * var / np.sqrt(1 + 4 * var))
    ntk = nngp + 4 / np.pi * var / np.sqrt(1 + 4 * var)
    kernels = mlp(1, nk.Erf, 1.0, None).kernels([[size]], [[size]], dtype=dtype)
    assert_allclose(np.ravel(kernels), [nngp, ntk], rtol=1e-9 if dtype == np.float64 else 1e-5)


def test_integers_do_not_wrap():
    assert RELU1.kernels(np.array([[200, 100]], np.uint8)).nngp[0, 0] == pytest.approx(12_500)


def test_overflow_is_an_error():
    net = mlp(2000, w_std=2.0)
    with pytest.raises(OverflowError, match=r"overflows.*lower w_std"):
        net.kernels([[1.0, 2.0]])
    with pytest.raises(Exception, match="overflows"):
        jax.block_until_ready(jax.jit(net.kernels)(jnp.ones((1, 2))))


def test_underflow_is_an_error():
    with pytest.raises(OverflowError, match="underflows"):
        mlp(160, w_std=1.0, b_std=None).kernels([[1.0, 2.0]], dtype=np.float32)


def test_an_overflow_does_not_hide_behind_a_saturating_activation():
    with pytest.raises(OverflowError):
        mlp(1, nk.Erf).kernels([[1e25]], [[1.0]], dtype=np.float32)


@pytest.mark.parametrize(
    ("x1", "x2", "message"),
    [
        ([[1, 2], [np.nan, 0]], None, "x1 holds NaN or infinity in row 1"),
        ([[1, 2]], [[np.inf, 0]], "x2 holds NaN or infinity in row 0"),
        ([[1, 2]], [[1, 2, 3]], r"x1 is \(1, 2\) and x2 is \(1, 3\)"),
        (np.zeros((0, 2)), None, "x1 has no rows"),
        ([[1, 2], [3]], None, "x1 is not a rectangular array"),
        ([["a"]], None, "x1 must hold real numbers"),
    ],
)
def test_bad_inputs(x1, x2, message):
    with pytest.raises(ValueError, match=message):
        RELU1.kernels(x1, x2)


def test_a_nan_under_jit():
    with pytest.raises(Exception, match="x1 holds NaN"):
        jax.block_until_ready(jax.jit(RELU1.kernels)(jnp.array([[jnp.nan]])))


def test_a_pool_larger_than_the_image():
    net, x = nk.Sequential(nk.Conv((3, 3)), nk.AvgPool((8, 8))), np.ones((1, 4, 4, 1))
    message = r"Layer 1 \(AvgPool\).*\(8, 8\).*\(4, 4\)"
    with pytest.raises(nk.ArchitectureError, match=message):
        net.kernels(x)
    with pytest.raises(nk.ArchitectureError, match=message):
        net.finite(4).init(jax.random.key(0), x)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([nk.Dense(), nk.Sum(nk.Sequential(), nk.Sequential())], "not independent"),
        ([nk.Dense(), nk.Residual(nk.Relu())], "not independent"),
        ([nk.Dense(), nk.Residual(nk.Residual(nk.Dense()))], "not independent"),
        ([nk.Dense(), nk.Relu(), nk.Residual(nk.Dense(), nk.Relu())], "mean other than zero"),
        ([nk.Concat(nk.Identity(), nk.Dense())], "carries the network's input"),
        ([nk.Dense(), nk.Relu(), nk.Relu()], r"Layer 2 \(Relu\).*Insert a Dense"),
        ([nk.Dense(), nk.Relu(), nk.Residual(nk.Dense()), nk.Relu()], "not Gaussian"),
    ],
)
def test_networks_without_a_known_limit(layers, message):
    with pytest.raises(nk.ArchitectureError, match=message):
        nk.Sequential(*layers).kernels([[1.0]])


def test_what_cannot_fit_is_refused():
    x = np.ones((2_000_000, 1))
    with pytest.raises(MemoryError, match=r"needs 64,000\.0 GB.*blocks of rows"):
        RELU1.kernels(x)
    with pytest.raises(MemoryError, match="ConjugateGradients"):
        nk.GP(nk.RBF(), 0.1).condition(x, x)
    with pytest.raises(MemoryError, match="smaller width"):
        nk.monte_carlo(
            mlp(2), x[:2], width=10**7, draws=2, key=jax.random.key(0), method="networks"
        )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nk.Dense(w_std=-1), "w_std must be"),
        (lambda: nk.Dense(b_std=np.nan), "b_std must be"),
        (lambda: nk.Conv(3), "window needs a size for each spatial axis"),
        (lambda: nk.Conv((3,), padding="FULL"), "padding must be"),
        (lambda: nk.Conv((3, 3), strides=(1, 1, 1)), "strides must be"),
        (lambda: RELU1.finite(0), "width must be"),
        (lambda: nk.RBF(0), "lengthscale must be"),
        (lambda: nk.GP(nk.RBF(), -1), "noise_var must be"),
        (lambda: nk.NTK(RELU1, dtype=np.float16), "dtype must be"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build()
