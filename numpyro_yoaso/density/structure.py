"""What a model's traced density says of its continuous latents."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro
from jax.extend.core import JaxprEqn
from numpyro.distributions import constraints

from numpyro_yoaso.core.jaxprs import sources
from numpyro_yoaso.density.description import Site

# Each one costs a few Hessians at every stage of a warm-up.
MOST_HYPERPARAMETERS = 24
_SMALL_SITE = 4


class Structure(NamedTuple):
    """The sites that a guide treats apart.

    Attributes:
        hyperparameters: Small sites that are constrained, or that scale other latents.
        walks: By site, the axis along which the model takes its running total.
        multipliers: All the sites that scale others.
    """

    hyperparameters: tuple[str, ...]
    walks: dict[str, int]
    multipliers: frozenset[str]


def find_structure(sites: dict[str, Site], log_density: Callable[[dict], list]) -> Structure:
    """`log_density` takes the sites' unconstrained values."""
    sizes = {name: math.prod(site.full_shape) for name, site in sites.items()}
    multipliers: set[str] = set()
    scales: set[str] = set()
    walks: dict[str, int] = {}

    def size_of(names: frozenset) -> int:
        return sum(sizes[name] for name in names)

    def visit(equation: JaxprEqn, labels: list[frozenset]) -> None:
        operation = equation.primitive.name
        if operation in ("mul", "dot_general", "div", "triangular_solve") and all(labels):
            if labels[0] != labels[1]:
                divisor = {"div": labels[1], "triangular_solve": labels[0]}.get(operation)
                multipliers.update(operand := divisor or min(labels, key=size_of))
                # A site that is only added to a large one, as an intercept is, scales nothing.
                if size_of(operand) <= MOST_HYPERPARAMETERS:
                    scales.update(operand)
        elif operation == "cumsum" and not equation.params["reverse"]:
            name = max(labels[0], key=sizes.__getitem__)
            shape, axis = sites[name].full_shape, equation.params["axis"]
            if sites[name].is_on(constraints.real) and len(shape) == equation.invars[0].aval.ndim:  # type: ignore[attr-defined]
                walks[name] = axis

    names = sorted(sites)
    with numpyro.validation_enabled(False):
        free = {
            name: jax.ShapeDtypeStruct(sites[name].full_shape, jnp.result_type(float))
            for name in names
        }
        jaxpr = jax.make_jaxpr(lambda values: log_density(values))(free).jaxpr
    sources(jaxpr, [frozenset({name}) for name in names], visit)

    chosen: list[str] = []
    for name in sorted(sites, key=lambda name: (sizes[name], sites[name].is_on(constraints.real))):
        # A larger site is a group's own effects, as a rule, unless it is constrained and scales.
        is_real, is_small = sites[name].is_on(constraints.real), sizes[name] <= _SMALL_SITE
        is_candidate = sum([not is_real, name in scales, is_small]) >= 2
        is_candidate &= not sites[name].is_on(constraints.circular)
        if is_candidate and sum(sizes[n] for n in (*chosen, name)) <= MOST_HYPERPARAMETERS:
            chosen.append(name)
    hyperparameters = tuple(name for name in sites if name in chosen)
    return Structure(
        hyperparameters,
        {n: axis for n, axis in walks.items() if n not in chosen},
        frozenset(multipliers),
    )
