"""Turns the JAX function for one entry into vector instructions, so no formula is written twice.

Each array of the traced function is a NumPy array of vectors, with a lane for each pair of inputs.
An entry may also be a function that reads its vector, so that only what is used is read.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal
from llvmlite import ir

from nnkernels.limit.fused.machine import LANES, Code, Unfusable, Vector

ARITHMETIC = {"add": "fadd", "add_any": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
INTRINSICS = {"abs": "fabs", "max": "maximum", "min": "minimum"} | {
    n: n for n in ("acos", "asin", "atan", "atan2", "cos", "log", "pow", "sin", "sqrt")
}
COMPARISONS = {"eq": "==", "ge": ">=", "gt": ">", "le": "<=", "lt": "<"}
LOGIC = {"and": "and_", "not": "not_", "or": "or_"}
CALLS = ("custom_jvp_call", "jit", "remat2")
UNCHANGED = ("copy", "optimization_barrier", "stop_gradient")
LN2_PARTS = (355 / 512, -2.1219444005469058e-4)  # k times the first is exact


def _broadcast(x: np.ndarray, shape: tuple, broadcast_dimensions: tuple, **_: Any) -> np.ndarray:
    new = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, new), shape)


def _slice(x: np.ndarray, start_indices: tuple, limit_indices: tuple, strides: Any) -> np.ndarray:
    spans = map(slice, start_indices, limit_indices, strides or [1] * x.ndim, strict=True)
    return np.asarray(x[tuple(spans)])


MOVES: dict[str, Callable[..., np.ndarray]] = {
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, permutation: x.transpose(permutation),
}


def table(shape: tuple[int, ...], entry: Callable[[tuple[int, ...]], Any]) -> np.ndarray:
    result = np.empty(shape, object)
    for index in np.ndindex(shape):
        result[index] = entry(index)
    return result


def single(vector: Vector) -> np.ndarray:
    return table((), lambda _: vector)


def vector_at(array: np.ndarray, index: tuple[int, ...] = ()) -> Vector:
    entry = array[index]
    return entry() if isinstance(entry, functools.partial) else entry


def evaluate(code: Code, closed: Any, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Write a jaxpr's instructions."""
    jaxpr = getattr(closed, "jaxpr", closed)
    known = dict(zip(jaxpr.invars, arguments, strict=True))
    for variable, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
        known[variable] = _constant(code, value, variable.aval)

    def read(variable: Any) -> np.ndarray:
        if isinstance(variable, Literal):
            return _constant(code, variable.val, variable.aval)
        return known[variable]

    for equation in jaxpr.eqns:
        results = _equation(code, equation, [*map(read, equation.invars)])
        known |= dict(zip(equation.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


def _constant(code: Code, value: Any, aval: Any) -> np.ndarray:
    if isinstance(value, jax.core.Tracer):
        raise Unfusable("a formula closes over a traced value")
    value = np.asarray(value)
    return table(value.shape, lambda index: code.constant(value[index], aval.dtype))


def _equation(code: Code, equation: Any, inputs: list[np.ndarray]) -> list[np.ndarray]:
    name, params = equation.primitive.name, equation.params
    if name in CALLS:
        return evaluate(code, params.get("jaxpr", params.get("call_jaxpr")), inputs)
    if name in UNCHANGED or (name.startswith("reduce_") and params.get("axes") == ()):
        return inputs
    if name in MOVES:
        return [MOVES[name](*inputs, **params)]
    if name == "cond":
        return _cond(code, params["branches"], *inputs)
    if name == "scan":
        if any(variable.aval.shape for variable in equation.outvars):
            raise Unfusable(name)
        return _scan(code, inputs, **params)
    if len(equation.outvars) != 1 or not inputs:
        raise Unfusable(name)
    shape = equation.outvars[0].aval.shape
    if any(array.shape not in ((), shape) for array in inputs):
        raise Unfusable(name)

    def entry(index: tuple[int, ...]) -> Vector:
        vectors = (vector_at(array, index[: array.ndim]) for array in inputs)
        return _elementwise(code, equation, *vectors)

    return [table(shape, entry)]


def _elementwise(code: Code, equation: Any, *vectors: Vector) -> Vector:
    name, x = equation.primitive.name, vectors[0]
    before, after = equation.invars[0].aval.dtype, equation.outvars[0].aval.dtype
    if name == "convert_element_type":
        return _converted(code, x, before, after)
    if before.kind == "b" and name in LOGIC:
        return getattr(code, LOGIC[name])(*vectors)
    if before.kind == "b" and name == "select_n":
        return code.select(x, vectors[2], vectors[1])
    if before.kind != "f":
        raise Unfusable(name)
    if name in ARITHMETIC:  # as in XLA, a product and a sum may become one instruction
        return getattr(code, ARITHMETIC[name])(*vectors, flags=["contract"])
    if name in INTRINSICS:
        return code.intrinsic(INTRINSICS[name], *vectors)
    if name in COMPARISONS:
        return code.fcmp_ordered(COMPARISONS[name], *vectors)
    match name:
        case "ne":
            return code.fcmp_unordered("!=", *vectors)
        case "exp":
            return _exp(code, x, after)
        case "neg":
            return code.fneg(x)
        case "one_minus_square":
            one = code.constant(1, after)
            return code.fmul(code.fadd(one, x), code.fsub(one, x))
        case "rsqrt":
            return code.fdiv(code.constant(1, after), code.intrinsic("sqrt", x))
        case "square" | "integer_pow":
            return _power(code, x, equation.params.get("y", 2), code.constant(1, after))
    raise Unfusable(name)


def _power(code: Code, x: Vector, exponent: int, one: Vector) -> Vector:
    if exponent < 0:
        return code.fdiv(one, _power(code, x, -exponent, one))
    if exponent < 2:
        return x if exponent else one
    half = _power(code, code.fmul(x, x), exponent // 2, one)
    return code.fmul(half, x) if exponent % 2 else half


def _exp(code: Code, x: Vector, dtype: np.dtype) -> Vector:
    """2ᵏ exp(r) with |r| ≤ ln 2 / 2, since LLVM would call the C library for each lane."""
    info, whole = np.finfo(dtype), np.dtype(f"i{dtype.itemsize}")
    number = functools.partial(code.constant, dtype=dtype)
    x = code.intrinsic("maximum", x, number(-info.maxexp))
    x = code.intrinsic("minimum", x, number(info.maxexp))
    k = code.intrinsic("rint", code.fmul(x, number(1 / math.log(2))))
    for part in LN2_PARTS:
        x = code.intrinsic("fmuladd", k, number(-part), x)
    result = number(0)
    for power in reversed(range(8 if dtype.itemsize == 4 else 14)):
        result = code.intrinsic("fmuladd", result, x, number(1 / math.factorial(power)))
    real = code.select(code.fcmp_ordered("ord", k, k), k, number(0))  # NaN has no integer
    exponent = code.fptosi(real, code.constant(0, whole).type)
    half = code.ashr(exponent, code.constant(1, whole))
    for part in (half, code.sub(exponent, half)):  # 2ᵏ itself may be out of range
        biased = code.add(part, code.constant(info.maxexp - 1, whole))
        scale = code.shl(biased, code.constant(info.nmant, whole))
        result = code.fmul(result, code.bitcast(scale, x.type))
    return result


def _converted(code: Code, x: Vector, before: np.dtype, after: np.dtype) -> Vector:
    if before == after:
        return x
    wider = code.fpext if after.itemsize > before.itemsize else code.fptrunc
    casts = {"ff": wider, "if": code.sitofp, "bf": code.uitofp, "bi": code.zext}
    if (kinds := before.kind + after.kind) not in casts:
        raise Unfusable(kinds)
    return casts[kinds](x, code.constant(0, after).type)


def _cond(code: Code, branches: Sequence[Any], *inputs: np.ndarray) -> list[np.ndarray]:
    """Each lane takes its own branch. One that no lane takes is skipped."""
    if any(aval.shape for aval in branches[0].out_avals):
        raise Unfusable("cond")
    choice = vector_at(inputs[0])
    results = code.variables([code.constant(0, aval.dtype) for aval in branches[0].out_avals])
    for number, branch in enumerate(branches):
        taken = code.icmp_signed("==", choice, code.constant(number, np.dtype(np.int32)))
        bits = code.bitcast(taken, ir.IntType(LANES))
        with code.if_then(code.icmp_unsigned("!=", bits, bits.type(0))):
            found = map(vector_at, evaluate(code, branch, inputs[1:]))
            results.set(
                [code.select(taken, *two) for two in zip(found, results.get(), strict=True)]
            )
    return [*map(single, results.get())]


def _scan(
    code: Code, inputs: list[np.ndarray], jaxpr: Any, length: int, reverse: bool, **_: Any
) -> list[np.ndarray]:
    """One that only carries numbers along. What it scans over is laid out on the stack."""
    scanned = sum(a.ndim > aval.ndim for a, aval in zip(inputs, jaxpr.in_avals, strict=True))
    end = len(inputs) - scanned
    start = end - len(jaxpr.out_avals)

    def stacked(array: np.ndarray, index: tuple[int, ...]) -> Callable[[Any], Vector]:
        vectors = [vector_at(array, (step, *index)) for step in range(length)]
        kind = vectors[0].type
        room = code.local(kind, length)
        for step, vector in enumerate(vectors[:: -1 if reverse else 1]):
            code.store(vector, code.address(room, kind, step))
        return lambda step: code.load(code.address(room, kind, step), typ=kind)

    readers = [table(a.shape[1:], functools.partial(stacked, a)) for a in inputs[end:]]
    carry = code.variables([*map(vector_at, inputs[start:end])])
    with code.loop(0, length) as step:
        current = [np.vectorize(lambda read: read(step), [object])(own) for own in readers]
        results = evaluate(code, jaxpr, [*inputs[:start], *map(single, carry.get()), *current])
        carry.set([*map(vector_at, results)])
    return [*map(single, carry.get())]
