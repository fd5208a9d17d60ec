"""Walking a traced program."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

_CALLS = (
    "jit",
    "closed_call",
    "eval_jaxpr",  # `closed_call`, from jax 0.12
    "xla_metadata_call",
    "custom_jvp_call",
    "custom_vjp_call",
    "remat2",
    "checkpoint",
)


def called_jaxpr(equation: JaxprEqn) -> ClosedJaxpr | None:
    """The program that an equation merely calls on its inputs."""
    if equation.primitive.name not in _CALLS:
        return None
    called = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
    return called if hasattr(called, "consts") else ClosedJaxpr(called, ())


def equations_in(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """All the equations, nested ones too."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations_in(inner)


def scan_parts(equation: JaxprEqn, inputs: Sequence) -> tuple[list, list, list]:
    """A scan's inputs as its constants, its carry and what it scans over."""
    params = equation.params
    if "num_consts" in params:
        constants, carry = params["num_consts"], params["num_carry"]
    else:  # jax 0.11 and later
        constants, carry, _ = map(len, params["ft_in"].unpack())
    return [*inputs[:constants]], [*inputs[constants:][:carry]], [*inputs[constants + carry :]]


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
            outputs = sources(called.jaxpr, found, visit)
        elif equation.primitive.name == "scan":
            constants, carry, xs = scan_parts(equation, found)
            while True:
                outputs = sources(equation.params["jaxpr"].jaxpr, [*constants, *carry, *xs], visit)
                grown = [a | b for a, b in zip(carry, outputs, strict=False)]
                if grown == carry:
                    break
                carry = grown
            outputs[: len(carry)] = carry
        else:
            outputs = [frozenset().union(*found)] * len(equation.outvars)
        labels.update(zip(equation.outvars, outputs, strict=True))
    return [*map(read, jaxpr.outvars)]
