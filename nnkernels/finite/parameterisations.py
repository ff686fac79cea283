"""How a finite layer splits its scales between its parameters and the factors on them."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from nnkernels.layers.scales import Scales
from nnkernels.layers.signal import ArchitectureError


class Scaling(NamedTuple):
    """A parameter starts with deviation `start`, and acts multiplied by `gain`.

    `adaptive` is the factor on its learning rate under an optimiser such as Adam.
    """

    start: Any
    gain: Any
    adaptive: float = 1

    def faster(self, factor: float) -> Scaling:
        """The same function, which gradient descent changes `factor` times as fast."""
        speed = math.sqrt(factor)
        return self._replace(start=self.start / speed, gain=self.gain * speed)


@dataclass(frozen=True)
class Role:
    """A layer's fan-in, whether that grows with the width, and whether it gives the outputs."""

    fan_in: int
    wide: bool
    readout: bool


def scalings(scales: Scales, role: Role, width: int, base_width: int | None) -> dict[str, Scaling]:
    """Those of the kernel and of any bias. A `base_width` selects muP."""
    std = scales.w_std / math.sqrt(role.fan_in)
    if scales.standard:
        if base_width:
            raise ArchitectureError('muP cannot be combined with parameterisation="standard".')
        root = math.sqrt(width) if role.wide else 1
        kernel, bias = Scaling(std * root, 1 / root), Scaling(scales.b_std, 1.0)
    else:
        kernel, bias = Scaling(1.0, std), Scaling(1.0, scales.b_std)
    both = {"kernel": kernel} if scales.b_std is None else {"kernel": kernel, "bias": bias}
    if base_width is None:
        return both
    return {
        name: _maximal(scaling, role.wide and name == "kernel", role.readout, width / base_width)
        for name, scaling in both.items()
    }


def _maximal(scaling: Scaling, wide: bool, readout: bool, ratio: float) -> Scaling:
    """muP at `ratio` times the base width. Yang and Hu 2021, arXiv:2011.14522.

    The readout shrinks by sqrt(ratio), and gradient descent speeds up by `ratio`. Adam's steps
    shrink by sqrt(ratio) for each axis of the parameter that grows with the width.
    """
    growing_axes = wide + (not readout)
    if growing_axes == 0:
        return scaling
    gain = scaling.gain / math.sqrt(ratio) if readout else scaling.gain
    return Scaling(scaling.start, gain, ratio ** (-growing_axes / 2)).faster(ratio)
