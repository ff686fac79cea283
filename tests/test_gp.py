"""The posterior, against scikit-learn and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF

import nnkernels as nk
from nnkernels.gp import cholesky, prediction
from tests.architectures import RELU1, mlp, normal

X, X_TEST = normal(0, 20, 2), normal(1, 7, 2)
SOLVERS = [None, nk.ConjugateGradients(1e-12, rank=4)]
EXACT = pytest.mark.parametrize("solver", SOLVERS, ids=["Cholesky", "CG"])
EXACT_AND_JIT = pytest.mark.parametrize(
    ("solver", "transform"),
    [
        *((solver, lambda fn: fn) for solver in SOLVERS),
        (None, jax.jit),
        pytest.param(SOLVERS[1], jax.jit, marks=pytest.mark.exhaustive),
    ],
    ids=["Cholesky", "CG", "Cholesky-jit", "CG-jit"],
)


def predict(gp, x, y, x_test):
    return tuple(gp.condition(x, y).predict(x_test))


@pytest.mark.parametrize("outputs", [(), (3,)])
def test_matches_scikit_learn(outputs, monkeypatch):
    monkeypatch.setattr(cholesky, "BLOCK", 8)
    monkeypatch.setattr(prediction, "BLOCK_ENTRIES", 60)
    y = normal(2, 20, *outputs)
    theirs = GaussianProcessRegressor(RBF(0.8), alpha=0.05, optimizer=None).fit(X, y)
    mean, std = theirs.predict(X_TEST, return_std=True)
    cov = theirs.predict(X_TEST, return_cov=True)[1].reshape(7, 7, -1)[..., 0]
    posterior = nk.GP(nk.RBF(0.8), 0.05).condition(X, y)
    assert_allclose([*posterior.predict(X_TEST)], (mean, std**2), atol=1e-12)
    assert_allclose(posterior.mean(X_TEST), mean, atol=1e-12)
    assert_allclose(posterior.cov(X_TEST), cov, atol=1e-12)
    assert_allclose(posterior.log_marginal_likelihood(), theirs.log_marginal_likelihood_value_)


def test_a_mean_and_noise_for_each_row_match_scikit_learn():
    y, noise = normal(2, 20), np.linspace(0, 0.2, 20)
    theirs = GaussianProcessRegressor(RBF(0.8), alpha=noise, optimizer=None).fit(X, y - X[:, 0] - 2)
    for mean in (nk.LinearMean([1, 0], 2), lambda x: x[:, 0] + 2):
        posterior = nk.GP(nk.RBF(0.8), noise, mean=mean).condition(X, y)
        assert_allclose(posterior.mean(X_TEST), theirs.predict(X_TEST) + X_TEST[:, 0] + 2)
        assert_allclose(posterior.log_marginal_likelihood(), theirs.log_marginal_likelihood_value_)


def test_leave_one_out_and_the_ridge_path_match_refitting():
    y, ridges = normal(2, 20), [0.01, 0.3]
    path = nk.RidgePath(nk.RBF(0.8), X, y, ridges)
    for index, ridge in enumerate(ridges):
        theirs = GaussianProcessRegressor(RBF(0.8), alpha=ridge, optimizer=None)
        others = ((np.delete(X, i, 0), np.delete(y, i)) for i in range(20))
        refits = [theirs.fit(*rest).predict(X[[i]], True) for i, rest in enumerate(others)]
        mean, std = np.hstack(refits)
        assert_allclose(
            [*nk.GP(nk.RBF(0.8), ridge).condition(X, y).leave_one_out()], [mean, std**2]
        )
        assert_allclose(path.leave_one_out_error[index], np.mean((mean - y) ** 2))
        assert_allclose(path.predict(X_TEST)[index], theirs.fit(X, y).predict(X_TEST))
        assert_allclose(path.log_marginal_likelihood[index], theirs.log_marginal_likelihood_value_)
        assert_allclose(
            path.degrees_of_freedom[index], theirs.fit(X, np.eye(20)).predict(X).trace()
        )


def test_evidence_gradient_matches_scikit_learn():
    y = normal(2, 20)
    theirs = GaussianProcessRegressor(RBF(0.8), alpha=0.05, optimizer=None).fit(X, y)
    _, (in_log_scale,) = theirs.log_marginal_likelihood(np.log([0.8]), eval_gradient=True)
    gradient = jax.jit(jax.grad(nk.GP.log_marginal_likelihood))(nk.GP(nk.RBF(0.8), 0.05), X, y)
    assert 0.8 * gradient.kernel.lengthscale == pytest.approx(in_log_scale, rel=1e-9)


@pytest.mark.parametrize("x_test", [X_TEST, X_TEST[[0, 0, 1]]], ids=["regular", "singular"])
def test_samples_have_the_posterior_moments(x_test):
    posterior = nk.GP(nk.RBF(0.8), 0.05).condition(X, normal(2, 20, 2))
    samples = np.asarray(posterior.sample(jax.random.key(0), x_test, 20_000))
    assert_allclose(samples.mean(0), posterior.mean(x_test), atol=0.03)
    joint = np.cov(samples.reshape(20_000, -1).T)
    assert_allclose(joint, np.kron(posterior.cov(x_test), np.eye(2)), atol=0.03)


def test_prior_samples_on_a_grid_too_fine_for_cholesky():
    grid, kernel = np.linspace(0, 1, 60), nk.RBF(0.3)
    samples = nk.GP(kernel, 0).sample(jax.random.key(0), grid, 20_000)
    assert_allclose(np.cov(samples.T), kernel(grid), atol=0.04)


@EXACT_AND_JIT
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_singular_kernel_matrix(transform, dtype, solver):
    gp = nk.GP(nk.NNGP(nk.Dense(), dtype=dtype), 0, solver=solver)
    x, y = np.array([[1], [2]]), np.array([1, 2])
    assert_allclose(transform(predict)(gp, x, y, np.array([[3]])), [[3], [0]], atol=1e-12)


def test_a_singular_linear_model_is_least_squares_with_its_gradient():
    y = normal(2, 20)
    gp = nk.GP(nk.NNGP(nk.Dense()), 0)
    ours = jax.value_and_grad(lambda x: gp.condition(x, y).mean(X_TEST).sum())(X)
    exact = jax.value_and_grad(lambda x: (X_TEST @ jnp.linalg.solve(x.T @ x, x.T @ y)).sum())(X)
    assert_allclose(ours[0], exact[0], atol=1e-12)
    assert_allclose(ours[1], exact[1], atol=1e-12)


@EXACT_AND_JIT
@pytest.mark.parametrize("kernel", [nk.RBF(0.5), nk.NTK(mlp(3))], ids=["RBF", "NTK"])
def test_a_repeated_row_counts_as_its_mean_target(kernel, transform, solver):
    y = normal(2, 20)
    repeated_x, repeated_y = np.vstack([X, X[3]]), np.append(y, y[3] + 1)
    y[3] += 0.5
    result = transform(predict)(nk.GP(kernel, 0, solver=solver), repeated_x, repeated_y, X_TEST)
    assert_allclose(result, predict(nk.GP(kernel, 0), X, y, X_TEST), atol=1e-8)


@pytest.mark.parametrize("kernel", [nk.RBF(0.5), nk.RBF(5.0), nk.NTK(mlp(3))])
@EXACT
def test_no_variance_at_noiseless_training_inputs(kernel, solver):
    y = np.asarray(kernel(X)) @ normal(2, 20)  # which even a nearly singular kernel can fit
    posterior = nk.GP(kernel, 0, solver=solver).condition(X, y)
    var, cov = posterior.predict(X).var, posterior.cov(np.vstack([X, X_TEST]))
    assert (var >= 0).all()
    assert var.max() < 1e-10
    assert np.linalg.eigvalsh(cov)[0] >= -1e-14 * cov.max()


@EXACT
def test_training_inputs_are_test_inputs_like_any_other(solver):
    posterior = nk.GP(nk.NTK(mlp(3)), 0.3, solver=solver).condition(X, normal(2, 20))
    gram = np.asarray(posterior.kernel(X))
    mean = gram @ np.linalg.solve(gram + 0.3 * np.eye(20), posterior.y)
    assert_allclose(posterior.predict(posterior.x).mean, mean, atol=1e-10)
    assert_allclose([*posterior.predict(X.copy())], [*posterior.predict(posterior.x)])


def test_rows_of_very_different_scales_are_all_fitted():
    x, y = X * np.geomspace(1e-5, 1e5, 20)[:, None], np.geomspace(1e-5, 1e5, 20)
    assert_allclose(nk.GP(nk.NTK(RELU1), 0).condition(x, y).mean(x), y, rtol=1e-4)


def test_the_posterior_keeps_its_own_copy_of_the_data():
    x, y = X.copy(), normal(2, 20)
    posterior = nk.GP(nk.RBF(), 0.1).condition(x, y)
    before = np.array(posterior.mean(X_TEST))
    x[:], y[:] = 0, 0
    assert_allclose(posterior.mean(X_TEST), before)


@pytest.mark.parametrize(
    ("kernel", "x"),
    [
        (nk.NNGP(mlp(30, w_std=1.0, b_std=0.3), dtype=np.float32), X),
        (nk.NNGP(mlp(70, w_std=1.0, b_std=0.3)), X),
        (nk.RBF(1.0), np.linspace(0, 1, 20)),
        (nk.NNGP(nk.Dense()), [[1e8, 0], [0, 1], [0, 1]]),
    ],
)
def test_targets_that_rounding_hides_from_the_kernel_are_an_error(kernel, x):
    with pytest.raises(ValueError, match=r"rounding has erased.*raise noise_var"):
        predict(nk.GP(kernel, 0), x, normal(2, len(x)), x)


def test_smooth_targets_survive_a_matrix_that_is_singular_to_rounding():
    x = np.append(np.linspace(0, 1, 40), 0)
    y = np.sin(3 * x)
    y[[0, -1]] = 1, -1
    assert_allclose(predict(nk.GP(nk.RBF(0.3), 0), x, y, [0.41])[0], np.sin(1.23), atol=1e-6)


@pytest.mark.parametrize(("step", "name"), [(0.06, "noise_var"), (0.5, "lengthscale")])
def test_hyperparameters_are_checked_after_a_gradient_step(step, name):
    gp = jax.tree.map(lambda value: value - step, nk.GP(nk.RBF(0.3), 0.01 if step < 0.1 else 1.0))
    with pytest.raises(ValueError, match=name):
        gp.condition(X, normal(2, 20))


def test_the_deviation_has_a_finite_slope_where_it_is_zero():
    def spread(gp):
        return gp.condition([1.0], [1.0]).predict([0.0, 2.0]).std.sum()

    assert np.isfinite(jax.tree.leaves(jax.grad(spread)(nk.GP(nk.NNGP(RELU1), 0.1)))).all()


@EXACT
def test_singular_evidence_is_an_error(solver):
    with pytest.raises(ValueError, match=r"singular.*Raise noise_var"):
        nk.GP(nk.RBF(), 0, solver=solver).log_marginal_likelihood([0.0, 0.0], [1.0, 2.0])


def test_an_indefinite_kernel_is_an_error():
    gp = nk.GP(nk.FunctionKernel(lambda a, b: jnp.abs(a - b.T)), 0.01)
    with pytest.raises(ValueError, match="not positive semi-definite"):
        gp.condition([0.0, 1.0, 2.0], [1.0, 2.0, 3.0])
    with pytest.raises(ValueError, match="not positive semi-definite"):
        gp.sample(jax.random.key(0), [0.0, 1.0, 2.0])


def test_with_64_bit_mode_off():
    x = np.linspace(0, 1, 50)
    expected = predict(nk.GP(nk.RBF(0.1), 0.01), x, np.sin(x), x)
    with jax.enable_x64(False):
        result = predict(nk.GP(nk.RBF(0.1), 0.01), x, np.sin(x), x)
        assert result[0].dtype == RELU1.kernels(x).ntk.dtype == np.float32
        with pytest.raises(ValueError, match="float32, which cannot carry"):
            nk.GP(nk.RBF(0.1), 1e-8).condition(x, normal(0, 50)).mean(x)
        with pytest.raises(ValueError, match="Subtract its mean"):
            nk.GP(nk.RBF(0.1), 0.01).condition(x + 1e9, x)
        with pytest.raises(ValueError, match="64-bit mode, which is off"):
            RELU1.kernels(x, dtype=np.float64)
    assert_allclose(result, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("y", "x_test", "message"),
    [
        (np.ma.masked_less(np.arange(20), 1), X_TEST, "y has masked entries"),
        (np.ones(19), X_TEST, "x has 20 rows, but y has 19"),
        (np.append(np.ones(19), np.inf), X_TEST, "y holds NaN or infinity in row 19"),
        (np.ones(20), np.ones((4, 3)), r"x is \(20, 2\) and x_test is \(4, 3\)"),
    ],
)
def test_bad_data(y, x_test, message):
    with pytest.raises(ValueError, match=message):
        predict(nk.GP(nk.RBF(), 0.1), X, y, x_test)
