"""The methods that `nk.compare` has by name. `functools.partial` changes their options.

Each takes standardised `x`, `y`, `x_test` and a `seed`. If y holds integer labels it returns
probabilities, and otherwise a mean and a variance. Only the training rows tune anything.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from nnkernels import metrics
from nnkernels.architectures import mlp
from nnkernels.baselines.deep_training import train_deep_kernel
from nnkernels.baselines.loop import annealed
from nnkernels.baselines.mlp import MLP
from nnkernels.baselines.processes.modules import AttentiveProcess
from nnkernels.baselines.processes.process import NeuralProcess
from nnkernels.baselines.processes.tasks import DataTasks
from nnkernels.baselines.processes.training import train_neural_process
from nnkernels.baselines.retrieval import Datastore
from nnkernels.baselines.rows import HELD_OUT, hold_out
from nnkernels.checks import varies
from nnkernels.data.preparation import one_hot
from nnkernels.finite.training import train_ensemble
from nnkernels.gp.classification import Classifier
from nnkernels.gp.process import GP
from nnkernels.gp.solvers.automatic import Exact
from nnkernels.gp.solvers.sparse import SVI, VFE
from nnkernels.kernels.base import Kernel
from nnkernels.kernels.deep import DeepKernel
from nnkernels.kernels.network import NNGP, NTK
from nnkernels.kernels.stationary import RBF, Matern
from nnkernels.layers.base import Layer

NET = mlp(2, b_std=0.5)
MATERN, ATTENTIVE = Matern(2.5), AttentiveProcess(64, 4, latent=False)
FITTED_ROWS, EXACT_ROWS, INDUCING = 2000, 10_000, 2000
MOST_SCALES = 32  # a table with up to this many features gets a length-scale for each
RECORDS, CONTEXT_ROWS = 20, 1024
LEAST_VAR = 1e-12


def gp(x: Any, y: Any, x_test: Any, seed: int, *, kernel: Kernel = MATERN) -> Any:
    """Tuned on the marginal likelihood. Labels are regressed on, and calibrated by leaving out."""
    return gp_predictions(tuned_posterior(x, y, seed, kernel), y, x_test)


def tuned_posterior(x: Any, y: Any, seed: int, kernel: Kernel, exact: bool = False) -> Any:
    targets, fitted = _targets(y), np.random.default_rng(seed).permutation(len(y))[:FITTED_ROWS]
    per_feature = x.ndim == 2 and 1 < x.shape[1] <= MOST_SCALES
    varied = varies(x[fitted].reshape(-1, x.shape[-1]))
    if varied.any() and not varied.all():  # the fit would leave the others' scales arbitrary
        kernel = kernel.on(np.flatnonzero(varied).tolist())
    model = GP(kernel, 0.1).fit(x[fitted], targets[fitted], per_feature=per_feature, seed=seed)
    return _conditioned(model, x, targets, exact)


def gp_predictions(posterior: Any, y: Any, x_test: Any) -> Any:
    if has_labels(y):
        return _calibrated(y, posterior.leave_one_out().mean, posterior.mean(x_test))
    return tuple(posterior.predict(x_test, noise=True))


def nngp(x: Any, y: Any, x_test: Any, seed: int, *, net: Layer = NET) -> Any:
    """`gp`, with a network's NNGP."""
    return gp(x, y, x_test, seed, kernel=NNGP(net))


def ntk(x: Any, y: Any, x_test: Any, seed: int, *, net: Layer = NET) -> Any:
    """`gp`, with a network's NTK."""
    return gp(x, y, x_test, seed, kernel=NTK(net))


