"""Every private NumPyro or JAX name that the package uses, and every version difference."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import find_top_trace
from numpyro.distributions import MaskedDistribution
from numpyro.infer.autoguide import AutoContinuous
from numpyro.infer.importance import _psis_khat
from numpyro.primitives import _PYRO_STACK, Messenger

# Enumerating a scan puts this before the names of the sites in its first step.
FIRST_STEP_PREFIX = "_PREV_"


def quick_jit(fn: Callable, optimizes: bool) -> Callable:
    """`jax.jit` for a function that is never called under another `jit`.

    Without optimizing, it compiles in half the time and runs four times slower.
    """
    options: dict[str, Any] = {} if optimizes else {"xla_backend_optimization_level": 0}
    if jax.__version_info__ < (0, 11):
        # The older CPU emitters compile in half the time, and jaxlib 0.10 is the last to offer
        # them. Its library fusions are slower than they are, for all but matrix products.
        options["xla_cpu_use_fusion_emitters"] = False
        options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
    return jax.jit(fn, compiler_options=options)


def is_transforming() -> bool:
    """Whether this call is inside `jit`, `vmap` or `grad`."""
    return type(find_top_trace(())).__name__ != "EvalTrace"


def active_handlers() -> list[Messenger]:
    """The NumPyro handlers around this call, the outermost first."""
    return list(_PYRO_STACK)


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Matrix products in full float32, as the differences behind acceptance and curvature need.

    A CPU's always are, and there asking for it slows jaxlib 0.12's products fivefold.
    """
    is_cpu = jax.default_backend() == "cpu"
    with contextlib.nullcontext() if is_cpu else jax.default_matmul_precision("highest"):
        yield


def is_in_scan(site: dict) -> bool:
    """Whether a sample site comes from the body of `numpyro.contrib.control_flow.scan`."""
    return "_scan_current_index" in site["infer"]


def is_time_dimension(funsor_name: str) -> bool:
    """Whether a funsor input counts the steps of an enumerated scan."""
    return funsor_name.startswith("_time")


def mask_of(masked: MaskedDistribution) -> Any:
    """The mask that `Distribution.mask` was given."""
    return masked._mask


def latent_site_name(guide: AutoContinuous) -> str:
    """The auxiliary site at which an autoguide draws all its latents as one vector."""
    return f"_{guide.prefix}_latent"


def latent_unpacker(guide: AutoContinuous) -> Callable:
    """The function that splits that vector into the sites' unconstrained values."""
    return guide._unpack_latent


def pareto_khat(log_weights: np.ndarray) -> float:
    """The shape of the generalized Pareto distribution fitted to the largest weights."""
    return _psis_khat(log_weights)


def _arviz_uses_data_trees() -> bool:
    import arviz

    return not arviz.__version__.startswith("0.")


def pareto_smooth(log_weights: np.ndarray) -> np.ndarray:
    """Pareto-smoothed and normalized log weights."""
    if _arviz_uses_data_trees():
        from arviz_stats.base import array_stats

        # This one takes log-likelihoods, and negates them.
        return array_stats.psislw(-log_weights)[0]
    import arviz

    return arviz.psislw(log_weights)[0]


def arviz_container(groups: dict[str, Any], attrs: dict[str, Any]) -> Any:
    """xarray datasets as the installed ArviZ's container: `InferenceData` or `DataTree`."""
    import arviz
    import xarray

    if _arviz_uses_data_trees():
        return xarray.DataTree.from_dict({"/": xarray.Dataset(attrs=attrs), **groups})
    return arviz.InferenceData(attrs=attrs, **groups)


def arviz_groups(data: Any) -> dict[str, Any]:
    """The datasets in either container. Empty for anything else."""
    if hasattr(data, "children"):
        return {name: node.to_dataset() for name, node in data.children.items()}
    return {name: data[name] for name in data.groups()} if hasattr(data, "add_groups") else {}
