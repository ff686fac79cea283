"""Every solver against the exact posterior, which test_gp checks against scikit-learn."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal

import nnkernels as nk
from nnkernels.gp.solvers import inducing, iterative, kiss
from tests.architectures import mlp, normal
from tests.comparisons import everyday

X, X_TEST = normal(0, 60, 1), 2 * normal(1, 7, 1)  # some test inputs lie outside the grid
Y = np.sin(2 * X + [0, 1]) + 0.1 * normal(2, 60, 2)
NOISE = np.linspace(0.02, 0.1, 60)
SOLVERS = {
    "cg": nk.ConjugateGradients(1e-11, rank=4, probes=64),
    "matrix-free": nk.ConjugateGradients(1e-11, rank=4, probes=64, stored_bytes=0),
    "vfe": nk.VFE(56),
    "fitc": nk.FITC(56),
    "svi": nk.SVI(56),
    "kiss": nk.KISS(600),
    "large-kiss": nk.KISS(1001),
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(iterative, "BLOCK", 25)
    monkeypatch.setattr(inducing, "BLOCK_ENTRIES", 1)
    monkeypatch.setattr(kiss, "LARGEST_DIRECT", 1000)


def model(solver=None, lengthscale=0.6):
    return nk.GP(nk.RBF(lengthscale, 1.3), NOISE, mean=0.3, solver=solver)


@pytest.mark.parametrize("name", everyday(SOLVERS, ["vfe", "fitc", "kiss"]))
def test_with_a_large_budget_every_call_is_exact(name):
    def calls(posterior):
        return [
            *posterior.predict(X_TEST),
            posterior.mean(X_TEST),
            posterior.cov(X_TEST),
            posterior.sample(jax.random.key(0), X_TEST, 2),
            *posterior.leave_one_out(),
        ]

    exact, ours = model().condition(X, Y), model(SOLVERS[name]).condition(X, Y)
    tolerance = 1e-8 if isinstance(SOLVERS[name], nk.ConjugateGradients) else 2e-5
    for found, expected in zip(calls(ours), calls(exact), strict=True):
        assert_allclose(found, expected, rtol=0, atol=tolerance)
    gap = abs(ours.log_marginal_likelihood() - exact.log_marginal_likelihood())
    assert gap < 1e-4 + 4 * ours.log_marginal_likelihood_stderr()


@pytest.mark.exhaustive
def test_the_stochastic_log_determinant_has_no_bias():
    exact = model().log_marginal_likelihood(X, Y)
    posterior = model(nk.ConjugateGradients(rank=4, probes=10_000)).condition(X, Y)
    stderr = posterior.log_marginal_likelihood_stderr()
    assert abs(posterior.log_marginal_likelihood() - exact) < 4 * stderr < 0.5


@pytest.mark.parametrize("name", everyday(SOLVERS, ["vfe"]))
def test_gradients_under_jit(name):
    def slopes(solver):
        def both(lengthscale):
            posterior = model(solver, lengthscale).condition(X, Y)
            return posterior.mean(X_TEST).sum(), posterior.log_marginal_likelihood()

        return map(float, jax.jit(jax.jacrev(both))(0.6))

    (ours, evidence), (exact, exact_evidence) = slopes(SOLVERS[name]), slopes(None)
    assert ours == pytest.approx(exact, rel=1e-4)
    stochastic = name in ("cg", "matrix-free", "large-kiss")
    assert evidence == pytest.approx(exact_evidence, rel=0.1 if stochastic else 1e-4)


@pytest.mark.parametrize("kind", everyday([nk.VFE, nk.FITC, nk.SVI, nk.KISS], [nk.VFE]))
def test_the_error_falls_as_the_budget_grows(kind):
    exact, errors = model().condition(X, Y), []
    for budget in (6, 12, 48):
        posterior = model(kind(budget)).condition(X, Y)
        errors.append(np.abs(np.subtract([*posterior.predict(X)], [*exact.predict(X)])).max())
    assert errors[0] > 2 * errors[1] > 100 * errors[2]


@pytest.mark.parametrize("kind", [nk.VFE, nk.FITC])
def test_few_inducing_points_give_the_papers_formulas(kind):
    points, gp = X[:4], model(kind(X[:4]))
    k, cross = np.asarray(gp.kernel(X)), np.asarray(gp.kernel(X, points))
    missed = k.diagonal() - (q := cross @ np.linalg.solve(gp.kernel(points), cross.T)).diagonal()
    cov = q + np.diag(NOISE + missed * (kind is nk.FITC))
    evidence = multivariate_normal(cov=cov).logpdf(Y.T - 0.3).sum()
    posterior = gp.condition(X, Y)
    assert_allclose(
        posterior.log_marginal_likelihood(), evidence - (missed / NOISE).sum() * (kind is nk.VFE)
    )
    assert_allclose(posterior.mean(X), 0.3 + q @ np.linalg.solve(cov, Y - 0.3), atol=1e-8)


def test_chosen_points_explain_more_than_random_ones():
    x, kernel = np.vstack([normal(0, 280, 2) / 10, 2 * normal(1, 20, 2)]), nk.Matern(2.5)

    def missed(points):
        return inducing.Basis(kernel, points).features(kernel, x)[1].sum()

    assert missed(inducing.choose(kernel, x, 40)) < missed(x[::8]) / 10


@pytest.mark.parametrize("features", everyday([1, 2, 3], [2]))
def test_the_default_grid_is_fine_enough(features):
    x = np.random.default_rng(0).random((200, features))
    y, kernel = np.sin(4 * x).sum(1), nk.RBF(0.02 * features**3)
    exact, ours = (nk.GP(kernel, 0.01, solver=s).condition(x, y) for s in (None, nk.KISS()))
    assert (abs(ours.mean(x) - exact.mean(x)) < 0.3 * exact.predict(x).std).all()


@pytest.mark.parametrize("name", everyday(["cg", "matrix-free", "vfe"], ["vfe"]))
def test_network_kernels_on_structured_inputs(name):
    x = nk.Masked(normal(0, 30, 4, 2), np.arange(4) < np.arange(30)[:, None] % 4 + 1)
    net = nk.Sequential(nk.Dense(), nk.Erf(), nk.GlobalAvgPool(), nk.Dense())
    exact, ours = (
        nk.GP(nk.NTK(net), 0.1, solver=s).condition(x, Y[:30]) for s in (None, SOLVERS[name])
    )
    assert_allclose([*ours.predict(x[:5])], [*exact.predict(x[:5])], atol=1e-7)


@pytest.mark.parametrize("solver", [nk.VFE(), nk.FITC(), nk.SVI(), nk.KISS()])
def test_approximations_refuse_zero_noise(solver):
    for noise in (0, NOISE - NOISE[0]):
        with pytest.raises(ValueError, match="needs a noise_var above 0"):
            nk.GP(nk.RBF(), noise, solver=solver).condition(X, Y)


def test_the_default_grid_does_not_alias_a_period():
    problem = nk.GP(nk.Periodic(1.0), 0.04).problem(np.array([[0], [506.0]]), np.zeros(2))
    assert nk.KISS()._grid(problem, 10**5).gap[0] < 0.2


def test_an_unfinished_solve_is_an_error():
    with pytest.raises(ArithmeticError, match=r"did not reach .* in 3 steps"):
        model(nk.ConjugateGradients(1e-11, rank=4, steps=3)).condition(X, Y)
    with pytest.raises(ArithmeticError, match="outside what the kernel can fit"):
        nk.GP(nk.Linear(), 0, solver=nk.ConjugateGradients(rank=4)).condition(X, Y)


def test_refusals_name_the_way_that_works():
    with pytest.raises(MemoryError, match=r"GB.*ConjugateGradients"):
        nk.GP(nk.RBF(), 0.1).condition(np.arange(1e6), np.zeros(10**6))
    with pytest.raises(ValueError, match=r"stationary.*VFE"):
        nk.GP(nk.NNGP(mlp(1)), 0.1, solver=nk.KISS()).condition(X, Y)
    with pytest.raises(ValueError, match="noise_var has 60 entries, but x has 7 rows"):
        model().condition(X_TEST, Y[:7])
