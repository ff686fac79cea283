"""Stands in for `neural_tangents.predict`.

A kernel has two axes for each axis of y that is not in `trace_axes`. Here those become the rows of
a matrix, and the traced axes become columns that share it.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.checks import as_momentum, as_scale, is_traced, require_finite
from nnkernels.dynamics.any_loss import flow
from nnkernels.dynamics.closed_form import stable_rate, trained_covariance
from nnkernels.nt.arguments import (
    BOTH,
    Axes,
    Get,
    answer,
    for_each_set,
    is_pair,
    precision_of,
    wanted,
)
from nnkernels.nt.systems import ERASED, Columns, System, as_matrix, as_zipped
from nnkernels.precision import cast_floats, matmul

TRAINED = {"nngp": "nngp", "ntk": "ntk", "ntkgp": "ntk"}  # the kernel that moves each


class Gaussian(NamedTuple):
    mean: Any
    covariance: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ODEState:
    """The outputs and, under momentum, their velocities."""

    fx_train: Any = None
    fx_test: Any = None
    qx_train: Any = None
    qx_test: Any = None


def gp_inference(
    k_train_train: Any,
    y_train: Any,
    diag_reg: Any = 0.0,
    diag_reg_absolute_scale: bool = False,
    trace_axes: Axes = (-1,),
) -> Callable:
    """The posterior for "nngp" and "ntkgp", and for "ntk" the ensemble at infinite time."""
    columns = Columns(y_train, trace_axes)

    @functools.cache
    def system(name: str) -> System:
        return System(_named(k_train_train, name), columns, diag_reg, diag_reg_absolute_scale)

    def predict_fn(get: Get = None, k_test_train: Any = None, k_test_test: Any = None) -> Any:
        given = k_train_train, k_test_train, k_test_test
        names = wanted(get, TRAINED)
        results = {name: _ensemble(system(TRAINED[name]), name, None, *given) for name in names}
        return answer("Gaussians", get, results)

    return predict_fn


def gradient_descent_mse_ensemble(
    kernel_fn: Callable,
    x_train: Any,
    y_train: Any,
    learning_rate: Any = 1.0,
    diag_reg: Any = 0.0,
    diag_reg_absolute_scale: bool = False,
    trace_axes: Axes = (-1,),
    **kernel_fn_train_train_kwargs: Any,
) -> Callable:
    """`nk.GradientFlow`, for any kernel_fn. With "nngp", only the last layer trains."""
    columns, train_options = Columns(y_train, trace_axes), kernel_fn_train_train_kwargs
    known: dict[str, System] = {}

    def predict_fn(
        t: Any = None,
        x_test: Any = None,
        get: Get = None,
        compute_cov: bool = False,
        **kernel_fn_test_test_kwargs: Any,
    ) -> Any:
        names = wanted(get, BOTH)
        needed = tuple(name for name in BOTH if name in names or (compute_cov and name == "nngp"))
        systems = dict(known)
        if missing := tuple(name for name in needed if name not in known):
            found = kernel_fn(x_train, None, missing, **train_options)
            for name, kernel in zip(missing, found, strict=True):
                systems[name] = System(kernel, columns, diag_reg, diag_reg_absolute_scale)
            known.update({} if is_traced(found) else systems)
        kernels = {name: system.kernel for name, system in systems.items()}
        cross, prior = None, compute_cov or None
        if x_test is not None:
            options = train_options | kernel_fn_test_test_kwargs
            cross = kernel_fn(x_test, x_train, needed, **_across(options, train_options))
            prior = kernel_fn(x_test, None, "nngp", **options) if compute_cov else None
        times = None if t is None else jnp.asarray(t) * learning_rate
        given = times, answer("Kernels", BOTH, kernels), cross, prior
        try:
            return answer("Gaussians", get, {n: _ensemble(systems[n], n, *given) for n in names})
        except ValueError as error:
            if str(error) != ERASED or precision_of(x_train) != np.float32:
                raise
        with jax.enable_x64(True):  # float32 has lost the digits that this solve needs
            results = in_float64()(
                t, cast_floats(x_test, np.float64), get, compute_cov, **kernel_fn_test_test_kwargs
            )
        return cast_floats(results, np.float32)

    @functools.cache
    def in_float64() -> Callable:
        settings = learning_rate, diag_reg, diag_reg_absolute_scale, trace_axes
        return gradient_descent_mse_ensemble(
            kernel_fn, cast_floats(x_train, np.float64), y_train, *settings, **train_options
        )

    return predict_fn


def _across(test: dict[str, Any], train: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments between test and training inputs."""
    if unknown := set(test) - set(train):
        raise ValueError(f"{sorted(unknown)} must be given for the training inputs too.")
    first, second = for_each_set(test)[0], for_each_set(train)[0]
    return {name: (first[name], second[name]) if is_pair(v) else v for name, v in test.items()}


