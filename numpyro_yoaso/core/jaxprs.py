"""Walking a traced program."""

import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpyro
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from numpyro_yoaso.core.compat import scan_parts

_CALLS = (
    "jit",
    "eval_jaxpr",
    "xla_metadata_call",
    "custom_jvp_call",
    "custom_vjp_call",
    "remat2",
    "checkpoint",
)
ELEMENTWISE = """
abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
bessel_i1e bitcast_convert_type cbrt ceil clamp convert_element_type copy copy_p cos cosh cospi
digamma div eq erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma igammac
integer_pow is_finite le lgamma log log1p log2 log2p1 logistic lt max min mul ne neg nextafter not
one_minus_square or polygamma polynomial pow reduce_precision regularized_incomplete_beta rem round
rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square
stage stop_gradient sub tan tanh tanpi xla_metadata_value xor zeta
""".split()  # noqa: SIM905
# XLA's own code does these, and calls no library.
_PLAIN = """
argmax argmin broadcast_in_dim concatenate cond cumsum dot_general dynamic_slice
dynamic_update_slice empty gather iota optimization_barrier pad random_bits random_fold_in
random_split random_unwrap random_wrap reduce_and reduce_max reduce_min reduce_or reduce_prod
reduce_sum reshape rev scan scatter scatter-add slice split squeeze stack tile transpose unstack
while
""".split()  # noqa: SIM905

# In nanoseconds on a CPU: to start an operation, and for a value where that is notable.
_A_STEP = 30
_COSTS: dict[str, float] = dict.fromkeys(
    ["exp", "log", "log1p", "expm1", "logistic", "tanh", "gather", "erf"], 0.5
)
_COSTS |= dict.fromkeys(["lgamma", "digamma", "pow", "cumsum", "scatter-add", "sin", "cos"], 4)
_UNKNOWN_REPEATS = 10
_LIBRARIES = tuple(module.__path__[0] + os.sep for module in (jax, numpyro))


def called_jaxpr(equation: JaxprEqn) -> Jaxpr | None:
    """The program that an equation merely calls on its inputs."""
    if equation.primitive.name not in _CALLS:
        return None
    return equation.params.get("jaxpr") or equation.params["call_jaxpr"]


def equations_in(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """All the equations, nested ones too."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations_in(inner)


def needed_equations(jaxpr: Jaxpr, outputs: Sequence[Var | Literal]) -> list[JaxprEqn]:
    """Those that `outputs` depend on, in their order."""
    needed, kept = {v for v in outputs if isinstance(v, Var)}, []
    for equation in reversed(jaxpr.eqns):
        if not needed.isdisjoint(equation.outvars):
            needed.update(v for v in equation.invars if isinstance(v, Var))
            kept.append(equation)
    return kept[::-1]


def sources(
    jaxpr: Jaxpr,
    inputs: Sequence[frozenset],
    visit: Callable[[JaxprEqn, list[frozenset]], None] = lambda *_: None,
) -> list[frozenset]:
    """The labels that reach each output, given each input's. `visit` sees each equation's."""
    labels: dict[Any, frozenset] = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> frozenset:
        return frozenset() if isinstance(atom, Literal) else labels.get(atom, frozenset())

    for equation in jaxpr.eqns:
        found = [*map(read, equation.invars)]
        if not any(found):
            continue
        visit(equation, found)
        if called := called_jaxpr(equation):
            outputs = sources(called, found, visit)
        elif equation.primitive.name == "scan":
            constants, carry, xs = scan_parts(equation, found)
            body = equation.params["jaxpr"]
            while True:
                outputs = sources(body, [*constants, *carry, *xs], visit)
                grown = [a | b for a, b in zip(carry, outputs, strict=False)]
                if grown == carry:
                    break
                carry = grown
            outputs[: len(carry)] = carry
        else:
            outputs = [frozenset().union(*found)] * len(equation.outvars)
        labels.update(zip(equation.outvars, outputs, strict=True))
    return [*map(read, jaxpr.outvars)]


def shape_of(atom: Var | Literal) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def size_of(atom: Var | Literal) -> int:
    return math.prod(shape_of(atom))


def cost_of(jaxpr: Jaxpr, lanes: int, a_flop: float = 0.02) -> float:
    """About how many nanoseconds each of these many lanes takes. No clock enters, so it repeats."""
    cost = 0.0
    for equation in jaxpr.eqns:
        name, size = equation.primitive.name, max(map(size_of, equation.outvars), default=0)
        if inner := [*jaxprs_in_params(equation.params)]:
            repeats = equation.params.get("length", _UNKNOWN_REPEATS if name == "while" else 1)
            cost += repeats * sum(cost_of(each, lanes, a_flop) for each in inner)
        elif name in ("dot_general", "cholesky", "triangular_solve"):
            first, second = size_of(equation.invars[0]), size_of(equation.invars[-1])
            flops = math.sqrt(size * first * second)
            cost += size + flops * (a_flop if name == "dot_general" else 0.1)
        else:
            cost += _COSTS.get(name, 0.06) * size + _A_STEP / lanes
    return cost


def is_a_plain_loop(jaxpr: Jaxpr) -> bool:
    """Whether a program is best run as one kernel, as it mostly starts small operations."""
    names = {equation.primitive.name for equation in equations_in(jaxpr)}
    is_split = any(v.aval.sharding.mesh.size > 1 for v in jaxpr.invars)  # type: ignore[attr-defined]
    if is_split or not (names & {"scan", "while"} and names <= {*_CALLS, *ELEMENTWISE, *_PLAIN}):
        return False
    # There, a matrix product is a plain loop too.
    return cost_of(jaxpr, 1, 0.2) > 1.5 * cost_of(jaxpr, sys.maxsize, 0.2)


def has_own_derivatives(jaxpr: Jaxpr) -> bool:
    """Whether it has a custom derivative from neither JAX nor NumPyro."""
    custom = (e for e in equations_in(jaxpr) if e.primitive.name.startswith("custom_"))
    files = (j.debug_info.func_filename for e in custom for j in jaxprs_in_params(e.params))
    return not all(file and file.startswith(_LIBRARIES) for file in files)
