"""neural-tangents 0.6.5: the oracle of the tests and the peer of the benchmarks."""

import dataclasses
import importlib
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax.numpy as jnp

import nnkernels as nk

PACKAGE = Path(__file__).parent.parent / ".peer" / "neural_tangents"
QUADRATURE_DEGREE = 25
PADDING = 1234.0  # the peer marks masked positions by a value


def load(name: str) -> Any:
    """One of the peer's modules. The package's own `__init__` fails on current JAX."""
    if not PACKAGE.is_dir():
        raise ModuleNotFoundError("neural-tangents is missing. Run `make .peer/installed`.")
    if "neural_tangents" not in sys.modules:
        package = sys.modules["neural_tangents"] = types.ModuleType("neural_tangents")
        package.__path__ = [str(PACKAGE)]
    return importlib.import_module(f"neural_tangents.{name}")


def kernel_fn(net: nk.Layer) -> Callable:
    """The peer's kernel function for the same network. It takes Masked and Graphs inputs too."""
    peer_fn = translate(net, load("stax"))[2]

    def call(x1: Any, x2: Any, get: Any) -> Any:
        options: dict[str, Any] = {}
        if isinstance(x1, nk.Graphs):
            options["pattern"] = x1.extras.adjacency, x2.extras.adjacency
        if isinstance(x1, nk.Masked | nk.Graphs):
            options["mask_constant"] = None if x1.mask is None else PADDING
            x1, x2 = (
                x.values if x.mask is None else jnp.where(x.mask[..., None], x.values, PADDING)
                for x in (x1, x2)
            )
        return peer_fn(x1, x2, get, **options)

    return call


def translate(layer: Any, stax: Any) -> Any:
    name = type(layer).__name__
    match layer:
        case nk.Sequential():
            return stax.serial(stax.Identity(), *(translate(i, stax) for i in layer.flattened()))
        case nk.Sum() | nk.Product() | nk.Concat():
            merge = stax.FanInSum() if isinstance(layer, nk.Sum) else stax.FanInProd()
            merge = stax.FanInConcat(layer.axis) if isinstance(layer, nk.Concat) else merge
            branches = [translate(branch, stax) for branch in layer.branches]
            return stax.serial(stax.FanOut(len(branches)), stax.parallel(*branches), merge)
        case nk.Dense() | nk.Conv():
            geometry = dataclasses.astuple(layer.window) if isinstance(layer, nk.Conv) else ()
            kind = "standard" if layer.standard else "ntk"
            scales = {"W_std": layer.w_std, "b_std": layer.b_std, "parameterization": kind}
            return getattr(stax, name)(round(layer.width_factor), *geometry, **scales)
        case nk.AvgPool():
            return stax.AvgPool(*dataclasses.astuple(layer.window), not layer.count_padding)
        case nk.SumPool():
            return stax.SumPool(*dataclasses.astuple(layer.window))
        case nk.Attention():
            return _attention(layer, stax)
        case nk.ActivationLayer():
            return _activation(layer, stax)
        case nk.LayerNorm():
            return stax.LayerNorm(layer.axis, layer.eps)
        case nk.Dropout():
            return stax.Dropout(layer.keep)
        case nk.ImageResize():
            return stax.ImageResize((-1, *layer.shape, -1), layer.method, layer.antialias)
        case nk.Scale():
            return stax.DotGeneral(rhs=layer.factor)
        case nk.Aggregate():
            return stax.Aggregate(aggregate_axis=1)
    return getattr(stax, name)()


def _activation(layer: Any, stax: Any) -> Any:
    match layer:
        case nk.ABRelu():
            return stax.ABRelu(layer.left, layer.right)
        case nk.Gelu():
            return stax.Gelu()
        case nk.SigmoidLike():
            return stax.Sigmoid_like()
        case nk.Erf():
            return stax.Erf(layer.scale, layer.rate, layer.offset or 0)
        case nk.Sin():
            return stax.Sin(layer.scale, layer.rate, layer.phase or 0)
        case nk.Polynomial():
            return stax.Polynomial(layer.coefficients)
        case nk.Activation():
            return stax.ElementwiseNumerical(layer.fn, QUADRATURE_DEGREE)
        case nk.DualActivation():
            return stax.Elementwise(layer.fn, layer.nngp)
    arguments = (getattr(layer, field.name) for field in dataclasses.fields(layer))
    return getattr(stax, type(layer).__name__)(*arguments)


def _attention(layer: nk.Attention, stax: Any) -> Any:
    options: dict[str, Any] = {}
    if positions := layer.positions:
        assert positions.share in (None, 0.5)
        options = {
            "pos_emb_type": "CONCAT" if positions.share else "SUM",
            "pos_emb_p_norm": positions.p_norm,
            "pos_emb_decay_fn": positions.decay,
            "W_pos_emb_std": positions.w_std,
            "val_pos_emb": layer.embed_values,
        }
    return stax.GlobalSelfAttention(
        *(1, 1, 1, 1),
        linear_scaling=layer.tied,
        W_query_std=layer.qk_std,
        W_out_std=layer.w_std,
        b_std=layer.b_std,
        attention_mechanism=layer.mechanism.upper(),
        **options,
    )
