"""Turns models into JSON and arrays, and back. A file can name only what is listed here."""

import base64
import dataclasses
import importlib
import types
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
lazy import flax.linen as nn

import nnkernels
lazy from nnkernels.finite.twin import FiniteNetwork

# The classes that are not public, by their modules. Names and fields belong to the file format.
INNER_CLASSES = {
    "kernels.base": ("KernelSum", "KernelProduct", "ScaledKernel", "RestrictedKernel"),
    "kernels.paciorek": ("SmoothStretch",),
    "gp.means": ("FunctionMean",),
    "inputs": ("Extras",),
    "layers.spatial": ("Window",),
    "layers.positions": ("_Constant", "_Span"),
    "finite.model": ("Model",),
    "finite.draws": ("Draws",),
}
PUBLIC_KINDS = (
    "Layer",
    "Kernel",
    "Mean",
    "Solver",
    "GP",
    "Classifier",
    "FitResult",
    "Masked",
    "Graphs",
    "NeuralProcess",
    "Datastore",
)
TYPES = (np.float32, np.float64, jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)
UNKNOWN = "The file holds a {!r}, which this nnkernels does not know."
ESTIMATORS = ("GPRegressor", "GPClassifier")
FUNCTIONS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module, names in {
        jnp: "abs arctan cos exp sin square tanh",
        jax.nn: "celu elu gelu leaky_relu log_sigmoid mish relu selu sigmoid silu softplus",
    }.items()
    for name in names.split()
}


def known_class(name: str) -> Any:
    """The class of this name that a file may hold, or None."""
    for module, names in INNER_CLASSES.items():
        if name in names:
            return getattr(importlib.import_module(f"nnkernels.{module}"), name)
    found = getattr(nnkernels, name) if name in nnkernels.__all__ else None
    kinds = (getattr(nnkernels, kind) for kind in PUBLIC_KINDS)
    allowed = isinstance(found, type) and (
        name in ESTIMATORS or any(issubclass(found, k) for k in kinds)
    )
    return found if allowed and name != "Exact" else None


def known_module(name: str) -> Any:
    """The Flax module of this name, ours or Flax's own, or None."""
    if name == "FiniteNetwork":
        return FiniteNetwork
    source, _, own = name.rpartition(".")
    found = getattr({"": nnkernels, "flax": nn}.get(source), own, None)
    return found if isinstance(found, type) and issubclass(found, nn.Module) else None


class Writer:
    """Anything but a JSON scalar becomes {kind: contents}."""

    def __init__(self, custom: Mapping[str, Any]):
        self.custom = custom
        self.arrays: dict[str, Any] = {}

    def describe(self, value: Any) -> Any:
        match value:
            case np.generic():
                return self.describe(value.item())
            case None | bool() | int() | float() | str():
                return value
            case jax.Array() if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
                return {
                    "key": self.describe(
                        (jax.random.key_data(value), str(jax.random.key_impl(value)))
                    )
                }
            case np.ndarray() if value.dtype == object:
                return {"objects": self.describe(value.tolist())}
            case jax.Array() | np.ndarray() if _is_narrow(value.dtype):
                return {"narrow": self.describe((value.astype(np.float32), value.dtype.name))}
            case jax.Array() | np.ndarray():
                self.arrays[name := f"array{len(self.arrays)}"] = np.asarray(value)
                return {"array": name}
            case dict():
                return {"dict": self.describe(list(value.items()))}
            case list() | tuple() if type(value) in (list, tuple):
                return {type(value).__name__: [self.describe(item) for item in value]}
            case bytes():
                return {"bytes": base64.b64encode(value).decode()}
            case np.dtype() | type() if value in TYPES:
                return {"dtype": np.dtype(value).name}
            case jax.tree_util.Partial():
                return {"partial": self.describe((value.func, value.args, dict(value.keywords)))}
            case jax.tree_util.PyTreeDef():
                return {"structure": self.describe(value.unflatten(range(value.num_leaves)))}
            case nnkernels.Exact():  # a file must not make its reader write or connect anywhere
                return {"exact": None}
            case nnkernels.Posterior():
                return {"posterior": self.describe((value.prior, value.x, value.y))}
        return self._object(value)

    def _object(self, value: Any) -> Any:
        kind = type(value)
        if known_class(kind.__name__) is kind:
            return {"object": self.describe((kind.__name__, _fields(value)))}
        if hasattr(kind, "init_with_output"):  # asking Flax would import it
            names = {name: known_module(name) for name in (kind.__name__, f"flax.{kind.__name__}")}
            for name, own in {**names, **self.custom}.items():
                if own is kind:
                    return {"module": self.describe((name, name in self.custom, _settings(value)))}
        for name, own in {**FUNCTIONS, **self.custom}.items():
            if own is value or (isinstance(value, types.MethodType) and own == value):
                return {"function" if name in FUNCTIONS else "custom": name}
            if own is kind:
                return {"custom_object": self.describe((name, _fields(value)))}
        return self.unknown(value)

    def unknown(self, value: Any) -> Any:
        shown = getattr(value, "__qualname__", type(value).__qualname__)
        raise TypeError(
            f"A file holds models and no code, so it cannot hold {shown}. If that is a function or "
            'a class of your own, name it to both save and load: custom={"my_name": it}.'
        )


