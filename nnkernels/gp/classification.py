"""Classification with a variational Gaussian process."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from nnkernels.checks import Inputs, as_count, as_labels, as_training_set
from nnkernels.gp import softmax
from nnkernels.gp.fitting.starts import fit
from nnkernels.gp.fitting.task import Options
from nnkernels.gp.model import FitResult, Model
from nnkernels.gp.posterior import Posterior
from nnkernels.gp.prediction import in_blocks
from nnkernels.gp.solvers.base import KEPT_BYTES, Problem
from nnkernels.gp.solvers.inducing import Basis
from nnkernels.gp.solvers.sparse import SVI, Belief, Projected, Sites
from nnkernels.gp.variational import blend, local_terms
from nnkernels.kernels.base import Kernel, as_kernel
from nnkernels.kernels.tuning import Glimpse
from nnkernels.progress import track

MOST_CLASSES = 1000
PASSES, LEAST_GAIN = 1000, 1e-7  # for each row
USUAL_VARIANCE = 16.0  # of a logit


class Classifier(Model):
    """p(y | f) is a sigmoid of one latent function for two classes, and else a softmax of one each.

    The posterior is the Gaussian that maximises the variational bound, with one covariance for all
    classes. Hensman, Matthews and Ghahramani 2015, arXiv:1411.2005.

    Args:
        classes: their number. Labels run from 0, so by default it is the largest label plus 1.
        solver: gives the inducing points and the batches. By default it is `SVI(500)`.
    """

    mean = None
    kernel: Kernel
    classes: int | None = eqx.field(static=True)
    solver: SVI
    fit_result: FitResult | None

    def __init__(
        self,
        kernel: Kernel,
        classes: int | None = None,
        *,
        solver: SVI | None = None,
        fit_result: FitResult | None = None,
    ):
        if not isinstance(solver, SVI | None):
            raise TypeError(f"A classifier's solver is SVI, such as nk.SVI(500), not {solver!r}.")
        self.kernel = as_kernel(kernel)
        self.solver = solver or SVI(500)
        self.fit_result = fit_result
        self.classes = None if classes is None else as_count(classes, "classes", 2)

    def condition(self, x: Inputs, y: ArrayLike) -> ClassPosterior:
        """The posterior given labels of shape (n,). This does not run under `jit`."""
        x, y = self.training_set(x, y)
        problem = self.problem(x, y)
        solution = _maximise(self, problem)
        error, var = solution.held_out(problem)
        sharpness = softmax.calibrate(problem.residual, problem.residual - error, var)
        return ClassPosterior(self, y, problem, solution, sharpness)

    def log_marginal_likelihood(self, x: Inputs, y: ArrayLike) -> jax.Array:
        """The variational lower bound on log p(y | x)."""
        return _maximise(self, self.problem(*self.training_set(x, y))).evidence

    def fit(
        self,
        x: Inputs,
        y: ArrayLike,
        *,
        fixed: str | Iterable[str] = (),
        per_feature: bool = False,
        per_layer: bool = False,
        restarts: int | None = None,
        steps: int = 1000,
        seed: int = 0,
    ) -> Classifier:
        """A classifier with tuned hyperparameters. The options are those of `GP.fit`."""
        options = Options(
            steps=steps,
            fixed=fixed,
            per_feature=per_feature,
            per_layer=per_layer,
            restarts=restarts,
            seed=seed,
        )
        return fit(self, *self.training_set(x, y), options)

    def problem(self, x: Inputs, y: jax.Array) -> Problem:
        return Problem(self.kernel, x, y.reshape(len(y), -1), 0.0)

    def guess(self, data: Glimpse) -> Self:
        centred = data._replace(y=data.y - data.y.mean(0))
        kernel = self.kernel.guess(centred, USUAL_VARIANCE * data.factor(0.2, 5))
        return dataclasses.replace(self, kernel=kernel)

    def observations(self, x: Inputs, y: Any, rows: Any) -> Any:
        return y.reshape(len(y), -1)

    def expected_log_likelihood(self, rows: Any, mean: Any, var: Any) -> Any:
        return softmax.expected_log_likelihood(rows, mean, var)

    def training_set(self, x: Inputs, y: Any) -> tuple[Inputs, jax.Array]:
        """The labels as 0 and 1 if there are two classes, and else as one-hot rows."""
        if np.asarray(y).dtype.kind not in "biuf":
            raise ValueError("Labels must be whole numbers from 0. nk.GPClassifier takes any.")
        x, y = as_training_set(x, y)
        labels, classes = np.asarray(y), self.classes
        if (
            labels.size > len(labels)
            and np.isin(labels, (0, 1)).all()
            and (labels.sum(1) == 1).all()
        ):
            labels, classes = labels.argmax(1), classes or labels.shape[1]  # one-hot rows
        classes = classes or int(np.clip(labels.max() + 1, 2, MOST_CLASSES))
        labels = as_labels(labels, classes)
        targets = labels if classes == 2 else labels[:, None] == np.arange(classes)
        return x, jnp.asarray(targets, y.dtype)


class ClassPosterior(Posterior):
    """A posterior over logits, which also gives the classes' probabilities.

    Attributes:
        sharpness: the factor on the logits' means that calibrates the leave-one-out probabilities.
    """

    sharpness: jax.Array

    def probabilities(self, x_test: Inputs) -> jax.Array:
        """With shape (m, classes), averaged over the posterior."""
        mean, var = (part.reshape(len(part), -1) for part in self.predict(x_test))
        return softmax.probabilities(self.sharpness * mean, var[:, 0])

    def labels(self, x_test: Inputs) -> jax.Array:
        """The most probable classes."""
        mean = self.mean(x_test)
        return (mean > 0).astype(int) if mean.ndim == 1 else mean.argmax(1)


class _Classified(Projected):
    def precisions(self, features: Any, missed: Any, y: Any, noise: Any) -> jax.Array:
        mean, var = self.belief.at(features)
        return local_terms(softmax.expected_log_likelihood, y, mean, var + missed)[1]

    def held_out(self, problem: Problem) -> tuple[jax.Array, jax.Array]:
        """With each row's own term taken out of its logits."""

        def at(block: Any) -> tuple[jax.Array, jax.Array]:
            return _cavity(self.belief, *self.basis.features(problem.kernel, block[0]), block[1])

        return in_blocks(at, (problem.x, problem.residual), self.support)


