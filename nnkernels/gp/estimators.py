"""Gaussian processes as scikit-learn estimators."""

from typing import Any, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from nnkernels.estimates import channel_mean_and_scale, mean_and_scale
from nnkernels.gp.classification import Classifier
from nnkernels.gp.process import GP
from nnkernels.gp.solvers.base import Solver
from nnkernels.gp.solvers.sparse import SVI
from nnkernels.kernels.base import Kernel
from nnkernels.kernels.stationary import Matern

FORMATS: dict[str, Any] = {"dtype": np.float64, "allow_nd": True}
AS_GIVEN: tuple[Any, Any] = 0.0, 1.0  # the mean and the scale that change nothing


class _Estimator(BaseEstimator):
    kernel: Kernel | None
    standardise: bool
    tune: bool
    per_feature: bool
    fixed: Any
    restarts: int | None
    random_state: Any
    x_mean_: Any
    x_std_: Any

    def _training_inputs(self, x: np.ndarray) -> np.ndarray:
        self.x_mean_, self.x_std_ = channel_mean_and_scale(x) if self.standardise else AS_GIVEN
        return (x - self.x_mean_) / self.x_std_

    def _inputs(self, x: Any) -> np.ndarray:
        check_is_fitted(self)
        return (validate_data(self, x, reset=False, **FORMATS) - self.x_mean_) / self.x_std_

    def _kernel(self, x: np.ndarray) -> Kernel:
        return Matern(2.5, float(np.sqrt(x[0].size))) if self.kernel is None else self.kernel

    def _condition(self, model: Any, x: np.ndarray, y: np.ndarray) -> Self:
        if self.tune:
            seed = int(check_random_state(self.random_state).randint(2**31 - 1))
            options = {"fixed": self.fixed, "per_feature": self.per_feature, "seed": seed}
            model = model.fit(x, y, restarts=self.restarts, **options)
        self.gp_, self.posterior_ = model, model.condition(x, y)
        return self


class GPRegressor(RegressorMixin, _Estimator):
    """`nk.GP` on standardised inputs and targets. y may have many columns.

    The kernel is Matérn-5/2 by default. It and `noise_var` are in standardised units, and are
    starting values if `tune` is set. The other options are those of `GP` and `GP.fit`.

    Attributes:
        gp_: the tuned GP, with its `fit_result`.
        posterior_: its posterior, in standardised units.
    """

    y_mean_: Any
    y_std_: Any

    def __init__(
        self,
        kernel: Kernel | None = None,
        noise_var: float = 0.1,
        *,
        solver: Solver | None = None,
        standardise: bool = True,
        tune: bool = True,
        per_feature: bool = False,
        fixed: Any = (),
        restarts: int | None = None,
        random_state: Any = 0,
    ):
        self.kernel, self.noise_var, self.solver = kernel, noise_var, solver
        self.standardise, self.tune, self.per_feature = standardise, tune, per_feature
        self.fixed, self.restarts, self.random_state = fixed, restarts, random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any) -> Self:
        x, y = validate_data(self, X, y, multi_output=True, y_numeric=True, **FORMATS)
        self.y_mean_, self.y_std_ = (
            mean_and_scale(y.astype(float)) if self.standardise else AS_GIVEN
        )
        gp = GP(self._kernel(x), self.noise_var, solver=self.solver)
        return self._condition(gp, self._training_inputs(x), (y - self.y_mean_) / self.y_std_)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean and, if asked, the standard deviation of a new observation, in y's units."""
        x = self._inputs(X)
        if not return_std:
            return np.asarray(self.posterior_.mean(x)) * self.y_std_ + self.y_mean_
        mean, var = jax.device_get(tuple(self.posterior_.predict(x, noise=True)))
        return mean * self.y_std_ + self.y_mean_, np.sqrt(var) * self.y_std_


class GPClassifier(ClassifierMixin, _Estimator):
    """`nk.Classifier` on standardised inputs, for labels of any type. See `GPRegressor`."""

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        solver: SVI | None = None,
        standardise: bool = True,
        tune: bool = True,
        per_feature: bool = False,
        fixed: Any = (),
        restarts: int | None = None,
        random_state: Any = 0,
    ):
        self.kernel, self.solver = kernel, solver
        self.standardise, self.tune, self.per_feature = standardise, tune, per_feature
        self.fixed, self.restarts, self.random_state = fixed, restarts, random_state

    def fit(self, X: Any, y: Any) -> Self:
        x, y = validate_data(self, X, y, **FORMATS)
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"y has only one class, {classes[0]!r}. A classifier needs two.")
        self.classes_ = classes
        model = Classifier(self._kernel(x), len(classes), solver=self.solver)
        return self._condition(model, self._training_inputs(x), labels)

    def predict(self, X: Any) -> np.ndarray:
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Calibrated probabilities, with a column for each of `classes_`."""
        x = self._inputs(X)
        return np.array(self.posterior_.probabilities(x))
