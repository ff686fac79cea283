"""Splits the data, runs each method, and scores it."""

import functools
import inspect
import numbers
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
import sklearn.base
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.pipeline import Pipeline

from nnkernels import metrics
from nnkernels.baselines.comparison.methods import BY_NAME, has_labels
from nnkernels.baselines.comparison.report import Comparison
from nnkernels.baselines.processes.process import Mixture
from nnkernels.checks import as_choice, as_count, as_inputs, as_labels, as_rows, example_shape
from nnkernels.estimates import channel_mean_and_scale, mean_and_scale
from nnkernels.gp.estimators import GPClassifier, GPRegressor
from nnkernels.gp.prediction import Prediction
from nnkernels.kernels.base import Kernel
from nnkernels.layers.base import Layer
from nnkernels.progress import track

TASKS = ("regression", "classification")
FEWEST_ROWS = 10  # to train on


def compare(
    x: Any,
    y: Any,
    methods: Iterable[str] | Mapping[str, Any] = tuple(BY_NAME),
    *,
    splits: Any = 5,
    task: str | None = None,
    seed: int = 0,
) -> Comparison:
    """Each method's error, log density, calibration error and time, on the same splits.

    Args:
        methods: names from `nk.methods.BY_NAME`, or a dict from names of your choice to such a
            name, a scikit-learn estimator, or a function like those in `nk.methods`.
        splits: a number of folds, a scikit-learn splitter, or pairs of training and test rows.
        task: "regression" or "classification". By default, floats in y mean regression.
    """
    chosen, x, seed = _functions(methods), as_inputs(x, "x"), as_count(seed, "seed", 0)
    example_shape(x)
    task, y, classes = _targets(y, task, len(x))
    pairs = _pairs(splits, x, y, classes, seed)
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in chosen}
    jobs = [(name, index) for index in range(len(pairs)) for name in chosen]
    for name, index in track(jobs, len(jobs), "Comparing"):
        try:
            runs[name].append(_run(chosen[name], x, y, pairs[index], seed + index))
        except Exception as error:
            error.add_note(f"This was the method {name!r}, on split {index}.")
            if any(runs.values()):
                vars(error)["comparison"] = _collected(task, runs)
                error.add_note("The error's attribute `comparison` holds all that was finished.")
            raise
    return _collected(task, runs)


def _collected(task: str, runs: Mapping[str, list[dict[str, float]]]) -> Comparison:
    done = {name: own for name, own in runs.items() if own}
    return Comparison(
        task, {n: {s: [r[s] for r in own] for s in own[0]} for n, own in done.items()}
    )


def _functions(methods: Any) -> dict[str, Callable]:
    if not isinstance(methods, Mapping):
        methods = [methods] if isinstance(methods, str) else [*methods]
        if not all(isinstance(name, str) for name in methods):
            raise TypeError('Methods of your own need names: pass a dict, like {"mine": method}.')
        methods = {name: name for name in methods}
    if not methods:
        raise ValueError("methods is empty.")

    def function(method: Any) -> Any:
        if isinstance(method, str):
            return BY_NAME[as_choice(method.replace("-", " "), "A method", BY_NAME)]
        if hasattr(method, "get_params") and not isinstance(method, type):
            return functools.partial(_estimator, method)
        if not callable(method) or isinstance(method, type | Kernel | Layer):
            raise TypeError(
                "A method is a name, a scikit-learn estimator or a function, such as "
                f"functools.partial(nk.methods.gp, kernel=nk.RBF()), not {method!r}."
            )
        return method

    return {str(name): function(method) for name, method in methods.items()}


def _estimator(template: Any, x: Any, y: Any, x_test: Any, seed: int) -> Any:
    model = sklearn.base.clone(template)
    unseeded = (
        n for n, v in model.get_params().items() if n.endswith("random_state") and v is None
    )
    model.set_params(**dict.fromkeys(unseeded, seed))
    if sklearn.base.is_classifier(model) != has_labels(y):
        raise TypeError(f"{type(model).__name__} is not for this task. Is `task` what you meant?")
    if not isinstance(model, GPRegressor | GPClassifier):  # only ours take images
        x, x_test = (rows.reshape(len(rows), -1) for rows in (x, x_test))
    model.fit(x, y)
    if hasattr(model, "predict_proba"):
        return model.predict_proba(x_test)
    last = model[-1] if isinstance(model, Pipeline) else model
    if "return_std" in inspect.signature(last.predict).parameters:
        mean, std = model.predict(x_test, return_std=True)
        return mean, std**2
    return model.predict(x_test)


