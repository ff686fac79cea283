"""Times calls. The peers' environments import this too, so it needs only Python 3.12."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple


class Run(NamedTuple):
    """The seconds of the first call, the median of the later ones or NaN, and the last result."""

    first: float
    steady: float
    result: Any
    method: str = ""  # of a peer that has several


def seconds(call: Callable[[], Any]) -> float:
    return repeated(call, 0).first


def repeated(call: Callable[[], Any], repeats: int, longest: float = math.inf) -> Run:
    """The repeats stop once they have taken `longest` seconds. `call` must wait for its result."""
    taken: list[float] = []
    while len(taken) <= repeats and sum(taken[1:]) < longest:
        result = None  # or two would be in memory at once
        started = time.perf_counter()
        result = call()
        taken.append(time.perf_counter() - started)
    return Run(taken[0], statistics.median(taken[1:]) if repeats else math.nan, result)
