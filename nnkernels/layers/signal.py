"""What is known about the units between two layers, in the infinite-width limit."""

from dataclasses import dataclass

from nnkernels.limit.steps import Shape


class ArchitectureError(ValueError):
    """A network that does not fit its input, or has no known infinite-width limit."""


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
