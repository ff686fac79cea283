"""Deep kernels, their training, and its checkpoints."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.gaussian_process.kernels import RBF

import nnkernels as nk
from nnkernels.gp import gaussian
from tests.architectures import normal

pytestmark = pytest.mark.filterwarnings("ignore::nnkernels.NotConverged")
KEY, MODULE = jax.random.key(0), nk.MLP([32, 2])
X, X_TEST = normal(0, 120, 4), normal(1, 400, 4)


def step(x):
    """Sharp along one direction and flat along three, which suits no stationary kernel."""
    return np.tanh(4 * (x[:, 0] + x[:, 1] - x[:, 2]))


Y, Y_TEST = step(X) + 0.1 * normal(2, 120), step(X_TEST) + 0.1 * normal(3, 400)


def kernel(module=MODULE):
    return nk.DeepKernel(module, module.init(KEY, X[:1]), nk.RBF(0.7))


def trained(solver=None, **options):
    gp = nk.GP(kernel(), 0.1, solver=solver)
    return nk.train_deep_kernel(gp, X, Y, **{"key": KEY, "steps": 600} | options)


def test_it_is_the_base_kernel_of_the_features():
    deep = kernel()
    first, second = (MODULE.apply(deep.params, rows) for rows in (X, X_TEST))
    assert_allclose(deep(X, X_TEST), RBF(0.7)(first, second), atol=1e-12)
    assert_allclose(jax.jit(lambda k: k(X))(deep), RBF(0.7)(first), atol=1e-12)
    assert_allclose(deep.diag(X), 1)


def test_the_density_and_its_slopes():
    cov, y = RBF()(X[:9]) + 0.1 * np.eye(9), normal(4, 9, 2)
    value, slopes = jax.jit(jax.value_and_grad(gaussian.log_density, (0, 1)))(cov, y)

    def plain(cov, y):
        return jax.scipy.stats.multivariate_normal.logpdf(y.T, np.zeros(9), cov).sum()

    assert_allclose(value, scipy.stats.multivariate_normal(cov=cov).logpdf(y.T).sum())
    for ours, theirs in zip(slopes, jax.jit(jax.grad(plain, (0, 1)))(cov, y), strict=True):
        assert_allclose(ours, theirs, atol=1e-10)


@pytest.mark.parametrize(
    "solver", [None, pytest.param(nk.SVI(24, 64), marks=pytest.mark.exhaustive)]
)
def test_it_beats_the_plain_gp_on_a_step_and_is_calibrated(solver, tmp_path):
    posterior = trained(solver).condition(X, Y)
    mean, var = posterior.predict(X_TEST, noise=True)
    plain = nk.GP(nk.RBF(), 0.1).fit(X, Y, restarts=0).condition(X, Y).mean(X_TEST)
    assert nk.metrics.rmse(Y_TEST, mean) < 0.7 * nk.metrics.rmse(Y_TEST, plain)
    assert nk.metrics.coverage(Y_TEST, mean, var) > 0.8
    nk.save(posterior, tmp_path / "deep")
    assert_array_equal(nk.load(tmp_path / "deep").predict(X_TEST, noise=True).mean, mean)


@pytest.mark.exhaustive
def test_classification():
    model = nk.Classifier(kernel(), solver=nk.SVI(16, 64))
    model = nk.train_deep_kernel(model, X, step(X) > 0, key=KEY, steps=400)
    chances = model.condition(X, step(X) > 0).probabilities(X_TEST)
    assert nk.metrics.log_density(step(X_TEST) > 0, chances) > -0.2


def test_an_interrupted_training_ends_as_a_whole_one(tmp_path):
    path, seen = tmp_path / "checkpoint", []

    def interrupt(steps, _):
        seen.append(steps)
        if steps == 250:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trained(checkpoint=path, watch=interrupt)
    resumed = trained(checkpoint=path, watch=interrupt)
    assert seen == list(range(50, resumed.fit_result.evaluations + 1, 50)) and len(seen) > 5
    jax.tree.map(assert_array_equal, resumed, trained())
    stored = path.read_bytes()
    with pytest.raises(ValueError, match="from a training with another"):
        trained(checkpoint=path, key=jax.random.key(1))
    assert path.read_bytes() == stored


def test_a_checkpoint_overwrites_no_model(tmp_path):
    nk.save(nk.RBF(), tmp_path / "mine")
    with pytest.raises(ValueError, match="not a checkpoint"):
        trained(checkpoint=tmp_path / "mine")
    assert nk.load(tmp_path / "mine") == nk.RBF()


@pytest.mark.exhaustive
def test_divergence_is_an_error():
    with pytest.raises(FloatingPointError, match="Lower the learning rate"):
        trained(optimizer=optax.scale(-1e30))


@pytest.mark.exhaustive
def test_a_wide_network_does_not_scatter_its_features():
    x, wide = normal(5, 2000, 32), nk.MLP([1000, 500, 50, 2])
    y = np.sin(2 * x[:, 0]) * x[:, 1]
    gp = nk.GP(nk.DeepKernel(wide, wide.init(KEY, x[:1]), nk.RBF()), 0.1)
    gp = nk.train_deep_kernel(gp, x, y, key=KEY, steps=500, batch_size=128, held_out=0)
    assert nk.metrics.rmse(y, gp.condition(x, y).leave_one_out().mean) < 0.3 * y.std()


def test_refusals():
    class Centred(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(2)(x - x.mean(0))

    with pytest.raises(ValueError, match="depend on the others"):
        kernel(Centred())(X)
    with pytest.raises(TypeError, match="whose kernel is a DeepKernel"):
        nk.train_deep_kernel(nk.GP(nk.RBF(), 0.1), X, Y, key=KEY)
    with pytest.raises(ValueError, match="not FITC"):
        trained(nk.FITC())
    with pytest.raises(ValueError, match="too few to train on"):
        trained(held_out=1)
    with pytest.raises(ValueError, match="use_running_average=True"):
        kernel(nn.BatchNorm(use_running_average=False))(X)
    with pytest.raises(ValueError, match="not made for inputs"):
        kernel()(X[:, :3])


def test_bfloat16_comes_back(tmp_path):
    nk.save(deep := kernel(nk.MLP([4, 2], jax.numpy.bfloat16)), tmp_path / "deep")
    assert_array_equal(nk.load(tmp_path / "deep")(X), deep(X))


@pytest.mark.exhaustive
def test_training_keeps_the_names_of_a_composite_base():
    base = nk.RBF() + nk.Matern(1.5).on(0) * nk.Linear()
    gp = nk.GP(nk.DeepKernel(MODULE, kernel().params, base), 0.1)
    found = nk.train_deep_kernel(gp, X, Y, key=KEY, steps=100)
    assert found.hyperparameters.keys() == gp.hyperparameters.keys()