class _Attempt(NamedTuple):
    sites: Sites
    belief: Belief
    bound: float
    target: Sites  # where a whole natural-gradient step would lead


def _maximise(model: Classifier, problem: Problem) -> _Classified:
    """Natural-gradient steps on all rows, which are shortened whenever the bound falls."""
    kernel, x, y, _ = problem
    basis = Basis(kernel, model.solver.inducing_points(kernel, x))
    none = Sites.none(basis.size, y.shape[1])
    kept = None
    if len(y) * basis.size * y.dtype.itemsize <= KEPT_BYTES / 8:
        kept = basis.features(kernel, x)

    def attempt(sites: Sites) -> _Attempt:
        belief = sites.belief()
        term = functools.partial(_terms, belief)
        if kept is None:
            target, total = basis.total(term, (none, jnp.zeros(())), kernel, x, y)
        else:
            target, total = term(*kept, 1.0, y)
        return _Attempt(sites, belief, float(total - belief.divergence()), target)

    best, share = attempt(none), 1.0
    for _ in track(range(PASSES), PASSES, "Variational steps"):
        new = attempt(blend(best.sites, best.target, share))
        gain = new.bound - best.bound
        if abs(gain) < LEAST_GAIN * len(y) * share or share < 1e-6:
            return _Classified.of(basis, best.belief, jnp.asarray(best.bound))
        best, share = (new, min(1.0, 1.2 * share)) if gain > 0 else (best, share / 2)
    raise ArithmeticError(
        f"The variational posterior did not converge in {PASSES} steps. Scale the kernel down."
    )


@jax.jit
def _terms(belief: Belief, features: Any, missed: Any, real: Any, y: Any) -> tuple[Sites, Any]:
    mean, var = belief.at(features)
    values, precision, shift = local_terms(softmax.expected_log_likelihood, y, mean, var + missed)
    real = real * jnp.ones_like(values)
    return Sites.of(features, real * precision, real[:, None] * shift), (real * values).sum()


@jax.jit
def _cavity(belief: Belief, features: Any, missed: Any, y: Any) -> tuple[jax.Array, jax.Array]:
    mean, var = belief.at(features)
    _, precision, shift = local_terms(softmax.expected_log_likelihood, y, mean, var + missed)
    others = (1 - precision * var).clip(1e-6)
    return y - (mean - var[:, None] * shift) / others[:, None], var / others + missed
