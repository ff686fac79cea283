"""Loops that use every core, and show a progress bar once they prove slow."""

import functools
import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import jax
import joblib
lazy from rich.console import Console
lazy from rich.progress import Progress

from nnkernels.precision import resolve_dtype

CORES = joblib.cpu_count()  # respects CPU affinity and container quotas
QUIET_SECONDS = 2.0
LOG_SECONDS = 120.0  # between lines in a batch job's log, which has no bar
# Where each core has a task, XLA's splitting of a loop over threads only gets in the way.
ONE_THREAD = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
_bar_in_use = threading.Lock()


def track[T](items: Iterable[T], total: int, description: str) -> Generator[T]:
    """Yield `items`, with a bar on a terminal's stderr if that takes more than a moment."""
    started = time.monotonic()
    remaining = iter(items)
    for done, item in enumerate(remaining, start=1):
        yield item
        if time.monotonic() - started > QUIET_SECONDS and _bar_in_use.acquire(blocking=False):
            try:
                yield from _with_bar(remaining, done, total, description)
            finally:
                _bar_in_use.release()


def _with_bar[T](items: Iterator[T], done: int, total: int, description: str) -> Iterator[T]:
    console = Console(stderr=True)
    hidden = not (console.is_terminal or console.is_jupyter)
    options = {"transient": True, "redirect_stdout": False, "speed_estimate_period": math.inf}
    with Progress(console=console, disable=hidden, **options) as bar:  # type: ignore[arg-type]
        task, logged = bar.add_task(description, total=total, completed=done), time.monotonic()
        for item in items:
            yield item
            bar.advance(task)
            if hidden and time.monotonic() - logged > LOG_SECONDS:
                logged, state = time.monotonic(), bar.tasks[0]
                left = (
                    f", {timedelta(seconds=state.time_remaining)} left"
                    if state.time_remaining
                    else ""
                )
                console.out(f"{description}: {state.completed:,.0f} of {total:,}{left}")


def threaded_map[T, R](
    fn: Callable[[T], R], items: Iterable[T], workers: int = CORES
) -> Iterator[R]:
    """`map` on one thread per core, in order, holding only a few results at a time.

    A JAX trace belongs to one thread, so `fn` must not touch traced values.
    """
    remaining = iter(items)
    first = list(itertools.islice(remaining, 4 * workers))
    if len(first) < 2 or workers == 1:
        yield from map(fn, itertools.chain(first, remaining))
        return
    call = in_these_modes(fn)
    pool = ThreadPoolExecutor(workers)
    try:
        pending = deque(pool.submit(call, item) for item in first)
        while pending:
            yield pending.popleft().result()
            pending.extend(pool.submit(call, item) for item in itertools.islice(remaining, 1))
    finally:
        pool.shutdown(cancel_futures=True)


def in_background[R](fn: Callable[[], R]) -> Future[R]:
    pool = ThreadPoolExecutor(1)
    future = pool.submit(in_these_modes(fn))
    pool.shutdown(wait=False)
    return future


def in_these_modes[R](fn: Callable[..., R], device: bool = True) -> Callable[..., R]:
    """JAX's 64-bit mode and its default device belong to a thread, and are not inherited."""
    default = jax.default_device.value if device else None
    return functools.partial(_in_modes, fn, resolve_dtype().itemsize == 8, default)


def _in_modes[R](fn: Callable[..., R], x64: bool, device: Any, *args: Any) -> R:
    with jax.enable_x64(x64), jax.default_device(device):
        return fn(*args)
