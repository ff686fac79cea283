"""Training dynamics, against neural-tangents and trained networks."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import nnkernels as nk
from benchmarks import peer
from tests.architectures import mlp, normal

NET = mlp(2, nk.Erf)
X, Y, X_TEST = normal(0, 6, 3), normal(1, 6, 2), normal(2, 4, 3)


def test_matches_neural_tangents():
    times = np.array([0, 0.5, 30, 1e4])
    theirs = peer.load("predict").gradient_descent_mse_ensemble(peer.kernel_fn(NET), X, Y)
    flow = nk.GradientFlow(NET, X, Y)
    for our_time, their_time in [(times, times), (np.inf, None)]:
        mean, cov = theirs(their_time, X_TEST, "ntk", compute_cov=True)
        ours = flow.predict(X_TEST, our_time)
        assert_allclose(ours.mean, mean, atol=1e-10)
        assert_allclose(ours.var[..., 1], np.diagonal(cov, 0, -2, -1), atol=1e-10)


def test_the_loss_is_that_of_the_predictive_distribution():
    flow, times = nk.GradientFlow(NET, X, Y), [0, 3, 100, np.inf]
    mean, var = flow.predict(X, times)
    assert_allclose(flow.loss(times), ((mean - Y) ** 2 + var).mean((1, 2)) / 2, atol=1e-12)


@pytest.mark.exhaustive
def test_wide_networks_follow_their_own_limits():
    net = mlp(1, nk.Erf)
    flow = nk.GradientFlow(net, X, Y)
    errors = []
    for width in (64, 16384):
        ensemble = nk.train_ensemble(
            net.finite(width, 2),
            X,
            Y,
            optimizer=optax.sgd(0.02),
            steps=250,
            members=3,
            key=jax.random.key(0),
        )
        starts = zip(ensemble.predict_initial(X), ensemble.predict_initial(X_TEST), strict=True)
        limits = np.array([flow.evolve(X_TEST, *start, t=5.0) for start in starts])
        errors.append(np.std(ensemble.predict(X_TEST) - limits))
    assert errors[1] < min(0.01, errors[0] / 8)


def test_the_largest_learning_rate_is_where_training_diverges():
    rate = float(nk.GradientFlow(nk.Dense(), X, Y).max_learning_rate)

    def train(rate):
        options = {"steps": 200, "members": 1, "key": jax.random.key(0)}
        return nk.train_ensemble(
            nk.Dense().finite(1, 2), X, Y, optimizer=optax.sgd(rate), **options
        )

    losses = train(0.97 * rate).losses[0]
    assert losses[-1] < losses[0]
    with pytest.raises(FloatingPointError, match="Lower the learning rate"):
        train(1.03 * rate)


def test_a_repeated_row_counts_as_its_mean_target():
    y = Y[:, 0].copy()
    repeated = nk.GradientFlow(mlp(2), np.vstack([X, X[0]]), np.append(y, y[0] + 1))
    y[0] += 0.5
    assert_allclose([*repeated.predict(X_TEST)], [*nk.GradientFlow(mlp(2), X, y).predict(X_TEST)])


def test_gradients_where_eigenvalues_coincide():
    def objective(step):
        flow = nk.GradientFlow(mlp(1, nk.Erf, 1.2 + step), np.eye(3) + step * X[:3], Y[:3])
        return sum(flow.predict(X_TEST, jnp.array([2 + step, jnp.inf]))).sum() + flow.loss(2 + step)

    difference = (objective(1e-6) - objective(-1e-6)) / 2e-6
    assert_allclose(jax.jit(jax.grad(objective))(0.0), difference, rtol=1e-6)


@pytest.mark.parametrize("t", [-1, np.nan])
def test_bad_times(t):
    with pytest.raises(ValueError, match="t must be at least 0"):
        nk.GradientFlow(NET, X, Y).predict(X_TEST, t)


def test_an_output_that_is_not_gaussian_is_refused():
    with pytest.raises(nk.ArchitectureError, match="End the network in Dense"):
        nk.GradientFlow(nk.Sequential(NET, nk.Relu()), X, Y)


def test_float32_serves_early_times_and_refuses_late_ones():
    x, y = np.linspace(-2, 2, 40), normal(0, 40)
    single, double = (nk.GradientFlow(NET, x, y, dtype=dtype) for dtype in ("f4", "f8"))
    assert_allclose([*single.predict(x, 10)], [*double.predict(x, 10)], atol=1e-4)
    with pytest.raises(ValueError, match="earlier t"):
        single.predict(x)
