"""Checks that turn bad arguments and bad results into errors, under `jit` too."""

import contextlib
import logging
import numbers
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from nnkernels.precision import resolve_dtype

type Inputs = Any  # an array, or a pytree of arrays with a leading example axis
type Scalar = float | jax.Array


TOO_LARGE = "The result overflows its number type. Scale the targets or the kernel down."

_CALLBACK_LOG = logging.getLogger("jax._src.callback")  # gets the traceback of each `error_if`
_probe = jax.jit(lambda: 0)  # gives a tracer whenever its caller is being staged


def is_traced(*trees: Any) -> bool:
    """Whether JAX is transforming any of these values, or staging the caller."""
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves((trees, _probe())))


def is_in_host_memory(*trees: Any) -> bool:
    """Whether NumPy and SciPy can take these values without a copy from a device."""
    return not is_traced(*trees) and jax.default_backend() == "cpu"


def error_if[T](value: T, bad: Any, message: str, kind: type[Exception] = ValueError) -> T:
    """Return `value`, or raise if `bad`: now if that is known, else when the code runs."""
    if isinstance(bad, Tracer):
        return eqx.error_if(value, bad, message)
    if bad:
        raise kind(message)
    return value


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """For code that we compiled and the user did not: `error_if` raises as it would outside."""

    def is_news(record: logging.LogRecord) -> bool:
        return not (record.exc_info and "EquinoxRuntimeError" in repr(record.exc_info[0]))

    _CALLBACK_LOG.addFilter(is_news)
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if found := re.search(r"EquinoxRuntimeError: (.+)", str(error)):
            raise ValueError(found[1]) from None
        raise
    finally:
        _CALLBACK_LOG.removeFilter(is_news)


def branch[T](condition: Any, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """`lax.cond`, except that a known condition compiles nothing."""
    if isinstance(condition, Tracer):
        return jax.lax.cond(condition, if_true, if_false)
    return if_true() if condition else if_false()


def any_not_finite(tree: Any) -> Any:
    """Whether any array in `tree` holds NaN or infinity."""
    bad: Any = False
    for leaf in jax.tree.leaves(tree):
        module = jnp if isinstance(leaf, Tracer) else np
        bad = bad | ~module.isfinite(leaf).all()
    return bad


def require_finite[T](
    result: T, message: str = TOO_LARGE, kind: type[Exception] = OverflowError
) -> T:
    return error_if(result, any_not_finite(result), message, kind)


def count_rows(x: Inputs) -> int:
    return len(jax.tree.leaves(x)[0])


def take_rows(x: Inputs, rows: Any) -> Inputs:
    return jax.tree.map(lambda leaf: leaf[rows], x)


def join_rows(*sets: Inputs) -> Inputs:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *sets)


def row_blocks(x: Inputs, size: int) -> list[Inputs]:
    """`x` cut into blocks of at most `size` rows."""
    return [take_rows(x, slice(start, start + size)) for start in range(0, count_rows(x), size)]


def varies(columns: np.ndarray, share: float = 1e-14) -> np.ndarray:
    """Whether each column does, by more than this share of its size: by default, than rounding."""
    return np.ptp(columns, axis=0) > share * np.abs(columns).max(0)


def frozen(values: Any) -> Any:
    """A hyperparameter as models hold it: a float, or a copy of an array that cannot be written."""
    if not np.ndim(values):
        return float(values)
    array = np.array(values, resolve_dtype())
    array.flags.writeable = False
    return array


def as_rows(values: Any, name: str) -> Any:
    """A real, finite array with at least one row. Its number type is kept."""
    try:
        traced = any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(values))
        array: Any = jnp.asarray(values) if traced else np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None
    if np.ma.is_masked(values):
        raise ValueError(f"{name} has masked entries. Drop those rows, or fill them in.")
    if array.dtype == object and hasattr(values, "to_numpy"):  # a frame with columns of mixed types
        with contextlib.suppress(TypeError, ValueError):
            array = array.astype(float)
    if not (jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.kind in "biu"):
        types = values.dtypes.items() if hasattr(values, "select_dtypes") else ()
        others = [column for column, own in types if own.kind not in "biuf"]
        found = f"the columns {others} do not" if others else f"its type is {array.dtype}"
        raise ValueError(f"{name} must hold real numbers, but {found}.")
    if array.ndim == 0:
        raise ValueError(f"{name} needs a leading axis of examples, but is a single number.")
    if array.size == 0:
        missing = "rows" if len(array) == 0 else "values in its rows"
        raise ValueError(f"{name} has no {missing}: its shape is {array.shape}.")
    if traced:
        return require_finite(array, f"{name} holds NaN or infinity.")
    if any_not_finite(array):
        row = np.argmin(np.isfinite(array).reshape(len(array), -1).all(axis=1))
        raise ValueError(f"{name} holds NaN or infinity in row {row}.")
    return array


