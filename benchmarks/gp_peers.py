"""One timing of another library, as JSON: `python -m benchmarks.gp_peers PEER TASK TABLE.npy`."""

import functools
import json
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.gp_workloads import CG_RANK, CG_TOLERANCE, FIT_START, FIXED, SVI, split, timed


def scikit_learn(x: Any, y: Any, *_: Any) -> Callable:
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import Matern, WhiteKernel

    lengths = np.full(x.shape[1], FIT_START["lengthscale"])
    kernel = FIT_START["variance"] * Matern(lengths, nu=2.5) + WhiteKernel(FIT_START["noise_var"])
    return lambda: GaussianProcessRegressor(kernel).fit(x, y).log_marginal_likelihood_value_


def gpjax(method: str, x: Any, y: Any, *_: Any) -> Callable:
    import jax

    jax.config.update("jax_enable_x64", True)
    import gpjax as gpx

    def loss(model: Any, data: Any) -> Any:
        return -gpx.objectives.conjugate_mll(model, data)

    def fit() -> Any:
        lengths = jax.numpy.full(x.shape[1], FIT_START["lengthscale"])
        kernel = gpx.kernels.Matern52(lengthscale=lengths, variance=FIT_START["variance"])
        prior = gpx.gps.Prior(mean_function=gpx.mean_functions.Zero(), kernel=kernel)
        model = prior * gpx.likelihoods.Gaussian(obs_stddev=FIT_START["noise_var"] ** 0.5)
        given = {"model": model, "objective": loss, "train_data": gpx.Dataset(x, y[:, None])}
        if method == "lbfgs":
            return -gpx.fit_lbfgs(**given)[1]
        return -gpx.fit_scipy(**given, verbose=False)[1][-1]

    return fit


def scipy_by_hand(x: Any, y: Any, x_test: Any, _: Any) -> Callable:
    from scipy.linalg import cho_factor, cho_solve
    from scipy.spatial.distance import cdist

    def rbf(a: Any, b: Any) -> np.ndarray:
        matrix = cdist(a, b, "sqeuclidean")
        matrix *= -0.5 / FIXED["lengthscale"] ** 2
        return np.exp(matrix, out=matrix)

    def mean() -> np.ndarray:
        matrix = rbf(x, x)
        matrix[np.diag_indices(len(x))] += FIXED["noise_var"]
        factor = cho_factor(matrix.T, lower=True, overwrite_a=True, check_finite=False)
        return rbf(x_test, x) @ cho_solve(factor, y, check_finite=False)

    return mean


def gpytorch_cg(rank: int, *arrays: Any) -> Callable:
    import gpytorch
    import torch
    from gpytorch import settings

    torch.set_default_dtype(torch.float64)
    x, y, x_test, _ = map(torch.from_numpy, arrays)
    kernel, likelihood = gpytorch.kernels.RBFKernel(), gpytorch.likelihoods.GaussianLikelihood()
    kernel.lengthscale, likelihood.noise = FIXED["lengthscale"], FIXED["noise_var"]

    class Model(gpytorch.models.ExactGP):
        def forward(self, x: Any) -> Any:
            return gpytorch.distributions.MultivariateNormal(torch.zeros(len(x)), kernel(x))

    def mean() -> Any:
        with (
            torch.no_grad(),
            settings.max_cholesky_size(0),
            settings.fast_computations(True, True, True),
            settings.eval_cg_tolerance(CG_TOLERANCE),
            settings.max_preconditioner_size(rank),
            settings.skip_posterior_variances(),
        ):
            return Model(x, y, likelihood).eval()(x_test).mean

    return mean


def gpytorch_svi(*arrays: Any) -> Callable:
    """Natural gradients and Adam, which is the method that we use too."""
    import gpytorch
    import torch
    from gpytorch import variational

    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    x, y, x_test, _ = map(torch.from_numpy, arrays)

    class Model(gpytorch.models.ApproximateGP):
        def __init__(self) -> None:
            belief = variational.NaturalVariationalDistribution(SVI["inducing"])
            super().__init__(variational.VariationalStrategy(self, x[: SVI["inducing"]], belief))
            matern = gpytorch.kernels.MaternKernel(2.5, ard_num_dims=x.shape[1])
            self.kernel = gpytorch.kernels.ScaleKernel(matern)

        def forward(self, x: Any) -> Any:
            return gpytorch.distributions.MultivariateNormal(torch.zeros(len(x)), self.kernel(x))

    def mean() -> Any:
        model, likelihood = Model(), gpytorch.likelihoods.GaussianLikelihood()
        bound = gpytorch.mlls.VariationalELBO(likelihood, model, len(y))
        natural = gpytorch.optim.NGD(model.variational_parameters(), len(y), lr=0.1)
        adam = torch.optim.Adam([*model.hyperparameters(), *likelihood.parameters()], lr=0.03)
        for _ in range(SVI["steps"]):
            rows = torch.randint(len(y), (SVI["batch_size"],))
            natural.zero_grad()
            adam.zero_grad()
            (-bound(model(x[rows]), y[rows])).backward()
            natural.step()
            adam.step()
        with torch.no_grad():
            return model.eval()(x_test).mean

    return mean


PEERS: dict[str, dict[str, Callable]] = {
    "fit": {
        "scikit-learn": scikit_learn,
        "GPJax, fit_scipy": functools.partial(gpjax, "scipy"),
        "GPJax, fit_lbfgs": functools.partial(gpjax, "lbfgs"),
    },
    "condition": {"SciPy by hand": scipy_by_hand},
    "cg": {f"GPyTorch, rank {r}": functools.partial(gpytorch_cg, r) for r in (15, 100, CG_RANK)},
    "svi": {"GPyTorch": gpytorch_svi},
}

if __name__ == "__main__":
    peer, task, table = sys.argv[1:]
    print(json.dumps(timed(PEERS[task][peer](*split(np.load(table), task)), task != "fit")))