def _targets(y: Any, task: str | None, n: int) -> tuple[str, np.ndarray, np.ndarray | None]:
    """The task, then floats or labels from 0, and the classes that those stand for."""
    values = np.asarray(y)
    if values.shape[:1] != (n,) or values.ndim > 2:
        raise ValueError(f"x has {n} rows, but y has shape {values.shape}.")
    values = values[:, 0] if values.shape[1:] == (1,) else values
    task = as_choice(task or TASKS[values.dtype.kind != "f"], "task", TASKS)
    if task == "regression":
        return task, as_rows(values, "y").astype(float), None
    if values.ndim > 1:
        raise ValueError(f"Labels must have shape ({n},), not {values.shape}. Is it a regression?")
    for row, label in enumerate(values):
        if not isinstance(label, str) and str(label) in ("None", "nan", "<NA>"):
            raise ValueError(f"y has no label in row {row}.")
    classes, labels = np.unique(values, return_inverse=True)
    if len(classes) < 2:
        raise ValueError(f"y has only one class, {classes[0]}.")
    return task, labels, classes


def _pairs(splits: Any, x: Any, y: Any, classes: Any, seed: int) -> list[list[np.ndarray]]:
    cure = "Drop or merge rare classes or, for a quantity, set the task to regression."
    if len(y) <= FEWEST_ROWS:
        raise ValueError(f"A comparison needs over {FEWEST_ROWS} rows, but there are {len(y)}.")
    if classes is not None and (counts := np.bincount(y)).min() < 2:
        raise ValueError(f"The class {classes[counts.argmin()]} has only one row. {cure}")
    if isinstance(splits, numbers.Number):
        folds = KFold if classes is None else StratifiedKFold
        splits = folds(as_count(splits, "splits", 2), shuffle=True, random_state=seed)
    given = splits.split(x, y) if hasattr(splits, "get_n_splits") else splits
    pairs = [[np.arange(len(y))[np.asarray(rows)] for rows in pair] for pair in given]
    if not pairs or any(len(pair) != 2 or pair[0].ndim != 1 for pair in pairs):
        raise ValueError("splits must be a number, a splitter or a list of (train, test) pairs.")
    for index, (train, test) in enumerate(pairs):
        if len(train) < FEWEST_ROWS or not len(test):
            raise ValueError(f"Split {index} needs {FEWEST_ROWS} rows to train on and one to test.")
        if len(shared := np.intersect1d(train, test)):
            raise ValueError(f"Split {index} has row {shared[0]} for both training and testing.")
        if classes is not None and len(absent := np.setdiff1d(y, y[train])):
            raise ValueError(
                f"Split {index} trains on no row of class {classes[absent[0]]}. {cure}"
            )
    return pairs


def _run(method: Callable, x: Any, y: Any, pair: Any, seed: int) -> dict[str, float]:
    """Images and sequences are standardised by channel. Scores are in y's own units."""
    train, test = pair
    x_mean, x_scale = channel_mean_and_scale(x[train])
    x_train, x_test = ((x[rows] - x_mean) / x_scale for rows in (train, test))
    started = time.perf_counter()
    centre, scale = mean_and_scale(y[train])
    targets = y[train] if has_labels(y) else (y[train] - centre) / scale
    found = method(x_train, targets, x_test, seed)
    found = jax.device_get(tuple(found) if isinstance(found, Prediction | Mixture) else found)
    seconds = time.perf_counter() - started
    if has_labels(y):
        scores = _classified(y[test], as_rows(found, "The prediction"), y.max() + 1)
    else:
        scores = _regressed(y[test], found, centre, scale)
    return scores | {"seconds": seconds}


def _classified(labels: np.ndarray, found: np.ndarray, classes: int) -> dict[str, float]:
    if found.shape == labels.shape and not (found % 1).any():
        return {"error": float(np.mean(as_labels(found, classes) != labels))}
    chances = metrics.as_class_probabilities(found, len(labels), classes)
    return {"error": float(np.mean(chances.argmax(1) != labels)), **_probabilistic(labels, chances)}


def _regressed(y: np.ndarray, found: Any, centre: Any, scale: Any) -> dict[str, float]:
    mean, var = found if isinstance(found, tuple) else (found, None)
    mean = as_rows(mean, "The predicted mean")
    if mean.shape != y.shape or (
        var is not None and np.shape(var) not in ((), y.shape[1:], y.shape)
    ):
        raise ValueError(
            f"The mean must have shape {y.shape}, and any variance that, {y.shape[1:]} or (), but "
            f"they have {mean.shape} and {np.shape(var)}."
        )
    scores = {"error": metrics.rmse(y, mean := centre + scale * mean)}
    if var is None:
        return scores
    return scores | _probabilistic(y, mean, scale**2 * np.broadcast_to(var, y.shape))


def _probabilistic(*arguments: Any) -> dict[str, float]:
    return {
        "log_density": metrics.log_density(*arguments),
        "calibration_error": metrics.calibration_error(*arguments),
    }
