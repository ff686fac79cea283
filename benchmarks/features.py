"""A task for each public feature, on shapes that nothing was tuned on.

Each takes a number of rows and a hyperparameter, and makes its calls as a user would.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
lazy import flax.linen as nn
lazy import optax

import nnkernels as nk
lazy from nnkernels import nt
lazy from nnkernels.nt import stax

TABLE, IMAGE, SEQUENCE = (13,), (14, 18, 2), (37, 6)


class Feature(NamedTuple):
    run: Callable[[int, float], Any]
    usual: int  # rows


def inputs(n: int, shape: tuple[int, ...] = TABLE, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((n, *shape))


def regression(n: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    x = inputs(n)
    return x, np.sin(x[:, 0]) * x[:, 1] + 0.1 * inputs(n, (), 1), inputs(n // 4, seed=2)


def classes(n: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    x, y, x_test = regression(n)
    return x, y.argsort().argsort() * 3 // n, x_test


def key() -> jax.Array:
    return jax.random.key(0)


def mlp(w_std: float, activation: nk.Layer | None = None) -> nk.Layer:
    return nk.architectures.mlp(4, activation or nk.Relu(), w_std=w_std, b_std=0.2)


def cnn(w_std: float, activation: nk.Layer | None = None, pooled: bool = False) -> nk.Layer:
    return nk.architectures.cnn(4, activation or nk.Relu(), pooled=pooled, w_std=w_std, b_std=0.2)


def stack(*block: nk.Layer, first: nk.Layer | None = None) -> nk.Layer:
    body = nk.Repeat(3, *block)
    return nk.Sequential(first or nk.Dense(), body, nk.GlobalAvgPool(), nk.Dense())


def kernels(net: Callable[[float], nk.Layer], shape: tuple[int, ...], usual: int) -> Feature:
    return Feature(lambda n, w: net(w).kernels(inputs(n, shape)), usual)


def text(n: int, w: float) -> Any:
    rng = np.random.default_rng(0)
    tokens = nk.Masked(rng.integers(50, size=(n, 37)), np.arange(37) < rng.integers(9, 38, (n, 1)))
    return stack(nk.Conv((5,), w_std=w), nk.Relu(), first=nk.Embed(50)).kernels(tokens)


def pooled_skip(w: float) -> nk.Layer:
    main = nk.Sequential(nk.Conv((3, 3), strides=2, w_std=w), nk.Relu(), nk.Conv((3, 3)))
    skip = nk.Sequential(nk.AvgPool((2, 2)), nk.Dense())
    return stack(nk.Relu(), nk.Dense(), first=nk.Sum(main, skip))


def gradient(pooled: bool, usual: int) -> Feature:
    slope = jax.jit(jax.grad(lambda x, w: nk.NTK(cnn(w, pooled=pooled))(x).sum(), (0, 1)))
    return Feature(lambda n, w: slope(inputs(n, IMAGE), w), usual)


def posterior(solver: Callable[[], Any], usual: int) -> Feature:
    def run(n: int, w: float) -> Any:
        x, y, x_test = regression(n)
        p = nk.GP(nk.NTK(mlp(w)), 0.1, solver=solver()).condition(x, y).predict(x_test)
        return p.mean, p.var

    return Feature(run, usual)


def on_table(task: Callable[..., Any], usual: int, data: Callable = regression) -> Feature:
    return Feature(lambda n, w: task(w, *data(n)), usual)


def empirical(w: float, x: Any, y: Any, x_test: Any) -> Any:
    model = nk.MLP([96, 96, 3])
    return nk.EmpiricalNTK(model.apply, model.init(key(), x[:1]))(w * x)


def ensemble(w: float, x: Any, y: Any, x_test: Any) -> Any:
    options: dict[str, Any] = {"optimizer": optax.sgd(0.1), "steps": 100, "members": 4}
    return nk.train_ensemble(mlp(w).finite(96), x, y, key=key(), **options).predict(x_test)


def deep_kernel(w: float, x: Any, y: Any, x_test: Any) -> Any:
    module = nk.MLP([40, 3])
    gp = nk.GP(nk.DeepKernel(module, module.init(key(), x[:1]), nk.RBF(w)), 0.1)
    return nk.train_deep_kernel(gp, x, y, key=key(), steps=50).condition(x, y).mean(x_test)


def retrieval(w: float, x: Any, labels: Any, x_test: Any) -> Any:
    return nk.Datastore(w * x, labels, classes=3, neighbours=5).top_rows(x_test)


def from_flax(w: float, x: Any, y: Any, x_test: Any) -> Any:
    module = nn.Sequential([nn.Dense(64), nn.gelu, nn.Dense(64), nn.gelu, nn.Dense(1)])
    return nk.from_flax(module, x).kernels(w * x)


def serial(w: float) -> Any:
    return stax.serial(*[stax.Dense(96, w, 0.2), stax.Relu()] * 4, stax.Dense(1))


def drop_in_cnn(n: int, w: float) -> Any:
    body = [stax.Conv(8, (3, 3), padding="SAME", W_std=w, b_std=0.2), stax.Relu()] * 4
    kernel_fn = stax.serial(*body, stax.GlobalAvgPool(), stax.Dense(1))[2]
    return kernel_fn(inputs(n, IMAGE), None, "ntk")


def drop_in_ensemble(w: float, x: Any, y: Any, x_test: Any) -> Any:
    predict = nt.predict.gradient_descent_mse_ensemble(serial(w)[2], x, y[:, None], diag_reg=1e-4)
    return predict(x_test=x_test, get="ntk", compute_cov=True)


def drop_in_empirical(w: float, x: Any, y: Any, x_test: Any) -> Any:
    init_fn, apply_fn, _ = serial(w)
    return nt.empirical_ntk_fn(apply_fn)(x, None, init_fn(key(), x.shape)[1])


def drop_in_monte_carlo(w: float, x: Any, y: Any, x_test: Any) -> Any:
    return nt.monte_carlo_kernel_fn(*serial(w)[:2], key(), 8)(x, None, "ntk")


def algebraic_sigmoid(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(1 + x * x)


def erf_dual(cov: jax.Array, var1: jax.Array, var2: jax.Array) -> jax.Array:
    return jnp.arcsin(2 * cov / jnp.sqrt((1 + 2 * var1) * (1 + 2 * var2))) * (2 / jnp.pi)


FEATURES = {
    "mlp": kernels(mlp, TABLE, 900),
    "mlp, own activation": kernels(lambda w: mlp(w, nk.Activation(algebraic_sigmoid)), TABLE, 900),
    "mlp, relu6": kernels(lambda w: mlp(w, nk.Activation(jax.nn.relu6)), TABLE, 300),
    "cnn": kernels(cnn, IMAGE, 150),
    "cnn, tanh": kernels(lambda w: cnn(w, nk.Tanh()), IMAGE, 70),
    "cnn, own formula": kernels(lambda w: cnn(w, nk.DualActivation(erf_dual)), IMAGE, 70),
    "cnn, pooled": kernels(lambda w: cnn(w, pooled=True), IMAGE, 15),
    "cnn, circular": kernels(
        lambda w: stack(nk.Conv((3, 3), padding="CIRCULAR", w_std=w), nk.Relu()), IMAGE, 15
    ),
    "resnet": kernels(lambda w: nk.architectures.wide_resnet(2, w_std=w), IMAGE, 15),
    "resnet, pooled skip": kernels(pooled_skip, IMAGE, 15),
    "text": Feature(text, 70),
    "transformer": kernels(lambda w: stack(nk.Attention(w_std=w), nk.Relu()), SEQUENCE, 30),
    "rnn": kernels(lambda w: nk.Sequential(nk.RNN(nk.Erf(), w_std=w), nk.Dense()), SEQUENCE, 30),
    "diagonal, pooled": Feature(
        lambda n, w: nk.NTK(cnn(w, pooled=True)).diag(inputs(n, IMAGE)), 150
    ),
    "layer_kernels": Feature(lambda n, w: cnn(w).layer_kernels(inputs(n, IMAGE)).ntk, 150),
    "gradient": gradient(False, 30),
    "gradient, pooled": gradient(True, 4),
    "posterior": posterior(nk.Cholesky, 900),
    "posterior, CG": posterior(nk.ConjugateGradients, 200),
    "posterior, VFE": posterior(nk.VFE, 9000),
    "fit": on_table(lambda w, x, y, _: nk.GP(nk.NNGP(mlp(w)), 0.1).fit(x, y), 150),
    "GradientFlow": on_table(
        lambda w, x, y, test: nk.GradientFlow(mlp(w), x, y).predict(test, t=np.array([3, 30])).var,
        300,
    ),
    "RidgePath": on_table(lambda w, x, y, test: nk.RidgePath(nk.RBF(w), x, y).predict(test), 300),
    "KernelSpectrum": on_table(
        lambda w, x, y, _: nk.KernelSpectrum(nk.NTK(mlp(w)), x, y).values, 300
    ),
    "Classifier": on_table(
        lambda w, x, y, test: nk.Classifier(nk.NTK(mlp(w))).condition(x, y).probabilities(test),
        150,
        classes,
    ),
    "monte_carlo": on_table(
        lambda w, x, *_: nk.monte_carlo(mlp(w), x, width=300, draws=20, key=key()).ntk, 70
    ),
    "EmpiricalNTK": on_table(empirical, 500),
    "train_ensemble": on_table(ensemble, 150),
    "train_deep_kernel": on_table(deep_kernel, 150),
    "Datastore": on_table(retrieval, 5000, classes),
    "from_flax": on_table(from_flax, 500),
    "GPRegressor": on_table(
        lambda w, x, y, test: nk.GPRegressor().fit(w * x, y).predict(test, return_std=True), 300
    ),
    "GPClassifier": on_table(
        lambda w, x, y, test: nk.GPClassifier().fit(w * x, y).predict_proba(test), 70, classes
    ),
    "nt kernel_fn": on_table(lambda w, x, *_: serial(w)[2](x, None, ("nngp", "ntk")), 900),
    "nt kernel_fn, pooled": Feature(drop_in_cnn, 15),
    "nt.batch": on_table(
        lambda w, x, *_: nt.batch(serial(w)[2], 10)(x[: len(x) // 10 * 10], None, "ntk"), 900
    ),
    "nt.predict": on_table(drop_in_ensemble, 500),
    "nt.empirical_ntk_fn": on_table(drop_in_empirical, 300),
    "nt.monte_carlo_kernel_fn": on_table(drop_in_monte_carlo, 150),
}