def ensemble(
    x: Any,
    y: Any,
    x_test: Any,
    seed: int,
    *,
    net: Layer = NET,
    width: int = 256,
    members: int = 5,
    steps: int = 2000,
) -> Any:
    """Finite twins under Adam. Held-out rows choose the step, and calibrate the result."""
    (train, held), targets = hold_out(len(y), HELD_OUT, seed), _targets(y)
    history: Any = train_ensemble(
        net.finite(width, outputs=targets.size // len(y), dtype=np.float32),
        x[train],
        y[train],
        optimizer=_adam(steps),
        steps=steps,
        members=members,
        key=jax.random.key(seed),
        loss="cross_entropy" if has_labels(y) else "squared",
        batch_size=64,
        record=np.linspace(0, steps, RECORDS + 1, dtype=int),
        x_test=np.vstack([x[held], x_test]),
        drift_rows=0,
    ).history
    # By member, record and row. The untrained start is left out, since it could win by luck.
    outputs = np.asarray(history.predictions, float)[:, 1:]
    known, wanted = np.split(outputs, [len(held)], 2)
    if has_labels(y):
        # Calibrated first, or overconfidence would decide.
        chances = (_calibrated(y[held], logits, logits) for logits in known.mean(0))
        best = np.argmax([metrics.log_density(y[held], own) for own in chances])
        return _calibrated(y[held], known[:, best].mean(0), wanted[:, best].mean(0))
    errors = ((known.mean(0) - y[held]) ** 2).mean(1)
    best = errors.reshape(len(errors), -1).mean(1).argmin()
    noise = np.maximum(errors[best] - known[:, best].var(0).mean(0), errors[best] / 10)
    return wanted[:, best].mean(0), wanted[:, best].var(0) + noise + LEAST_VAR


def deep_kernel(
    x: Any,
    y: Any,
    x_test: Any,
    seed: int,
    *,
    widths: Sequence[int] = (128, 128, 8),
    steps: int = 1500,
) -> Any:
    """An RBF kernel on an MLP, trained by mini-batches."""
    x, x_test = (rows.reshape(len(rows), -1) for rows in (x, x_test))
    module, key, solver = MLP(tuple(widths)), jax.random.key(seed), SVI(64, batch_size=128)
    kernel = DeepKernel(module, module.init(key, x[:1]), RBF())
    if has_labels(y):
        model = train_deep_kernel(Classifier(kernel, solver=solver), x, y, key=key, steps=steps)
        return model.condition(x, y).probabilities(x_test)
    trained = train_deep_kernel(GP(kernel, 0.1, solver=solver), x, y, key=key, steps=steps)
    return tuple(_conditioned(trained, x, y).predict(x_test, noise=True))


def neural_process(
    x: Any, y: Any, x_test: Any, seed: int, *, module: Any = ATTENTIVE, steps: int = 1000
) -> Any:
    """Its tasks are draws of the training rows, and up to 1,024 of those are its context."""
    (train, held), targets = hold_out(len(y), HELD_OUT, seed), _targets(y)
    context = x[train[:CONTEXT_ROWS]], targets[train[:CONTEXT_ROWS]]

    def score(process: NeuralProcess) -> float:
        return -metrics.rmse(targets[held], process.predict(*context, x[held]).mean)

    # Without a floor, the deviation of memorised rows would vanish, and take the gradient with it.
    options: dict[str, Any] = {"steps": steps, "batch_size": 4, "min_std": 0.1, "score": score}
    tasks = DataTasks(x[train], targets[train], points=64, fewest=min(16, len(train) // 2))
    process = train_neural_process(module, tasks, key=jax.random.key(seed), **options)
    known, wanted = (process.predict(*context, rows) for rows in (x[held], x_test))
    if has_labels(y):
        return _calibrated(y[held], known.mean, wanted.mean)
    return wanted.mean, wanted.var * np.mean((y[held] - known.mean) ** 2 / known.var) + LEAST_VAR


def retrieval(x: Any, y: Any, x_test: Any, seed: int, *, neighbours: int = 16) -> Any:
    """Nearest neighbours among the inputs themselves, blended with the targets' mean."""
    train, held = hold_out(len(y), HELD_OUT, seed)
    classes = int(y.max()) + 1 if has_labels(y) else None
    overall = y.mean(0) if classes is None else np.bincount(y) / len(y)
    known, wanted = (np.full((len(rows), *overall.shape), overall) for rows in (held, x_test))
    store = Datastore(x[train], y[train], classes=classes, neighbours=neighbours)
    store.tune(x[held], y[held], known)
    if classes is not None:
        store.share = min(store.share, len(held) / (len(held) + 1))  # no class is impossible
        return store.add(x[held], y[held]).blend(x_test, wanted)
    var = np.mean((store.blend(x[held], known) - y[held]) ** 2, 0) + LEAST_VAR
    return store.add(x[held], y[held]).blend(x_test, wanted), np.full(wanted.shape, var)


BY_NAME = {
    "NNGP": nngp,
    "NTK": ntk,
    "GP": gp,
    "ensemble": ensemble,
    "deep kernel": deep_kernel,
    "neural process": neural_process,
    "retrieval": retrieval,
}


def has_labels(y: np.ndarray) -> bool:
    return y.dtype.kind in "iu"


def _targets(y: np.ndarray) -> np.ndarray:
    """Labels become one-hot rows with a mean of 0."""
    return one_hot(y, y.max() + 1) if has_labels(y) else y


def _conditioned(model: GP, x: Any, y: Any, exact: bool = False) -> Any:
    solver = Exact() if exact or len(y) <= EXACT_ROWS else VFE(INDUCING)
    return dataclasses.replace(model, solver=solver).condition(x, y)


def _calibrated(labels: np.ndarray, held: Any, wanted: Any) -> np.ndarray:
    """softmax(c `wanted`), with the c that suits the `held` outputs of rows with these `labels`.

    One row's worth of doubt keeps c finite when none is wrong. Guo et al. 2017, arXiv:1706.04599.
    """
    (rows, classes), size = np.shape(held), float(np.std(held)) or 1.0
    targets = (rows * np.eye(classes)[labels] + 1 / classes) / (rows + 1)

    def log_chances(t: float, outputs: Any) -> np.ndarray:
        return log_softmax(np.exp(t) / size * np.asarray(outputs), 1)

    best = minimize_scalar(lambda t: -np.sum(targets * log_chances(t, held)), bounds=(-8, 5))
    return np.exp(log_chances(best.x, wanted))


@functools.cache  # the same object spares a compilation
def _adam(steps: int) -> optax.GradientTransformation:
    return optax.adam(annealed(0.05, steps))
