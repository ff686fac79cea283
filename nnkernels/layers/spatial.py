"""The geometry that layers share: windows, and selections of positions."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from nnkernels.checks import as_count
from nnkernels.layers.signal import ArchitectureError
from nnkernels.limit.steps import Gather, Shape, Steps
from nnkernels.limit.windows import Slide, take_or_zero

type Padding = str | int | Sequence[int | tuple[int, int]]
NAMED_PADDINGS = ("SAME", "VALID", "CIRCULAR")


@dataclass(frozen=True)
class Window:
    """A window's size and strides, with a named padding or (before, after) zeros for each axis."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    padding: str | tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, size: Sequence[int], strides: int | Sequence[int], padding: Padding) -> Window:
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

    def transposed(self, shape: Shape) -> tuple[Selection, tuple[Slide, ...], Selection]:
        """The input spread out, the slides over that, and the input position behind each output."""
        replace(self, padding="SAME").slides(shape)  # checks the number of axes
        spread, slides, sources = [], [], []
        for n, size, stride in zip(shape, self.size, self.strides, strict=True):
            extra, circular = max(size - stride, 0), self.padding == "CIRCULAR"
            places = np.arange(n * stride if circular else (n - 1) * stride + 1)
            outputs, before = n * stride, min(size - 1, (size + stride - 1) // 2)
            if self.padding == "VALID":
                outputs, before = outputs + extra, size - 1
            elif circular:
                before = size - 1 - extra // 2
            after = outputs + size - 1 - len(places) - before
            spread.append(np.where(places % stride, -1, places // stride))
            slides.append(Slide(len(places), size, 1, before, after, circular))
            sources.append((np.arange(outputs) // stride).clip(0, n - 1))
        return Selection.of(spread), tuple(slides), Selection.of(sources)


def _each(value: Any, count: int, name: str) -> tuple[Any, ...]:
    values = (value,) * count if isinstance(value, numbers.Number) else tuple(value)
    if len(values) != count:
        raise ValueError(f"{name} must be one number or {count} entries, not {value}.")
    return values


@dataclass(frozen=True)
class Selection:
    """Positions chosen on each spatial axis, with -1 for a zero. `shape` may omit axes of one."""

    indices: tuple[tuple[int, ...], ...]
    shape: Shape

    @classmethod
    def of(cls, indices: Sequence[Any]) -> Selection:
        """From an array of indices for each axis. A single index drops its axis."""
        chosen = tuple(tuple(np.ravel(index).tolist()) for index in indices)
        return cls(chosen, tuple(np.size(index) for index in indices if np.ndim(index)))

    def steps(self) -> Steps:
        return (Gather(self.indices, self.shape),)

    def __call__(self, x: jax.Array) -> jax.Array:
        """The selection from values, or from a mask."""
        trailing = x.shape[1 + len(self.indices) :]
        for axis, chosen in enumerate(self.indices, start=1):
            x = take_or_zero(x, chosen, axis)
        return x.reshape(len(x), *self.shape, *trailing)
