"""Expectations of the sigmoid and the softmax over Gaussian logits.

`mean` is (n, outputs), and `var` is (n,). A single output is the logit of class 1 against class 0.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.special
lazy from scipy.stats import qmc

from nnkernels.spectrum import square_root

TRAINING_NODES, PREDICTION_NODES = 64, 1024
ROWS_AT_A_TIME = 256
CALIBRATED_ROWS = 4096
PRIOR_SPREAD = 0.5


@functools.cache
def _rule(outputs: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes shaped (count, outputs), and weights, for a standard normal. Both are symmetric."""
    if outputs == 1:  # evenly spaced nodes resolve a steep sigmoid better than Gauss's
        nodes = np.linspace(-6, 6, 2 * count + 1)
        return nodes[:, None], scipy.special.softmax(-(nodes**2) / 2)
    half = scipy.special.ndtri(qmc.Sobol(outputs, seed=0).random(count // 2))
    half /= np.sqrt(np.mean(half**2, 0))
    return np.vstack([half, -half]), np.full(count, 1 / count)


def _average(fn: Callable, mean: jax.Array, var: jax.Array, count: int) -> jax.Array:
    nodes, weights = (a.astype(mean.dtype) for a in _rule(mean.shape[1], count))

    def one(row: tuple[jax.Array, jax.Array]) -> jax.Array:
        logits = row[0] + square_root(row[1]) * nodes
        logits = jnp.hstack([0 * logits, logits]) if len(row[0]) == 1 else logits
        return (fn(logits).T * weights).sum(-1)

    return jax.lax.map(one, (mean, var), batch_size=ROWS_AT_A_TIME)


def expected_log_likelihood(y: jax.Array, mean: jax.Array, var: jax.Array) -> jax.Array:
    """E[y · f - log Σ exp f] for each row."""
    normaliser = _average(lambda f: jax.nn.logsumexp(f, 1), mean, var, TRAINING_NODES)
    return (y * mean).sum(1) - normaliser


@functools.partial(jax.jit, static_argnums=2)
def probabilities(mean: jax.Array, var: jax.Array, nodes: int = PREDICTION_NODES) -> jax.Array:
    return _average(jax.nn.softmax, mean, var, nodes)


def calibrate(y: Any, mean: Any, var: Any) -> jax.Array:
    """The factor on the means of held-out logits that makes the labels most probable.

    Variational posteriors are too timid, most of all with many classes. A log-normal prior keeps
    the factor finite where no held-out row is wrong.
    """
    rows = np.random.default_rng(0).permutation(len(y))[:CALIBRATED_ROWS]
    y, mean, var = (np.asarray(part)[rows] for part in (y, mean, var))
    labels = y[:, 0].astype(int) if y.shape[1] == 1 else y.argmax(1)

    def loss(t: float) -> float:
        found = np.asarray(probabilities(mean * math.exp(t), var, TRAINING_NODES))
        own = found[np.arange(len(rows)), labels].clip(np.finfo(found.dtype).tiny)
        return (t / PRIOR_SPREAD) ** 2 / 2 - np.log(own).sum()

    best = scipy.optimize.minimize_scalar(loss, bounds=(-2, 2), options={"xatol": 1e-3})
    return jnp.asarray(math.exp(best.x))
