"""Every layer of the catalogue against neural-tangents and against wide finite networks."""

import jax
import pytest

import nnkernels as nk
from benchmarks import peer
from tests.catalogue import ACROSS, CONV, DENSE, IMAGES, cases, pooled
from tests.comparisons import assert_close, assert_reached_by_wide_networks, everyday, expected

CASES = cases()
# What neural-tangents lacks, refuses or gets wrong is left to finite networks. See docs/layers.md.
PEER_FAILS = {
    *(
        f"{name}, pooled"
        for name in ("ConvLocal", "ImageResize", "Sign", "Step", "RectifiedMonomial")
    ),
    "LayerNorm, alone",
    "Attention masked, alone",
}
WITH_PEER = [name for name, case in CASES.items() if case.peer and name not in PEER_FAILS]
QUICK_WITH_PEER = [name for name in WITH_PEER if "pooled" not in name] + [
    "Attention masked, pooled"
]
QUICK_WITH_NETWORKS = ["BatchNorm, alone", "rates, alone"]


@pytest.mark.parametrize("name", everyday(WITH_PEER, QUICK_WITH_PEER))
def test_neural_tangents(name, banded):
    net, x = CASES[name].make(), CASES[name].x
    assert_close(net.kernels(x[:2], x[2:]), expected(net, x[:2], x[2:]))


@pytest.mark.parametrize("layer", [nk.ConvLocal((2, 3), b_std=0.4), nk.ImageResize((4, 3))])
def test_neural_tangents_behind_two_convolutions(layer, banded):
    net = pooled(CONV, layer)
    assert_close(net.kernels(IMAGES[:2], IMAGES[2:]), expected(net, IMAGES[:2], IMAGES[2:]))


@pytest.mark.parametrize("name", ["LayerNorm", "Concat", "ImageResize"])
def test_neural_tangents_along_the_example_axis(name):
    stax = peer.load("stax")
    dense = stax.Dense(1, DENSE.w_std, DENSE.b_std)
    theirs = {
        "LayerNorm": [stax.LayerNorm((0, -1))],
        "Concat": [stax.FanOut(2), stax.parallel(dense, dense), stax.FanInConcat(0)],
        "ImageResize": [stax.ImageResize((2, -1, -1, -1), "linear")],
    }[name]
    ours = nk.Concat(DENSE, DENSE, axis=1) if name == "Concat" else ACROSS[name]
    net = nk.Sequential(DENSE, nk.AcrossExamples(ours), nk.Erf(), nk.GlobalAvgPool(), DENSE)
    kernel_fn = stax.serial(dense, *theirs, stax.Erf(), stax.GlobalAvgPool(), dense)[2]
    reference = jax.jit(lambda x: tuple(kernel_fn(x, None, ("nngp", "ntk"))))
    assert_close(net.batch_kernels(IMAGES), reference(IMAGES))
    with pytest.raises(nk.ArchitectureError, match="batch_kernels"):
        nk.NTK(net)(IMAGES)


@pytest.mark.parametrize("name", everyday(CASES, QUICK_WITH_NETWORKS))
def test_wide_networks(name, banded):
    net, x = CASES[name].make(), CASES[name].x[1:]
    limit = net.batch_kernels(x) if name.startswith(("BatchNorm", "across")) else net.kernels(x)
    assert_reached_by_wide_networks(net, x, limit)
