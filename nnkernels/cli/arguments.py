"""The networks, kernels and arrays that a command line names."""

import functools
import runpy
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

import nnkernels as nk
from nnkernels.checks import as_count

USUAL_DEPTH = 3
WITH_DEPTH: dict[str, Callable[..., nk.Layer]] = {
    "mlp": nk.architectures.mlp,
    "cnn": nk.architectures.cnn,
    "cnn-pooled": functools.partial(nk.architectures.cnn, pooled=True),
    "resnet": nk.architectures.wide_resnet,
}
NETWORK_KERNELS = {"nngp": nk.NNGP, "ntk": nk.NTK}
MYRTLES = {f"myrtle{depth}": depth for depth in nk.architectures.MYRTLE_GROUPS}


def network(name: str, depth: int | None, b_std: float | None = None) -> nk.Layer:
    if name.lower() in WITH_DEPTH:
        depth = USUAL_DEPTH if depth is None else as_count(depth, "--depth")
        return WITH_DEPTH[name.lower()](depth, b_std=b_std)
    file, _, variable = name.rpartition(":")
    if not file and name.lower() not in MYRTLES:
        choices = ", ".join([*WITH_DEPTH, *MYRTLES])
        raise ValueError(f"--net must be one of {choices} or FILE.py:NAME, not {name!r}.")
    if depth is not None:
        raise ValueError(f"{name} has a depth of its own. Leave out --depth.")
    if not file:
        return nk.architectures.myrtle(MYRTLES[name.lower()], b_std=b_std)
    sys.path.insert(0, str(Path(file).parent))  # as if Python ran the file
    if not isinstance(net := runpy.run_path(file).get(variable), nk.Layer):
        raise ValueError(f"{file} must set {variable} to a network, such as nk.Sequential(...).")
    return net


def tunable_kernel(name: str, net: str, depth: int | None) -> nk.Kernel:
    """A ready network gets biases, since a fit cannot scale what is absent."""
    if name in NETWORK_KERNELS:
        return NETWORK_KERNELS[name](network(net, depth, b_std=0.5))
    if net != "mlp" or depth is not None:
        raise ValueError(f"--net and --depth are for the kernels nngp and ntk, not for {name}.")
    return nk.RBF() if name == "rbf" else nk.Matern(2.5)


def inputs(path: Path) -> np.ndarray:
    try:
        values = np.lib.format.open_memmap(path, mode="r")  # which never unpickles
        return values.astype(values.dtype.newbyteorder("="), copy=False)
    except (ValueError, EOFError) as error:
        raise ValueError(
            f"{path} is not one whole array of numbers from np.save: {error}"
        ) from None
