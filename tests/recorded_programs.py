"""Programs for the parts of neural-tangents that run only on an old JAX.

`make recorded` runs them there, and stores what they give for `test_nt.py` to compare with.
"""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

FILE = Path(__file__).parent / "recorded" / "neural-tangents.npz"


def normal(seed, *shape):
    return jnp.array(np.random.default_rng(seed).normal(size=shape))


def convolutional(nt, *more):
    s = nt.stax
    init_fn, apply_fn, _ = s.serial(
        s.Conv(3, (2,), b_std=0.3), s.Erf(), *more, s.Dense(2, 1.2, 0.1)
    )
    x1, x2 = normal(0, 4, 3, 2), normal(1, 2, 3, 2)
    return init_fn, apply_fn, x1, x2, init_fn(jax.random.PRNGKey(0), x1.shape)[1]


def axes(trace_axes, diagonal_axes, vmap_axes, nt):
    _, f, x1, x2, params = convolutional(nt)
    x2 = x1[::-1] if 0 in (*trace_axes, *diagonal_axes) else x2
    implementation = nt.NtkImplementation.NTK_VECTOR_PRODUCTS
    kernel_fn = nt.empirical_kernel_fn(f, trace_axes, diagonal_axes, vmap_axes, implementation)
    return kernel_fn(x1, x2, None, params), jax.jit(lambda x: kernel_fn(x, None, "ntk", params))(x1)


def interacting(nt):
    def f(params, x):
        h = jnp.tanh(x["a"] @ params["w"] + x["b"])
        return [(h - h.mean(0)) * params["s"], h.sum(1)]

    x1, x2 = ({"a": normal(n, n, 3), "b": normal(9, n, 1)} for n in (4, 2))
    given = x1, x2, {"w": normal(5, 3, 2), "s": normal(6, 2)}
    return nt.empirical_ntk_fn(f, ())(*given), nt.empirical_nngp_fn(f, ())(*given)


def examples_last(nt):
    def f(w, x, shift):
        return jnp.sin(w @ x + shift)

    kernel_fn = nt.empirical_ntk_fn(f, (0,), vmap_axes=(1, 1, {"shift": 0}))
    return kernel_fn(
        normal(0, 3, 4), normal(1, 3, 2), normal(2, 5, 3), shift=(normal(3, 4), normal(4, 2))
    )


def dropout(nt):
    _, f, x1, x2, params = convolutional(nt, nt.stax.Dropout(0.6), nt.stax.Flatten())
    kernel_fn, key = nt.empirical_kernel_fn(f), jax.random.PRNGKey(3)
    return [kernel_fn(x1, other, None, params, rng=key) for other in (x2, None, x1 + 0)]


def products_and_expansions(nt):
    _, f, x1, x2, params = convolutional(nt)
    moved = jax.tree.map(lambda leaf: 1.1 * leaf + 0.1, params)
    return (
        nt.empirical_ntk_vp_fn(f, x1, x2, params)(normal(2, 2, 2, 2)),
        nt.linearize(f, params)(moved, x1),
        nt.taylor_expand(f, params, 3)(moved, x1),
    )


def monte_carlo(nt):
    init_fn, f, x1, x2, _ = convolutional(nt, nt.stax.Flatten())
    sampled = functools.partial(nt.monte_carlo_kernel_fn, init_fn, f, jax.random.PRNGKey(1))
    return sampled(3, 2, vmap_axes=0)(x1, x2, "ntk"), list(sampled([1, 4])(x1, None))


def batches(nt):
    _, f, x1, x2, params = convolutional(nt, nt.stax.Flatten())
    head, tail = nt.stax.Dense(3)[2], nt.stax.serial(nt.stax.Erf(), nt.stax.Flatten())[2]
    k = nt.batch(tail, 2)(head(x1, x2))
    return (
        nt.batch(nt.empirical_ntk_fn(f, (), vmap_axes=0), 2, store_on_device=False)(x1, x2, params),
        nt.batch(nt.empirical_nngp_fn(f), 2)(x1, None, params),
        [k.nngp, k.ntk, k.cov1, k.cov2, k.shape1, k.shape2],
    )


def learning_rate(nt):
    k = nt.stax.Dense(1)[2](normal(0, 4, 3, 2), None, "ntk")
    return nt.predict.max_learning_rate(k), nt.predict.max_learning_rate(k, 7, 0.9, 0.1)


AXES = [
    ((-1,), (), 0),
    ((), (), None),
    ((1, 2), (), None),
    ((2,), (1,), 0),
    ((1, 2), (0,), 0),
    ((0,), (), 0),
]
PROGRAMS = {f"axes {index}": functools.partial(axes, *own) for index, own in enumerate(AXES)} | {
    program.__name__: program
    for program in (
        interacting,
        examples_last,
        dropout,
        products_and_expansions,
        monte_carlo,
        batches,
        learning_rate,
    )
}


def results(name, nt):
    return {
        f"{name}{jax.tree_util.keystr(path)}": np.asarray(leaf)
        for path, leaf in jax.tree_util.tree_leaves_with_path(PROGRAMS[name](nt))
    }


if __name__ == "__main__":
    from benchmarks.finite_peer import load

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_threefry_partitionable", True)  # today's random numbers
    np.savez_compressed(
        FILE, **{k: v for name in PROGRAMS for k, v in results(name, load()).items()}
    )