class Reader:
    def __init__(self, arrays: Mapping[str, np.ndarray], custom: Mapping[str, Any]):
        self.arrays, self.custom = arrays, custom

    def build(self, description: Any) -> Any:
        if not isinstance(description, dict):
            return description
        ((kind, contents),) = description.items()
        if kind in ("list", "tuple"):
            items = [self.build(item) for item in contents]
            return items if kind == "list" else tuple(items)
        builders: dict[str, Any] = {
            "array": self.arrays.__getitem__,
            "narrow": lambda parts: parts[0].astype(parts[1]),
            "objects": lambda items: np.array(items, object),
            "key": lambda parts: jax.random.wrap_key_data(parts[0], impl=parts[1]),
            "dict": dict,
            "exact": lambda _: nnkernels.Exact(),
            "bytes": base64.b64decode,
            "dtype": np.dtype,
            "partial": lambda parts: jax.tree_util.Partial(parts[0], *parts[1], **parts[2]),
            "structure": jax.tree.structure,
            "posterior": lambda parts: parts[0].condition(*parts[1:]),
            "function": FUNCTIONS.__getitem__,
            "custom": self._custom,
            "object": lambda parts: _instance(known_class(parts[0]), *parts),
            "module": lambda parts: self._module(*parts),
            "custom_object": lambda parts: _instance(self._custom(parts[0]), *parts),
        }
        return builders[kind](self.build(contents))

    def _module(self, name: str, is_custom: bool, settings: dict[str, Any]) -> Any:
        kind = self._custom(name) if is_custom else known_module(name)
        if kind is None:
            raise ValueError(UNKNOWN.format(name))
        return kind(**settings)

    def _custom(self, name: str) -> Any:
        if name not in self.custom:
            raise ValueError(
                f"The file needs code of your own. Pass it as custom={{{name!r}: it}}."
            )
        return self.custom[name]


def _is_narrow(dtype: Any) -> bool:
    """NumPy would write bfloat16 and its kin as raw bytes, and forget their type."""
    return dtype.kind == "V" and jnp.issubdtype(dtype, jnp.number)


def _fields(value: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value._asdict() if hasattr(value, "_asdict") else dict(vars(value))


def _settings(module: Any) -> dict[str, Any]:
    """A Flax module's arguments, but for default functions, which have no name to go by."""
    return {
        field.name: value
        for field in dataclasses.fields(module)
        if field.init and field.name != "parent"
        if not (callable(value := getattr(module, field.name)) and value is field.default)
    }


def _instance(kind: Any, name: str, fields: dict[str, Any]) -> Any:
    """Constructors take other arguments than the fields, so they are not called."""
    if kind is None:
        raise ValueError(UNKNOWN.format(name))
    if issubclass(kind, tuple):
        return kind(**fields)
    if dataclasses.is_dataclass(kind) and set(fields) != {f.name for f in dataclasses.fields(kind)}:
        raise ValueError(f"The file's {name} has the fields {list(fields)}, which are not its own.")
    instance = object.__new__(kind)
    instance.__dict__.update(fields)
    return instance