def _is_nested_list(node: Any) -> bool:
    """Lists, and tuples of numbers, spell out one array. Other containers are pytrees."""
    if isinstance(node, tuple) and not hasattr(node, "_fields"):
        return all(np.isscalar(leaf) for leaf in jax.tree.leaves(node))
    return isinstance(node, list)


def as_inputs(x: Inputs, name: str) -> Inputs:
    """Checked inputs. A plain vector is read as that many examples of one feature."""
    if x is None:
        raise ValueError(f"{name} must be an array of examples, not None.")
    x = jax.tree.map(lambda leaf: as_rows(leaf, name), x, is_leaf=_is_nested_list)
    lengths = {len(leaf) for leaf in jax.tree.leaves(x)}
    if len(lengths) != 1:
        raise ValueError(f"The arrays in {name} must have one length, not {sorted(lengths)}.")
    return x[:, None] if getattr(x, "ndim", None) == 1 else x


def as_inputs_like(x: Inputs, name: str, other: Inputs, other_name: str) -> Inputs:
    """Checked inputs whose examples have the shape of those in `other`."""
    x = as_inputs(x, name)
    if jax.tree.map(lambda a: a.shape[1:], x) != jax.tree.map(lambda a: a.shape[1:], other):
        raise ValueError(
            f"The examples in {other_name} and {name} must have the same shape, but {other_name} "
            f"is {jax.tree.map(np.shape, other)} and {name} is {jax.tree.map(np.shape, x)}."
        )
    return x


def as_input_pair(x1: Inputs, x2: Inputs | None) -> tuple[Inputs, Inputs | None]:
    x1 = as_inputs(x1, "x1")
    return x1, None if x2 is None else as_inputs_like(x2, "x2", x1, "x1")


def as_training_set(x: Inputs, y: Any) -> tuple[Inputs, jax.Array]:
    """Checked inputs, and their targets as floats of shape (n,) or (n, outputs)."""
    x, y = as_inputs(x, "x"), as_rows(y, "y")
    if y.ndim > 2:
        raise ValueError(f"y must have shape (n,) or (n, outputs), not {y.shape}.")
    if len(y) != count_rows(x):
        raise ValueError(f"x has {count_rows(x)} rows, but y has {len(y)}.")
    if resolve_dtype() == np.float32:
        jax.tree.map(lambda leaf: _require_float32_resolves(leaf, "x"), x)
        _require_float32_resolves(y, "y")
    # Copies, so that a caller who reuses their buffers cannot change a fitted model.
    return jax.tree.map(lambda leaf: leaf.copy(), x), _as_floats(y)


def _require_float32_resolves(values: Any, name: str) -> None:
    if isinstance(values, Tracer) or values.dtype.itemsize < 8:
        return
    if (varies(values) & ~varies(values, 1e-4)).any():
        raise ValueError(
            f"A column of {name} varies too little beside its size for float32. Subtract its mean, "
            "or turn on JAX's 64-bit mode."
        )


def _as_floats(y: Any) -> jax.Array:
    y = y.astype(resolve_dtype())  # NumPy copies, and spares JAX a compilation for each size
    return y if isinstance(y, Tracer) else jax.device_put(y)


def as_labels(labels: Any, classes: float = np.inf) -> np.ndarray:
    values = as_rows(labels, "labels")
    if values.ndim != 1:
        raise ValueError(f"labels must have shape (n,), not {values.shape}.")
    bad = (values != values.astype(int)) | (values < 0) | (values >= classes)
    if bad.any():
        raise ValueError(
            f"labels must be whole numbers from 0 and below {classes}, but row {bad.argmax()} "
            f"holds {values[bad.argmax()]}."
        )
    return values.astype(int)


def as_tokens(tokens: Any, vocabulary: int) -> Any:
    if tokens.dtype.kind not in "iu":
        raise ValueError(f"Embed needs integer token ids, not {tokens.dtype}.")
    outside = ((tokens < 0) | (tokens >= vocabulary)).any()
    return error_if(tokens, outside, f"Token ids must lie from 0 to {vocabulary - 1}.")


