"""Loops that use every core, and show a progress bar once they prove slow."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import joblib
lazy from rich.console import Console
lazy from rich.progress import Progress

from nnkernels.precision import resolve_dtype

CORES = joblib.cpu_count()  # respects CPU affinity and container quotas
QUIET_SECONDS = 2.0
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
    with Progress(console=console, transient=True, redirect_stdout=False, disable=hidden) as bar:
        task = bar.add_task(description, total=total, completed=done)
        for item in items:
            yield item
            bar.advance(task)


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
    call = _in_this_precision(fn)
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
    future = pool.submit(_in_this_precision(fn))
    pool.shutdown(wait=False)
    return future


def _in_this_precision[**P, R](fn: Callable[P, R]) -> Callable[P, R]:
    """JAX's 64-bit mode belongs to a thread, and is not inherited."""
    x64 = resolve_dtype().itemsize == 8

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with jax.enable_x64(x64):
            return fn(*args, **kwargs)

    return call
