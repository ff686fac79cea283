"""Writes loops and vector arithmetic in LLVM's language."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir

SIDE = 4  # a vector holds the pairs between this many inputs of each set
LANES = SIDE * SIDE
INDEX, LANE_INDEX, POINTER = ir.IntType(64), ir.IntType(32), ir.PointerType()
NUMBERS = {
    np.dtype(bool): ir.IntType(1),
    np.dtype(np.int32): ir.IntType(32),
    np.dtype(np.int64): ir.IntType(64),
    np.dtype(np.float32): ir.FloatType(),
    np.dtype(np.float64): ir.DoubleType(),
}
FAR = 2**20  # beyond any position, so that adding it makes a division round down

type Vector = Any  # an LLVM value with a number for each lane
type Vectors = tuple[Vector, ...]
type Span = tuple[Index | int, Index | int]


class Unfusable(Exception):
    """This job must run in JAX."""


@dataclass(frozen=True)
class Index:
    """An integer of the running program. Arithmetic on it writes that arithmetic."""

    code: Code
    value: Any

    def _with(self, instruction: Callable, other: Index | int) -> Index:
        return Index(self.code, instruction(self.value, self.code.index(other).value))

    def __add__(self, other: Index | int) -> Index:
        return self._with(self.code.add, other)

    def __sub__(self, other: Index | int) -> Index:
        return self._with(self.code.sub, other)

    def __mul__(self, other: Index | int) -> Index:
        return self._with(self.code.mul, other)

    def __neg__(self) -> Index:
        return self * -1

    def __floordiv__(self, divisor: int) -> Index:
        return (self + FAR * divisor)._with(self.code.udiv, divisor) - FAR

    def __mod__(self, divisor: int) -> Index:
        return self - self // divisor * divisor

    def below(self, other: Index | int) -> Any:
        return self.code.icmp_signed("<", self.value, self.code.index(other).value)

    def at_least(self, other: Index | int) -> Index:
        return self._with(lambda a, b: self.code.select(self.below(other), b, a), other)

    def at_most(self, other: Index | int) -> Index:
        return self._with(lambda a, b: self.code.select(self.below(other), a, b), other)


class Code(ir.IRBuilder):
    """The body of `void kernel(pointers..., integers...)`."""

    def __init__(self, pointers: int, integers: int):
        kind = ir.FunctionType(ir.VoidType(), [POINTER] * pointers + [INDEX] * integers)
        function = ir.Function(ir.Module(), kind, "kernel")
        self._prologue = ir.IRBuilder(function.append_basic_block())
        super().__init__(function.append_basic_block())
        self._prologue.position_before(self._prologue.branch(self.block))
        self.pointers = function.args[:pointers]
        self.integers = [Index(self, value) for value in function.args[pointers:]]

    def index(self, value: Index | int) -> Index:
        return value if isinstance(value, Index) else Index(self, INDEX(int(value)))

    def first_as_index(self, vector: Vector) -> Index:
        return Index(self, self.fptosi(self.extract_element(vector, LANE_INDEX(0)), INDEX))

    def constant(self, value: Any, dtype: np.dtype) -> Vector:
        return ir.VectorType(number_type(dtype), LANES)([np.asarray(value, dtype).item()] * LANES)

    def local(self, kind: Any, count: int = 1) -> Any:
        """Room on the stack, which LLVM turns into registers where it can."""
        return self._prologue.alloca(kind, count)

    def variables(self, values: Sequence[Vector]) -> Variables:
        return Variables(self, [self.local(value.type) for value in values]).set(values)

    def address(self, base: Any, kind: Any, index: Index | int) -> Any:
        return self.gep(base, [self.index(index).value], source_etype=kind)

    def read_input(self, address: Any, kind: Any) -> Any:
        """From memory that the program never writes, so that the read may leave its loop."""
        value = self.load(address, align=4, typ=kind)
        value.set_metadata("invariant.load", self.module.add_metadata([]))
        return value

    def lanes(self, vector: Any, chosen: Sequence[int], more: Any = None) -> Vector:
        mask = ir.VectorType(LANE_INDEX, len(chosen))([int(lane) for lane in chosen])
        return self.shuffle_vector(vector, vector if more is None else more, mask)

    def intrinsic(self, name: str, *vectors: Vector) -> Vector:
        kind = vectors[0].type
        name = f"llvm.{name}.v{LANES}{kind.element.intrinsic_name}"
        if name not in self.module.globals:
            ir.Function(self.module, ir.FunctionType(kind, [kind] * len(vectors)), name)
        return self.call(self.module.globals[name], vectors)

    def plus(self, first: Vectors, second: Vectors) -> Vectors:
        return tuple(map(self.fadd, first, second, strict=True))

    @contextlib.contextmanager
    def loop(self, start: Index | int, stop: Index | int) -> Iterator[Index]:
        counter = self.variables([self.index(start).value])
        test, body, end = (self.append_basic_block() for _ in range(3))
        self.branch(test)
        self.position_at_end(test)
        index = Index(self, *counter.get())
        self.cbranch(index.below(stop), body, end)
        self.position_at_end(body)
        yield index
        counter.set([(index + 1).value])
        self.branch(test)
        self.position_at_end(end)

    @contextlib.contextmanager
    def loops(self, spans: Sequence[Span]) -> Iterator[tuple[Index, ...]]:
        with contextlib.ExitStack() as stack:
            yield tuple(stack.enter_context(self.loop(*span)) for span in spans)

    def total(self, spans: Sequence[Span], term: Callable[..., Vectors], zeros: Vectors) -> Vectors:
        """The sum of `term` over all indices. A sum of its own for each axis keeps the digits."""
        if not spans:
            return term()
        sums = self.variables(zeros)
        with self.loop(*spans[0]) as index:
            inner = self.total(spans[1:], lambda *rest: term(index, *rest), zeros)
            sums.set(self.plus(sums.get(), inner))
        return sums.get()

    def text(self) -> str:
        self.ret_void()
        return str(self.module)


@dataclass(frozen=True)
class Variables:
    code: Code
    places: list[Any]

    def get(self) -> Vectors:
        return tuple(map(self.code.load, self.places))

    def set(self, values: Sequence[Vector]) -> Variables:
        for value, place in zip(values, self.places, strict=True):
            self.code.store(value, place)
        return self


def number_type(dtype: np.dtype) -> Any:
    if dtype not in NUMBERS:
        raise Unfusable(dtype)
    return NUMBERS[dtype]
