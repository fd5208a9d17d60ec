"""Every private NumPyro, JAX or SciPy name that the package uses."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.dtypes import prng_key
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import JaxprEqn, get_opaque_trace_state
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, MaskedDistribution
from numpyro.infer.autoguide import AutoContinuous
from numpyro.infer.importance import _psis_khat
from numpyro.primitives import _PYRO_STACK, Messenger
from scipy.sparse import _sparsetools

# What NumPyro's handlers pass around for each site.
Message = dict[str, Any]
# What `make_jaxpr` may leave among an equation's parameters for a custom derivative.
DERIVATIVE_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}

with jax.ensure_compile_time_eval():
    _TOP_LEVEL = get_opaque_trace_state()


def quick_jit(fn: Callable, optimizes: bool, is_one_kernel: bool = False) -> jax.stages.Wrapped:
    """`jax.jit` for a function that is never called under another `jit`.

    Without optimizing, it compiles in half the time and runs four times slower. As one kernel,
    a loop spends no time between its operations, but a library call in it ends the process.
    """
    options: dict[str, Any] = {} if optimizes else {"xla_backend_optimization_level": 0}
    if is_one_kernel and jax.default_backend() == "cpu":
        options["xla_cpu_experimental_ynn_fusion_type"] = ""
        fn = functools.wraps(fn)(functools.partial(_in_one_kernel, fn))
    return jax.jit(fn, compiler_options=options)


def _in_one_kernel(fn: Callable, *args: Any) -> Any:
    leaves, structure = jax.tree.flatten(args)

    def kernel(*given: jax.Array) -> tuple[Any, jax.Array]:
        rest = iter(given)
        own = [next(rest) if leaf.size else jnp.zeros_like(leaf) for leaf in leaves]
        # XLA may end the process if a kernel has an input that it does not read.
        numbers = (
            jax.random.key_data(a) if jnp.issubdtype(a.dtype, prng_key) else a for a in given
        )
        firsts = jnp.stack([a.ravel()[0] != 0 for a in numbers])
        return fn(*jax.tree.unflatten(structure, own)), firsts

    outputs, firsts = jax.jit(kernel)(*(leaf for leaf in leaves if leaf.size))
    tagged = set_xla_metadata(firsts, xla_cpu_small_call="true", inlineable="false")
    return jax.lax.optimization_barrier((outputs, tagged))[0]


def computed_once(value: jax.Array) -> jax.Array:
    """`value`, kept out of the loops that read it many times.

    XLA drops a barrier before it fuses loops, but it does not repeat a division.
    """
    return value / jnp.where(jnp.isnan(value), value, 1)


def is_transforming() -> bool:
    """Whether this call is inside `jit`, `vmap` or `grad`."""
    return get_opaque_trace_state() != _TOP_LEVEL


def active_handlers() -> list[Messenger]:
    """The NumPyro handlers around this call, the outermost first."""
    return list(_PYRO_STACK)


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Matrix products in full float32, as the differences behind acceptance and curvature need.

    A CPU's always are, and there asking for it slows XLA's products fivefold.
    """
    is_cpu = jax.default_backend() == "cpu"
    with contextlib.nullcontext() if is_cpu else jax.default_matmul_precision("highest"):
        yield


@contextlib.contextmanager
def validating_on_the_host() -> Iterator[None]:
    """Distributions check their known parameters in NumPy, and pass over the traced ones.

    NumPyro's own check compiles a program for each operation, some twenty in a small model.
    """
    stock = Distribution.validate_args

    def validate(fn: Distribution, strict: bool = True) -> None:
        known = {
            n: v
            for n, v in fn.get_args().items()
            if isinstance(v, np.ndarray | jax.Array | float | int)
        }
        proxy = copy.copy(fn)
        proxy.get_args = lambda: {n: np.asarray(v) for n, v in known.items() if _is_on_this_host(v)}
        stock(proxy, strict)

    Distribution.validate_args = validate
    try:
        yield
    finally:
        Distribution.validate_args = stock


def _is_on_this_host(value: ArrayLike) -> bool:
    return not isinstance(value, jax.core.Tracer) and getattr(value, "is_fully_addressable", True)


def scan_index(site: Message) -> jax.Array | None:
    """The step of `numpyro.contrib.control_flow.scan` that a site lies in, if any."""
    return site["infer"].get("_scan_current_index")


def is_stacked(site: Message) -> bool:
    """Whether a site has been through a `scan` or a `cond`, and now holds all of its values."""
    return site.get("_control_flow_done", False)


def substitute(
    form: str, pointers: np.ndarray, indices: np.ndarray, weights: np.ndarray, b: np.ndarray
) -> np.ndarray:
    """Solve `y = b + W @ y` for each row of `b`. `W` is strictly lower triangular, "csr" or "csc".

    `weights` has a row for each, or one for all. SciPy's product adds to its output entry by entry,
    so in place it is a forward substitution, without the 100 microseconds that
    `spsolve_triangular` spends on each call.
    """
    count, size = b.shape
    if len(weights) == 1:
        y = np.array(b.T, weights.dtype, order="C")
        product = getattr(_sparsetools, f"{form}_matvecs")
        product(size, size, count, pointers, indices, weights[0], y, y)
        return y.T
    y, product = np.array(b, weights.dtype, order="C"), getattr(_sparsetools, f"{form}_matvec")
    for own, row in zip(weights, y, strict=True):
        product(size, size, pointers, indices, own, row, row)
    return y


def scan_parts[T](equation: JaxprEqn, inputs: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
    """A scan's inputs as its constants, its carry and what it scans over."""
    constants, carry, _ = map(len, equation.params["ft_in"].unpack())
    return [*inputs[:constants]], [*inputs[constants:][:carry]], [*inputs[constants + carry :]]


def bind(equation: JaxprEqn, inputs: Sequence[Any]) -> list[jax.Array]:
    """An equation's outputs."""
    primitive = equation.primitive
    outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return outputs if primitive.multiple_results else [outputs]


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
