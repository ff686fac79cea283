"""Stands in for `import neural_tangents as nt`. It translates, and has no formulas of its own."""

lazy from . import predict as predict
lazy from . import stax as stax
lazy from .batching import batch as batch
lazy from .empirical import NtkImplementation as NtkImplementation
lazy from .empirical import empirical_kernel_fn as empirical_kernel_fn
lazy from .empirical import empirical_nngp_fn as empirical_nngp_fn
lazy from .empirical import empirical_ntk_fn as empirical_ntk_fn
lazy from .empirical import empirical_ntk_vp_fn as empirical_ntk_vp_fn
lazy from .empirical import linearize as linearize
lazy from .empirical import taylor_expand as taylor_expand
lazy from .kernel import Kernel as Kernel
lazy from .monte_carlo import monte_carlo_kernel_fn as monte_carlo_kernel_fn

__version__ = "0.6.5"  # of the interface
