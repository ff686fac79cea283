"""Models in plain JAX, and their timing. The peer imports this too, so it has no nnkernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.stopwatch import Run, repeated

OUTPUTS = 10
REPEATS, LONGEST_REPEATS = 7, 4.0  # seconds
W_STD, B_STD = 1.4, 0.1
SAMPLER = {"width": 4096, "depth": 3, "inputs": 16, "features": 784, "draws": 8}


class Workload(NamedTuple):
    """`apply` has a kernel of each shape, each with a bias. The NTK is between two sets of n."""

    apply: Callable
    shapes: list[tuple[int, ...]]
    example: tuple[int, ...]
    n: int

    def rows(self, dtype: str) -> int:
        """Fewer for convolutions in float64, on which the peer would take many minutes."""
        return 8 if dtype == "float64" and len(self.example) > 1 else self.n

    def arguments(self, dtype: str) -> tuple[Any, Any, Any]:
        normal = np.random.default_rng(0).standard_normal
        params = [
            (normal(shape) * W_STD / np.sqrt(np.prod(shape[:-1])), B_STD * normal(shape[-1]))
            for shape in self.shapes
        ]
        arrays = params, *normal((2, self.rows(dtype), *self.example))
        return jax.tree.map(lambda array: jax.numpy.asarray(array, dtype), arrays)


def dense(layer: Any, x: jax.Array) -> jax.Array:
    return x @ layer[0] + layer[1]


def conv(layer: Any, x: jax.Array, stride: int = 1) -> jax.Array:
    axes = "NHWC", "HWIO", "NHWC"
    return (
        jax.lax.conv_general_dilated(x, layer[0], (stride,) * 2, "SAME", None, None, axes)
        + layer[1]
    )


def mlp(params: Any, x: jax.Array) -> jax.Array:
    for layer in params[:-1]:
        x = jax.nn.relu(dense(layer, x))
    return dense(params[-1], x)


def cnn(params: Any, x: jax.Array) -> jax.Array:
    for layer in params[:-1]:
        x = jax.nn.relu(conv(layer, x))
    return dense(params[-1], x.reshape(len(x), -1))


def resnet(params: Any, x: jax.Array) -> jax.Array:
    """Three blocks. The second and third halve the image and double the channels."""
    x = conv(params[0], x)
    for block, stride in enumerate((1, 2, 2)):
        first, second, skip = params[1 + 3 * block : 4 + 3 * block]
        x = conv(skip, x, stride) + conv(second, jax.nn.relu(conv(first, jax.nn.relu(x), stride)))
    return dense(params[-1], jax.nn.relu(x).mean((1, 2)))


BLOCKS = [
    shape
    for before, after in [(16, 16), (16, 32), (32, 64)]
    for shape in [(3, 3, before, after), (3, 3, after, after), (1, 1, before, after)]
]
WORKLOADS = {
    "mlp": Workload(mlp, [(784, 1024), *[(1024, 1024)] * 2, (1024, OUTPUTS)], (784,), 256),
    "cnn": Workload(cnn, [(3, 3, 3, 32), *[(3, 3, 32, 32)] * 2, (8192, OUTPUTS)], (16, 16, 3), 32),
    "resnet": Workload(resnet, [(3, 3, 3, 16), *BLOCKS, (64, OUTPUTS)], (16, 16, 3), 32),
}


def sampler_inputs(dtype: str) -> np.ndarray:
    shape = SAMPLER["inputs"], SAMPLER["features"]
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def timed(call: Callable[[], Any]) -> Run:
    """With a corner of the kernel as its result."""
    run = repeated(lambda: jax.block_until_ready(call()), REPEATS, LONGEST_REPEATS)
    return run._replace(result=np.asarray(run.result)[:2, :2].tolist())
