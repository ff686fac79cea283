"""Times the finite-width code of neural-tangents, which needs JAX 0.4.30. It prints JSON."""

import functools
import json
import sys
import types
import warnings
from pathlib import Path
from typing import Any

import jax
from jax.extend import source_info_util
from jax.interpreters import ad

from benchmarks.finite_workloads import B_STD, SAMPLER, W_STD, WORKLOADS, sampler_inputs, timed
from benchmarks.stopwatch import Run

HOPELESS = 8  # times the operations of the cheapest method


def load() -> Any:
    sys.path.append(str(Path(__file__).parent.parent / ".peer"))
    name = "neural_tangents.experimental"  # it would import TensorFlow
    sys.modules[name] = types.ModuleType(name)
    # Its structured derivatives look for these where JAX once kept them.
    checks = types.SimpleNamespace(jax_enable_checks=False)
    vars(ad).update(source_info_util=source_info_util, config=checks)
    import neural_tangents

    return neural_tangents


def empirical(name: str, dtype: str) -> Run:
    """The fastest of its three methods. Those with hopelessly many operations are not run."""
    nt, workload = load(), WORKLOADS[name]
    params, x1, x2 = workload.arguments(dtype)
    lowered: dict[str, Any] = {
        method.name.lower().replace("_", " "): jax.jit(
            nt.empirical_ntk_fn(workload.apply, vmap_axes=0, implementation=method)
        ).lower(x1, x2, params)
        for method in nt.NtkImplementation
        if method.name != "AUTO"  # which picks one of the others
    }
    flops = {method: program.cost_analysis()["flops"] for method, program in lowered.items()}
    runs = {
        method: timed(functools.partial(program.compile(), x1, x2, params))
        for method, program in lowered.items()
        if flops[method] < HOPELESS * min(flops.values())
    }
    best = min(runs, key=lambda method: runs[method].steady)
    return runs[best]._replace(method=best)


def monte_carlo(kernel: str, dtype: str) -> Run:
    """One kernel alone, of networks with one output. It compiles each draw itself."""
    nt, width = load(), SAMPLER["width"]
    hidden = [nt.stax.Dense(width, W_STD, B_STD), nt.stax.Relu()] * SAMPLER["depth"]
    init, apply, _ = nt.stax.serial(*hidden, nt.stax.Dense(1, W_STD, B_STD))
    kernel_fn = nt.monte_carlo_kernel_fn(
        init,
        apply,
        jax.random.PRNGKey(0),
        SAMPLER["draws"],
        device_count=0,
        vmap_axes=0,
        implementation=nt.NtkImplementation.STRUCTURED_DERIVATIVES,
    )
    x = sampler_inputs(dtype)
    return timed(lambda: kernel_fn(x, None, kernel))


if __name__ == "__main__":
    task, precision = sys.argv[1:]
    warnings.simplefilter("ignore")
    jax.config.update("jax_enable_x64", precision == "float64")
    print(json.dumps((empirical if task in WORKLOADS else monte_carlo)(task, precision)))
