"""Where tasks run: on this machine's devices, or on a Dask cluster that the user has started."""

import functools
import itertools
import queue
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
lazy import distributed

from nnkernels.progress import in_these_modes, threaded_map

type Call = tuple[Any, Callable[..., Any], tuple[Any, ...]]  # a label, a function, shared values

TASKS_PER_THREAD, SPARE_TASKS = 4, 8


class Devices:
    """A thread for each device. A CPU is one device, whose cores each kernel uses by itself."""

    def share(self, value: Any) -> Any:
        return value

    def run(self, calls: Iterable[Call]) -> Iterator[tuple[Any, Any]]:
        free: queue.SimpleQueue = queue.SimpleQueue()
        for device in jax.local_devices():
            free.put(device)

        def on_a_device(call: Call) -> tuple[Any, Any]:
            (label, fn, shared), device = call, free.get()
            try:
                with jax.default_device(device):
                    return label, fn(*shared)
            finally:
                free.put(device)

        if free.qsize() == 1:
            return ((label, fn(*shared)) for label, fn, shared in calls)
        return threaded_map(on_a_device, calls, free.qsize())


class Cluster:
    """Dask runs again whatever a lost worker held or was doing."""

    def __init__(self, client: Any):
        self.client = client

    def share(self, value: Any) -> Any:
        """As a task, which the scheduler keeps. Scattered data would die with its worker."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self.client.submit(functools.partial(_same, value), pure=False)

    def run(self, calls: Iterable[Call]) -> Iterator[tuple[Any, Any]]:
        """A few tasks for each thread are under way, so that results cannot pile up."""
        calls, finished = iter(calls), distributed.as_completed(loop=self.client.loop)
        labels: dict[Any, Any] = {}

        def top_up() -> None:
            wanted = TASKS_PER_THREAD * sum(self.client.nthreads().values()) + SPARE_TASKS
            for label, fn, shared in itertools.islice(calls, max(0, wanted - len(labels))):
                future = self.client.submit(in_these_modes(fn, device=False), *shared, pure=False)
                labels[future] = label
                finished.add(future)

        try:
            top_up()
            for future in finished:
                label, result = labels.pop(future), future.result()
                top_up()
                yield label, result
        finally:
            self.client.cancel([*labels])


def workers_of(client: Any) -> Devices | Cluster:
    """For None, a Dask client, or a scheduler's address."""
    if client is None:
        return Devices()
    if isinstance(client, str):
        return Cluster(_connected(client))
    if not hasattr(client, "nthreads"):
        raise TypeError(f"client must be a Dask Client or its scheduler's address, not {client!r}.")
    if client.status != "running":
        raise ConnectionError("The Dask client is closed. A posterior predicts through it too.")
    return Cluster(client)


def _connected(address: str) -> Any:
    if _connect(address).status != "running":
        _connect.cache_clear()
    return _connect(address)


@functools.cache
def _connect(address: str) -> Any:
    try:
        return distributed.Client(address, set_as_default=False)
    except ImportError:
        raise ModuleNotFoundError(
            "A cluster needs Dask. Install nnkernels with its extra: pip install '.[cluster]'"
        ) from None


def _same[T](value: T) -> T:
    return value
