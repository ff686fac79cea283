"""What a layer needs of the Kernel that it gets. This decides what users' own layers are given."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any


class Bool(enum.IntEnum):
    NO = 0
    MAYBE = 1
    YES = 2

    def __and__(self, other: Any) -> Any:
        return min(self, other)

    __rand__ = __and__


@dataclasses.dataclass(frozen=True)
class Diagonal:
    """Whether a layer can do with equal positions alone, and whether it leaves no other pairs.

    For the input, MAYBE means that it can if the other pairs are 0.
    """

    input: Bool = Bool.YES
    output: Bool = Bool.NO

    def __rshift__(self, later: Diagonal) -> Diagonal:
        """Those of this layer and then another."""
        if self.output is Bool.YES:
            return self
        enough = Bool.MAYBE if self.output is Bool.MAYBE else Bool.YES
        return Diagonal(self.input if later.input >= enough else Bool.NO, later.output)

    def __lshift__(self, earlier: Diagonal) -> Diagonal:
        return earlier >> self

    def __and__(self, beside: Diagonal) -> Diagonal:
        return Diagonal(self.input & beside.input, self.output & beside.output)

    def __bool__(self) -> bool:
        """Whether equal positions are all that need be computed."""
        return self.input is Bool.YES and self.output is not Bool.NO


ALL_PAIRS = Diagonal(Bool.NO)


def requires(**static_reqs: Any) -> Callable[[Callable], Callable]:
    """Marks a kernel_fn with its `diagonal_batch`, `diagonal_spatial` and two axes."""

    def mark(kernel_fn: Callable) -> Callable:
        @functools.wraps(kernel_fn)
        def marked(*args: Any, **kwargs: Any) -> Any:
            return kernel_fn(*args, **kwargs)

        vars(marked)["input_req"] = frozendict(static_reqs)
        return marked

    return mark


def needs_of(kernel_fn: Callable) -> Mapping[str, Any]:
    return getattr(kernel_fn, "input_req", {})


def joint_needs(kernel_fns: Iterable[Callable], join: Callable[[Any, Any], Any]) -> dict[str, Any]:
    """The first layer that names an axis decides it."""
    joint: dict[str, Any] = {}
    for name, value in (*needs_of(fn).items() for fn in kernel_fns):
        if name == "diagonal_spatial":
            own = value if isinstance(value, Diagonal) else Diagonal(Bool(2 * value))
            joint[name] = join(joint[name], own) if name in joint else own
        elif name == "diagonal_batch":
            joint[name] = joint.get(name, True) and value
        else:
            joint.setdefault(name, value)
    return joint