def example_shape(x: Inputs) -> tuple[int, ...]:
    """The shape of one example, for kernels whose input is a single array."""
    if not hasattr(x, "shape"):
        raise ValueError(f"This kernel takes one array of examples, not a {type(x).__name__}.")
    return tuple(x.shape[1:])


def as_scale(value: Any, name: str, *, positive: bool = False, vector: bool = False) -> Any:
    """A finite hyperparameter that is not negative: a float, or an array if traced or `vector`."""
    wanted = f"{name} must be a finite number {'above' if positive else 'of at least'} 0"
    traced = isinstance(value, Tracer)
    array: Any = value if traced else np.asarray(value)
    if vector and array.ndim > 1:
        raise ValueError(f"{name} must be a number or a vector, but its shape is {array.shape}.")
    if array.dtype.kind not in "fiu" or array.ndim > vector:
        raise ValueError(f"{wanted}, not {value!r}.")
    good = ((array > 0) if positive else (array >= 0)) & (array < np.inf)
    array = error_if(array, ~good.all(), f"{wanted}." if traced else f"{wanted}, not {value!r}.")
    return array if traced else frozen(array)


def require_each_feature(values: Any, name: str, features: int) -> None:
    """Refuse a hyperparameter that has neither one entry nor one for each feature."""
    if np.shape(values) not in ((), (1,), (features,)):
        raise ValueError(
            f"{name} has {np.size(values)} entries, but the inputs have {features} features."
        )


def as_array(values: Any, name: str, dimensions: Collection[int] = (0, 1)) -> Any:
    """Finite numbers of either sign: a float, or an array with one of these numbers of axes."""
    if isinstance(values, Tracer):
        return values
    array = np.asarray(values)
    single = max(dimensions) == 0
    usable = array.dtype.kind in "fiu" and array.size and not any_not_finite(array)
    if not usable or (single and array.ndim):
        wanted = "be a finite number" if single else "hold finite numbers"
        raise ValueError(f"{name} must {wanted}, not {values!r}.")
    if array.ndim not in dimensions:
        counts = " or ".join(map(str, dimensions))
        raise ValueError(f"{name} must have {counts} axes, but its shape is {array.shape}.")
    return frozen(array)


def as_momentum(value: Any) -> Any:
    momentum = as_scale(value, "momentum")
    return error_if(momentum, momentum >= 1, "momentum must be below 1.")


def as_constant(value: Any, name: str, *, positive: bool = True) -> float:
    """A scale that belongs to a layer's structure, so cannot be traced."""
    if isinstance(value, Tracer):
        raise TypeError(f"{name} must be a plain number: jit, grad and vmap cannot vary it.")
    return as_scale(value, name, positive=positive)


def as_real(value: Any, name: str) -> Any:
    """A finite number of either sign: a float, or an array if traced."""
    return as_array(value, name, (0,))


def as_offset(value: Any, name: str) -> Any:
    """Like `as_real`, but None for a plain 0, which tells rules that there is no offset."""
    value = as_real(value, name)
    return None if isinstance(value, float) and value == 0 else value


def as_choice(value: Any, name: str, choices: Collection[Any]) -> Any:
    if value not in choices:
        raise ValueError(f"{name} must be one of {tuple(choices)}, not {value!r}.")
    return value


def as_count(value: Any, name: str, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def as_steps(values: Any, name: str) -> list[int]:
    """Numbers of steps, in a flat list. Whole floats will do."""
    array = np.ravel(values)
    if (
        array.dtype.kind not in "fiu"
        or not (np.isfinite(array) & (array >= 0)).all()
        or (array % 1).any()
    ):
        raise ValueError(f"{name} counts steps, so needs whole numbers from 0, not {values!r}.")
    return array.astype(int).tolist()


def as_pytree(fn: Any, name: str) -> Any:
    """A function in a form that JAX can pass through `jit`."""
    if not callable(fn):
        raise TypeError(f"{name} must be a function, not a {type(fn).__name__}.")
    return jax.tree_util.Partial(fn) if jax.tree_util.all_leaves([fn]) else fn


def as_optimizer[T](optimizer: T) -> T:
    if not hasattr(optimizer, "update"):
        raise TypeError("optimizer must be an Optax optimiser, such as optax.adam(1e-3).")
    return optimizer


def as_key(key: Any) -> jax.Array:
    if not hasattr(key, "dtype") or (key.ndim == 0 and jnp.issubdtype(key.dtype, jnp.number)):
        raise TypeError(f"key must be a JAX random key, such as jax.random.key(0), not {key!r}.")
    return key
