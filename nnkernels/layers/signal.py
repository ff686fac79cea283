"""What is known about the units between two layers, in the infinite-width limit."""

import contextlib
import enum
from collections.abc import Iterator
from dataclasses import dataclass, replace

from nnkernels.layers.masks import MaskMap, MaskRecipe
from nnkernels.limit.steps import Shape


class ArchitectureError(ValueError):
    """A network that does not fit its input, or has no known infinite-width limit."""


@contextlib.contextmanager
def blaming(index: int, name: str) -> Iterator[None]:
    """Name the layer in any ArchitectureError that arises inside."""
    try:
        yield
    except ArchitectureError as error:
        raise ArchitectureError(f"Layer {index} ({name}): {error}") from None


class ChannelMean(enum.Enum):
    """A signal's mean over its channels."""

    ZERO = enum.auto()
    INPUT = enum.auto()  # that of the network's input, at the same position
    OTHER = enum.auto()


@dataclass(frozen=True)
class Signal:
    """A signal's shape, and the facts that decide which rules hold for it.

    Attributes:
        channels: their number or, if `wide`, their number divided by the width.
        wide: its channels grow with the width, unlike those of the input.
        alike: its channels are identically distributed.
        gaussian: they are also centred Gaussians.
        independent: every path from the enclosing branch point has crossed fresh weights.
        mask: how its real positions follow from the input's, if that is masked.
        nodes: the number of nodes in the input's graphs, if it has any.
        examples: their number, if the limit is that of one batch.
        vocabulary: the number of token ids, if it holds the input's, and otherwise 0.
        learning_rate: the factor on the NTK terms of the parameters that it meets.
    """

    shape: Shape
    channels: float = 1
    wide: bool = False
    alike: bool = False
    gaussian: bool = False
    mean: ChannelMean = ChannelMean.INPUT
    independent: bool = False
    mask: MaskRecipe | None = None
    nodes: int | None = None
    examples: int | None = None
    vocabulary: int = 0
    learning_rate: float = 1

    def after_weights(self, channels: float) -> Signal:
        """The output of fresh weights."""
        return replace(
            self,
            channels=channels,
            wide=True,
            alike=True,
            gaussian=True,
            mean=ChannelMean.ZERO,
            independent=True,
            vocabulary=0,
        )

    def mixed(self, shape: Shape, mask_map: MaskMap | None = None) -> Signal:
        """The output of a linear map of the positions. `mask_map` moves the mask, if it moves."""
        mask = self.mask if shape else None
        if mask is not None and mask_map is not None:
            mask = MaskRecipe((*mask.maps, mask_map))
        mean = ChannelMean.ZERO if self.mean is ChannelMean.ZERO else ChannelMean.OTHER
        return replace(self, shape=shape, mask=mask, mean=mean)


def require_gaussian(signal: Signal) -> None:
    if not signal.gaussian:
        raise ArchitectureError(
            "its input is not Gaussian, so the limit is not known. "
            "Insert a Dense or Conv directly before it."
        )
