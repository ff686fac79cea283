"""Spectra, alignment and learning curves, against closed forms and measured errors."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.preprocessing import KernelCenterer

import nnkernels as nk
from tests.architectures import normal

LINEAR = nk.NNGP(nk.Dense())
X = nk.data.standardise_images(normal(0, 400, 11))  # the theory wants rows that are alike
Y = np.sin(X[:, 0]) + 0.5 * X[:, 1] * X[:, 2]


def test_a_linear_kernel_has_the_spectrum_of_the_data():
    spectrum = nk.KernelSpectrum(LINEAR, X, Y)
    singular = np.linalg.svd(X, compute_uv=False)
    assert_allclose(spectrum.values, np.pad(singular[:10] ** 2 / X.size, (0, 390)))
    assert_allclose(spectrum.target_power[10:].sum(), np.linalg.lstsq(X[:, :10], Y)[1] / 400)


def test_alignment():
    assert_allclose(nk.alignment(LINEAR, Y, Y), 1)
    matrices = nk.RBF(3.0)(X), np.outer(Y, Y)
    a, b = (KernelCenterer().fit_transform(np.array(m)).ravel() for m in matrices)
    assert_allclose(nk.alignment(nk.RBF(3.0), X, Y), a @ b / np.linalg.norm(a) / np.linalg.norm(b))
    with pytest.raises(ValueError, match="constant"):
        nk.alignment(LINEAR, X, np.full(400, 0.1))


@pytest.mark.parametrize(("kernel", "noise"), [(nk.RBF(3.0), 0), (nk.RBF(3.0), 0.1), (LINEAR, 0)])
def test_the_learning_curve_is_that_of_random_subsets(kernel, noise):
    matrix, rng, sizes = np.array(kernel(X)), np.random.default_rng(0), [20, 50, 100]

    def error(size):
        train, test = np.split(rng.permutation(400), [size])
        gram = matrix[np.ix_(train, train)] + (noise + 1e-8) * np.eye(size)
        return np.mean(
            (matrix[np.ix_(test, train)] @ np.linalg.solve(gram, Y[train]) - Y[test]) ** 2
        )

    measured = [np.mean([error(size) for _ in range(60)]) for size in sizes]
    assert_allclose(
        nk.KernelSpectrum(kernel, X, Y).learning_curve(sizes, noise), measured, rtol=0.1
    )


def test_the_learning_curve_refuses_copies():
    with pytest.raises(ValueError, match="distinct rows"):
        nk.KernelSpectrum(LINEAR, np.vstack([X[:200]] * 2), Y).learning_curve(10)


def test_the_learning_curve_has_a_slope_in_the_noise():
    spectrum = nk.KernelSpectrum(nk.RBF(3.0), X, Y)
    expected = (spectrum.learning_curve(50, 0.1001) - spectrum.learning_curve(50, 0.0999)) / 2e-4
    assert_allclose(jax.grad(lambda v: spectrum.learning_curve(50, v))(0.1), expected, rtol=1e-5)
