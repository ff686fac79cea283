"""The kernel protocol."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.gaussian_process import kernels as sklearn_kernels
from sklearn.metrics.pairwise import laplacian_kernel

import nnkernels as nk
from benchmarks import peer
from tests.architectures import RELU1, normal


@pytest.mark.parametrize("features", [1, 3, 40])
def test_rbf_matches_scikit_learn(features):
    x1, x2 = normal(0, 300, features), normal(1, 7, features)
    scales = np.linspace(2, 5, features)
    expected = 1.5 * sklearn_kernels.RBF(scales)(x1, x2)
    assert_allclose(nk.RBF(scales, 1.5)(x1, x2), expected, rtol=1e-12)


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
    assert_allclose(nk.FunctionKernel(laplacian_kernel)(x), laplacian_kernel(x), atol=1e-15)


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
        (nk.NNGP(nk.Conv((3,))), "Add Flatten"),
    ],
)
def test_misuse(kernel, message):
    with pytest.raises(ValueError, match=message):
        kernel(np.ones((3, 4, 2)))