def _ensemble(system: System, name: str, t: Any, train: Any, cross: Any, prior: Any) -> Any:
    """The mean and, given a `prior` of the test inputs, the covariance. `cross` None means X."""
    trained, start = ("ntk", "nngp") if name == "ntk" else (TRAINED[name],) * 2
    own = None if cross is None else _named(cross, trained)
    mean = system.change(t, system.columns.y, own)
    if prior is None:
        return mean
    if name == "ntk" and not all(hasattr(k, "nngp") for k in (train, cross) if k is not None):
        raise ValueError('The covariance for "ntk" needs Kernels that hold the NNGP too.')
    inner = as_matrix(train.nngp) if name == "ntk" else system.regularised
    between, outer = inner, inner
    if cross is not None:
        between, outer = as_matrix(_named(cross, start)).T, as_matrix(_named(prior, start))
    rows = (system.kernel if own is None else own).shape[::2]

    def covariance(weights: jax.Array) -> jax.Array:
        return as_zipped(trained_covariance(outer, between, inner, weights), rows)

    return Gaussian(mean, require_finite(system.of_weights(t, own, covariance).astype(mean.dtype)))


def _named(kernels: Any, name: str) -> Any:
    found = kernels if hasattr(kernels, "ndim") else getattr(kernels, name, None)
    if found is None:
        raise ValueError(f"The {name} is needed, but a {type(kernels).__name__} here has none.")
    return found


def gradient_descent_mse(
    k_train_train: Any,
    y_train: Any,
    learning_rate: Any = 1.0,
    diag_reg: Any = 0.0,
    diag_reg_absolute_scale: bool = False,
    trace_axes: Axes = (-1,),
) -> Callable:
    """`GradientFlow.evolve`, for any kernel: one network, from its first outputs."""
    system = System(k_train_train, Columns(y_train, trace_axes), diag_reg, diag_reg_absolute_scale)

    def predict_fn(
        t: Any = None, fx_train_0: Any = 0.0, fx_test_0: Any = None, k_test_train: Any = None
    ) -> Any:
        _require_something(fx_train_0, fx_test_0, k_test_train)
        times = None if t is None else jnp.asarray(t) * learning_rate
        residual = y_train if fx_train_0 is None else y_train - fx_train_0
        results = [
            start + system.change(times, residual, cross)
            for start, cross in ((fx_train_0, None), (fx_test_0, k_test_train))
            if start is not None
        ]
        return results[0] if len(results) == 1 else tuple(results)

    return predict_fn


def gradient_descent(
    loss: Callable,
    k_train_train: Any,
    y_train: Any,
    learning_rate: Any = 1.0,
    momentum: Any = None,
    trace_axes: Axes = (-1,),
) -> Callable:
    """One network under `loss(outputs, y_train)`, in continuous time."""
    columns, dtype = Columns(y_train, trace_axes), precision_of(k_train_train)
    speed, friction = as_scale(learning_rate, "learning_rate", positive=True), None
    if momentum is not None:
        speed, friction = speed**0.5, (1 - as_momentum(momentum)) / speed**0.5

    def predict_fn(
        t: Any = None,
        fx_train_or_state_0: Any = 0.0,
        fx_test_0: Any = None,
        k_test_train: Any = None,
    ) -> Any:
        is_state = isinstance(given := fx_train_or_state_0, ODEState)
        if is_state and fx_test_0 is not None:
            raise ValueError("With an ODEState, put fx_test_0 inside it.")
        start = given if is_state else ODEState(given, fx_test_0)
        _require_something(start.fx_train, start.fx_test, k_test_train)
        if friction is None and jax.tree.leaves((start.qx_train, start.qx_test)):
            raise ValueError("The ODEState has velocities, but there is no momentum.")
        kernels = [k_train_train, None if start.fx_test is None else k_test_train]

        def filled(*values: Any) -> list[Any]:
            return [
                k if k is None else jnp.full(columns.shape(k), 0 if v is None else v, dtype)
                for k, v in zip(kernels, values, strict=True)
            ]

        def force(outputs: list[Any]) -> list[Any]:
            slopes = columns.of(jax.grad(loss)(outputs[0], y_train))
            return jax.tree.map(
                lambda k: columns.restored(-matmul(as_matrix(k), slopes), k).astype(dtype), kernels
            )

        velocities = None if friction is None else filled(start.qx_train, start.qx_test)
        times = None if t is None else jnp.ravel(jnp.asarray(t, dtype) * speed)
        ends = flow(force, (filled(start.fx_train, start.fx_test), velocities), times, friction)
        outputs, velocities = jax.tree.map(lambda a: a.reshape(np.shape(t) + a.shape[1:]), ends)
        if is_state:
            return ODEState(*outputs, *velocities or ())
        if start.fx_test is None or start.fx_train is None:
            return outputs[start.fx_train is None]
        return tuple(outputs)

    return predict_fn


def _require_something(fx_train: Any, fx_test: Any, k_test_train: Any) -> None:
    if fx_train is None and fx_test is None:
        raise ValueError("Give the first outputs on the training inputs, the test inputs or both.")
    if fx_test is not None and k_test_train is None:
        raise ValueError("Test outputs need k_test_train.")


def max_learning_rate(
    ntk_train_train: Any, y_train_size: int | None = None, momentum: Any = 0.0, eps: float = 1e-12
) -> Any:
    """`GradientDescent.max_learning_rate`. By default y has one entry for each of the rows."""
    matrix = as_matrix(ntk_train_train)
    rate = stable_rate(jnp.linalg.eigvalsh(matrix)[-1] + eps, y_train_size or len(matrix), momentum)
    return rate.astype(precision_of(ntk_train_train))
