"""The deep kernels that are timed, and the same in GPyTorch, whose environment runs this file."""

import itertools
import json
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
lazy import gpytorch
lazy import torch

from benchmarks.stopwatch import Run, repeated

FEATURES, LEARNING_RATE, NOISE_VAR = 13, 1e-3, 0.1
REPEATS = 3


class Workload(NamedTuple):
    rows: int
    widths: tuple[int, ...]
    steps: int
    inducing: int | None = None  # without them, the exact likelihood of all rows
    batch_size: int | None = None

    def data(self) -> tuple[np.ndarray, ...]:
        """x, y, x_test and the true function there."""
        rng = np.random.default_rng(0)
        x = rng.normal(size=(self.rows + 500, FEATURES))
        truth = np.sin(x[:, 0]) + x[:, 1] * x[:, 2] / 2
        y = truth + 0.1 * rng.normal(size=len(x))
        return x[:-500], y[:-500], x[-500:], truth[-500:]


WORKLOADS = {
    "exact-small": Workload(450, (50, 50, 2), 200),
    "exact-large": Workload(2000, (1000, 500, 50, 2), 10),
    "svi-small": Workload(20_000, (50, 50, 2), 600, 64, 128),
    "svi-large": Workload(20_000, (1000, 500, 50, 2), 200, 64, 512),
}


def trainings(train: Callable[[], Callable]) -> Run:
    """`train` returns a predictor, whose result is not timed."""
    run = repeated(train, REPEATS)
    return run._replace(result=np.asarray(run.result()).tolist())


def in_gpytorch(workload: Workload, precision: str) -> Callable:
    """The network is float32. Exact means Cholesky, and SVI takes natural gradients, like ours."""
    dtype, sizes = getattr(torch, precision), (FEATURES, *workload.widths)
    x, y, x_test, _ = (torch.from_numpy(a).to(dtype) for a in workload.data())
    variational, exact = gpytorch.variational, workload.inducing is None

    def train() -> Callable:
        torch.manual_seed(0)
        layers = [*(torch.nn.Linear(*pair), torch.nn.ReLU()) for pair in itertools.pairwise(sizes)]
        network = torch.nn.Sequential(*layers[:-1])
        likelihood = gpytorch.likelihoods.GaussianLikelihood()
        for layer in layers[::2]:  # as in Flax
            torch.nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
            torch.nn.init.zeros_(layer.bias)
        rbf = gpytorch.kernels.RBFKernel(ard_num_dims=sizes[-1])
        kernel = gpytorch.kernels.ScaleKernel(rbf).to(dtype)
        rbf.lengthscale, kernel.outputscale, likelihood.noise = 1.0, 1.0, NOISE_VAR

        def prior(_: Any, rows: Any) -> Any:
            cov = kernel(network(rows.float()).to(dtype))
            return gpytorch.distributions.MultivariateNormal(rows.new_zeros(len(rows)), cov)

        class Exact(gpytorch.models.ExactGP):
            forward = prior

        class Sparse(gpytorch.models.ApproximateGP):
            forward = prior

            def __init__(self) -> None:
                belief = variational.NaturalVariationalDistribution(workload.inducing)
                points = x[: workload.inducing]
                super().__init__(variational.VariationalStrategy(self, points, belief, False))

        model = (Exact(x, y, likelihood) if exact else Sparse()).to(dtype)
        parts = network, kernel, likelihood.to(dtype)
        optimizers = [torch.optim.Adam([*p.parameters() for p in parts], LEARNING_RATE, fused=True)]
        if exact:
            objective = gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model)
        else:
            objective = gpytorch.mlls.VariationalELBO(likelihood, model, len(y))
            optimizers.append(gpytorch.optim.NGD(model.variational_parameters(), len(y), lr=0.1))
        with gpytorch.settings.max_cholesky_size(len(y)):
            for _ in range(workload.steps):
                rows = slice(None) if exact else torch.randint(len(y), (workload.batch_size,))
                (-objective(model(x[rows]), y[rows])).backward()
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()

        def predict() -> Any:
            settings = gpytorch.settings
            with (
                torch.no_grad(),
                settings.max_cholesky_size(len(y)),
                settings.skip_posterior_variances(),
            ):
                return model.eval()(x_test).mean

        return predict

    return train


if __name__ == "__main__":
    name, precision = sys.argv[1:]
    print(json.dumps(trainings(in_gpytorch(WORKLOADS[name], precision))))
