"""The window arguments that convolution and pooling share."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax

from nnkernels.checks import as_count
from nnkernels.layers.signal import ArchitectureError
from nnkernels.limit.steps import Shape
from nnkernels.limit.windows import Slide

Padding: TypeAlias = str | int | Sequence[int | tuple[int, int]]
NAMED_PADDINGS = ("SAME", "VALID", "CIRCULAR")


@dataclass(frozen=True)
class Window:
    """A window's size and strides, with a named padding or (before, after) zeros for each axis."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    padding: str | tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, size: Sequence[int], strides: int | Sequence[int], padding: Padding) -> "Window":
        if not isinstance(size, Sequence) or not size:
            raise ValueError(f"window needs a size for each spatial axis, like (3, 3), not {size}.")
        size = tuple(as_count(extent, "window") for extent in size)
        strides = tuple(as_count(s, "strides") for s in _each(strides, len(size), "strides"))
        if not isinstance(padding, str):
            edges = (_each(edge, 2, "padding") for edge in _each(padding, len(size), "padding"))
            zeros = tuple(tuple(as_count(n, "padding", 0) for n in edge) for edge in edges)
            return cls(size, strides, zeros)
        if padding.upper() not in NAMED_PADDINGS:
            raise ValueError(
                f"padding must be one of {NAMED_PADDINGS} or numbers, not {padding!r}."
            )
        return cls(size, strides, padding.upper())

    def slides(self, shape: Shape) -> tuple[Slide, ...]:
        """How the window moves over an input of this spatial shape."""
        if len(shape) != len(self.size):
            raise ArchitectureError(
                f"a window of shape {self.size} needs {len(self.size)} spatial axes, but its input "
                f"has spatial shape {shape}. Inputs are (examples, *spatial axes, channels)."
            )
        edges: Any = self.padding
        if isinstance(edges, str):
            named = "VALID" if edges == "VALID" else "SAME"
            edges = jax.lax.padtype_to_pads(shape, self.size, self.strides, named)
        circular = self.padding == "CIRCULAR"
        slides = tuple(
            Slide(extent, size, stride, int(edge[0]), int(edge[1]), circular)
            for extent, size, stride, edge in zip(
                shape, self.size, self.strides, edges, strict=True
            )
        )
        if any(slide.outputs < 1 for slide in slides):
            raise ArchitectureError(
                f"a window of shape {self.size} with padding {self.padding} does not fit an input "
                f"of spatial shape {shape}."
            )
        return slides


def _each(value: Any, count: int, name: str) -> tuple[Any, ...]:
    values = (value,) * count if isinstance(value, numbers.Number) else tuple(value)
    if len(values) != count:
        raise ValueError(f"{name} must be one number or {count} entries, not {value}.")
    return values
