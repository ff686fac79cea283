"""The losses that finite and infinite networks are trained on."""

from typing import Any

import jax
import jax.numpy as jnp

from nnkernels.checks import error_if

LOSSES = ("squared", "cross_entropy")


def mean_loss(loss: str, outputs: jax.Array, y: jax.Array) -> jax.Array:
    """Half the squared error of an entry of y, or the cross-entropy of an example, on average.

    Cross-entropy reads the outputs as logits: of a softmax or, if there is only one, of a sigmoid.
    """
    outputs, y = outputs.reshape(y.shape), y.astype(outputs.dtype)
    if loss == "squared":
        return 0.5 * ((outputs - y) ** 2).mean()
    if y.size == len(y):
        return (jax.nn.softplus(outputs) - y * outputs).mean()
    return -(y * jax.nn.log_softmax(outputs)).sum(-1).mean()


def largest_curvature(loss: str, y: jax.Array) -> float:
    """A bound on the eigenvalues of `mean_loss`'s Hessian in the outputs."""
    if loss == "squared":
        return 1 / y.size
    return (0.25 if y.size == len(y) else 0.5) / len(y)


def as_probabilities(y: Any, classes: int) -> jax.Array:
    """Targets for cross-entropy, from labels shaped (n,) or from probabilities."""
    if y.ndim == 1 and classes > 1:
        bad = ((y != y.round()) | (y < 0) | (y >= classes)).any()
        message = f"With {classes} outputs, labels must be whole numbers from 0 to {classes - 1}."
        return jax.nn.one_hot(error_if(y, bad, message).astype(int), classes, dtype=y.dtype)
    bad = ((y < 0) | (y > 1)).any()
    if y.size > len(y):
        bad |= (jnp.abs(y.sum(1) - 1) > 1e-4).any()
    return error_if(
        y,
        bad,
        "Cross-entropy needs an output for each class, and as y either labels or probabilities "
        "that sum to 1 in each row. With one output, y is the probability of class 1.",
    )
