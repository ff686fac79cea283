"""Any function of parameters and inputs, in the one form that empirical kernels work on."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from nnkernels.checks import (
    Inputs,
    count_rows,
    join_rows,
    require_finite,
    take_rows,
)
from nnkernels.precision import cast_floats, resolve_dtype

type Apply = Callable[..., Any]
type Selection = str | Iterable[str] | Callable[[str], bool] | None

NOT_FINITE = (
    "The model's outputs, their gradients or the products of those are NaN or infinite on these "
    "inputs. Look for a logarithm, root or norm at or below 0, or rescale the inputs."
)


class Model(eqx.Module):
    """`apply(params, x)`, with the parameters split into those that are `trained` and the rest."""

    trained: list[jax.Array]
    fixed: list[Any]
    apply: Apply = eqx.field(static=True)
    structure: Any = eqx.field(static=True)
    sources: tuple[tuple[str, Any], ...] = eqx.field(static=True)  # where each leaf is kept
    dtype: np.dtype = eqx.field(static=True)

    def __init__(
        self, apply: Apply, params: Any, trainable: Selection = None, dtype: DTypeLike | None = None
    ):
        if not callable(apply) or hasattr(apply, "init_with_output"):
            raise TypeError(
                "apply must be a function of (params, x), such as model.apply, "
                f"not a {type(apply).__name__}."
            )
        self.apply, self.dtype = apply, resolve_dtype(dtype)
        leaves, self.structure = jax.tree.flatten_with_path(params)
        paths = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in leaves]
        chosen = _selector(params, trainable, paths)
        kept: dict[str, list[Any]] = {"trained": [], "fixed": []}
        sources: list[tuple[str, Any]] = []
        for path, (_, leaf) in zip(paths, leaves, strict=True):
            leaf = self._real(leaf, path) if is_inexact(leaf) else leaf
            if eqx.is_array(leaf):
                group = "trained" if is_inexact(leaf) and chosen(path) else "fixed"
                sources.append((group, len(kept[group])))
                kept[group].append(leaf)
            else:
                sources.append(("static", leaf))
        self.trained, self.fixed, self.sources = kept["trained"], kept["fixed"], tuple(sources)

    def _real(self, leaf: Any, path: str) -> jax.Array:
        if jnp.iscomplexobj(leaf):
            raise ValueError(f"The parameter {path} is complex. Split it into two real arrays.")
        leaf = jnp.asarray(
            leaf if isinstance(leaf, jax.Array) else np.array(leaf), self.dtype
        )  # a copy
        return require_finite(leaf, f"The parameter {path} holds NaN or infinity.", ValueError)

    def outputs(self, trained: list[jax.Array], x: Inputs) -> jax.Array:
        """All of each example's outputs, as a row."""
        kept = {"trained": trained, "fixed": self.fixed}
        leaves = [at if group == "static" else kept[group][at] for group, at in self.sources]
        x = cast_floats(x, self.dtype)
        with jax.default_matmul_precision("highest"):
            results = jax.tree.leaves(self.apply(jax.tree.unflatten(self.structure, leaves), x))
        n = count_rows(x)
        if not results or any(jnp.shape(result)[:1] != (n,) for result in results):
            raise ValueError(
                f"apply must return a row for each example, but for {n} of them it returned shapes "
                f"{[jnp.shape(result) for result in results]}."
            )
        return jnp.hstack([result.reshape(n, -1) for result in results])

    def single(self, trained: list[jax.Array], example: Inputs) -> jax.Array:
        """The outputs for one example without its leading axis."""
        batch = jax.tree.map(lambda leaf: leaf[None], example)
        return self.outputs(trained, batch)[0].astype(self.dtype)

    def mixes_examples(self, x: Inputs, other: Inputs | None = None) -> jax.Array:
        """Whether a few rows from across both sets give other outputs together than alone."""
        first = take_rows(x, np.array([0, count_rows(x) // 2]))
        other = x if other is None else other
        last = take_rows(other, np.array([count_rows(other) // 3, count_rows(other) - 1]))
        return _differ_when_alone(self, first, last)


@jax.jit
def _differ_when_alone(model: Model, *sets: Inputs) -> jax.Array:
    x = join_rows(*sets)
    together = model.outputs(model.trained, x)
    alone = jax.vmap(model.single, (None, 0))(model.trained, x)
    rounding = 1e3 * float(jnp.finfo(jnp.result_type(together, float)).eps)
    return jnp.abs(together - alone).max() > np.clip(rounding, 1e-4, 0.05) * jnp.abs(together).max()


def is_inexact(leaf: Any) -> bool:
    return isinstance(leaf, float) or eqx.is_inexact_array(leaf)


def _selector(params: Any, trainable: Selection, paths: list[str]) -> Callable[[str], bool]:
    """Flax's other collections, such as batch statistics, are never trained."""
    root = "params/" if isinstance(params, Mapping) and "params" in params else ""
    if trainable is None or callable(trainable):
        wanted = trainable or (lambda _: True)
    else:
        names = [trainable] if isinstance(trainable, str) else list(trainable)
        for name in names:
            if not any(f"/{name}/" in f"/{path}/" for path in paths):
                raise ValueError(f"No parameter's path has the part {name!r}. They are {paths}.")

        def wanted(path: str) -> bool:
            return any(f"/{name}/" in f"/{path}/" for name in names)

    return lambda path: f"{path}/".startswith(root) and wanted(path)
