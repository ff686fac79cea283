"""Between any order of axes and the native one: examples, then positions, then channels."""

from typing import Any, NamedTuple

import numpy as np

from nnkernels.limit.steps import Shape


class Axes(NamedTuple):
    batch: int = 0
    channel: int = -1

    def within(self, ndim: int) -> Axes:
        """Counted from the front."""
        if not all(-ndim <= axis < ndim for axis in self) or not (self.batch - self.channel) % ndim:
            raise ValueError(
                f"batch_axis={self.batch} and channel_axis={self.channel} must be two different "
                f"ones of {ndim} axes."
            )
        return Axes(self.batch % ndim, self.channel % ndim)

    def order(self, ndim: int) -> tuple[int, ...]:
        """The axis that goes to each native place."""
        batch, channel = own = self.within(ndim)
        return batch, *(axis for axis in range(ndim) if axis not in own), channel

    def native(self, x: Any) -> Any:
        return _transposed(x, self.order(x.ndim))

    def restored(self, x: Any) -> Any:
        return _transposed(x, tuple(np.argsort(self.order(x.ndim)).tolist()))

    def native_shape(self, shape: Shape) -> Shape:
        return tuple(shape[axis] for axis in self.order(len(shape)))

    def restored_shape(self, shape: Shape) -> Shape:
        return tuple(shape[axis] for axis in np.argsort(self.order(len(shape))))


def _transposed(x: Any, order: tuple[int, ...]) -> Any:
    return x if order == tuple(range(x.ndim)) else x.transpose(order)
