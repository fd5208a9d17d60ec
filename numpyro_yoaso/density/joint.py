"""A model's joint density on its unconstrained latents, with the discrete ones summed out."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.typing import ArrayLike
from numpyro.distributions.util import sum_rightmost

from numpyro_yoaso.core.compat import is_transforming
from numpyro_yoaso.core.jaxprs import cost_of
from numpyro_yoaso.core.staging import Compiler
from numpyro_yoaso.density.categories import find_categories
from numpyro_yoaso.density.density import SEED, Arrays, Density, Outputs, Quantity, Traced
from numpyro_yoaso.density.enumeration import Enumeration, Levels
from numpyro_yoaso.density.groups import Group, find_groups

_TERMS: tuple[Quantity, ...] = "log_prob", "scale", "mask", "volume"


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Treatment:
    """What becomes of the latents that are no plain continuous ones.

    Attributes:
        groups: The discrete sites that no input gives, by which of them interact.
        padded: The continuous latents with masked entries that nothing uses, as with `obs_mask`.
    """

    groups: tuple[Group, ...] = ()
    padded: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, call: Compiler, traced: Traced, given: Collection[str] = (), on_batches: bool = False
    ) -> Treatment:
        latents = {n: site for n, site in traced.description.latents.items() if n not in given}
        groups = find_groups(traced.density, find_categories(traced, latents), on_batches)
        masked = [n for n, site in latents.items() if site.is_masked and site.kind == "continuous"]
        return cls(groups, tuple(n for n in masked if _ignores_masked(call, traced.density, n)))

    @property
    def mean_field(self) -> tuple[str, ...]:
        """The discrete latents that cannot be summed out."""
        return tuple(name for group in self.groups if not group.is_exact for name in group.names)


def _ignores_masked(call: Compiler, density: Density, name: str) -> bool:
    # At random values, since equal ones such as zeros would hide a dependence.
    rng, sites = np.random.default_rng(0), density.description.of_kind("continuous")
    inputs = {n: rng.uniform(-1, 1, like.shape) for n, like in density.inputs if n in sites}
    event = np.zeros(sites[name].free_shape[len(sites[name].batch_shape) :])
    with jax.ensure_compile_time_eval():
        same = call(_is_unmoved, density.only("log_prob", "mask"), inputs, {name: event}, work=0)
    return (is_transforming() and isinstance(same, jax.core.Tracer)) or bool(same)


def _is_unmoved(density: Density, inputs: Arrays, events: Arrays) -> jax.Array:
    ((name, event),), before = events.items(), density(inputs)
    is_kept = jnp.expand_dims(before["mask"][name], range(-event.ndim, 0))
    after = density(inputs | {name: inputs[name] + jnp.where(is_kept, 0, 0.5)})["log_prob"]
    same = [jnp.array_equal(before["log_prob"][n], after[n], equal_nan=True) for n in after]
    return jnp.array(same).all()


class Completed(NamedTuple):
    """A draw with its discrete latents.

    Attributes:
        inputs: Those of the density.
        log_q: By site, the log probability with which the discrete latents were drawn.
    """

    inputs: dict[str, ArrayLike]
    log_q: Arrays
    sums: list[tuple[Enumeration, dict]]


class Joint(NamedTuple):
    """A pytree, as its density is."""

    density: Density
    treatment: Treatment

    def only(self, *extras: Quantity) -> Joint:
        """With no more than its terms, and these quantities, need."""
        return self._replace(density=self.density.only(*_TERMS, *extras))

    @property
    def _num_runs(self) -> int:
        return max([1, *(group.num_runs for group in self.treatment.groups)])

    @property
    def width(self) -> int:
        """How many values the largest array of one evaluation holds."""
        return self._num_runs * self.density.program.width

    def cost(self, lanes: int) -> float:
        """About how many nanoseconds an evaluation takes, as one of so many."""
        return self._num_runs * cost_of(self.density.program.jaxpr, lanes * self._num_runs)

    def _enumerations(self, inputs: Mapping[str, ArrayLike]) -> list[Enumeration]:
        return [Enumeration(self.density, g, inputs) for g in self.treatment.groups if g.is_exact]

    def volumes(self, inputs: Mapping[str, ArrayLike], found: Outputs) -> Arrays:
        """What each latent's unconstrained form adds to the log density."""
        volumes = dict(found["volume"])
        for name in self.treatment.padded:
            # Unused entries have no density, and would spread for ever. This gives them one.
            standard = dist.Normal(validate_args=False).log_prob(inputs[name])
            event_dim = self.density.description.sites[name].free_event_dim
            own = sum_rightmost(standard, event_dim)
            volumes[name] = jnp.where(found["mask"][name], volumes[name], own)
        return volumes

    def terms(
        self, inputs: Mapping[str, ArrayLike], seed: ArrayLike = SEED, has_volume: bool = True
    ) -> list[jax.Array]:
        """Arrays that sum to the log density."""
        summed = {factor.name for group in self.treatment.groups for factor in group.factors}
        sites = self.density.description.sites
        found = self.density.only(*_TERMS, of=sites.keys() - summed)(inputs, seed)
        terms = [found["scale"].get(n, 1) * value for n, value in found["log_prob"].items()]
        terms += [term for each in self._enumerations(inputs) for term in each.log_marginal()]
        if has_volume:
            terms += self.volumes(inputs, self.density.only("volume", "mask")(inputs)).values()
        return terms

    def complete(self, inputs: Mapping[str, ArrayLike], levels: Levels | None) -> Completed:
        """Draw the exact groups given these inputs."""
        done = Completed(dict(inputs), {}, [])
        for enumeration in self._enumerations(inputs):
            chosen, log_q = enumeration.draw(levels)
            done.inputs.update({name: enumeration.value(name, chosen[name]) for name in chosen})
            done.log_q.update(log_q)
            done.sums.append((enumeration, chosen))
        return done


def log_likelihood(draw: Completed, log_probs: Arrays, terms: Collection[str]) -> jax.Array:
    """The sum of these sites' log densities, row by row, with each row's own latents summed out."""
    parts = {name: log_probs[name] for name in terms}
    for enumeration, chosen in draw.sums:
        inside = [factor.name for factor in enumeration.group.factors if factor.name in terms]
        if inside and (summed := enumeration.left_out(inside, chosen)) is not None:
            parts = {n: part for n, part in parts.items() if n not in inside} | {inside[0]: summed}
    return jnp.asarray(sum(parts.values()))
