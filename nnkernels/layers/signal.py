"""What is known about the units between two layers, in the infinite-width limit."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from nnkernels.limit.steps import Shape


class ArchitectureError(ValueError):
    """A network that does not fit its input, or has no known infinite-width limit."""


@contextlib.contextmanager
def blaming(index: int, layer: object) -> Iterator[None]:
    """Name the layer in any ArchitectureError that arises inside."""
    try:
        yield
    except ArchitectureError as error:
        raise ArchitectureError(f"Layer {index} ({type(layer).__name__}): {error}") from None


@dataclass(frozen=True)
class Signal:
    """A signal's spatial shape, and the facts that decide which rules hold for it.

    Attributes:
        wide: its channels grow with the width, unlike those of the input.
        gaussian: its channels are identically distributed centred Gaussians.
        zero_mean: each channel has mean zero.
        independent: every path from the enclosing branch point has crossed fresh weights.
    """

    shape: Shape
    wide: bool = False
    gaussian: bool = False
    zero_mean: bool = False
    independent: bool = False
