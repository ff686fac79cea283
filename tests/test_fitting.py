"""Fits, and the methods that are built on them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import quad
from scipy.stats import norm
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel
from sklearn.metrics.pairwise import laplacian_kernel

import nnkernels as nk
from nnkernels.gp import hyperparameters
from nnkernels.gp.fitting import exact
from nnkernels.gp.fitting.task import Options, Task
from nnkernels.gp.optimisation import log_expected_improvement
from tests.architectures import normal
from tests.comparisons import everyday

X = normal(0, 60, 2)
Y = np.sin(2 * X[:, 0]) + 0.3 * X[:, 1] + 0.1 * normal(1, 60)
GP = nk.GP(nk.Matern(2.5, [1.0, 1.0]), 0.1)


def test_the_maximum_is_scikit_learns_in_any_units():
    theirs = GaussianProcessRegressor(ConstantKernel() * Matern([1, 1], nu=2.5) + WhiteKernel())
    expected = np.exp(theirs.fit(X, Y).kernel_.theta)
    for x_unit, y_unit in [(1, 1), (1e6, 1e-5)]:
        gp = GP.fit(X * x_unit, Y * y_unit)
        found = np.hstack([gp.kernel.variance, gp.kernel.lengthscale, gp.noise_var])
        assert_allclose(found, expected * [y_unit**2, x_unit, x_unit, y_unit**2], rtol=2e-3)
        assert gp.fit_result.converged
        assert_allclose(gp.fit_result.objective, gp.log_marginal_likelihood(X * x_unit, Y * y_unit))


@pytest.mark.parametrize("objective", ["marginal_likelihood", "leave_one_out"])
def test_slopes_match_differences_of_the_public_calls(objective, monkeypatch):
    monkeypatch.setattr(exact, "TILE", 32)
    kernel = nk.RBF(0.8) + 0.5 * nk.FunctionKernel(laplacian_kernel)
    gp, y = nk.GP(kernel, np.linspace(0.1, 0.2, 60), mean=[0.1, 0.2]), np.c_[Y, Y**2]
    values = gp.hyperparameters
    task = Task(X, y, Options(objective), frozenset(values), None, None)
    found = exact.ExactObjective(gp, task)(values)

    def public(name, step):
        posterior = hyperparameters.assign(gp, {name: values[name] + step}).condition(X, y)
        if objective == "marginal_likelihood":
            return float(posterior.log_marginal_likelihood())
        return y.size * nk.metrics.log_density(y, *posterior.leave_one_out(noise=True))

    assert found.value == pytest.approx(public("noise_var", 0))
    for name, slope in found.slopes.items():
        assert np.sum(slope) == pytest.approx(
            (public(name, 1e-6) - public(name, -1e-6)) / 2e-6, 1e-5
        )


@pytest.mark.parametrize(
    "x",
    [X * [1e-5, 0], np.c_[X[:, 0], 0.3 + (Y > 0) * 1e-16], np.c_[np.append(X[:-1, 0], 1e5), 0 * Y]],
    ids=["constant column", "constant to rounding", "outlier"],
)
def test_awkward_columns_do_not_hide_the_signal(x):
    y = Y - 0.3 * X[:, 1]
    gp = nk.GP(nk.Matern(2.5), 1).fit(x, y, restarts=0)
    assert gp.noise_var == pytest.approx(0.01, rel=0.5)


def test_each_output_gets_a_mean_and_each_feature_an_offset():
    x, y = np.add(X, [1.7e9, 0]), np.c_[X.sum(1), X.sum(1) + 1e4] + 0.1 * normal(2, 60, 2)
    gp = nk.GP(nk.Linear(), 1, mean=0).fit(x, y, restarts=0)
    assert gp.noise_var == pytest.approx(0.01, rel=0.5)


def test_fixed_values_stay_and_a_prior_pulls():
    gp = GP.fit(X, Y, fixed=["noise_var", "variance"], restarts=0)
    assert (gp.noise_var, gp.kernel.variance) == (0.1, 1.0) and gp.kernel.lengthscale[1] > 2
    pulled = GP.fit(X, Y, log_prior=lambda gp: -1e4 * jnp.log(gp.noise_var / 0.5) ** 2, restarts=0)
    assert pulled.noise_var == pytest.approx(0.5, rel=0.01)
    with pytest.raises(ValueError, match=r"'scale' in its name.*kernel\.lengthscale"):
        GP.fit(X, Y, fixed="scale")


def test_a_fit_says_when_it_ran_out_of_steps():
    with pytest.warns(nk.NotConverged, match="ran out of steps"):
        assert not GP.fit(X, Y, steps=1).fit_result.converged


def test_targets_without_noise_and_repeated_rows():
    x = np.vstack([X[:50], X[:10]])
    gp = GP.fit(x, np.sin(x[:, 0]), restarts=0)
    assert gp.fit_result.converged and gp.noise_var < 1e-7
    assert_allclose(gp.condition(x, np.sin(x[:, 0])).mean(X / 2), np.sin(X[:, 0] / 2), atol=1e-3)
    with pytest.raises(ValueError, match="Raise noise_var"):
        nk.GP(GP.kernel, 0).fit(x, Y, fixed="noise_var")


@pytest.mark.parametrize("per_layer", everyday([False, True], [False]))
def test_a_network_is_tuned(per_layer):
    net = nk.Sequential(nk.Repeat(2, nk.Dense(w_std=2, b_std=0.1), nk.Erf()), nk.Dense())
    start, y = nk.GP(nk.NNGP(net), 0.1), Y - 0.3 * X[:, 1]
    gp = start.fit(X, y, per_feature=True, per_layer=per_layer, restarts=0)
    values = gp.hyperparameters
    w_stds = [value for name, value in values.items() if name.endswith("w_std")]
    assert (
        len(w_stds) == 2 + per_layer and (w_stds[0] / w_stds[-1] == pytest.approx(2)) != per_layer
    )
    assert values["kernel.kernel.lengthscale"][1] > 10 * values["kernel.kernel.lengthscale"][0]
    assert gp.noise_var == pytest.approx(0.01, rel=0.5)


SOLVERS = {
    "vfe": nk.VFE(40),
    "fitc": nk.FITC(60),
    "svi": nk.SVI(40, batch_size=30),
    "cg": nk.ConjugateGradients(rank=30),
    "kiss": nk.KISS(),
    "large-kiss": nk.KISS(70),
}


@pytest.mark.parametrize("name", everyday(SOLVERS, ["vfe", "svi"]))
def test_every_solver_finds_the_exact_maximum(name):
    start = nk.GP(nk.RBF(), 1.0, mean=0.0)
    gp = nk.GP(start.kernel, 1.0, mean=0.0, solver=SOLVERS[name]).fit(X, Y, restarts=0)
    reached = nk.GP(gp.kernel, gp.noise_var, mean=gp.mean).log_marginal_likelihood(X, Y)
    assert gp.fit_result.converged and reached > start.fit(X, Y).fit_result.objective - 1


@pytest.mark.exhaustive
def test_a_fitted_gp_is_still_a_pytree_of_floats():
    slopes = jax.jit(jax.grad(nk.GP.log_marginal_likelihood))(GP.fit(X, Y), X, Y)
    assert np.abs(slopes.kernel.lengthscale).max() < 1e-2


@pytest.mark.exhaustive
def test_a_stretch_is_learned():
    x = np.linspace(0, 1, 150)
    y = np.sin(30 * x**3) + 0.05 * normal(0, 150)
    plain, gp = (nk.GP(k, 1).fit(x, y) for k in (nk.RBF(), nk.Paciorek.from_data(nk.RBF(), x)))
    assert gp.fit_result.objective > plain.fit_result.objective + 15
    assert np.divide(*gp.kernel.stretch(np.array([[0.1], [0.9]]))) > 3


def test_search_finds_a_trend_and_a_season(capsys):
    t = np.linspace(0, 10, 60)
    y = np.cos(5 * t) + 0.5 * t + 0.1 * normal(0, 60)
    found = nk.search_kernel(t, y, bases=[nk.Linear(), nk.Periodic()], depth=2, restarts=0)
    assert found.formula == "Linear + Periodic" and found.formula in capsys.readouterr().out
    assert found.gp.kernel.second.period == pytest.approx(2 * np.pi / 5, rel=0.01)


def test_expected_improvement_matches_quadrature():
    gains = np.array([3, 0, -1.9, -2.1, -30])
    expected = [quad(lambda g, m=m: g * norm.pdf(g, m, 2), 0, 30, epsabs=0)[0] for m in gains]
    assert_allclose(log_expected_improvement(gains, np.full(5, 4.0)), np.log(expected))
    assert np.diff(log_expected_improvement(-np.geomspace(1, 1e9, 50), np.ones(50))).max() < 0


def test_ask_and_tell():
    space = {"rate": nk.Range(1e-4, 1, log=True), "depth": nk.Range(1, 9, integer=True)}
    optimiser = nk.BayesianOptimiser(space, maximise=True)
    for _ in range(8):
        points = optimiser.ask(), optimiser.ask()
        assert points[0] != points[1]
        for p in points:
            optimiser.tell(p, -(np.log(p["rate"] / 0.01) ** 2) - (p["depth"] - 3) ** 2)
    assert optimiser.best[0] == {"rate": pytest.approx(0.01, rel=0.3), "depth": 3}
    with pytest.raises(ValueError, match="must be a finite number"):
        optimiser.tell(points[0], np.nan)
    with pytest.raises(ValueError, match=r"depth is 10\.0"):
        optimiser.tell({"rate": 0.1, "depth": 10}, 0)
    optimiser.tell(points[0], None)
    assert len(optimiser.values) == 17 and optimiser.ask() not in optimiser.points
