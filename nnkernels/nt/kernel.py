"""neural-tangents' record of the recursion's state."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

lazy from nnkernels.nt import stax

ARRAYS = ("nngp", "ntk", "cov1", "cov2")


def _static() -> Any:
    return dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Kernel:
    """Both kernels between x1 and x2, and `cov1` and `cov2`, the NNGP within each set.

    After the examples' axes come two for each spatial axis, or one if `diagonal_spatial`. `cov1`
    has one axis of examples if `diagonal_batch`. The shapes and the two axes are those of the
    finite network's outputs, and a mask is true where those are padding.
    """

    nngp: Any
    ntk: Any
    cov1: Any
    cov2: Any
    x1_is_x2: Any
    is_gaussian: bool = _static()
    is_reversed: bool = _static()
    is_input: bool = _static()
    diagonal_batch: bool = _static()
    diagonal_spatial: bool = _static()
    shape1: tuple[int, ...] = _static()
    shape2: tuple[int, ...] = _static()
    batch_axis: int = _static()
    channel_axis: int = _static()
    mask1: Any = None
    mask2: Any = None

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def asdict(self) -> dict[str, Any]:
        return dict(vars(self))

    def astuple(self) -> tuple[Any, ...]:
        return tuple(vars(self).values())

    def shaped(self, shape: tuple[int, ...]) -> Self:
        """With this shape for both sets, but each with its own number of examples."""
        at = self.batch_axis % len(shape)
        shape1, shape2 = ((*shape[:at], n, *shape[at + 1 :]) for n in self.nngp.shape[:2])
        return self.replace(shape1=shape1, shape2=shape2)

    def slice(self, n1_slice: Any, n2_slice: Any) -> Self:
        """The kernel between some rows of x1 and some of x2."""
        changes = {"x1_is_x2": self.x1_is_x2 & (n1_slice == n2_slice)}
        for side, rows in (("1", n1_slice), ("2", n2_slice)):
            source = "1" if self.cov2 is None else side
            cov, mask = getattr(self, f"cov{source}")[rows], getattr(self, f"mask{source}")
            before = (slice(None),) * (self.batch_axis % len(self.shape1))
            changes |= {
                f"cov{side}": cov if self.diagonal_batch else cov[:, rows],
                f"mask{side}": None if mask is None else mask[*before, rows],
            }
        cut = self._map(lambda array, _: array[n1_slice][:, n2_slice], ARRAYS[:2])
        return cut.replace(**changes).shaped(self.shape1)

    def transpose(self, axes: Sequence[int] | None = None) -> Self:
        """With the arrays' spatial axes in this order."""
        each = 1 if self.diagonal_spatial else 2

        def moved(array: Any, first: int) -> Any:
            spatial = (first + each * axis + side for axis in axes or () for side in range(each))
            return array.transpose(*range(first), *spatial)

        return self._map(moved) if axes else self

    def reverse(self) -> Self:
        reversed_axes = range(len(self.shape1) - 2)[::-1]
        return self.transpose(reversed_axes).replace(is_reversed=not self.is_reversed)

    def mask(self, mask1: Any, mask2: Any) -> Any:
        """With these masks, and zeros where they are true."""
        masked = stax.Identity()[2](self.replace(mask1=mask1, mask2=mask2))
        return masked.reverse() if self.is_reversed else masked

    def dot_general(self, other1: Any, other2: Any, is_lhs: bool, dimension_numbers: Any) -> Any:
        """The kernel behind `stax.DotGeneral`. Both sets must meet the same array."""
        if other2 is not other1 and not jnp.array_equal(other1, other2):
            raise ValueError("other1 and other2 must be equal. For graphs, use stax.Aggregate.")
        other = {"lhs" if is_lhs else "rhs": other1}
        return stax.DotGeneral(**other, dimension_numbers=dimension_numbers, **self._axes)[2](self)

    def __getitem__(self, idx: Any) -> Any:
        return stax.Index(idx, **self._axes)[2](self)

    def __mul__(self, other: Any) -> Self:
        """That of the outputs times a number."""
        return self._map(lambda array, _: other**2 * array)

    def __add__(self, other: Any) -> Self:
        """That of centred outputs plus a number."""
        return self._map(lambda array, _: other**2 + array, ("nngp", "cov1", "cov2"))

    def __truediv__(self, other: Any) -> Self:
        return self * (1 / other)

    def __neg__(self) -> Self:
        return self

    __rmul__, __sub__, __pos__ = __mul__, __add__, __neg__

    @property
    def _axes(self) -> dict[str, int]:
        return {"batch_axis": self.batch_axis, "channel_axis": self.channel_axis}

    def _map(self, fn: Callable[[Any, int], Any], names: Sequence[str] = ARRAYS) -> Self:
        """`fn` also gets an array's number of example axes. An NTK may be absent, or a plain 0."""
        changes = {
            name: fn(array, 1 if name in ARRAYS[2:] and self.diagonal_batch else 2)
            for name in names
            if (array := getattr(self, name)) is not None and jnp.ndim(array)
        }
        return self.replace(**changes)
