"""What a model's traced density says of its continuous latents."""

import math
from typing import NamedTuple

from jax.extend.core import JaxprEqn
from numpyro.distributions import constraints

from numpyro_yoaso.core.jaxprs import shape_of, sources
from numpyro_yoaso.density.density import Density

_PRODUCTS = "mul", "dot_general", "div", "triangular_solve"


class Structure(NamedTuple):
    """How the sites act on each other.

    Attributes:
        scaled: By site, the others that it multiplies or divides.
        multipliers: All the sites in a product, even as an intercept that is added to a factor.
        walks: By site, the axis along which the model takes its running total.
    """

    scaled: dict[str, set[str]]
    multipliers: set[str]
    walks: dict[str, int]


def find_structure(density: Density) -> Structure:
    sites = density.description.of_kind("continuous")
    sizes = {name: math.prod(site.free_shape) for name, site in sites.items()}
    is_real = {name: site.is_on(constraints.real) for name, site in sites.items()}
    found = Structure({name: set() for name in sites}, set(), {})

    def bulk(names: frozenset[str]) -> tuple[int, int]:
        return sum(sizes[name] for name in names if is_real[name]), sum(
            map(sizes.__getitem__, names)
        )

    def visit(equation: JaxprEqn, labels: list[frozenset[str]]) -> None:
        operation = equation.primitive.name
        if operation in _PRODUCTS and all(labels) and labels[0] != labels[1]:
            divisor = {"div": labels[1], "triangular_solve": labels[0]}.get(operation)
            scale = divisor or min(labels, key=bulk)
            found.multipliers.update(scale)
            largest = max(sizes[name] for name in scale)
            # A real site that is only added to a larger one, as an intercept is, scales nothing.
            for name in (n for n in scale if not is_real[n] or 6 * sizes[n] > largest):
                found.scaled[name] |= (labels[0] | labels[1]) - scale
        elif operation == "cumsum" and not equation.params["reverse"]:
            name = max(sorted(labels[0]), key=sizes.__getitem__)
            if is_real[name] and sites[name].free_shape == shape_of(equation.invars[0]):
                found.walks[name] = equation.params["axis"]

    part = density.only("log_prob")
    sources(part.program.jaxpr, part.labels(sites), visit)
    return found
