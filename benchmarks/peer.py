"""neural-tangents 0.6.5: the oracle of the tests and the peer of the benchmarks."""

import importlib
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import nnkernels as nk

PACKAGE = Path(__file__).parent.parent / ".peer" / "neural_tangents"


def load(name: str) -> Any:
    """One of the peer's modules. The package's own `__init__` fails on current JAX."""
    if not PACKAGE.is_dir():
        raise ModuleNotFoundError("neural-tangents is missing. Run `make .peer/installed`.")
    if "neural_tangents" not in sys.modules:
        package = sys.modules["neural_tangents"] = types.ModuleType("neural_tangents")
        package.__path__ = [str(PACKAGE)]
    return importlib.import_module(f"neural_tangents.{name}")


def kernel_fn(net: nk.Layer) -> Callable:
    """The peer's kernel function for the same network."""
    return _translate(net, load("stax"))[2]


def _translate(layer: nk.Layer, stax: Any) -> Any:
    match layer:
        case nk.Sequential():
            return stax.serial(stax.Identity(), *(_translate(i, stax) for i in layer.flattened()))
        case nk.Sum():
            branches = [_translate(branch, stax) for branch in layer.branches]
            fork = stax.FanOut(len(branches))
            return stax.serial(fork, stax.parallel(*branches), stax.FanInSum())
        case nk.Dense():
            return stax.Dense(1, layer.w_std, layer.b_std)
        case nk.Conv(window=window) if window:
            return stax.Conv(
                1, window.size, window.strides, window.padding, layer.w_std, layer.b_std
            )
        case nk.AvgPool(window=window):
            return stax.AvgPool(window.size, window.strides, window.padding)
    return getattr(stax, type(layer).__name__)()
